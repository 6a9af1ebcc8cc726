"""Whether SVGD's particles have converged, by a test that does not depend on the units.

Stein's identity says that, under the target and along any axis,

    E[score] = 0    and    E[-score * (x - centre)] = 1.

On a Gaussian target, the second is the particles' variance over the right one. With many
dimensions or few particles, SVGD leaves that below 1 however long it runs. So a narrow cloud
counts as converged if its attraction balances its repulsion.
"""

from __future__ import annotations

import numpy as np

from bssl_ref import AdamState, Array, Terms

__all__: list[str] = []

MAX_OFFSET = 0.2  # of the mean score, in standard deviations of the score
MIN_VARIANCE, MAX_VARIANCE = 0.75, 1.5  # as shares of the target's
MIN_BALANCE = 0.85  # attraction over repulsion
LONE_OFFSET = 0.01  # one particle has no spread, so its score must fall to this share of its past
STANDARD_ERRORS = 4.5  # allowed for a noisy score


class ConvergenceTest:
    """Stein's identity over some steps, along the principal axes of the first one's particles."""

    def __init__(self, state: AdamState) -> None:
        n = len(state.position)
        self.centre = state.position.mean(axis=0)
        _, _, axes = np.linalg.svd(state.position - self.centre, full_matrices=False)
        self.axes = axes[: n - 1].T  # n particles span at most n - 1 directions
        self.negligible_score = LONE_OFFSET * np.sqrt(np.mean(state.mean_square)) if n == 1 else 0
        self.history: list[Terms] = []

    def add(self, particles: Array, scores: Array, terms: Terms) -> None:
        """Record one step, given its stein_terms."""

        def inward(force: Array, centre: Array) -> Array:
            return -np.mean((force @ self.axes) * ((particles - centre) @ self.axes), axis=0)

        every_way = np.hstack([scores, scores @ self.axes])  # the coordinates, then the axes
        net_force = terms["attraction"] + MIN_BALANCE * terms["repulsion"]
        self.history.append(
            {
                "mean_score": every_way.mean(axis=0),
                "score_std": every_way.std(axis=0),
                "variance": inward(scores, self.centre),
                "net_pull": inward(net_force, particles.mean(axis=0)),
            }
        )

    def estimate(self, name: str) -> tuple[Array, Array]:
        """A statistic's mean over the steps, and how far noise could have moved that."""
        values = np.array([step[name] for step in self.history])
        return values.mean(axis=0), STANDARD_ERRORS * values.std(axis=0) / np.sqrt(len(values))

    def failure(self) -> str | None:
        """What is wrong with the particles, and the remedy. None if they have converged."""
        mean_score, mean_score_error = self.estimate("mean_score")
        score_std, _ = self.estimate("score_std")
        variance, variance_error = self.estimate("variance")
        net_pull, net_pull_error = self.estimate("net_pull")

        allowed = MAX_OFFSET * score_std + mean_score_error + self.negligible_score
        if not np.all((np.abs(mean_score) <= allowed) & np.isfinite(allowed)):
            return "have not reached the target. Raise steps or learning_rate"
        if np.any(variance - variance_error > MAX_VARIANCE):
            return "are wider than the target. Raise steps, or lower learning_rate"
        is_narrow = variance + variance_error < MIN_VARIANCE
        if np.any(is_narrow & (net_pull + net_pull_error <= 0)):
            return "are narrower than the target, whose mass may be infinite. Raise steps"
        return None
