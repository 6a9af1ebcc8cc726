"""Bayesian semi-supervised learning with deep generative models, in NumPy and autograd.

Follows Gordon and Hernández-Lobato (2017), arXiv:1706.09751; "Eq. n" is the paper's numbering.
Read from the top: each function uses only those above it. There are four networks:

    p_x   p(x|z)      the decoder          q_z   q(z|x,y)   the encoder
    p_y   p(y|z,x)    the label network    q_y   q(y|x)     a first guess at the label

p_y's weights, W_y, have a Point Estimate (SSLPE) or an Approximate Posterior Distribution (SSLAPD).
Shapes: D features, K classes, Z latent dimensions, B rows, L samples of z, T Gibbs steps.
Noise is an argument, so the bounds and the Gibbs chain are pure functions that can be checked.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import autograd.numpy as np
from autograd import value_and_grad
from autograd.extend import SparseObject, defvjp, defvjp_argnums, primitive, vspace
from numpy import s_  # s_[a:b] is the index that [a:b] uses
from numpy.typing import ArrayLike, NDArray

__all__ = [
    "AdamState", "Model", "Settings", "adam_step", "gaussian_kl", "gibbs_predict", "init_params",
    "labeled_elbo", "minimize", "mlp", "objective", "predict_proba", "reparameterize",
    "run_networks", "sample", "train", "train_dnn", "two_moons", "unlabeled_elbo", "weight_kl",
]

Array = NDArray[Any]
Network = list[Array]  # [w0, b0, w1, b1, ...], each w shaped (in, out)
Params = dict[str, Network]  # q_y, q_z, p_x, p_y and, in SSLAPD, p_y_log_var
Terms = dict[str, Array]


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)


# ---- Densities. Each sums over the last axis and keeps its normalising constant. ----


def gaussian_log_density(x: Array, mean: Array | float, log_var: Array | float) -> Array:
    """log N(x; mean, diag(exp(log_var)))."""
    squares = np.sum(np.square(x - mean) * np.exp(-log_var) + log_var, axis=-1)
    return -0.5 * (squares + x.shape[-1] * np.log(2 * np.pi))


def bernoulli_log_density(x: Array, logits: Array) -> Array:
    """log Bernoulli(x; sigmoid(logits)), for x in [0, 1]."""
    return np.sum(x * logits - np.logaddexp(0.0, logits), axis=-1)


@primitive
def log_softmax(logits: Array) -> Array:
    """Class log-probabilities, (..., K). The shift cancels; it only keeps exp from overflowing."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis=-1, keepdims=True))


def gaussian_kl(mean: Array, log_var: Array) -> Array:
    """KL(N(mean, diag(exp(log_var))) || N(0, I)), the closed form of the KL in Eq. 6 and 16."""
    return 0.5 * (np.sum(np.square(mean) + np.exp(log_var) - log_var, axis=-1) - mean.shape[-1])


def reparameterize(mean: Array, log_var: Array, noise: Array) -> Array:
    """Turn standard normal noise into a draw from N(mean, exp(log_var)) that has a gradient."""
    return mean + np.exp(0.5 * log_var) * noise


def pick_class(probs: Array, uniform: Array) -> Array:
    """Turn uniform noise (...,) into a draw from Cat(probs), (..., K), by the inverse CDF."""
    return np.sum(np.cumsum(probs[..., :-1], axis=-1) <= uniform[..., None], axis=-1)


# ---- For speed, autograd treats log_softmax and these two as single operations, and is told ----
# ---- their derivatives. Their docstrings are all that you need: skip to "Networks".         ----


@primitive
def _part(a: Array, index: Any, shape: tuple[int, ...] | None = None) -> Array:
    """a[index] for an index made of slices, reshaped if a shape is given."""
    return a[index] if shape is None else a[index].reshape(shape)


@primitive
def _dense(h: Array, w: Array, b: Array | float, relu: bool = False) -> Array:
    """h @ w + b, over any leading axes. relu first overwrites h with max(h, 0)."""
    out = (np.maximum(h, 0.0, out=h) if relu else h).reshape(-1, len(w)) @ w
    out += b
    return out.reshape(*h.shape[:-1], w.shape[1])


