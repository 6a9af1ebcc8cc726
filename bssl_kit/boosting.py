"""Variational boosting (Guo et al., 2016; Miller et al., 2017): fit a mixture to a density itself.

A mixture q of K Gaussians in d dimensions climbs the bound

    E_q[log_prob(x) - log q(x)]  =  log(the target's total mass) - KL(q || target),

and gains a component wherever it covers the target worst, for as long as that raises the bound.
Each step follows the natural gradient (Lin, Khan and Schmidt, 2019). A component measures the step
in its own standard deviations, which is why no constant here depends on the target's units.
"""

import warnings
from dataclasses import replace

import numpy as np

from bssl_kit.log_prob import LogProb, check_log_prob, value_and_score, value_of
from bssl_kit.mixture import Mixture, density_terms, heaviest_first
from bssl_ref import Array, as_counts, as_numbers, check_shape, require

__all__ = ["boost_mixture"]

MAX_SIZE = 50_000_000  # components x a step's draws x dimensions: about 1.2 GB

# A round of refinement.
STEPS = 100
RATE = 0.3  # 1 would jump straight to a Gaussian target
MIN_PAIRS = 32  # of opposite draws, for each component in each step
MAX_MOVE = 10.0  # of a mean in one step, in the component's standard deviations
MIN_WEIGHT = 1e-4  # a component that ends a round this light is dropped
NEW_WEIGHT = 0.1  # of an added component

# Judging a round. Rises of the bound are in nats.
BLOCKS, BLOCK_DRAWS = 20, 500  # the draws behind an estimate of the bound
SETTLED_RISE = 0.1  # the start is refined again until a round gains less
MAX_ROUNDS = 20
MIN_RISE = 0.005  # what a new component must gain
MAX_FAILURES = 2  # new components in a row that gain too little

# Checking the result.
PROBE_DISTANCE = 10.0  # in a component's standard deviations
PROBE_DRAWS = 64
CHECK_SEED = 0  # the checks have their own noise, so that they cannot change a fit
UNCOVERED = 5.0  # q misses a point at which it is this many nats below the normalised target


def balanced_noise(n_components: int, d: int, rng: np.random.Generator) -> Array:
    """Noise, (K, draws, d), whose mean is exactly 0 and whose covariance is exactly I."""
    n_pairs = max(MIN_PAIRS, d)
    orthonormal, _ = np.linalg.qr(rng.standard_normal((n_components, n_pairs, d)))
    half = np.sqrt(n_pairs) * orthonormal
    return np.concatenate([half, -half], axis=1)


def mixture_value_and_score(q: Mixture, points: Array) -> tuple[Array, Array]:
    """log q at each point, (n,), and its gradient, (n, d): each component's, by its share."""
    terms = density_terms(points, q.weights, q.means, q.covariances)
    shares = q.weights * np.exp(terms["component_log_density"] - terms["log_density"][:, None])
    component_scores = (q.means[:, None] - points) @ np.linalg.inv(q.covariances)
    return terms["log_density"], np.einsum("nk,knd->nd", shares, component_scores)


def step_component(
    mean: Array, factor: Array, noise: Array, slopes: Array, rate: float
) -> tuple[Array, Array]:
    """One component's next mean and covariance. Its draws were mean + factor @ noise.

    slopes, (draws, d), is the gradient of log_prob - log q with respect to that noise.
    """
    hessian = slopes.T @ noise / len(noise)  # its mean over the draws, by Stein's lemma
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    # Along each axis, the variance was 1. The floor stops it from growing faster than it would
    # on a flat target, and so keeps it positive.
    variances = 1 / np.maximum(1 - rate * curvatures, 1 - rate)
    move = rate * variances * (slopes.mean(axis=0) @ axes)
    move = move / max(1, np.linalg.norm(move) / MAX_MOVE)

    directions = factor @ axes  # the same axes, in the target's units
    new_factor = directions * np.sqrt(variances)
    return mean + directions @ move, new_factor @ new_factor.T


def step_weights(weights: Array, log_ratios: Array, rate: float) -> Array:
    """Shift weight to the components at whose draws log_prob - log q, (K, draws), is highest."""
    gains = log_ratios.mean(axis=1)
    # A component that fits badly may soon fit well, so it loses its weight only slowly.
    advantages = np.clip(gains - weights @ gains, -1, 1)
    new_weights = weights * np.exp(rate * advantages)
    return new_weights / new_weights.sum()


