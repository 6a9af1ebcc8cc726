"""Eq. 20 for a continuous y. On few labels it is overconfident, so a linear model is mixed in."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_kit.regression.bounds import encode, guess_y, log_sum_exp, y_gaussian
from bssl_kit.regression.linear import LinearPosterior
from bssl_ref import Array, Network, Params, Seed, require

BLOCK = 32  # this many chains run at once, on this many rows, which bounds the memory
MAX_DRAWS = 100_000_000  # in the result of sample_predictive: 0.8 GB


@dataclass(frozen=True)
class Regression:
    """Networks that see (x - shift) / scale and (y - y_shift) / y_scale."""

    params: Params
    shift: Array
    scale: Array
    y_shift: float
    y_scale: float
    step: int = 0  # the training step that these parameters come from
    linear: LinearPosterior | None = None
    linear_weight: float = 0.0  # its share of each prediction. Eq. 20 has the rest


def run_label_network(w_y: Network, z: Array, x: Array) -> Array:
    """ref.mlp on z, (chains, B, Z), and x, where each chain has its own draw of the weights."""
    h = ref.join(z, x)
    *hidden_layers, (last_w, last_b) = zip(w_y[0::2], w_y[1::2], strict=True)
    for w, b in hidden_layers:
        h = ref.relu(ref.dense(h, w, b[:, None]))
    return ref.dense(h, last_w, last_b[:, None])


def gibbs_chains(
    params: Params, x: Array, noise_shape: tuple[int, int], steps: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Array, Array]]:
    """Eq. 20: yield each step's y, and the mean and log-variance it came from: (chains, B, 1).

    noise_shape is (chains, B), or (chains, 1) to give all rows the same noise.
    """
    n_chains = noise_shape[0]

    def draw(mean: Array, log_var: Array) -> Array:
        noise = rng.standard_normal((*noise_shape, mean.shape[-1]))
        return ref.reparameterize(mean, log_var, noise)

    q_y, rows = guess_y(params, x), np.arange(len(x))
    component = ref.pick_class(np.exp(q_y.log_weights.T), rng.random(noise_shape))
    y = draw(q_y.means[component, rows], q_y.log_vars[component, rows])  # y ~ q(y|x)
    for _ in range(steps):
        w_y = ref.sample_weights(params, (n_chains,), rng)  # W_y ~ q(W_y)
        z = draw(*encode(params, x, y))  # z ~ q(z|x,y)
        mean, log_var = y_gaussian(run_label_network(w_y, z, x))
        y = draw(mean, log_var)  # y ~ p(y|z,x,W_y)
        yield y, mean, log_var


def gibbs_log_density(
    params: Params, x: Array, y: Array, chains: int, steps: int, seed: int
) -> Array:
    """log of p(y|z,x,W_y)'s mean over the chains, (B,). No row's answer depends on the others."""
    log_totals = np.full(len(x), -np.inf)
    for rows in ref.blocks(len(x), BLOCK):
        rng = np.random.default_rng(seed)
        for block in ref.blocks(chains, BLOCK):
            noise_shape = (block.stop - block.start, 1)
            for _, mean, log_var in gibbs_chains(params, x[rows], noise_shape, steps, rng):
                log_densities = ref.gaussian_log_density(y[rows], mean, log_var)
                log_totals[rows] = np.logaddexp(log_totals[rows], log_sum_exp(log_densities))
    return log_totals - np.log(chains * steps)


def mix(linear: Array, gibbs: Array, linear_weight: Array | float) -> Array:
    """The mixture's log-density, from those of the linear model and of Eq. 20."""
    return np.logaddexp(np.log(linear_weight) + linear, np.log1p(-linear_weight) + gibbs)


def draw_predictions(
    model: Regression, x: Array, n: int, steps: int, rng: np.random.Generator
) -> Array:
    """(n, B). A draw is a random step of its own chain or, by its weight, the linear model's."""
    shape = (n, len(x))
    chosen_step = rng.integers(steps, size=shape)
    draws = np.empty(shape)
    for t, (y, _, _) in enumerate(gibbs_chains(model.params, x, shape, steps, rng)):
        draws[chosen_step == t] = y[chosen_step == t, 0]
    if model.linear:
        from_linear = rng.random(shape) < model.linear_weight
        draws = np.where(from_linear, model.linear.sample(x, n, rng), draws)
    return draws


def log_predictive(
    model: Regression,
    x: ArrayLike,
    y: ArrayLike,
    rng: Seed = 0,
    *,
    chains: int = 128,
    gibbs_steps: int = 10,
) -> Array:
    """Each row's log p(y|x), (B,), for x, (B, D), and y, (B,), in their own units."""
    x = scaled_rows(model, x)
    y = (as_targets("y", y, len(x)) - model.y_shift) / model.y_scale
    chains, gibbs_steps = ref.as_counts(chains=chains, gibbs_steps=gibbs_steps)
    seed = int(np.random.default_rng(rng).integers(2**63))
    with np.errstate(all="ignore"):  # an overflow is reported below, with its row
        log_densities = gibbs_log_density(model.params, x, y, chains, gibbs_steps, seed)
        if model.linear:
            linear = model.linear.log_density(x, y[:, 0])
            log_densities = mix(linear, log_densities, model.linear_weight)
    ref.refuse_rows(~np.isfinite(log_densities), "x or y is too far from the training rows")
    return log_densities - np.log(model.y_scale)


def sample_predictive(
    model: Regression, x: ArrayLike, n: int, rng: Seed, *, gibbs_steps: int = 10
) -> Array:
    """n independent draws of y for each row of x, (n, B), from log_predictive's density."""
    x = scaled_rows(model, x)
    n, gibbs_steps = ref.as_counts(n=n, gibbs_steps=gibbs_steps)
    size = n * len(x)
    require(size <= MAX_DRAWS, f"n x the rows of x is {size:,}; the limit is {MAX_DRAWS:,}")
    rng = np.random.default_rng(rng)
    draws = np.empty((n, len(x)))
    with np.errstate(all="ignore"):  # an overflow is reported below, with its row
        for rows in ref.blocks(len(x), BLOCK):
            for chains in ref.blocks(n, BLOCK):
                y = draw_predictions(model, x[rows], chains.stop - chains.start, gibbs_steps, rng)
                draws[chains, rows] = model.y_shift + model.y_scale * y
    ref.refuse_rows(~np.isfinite(draws.T), "x is too far from the training rows")
    return draws


def as_targets(name: str, y: ArrayLike, n_rows: int) -> Array:
    """y as a finite column, (B, 1)."""
    values = ref.as_numbers(f"{name} must hold real numbers", y)
    wanted = f"{name} must have one number for each of {n_rows} rows"
    require(values.shape in [(n_rows,), (n_rows, 1)], f"{wanted}, not the shape {values.shape}")
    return ref.as_rows(name, values.reshape(n_rows, 1))


def scaled_rows(model: Regression, x: ArrayLike) -> Array:
    kind = type(model).__name__
    require(isinstance(model, Regression), f"model must come from train_regression, not be {kind}")
    rows = ref.as_rows("x", x, len(model.shift))
    return (rows - model.shift) / model.scale
