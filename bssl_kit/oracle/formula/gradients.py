"""Judge the result that has gradients: fit its weights, and let its value settle what is left."""

from dataclasses import replace

from bssl_kit.oracle.differences import agrees
from bssl_kit.oracle.formula import values, wording
from bssl_kit.oracle.formula.claims import Claim
from bssl_kit.oracle.formula.factors import SAME, Weighting, departures_of, read_weights
from bssl_kit.oracle.formula.fitting import GradientFit, first_wrong_gradient, fit_gradients
from bssl_kit.oracle.formula.kl_parts import judge_kl_parts
from bssl_kit.oracle.formula.searching import Search, ValueMatches
from bssl_kit.oracle.formula.terms import CLASSIFICATION, NETWORK_OF, Guess, Term
from bssl_kit.oracle.formula.values import DraftReport
from bssl_kit.oracle.record import WEIGHTS
from bssl_kit.oracle.report import blame, doubt, fail, some

# For each network: where its gradient is taken, and what that should be the gradient of.
EXPECTED_AT = {
    "p_x": ("the decoder's output", "a Bernoulli or Gaussian log p(x|z), weighted as in a bound"),
    "q_z": ("q(z)'s mean and scale", "the KL from N(0, I), analytic or sampled"),
    "p_y": ("the label network's output", "log p(y|z,x)"),
    "q_y": ("q(y|x)", "Eq. 8 and the alpha term, with p(y) uniform or as in p_y_probs"),
    WEIGHTS: ("the weights", "the KL from their prior, a Gaussian of scale weight_prior_std"),
}


def is_harmless(guess: Guess) -> bool:
    return all(mistake.harmless for mistake in guess.departures())


def value_is_right(draft: DraftReport, claim: Claim) -> bool:
    return agrees(claim.value, *values.expected(draft.reference, claim))


def key_at(draft: DraftReport, claim: Claim, network: str) -> str:
    """The result's key if its value is wrong too, and otherwise a gradient's."""
    if not draft.record.was_watched and value_is_right(draft, claim):
        return first_wrong_gradient(draft.reference, claim, network)
    return claim.key


def fail_at(draft: DraftReport, claim: Claim, network: str, text: str) -> None:
    fail(draft.report, key_at(draft, claim, network), text)


def in_the_right_sign(
    draft: DraftReport, claim: Claim, fits: list[GradientFit]
) -> tuple[Claim, list[GradientFit]]:
    """If every weight is negative, say so, and carry on as if the sign had been declared."""
    weights = fits[0].weights
    if len(weights) < 2 or any(weight * claim.weights[t] >= 0 for t, weight in weights.items()):
        return claim, fits
    fail_at(draft, claim, fits[0].network, "has the wrong sign.")
    other = "loss" if draft.record.declared.sign == "elbo" else "elbo"
    blame(draft.report, "objective_negated", f"Or declare its sign as {other}.")
    flipped = [replace(fit, weights={t: -w for t, w in fit.weights.items()}) for fit in fits]
    return replace(claim, value=-claim.value, sign=-claim.sign), flipped


def simplest(draft: DraftReport, claim: Claim, fits: list[GradientFit]) -> list[GradientFit]:
    """The fits whose weights are the most natural; of those, any with no wrong form."""
    costs = [read_weights(fit, claim, draft.record).cost for fit in fits]
    fits = [fit for fit, cost in zip(fits, costs, strict=True) if cost <= min(costs) + SAME]
    return [fit for fit in fits if is_harmless(fit.guess)] or fits


def report_unreadable(draft: DraftReport, claim: Claim, network: str) -> None:
    record, report = draft.record, draft.report
    place, term = EXPECTED_AT[network]
    text = f"The gradient at {place} is not that of {term}, nor of a known mistake in it."
    if record.was_watched:
        draft.is_unreadable = True
        doubt(report, text)
    elif record.declared.extra is not None:
        doubt(report, f"{text} If they include your extra term, that may be why.")
    else:
        if not value_is_right(draft, claim):
            values.judge_value(draft, claim)
        fail(report, first_wrong_gradient(draft.reference, claim, network), f"differs. {text}")


