"""Bayesian semi-supervised learning with deep generative models, in NumPy and autograd.

Follows Gordon and Hernández-Lobato (2017), arXiv:1706.09751; "Eq. n" is the paper's numbering.
Part 1 is the paper, Part 2 trains it, Part 3 uses a trained model, and Part 4 checks input.
Every derivative is autograd's, so you can change any formula. There are four networks:

    p_x   p(x|z)      the decoder          q_z   q(z|x,y)   the encoder
    p_y   p(y|z,x)    the label network    q_y   q(y|x)     the label from x alone

p_y's weights, W_y, have a Point Estimate (SSLPE) or an Approximate Posterior Distribution (SSLAPD).
Shapes: D features, K classes, Z latent dimensions, B rows, L samples of z, T Gibbs steps.
Noise is an argument, so the bounds and the Gibbs chain are pure functions that can be checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import autograd.numpy as np
from autograd import value_and_grad
from autograd.tracer import getval
from numpy import ma
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "SIX_X",
    "SIX_Y",
    "AdamState",
    "Model",
    "Settings",
    "Uncertainty",
    "adam_step",
    "as_vector",
    "bernoulli_log_density",
    "draw_noise",
    "draw_weights",
    "encode",
    "every_class",
    "gaussian_kl",
    "gaussian_log_density",
    "gibbs_predict",
    "init_model",
    "init_params",
    "labeled_elbo",
    "minimize",
    "mlp",
    "objective",
    "predict_proba",
    "reparameterize",
    "run_networks",
    "sample",
    "sample_weights",
    "softmax",
    "sum_over_classes",
    "train",
    "train_dnn",
    "two_moons",
    "uncertainty",
    "unflatten",
    "unlabeled_elbo",
    "untraced",
    "weight_kl",
]

Array = NDArray[Any]
Network = list[Array]  # [w0, b0, w1, b1, ...], each w shaped (in, out)
Params = dict[str, Network]  # q_y, q_z, p_x, p_y and, in SSLAPD, p_y_log_var
Terms = dict[str, Array]  # arrays by name
Seed: TypeAlias = np.random.Generator | int
Rows = tuple[Array, Array, Array]  # x_labeled, y_labeled, x_unlabeled
Scaling = tuple[Array, Array]  # each column's shift and scale
Objective = Callable[..., dict[str, Any]]  # one of your own, as `train` describes


# ======== Part 1. The paper ========

Z_PRIOR_STD = 1.0  # Eq. 1: p(z) = N(0, I)
WEIGHT_PRIOR_STD = 1.0  # Eq. 13: p(W_y) = N(0, I)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that the objective needs besides parameters, data and noise."""

    n_labeled: int  # rows in the whole data set, not in the batch
    n_unlabeled: int
    alpha: float  # Eq. 9's weight on the mean log q(y|x); the paper has 0.1 * n_labeled
    labeled_weight: float = 1.0  # how many times each labeled row counts; the paper has 1
    likelihood: str = "gaussian"  # p(x|z): "gaussian" (Eq. 2) or "bernoulli"
    kl: str = "analytic"  # the KL of z: "analytic" (Eq. 6) or "sampled" (Eq. 7)
    min_variance: float = 0.0  # added to the decoder's variance; the paper has 0
    kl_z_weight: float = 1.0  # below 1 only during warm-up

    def __post_init__(self) -> None:
        check_settings(self)


# ---- Distributions. Each acts on the last axis, and keeps its normalising constant. ----


def gaussian_log_density(x: Array, mean: Array | float, log_var: Array | float) -> Array:
    """log N(x; mean, diag(exp(log_var)))."""
    squares = np.square(x - mean) * np.exp(-log_var)
    return -0.5 * np.sum(squares + log_var + np.log(2 * np.pi), axis=-1)


def bernoulli_log_density(x: Array, logits: Array) -> Array:
    """log Bernoulli(x; sigmoid(logits)), for x in [0, 1]."""
    return np.sum(x * logits - np.logaddexp(0.0, logits), axis=-1)


def log_softmax(logits: Array) -> Array:
    """Class log-probabilities, (..., K)."""
    # Any constant shift cancels, and this one keeps exp from overflowing. getval makes a constant.
    shifted = logits - np.max(getval(logits), axis=-1, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis=-1, keepdims=True))


def softmax(logits: Array) -> Array:
    return np.exp(log_softmax(logits))


def gaussian_kl(mean: Array, log_var: Array, prior_std: float = 1.0) -> Array:
    """KL(N(mean, diag(exp(log_var))) || N(0, prior_std^2 I)), in closed form."""
    prior_var = prior_std**2
    mean_square = np.square(mean) + np.exp(log_var)
    return 0.5 * np.sum(mean_square / prior_var - log_var + (np.log(prior_var) - 1), axis=-1)


def reparameterize(mean: Array, log_var: Array, noise: Array) -> Array:
    """Turn standard normal noise into a draw from N(mean, exp(log_var)) that has a gradient."""
    return mean + np.exp(0.5 * log_var) * noise


def pick_class(probs: Array, uniform: Array) -> Array:
    """Turn uniform noise (...,) into a draw from Cat(probs), (..., K), by the inverse CDF."""
    thresholds = np.cumsum(probs[..., :-1], axis=-1)
    return np.sum(thresholds <= uniform[..., None], axis=-1)


# ---- Networks ----


def relu(h: Array) -> Array:
    return h * (h > 0)


def dense(h: Array, w: Array, b: Array) -> Array:
    return h @ w + b


def join(first: Array, second: Array) -> Array:
    """[first, second], side by side. Adding zeros broadcasts both to one leading shape."""
    rows = np.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    zeros = np.zeros((*rows, 1))
    return np.concatenate([first + zeros, second + zeros], axis=-1)


def mlp(net: Network, first: Array, second: Array | None = None) -> Array:
    """A network's output, (..., out), for the input `first`, or for [first, second]."""
    inputs = first if second is None else join(first, second)
    h = np.reshape(inputs, (-1, inputs.shape[-1]))  # one table, with a row for each input
    *hidden_layers, last_layer = zip(net[0::2], net[1::2], strict=True)
    for w, b in hidden_layers:
        h = relu(dense(h, w, b))
    out = dense(h, *last_layer)
    return np.reshape(out, (*inputs.shape[:-1], out.shape[-1]))


def gaussian_head(out: Array) -> tuple[Array, Array]:
    """Read a network's output as the means, then the log-variances."""
    half = out.shape[-1] // 2
    return out[..., :half], out[..., half:]


def count_classes(params: Params) -> int:
    """K. A network's last bias has an entry for each output, and q(y|x) has one a class."""
    return len(params["q_y"][-1])


def count_latent(params: Params) -> int:
    """Z. The encoder outputs a mean and a log-variance for each dimension."""
    return len(params["q_z"][-1]) // 2


# ---- The model, Eq. 1-5, and its two recognition networks ----


