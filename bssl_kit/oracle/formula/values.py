"""Judge one result from its value alone, and keep what it shows for the results that follow."""

from dataclasses import replace

import numpy as np

from bssl_kit.oracle.differences import agrees, pattern, worst_entry
from bssl_kit.oracle.formula import wording
from bssl_kit.oracle.formula.claims import TOTALS, Claim, Weights
from bssl_kit.oracle.formula.factors import SAME, read_weights
from bssl_kit.oracle.formula.fitting import GradientFit, least_squares
from bssl_kit.oracle.formula.searching import TOLERANCE, Change, Search, ValueMatches, right_forms
from bssl_kit.oracle.formula.terms import CLASSIFICATION, KL_SLOTS, WEIGHT_KL, Guess, ReferenceTerms
from bssl_kit.oracle.keys import meaning
from bssl_kit.oracle.record import WEIGHTS
from bssl_kit.oracle.report import Report, blame, doubt, fail
from bssl_ref import Array


class DraftReport:
    """The report, and what the results so far have shown."""

    def __init__(self, reference: ReferenceTerms) -> None:
        self.reference, self.record, self.report = reference, reference.record, Report()
        self.say = wording.Narrator(self.record, self.report)
        self.cleared: set[tuple[str, str]] = set()  # mistakes that are absent, by name and batch
        self.rivals: list[Change] = []  # mistakes that would have matched too
        self.fit = GradientFit()  # what the gradients showed
        self.guess = Guess()  # the last that fitted
        self.kl_forms: set[str] = set()
        self.weights: dict[str, Weights] = {}  # by key, where they were found
        self.explains_value = False  # of the result that has gradients, constants and all
        self.is_unreadable = False  # no known formula gives the gradient at fit.network
        self.other_prior_std: float | None = None  # of z, if that would give its KL's gradient
        self.drops_normaliser = False
        self.summary: list[str] = []  # the report's last lines, after every verdict

    def accept(self, claim: Claim, guesses: list[Guess], weights: Weights) -> None:
        """Keep a formula that gives the user's result, right or wrong, under those guesses."""
        self.weights[claim.key] = weights
        if any(term.name in KL_SLOTS for term in weights):
            self.guess = guesses[0]
        for term in weights:
            if term.name == "kl_z":
                is_sampled = [term.rows in guess.sampled for guess in guesses]
                self.kl_forms |= {"sampled" if sampled else "analytic" for sampled in is_sampled}
        if claim.level == "mean" or len(weights) > 1:
            self.report.lines.append(wording.formula(claim, weights, self.record))


def expected(reference: ReferenceTerms, claim: Claim) -> tuple[Array, Array]:
    """The declared formula's value, in its closest right form, and the tolerance on it."""
    options, tolerance = [], TOLERANCE[reference.record.precision]
    for guess in right_forms(reference.record, claim, Guess()):
        value, size = np.zeros(()), np.zeros(())
        for term, weight in claim.weights.items():
            values = reference.value(term, guess, claim.level)
            value, size = value + weight * values, size + abs(weight) * (1 + np.abs(values))
        options.append((np.asarray(value), np.asarray(tolerance * size)))
    if options[0][0].shape != claim.value.shape:
        return options[0]
    return min(options, key=lambda option: np.abs(option[0] - claim.value).sum())


def differs(draft: DraftReport, claim: Claim) -> tuple[Array, Array, Array]:
    """Fail the result. Returns it, the reference's and the tolerance, in the user's sign."""
    value, allowed = expected(draft.reference, claim)
    arrays = np.asarray(claim.sign * claim.value), np.asarray(claim.sign * value), allowed
    fail(draft.report, claim.key, f"differs. It is {meaning(claim.key)}.")
    draft.report.lines.append("  " + worst_entry(*arrays))
    return arrays


def take(draft: DraftReport, claim: Claim, found: ValueMatches) -> None:
    """Report the candidates that a search settled on."""
    best = found.best[0]
    if best.mistakes:
        differs(draft, claim)
    draft.accept(claim, found.right_guesses or [best.guess], best.weights)
    draft.say.scale(claim, best.scale)
    draft.say.searched(found.best)
    draft.drops_normaliser |= any("log_p_x" in c.mistake.terms for c in best.changes)
    draft.rivals += found.rivals
    still_open = {place for rival in found.rivals for place in rival.places}
    for change in found.tried:
        # A right term can still be added with a wrong sign, twice, or not at all.
        is_in_the_adding = change.factors and not change.mistake.name.endswith("_mean")
        if claim.is_scalable or not is_in_the_adding:
            draft.cleared |= change.places - still_open


