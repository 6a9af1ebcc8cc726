"""What each part of the pseudo-labels earns, on the hidden labels of training rows.

python benchmarks/classifier_ablation.py ablation --draws 6 --data DIR
"""

from __future__ import annotations

from pathlib import Path
from unittest.mock import patch

from common import header, mean_and_error, np, random_labels, row, scores  # isort: skip

from classifier_data import CLUSTERED, TABLES, load_data, main, masked

from bssl_kit.classifier import columns, graph, label_check, pseudo_labels, scaling
from bssl_kit.classifier import gaussian_process as gp
from bssl_ref import Array

MAX_ROWS = 3000
PROCESS_ROWS = label_check.MAX_UNLABELED  # the first rows, among which the labels are drawn
FIRST_SEED = 100  # the draws that the other benchmarks score start at 0
GROUPS = {"Tables": TABLES, "Clustered sets": CLUSTERED, "Moons": ["moons"]}
WHOLE = "All parts"


def scaled_rows(name: str, folder: Path) -> tuple[Array, Array]:
    data = load_data(name, folder)
    table = columns.split_table(data.x[:MAX_ROWS])
    kinds = columns.learn_columns(table)
    x = columns.encode(table, kinds)
    return scaling.learn_scaling(x, kinds, standardize=name != "mnist").apply(x), data.y[:MAX_ROWS]


def variants(x: Array, y: Array, trust: float, seed: int) -> dict[str, Array]:
    """The pseudo-labels, whole and with one change at a time."""
    supervised = pseudo_labels.from_labels_alone(x, y, seed)
    propagated = graph.spread_labels(x, y, supervised)
    with patch.object(graph, "THINNING", 0):
        unthinned = graph.spread_labels(x, y, supervised)
    with patch.object(graph, "whiten_classes", lambda x, _: x):
        unwhitened = graph.spread_labels(x, y, supervised)
    return {
        WHOLE: trust * propagated + (1 - trust) * supervised,
        "Propagation alone": propagated,
        "Supervised models alone": supervised,
        "Half of each": (propagated + supervised) / 2,
        "No thinning": trust * unthinned + (1 - trust) * supervised,
        "No whitened graph": trust * unwhitened + (1 - trust) * supervised,
    }


def measure(name: str, folder: Path, n_draws: int) -> dict[str, Array]:
    """For each variant, (draws, 2): accuracy and log-likelihood."""
    x, truth = scaled_rows(name, folder)
    features = gp.walk_features(x[:PROCESS_ROWS])
    results: dict[str, list[tuple[float, float]]] = {}
    for seed in range(FIRST_SEED, FIRST_SEED + n_draws):
        labeled = random_labels(truth[:PROCESS_ROWS], 3 if name == "moons" else 5, seed)
        labels, of_labels = truth[labeled], gp.of_rows(features, labeled)
        against = gp.contradiction(of_labels, labels)
        set_aside = label_check.flatly_contradicted(of_labels, labels, against)
        y = masked(truth, np.delete(labeled, set_aside))
        trust = pseudo_labels.trust_in_graph(gp.gains(of_labels, labels))
        for title, probs in variants(x, y, trust, seed).items():
            results.setdefault(title, []).append(scores(probs[y < 0], truth[y < 0])[:2])
    return {title: np.array(runs) for title, runs in results.items()}


def ablation(folder: Path, n_draws: int) -> None:
    """The first row is the level, and each other the change from it, paired over draws."""
    groups = [[measure(name, folder, n_draws) for name in names] for names in GROUPS.values()]
    header("Pseudo-labels", *GROUPS)
    for title in groups[0][0]:
        cells = []
        for group in groups:
            changes = [runs[title] - (0 if title == WHOLE else runs[WHOLE]) for runs in group]
            accuracy, log_likelihood = np.mean(changes, axis=0).T
            cells.append(f"{mean_and_error(accuracy)} / {log_likelihood.mean():.3f}")
        row(title, *cells)


if __name__ == "__main__":
    main(__doc__, {"ablation": ablation})