def _part_vjp(_: Array, a: Array, *where: Any) -> Callable[[Array], Any]:
    def add_into(total: Array, g: Array) -> Array:
        _part(total, *where)[...] += g
        return total

    return lambda g: SparseObject(vspace(a), lambda total: add_into(total, g))


def _dense_vjp(wanted: Sequence[int], _: Array, args: Any, options: Any) -> Callable[[Array], Any]:
    def gradient(which: int, g: Array, h: Array, w: Array) -> Array:
        if which > 0:
            return h.reshape(-1, len(w)).T @ g if which == 1 else g.sum(axis=0)  # of w, or of b
        of_h = (g @ w.T).reshape(h.shape)
        return np.multiply(of_h, h > 0, out=of_h) if options.get("relu") else of_h

    return lambda g: [gradient(i, g.reshape(-1, g.shape[-1]), *args[:2]) for i in wanted]


defvjp(log_softmax, lambda out, _: lambda g: g - np.exp(out) * g.sum(axis=-1, keepdims=True))
defvjp(_part, _part_vjp)
defvjp_argnums(_dense, _dense_vjp)


# ---- Networks ----


def init_mlp(sizes: Sequence[int], rng: np.random.Generator) -> Network:
    """Glorot weights and zero biases; sizes runs from the input's width to the output's."""
    net = []
    for n_in, n_out in zip(sizes[:-1], sizes[1:], strict=True):
        net += [rng.normal(0.0, np.sqrt(2 / (n_in + n_out)), (n_in, n_out)), np.zeros(n_out)]
    return net


def mlp(net: Network, first: Array, second: Array | None = None) -> Array:
    """A ReLU network on `first`, or on the concatenation [first, second].

    Each input meets its own rows of the first weight matrix, so their leading axes broadcast:
    x, (B, D), beside every class, (K, 1, K), gives (K, B, out) and multiplies x only once.
    """
    w, b, n = net[0], net[1], first.shape[-1]
    if second is None:
        h = _dense(first, w, b)
    else:
        h = _dense(first, _part(w, s_[:n]), b) + _dense(second, _part(w, s_[n:]), 0.0)
    for w, b in zip(net[2::2], net[3::2], strict=True):
        h = _dense(h, w, b, relu=True)
    return h


def gaussian_head(out: Array) -> tuple[Array, Array]:
    """Read a network's output as the means, then the log-variances."""
    half = out.shape[-1] // 2
    return _part(out, s_[..., :half]), _part(out, s_[..., half:])


# ---- The model, Eq. 1-5, and its two recognition networks ----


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
        require(self.likelihood in ("gaussian", "bernoulli"), "likelihood is gaussian or bernoulli")
        require(self.kl in ("analytic", "sampled"), "kl must be analytic or sampled")


def init_params(
    n_features: int, n_classes: int, rng: np.random.Generator, *, n_latent: int = 5,
    hidden: Sequence[int] = (128, 128), likelihood: str = "gaussian", bayesian: bool = True,
) -> Params:
    """Fresh networks. In SSLAPD, p_y and p_y_log_var hold q(W_y)'s means and log-variances."""
    n_decoded = 2 * n_features if likelihood == "gaussian" else n_features
    params = {
        "q_y": init_mlp([n_features, *hidden, n_classes], rng),
        "q_z": init_mlp([n_features + n_classes, *hidden, 2 * n_latent], rng),
        "p_x": init_mlp([n_latent, *hidden, n_decoded], rng),
        "p_y": init_mlp([n_latent + n_features, *hidden, n_classes], rng),
    }
    params["q_z"][-1][n_latent:] = -3.0  # the bias of the log-variances: q(z|x,y) starts narrow
    if bayesian:
        params["p_y_log_var"] = [np.full(a.shape, -6.0) for a in params["p_y"]]
    return params


def encode(params: Params, x: Array, y_one_hot: Array | None, noise: Array) -> Terms:
    """q(z|x,y), and L draws from it. The noise and z are (L, ..., Z). A VAE has no y."""
    mean, log_var = gaussian_head(mlp(params["q_z"], x, y_one_hot))
    return {"q_z_mean": mean, "q_z_log_var": log_var, "z": reparameterize(mean, log_var, noise)}


