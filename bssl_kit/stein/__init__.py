"""Move particles to a density: by default mostly with Markov chains, or else by plain SVGD.

Plain SVGD depends on the target's units, misweighs distant modes, and is too narrow in many
dimensions. So by default Markov chains take the particles to the target. SVGD then evens them out
in whitened coordinates, and its result is kept only if it agrees with the chains.
"""

import math
import warnings
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from bssl_kit.log_prob import LogProb, Score, Target
from bssl_kit.stein.chains import climb, run_langevin, run_metropolis
from bssl_kit.stein.convergence import stein_failure
from bssl_kit.stein.plain import check_particles, stein_terms, svgd_step
from bssl_kit.stein.whitening import PARTICLES_PER_DIMENSION, fit_whitening
from bssl_ref import AdamState, Array, as_rows, check_numbers

__all__ = ["stein_terms", "svgd", "svgd_step"]

STEPS_PER_SWEEP = 5  # of SVGD, for each sweep of the chains' warm-up
KERNEL_WIDTH = 16  # h over the total variance. A wide kernel sets the covariance, and keeps tails
UNMIXED = (
    "do not mix, so their weights or tails may be wrong. Raise steps, give a funnel its non-centred"
    " form, use larger minibatches, or check that the target's mass is finite"
)


def reshaping(x: Array, scores: Array) -> Array:
    """SVGD's direction for centred, whitened particles and scores, scaled to be about 1."""
    n, d = x.shape
    if n <= PARTICLES_PER_DIMENSION * d:  # too few: use a linear kernel on each axis
        return x * (np.mean(scores * x, axis=0) + 1)
    h = KERNEL_WIDTH * x.var(axis=0).sum()
    direction = stein_terms(x, scores, bandwidth=h)["direction"]
    return h / 2 * (direction - direction.mean(axis=0))


def whitened_svgd(target: Target, particles: Array, steps: int, learning_rate: float) -> Array:
    """The centre follows the mean score, and the shape follows SVGD on what is left of it."""
    whitening = fit_whitening(particles, target.steady_score(particles))
    for step in range(steps):
        x = whitening.whiten(particles - particles.mean(axis=0))
        scores = whitening.whiten_scores(target.steady_score(particles))
        mean_score = scores.mean(axis=0)
        direction = mean_score + reshaping(x, scores - mean_score)
        rate = learning_rate / (1 + learning_rate * step)  # this averages a noisy score
        rate = min(rate, 1 / np.abs(direction).max())  # no particle moves more than one unit
        particles = particles + whitening.unwhiten(rate * direction)
    return particles


def chains_then_svgd(
    target: Target, start: Array, steps: int, learning_rate: float, rng: np.random.Generator
) -> tuple[Array, str | None]:
    """The particles, and what is wrong with them, if anything."""
    start = climb(target, start, rng)
    if target.is_noisy:
        arrived, have_mixed = run_langevin(target, start, steps, rng)
        end = whitened_svgd(target, arrived, steps, learning_rate)
        return end, stein_failure(target, start, end) if have_mixed else UNMIXED
    draws = run_metropolis(target, start, math.ceil(steps / STEPS_PER_SWEEP), rng)
    evened = whitened_svgd(target, draws.chosen, steps, learning_rate)
    end = evened if draws.agree_with(evened) else draws.chosen
    return end, None if draws.have_mixed() else UNMIXED


def svgd(
    log_prob: LogProb | None = None,
    particles: ArrayLike | None = None,
    *,
    steps: int = 500,
    learning_rate: float = 0.1,
    bandwidth: str | float | None = None,
    score: Score | None = None,
    rng: np.random.Generator | int = 0,
) -> Array:
    """Move particles, (n, d), to a density. By default, Markov chains do most of the work.

    SVGD only adjusts the chains' draws, and its result is often discarded. For plain SVGD, give a
    bandwidth, such as "median"; learning_rate is then in the target's own units.

    Give either log_prob, which maps (n, d) to (n,) in autograd.numpy and need not be normalised,
    or score, which maps (n, d) to the gradients, (n, d), and may use a new minibatch each call.
    It returns where the particles end, and warns if they have not converged.
    """
    check_numbers(0, Integral, steps=steps)
    check_numbers(0, learning_rate=learning_rate)
    if particles is None:
        raise ValueError("particles is missing: give their starting positions, (n, d)")
    start = as_rows("particles", particles).copy()
    check_particles(start)
    with np.errstate(all="ignore"):  # an overflow or a NaN ends in our own error or warning
        target = Target(log_prob, score, start)
        if steps == 0:
            return start
        if bandwidth is None and len(start) > 1:
            generator = np.random.default_rng(rng)
            end, failure = chains_then_svgd(target, start, int(steps), learning_rate, generator)
        else:  # one particle has no spread to whiten, and climbs to a mode
            rule = "median" if bandwidth is None else bandwidth
            state = AdamState(start)
            for _ in range(steps):
                scores = target.score(state.position)
                state = svgd_step(state, scores, learning_rate=learning_rate, bandwidth=rule)
            end, failure = state.position, stein_failure(target, start, state.position)
    if failure:
        warnings.warn(f"svgd has not converged: the particles {failure}", stacklevel=2)
    return end
