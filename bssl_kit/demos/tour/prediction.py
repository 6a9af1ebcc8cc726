"""Steps 6 and 7: what z encodes, the Gibbs chain, and the uncertainty that draws of W_y give."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.demos.style import BLUE, GREEN, ORANGE, RED, slide
from bssl_kit.demos.tour.bounds import N_POINTS_SHOWN, scaled, uncertain_row
from bssl_kit.exact import exact_predict
from bssl_ref import Array, Model, Params

CLASS_STYLES = [(BLUE, "o"), (ORANGE, "^")]

# ---- Step 6 ----

N_CHAINS, N_STEPS = 2000, 6
N_LONG_CHAINS, N_LONG_STEPS = 6, 300
N_NODES = 60  # of the quadrature, in each dimension of z


def draw_latent(model: Model, x: Array, y: Array) -> Figure:
    x, y = x[:N_POINTS_SHOWN], y[:N_POINTS_SHOWN]
    z, _ = ref.gaussian_head(ref.mlp(model.params["q_z"], scaled(model, x), np.eye(2)[y]))
    figure = slide("z is a bent map of x", height=6.5)
    axes = figure.subplot_mosaic([["z_1", "z"], ["z_2", "z"]])
    for name, values in zip(["z_1", "z_2"], z.T, strict=True):
        points = axes[name].scatter(x[:, 0], x[:, 1], s=12, c=values, cmap="cividis", lw=0)
        axes[name].set(ylabel="$x_2$", aspect="equal")
        figure.colorbar(points, label=f"${name}$")
    axes["z_1"].set_title("Each point, coloured by its z")
    axes["z_2"].set_xlabel("$x_1$")
    for k, (color, marker) in enumerate(CLASS_STYLES):
        z_1, z_2 = z[y == k].T
        axes["z"].scatter(z_1, z_2, s=14, c=color, marker=marker, lw=0, label=f"class {k}")
    axes["z"].set(title="The means of q(z|x,y)", xlabel="$z_1$", ylabel="$z_2$", aspect="equal")
    figure.legend(loc="outside lower right", ncols=2, markerscale=3)
    return figure


def transition_matrix(params: Params, row: Array) -> Array:
    """The probability of each next label given the last, (K, K), by quadrature over two latents."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(N_NODES)
    noise = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 1, 2)
    z = ref.encode(params, row, np.eye(2), noise)["z"]
    probs = ref.softmax(ref.mlp(params["p_y"], z, row))
    return np.average(probs, axis=0, weights=np.outer(weights, weights).ravel())


def run_chains(params: Params, row: Array, start: int, rng: np.random.Generator) -> Array:
    """The labels, (T + 1, chains), of chains that all begin at `start`, with W_y at its mean."""
    w_y = [a[None, None] for a in params["p_y"]]
    noise = rng.standard_normal((1, N_STEPS + 1, N_CHAINS, 2))
    uniforms = rng.random((1, N_STEPS + 1, N_CHAINS))
    uniforms[0, 0] = start  # a uniform of 0 picks the first class, and one of 1 the last
    (probs,) = ref.gibbs_predict(params, np.repeat(row, N_CHAINS, axis=0), w_y, noise, uniforms)
    later_labels = ref.pick_class(probs[:-1], uniforms[0, 1:])
    return np.concatenate([np.full((1, N_CHAINS), start), later_labels])


def draw_many_chains(ax: Axes, params: Params, row: Array, rng: np.random.Generator) -> None:
    move, steps = transition_matrix(params, row), np.arange(N_STEPS + 1)
    for start, (color, marker) in enumerate(CLASS_STYLES):
        expected = [np.linalg.matrix_power(move, t)[start, 1] for t in steps]
        ax.plot(steps, expected, c=color, label=f"predicted, from y = {start}")
        share = run_chains(params, row, start, rng).mean(axis=1)
        ax.scatter(steps, share, s=130, c=color, marker=marker, ec="black", zorder=3)
    ax.set(title=f"Markers: the share of {N_CHAINS:,} chains", ylabel="probability that y = 1")


