"""Compare a user's results for a case with the reference's, and explain the first that differs."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product, takewhile

import numpy as np

import bssl_ref as ref
from bssl_kit.archive import Arrays
from bssl_kit.oracle import evaluate
from bssl_kit.oracle.differences import agrees, pattern, worst_entry
from bssl_kit.oracle.keys import meaning
from bssl_kit.oracle.mistakes.entry import CONSTANT, Mistake
from bssl_kit.oracle.mistakes.patching import Function, Patch, patched
from bssl_kit.oracle.mistakes.planting import case_sizes, planted
from bssl_kit.oracle.report import Report, blame, doubt, fail, some
from bssl_kit.stein import plain as stein
from bssl_ref import Array

# docs/format.md explains the tolerances.
VALUE_TOLERANCE = {"float64": 1e-9, "float32": 1e-5}
GRADIENT_TOLERANCE = {"float64": 1e-9, "float32": 1e-4}
ROUNDING_RUNS, ROUNDING_MARGIN = 4, 10
EPSILONS_OF_LARGEST_GRADIENT = 4
BLIND_SHARE, BLIND_TOLERANCES = 0.001, 30
WRONG_VALUE_ROUNDING = 1e-5  # a wrong value, and so its rounding, can dwarf the right one
SCALED = ("value/objective", "grad/")  # the keys that an overall factor multiplies
KEYS_TRIED_WITH_MISTAKES = 2  # the objective and one gradient, since each costs many runs
LEFT_OVER = 0.1  # a cause must explain all but this share of the difference


@dataclass(frozen=True)
class Comparison:
    case: Arrays
    got: Arrays
    expected: Arrays  # in the order of computation
    allowed: Arrays

    def run(self, patch: Patch, keys: Collection[str]) -> Arrays:
        return patched(evaluate, patch).evaluate(self.case, keys)

    def wrong(self) -> list[str]:
        keys = [key for key in self.expected if key in self.got]
        return [k for k in keys if not agrees(self.got[k], self.expected[k], self.allowed[k])]

    def reproduced(self, patch: Patch, keys: Collection[str]) -> set[str]:
        """Which of these keys the reference gives as the user does, once patched."""
        values = self.run(patch, keys)
        return {key for key in keys if agrees(self.got[key], values[key], self.allowed[key])}

    def is_explained(self, patch: Patch, key: str) -> bool:
        """Fitting inside the tolerance is not enough: most of the difference must go."""
        got, value = self.got[key], self.run(patch, [key])[key]
        if not agrees(got, value, self.allowed[key]):
            return False
        return np.linalg.norm(got - value) <= LEFT_OVER * np.linalg.norm(got - self.expected[key])


def rounding(precision: str, seed: int) -> Patch:
    """Swaps that move the main intermediate values by about one rounding error."""
    rng, epsilon = np.random.default_rng(seed), np.finfo(precision).eps

    def blurred(function: Function, *args: Array) -> Array:
        exact = function(*args)
        return exact * (1 + epsilon * rng.standard_normal(exact.shape))

    functions: list[Function] = [ref.dense, ref.reparameterize, stein.attraction, stein.repulsion]
    return {function: partial(blurred, function) for function in functions}


def tolerances(comparison: Comparison, precision: str) -> tuple[Arrays, Arrays]:
    """How far each entry may be off, and where that is too far for the entry to count."""
    keys, expected = comparison.got, comparison.expected
    reruns = [comparison.run(rounding(precision, seed), keys) for seed in range(ROUNDING_RUNS)]
    largest = max((abs(a).max() for k, a in expected.items() if k.startswith("grad/")), default=0)
    allowed, blind = {}, {}
    for key in keys:
        size = np.abs(expected[key])
        typical = np.median(size[size > 0]) if size.any() else 0.0
        moved = np.max([abs(rerun[key] - reruns[0][key]) for rerun in reruns], axis=0)
        extra = ROUNDING_MARGIN * moved
        if key.startswith("grad/"):
            usual = GRADIENT_TOLERANCE[precision] * (size + typical)
            extra = extra + EPSILONS_OF_LARGEST_GRADIENT * np.finfo(precision).eps * largest
        else:
            usual = VALUE_TOLERANCE[precision] * (size + max(typical, 1))
        allowed[key] = usual + extra
        blind[key] = extra > BLIND_SHARE * size + BLIND_TOLERANCES * usual
    return allowed, blind


def best_causes(
    comparison: Comparison, suspects: Iterable[tuple[Mistake, Patch]]
) -> tuple[list[Mistake], set[str]]:
    """The mistakes that explain the first difference and the most of the rest, and those keys."""
    first = comparison.wrong()[0]
    fits = [
        (mistake, comparison.reproduced(patch, comparison.got))
        for mistake, patch in suspects
        if comparison.is_explained(patch, first)
    ]
    best = max((keys for _, keys in fits), key=len, default=set())
    causes = {mistake.name: mistake for mistake, keys in fits if len(keys) == len(best)}
    return list(causes.values()), best


def without(constant: Patch, comparison: Comparison) -> Comparison:
    """The comparison, once a harmless constant has been taken out of the user's results."""
    shifted, expected = comparison.run(constant, comparison.got), comparison.expected
    rest = {
        key: a - shifted[key] + expected[key]
        for key, a in comparison.got.items()
        if a.shape == expected[key].shape
    }
    return replace(comparison, got=rest)


