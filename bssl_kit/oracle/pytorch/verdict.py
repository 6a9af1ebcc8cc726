"""The verdict on one watched call: its links, its formula and its noise."""

from dataclasses import dataclass, field, replace

import torch

from bssl_kit.oracle.formula.fitting import GradientFit
from bssl_kit.oracle.formula.terms import CLASSIFICATION, Term
from bssl_kit.oracle.formula.verdict import has_right_value, judge_record
from bssl_kit.oracle.mistakes.entry import WITH_LABEL_NETWORK
from bssl_kit.oracle.pytorch import KEY, CannotFollow, Mistaken, accounting, explaining
from bssl_kit.oracle.pytorch.arguments import Given
from bssl_kit.oracle.pytorch.calling import Watched
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.locating import ModelParts
from bssl_kit.oracle.pytorch.marks import Draw
from bssl_kit.oracle.pytorch.noise import judge_noise
from bssl_kit.oracle.pytorch.tagging import SUMMARY, only
from bssl_kit.oracle.pytorch.views import Networks
from bssl_kit.oracle.pytorch.wiring import Wiring
from bssl_kit.oracle.record import WEIGHTS, Record
from bssl_kit.oracle.report import Report, blame, doubt, fail
from bssl_kit.oracle.statistics import warn_of_positive_log_variances
from bssl_ref import require


@dataclass
class CallReport:
    report: Report = field(default_factory=Report)
    heading: list[str] = field(default_factory=list)  # the model that was read, if one was
    summary: list[str] = field(default_factory=list)  # the report's last lines
    fit: GradientFit = field(default_factory=GradientFit)
    draws: list[Draw] = field(default_factory=list)  # whose noise must be fresh
    is_finite: bool = True
    has_formula: bool = False
    has_every_term: bool = False  # in its gradient, so nothing of the bound was detached
    is_an_estimator: bool = False  # a known one, whose gradient is rightly not its value's
    may_stop_gradients: bool = False  # it may be a model or an estimator that we do not know

    @property
    def needs_measuring(self) -> bool:
        """A term that seems left out may only be detached."""
        if self.report.verdict == "fail":
            return all(cause.endswith("_dropped") for cause in self.report.causes)
        return self.report.verdict == "pass" or not self.may_stop_gradients


def check_model(read: str, declared: str | None, report: Report) -> None:
    if declared in (None, read):
        return
    fail(report, KEY, f"is not that of {declared}, which was declared.")
    if declared in WITH_LABEL_NETWORK and read == "m2":
        blame(report, "log_p_y_dropped")
    elif (declared, read) == ("sslapd", "sslpe"):
        blame(report, "weight_noise_left_out")
    blame(report, "model_differs")


def check_declared_terms(report: Report, record: Record, networks: Networks) -> None:
    """A term whose weight is declared must be there."""
    declared, has_labeled = record.declared, "labeled" in record.batches
    is_absent = {
        "alpha": has_labeled and "labeled" not in networks.wiring.q_y_places,
        "labeled_weight": has_labeled and "labeled" not in record.bounds,
        "weight_kl_weight": not networks.arrays,
    }
    for name in is_absent:
        if is_absent[name] and getattr(declared, name):
            cause = "alpha_dropped" if name == "alpha" else "model_differs"
            fail(report, KEY, f"lacks the term that {name} is declared for.", cause)


def precision_of(watched: Watched) -> str:
    dtypes = {watched.value.dtype, *(gradient.dtype for gradient in watched.gradients.values())}
    require(dtypes <= {torch.float32, torch.float64}, "half precision is too coarse; use float32")
    return "float32" if torch.float32 in dtypes else "float64"


def record_of(networks: Networks, given: Given, decay: float) -> Record:
    parts = networks.parts
    learns_variance = any("p_x_log_var" in a for a in networks.views["p_x"][0].outputs().values())
    has_variance = learns_variance or given.decoder_log_var is not None
    return Record(
        model=parts.model,
        precision=precision_of(parts.watched),
        declared=replace(given.declared, extra=decay),
        batches=networks.batches(given.decoder_log_var, given.class_prior),
        results={KEY: as_numpy(parts.watched.value)},
        posterior=networks.outputs(WEIGHTS),
        differentiated=KEY,
        views=networks.views,
        has_every_gradient=True,
        knows_variance=has_variance or not parts.reconstructions[0].is_gaussian,
        was_watched=True,
    )


