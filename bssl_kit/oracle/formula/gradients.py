"""Judge the result that has gradients: fit its weights, and let its value settle what is left."""

from __future__ import annotations

from dataclasses import replace

from bssl_kit.oracle.differences import agrees
from bssl_kit.oracle.formula import wording
from bssl_kit.oracle.formula.claims import Claim
from bssl_kit.oracle.formula.factors import SAME, Weighting, departures_of, read_weights
from bssl_kit.oracle.formula.fitting import Fit, first_wrong_gradient, fit_gradients
from bssl_kit.oracle.formula.kl_parts import judge_kl_parts
from bssl_kit.oracle.formula.searching import Found, Search
from bssl_kit.oracle.formula.terms import CLASSIFICATION, NETWORK_OF, Reading, Term
from bssl_kit.oracle.formula.values import (
    Findings,
    ask_for_free_weight,
    expected,
    judge_value,
    take,
)
from bssl_kit.oracle.mistakes.kl import kl_path_derivative
from bssl_kit.oracle.mistakes.objective import objective_negated, term_detached
from bssl_kit.oracle.record import WEIGHTS
from bssl_kit.oracle.report import blame, doubt, fail, some

# For each network: where its gradient is taken, and what that should be the gradient of.
EXPECTED_AT = {
    "p_x": (
        "the decoder's output",
        "a Bernoulli or Gaussian log p(x|z), weighted over draws and classes as in a bound",
    ),
    "q_z": ("q(z)'s mean and scale", "the KL from N(0, I), analytic or sampled"),
    "p_y": ("the label network's output", "log p(y|z,x)"),
    "q_y": (
        "q(y|x)",
        "the expected bound, the entropy and the alpha term, with p(y) uniform or as in p_y_probs",
    ),
    WEIGHTS: ("the weights", "the KL from their prior, a Gaussian of scale weight_prior_std"),
}


def is_harmless(reading: Reading) -> bool:
    return all(mistake.harmless for mistake in reading.departures())


def value_is_right(findings: Findings, claim: Claim) -> bool:
    return agrees(claim.value, *expected(findings.reference, claim))


def key_at(findings: Findings, claim: Claim, network: str) -> str:
    """The result's key if its value is wrong too, and otherwise a gradient's."""
    if not findings.record.was_watched and value_is_right(findings, claim):
        return first_wrong_gradient(findings.reference, claim, network)
    return claim.key


def fail_at(findings: Findings, claim: Claim, network: str, text: str) -> None:
    fail(findings.report, key_at(findings, claim, network), text)


def in_the_right_sign(findings: Findings, claim: Claim, fits: list[Fit]) -> tuple[Claim, list[Fit]]:
    """If every weight is negative, say so, and carry on as if the sign had been declared."""
    weights = fits[0].weights
    if len(weights) < 2 or any(weight * claim.weights[t] >= 0 for t, weight in weights.items()):
        return claim, fits
    fail_at(findings, claim, fits[0].network, "has the wrong sign.")
    other = "loss" if findings.record.declared.sign == "elbo" else "elbo"
    blame(findings.report, objective_negated, f"Or declare its sign as {other}.")
    flipped = [replace(fit, weights={t: -w for t, w in fit.weights.items()}) for fit in fits]
    return replace(claim, value=-claim.value, sign=-claim.sign), flipped


def simplest(findings: Findings, claim: Claim, fits: list[Fit]) -> list[Fit]:
    """The fits whose weights are the most natural; of those, any with no wrong form."""
    costs = [read_weights(fit, claim, findings.record).cost for fit in fits]
    fits = [fit for fit, cost in zip(fits, costs, strict=True) if cost <= min(costs) + SAME]
    return [fit for fit in fits if is_harmless(fit.reading)] or fits


def report_unreadable(findings: Findings, claim: Claim, network: str) -> None:
    record, report = findings.record, findings.report
    place, term = EXPECTED_AT[network]
    text = f"The gradient at {place} is not that of {term}, nor of a known mistake in it."
    if record.was_watched:
        findings.unreadable = network
        doubt(report, text)
    elif record.declared.extra is not None:
        doubt(report, f"{text} Take the gradients without your extra term.")
    else:
        if not value_is_right(findings, claim):
            judge_value(findings, claim)
        fail(report, first_wrong_gradient(findings.reference, claim, network), f"differs. {text}")


