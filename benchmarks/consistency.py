"""`train_consistent` beside `train` and logistic regression, on the same random labels.

python benchmarks/consistency.py NAME [NAME ...] [--data DIR] [--draws N] [--without PART] [--plain]

A name is one of TOYS, a public data set, "mnist_pixels", or "tables" for all 13.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from common import header, load_pixels, np, row, scores  # isort: skip

from classifier_data import CLUSTERED, TABLES, UNSEEN, Data, as_numbers, load_data, predict
from compiled import compiled

import bssl_ref as ref
import figures
from bssl_kit import consistency
from bssl_ref import Array

Rows = tuple[Array, Array, Array, Array]  # x and y for training, then for testing
RARE_SHARE = 0.15
INNER_RADIUS, CIRCLE_NOISE = 0.7, 0.04  # the outer circle's radius is 1
SPIRAL_ANGLES, SPIRAL_NOISE = (0.5, 3 * np.pi), 0.4
TRAINERS: dict[str, Callable[..., ref.Model]] = {
    "train": ref.train,
    "train_consistent": consistency.train_consistent,
}


def with_class_1_rare(x: Array, y: Array) -> tuple[Array, Array]:
    n_rare = np.sum(y == 0) * RARE_SHARE / (1 - RARE_SHARE)
    kept = (y == 0) | (np.cumsum(y) <= n_rare)
    return x[kept], y[kept]


def unequal_moons(seed: int) -> Rows:
    x, y, x_test, y_test = figures.moons_data(seed)
    return *with_class_1_rare(x, y), *with_class_1_rare(x_test, y_test)


def curves(shape: str, seed: int) -> Rows:
    """Two concentric circles, or two interleaved spirals."""
    rng = np.random.default_rng([seed, 2])
    y = np.arange(2 * figures.N_ROWS) % 2
    if shape == "circles":
        angle = rng.uniform(0, 2 * np.pi, len(y))
        radius, noise = np.where(y == 0, 1, INNER_RADIUS), CIRCLE_NOISE
    else:
        angle = rng.uniform(*SPIRAL_ANGLES, len(y))
        radius, noise = np.where(y == 0, angle, -angle), SPIRAL_NOISE
    x = rng.normal(radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], noise)
    (x, x_test), (y, y_test) = np.split(x, 2), np.split(y, 2)
    return x, y, x_test, y_test


TOYS: dict[str, Callable[[int], Rows]] = {  # each gets three labels a class
    "moons": figures.moons_data,
    "unequal_moons": unequal_moons,
    "circles": partial(curves, "circles"),
    "spirals": partial(curves, "spirals"),
}


def problem(name: str, folder: Path, seed: int) -> tuple[Data, Array]:
    """The data, and its y with -1 for each hidden label."""
    if name in TOYS:
        data = Data(name, *TOYS[name](seed))
        return data, data.draw(seed, per_class=3)
    data = (
        Data("mnist", *load_pixels(folder)) if name == "mnist_pixels" else load_data(name, folder)
    )
    return data, data.draw(seed)


def one_draw(name: str, folder: Path, seed: int, methods: list[str]) -> Array:
    """Accuracy, log-likelihood and CPU seconds: of logistic regression, then of each method."""
    data, y = problem(name, folder, seed)
    results = [(*scores(predict("LogisticRegression", data, y, seed), data.y_test), 0.0)]
    x, x_test = as_numbers(data) if name in TABLES else (data.x, data.x_test)
    likelihood = "bernoulli" if name == "mnist_pixels" else "gaussian"
    for method in methods:
        start = time.process_time()
        model = TRAINERS[method](x[y >= 0], y[y >= 0], x[y < 0], likelihood=likelihood, rng=seed)
        seconds = time.process_time() - start
        probs = ref.predict_proba(model, x_test, chains=figures.CHAINS)
        results.append((*scores(probs, data.y_test), seconds))
    print(name, seed, np.round(results, 3).tolist(), file=sys.stderr, flush=True)
    return np.array(results)


def report(name: str, runs: Array) -> None:
    """runs is (draws, methods, 3)."""
    means = runs.mean(axis=0)
    cells = [f"{accuracy:.1f} / {likelihood:.2f}" for accuracy, likelihood, _ in means]
    seconds = ", ".join(f"{s:.0f}" for s in means[1:, 2])
    row(name, *cells, f"{runs[:, -1, 0].min():.1f}", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    public = [*CLUSTERED, *TABLES, *UNSEEN, "mnist_pixels", "tables"]
    parser.add_argument("names", nargs="+", choices=[*TOYS, *public])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--draws", type=int, default=3, help="draws of labels for each data set")
    parser.add_argument("--only", choices=TRAINERS, help="run one trainer")
    parser.add_argument("--without", choices=consistency.PART_WEIGHTS, help="ablate this part")
    parser.add_argument("--plain", action="store_true", help="train with autograd, not compiled")
    args = parser.parse_args()
    if args.without:
        consistency.PART_WEIGHTS[args.without] = 0
    methods = [args.only] if args.only else list(TRAINERS)
    header("Data", "Logistic regression", *methods, "Worst draw", "CPU seconds")
    every_run = []
    with nullcontext() if args.plain else compiled():
        for name in TABLES if "tables" in args.names else args.names:
            runs = [one_draw(name, args.data, seed, methods) for seed in range(args.draws)]
            report(name, np.array(runs))
            every_run += runs
    report("Mean", np.array(every_run))
