"""Call a user's log_prob or score, and refuse one whose gradient would be wrong."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from autograd import elementwise_grad, make_vjp
from autograd.tracer import isbox

from bssl_ref import Array, as_numbers, require, standardization

LogProb = Callable[[Array], Array]  # (n, d) to (n,)
Score = Callable[[Array], Array]  # (n, d) to (n, d)

ROW_WEIGHTS = [1.0, 2.0, 4.0]  # powers of 2, by which a product is exact
ROUNDING = 1e-8  # of a gradient, as a share of the largest in its column
VALUE_ROUNDING = 1e-13  # of a log-density, as a share of the largest
DIFFERENCE_STEPS = [1e-4, -1e-4, 1e-5, -1e-5]  # in the points' standard deviations
SLOPE_TOLERANCE = 0.01  # as a share of the slope
NOISE = 1e-6  # less than this share of a score is rounding, in single precision too
NOISE_CALLS = 4  # two minibatches can be the same by chance
AVERAGED_CALLS = 8  # of a noisy score

FIRST_NODES = np.array([0, 0.35, 0.65, 1])  # of an integral, as shares of its line
MAX_NODES = 40
MAX_ERROR = 0.05  # of an integral, in nats, on average over the rows
DECISIVE = 5.0  # nats. A larger integral settles a Metropolis test, so its error counts for less

USE_AUTOGRAD = (
    "autograd cannot differentiate log_prob. Write it with autograd.numpy or autograd.scipy, not"
    " NumPy or SciPy, and assign to no array's entries. Or give svgd its gradient as score="
)
COUPLED_ROWS = (
    "log_prob's rows depend on each other, but row i of its result must come from row i of its"
    " argument alone. Give each sum, mean or norm axis=1, and write x[:, 0] for a coordinate"
)
WRONG_GRADIENT = (
    "autograd's gradient of log_prob does not match its values. It is silently wrong for `where=`"
    " in a sum or a mean (multiply by the mask), and for a negative axis in repeat or transpose"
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


def is_noisy(function: LogProb | Score, points: Array, tolerance: float) -> bool:
    """Whether a second call gives another answer, as with a new minibatch."""
    first, *others = (np.array(function(points.copy())) for _ in range(NOISE_CALLS))
    return any(np.any(abs(b - first) > tolerance * abs(first).max(axis=0)) for b in others)


def matches_differences(log_prob: LogProb, points: Array, values: Array, scores: Array) -> bool:
    """Compare the scores with finite differences. The rows share out the coordinates."""
    n, d = points.shape
    is_moved = np.arange(n)[:, None] % min(n, d) == np.arange(d) % min(n, d)
    lengths = 1 + np.arange(d) / d  # unequal, so that two errors do not cancel
    directions = is_moved * lengths * standardization(points)[1]
    differences = [(log_prob(points + h * directions) - values) / h for h in DIFFERENCE_STEPS]
    # Curvature, a kink and rounding each show as disagreement among the differences themselves.
    slopes = np.sum(scores * directions, axis=1)
    allowed = len(differences) * np.ptp(differences, axis=0) + SLOPE_TOLERANCE * np.abs(slopes)
    errors = np.abs(np.mean(differences, axis=0) - slopes)
    return not np.any(errors > allowed + VALUE_ROUNDING * abs(values).max() / max(DIFFERENCE_STEPS))


def has_coupled_rows(log_prob: LogProb, points: Array, values: Array) -> bool:
    """Whether moving half of the points changes the values of the other half."""
    in_first_half = np.arange(len(points)) < len(points) // 2
    for is_moved in in_first_half, ~in_first_half:
        moved = points + np.outer(is_moved, standardization(points)[1])
        if np.any(abs(log_prob(moved) - values)[~is_moved] > VALUE_ROUNDING * abs(values).max()):
            return True
    return False


def check_log_prob(log_prob: LogProb, points: Array) -> None:
    """Refuse a log_prob that autograd cannot trace or gets wrong, or whose rows are coupled."""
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
    is_separate = np.all(leaks <= ROUNDING * np.abs(scores).max(axis=0))
    if is_noisy(log_prob, points, 0):  # its values cannot be compared from call to call
        require(is_separate, f"Either {COUPLED_ROWS}. Or {WRONG_GRADIENT}")
    elif not (is_separate and matches_differences(log_prob, points, values, scores)):
        is_coupled = has_coupled_rows(log_prob, points, values)
        raise ValueError(COUPLED_ROWS if is_coupled else WRONG_GRADIENT)


def line_integral(score: Score, start: Array, end: Array) -> Array:
    """The score's integral along each line, (n,), or NaN. Each call halves the worst trapezoid."""

    def slope_at(shares: Array) -> Array:
        return np.sum(score(start + shares[:, None] * (end - start)) * (end - start), axis=1)

    rows = np.arange(len(start))
    nodes = np.tile(FIRST_NODES, (len(start), 1))
    slopes = np.column_stack([slope_at(shares) for shares in nodes.T])
    while True:
        widths = np.diff(nodes)
        bends = np.pad(np.abs(np.diff(np.diff(slopes) / widths)), [(0, 0), (1, 1)], mode="edge")
        errors = widths**2 * (bends[:, :-1] + bends[:, 1:]) / 24  # width^3 * curvature / 12
        integrals = np.sum(widths * (slopes[:, :-1] + slopes[:, 1:]) / 2, axis=1)
        doubts = errors.sum(axis=1) / np.maximum(1, np.abs(integrals) / DECISIVE)
        if nodes.shape[1] == MAX_NODES or np.fmin(doubts, 1).mean() < MAX_ERROR:
            return np.where(doubts < 1, integrals, np.nan)
        worst = errors.argmax(axis=1)
        middles = nodes[rows, worst] + widths[rows, worst] / 2
        nodes = np.column_stack([nodes, middles])
        slopes = np.column_stack([slopes, slope_at(middles)])
        in_order = rows[:, None], nodes.argsort(axis=1)
        nodes, slopes = nodes[in_order], slopes[in_order]


class Target:
    """What svgd is given, a log_prob or a score, behind one interface."""

    def __init__(self, log_prob: LogProb | None, score: Score | None, start: Array) -> None:
        require((log_prob is None) != (score is None), "give exactly one of log_prob and score")
        if log_prob is not None:
            check_log_prob(log_prob, start)
        self.log_prob, self.start = log_prob, start
        self.gradient = elementwise_grad(log_prob) if score is None else score

    @cached_property
    def is_noisy(self) -> bool:
        return is_noisy(self.score, self.start, NOISE)

    def trial_score(self, points: Array) -> Array:
        """The score, (n, d), at points that may be refused, so that it need not be finite."""
        scores = as_numbers("the score must be real numbers", self.gradient(points.copy()))
        shape = points.shape
        require(scores.shape == shape, f"the score must be {shape}, not {scores.shape}")
        return scores

    def score(self, points: Array) -> Array:
        log_prob = self.log_prob
        scores = value_and_score(log_prob, points)[1] if log_prob else self.trial_score(points)
        require(np.isfinite(scores).all(), "the score is NaN, infinite or masked")
        return scores

    def steady_score(self, points: Array) -> Array:
        calls = AVERAGED_CALLS if self.is_noisy else 1
        return np.mean([self.score(points) for _ in range(calls)], axis=0)

    def rise(self, start: Array, end: Array) -> Array:
        """The log-density at each end less that at its start, (n,)."""
        if self.log_prob is None:
            return line_integral(self.trial_score, start, end)
        return self.log_prob(end.copy()) - self.log_prob(start.copy())
