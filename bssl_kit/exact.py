"""The model's own answers, for which the paper's three approximations stand in.

    The paper's approximation    The answer              Here
    the ELBO, Eq. 8              log p(x)                exact_predict(...).log_p_x
    the Gibbs chain, Eq. 20      p(y|x)                  exact_predict(...).probs
    q(W_y)                       p(W_y | the labels)     exact_weights(...)

"Exact" means that the only error is Monte Carlo error, which more work would remove. Neither
recognition network is used. Shapes are as in bssl_ref, with R independent runs of N particles.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_ref import Array, Model, Network, Seed

__all__ = ["exact_predict", "exact_weights"]


# ======== Part 1. p(z|x) and p(x), by sequential Monte Carlo (Del Moral et al., 2006) ========

RUNS, PARTICLES = 8, 128
WIDENING = 4
EFFECTIVE_SHARE = 0.85  # each stage is short enough to leave this share of the particles effective
SHORTEN = 0.8  # the factor by which a stage that is too long is cut
MIN_MOVES, MOVES_PER_DIMENSION = 6, 2  # of each particle, in a stage
SHORTEST_JUMP = 0.05  # as a fraction of the distance between two particles
MAX_STAGES = 2000


def log_mean_exp(a: Array) -> Array:
    """log(mean(exp(a))) over the last axis."""
    return np.logaddexp.reduce(a, axis=-1) - np.log(a.shape[-1])


def log_prior(z: Array, widening: float = 1.0) -> Array:
    """Eq. 1: log p(z)."""
    return ref.gaussian_log_density(z, 0.0, 2 * np.log(widening * ref.Z_PRIOR_STD))


def draw_start(n_latent: int, rng: np.random.Generator) -> Array:
    """Particles, (R, N, Z), from the prior. Half are spread wider, to find modes in its tails."""
    widening = np.resize([1.0, WIDENING], (PARTICLES, 1))
    return widening * ref.Z_PRIOR_STD * rng.standard_normal((RUNS, PARTICLES, n_latent))


def log_start(z: Array) -> Array:
    """The density of those particles."""
    return np.logaddexp(log_prior(z), log_prior(z, WIDENING)) - np.log(2)


def log_weight(model: Model, x: Array, z: Array) -> Array:
    """log of p(z) p(x|z) / start(z), for one standardised row, (D,), at each z, (..., Z)."""
    outputs = ref.decode(ref.mlp(model.params["p_x"], z), model.settings)
    return log_prior(z) + ref.log_likelihood(outputs, x, model.settings) - log_start(z)


def effective_share(log_weights: Array) -> float:
    """The effective sample size of weighted particles, (R, N), as a share of their number."""
    weights = ref.softmax(log_weights)
    return float(1 / np.mean(np.sum(weights**2, axis=-1)) / PARTICLES)


def resample(log_weights: Array, rng: np.random.Generator) -> Array:
    """Which particles survive in each run, (R, N). Systematic resampling: evenly spaced picks."""
    uniforms = (np.arange(PARTICLES) + rng.random((RUNS, 1))) / PARTICLES
    return ref.pick_class(ref.softmax(log_weights)[:, None], uniforms)


def take(a: Array, particles: Array) -> Array:
    """From each run of a, (R, N, ...), the particles that `particles`, (R, N), lists."""
    return a[np.arange(RUNS)[:, None], particles]


def random_jumps(z: Array, rng: np.random.Generator) -> Array:
    """Fractions of the differences between particles, which have the target's size and shape."""
    z = np.roll(z, 1, axis=0)  # another run's: a particle's own relatives would bias its jump
    first, second = rng.integers(PARTICLES, size=(2, RUNS, PARTICLES))
    fractions = SHORTEST_JUMP ** rng.random((RUNS, PARTICLES, 1))
    return fractions * (take(z, first) - take(z, second))