def decode(out: Array, settings: Settings) -> Terms:
    """Eq. 2 and 4: the parameters of p(x|z), each (..., D), from the decoder's output."""
    if settings.likelihood == "bernoulli":
        return {"p_x_logits": out}
    mean, log_var = gaussian_head(out)
    if settings.min_variance > 0:
        log_var = np.logaddexp(np.log(settings.min_variance), log_var)
    return {"p_x_mean": mean, "p_x_log_var": log_var}


def run_networks(
    params: Params, x: Array, y_one_hot: Array, noise: Array, settings: Settings
) -> Terms:
    """Eq. 2-5: every network's output for x, (B, D). The bounds need nothing else of the networks.

    Labeled rows bring their own class: y_one_hot is (B, K) and the noise (L, B, Z).
    Unlabeled rows try every class: y_one_hot is (K, 1, K) and the noise (L, K, B, Z).
    """
    outputs = encode(params, x, y_one_hot, noise)
    outputs |= decode(mlp(params["p_x"], outputs["z"]), settings)
    outputs["p_y_logits"] = mlp(params["p_y"], outputs["z"], x)
    outputs["q_y_logits"] = mlp(params["q_y"], x)
    return outputs


# ---- The bounds, Eq. 6-12. Each returns its terms row by row. ----


def every_class(n_classes: int) -> Array:
    """Each class's one-hot vector, shaped (K, 1, K) to broadcast against B rows."""
    return np.eye(n_classes)[:, None, :]


def sampled_kl(z: Array, mean: Array, log_var: Array) -> Array:
    """Eq. 7's KL: log q(z|x,y) - log p(z), averaged over L draws. The paper misprints q(z|x)."""
    log_ratio = gaussian_log_density(z, mean, log_var) - gaussian_log_density(z, 0.0, 0.0)
    return np.mean(log_ratio, axis=0)


def labeled_elbo(outputs: Terms, x: Array, y_one_hot: Array, settings: Settings) -> Terms:
    """Eq. 6 and 7: log p(x,y) >= E_q[log p(x|z) + log p(y|z,x)] - KL(q(z|x,y) || p(z)).

    log_p_x and log_p_y are (L, B); kl_z and elbo are (B,); log_q_y, for Eq. 8 and 9, is (B, K).
    """
    z, mean, log_var = outputs["z"], outputs["q_z_mean"], outputs["q_z_log_var"]
    if settings.likelihood == "gaussian":
        log_p_x = gaussian_log_density(x, outputs["p_x_mean"], outputs["p_x_log_var"])
    else:
        log_p_x = bernoulli_log_density(x, outputs["p_x_logits"])
    log_p_y = np.sum(y_one_hot * log_softmax(outputs["p_y_logits"]), axis=-1)
    kl_z = gaussian_kl(mean, log_var) if settings.kl == "analytic" else sampled_kl(z, mean, log_var)
    elbo = np.sum(log_p_x + log_p_y, axis=0) / len(z) - settings.kl_z_weight * kl_z
    log_q_y = log_softmax(outputs["q_y_logits"])
    return {"log_p_x": log_p_x, "log_p_y": log_p_y, "kl_z": kl_z, "elbo": elbo, "log_q_y": log_q_y}


def unlabeled_elbo(outputs: Terms, x: Array, settings: Settings) -> Terms:
    """Eq. 8, 10-12: log p(x) >= sum over y of q(y|x) * (the labeled bound under y) + H[q(y|x)].

    The labeled terms gain a class axis before B. elbo_per_class is (K, B); entropy and elbo (B,).
    """
    terms = labeled_elbo(outputs, x, every_class(outputs["q_y_logits"].shape[-1]), settings)
    elbo_per_class, q_y = terms["elbo"], np.exp(terms["log_q_y"])
    entropy = -np.sum(q_y * terms["log_q_y"], axis=-1)
    elbo = np.sum(q_y.T * elbo_per_class, axis=0) + entropy
    return terms | {"elbo_per_class": elbo_per_class, "entropy": entropy, "elbo": elbo}


# ---- The posterior over W_y, Eq. 13-16, and the whole objective ----


def draw_weights(params: Params, noise: Network) -> Network:
    """A draw of W_y from q(W_y), with noise shaped like W_y. SSLPE has only the one value."""
    if "p_y_log_var" not in params:
        return params["p_y"]
    return list(map(reparameterize, params["p_y"], params["p_y_log_var"], noise))