def settle_silent(
    draft: DraftReport, silent: list[Term], weighting: Weighting, found: ValueMatches
) -> list[Term]:
    """The terms that count, but send their network no gradient. Others were just left out."""
    detached = []
    for term in silent:
        could_be_absent = any(rival.factors.get(term) == 0 for rival in found.rivals)
        is_in_the_value = found.best and found.best[0].weights[term] and not could_be_absent
        if term in draft.fit.weights or is_in_the_value:
            detached.append(term)
        else:
            weighting.weights[term] = 0
            weighting.departures += departures_of(term, 0, 0, draft.record)
    return detached


def settle_value(
    draft: DraftReport, claim: Claim, weighting: Weighting, found: ValueMatches, unread: list[Term]
) -> None:
    """The gradients are right as far as they go. The value must show the unread terms' weights."""
    record, report, fit = draft.record, draft.report, draft.fit
    if free := tuple(term for term in claim.free if term in unread):
        values.ask_for_free_weight(draft, replace(claim, free=free), weighting.weights, fit.guess)
    elif found.best:
        values.take(draft, claim, found)
        draft.say.scale(claim, weighting.scale)
    elif not record.has_every_gradient:
        values.judge_value(draft, claim)
    else:
        draft.accept(claim, [fit.guess], weighting.weights)
        draft.say.scale(claim, weighting.scale)
        terms = [w * draft.reference.value(t, fit.guess) for t, w in weighting.weights.items()]
        kind = "a constant" if record.was_watched else "a constant or a weight decay"
        text = f"It adds {claim.sign * (claim.value - sum(terms)):.6g} to the bound's value"
        report.lines.append(f"{text}, with no gradient at the networks' outputs, as {kind} does.")
        if unread:
            titles = some([wording.title(term, record) for term in unread])
            doubt(report, f"This batch cannot show the weight on the {titles}.")


def judge_gradients(draft: DraftReport, claim: Claim, start: Guess) -> None:
    record = draft.record
    claim, fits = in_the_right_sign(draft, claim, fit_gradients(draft.reference, claim, start))
    fit, *_ = fits = simplest(draft, claim, fits)
    weighting = read_weights(fit, claim, record)
    draft.fit, draft.guess = fit, fit.guess
    is_wrong = bool(weighting.departures) or not is_harmless(fit.guess)
    if not fit.fits:
        if is_wrong and fit.weights:
            fail(draft.report, claim.key, "is not the bound.")
            draft.say.fitted(weighting, [fit.guess])
        is_kl, key = fit.network in ("q_z", WEIGHTS), key_at(draft, claim, fit.network)
        if not (is_kl and judge_kl_parts(draft, claim, fit, key)):
            report_unreadable(draft, claim, fit.network)
        return

    unread = [term for term in claim.weights if term not in fit.weights and claim.weights[term]]
    if record.has_every_gradient and "p_y" not in record.views:
        unread = [term for term in unread if term.name != "log_p_y"]  # M2's is a constant
    silent = [term for term in claim.weights if term in fit.silent and claim.weights[term]]
    if CLASSIFICATION in silent and CLASSIFICATION in claim.free:  # then alpha is 0
        weighting.weights[CLASSIFICATION] = 0
        silent.remove(CLASSIFICATION)
        unread.remove(CLASSIFICATION)
    found, as_fitted = ValueMatches(), replace(claim, weights=weighting.weights)
    for way in fits:  # several only where the gradients leave a form open
        if not found.best:
            found = Search(draft.reference, as_fitted, unread, draft.cleared).run(way.guess)
    draft.explains_value = bool(found.best)

    if not is_wrong and not silent:
        draft.say.forms(fit.guess)
        if fit.guess.importance and "kl_path_derivative" in draft.report.causes:
            doubt(draft.report, "Under importance weights it is biased (Tucker et al., 2019).")
        settle_value(draft, claim, weighting, found, unread)
        return
    detached = settle_silent(draft, silent, weighting, found)
    network = NETWORK_OF.get(silent[0].name, "q_y") if silent else fit.network
    fail_at(draft, claim, network, "is not the bound, or does not have the bound's gradient.")
    draft.accept(claim, [fit.guess], weighting.weights)
    draft.say.fitted(weighting, [way.guess for way in fits])
    draft.say.scale(claim, weighting.scale)
    for term in detached:
        blame(draft.report, "term_detached", f"It is the {wording.title(term, record)}.")