def encode(params: Params, x: Array, y_one_hot: Array | None, noise: Array) -> Terms:
    """q(z|x,y), and L draws from it. The noise and z are (L, ..., Z). A VAE has no y."""
    mean, log_var = gaussian_head(mlp(params["q_z"], x, y_one_hot))
    z = reparameterize(mean, log_var, noise)
    return {"q_z_mean": mean, "q_z_log_var": log_var, "z": z}


def decode(out: Array, settings: Settings) -> Terms:
    """Eq. 2 and 4: the parameters of p(x|z), each (..., D), from the decoder's output."""
    if settings.likelihood == "bernoulli":
        return {"p_x_logits": out}
    mean, log_var = gaussian_head(out)
    if settings.min_variance > 0:
        log_var = np.logaddexp(np.log(settings.min_variance), log_var)  # the variances add
    return {"p_x_mean": mean, "p_x_log_var": log_var}


def draw_x(p_x: Terms, rng: np.random.Generator) -> Array:
    """Eq. 2: a draw from the p(x|z) that `decode` gave, (..., D)."""
    if "p_x_logits" in p_x:
        return rng.binomial(1, np.exp(-np.logaddexp(0.0, -p_x["p_x_logits"])))  # of the sigmoid
    return rng.normal(p_x["p_x_mean"], np.exp(0.5 * p_x["p_x_log_var"]))