def flatten(arrays: Sequence[Array]) -> Array:
    return np.concatenate([a if a.ndim == 1 else np.ravel(a) for a in arrays])


def weight_kl(means: Network, log_vars: Network) -> Any:
    """Eq. 16's KL(q(W_y) || p(W_y)) against Eq. 13's N(0, I), over every weight and bias."""
    return gaussian_kl(flatten(means), flatten(log_vars))


def combine(labeled: Terms, unlabeled: Terms, y_one_hot: Array, kl_w: Any, s: Settings) -> Any:
    """Eq. 9 and 16 for the whole data set, estimated from a labeled and an unlabeled batch."""
    n_l, n_u = len(y_one_hot), max(len(unlabeled["elbo"]), 1)  # an empty batch adds nothing
    return (
        s.labeled_weight * s.n_labeled / n_l * np.sum(labeled["elbo"])
        + s.n_unlabeled / n_u * np.sum(unlabeled["elbo"])
        + s.alpha / n_l * np.sum(y_one_hot * labeled["log_q_y"])
        - kl_w  # once, because all rows share one W_y
    )


def objective(
    params: Params, data: Terms, noise: dict[str, Any], settings: Settings,
    *, networks: Callable[..., Terms] = run_networks,
) -> dict[str, Any]:
    """What training maximises, under "objective", beside every term that went into it.

    data holds x_labeled, y_labeled and x_unlabeled; noise holds z_labeled, z_unlabeled and, in
    SSLAPD, p_y. Another model with the same bounds, such as M2, passes its own `networks`.
    """
    kl_w, n_classes = 0.0, len(params["q_y"][-1])
    if "p_y_log_var" in params:
        kl_w = weight_kl(params["p_y"], params["p_y_log_var"])
        params = {**params, "p_y": draw_weights(params, noise["p_y"])}
    x_l, y_l, x_u = data["x_labeled"], np.eye(n_classes)[data["y_labeled"]], data["x_unlabeled"]
    labeled = networks(params, x_l, y_l, noise["z_labeled"], settings)
    labeled |= labeled_elbo(labeled, x_l, y_l, settings)
    unlabeled = networks(params, x_u, every_class(n_classes), noise["z_unlabeled"], settings)
    unlabeled |= unlabeled_elbo(unlabeled, x_u, settings)
    total = combine(labeled, unlabeled, y_l, kl_w, settings)
    return {"labeled": labeled, "unlabeled": unlabeled, "weight_kl": kl_w, "objective": total}


def draw_noise(params: Params, data: Terms, n_samples: int, rng: np.random.Generator) -> Any:
    """The standard normal noise that one call of `objective` uses."""
    n_classes, n_latent = len(params["q_y"][-1]), len(params["q_z"][-1]) // 2
    n_l, n_u = len(data["x_labeled"]), len(data["x_unlabeled"])
    return {
        "z_labeled": rng.standard_normal((n_samples, n_l, n_latent)),
        "z_unlabeled": rng.standard_normal((n_samples, n_classes, n_u, n_latent)),
        "p_y": [rng.standard_normal(a.shape) for a in params.get("p_y_log_var", [])],
    }


# ---- Optimisation ----


class AdamState(NamedTuple):
    """Where Adam stands. AdamState(position) starts it."""

    position: Array
    mean_gradient: Array | float = 0.0
    mean_square: Array | float = 0.0
    step: int = 0


def adam_step(state: AdamState, gradient: Array, learning_rate: float) -> AdamState:
    """One step down the gradient (Kingma and Ba, 2015), with the usual 0.9, 0.999 and 1e-8."""
    step = state.step + 1
    mean = (gradient - state.mean_gradient) * 0.1 + state.mean_gradient
    square = (gradient**2 - state.mean_square) * 0.001 + state.mean_square
    mean_bias, root_bias = 1 - 0.9**step, (1 - 0.999**step) ** 0.5  # both averages began at 0
    rate, epsilon = learning_rate * root_bias / mean_bias, 1e-8 * root_bias
    # position - rate * mean / (sqrt(square) + epsilon), in an order that needs one new array
    position = (square**0.5 + epsilon) ** -1 * mean * -rate + state.position
    return AdamState(position, mean, square, step)