def step(log_prob: LogProb, q: Mixture, rate: float, rng: np.random.Generator) -> Mixture:
    n_components, d = q.means.shape
    factors = np.linalg.cholesky(q.covariances)
    noise = balanced_noise(n_components, d, rng)
    points = np.reshape(q.means[:, None] + noise @ factors.swapaxes(1, 2), (-1, d))

    log_p, score_of_p = value_and_score(log_prob, points)
    require(np.isfinite(score_of_p).all(), "log_prob's gradient is NaN or infinite")
    log_q, score_of_q = mixture_value_and_score(q, points)
    log_ratios = np.reshape(log_p - log_q, (n_components, -1))
    slopes = np.reshape(score_of_p - score_of_q, noise.shape) @ factors

    means, covariances = np.empty_like(q.means), np.empty_like(q.covariances)
    for k in range(n_components):
        means[k], covariances[k] = step_component(q.means[k], factors[k], noise[k], slopes[k], rate)
    return Mixture(step_weights(q.weights, log_ratios, rate), means, covariances)


def refine(log_prob: LogProb, q: Mixture, rng: np.random.Generator) -> Mixture:
    """One round. The rate falls to 0 over its second half, which averages the noise away."""
    for t in range(STEPS):
        rate = np.interp(t, [STEPS / 2, STEPS], [RATE, 0])
        q = step(log_prob, q, float(rate), rng)
    kept = heaviest_first(q.weights, MIN_WEIGHT)
    return Mixture(q.weights[kept] / q.weights[kept].sum(), q.means[kept], q.covariances[kept])


def draw_log_ratios(log_prob: LogProb, q: Mixture, rng: np.random.Generator) -> tuple[Array, Array]:
    """A block of draws from q, and log_prob - log q at each."""
    points = q.sample(BLOCK_DRAWS, rng)
    return points, value_of(log_prob, points) - q.log_density(points)


def estimate_bound(log_prob: LogProb, q: Mixture, rng: np.random.Generator) -> tuple[float, float]:
    """The bound, and its standard error."""
    log_ratios = np.concatenate([draw_log_ratios(log_prob, q, rng)[1] for _ in range(BLOCKS)])
    return log_ratios.mean(), log_ratios.std() / np.sqrt(len(log_ratios))


def add_component(log_prob: LogProb, q: Mixture, rng: np.random.Generator) -> Mixture:
    """Copy the component under the draw where the target most exceeds q, and centre it there."""
    points, log_ratios = draw_log_ratios(log_prob, q, rng)
    worst = points[[np.argmax(log_ratios)]]
    log_densities = density_terms(worst, q.weights, q.means, q.covariances)["component_log_density"]
    nearest = np.argmax(np.log(q.weights) + log_densities)
    weights = np.append((1 - NEW_WEIGHT) * q.weights, NEW_WEIGHT)
    covariances = np.concatenate([q.covariances, q.covariances[[nearest]]])
    return Mixture(weights, np.concatenate([q.means, worst]), covariances)


def settle(log_prob: LogProb, q: Mixture, rng: np.random.Generator) -> Mixture:
    """Refine until the bound stops rising. One round is enough unless q starts far off."""
    bounds = [estimate_bound(log_prob, q, rng)[0]]
    for _ in range(MAX_ROUNDS):
        candidate = refine(log_prob, q, rng)
        bound, _ = estimate_bound(log_prob, candidate, rng)
        rise = bound - bounds[-1]
        if rise > 0:
            q = candidate
            bounds.append(bound)
        if rise < SETTLED_RISE:
            return replace(q, bounds=np.array(bounds))
    raise FloatingPointError(
        f"boosting diverged: the bound was still rising after {MAX_ROUNDS * STEPS:,} steps."
        " Either log_prob has infinite mass (check its sign and its prior), or start is too far off"
    )


def grow(log_prob: LogProb, q: Mixture, max_components: int, rng: np.random.Generator) -> Mixture:
    """Add components, and refine them with all the others, while that raises the bound."""
    failures = 0
    for _ in range(MAX_FAILURES * max_components):
        if len(q.weights) >= max_components or failures == MAX_FAILURES:
            break
        candidate = refine(log_prob, add_component(log_prob, q, rng), rng)
        bound, error = estimate_bound(log_prob, candidate, rng)
        if bound - q.bounds[-1] > max(MIN_RISE, error):
            q = replace(candidate, bounds=np.append(q.bounds, bound))
            failures = 0
        else:
            failures += 1
    return q


