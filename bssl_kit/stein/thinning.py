"""What n Markov chains have seen, and one draw from each that together stand for all the rest.

The draws are chosen as in kernel herding (Chen, Welling and Smola, 2010): greedily, so that the
mean of some features over them is close to its mean over every draw. No history is kept.
The features of position would miss a wrong width within distant modes, so the scores' are added.
"""

import numpy as np

from bssl_kit.log_prob import Score
from bssl_ref import Array, standardization

TOLERANCE = 0.2  # of a feature's mean, over the largest error expected of n independent draws
PRECISION = 0.17  # the standard error of a feature's mean over one chain, at which they may stop
MAX_R_HAT = 1.1
MAX_DRIFT = 6.0  # of the bulk's features from their first draw, in standard errors
POSITIONS, BULK = [0, 1], 1  # among the three kinds of feature


def two_moments(table: Array, mean: Array, std: Array) -> Array:
    reach = np.sqrt(len(table))  # none of n points is more standard deviations out than this
    standardized = np.clip((table - mean) / std, -reach, reach)
    return np.hstack([standardized, standardized**2 / 2])


class Draws:
    def __init__(self, points: Array, score: Score) -> None:
        self.score = score
        self.scaling, self.score_scaling = standardization(points), standardization(score(points))
        self.median = np.median(points, axis=0)
        self.width = np.median(np.abs(points - self.median), axis=0)
        self.chosen, self.chosen_features = points.copy(), self.features(points)
        self.sums = self.chosen_features.copy()  # over each chain's draws
        self.sum_of_squares = np.sum(self.sums**2, axis=0)
        self.first, self.length = self.sums.mean(axis=0), 1

    def features(self, points: Array) -> Array:
        """(n, 3, 2 d): the first two moments of the tails, of the bulk and of the scores."""
        tails = two_moments(points, *self.scaling)
        bulk = np.tanh((points - self.median) / self.width)
        scores = two_moments(self.score(points), *self.score_scaling)
        return np.stack([tails, np.hstack([bulk, bulk**2]), scores], axis=1)

    def errors(self, features: Array) -> Array:
        return features.mean(axis=0) - self.sums.mean(axis=0) / self.length

    def add(self, points: Array) -> None:
        """Count each chain's next draw, and choose it if that makes the errors smaller."""
        features = self.features(points)
        self.sums += features
        self.sum_of_squares += np.sum(features**2, axis=0)
        self.length += 1

        errors = self.errors(self.chosen_features)
        for i, change in enumerate((features - self.chosen_features) / len(points)):
            changed = errors + change
            if np.vdot(changed, changed) < np.vdot(errors, errors):
                self.chosen[i], self.chosen_features[i], errors = points[i], features[i], changed

    def agree_with(self, points: Array) -> bool:
        own_errors = np.abs(self.errors(self.chosen_features))
        largest_by_chance = np.sqrt(2 * np.log(own_errors.size) / len(points))
        allowed = max(TOLERANCE * largest_by_chance, own_errors.max())
        return bool(np.abs(self.errors(self.features(points))).max() <= allowed)

    def are_precise(self) -> bool:
        return bool(np.std(self.sums / self.length, axis=0)[POSITIONS].max() < PRECISION)

    def have_mixed(self) -> bool:
        """Whether each chain has ranged about as widely as all (R-hat), with no common drift."""
        chain_means = self.sums / self.length
        mean = chain_means.mean(axis=0)
        variance = self.sum_of_squares / (len(self.sums) * self.length) - mean**2
        within = variance - chain_means.var(axis=0)
        drift = np.abs(self.first - mean) / np.sqrt(variance / len(self.sums))
        has_ranged = variance < MAX_R_HAT**2 * within
        return bool(has_ranged[POSITIONS].all() and drift[BULK].max() < MAX_DRIFT)
