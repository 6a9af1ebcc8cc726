"""Say what fitted weights amount to: an overall factor, and the known factors on single terms."""

from dataclasses import dataclass, field
from itertools import combinations

from bssl_kit.oracle.formula.claims import TOTALS, Claim, Weights
from bssl_kit.oracle.formula.fitting import GradientFit
from bssl_kit.oracle.formula.terms import CLASSIFICATION, WEIGHT_KL, Term
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.record import Record

SAME = 2e-4  # two factors this close, relatively, are equal
# Of the ways to read some weights, the cheapest is taken.
NAMED, UNNAMED, UNNATURAL_SCALE, NOT_THE_RECONSTRUCTIONS_SCALE = 1.0, 3.0, 0.5, 0.01


@dataclass
class Departure:
    """A term, or a whole batch's bound, whose weight is `factor` times what it should be."""

    term: Term
    factor: float
    mistakes: list[Mistake]  # those that give this factor; none if it has no name


@dataclass
class Weighting:
    weights: Weights  # on every term: fitted where the gradients show it, and else as declared
    scales: dict[str, float]  # each batch's overall factor
    departures: list[Departure] = field(default_factory=list)
    alternatives: list[Mistake] = field(default_factory=list)  # from readings that are as simple
    cost: float = 0.0

    @property
    def scale(self) -> float:
        """The overall factor: the unlabeled batch's, if there is one."""
        return list(self.scales.values())[-1] if self.scales else 1.0


def departures_of(term: Term, factor: float, error: float, record: Record) -> list[Departure]:
    """Nothing if the factor is 1. Otherwise it, with the one or two mistakes that give it."""

    def is_close(natural: float) -> bool:
        return abs(factor - natural) <= error + SAME * abs(natural)

    if is_close(1):
        return []
    known = record.factor_mistakes(term.name, term.rows)
    mistakes = [mistake for mistake, natural in known.items() if is_close(natural)]
    for a, b in combinations(known, 2):
        if not mistakes and known[a] * known[b] and is_close(known[a] * known[b]):
            mistakes = [a, b]
    return [Departure(term, factor, mistakes)]


def cost_of(departures: list[Departure]) -> float:
    return sum(NAMED if d.mistakes else UNNAMED for d in departures)


def read_bound(
    ratios: Weights, errors: Weights, record: Record, rows: str
) -> list[tuple[float, list[Departure], float]]:
    """The simplest readings of a bound: its overall factor, the departures from it, their cost."""
    n_rows = record.sizes(rows).rows
    natural = [1, n_rows, 1 / n_rows]
    first_ratio = next(iter(ratios.values()))
    readings = []
    for scale in [abs(ratio) for ratio in ratios.values()] + natural:
        departures = []
        for term, ratio in ratios.items():
            departures += departures_of(term, ratio / scale, errors[term] / scale, record)
        cost = cost_of(departures)
        if not any(abs(scale / value - 1) < SAME for value in natural):
            cost += UNNATURAL_SCALE * any(d.mistakes for d in departures)
        if abs(scale / abs(first_ratio) - 1) > SAME:
            cost += NOT_THE_RECONSTRUCTIONS_SCALE
        readings.append((scale, departures, cost))
    readings.sort(key=lambda reading: reading[-1])
    return [r for r in readings if r[-1] <= readings[0][-1] + 2 * NOT_THE_RECONSTRUCTIONS_SCALE]


def read_weights(fit: GradientFit, claim: Claim, record: Record) -> Weighting:
    weighting = Weighting({}, {})
    ratios, errors = {}, {}
    for term, weight in fit.weights.items():
        if claim.weights[term]:
            ratios[term] = weight / claim.weights[term]
            errors[term] = fit.errors[term] / abs(claim.weights[term])
        else:  # declared to be absent
            weighting.departures.append(Departure(term, float("inf"), []))

    for rows in record.batches:
        terms = [t for t in ratios if t.rows == rows and t not in (CLASSIFICATION, *claim.free)]
        if terms and claim.is_scalable:
            of_bound = {term: ratios[term] for term in terms}
            (scale, departures, cost), *others = read_bound(of_bound, errors, record, rows)
            weighting.scales[rows] = scale
            weighting.alternatives += [m for _, ds, _ in others for d in ds for m in d.mistakes]
            weighting.departures += departures
            weighting.cost += cost

    rest, as_written = [], []
    labeled_weight_is_free = claim.key == TOTALS[0] and record.declared.labeled_weight is None
    if len(weighting.scales) == 2 and not labeled_weight_is_free:
        factor = weighting.scales["labeled"] / weighting.scale
        rest += departures_of(Term("labeled", "labeled"), factor, 0, record)
    for term, ratio in ratios.items():
        factor, error = ratio / weighting.scale, errors[term] / weighting.scale
        if term in claim.free:  # any positive weight will do
            rest += departures_of(term, -1 if ratio < 0 else 1, 0, record)
        elif term == WEIGHT_KL and record.was_watched and abs(ratio - 1) <= errors[term] + SAME:
            as_written.append(term)  # declared as its coefficient, whatever the bounds' are
        elif term in (CLASSIFICATION, WEIGHT_KL) or not claim.is_scalable:
            rest += departures_of(term, factor, error, record)
    weighting.departures += rest
    weighting.cost += cost_of(rest)

    as_fitted = {*claim.free, *as_written, *(d.term for d in weighting.departures)}
    for term, weight in claim.weights.items():
        scale = weighting.scales.get(term.rows, weighting.scale)
        declared = weight * (weighting.scale if term == CLASSIFICATION else scale)
        weighting.weights[term] = fit.weights.get(term, declared) if term in as_fitted else declared
    return weighting