def has_mass_beyond(log_prob: LogProb, q: Mixture, k: int, origin: Array) -> bool:
    """Whether the target, far out from component k and from q, falls no faster than 1 / distance.

    A density that goes on like that has infinite mass. origin is where the fit began.
    """
    mean, factor = q.means[k], np.linalg.cholesky(q.covariances[k])
    noise = np.random.default_rng(CHECK_SEED).standard_normal((PROBE_DRAWS, len(mean)))
    points = mean + noise @ factor.T
    log_p = value_of(log_prob, points)

    # Look both ways along each of its axes, and onwards along the way that it came.
    travelled = mean - origin
    onwards = travelled / max(1, np.linalg.norm(np.linalg.solve(factor, travelled)))
    for direction in *factor.T, *-factor.T, onwards:
        far = points + PROBE_DISTANCE * direction
        with np.errstate(all="ignore"):  # log_prob may overflow there, and NaN counts as no mass
            far_log_p = log_prob(far.copy())
        is_dense = far_log_p > log_p - np.log(PROBE_DISTANCE)
        if np.mean(is_dense) > 0.5:
            shortfall = far_log_p - q.bounds[-1] - q.log_density(far)
            if np.median(shortfall[is_dense]) > UNCOVERED:
                return True
    return False


def warn_unless_converged(log_prob: LogProb, q: Mixture, start: Mixture) -> None:
    _, error = estimate_bound(log_prob, q, np.random.default_rng(CHECK_SEED))
    heavy = np.flatnonzero(q.weights > q.weights.mean() / 2).tolist()
    if error > SETTLED_RISE:
        cause = (
            f"the bound's standard error is {error:.2g} nats. log_prob may lack a prior, or have a"
            " cliff that its gradient does not show: make each bounded variable an unbounded one"
        )
    elif any(has_mass_beyond(log_prob, q, k, start.weights @ start.means) for k in heavy):
        cause = "log_prob stays high far beyond the mixture. If its mass is infinite, add a prior"
    else:
        return
    warnings.warn(f"boosting has not converged: {cause}", stacklevel=3)


def boost_mixture(
    log_prob: LogProb,
    start: Mixture,
    rng: np.random.Generator | int = 0,
    *,
    max_components: int = 10,
) -> Mixture:
    """Refine a mixture against a density, and add components while they raise the bound.

    log_prob        Maps (n, d) to (n,) in autograd.numpy. It need not be normalised.
    start           What fit_mixture returned, with a component near each mode that matters.
    max_components  None is added beyond this many. With 1, start is only refined.

    The result's `bounds` runs from start's bound to its own. A run that has not converged warns.
    """
    (max_components,) = as_counts(max_components=max_components)
    start = as_start(start, max_components)
    generator = np.random.default_rng(rng)
    try:
        with np.errstate(over="ignore", under="ignore"):  # an overflow ends in one of our errors
            check_log_prob(log_prob, start.sample(PROBE_DRAWS, CHECK_SEED))
            settled = settle(log_prob, start, generator)
            q = grow(log_prob, settled, max_components, generator)
            warn_unless_converged(log_prob, q, start)
            return q
    except np.linalg.LinAlgError as error:
        raise FloatingPointError(
            "boosting diverged: a covariance became singular. Along some direction, log_prob is"
            " flat (give it a prior) or has no width"
        ) from error


def as_start(start: Mixture, max_components: int) -> Mixture:
    """start as arrays of floats, if it is a mixture and a step on it fits in memory."""
    kind = type(start).__name__
    require(isinstance(start, Mixture), f"start must be a Mixture from fit_mixture, not {kind}")
    weights = as_numbers("start.weights", start.weights)
    means = as_numbers("start.means", start.means)
    covariances = as_numbers("start.covariances", start.covariances)
    check_shape("start.means", means, "K d")
    k, d = means.shape
    check_shape("start.weights", weights, "K", K=[k])
    check_shape("start.covariances", covariances, "K rows columns", K=[k], rows=[d], columns=[d])

    most = max(k, max_components)
    size = most * (most * 2 * max(MIN_PAIRS, d)) * d
    cause = f"start's {d} dimensions x {most} components (max_components) x their draws"
    require(size <= MAX_SIZE, f"{cause} is {size:,}; the limit is {MAX_SIZE:,}")

    are_shares = np.all(weights > 0) and np.isclose(weights.sum(), 1)
    require(are_shares, "start.weights must be positive, and sum to 1")
    is_finite = np.isfinite(means).all() and np.isfinite(covariances).all()
    require(is_finite, "start holds NaN or infinity, or a masked value")
    try:
        np.linalg.cholesky(covariances)
    except np.linalg.LinAlgError:
        raise ValueError("start.covariances must be positive definite") from None
    return Mixture(weights / weights.sum(), means, covariances)
