"""BSSLClassifier beside other methods. DIR holds the files that docs/results.md names."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

from common import header, mean_and_error, np, random_labels, row, scores  # isort: skip

from classifier_data import BASELINES, CLUSTERED, OURS, TABLES, UNSEEN, Data, load_data, predict
from sklearn.metrics import roc_auc_score

from bssl_kit.classifier import BSSLClassifier
from bssl_kit.classifier.acquisition import STRATEGIES
from bssl_ref import Array

SETS = {
    "tables": TABLES,
    "clustered": [name for name in CLUSTERED if name != "mnist"],
    "mnist": ["mnist"],
    "unseen": UNSEEN,
}
POOL_ROWS = 1500  # for active learning and novelty


def mislabel(y: Array, share: float, seed: int) -> Array:
    """y with a share of its labels, rounded, changed to other classes at random."""
    rng, labeled, n_classes = np.random.default_rng([seed, 5]), np.flatnonzero(y >= 0), y.max() + 1
    wrong, y = rng.choice(labeled, round(share * len(labeled)), replace=False), y.copy()
    y[wrong] = (y[wrong] + rng.integers(1, n_classes, len(wrong))) % n_classes
    return y


def measure(method: str, data: Data, wrong: float, seed: int) -> tuple[float, float]:
    """Test accuracy and log-likelihood."""
    y = mislabel(data.draw(seed), wrong, seed)
    return scores(predict(method, data, y, seed), data.y_test)


def cell(runs: Array) -> str:
    accuracy, log_likelihood = np.transpose(runs)
    return f"{mean_and_error(accuracy)} / {log_likelihood.mean():.3f}"


def compare(args: argparse.Namespace) -> None:
    """A row for each set, then the mean over the sets."""
    methods = [OURS, *BASELINES]
    header("Data", *methods)
    results, seeds = [], range(args.draws)
    for name in SETS[args.part]:
        data = load_data(name, args.data)
        results.append(
            np.array([[measure(m, data, args.wrong, s) for s in seeds] for m in methods])
        )
        row(name, *map(cell, results[-1]))
    row("Mean", *map(cell, np.mean(results, axis=0)))


def label_in_rounds(x: Array, y: Array, strategy: str, seed: int) -> BSSLClassifier:
    shown = np.where(np.isin(np.arange(len(y)), random_labels(y, 1, seed)), y, -1)
    model = BSSLClassifier(warm_start=True, random_state=seed).fit(x, shown)
    for n in 20, 20:
        asked = model.query(x, n, strategy=strategy)
        shown[asked] = y[asked]
        model.fit(x, shown)
    return model


def active(args: argparse.Namespace) -> None:
    """From one random label a class, two rounds of twenty: test accuracy with 50 labels."""
    header("Strategy", "Accuracy on pendigits")
    data = load_data("pendigits", args.data)
    x, y = data.x[:POOL_ROWS], data.y[:POOL_ROWS]
    for strategy in STRATEGIES:
        runs = []
        for seed in range(args.draws):
            model = label_in_rounds(x, y, strategy, seed)
            runs.append(100 * model.score(data.x_test, data.y_test))
        row(strategy, mean_and_error(runs))


def novelty(args: argparse.Namespace) -> None:
    """AUROC on the test rows, with each class in turn left without labels, or shuffled columns."""
    header("Data", "A class with no label", "Shuffled columns")
    for name in "digits", "pendigits", "dry_bean", "mnist":
        data, areas = load_data(name, args.data), []
        data = data._replace(x=data.x[:POOL_ROWS], y=data.y[:POOL_ROWS])
        for k in np.unique(data.y).tolist():
            y = np.where(data.y == k, -1, data.draw(seed=k))
            model = data.classifier(k, steps=1).fit(data.x, y)  # novelty needs no network
            real = model.novelty(data.x_test)
            shuffled = model.novelty(np.random.default_rng(k).permuted(data.x_test, axis=0))
            of_shuffled = roc_auc_score(np.repeat([0, 1], len(real)), np.r_[real, shuffled])
            areas.append([roc_auc_score(data.y_test == k, real), of_shuffled])
        row(name, *np.mean(areas, axis=0).round(2))


if __name__ == "__main__":
    parts = dict.fromkeys(SETS, compare) | {"active": active, "novelty": novelty}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR")
    parser.add_argument("--draws", type=int, default=3, help="draws of labels for each set")
    parser.add_argument("--wrong", type=float, default=0, help="the share of labels to change")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # low trust is expected here
    parts[args.part](args)
