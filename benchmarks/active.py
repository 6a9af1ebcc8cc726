"""Ways to choose labels for `train_consistent`, from no labels to 16 a class, scored by Eq. 20.

python benchmarks/active.py PART [--data DIR] [--seeds N] [--small] [--only STRATEGY ...]

PART is "tuning" or "held_out", which are five data sets each; "all"; or "speed".
"""

from __future__ import annotations

import argparse
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from common import SMALL, header, np, row, scores  # isort: skip

from classifier_data import TABLES, Data, as_numbers, load_data
from compiled import compiled

import bssl_ref as ref
from bssl_kit.active import choose_rows
from bssl_kit.consistency import train_consistent
from bssl_ref import Array, Model

TUNING = ["digits", "pendigits", "dry_bean", "ionosphere", "phoneme"]
HELD_OUT = ["mnist", "banknote", "breast_cancer", "ecoli", "htru2"]
PARTS = {"tuning": TUNING, "held_out": HELD_OUT, "all": TUNING + HELD_OUT}
STRATEGIES = ["choose_rows", "coverage", "random", "bald", "entropy"]
ROUNDS, REPORTED = (2, 4, 8, 16), (2, 4, 16)  # labels for each class, on average
MAX_ROWS = 3000  # of the pool, and of the test set
N_CANDIDATES = 1000  # random rows that BALD and the entropy rank


def ask(
    strategy: str, x: Array, n: int, labeled: list[int], fit: Callable[..., Model], seed: int
) -> Array:
    """n more positions. With no label there is no model, so BALD and the entropy start randomly."""
    if strategy in ("choose_rows", "coverage"):
        model = fit(*labeled) if labeled and strategy == "choose_rows" else None
        return choose_rows(x, n, labeled=labeled, model=model, rng=seed)
    rng = np.random.default_rng([seed, len(labeled)])
    pool = rng.permutation(np.delete(np.arange(len(x)), labeled))[:N_CANDIDATES]
    if strategy == "random" or not labeled:
        return pool[:n]
    if strategy == "bald":
        values = ref.uncertainty(fit(*labeled), x[pool]).model
    else:
        values = ref.entropy(ref.predict_proba(fit(*labeled), x[pool]))
    return pool[np.argsort(-values)[:n]]


def one_seed(data: Data, strategies: list[str], options: dict[str, Any], seed: int) -> Array:
    """Test accuracy, (strategies, REPORTED). Every fit starts afresh."""
    x, x_test = as_numbers(data) if data.name in TABLES else (data.x, data.x_test)
    pool = np.random.default_rng([seed, 4]).permutation(len(x))[:MAX_ROWS]
    x, y, n_classes = x[pool], data.y[pool], int(data.y.max()) + 1

    @cache
    def fit(*labeled: int) -> Model:
        rows = list(labeled)
        return train_consistent(x[rows], y[rows], x, n_classes=n_classes, rng=seed, **options)

    @cache
    def accuracy(*labeled: int) -> float:
        probs = ref.predict_proba(fit(*labeled), x_test[:MAX_ROWS], chains=4)
        return scores(probs, data.y_test[:MAX_ROWS])[0]

    table = []
    for strategy in strategies:
        labeled: list[int] = []
        for per_class in ROUNDS:
            n = per_class * n_classes - len(labeled)
            labeled += ask(strategy, x, n, labeled, fit, seed).tolist()
        table.append([accuracy(*labeled[: per_class * n_classes]) for per_class in REPORTED])
    print(data.name, seed, np.round(table, 2).tolist(), file=sys.stderr, flush=True)
    return np.array(table)


def report(name: str, means: Array) -> None:
    row(name, *(" / ".join(f"{accuracy:.1f}" for accuracy in curve) for curve in means))


def compare(args: argparse.Namespace) -> None:
    header("Data", *args.only)
    options, means = SMALL if args.small else {}, []
    for name in PARTS[args.part]:
        data = load_data(name, args.data)
        with compiled():
            runs = [one_seed(data, args.only, options, seed) for seed in range(args.seeds)]
        means.append(np.mean(runs, axis=0))
        report(name, means[-1])
    report("Mean", np.mean(means, axis=0))


def speed() -> None:
    x = np.random.default_rng(0).normal(size=(100_000, 50))
    tracemalloc.start()
    start = time.process_time()
    choose_rows(x, 100)
    seconds, megabytes = time.process_time() - start, tracemalloc.get_traced_memory()[1] / 1e6
    print(f"100 of {len(x):,} rows: {seconds:.1f} CPU seconds, and {megabytes:.0f} MB at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "speed"])
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help=f"train with {SMALL}")
    parser.add_argument("--only", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    args = parser.parse_args()
    speed() if args.part == "speed" else compare(args)
