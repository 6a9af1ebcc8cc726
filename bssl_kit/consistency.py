"""One added term, with which the paper's model learns from a few random labels.

The term is ours, not the paper's, and with it the objective is no longer a bound on anything.
It assumes that classes are clusters: that few rows lie between them, and that none is very rare.
Where that is false it can do far worse than `train`; docs/results.md has the figures.

In the model p(x) does not depend on the classifier, so nothing carries a label along a cluster.
Here a row and a twin of it, drawn through the encoder and decoder, must get the same label, as in
CPC-VAE (Hope et al., 2020). The labels must also be confident, and use every class, which is
information maximisation (Bridle et al., 1991; Krause et al., 2010). Both act on q(y|x), and Eq. 8
makes p(y|z,x) agree with it. This file is the worked example of `train`'s `objective` argument.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import autograd.numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_ref import Array, Model, Params, Settings, Terms

__all__ = ["train_consistent"]

KL_Z_WEIGHT = 0.5  # throughout, in place of the warm-up, for a sharper decoder
# From a row to its twin, as a root mean square over the columns. Bernoulli inputs are not
# standardised, and a longer move of theirs can merge two classes.
MAX_MOVE = {"gaussian": 0.2, "bernoulli": 0.05}
DISAGREEMENT_WEIGHT = 30
INFORMATION_WEIGHT = 3
RAMP = 0.5  # the information's weight rises from 0 over this fraction of training


def draw_twins(params: Params, x: Array, settings: Settings, rng: np.random.Generator) -> Array:
    """Each row, moved by half the difference between two of its reconstructions, (B, D).

    A reconstruction itself would not do: a poor decoder's error, which cancels here, can change
    the class.
    """
    likeliest = np.argmax(ref.mlp(params["q_y"], x), axis=-1)
    y_one_hot = np.eye(ref.count_classes(params))[likeliest]
    noise = rng.standard_normal((2, len(x), ref.count_latent(params)))
    z = ref.encode(params, x, y_one_hot, noise)["z"]
    first, second = ref.draw_x(ref.decode(ref.mlp(params["p_x"], z), settings), rng)
    move = (first - second) / 2
    length = np.sqrt(np.mean(move**2, axis=-1, keepdims=True))
    limit = MAX_MOVE[settings.likelihood]
    return x + move * limit / np.maximum(length, limit)


def disagreement(log_q: Array, log_q_twin: Array) -> Any:
    """KL(q, q') + KL(q', q) between the labels of a row and its twin, (B, K), as a mean."""
    return np.sum((np.exp(log_q) - np.exp(log_q_twin)) * (log_q - log_q_twin)) / len(log_q)


def information(log_q: Array) -> Any:
    """The mutual information of a row and its label: H[the mean q] - the mean H[q]."""
    peak = np.max(ref.untraced(log_q), axis=0)  # it cancels, and keeps an unused class off log 0
    log_shares = peak + np.log(np.mean(np.exp(log_q - peak), axis=0))  # of each class, in the batch
    entropy_of_mean = ref.class_entropy(np.exp(log_shares), log_shares)
    return entropy_of_mean - np.mean(ref.class_entropy(np.exp(log_q), log_q))


def consistent_objective(
    params: Params,
    data: Terms,
    noise: dict[str, Any],
    settings: Settings,
    rng: np.random.Generator,
    progress: float,
) -> dict[str, Any]:
    """The paper's objective, plus our term for each unlabeled row."""
    terms = ref.objective(params, data, noise, replace(settings, kl_z_weight=KL_Z_WEIGHT))
    ref.require(settings.n_unlabeled > 0, "x_unlabeled is empty: without it, use train")

    twins = draw_twins(ref.untraced(params), data["x_unlabeled"], settings, rng)  # no gradient
    log_q = terms["unlabeled"]["log_q_y"]
    log_q_twin = ref.log_softmax(ref.mlp(params["q_y"], twins))
    terms["disagreement"] = disagreement(log_q, log_q_twin)
    terms["information"] = information(log_q)

    ramp = np.minimum(1.0, progress / RAMP)  # confidence too early would lock in a wrong boundary
    reward = ramp * INFORMATION_WEIGHT * terms["information"]
    penalty = DISAGREEMENT_WEIGHT * terms["disagreement"]
    return terms | {"objective": terms["objective"] + settings.n_unlabeled * (reward - penalty)}


def train_consistent(
    x_labeled: ArrayLike, y_labeled: ArrayLike, x_unlabeled: ArrayLike, **options: Any
) -> Model:
    """`train`, with the added term. It takes the same arguments, though `warmup` has no effect."""
    return ref.train(x_labeled, y_labeled, x_unlabeled, objective=consistent_objective, **options)
