"""A Markov chain for each particle, which takes it to the target.

A sweep is a trajectory of Hamiltonian Monte Carlo (Neal, 2011), and then a jump between clusters
of particles, after smart darting (Andricioaei, Straub and Voter, 2001), which weighs distant modes.
Both need a Metropolis test, so a noisy score gets Langevin dynamics (Welling and Teh, 2011).
"""

import math

import numpy as np

from bssl_kit.log_prob import Target
from bssl_kit.mixture import seed_components
from bssl_kit.stein.thinning import Draws
from bssl_kit.stein.whitening import Whitening, check_widths, fit_whitening
from bssl_ref import Array, standardization

JITTER = 1e-3  # parts equal particles, by this share of the start's standard deviation
MAX_CLIMBS, MAX_STRIDES = 20, 60  # each climb has new axes, and takes up to this many strides
FIRST_STRIDE = 0.03  # as a share of the particles' standard deviation
LONGER, SHORTER = 1.2, 0.5  # the next stride, if the slope keeps its sign and if it turns
MIN_STRIDE_GAIN, MIN_CLIMB_GAIN = 0.3, 2.0  # in nats for each dimension

RESCUE_SWEEPS = 5  # at the end of the warm-up
MAX_LENGTH = 6  # of the chains, in warm-ups

REFUSED = 0.03  # the share of trajectories that the step size aims to have refused
MAX_GROWTH, MAX_SHRINKAGE = 0.25, 1.5  # of the step size's logarithm, in one sweep
MAX_STEP_SIZE = 1.0
MAX_LEAPFROGS = 30
MAX_FORCE = 10.0  # over the largest at the start. It keeps a diverging trajectory finite

MAX_CLUSTERS = 16
SCOUTS = 0.25  # the share of the particles that look for other modes, once
SCOUT_RANGE = 8.0  # how many times farther from the centre they are thrown
MAX_DROP = 200.0  # in nats a dimension. A Gaussian drops by 32, and a wall by far more
SCOUT_TIME = 0.8  # the share of the warm-up that is left for them to settle in

LANGEVIN_RATE = 0.06  # in whitened units. It falls to 0, and the bias falls with it
GROWTH = 1.3  # of the centre's reach. Its square is below 2, so a lucky run of noise stays short
MAX_MEMORY = 0.4  # the correlation, beyond chance, of Langevin's ends with its earlier draws


def stride_uphill(target: Target, points: Array) -> Array:
    """Rprop (Riedmiller and Braun, 1993) follows only the slope's sign, so no cliff throws it."""
    scores = target.score(points)
    whitening = fit_whitening(points, scores)
    slopes = whitening.whiten_scores(scores)
    strides = FIRST_STRIDE * whitening.whiten(points - points[0]).std(axis=0)
    for _ in range(MAX_STRIDES):
        is_steep = np.mean(np.abs(slopes) * strides, axis=1, keepdims=True) > MIN_STRIDE_GAIN
        if not is_steep.any():
            break
        points = points + whitening.unwhiten(np.where(is_steep, np.sign(slopes) * strides, 0))
        last_slopes, slopes = slopes, whitening.whiten_scores(target.trial_score(points))
        strides = is_steep * strides * np.where(slopes * last_slopes > 0, LONGER, SHORTER)
    return points


def climb(target: Target, start: Array, rng: np.random.Generator) -> Array:
    """Carry each far-out particle towards its own mode, which a chain would reach only slowly."""
    points = start + JITTER * standardization(start)[1] * rng.standard_normal(start.shape)
    for _ in range(MAX_CLIMBS):
        ends = stride_uphill(target, points)
        is_far_better = target.rise(points, ends) > MIN_CLIMB_GAIN * points.shape[1]
        if not is_far_better.any():
            break
        points = np.where(is_far_better[:, None], ends, points)
    return points


def accept(points: Array, proposals: Array, log_odds: Array, rng: np.random.Generator) -> Array:
    """The Metropolis test. Odds that are not finite are a refusal."""
    is_accepted = np.isfinite(log_odds) & (log_odds > -rng.exponential(size=len(points)))
    return np.where(is_accepted[:, None], proposals, points)


def hamiltonian_move(
    target: Target, points: Array, whitening: Whitening, step_size: float, rng: np.random.Generator
) -> Array:
    """Each particle draws its own step size, so that some suit a narrow part of the target."""
    force = whitening.whiten_scores(target.trial_score(points))
    limit = MAX_FORCE * max(1, np.abs(force).max())
    half_an_orbit = np.pi * max(1, whitening.whiten(points - points[0]).std(axis=0).max())
    leapfrogs = math.ceil(min(half_an_orbit / step_size, MAX_LEAPFROGS))
    sizes = rng.uniform(0, step_size, (len(points), 1))

    position, first_momentum = points, rng.standard_normal(points.shape)
    momentum = first_momentum
    for _ in range(leapfrogs):
        momentum = momentum + sizes / 2 * force
        position = position + whitening.unwhiten(sizes * momentum)
        force = whitening.whiten_scores(target.trial_score(position))
        force = np.clip(np.nan_to_num(force), -limit, limit)
        momentum = momentum + sizes / 2 * force
    kinetic_rise = np.sum(momentum**2 - first_momentum**2, axis=1) / 2
    return accept(points, position, target.rise(points, position) - kinetic_rise, rng)