def diagnose(comparison: Comparison) -> tuple[list[Mistake], list[Mistake], set[str]]:
    """Any harmless constant, the mistakes that fit beside it, and the keys that they explain."""
    case, wrong = comparison.case, comparison.wrong()
    causes, explained = best_causes(comparison, planted(case))
    if not causes:
        causes, explained = best_causes(comparison, planted(case, one_batch=True))
    if explained.issuperset(wrong) or any(mistake.kind != CONSTANT for mistake in causes):
        return [], causes, explained
    for constant, patch in planted(case):
        if constant.kind != CONSTANT or (causes and constant not in causes):
            continue
        rest = without(patch, comparison)
        is_present = any(not np.array_equal(a, comparison.got[k]) for k, a in rest.got.items())
        if is_present and rest.wrong():
            others, keys = best_causes(rest, planted(case))
            if len(keys) > len(explained):
                return [constant], others, keys
    return [], causes, explained


def name_causes(report: Report, comparison: Comparison) -> set[str]:
    """Report the known mistakes that fit, and return the keys that they explain."""
    constants, causes, explained = diagnose(comparison)
    if not causes:
        return explained
    for constant in constants:
        blame(report, constant, "That is not all:")
    # A mistake that would also have changed a value that is right was not made everywhere.
    wrong = comparison.wrong()
    supplied = [key for key in comparison.expected if key in comparison.got]
    right = [key for key in supplied if key not in explained and key not in wrong]
    if right and wrong[0].startswith("grad/") and not right[0].startswith("grad/"):
        symptoms = " or ".join(mistake.symptom for mistake in causes)
        blame(report, "term_detached", f"The gradient is as if {symptoms}.")
        return explained
    if len(causes) > 1:
        report.lines.append("  These values cannot tell the following apart:")
    for mistake in causes:
        blame(report, mistake)
    if right:
        report.lines.append(f"  {right[0]} is right, so this happens in only some places.")
    return explained


def explain(report: Report, comparison: Comparison, wrong: list[str]) -> set[str]:
    """Lead with wrong[0], name its cause if one fits, and return the keys that it explains."""
    first, *later = wrong
    arrays = comparison.got[first], comparison.expected[first], comparison.allowed[first]
    fail(report, first, f"differs. It is {meaning(first)}.")
    report.lines.append("  " + worst_entry(*arrays))

    reported = set(takewhile(lambda key: key != first, comparison.wrong()))
    got = {key: a for key, a in comparison.got.items() if key not in reported}
    slack = dict(comparison.allowed)
    for key, a in got.items():
        if a.shape == slack[key].shape:
            slack[key] = slack[key] + WRONG_VALUE_ROUNDING * abs(a - comparison.expected[key])
    explained = name_causes(report, replace(comparison, got=got, allowed=slack))
    if not explained:
        report.lines.append("  " + pattern(first, *arrays))
    for title, keys in [
        ("Its consequences", [key for key in later if key in explained]),
        ("Also different, perhaps as consequences", [key for key in later if key not in explained]),
    ]:
        if keys:
            report.lines.append(f"  {title}: {some(keys)}")
    return explained


def explain_all(comparison: Comparison) -> tuple[Report, set[str]]:
    """A report of the differences, and which of SCALED no known mistake explains."""
    report, wrong = Report(), comparison.wrong()
    # Neither Gibbs nor Adam depends on the objective, so each has a first difference of its own.
    gibbs = [key for key in wrong if "/gibbs/" in key]
    adam = [key for key in wrong if "/adam/" in key]
    bounds = [key for key in wrong if key not in gibbs + adam]
    explained: set[str] = set()
    for keys in bounds, gibbs, adam:
        if keys and keys[0] not in explained:
            explained |= explain(report, comparison, keys)
    return report, {key for key in wrong if key.startswith(SCALED)} - explained


