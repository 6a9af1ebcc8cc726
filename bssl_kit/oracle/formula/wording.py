"""A formula in words: its terms, what its weights mean for the data set, and its mistakes."""

import numpy as np

from bssl_kit.oracle.formula.claims import TOTALS, Claim, Weights
from bssl_kit.oracle.formula.factors import SAME, Departure, Weighting
from bssl_kit.oracle.formula.searching import Candidate
from bssl_kit.oracle.formula.terms import CLASSIFICATION, WEIGHT_KL, Guess, ReferenceTerms, Term
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.record import WEIGHTS, Record
from bssl_kit.oracle.report import Report, blame

TITLES = {
    "log_p_x": "reconstruction",
    "kl_z": "KL of z",
    "log_p_y": "label term",
    "entropy": "entropy",
    "classification": "classification term",
    "weight_kl": "weight KL",
    "log_q_y": "-log q(y|x)",
    "labeled": "bound",
}
DEFINITIONS = {
    "log_p_x": "-log p(x|z)",
    "kl_z": "KL(q(z) || p(z))",
    "log_p_y": "-log p(y|z,x), or M2's log K",
    "entropy": "H[q(y|x)]",
    "classification": "-log q(y|x) of the label",
    "weight_kl": "KL(q(W_y) || p(W_y))",
}
IN_EACH_BATCH = ("log_p_x", "log_p_y", "kl_z", "log_q_y")
PAPERS_ALPHA = 0.1
WHOLE = 1e-3  # how near 1/n a factor must be, to be written so


def title(term: Term, record: Record) -> str:
    is_in_both = len(record.batches) > 1 and term.name in (*IN_EACH_BATCH, "labeled")
    return f"{term.rows} {TITLES[term.name]}" if is_in_both else TITLES[term.name]


def as_factor(factor: float) -> str:
    """1/784 where that is what it is, and otherwise 4.25 times."""
    if 0 < factor < 1 and abs(round(1 / factor) * factor - 1) < WHOLE and round(1 / factor) > 1:
        return f"1/{round(1 / factor)} of"
    return f"{factor:.4g} times"


def shown(term: Term, number: float) -> float:
    """The entropy is held as -H, and shown as H."""
    return -number if term.name == "entropy" else number


def formula(claim: Claim, weights: Weights, record: Record) -> str:
    parts = []
    for term, weight in weights.items():
        weight = shown(term, claim.sign * weight)
        parts.append(f"{'-' if weight < 0 else '+'} {abs(weight):.3g} x {title(term, record)}")
    sum_of_terms = " ".join(parts).removeprefix("+ ")
    subject = "Your loss" if claim.sign > 0 else "Your bound"
    if claim.key not in TOTALS and len(record.results) > 1:
        subject = f"Your {claim.key}"
    return f"{subject} = {sum_of_terms}{', averaged over rows' if record.batches else ''}."


def term_table(reference: ReferenceTerms, terms: list[Term], guess: Guess) -> list[str]:
    """Each term's value as the reference computes it, in the user's form of the KL."""
    right = Guess(guess.sampled, guess.importance, views=guess.views)
    lines = ["The reference's terms on this batch, averaged over rows:"]
    for term in terms:
        value = shown(term, float(reference.value(term, right)))
        name = title(term, reference.record)
        lines.append(f"  {name:<26}{value:>14.7g}   {DEFINITIONS[term.name]}")
    return lines


def forms_used(guess: Guess, record: Record) -> list[str]:
    lines = []
    if guess.importance:
        n_draws = record.sizes(min(guess.importance)).samples
        text = f"This is the importance-weighted bound on {n_draws} draws (Burda et al., 2016)."
        lines.append(f"{text} Its gain over the plain bound is counted in the KL of z.")
    if WEIGHTS in guess.sampled:
        lines.append("The weight KL is sampled, as in Bayes-by-backprop.")
    return lines


def bound_weights(weights: Weights, record: Record) -> dict[str, float]:
    """The weight on each batch's mean bound, where it is positive."""
    bounds = {}
    for rows in record.bounds:
        if record.knows_variance:
            bounds[rows] = weights[Term(rows, "log_p_x")]
        else:
            bounds[rows] = weights[Term(rows, "kl_z")] / (record.declared.kl_z_weight or np.nan)
    return {rows: weight for rows, weight in bounds.items() if weight > 0}


