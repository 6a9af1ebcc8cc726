"""Judge each of a record's results in order, and finish the report."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bssl_kit.oracle.formula import wording
from bssl_kit.oracle.formula.claims import TOTALS, Claim, claims_of
from bssl_kit.oracle.formula.gradients import judge_gradients
from bssl_kit.oracle.formula.terms import WEIGHT_KL, Reading, ReferenceTerms, Term
from bssl_kit.oracle.formula.values import Findings, judge_value
from bssl_kit.oracle.mistakes.draws import noise_rescaled
from bssl_kit.oracle.mistakes.kl import kl_other_form
from bssl_kit.oracle.mistakes.weights import weight_kl_miscounted
from bssl_kit.oracle.record import Record
from bssl_kit.oracle.report import blame, doubt, fail, some

COLLAPSED = 1e-3  # nats: below this mean KL, no weight or form of it can be told from another
ONCE = 0.02  # how near 1 the count of the weight KL must be


def judge_claim(findings: Findings, claim: Claim, start: Reading) -> None:
    record, report = findings.record, findings.report
    has_failed, n_lines, causes = report.verdict == "fail", len(report.lines), list(report.causes)
    is_number = claim.value.shape == () and np.isfinite(claim.value)
    if claim.key == record.differentiated and record.views and is_number:
        judge_gradients(findings, claim, start)
        return
    judge_value(findings, claim)
    if has_failed:  # this result is built on the one that failed, and would only repeat the news
        differs = any(line.startswith(f"{claim.key}: ") for line in report.lines[n_lines:])
        report.lines[n_lines:] = [f"{claim.key} differs too."] if differs else []
        report.causes[:] = causes


def doubt_what_cannot_show(findings: Findings, terms: list[Term]) -> None:
    report = findings.report
    for term in terms:
        if term.name == "kl_z" and findings.reference.value(term, Reading()) < COLLAPSED:
            doubt(
                report,
                f"The posterior has collapsed: q(z) is the prior on the {term.rows} rows, so no"
                " mistake in the KL or the draw would show. Check an earlier or a fresh model.",
            )
    hidden = [
        rival.mistake.name
        for rival in findings.rivals
        if not rival.places <= findings.cleared and not findings.fitted.issuperset(rival.terms)
    ]
    if hidden and report.verdict != "fail":
        more = "" if findings.record.was_watched else " Or supply per-row values or gradients."
        doubt(
            report,
            "The values match, but so would these mistakes on this batch:"
            f" {some(list(dict.fromkeys(hidden)))}. Try another batch or stage of training, or"
            f" float64.{more}",
        )


def judge_weight_kl_count(findings: Findings) -> None:
    """Labeled rows are often made to count more, so the data set's size is taken in three ways:
    its unlabeled rows; all its rows; and all of them, shared between the two batches' bounds."""
    record, weights = findings.record, findings.weights.get(TOTALS[0], {})
    if not record.was_watched or weights.get(WEIGHT_KL, 0) <= 0:
        return
    bounds = wording.bound_weights(weights, record)
    if not bounds or not (n_rows := record.declared.total(rows := list(bounds)[-1])):
        return
    n_all = (record.declared.n_labeled or 0) + (record.declared.n_unlabeled or 0)
    sizes = np.array([n_rows / bounds[rows], n_all / bounds[rows], n_all / sum(bounds.values())])
    counts = weights[WEIGHT_KL] * sizes
    if np.all(np.abs(counts - 1) > ONCE):
        fail(findings.report, TOTALS[0], "does not count the weight KL once.")
        blame(findings.report, weight_kl_miscounted, f"It counts {counts[0]:.4g} times.")


def describe(findings: Findings, terms: list[Term]) -> None:
    record, report = findings.record, findings.report
    if findings.kl_forms:
        findings.summary.append(
            f"The form of the KL: {' and '.join(sorted(findings.kl_forms))} matched."
        )
        if record.declared.kl and record.declared.kl not in findings.kl_forms:
            blame(report, kl_other_form)
    findings.summary += wording.forms_used(findings.reading, record)
    if terms:
        findings.summary += wording.term_table(findings.reference, terms, findings.reading)
    totals = [findings.weights[key] for key in TOTALS if key in findings.weights]
    if totals:
        findings.summary += wording.data_set_hints(totals[0], record)


def judge_from(reference: ReferenceTerms, start: Reading) -> Findings:
    findings, claims = Findings(reference), claims_of(reference.record)
    for claim in claims:
        judge_claim(findings, claim, start)
    terms = dict.fromkeys(term for claim in claims for term in claim.weights)
    shown = [term for term in terms if term.name in wording.DEFINITIONS]
    doubt_what_cannot_show(findings, shown)
    judge_weight_kl_count(findings)
    describe(findings, shown)
    return findings


def judge_views(record: Record) -> Findings:
    """Rescaled noise can have a true bound's gradient, and show only in the value. And under
    importance weights, a wrong draw shows at the decoder before its own view is tried."""
    reference = ReferenceTerms(record)
    findings = judge_from(reference, Reading())
    if findings.report.verdict == "fail" or findings.explains_value:
        return findings
    for view in record.views.get("q_z", [])[1:]:
        if view.mistake is noise_rescaled or (
            findings.report.verdict != "pass" and record.has_several_draws
        ):
            other = judge_from(reference, Reading().with_view("q_z", view))
            if other.explains_value and other.reading.views.get("q_z") is view:
                return other
    return findings


def implied_variance(findings: Findings) -> float | None:
    """The decoder's variance under which the gradients' weights are a true bound's."""
    record = findings.record
    weights, beta = findings.weights.get(str(record.differentiated)), record.declared.kl_z_weight
    for rows in record.bounds:
        squares, kl = Term(rows, "log_p_x"), Term(rows, "kl_z")
        if weights and beta and findings.fitted >= {squares, kl}:
            return weights[kl] / beta / weights[squares]
    return None


def with_variance(record: Record, variance: float) -> Record:
    batches = dict(record.batches)
    for rows, batch in record.bounds.items():
        log_var = np.full(batch.outputs["p_x_mean"].shape, np.log(variance))
        batches[rows] = replace(batch, outputs=batch.outputs | {"p_x_log_var": log_var})
    return replace(record, batches=batches, knows_variance=True)


def judge_record(record: Record) -> Findings:
    """The findings, whose report lacks only the verdict on the draws, and the summary."""
    findings = judge_views(record)
    report = findings.report
    if record.knows_variance or report.verdict == "fail":
        return findings
    variance = implied_variance(findings)
    if variance is None:
        doubt(report, "If the decoder is Gaussian, declare its variance as p_x_var.")
        return findings
    # A whole Gaussian density has its variance in its normaliser too, which settles it.
    whole = judge_views(with_variance(record, variance))
    if whole.explains_value and not whole.drops_normaliser:
        text = f"The decoder's variance is {variance:.4g}: its weight and its normaliser agree."
        whole.report.lines.append(text)
        return whole
    doubt(
        report,
        "A squared error cannot tell beta from the decoder's variance. With a beta of"
        f" {record.declared.kl_z_weight:g}, these weights imply a variance of {variance:.4g} (a"
        f" standard deviation of {np.sqrt(variance):.4g}). Declare the variance that you mean, as"
        " p_x_var.",
    )
    return findings