def unflatten(vector: Array, like: Params) -> Params:
    """Cut one vector into networks shaped as those in `like`."""
    params: Params = {name: [] for name in like}
    start = 0
    for name, net in like.items():
        for a in net:
            params[name].append(_part(vector, s_[start : start + a.size], a.shape))
            start += a.size
    return params


def minimize(
    loss: Callable[[Params, int], Any], params: Params,
    *, steps: int, learning_rate: float, state: AdamState | None = None,
) -> Iterator[tuple[Params, AdamState, float]]:
    """Run Adam on loss(params, step), yielding the parameters, state and loss after each step.

    The rate falls linearly to zero. Pass a yielded state to carry on from there.
    """
    state = state or AdamState(flatten([a for net in params.values() for a in net]))
    loss_and_gradient = value_and_grad(lambda vector, step: loss(unflatten(vector, params), step))
    for step in range(state.step, steps):
        with np.errstate(all="ignore"):  # overflow is reported below, with its step
            value, gradient = loss_and_gradient(state.position, step)
            state = adam_step(state, gradient, learning_rate * (1 - step / steps))
            finite = np.isfinite(value + np.sum(state.mean_square))
        if not finite:
            raise FloatingPointError(f"training diverged at step {step + 1}; lower learning_rate")
        yield unflatten(state.position, params), state, float(value)


# ---- Checking input. Nothing here is in the paper: skip to "Training". ----

MAX_CLASSES = 1000
MAX_STEP_SIZE = 50_000_000  # rows times network units in one training step: about 2 GB


def check_numbers(low: float, kind: type = Real, **values: Any) -> None:
    noun = "an integer" if kind is Integral else "a finite number"
    for name, value in values.items():
        ok = isinstance(value, kind) and low <= value < np.inf  # type: ignore[operator]
        require(ok, f"{name} must be {noun} of at least {low}, not {value!r}")


