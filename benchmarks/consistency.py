"""`train_consistent` beside `train`, both with their defaults, on the same random labels.

python benchmarks/consistency.py NAME [NAME ...] [--data DIR] [--draws N] [--plain]

A name is one of TOYS, a public data set, or "tables" for all 13.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from common import header, mean_and_error, np, random_labels, row, scores  # isort: skip

from classifier_data import CLUSTERED, TABLES, as_numbers, load_data
from compiled import compiled

import bssl_ref as ref
import figures
from bssl_kit.consistency import train_consistent
from bssl_ref import Array

Problem = tuple[
    Array, Array, Array, Array, Array
]  # x_labeled, y_labeled, x_unlabeled, x and y test
RARE_SHARE = 0.15
CIRCLE_NOISE = 0.04
CLOSE_RADIUS = 0.7  # of the inner circle; the outer has 1


def with_labels(x: Array, y: Array, labeled: Array, x_test: Array, y_test: Array) -> Problem:
    return x[labeled], y[labeled], np.delete(x, labeled, axis=0), x_test, y_test


def moons(per_class: int, seed: int) -> Problem:
    x, y, x_test, y_test = figures.moons_data(seed)
    return with_labels(x, y, random_labels(y, per_class, seed), x_test, y_test)


def with_class_1_rare(x: Array, y: Array) -> tuple[Array, Array]:
    n_rare = np.sum(y == 0) * RARE_SHARE / (1 - RARE_SHARE)
    kept = (y == 0) | (np.cumsum(y) <= n_rare)
    return x[kept], y[kept]


def unequal_moons(seed: int) -> Problem:
    x, y, x_test, y_test = figures.moons_data(seed)
    x, y = with_class_1_rare(x, y)
    return with_labels(x, y, random_labels(y, 3, seed), *with_class_1_rare(x_test, y_test))


def circles(inner_radius: float, seed: int) -> Problem:
    rng = np.random.default_rng([seed, 2])
    y = np.arange(2 * figures.N_ROWS) % 2
    angle = rng.uniform(0, 2 * np.pi, len(y))
    radius = np.where(y == 0, 1, inner_radius)
    x = rng.normal(radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], CIRCLE_NOISE)
    (x, x_test), (y, y_test) = np.split(x, 2), np.split(y, 2)
    return with_labels(x, y, random_labels(y, 3, seed), x_test, y_test)


def public(name: str, folder: Path, seed: int) -> Problem:
    data = load_data(name, folder)
    x, x_test = as_numbers(data) if name in TABLES else (data.x, data.x_test)
    return with_labels(x, data.y, np.flatnonzero(data.draw(seed) >= 0), x_test, data.y_test)


TOYS: dict[str, Callable[[int], Problem]] = {
    "moons_3": partial(moons, 3),
    "moons_6": partial(moons, 6),
    "unequal_moons": unequal_moons,
    "circles": partial(circles, 0.5),
    "close_circles": partial(circles, CLOSE_RADIUS),
}


def compare(name: str, problem: Callable[[int], Problem], draws: int) -> None:
    trainers: list[Callable[..., ref.Model]] = [ref.train, train_consistent]
    runs = np.empty((draws, 2, 2))  # draw, method, accuracy or log-likelihood
    for seed in range(draws):
        x_l, y_l, x_u, x_test, y_test = problem(seed)
        for method, trainer in enumerate(trainers):
            model = trainer(x_l, y_l, x_u, rng=seed)
            probs = ref.predict_proba(model, x_test, chains=figures.CHAINS)
            runs[seed, method] = scores(probs, y_test)[:2]
        print(name, seed, runs[seed].round(3).tolist(), file=sys.stderr, flush=True)
    cells = [f"{accuracy:.1f} / {likelihood:.2f}" for accuracy, likelihood in runs.mean(axis=0)]
    gains = runs[:, 1, 0] - runs[:, 0, 0]
    row(name, draws, *cells, mean_and_error(gains), f"{runs[:, 1, 0].min():.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*TOYS, *CLUSTERED, *TABLES, "tables"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--draws", type=int, default=5, help="draws of labels for each data set")
    parser.add_argument("--plain", action="store_true", help="train with autograd, not compiled")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*far from all others")  # the tables have stray values
    header("Data", "Draws", "`train`", "`train_consistent`", "Gain", "Worst draw")
    with nullcontext() if args.plain else compiled():
        for name in TABLES if "tables" in args.names else args.names:
            compare(name, TOYS.get(name) or partial(public, name, args.data), args.draws)
