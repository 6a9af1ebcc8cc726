"""Run the reference on a case's inputs, and key what it computes as the file format does."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from autograd import grad

import bssl_ref as ref
from bssl_kit import baselines, mixture
from bssl_kit.archive import Arrays, pack_networks, under, unpack_networks, unpack_settings
from bssl_kit.oracle.keys import TERMS
from bssl_kit.stein import plain as stein
from bssl_ref import Array, Params

COMPUTED = ("value/", "output/", "grad/")


def run_objective(case: Arrays, params: Params, noise: dict[str, Any] | None = None) -> Any:
    if noise is None:
        noise = under("noise", case) | unpack_networks("noise", case)
    data, settings = under("data", case), unpack_settings(case)
    if case["model"] == "vae":
        return baselines.vae_objective(params, data, noise, settings)
    networks = baselines.m2_networks if case["model"] == "m2" else ref.run_networks
    return ref.objective(params, data, noise, settings, networks=networks)


def uphill(objective: Callable[[Params], Any], params: Params) -> Params:
    return grad(objective)(params)


def pack_terms(terms: dict[str, Any]) -> Arrays:
    packed = {}
    for rows in "labeled", "unlabeled":
        for name in TERMS:
            if name in terms.get(rows, ()):
                group = "output" if name.startswith(("p_", "q_y")) else "value"
                packed[f"{group}/{rows}/{name}"] = terms[rows][name]
    return packed | {f"value/{k}": terms[k] for k in ("weight_kl", "objective") if k in terms}


def average_chains(probs: Array) -> Array:
    return probs.mean(axis=(0, 1))


def gibbs_values(case: Arrays, params: Params) -> Arrays:
    w_y = ref.draw_weights(params, unpack_networks("gibbs", case).get("p_y", []))
    if not ref.is_bayesian(params):
        w_y = [a[None, None] for a in w_y]
    x = case["data/x_unlabeled"]
    probs = ref.gibbs_predict(params, x, w_y, case["gibbs/z"], case["gibbs/uniforms"])
    return {"value/gibbs/probs": probs, "value/gibbs/predictive": average_chains(probs)}


def adam_values(case: Arrays) -> Arrays:
    states = [ref.AdamState(case["adam/start"])]
    for gradient in case["adam/gradients"]:
        states.append(ref.adam_step(states[-1], gradient, case["adam/learning_rate"].item()))
    return {"value/adam/position": np.array([state.position for state in states[1:]])}


def svgd_values(case: Arrays) -> Arrays:
    particles, scores = case["data/particles"], case["data/scores"]
    rule, rate = case["setting/bandwidth"].item(), case["setting/learning_rate"].item()
    terms = stein.stein_terms(particles, scores, bandwidth=rule)
    state = stein.svgd_step(ref.AdamState(particles), scores, learning_rate=rate, bandwidth=rule)
    return {f"value/{name}": a for name, a in (terms | {"update": state.position}).items()}


def evaluate(case: Arrays, keys: Collection[str] | None = None) -> Arrays:
    """A case's values and gradients in the order of computation: all, or at least these keys."""
    if case["model"] == "svgd":
        return svgd_values(case)
    if case["model"] == "mixture":
        terms = mixture.density_terms(case["data/points"], **under("param", case))
        return {f"value/{name}": a for name, a in terms.items()}

    def wanted(prefix: str) -> bool:
        return keys is None or any(key.startswith(prefix) for key in keys)

    params = unpack_networks("param", case)
    values = pack_terms(run_objective(case, params))
    if wanted("grad/"):
        gradients = uphill(lambda p: run_objective(case, p)["objective"], params)
        values |= pack_networks("grad", gradients)
    if "gibbs/z" in case and wanted("value/gibbs/"):
        values |= gibbs_values(case, params)
    if "adam/start" in case and wanted("value/adam/"):
        values |= adam_values(case)
    return {key: np.asarray(value) for key, value in values.items()}
