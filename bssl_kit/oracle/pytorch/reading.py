"""The verdict on one watched call: its links, its formula and its noise."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from bssl_kit.oracle.formula.claims import Weights
from bssl_kit.oracle.formula.terms import CLASSIFICATION
from bssl_kit.oracle.formula.verdict import judge_record
from bssl_kit.oracle.formula.wording import TITLES
from bssl_kit.oracle.mistakes.classes import log_p_y_dropped
from bssl_kit.oracle.mistakes.draws import weight_noise_left_out
from bssl_kit.oracle.mistakes.entry import WITH_LABEL_NETWORK
from bssl_kit.oracle.mistakes.objective import alpha_dropped
from bssl_kit.oracle.mistakes.wiring import model_differs
from bssl_kit.oracle.pytorch import KEY, CannotFollow, Mistaken, explaining
from bssl_kit.oracle.pytorch.arguments import Given
from bssl_kit.oracle.pytorch.calling import Watched
from bssl_kit.oracle.pytorch.classifier import PARALLEL
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.layout import Layout
from bssl_kit.oracle.pytorch.locating import ModelParts
from bssl_kit.oracle.pytorch.marks import Draw
from bssl_kit.oracle.pytorch.noise import judge_noise
from bssl_kit.oracle.pytorch.tags import SUMMARY, only
from bssl_kit.oracle.pytorch.wiring import Wiring
from bssl_kit.oracle.record import WEIGHTS, Record
from bssl_kit.oracle.report import Report, blame, doubt, fail, some
from bssl_kit.oracle.statistics import warn_of_positive_log_variances
from bssl_ref import Array, require

M2S_CONSTANT = "m2", "log_p_y"


@dataclass
class Outcome:
    report: Report = field(default_factory=Report)
    heading: str = "No model could be read."
    weights: Weights = field(default_factory=dict)  # on each term that the gradients show
    is_whole: bool = False  # the terms that have a gradient are known to make up the value
    draws: list[Draw] = field(default_factory=list)  # whose noise must be fresh
    summary: list[str] = field(default_factory=list)  # the report's last lines


def is_parallel(gradient: Array, direction: Array) -> bool:
    lengths = np.linalg.norm(gradient) * np.linalg.norm(direction)
    return not gradient.any() or np.vdot(gradient, direction) > (1 - PARALLEL) * lengths


def weight_decay(layout: Layout, names: dict[Tensor, str]) -> float:
    """The value of the penalty on the parameters that no term accounts for."""
    watched, total, rates, strange = layout.parts.watched, 0.0, {}, []
    for source in watched.gradients.keys() - layout.used:
        parameter, gradient = as_numpy(source.leaf), as_numpy(watched.gradients[source])
        if is_parallel(gradient, parameter):
            total += np.vdot(gradient, parameter) / 2
            rates[source] = np.linalg.norm(gradient) / np.linalg.norm(parameter)
        elif is_parallel(gradient, np.sign(parameter)):
            total += np.vdot(gradient, parameter)
            rates[source] = np.abs(gradient).max()
        else:
            strange.append(source)
    # Any penalty on a constant array looks like a decay. One that no layer reads must share a rate.
    usual = [rate for source, rate in rates.items() if source in watched.read_by_layers]
    strange += [s for s, rate in rates.items() if not np.isclose(usual, rate, PARALLEL, 0).any()]
    if strange:
        listed = sorted(names.get(s.leaf, "a parameter outside the module") for s in strange)
        raise CannotFollow(
            f"it uses {some(listed)} in a term that is no weight decay. If that is a weight KL, the"
            " weights are never drawn; declare any other term as extra"
        )
    return total


def check_model(read: str, declared: str | None, report: Report) -> None:
    if declared in (None, read):
        return
    fail(report, KEY, f"is not that of {declared}, which was declared.")
    if declared in WITH_LABEL_NETWORK and read == "m2":
        blame(report, log_p_y_dropped)
    elif (declared, read) == ("sslapd", "sslpe"):
        blame(report, weight_noise_left_out)
    blame(report, model_differs)


def check_declared_terms(report: Report, record: Record, layout: Layout) -> None:
    """A term whose weight is declared must be there."""
    declared, has_labeled = record.declared, "labeled" in record.batches
    is_absent = {
        "alpha": has_labeled and "labeled" not in layout.wiring.q_y_places,
        "labeled_weight": has_labeled and "labeled" not in record.bounds,
        "weight_kl_weight": not layout.arrays,
    }
    for name in is_absent:
        if is_absent[name] and getattr(declared, name):
            fail(report, KEY, f"lacks the term that {name} is declared for.")
            blame(report, alpha_dropped if name == "alpha" else model_differs)


def precision_of(watched: Watched) -> str:
    dtypes = {watched.value.dtype, *(gradient.dtype for gradient in watched.gradients.values())}
    require(dtypes <= {torch.float32, torch.float64}, "half precision is too coarse; use float32")
    return "float32" if torch.float32 in dtypes else "float64"


def record_of(layout: Layout, given: Given, decay: float) -> Record:
    parts = layout.parts
    learns_variance = any("p_x_log_var" in a for a in layout.views["p_x"][0].outputs().values())
    has_variance = learns_variance or given.decoder_log_var is not None
    return Record(
        model=parts.model,
        precision=precision_of(parts.watched),
        declared=replace(given.declared, extra=decay),
        batches=layout.batches(given.decoder_log_var, given.class_prior),
        results={KEY: as_numpy(parts.watched.value)},
        posterior=layout.outputs(WEIGHTS),
        differentiated=KEY,
        views=layout.views,
        has_every_gradient=True,
        knows_variance=has_variance or not parts.reconstructions[0].is_gaussian,
        was_watched=True,
    )


def remarks(record: Record, layout: Layout) -> list[str]:
    """What is harmless, or absent by choice."""
    lines, paddings = [], sorted(layout.parts.watcher.paddings)
    if record.declared.extra:
        lines.append(f"It adds a weight decay of {record.declared.extra:.6g}, which is harmless.")
    if paddings:
        sizes = " and ".join(f"{padding:.2g}" for padding in paddings)
        lines.append(
            f"It takes the log of something padded or clamped by {sizes}, which is harmless."
        )
    tags = [layout.parts.watcher.tags.read(one.compared) for one in layout.parts.reconstructions]
    if any(only(of_one, SUMMARY) for of_one in tags):
        lines.append("The decoder is also told each row's sum, so the bound is conditional on it.")
    if "labeled" in record.batches and "labeled" not in layout.wiring.q_y_places:
        lines.append("No label reaches q(y|x) directly: alpha is 0 in this loss.")
    if "labeled" in record.batches and "labeled" not in record.bounds:
        term = TITLES["classification"]
        lines.append(f"The labeled bound is absent: the labeled rows enter only the {term}.")
    return lines


def judge_layout(outcome: Outcome, layout: Layout, names: dict[Tensor, str], given: Given) -> None:
    record = record_of(layout, given, weight_decay(layout, names))
    findings = judge_record(record)
    report = outcome.report = findings.report
    explaining.judge_arrays_without_kl(report, layout, names)
    if findings.unreadable:
        explaining.explain_unreadable(report, layout, findings.unreadable)
    has_own_draws = findings.reading.views.get("q_z", False) is layout.kl_draws_view
    if findings.reading.importance and has_own_draws:
        doubt(report, "The importance weights take their KL from another draw than is decoded.")
    check_declared_terms(report, record, layout)
    judge_noise(report, layout, has_formula=KEY in findings.weights)
    if not record.knows_variance:
        explaining.judge_unused_variance(report, layout.parts, names)
    report.lines += remarks(record, layout)
    warn_of_positive_log_variances(report, record)

    sizes = record.sizes(list(record.bounds)[-1])
    outcome.heading = (
        f"Read as {record.model} with a {record.likelihood} decoder: D = {sizes.features}, Z ="
        f" {sizes.latent}, K = {sizes.classes}, L = {sizes.samples}."
    )
    terms = {term: weight for term, weight in findings.weights.get(KEY, {}).items() if weight}
    outcome.weights = {term: terms[term] for term in terms if term in findings.fitted}
    unshown = [t for t in terms.keys() - findings.fitted if (record.model, t.name) != M2S_CONSTANT]
    # A cross-entropy near log K could pass for that constant.
    lacks_alpha = "labeled" in record.batches and CLASSIFICATION not in terms
    outcome.is_whole = findings.explains_value and not (unshown or lacks_alpha)
    of_weights = [gaussian for array in layout.arrays for gaussian in array.gaussians]
    outcome.draws = [g.draw for g in layout.wiring.gaussians + layout.kl_draws + of_weights]
    outcome.summary = findings.summary


def judge_watched(watched: Watched, module: nn.Module, given: Given) -> Outcome:
    names: dict[Tensor, str] = {p: name for name, p in module.named_parameters()}
    outcome, model = Outcome(), None
    try:
        precision_of(watched)
        if not all(
            tensor.isfinite().all() for tensor in [watched.value, *watched.gradients.values()]
        ):
            fail(
                outcome.report,
                KEY,
                "it or its gradient is NaN or infinite, as from log(0). Use logits.",
            )
            return outcome
        parts = ModelParts(watched)
        if parts.reconstructions:
            outcome.heading = f"Read as {parts.model}."
        layout = Layout(Wiring(parts))
        model = parts.model  # now that every layer is known to play its part
        judge_layout(outcome, layout, names, given)
    except CannotFollow as reason:
        if not explaining.blame_clash(outcome.report, watched.watcher):
            doubt(outcome.report, f"check_torch cannot follow this loss: {reason}.")
    except Mistaken as found:
        fail(outcome.report, KEY, "is not the bound.")
        blame(outcome.report, found.mistake, str(found))
    if model:
        check_model(model, given.model, outcome.report)
    return outcome
