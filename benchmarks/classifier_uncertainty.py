"""Does BSSLClassifier know what it does not know?

python benchmarks/classifier_uncertainty.py suspects|novelty|prior --data DIR
"""

from __future__ import annotations

from pathlib import Path

from common import header, mean_and_error, np, random_labels, row, scores  # isort: skip

from classifier_data import CLUSTERED, Data, load_data, main, masked
from sklearn.metrics import roc_auc_score

from bssl_kit.classifier import gaussian_process as gp
from bssl_kit.classifier import label_check, scaling
from bssl_kit.classifier.columns import Column

N_LABELS = 30
# Neither suspects nor novelty depends on the networks, or on more rows than the check samples.
SAMPLE_ROWS = label_check.MAX_UNLABELED


def load_sample(name: str, folder: Path) -> Data:
    data = load_data(name, folder)
    return data._replace(x=data.x[:SAMPLE_ROWS], y=data.y[:SAMPLE_ROWS])


def suspects(folder: Path, n_draws: int) -> None:
    """About 30 labels, one of which is changed to another class at random."""
    header("Data", "Among the first three suspects")
    for name in [*CLUSTERED, "moons"]:
        data, caught = load_sample(name, folder), []
        numbers, n_classes = [Column("number")] * data.x.shape[1], data.y.max() + 1
        x = scaling.learn_scaling(data.x, numbers, standardize=name != "mnist").apply(data.x)
        features = gp.walk_features(x)
        for seed in range(n_draws):
            rng = np.random.default_rng([seed, 5])
            labeled = random_labels(data.y, round(N_LABELS / n_classes), seed)
            y, wrong = masked(data.y, labeled), rng.choice(labeled)
            y[wrong] = (y[wrong] + rng.integers(1, n_classes)) % n_classes
            against = gp.contradiction(gp.of_rows(features, labeled), y[labeled])
            first_three = np.argsort(-against)[:3]
            caught.append(wrong in labeled[first_three[against[first_three] > 0]])
        row(name, f"{sum(caught)} of {len(caught)}")


def novelty(folder: Path, n_draws: int) -> None:
    """AUROC on the test rows, with each class in turn left without labels, or shuffled columns."""
    header("Data", "A class with no label", "Shuffled columns")
    for name in CLUSTERED:
        data, unlabeled_class, shuffled_columns = load_sample(name, folder), [], []
        n_classes = data.y.max() + 1
        for k in range(n_classes if n_classes > 2 else 0):  # a fit needs two labeled classes
            y = np.where(data.y == k, -1, data.draw(seed=k))
            score = data.classifier(k, steps=1).fit(data.x, y).novelty(data.x_test)
            unlabeled_class.append(roc_auc_score(data.y_test == k, score))
        for seed in range(min(n_draws, 3)):
            model = data.classifier(seed, steps=1).fit(data.x, data.draw(seed))
            shuffled = np.random.default_rng(seed).permuted(data.x_test, axis=0)
            score = model.novelty(np.vstack([data.x_test, shuffled]))
            shuffled_columns.append(roc_auc_score(np.repeat([0, 1], len(shuffled)), score))
        first = mean_and_error(unlabeled_class, 2) if unlabeled_class else ""
        row(name, first, mean_and_error(shuffled_columns, 2))


def prior(folder: Path, n_draws: int) -> None:
    """A skewed table, without and with its true class shares."""
    data = load_data("oil_spill", folder)
    shares = np.bincount(data.y) / len(data.y)
    header("class_prior", "Called rare, %", "Accuracy", "Log-likelihood")
    for class_prior in None, shares:
        runs = []
        for seed in range(n_draws):
            model = data.classifier(seed, class_prior=class_prior).fit(data.x, data.draw(seed))
            probs = model.predict_proba(data.x_test)
            called = 100 * np.mean(probs.argmax(axis=1) == shares.argmin())
            runs.append([called, *scores(probs, data.y_test)[:2]])
        row(class_prior, *np.mean(runs, axis=0).round(2))


if __name__ == "__main__":
    main(__doc__, {"suspects": suspects, "novelty": novelty, "prior": prior})
