"""Causes that watching shows, and that the formula alone cannot name."""

import numpy as np

import bssl_ref as ref
from bssl_kit.oracle.formula.values import DraftReport
from bssl_kit.oracle.pytorch import KEY, MISREAD, CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.any_bound import broken_condition
from bssl_kit.oracle.pytorch.calling import Watched, gradient_at
from bssl_kit.oracle.pytorch.links import ALTERED_Z, ORDER
from bssl_kit.oracle.pytorch.scope import reach
from bssl_kit.oracle.pytorch.views import Networks
from bssl_kit.oracle.report import Report, fail
from bssl_ref import Array

PARALLEL = 1e-4  # the most that the cosine of two parallel vectors falls short of 1


def blame_clash(report: Report, watched: Watched) -> bool:
    """For a loss that is no bound. In one that is, a sum has made the rows' order harmless."""
    data, clashes = watched.watcher.data, watched.watcher.tracer.clashes
    if any(clash.is_pairwise for clash in clashes):
        return False
    for clash in clashes:
        is_sum = clash.total is not None and clash.total.requires_grad
        if is_sum and len(gradient_at(clash.total, watched.value).unique()) == 1:
            continue  # all its entries count alike, so it does not matter which were paired
        if any(np.isin(clash.rows, ids).all() for ids in data.ids.values()):
            one, other = map(data.name, clash.rows)
            detail = f"At {clash.line}, a value of {one} is combined with one of {other}. {ORDER}"
            fail(report, KEY, "is not the bound.", "rows_mismatched", detail)
            return True
    return False


def misread_label(logits: Array, gradients: Array, classes: Array) -> tuple[int, int] | None:
    """A row whose gradient is a cross-entropy's with another class than its own, and that class."""
    probs, scored = ref.softmax(logits), gradients.argmin(axis=1)
    errors = probs - np.eye(probs.shape[1])[scored]
    lengths = np.linalg.norm(errors, axis=1) * np.linalg.norm(gradients, axis=1)
    is_cross_entropy = np.sum(errors * gradients, axis=1) >= (1 - PARALLEL) * lengths
    wrong = np.flatnonzero(is_cross_entropy & (scored != classes) & (lengths > 0))
    if np.median(is_cross_entropy) < 1 or not len(wrong):
        return None
    return int(wrong[0]), int(scored[wrong[0]])


def blame_labels(report: Report, networks: Networks, network: str) -> None:
    """A cross-entropy's gradient shows the class that each row is scored against."""
    wiring, y = networks.wiring, networks.parts.data.y
    if network == "q_y":
        title, layers = "q(y|x)", networks.parts.classifiers
        by_batch = {rows: at for rows, at in wiring.q_y_places.items() if rows == "labeled"}
    else:
        title, layers = "the label network", networks.parts.label_networks
        by_batch = wiring.p_y_places
    logits, gradients = wiring.logits_and_gradients(layers)
    for rows, at in by_batch.items():
        due = y if rows == "labeled" and y is not None else np.arange(wiring.n_classes)[:, None]
        classes, index = np.broadcast_to(due, at.shape).ravel(), at.ravel()
        if len(np.unique(index)) < len(index):  # one output serves several classes
            continue
        if found := misread_label(logits[index], gradients[index], classes):
            position, scored = found
            detail = f"For {rows} row {position % at.shape[-1]}, {title} is scored against class"
            detail += f" {scored}, where {classes[position]} is due."
            fail(report, KEY, "is not the bound.", "class_mismatched", detail)
            return


def explain_unreadable(draft: DraftReport, networks: Networks) -> None:
    """The gradient at one network is not that of a known bound. A broken link may be why."""
    report, network = draft.report, draft.fit.network
    if not blame_clash(report, networks.parts.watched) and network in ("q_y", "p_y"):
        blame_labels(report, networks, network)
    clashes = networks.parts.watcher.tracer.class_clashes
    if clashes and network != "p_y" and report.verdict != "fail":
        column, scored, line = clashes[0]
        detail = f"At {line}, q(y|x) of class {column} weighs the bound under class {scored}."
        fail(report, KEY, "is not the bound.", "class_mismatched", detail)
    if report.verdict != "fail" and (broken := broken_condition(draft, networks)):
        fail(report, KEY, f"is no bound, or has a term that extra does not declare. {broken}")
    elif report.verdict != "fail":
        report.lines.append(f"The term may be wrong, or belong to another model. {MISREAD}")


def judge_bypass(draft: DraftReport, networks: Networks) -> None:
    """The decoder reads z combined with more of the encoder, which a right flow does too.

    It is a mistake if the KL is that of z as drawn, and the rest is only z's own mean or scale.
    """
    layers, encoders = networks.wiring.links.bypasses, networks.parts.encoders
    if not layers:
        return
    sources = {s for x in layers for _, m in x.operands if m.draws for s in m.sources} | encoders
    read = reach([tensor for layer in layers for tensor, _ in layer.operands], sources)
    in_z = reach([draw.z for draw in networks.parts.draws], sources)
    if draft.fit.fits and draft.report.verdict != "fail" and in_z[read].all():
        raise Mistaken("z_bypassed", f"At {layers[0].line}, z is combined with more of q(z).")
    raise CannotFollow(f"at {layers[0].line} a layer reads {ALTERED_Z}")
