"""The terms of a loss, and their gradients, as the reference computes them from a record.

Every term is signed as it enters a loss: the reconstruction is -log p(x|z), and the entropy -H.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
from autograd import grad

import bssl_ref as ref
from bssl_kit.oracle.mistakes.entry import EPSILON, WITH_LABEL_NETWORK, Mistake
from bssl_kit.oracle.mistakes.objective import with_marker_scored
from bssl_kit.oracle.mistakes.patching import Function, calling
from bssl_kit.oracle.mistakes.weights import sampled_weight_kl
from bssl_kit.oracle.record import WEIGHTS, Record, Slopes, View, of_each
from bssl_ref import Array, Terms


class Term(NamedTuple):
    rows: str
    name: str


WEIGHT_KL, CLASSIFICATION = Term(WEIGHTS, "weight_kl"), Term("labeled", "classification")
# The terms that one network's outputs decide, draw by draw, and the sign that makes each a loss.
NETWORK_OF = {"log_p_x": "p_x", "kl_z": "q_z", "log_p_y": "p_y", "weight_kl": WEIGHTS}
SIGN_OF = {"log_p_x": -1, "kl_z": 1, "log_p_y": -1, "weight_kl": 1}
PER_DRAW = ("log_p_x", "log_p_y", "kl_z")
ANY_SIZES = ref.Settings(n_labeled=1, n_unlabeled=1, alpha=1)
LARGEST_FLOAT32_LOGIT = 17  # past it, the sigmoid rounds to 1

# A slot is a place where a mistake can change a term's form: what it replaces, and in which caller.
SLOTS: dict[str, tuple[tuple[Function, ...], Function | None]] = {
    "log_p_x": ((ref.log_likelihood,), None),
    "kl_z": ((ref.analytic_kl, ref.sampled_kl), None),
    "log_p_y": ((ref.log_softmax,), ref.label_log_likelihood),
    "log_q_y": ((ref.log_softmax,), ref.labeled_elbo),
    "classes": ((ref.sum_over_classes,), None),
    "classification": ((ref.combine,), None),
    "weight_kl": ((ref.weight_kl, sampled_weight_kl), None),
}
KL_SLOTS = ("kl_z", "weight_kl")
SAMPLED_KLS = (ref.sampled_kl, sampled_weight_kl)
CLASS_SLOTS = tuple(f"classes of {name}" for name in PER_DRAW)  # Eq. 10, for each term


def forms_for(slot: str, record: Record) -> list[Mistake]:
    """The catalogue's wrong forms for a slot, as far as they apply to the record's model."""
    replaced, caller = SLOTS[slot]
    if slot == "log_p_y" and record.model not in WITH_LABEL_NETWORK:
        return []
    forms = [m for m in record.possible_mistakes if m.replaced in replaced]
    return [mistake for mistake in forms if caller is None or caller in mistake.callers]


@dataclass(frozen=True)
class Guess:
    """One guess at the form of every term."""

    sampled: frozenset[str] = frozenset()  # the batches, or WEIGHTS, whose KL is sampled
    importance: frozenset[str] = frozenset()  # the batches whose draws are importance weighted
    mistakes: dict[tuple[str, str], Mistake] = field(default_factory=dict)  # by batch and slot
    views: dict[str, View] = field(default_factory=dict)  # by network, where it is not the first
    inside: dict[str, float] = field(default_factory=dict)  # factors in the importance weights
    prior_std: float = 1.0  # of z
    noise_weight: float = 0.0  # on |noise|^2 / 2 in a KL of z that is only partly sampled
    is_surrogate: bool = False  # the value is the weighted mean that has that bound's gradient

    def with_kl(self, batches: Iterable[str], *, sampled: bool) -> Guess:
        """This guess with the KL in that form there, and no mistake of the other form."""
        now = self.sampled.union(batches) if sampled else self.sampled.difference(batches)
        mistakes = {
            (rows, slot): mistake
            for (rows, slot), mistake in self.mistakes.items()
            if slot not in KL_SLOTS or (mistake.replaced in SAMPLED_KLS) == (rows in now)
        }
        return replace(self, sampled=now, importance=self.importance & now, mistakes=mistakes)

    def with_importance(self, batches: Iterable[str]) -> Guess:
        batches = frozenset(batches)
        return replace(self.with_kl(batches, sampled=True), importance=self.importance | batches)

    def with_view(self, network: str, view: View) -> Guess:
        return replace(self, views=self.views | {network: view})

    def making(self, mistake: Mistake | None, batches: Iterable[str], *slots: str) -> Guess:
        """This guess with the mistake in those slots, or with none there."""
        places = [(rows, slot) for rows in batches for slot in slots]
        mistakes = {place: m for place, m in self.mistakes.items() if place not in places}
        if mistake is None:
            return replace(self, mistakes=mistakes)
        guess = replace(self, mistakes=mistakes | dict.fromkeys(places, mistake))
        if slots[0] in KL_SLOTS:  # each wrong KL is one form or the other
            return guess.with_kl(batches, sampled=mistake.replaced in SAMPLED_KLS)
        return guess

    def function(self, rows: str, slot: str, right: Function) -> Function:
        mistake = self.mistakes.get((rows, slot))
        return mistake.replacement if mistake else right

    def departures(self) -> list[Mistake]:
        """Its mistakes, each once."""
        of_views = [view.mistake for view in self.views.values() if view.mistake]
        return list(dict.fromkeys([*of_views, *self.mistakes.values()]))


def sensitivity(name: str, outputs: Terms, x: Array) -> Array:
    """What a term loses on each draw, in epsilons, to the rounding of the outputs that it reads."""

    def of_gaussian(value: Array, mean: Array, log_var: Array) -> Array:
        return np.sum(np.abs((value - mean) * mean) * np.exp(-log_var), axis=-1)

    if name == "kl_z":
        return of_gaussian(outputs["z"], outputs["q_z_mean"], outputs["q_z_log_var"])
    if name != "log_p_x":
        return np.abs(outputs["p_y_logits" if name == "log_p_y" else "q_y_logits"]).max(axis=-1)
    if "p_x_mean" in outputs:
        return of_gaussian(x, outputs["p_x_mean"], outputs["p_x_log_var"])
    odds = np.exp(np.minimum(outputs["p_x_logits"], LARGEST_FLOAT32_LOGIT))
    return np.sum((1 - x) * odds, axis=-1)  # in log(1 - sigmoid(logits))


class Part:
    """A term's value at each draw. Each depends on that draw's outputs alone, so one pass back
    gives the gradients of all."""

    def __init__(self, function: Callable[[Terms], Array], outputs: Terms) -> None:
        self.function, self.outputs = function, outputs

    @cached_property
    def value(self) -> Array:
        return np.asarray(self.function(self.outputs))

    @cached_property
    def slopes(self) -> Terms:
        return grad(lambda outputs: anp.sum(self.function(outputs)))(self.outputs)


class ReferenceTerms:
    """Computes a record's terms under any guess, and keeps the costly parts."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.settings = replace(ANY_SIZES, likelihood=record.likelihood)
        self.parts: dict[Any, Part] = {}
        self.roundings: dict[Term, Array] = {}

    def view(self, network: str, guess: Guess) -> View:
        return guess.views.get(network) or self.record.views[network][0]

    # ---- Draw by draw ----

    def part(self, term: Term, guess: Guess) -> Part:
        network = NETWORK_OF[term.name]
        view = self.view(network, guess) if network in self.record.views else None
        is_sampled = term.rows in guess.sampled and network in ("q_z", WEIGHTS)
        key = term, guess.mistakes.get(term), is_sampled, view, guess.prior_std, guess.noise_weight
        if key not in self.parts:
            if term == WEIGHT_KL:
                outputs = self.record.posterior | (view.outputs().get(WEIGHTS, {}) if view else {})
            else:
                outputs = self.record.batches[term.rows].outputs
                outputs = outputs | (view.outputs().get(term.rows, {}) if view else {})
                prefixes = (network, "z") if network == "q_z" else network
                outputs = {name: a for name, a in outputs.items() if name.startswith(prefixes)}
            self.parts[key] = Part(partial(getattr(self, term.name), term.rows, guess), outputs)
        return self.parts[key]

    def log_p_x(self, rows: str, guess: Guess, outputs: Terms) -> Array:
        log_likelihood = guess.function(rows, "log_p_x", ref.log_likelihood)
        return log_likelihood(outputs, self.record.batches[rows].x, self.settings)

    def log_p_y(self, rows: str, guess: Guess, outputs: Terms) -> Array:
        log_softmax = guess.function(rows, "log_p_y", ref.log_softmax)
        log_likelihood = calling(ref.label_log_likelihood, ref.log_softmax, log_softmax)
        return log_likelihood(outputs["p_y_logits"], self.record.batches[rows].y_one_hot)

    def kl_z(self, rows: str, guess: Guess, outputs: Terms) -> Array:
        unit = guess.prior_std  # a KL is the same in any units: here, the prior's
        q_z = outputs["q_z_mean"] / unit, outputs["q_z_log_var"] - 2 * np.log(unit)
        if rows in guess.sampled:
            kl = guess.function(rows, "kl_z", ref.sampled_kl)(outputs["z"][None] / unit, *q_z)
        else:
            kl = guess.function(rows, "kl_z", ref.analytic_kl)(*q_z)
        if not guess.noise_weight:
            return kl
        drawn = self.record.batches[rows].outputs
        squares = (drawn["z"] - drawn["q_z_mean"]) ** 2 * np.exp(-drawn["q_z_log_var"])
        return kl + guess.noise_weight * np.sum(squares - 1, axis=-1) / 2

    def weight_kl(self, rows: str, guess: Guess, posterior: Terms) -> Array:
        unit = self.record.declared.prior_std
        if rows in guess.sampled:
            mean, log_var = (ref.flatten(of_each(posterior, name)) for name in ("mean", "log_var"))
            arrays = zip(of_each(posterior, "draw"), of_each(posterior, "mean"), strict=True)
            draws = anp.concatenate([anp.reshape(d, (-1, m.size)) for d, m in arrays], axis=1)
            estimate = guess.function(rows, "weight_kl", sampled_weight_kl)
            return anp.mean(anp.array([estimate(draw, mean, log_var, unit) for draw in draws]))
        means = [mean / unit for mean in of_each(posterior, "mean")]  # in the prior's units
        log_vars = [log_var - 2 * np.log(unit) for log_var in of_each(posterior, "log_var")]
        return guess.function(rows, "weight_kl", ref.weight_kl)(means, log_vars)

    def per_draw(self, term: Term, guess: Guess) -> Array:
        return SIGN_OF[term.name] * self.part(term, guess).value

    # ---- Over the draws, the classes and the rows ----

    def per_class(self, term: Term, guess: Guess, per_draw: Array) -> Array:
        """The mean over draws, or the term's share of the importance-weighted bound.

        That bound's gradient weighs the draws by their normalised importance. Its value exceeds
        that weighted mean by a remainder, which is counted with the KL.
        """
        if term.rows not in guess.importance:
            return anp.mean(per_draw, axis=0)
        beta = self.record.declared.kl_z_weight
        losses = {name: self.per_draw(Term(term.rows, name), guess) for name in PER_DRAW}
        losses = {name: guess.inside.get(name, 1) * loss for name, loss in losses.items()}
        log_weights = -(losses["log_p_x"] + losses["log_p_y"] + beta * losses["kl_z"])
        log_total = np.logaddexp.reduce(log_weights, axis=0)
        shares = np.exp(log_weights - log_total)
        weighted = anp.sum(shares * per_draw, axis=0)
        if term.name != "kl_z" or beta == 0 or guess.is_surrogate:
            return weighted
        remainder = log_total - np.log(len(shares)) - np.sum(shares * log_weights, axis=0)
        return weighted - remainder / beta

    def q_y(self, rows: str, guess: Guess, logits: Terms) -> tuple[Array, Array]:
        """q(y|x) and its logarithm. An epsilon pads only the logarithm."""
        log_q_y = guess.function(rows, "log_q_y", ref.log_softmax)(logits[rows])
        mistake = guess.mistakes.get((rows, "log_q_y"))
        if mistake and mistake.kind == EPSILON:
            return ref.softmax(logits[rows]), log_q_y
        return anp.exp(log_q_y), log_q_y

    @cached_property
    def logits(self) -> Terms:
        outputs = {rows: batch.outputs for rows, batch in self.record.batches.items()}
        return {rows: out["q_y_logits"] for rows, out in outputs.items() if "q_y_logits" in out}

    def per_row(self, term: Term, guess: Guess, per_draw: Any, logits: Terms) -> Array:
        if term == WEIGHT_KL:
            return per_draw
        batch = self.record.batches[term.rows]
        if term.name in PER_DRAW:
            per_class = self.per_class(term, guess, per_draw)
            if not batch.is_enumerated:
                return per_class
            expect = guess.function(term.rows, f"classes of {term.name}", ref.sum_over_classes)
            return expect(self.q_y(term.rows, guess, logits)[0], per_class)
        q_y, log_q_y = self.q_y(term.rows, guess, logits)
        if term.name == "entropy":
            return -ref.class_entropy(q_y, log_q_y)
        if term.name == "log_q_y":
            return -log_q_y
        log_q_of_label = anp.sum(batch.y_one_hot * log_q_y, axis=-1)
        if term in guess.mistakes:
            return -with_marker_scored(log_q_of_label, self.q_y("unlabeled", guess, logits)[1])
        return -log_q_of_label

    def value(self, term: Term, guess: Guess, level: str = "mean") -> Array:
        """The term for each of the "draws", "classes" or "rows", or its "mean" over the rows."""
        per_draw: Any = self.per_draw(term, guess) if term.name in NETWORK_OF else None
        if level == "draws":
            return per_draw
        if level == "classes":
            return self.per_class(term, guess, per_draw)
        per_row = self.per_row(term, guess, per_draw, self.logits)
        return np.asarray(per_row if level == "rows" else np.mean(per_row))

    # ---- Gradients of a term's mean ----

    def draw_weights(self, term: Term, guess: Guess) -> Array:
        """How much each draw counts in the term's mean."""

        def mean(per_draw: Array) -> Any:
            return anp.mean(self.per_row(term, guess, per_draw, self.logits))

        return grad(mean)(self.per_draw(term, guess))

    def reaches(self, term: Term, network: str) -> bool:
        if network != "q_y":
            return NETWORK_OF.get(term.name) == network
        if term.name in PER_DRAW:
            return self.record.batches[term.rows].is_enumerated
        return term != WEIGHT_KL

    def gradient(self, term: Term, network: str, guess: Guess) -> Slopes:
        """At that network's outputs, with all other outputs held still."""
        if network == "q_y":
            per_draw = self.per_draw(term, guess) if term.name in PER_DRAW else None

            def mean(logits: Terms) -> Any:
                untouched = 0 * sum(anp.sum(a) for a in logits.values())  # keeps autograd quiet
                return anp.mean(self.per_row(term, guess, per_draw, logits)) + untouched

            return {(rows, "q_y_logits"): g for rows, g in grad(mean)(self.logits).items()}
        weights = SIGN_OF[term.name] * self.draw_weights(term, guess)[..., None]
        slopes = self.part(term, guess).slopes
        return {(term.rows, name): weights * slope for name, slope in slopes.items()}

    # ---- What rounding in the user's code can do, in units of its epsilon ----

    def gradient_rounding(self, term: Term, network: str, guess: Guess) -> float:
        """The norm of the numbers that cancel on the way to the term's gradient."""
        if network == "q_y":
            q_y = ref.softmax(self.logits[term.rows])
            size = 1 + abs(self.value(term, guess))
            return float(size * np.linalg.norm(q_y) / len(q_y))
        outputs = self.part(term, guess).outputs
        width = max(a.shape[-1] if a.ndim else 1 for a in outputs.values())
        size = np.linalg.norm(self.draw_weights(term, guess)) * np.sqrt(width)
        if network == "q_z" and term.rows in guess.sampled:
            narrowness = (1 + outputs["q_z_mean"] ** 2) * np.exp(-outputs["q_z_log_var"])
            size *= 1 + np.sqrt(np.mean(narrowness))
        if network == WEIGHTS and term.rows in guess.sampled:
            size += np.linalg.norm(np.exp(-ref.flatten(of_each(outputs, "log_var")) / 2))
        return float(size)

    def value_rounding(self, term: Term, guess: Guess) -> Array:
        """For each draw, how far the term moves when the outputs that it reads are rounded."""
        if term == WEIGHT_KL or (term.name == "kl_z" and term.rows not in guess.sampled):
            return np.zeros(1)
        if term not in self.roundings:
            batch = self.record.batches[term.rows]
            self.roundings[term] = sensitivity(term.name, batch.outputs, batch.x)
        return self.roundings[term]
