"""Judge each of a record's results in order, and finish the report."""

from dataclasses import replace

import numpy as np

from bssl_kit.oracle.formula import wording
from bssl_kit.oracle.formula.claims import TOTALS, Claim, claims_of
from bssl_kit.oracle.formula.gradients import judge_gradients
from bssl_kit.oracle.formula.terms import WEIGHT_KL, Guess, ReferenceTerms, Term
from bssl_kit.oracle.formula.values import DraftReport, is_right, judge_value
from bssl_kit.oracle.mistakes.entry import named
from bssl_kit.oracle.record import Record
from bssl_kit.oracle.report import blame, doubt, fail, some

COLLAPSED = 1e-3  # nats: below this mean KL, no weight or form of it can be told from another
ONCE = 0.02  # how near 1 the count of the weight KL must be
BARE_SQUARES = 0.5  # the variance under which -log p(x|z) is the sum of the squared errors


def judge_claim(draft: DraftReport, claim: Claim, start: Guess) -> None:
    record, report = draft.record, draft.report
    has_failed, n_lines, causes = report.verdict == "fail", len(report.lines), list(report.causes)
    is_number = claim.value.shape == () and np.isfinite(claim.value)
    if claim.key == record.differentiated and record.views and is_number:
        judge_gradients(draft, claim, start)
        return
    judge_value(draft, claim)
    if has_failed:  # this result is built on the one that failed, and would only repeat the news
        differs = any(line.startswith(f"{claim.key}: ") for line in report.lines[n_lines:])
        report.lines[n_lines:] = [f"{claim.key} differs too."] if differs else []
        report.causes[:] = causes


def doubt_what_cannot_show(draft: DraftReport, terms: list[Term]) -> None:
    report = draft.report
    for term in terms:
        if term.name == "kl_z" and draft.reference.value(term, Guess()) < COLLAPSED:
            text = f"The posterior has collapsed: q(z) is the prior on the {term.rows} rows"
            doubt(report, f"{text}, so no mistake in the KL or the draw would show.")
    hidden = [
        rival.mistake.name
        for rival in draft.rivals
        if not rival.places <= draft.cleared and set(rival.terms) - draft.fit.weights.keys()
    ]
    if hidden and report.verdict != "fail":
        text = "The values match, but so would these mistakes, which another batch may rule out:"
        doubt(report, f"{text} {some(list(dict.fromkeys(hidden)))}.")


def judge_weight_kl_count(draft: DraftReport) -> None:
    """Labeled rows are often made to count more, so the data set's size is taken in three ways:
    its unlabeled rows; all its rows; and all of them, shared between the two batches' bounds."""
    record, weights = draft.record, draft.weights.get(TOTALS[0], {})
    if not record.was_watched or weights.get(WEIGHT_KL, 0) <= 0:
        return
    bounds = wording.bound_weights(weights, record)
    if not bounds or not (n_rows := record.declared.total(rows := list(bounds)[-1])):
        return
    n_all = (record.declared.n_labeled or 0) + (record.declared.n_unlabeled or 0)
    sizes = np.array([n_rows / bounds[rows], n_all / bounds[rows], n_all / sum(bounds.values())])
    counts = weights[WEIGHT_KL] * sizes
    if np.all(np.abs(counts - 1) > ONCE):
        text, detail = "does not count the weight KL once.", f"It counts {counts[0]:.4g} times."
        fail(draft.report, TOTALS[0], text, "weight_kl_miscounted", detail)


def describe(draft: DraftReport, terms: list[Term]) -> None:
    record, report = draft.record, draft.report
    if draft.kl_forms:
        draft.summary.append(f"The form of the KL: {' and '.join(sorted(draft.kl_forms))} matched.")
        if record.declared.kl and record.declared.kl not in draft.kl_forms:
            blame(report, "kl_other_form")
    draft.summary += wording.forms_used(draft.guess, record)
    if terms:
        draft.summary += wording.term_table(draft.reference, terms, draft.guess)
    totals = [draft.weights[key] for key in TOTALS if key in draft.weights]
    if totals:
        draft.summary += wording.data_set_hints(totals[0], record)


