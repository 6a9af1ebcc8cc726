"""Causes that watching shows, and that the formula alone cannot name."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.mistakes.likelihoods import decoder_variance_unused
from bssl_kit.oracle.mistakes.weights import weight_kl_incomplete
from bssl_kit.oracle.mistakes.wiring import class_mismatched, rows_mismatched
from bssl_kit.oracle.pytorch import KEY
from bssl_kit.oracle.pytorch.classifier import misread_label
from bssl_kit.oracle.pytorch.layout import Layout
from bssl_kit.oracle.pytorch.links import ORDER
from bssl_kit.oracle.pytorch.locating import ModelParts
from bssl_kit.oracle.pytorch.watching import Watcher
from bssl_kit.oracle.report import Report, blame, doubt, fail, some

BEYOND = "If that is your model, this term is wrong; if not, it is beyond us."


def blame_clash(report: Report, watcher: Watcher) -> bool:
    """For a loss that is no bound. In one that is, a sum has made the rows' order harmless."""
    data, clashes = watcher.data, watcher.tracer.clashes
    if any(clash.is_pairwise for clash in clashes):
        return False
    for clash in clashes:
        if any(np.isin(clash.rows, ids).all() for ids in data.ids.values()):
            one, other = map(data.name, clash.rows)
            detail = f"At {clash.line}, a value of {one} is combined with one of {other}. {ORDER}"
            fail(report, KEY, "is not the bound.")
            blame(report, rows_mismatched, detail)
            return True
    return False


def blame_labels(report: Report, layout: Layout, network: str) -> None:
    """A cross-entropy's gradient shows the class that each row is scored against."""
    wiring, y = layout.wiring, layout.parts.data.y
    if network == "q_y":
        title, layers = "q(y|x)", layout.parts.classifiers
        by_batch = {rows: at for rows, at in wiring.q_y_places.items() if rows == "labeled"}
    else:
        title, layers, by_batch = (
            "the label network",
            layout.parts.label_networks,
            wiring.p_y_places,
        )
    logits, gradients = wiring.logits_and_gradients(layers)
    for rows, at in by_batch.items():
        due = y if rows == "labeled" and y is not None else np.arange(wiring.n_classes)[:, None]
        classes, index = np.broadcast_to(due, at.shape).ravel(), torch.tensor(at.ravel())
        if len(index.unique()) < len(index):  # one output serves several classes
            continue
        if found := misread_label(logits[index], gradients[index], classes):
            position, scored = found
            fail(report, KEY, "is not the bound.")
            detail = f"For {rows} row {position % at.shape[-1]}, {title} is scored against class"
            blame(report, class_mismatched, f"{detail} {scored}, where {classes[position]} is due.")
            return


def explain_unreadable(report: Report, layout: Layout, network: str) -> None:
    """The gradient at that network is no bound's. A broken link may be why."""
    if not blame_clash(report, layout.parts.watcher) and network in ("q_y", "p_y"):
        blame_labels(report, layout, network)
    clashes = layout.parts.watcher.tracer.class_clashes
    if clashes and network != "p_y" and report.verdict != "fail":
        column, scored, line = clashes[0]
        fail(report, KEY, "is not the bound.")
        detail = f"At {line}, q(y|x) of class {column} weighs the bound under class {scored}."
        blame(report, class_mismatched, detail)
    if report.verdict != "fail":
        report.lines.append(BEYOND)


def judge_arrays_without_kl(report: Report, layout: Layout, names: dict[Tensor, str]) -> None:
    gradients = layout.parts.gradients
    missing = [array for array in layout.arrays if not array.sources & gradients.keys()]
    if 0 < len(missing) < len(layout.arrays):
        listed = sorted(
            names.get(s.leaf, "a parameter") for array in missing for s in array.sources
        )
        fail(report, KEY, "lacks part of the weight KL.")
        blame(report, weight_kl_incomplete, f"It has none for {some(listed)}.")


def judge_unused_variance(report: Report, parts: ModelParts, names: dict[Tensor, str]) -> None:
    """For a Gaussian decoder whose variance is fixed, as far as the loss goes."""
    if parts.computes_an_unused_scale():
        fail(report, KEY, "never reads the decoder's own scale.")
        blame(report, decoder_variance_unused)
        return
    read = {source.leaf for source in [*parts.gradients, *parts.watched.read_by_layers]}
    for parameter, name in names.items():
        is_like_a_scale = parameter.numel() in (1, parts.data.n_features) and "bias" not in name
        is_like_a_scale &= parameter.requires_grad
        if is_like_a_scale and parameter not in read:
            doubt(
                report,
                f"The loss never reads {name}. Is that the decoder's scale"
                " (decoder_variance_unused)? If not, declare the variance as p_x_var.",
            )