def draw_long_chains(ax: Axes, params: Params, row: Array, rng: np.random.Generator) -> None:
    """The prediction that a single chain would give if it stopped at each step."""
    w_y, shape = [a[None, None] for a in params["p_y"]], (N_LONG_CHAINS, N_LONG_STEPS, 1)
    probs = ref.gibbs_predict(params, row, w_y, rng.standard_normal((*shape, 2)), rng.random(shape))
    steps = np.arange(1, N_LONG_STEPS + 1)
    running_means = np.cumsum(probs[:, :, 0, 1], axis=1) / steps
    ax.plot(steps, running_means.T, c=GREEN, lw=1.5)
    limit = np.linalg.matrix_power(transition_matrix(params, row), N_LONG_STEPS)[0, 1]
    ax.axhline(limit, c="black", ls="--", label=f"the stationary value, {limit:.2f}")
    ax.set(title="Single chains' running means", xscale="log", ylabel="prediction")


def draw_chain(model: Model, x: Array, seed: int) -> Figure:
    point, rng = uncertain_row(model, x), np.random.default_rng(seed)
    row = scaled(model, point)
    figure = slide("Eq. 20's chain converges, but not quite to the model's p(y|x)")
    left, right = figure.subplots(1, 2)
    draw_many_chains(left, model.params, row, rng)
    draw_long_chains(right, model.params, row, rng)
    true = exact_predict(model, point, rng, w_y=model.params["p_y"]).probs[0, 1]
    right.axhline(true, c=RED, ls=":", label=f"the model's p(y = 1|x), {true:.2f}")
    for ax in left, right:
        ax.set_xlabel("Gibbs step")
        ax.legend(loc="lower right")
    return figure


# ---- Step 7 ----

GRID_1, GRID_2 = np.meshgrid(np.linspace(-4, 5, 110), np.linspace(-3.25, 3.75, 86))
GRID = np.column_stack([GRID_1.ravel(), GRID_2.ravel()])
SHADES = LinearSegmentedColormap.from_list("classes", [BLUE, "white", ORANGE])
N_WEIGHT_DRAWS = 100


def draw_probabilities(ax: Axes, probs: Array, x: Array, title: str) -> ContourSet:
    of_class_1 = probs[:, 1].reshape(GRID_1.shape).clip(0, 1)
    filled = ax.contourf(GRID_1, GRID_2, of_class_1, np.linspace(0, 1, 21), cmap=SHADES)
    x_1, x_2 = x[:N_POINTS_SHOWN].T
    ax.scatter(x_1, x_2, s=1.5, c="black", alpha=0.4, lw=0)
    ax.set(title=title, aspect="equal", xticks=[], yticks=[])
    return filled


def draw_uncertainty(model: Model, x: Array, seed: int) -> Figure:
    """z stays at its mean under the likelier label, so that only W_y varies."""
    params, rng = model.params, np.random.default_rng(seed)
    grid = scaled(model, GRID)
    likelier = ref.mlp(params["q_y"], grid).argmax(axis=1)
    z, _ = ref.gaussian_head(ref.mlp(params["q_z"], grid, np.eye(2)[likelier]))
    weight_draws = [ref.sample_weights(params, (), rng) for _ in range(N_WEIGHT_DRAWS)]
    draws = [ref.softmax(ref.mlp(w_y, z, grid)) for w_y in weight_draws]

    figure = slide("Draws of $W_y$ agree on the data, and disagree in two wedges")
    axes = figure.subplot_mosaic("12aa;34aa")
    for name, probs in zip("1234", draws, strict=False):
        draw_probabilities(axes[name], probs, x, f"Draw {name}")
    title = f"The mean of {N_WEIGHT_DRAWS}"
    filled = draw_probabilities(axes["a"], np.mean(draws, axis=0), x, title)
    label = "probability of class 1"
    figure.colorbar(filled, ax=axes["a"], label=label, ticks=[0, 0.5, 1], shrink=0.8)
    return figure
