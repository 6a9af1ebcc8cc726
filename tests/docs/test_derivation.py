"""The derivation's three changes to the model work as the page gives them."""

import re
import sys
from types import ModuleType

import numpy as np
import pytest
from helpers import ROOT, needs

import bssl_ref as ref

PAGE = (ROOT / "docs/derivation.md").read_text(encoding="utf-8")
NEW_TERM, NEW_PRIOR = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
(NEW_LIKELIHOOD,) = re.findall(r"```diff\n(.*?)\n```", PAGE, re.DOTALL)


def briefly(example, seed=0):
    return example.replace("_objective)", f"_objective, steps=5, rng={seed})")


def test_the_gradient_check_passes_right_code_and_fails_wrong_code():
    for seed in range(3):
        exec(briefly(NEW_TERM, seed), {})
    wrong = NEW_TERM.replace("np.square(change)", "np.square(ref.untraced(change))")
    with pytest.raises(AssertionError):
        exec(briefly(wrong), {})


def test_the_laplace_prior_swaps_the_gaussians_kl_for_its_own():
    scope = {}
    exec(briefly(NEW_TERM) + briefly(NEW_PRIOR), scope)
    model, data, rng = scope["model"], scope["data"], np.random.default_rng(0)
    means = [0 * a for a in model.params["p_y"]]
    params = model.params | {"p_y": means, "p_y_log_var": means}  # q(W_y) is the Gaussian prior
    costs = []
    for _ in range(200):
        arguments = params, data, ref.draw_noise(params, data, 1, rng), model.settings
        total = scope["laplace_objective"](*arguments, rng, 0)["objective"]
        costs.append(ref.objective(*arguments)["objective"] - total)
    kl_of_one = np.log(2) + np.sqrt(2 / np.pi) - np.log(2 * np.pi * np.e) / 2
    error = np.std(costs) / np.sqrt(len(costs))
    assert np.mean(costs) == pytest.approx(sum(a.size for a in means) * kl_of_one, abs=4 * error)


def test_the_poisson_likelihood_learns_counts(monkeypatch):
    poisson = needs("scipy.stats", "classifier").poisson
    source = (ROOT / "bssl_ref.py").read_text(encoding="utf-8")
    for hunk in NEW_LIKELIHOOD.split("\n\n"):
        lines = [line[1:] for line in hunk.splitlines()]
        assert source.count(lines[0]) == 1
        source = source.replace(lines[0], "\n".join(lines))
    edited = ModuleType("edited")
    monkeypatch.setitem(sys.modules, "edited", edited)
    exec(source, vars(edited))

    history, rates = [], [0.5, 4]
    x = np.random.default_rng(0).poisson(rates, (500, 2))
    options = {"hidden": (8,), "steps": 150, "learning_rate": 0.03, "labeled_weight": 1}
    model = edited.train(x[:1], [0], x, likelihood="poisson", record=history.append, **options)
    terms = history[-1]["labeled"]
    expected = poisson.logpmf(x[0], np.exp(terms["p_x_log_rate"])).sum(axis=-1)
    np.testing.assert_allclose(terms["log_p_x"], expected)
    np.testing.assert_allclose(edited.sample(model, 5000, 0)[0].mean(axis=0), rates, atol=0.25)