def generate(
    params: Params, w_y: Network, n: int, settings: Settings, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Eq. 1-3: draw z, then x given z, then y given both. x is (n, D) and y is (n,)."""
    z = Z_PRIOR_STD * rng.standard_normal((n, count_latent(params)))
    x = draw_x(decode(mlp(params["p_x"], z), settings), rng)
    y = pick_class(softmax(mlp(w_y, z, x)), rng.random(n))
    return x, y


def run_networks(
    params: Params, x: Array, y_one_hot: Array, noise: Array, settings: Settings
) -> Terms:
    """Eq. 2-5: every network's output for x, (B, D). The bounds need nothing else of the networks.

    Labeled rows bring their own class: y_one_hot is (B, K) and the noise (L, B, Z).
    Unlabeled rows try every class: y_one_hot is (K, 1, K) and the noise (L, K, B, Z).
    """
    q_z = encode(params, x, y_one_hot, noise)
    p_x = decode(mlp(params["p_x"], q_z["z"]), settings)
    p_y_logits = mlp(params["p_y"], q_z["z"], x)
    q_y_logits = mlp(params["q_y"], x)
    return {**q_z, **p_x, "p_y_logits": p_y_logits, "q_y_logits": q_y_logits}


# ---- The bounds, Eq. 6-12. Each takes the networks' outputs, and returns its terms by row. ----


def log_likelihood(outputs: Terms, x: Array, settings: Settings) -> Array:
    """Eq. 2: log p(x|z) at each draw of z, (L, B)."""
    if settings.likelihood == "bernoulli":
        return bernoulli_log_density(x, outputs["p_x_logits"])
    return gaussian_log_density(x, outputs["p_x_mean"], outputs["p_x_log_var"])


def label_log_likelihood(p_y_logits: Array, y_one_hot: Array) -> Array:
    """Eq. 3: log p(y|z,x) at each draw of z, (L, B)."""
    return np.sum(y_one_hot * log_softmax(p_y_logits), axis=-1)


def analytic_kl(mean: Array, log_var: Array) -> Array:
    """Eq. 6's KL(q(z|x,y) || p(z)), (B,)."""
    return gaussian_kl(mean, log_var, Z_PRIOR_STD)


def sampled_kl(z: Array, mean: Array, log_var: Array) -> Array:
    """Eq. 7's estimate of the same KL from L draws of z, (B,). The paper misprints q(z|x)."""
    log_q_z = gaussian_log_density(z, mean, log_var)
    log_p_z = gaussian_log_density(z, 0.0, np.log(Z_PRIOR_STD**2))
    return np.mean(log_q_z - log_p_z, axis=0)


def labeled_elbo(outputs: Terms, x: Array, y_one_hot: Array, settings: Settings) -> Terms:
    """Eq. 6 and 7: log p(x,y) >= E_q[log p(x|z) + log p(y|z,x)] - KL(q(z|x,y) || p(z)).

    log_p_x and log_p_y are (L, B); kl_z and elbo are (B,).
    """
    check_bound(outputs, x, y_one_hot)
    log_p_x = log_likelihood(outputs, x, settings)
    log_p_y = label_log_likelihood(outputs["p_y_logits"], y_one_hot)
    if settings.kl == "analytic":
        kl_z = analytic_kl(outputs["q_z_mean"], outputs["q_z_log_var"])
    else:
        kl_z = sampled_kl(outputs["z"], outputs["q_z_mean"], outputs["q_z_log_var"])
    elbo = np.mean(log_p_x + log_p_y, axis=0) - settings.kl_z_weight * kl_z

    terms = {"log_p_x": log_p_x, "log_p_y": log_p_y, "kl_z": kl_z, "elbo": elbo}
    if "q_y_logits" in outputs:  # no part of this bound: Eq. 8 and 9 use it, as (B, K)
        terms["log_q_y"] = log_softmax(outputs["q_y_logits"])
    return terms


def every_class(n_classes: int) -> Array:
    """Each class's one-hot vector, shaped (K, 1, K) to broadcast against B rows."""
    return np.eye(n_classes)[:, None, :]


def sum_over_classes(q_y: Array, per_class: Array) -> Array:
    """Eq. 10: the expectation under q(y|x), (B, K), of a value for each class and row, (K, B)."""
    return np.sum(q_y.T * per_class, axis=0)


def class_entropy(q_y: Array, log_q_y: Array) -> Array:
    """Eq. 8's H[q(y|x)], (B,)."""
    return -np.sum(q_y * log_q_y, axis=-1)


def unlabeled_elbo(outputs: Terms, x: Array, settings: Settings) -> Terms:
    """Eq. 8, 10-12: log p(x) >= sum over y of q(y|x) * (the labeled bound under y) + H[q(y|x)].

    The labeled terms gain a class axis before B. elbo_per_class is (K, B); entropy and elbo (B,).
    """
    n_classes = outputs["q_y_logits"].shape[-1]
    terms = labeled_elbo(outputs, x, every_class(n_classes), settings)
    elbo_per_class = terms["elbo"]
    q_y = np.exp(terms["log_q_y"])
    entropy = class_entropy(q_y, terms["log_q_y"])
    elbo = sum_over_classes(q_y, elbo_per_class) + entropy
    return {**terms, "elbo_per_class": elbo_per_class, "entropy": entropy, "elbo": elbo}


# ---- The posterior over W_y, Eq. 13-16 ----


def is_bayesian(params: Params) -> bool:
    """True for SSLAPD, where p_y and p_y_log_var hold the means and log-variances of q(W_y)."""
    return "p_y_log_var" in params


def draw_weights(params: Params, noise: Network) -> Network:
    """A draw of W_y from q(W_y), with noise shaped like W_y. SSLPE has only the one value."""
    if not is_bayesian(params):
        return params["p_y"]
    arrays = zip(params["p_y"], params["p_y_log_var"], noise, strict=True)
    return [reparameterize(mean, log_var, epsilon) for mean, log_var, epsilon in arrays]


def flatten(arrays: Sequence[Array]) -> Array:
    """Every entry of every array, in one vector."""
    return np.concatenate([np.ravel(a) for a in arrays])


def weight_kl(means: Network, log_vars: Network) -> Any:
    """Eq. 16's KL(q(W_y) || p(W_y)), over every weight and bias."""
    check_like("log_vars", log_vars, means)
    return gaussian_kl(flatten(means), flatten(log_vars), WEIGHT_PRIOR_STD)


# ---- The whole objective, Eq. 9 and 16 ----


def combine(labeled: Terms, unlabeled: Terms, y_one_hot: Array, kl_w: Any, s: Settings) -> Any:
    """The objective of the whole data set, estimated from a labeled and an unlabeled batch."""
    log_q_of_label = np.sum(y_one_hot * labeled["log_q_y"], axis=-1)
    total = s.labeled_weight * s.n_labeled * np.mean(labeled["elbo"])
    if len(unlabeled["elbo"]) > 0:
        total = total + s.n_unlabeled * np.mean(unlabeled["elbo"])
    total = total + s.alpha * np.mean(log_q_of_label)
    return total - kl_w  # once, because all rows share one W_y


def objective(
    params: Params,
    data: Terms,
    noise: dict[str, Any],
    settings: Settings,
    *,
    networks: Callable[..., Terms] = run_networks,
) -> dict[str, Any]:
    """What training maximises, under "objective", beside every term that went into it.

    data      x_labeled (B, D), y_labeled (B,) and x_unlabeled, which has its own B.
    noise     As draw_noise makes it. A row or class axis of length 1 shares z's noise along it.
    networks  Another model with the same bounds passes its own, as Figure 1(b)'s does.
    """
    check_batch(params, data, noise)
    weights, kl_w = params, 0.0
    if is_bayesian(params):
        w_y = draw_weights(params, noise["p_y"])
        weights = {**params, "p_y": w_y}  # the label network runs on this one draw
        kl_w = weight_kl(params["p_y"], params["p_y_log_var"])

    n_classes = count_classes(params)
    x, y_one_hot = data["x_labeled"], np.eye(n_classes)[data["y_labeled"]]
    outputs = networks(weights, x, y_one_hot, noise["z_labeled"], settings)
    labeled = outputs | labeled_elbo(outputs, x, y_one_hot, settings)

    x = data["x_unlabeled"]
    outputs = networks(weights, x, every_class(n_classes), noise["z_unlabeled"], settings)
    unlabeled = outputs | unlabeled_elbo(outputs, x, settings)

    total = combine(labeled, unlabeled, y_one_hot, kl_w, settings)
    return {"labeled": labeled, "unlabeled": unlabeled, "weight_kl": kl_w, "objective": total}


def draw_noise(params: Params, data: Terms, n_samples: int, rng: np.random.Generator) -> Any:
    """The standard normal noise that one call of `objective` uses, for L = n_samples."""
    n_classes, n_latent = count_classes(params), count_latent(params)
    n_labeled, n_unlabeled = len(data["x_labeled"]), len(data["x_unlabeled"])
    return {
        "z_labeled": rng.standard_normal((n_samples, n_labeled, n_latent)),
        "z_unlabeled": rng.standard_normal((n_samples, n_classes, n_unlabeled, n_latent)),
        "p_y": [rng.standard_normal(a.shape) for a in params.get("p_y_log_var", [])],
    }


# ---- Prediction, Eq. 20 ----


def gibbs_chains(
    params: Params, x: Array, weight_draws: Iterator[Network], noise: Array, uniforms: Array
) -> Iterator[Array]:
    """Eq. 20: yield p(y|z,x,W_y), (B, K), at each step of each chain. Their mean is the prediction.

    The noise for z is (chains, T, B, Z), and the uniforms that pick y are (chains, T, B).
    In both, B may be 1, which gives all rows the same noise.
    """
    q_y = softmax(mlp(params["q_y"], x))
    encoded = [mlp(params["q_z"], x, y_one_hot) for y_one_hot in np.eye(count_classes(params))]
    means, log_vars = gaussian_head(np.stack(encoded))  # q(z|x,y) for every y: (K, B, Z)
    rows = np.arange(len(x))
    n_chains, n_steps = noise.shape[:2]
    for chain in range(n_chains):
        probs = q_y
        for t in range(n_steps):
            y = pick_class(probs, uniforms[chain, t])  # y ~ q(y|x) at first, then p(y|z,x,W_y)
            w_y = next(weight_draws)  # W_y ~ q(W_y)
            z = reparameterize(means[y, rows], log_vars[y, rows], noise[chain, t])  # z ~ q(z|x,y)
            probs = softmax(mlp(w_y, z, x))
            yield probs


def gibbs_predict(params: Params, x: Array, w_y: Network, noise: Array, uniforms: Array) -> Array:
    """Every step of gibbs_chains, (chains, T, B, K), for draws of W_y that you already hold.

    Each array of w_y leads with axes (chains, T). An axis of length 1 shares one draw along it.
    """
    check_chains(params, x, w_y, noise, uniforms)
    chains_and_steps = noise.shape[:2]
    w_y = [np.broadcast_to(a, chains_and_steps + a.shape[2:]) for a in w_y]
    weight_draws = ([a[chain, t] for a in w_y] for chain, t in np.ndindex(chains_and_steps))
    probs = np.stack(list(gibbs_chains(params, x, weight_draws, noise, uniforms)))
    return np.reshape(probs, chains_and_steps + probs.shape[1:])


# ======== Part 2. Training. The paper says little of this; docs/paper.md has our reasons. ========

Loss = Callable[[Params, int], Any]  # of the parameters, at a step
Callback = Callable[["Model", float], object] | None
Record = Callable[[dict[str, Any]], object] | None

START_Z_LOG_VAR = -3.0  # q(z|x,y) starts narrow
START_WEIGHT_LOG_VAR = -6.0  # and q(W_y) narrower
START_KL_Z_WEIGHT = 0.5  # a warm-up raises the weight on the KL of z from this to 1
SSLAPD_WARMUP = 0.15  # over this fraction of the steps

# Eq. 9 as printed drowns a few labels. So by default their total weight, or mass, is that of a
# fifth of the unlabeled rows, and at least 2,000. Six labels then count 333 times each, and
# alpha, ten times the mass, is 20,000.
MIN_LABEL_MASS = 2000
UNLABELED_ROWS_PER_LABEL_MASS = 5
ALPHA_PER_LABEL_MASS = 10

ROUNDING_STEPS = 4  # a column whose values lie within this many adjacent floats is constant,
NEGLIGIBLE = 1e-7  # and standardising leaves its rounding error no larger than this


class AdamState(NamedTuple):
    """Where Adam stands. AdamState(position) starts it."""

    position: Array
    mean_gradient: Array | float = 0.0
    mean_square: Array | float = 0.0
    step: int = 0


BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8


def adam_step(state: AdamState, gradient: Array, learning_rate: float) -> AdamState:
    """One step down the gradient: Algorithm 1 of Kingma and Ba (2015)."""
    check_like("gradient", [gradient], [state.position])
    t = state.step + 1
    m = BETA_1 * state.mean_gradient + (1 - BETA_1) * gradient
    v = BETA_2 * state.mean_square + (1 - BETA_2) * gradient**2
    m_hat = m / (1 - BETA_1**t)  # both averages began at 0, and this undoes that bias
    v_hat = v / (1 - BETA_2**t)
    position = state.position - learning_rate * m_hat / (np.sqrt(v_hat) + EPSILON)
    return AdamState(position, m, v, t)


def as_vector(params: Params) -> Array:
    """Every parameter, network after network, as Adam holds them."""
    return flatten([a for net in params.values() for a in net])


def unflatten(vector: Array, like: Params) -> Params:
    """Undo as_vector: cut one vector into networks shaped as those in `like`."""
    params: Params = {name: [] for name in like}
    start = 0
    for name, net in like.items():
        for a in net:
            params[name].append(np.reshape(vector[start : start + a.size], a.shape))
            start += a.size
    return params


def minimize(
    loss: Loss, params: Params, *, steps: int, learning_rate: float, state: AdamState | None = None
) -> Iterator[tuple[Params, AdamState, float]]:
    """Run Adam on loss(params, step), yielding each step's new parameters and state, and its loss.

    The rate falls linearly to zero. Pass a yielded state to carry on from its position.
    """
    state = state or AdamState(as_vector(params))
    params = unflatten(state.position, params)

    @value_and_grad
    def loss_and_gradient(traced: Params, step: int) -> Any:
        return loss({name: list(net) for name, net in traced.items()}, step)  # as plain lists

    for step in range(state.step, steps):
        with np.errstate(all="ignore"):  # an overflow is reported below, with its step
            value, gradient = loss_and_gradient(params, step)
            state = adam_step(state, as_vector(gradient), learning_rate * (1 - step / steps))
        if not (np.isfinite(value) and np.isfinite(state.mean_square).all()):
            raise FloatingPointError(f"training diverged at step {step + 1}; lower learning_rate")
        params = unflatten(state.position, params)
        yield params, state, float(value)


def option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The options of `train`. Where the default is None, `train` chooses."""

    bayesian: bool = option(True, "True is SSLAPD, and False is SSLPE.")
    n_classes: int | None = option(None, "K. By default, the highest label plus 1.")
    n_latent: int = option(5, "Z, the number of latent dimensions.")
    hidden: Sequence[int] = option((128, 128), "The widths of every network's hidden layers.")
    likelihood: str = option("gaussian", 'It standardises x. "bernoulli" takes x in [0, 1].')
    kl: str = option("analytic", 'The KL of z, by Eq. 6. "sampled" is Eq. 7.')
    min_variance: float = option(0.01, "Added to the decoder's variance. The paper has 0.")
    labeled_weight: float | None = option(None, "How often a labeled row counts. The paper has 1.")
    alpha: float | None = option(None, "The weight on log q(y|x). The paper has 0.1 * n_labeled.")
    objective: Objective | None = option(None, "Your own, in place of the paper's.")
    warmup: float | None = option(None, "The share of the steps in which the KL of z warms up.")
    steps: int = option(2000, "Adam's steps, counting any that `resume` has taken.")
    learning_rate: float = option(0.003, "Adam's first rate, which falls linearly to 0.")
    batch_size: int = option(100, "The most labeled rows, and the most unlabeled ones, in a step.")
    n_samples: int = option(1, "L, the draws of z for each row.")

    def __post_init__(self) -> None:
        check_recipe(self)

    def networks(self) -> dict[str, Any]:
        """The options that init_params takes."""
        return {name: vars(self)[name] for name in ("n_latent", "hidden", "likelihood", "bayesian")}


class Likelihood(NamedTuple):
    """What training needs to know of a form of p(x|z)."""

    n_outputs: int  # of the decoder, for each column of x
    bounds: tuple[float, float] | None  # of x. Without bounds, x is standardised


LIKELIHOODS = {"gaussian": Likelihood(2, None), "bernoulli": Likelihood(1, (0, 1))}


@dataclass(frozen=True)
class Model:
    """Networks, and the scaling of their input. adam, seed and recipe let training resume."""

    params: Params
    settings: Settings
    shift: Array
    scale: Array
    adam: AdamState | None = None
    seed: int = 0
    recipe: Recipe = field(default_factory=Recipe)

    def scaled(self, x: Array) -> Array:
        """x, given in its own units, as the networks see it."""
        return (x - self.shift) / self.scale


def init_mlp(sizes: Sequence[int], rng: np.random.Generator) -> Network:
    """Glorot weights and zero biases; sizes runs from the input's width to the output's."""
    net = []
    for n_in, n_out in pairwise(map(int, sizes)):
        std = np.sqrt(2 / (n_in + n_out))
        net += [rng.normal(0.0, std, (n_in, n_out)), np.zeros(n_out)]
    return net


def init_params(
    n_features: int,
    n_classes: int,
    rng: np.random.Generator,
    *,
    n_latent: int = 5,
    hidden: Sequence[int] = (128, 128),
    likelihood: str = "gaussian",
    bayesian: bool = True,
) -> Params:
    """Fresh networks, for SSLAPD or, with bayesian=False, for SSLPE."""
    n_features, n_classes, n_latent = int(n_features), int(n_classes), int(n_latent)
    check_networks(hidden, n_features, n_classes, n_latent, n_rows=1)
    n_decoded = LIKELIHOODS[likelihood].n_outputs * n_features
    params = {
        "q_y": init_mlp([n_features, *hidden, n_classes], rng),
        "q_z": init_mlp([n_features + n_classes, *hidden, 2 * n_latent], rng),
        "p_x": init_mlp([n_latent, *hidden, n_decoded], rng),
        "p_y": init_mlp([n_latent + n_features, *hidden, n_classes], rng),
    }
    params["q_z"][-1] = np.repeat([0.0, START_Z_LOG_VAR], n_latent)  # the last bias
    if bayesian:
        params["p_y_log_var"] = [np.full(a.shape, START_WEIGHT_LOG_VAR) for a in params["p_y"]]
    return params


def standardization(x: Array) -> Scaling:
    """Each column's mean and standard deviation. A constant column is standardised to 0."""
    offsets = x - x[0]  # a sum of large values, such as timestamps, would lose their differences
    spread = np.ptp(x, axis=0)
    unit = np.where(spread > 0, spread, 1.0)
    std = unit * np.std(offsets / unit, axis=0)  # dividing first keeps the squares finite
    is_constant = spread <= ROUNDING_STEPS * np.spacing(np.abs(x[0]))
    scale_of_constant = np.maximum(1.0, spread / NEGLIGIBLE)
    return x[0] + np.mean(offsets, axis=0), np.where(is_constant, scale_of_constant, std)


def choose_scaling(x: Array, standardize: bool) -> Scaling:
    return standardization(x) if standardize else (np.zeros(x.shape[1]), np.ones(x.shape[1]))


def build_model(recipe: Recipe, rows: Rows, scaling: Scaling, params: Params, seed: int) -> Model:
    """Every trainer's model. Weights that the recipe leaves open follow the numbers of rows."""
    n_labeled, _, n_unlabeled = map(len, rows)
    label_mass = max(n_unlabeled / UNLABELED_ROWS_PER_LABEL_MASS, MIN_LABEL_MASS, n_labeled)
    weight, alpha = recipe.labeled_weight, recipe.alpha
    settings = Settings(
        n_labeled=n_labeled,
        n_unlabeled=n_unlabeled,
        alpha=ALPHA_PER_LABEL_MASS * label_mass if alpha is None else alpha,
        labeled_weight=label_mass / n_labeled if weight is None else weight,
        likelihood=recipe.likelihood,
        kl=recipe.kl,
        min_variance=recipe.min_variance,
    )
    return Model(params, settings, *scaling, seed=seed, recipe=recipe)


def fresh_model(recipe: Recipe, rows: Rows, scaling: Scaling, n_classes: int, rng: Seed) -> Model:
    """The paper's four networks, untrained. One seed sets their weights, and every batch."""
    seed = int(np.random.default_rng(rng).integers(2**63))
    n_features, weights_rng = rows[0].shape[1], np.random.default_rng([seed, 0])
    params = init_params(n_features, n_classes, weights_rng, **recipe.networks())
    return build_model(recipe, rows, scaling, params, seed)


def prepare(
    x_labeled: ArrayLike,
    y_labeled: ArrayLike,
    x_unlabeled: ArrayLike | None = None,
    *,
    rng: Seed = 0,
    resume: Model | None = None,
    **options: Any,
) -> tuple[Model, Rows]:
    """From `train`'s arguments, the model to start from, and the rows as its networks see them."""
    check_option_names(options)
    recipe = replace(resume.recipe if resume else Recipe(), **options)
    x_l, y_l, n_classes = as_labeled(x_labeled, y_labeled, recipe.n_classes)
    x_u = as_rows("x_unlabeled", [] if x_unlabeled is None else x_unlabeled, x_l.shape[1])
    check_values(recipe.likelihood, x_labeled=x_l, x_unlabeled=x_u)

    standardize = LIKELIHOODS[recipe.likelihood].bounds is None
    shift, scale = choose_scaling(np.concatenate([x_l, x_u]), standardize)
    if resume:
        check_like("resume's columns", [resume.shift], [shift])
        shift, scale = resume.shift, resume.scale
    rows = (x_l - shift) / scale, y_l, (x_u - shift) / scale
    model = fresh_model(recipe, rows, (shift, scale), n_classes, rng)
    return (as_resumed(resume, model) if resume else model), rows


def init_model(*rows: Any, **options: Any) -> Model:
    """The model that `train`, given the same arguments, starts from."""
    return prepare(*rows, **options)[0]


def warmup_weight(step: int, recipe: Recipe) -> float:
    """The weight on the KL of z. Without a warm-up, the decoder can learn to ignore z."""
    warmup = recipe.warmup
    if warmup is None:
        warmup = SSLAPD_WARMUP if recipe.bayesian else 0.0
    warmup_steps = warmup * int(recipe.steps)
    if step >= warmup_steps:
        return 1.0
    return START_KL_Z_WEIGHT + (1 - START_KL_Z_WEIGHT) * step / warmup_steps


def untraced(value: Any) -> Any:
    """An array, or a dict, list or tuple of them, as constants through which no gradient passes."""
    if isinstance(value, dict):
        return {name: untraced(a) for name, a in value.items()}
    if isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))  # _make builds a named tuple
        return rebuild(untraced(a) for a in value)
    return getval(value)