def find_clusters(points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The means and standard deviations, (K, d), of a random number of clusters."""
    n_clusters = int((MAX_CLUSTERS / 2) ** rng.random() * 2)  # from 2 up, and mostly few
    members = seed_components(points, n_clusters, rng)
    counts = members.sum(axis=0)[:, None]
    means = members.T @ points / counts
    squares = (points - members @ means) ** 2
    return means, np.sqrt((members.T @ squares + squares.mean(axis=0)) / counts)


def jump(
    target: Target, points: Array, unit: Array, is_rescue: bool, rng: np.random.Generator
) -> Array:
    """Carry a particle from its place in the nearest cluster to the same place in another.

    Half of the particles mark out the clusters, and the others jump. The last particle in a
    negligible mode then has no cluster to jump from. So in a rescue, every particle does both.
    """
    n = len(points)
    is_guide = (rng.permutation(n) < n // 2) | is_rescue
    x = (points - points[0]) / unit
    check_widths(np.ptp(x, axis=0))
    means, stds = find_clusters(x[is_guide], rng)

    def nearest(rows: Array) -> Array:
        return np.argmin(np.sum(means**2, axis=1) - 2 * rows @ means.T, axis=1)

    here, there = nearest(x), rng.integers(len(means), size=n)
    stretch = stds[there] / stds[here]
    landed = means[there] + stretch * (x - means[here])
    can_return = (nearest(landed) == there) & np.isfinite(landed).all(axis=1)
    is_tried = can_return & (here != there) & (~is_guide | is_rescue)
    proposals = np.where(is_tried[:, None], points[0] + unit * landed, points)
    log_jacobian = np.sum(np.log(stretch), axis=1)
    return accept(points, proposals, target.rise(points, proposals) + log_jacobian, rng)


def scout(target: Target, points: Array, rng: np.random.Generator) -> Array:
    """Throw some particles outwards, from where they may fall into a mode that none has reached."""
    centre = np.median(points, axis=0)
    thrown = centre + SCOUT_RANGE * (points - centre)
    can_climb_back = target.rise(points, thrown) > -MAX_DROP * points.shape[1]
    is_scout = can_climb_back & (rng.random(len(points)) < SCOUTS)
    return np.where(is_scout[:, None], thrown, points)


def run_metropolis(
    target: Target, points: Array, n_warm_up: int, rng: np.random.Generator
) -> Draws:
    """Adapt the whitening and the step size; then fix them, and draw until the means are sure."""
    step_size = MAX_STEP_SIZE
    for sweeps_left in range(n_warm_up, 0, -1):
        if sweeps_left == int(SCOUT_TIME * n_warm_up):
            points = scout(target, points, rng)
        scores = target.score(points)
        whitening = fit_whitening(points, scores)
        moved = hamiltonian_move(target, points, whitening, step_size, rng)
        refused = np.mean(np.all(moved == points, axis=1))
        change = max(MAX_GROWTH * (1 - refused / REFUSED), -MAX_SHRINKAGE)
        step_size = min(step_size * np.exp(change), MAX_STEP_SIZE)
        mode_width = 1 / standardization(scores)[1]
        points = jump(target, moved, mode_width, sweeps_left <= RESCUE_SWEEPS, rng)

    draws = Draws(points, target.score)
    for _ in range(MAX_LENGTH * n_warm_up):
        moved = hamiltonian_move(target, points, whitening, step_size, rng)
        points = jump(target, moved, mode_width, False, rng)
        draws.add(points)
        if draws.length > n_warm_up and draws.are_precise():
            break
    return draws


def run_langevin(
    target: Target, points: Array, steps: int, rng: np.random.Generator
) -> tuple[Array, bool]:
    """Where the particles end, and whether they have mixed."""
    reach, last_shift = 1.0, np.zeros(points.shape[1])
    for step, rate in enumerate(np.linspace(LANGEVIN_RATE, 0, steps, endpoint=False)):
        if step == steps // 4:
            earlier = points
        scores = target.steady_score(points)
        whitening = fit_whitening(points, scores)
        drift = rate * whitening.whiten_scores(scores)
        shift = drift.mean(axis=0)
        # A move is cut to the cloud's size, but the centre's may grow until it overshoots.
        reach = GROWTH * reach if last_shift @ scores.mean(axis=0) > 0 else 1.0
        last_shift = whitening.unwhiten(shift)
        distances = np.abs(whitening.whiten(points - np.median(points, axis=0)))
        limits = 1 + distances / 2
        moves = np.clip(drift - shift, -limits, limits)
        moves += shift / max(1, np.max(np.abs(shift) / (reach * np.median(distances, axis=0))))
        moves += np.sqrt(2 * rate) * rng.standard_normal(points.shape)
        points = points + whitening.unwhiten(moves)

    n, d = points.shape
    before, after = ((x - x.mean(axis=0)) / x.std(axis=0) for x in (earlier, points))
    largest_by_chance = np.sqrt(2 * np.log(2 * d) / n)
    return points, np.mean(before * after, axis=0).max() < MAX_MEMORY + largest_by_chance
