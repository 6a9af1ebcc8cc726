"""BSSLClassifier beside other methods. DIR holds the files that docs/results.md names.

python benchmarks/classifier.py tables|clustered|mnist|unseen|paper|active --data DIR
"""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from typing import Any

from common import header, mean_and_error, np, random_labels, row, scores  # isort: skip

from classifier_data import (
    BASELINES,
    CLUSTERED,
    OURS,
    PAPER,
    TABLES,
    UNSEEN,
    Data,
    load_data,
    main,
    predict,
)

from bssl_kit.classifier.acquisition import STRATEGIES
from bssl_kit.demos.active import label_in_rounds
from bssl_ref import Array

POOL_ROWS = 1500  # for active learning


def measure(method: str, data: Data, n_draws: int) -> Array:
    """(draws, 3): test accuracy, test log-likelihood, and CPU seconds to fit and predict."""
    runs = []
    for seed in range(n_draws):
        start = time.process_time()
        probs = predict(method, data, data.draw(seed), seed)
        runs.append([*scores(probs, data.y_test)[:2], time.process_time() - start])
    return np.array(runs)


def cell(runs: Array) -> str:
    accuracy, log_likelihood, seconds = runs.T
    return f"{mean_and_error(accuracy)} / {log_likelihood.mean():.3f} / {seconds.mean():.0f} s"


def compare(names: list[str], methods: list[str], folder: Path, n_draws: int) -> None:
    """A row for each set, then the mean over the sets."""
    header("Data", *methods)
    results = []
    for name in names:
        data = load_data(name, folder)
        results.append([measure(method, data, n_draws) for method in methods])
        row(name, *map(cell, results[-1]))
    row("Mean", *map(cell, np.mean(results, axis=0)))


def active(folder: Path, n_draws: int) -> None:
    """From one random label a class, two rounds of twenty: test accuracy with 50 labels."""
    header("Strategy", "Accuracy on pendigits")
    data = load_data("pendigits", folder)
    x, y = data.x[:POOL_ROWS], data.y[:POOL_ROWS]
    for strategy in STRATEGIES:
        runs = []
        for seed in range(n_draws):
            start = random_labels(y, 1, seed)
            *_, (model, _) = label_in_rounds(x, y, start, strategy, [20, 20], seed)
            runs.append(100 * model.score(data.x_test, data.y_test))
        row(strategy, mean_and_error(runs))


if __name__ == "__main__":
    parts: dict[str, Any] = {
        "tables": partial(compare, TABLES, [OURS, *BASELINES]),
        "clustered": partial(compare, [n for n in CLUSTERED if n != "mnist"], [OURS, *BASELINES]),
        "mnist": partial(compare, ["mnist"], [OURS, *BASELINES]),
        "unseen": partial(compare, UNSEEN, [OURS, *BASELINES]),
        "paper": partial(compare, CLUSTERED, [PAPER]),
        "active": active,
    }
    main(__doc__, parts)
