"""The whole objective."""

from dataclasses import replace
from typing import Any

import autograd.numpy as np

import bssl_ref as ref
from bssl_kit.oracle import evaluate
from bssl_kit.oracle.mistakes.entry import CONVENTION, WITH_CLASSES, Sizes, enter, replaces, scales
from bssl_kit.oracle.mistakes.patching import Function
from bssl_ref import Array, Params, Settings, Terms

EQ_9: dict[str, Any] = {"models": WITH_CLASSES, "fix": "follow the objective in docs/format.md"}
OF_ALPHA: dict[str, Any] = {"models": WITH_CLASSES, "kind": CONVENTION}


@scales("labeled", "unlabeled", **EQ_9)
def batch_sums(sizes: Sizes) -> float:
    """the batches' sums are not scaled to the data set."""
    return sizes.rows / sizes.total


@scales("labeled", "unlabeled", **EQ_9)
def batch_means(sizes: Sizes) -> float:
    """the batches' means are not scaled to the data set."""
    return 1 / sizes.total


@scales("labeled", **EQ_9)
def labeled_weight_ignored(sizes: Sizes) -> float:
    """labeled_weight is not applied."""
    return 1 / sizes.labeled_weight if sizes.labeled_weight else 1


@scales("classification", **OF_ALPHA, fix="here it multiplies the mean")
def alpha_on_sum(sizes: Sizes) -> float:
    """alpha multiplies the batch's sum of log q(y|x)."""
    return sizes.rows


@scales("classification", **OF_ALPHA, fix="here it already holds that factor")
def alpha_per_row(sizes: Sizes) -> float:
    """alpha is multiplied by n_labeled."""
    return sizes.total


def with_marker_scored(labeled_log_q: Array, unlabeled_log_q_y: Array) -> Any:
    return np.mean(np.concatenate([labeled_log_q, unlabeled_log_q_y[:, -1]]))


@replaces(ref.combine, models=WITH_CLASSES, fix="keep unlabeled rows out of the alpha term")
def marker_as_class(labeled: Terms, unlabeled: Terms, y: Array, kl_w: Any, s: Settings) -> Any:
    """the -1 that marks unlabeled rows is scored as the last class."""
    log_q = with_marker_scored(np.sum(y * labeled["log_q_y"], axis=1), unlabeled["log_q_y"])
    return ref.combine(labeled, unlabeled, y, kl_w, replace(s, alpha=0)) + s.alpha * log_q


OVERALL_FACTORS = {
    "objective_negated": ("a loss is given for a bound, or a bound for a loss", "negate it"),
    "objective_per_row": ("the objective is divided by the number of rows", "multiply it back"),
    "objective_rescaled": ("the objective is multiplied by some other constant", "divide it out"),
}
for name, (symptom, fix) in OVERALL_FACTORS.items():
    enter(name, symptom, fix, __name__, kind=CONVENTION)


@replaces(evaluate.uphill, kind=CONVENTION, fix="cases hold ascent directions")
def gradient_negated(objective: Function, params: Params) -> Params:
    """these are the gradients of the loss."""
    return evaluate.uphill(lambda p: -objective(p), params)
