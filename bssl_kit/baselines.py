"""The paper's Figure 1(a) and 1(b), the VAE and Kingma's M2, made of the reference's pieces.

In M2 the label is a cause of x: p(y) p(z) p(x|z,y). It has the same two bounds as the reference,
with the uniform prior p(y) where the label network was, and predict_proba gives its q(y|x).
The VAE, p(z) p(x|z), is the reference's model with a single class.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_ref import Array, Model, Params, Seed, Settings, Terms

__all__ = ["train_m2", "train_vae"]


def as_m2(params: Params, rng: np.random.Generator) -> Params:
    """The reference's fresh networks, less p_y and with a decoder that reads [z, one_hot(y)]."""
    n_inputs = ref.count_latent(params) + ref.count_classes(params)
    widths = [len(bias) for bias in params["p_x"][1::2]]
    decoder = ref.init_mlp([n_inputs, *widths], rng)
    return {"q_y": params["q_y"], "q_z": params["q_z"], "p_x": decoder}


def m2_networks(params: Params, x: Array, y_one_hot: Array, noise: Array, s: Settings) -> Terms:
    """M2's counterpart of run_networks: pass it to objective as `networks`."""
    outputs = ref.encode(params, x, y_one_hot, noise)
    outputs |= ref.decode(ref.mlp(params["p_x"], outputs["z"], y_one_hot), s)
    n_classes = y_one_hot.shape[-1]
    outputs["p_y_logits"] = np.zeros((*noise.shape[:-1], n_classes))  # the uniform p(y)
    outputs["q_y_logits"] = ref.mlp(params["q_y"], x)
    return outputs


def m2_objective(params: Params, data: Terms, noise: Terms, s: Settings, *_: Any) -> dict[str, Any]:
    return ref.objective(params, data, noise, s, networks=m2_networks)


def vae_elbo(outputs: Terms, x: Array, settings: Settings) -> Terms:
    """The VAE's bound is the labeled bound with a single class, whose probability is 1."""
    one_class = {"p_y_logits": np.zeros(1)}
    terms = ref.labeled_elbo(outputs | one_class, x, np.ones(1), settings)
    return {name: terms[name] for name in ("log_p_x", "kl_z", "elbo")}


def vae_objective(params: Params, data: Terms, noise: Terms, s: Settings) -> dict[str, Any]:
    """The VAE's counterpart of objective. Its rows are unlabeled, and its noise is (L, B, Z)."""
    x = data["x_unlabeled"]
    terms = ref.encode(params, x, None, noise["z_unlabeled"])
    terms |= ref.decode(ref.mlp(params["p_x"], terms["z"]), s)
    terms |= vae_elbo(terms, x, s)
    return {"unlabeled": terms, "objective": s.n_unlabeled * terms["elbo"].mean()}


def one_class_objective(
    params: Params, data: Terms, noise: Terms, s: Settings, *_: Any
) -> dict[str, Any]:
    """The same objective, for a VAE that is held as the reference's model with a single class."""
    x = data["x_unlabeled"]
    outputs = ref.run_networks(params, x, ref.every_class(1), noise["z_unlabeled"], s)
    return {"objective": s.n_unlabeled * ref.unlabeled_elbo(outputs, x, s)["elbo"].mean()}


def train_vae(x: ArrayLike, *, warmup: float = 0.3, rng: Seed = 0, **options: Any) -> Model:
    """Fit a VAE to x, (rows, D). It takes train's options, and `sample` accepts the result."""
    ref.check_option_names(options)
    one_class: dict[str, Any] = {"n_classes": 1, "bayesian": False, "labeled_weight": 1, "alpha": 0}
    recipe = ref.Recipe(objective=one_class_objective, warmup=warmup, **one_class, **options)
    x = ref.as_rows("x", x)
    ref.require(len(x) > 0, "x is empty")
    ref.check_values(recipe.likelihood, x=x)
    shift, scale = ref.choose_scaling(x, ref.LIKELIHOODS[recipe.likelihood].bounds is None)
    rows = x[:0], np.zeros(0, dtype=int), (x - shift) / scale  # none has a label

    generator = np.random.default_rng(rng)
    start = ref.init_params(x.shape[1], 1, generator, **recipe.networks())
    for name in "q_y", "p_y":  # a certain label needs no hidden layers
        n_inputs = len(start[name][0])
        start[name] = [np.zeros((n_inputs, 1)), np.zeros(1)]
    seed = int(generator.integers(2**63))
    model = ref.build_model(recipe, rows, (shift, scale), start, seed)
    return ref.descend(model, ref.batch_loss(model, *rows))


def train_m2(
    x_labeled: ArrayLike,
    y_labeled: ArrayLike,
    x_unlabeled: ArrayLike,
    *,
    rng: Seed = 0,
    **options: Any,
) -> Model:
    """Fit M2. It takes train's options, and weighs the labels as train does."""
    generator = np.random.default_rng(rng)
    m2: dict[str, Any] = {"bayesian": False, "objective": m2_objective}
    model, rows = ref.prepare(x_labeled, y_labeled, x_unlabeled, rng=generator, **m2, **options)
    model = replace(model, params=as_m2(model.params, generator))
    return ref.descend(model, ref.batch_loss(model, *rows))
