"""Whether particles have converged, when no Markov chains can vouch for them.

Stein's identity says that, under the target, along any axis and for any smooth f,

    E[score] = 0    and    E[-score * f(x)] / E[f'(x)] = 1.

On a Gaussian target, the second is the particles' variance over the right one. It is tested with
f(x) = x along the whitened axes, and with f = tanh along the coordinates, at the scale of the
middle half of the particles, so that a few far ones cannot hide a collapse of the rest.
"""

import numpy as np

from bssl_kit.log_prob import Target
from bssl_kit.stein.whitening import fit_whitening
from bssl_ref import Array

MAX_OFFSET = 0.2  # of the mean score, in standard deviations of the score
MIN_VARIANCE, MAX_VARIANCE = 0.85, 1.5  # as shares of the target's
LONE_OFFSET = 0.01  # one particle has no spread, so its score must fall to this share of its first
NOISY_CALLS = 25  # over which a noisy score is averaged
USUAL_SHARE, USUAL_ERRORS = 0.9, 2.5  # 2.5 times a normal's 90% deviation is 4 standard ones
ADVICE = "Raise steps, use more particles, or leave out bandwidth= if you gave it"


def estimate(values: Array) -> tuple[Array, Array]:
    """The mean of the rows, and how far chance could have moved it. No far row widens that."""
    usual = np.quantile(np.abs(values - np.median(values, axis=0)), USUAL_SHARE, axis=0)
    return values.mean(axis=0), USUAL_ERRORS * usual / np.sqrt(len(values))


def stein_failure(target: Target, start: Array, end: Array) -> str | None:
    """What is wrong with the particles at their end. None if they have converged."""
    if len(end) == 1:
        has_peaked = abs(target.score(end)).max() <= LONE_OFFSET * abs(target.score(start)).max()
        return None if has_peaked or target.is_noisy else f"have not reached the target. {ADVICE}"
    if np.any(np.ptp(end, axis=0) == 0):
        return "start at one point along some axis, and never separate"

    scores = target.steady_score(end)
    whitening = fit_whitening(end, scores)
    calls = range(NOISY_CALLS if target.is_noisy else 1)
    mean_scores = np.array([target.steady_score(end).mean(axis=0) for _ in calls])
    offset, error = estimate(whitening.whiten_scores(mean_scores))
    allowed = MAX_OFFSET * whitening.whiten_scores(scores).std(axis=0) + error
    if not np.all(np.abs(offset) <= allowed):
        return f"have not reached the target. {ADVICE}"

    centred = end - np.median(end, axis=0)
    x, pulls = whitening.whiten(centred), scores.mean(axis=0) - scores
    along_axes = whitening.whiten_scores(pulls) * x
    width = np.median(np.abs(centred), axis=0)
    f = np.tanh(centred / width)
    in_bulk = pulls * f / np.mean((1 - f**2) / width, axis=0)
    pooled = along_axes.mean(axis=1), in_bulk.mean(axis=1)
    variance, error = estimate(np.column_stack([along_axes, in_bulk, *pooled]))
    if np.any(along_axes.mean(axis=0) > MAX_VARIANCE):  # SVGD leaves no chance in these
        return f"are wider than the target. {ADVICE}"
    if not np.all(variance + error >= MIN_VARIANCE):
        return f"are narrower than the target. {ADVICE}"
    return None
