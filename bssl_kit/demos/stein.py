"""Bayesian logistic regression: SVGD, its mixture and Bayes-by-backprop against the exact answer.

The problem and the resampling idea are from a blog post by the author of JamesBrofos/Stein.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import autograd.numpy as anp
import numpy as np
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.mixture import Mixture, fit_mixture
from bssl_kit.stein import svgd
from bssl_ref import Array

__all__: list[str] = []


class Experiment(NamedTuple):
    grid: Array  # (m, m, 2)
    log_exact: Array  # the normalised log-posterior on the grid
    draws: dict[str, Array]  # by method
    mixture: Mixture
    scores: dict[str, dict[str, float]]  # by method


def logistic_data(n: int, rng: np.random.Generator) -> tuple[Array, Array]:
    x = rng.standard_normal((n, 2))
    return x, 1.0 * (rng.logistic(size=n) < x @ [3.0, 3.0])


def bayes_by_backprop(log_likelihood: Any, rng: np.random.Generator) -> tuple[Array, Array]:
    """The means and log-variances of a mean-field posterior, under a standard normal prior."""

    def loss(params: ref.Params, _: int) -> Any:
        (w,) = ref.draw_weights(params, [rng.standard_normal((50, 2))])
        return ref.weight_kl(params["p_y"], params["p_y_log_var"]) - anp.mean(log_likelihood(w))

    start = {"p_y": [np.zeros(2)], "p_y_log_var": [np.zeros(2)]}
    *_, (params, _, _) = ref.minimize(loss, start, steps=600, learning_rate=0.1)
    return params["p_y"][0], params["p_y_log_var"][0]


def experiment(seed: int) -> Experiment:
    rng = np.random.default_rng(seed)
    (x, y), (x_test, y_test) = logistic_data(100, rng), logistic_data(50, rng)

    def log_likelihood(w: Array) -> Array:
        return ref.bernoulli_log_density(y, w @ x.T)

    def log_posterior(w: Array) -> Array:
        return log_likelihood(w) + ref.gaussian_log_density(w, 0.0, 0.0)

    particles = svgd(log_posterior, rng.standard_normal((200, 2)), steps=100, learning_rate=0.1)
    mixture = fit_mixture(particles[:180], max_components=25, rng=rng)
    mean, log_var = bayes_by_backprop(log_likelihood, rng)

    axis = np.linspace(-1, 6, 281)
    grid, cell = np.stack(np.meshgrid(axis, axis), axis=-1), (axis[1] - axis[0]) ** 2
    points = grid.reshape(-1, 2)
    log_exact = ref.log_softmax(log_posterior(points)) - np.log(cell)
    mass = np.exp(log_exact) * cell
    exact_mean = mass @ points
    exact_std = np.sqrt(mass @ (points - exact_mean) ** 2)

    draws = {
        "exact": points[rng.choice(len(points), 20_000, p=mass)],
        "SVGD": particles,
        "mixture": mixture.sample(500, rng),
        "Bayes-by-backprop": ref.reparameterize(mean, log_var, rng.standard_normal((500, 2))),
    }
    densities = {
        "exact": log_exact,
        "mixture": mixture.log_density(points),
        "Bayes-by-backprop": ref.gaussian_log_density(points, mean, log_var),
    }
    scores = {}
    for name, w in draws.items():
        accuracy = 100 * np.mean((w @ x_test.T > 0) == y_test, axis=1)
        scores[name] = {
            "mean error": np.max(abs(w.mean(axis=0) - exact_mean) / exact_std),
            "spread": np.mean(w.std(axis=0) / exact_std),
            "KL": mass @ (log_exact - densities[name]) if name in densities else np.nan,
            "accuracy": accuracy.mean(),
            "its spread": accuracy.std(),
        }
    return Experiment(grid, log_exact.reshape(grid.shape[:2]), draws, mixture, scores)


def run(seed: int) -> Figure:
    result = experiment(seed)
    fitted = result.mixture.log_density(result.draws["SVGD"])
    print(
        f"The mixture kept {len(result.mixture.weights)} of 25 components. Log-likelihood of the"
        f" particles: {fitted[:180].mean():.3f} fitted, {fitted[180:].mean():.3f} held out."
    )
    print("Mean error and spread are in exact standard deviations; KL is KL(exact, method).")
    print(f"{'':<18}", *(f"{column:>11}" for column in result.scores["exact"]))
    for name, scores in result.scores.items():
        print(f"{name:<18}", *(f"{v:11.3f}".replace("nan", "  -") for v in scores.values()))

    figure = Figure(figsize=(13, 4.9), layout="constrained")
    title = "A logistic regression's posterior. Contours hold 50, 90 and 99% of the exact one"
    figure.suptitle(title, fontsize=14)
    density = np.exp(result.log_exact)
    ordered = np.sort(density, axis=None)
    levels = np.interp([0.01, 0.1, 0.5], np.cumsum(ordered) / ordered.sum(), ordered)
    centre, colors = result.draws["exact"].mean(axis=0), ["#0072B2", "#E69F00", "#009E73"]
    panels, reach = figure.subplots(1, 3, sharex=True, sharey=True), np.array([-1.6, 1.6])
    for ax, name, color in zip(panels, list(result.draws)[1:], colors, strict=True):
        ax.scatter(*result.draws[name].T, s=12, c=color, lw=0)
        ax.contour(*np.moveaxis(result.grid, -1, 0), density, levels, colors="black", linewidths=1)
        kl = "" if name == "SVGD" else f", KL {result.scores[name]['KL']:.3f}"
        ax.set(
            title=f"{name}: {len(result.draws[name])} draws{kl}",
            xlabel="$w_1$",
            ylabel="$w_2$",
            xlim=centre[0] + reach,
            ylim=centre[1] + reach,
            aspect="equal",
        )
    return figure
