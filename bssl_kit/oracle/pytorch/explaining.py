"""Explain a gradient that no known formula gives: by a broken link, or because no bound gives it.

Another likelihood or prior is beyond us. But every bound meets the CONDITIONS, so a loss that
breaks one fails, although its mistake has no name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import bssl_ref as ref
from bssl_kit.oracle.formula.fitting import ROUNDING
from bssl_kit.oracle.formula.terms import PER_DRAW, Term
from bssl_kit.oracle.formula.values import DraftReport
from bssl_kit.oracle.mistakes.likelihoods import sigmoid
from bssl_kit.oracle.pytorch import KEY, MISREAD, CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.calling import Watched, gradient_at
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.functions import BERNOULLIS
from bssl_kit.oracle.pytorch.gaussians import is_handmade
from bssl_kit.oracle.pytorch.links import ALTERED_Z, ORDER
from bssl_kit.oracle.pytorch.marks import Source, differentiate
from bssl_kit.oracle.pytorch.scope import reach
from bssl_kit.oracle.pytorch.tagging import ROW, span
from bssl_kit.oracle.pytorch.views import Networks
from bssl_kit.oracle.report import Report, fail
from bssl_ref import Array

LEFT_OVER, LEFT_OVER_AT_Q_Y = 1e-2, 1e-3  # of a gradient: more than a padded log accounts for
MOST_PUSHED_AWAY = 0.2  # the share of entries that an added penalty might push from x
PARALLEL = 1e-4  # the most that the cosine of two parallel vectors falls short of 1
COUPLED = 1e-4  # of a second derivative within one row


def couples_rows(networks: Networks, sources: list[Source]) -> bool:
    """Whether one row's gradient depends on another's outputs, as with a penalty on the batch."""
    leaves, tags = [source.leaf for source in sources], networks.parts.watcher.tags
    ids = [np.broadcast_to(span(tags.read(leaf), ROW).high, leaf.shape) for leaf in leaves]
    in_one_row = [torch.tensor(of_leaf == ids[-1].max()) for of_leaf in ids]
    value = networks.parts.watched.value
    gradients = torch.autograd.grad(value, leaves, create_graph=True, materialize_grads=True)
    probe: Any = sum(g.cpu()[mask].sum() for g, mask in zip(gradients, in_one_row, strict=True))
    try:
        second = differentiate(probe, sources)
    except NotImplementedError:  # as for cdist, which does couple them
        return True
    pairs = [(second[s].cpu(), m) for s, m in zip(sources, in_one_row, strict=True) if s in second]
    within = sum(g[mask].norm() for g, mask in pairs)
    return bool(sum(g[~mask].norm() for g, mask in pairs) > COUPLED * within)


def is_made_of(target: list[Array], columns: list[list[Array]], allowed: Any) -> bool:
    finite = partial(np.nan_to_num, posinf=0, neginf=0)  # a scale of 0 still leaves a NaN residual
    matrix, wanted = np.stack([ref.flatten(column) for column in columns], 1), ref.flatten(target)
    weights, *_ = np.linalg.lstsq(finite(matrix), finite(wanted), rcond=None)
    return bool(np.linalg.norm(wanted - matrix @ weights) <= allowed)


def draws_towards_x(draft: DraftReport, networks: Networks, observed: list[Array]) -> bool:
    """Any likelihood raises a prediction that is below x, and lowers one that is above it."""
    first, *others = networks.parts.reconstructions
    has_sigmoid = first.function in BERNOULLIS or first.marks.logits is not None
    has_softmax = any(source.has_softmax for source in networks.parts.decoders)
    is_split = any(one.is_complement != first.is_complement for one in others)
    if has_softmax or is_split or not (first.is_gaussian or has_sigmoid):
        return True  # its output may be no prediction of x

    def draws(target_of: Callable[[Array], Array], side: int) -> bool:
        """Whether it does so for the predictions on one side of the target."""
        errors = {}
        for rows, batch in draft.record.bounds.items():
            x, name = target_of(batch.x), "p_x_mean" if first.is_gaussian else "p_x_logits"
            if first.is_gaussian:  # a discretised likelihood treats the ends of x's range otherwise
                error, is_clear = batch.outputs[name] - x, (x > x.min()) & (x < x.max())
            else:  # a continuous Bernoulli's mean lies between the sigmoid and 1/2
                error = sigmoid(batch.outputs[name]) - x
                is_clear = error * (1 / 2 - x) > 0
            errors[rows, name] = error * (is_clear & (side * error > 0))
        due = ref.flatten(networks.views["p_x"][0].pull_back(errors))
        agreement = (due * ref.flatten(observed))[due != 0]
        return not due.any() or (agreement.any() and np.mean(agreement < 0) <= MOST_PUSHED_AWAY)

    targets = [lambda x: x, lambda x: 1 - x] if first.is_complement else [lambda x: x]
    return any(draws(target_of, 1) and draws(target_of, -1) for target_of in targets)


def is_a_kl_from_some_prior(draft: DraftReport, networks: Networks, observed: list[Array]) -> bool:
    """Take away the gradient that flows through z, which includes that of any sampled prior.
    The rest must come from log q, from the entropy, or from a Gaussian prior's closed form."""
    gaussians = networks.wiring.gaussians
    if networks.kl_draws or any(is_handmade(g.draw) and g.scale.requires_grad for g in gaussians):
        return True
    sources, value = networks.sources["q_z"], networks.parts.watched.value
    rest = dict(zip(sources, observed, strict=True))
    for gaussian in gaussians:
        at_noise = gradient_at(gaussian.draw.handle, draft.record.declared.loss_sign * value)
        at_z = at_noise.reshape(gaussian.z.shape) / gaussian.scale.detach()
        for source, gradient in differentiate((at_z * gaussian.z).sum(), sources).items():
            rest[source] = rest[source] - as_numpy(gradient)

    columns = []
    for rows, batch in draft.record.bounds.items():
        weights = draft.reference.draw_weights(Term(rows, "kl_z"), draft.guess)[..., None]
        z, mean, log_var = (batch.outputs[name] for name in ("z", "q_z_mean", "q_z_log_var"))
        offset, var, ones = z - mean, np.exp(log_var), np.ones(mean.shape)

        def column(at_mean: Any, at_log_var: Any, rows: str = rows, w: Array = weights) -> Any:
            slopes = {(rows, "q_z_mean"): w * at_mean, (rows, "q_z_log_var"): w * at_log_var}
            return networks.views["q_z"][0].pull_back(slopes)

        # Unbiased estimators may weigh log q by p(z) / q(z), or score z's mirror image.
        log_ratio = (offset**2 / var + log_var - z**2) / 2
        for by in 1, np.exp(log_ratio), np.exp(log_ratio.sum(axis=-1, keepdims=True)):
            columns.append(column(by * offset / var, by * (offset**2 / var - 1) / 2))
        columns.append(column(mean - offset, 0 * ones))
        entropy, second_moment = column(0 * ones, ones), column(2 * mean, var)
        columns += [entropy, second_moment, column(ones, 0 * ones)]
    allowed = LEFT_OVER * np.linalg.norm(ref.flatten(observed))
    return is_made_of(list(rest.values()), columns, allowed)


