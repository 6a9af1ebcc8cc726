"""Why `train_consistent` fails on close circles: the decoder's samples, and twins that need none.

python benchmarks/circles.py
"""

from __future__ import annotations

from typing import Any
from unittest.mock import patch

from common import header, mean_and_error, np, row, scores  # isort: skip

import jax
import jax.numpy as jnp
from compiled import compiled
from consistency import CLOSE_RADIUS, circles

import bssl_ref as ref
from bssl_kit import consistency
from bssl_ref import Array

DRAWS = 3
TURN = 0.2  # the standard deviation of a twin's angle, in radians


def turned(params: Any, x: Array, settings: Any, rng: Any) -> Any:
    """Twins that stay on their row's circle, as a perfect decoder's would."""
    points = (x[:, 0] + 1j * x[:, 1]) * jnp.exp(1j * TURN * rng.standard_normal((len(x),)))
    return jnp.stack([points.real, points.imag], axis=1)


def percent_in_the_gap(x: Array) -> float:
    """The gap is the middle third of the way from one circle to the other."""
    across = (np.linalg.norm(x, axis=1) - CLOSE_RADIUS) / (1 - CLOSE_RADIUS)
    return 100 * np.mean((across > 1 / 3) & (across < 2 / 3))


def main() -> None:
    header("Twins", "Accuracy", "Rows in the gap, %", "Samples in the gap, %")
    for name, draw_twins in ("The decoder's", consistency.draw_twins), ("Turned", turned):
        jax.clear_caches()  # or the step would keep the twins that it was compiled with
        runs = []
        for seed in range(DRAWS):
            x_l, y_l, x_u, x_test, y_test = circles(CLOSE_RADIUS, seed)
            with compiled(), patch.object(consistency, "draw_twins", draw_twins):
                model = consistency.train_consistent(x_l, y_l, x_u, rng=seed)
            accuracy, _, _ = scores(ref.predict_proba(model, x_test, chains=1), y_test)
            samples, _ = ref.sample(model, len(x_test), seed)
            runs.append([accuracy, percent_in_the_gap(x_test), percent_in_the_gap(samples)])
        row(name, *map(mean_and_error, np.transpose(runs)))


if __name__ == "__main__":
    main()
