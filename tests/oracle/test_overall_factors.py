"""A port whose objective is ours times a constant is told the factor, and how to convert it."""

import numpy as np
import pytest
from helpers import edited, needs, report_of

from bssl_kit.oracle import assert_matches

VAE = "vae_bernoulli_analytic"
N_ROWS = 61  # the case's setting/n_unlabeled


def times(factor, results, prefixes=("value/objective", "grad/")):
    return {key: np.float32(factor * a) for key, a in results.items() if key.startswith(prefixes)}


def converted(report, results):
    """The results, once the report's own line has been run on them."""
    scope = {"results": dict(results)}
    exec(str(report).split("To convert: ")[1].splitlines()[0], scope)
    return scope["results"]


@pytest.mark.parametrize(
    "factor, words, causes",
    [
        (-1 / N_ROWS, "factor of -1/61", ["objective_negated", "objective_per_row"]),
        (1 / N_ROWS, "factor of 1/61", ["objective_per_row"]),
        (-1, "factor of -1", ["objective_negated"]),
        (2.7, "factor of 2.7", ["objective_rescaled"]),
    ],
)
def test_a_factor_alone_is_named_and_the_line_that_converts_it_works(cases, factor, words, causes):
    results = times(factor, cases[VAE])
    report = report_of(assert_matches, cases[VAE], results)
    assert (report.verdict, report.causes) == ("fail", causes) and words in str(report)
    assert assert_matches(cases[VAE], converted(report, results)).verdict == "pass"


def test_one_number_shows_a_usual_factor_and_a_mistake_but_no_other_factor(cases):
    case = cases[VAE]
    error, kl = -case["value/unlabeled/log_p_x"].mean(), case["value/unlabeled/kl_z"].mean()
    report = report_of(assert_matches, case, {"value/objective": error + 2 * kl})
    assert report.causes == ["objective_negated", "objective_per_row", "kl_doubled"]
    report = report_of(assert_matches, case, {"value/objective": 0.37 * (error + kl)})
    assert "No known mistake" in str(report)


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("prior).sum(-1)", "prior).mean(-1)", "kl_mean"),
        ("q_z.scale * noise", "q_z.scale.detach() * noise", None),
    ],
)
def test_a_factor_is_named_beside_a_mistake(cases, old, new, cause):
    torch, case = needs("torch"), cases["sslpe_exact"]
    wrong = edited("examples/pytorch_port.py", old, new)["results_for"](case, torch.float64)
    results = times(-1 / N_ROWS, {key: a.detach().numpy() for key, a in wrong.items()})
    report = report_of(assert_matches, case, results)
    assert report.causes == ["objective_negated", "objective_per_row", *filter(None, [cause])]
    assert "Once converted" in str(report) and "all else matches" not in str(report)
