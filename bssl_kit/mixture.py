"""A variational Gaussian mixture with a Dirichlet-process prior (Blei and Jordan, 2006).

The weights come from breaking a stick: component k takes a Beta(1, concentration) share of what
is left. Each component's mean and precision have a normal-Wishart prior. Fitting alternates two
exact maximisations of one lower bound, so the bound never falls. n points, d dimensions, K
components; the updates are those of Bishop's Pattern Recognition and Machine Learning, 10.2.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bssl_ref import Array, Terms, as_rows, check_numbers, log_softmax, require

__all__ = ["Mixture", "fit_mixture"]

MAX_SIZE = 100_000_000  # components x (points + dimensions) x dimensions: about 2.4 GB

log_gamma = np.vectorize(math.lgamma, otypes=[float])


def digamma(x: Array) -> Array:
    """The derivative of log Gamma: ten steps of its recurrence, then its asymptotic series."""
    y = x + 10
    series = np.polyval([691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12, 0], y**-2)
    return np.log(y) - 0.5 / y + series - np.sum(1 / (x[..., None] + np.arange(10)), axis=-1)


def component_log_densities(points: Array, means: Array, covariances: Array) -> Array:
    """log N(point; mean_k, covariance_k), (n, K)."""
    whiten = np.linalg.inv(np.linalg.cholesky(covariances))
    residuals = whiten @ (points.T - means[:, :, None])
    half_log_det = np.log(np.diagonal(whiten, axis1=1, axis2=2)).sum(axis=1)
    squares = np.einsum("kdn,kdn->nk", residuals, residuals)
    return half_log_det - 0.5 * (squares + points.shape[1] * np.log(2 * np.pi))


def mix(log_densities: Array, weights: Array) -> Array:
    """log of the weighted sum of the components' densities, (n,)."""
    return np.logaddexp.reduce(np.log(weights) + log_densities, axis=1)


def density_terms(points: Array, weights: Array, means: Array, covariances: Array) -> Terms:
    components = component_log_densities(points, means, covariances)
    return {"component_log_density": components, "log_density": mix(components, weights)}


