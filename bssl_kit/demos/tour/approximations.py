"""Step 9: the paper's three approximations beside their exact answers, along one line."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.demos.style import GREY, RED, slide
from bssl_kit.demos.tour.bounds import draw_moons, scaled
from bssl_kit.exact import exact_predict, exact_weights
from bssl_ref import Array, Model

LINE_ENDS, LINE_HEIGHT, N_POINTS = (-4, 5), 0.25, 73
N_WEIGHT_DRAWS, N_Z_DRAWS = 20, 20  # over which the ELBO is averaged


def mean_elbo(model: Model, x: Array, rng: np.random.Generator) -> Array:
    """Eq. 8 for each row, in the data's units, averaged over q(W_y)."""
    params, rows = model.params, scaled(model, x)
    bounds = []
    for _ in range(N_WEIGHT_DRAWS):
        weights = params | {"p_y": ref.sample_weights(params, (), rng)}
        noise = rng.standard_normal((N_Z_DRAWS, 2, len(x), ref.count_latent(params)))
        outputs = ref.run_networks(weights, rows, ref.every_class(2), noise, model.settings)
        bounds.append(ref.unlabeled_elbo(outputs, rows, model.settings)["elbo"])
    return np.mean(bounds, axis=0) - np.sum(np.log(model.scale))


def draw_pair(ax: Axes, x_1: Array, exact: Array, approximate: Array, title: str) -> None:
    ax.plot(x_1, exact, c="black", label="exact")
    ax.plot(x_1, approximate, "--", c=RED, label="the paper's approximation")
    ax.axvspan(-1.2, 2.2, color=GREY, alpha=0.3, lw=0, label="the moons' extent")
    ax.set(title=title, xlabel="$x_1$")


def draw_approximations(model: Model, x: Array, seed: int) -> Figure:
    x_1 = np.linspace(*LINE_ENDS, N_POINTS)
    line = np.column_stack([x_1, np.full(N_POINTS, LINE_HEIGHT)])
    exact = exact_predict(model, line, seed)
    w_y = exact_weights(model, ref.SIX_X, ref.SIX_Y, seed)
    under_posterior = exact_predict(model, line, seed, w_y=w_y)
    elbo = mean_elbo(model, line, np.random.default_rng(seed))
    eq_20 = ref.predict_proba(model, line, chains=100)

    figure = slide("How wrong are the approximations?", height=8)
    (moons, bound), (chain, weights) = figure.subplots(2, 2)
    draw_moons(moons, x)
    moons.plot(*line.T, c="black")
    moons.set(title="Each panel follows this line", ylim=(-2, 2.5))
    draw_pair(bound, x_1, exact.log_p_x, elbo, "log p(x), and the ELBO")
    bound.set_yscale("symlog", linthresh=1)
    bound.set_ylabel("nats")
    draw_pair(chain, x_1, exact.probs[:, 1], eq_20[:, 1], "p(y|x), and Eq. 20")
    title = "The posterior over $W_y$, and q($W_y$)"
    draw_pair(weights, x_1, under_posterior.probs[:, 1], exact.probs[:, 1], title)
    for ax in chain, weights:
        ax.set_ylabel("probability of class 1")
    figure.legend(*chain.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
