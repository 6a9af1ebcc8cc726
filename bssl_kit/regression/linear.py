"""Bayesian linear regression, which bssl_kit.regression mixes into its predictions.

y = x w + noise. The prior on w is N(0, noise variance / ridge), and that on the noise's logarithm
is flat. Both integrate out, which leaves a Student's t for a new y. The ridge is the one with the
highest marginal likelihood. x is (B, D) and y is (B,), both standardised.
"""

import math
from typing import NamedTuple

import numpy as np

from bssl_ref import Array

RIDGES = np.logspace(-6, 6, 49)


def with_intercept(x: Array) -> Array:
    return np.column_stack([x, np.ones(len(x))])


class LinearPosterior(NamedTuple):
    """The posterior over w. Its precision is x^T x + ridge I, over the noise variance."""

    mean: Array  # (D + 1,)
    axes: Array  # (R, D + 1), the eigenvectors of x^T x that the rows span
    eigenvalues: Array  # (R,)
    ridge: float
    noise_variance: float
    dof: int

    def location_and_scale(self, x: Array) -> tuple[Array, Array]:
        """Of each row's Student's t, (B,)."""
        x = with_intercept(x)
        along = x @ self.axes.T
        across = x - along @ self.axes  # no row has tested this part, so it keeps the prior
        leverage = np.sum(along**2 / (self.eigenvalues + self.ridge), axis=1)
        leverage += np.sum(across**2, axis=1) / self.ridge
        return x @ self.mean, np.sqrt(self.noise_variance * (1 + leverage))

    def log_density(self, x: Array, y: Array) -> Array:
        location, scale = self.location_and_scale(x)
        power = (self.dof + 1) / 2
        log_peak = math.lgamma(power) - math.lgamma(self.dof / 2) - np.log(self.dof * np.pi) / 2
        return log_peak - power * np.log1p(((y - location) / scale) ** 2 / self.dof) - np.log(scale)

    def sample(self, x: Array, n: int, rng: np.random.Generator) -> Array:
        """n draws of y for each row, (n, B)."""
        location, scale = self.location_and_scale(x)
        return location + scale * rng.standard_t(self.dof, (n, len(x)))


def fit_linear(x: Array, y: Array) -> LinearPosterior:
    x, n = with_intercept(x), len(x)
    left, singular_values, axes = np.linalg.svd(x, full_matrices=False)
    eigenvalues = singular_values**2

    def fit(ridge: float) -> LinearPosterior:
        mean = (y @ left * singular_values / (eigenvalues + ridge)) @ axes
        squares = np.sum((y - x @ mean) ** 2) + ridge * np.sum(mean**2)
        return LinearPosterior(mean, axes, eigenvalues, ridge, squares / n, dof=n)

    def log_marginal_likelihood(model: LinearPosterior) -> float:
        """Up to a constant."""
        log_det = np.sum(np.log1p(eigenvalues / model.ridge))
        return -(n * np.log(model.noise_variance) + log_det) / 2

    return max(map(fit, RIDGES), key=log_marginal_likelihood)
