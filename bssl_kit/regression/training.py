"""Train the model of a continuous y, and let held-out labels choose the step to keep."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_kit.regression.bounds import N_COMPONENTS, draw_noise, objective
from bssl_kit.regression.linear import fit_linear
from bssl_kit.regression.prediction import Regression, as_targets, gibbs_log_density, mix
from bssl_ref import Array, Model, Params, Rows, require

START_KL_Z_WEIGHT = 0.2  # the KL of z warms up from this, or p(y|z,x) learns to ignore z
WARMUP = 0.3  # over this fraction of the steps
MAX_HELD_OUT = 500
N_CHECKS = 20  # of the held-out rows: often at first, since a few labels overfit within 50 steps
CHECK_CHAINS, CHECK_GIBBS_STEPS = 32, 5
CHECK_NOISE = 0.03  # in nats a row. A later step wins unless it is this much worse than the best
LINEAR_WEIGHTS = np.linspace(0.0005, 0.9995, 1000)  # the middles of equal parts of (0, 1)


def init_params(
    n_features: int,
    n_latent: int,
    hidden: Sequence[int],
    rng: np.random.Generator,
    *,
    bayesian: bool,
    generative: bool,
) -> Params:
    params = {
        "q_y": ref.init_mlp([n_features, *hidden, 3 * N_COMPONENTS], rng),
        "q_z": ref.init_mlp([n_features + 1, *hidden, 2 * n_latent], rng),
        "p_y": ref.init_mlp([n_latent + n_features, *hidden, 2], rng),
    }
    params["q_y"][-1][1::3] = np.linspace(-1, 1, N_COMPONENTS)  # the components' means start apart
    params["q_z"][-1][n_latent:] = ref.START_Z_LOG_VAR
    if generative:
        params["p_x"] = ref.init_mlp([n_latent, *hidden, 2 * n_features], rng)
    if bayesian:
        params["p_y_log_var"] = [np.full(a.shape, ref.START_WEIGHT_LOG_VAR) for a in params["p_y"]]
    return params


def batch_loss(model: Model, rows: Rows, rng: np.random.Generator) -> ref.Loss:
    """loss(params, step): minus the objective, on random batches of these standardised rows."""
    (x_l, y_l, x_u), batch_size = rows, model.recipe.batch_size
    unlabeled_batch_size = math.ceil(batch_size / N_COMPONENTS)  # each costs C labeled rows

    def loss(params: Params, step: int) -> Any:
        i = rng.choice(len(x_l), min(len(x_l), batch_size), replace=False)
        j = rng.choice(len(x_u), min(len(x_u), unlabeled_batch_size), replace=False)
        data = {"x_labeled": x_l[i], "y_labeled": y_l[i], "x_unlabeled": x_u[j]}
        kl_z_weight = np.interp(step, [0, WARMUP * model.recipe.steps], [START_KL_Z_WEIGHT, 1])
        warming = replace(model.settings, kl_z_weight=kl_z_weight)
        return -objective(params, data, draw_noise(params, data, rng), warming)

    return loss


def steps_to_check(steps: int) -> set[int]:
    return {round(step) for step in np.geomspace(1, steps, N_CHECKS)}


def weigh_linear(linear: Array, gibbs: Array) -> float:
    """The linear model's weight, from both log-densities of the held-out rows, (B,).

    It is the posterior mean under a uniform prior, so a few rows cannot rule either model out.
    """
    log_likelihoods = np.sum(mix(linear, gibbs, LINEAR_WEIGHTS[:, None]), axis=1)
    return float(ref.softmax(log_likelihoods) @ LINEAR_WEIGHTS)


def train_regression(
    x_labeled: ArrayLike,
    y_labeled: ArrayLike,
    x_unlabeled: ArrayLike | None = None,
    *,
    bayesian: bool = False,
    generative: bool = True,
    n_latent: int = 2,
    hidden: Sequence[int] = (64, 64),
    holdout: float = 0.15,
    steps: int = 1500,
    learning_rate: float = 0.01,
    batch_size: int = 200,
    rng: ref.Seed = 0,
) -> Regression:
    """Fit the paper's model to a continuous y. Other arguments are as in `train`.

    y_labeled   One number for each labeled row, in any units.
    bayesian    True keeps a posterior over W_y, and False a point estimate.
    generative  False drops p(x|z), which leaves Figure 1(c). It has no use for unlabeled rows.
    holdout     This share of the labels, 500 at most, is kept from the networks. It picks the
                step whose parameters are returned, and the linear model's weight. With 0 you get
                Eq. 20 alone at the last step, however overfitted.
    """
    x_l, y_l, x_u = as_data(x_labeled, y_labeled, x_unlabeled, generative)
    n_labeled, n_features = x_l.shape
    n_held_out = count_held_out(holdout, n_labeled)
    steps, batch_size = ref.as_counts(steps=steps, batch_size=batch_size)
    n_rows = min(batch_size, n_labeled) + min(batch_size, N_COMPONENTS * len(x_u))
    (n_latent,) = ref.as_counts(n_latent=n_latent)
    ref.check_networks(hidden, n_features, 3 * N_COMPONENTS, n_latent, n_rows=n_rows)

    shift, scale = ref.standardization(np.concatenate([x_l, x_u]))
    (y_shift,), (y_scale,) = ref.standardization(y_l)
    x_l, x_u = (x_l - shift) / scale, (x_u - shift) / scale
    y_l = (y_l - y_shift) / y_scale

    rng = np.random.default_rng(rng)
    held_out, kept = np.split(rng.permutation(n_labeled), [n_held_out])
    rows, n_kept = (x_l[kept], y_l[kept], x_u), len(kept)
    label_mass = max(n_kept, len(x_u))  # in all, the labels count as much as the other rows
    recipe = ref.Recipe(
        bayesian=bayesian,
        n_latent=n_latent,
        hidden=hidden,
        labeled_weight=label_mass / n_kept,
        alpha=ref.ALPHA_PER_LABEL_MASS * label_mass,
        warmup=WARMUP,
        steps=steps,
        learning_rate=learning_rate,
        batch_size=batch_size,
    )
    params = init_params(
        n_features, n_latent, hidden, rng, bayesian=bayesian, generative=generative
    )
    start = ref.build_model(recipe, rows, (shift, scale), params, seed=0)
    x_held, y_held = x_l[held_out], y_l[held_out]

    @np.errstate(all="ignore")  # if the run is diverging, its next step says so
    def held_out_log_density(params: Params) -> Array:
        return gibbs_log_density(params, x_held, y_held, CHECK_CHAINS, CHECK_GIBBS_STEPS, seed=0)

    model = Regression(params, shift, scale, y_shift, y_scale)
    best_score, checked = -np.inf, steps_to_check(steps)

    def keep_the_best(latest: Model, loss: float) -> None:
        nonlocal model, best_score
        if latest.adam and latest.adam.step in checked:
            score = np.sum(held_out_log_density(latest.params))
            best_score = max(best_score, score)
            if score >= best_score - CHECK_NOISE * n_held_out:
                model = replace(model, params=latest.params, step=latest.adam.step)

    ref.descend(start, batch_loss(start, rows, rng), keep_the_best)
    if n_held_out == 0:
        return model

    with np.errstate(under="ignore"):
        # It sees the held-out rows, and so did the choice of the step: both scores are optimistic.
        linear = fit_linear(x_l, y_l[:, 0])
        linear_log_density = linear.log_density(x_held, y_held[:, 0])
        weight = weigh_linear(linear_log_density, held_out_log_density(model.params))
    return replace(model, linear=linear, linear_weight=weight)


def as_data(
    x_labeled: ArrayLike, y_labeled: ArrayLike, x_unlabeled: ArrayLike | None, generative: bool
) -> Rows:
    x_l = ref.as_rows("x_labeled", x_labeled)
    y_l = as_targets("y_labeled", y_labeled, len(x_l))
    x_u = ref.as_rows("x_unlabeled", [] if x_unlabeled is None else x_unlabeled, x_l.shape[1])
    problem = "x_unlabeled is of no use with generative=False, which has no model of x"
    require(generative or len(x_u) == 0, problem)
    ref.check_values("gaussian", y_labeled=y_l)
    ref.check_values("gaussian", x_labeled=x_l, x_unlabeled=x_u)
    require(len(np.unique(y_l)) > 1, "y_labeled needs two different values, to have a scale")
    return x_l, y_l, x_u


def count_held_out(holdout: float, n_labeled: int) -> int:
    ref.check_numbers(0, holdout=holdout)
    n_held_out = math.ceil(float(holdout) * n_labeled)
    require(n_held_out < n_labeled, f"holdout is a share, and {holdout} leaves no row to train on")
    return min(n_held_out, MAX_HELD_OUT)