def batch_loss(model: Model, x_l: Array, y_l: Array, x_u: Array, record: Record = None) -> Loss:
    """loss(params, step): minus the objective, on that step's own random batches and noise."""
    check_step_size(model)
    recipe = model.recipe

    def loss(params: Params, step: int) -> Any:
        rng = np.random.default_rng([model.seed, 1, step])  # so that any step can be replayed
        i = rng.choice(len(x_l), min(len(x_l), recipe.batch_size), replace=False)
        j = rng.choice(len(x_u), min(len(x_u), recipe.batch_size), replace=False)
        data = {"x_labeled": x_l[i], "y_labeled": y_l[i], "x_unlabeled": x_u[j]}
        noise = draw_noise(params, data, recipe.n_samples, rng)
        settings = replace(model.settings, kl_z_weight=warmup_weight(step, recipe))
        if recipe.objective:
            terms = recipe.objective(params, data, noise, settings, rng, step / recipe.steps)
            check_terms(terms)
        else:
            terms = objective(params, data, noise, settings)
        if record:
            record(untraced(terms))
        return -terms["objective"]

    return loss


def descend(model: Model, loss: Loss, callback: Callback = None) -> Model:
    """Take the steps that the model's recipe has left."""
    steps, learning_rate = model.recipe.steps, model.recipe.learning_rate
    run = minimize(loss, model.params, steps=steps, learning_rate=learning_rate, state=model.adam)
    for params, adam, value in run:
        model = replace(model, params=params, adam=adam)
        if callback:
            callback(model, value)
    return model


