"""Call a user's log_prob, (n, d) to (n,), and refuse one whose gradient would be wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from autograd import make_vjp
from autograd.tracer import isbox

from bssl_ref import Array, require

__all__: list[str] = []

LogProb = Callable[[Array], Array]

ROW_WEIGHTS = [1.0, 2.0, 4.0]  # powers of 2, by which a product is exact
ROUNDING = 1e-8  # of a gradient, as a share of the largest in its column

USE_AUTOGRAD = (
    "autograd cannot differentiate log_prob. Write it with autograd.numpy or autograd.scipy, not"
    " NumPy or SciPy, and assign to no array's entries. Or give svgd its gradient as score="
)


def check_values(values: Any, n: int) -> None:
    shape = np.shape(values)
    require(shape == (n,), f"log_prob must return ({n},), not {shape}: give each sum axis=1")
    advice = "it must be finite everywhere, so give a positive variable as its logarithm"
    require(np.isfinite(values).all(), f"log_prob returned NaN or infinity; {advice}")


def value_of(log_prob: LogProb, points: Array) -> Array:
    values = log_prob(points.copy())  # it may edit its argument
    check_values(values, len(points))
    return values


def value_and_score(log_prob: LogProb, points: Array) -> tuple[Array, Array]:
    """log_prob at each point, (n,), and its gradient there, (n, d), from one backward pass."""
    backward, values = make_vjp(log_prob)(points)
    check_values(values, len(points))
    return values, backward(np.ones(len(points)))


def check_log_prob(log_prob: LogProb, points: Array) -> None:
    """Refuse a log_prob that autograd cannot trace, or whose rows depend on each other."""
    require(callable(log_prob), f"log_prob must be a function, not {type(log_prob).__name__}")

    def traced(x: Array) -> Array:
        values = log_prob(x)
        if not isbox(values):
            raise TypeError("the result has no gradient, as with a box made by `where`")
        return values

    try:
        backward, values = make_vjp(traced)(points)
        scores = backward(np.ones(len(points)))
    except Exception as error:
        value_of(log_prob, points)  # a fault that is not autograd's raises its own error here
        raise ValueError(f"{USE_AUTOGRAD}. ({type(error).__name__}: {error})") from error
    check_values(values, len(points))
    require(np.isfinite(scores).all(), "log_prob's gradient is NaN or infinite")

    # If each value depends on its own point alone, weighting the values weights the gradients.
    weights = np.resize(ROW_WEIGHTS, len(points))
    leaks = np.abs(backward(weights) - weights[:, None] * scores)
    require(
        np.all(leaks <= ROUNDING * np.abs(scores).max(axis=0)),
        "log_prob's rows depend on each other, but row i of its result must come from row i of its"
        " argument alone. Give each sum, mean or norm axis=1, and write x[:, 0] for a coordinate",
    )
