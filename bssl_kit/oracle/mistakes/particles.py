"""SVGD and the mixture."""

from typing import Any

import numpy as np

from bssl_kit import mixture
from bssl_kit.oracle.mistakes.entry import CONVENTION, enter, replaces
from bssl_kit.oracle.mistakes.patching import rescaled
from bssl_kit.stein import plain as stein
from bssl_ref import Array

SVGD, MIXTURE = ("svgd",), ("mixture",)
RULE: dict[str, Any] = {"kind": CONVENTION, "models": SVGD, "fix": "use the case for that rule"}
WRONG_REPULSIONS = {  # the factor on it, and the symptom
    "repulsion_sign": (-1, "the repulsion attracts"),
    "repulsion_halved": (1 / 2, "the repulsion lacks its factor 2"),
    "repulsion_doubled": (2, "it is doubled, as by autodiff through both arguments of the kernel"),
    "repulsion_dropped": (0, "the repulsion is left out"),
}


@replaces(stein.squared_distances, models=SVGD, fix="square them")
def distances_not_squared(particles: Array) -> Array:
    """the distances are not squared."""
    return np.sqrt(stein.squared_distances(particles))


@replaces(stein.kernel_bandwidth, **RULE)
def bandwidth_median(squares: Array, rule: str | float) -> float:
    """h follows the "median" rule."""
    return stein.kernel_bandwidth(squares, "median")


@replaces(stein.kernel_bandwidth, **RULE)
def bandwidth_blackjax(squares: Array, rule: str | float) -> float:
    """h follows the "blackjax" rule."""
    return stein.kernel_bandwidth(squares, "blackjax")


@replaces(stein.median, kind=CONVENTION, models=SVGD, fix="use torch.quantile(values, 0.5)")
def bandwidth_lower_median(values: Array) -> float:
    """the median of an even count is the lower of the middle two, as torch.median's is."""
    return float(np.quantile(values, 0.5, method="lower"))


@replaces(stein.kernel_bandwidth, models=SVGD, fix="divide by log(n + 1)")
def bandwidth_no_log(squares: Array, rule: str | float) -> float:
    """h is the median itself."""
    return stein.median(squares) or 1.0


@replaces(stein.rbf_kernel, kind=CONVENTION, models=SVGD, fix="here it is exp(-d^2 / h)")
def kernel_two_h(squares: Array, h: float) -> Array:
    """the kernel is exp(-d^2 / 2h)."""
    return stein.rbf_kernel(squares, 2 * h)


@replaces(stein.rbf_kernel, models=SVGD, fix="negate the exponent")
def kernel_sign(squares: Array, h: float) -> Array:
    """the kernel exceeds 1."""
    return stein.rbf_kernel(squares, -h)


@replaces(stein.attraction, models=SVGD, fix="take the mean")
def attraction_sum(kernel: Array, scores: Array) -> Array:
    """the attraction is a sum over particles."""
    return len(kernel) * stein.attraction(kernel, scores)


@replaces(stein.attraction, models=SVGD, fix="weigh the other particle's")
def attraction_own_score(kernel: Array, scores: Array) -> Array:
    """the kernel weighs the particle's own score."""
    return kernel.mean(axis=1, keepdims=True) * scores


for name, (factor, symptom) in WRONG_REPULSIONS.items():
    formula: Any = {"replaced": stein.repulsion, "replacement": rescaled(stein.repulsion, factor)}
    enter(name, symptom, "use 2 / h * (x_i - x_j) * kernel", __name__, models=SVGD, **formula)


@replaces(mixture.component_log_densities, models=MIXTURE, fix="use the whole matrix")
def covariance_diagonal(points: Array, means: Array, covariances: Array) -> Array:
    """only the covariances' diagonals are used."""
    return mixture.component_log_densities(points, means, covariances * np.eye(means.shape[1]))


@replaces(mixture.component_log_densities, models=MIXTURE, fix="invert them")
def covariance_as_precision(points: Array, means: Array, covariances: Array) -> Array:
    """covariances are used as precisions."""
    return mixture.component_log_densities(points, means, np.linalg.inv(covariances))


@replaces(mixture.component_log_densities, models=MIXTURE, fix="add it, to normalise the density")
def determinant_dropped(points: Array, means: Array, covariances: Array) -> Array:
    """the components lack -log det / 2."""
    _, log_det = np.linalg.slogdet(covariances)
    return mixture.component_log_densities(points, means, covariances) + log_det / 2


@replaces(mixture.mix, models=MIXTURE, fix="the weights already sum to 1")
def mixture_extra_1_over_k(log_densities: Array, weights: Array) -> Array:
    """the density has a stray 1/K and integrates to 1/K."""
    return mixture.mix(log_densities, weights / len(weights))


@replaces(mixture.mix, models=MIXTURE, fix="use the weights")
def mixture_weights_ignored(log_densities: Array, weights: Array) -> Array:
    """the components are weighted equally."""
    return mixture.mix(log_densities, np.full(len(weights), 1 / len(weights)))


@replaces(mixture.mix, models=MIXTURE, fix="mix the densities, by log-sum-exp")
def mixture_logs_averaged(log_densities: Array, weights: Array) -> Array:
    """the log-densities are averaged."""
    return log_densities @ weights
