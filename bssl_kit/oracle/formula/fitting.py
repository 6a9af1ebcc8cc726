"""Find each term's weight from the user's gradients, one network at a time.

A gradient gives thousands of equations for a weight or two, so the residual must vanish. Where it
does not, wrong forms of the terms are tried until it does.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bssl_kit.oracle.formula.claims import Claim, Weights
from bssl_kit.oracle.formula.terms import (
    CLASS_SLOTS,
    Reading,
    ReferenceTerms,
    Term,
    factor_mistakes,
    forms_for,
)
from bssl_kit.oracle.mistakes.classes import q_y_detached
from bssl_kit.oracle.mistakes.entry import EPSILON
from bssl_kit.oracle.record import WEIGHTS, Record, View, of_each
from bssl_ref import Array

NETWORKS = ("p_x", "q_z", "p_y", "q_y", WEIGHTS)
TOLERANCE = {"float32": 3e-5, "float64": 1e-6}  # of a gradient's norm
# One rounding error, with a margin. In float64 it is what a log padded by 1e-8 can do.
ROUNDING = {"float32": 2e-6, "float64": 3e-8}
SHARED = 0.1  # each tensor is also allowed this share of the whole network's tolerance
NEARLY = 0.3  # an epsilon is suspected only below this relative residual
PROGRESS = 0.9  # a wrong form is kept, to try a second beside it, if it cuts the residual to this
MAX_FORMS = 3
UNSURE = 0.1  # a weight is unread if its error is above this share of its batch's weights
FLAT = 1e-12  # a smaller gradient is our own rounding of a constant, such as M2's log K
NEVER_ZERO = 1e-30


@dataclass(frozen=True)
class Fit:
    reading: Reading = field(default_factory=Reading)
    weights: Weights = field(default_factory=dict)  # those that the gradients show
    errors: Weights = field(default_factory=dict)  # the most that each can be off
    silent: frozenset[Term] = frozenset()  # terms that send their own network no gradient
    misfit: float = 0.0  # the worst residual, in tolerances
    network: str = ""  # the last that was fitted

    @property
    def fits(self) -> bool:
        return self.misfit <= 1


def least_squares(
    columns: list[list[Array]], targets: list[Array], allowed: Array
) -> tuple[Array, Array]:
    """The columns' weights, and how far each can move before a residual passes `allowed`.

    Each column, like the targets, is a list of tensors, and each tensor has its own allowance.
    """

    def inner(a: list[Array], b: list[Array]) -> float:
        return sum(np.vdot(u, v) / limit**2 for u, v, limit in zip(a, b, allowed, strict=True))

    shape = len(columns), len(columns)
    gram = np.reshape([inner(a, b) for a in columns for b in columns], shape)
    lengths = np.sqrt(np.diag(gram)) + NEVER_ZERO
    ridge = 1e-13 * np.eye(len(columns))  # so that collinear columns get huge errors
    inverse = np.linalg.inv(gram / np.outer(lengths, lengths) + ridge) / np.outer(lengths, lengths)
    return inverse @ [inner(a, targets) for a in columns], np.sqrt(np.abs(np.diag(inverse)))


def norms(arrays: list[Array]) -> Array:
    return np.array([np.linalg.norm(a) for a in arrays])


def less(arrays: list[Array], weights: Weights, columns: dict[Term, list[Array]]) -> list[Array]:
    """The arrays, less each weighted column."""
    for term, weight in weights.items():
        arrays = [a - weight * b for a, b in zip(arrays, columns[term], strict=True)]
    return arrays


def allowance(view: View, sizes: Array, precision: str) -> Array:
    """The residual that each of a view's gradients may have, given the sizes of its parts."""
    allowed = TOLERANCE[precision] * (sizes + SHARED * np.linalg.norm(sizes)) + NEVER_ZERO
    return allowed + [gradient.rounding for gradient in view.gradients]