@dataclass(frozen=True)
class Mixture:
    """The components that stayed on, heaviest first, and the bound after each iteration."""

    weights: Array  # (K,)
    means: Array  # (K, d)
    covariances: Array  # (K, d, d)
    bounds: Array

    def log_density(self, points: ArrayLike) -> Array:
        """The normalised log-density of what `sample` draws, (n,)."""
        points = as_rows("points", points, self.means.shape[1])
        parts = self.weights, self.means, self.covariances
        blocks = np.array_split(points, points.size // 100_000 + 1)
        return np.concatenate([density_terms(block, *parts)["log_density"] for block in blocks])

    def sample(self, n: int, rng: np.random.Generator | int) -> Array:
        """n independent draws, (n, d)."""
        check_numbers(0, Integral, n=n)
        rng = np.random.default_rng(rng)
        component = rng.choice(len(self.weights), n, p=self.weights)
        draws = rng.standard_normal((n, self.means.shape[1]))
        for k, factor in enumerate(np.linalg.cholesky(self.covariances)):
            draws[component == k] = self.means[k] + draws[component == k] @ factor.T
        return draws


class Prior(NamedTuple):
    concentration: float
    mean: Array  # (d,)
    mean_precision: float
    dof: float
    scatter: Array  # (d, d), the inverse of the Wishart's scale


class Posterior(NamedTuple):
    taken: Array  # the Beta distribution of each stick's share has parameters (taken, left)
    left: Array
    mean: Array  # the rest are the prior's fields, with a leading axis K
    mean_precision: Array
    dof: Array
    scatter: Array


def update_components(points: Array, responsibilities: Array, prior: Prior) -> Posterior:
    """The best posterior over weights, means and precisions, given responsibilities, (n, K)."""
    counts = responsibilities.sum(axis=0)
    later = np.append(np.cumsum(counts[:0:-1])[::-1], 0)
    precision = prior.mean_precision + counts
    mean = (prior.mean_precision * prior.mean + responsibilities.T @ points) / precision[:, None]
    residuals, offset = points.T - mean[:, :, None], mean - prior.mean
    scatter = (residuals * responsibilities.T[:, None]) @ residuals.swapaxes(1, 2)
    scatter += prior.scatter + prior.mean_precision * offset[:, :, None] * offset[:, None]
    return Posterior(
        1 + counts, prior.concentration + later, mean, precision, prior.dof + counts, scatter
    )


def update_responsibilities(points: Array, q: Posterior) -> Array:
    """The best log-probability of each point's component, (n, K), given the posterior."""
    d, total = points.shape[1], digamma(q.taken + q.left)
    log_left = np.append(0, np.cumsum(digamma(q.left) - total)[:-1])
    log_weights = digamma(q.taken) - total + log_left
    # Uncertainty about a component costs it this much, against using its expected precision.
    doubt = d * np.log(q.dof / 2) - digamma((q.dof[:, None] - np.arange(d)) / 2).sum(axis=1)
    doubt += d / q.mean_precision
    log_densities = component_log_densities(points, q.mean, q.scatter / q.dof[:, None, None])
    return log_softmax(log_densities + (log_weights - doubt / 2))


def log_normalizer(p: Prior | Posterior) -> Array:
    """log of the integral of an unnormalised normal-Wishart, less what cancels in the bound."""
    d, dof = p.mean.shape[-1], np.asarray(p.dof)
    gammas = log_gamma((dof[..., None] - np.arange(d)) / 2).sum(axis=-1)
    return gammas - (dof * np.linalg.slogdet(p.scatter)[1] + d * np.log(p.mean_precision)) / 2


def lower_bound(responsibilities: Array, q: Posterior, prior: Prior) -> float:
    """The bound on log p(points), where q is update_components of these responsibilities."""
    used = responsibilities[responsibilities > 0]
    sticks = log_gamma(q.taken) + log_gamma(q.left) - log_gamma(q.taken + q.left)
    components = sticks + np.log(prior.concentration) + log_normalizer(q) - log_normalizer(prior)
    constant = len(responsibilities) * len(prior.mean) * np.log(np.pi) / 2
    return float(components.sum() - used @ np.log(used) - constant)


def seed_components(points: Array, n_components: int, rng: np.random.Generator) -> Array:
    """One-hot responsibilities: each point joins the nearest of some well-spread points."""
    nearest, owner = np.full(len(points), np.inf), np.zeros(len(points), dtype=int)
    centre = int(rng.integers(len(points)))
    for k in range(n_components):
        squares = np.sum((points - points[centre]) ** 2, axis=1)
        owner[squares < nearest], nearest = k, np.minimum(squares, nearest)
        if not nearest.any():
            break
        centre = rng.choice(len(points), p=nearest / nearest.sum())
    one_hot = np.eye(owner.max() + 1)[owner]
    return one_hot[:, np.argsort(-one_hot.sum(axis=0))]  # the prior expects the large ones first


def ascend(points: Array, responsibilities: Array, prior: Prior, max_iterations: int) -> Mixture:
    """Alternate the two updates until the bound settles, and keep the components still in use."""
    bounds: list[float] = []
    for _ in range(max_iterations):
        q = update_components(points, responsibilities, prior)
        bounds.append(lower_bound(responsibilities, q, prior))
        if len(bounds) > 1 and bounds[-1] - bounds[-2] < 1e-3:
            break
        responsibilities = np.exp(update_responsibilities(points, q))
    counts = q.taken - 1
    on = np.argsort(-counts)[: max(1, np.sum(counts > 0.5))]
    covariances = q.scatter[on] / q.dof[on, None, None]
    return Mixture(counts[on] / counts[on].sum(), q.mean[on], covariances, np.array(bounds))


def fit_mixture(
    points: ArrayLike,
    *,
    max_components: int = 25,
    rng: np.random.Generator | int = 0,
    max_iterations: int = 500,
) -> Mixture:
    """Fit a mixture to points, (n, d). The prior takes its location and scale from them."""
    points = as_rows("points", points)
    (n, d), rng = points.shape, np.random.default_rng(rng)
    require(n, "points is empty")
    check_numbers(1, Integral, max_components=max_components, max_iterations=max_iterations)
    size = min(max_components, n) * (n + max(d, min(max_components, n))) * d
    require(size <= MAX_SIZE, f"components x points x d is {size:,}; the limit is {MAX_SIZE:,}")

    centred, varies = points - points.mean(axis=0), np.ptp(points, axis=0) > 0
    variance = np.mean(centred**2, axis=0)
    variance = np.where(varies, variance, variance[varies].mean() if varies.any() else 1.0)
    # The small diagonal keeps a flat direction's variance positive without touching the updates.
    scatter = centred.T @ centred / n + np.diag(1e-6 * variance)
    # An empty component has half the points' covariance. A narrower one wins by overfitting.
    prior = Prior(1.0, points.mean(axis=0), 0.01, d, scatter * d / 2)

    # Past a few dimensions, a needless component clings to its first points. So start again with
    # half as many as stayed on, down to one, and keep the fit with the best bound.
    fits, n_components = [], min(max_components, n)
    while n_components:
        start = seed_components(centred / np.sqrt(variance), n_components, rng)
        fits.append(ascend(points, start, prior, max_iterations))
        n_components = len(fits[-1].weights) // 2
    return max(fits, key=lambda fit: fit.bounds[-1])
