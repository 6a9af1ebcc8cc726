"""Does the model's uncertainty fall with more labels? For one run of `train_consistent`, and three.

python benchmarks/uncertainty.py [--data DIR] [--seeds N] [--small]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from common import SMALL, header, np, row  # isort: skip

from classifier_data import Data, load_data
from compiled import compiled

import bssl_ref as ref
from bssl_kit.consistency import train_consistent

SETS = ["wine", "digits", "pendigits"]
LABELS_A_CLASS = (1, 20)
N_RUNS, N_TEST_ROWS = 3, 200


def one_draw(data: Data, per_class: int, options: dict[str, Any], seed: int) -> list[float]:
    """The mean of `model` over the test rows, in nats: for the first run, and for all."""
    x, y = data.x, data.draw(seed, per_class)
    with compiled():
        runs = [
            train_consistent(x[y >= 0], y[y >= 0], x[y < 0], rng=N_RUNS * seed + run, **options)
            for run in range(N_RUNS)
        ]
    x_test = data.x_test[:N_TEST_ROWS]
    return [ref.uncertainty(models, x_test).model.mean() for models in (runs[:1], runs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help=f"train with {SMALL}")
    args = parser.parse_args()
    header("Data", "Labels a class", "One run", f"{N_RUNS} runs")
    options = SMALL if args.small else {}
    for name in SETS:
        data = load_data(name, args.data)
        for per_class in LABELS_A_CLASS:
            draws = [one_draw(data, per_class, options, seed) for seed in range(args.seeds)]
            row(name, per_class, *np.mean(draws, axis=0).round(4))
