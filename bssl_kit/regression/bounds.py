"""The bounds for a continuous y, and for Figure 1(c), which has no p(x|z).

p(y|z,x) is one Gaussian, so it is z that gives p(y|x) its branches and its skew. q(y|x) mixes C
Gaussians: Eq. 8 pulls the model towards q(y|x), which must be able to take the same shapes.
Shapes are the reference's. Here y is standardised, and has a last axis of length 1.
"""

from typing import Any, NamedTuple

import autograd.numpy as np
from autograd.tracer import getval

import bssl_ref as ref
from bssl_ref import Array, Network, Params, Settings, Terms

# ---- The networks' distributions ----

N_COMPONENTS = 4  # C
MIN_Y_VARIANCE = 1e-4
# Eq. 20 feeds each draw into the next one's variance, so without a ceiling a chain can explode.
MAX_Y_VARIANCE = 100.0
MAX_Z_VARIANCE = ref.Z_PRIOR_STD**2


def capped(log_var: Array, ceiling: float) -> Array:
    """A variance that approaches the ceiling smoothly: the two precisions add."""
    return -np.logaddexp(-log_var, -np.log(ceiling))


def y_gaussian(out: Array) -> tuple[Array, Array]:
    """Read a network's output as a mean and a log-variance of y."""
    mean, log_var = ref.gaussian_head(out)
    return mean, np.logaddexp(np.log(MIN_Y_VARIANCE), capped(log_var, MAX_Y_VARIANCE))


def encode(params: Params, x: Array, y: Array) -> tuple[Array, Array]:
    """The mean and log-variance of q(z|x,y)."""
    mean, log_var = ref.gaussian_head(ref.mlp(params["q_z"], x, y))
    return mean, capped(log_var, MAX_Z_VARIANCE)


def log_sum_exp(a: Array) -> Array:
    """Over the first axis."""
    largest = np.max(getval(a), axis=0)
    return largest + np.log(np.sum(np.exp(a - largest), axis=0))


class Guess(NamedTuple):
    """q(y|x), for B rows."""

    log_weights: Array  # (C, B)
    means: Array  # (C, B, 1)
    log_vars: Array

    def log_density(self, y: Array) -> Array:
        """log q(y|x), (n, B), for n values in each row, (n, B, 1)."""
        each = ref.gaussian_log_density(y, self.means[:, None], self.log_vars[:, None])
        return log_sum_exp(self.log_weights[:, None] + each)


def guess_y(params: Params, x: Array) -> Guess:
    """The network gives three numbers for each component: a logit, a mean and a log-variance."""
    out = np.reshape(ref.mlp(params["q_y"], x), (len(x), N_COMPONENTS, 3))
    log_weights = ref.log_softmax(out[:, :, 0])
    return Guess(log_weights.T, *y_gaussian(np.swapaxes(out[:, :, 1:], 0, 1)))


# ---- The bounds ----


def labeled_elbo(
    params: Params, w_y: Network, x: Array, y: Array, noise: Array, settings: Settings
) -> Array:
    """Eq. 6 and 7, (..., B), for y, (..., B, 1), and the noise of z, (L, ..., B, Z).

    Without a decoder it bounds log p(y|x), and not log p(x,y).
    """
    mean, log_var = encode(params, x, y)
    z = ref.reparameterize(mean, log_var, noise)
    log_p = ref.gaussian_log_density(y, *y_gaussian(ref.mlp(w_y, z, x)))
    if "p_x" in params:
        p_x = ref.decode(ref.mlp(params["p_x"], z), settings)
        log_p = log_p + ref.log_likelihood(p_x, x, settings)
    if settings.kl == "analytic":
        kl_z = ref.analytic_kl(mean, log_var)
    else:
        kl_z = ref.sampled_kl(z, mean, log_var)
    return np.mean(log_p, axis=0) - settings.kl_z_weight * kl_z


def unlabeled_elbo(
    params: Params, w_y: Network, x: Array, y_noise: Array, z_noise: Array, settings: Settings
) -> Array:
    """Eq. 8, (B,). It sums over q(y|x)'s components as Eq. 10 does over classes.

    y is drawn once from each, so y_noise is (C, B, 1) and z_noise is (L, C, B, Z).
    """
    q_y = guess_y(params, x)
    y = ref.reparameterize(q_y.means, q_y.log_vars, y_noise)
    elbo_per_component = labeled_elbo(params, w_y, x, y, z_noise, settings)
    surprise = -q_y.log_density(y)  # its expectation is the entropy
    return np.sum(np.exp(q_y.log_weights) * (elbo_per_component + surprise), axis=0)


def objective(params: Params, data: Terms, noise: dict[str, Any], s: Settings) -> Any:
    """Eq. 9 and 16 for the whole data set, estimated from a labeled and an unlabeled batch."""
    w_y = ref.draw_weights(params, noise["p_y"])
    x, y = data["x_labeled"], data["y_labeled"]
    elbo = labeled_elbo(params, w_y, x, y, noise["z_labeled"], s)
    total = s.labeled_weight * s.n_labeled * np.mean(elbo)
    total = total + s.alpha * np.mean(guess_y(params, x).log_density(y[None]))
    if s.n_unlabeled > 0:
        x = data["x_unlabeled"]
        elbo = unlabeled_elbo(params, w_y, x, noise["y_unlabeled"], noise["z_unlabeled"], s)
        total = total + s.n_unlabeled * np.mean(elbo)
    if ref.is_bayesian(params):
        total = total - ref.weight_kl(params["p_y"], params["p_y_log_var"])
    return total


def draw_noise(params: Params, data: Terms, rng: np.random.Generator) -> dict[str, Any]:
    """The noise that one call of `objective` uses, for L = 1."""
    n_labeled, n_unlabeled = len(data["x_labeled"]), len(data["x_unlabeled"])
    n_latent = ref.count_latent(params)
    return {
        "z_labeled": rng.standard_normal((1, n_labeled, n_latent)),
        "y_unlabeled": rng.standard_normal((N_COMPONENTS, n_unlabeled, 1)),
        "z_unlabeled": rng.standard_normal((1, N_COMPONENTS, n_unlabeled, n_latent)),
        "p_y": [rng.standard_normal(a.shape) for a in params.get("p_y_log_var", [])],
    }