def as_rows(name: str, x: ArrayLike, n_features: int | None = None) -> Array:
    """x as a finite float64 array, (B, D)."""
    try:
        rows = np.asarray(a.tolist() if (a := np.asarray(x)).dtype == object else a)
        rows = rows.astype(float, casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a table of real numbers: {error}") from None
    if n_features and rows.shape == (0,):
        rows = rows.reshape(0, n_features)
    require(rows.ndim == 2 and rows.shape[1], f"{name} must be (rows, features), not {rows.shape}")
    width = rows.shape[1]
    require(n_features in (None, width), f"{name} has {width} columns; expected {n_features}")
    bad = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    require(not len(bad), f"{name} holds NaN or infinity, first in row {bad[:1].sum()}")
    return rows


def as_labeled(x: ArrayLike, y: ArrayLike, n_classes: int | None) -> tuple[Array, Array, int]:
    """The labeled rows, their classes as integers, and K."""
    labels = np.array(np.asarray(y).tolist())  # which also unpacks an array of objects
    require(labels.size, "y_labeled is empty: at least one labeled row is needed")
    rows = as_rows("x_labeled", x)
    require(labels.shape == (len(rows),), f"y_labeled must be ({len(rows)},), not {labels.shape}")
    whole = labels.dtype.kind in "biuf" and np.isfinite(labels).all() and not np.any(labels % 1)
    require(whole, "y_labeled must hold whole numbers, with no NaN, infinity or text")
    low, high = int(labels.min()), int(labels.max())
    n_classes = max(high + 1, 2) if n_classes is None else n_classes
    check_numbers(2, Integral, n_classes=n_classes)
    require(low >= 0 and high < n_classes, f"y_labeled spans {low}..{high}, not 0..{n_classes - 1}")
    require(n_classes <= MAX_CLASSES, f"y_labeled: {n_classes} classes; the limit is {MAX_CLASSES}")
    return rows, labels.astype(int), n_classes


def check_size(hidden: Sequence[int], n_rows: int, n_other_units: int) -> None:
    """Refuse, before allocating it, a step that sends n_rows through too many units."""
    require(isinstance(hidden, Sequence), f"hidden must be a sequence of widths, not {hidden!r}")
    check_numbers(1, Integral, **{f"hidden[{i}]": width for i, width in enumerate(hidden)})
    size = (n_rows + max(hidden, default=0)) * (3 * sum(hidden) + n_other_units)
    cause = f"a step's rows (in train, classes x batch_size x n_samples) x units is {size:,}"
    require(size <= MAX_STEP_SIZE, f"{cause}; the limit is {MAX_STEP_SIZE:,}")


# ---- Training ----


@dataclass(frozen=True)
class Model:
    """A trained model. Its networks see (x - shift) / scale; adam and seed let training resume."""

    params: Params
    settings: Settings
    shift: Array
    scale: Array
    adam: AdamState | None = None
    seed: int = 0


def standardization(x: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation; a constant column is given scale 1."""
    spread = np.ptp(x, axis=0)
    unit = np.where(spread > 0, spread, 1.0)  # dividing first keeps the squares finite
    return x.mean(axis=0), np.where(spread > 0, unit * (x / unit).std(axis=0), 1.0)


def batch_loss(
    model: Model, x_l: Array, y_l: Array, x_u: Array, batch_size: int, n_samples: int = 1,
    *, warmup_steps: float, networks: Callable[..., Terms] = run_networks,
) -> Callable[[Params, int], Any]:
    """loss(params, step): minus the objective, on that step's own random batches and noise."""
    x_l, x_u = (x_l - model.shift) / model.scale, (x_u - model.shift) / model.scale

    def loss(params: Params, step: int) -> Any:
        rng = np.random.default_rng([model.seed, 1, step])  # so that any step can be replayed
        i, j = (rng.choice(len(x), min(len(x), batch_size), replace=False) for x in (x_l, x_u))
        data = {"x_labeled": x_l[i], "y_labeled": y_l[i], "x_unlabeled": x_u[j]}
        noise = draw_noise(params, data, n_samples, rng)
        weight = 0.5 + 0.5 * step / warmup_steps if step < warmup_steps else 1.0
        settings = replace(model.settings, kl_z_weight=weight)
        return -objective(params, data, noise, settings, networks=networks)["objective"]

    return loss


def train(
    x_labeled: ArrayLike, y_labeled: ArrayLike, x_unlabeled: ArrayLike | None = None, *,
    bayesian: bool = True, n_classes: int | None = None, n_latent: int = 5,
    hidden: Sequence[int] = (128, 128), likelihood: str = "gaussian", min_variance: float = 0.01,
    labeled_weight: float | None = None, alpha: float | None = None, warmup: float | None = None,
    steps: int = 2000, learning_rate: float = 0.003, batch_size: int = 100, n_samples: int = 1,
    rng: np.random.Generator | int = 0, resume: Model | None = None,
    callback: Callable[[Model, float], object] | None = None,
) -> Model:
    """Fit SSLAPD, or SSLPE with bayesian=False. Classes are 0 to K-1.

    Eq. 9 as printed is labeled_weight=1, alpha=0.1 * n_labeled, warmup=0, min_variance=0, on
    standardized x. It drowns a few labels. So with m = max(n_unlabeled / 5, 2000, n_labeled), the
    defaults are labeled_weight = m / n_labeled and alpha = 10 m. The KL of z grows from half
    weight over the first `warmup` of the steps: 0.15 in SSLAPD, 0 in SSLPE. callback(model, loss)
    follows each step; give one of its models as `resume`, all else as it was, to carry on from it.
    """
    x_l, y_l, n_classes = as_labeled(x_labeled, y_labeled, n_classes)
    n_l, n_features = x_l.shape
    x_u = as_rows("x_unlabeled", [] if x_unlabeled is None else x_unlabeled, n_features)
    label_mass = max(len(x_u) / 5, 2000, n_l)
    labeled_weight = label_mass / n_l if labeled_weight is None else labeled_weight
    alpha = 10 * label_mass if alpha is None else alpha
    warmup = 0.15 * bayesian if warmup is None else warmup
    weights: Any = {"labeled_weight": labeled_weight, "alpha": alpha, "min_variance": min_variance}
    check_numbers(0, **weights, warmup=warmup)
    require(warmup <= 1, f"warmup is a fraction of the steps, at most 1, not {warmup}")
    check_numbers(1e-12, learning_rate=learning_rate)
    check_numbers(1, Integral, steps=steps, n_latent=n_latent)
    check_numbers(1, Integral, batch_size=batch_size, n_samples=n_samples)
    n_rows = n_samples * (min(batch_size, n_l) + n_classes * min(batch_size, len(x_u)))
    check_size(hidden, n_rows, 4 * n_features + 3 * n_latent + n_classes)
    shift, scale = standardization(np.concatenate([x_l, x_u]))
    if likelihood == "bernoulli":
        shift, scale = np.zeros(n_features), np.ones(n_features)
        for name, x in ("x_labeled", x_l), ("x_unlabeled", x_u):
            require(np.all((x >= 0) & (x <= 1)), f"{name} must lie in [0, 1] to be bernoulli")

    settings = Settings(n_labeled=n_l, n_unlabeled=len(x_u), likelihood=likelihood, **weights)
    seed = int(np.random.default_rng(rng).integers(2**63))
    params = init_params(
        n_features, n_classes, np.random.default_rng([seed, 0]),
        n_latent=n_latent, hidden=hidden, likelihood=likelihood, bayesian=bayesian,
    )
    model = replace(resume or Model(params, settings, shift, scale, None, seed), settings=settings)
    require(vspace(model.params) == vspace(params), "resume has networks of other shapes")
    require(not model.adam or model.adam.step < steps, "resume has no steps left: raise steps")
    loss = batch_loss(model, x_l, y_l, x_u, batch_size, n_samples, warmup_steps=warmup * steps)
    run = minimize(loss, model.params, steps=steps, learning_rate=learning_rate, state=model.adam)
    for params, adam, value in run:
        model = replace(model, params=params, adam=adam)
        if callback:
            callback(model, value)
    return model


def train_dnn(
    x_labeled: ArrayLike, y_labeled: ArrayLike, *, n_classes: int | None = None,
    hidden: Sequence[int] = (128, 128), standardize: bool = True, steps: int = 200,
    learning_rate: float = 0.01, rng: np.random.Generator | int = 0,
) -> Model:
    """The paper's baseline: a network like q(y|x), fitted to the labeled rows alone."""
    x, y, n_classes = as_labeled(x_labeled, y_labeled, n_classes)
    check_numbers(1, Integral, steps=steps)
    check_numbers(1e-12, learning_rate=learning_rate)
    check_size(hidden, len(x), x.shape[1] + n_classes)
    shift, scale = standardization(x if standardize else np.zeros_like(x))
    x, y_one_hot = (x - shift) / scale, np.eye(n_classes)[y]

    def loss(params: Params, _: int) -> Any:
        return -np.sum(y_one_hot * log_softmax(mlp(params["q_y"], x))) / len(x)

    initial = {"q_y": init_mlp([x.shape[1], *hidden, n_classes], np.random.default_rng(rng))}
    for params, _, _ in minimize(loss, initial, steps=steps, learning_rate=learning_rate):
        model = Model(params, Settings(n_labeled=len(x), n_unlabeled=0, alpha=1.0), shift, scale)
    return model


# ---- Prediction, Eq. 20, and generation ----


def gibbs_predict(params: Params, x: Array, w_y: Network, noise: Array, uniforms: Array) -> Array:
    """Eq. 20: p(y|z,x,W_y) at every step of every chain, (chains, T, B, K). Average it to predict.

    The draws w_y lead with axes (chains, T); an axis of length 1 shares one draw along it.
    The noise for z is (chains, T, B, Z); the uniforms, (chains, T, B), pick the label that each
    step starts from. In both, B may be 1, which gives all rows the same noise.
    """
    q_y = np.exp(log_softmax(mlp(params["q_y"], x)))
    means, log_vars = gaussian_head(mlp(params["q_z"], x, every_class(q_y.shape[-1])))
    w_y = [np.broadcast_to(a, noise.shape[:2] + a.shape[2:]) for a in w_y]
    rows, probs = np.arange(len(x)), np.empty(noise.shape[:2] + q_y.shape)
    for chain, t in np.ndindex(*noise.shape[:2]):
        y = pick_class(q_y if t == 0 else probs[chain, t - 1], uniforms[chain, t])
        z = reparameterize(means[y, rows], log_vars[y, rows], noise[chain, t])
        probs[chain, t] = np.exp(log_softmax(mlp([a[chain, t] for a in w_y], z, x)))
    return probs


def sample_weights(params: Params, shape: tuple[int, ...], rng: np.random.Generator) -> Network:
    """Draws of W_y with leading axes `shape`; those have length 1 for a point estimate."""
    noise = [rng.standard_normal(shape + a.shape) for a in params.get("p_y_log_var", [])]
    draws = draw_weights(params, noise)
    return draws if noise else [a[(None,) * len(shape)] for a in draws]


def chain_averages(
    model: Model, x: Array, w_y: Network, shape: tuple[int, int], rng: np.random.Generator
) -> Iterator[Array]:
    """Each chain's prediction, (chains, rows, K), for one block of x after another.

    shape is (chains, T). All rows share the noise, so no row's answer depends on the others.
    """
    noise = rng.standard_normal((*shape, 1, len(model.params["p_x"][0])))
    uniforms = rng.random((*shape, 1))
    for start in range(0, max(len(x), 1), 256):
        with np.errstate(all="ignore"):
            block = (x[start : start + 256] - model.shift) / model.scale
            probs = gibbs_predict(model.params, block, w_y, noise, uniforms).mean(axis=1)
        bad = start + np.flatnonzero(~np.isfinite(probs).all(axis=(0, 2)))
        require(not len(bad), f"x is too far from the training rows, first in row {bad[:1].sum()}")
        yield probs


def predict_proba(
    model: Model, x: ArrayLike, rng: np.random.Generator | int = 0,
    *, chains: int = 10, gibbs_steps: int = 10,
) -> Array:
    """Class probabilities, (B, K), for x in its own units: Eq. 20, or the DNN's softmax."""
    x, rng = as_rows("x", x, len(model.shift)), np.random.default_rng(rng)
    check_numbers(1, Integral, chains=chains, gibbs_steps=gibbs_steps)
    if "p_y" not in model.params:
        blocks = np.array_split((x - model.shift) / model.scale, len(x) // 4096 + 1)
        return np.exp(np.concatenate([log_softmax(mlp(model.params["q_y"], b)) for b in blocks]))
    shape = (chains, gibbs_steps)
    averages = chain_averages(model, x, sample_weights(model.params, shape, rng), shape, rng)
    return np.concatenate([block.mean(axis=0) for block in averages])


def sample(model: Model, n: int, rng: np.random.Generator | int) -> tuple[Array, Array]:
    """Eq. 1-3 and 14: n rows in the data's units, and their classes under one draw of W_y."""
    check_numbers(1, Integral, n=n)
    require("p_y" in model.params, "model must be SSLPE or SSLAPD to generate rows")
    params, rng = model.params, np.random.default_rng(rng)
    z = rng.standard_normal((n, len(params["p_x"][0])))
    p_x, shape = decode(mlp(params["p_x"], z), model.settings), (n, len(model.shift))
    if model.settings.likelihood == "gaussian":
        x = reparameterize(p_x["p_x_mean"], p_x["p_x_log_var"], rng.standard_normal(shape))
    else:
        x = 1.0 * (rng.logistic(size=shape) < p_x["p_x_logits"])
    probs = np.exp(log_softmax(mlp(sample_weights(params, (), rng), z, x)))
    return model.shift + model.scale * x, pick_class(probs, rng.random(n))


# ---- The paper's toy data ----

# The first author's six labeled rows: the tips and apex of each moon.
SIX_X = np.array([[-0.95, 0.05], [0.04, 1], [0.98, 0.05], [0.04, 0.4], [0.98, -0.5], [1.95, 0.4]])
SIX_Y = np.array([0, 0, 0, 1, 1, 1])


def two_moons(n: int, rng: np.random.Generator | int, *, noise: float = 0.1) -> tuple[Array, Array]:
    """n points, (n, 2), on (cos t, sin t) in class 0 and (1 - cos t, 0.5 - sin t) in class 1."""
    check_numbers(1, Integral, n=n)
    check_numbers(0, noise=noise)
    rng = np.random.default_rng(rng)
    y, t = rng.permutation(n) % 2, rng.uniform(0, np.pi, n)
    arc = np.stack([np.cos(t), np.sin(t)], axis=1)
    x = np.where(y[:, None] == 0, arc, np.array([1, 0.5]) - arc)
    return x + noise * rng.standard_normal((n, 2)), y
