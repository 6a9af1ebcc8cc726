"""Coordinates in which the target is close to a standard normal, whatever its units.

They are those in which the particles and their scores have the same covariance, as in the sampler
nutpie. For a Gaussian target that is exact, however far the particles still are from it.
"""

from typing import NamedTuple

import numpy as np

from bssl_ref import Array

PARTICLES_PER_DIMENSION = 2  # with no more than this, each coordinate is only scaled
MIN_VARIANCE = 0.01  # of the whitened particles, which bounds the unit where the score is constant
USUAL_SHARE = 0.9  # of the rows, which set a column's usual deviation from its median
MAX_DEVIATIONS = 2.0  # a row counts as no farther out than this many of those
MAX_WIDTH = 1e140  # beyond it, squares soon overflow


def times(rows: Array, matrix: Array) -> Array:
    return rows * matrix if matrix.ndim == 1 else rows @ matrix


class Whitening(NamedTuple):
    axes: Array  # (d, d), with a unit step in each row; or just the diagonal, (d,)
    inverse: Array

    def unwhiten(self, moves: Array) -> Array:
        return times(moves, self.axes)

    def whiten(self, moves: Array) -> Array:
        return times(moves, self.inverse)

    def whiten_scores(self, scores: Array) -> Array:
        return times(scores, self.axes.T)


def centred_and_tamed(table: Array) -> Array:
    """Rows whose inner products are a covariance in which no far row counts for much."""
    deviations = np.abs(table - np.median(table, axis=0))
    usual = np.quantile(deviations, USUAL_SHARE, axis=0)
    farthest = np.max(deviations[:, usual > 0] / usual[usual > 0], axis=1, initial=MAX_DEVIATIONS)
    weights = farthest**-2 / np.sum(farthest**-2)
    return np.sqrt(weights)[:, None] * (table - weights @ table)


def check_widths(widths: Array) -> None:
    if not np.all((widths > 0) & (widths < MAX_WIDTH)):
        raise FloatingPointError(
            "svgd diverged: along some direction, the target has infinite mass (check its sign and"
            " its prior) or no width"
        )


def fit_whitening(particles: Array, scores: Array) -> Whitening:
    n, d = particles.shape
    x, s = np.hsplit(centred_and_tamed(np.hstack([particles, scores])), 2)
    if n <= PARTICLES_PER_DIMENSION * d:
        std = np.linalg.norm(x, axis=0)
        check_widths(std)
        whitened_std = np.sqrt(np.maximum(std * np.linalg.norm(s, axis=0), MIN_VARIANCE))
        return Whitening(std / whitened_std, whitened_std / std)

    factor = np.linalg.qr(x).R  # of the covariance, whose own entries would lose precision
    check_widths(np.abs(np.diag(factor)))
    _, variances, rotation = np.linalg.svd(s @ factor.T, full_matrices=False)
    whitened_std = np.sqrt(np.maximum(variances, MIN_VARIANCE))
    axes = rotation @ factor / whitened_std[:, None]
    return Whitening(axes, np.linalg.inv(factor) @ rotation.T * whitened_std)