def remarks(record: Record, networks: Networks) -> list[str]:
    """What is harmless, or absent by choice."""
    lines, parts = [], networks.parts
    if record.declared.extra:
        lines.append(f"It adds a weight decay of {record.declared.extra:.6g}, which is harmless.")
    if paddings := sorted(parts.watcher.paddings):
        sizes = " and ".join(f"{padding:.2g}" for padding in paddings)
        lines.append(f"It pads or clamps by {sizes} before a log, which is harmless.")
    if any(only(parts.watcher.tags.read(one.compared), SUMMARY) for one in parts.reconstructions):
        lines.append("The decoder is also told each row's sum, so the bound is conditional on it.")
    if "labeled" in record.batches and "labeled" not in networks.wiring.q_y_places:
        lines.append("No label reaches q(y|x) directly: alpha is 0 in this loss.")
    if "labeled" in record.batches and "labeled" not in record.bounds:
        lines.append("The labeled bound is absent: the labeled rows only train q(y|x).")
    return lines


def judge_networks(call: CallReport, networks: Networks, given: Given) -> None:
    record = record_of(networks, given, accounting.weight_decay(networks))
    draft = judge_record(record)
    explaining.judge_bypass(draft, networks)
    report = draft.report
    accounting.judge_arrays_without_kl(report, networks)
    if draft.is_unreadable:
        explaining.explain_unreadable(draft, networks)
    has_own_draws = draft.guess.views.get("q_z", False) is networks.kl_draws_view
    if draft.guess.importance and has_own_draws:
        doubt(report, "The importance weights take their KL from another draw than is decoded.")
    check_declared_terms(report, record, networks)
    judge_noise(draft, networks)
    accounting.account_for_every_number(report, networks, record.knows_variance)
    report.lines += remarks(record, networks)
    warn_of_positive_log_variances(report, record)

    sizes = record.sizes(list(record.bounds)[-1])
    is_decoder_read = draft.fit.fits or draft.fit.network != "p_x"
    decoder = f" with a {record.likelihood} decoder" if is_decoder_read else ""
    call.heading = [
        f"Read as {record.model}{decoder}: D = {sizes.features}, Z = {sizes.latent}, K ="
        f" {sizes.classes}, L = {sizes.samples}."
    ]
    call.report, call.fit, call.has_formula = report, draft.fit, KEY in draft.weights
    optional = {CLASSIFICATION, Term("labeled", "log_p_x")} if "labeled" in record.batches else ()
    call.has_every_term = report.verdict == "pass" and draft.fit.weights.keys() >= set(optional)
    is_by_design = "kl_path_derivative" in report.causes or draft.guess.is_surrogate
    call.is_an_estimator = is_by_design and draft.explains_value
    has_unknown_weights = not is_decoder_read or (draft.guess.importance and not draft.fit.fits)
    may_be_surrogate = bool(record.has_several_draws and has_unknown_weights)
    may_be_surrogate &= not networks.parts.watched.has_a_source_without_gradient
    call.may_stop_gradients = is_by_design or (may_be_surrogate and not has_right_value(draft))
    call.draws = [gaussian.draw for gaussian in networks.gaussians]
    call.summary = draft.summary


def judge_watched(watched: Watched, given: Given) -> CallReport:
    call, model = CallReport(), None
    precision_of(watched)
    if not all(tensor.isfinite().all() for tensor in [watched.value, *watched.gradients.values()]):
        fail(call.report, KEY, "it or its gradient is NaN or infinite.")
        return replace(call, is_finite=False)
    try:
        networks = Networks(Wiring(ModelParts(watched)))
        model = networks.parts.model  # now that every layer is known to play its part
        judge_networks(call, networks, given)
    except CannotFollow as reason:
        call.may_stop_gradients = not watched.has_a_source_without_gradient
        if not explaining.blame_clash(call.report, watched):
            doubt(call.report, str(reason))
    except Mistaken as found:
        text = "is not the bound." if found.cause else f"is not the bound. {found}"
        fail(call.report, KEY, text, found.cause or "", str(found))
    if model:
        check_model(model, given.model, call.report)
    return call
