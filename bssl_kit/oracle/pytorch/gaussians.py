"""The means and scales that the user's code really uses, for z and for a Gaussian decoder."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.mistakes.entry import Mistake, named
from bssl_kit.oracle.mistakes.kl import variance_epsilon
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.calling import gradient_at
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.functions import NORMAL
from bssl_kit.oracle.pytorch.marks import Draw, Reconstruction, Source
from bssl_kit.oracle.pytorch.tagging import Tags
from bssl_kit.oracle.pytorch.watching import LARGEST_PADDING, TWO_FACTORS, Watcher
from bssl_kit.oracle.statistics import noise_fault

SAME, SAME_RATIO = 1e-4, 3e-6  # a padding of SAME must not pass for a factor
LARGEST_STD_PADDING = 100 * LARGEST_PADDING
UNPROVED = "We cannot tell if that is normal. A plain mean + scale * torch.randn can be checked"
AS_LOG_VAR: list[Callable[[Tensor], Tensor]] = [
    lambda log_var: log_var,
    lambda log_std: 2 * log_std,
    lambda std: 2 * std.log(),
    lambda var: var.log(),
]


class Gaussian(NamedTuple):
    """z = mean + scale * noise."""

    draw: Draw
    mean: Tensor
    scale: Tensor
    noise: Tensor

    @property
    def z(self) -> Tensor:
        return self.draw.z

    @property
    def log_var(self) -> Tensor:
        return 2 * self.scale.abs().log()

    def is_from(self, other: Gaussian) -> bool:
        """Whether both are drawn from one distribution, however often."""
        ends = zip(self.z.shape[::-1], other.z.shape[::-1], strict=False)
        can_broadcast = all(a == b or 1 in (a, b) for a, b in ends)
        if self.draw.marks.sources != other.draw.marks.sources or not can_broadcast:
            return False
        pairs = (self.mean, other.mean), (self.scale, other.scale)
        return all(torch.allclose(a, b, rtol=SAME, atol=SAME) for a, b in pairs)


def rescaling(draw: Draw) -> float | None:
    """What normal noise was multiplied by before it met the model. None after any other change."""
    if [origin.function in NORMAL for origin in draw.origins] != [True]:
        return 1.0
    (origin,) = draw.origins
    drawn, used = (np.unique(np.abs(as_numpy(noise))) for noise in (origin.values, draw.noise))
    for factor in 1.0, used[-1] / drawn[-1]:
        nearest = drawn[np.searchsorted(drawn[:-1], used / factor - SAME)]
        if np.allclose(nearest, used / factor, atol=SAME):
            return float(factor)
    return None


def gaussian_of(draw: Draw) -> Gaussian:
    """The scale is dz / dnoise, however the code came by it."""
    if draw.z.numel() != draw.noise.numel() or not draw.z.requires_grad:
        raise CannotFollow("z is drawn with no gradient, or has more entries than its noise")
    if len(draw.marks.pending) > 1 or TWO_FACTORS in draw.marks.notes:
        raise CannotFollow(f"at {draw.line} the noise is scaled in several parts. {UNPROVED}")
    (slope,) = torch.autograd.grad(draw.z.sum(), draw.handle, create_graph=True, allow_unused=True)
    if slope is None:
        cause = "z_detached" if draw.marks.has_layer else "weight_scale_detached"
        raise Mistaken(cause, f"The noise that is scaled at {draw.line} passes no gradient back.")
    slope, noise = slope.reshape(draw.z.shape), draw.noise.reshape(draw.z.shape)
    factor = rescaling(draw) or 1.0
    return Gaussian(draw, draw.z - slope * noise, slope * factor, noise / factor)


def check_noise_is_used_as_drawn(gaussian: Gaussian) -> None:
    """Normal noise is normal no longer after a clamp, a shift or any other increasing function."""
    draw, scale = gaussian.draw, gaussian.scale
    is_normal = all(origin.function in NORMAL for origin in draw.origins)
    is_bent = is_normal and scale.requires_grad and gradient_at(draw.handle, scale.sum()).any()
    if rescaling(draw) is None:
        drawn, used = next(iter(draw.origins)).values.flatten(), draw.noise.flatten()
        is_bent = is_bent or (len(drawn) == len(used) and used[drawn.argsort()].diff().min() >= 0)
    if is_bent:
        raise Mistaken("noise_not_normal", f"At {draw.line}, the noise is not used as drawn.")


def is_handmade(draw: Draw) -> bool:
    """Whether its noise was computed from other random numbers, as from uniform ones."""
    if any(origin.function not in NORMAL for origin in draw.origins):
        return True
    if len(draw.origins) < 2:
        return rescaling(draw) is None
    drawn = torch.cat([origin.values.flatten().to(draw.noise) for origin in draw.origins])
    return not torch.isin(draw.noise.abs(), drawn.abs()).all()


def computed_from(
    watcher: Watcher, sources: set[Source], shape: torch.Size
) -> Iterator[tuple[Tensor, Tags]]:
    """Each tensor that was computed from those sources alone, in that shape, with its tags."""
    for tensor, marks in watcher.history:
        is_theirs = marks.sources and marks.sources <= sources and tensor.requires_grad
        if not is_theirs or marks.reconstructions or marks.pending:
            continue
        ends, tags = zip(tensor.shape[::-1], shape[::-1], strict=False), watcher.tags.read(tensor)
        if tensor.ndim <= len(shape) and all(a in (1, b) for a, b in ends):
            yield tensor.expand(shape), tags
        elif tensor.numel() == shape.numel():
            tags = {key: np.broadcast_to(a, tensor.shape).reshape(shape) for key, a in tags.items()}
            yield tensor.reshape(shape), tags


def is_constant(tensor: Tensor, tolerance: float) -> bool:
    return bool(tensor.max() - tensor.min() <= tolerance)


def is_randn(draw: Draw) -> bool:
    """Whether its noise is known to be standard normal, with no need of a statistical test."""
    functions = {origin.function.removesuffix("_like") for origin in draw.origins}
    return functions == {"randn"} and not is_handmade(draw)


def has_another_reading(watcher: Watcher, gaussian: Gaussian) -> bool:
    """Whether z looks like a right draw, once a constant factor of its scale is counted as noise.

    In mean + std * sqrt(2) * erfinv(u), we first take std * sqrt(2) for the scale.
    """
    offsets, sources = gaussian.z - gaussian.mean, set(gaussian.draw.marks.sources)
    for tensor, _ in computed_from(watcher, sources, offsets.shape):
        for log_var in (as_log_var(tensor) for as_log_var in AS_LOG_VAR):
            gap = gaussian.log_var - log_var
            is_a_factor = is_constant(gap, SAME) and gap.abs().max() > SAME
            if is_a_factor and not noise_fault(as_numpy(offsets / (log_var / 2).exp())):
                return True
    return False


def meant_scales(watcher: Watcher, gaussian: Gaussian) -> dict[Mistake, Tensor]:
    """For each way to draw z wrongly, the log-variance that the code would have meant."""
    scale = gaussian.scale
    meant = {
        draws.z_noise_scaled_by_variance: scale.abs().log(),
        draws.z_noise_scaled_by_log_var: scale,
    }
    for std, _ in computed_from(watcher, set(gaussian.draw.marks.sources), scale.shape):
        ratio, gap = (scale / std).detach(), (scale - std).detach()
        if std.min() <= 0 or not gap.any():
            continue
        if is_constant(ratio / ratio.mean(), SAME_RATIO) and abs(ratio.mean() - 1) > SAME:
            meant.setdefault(named("noise_rescaled"), 2 * std.log())
        elif gap.abs().max() <= LARGEST_STD_PADDING and is_constant(gap, SAME):
            meant.setdefault(variance_epsilon, 2 * std.log())
    return meant


def is_linked(of_scale: Tags, of_mean: Tags) -> bool:
    """Whether a decoder's scale comes from no other row, draw or class than its mean does."""
    return all(key in of_mean and np.all(a == of_mean[key]) for key, a in of_scale.items())