def train(
    x_labeled: ArrayLike,
    y_labeled: ArrayLike,
    x_unlabeled: ArrayLike | None = None,
    *,
    rng: Seed = 0,
    resume: Model | None = None,
    callback: Callback = None,
    record: Record = None,
    **options: Any,
) -> Model:
    """Fit the paper's model with Adam.

    x_labeled       The labeled rows, (rows, D), in any units.
    y_labeled       Their classes, from 0 to K-1.
    x_unlabeled     The other rows, if any.
    rng             A seed or a generator, for the first weights, the batches and the noise.
    resume          A model to carry on from, such as one that `callback` was given. Each option
                    that you do not restate stays as that model had it.
    callback        Called after each step, with the model and the step's loss.
    record          Called at each step, with every term that `objective` returned for its batch.

    An objective of your own is f(params, data, noise, settings, rng, progress), and returns a dict
    as the paper's `objective` does. rng is for any further noise, and progress runs from 0 to 1.

    The options, with their defaults:
    """
    model, rows = prepare(x_labeled, y_labeled, x_unlabeled, rng=rng, resume=resume, **options)
    return descend(model, batch_loss(model, *rows, record), callback)


train.__doc__ = (train.__doc__ or "") + "\n    ".join(  # so that help(train) lists them
    f"{f'{entry.name}={entry.default!r}':<23}{entry.metadata['meaning']}"
    for entry in fields(Recipe)
)