def usual_factors(case: Arrays) -> dict[float, str]:
    """The factors that a choice of reduction gives, and the name of each."""
    sizes = case_sizes(case, "unlabeled")
    counts = sizes.total, sizes.total + case_sizes(case, "labeled").total, sizes.all_rows
    others = [sizes.rows / sizes.total, *(1 / (n * sizes.features) for n in counts)]
    per_row = {1 / n: "objective_per_row" for n in counts}
    return dict.fromkeys(others, "objective_rescaled") | per_row | {1: ""}


def possible_factors(comparison: Comparison, keys: list[str]) -> Iterator[float]:
    """Overall factors under which one of the keys is right, or is what a known mistake gives."""
    references = [(key, comparison.expected[key]) for key in keys]
    suspects = product(keys[:KEYS_TRIED_WITH_MISTAKES], planted(comparison.case))
    mistaken = ((key, comparison.run(patch, [key])[key]) for key, (_, patch) in suspects)
    for key, reference in chain(references, mistaken):
        got, gap = comparison.got[key], abs(reference - comparison.expected[key])
        ratio = np.vdot(got, reference) / np.vdot(reference, reference)
        factors = [np.sign(ratio) * size for size in usual_factors(comparison.case)]
        factors += [ratio] if got.size > 1 else []  # any one number is a multiple of another
        allowed = comparison.allowed[key] + WRONG_VALUE_ROUNDING * gap
        yield from [factor for factor in factors if agrees(got / factor, reference, allowed)][:1]


def with_factor_named(comparison: Comparison, factor: float, rest: Report) -> Report:
    """`rest` is the report on the results once the factor is divided out."""
    report = Report(first_difference=comparison.wrong()[0])
    size = f"{factor:.6g}" if abs(factor) >= 1 else f"{np.sign(factor):g}/{1 / abs(factor):.6g}"
    fail(report, "value/objective", f"it, or its gradient, has an overall factor of {size}.")
    name = usual_factors(comparison.case).get(abs(factor), "objective_rescaled")
    for cause in filter(None, ["objective_negated" if factor < 0 else "", name]):
        blame(report, cause)
    conversion = f"{{k: {1 / factor:.12g} * results[k] for k in results if k.startswith({SCALED})}}"
    report.lines.append(f"  To convert: results |= {conversion}")
    report.lines += ["Once converted:", *rest.lines] if rest.lines else ["  Then all else matches."]
    report.causes += rest.causes
    return report


def explain_with_any_factor(comparison: Comparison) -> Report:
    """A usual factor is named if it leaves less unexplained, and another if it leaves nothing."""
    (report, left), tried, got = explain_all(comparison), [1.0], comparison.got
    keys = [key for key in comparison.wrong() if key.startswith(SCALED)]
    if not left or any(got[key].shape != comparison.expected[key].shape for key in keys):
        return report
    for factor in possible_factors(comparison, keys):
        if np.isclose(tried, factor, atol=0).any():
            continue
        tried.append(factor)
        converted = {key: a / factor for key, a in got.items() if key.startswith(SCALED)}
        rest, left_now = explain_all(replace(comparison, got=got | converted))
        if not left_now:
            return with_factor_named(comparison, factor, rest)
        if len(left_now) < len(left) and abs(factor) in usual_factors(comparison.case):
            report, left = with_factor_named(comparison, factor, rest), left_now
    return report


def compare(case: Arrays, got: Arrays, expected: Arrays, precision: str) -> Report:
    comparison = Comparison(case, got, expected, allowed={})
    allowed, blind = tolerances(comparison, precision)
    comparison = replace(comparison, allowed=allowed)
    report, wrong = explain_with_any_factor(comparison), comparison.wrong()
    n_blind = sum(blind[key].sum() for key in got)
    n_entries = sum(blind[key].size for key in got)
    compared = f"Compared {len(got)} arrays ({n_entries} entries) in {precision}"
    report.lines.append(f"{compared}; {len(wrong)} differ.")
    if n_blind:
        where = f"{n_blind} entries of {some([key for key in got if blind[key].any()])}"
        report.lines.append(f"Not checkable in {precision}, as rounding swamps them: {where}.")
    if n_blind == n_entries:
        doubt(report, f"Nothing that was supplied can be resolved in {precision}.")
    return report