def solve(
    reference: ReferenceTerms, claim: Claim, network: str, reading: Reading, so_far: Fit
) -> Fit:
    """Fit, at one network, the weights that earlier networks left unknown."""
    precision, view = reference.record.precision, reference.view(network, reading)
    terms = [term for term in claim.weights if reference.reaches(term, network)]
    columns = {term: view.pull_back(reference.gradient(term, network, reading)) for term in terms}
    lengths = {term: norms(column) for term, column in columns.items()}
    if not all(np.isfinite(length).all() for length in lengths.values()):
        return Fit(reading, misfit=np.inf, network=network)
    roundings = {term: reference.gradient_rounding(term, network, reading) for term in terms}
    terms = [term for term in terms if lengths[term].sum() > FLAT * roundings[term]]
    known = {term: so_far.weights[term] for term in terms if term in so_far.weights}
    unknown = [term for term in terms if term not in known]

    observed = [claim.sign * gradient.value for gradient in view.gradients]
    targets = less(observed, known, columns)
    sizes = norms(observed) + sum(abs(weight) * lengths[term] for term, weight in known.items())
    allowed = allowance(view, sizes, precision)
    weights, _ = least_squares([columns[term] for term in unknown], targets, allowed)
    found = dict(zip(unknown, weights, strict=True))

    for term, weight in (known | found).items():
        allowed += abs(weight) * ROUNDING[precision] * roundings[term] * (lengths[term] > 0)
    _, errors = least_squares([columns[term] for term in unknown], targets, allowed)
    misfit = np.max(norms(less(targets, found, columns)) / allowed)

    weights_now, errors_now, silent = dict(so_far.weights), dict(so_far.errors), set(so_far.silent)
    clear = {t: found[t] for t, error in zip(unknown, errors, strict=True) if abs(found[t]) > error}
    clear |= so_far.weights
    for term, error in zip(unknown, errors, strict=True):
        # A batch that gets no gradient at all is measured against the other.
        peers = [w for t, w in clear.items() if t.rows == term.rows] or list(clear.values())
        if error > UNSURE * max(map(abs, peers), default=0) and error > np.sqrt(NEVER_ZERO):
            continue
        if abs(found[term]) <= error:
            silent.add(term)
        else:
            weights_now[term], errors_now[term] = found[term], error
    return Fit(reading, weights_now, errors_now, frozenset(silent), float(misfit), network)


def scopes(claim: Claim, record: Record) -> list[list[str]]:
    """Where a form may hold: in every batch, or in one alone."""
    batches = [rows for rows in record.batches if any(t.rows == rows for t in claim.weights)]
    return [batches] + ([[rows] for rows in batches] if len(batches) > 1 else [])


def known_factors(record: Record) -> list[tuple[str, float]]:
    sizes = record.sizes(list(record.batches)[-1])
    return [
        (name, factor)
        for name in ("log_p_x", "kl_z")
        for factor in factor_mistakes(name, record, sizes).values()
    ]


