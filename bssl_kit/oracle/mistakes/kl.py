"""The KL of z."""

from dataclasses import replace
from typing import Any

import autograd.numpy as np
from autograd.tracer import getval

import bssl_ref as ref
from bssl_kit.oracle.mistakes.entry import CONVENTION, Sizes, enter, pads, replaces, scales, shifts
from bssl_kit.oracle.mistakes.patching import Function
from bssl_ref import Array, Settings, Terms

MISREADINGS = {  # the power that each raises the variance to, what the KL takes, and the fix
    "variance_as_std": (2, "the log-variance for a log standard deviation", "halve it"),
    "std_as_variance": (1 / 2, "the standard deviation for the variance", "square it"),
}


@scales("kl_z", fix="sum over latent dimensions")
def kl_mean(sizes: Sizes) -> float:
    """your kl_z is the reference's divided by Z: a mean over latent dimensions where Eq. 6 sums."""
    return 1 / sizes.latent


@scales("kl_z", fix="reduce both over rows in the same way")
def kl_summed_over_rows(sizes: Sizes) -> float:
    """the KL of z is summed over the rows, where the reconstruction is averaged."""
    return sizes.rows


@scales("kl_z", fix="reduce both over rows in the same way")
def kl_averaged_over_rows(sizes: Sizes) -> float:
    """the KL of z is averaged over the rows, where the reconstruction is summed."""
    return 1 / sizes.rows


@scales("kl_z", fix="multiply kl_z by it in the bound")
def kl_weight_ignored(sizes: Sizes) -> float:
    """kl_z_weight is not applied."""
    return 1 / sizes.kl_z_weight if sizes.kl_z_weight else 1


@shifts("kl_z", fix="add it to compare bounds; gradients are right")
def kl_constant(sizes: Sizes) -> float:
    """kl_z lacks its -Z/2."""
    return sizes.latent / 2


@replaces(ref.analytic_kl, fix="put q first")
def kl_reversed(mean: Array, log_var: Array) -> Array:
    """kl_z is KL(p || q)."""
    return ref.analytic_kl(mean * np.exp(-log_var / 2), -log_var)


@replaces(ref.analytic_kl, fix="square it")
def kl_mean_not_squared(mean: Array, log_var: Array) -> Array:
    """the KL adds the mean, where it should add its square."""
    return ref.analytic_kl(0 * mean, log_var) + np.sum(mean, axis=-1) / 2


def misreading(kl: Function, power: float) -> dict[str, Any]:
    """Replaces a KL, whose last argument is the log-variance, by that of variance^power."""
    return {"replaced": kl, "replacement": lambda *args: kl(*args[:-1], power * args[-1])}


for kl in ref.analytic_kl, ref.sampled_kl:
    for name, (power, words, fix) in MISREADINGS.items():
        enter(f"kl_{name}", f"the KL takes {words}", fix, __name__, **misreading(kl, power))


@pads(ref.analytic_kl, fix="it is otherwise right; use the log-variance")
def variance_epsilon(mean: Array, log_var: Array, *, epsilon: float) -> Array:
    """the variance or the standard deviation is padded, in the KL or in the draw."""
    padding = np.log(np.exp(log_var) + epsilon) - log_var
    return ref.analytic_kl(mean, log_var) - np.sum(padding, axis=-1) / 2


for path_derivative in [
    lambda z, mean, log_var: ref.sampled_kl(z, getval(mean), getval(log_var)),
    lambda z, mean, log_var: ref.sampled_kl(z, getval(mean), log_var),
    lambda z, mean, log_var: ref.sampled_kl(z, mean, getval(log_var)),
]:
    symptom = "the sampled KL holds q's mean or scale still inside log q"
    fix = "none: it is unbiased (Roeder et al., 2017)"
    formula: Any = {"replaced": ref.sampled_kl, "replacement": path_derivative}
    enter("kl_path_derivative", symptom, fix, __name__, kind=CONVENTION, **formula)


@replaces(ref.labeled_elbo, kind=CONVENTION, fix="both are right; use the case for your form")
def kl_other_form(outputs: Terms, x: Array, y_one_hot: Array, settings: Settings) -> Terms:
    """the KL is analytic where setting/kl says sampled, or the reverse."""
    other = "sampled" if settings.kl == "analytic" else "analytic"
    return ref.labeled_elbo(outputs, x, y_one_hot, replace(settings, kl=other))
