"""Independent ports agree with the reference, and the oracle raises no false alarm on them."""

import re

import numpy as np
import pytest
from helpers import CASE_NAMES, ROOT, edited, jax_precision, needs, report_of

from bssl_kit.oracle import assert_matches, make_case

torch, jax = needs("torch"), needs("jax")
jax_port, pytorch_port = needs("jax_port"), needs("pytorch_port")
REPEATS = 150


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """Optimising takes longer than a case's one call does. Training is worth it."""
    jax.config.update("jax_disable_most_optimizations", "moons" not in request.node.name)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def port_results(port, case, bits):
    if port == "pytorch":
        return pytorch_port.results_for(case, getattr(torch, f"float{bits}"))
    with jax_precision(bits):
        return jax_port.results_for(case)


@pytest.mark.parametrize("port", ["pytorch", "jax"])
@pytest.mark.parametrize("name", [name for name in CASE_NAMES if name.startswith("ssl")])
def test_ports_match_every_value_and_gradient(cases, name, port):
    case = cases[name]
    results = port_results(port, case, 64)
    assert set(results) == {key for key in case if key.startswith(("value/", "grad/"))}
    for key, a in results.items():
        a = np.asarray(a.detach() if port == "pytorch" else a)
        np.testing.assert_allclose(a, case[key], rtol=0, atol=1e-9 * max(1, abs(case[key]).max()))
    assert "float64" in str(assert_matches(case, results))
    if port == "jax" and name != "sslapd_gaussian_analytic":  # each precision is compiled anew
        return
    single = str(assert_matches(case, port_results(port, case, 32)))
    assert "float32" in single
    assert "hard" in name or "Not checkable" not in single


@pytest.mark.parametrize(
    "old, new, first",
    [
        ("", "", None),
        ('"decoder"], z)', '"decoder"], jax.lax.stop_gradient(z))', "grad/q_z/0/w"),
        ('"decoder"], z)', '"decoder"], jnp.roll(z, 1, axis=0))', "value/objective"),
    ],
)
def test_the_manuals_jax_example_passes_and_catches_what_is_planted(old, new, first):
    text = (ROOT / "docs/oracle.md").read_text(encoding="utf-8")
    (code,) = [code for code in re.findall(r"```python\n(.*?)```", text, re.S) if "jax" in code]
    assert old in code
    scope = {}
    report = report_of(exec, code.replace(old, new), scope) or scope["report"]
    assert (report.verdict, report.first_difference) == ("fail" if first else "pass", first)


def test_what_float32_cannot_resolve_is_reported_as_not_checkable(cases):
    case = cases["sslapd_hard_tiny_variances_sampled"]
    assert "Not checkable" in str(assert_matches(case, port_results("pytorch", case, 32)))


@pytest.mark.parametrize("seed", range(1, 7))
def test_float32_passes_cases_at_other_sizes(seed):
    case = make_case(
        n_features=10 * seed,
        n_classes=1 + seed,
        hidden=(6 * seed,) * (1 + seed % 3),
        seed=seed,
        batch=(5, 3 * seed),
        kl=("analytic", "sampled")[seed % 2],
    )
    assert assert_matches(case, port_results("pytorch", case, 32)).verdict == "pass"


@pytest.mark.parametrize("port", [pytorch_port, jax_port], ids=["pytorch", "jax"])
def test_ports_learn_the_moons_from_six_labels(port):
    assert port.train_moons(steps=1000) > 0.98


@pytest.mark.parametrize("model", ["sslpe", "sslapd", "m2"])
def test_pyro_agrees_with_the_expected_bound(cases, model):
    case = cases[f"{model}_exact"]
    report = assert_matches(case, needs("pyro_port").results_for(case, REPEATS))
    assert "standard errors apart" in str(report)


def test_pyro_without_the_label_factor_is_caught(cases):
    needs("pyro")
    port = edited("examples/pyro_port.py", "p_y.log_prob(y))", "0 * p_y.log_prob(y))")
    results = port["results_for"](cases["sslpe_exact"], REPEATS)
    assert report_of(assert_matches, cases["sslpe_exact"], results).verdict == "fail"