def variations(
    record: Record, claim: Claim, network: str, reading: Reading, *, nearly: bool
) -> Iterator[list[Reading]]:
    """Groups of readings one step from this one, the likeliest and cheapest group first."""
    everywhere, *_ = every_scope = scopes(claim, record)
    enumerated = [rows for rows in everywhere if record.batches[rows].is_enumerated]

    def wrong_forms(slot: str, batches: list[str], *slots: str) -> list[Reading]:
        forms = [m for m in forms_for(slot, record) if m.kind != EPSILON and batches]
        return [reading.making(m, batches, *slots or [slot]) for m in forms]

    def epsilons(slot: str, batches: list[str] = everywhere) -> Iterator[list[Reading]]:
        if nearly and not any(slot == place for _, place in reading.mistakes):
            for mistake in forms_for(slot, record):
                if mistake.kind == EPSILON:
                    yield [reading.making(mistake, batches, slot)]

    def importance() -> Iterator[list[Reading]]:
        for batches in every_scope:
            if all(record.sizes(rows).samples > 1 for rows in batches):
                yield [reading.with_importance(batches)]

    other_views = [reading.with_view(network, view) for view in record.views[network][1:]]
    if network == "p_x":
        yield from importance()
        mixings = wrong_forms("classes", enumerated, *CLASS_SLOTS)
        mixings += wrong_forms("log_q_y", enumerated)
        yield mixings
        yield from ([other] for other in other_views)
        yield from (wrong_forms("log_p_x", batches) for batches in every_scope)
        yield from epsilons("log_p_x")
        for weighted in importance():  # a mistake inside that bound moves the draws' weights too
            yield [weighted[0].scaling(name, factor) for name, factor in known_factors(record)]
            kl_forms = wrong_forms("kl_z", everywhere)
            yield [form.with_importance(form.sampled) for form in kl_forms if form.sampled]
        for other in other_views:
            forms = mixings + wrong_forms("log_p_x", everywhere)
            yield [replace(form, views=other.views) for form in forms]
    elif network == "q_z":
        yield from ([reading.with_kl(batches, sampled=True)] for batches in every_scope)
        yield from importance()
        yield [reading.making(None, enumerated, *CLASS_SLOTS[1:])]
        other_views += [other.with_kl(everywhere, sampled=True) for other in other_views]
        yield other_views + wrong_forms("kl_z", everywhere)
        yield wrong_forms("classes", enumerated, *CLASS_SLOTS[1:])
        yield from (wrong_forms("kl_z", batches) for batches in every_scope[1:])
        for weighted in importance():  # with a reconstruction that was already averaged
            yield [weighted[0].scaling("log_p_x", 0)]
        yield from epsilons("kl_z")
    elif network == "p_y":
        yield from (wrong_forms("log_p_y", batches) for batches in every_scope)
        yield from epsilons("log_p_y")
    elif network == "q_y":
        if enumerated and ("unlabeled", CLASS_SLOTS[0]) not in reading.mistakes:
            yield [reading.making(q_y_detached, enumerated, *CLASS_SLOTS)]
        yield from (wrong_forms("log_q_y", batches) for batches in every_scope)
        if enumerated and len(everywhere) > 1:
            yield wrong_forms("classification", ["labeled"])
        if "p_x" not in record.views:
            yield wrong_forms("classes", enumerated, *CLASS_SLOTS)
        if "q_z" not in record.views:
            yield [reading.with_kl(everywhere, sampled=True)]
        yield from epsilons("log_q_y")
        yield from epsilons("log_p_x")
    else:
        if of_each(record.posterior, "draw"):
            yield [reading.with_kl([WEIGHTS], sampled=True)]
            other_views += [other.with_kl([WEIGHTS], sampled=True) for other in other_views]
        yield other_views + wrong_forms("weight_kl", [WEIGHTS])
        yield from epsilons("weight_kl", [WEIGHTS])


def fit_network(reference: ReferenceTerms, claim: Claim, network: str, so_far: Fit) -> list[Fit]:
    """The simplest fits at one network. If there is none, the one that came closest."""
    record = reference.record
    closest = solve(reference, claim, network, so_far.reading, so_far)
    if closest.fits:
        without_gradient = [
            term.rows for term in closest.silent - so_far.silent if term.name == "kl_z"
        ]
        if not without_gradient:
            return [closest]
        sampled = closest.reading.with_kl(without_gradient, sampled=True)  # either form is open
        return [closest, replace(closest, reading=sampled)]
    for _ in range(MAX_FORMS):
        start = closest
        nearly = start.misfit * TOLERANCE[record.precision] < NEARLY
        for readings in variations(record, claim, network, start.reading, nearly=nearly):
            tried = [solve(reference, claim, network, reading, so_far) for reading in readings]
            if fits := [fit for fit in tried if fit.fits]:
                return fits
            closest = min([closest, *tried], key=lambda fit: fit.misfit)
        if not closest.misfit < PROGRESS * start.misfit:
            break
    return [Fit(so_far.reading, so_far.weights, so_far.errors, so_far.silent, np.inf, network)]


def fit_gradients(reference: ReferenceTerms, claim: Claim, start: Reading) -> list[Fit]:
    """Every way to fit all the gradients. If there is none, those that got furthest."""
    fits = [Fit(start)]
    for network in NETWORKS:
        if network not in reference.record.views:
            continue
        tried = [new for fit in fits for new in fit_network(reference, claim, network, fit)]
        fits = [fit for fit in tried if fit.fits]
        if not fits:
            return tried
    return fits


def first_wrong_gradient(reference: ReferenceTerms, claim: Claim, network: str) -> str:
    """The key of the network's gradient that is furthest from the declared formula's."""
    view = reference.record.views[network][0]
    weights = {term: w for term, w in claim.weights.items() if reference.reaches(term, network)}
    columns = {t: view.pull_back(reference.gradient(t, network, Reading())) for t in weights}
    observed = [claim.sign * gradient.value for gradient in view.gradients]
    gaps = norms(less(observed, weights, columns)) / (norms(observed) + NEVER_ZERO)
    return view.gradients[int(np.argmax(gaps))].key