def data_set_hints(weights: Weights, record: Record) -> list[str]:
    """What the weights amount to in Eq. 9 and 16."""
    lines, bounds = [], bound_weights(weights, record)
    if CLASSIFICATION in weights and "labeled" in bounds:
        lines.append(
            f"Effective alpha: {weights[CLASSIFICATION] / bounds['labeled']:.4g} x n_labeled,"
            f" relative to the labeled bounds (the paper has {PAPERS_ALPHA} x n_labeled)."
        )
    if len(bounds) == 2:
        ratio = bounds["labeled"] / bounds["unlabeled"]
        lines.append(f"The labeled batch's mean bound counts {ratio:.4g} times the unlabeled's.")
    if WEIGHT_KL in weights and bounds:
        rows = list(bounds)[-1]
        per_row = weights[WEIGHT_KL] / bounds[rows]
        count = f"{per_row:.4g} times for each {rows} row"
        if n_rows := record.declared.total(rows):
            count = f"{per_row * n_rows:.4g} times"
        lines.append(f"The weight KL counts {count}; Eq. 16 counts it once over the data set.")
    return lines


class Narrator:
    """Puts what was found in one result into the report."""

    def __init__(self, record: Record, report: Report) -> None:
        self.record, self.report = record, report

    def mistake(self, mistake: Mistake, terms: list[Term]) -> None:
        """Name it, and the batch that it is in, where it could have been in both."""
        batches = {term.rows for term in terms}
        could_be_in_both = any(term.name in IN_EACH_BATCH for term in terms)
        is_local = could_be_in_both and len(batches) < len(self.record.batches)
        detail = f"It is in the {min(batches)} batch." if is_local and not mistake.harmless else ""
        blame(self.report, mistake, detail)

    def departure(self, departure: Departure) -> None:
        term, factor, lines = departure.term, departure.factor, self.report.lines
        subject = title(term, self.record)
        if np.isfinite(factor):
            lines.append(f"  The {subject} is {as_factor(factor)} the bound's.")
        else:
            lines.append(f"  The {subject} has a weight, although it is declared to have none.")
        for mistake in departure.mistakes:
            blame(self.report, mistake)
        if term.name == "kl_z" and 0 < factor < np.inf:
            beta = factor * self.record.declared.kl_z_weight
            hint = f"If you mean a beta of {beta:.4g} here, declare kl_z_weight = {beta:.4g}."
            if not departure.mistakes:
                blame(self.report, "kl_weight_undeclared", hint)
            elif f"  {hint}" not in lines:
                lines.append(f"  {hint}")

    def forms(self, guess: Guess) -> None:
        for mistake in guess.departures():
            places = [Term(*place) for place, m in guess.mistakes.items() if m is mistake]
            self.mistake(mistake, places)

    def fitted(self, weighting: Weighting, guesses: list[Guess]) -> None:
        """What gradients showed. The first guess is told, and the others as alternatives."""
        for departure in weighting.departures:
            self.departure(departure)
        self.forms(guesses[0])
        others = weighting.alternatives + [m for guess in guesses for m in guess.departures()]
        told = [*self.report.causes, *(mistake.name for mistake in guesses[0].departures())]
        others = [mistake for mistake in others if mistake.name not in told]
        if others:
            self.report.lines.append("  The answer is not unique. This gives the same gradients:")
        for mistake in others:
            blame(self.report, mistake)

    def searched(self, candidates: list[Candidate]) -> None:
        """What a value showed: each candidate that has mistakes of its own."""
        ways: dict[frozenset[str], Candidate] = {}
        for candidate in candidates:
            ways.setdefault(frozenset(c.mistake.name for c in candidate.mistakes), candidate)
        for i, way in enumerate(ways.values()):
            if i > 0:
                self.report.lines.append("  The answer is not unique. This gives the same value:")
            for change in sorted(way.changes, key=lambda change: not change.mistake.harmless):
                self.mistake(change.mistake, list(change.terms))

    def scale(self, claim: Claim, scale: float) -> None:
        if abs(scale - 1) <= SAME:
            return
        declared = self.record.declared
        line = f"It has an overall factor of {scale:.4g}, which is harmless."
        for rows in self.record.batches:
            n_rows = self.record.sizes(rows).rows
            other, factor = ("mean", 1 / n_rows) if declared.reduction == "sum" else ("sum", n_rows)
            if claim.key.startswith("loss/") and abs(scale / factor - 1) <= SAME:
                line = f"It is a {other} over rows: an overall factor, which is harmless."
                if declared.reduction:
                    line += f" It would match as it is if setting/reduction were {other}."
        self.report.lines.append(line)
        n_all = (declared.n_labeled or 0) + (declared.n_unlabeled or 0)
        if claim.key == "value/objective" and abs(scale * n_all - 1) <= SAME:
            blame(self.report, "objective_per_row")