def move(
    model: Model, x: Array, z: Array, log_w: Array, beta: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Metropolis steps that keep the particles' density at this beta. Gives z and its weight."""
    n_moves = max(MIN_MOVES, MOVES_PER_DIMENSION * z.shape[-1])
    for _ in range(n_moves):
        proposal = z + random_jumps(z, rng)
        new_log_w = log_weight(model, x, proposal)
        log_ratio = log_start(proposal) - log_start(z) + beta * (new_log_w - log_w)
        accepted = np.log(rng.random(log_ratio.shape)) < log_ratio
        z = np.where(accepted[..., None], proposal, z)
        log_w = np.where(accepted, new_log_w, log_w)
    return z, log_w


def anneal(model: Model, x: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """For one standardised row: each run's log p(x), (R,), and its draws of p(z|x), (R, N, Z).

    The particles follow start(z) weight(z)^beta, as beta rises from 0 to 1, which is the posterior.
    The mean weight of each stage estimates the factor by which that density's integral changed.
    """
    z = draw_start(ref.count_latent(model.params), rng)
    log_w = log_weight(model, x, z)
    log_evidence, beta = np.zeros(RUNS), 0.0
    for _ in range(MAX_STAGES):
        rise = 1 - beta
        while effective_share(rise * log_w) < EFFECTIVE_SHARE:
            rise *= SHORTEN
        is_last = rise == 1 - beta
        beta += rise
        log_evidence += log_mean_exp(rise * log_w)
        survivors = resample(rise * log_w, rng)
        z, log_w = move(model, x, take(z, survivors), take(log_w, survivors), beta, rng)
        if is_last:
            return log_evidence, z
    return np.full(RUNS, np.nan), z  # the posterior is out of reach


def anneal_rows(
    model: Model, x: Array, rows: Iterable[int], rng: np.random.Generator
) -> tuple[Array, Array]:
    """`anneal` for these rows of x: log p(x), (B, R), and draws of z, (B, R, N, Z)."""
    log_evidences, draws = [], []
    for row in rows:
        with np.errstate(all="ignore"):  # a proposal that overflows is rejected
            log_evidence, z = anneal(model, x[row], rng)
        ref.require(np.isfinite(log_evidence).all(), f"row {row} is too far from the training rows")
        log_evidences.append(log_evidence)
        draws.append(z)
    return np.array(log_evidences), np.array(draws)


# ======== Part 2. p(y|x), the mean of p(y|z,x,W_y) over p(z|x) and over W_y ========

BLOCK_ROWS = 16  # rows whose particles are held at once
WEIGHT_DRAWS = 256  # from q(W_y), in each run
MIN_PARTICLES_A_DRAW = 4


class ExactPrediction(NamedTuple):
    log_p_x: Array  # (B,), in the data's own units
    probs: Array  # p(y|x), (B, K)
    log_p_x_error: Array  # the standard errors of both, over independent runs
    probs_error: Array


def label_probs(
    model: Model, x: Array, z: Array, w_y: Network | None, rng: np.random.Generator
) -> Array:
    """One run's p(y|x), (B, K), from its z, (B, N, Z). Each draw of W_y uses a few of the N."""
    if w_y is None:
        n_draws = WEIGHT_DRAWS if ref.is_bayesian(model.params) else 1
        draws = (ref.sample_weights(model.params, (), rng) for _ in range(n_draws))
    else:
        n_draws = len(w_y[0])
        draws = ([a[i] for a in w_y] for i in range(n_draws))
    n_particles = max(MIN_PARTICLES_A_DRAW, PARTICLES // n_draws)
    order = rng.permutation(PARTICLES)  # resampling leaves relatives side by side
    turns = np.resize(order, (n_draws, n_particles))
    total = np.zeros((len(x), ref.count_classes(model.params)))
    for draw, particles in zip(draws, turns, strict=True):
        with np.errstate(over="ignore", invalid="ignore"):
            logits = ref.mlp(draw, z[:, particles], x[:, None])
        ref.require(np.isfinite(logits).all(), "the label network overflows: W_y is too large")
        total += np.mean(ref.softmax(logits), axis=1)
    return total / n_draws


def standard_error(runs: Array) -> Array:
    """Of the mean over the second axis, which is the runs'."""
    return np.std(runs, axis=1, ddof=1) / np.sqrt(RUNS)


def exact_predict(
    model: Model, x: ArrayLike, rng: Seed = 0, *, w_y: Network | None = None
) -> ExactPrediction:
    """log p(x) and p(y|x) under the true p(z|x), with their standard errors, for x in its units.

    model  A VAE, SSLPE or SSLAPD.
    w_y    Draws of W_y to average over, in place of q(W_y): a network whose arrays each lead with
           an axis for the draws. The errors take these as given. model.params["p_y"] is one draw.
    """
    check_model(model)
    x = as_standardized("x", x, model)
    check_work(len(x), model.params["p_x"], MAX_ROWS)
    if w_y is not None:
        w_y = as_draws(w_y, model.params["p_y"])
    rng = np.random.default_rng(rng)

    log_p_x = np.empty((len(x), RUNS))
    probs = np.empty((len(x), RUNS, ref.count_classes(model.params)))
    with np.errstate(under="ignore"):
        for start in with_progress(range(0, len(x), BLOCK_ROWS), "exact_predict: block"):
            block = range(start, min(start + BLOCK_ROWS, len(x)))
            log_p_x[block], z = anneal_rows(model, x, block, rng)
            for run in range(RUNS):
                probs[block, run] = label_probs(model, x[block], z[:, run], w_y, rng)

        run_weights = ref.softmax(log_p_x)  # a run that found more of p(x) counts for more
        return ExactPrediction(
            log_p_x=log_mean_exp(log_p_x) - np.sum(np.log(model.scale)),
            probs=np.sum(run_weights[..., None] * probs, axis=1),
            log_p_x_error=standard_error(log_p_x),
            probs_error=standard_error(probs),
        )


# ======== Part 3. p(W_y | the labels), by elliptical slice sampling (Murray et al., 2010) ========

CHAINS, BURN_IN, KEPT, THINNING = 4, 100, 100, 5  # a chain keeps one state in every THINNING
Z_DRAWS = 64  # for each label, over which its p(y|z,x,W_y) is averaged
MAX_R_HAT = 1.2


def slice_step(
    w: Array, log_p: float, log_p_labels: Callable[[Array], float], rng: np.random.Generator
) -> tuple[Array, float]:
    """The next w and its log-likelihood: a good enough point on a random ellipse through w."""
    other = ref.WEIGHT_PRIOR_STD * rng.standard_normal(len(w))  # Eq. 13's prior
    threshold = log_p + np.log(rng.random())
    angle = rng.uniform(0, 2 * np.pi)
    low, high = angle - 2 * np.pi, angle
    while True:  # the bracket shrinks towards the angle 0, which is w itself
        proposal = w * np.cos(angle) + other * np.sin(angle)
        new_log_p = log_p_labels(proposal)
        if new_log_p >= threshold:
            return proposal, new_log_p
        if angle < 0:
            low = angle
        else:
            high = angle
        angle = rng.uniform(low, high)


def slice_chain(
    n_weights: int, log_p_labels: Callable[[Array], float], rng: np.random.Generator
) -> Iterator[Array]:
    """The kept states of one chain, which starts from the prior."""
    w = ref.WEIGHT_PRIOR_STD * rng.standard_normal(n_weights)
    log_p = log_p_labels(w)
    for step in range(BURN_IN + KEPT * THINNING):
        w, log_p = slice_step(w, log_p, log_p_labels, rng)
        if step >= BURN_IN and step % THINNING == 0:
            yield w


def r_hat(values: Array) -> Array:
    """Gelman and Rubin's split R-hat of values, (chains, states, ...). Chains that agree give 1."""
    halves = np.concatenate(np.split(values, 2, axis=1))
    within = np.mean(np.var(halves, axis=1, ddof=1), axis=0)
    between = np.var(np.mean(halves, axis=1), axis=0, ddof=1)
    return np.sqrt(1 + between / within)


def exact_weights(
    model: Model, x_labeled: ArrayLike, y_labeled: ArrayLike, rng: Seed = 0
) -> Network:
    """Draws from the posterior over W_y, as exact_predict's w_y takes them.

    That is the prior, times each label's mean p(y|z,x,W_y) under p(z|x), with the decoder fixed.
    Unlabeled rows have no part in it, since p(x) is free of W_y, and each label counts once.
    """
    check_model(model)
    n_classes = ref.count_classes(model.params)
    ref.require(n_classes > 1, "a VAE has no labels, so no posterior over W_y")
    x, y, _ = ref.as_labeled(x_labeled, y_labeled, n_classes)
    x = as_standardized("x_labeled", x, model)
    like = {"p_y": model.params["p_y"]}
    n_weights = len(ref.as_vector(like))
    check_work(len(x), model.params["p_x"] + like["p_y"], MAX_LABELS)
    ref.require(
        n_weights <= MAX_WEIGHTS, f"W_y has {n_weights:,} entries; the limit is {MAX_WEIGHTS:,}"
    )
    rng = np.random.default_rng(rng)

    _, z = anneal_rows(model, x, with_progress(range(len(x)), "exact_weights: label"), rng)
    z = np.reshape(z, (len(x), RUNS * PARTICLES, -1))
    z = z[:, :: RUNS * PARTICLES // Z_DRAWS]  # (B, Z_DRAWS, Z), evenly from all runs

    def logits_at(w: Array) -> Array:
        return ref.mlp(ref.unflatten(w, like)["p_y"], z, x[:, None])

    def log_p_labels(w: Array) -> float:
        log_p_y = ref.label_log_likelihood(logits_at(w), np.eye(n_classes)[y, None])
        return float(np.sum(log_mean_exp(log_p_y)))

    with np.errstate(under="ignore"):
        chains = with_progress(range(CHAINS), "exact_weights: chain")
        states = np.array([list(slice_chain(n_weights, log_p_labels, rng)) for _ in chains])
    # Equivalent networks have different weights, so compare the chains by their mean logits.
    warn_if_chains_disagree(np.array([[logits_at(w).mean(1) for w in chain] for chain in states]))
    networks = [ref.unflatten(w, like)["p_y"] for chain in states for w in chain]
    return [np.array(arrays) for arrays in zip(*networks, strict=True)]


# ======== Part 4. Checks and progress. No mathematics follows. ========

MAX_LATENT = 50
MAX_STDS = 1000  # from a column's mean. Annealing takes ever more stages to get there
MAX_ROWS, MAX_LABELS = 10_000, 200
MAX_WORK = 200_000_000  # rows times the networks' weights; about three hours
MAX_WEIGHTS = 200_000  # in W_y, of which CHAINS * KEPT draws are held
QUIET_SECONDS = 2  # work that ends sooner shows no progress

Item = TypeVar("Item")


def check_model(model: Model) -> None:
    is_supported = isinstance(model, Model) and ref.has_label_network(model.params)
    ref.require(is_supported, "model must be a VAE, SSLPE or SSLAPD; M2 and the DNN are not")
    n_latent = ref.count_latent(model.params)
    ref.require(n_latent <= MAX_LATENT, f"z has {n_latent} dimensions; the limit is {MAX_LATENT}")
    is_finite = np.isfinite(ref.as_vector(model.params)).all()
    ref.require(is_finite, "the model's weights hold NaN or infinity")


def check_work(n_rows: int, network: Network, max_rows: int) -> None:
    limit = min(max_rows, MAX_WORK // sum(a.size for a in network))
    ref.require(n_rows <= limit, f"{n_rows:,} rows; for this model the limit is {limit:,}")


def as_standardized(name: str, x: ArrayLike, model: Model) -> Array:
    rows = ref.as_rows(name, x, len(model.shift))
    if model.settings.likelihood == "bernoulli":
        ref.check_values("bernoulli", **{name: rows})
    with np.errstate(over="ignore"):
        rows = model.scaled(rows)
    too_far = f"{name} is too far from the training rows (over {MAX_STDS:,} standard deviations)"
    ref.refuse_rows(np.abs(rows) > MAX_STDS, too_far)
    return rows


def as_draws(w_y: Network, like: Network) -> Network:
    """w_y with exactly one leading axis, however many it had."""
    shapes = [a.shape for a in like]
    message = f"w_y must be a list of finite arrays shaped {shapes}, after an axis for the draws"
    ref.require(isinstance(w_y, Sequence) and len(w_y) == len(like), message)
    arrays = [ref.as_numbers(message, a) for a in w_y]
    leading = arrays[-1].shape[:-1]
    ref.require([a.shape for a in arrays] == [leading + shape for shape in shapes], message)
    ref.require(all(a.size and np.isfinite(a).all() for a in arrays), message)
    return [np.reshape(a, (-1, *shape)) for a, shape in zip(arrays, shapes, strict=True)]


def warn_if_chains_disagree(logits: Array) -> None:
    """logits is (chains, states, B, K). A shift that all classes share changes no probability."""
    worst = np.max(r_hat(logits - np.mean(logits, axis=-1, keepdims=True)))
    if not worst <= MAX_R_HAT:
        warnings.warn(
            f"the chains disagree (R-hat is {worst:.2f}, over {MAX_R_HAT}), so these draws do not"
            " represent the posterior. Fewer labels or a smaller network mix better",
            stacklevel=3,
        )


def with_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    start, is_shown = time.monotonic(), False
    for number, item in enumerate(items, start=1):
        if time.monotonic() - start > QUIET_SECONDS:
            print(f"\r{title} {number} of {len(items)}", end="", file=sys.stderr, flush=True)
            is_shown = True
        yield item
    if is_shown:
        print(file=sys.stderr)