def fingerprint(log_var: Tensor, leaves: list[Tensor]) -> tuple[float, ...]:
    """Its value and its slopes, since at 0 a log-variance and a log standard deviation coincide."""
    total = (log_var.flatten() * torch.linspace(1, 2, log_var.numel()).to(log_var)).mean()
    slopes = [gradient_at(leaf, total) for leaf in leaves]
    return tuple(round(tensor.sum().item() / SAME) for tensor in (total, *slopes))


def decoder_scales(watcher: Watcher, reconstructions: list[Reconstruction]) -> list[list[Tensor]]:
    """Each way to read a decoder's log-variance from what its code computed, for every call."""
    by_call = []
    for reconstruction in reconstructions:
        sources = {s for s in reconstruction.companions if s.inputs is None or s.inputs.draws}
        tensors = computed_from(watcher, sources, reconstruction.output.shape)
        others = [(t, tags) for t, tags in tensors if not torch.equal(t, reconstruction.output)]
        mean_tags = watcher.tags.read(reconstruction.compared)
        by_call.append([t for t, tags in others if is_linked(tags, mean_tags)])
    leaves = [s.leaf for one in reconstructions for s in one.companions if s.leaf.requires_grad]
    readings: dict[tuple[float, ...], list[Tensor]] = {}
    for tensors_by_call in zip(*by_call, strict=False):
        for as_log_var in AS_LOG_VAR:
            log_vars = [as_log_var(tensor) for tensor in tensors_by_call]
            if all(log_var.isfinite().all() for log_var in log_vars):
                readings.setdefault(fingerprint(log_vars[0], leaves), log_vars)
    return list(readings.values())
