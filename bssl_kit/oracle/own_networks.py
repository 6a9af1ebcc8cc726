"""Judge a user's losses against the outputs of their own networks."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from bssl_kit.archive import Arrays, under
from bssl_kit.oracle import outputs
from bssl_kit.oracle.compare import Run, agrees, compare, precision_of, reproduced_by, some
from bssl_kit.oracle.keys import require_known
from bssl_kit.oracle.mistakes import MISTAKES
from bssl_kit.oracle.outputs import setting
from bssl_kit.oracle.patching import patched
from bssl_kit.oracle.report import Report, doubt
from bssl_kit.oracle.statistics import check_draws
from bssl_ref import require


def runner(file: Arrays) -> Run:
    return lambda patch, keys: patched(outputs, patch).evaluate_outputs(file, keys)


def require_enough(file: Arrays, got: Arrays) -> None:
    """Refuse a loss whose ingredients were not all recorded or declared."""
    require(got, "there is no loss/ or value/ key to check")
    for key in got:
        if key.startswith("grad/"):
            source = key.replace("grad/", "output/")
            require(source in file, f"{key} needs {source}")
            require(outputs.differentiated(file), f"{key} needs the loss/ that it is a gradient of")
            require(got[key].shape == file[source].shape, f"{key} must be shaped like {source}")
    weighted = bool(under("output/weights", file))
    for key in got.keys() & {"loss/total", "value/objective"}:
        for rows in (r for r in outputs.ROWS if under(f"output/{r}", file)):
            setting(file, f"n_{rows}", None if key == "value/objective" else 0)
        if weighted and key == "loss/total":
            setting(file, "weight_kl_weight")
    classified = (
        "loss/classification" in got or setting(file, "alpha", 0) and "data/x_labeled" in file
    )
    q_y = any(key.startswith("output/labeled/q_y") for key in file)
    require(q_y or not classified, "log q(y|x) needs output/labeled/q_y_logits or q_y_probs")
    for part in "labeled", "unlabeled", "weight_kl":
        source = "output/" + part.replace("weight_kl", "weights")
        require(f"loss/{part}" not in got or under(source, file), f"loss/{part} needs {source}/...")


def weights_in_eq_9(file: Arrays, alpha: float) -> list[str]:
    """What the declared weights amount to for the whole data set."""
    lines, labeled_weight = [], setting(file, "labeled_weight", 1)
    if labeled_weight and "data/x_labeled" in file:
        lines.append(
            f"Effective alpha: {alpha / labeled_weight:.4g} x n_labeled, relative to the labeled"
            " bounds (the paper has 0.1 x n_labeled)."
        )
    if all(f"setting/n_{rows}" in file and f"data/x_{rows}" in file for rows in outputs.ROWS):
        n_l, n_u = (len(file[f"data/x_{rows}"]) for rows in outputs.ROWS)
        summed = setting(file, "reduction") == "sum"
        scale = setting(file, "n_unlabeled") / (n_u if summed else 1)
        mass = scale * (n_l if summed else 1)
        lines.append(
            f"For the whole data set: alpha = {alpha * mass:.4g}, and each labeled row counts"
            f" {labeled_weight * mass / setting(file, 'n_labeled'):.4g} times."
        )
        if under("output/weights", file):
            times = scale * setting(file, "weight_kl_weight")
            lines.append(f"The weight KL counts {times:.4g} times; Eq. 16 counts it once.")
    return lines


def hidden_mistakes(file: Arrays, got: Arrays, allowed: Arrays) -> list[str]:
    """Known mistakes that the supplied values would show on most batches, but not on this one."""
    rng, generic = np.random.default_rng(0), dict(file)
    for key, a in under("output", file).items():
        prior = "p_y" in key and file["model"] == "m2"
        fixed_scale = "p_x" in key and key.endswith(("var", "std")) and np.ptp(a) == 0
        if not (prior or fixed_scale):  # those are the same on every batch
            generic[f"output/{key}"] = rng.uniform(0.1, 0.9, a.shape)  # valid in every convention
    baseline = outputs.evaluate_outputs(generic, got)
    exact = {key: 1e-10 * (1 + abs(baseline[key])) for key in got}
    values = {key: a for key, a in got.items() if not key.startswith("grad/")}
    return [
        m.name
        for m in MISTAKES
        if m.kind == "Mistake"
        and reproduced_by(m, runner(file), values, allowed) == set(values)  # the cheap part first
        and reproduced_by(m, runner(file), got, allowed) == set(got)
        and reproduced_by(m, runner(generic), {k: baseline[k] for k in got}, exact) != set(got)
    ]


def judge_assembly(file: Arrays) -> Report:
    """The verdict on the losses, under the form of the KL that `file` declares."""
    report = Report()
    got = {key: a for key, a in file.items() if key.startswith(("value/", "loss/", "grad/"))}
    require_enough(file, got)
    precision = precision_of(got | under("output", file))
    expected = outputs.evaluate_outputs(file, got)
    require_known(got, expected)
    got = outputs.comparable(file, got)
    for key, a in got.items():
        if "/log_p_" in key and (1, *a.shape) == expected[key].shape:
            got[key] = a[None]  # with one draw, L may be left out
    if outputs.differentiated(file):
        report.gradients = outputs.gradients(file, outputs.tensors_of(file), through_z=False)
    if setting(file, "gradients", "total") == "total":
        for rows in outputs.ROWS:
            got.pop(f"grad/{rows}/z", None)  # it passed through the user's decoder
            if f"grad/{rows}/z" not in file and any(f"grad/{rows}/q_z" in key for key in got):
                doubt(
                    report,
                    f"Supply grad/{rows}/z. If z has no gradient, it is not reparameterised.",
                )
                got = {key: a for key, a in got.items() if f"grad/{rows}/q_z" not in key}

    total = next((key for key in ("loss/total", "value/objective") if key in got), None)
    implied = ""
    if total and got[total].ndim == 0 and any("output/labeled/q_y" in key for key in file):
        at_0, at_1 = (
            outputs.assemble(file | {"setting/alpha": np.array(a)}, outputs.tensors_of(file))[total]
            for a in (0.0, 1.0)
        )
        alpha = (got[total] - at_0) / (at_1 - at_0)
        implied = f"If all else is right, {total} implies alpha = {alpha:.5g}."
        if "setting/alpha" not in file:
            doubt(
                report, f"{implied} A fitted alpha would hide any mistake: declare setting/alpha."
            )
            got = {k: a for k, a in got.items() if k != total and not k.startswith("grad/")}
    if got:
        allowed = compare(report, got, expected, runner(file), precision)
        if report.verdict == "pass" and (hidden := hidden_mistakes(file, got, allowed)):
            doubt(
                report,
                f"The values match, but so would these mistakes on this batch: {some(hidden)}. Try"
                " a batch after some training, float64, or supply per-row values or gradients.",
            )
    if implied and alpha > 0 and report.first_difference == total and not report.causes:
        report.lines.append(implied)
    if "loss/total" in got and "setting/alpha" in file:
        report.lines += weights_in_eq_9(file, setting(file, "alpha"))
    elif "value/objective" in got:
        report.lines.append(f"Effective alpha: {setting(file, 'alpha', 0):.4g}, as declared.")
    return report


def misdeclared(file: Arrays, forms: list[str]) -> Iterator[str]:
    """Hints for a failure: is it the record that is wrong, and not the code?"""
    for key in file.keys() & {"setting/sign", "setting/reduction", "setting/stacking"}:
        (other,) = set(outputs.CHOICES[key]) - {str(file[key])}
        changed = [file | {key: np.array(other), "setting/kl": np.array(form)} for form in forms]
        if any(all_agree(trial) for trial in changed):
            yield f"The values would match if {key} were {other}. Is it declared as you meant?"
    for key, a in under("output", file).items():
        if key.endswith("logits") and np.all((a >= 0) & (a <= 1)):
            yield f"output/{key} lies within [0, 1]. If these are probabilities, name them _probs."


def all_agree(file: Arrays) -> bool:
    got = {key: a for key, a in file.items() if key.startswith(("value/", "loss/"))}
    expected = outputs.evaluate_outputs(file, got)
    return all(agrees(got[k], expected[k], 1e-5 * (1 + abs(expected[k]))) for k in got)


@np.errstate(all="ignore")
def judge_outputs(file: Arrays) -> Report:
    require(not under("param", file), "this is a case or a saved model; give CASE, then RESULTS")
    outputs.validate(file)
    forms = [setting(file, "kl")] if "setting/kl" in file else ["analytic", "sampled"]
    reports = {form: judge_assembly(file | {"setting/kl": np.array(form)}) for form in forms}

    def merit(form: str) -> tuple[bool, bool, bool]:
        r = reports[form]
        named = bool(set(r.causes) - {"kl_other_form"})
        return r.verdict != "fail", named, not str(r.first_difference).endswith("kl_z")

    form = max(forms, key=merit)
    report = reports[form]
    if len(forms) > 1:
        same = [f for f in forms if (reports[f].first_difference or "grad/").startswith("grad/")]
        matched = " and ".join(same) or "neither"
        report.lines.append(f"Tried both forms of the KL: {matched} matched. Shown: {form}.")
    if str(report.first_difference).startswith(("value/", "loss/")):
        report.lines += misdeclared(file, forms)
    if not under("grad", file):
        report.lines.append("No gradient was supplied, so a detached tensor would not show.")
    tensors = outputs.tensors_of(file)
    for rows in (r for r in outputs.ROWS if under(r, tensors)):
        out = outputs.arranged(file, tensors, rows)[0]
        z, log_var = out["z"], out["q_z_log_var"]
        class_axis = 1 if z.ndim == 4 else None
        check_draws(report, f"output/{rows}/z", z, out["q_z_mean"], log_var, class_axis)
        if np.all(log_var > 0):
            report.lines.append(
                f"Warning: every {rows} log-variance is positive. Is a softplus or ReLU on it?"
            )
    report.lines.append("This covers how the loss is assembled, not what is inside your networks.")
    return report
