"""The oracle swaps the reference's functions by name, so a change there can disarm a swap."""

import sys

import pytest

import bssl_ref as ref
from bssl_kit.oracle import evaluate
from bssl_kit.oracle.mistakes import MISTAKES
from bssl_kit.oracle.mistakes.patching import calling, patched
from bssl_kit.oracle.mistakes.planting import COMPUTED_BY
from bssl_kit.oracle.mistakes.weights import sampled_weight_kl
from bssl_kit.oracle.ports.compare import rounding

NAMES = ["sslapd_gaussian_analytic", "m2_bernoulli_sampled", "vae_gaussian_analytic"]
NAMES += ["svgd_median", "mixture"]
SWAPPED = {mistake.replaced for mistake in MISTAKES} - {None, sampled_weight_kl}  # in no case
SWAPPED |= {function for functions, _ in COMPUTED_BY.values() for function in functions}
SWAPPED |= {*rounding("float32", 0), ref.relu, ref.pick_class, ref.unlabeled_elbo}
IN_CALLERS = {(caller, mistake.replaced) for mistake in MISTAKES for caller in mistake.callers}


class Spy:
    def __init__(self, function):
        self.function, self.n_calls = function, 0

    def __call__(self, *args, **kwargs):
        self.n_calls += 1
        return self.function(*args, **kwargs)


def run(patch, cases):
    for name in NAMES:
        patched(evaluate, patch).evaluate(cases[name], ["value/gibbs/", "value/adam/", "grad/"])


@pytest.mark.parametrize("function", sorted(SWAPPED, key=str), ids=lambda f: f.__name__)
def test_every_call_of_a_swapped_function_goes_through_its_replacement(cases, function):
    spy, calls = Spy(function), []

    def note(frame, event, _):
        if frame.f_code is function.__code__:
            calls.append(frame.f_back.f_code)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        run({function: spy}, cases)
    finally:
        sys.settrace(before)
    assert set(calls) == {Spy.__call__.__code__}


@pytest.mark.parametrize(
    "caller, function", sorted(IN_CALLERS, key=str), ids=lambda function: function.__name__
)
def test_a_swap_inside_one_caller_takes_effect(cases, caller, function):
    spy = Spy(function)
    run({caller: calling(caller, function, spy)}, cases)
    assert spy.n_calls