def judge_from(reference: ReferenceTerms, start: Guess) -> DraftReport:
    draft, claims = DraftReport(reference), claims_of(reference.record)
    for claim in claims:
        judge_claim(draft, claim, start)
    terms = dict.fromkeys(term for claim in claims for term in claim.weights)
    shown = [term for term in terms if term.name in wording.DEFINITIONS]
    doubt_what_cannot_show(draft, shown)
    judge_weight_kl_count(draft)
    describe(draft, shown)
    return draft


def judge_views(record: Record) -> DraftReport:
    """If the plain reading does not explain the value, start again from another prior or draw."""
    reference = ReferenceTerms(record)
    draft = judge_from(reference, Guess())
    if std := draft.other_prior_std:
        other = judge_from(reference, Guess(prior_std=std))
        if other.explains_value:
            text = f"Its KL is from a prior whose standard deviation is {std:.4g}."
            doubt(other.report, f"{text} If you mean that prior, check the model with N(0, I).")
            return other
    elif draft.report.verdict == "fail" or draft.explains_value:
        return draft
    for view in record.views.get("q_z", [])[1:]:
        if view.mistake is named("noise_rescaled") or (
            draft.report.verdict != "pass" and record.has_several_draws
        ):
            other = judge_from(reference, Guess().with_view("q_z", view))
            if other.explains_value and other.guess.views.get("q_z") is view:
                return other
    return draft


def has_right_value(draft: DraftReport) -> bool:
    return all(is_right(draft, claim) for claim in claims_of(draft.record))


def implied_variance(draft: DraftReport) -> float | None:
    """The decoder's variance under which the gradients' weights are a true bound's."""
    record = draft.record
    weights, beta = draft.weights.get(str(record.differentiated)), record.declared.kl_z_weight
    for rows in record.bounds:
        squares, kl = Term(rows, "log_p_x"), Term(rows, "kl_z")
        if weights and beta and draft.fit.weights.keys() >= {squares, kl}:
            return weights[kl] / beta / weights[squares]
    return None


def with_variance(record: Record, variance: float) -> Record:
    batches = dict(record.batches)
    for rows, batch in record.bounds.items():
        log_var = np.full(batch.outputs["p_x_mean"].shape, np.log(variance))
        batches[rows] = replace(batch, outputs=batch.outputs | {"p_x_log_var": log_var})
    return replace(record, batches=batches, knows_variance=True)


def judge_with_any_variance(record: Record) -> DraftReport:
    draft = judge_views(record)
    report = draft.report
    if record.knows_variance or report.verdict == "fail":
        return draft
    variance = implied_variance(draft)
    if variance is None:
        if draft.fit.fits:
            doubt(report, "If the decoder is Gaussian, declare its variance as p_x_var.")
        return draft
    # A whole Gaussian density has its variance in its normaliser too, which settles it.
    whole = judge_views(with_variance(record, variance))
    if whole.explains_value and not whole.drops_normaliser:
        text = f"The decoder's variance is {variance:.4g}: its weight and its normaliser agree."
        whole.report.lines.append(text)
        return whole
    beta = record.declared.kl_z_weight
    text = f"With a beta of {beta:g}, these weights imply a variance of {variance:.4g} for p(x|z)."
    doubt(report, f"A squared error cannot tell beta from its variance: declare p_x_var. {text}")
    causes = judge_views(with_variance(record, BARE_SQUARES)).report.causes
    if reductions := [name for name in causes if name.endswith(("_mean", "_over_rows"))]:
        text = f"If you mean {BARE_SQUARES}, that of plain squares, these give its weights:"
        report.lines.append(f"{text} {some(reductions)}.")
    return draft


def judge_record(record: Record) -> DraftReport:
    """The draft, whose report lacks only the verdict on the draws, and the summary."""
    draft, declared = judge_with_any_variance(record), record.declared
    if draft.report.verdict != "pass" and declared.reduction == "sum" and declared.alpha:
        as_printed = judge_with_any_variance(replace(record, has_alpha_on_mean=True))
        as_printed.report.lines.append("Alpha multiplies a mean, as in the paper's Eq. 9.")
        return draft if as_printed.report.verdict == "fail" else as_printed
    return draft
