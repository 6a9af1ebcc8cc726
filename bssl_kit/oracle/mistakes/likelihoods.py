"""The reconstruction, log p(x|z)."""

from functools import partial
from typing import Any

import autograd.numpy as np

import bssl_ref as ref
from bssl_kit.oracle.mistakes.entry import Sizes, enter, pads, replaces, scales, shifts
from bssl_ref import Array, Settings, Terms

WRONG_VARIANCES = {  # the power that the mistake raises the variance to, and the symptom
    "decoder_variance_as_std": (2, "p(x|z) takes its variance for a standard deviation"),
    "decoder_std_as_variance": (1 / 2, "p(x|z) takes its standard deviation for a variance"),
    "decoder_variance_unused": (0, "log_p_x is a squared error with unit variance"),
}
PADDED: dict[str, Any] = {
    "name": "probability_epsilon",
    "symptom": "probabilities are padded or clamped, by 1e-12 to 1e-5, before a log",
    "fix": "the formula is otherwise right; work from logits to be exact",
}


def sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0.0, -logits))


@scales("log_p_x", fix="sum over features")
def log_p_x_mean(sizes: Sizes) -> float:
    """your log_p_x is the reference's divided by D: a mean over features."""
    return 1 / sizes.features


@scales("log_p_x", "log_p_y", fix="take their mean")
def sum_over_samples(sizes: Sizes) -> float:
    """the likelihood is summed over the L draws of z."""
    return sizes.samples


@shifts("log_p_x", likelihood="gaussian", fix="add it to compare bounds; gradients are right")
def log_2_pi_dropped(sizes: Sizes) -> float:
    """log_p_x lacks -D/2 log(2 pi)."""
    return -sizes.features / 2 * np.log(2 * np.pi)


def enter_wrong_variance(name: str, power: float, symptom: str) -> None:
    """It may be in the whole density, in the squares alone, or in a fixed factor on them."""

    def in_the_density(outputs: Terms, x: Array, settings: Settings) -> Array:
        return ref.gaussian_log_density(x, outputs["p_x_mean"], power * outputs["p_x_log_var"])

    def in_the_squares(outputs: Terms, x: Array, settings: Settings) -> Array:
        normaliser = (power - 1) * np.sum(outputs["p_x_log_var"], axis=-1) / 2
        return in_the_density(outputs, x, settings) + normaliser

    fix = "divide the squares by twice the variance, and pass Normal its square root"
    add = partial(enter, name, symptom, fix, __name__, likelihood="gaussian")
    add(replaced=ref.log_likelihood, replacement=in_the_density)
    add(replaced=ref.log_likelihood, replacement=in_the_squares)
    add(terms=("log_p_x",), factor=lambda sizes: sizes.variance ** (1 - power))


for name, (power, symptom) in WRONG_VARIANCES.items():
    enter_wrong_variance(name, power, symptom)


@replaces(ref.log_likelihood, likelihood="bernoulli", fix="pass the logits")
def sigmoid_twice(outputs: Terms, x: Array, settings: Settings) -> Array:
    """probabilities go to a Bernoulli that expects logits."""
    return ref.bernoulli_log_density(x, sigmoid(outputs["p_x_logits"]))


@pads(ref.log_likelihood, likelihood="bernoulli", **PADDED)
def padded_bernoulli(outputs: Terms, x: Array, settings: Settings, *, epsilon: float) -> Array:
    p = 1 / (1 + np.exp(-outputs["p_x_logits"]))
    return np.sum(x * np.log(p + epsilon) + (1 - x) * np.log(1 - p + epsilon), axis=-1)


@pads(ref.log_likelihood, likelihood="bernoulli", **PADDED)
def clamped_bernoulli(outputs: Terms, x: Array, settings: Settings, *, epsilon: float) -> Array:
    largest_logit = np.log((1 - epsilon) / epsilon)
    logits = np.clip(outputs["p_x_logits"], -largest_logit, largest_logit)
    return ref.bernoulli_log_density(x, logits)
