"""check_outputs: judge a user's losses and gradients against their own networks' outputs."""

from dataclasses import replace

import numpy as np

from bssl_kit.archive import Arrays, under
from bssl_kit.oracle.declared import CHOICES
from bssl_kit.oracle.formula.claims import TOTALS, possible_claims
from bssl_kit.oracle.formula.verdict import judge_record
from bssl_kit.oracle.keys import ROWS, require_known
from bssl_kit.oracle.record import Record, of_each
from bssl_kit.oracle.recorded.gradients import Gradients, draw_of
from bssl_kit.oracle.recorded.reading import Tensors, read_record
from bssl_kit.oracle.report import Report, doubt, fail
from bssl_kit.oracle.statistics import check_draws, warn_of_positive_log_variances
from bssl_ref import flatten

ON_TRUST = (
    "Only the arithmetic was judged, not what is inside your networks. Taken on trust: that each"
    " output was computed from its own row, class and z; that the noise is fresh on each call;"
    " and that no gradient is stopped inside or between your networks."
)


def saturated_probabilities(record: Record, tensors: Tensors) -> list[str]:
    """Keys whose probabilities were rounded to 0 or 1 where the data says otherwise."""
    keys = []
    for rows, batch in record.batches.items():
        tensor = tensors.get((rows, "p_x_logits"))
        if tensor and tensor.key.endswith("probs") and np.isin(tensor.recorded, [0, 1]).any():
            logits = batch.outputs["p_x_logits"]
            is_certain = np.abs(logits) > -np.log(np.finfo(np.float32).smallest_subnormal)
            if np.any(is_certain & (batch.x != (logits > 0))):
                keys.append(f"output/{tensor.key}")
    return keys


def missing_parts(file: Arrays, record: Record) -> list[str]:
    """Parts of the declared model that a total must hold, and that were not recorded."""
    if not record.results.keys() & TOTALS:
        return []
    declared, missing = record.declared, []
    has_weight_kl = record.model == "sslapd" or declared.weight_kl_weight
    if has_weight_kl and not record.posterior:
        missing.append("output/weights/")
    for rows in ROWS:
        is_declared = f"data/x_{rows}" in file or (rows == "labeled" and declared.alpha)
        is_in_the_model = (rows, record.model) != ("labeled", "vae")
        if is_declared and is_in_the_model and rows not in record.batches:
            missing.append(f"output/{rows}/")
    return missing


def record_hints(file: Arrays, record: Record, report: Report) -> list[str]:
    """Is it the record that is wrong, and not the code?"""
    hints = []
    for key, a in under("output", file).items():
        if key.endswith("logits") and a.any() and np.all((a >= 0) & (a <= 1)):
            hints.append(
                f"output/{key} lies within [0, 1]. If these are probabilities, name them _probs,"
                " and see that your loss does not take them for logits."
            )
    if report.verdict == "fail" and record.declared.stacking:
        (other,) = set(CHOICES["setting/stacking"]) - {record.declared.stacking}
        restacked, _, _ = read_record(file | {"setting/stacking": np.array(other)})
        if judge_record(restacked).report.verdict != "fail":
            hints.append(f"The values would match if setting/stacking were {other}.")
    return hints


def judge_draws(report: Report, record: Record, flow_is_right: bool) -> None:
    for rows, batch in record.batches.items():
        z, mean, log_var = (batch.outputs[name] for name in ("z", "q_z_mean", "q_z_log_var"))
        check_draws(report, f"output/{rows}/z", z, mean, log_var, must_separate=not flow_is_right)
    if of_each(record.posterior, "draw"):
        names = "draw", "mean", "log_var"
        draw, mean, log_var = (flatten(of_each(record.posterior, name)) for name in names)
        check_draws(report, "output/weights/.../draw", draw, mean, log_var, of_weights=True)
    warn_of_positive_log_variances(report, record)


@np.errstate(all="ignore")
def judge_outputs(file: Arrays) -> Report:
    record, tensors, positions = read_record(file)
    require_known(record.results, possible_claims(record))
    broken = [f"grad/{key}" for key, a in under("grad", file).items() if not np.isfinite(a).all()]
    sound = {key: a for key, a in file.items() if not (broken and key.startswith("grad/"))}
    gradients = Gradients(sound, record, tensors, positions)
    record = replace(record, views=gradients.views(), has_every_gradient=gradients.cover_all())

    draft = judge_record(record)
    report = draft.report
    if saturated := saturated_probabilities(record, tensors):
        report = Report()
        text = "holds probabilities that were rounded to 0 or 1. Record the logits, as p_x_logits."
        doubt(report, f"{saturated[0]} {text}")
    if missing := missing_parts(file, record):
        if report.verdict == "fail" and not report.causes:
            report = Report(lines=report.lines)
        doubt(report, f"The declared model has more than was recorded: add {', '.join(missing)}.")
    for key in broken:
        fail(report, key, "holds NaN or infinity, as from log(0) or an overflow.")
    for place, gradient in gradients.given.items():
        draw = draw_of(place)[0]
        if place[1] == "z" and gradients.has_flow(place) and not gradient.any():
            fail(report, f"grad/{place[0]}/z", "is zero, although z is decoded.", "z_detached")
        if gradients.has_flow(place) and draw not in gradients.given and place == draw_of(place)[1]:
            key = f"grad/{'/'.join(draw)}"
            doubt(report, f"Supply {key}. If the draw has no gradient, it is not reparameterised.")

    flows = [p for p in gradients.usable() if p[1] == "q_z_log_var" and gradients.has_flow(p)]
    judge_draws(report, record, flow_is_right=len(flows) == len(record.batches))
    report.lines += record_hints(file, record, report) + draft.summary
    if record.differentiated:
        report.gradients = gradients.of_reference(draft)
    if not under("grad", file):
        report.lines.append("No gradient was supplied, so a detached tensor would not show.")
    report.lines.insert(0, f"Read as {record.model}, as declared.")
    if report.verdict == "pass":
        report.lines.insert(0, ON_TRUST)
    return report
