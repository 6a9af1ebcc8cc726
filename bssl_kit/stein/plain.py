"""Stein variational gradient descent (Liu and Wang, 2016), for any log-density.

n particles in d dimensions move together, each along

    direction(x_i) = mean over j of [ k(x_j, x_i) * score(x_j)  +  d k(x_j, x_i) / d x_j ]
                                      attraction, to high density   repulsion, from each other

with the kernel k(a, b) = exp(-|a - b|^2 / h), and score the gradient of the log-density.
"""

import numpy as np

from bssl_ref import AdamState, Array, Terms, adam_step, as_rows, check_numbers, require

MAX_PARTICLES = 10_000  # a step holds about three n x n matrices: 2.4 GB at the limit
ROUNDING = 1e-14  # the share of a squared norm that rounding leaves between equal particles
MAX_SPAN = 1e150  # of a coordinate over the particles. Beyond it, squared distances overflow


def check_particles(particles: Array) -> None:
    n = len(particles)
    require(1 <= n <= MAX_PARTICLES, f"particles has {n} rows; the limit is 1 to {MAX_PARTICLES}")
    is_small = np.ptp(particles, axis=0).max() <= MAX_SPAN
    require(is_small, f"particles are over {MAX_SPAN:g} apart, which overflows: use larger units")


def squared_distances(particles: Array) -> Array:
    """|x_i - x_j|^2, (n, n), from inner products, so that no (n, n, d) array is formed."""
    centred = particles - particles.mean(axis=0)
    norms = np.sum(centred**2, axis=1)
    squares = norms[:, None] + norms[None, :] - 2 * centred @ centred.T
    squares[squares < ROUNDING * norms[:, None]] = 0
    np.fill_diagonal(squares, 0)
    return squares


def median(values: Array) -> float:
    """np.median, with one partial sort where it makes three."""
    half = values.size // 2
    parted = np.partition(values, half, axis=None)  # the smaller half comes first, in any order
    if values.size % 2 == 1:
        return parted[half]
    return (parted[:half].max() + parted[half]) / 2


def kernel_bandwidth(squares: Array, rule: str | float) -> float:
    """h, by a median rule or as given. It is 1 where the median is 0, as with one particle."""
    n = len(squares)
    if rule not in ("median", "blackjax"):
        is_positive = not isinstance(rule, str) and 0 < rule < np.inf
        choices = '"median", "blackjax" or a positive number'
        require(is_positive, f"bandwidth must be {choices}, not {rule!r}")
        return float(rule)
    if n == 1:
        return 1.0
    if rule == "median":  # Liu's code: all n^2 squared distances, the diagonal's zeros included
        h = median(squares) / np.log(n + 1)
    else:  # the distinct pairs' distances, squared after taking the median
        below_diagonal = np.tri(n, k=-1, dtype=bool)
        h = median(np.sqrt(squares[below_diagonal])) ** 2 / np.log(n)
    return h if h > 0 else 1.0


def rbf_kernel(squares: Array, h: float) -> Array:
    return np.exp(-squares / h)


def attraction(kernel: Array, scores: Array) -> Array:
    """The mean over j of k(x_j, x_i) * score(x_j), (n, d)."""
    return kernel @ scores / len(kernel)


def repulsion(kernel: Array, particles: Array, h: float) -> Array:
    """The mean over j of d k(x_j, x_i) / d x_j = (2 / h) * (x_i - x_j) * k(x_j, x_i), (n, d)."""
    x = particles - particles.mean(axis=0)
    weighted_differences = x * kernel.sum(axis=1, keepdims=True) - kernel @ x
    return 2 / h * weighted_differences / len(kernel)


def stein_terms(particles: Array, scores: Array, *, bandwidth: str | float = "median") -> Terms:
    """The direction, (n, d), beside each term that went into it."""
    particles, scores = as_rows("particles", particles), as_rows("scores", scores)
    check_particles(particles)
    shape = particles.shape
    require(scores.shape == shape, f"scores must be {shape}, as particles is, not {scores.shape}")
    with np.errstate(under="ignore"):  # the kernel of a distant pair is 0
        squares = squared_distances(particles)
        h = kernel_bandwidth(squares, bandwidth)
        kernel = rbf_kernel(squares, h)
        pull = attraction(kernel, scores)
        push = repulsion(kernel, particles, h)
    return {
        "squared_distances": squares,
        "bandwidth": np.array(h),
        "kernel": kernel,
        "attraction": pull,
        "repulsion": push,
        "direction": pull + push,
    }


def svgd_step(
    state: AdamState, scores: Array, *, learning_rate: float, bandwidth: str | float = "median"
) -> AdamState:
    """Move the particles, state.position, one Adam step along the direction."""
    check_numbers(0, learning_rate=learning_rate)
    direction = stein_terms(state.position, scores, bandwidth=bandwidth)["direction"]
    with np.errstate(under="ignore"):
        return adam_step(state, -direction, learning_rate)
