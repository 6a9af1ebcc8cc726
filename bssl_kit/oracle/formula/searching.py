"""Find the natural weights and forms that give a value, for the terms that no gradient shows.

One number fits many formulas by chance. So every candidate is counted: the simplest that fits is
taken, unless chance would explain it as well, and any other that fits is reported.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

import bssl_ref as ref
from bssl_kit.oracle.formula.claims import Claim, Weights
from bssl_kit.oracle.formula.fitting import scopes
from bssl_kit.oracle.formula.terms import (
    CLASS_SLOTS,
    CLASSIFICATION,
    NETWORK_OF,
    PER_DRAW,
    WEIGHT_KL,
    Guess,
    ReferenceTerms,
    Term,
    forms_for,
)
from bssl_kit.oracle.mistakes.entry import EPSILON, Mistake
from bssl_kit.oracle.record import WEIGHTS, Record, of_each
from bssl_ref import Array

TOLERANCE = {"float32": 1e-5, "float64": 1e-7}  # of the sum of the terms' sizes
TYPICAL_ERROR = 0.1  # of the tolerance, in code that is right
MAX_CHANCE = 0.05  # that some candidate as simple fits this well by luck
MAX_FACTORS = 3
HARMLESS_COST = 0.2  # a mistake costs 1
ONE_BATCH_COST = 0.05
ONLY_IN_GRADIENTS = ("q_y_detached", "kl_path_derivative")
EXACTLY, NORMALISED = 1e-13, 1e-4
Places = set[tuple[str, str]]  # mistakes, by name and batch


class Change(NamedTuple):
    """One mistake, in some terms. It may scale them or add to them."""

    mistake: Mistake
    terms: tuple[Term, ...]
    factors: Weights = {}
    constants: Weights = {}

    @property
    def places(self) -> Places:
        return {(self.mistake.name, term.rows) for term in self.terms}


class Form(NamedTuple):
    guess: Guess
    changes: tuple[Change, ...] = ()


@dataclass(frozen=True)
class Candidate:
    guess: Guess
    changes: tuple[Change, ...]
    scale: float
    weights: Weights
    cost: float
    gap: float  # from the user's value, in tolerances

    @property
    def mistakes(self) -> list[Change]:
        """Its changes, less the harmless constants and epsilons."""
        return [c for c in self.changes if not c.constants and c.mistake.kind != EPSILON]


@dataclass
class ValueMatches:
    best: list[Candidate] = field(default_factory=list)  # equally simple, the closest first
    rivals: list[Change] = field(default_factory=list)  # mistakes that fit as well as a right best
    tried: list[Change] = field(default_factory=list)
    right_guesses: list[Guess] = field(default_factory=list)  # those that fit

    @property
    def is_right(self) -> bool:
        return bool(self.best) and not self.best[0].mistakes


def right_forms(record: Record, claim: Claim, start: Guess) -> list[Guess]:
    """`start`, with each right form of the KLs that the gradients leave open."""
    batches, is_open = claim.batches, claim.key != record.differentiated
    guesses = [start]
    has_kl = any(term.name == "kl_z" for term in claim.weights)
    if has_kl and (is_open or "q_z" not in record.views):
        sampled = start.with_kl(batches, sampled=True)
        guesses = [sampled, start] if record.declared.kl == "sampled" else [start, sampled]
        if len(claim.weights) > 1 and all(record.sizes(rows).samples > 1 for rows in batches):
            guesses.append(start.with_importance(batches))
    if start.importance:
        guesses.append(replace(start, is_surrogate=True))
    has_draws = bool(of_each(record.posterior, "draw"))
    if WEIGHT_KL in claim.weights and has_draws and (is_open or WEIGHTS not in record.views):
        guesses += [guess.with_kl([WEIGHTS], sampled=True) for guess in guesses]
    return guesses


def slots_of(record: Record, claim: Claim, open_terms: Collection[Term]) -> dict[str, list[Term]]:
    """The slots where a wrong form could still hide, and the terms that each would change."""
    slots: dict[str, list[Term]] = {}
    for term in open_terms:
        slots.setdefault(term.name if term.name in NETWORK_OF else "log_q_y", []).append(term)
        is_mixed = term.name in PER_DRAW and record.batches[term.rows].is_enumerated
        if is_mixed and claim.level in ("rows", "mean"):
            slots.setdefault("classes", []).append(term)
    if CLASSIFICATION in open_terms and "unlabeled" in record.batches:
        slots["classification"] = [CLASSIFICATION]
    return slots


def is_no_change(
    reference: ReferenceTerms, mistake: Mistake, term: Term, wrong: Guess, right: Guess
) -> bool:
    """True where this model could not make the mistake on any batch: where a variance is 1, there
    is only one layer, or the logits are log-probabilities already."""
    if mistake.name == "log_softmax_missing":
        outputs = reference.record.batches[term.rows].outputs
        logits = outputs["p_y_logits" if term.name == "log_p_y" else "q_y_logits"]
        return np.allclose(np.exp(logits).sum(axis=-1), 1, atol=NORMALISED)
    if mistake.replaced not in (ref.log_likelihood, ref.weight_kl):
        return False
    return np.isclose(reference.value(term, wrong), reference.value(term, right), EXACTLY, 0).item()


def wrong_forms(
    reference: ReferenceTerms, claim: Claim, right: Guess, open_terms: Collection[Term]
) -> Iterator[Form]:
    record = reference.record
    for slot, terms in slots_of(record, claim, open_terms).items():
        batches = list(dict.fromkeys(term.rows for term in terms))
        for mistake, scope in product(forms_for(slot, record), scopes(batches)):
            if mistake.kind == EPSILON or mistake.name in ONLY_IN_GRADIENTS:
                continue
            guess = right.making(mistake, scope, *(CLASS_SLOTS if slot == "classes" else [slot]))
            if guess.sampled != right.sampled:
                continue
            changed = tuple(term for term in terms if term.rows in scope)
            if not is_no_change(reference, mistake, changed[0], guess, right):
                yield Form(guess, (Change(mistake, changed),))


def padded_forms(record: Record, claim: Claim, right: Guess) -> Iterator[Form]:
    """Each epsilon in one slot, and the same epsilon in every slot that takes probabilities."""
    batches = claim.batches
    by_slot = {
        slot: [mistake for mistake in forms_for(slot, record) if mistake.kind == EPSILON]
        for slot in slots_of(record, claim, claim.weights)
    }
    for slot, mistakes in by_slot.items():
        for position, mistake in enumerate(mistakes):
            change = (Change(mistake, tuple(claim.weights)),)
            guess = right.making(mistake, [WEIGHTS] if slot == "weight_kl" else batches, slot)
            if guess.sampled == right.sampled:
                yield Form(guess, change)
            if slot == "log_p_x" and by_slot.get("log_q_y"):
                yield Form(guess.making(by_slot["log_q_y"][position], batches, "log_q_y"), change)


def factor_changes(record: Record, claim: Claim, open_terms: Collection[Term]) -> list[Change]:
    """Each catalogued factor, in every batch and then in each alone."""
    factors: dict[Mistake, Weights] = {}
    for term in open_terms:
        if not claim.weights[term]:
            continue
        names = [term.name]
        if term.name in (*PER_DRAW, "entropy") and len(claim.batches) > 1:
            names.append(term.rows)  # the batch's whole bound
        for name in names:
            for mistake, factor in record.factor_mistakes(name, term.rows).items():
                factors.setdefault(mistake, {})[term] = factor
    changes = [Change(mistake, tuple(f), f) for mistake, f in factors.items()]
    for mistake, by_term in factors.items():
        for rows in record.batches:
            in_batch = {term: factor for term, factor in by_term.items() if term.rows == rows}
            if in_batch and in_batch != by_term:
                changes.append(Change(mistake, tuple(in_batch), in_batch))
    return changes


def constant_changes(record: Record, claim: Claim) -> list[tuple[Change, ...]]:
    """Every combination of harmless constants, at most one for each term."""
    options: dict[str, list[Change]] = {}
    for mistake in record.possible_mistakes:
        terms = tuple(term for term in claim.weights if term.name in mistake.terms)
        if mistake.constant and terms:
            constants = {term: mistake.constant(record.sizes(term.rows)) for term in terms}
            options[terms[0].name] = [Change(mistake, terms, constants=constants)]
    for change in options.get("log_p_x", [])[:1]:  # a fixed variance's logarithm is a constant too
        log_var = record.batches[change.terms[0].rows].outputs["p_x_log_var"]
        by_row = log_var.reshape(-1, log_var.shape[-1])
        if log_var.any() and (by_row == by_row[0]).all():
            whole = {term: c - by_row[0].sum() / 2 for term, c in change.constants.items()}
            options["log_p_x"].append(change._replace(constants=whole))
    choices = product(*([None, *changes] for changes in options.values()))
    return [tuple(change for change in choice if change) for choice in choices]


def overall_factors(record: Record, claim: Claim) -> list[float]:
    """1, then a mean or a sum over the rows or the features, or over the whole data set."""
    if not claim.is_scalable or not record.batches:
        return [1.0]
    factors = [1.0]
    for rows in record.batches:
        sizes = record.sizes(rows)
        factors += [sizes.rows, 1 / sizes.rows, 1 / sizes.features]
        factors += [1 / (sizes.rows * sizes.features), sizes.total, 1 / sizes.total]
    n_rows = (record.declared.n_labeled or 0) + (record.declared.n_unlabeled or 0)
    return list(dict.fromkeys([*factors, 1 / (n_rows or 1)]))


class Search:
    """The candidates for one result: forms x factors x constants x overall factors."""

    def __init__(
        self, reference: ReferenceTerms, claim: Claim, open_terms: Collection[Term], cleared: Places
    ) -> None:
        self.reference, self.claim, self.record = reference, claim, reference.record
        self.terms, self.weights = list(claim.weights), np.array([*claim.weights.values()], float)
        self.open_terms, self.cleared = open_terms, cleared
        self.constants = constant_changes(self.record, claim)
        self.offsets = np.array([self.offset(changes) for changes in self.constants])
        self.scales = np.ones(1)
        if len(open_terms) == len(self.terms):  # or gradients have shown the scale
            self.scales = np.array(overall_factors(self.record, claim))
        self.fits: list[Candidate] = []
        self.misses: list[tuple[Array, Array]] = []  # every candidate's cost, and its gap

    def offset(self, changes: tuple[Change, ...]) -> list[float]:
        return [sum(change.constants.get(term, 0) for change in changes) for term in self.terms]

    def cost(self, change: Change) -> float:
        if change.constants or change.mistake.kind == EPSILON:
            return HARMLESS_COST
        peers = [term for term in self.terms if term.name == change.terms[0].name]
        return 1 + ONE_BATCH_COST * (len({term.rows for term in change.terms}) < len(peers))

    def values(self, guess: Guess) -> tuple[Array, Array]:
        """Each term's value, and the size that its rounding is relative to, on a last axis."""
        values = [self.reference.value(term, guess, self.claim.level) for term in self.terms]
        precision = self.record.precision
        in_tolerances = np.finfo(precision).eps / TOLERANCE[precision]
        sizes = []
        for term, value in zip(self.terms, values, strict=True):
            by_draw = self.reference.value_rounding(term, guess)
            rounding = by_draw.mean() if self.claim.level == "mean" else by_draw.max()
            sizes.append(1 + np.abs(value) + in_tolerances * rounding)
        return np.stack(values, axis=-1), np.stack(sizes, axis=-1)

    def try_all(self, forms: list[Form], factor_sets: list[tuple[Change, ...]]) -> None:
        weights = np.tile(self.weights, (len(factor_sets), 1))
        for row, changes in zip(weights, factor_sets, strict=True):
            for change in changes:
                row *= [change.factors.get(term, 1) for term in self.terms]
        factor_costs = np.array([sum(map(self.cost, changes)) for changes in factor_sets])
        constant_costs = HARMLESS_COST * np.array([len(changes) for changes in self.constants])
        scale_costs = HARMLESS_COST * (self.scales != 1)
        costs = factor_costs[:, None, None] + constant_costs[:, None] + scale_costs
        tolerance = TOLERANCE[self.record.precision]

        for form in forms:
            values, sizes = self.values(form.guess)
            if values.shape[:-1] != self.claim.value.shape or not np.isfinite(values).all():
                continue
            # First by the mean, on axes (factors, constants, scales); then entry by entry.
            axes = tuple(range(values.ndim - 1))
            totals = weights @ (values.mean(axis=axes) + self.offsets).T
            allowed = tolerance * (np.abs(weights) @ sizes.mean(axis=axes) + tolerance)
            gaps = self.claim.value.mean() / self.scales - totals[:, :, None]
            gaps = np.abs(gaps) / allowed[:, None, None]
            form_costs = costs + sum(map(self.cost, form.changes))
            self.misses.append((form_costs.ravel(), gaps.ravel()))
            for i, j, k in np.argwhere(gaps <= 1):
                scale = self.scales[k]
                gap = np.abs(self.claim.value / scale - (values + self.offsets[j]) @ weights[i])
                if np.all(gap <= tolerance * (sizes @ np.abs(weights[i]) + tolerance)):
                    changes = form.changes + factor_sets[i] + self.constants[j]
                    on_terms = dict(zip(self.terms, scale * weights[i], strict=True))
                    cost = form_costs[i, j, k]
                    fit = Candidate(form.guess, changes, scale, on_terms, cost, gaps[i, j, k])
                    self.fits.append(fit)

    def is_luck(self, candidate: Candidate) -> bool:
        """Would one of the candidates as simple come this close to an arbitrary value?

        Their density is taken within the distance that there was to explain, which is the gap
        left by the declared formula.
        """
        if self.claim.value.size > 1 or candidate.cost == 0:
            return False
        costs, gaps = (np.concatenate(arrays) for arrays in zip(*self.misses, strict=True))
        to_explain = gaps[costs == 0].min()
        is_near = (costs <= candidate.cost + EXACTLY) & (gaps <= 2 * to_explain)
        n_near = len(np.unique(np.round(gaps[is_near])))
        return n_near * max(candidate.gap, TYPICAL_ERROR) / (2 * to_explain) > MAX_CHANCE

    def run(self, start: Guess) -> ValueMatches:
        rights = right_forms(self.record, self.claim, start)
        right = [Form(guess) for guess in rights]
        wrong = [
            form
            for guess in rights
            for form in wrong_forms(self.reference, self.claim, guess, self.open_terms)
            if form.changes[0].places - self.cleared
        ]
        changes = factor_changes(self.record, self.claim, self.open_terms)
        changes = [change for change in changes if change.places - self.cleared]
        singles: list[tuple[Change, ...]] = [(), *((change,) for change in changes)]
        self.try_all(right, singles)
        self.try_all(wrong, [()])
        if self.open_terms and not any(not fit.mistakes for fit in self.fits):
            padded = [f for r in rights for f in padded_forms(self.record, self.claim, r)]
            self.try_all(padded, singles)
        if not self.fits:
            self.try_all(wrong, singles[1:])
            everywhere = [change for change in changes if self.cost(change) == 1]
            for n_factors in range(2, MAX_FACTORS + 1):
                if sets := list(filter(is_natural, combinations(everywhere, n_factors))):
                    self.try_all(right, sets)
        return self.choose([*changes, *(form.changes[0] for form in wrong)])

    def choose(self, tried: list[Change]) -> ValueMatches:
        fits = sorted(self.fits, key=lambda fit: (bool(fit.mistakes), fit.cost))
        if not fits:
            return ValueMatches()
        best = [fit for fit in fits if abs(fit.cost - fits[0].cost) < EXACTLY]
        if best[0].mistakes:
            best = [fit for fit in best if fit.mistakes and not self.is_luck(fit)]
            return ValueMatches(sorted(best, key=lambda fit: fit.gap))
        is_padded = any(change.mistake.kind == EPSILON for change in best[0].changes)
        if not is_padded and self.is_luck(best[0]):
            return ValueMatches()
        limit = best[0].cost + 1 + ONE_BATCH_COST + EXACTLY
        rivals = [fit.mistakes[0] for fit in fits if fit.mistakes and fit.cost <= limit]
        return ValueMatches(best[:1], rivals, tried, [fit.guess for fit in best])


def is_natural(changes: tuple[Change, ...]) -> bool:
    """False if one of the changes drops a term that another scales."""
    pairs = combinations([change.factors for change in changes], 2)
    return all(a[term] and b[term] for a, b in pairs for term in a.keys() & b.keys())
