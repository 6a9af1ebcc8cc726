"""Find each term's weight from the user's gradients, one network at a time.

A gradient gives thousands of equations for a weight or two, so the residual must vanish. Where it
does not, wrong forms of the terms are tried until it does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from bssl_kit.oracle.formula.claims import Claim, Weights
from bssl_kit.oracle.formula.terms import CLASS_SLOTS, Guess, ReferenceTerms, Term, forms_for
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
Groups = Iterator[list[Guess]]


@dataclass(frozen=True)
class GradientFit:
    guess: Guess = field(default_factory=Guess)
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
    reference: ReferenceTerms, claim: Claim, network: str, guess: Guess, so_far: GradientFit
) -> GradientFit:
    """Fit, at one network, the weights that earlier networks left unknown."""
    precision, view = reference.record.precision, reference.view(network, guess)
    terms = [term for term in claim.weights if reference.reaches(term, network)]
    columns = {term: view.pull_back(reference.gradient(term, network, guess)) for term in terms}
    lengths = {term: norms(column) for term, column in columns.items()}
    if not all(np.isfinite(length).all() for length in lengths.values()):
        return GradientFit(guess, misfit=np.inf, network=network)
    roundings = {term: reference.gradient_rounding(term, network, guess) for term in terms}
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
    return GradientFit(guess, weights_now, errors_now, frozenset(silent), float(misfit), network)


def scopes(batches: list[str]) -> list[list[str]]:
    """Where a form may hold: in every batch, or in one alone."""
    return [batches] + ([[rows] for rows in batches] if len(batches) > 1 else [])


@dataclass
class Steps:
    """The ways to change a guess by one step, at each network.

    Each yields groups of guesses to try together: right forms first, and cheap before costly.
    """

    record: Record
    everywhere: list[str]  # the batches of the result
    guess: Guess
    views: list[Guess]  # the guess, under each other reading of the network's outputs
    is_near: bool  # near enough for an epsilon to close the gap

    def __post_init__(self) -> None:
        self.scopes, batches = scopes(self.everywhere), self.record.batches
        self.enumerated = [rows for rows in self.everywhere if batches[rows].is_enumerated]

    def wrong(self, slot: str, batches: list[str], *slots: str) -> list[Guess]:
        forms = [m for m in forms_for(slot, self.record) if m.kind != EPSILON and batches]
        return [self.guess.making(m, batches, *slots or [slot]) for m in forms]

    def wrong_forms(self, slot: str) -> list[list[Guess]]:
        return [self.wrong(slot, batches) for batches in self.scopes]

    def wrong_mixing(self) -> list[Guess]:
        of_classes = self.wrong("classes", self.enumerated, *CLASS_SLOTS)
        return of_classes + self.wrong("log_q_y", self.enumerated)

    def epsilons(self, slot: str) -> Groups:
        is_open = self.is_near and not any(slot == place for _, place in self.guess.mistakes)
        forms = [m for m in forms_for(slot, self.record) if m.kind == EPSILON and is_open]
        batches = [WEIGHTS] if slot == "weight_kl" else self.everywhere
        return ([self.guess.making(mistake, batches, slot)] for mistake in forms)

    def importance_weighted(self) -> list[Guess]:
        several = [s for s in self.scopes if all(self.record.sizes(r).samples > 1 for r in s)]
        return [self.guess.with_importance(batches) for batches in several]

    def at_p_x(self) -> Groups:
        yield from ([guess] for guess in self.importance_weighted() + self.views)
        yield self.wrong_mixing()
        yield from self.wrong_forms("log_p_x")
        yield from self.epsilons("log_p_x")
        kls = [kl for kl in self.wrong("kl_z", self.everywhere) if kl.sampled]
        for weighted in self.importance_weighted():  # with a mistake inside the weights
            for name in "log_p_x", "kl_z":
                factors = self.record.factor_mistakes(name, self.everywhere[-1]).values()
                yield [replace(weighted, inside={name: factor}) for factor in factors]
            yield [kl.with_importance(kl.sampled) for kl in kls]
        forms = self.wrong_mixing() + self.wrong("log_p_x", self.everywhere)
        for other_scale in self.views:
            yield [replace(form, views=other_scale.views) for form in forms]

    def at_q_z(self) -> Groups:
        yield from ([self.guess.with_kl(batches, sampled=True)] for batches in self.scopes)
        yield from ([guess] for guess in self.importance_weighted())
        yield [self.guess.making(None, self.enumerated, *CLASS_SLOTS[1:])]  # a rightly mixed KL
        sampled = [view.with_kl(self.everywhere, sampled=True) for view in self.views]
        yield self.views + sampled + self.wrong("kl_z", self.everywhere)
        yield self.wrong("classes", self.enumerated, *CLASS_SLOTS[1:])
        yield from self.wrong_forms("kl_z")[1:]
        for weighted in self.importance_weighted():  # with the KL alone inside the weights
            yield [replace(weighted, inside={"log_p_x": 0})]
        yield from self.epsilons("kl_z")

    def at_p_y(self) -> Groups:
        yield from self.wrong_forms("log_p_y")
        yield from self.epsilons("log_p_y")

    def at_q_y(self) -> Groups:
        # If only one half of the KL is sampled, the encoder's gradient is that of one of the usual
        # forms. The value differs from that form's by the squared noise, whose mean is constant.
        yield [replace(self.guess, noise_weight=1 if self.guess.sampled else -1)]
        if self.enumerated and ("unlabeled", CLASS_SLOTS[0]) not in self.guess.mistakes:
            yield [self.guess.making(q_y_detached, self.enumerated, *CLASS_SLOTS)]
        yield from self.wrong_forms("log_q_y")
        if self.enumerated and len(self.everywhere) > 1:
            yield self.wrong("classification", ["labeled"])
        if "p_x" not in self.record.views:  # its gradient would have settled this
            yield self.wrong_mixing()
        if "q_z" not in self.record.views:
            yield [self.guess.with_kl(self.everywhere, sampled=True)]
        yield from self.epsilons("log_q_y")
        yield from self.epsilons("log_p_x")

    def at_weights(self) -> Groups:
        forms = [self.guess, *self.views] if of_each(self.record.posterior, "draw") else []
        sampled = [guess.with_kl([WEIGHTS], sampled=True) for guess in forms]
        yield sampled[:1]
        yield self.views + sampled[1:] + self.wrong("weight_kl", [WEIGHTS])
        yield from self.epsilons("weight_kl")


def fit_network(
    reference: ReferenceTerms, claim: Claim, network: str, so_far: GradientFit
) -> list[GradientFit]:
    """The simplest fits at one network. If there is none, the one that came closest."""
    record = reference.record
    closest = solve(reference, claim, network, so_far.guess, so_far)
    if closest.fits:
        without_gradient = [t.rows for t in closest.silent - so_far.silent if t.name == "kl_z"]
        if not without_gradient:
            return [closest]
        sampled = closest.guess.with_kl(without_gradient, sampled=True)  # either form is open
        return [closest, replace(closest, guess=sampled)]
    for _ in range(MAX_FORMS):
        start = closest
        is_near = start.misfit * TOLERANCE[record.precision] < NEARLY
        views = [start.guess.with_view(network, view) for view in record.views[network][1:]]
        steps = Steps(record, claim.batches, start.guess, views, is_near)
        for guesses in getattr(steps, f"at_{network}")():
            tried = [solve(reference, claim, network, guess, so_far) for guess in guesses]
            if fits := [fit for fit in tried if fit.fits]:
                return fits
            closest = min([closest, *tried], key=lambda fit: fit.misfit)
        if not closest.misfit < PROGRESS * start.misfit:
            break
    return [replace(so_far, misfit=np.inf, network=network)]


def fit_gradients(reference: ReferenceTerms, claim: Claim, start: Guess) -> list[GradientFit]:
    """Every way to fit all the gradients. If there is none, those that got furthest."""
    fits = [GradientFit(start)]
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
    columns = {t: view.pull_back(reference.gradient(t, network, Guess())) for t in weights}
    observed = [claim.sign * gradient.value for gradient in view.gradients]
    gaps = norms(less(observed, weights, columns)) / (norms(observed) + NEVER_ZERO)
    return view.gradients[int(np.argmax(gaps))].key
