"""Account for every number that is trained. Otherwise a loss that leaves out a part of its model
would pass as the bound of a smaller one."""

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.pytorch import KEY, CannotFollow
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.functions import CHANNEL_NORMS
from bssl_kit.oracle.pytorch.marks import Source, entries_read
from bssl_kit.oracle.pytorch.views import Networks
from bssl_kit.oracle.report import Report, doubt, fail, some
from bssl_ref import Array

SAME_RATE = 1e-4
UNREAD = (
    "This may be the bug: a missing label term, weights without their noise, an unused scale, or"
    " one slice read twice. If it is meant, remove those numbers or freeze their parameters with"
    " requires_grad_(False)."
)


def decay_of(parameter: Tensor, gradient: Tensor) -> tuple[float, float]:
    """The rate and the value of the L2 or L1 penalty with that gradient, or NaN if neither fits."""
    values, slopes = as_numpy(parameter), as_numpy(gradient)
    for power, direction in (2, values), (1, np.sign(values)):
        rate = np.vdot(slopes, direction) / np.vdot(direction, direction)
        if rate > 0 and np.allclose(slopes, rate * direction, SAME_RATE, SAME_RATE * rate):
            return rate, np.vdot(slopes, values) / power
    return np.nan, np.nan


def weight_decay(networks: Networks) -> float:
    """The value of the penalty on the parameters that no term accounts for.

    The KL of a scale that is never drawn can look like a decay. So a parameter may have a rate of
    its own only if it is, by itself, the weights of some layer.
    """
    watched = networks.parts.watched
    penalised = watched.gradients.keys() - networks.used
    decays = {s: decay_of(s.leaf, watched.gradients[s]) for s in penalised}
    alone = {marks.sources for layer in watched.layers for _, marks in layer.weights}
    usual = [rate for s, (rate, _) in decays.items() if frozenset([s]) in alone]
    strange = [s.name for s in decays if not np.isclose(usual, decays[s][0], SAME_RATE, 0).any()]
    if strange:
        raise CannotFollow(
            f"it uses {some(sorted(strange))} outside a layer, and not as a weight decay: perhaps"
            " in the KL of weights that are never drawn, or in a term that is not declared as extra"
        )
    return sum(value for _, value in decays.values())


def judge_arrays_without_kl(report: Report, networks: Networks) -> None:
    gradients = networks.parts.gradients
    missing = [array for array in networks.arrays if not array.sources & gradients.keys()]
    if 0 < len(missing) < len(networks.arrays):
        listed = {s.name for array in missing for s in array.sources}
        detail = f"It has none for {some(sorted(listed))}."
        fail(report, KEY, "lacks part of the weight KL.", "weight_kl_incomplete", detail)


def unit_axis(layer: Source) -> int:
    return 1 if "conv" in layer.name or layer.name in CHANNEL_NORMS else -1


def outputs_of(layer: Source) -> str:
    """Calls with the same parameters and the same width are taken for one layer."""
    owners = some(sorted(parameter.name for parameter in layer.parameters))
    return f"the {torch.atleast_2d(layer.leaf).shape[unit_axis(layer)]} outputs made by {owners}"


def unread_numbers(networks: Networks) -> dict[str, Array]:
    """Each entry of a parameter, and each unit of a layer, must be read by a layer or by a term."""
    watched, watcher = networks.parts.watched, networks.parts.watcher
    extra = torch.as_tensor(watched.extra)
    of_extra = [layer for s in watcher.marks_of(extra).sources for layer in s.network]
    operands = [tensor for layer in watched.layers + of_extra for tensor, _ in layer.operands]
    by_layers = entries_read([extra, *operands], watcher.sources)
    by_terms = entries_read([watched.value], networks.used)

    trained = {name: p for p, name in watcher.names.items() if p.requires_grad}
    is_read = {name: np.zeros(p.numel(), dtype=bool) for name, p in trained.items()}
    for source in watcher.sources:
        entries = torch.zeros_like(source.leaf, dtype=torch.bool)
        entries = entries | by_layers.get(source, False) | by_terms.get(source, False)
        if source.inputs is None and source.is_trained:
            name = source.name
        elif source in watched.layers and any(s.is_trained for s in source.parameters):
            entries = torch.atleast_2d(entries).movedim(unit_axis(source), 0).flatten(1).any(dim=1)
            name = outputs_of(source)
        else:
            continue
        is_read[name] = entries.flatten().cpu().numpy() | is_read.get(name, False)
    return {name: ~entries for name, entries in sorted(is_read.items()) if not np.all(entries)}


def account_for_every_number(report: Report, networks: Networks, knows_variance: bool) -> None:
    unread, parts = unread_numbers(networks), networks.parts
    size = parts.reconstructions[0].target.numel()
    heads = [s for s in parts.watcher.sources if s.is_after_z and s.leaf.numel() == size]
    scales = [s.name for layer in heads for s in layer.parameters]
    scales += [s.name for one in parts.watcher.reconstructions for s in one.companions]
    scales += [outputs_of(layer) for layer in parts.decoders if layer.leaf.numel() == 2 * size]
    if not knows_variance and unread.keys() & scales:
        fail(report, KEY, "never reads the decoder's own scale.", "decoder_variance_unused")
    if unread and report.verdict != "fail":
        listed = [name if a.all() else f"{a.sum()} of {name}" for name, a in unread.items()]
        doubt(report, f"No term of the bound reads {some(listed)}. {UNREAD}")