def train_dnn(
    x_labeled: ArrayLike,
    y_labeled: ArrayLike,
    *,
    n_classes: int | None = None,
    hidden: Sequence[int] = (128, 128),
    standardize: bool = True,
    steps: int = 200,
    learning_rate: float = 0.01,
    rng: Seed = 0,
) -> Model:
    """The paper's baseline: a network like q(y|x), fitted to the labeled rows alone."""
    x, y, n_classes = as_labeled(x_labeled, y_labeled, n_classes)
    recipe = Recipe(bayesian=False, hidden=hidden, steps=steps, learning_rate=learning_rate)
    recipe = replace(recipe, n_classes=n_classes, batch_size=len(x), labeled_weight=0, alpha=1)
    check_size(hidden, len(x), x.shape[1] + n_classes)
    check_values("gaussian", x_labeled=x)
    shift, scale = choose_scaling(x, standardize)
    x, y_one_hot = (x - shift) / scale, np.eye(n_classes)[y]

    def cross_entropy(params: Params, step: int) -> Any:
        return -np.sum(y_one_hot * log_softmax(mlp(params["q_y"], x))) / len(x)

    params = {"q_y": init_mlp([x.shape[1], *hidden, n_classes], np.random.default_rng(rng))}
    model = build_model(recipe, (x, y, x[:0]), (shift, scale), params, seed=0)
    return descend(model, cross_entropy)


# ======== Part 3. Using a model, and the paper's toy data ========

BLOCK_ROWS = 1024  # rows that go through a network at once, which bounds the memory
N_WEIGHT_DRAWS = 30  # that `uncertainty` compares