def settle_silent(
    findings: Findings, silent: list[Term], fit: Fit, weighting: Weighting, found: Found
) -> list[Term]:
    """A term that sends its network no gradient is detached if it counts elsewhere. If it does not,
    it was left out. Returns the detached."""
    detached = []
    for term in silent:
        if term in fit.weights or (found.best and found.best[0].weights[term]):
            detached.append(term)
        else:
            weighting.weights[term] = 0
            weighting.departures += departures_of(term, 0, 0, findings.record)
    return detached


def settle_value(
    findings: Findings,
    claim: Claim,
    fit: Fit,
    weighting: Weighting,
    found: Found,
    unread: list[Term],
) -> None:
    """The gradients are right as far as they go. The value must show the unread terms' weights."""
    record, report = findings.record, findings.report
    if free := tuple(term for term in claim.free if term in unread):
        ask_for_free_weight(findings, replace(claim, free=free), weighting.weights, fit.reading)
    elif found.best:
        take(findings, claim, found)
        findings.say.scale(claim, weighting.scale)
    elif not record.has_every_gradient:
        judge_value(findings, claim)
    else:
        findings.accept(claim, [fit.reading], weighting.weights)
        findings.say.scale(claim, weighting.scale)
        terms = [w * findings.reference.value(t, fit.reading) for t, w in weighting.weights.items()]
        report.lines.append(
            f"It adds {claim.sign * (claim.value - sum(terms)):.6g}, which has no gradient at the"
            " networks' outputs: a constant or a weight decay. That is harmless to training,"
            " but the value is not the bound's."
        )
        if unread:
            titles = some([wording.title(term, record) for term in unread])
            doubt(report, f"This batch cannot show the weight on the {titles}. Try a fresh model.")


def judge_gradients(findings: Findings, claim: Claim, start: Reading) -> None:
    record = findings.record
    claim, fits = in_the_right_sign(
        findings, claim, fit_gradients(findings.reference, claim, start)
    )
    fit, *_ = fits = simplest(findings, claim, fits)
    weighting = read_weights(fit, claim, record)
    findings.fitted |= fit.weights.keys()
    findings.reading = fit.reading
    is_wrong = bool(weighting.departures) or not is_harmless(fit.reading)
    if not fit.fits:
        if is_wrong and fit.weights:
            fail(findings.report, claim.key, "is not the bound.")
            findings.say.fitted(weighting, [fit.reading])
        is_kl, key = fit.network in ("q_z", WEIGHTS), key_at(findings, claim, fit.network)
        if not (is_kl and judge_kl_parts(findings, claim, fit, key)):
            report_unreadable(findings, claim, fit.network)
        return

    unread = [term for term in claim.weights if term not in fit.weights and claim.weights[term]]
    if record.has_every_gradient and "p_y" not in record.views:
        unread = [term for term in unread if term.name != "log_p_y"]  # M2's is a constant
    silent = [term for term in claim.weights if term in fit.silent and claim.weights[term]]
    if CLASSIFICATION in silent and CLASSIFICATION in claim.free:  # then alpha is 0
        weighting.weights[CLASSIFICATION] = 0
        silent.remove(CLASSIFICATION)
        unread.remove(CLASSIFICATION)
    found = Found()
    for way in fits:  # several only where the gradients leave a form open
        if not found.best:
            search = Search(findings.reference, claim, weighting.weights, unread, findings.cleared)
            found = search.run(way.reading)
    findings.explains_value = bool(found.best)

    if not is_wrong and not silent:
        findings.say.forms(fit.reading)
        if fit.reading.importance and kl_path_derivative.name in findings.report.causes:
            doubt(findings.report, "Under importance weights it is biased (Tucker et al., 2019).")
        settle_value(findings, claim, fit, weighting, found, unread)
        return
    detached = settle_silent(findings, silent, fit, weighting, found)
    network = NETWORK_OF.get(silent[0].name, "q_y") if silent else fit.network
    fail_at(findings, claim, network, "is not the bound, or does not have the bound's gradient.")
    findings.accept(claim, [fit.reading], weighting.weights)
    findings.say.fitted(weighting, [way.reading for way in fits])
    findings.say.scale(claim, weighting.scale)
    for term in detached:
        blame(findings.report, term_detached, f"It is the {wording.title(term, record)}.")
