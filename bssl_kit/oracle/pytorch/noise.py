"""The verdict on the noise in the draws: it is normal, and fresh for each entry and each call."""

import numpy as np
from torch import Tensor, nn

from bssl_kit.oracle.formula.values import DraftReport
from bssl_kit.oracle.pytorch import KEY, CannotFollow
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.gaussians import UNPROVED, has_another_reading, is_handmade, is_randn
from bssl_kit.oracle.pytorch.marks import Draw
from bssl_kit.oracle.pytorch.views import Networks
from bssl_kit.oracle.report import Report, doubt, fail
from bssl_kit.oracle.statistics import is_shared, noise_fault, once_for_all_classes
from bssl_ref import Array

CHANCE_OF_A_TIE = 1e-7  # of two normal draws in float32, with a margin
TIES_BY_LUCK = 1


def judge_distribution(draft: DraftReport, key: str, noise: Array, draws: list[Draw]) -> None:
    drawn = [as_numpy(origin.values).ravel() for draw in draws for origin in draw.origins]
    known = noise[np.isfinite(noise)]
    if all(map(is_randn, draws)) and np.isin(known, np.concatenate(drawn)).all():
        return  # a statistical test could only give a false alarm
    fault, are_handmade = noise_fault(noise), any(map(is_handmade, draws))
    if are_handmade and (fault or known.min() >= 0):
        fault = "noise_not_normal", fault[1] if fault else "its noise is never negative"
    # A sampled KL has the same gradient for a q(z) of any shape, so there the value must tell.
    is_gaussian = KEY in draft.weights and (draft.explains_value or not draft.guess.sampled)
    if fault and (is_gaussian or (drawn and not are_handmade)):
        fail(draft.report, key, f"not a draw from its Gaussian: {fault[1]}.", fault[0])
    elif fault or are_handmade:
        doubt(draft.report, f"{key}: its noise is made from other random numbers. {UNPROVED}.")


def judge_repeats(report: Report, key: str, values: Array, mistake: str) -> None:
    """Ties at only one or two values come from a clamp."""
    _, counts = np.unique(values, return_counts=True)
    if (repeats := np.sum(counts - 1)) > TIES_BY_LUCK + CHANCE_OF_A_TIE * values.size**2:
        cause = mistake if np.sum(counts > 1) > 2 else "noise_not_normal"
        fail(report, key, f"{repeats} of its {values.size} noise values repeat another's.", cause)


def judge_noise(draft: DraftReport, networks: Networks) -> None:
    """Without a formula, what looked like several draws for a row may be something else."""
    report, gaussians, pooled = draft.report, networks.wiring.gaussians, []
    signs = [g.scale.flatten()[0].sign() for g in gaussians]  # mean - scale * noise is a draw too
    noises = [sign * g.noise for sign, g in zip(signs, gaussians, strict=True)]
    for (rows, _), tensor in networks.of_draws("noise", noises).items():
        key, noise = f"output/{rows}/z", as_numpy(tensor if KEY in draft.weights else tensor[:1])
        noise = once_for_all_classes(noise, 0) if noise.ndim == 4 else noise
        if is_shared(noise, 0) or is_shared(noise, -2):
            fail(report, key, "its noise is not fresh for each row and sample.", "z_noise_shared")
        else:
            judge_distribution(draft, key, noise, networks.parts.draws)
            pooled.append(noise[np.isfinite(noise)])
    if pooled and "noise_reused" not in report.causes:
        judge_repeats(report, "z", np.concatenate(pooled), "noise_reused")

    of_weights = [array.gaussians[0] for array in networks.arrays]
    for key, others in ("the KL's own z", networks.kl_draws), ("the weights", of_weights):
        if others:
            noise = np.concatenate([as_numpy(gaussian.noise).ravel() for gaussian in others])
            mistake = "weight_noise_shared" if others is of_weights else "noise_reused"
            judge_repeats(report, key, noise, mistake)
            judge_distribution(draft, key, noise, [gaussian.draw for gaussian in others])
    for gaussian in networks.gaussians if report.verdict == "fail" else []:
        if not is_randn(gaussian.draw) and has_another_reading(networks.parts.watcher, gaussian):
            raise CannotFollow(f"a constant may belong to its noise, or to its scale. {UNPROVED}")


def is_among(draw: Draw, tensors: list[Tensor]) -> bool:
    values = np.concatenate([[], *(as_numpy(tensor).ravel() for tensor in tensors)])
    return bool(np.isin(as_numpy(draw.noise), values).all())


def judge_freshness(report: Report, used: list[Draw], again: list[Draw], module: nn.Module) -> None:
    """`again` holds a second call's draws. Noise that is passed in may be fresh in training."""
    stale = next((draw for draw in used if is_among(draw, [d.noise for d in again])), None)
    if stale is None:
        return
    held = [a for part in module.modules() for a in [*vars(part).values(), *part.buffers(False)]]
    text = f"The noise at {stale.line} is the same on a second call."
    if stale.origins or is_among(stale, [a for a in held if isinstance(a, Tensor)]):
        cause = "Its generator is seeded each time." if stale.origins else "The model stores it."
        fail(report, KEY, "does not draw fresh noise.", "noise_reused", f"{text} {cause}")
    else:
        doubt(report, f"{text} Draw it inside the function, from a seed that is not reset.")
