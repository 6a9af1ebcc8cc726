"""What n Markov chains have seen, and one draw from each that together stand for all the rest.

The draws are chosen as in kernel herding (Chen, Welling and Smola, 2010): greedily, so that the
mean of some features over them is close to its mean over every draw. No history is kept.
"""

from __future__ import annotations

import numpy as np

from bssl_ref import Array, standardization

__all__: list[str] = []

TOLERANCE = 0.2  # of a feature's mean, over the largest error expected of n independent draws
PRECISION = 0.17  # the standard error of a feature's mean over one chain, at which they may stop
MAX_R_HAT = 1.1
MAX_DRIFT = 6.0  # of the bulk's features from their first draw, in standard errors


class Draws:
    def __init__(self, points: Array) -> None:
        self.mean, self.std = standardization(points)
        self.median = np.median(points, axis=0)
        self.width = np.median(np.abs(points - self.median), axis=0)
        self.chosen = points.copy()
        self.sums = self.features(points)  # over each chain's draws
        self.sum_of_squares = np.sum(self.sums**2, axis=0)
        self.first, self.length = self.sums.mean(axis=0), 1

    def features(self, points: Array) -> Array:
        """Each coordinate's place and size, (n, 4 d), in the tails and then in the bulk."""
        reach = np.sqrt(len(points))  # none of n points is more standard deviations out than this
        tails = np.clip((points - self.mean) / self.std, -reach, reach)
        bulk = np.tanh((points - self.median) / self.width)
        return np.hstack([tails, tails**2 / 2, bulk, bulk**2])

    def errors(self, points: Array) -> Array:
        return self.features(points).mean(axis=0) - self.sums.mean(axis=0) / self.length

    def add(self, points: Array) -> None:
        """Count each chain's next draw, and choose it if that makes the errors smaller."""
        features = self.features(points)
        self.sums += features
        self.sum_of_squares += np.sum(features**2, axis=0)
        self.length += 1

        errors = self.errors(self.chosen)
        changes = (features - self.features(self.chosen)) / len(points)
        for i, change in enumerate(changes):
            changed = errors + change
            if changed @ changed < errors @ errors:
                self.chosen[i], errors = points[i], changed

    def agree_with(self, points: Array) -> bool:
        n, n_features = self.sums.shape
        largest_by_chance = np.sqrt(2 * np.log(n_features) / n)
        allowed = max(TOLERANCE * largest_by_chance, np.abs(self.errors(self.chosen)).max())
        return bool(np.abs(self.errors(points)).max() <= allowed)

    def are_precise(self) -> bool:
        return bool(np.std(self.sums / self.length, axis=0).max() < PRECISION)

    def have_mixed(self) -> bool:
        """Whether each chain has ranged about as widely as all (R-hat), with no common drift."""
        chain_means = self.sums / self.length
        mean = chain_means.mean(axis=0)
        variance = self.sum_of_squares / (len(self.sums) * self.length) - mean**2
        within = variance - chain_means.var(axis=0)
        _, drift = np.split(np.abs(self.first - mean) / np.sqrt(variance / len(self.sums)), 2)
        return bool(np.all(variance < MAX_R_HAT**2 * within) and np.all(drift < MAX_DRIFT))