def is_eq_8_with_some_prior(draft: DraftReport, networks: Networks, observed: list[Array]) -> bool:
    """Only the unlabeled rows are judged. A classification term may be any that one likes."""
    reference, view, place = draft.reference, networks.views["q_y"][0], ("unlabeled", "q_y_logits")
    if "unlabeled" not in reference.logits or draft.guess.sampled:
        return True  # a sampled KL may lack its squared noise, which shows here alone
    q_y = ref.softmax(reference.logits["unlabeled"])
    slopes = [q_y[:, [k]] * (one_hot - q_y) for k, one_hot in enumerate(np.eye(q_y.shape[1]))]
    for name in *PER_DRAW, "entropy":
        slopes.append(reference.gradient(Term("unlabeled", name), "q_y", draft.guess)[place])
    places = networks.wiring.q_y_places
    if np.isin(places["unlabeled"], places.get("labeled", [])).any():
        return True  # one output serves both terms
    masks = view.pull_back({place: np.ones(q_y.shape)})
    unlabeled = [gradient * (mask != 0) for gradient, mask in zip(observed, masks, strict=True)]
    columns = [view.pull_back({place: slope}) for slope in slopes]
    error = Term("unlabeled", "log_p_x")
    rounding = reference.gradient_rounding(error, "q_y", draft.guess)
    allowed = ROUNDING["float32"] * rounding * abs(draft.fit.weights.get(error, np.inf))
    allowed += LEFT_OVER_AT_Q_Y * np.linalg.norm(ref.flatten(unlabeled))
    return is_made_of(unlabeled, columns, allowed)


CONDITIONS = {
    "p_x": (draws_towards_x, "No likelihood gives it: it does not draw the prediction towards x."),
    "q_z": (is_a_kl_from_some_prior, "No prior gives it, for the Gaussian that z is drawn from."),
    "q_y": (is_eq_8_with_some_prior, "No p(y) gives it, on the unlabeled rows."),
}


def broken_condition(draft: DraftReport, networks: Networks) -> str | None:
    """None also if the loss uses erf or an array of constants, which may be another model's."""
    network = draft.fit.network
    sources = networks.sources[network]
    is_beyond_us = any(s.meets_erf or (s.meets_an_array and network == "q_z") for s in sources)
    if network not in CONDITIONS or is_beyond_us:
        return None
    holds, text = CONDITIONS[network]
    sign = draft.record.declared.loss_sign
    observed = [sign * gradient.value for gradient in networks.views[network][0].gradients]
    return None if holds(draft, networks, observed) or couples_rows(networks, sources) else text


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
