"""Plain SVGD, its mixture and Bayes-by-backprop beside an exact logistic-regression posterior.

The problem and the resampling idea are from a blog post by the author of JamesBrofos/Stein.
"""

from collections.abc import Callable
from typing import Any

import autograd.numpy as np
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.demos.style import BLUE, GREEN, ORANGE, large_type, slide
from bssl_kit.mixture import fit_mixture
from bssl_kit.stein import svgd
from bssl_ref import Array

TRUE_WEIGHTS = np.array([3.0, 3.0])
N_ROWS, N_PARTICLES, N_DRAWS = 100, 200, 500  # as in the post
GRID_AXIS = np.linspace(-1, 6, 281)
MASS_INSIDE_CONTOURS = np.array([0.99, 0.9, 0.5])
REACH = np.array([-1.6, 1.6])  # of each panel, from the exact mean


def bayes_by_backprop(log_likelihood: Callable, rng: np.random.Generator) -> tuple[Array, Array]:
    """The means and log-variances of a mean-field posterior, under a standard normal prior."""

    def loss(params: ref.Params, step: int) -> Any:
        (w,) = ref.draw_weights(params, [rng.standard_normal((50, 2))])
        return ref.weight_kl(params["p_y"], params["p_y_log_var"]) - np.mean(log_likelihood(w))

    start = {"p_y": [np.zeros(2)], "p_y_log_var": [np.zeros(2)]}
    *_, (params, _, _) = ref.minimize(loss, start, steps=600, learning_rate=0.1)
    return params["p_y"][0], params["p_y_log_var"][0]


def run(seed: int) -> Figure:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((N_ROWS, 2))
    y = (rng.logistic(size=N_ROWS) < x @ TRUE_WEIGHTS).astype(float)

    def log_likelihood(w: Array) -> Array:
        return ref.bernoulli_log_density(y, w @ x.T)

    def log_posterior(w: Array) -> Array:
        return log_likelihood(w) + ref.gaussian_log_density(w, 0.0, 0.0)

    particles = svgd(log_posterior, rng.standard_normal((N_PARTICLES, 2)), bandwidth="median")
    mixture = fit_mixture(particles, rng=rng)
    mean, log_var = bayes_by_backprop(log_likelihood, rng)
    mean_field_draws = ref.reparameterize(mean, log_var, rng.standard_normal((N_DRAWS, 2)))

    grid = np.stack(np.meshgrid(GRID_AXIS, GRID_AXIS), axis=-1).reshape(-1, 2)
    log_mass = ref.log_softmax(log_posterior(grid))
    mass, log_exact = np.exp(log_mass), log_mass - 2 * np.log(GRID_AXIS[1] - GRID_AXIS[0])
    mixture_kl = mass @ (log_exact - mixture.log_density(grid))
    mean_field_kl = mass @ (log_exact - ref.gaussian_log_density(grid, mean, log_var))
    panels = [
        ("SVGD's particles", particles, BLUE),
        (f"Their mixture\nKL {mixture_kl:.3f}", mixture.sample(N_DRAWS, rng), ORANGE),
        (f"Bayes-by-backprop\nKL {mean_field_kl:.3f}", mean_field_draws, GREEN),
    ]
    print(f"KL(exact, fit): mixture {mixture_kl:.3f}, Bayes-by-backprop {mean_field_kl:.3f}")

    ordered, centre = np.sort(mass), mass @ grid
    levels = np.interp(1 - MASS_INSIDE_CONTOURS, np.cumsum(ordered), ordered)
    with large_type():
        figure = slide("A logistic regression. Contours hold 50, 90 and 99% of the exact posterior")
        axes = figure.subplots(1, len(panels), sharey=True)
        for ax, (title, draws, color) in zip(axes, panels, strict=True):
            ax.contour(GRID_AXIS, GRID_AXIS, mass.reshape(len(GRID_AXIS), -1), levels, colors="k")
            ax.scatter(*draws.T, s=14, c=color, lw=0, zorder=2)
            ax.set(title=title, xlabel="$w_1$", aspect="equal")
            ax.set(xlim=centre[0] + REACH, ylim=centre[1] + REACH)
        axes[0].set_ylabel("$w_2$")
    return figure
