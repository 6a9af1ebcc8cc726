"""The classifier's recipe, and the rows that it trains on."""

from typing import Any

import numpy as np

from bssl_ref import Array, Recipe

MAX_GRAPH_ROWS = 60_000  # unlabeled rows past this are left out, at random
# With the additions, a fit takes STEP_FACTOR * rows ** STEP_POWER steps, within these bounds.
STEP_FACTOR, STEP_POWER = 1.5, 0.6
MIN_STEPS, MAX_STEPS = 200, 1200

GUIDED: dict[str, Any] = {"batch_size": 256, "learning_rate": 0.01, "warmup": 0}
PAPER: dict[str, Any] = {"batch_size": 64, "learning_rate": 0.003, "steps": 2000}
ARGUMENTS = ("hidden", "n_latent", "steps", "batch_size", "learning_rate")


def choose_recipe(estimator: Any, n_rows: int, is_warm: bool) -> Recipe:
    """The estimator's own arguments, with a default for each that is None."""
    default = PAPER
    if estimator.additions:
        steps = int(np.clip(STEP_FACTOR * n_rows**STEP_POWER, MIN_STEPS, MAX_STEPS))
        default = GUIDED | {"steps": steps}
    if is_warm:
        default = default | {"steps": default["steps"] // 2, "warmup": 0}
    given = {name: getattr(estimator, name) for name in ARGUMENTS}
    return Recipe(**default | {name: a for name, a in given.items() if a is not None})


def training_positions(y: Array, additions: bool, rng: np.random.Generator) -> Array:
    """Every labeled row, and then the unlabeled ones."""
    unlabeled = np.flatnonzero(y < 0)
    if additions:
        unlabeled = rng.permutation(unlabeled)[:MAX_GRAPH_ROWS]
    return np.concatenate([np.flatnonzero(y >= 0), unlabeled])