def blocks(n_rows: int, size: int = BLOCK_ROWS) -> list[slice]:
    return [slice(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]


def has_label_network(params: Params) -> bool:
    """False for the DNN and for Figure 1(b)'s model, Kingma's M2, which classify with q(y|x)."""
    return "p_y" in params


def sample_weights(params: Params, shape: tuple[int, ...], rng: np.random.Generator) -> Network:
    """Draws of W_y with leading axes `shape`; those have length 1 for a point estimate."""
    if not is_bayesian(params):
        return [np.reshape(a, (1,) * len(shape) + a.shape) for a in params["p_y"]]
    return draw_weights(params, [rng.standard_normal(shape + a.shape) for a in params["p_y"]])


def gibbs_average(params: Params, x: Array, chains: int, steps: int, seed: int) -> Array:
    """Eq. 20's prediction, (B, K). Rows share the noise, so none depends on the others."""
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((chains, steps, 1, count_latent(params)))
    uniforms = rng.random((chains, steps, 1))
    weight_draws = (sample_weights(params, (), rng) for _ in range(chains * steps))  # one by one
    total: Any = sum(gibbs_chains(params, x, weight_draws, noise, uniforms))
    return total / (chains * steps)


def predict_proba(
    model: Model, x: ArrayLike, rng: Seed = 0, *, chains: int = 10, gibbs_steps: int = 10
) -> Array:
    """Class probabilities, (B, K), for x in its own units: Eq. 20, or the DNN's softmax."""
    x = as_rows("x", x, len(model.shift))
    chains, gibbs_steps = as_counts(chains=chains, gibbs_steps=gibbs_steps)
    seed = int(np.random.default_rng(rng).integers(2**63))  # one for all blocks
    probs = np.empty((len(x), count_classes(model.params)))
    with np.errstate(all="ignore"):  # an overflow is reported below, with its row
        for block in blocks(len(x)):
            scaled = model.scaled(x[block])
            if has_label_network(model.params):
                probs[block] = gibbs_average(model.params, scaled, chains, gibbs_steps, seed)
            else:
                probs[block] = softmax(mlp(model.params["q_y"], scaled))
    refuse_rows(~np.isfinite(probs), "x is too far from the training rows")
    return probs


class Uncertainty(NamedTuple):
    """Entropies in nats, each (B,). total = model + data."""

    total: Array
    model: Array  # the draws of W_y, or the runs, disagree. This is BALD's score
    data: Array  # what each draw is unsure of by itself, noise in z included


def entropy(probs: Array) -> Array:
    """Of each row, in nats. A class of probability 0 adds nothing."""
    return class_entropy(probs, np.log(np.where(probs > 0, probs, 1.0)))


def split_entropy(prediction: Array, entropies: Array) -> Uncertainty:
    """For a prediction, (B, K), that averages several others, given their entropies, (n, B)."""
    total = entropy(prediction)
    data = np.minimum(np.mean(entropies, axis=0), total)  # only rounding could put it higher
    return Uncertainty(total=total, model=total - data, data=data)


def with_fixed_weights(model: Model, rng: np.random.Generator) -> Iterator[Model]:
    """The model, with W_y fixed at one draw after another. A point estimate has only the one."""
    if not is_bayesian(model.params):
        yield model
        return
    networks = {name: net for name, net in model.params.items() if name != "p_y_log_var"}
    for _ in range(N_WEIGHT_DRAWS):
        yield replace(model, params=networks | {"p_y": sample_weights(model.params, (), rng)})


def uncertainty(model: Model | Sequence[Model], x: ArrayLike, rng: Seed = 0) -> Uncertainty:
    """Split the entropy of Eq. 20's prediction, by running it under each of several draws of W_y.

    They all get the same noise in z, so that they differ through their weights alone. Given a
    list of models from separate runs, it counts their disagreement as `model` too.
    """
    rng = np.random.default_rng(rng)
    z_rng = deepcopy(rng)  # a copy of a generator repeats its noise
    predictions, entropies = [], []
    for run in as_models(model):
        draws = with_fixed_weights(run, rng)
        probs = np.stack([predict_proba(draw, x, deepcopy(z_rng)) for draw in draws])
        predictions.append(np.mean(probs, axis=0))
        entropies.append(np.mean(entropy(probs), axis=0))
    return split_entropy(np.mean(predictions, axis=0), np.array(entropies))


def sample(model: Model, n: int, rng: Seed) -> tuple[Array, Array]:
    """n generated rows in the data's units, and their classes under one draw of W_y."""
    check_numbers(1, Integral, n=n)
    require(has_label_network(model.params), "model must be SSLPE or SSLAPD to generate rows")
    rng = np.random.default_rng(rng)
    w_y = sample_weights(model.params, (), rng)
    x, y = np.empty((n, len(model.shift))), np.empty(n, dtype=int)
    for block in blocks(n):
        n_rows = block.stop - block.start
        scaled, y[block] = generate(model.params, w_y, n_rows, model.settings, rng)
        x[block] = model.shift + model.scale * scaled
    return x, y


# The first author's six labeled rows: the tips and apex of each moon.
SIX_X = np.array([[-0.95, 0.05], [0.04, 1], [0.98, 0.05], [0.04, 0.4], [0.98, -0.5], [1.95, 0.4]])
SIX_Y = np.array([0, 0, 0, 1, 1, 1])


def two_moons(n: int, rng: Seed, *, noise: float = 0.1) -> tuple[Array, Array]:
    """n points, (n, 2), on (cos t, sin t) in class 0 and (1 - cos t, 0.5 - sin t) in class 1."""
    check_numbers(1, Integral, n=n)
    check_numbers(0, noise=noise)
    rng = np.random.default_rng(rng)
    y = rng.permutation(n) % 2
    t = rng.uniform(0, np.pi, n)
    upper = np.stack([np.cos(t), np.sin(t)], axis=1)
    lower = np.array([1, 0.5]) - upper
    x = np.where(y[:, None] == 0, upper, lower)
    return x + noise * rng.standard_normal((n, 2)), y


# ======== Part 4. Checking input. No mathematics follows. ========

MAX_CLASSES = 1000
MAX_STEP_SIZE = 50_000_000  # rows times network units in one training step
MIN_LEARNING_RATE = 1e-12


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


def refuse_rows(bad_cells: Array, problem: str) -> None:
    if bad_cells.any():
        first_row = np.argwhere(bad_cells)[0, 0]
        raise ValueError(f"{problem}, first in row {first_row}")


def check_numbers(low: float, kind: type = Real, **values: Any) -> None:
    noun = "an integer" if kind is Integral else "a finite number"
    for name, value in values.items():
        ok = isinstance(value, kind) and low <= value < np.inf  # type: ignore[operator]
        require(ok, f"{name} must be {noun} of at least {low}, not {value!r}")


def as_counts(**values: Any) -> list[int]:
    """Positive whole numbers as Python's integers, whose products, unlike NumPy's, never wrap."""
    check_numbers(1, Integral, **values)
    return [int(value) for value in values.values()]


def check_settings(chosen: Settings | Recipe) -> None:
    require(chosen.likelihood in LIKELIHOODS, f"likelihood is {' or '.join(LIKELIHOODS)}")
    require(chosen.kl in ("analytic", "sampled"), "kl must be analytic or sampled")


def check_option_names(options: dict[str, Any], *others: str) -> None:
    known = [*vars(Recipe()), "rng", "resume", "callback", "record", *others]
    for name in options.keys() - known:
        (nearest,) = get_close_matches(name, known, n=1, cutoff=0)
        raise TypeError(f"no option is named {name}; the nearest is {nearest}. See help(train)")


def check_recipe(recipe: Recipe) -> None:
    check_settings(recipe)
    check_numbers(MIN_LEARNING_RATE, learning_rate=recipe.learning_rate)
    check_numbers(1, Integral, steps=recipe.steps, n_latent=recipe.n_latent)
    check_numbers(1, Integral, batch_size=recipe.batch_size, n_samples=recipe.n_samples)
    check_numbers(0, labeled_weight=recipe.labeled_weight or 0, alpha=recipe.alpha or 0)
    check_numbers(0, min_variance=recipe.min_variance, warmup=recipe.warmup or 0)
    require((recipe.warmup or 0) <= 1, f"warmup is a share of the steps, not {recipe.warmup}")


def check_size(hidden: Sequence[int], n_rows: int, n_other_units: int) -> None:
    """Refuse, before allocating it, a step that sends n_rows through too many units."""
    require(isinstance(hidden, Sequence), f"hidden must be a sequence of widths, not {hidden!r}")
    hidden = as_counts(**{f"hidden[{i}]": width for i, width in enumerate(hidden)})
    n_units = 3 * sum(hidden) + int(n_other_units)  # q_z, p_x and p_y run once for every class
    rows_of_weights = max(hidden, default=0)
    size = (int(n_rows) + rows_of_weights) * n_units
    cause = f"a step's rows (in train, classes x batch_size x n_samples) x units is {size:,}"
    require(size <= MAX_STEP_SIZE, f"{cause}; the limit is {MAX_STEP_SIZE:,}")


def check_networks(
    hidden: Sequence[int], n_features: int, n_classes: int, n_latent: int, *, n_rows: int
) -> None:
    (n_latent,) = as_counts(n_latent=n_latent)
    n_input_and_output_units = 4 * n_features + 3 * n_latent + n_classes
    check_size(hidden, n_rows, n_input_and_output_units)


def check_step_size(model: Model) -> None:
    recipe, n_classes = model.recipe, count_classes(model.params)
    n_labeled = min(int(recipe.batch_size), model.settings.n_labeled)
    n_unlabeled = min(int(recipe.batch_size), model.settings.n_unlabeled)
    n_rows = int(recipe.n_samples) * (n_labeled + n_classes * n_unlabeled)
    check_networks(recipe.hidden, len(model.shift), n_classes, recipe.n_latent, n_rows=n_rows)


def check_shape(name: str, a: Array, axes: str, **allowed: Sequence[int]) -> None:
    """axes names a's axes, as in "L B Z". `allowed` lists the lengths that some may have."""
    names, shape = axes.split(), np.shape(a)
    lengths = dict(zip(names, shape, strict=False))
    if len(shape) != len(names) or any(lengths[axis] not in allowed[axis] for axis in allowed):
        wanted = ", ".join(
            f"{axis}={allowed[axis][0]}" if axis in allowed else axis for axis in names
        )
        raise ValueError(f"{name} must have the shape ({wanted}), not {shape}")


def check_like(name: str, arrays: Sequence[Array], like: Sequence[Array]) -> None:
    shapes = [np.shape(getval(a)) for a in arrays]
    wanted = [np.shape(getval(a)) for a in like]
    require(shapes == wanted, f"{name} must have the shapes {wanted}, not {shapes}")


def check_bound(outputs: Terms, x: Array, y_one_hot: Array) -> None:
    """Refuse what would broadcast in labeled_elbo, and so give a wrong number in silence."""
    z, mean, logits = outputs["z"], outputs["q_z_mean"], outputs["p_y_logits"]
    decoded = next(a for name, a in outputs.items() if name.startswith("p_x_"))
    require(z.ndim == mean.ndim + 1, "z and its noise need a first axis for the L samples")
    require(np.shape(x)[-1] == decoded.shape[-1], f"x must have {decoded.shape[-1]} columns")
    is_one_hot = np.shape(y_one_hot)[-1] == logits.shape[-1]
    require(is_one_hot, f"y_one_hot must have a column for each of {logits.shape[-1]} classes")
    has_class_axis = np.ndim(y_one_hot) <= mean.ndim
    require(has_class_axis, "the networks must have run on each class: pass them every_class(K)")


def check_batch(params: Params, data: Terms, noise: dict[str, Any]) -> None:
    """Refuse what would broadcast or wrap around in objective."""
    for name, a in data.items():
        require(not ma.is_masked(a), f"{name} has masked values")
    check_shape("x_labeled", data["x_labeled"], "B D")
    n_labeled, n_features = np.shape(data["x_labeled"])
    require(n_labeled > 0, "x_labeled is empty: at least one labeled row is needed")
    check_shape("x_unlabeled", data["x_unlabeled"], "B D", D=[n_features])

    y, k, z = np.asarray(data["y_labeled"]), count_classes(params), count_latent(params)
    check_shape("y_labeled", y, "B", B=[n_labeled])
    are_classes = y.dtype.kind in "iu" and y.min() >= 0 and y.max() < k
    require(are_classes, f"y_labeled must hold integers from 0 to {k - 1}")

    n_unlabeled = len(data["x_unlabeled"])
    check_shape("z_labeled", noise["z_labeled"], "L B Z", B=[n_labeled, 1], Z=[z])
    check_shape("z_unlabeled", noise["z_unlabeled"], "L K B Z", K=[k, 1], B=[n_unlabeled, 1], Z=[z])
    if is_bayesian(params):
        check_like("the noise for p_y", noise["p_y"], params["p_y"])


def check_terms(terms: Any) -> None:
    has_total = isinstance(terms, dict) and "objective" in terms
    require(has_total, 'your objective must return a dict, with its total under "objective"')
    shape = np.shape(getval(terms["objective"]))
    require(shape == (), f"your objective's total must be one number, not of shape {shape}")


def check_chains(params: Params, x: Array, w_y: Network, noise: Array, uniforms: Array) -> None:
    check_shape("x", x, "B D")
    rows = [len(x), 1]
    check_shape("noise", noise, "chains T B Z", B=rows, Z=[count_latent(params)])
    n_chains, n_steps = noise.shape[:2]
    check_shape("uniforms", uniforms, "chains T B", chains=[n_chains], T=[n_steps], B=rows)
    for w, b in zip(w_y[0::2], w_y[1::2], strict=True):
        check_shape("w_y's weights", w, "chains T in out", chains=[n_chains, 1], T=[n_steps, 1])
        check_shape("w_y's biases", b, "chains T out", out=[w.shape[-1]])


def locate_text(values: Any) -> str:
    """Words that name the first column of a table to hold text, if any does."""
    cells = np.asarray(values, dtype=object)
    if cells.ndim == 2:
        for column, name in enumerate(getattr(values, "columns", range(cells.shape[1]))):
            texts = [cell for cell in cells[:, column] if isinstance(cell, str)]
            if texts:
                return f"column {name!r} holds text, such as {texts[0]!r}"
    return ""


def as_numbers(name: str, values: ArrayLike) -> Array:
    """Nested lists, or an array of any real type, as float64. Masked values become NaN."""
    try:
        array: Any = ma.asarray(values)
        if array.dtype == object:  # let NumPy find the objects' type
            array = ma.array(array.data.tolist(), mask=array.mask)
        return np.asarray(array.astype(float, casting="same_kind", copy=False).filled(np.nan))
    except TypeError as error:
        raise ValueError(f"{name}: {locate_text(values) or error}") from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def as_rows(name: str, x: ArrayLike, n_features: int | None = None) -> Array:
    """x as a finite float64 array, (B, D)."""
    rows = as_numbers(f"{name} must be a table of real numbers", x)
    if n_features and rows.shape == (0,):
        rows = rows.reshape(0, n_features)
    require(rows.ndim == 2 and rows.shape[1], f"{name} must be (rows, features), not {rows.shape}")
    width = rows.shape[1]
    require(n_features in (None, width), f"{name} has {width} columns; expected {n_features}")
    refuse_rows(~np.isfinite(rows), f"{name} holds NaN or infinity, or a masked value")
    return rows


def as_labeled(x: ArrayLike, y: ArrayLike, n_classes: int | None) -> tuple[Array, Array, int]:
    """The labeled rows, their classes as integers, and K."""
    labels = as_numbers("y_labeled must hold whole numbers", y)
    require(labels.size, "y_labeled is empty: at least one labeled row is needed")
    rows = as_rows("x_labeled", x)
    require(labels.shape == (len(rows),), f"y_labeled must be ({len(rows)},), not {labels.shape}")
    is_whole = np.isfinite(labels) & (labels == np.round(labels))
    refuse_rows(~is_whole, "y_labeled must hold whole numbers, and no NaN or masked value")
    low, high = int(labels.min()), int(labels.max())
    if n_classes is None:
        n_classes = max(high + 1, 2)
    check_numbers(2, Integral, n_classes=n_classes)
    require(low >= 0 and high < n_classes, f"y_labeled spans {low}..{high}, not 0..{n_classes - 1}")
    require(n_classes <= MAX_CLASSES, f"y_labeled: {n_classes} classes; the limit is {MAX_CLASSES}")
    return rows, labels.astype(int), int(n_classes)


def as_models(model: Model | Sequence[Model]) -> list[Model]:
    models = [model] if isinstance(model, Model) else list(model)
    sizes = {(len(run.shift), count_classes(run.params)) for run in models}
    require(len(sizes) == 1, "model must be one or more models with the same columns and classes")
    return models


def as_resumed(resume: Model, fresh: Model) -> Model:
    """`fresh`, with the parameters and seed of `resume`, and Adam standing there."""
    require(resume.params.keys() == fresh.params.keys(), "resume has other networks")
    for name, net in fresh.params.items():
        check_like(f"resume's {name}", resume.params[name], net)
    params = {name: resume.params[name] for name in fresh.params}
    adam = (resume.adam or AdamState(np.zeros(0)))._replace(position=as_vector(params))
    require(adam.step < fresh.recipe.steps, "resume has no steps left: raise steps")
    return replace(fresh, params=params, adam=adam, seed=resume.seed)


# ---- Values that cannot be used as they are. They are refused, and never dropped or changed. ----

NINES = [float("9" * n + end) for n in range(2, 13) for end in (".0", ".9", ".99")]  # 99, 99.9, ...
MARKER_RANGES = 3  # a marker for "missing" lies this many times the others' range outside it
LONE_RANGES = 10  # and a lone value this many times,
LONE_SHARE = 0.01  # in one row, or in under this share of them,
MIN_VALUES = 10  # where at least this many different values set the range


@np.errstate(over="ignore")
def are_nines(values: Array) -> Array:
    return np.isin(np.round(np.abs(values), 2), NINES)  # float32 holds 999.9 as 999.90002


@np.errstate(over="ignore")
def lies_far(value: float, others: Array, n_ranges: float) -> bool:
    gap = max(others.min() - value, value - others.max())
    return gap > n_ranges * np.ptp(others)


def unusable_values(column: Array) -> Iterator[tuple[float, str]]:
    """Each value that would spoil the column's standardisation, and why."""
    values, counts = np.unique(column, return_counts=True)
    others = values[~are_nines(values)]
    for value in values[are_nines(values)]:
        n_needed = 2 if value % 1 == 0 else MIN_VALUES  # among a few prices, 99.99 is a price
        if len(others) >= n_needed and lies_far(value, others, MARKER_RANGES):
            yield value, 'looks like a marker for "missing"'
    for end in (0, -1) if len(values) > MIN_VALUES else ():
        is_lone = counts[end] == 1 or counts[end] < LONE_SHARE * len(column)
        if is_lone and lies_far(values[end], np.delete(values, end), LONE_RANGES):
            yield values[end], "would set that column's scale alone"


def check_values(likelihood: str, **tables: Array) -> None:
    """Refuse a value outside the likelihood's bounds or, if it has none, an unusable one."""
    if bounds := LIKELIHOODS[likelihood].bounds:
        for name, x in tables.items():
            problem = f"{name} must lie in {list(bounds)} to be {likelihood}"
            refuse_rows((x < bounds[0]) | (x > bounds[1]), problem)
        return
    for j, column in enumerate(np.concatenate(list(tables.values())).T):
        for value, why in unusable_values(column):
            name = next(name for name, x in tables.items() if value in x[:, j])
            row = np.argmax(tables[name][:, j] == value)
            raise ValueError(
                f"{name} has {value:.12g} in row {row}, column {j}. It lies far from the other"
                f" values, and {why}. Correct it, drop the row, or take the column's logarithm"
            )