def regress(draft: DraftReport, claim: Claim) -> bool:
    """Try to read an array as any weights on the right terms, plus any constant."""
    record = draft.record
    if claim.value.size < 2 * (len(claim.weights) + 1):
        return False
    allowed = TOLERANCE[record.precision] * (1 + np.abs(claim.value))
    for guess in right_forms(record, claim, Guess()):
        values = {t: draft.reference.value(t, guess, claim.level) for t in claim.weights}
        terms = [term for term, value in values.items() if np.ptp(value) > SAME]
        columns = [*(values[term] for term in terms), np.ones(claim.value.shape)]
        limit = np.array([np.linalg.norm(allowed)])
        weights, errors = least_squares([[column] for column in columns], [claim.value], limit)
        if not terms or not agrees(claim.value, np.stack(columns, axis=-1) @ weights, allowed):
            continue
        weight_of = dict(zip(terms, weights[:-1], strict=True))
        error_of = dict(zip(terms, errors[:-1], strict=True))
        weighting = read_weights(GradientFit(guess, weight_of, error_of), claim, record)
        if weighting.departures:
            differs(draft, claim)
        elif abs(weights[-1]) <= allowed.max():
            continue  # the weights are off by too little to tell which
        else:
            draft.report.lines.append(f"{claim.key} is right up to a harmless constant.")
        draft.accept(claim, [guess], weighting.weights)
        draft.say.fitted(weighting, [guess])
        return True
    return False


def implied(reference: ReferenceTerms, claim: Claim, weights: Weights, start: Guess) -> list[str]:
    """The alpha, or the decoder's variance, that gives the value if all else is right."""
    record, lines = reference.record, []
    if len({term.name for term in claim.free}) > 1 or WEIGHT_KL in claim.free:
        return []
    for guess in right_forms(record, claim, start):
        values = {term: weight * reference.value(term, guess) for term, weight in weights.items()}
        free = sum(values.pop(term) for term in claim.free)
        left = claim.value.mean() - sum(values.values())
        form = "sampled" if guess.sampled - {WEIGHTS} else "analytic"
        lead = f"  If all else is right, with the {form} KL, {claim.key} implies"
        if CLASSIFICATION in claim.free:
            lines.append(f"{lead} alpha = {left / free:.5g}.")
        else:
            normaliser = record.sizes(claim.free[0].rows).features / 2 * np.log(2 * np.pi)
            squares = free - normaliser * sum(weights[term] for term in claim.free)
            lines.append(f"{lead} a decoder variance of {squares / left:.4g}.")
    return lines


def ask_for_free_weight(draft: DraftReport, claim: Claim, weights: Weights, start: Guess) -> None:
    needed = "the decoder's variance, p_x_var"
    if CLASSIFICATION in claim.free or WEIGHT_KL in claim.free:
        needed = "setting/alpha" if CLASSIFICATION in claim.free else "setting/weight_kl_weight"
    doubt(draft.report, f"A weight fitted to a value would hide any mistake: declare {needed}.")
    draft.report.lines += implied(draft.reference, claim, weights, start)


def is_right(draft: DraftReport, claim: Claim) -> bool:
    """Whether the value is the declared formula's, up to known constants and an overall factor."""
    return Search(draft.reference, claim, claim.weights, set()).run(Guess()).is_right


def judge_value(draft: DraftReport, claim: Claim) -> None:
    report, shape = draft.report, expected(draft.reference, claim)[0].shape
    if claim.level == "draws" and shape == (1, *claim.value.shape):
        claim = replace(claim, value=claim.value[None])  # with one draw, L may be left out
    if claim.value.shape != shape or not np.isfinite(claim.value).all():
        arrays = differs(draft, claim)
        report.lines.append("  " + pattern(claim.key, *arrays))
        return
    if not claim.weights:  # such as the weight KL of a model that has none
        if claim.value.any():
            differs(draft, claim)
        return
    if claim.free:
        ask_for_free_weight(draft, claim, claim.weights, Guess())
        return
    found = Search(draft.reference, claim, claim.weights, draft.cleared).run(Guess())
    negated = replace(claim, value=-claim.value)
    if len(claim.weights) > 1 and not found.is_right and is_right(draft, negated):
        differs(draft, claim)
        other = "loss" if draft.record.declared.sign == "elbo" else "elbo"
        hint = f"The values would match if setting/sign were {other}."
        blame(report, "objective_negated", hint if claim.key.startswith("loss/") else "")
    elif found.best:
        take(draft, claim, found)
    elif not regress(draft, claim):
        arrays = differs(draft, claim)
        report.lines.append("  " + pattern(claim.key, *arrays))
        if claim.key in TOTALS:
            gap = arrays[0] - arrays[1]
            report.lines.append(
                f"  The gap of {gap:.6g} may be a mistake that we do not know, or something that"
                " setting/extra, kl_z_weight or weight_prior_std leaves out."
            )
