"""Steps 2 to 4: the bound of a labeled row, its gap to the evidence, and an unlabeled row's."""

from __future__ import annotations

from typing import Any

import autograd.numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

import bssl_ref as ref
from bssl_kit.demos.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, slide
from bssl_ref import Array, Model, Params

N_POINTS_SHOWN = 1500


def scaled(model: Model, x: Array) -> Array:
    return (x - model.shift) / model.scale


def draw_moons(ax: Axes, x: Array) -> None:
    x_1, x_2 = x[:N_POINTS_SHOWN].T
    ax.scatter(x_1, x_2, s=5, c=GREY, lw=0)
    ax.set(xlabel="$x_1$", ylabel="$x_2$", aspect="equal")


# ---- Step 2 ----

LABELED_ROW = 1  # of the six: the top of the upper moon
NOISE = np.array([[[0.5, -1.0]]])


def draw_sum(ax: Axes, terms: dict[str, float], total_name: str) -> None:
    """Bars that each start where the last one ended, and then their sum."""
    values = list(terms.values())
    starts = np.cumsum([0, *values[:-1]])
    bars = ax.barh(list(terms), values, left=starts, color=BLUE, edgecolor=BLUE)
    total = ax.barh(total_name, sum(values), color=RED)
    for container, numbers in (bars, values), (total, [sum(values)]):
        ax.bar_label(container, [f"{number:+.3f}" for number in numbers], padding=6)
    ax.axvline(0, c="black", lw=1)
    ax.use_sticky_edges = False
    ax.margins(x=0.42)
    ax.invert_yaxis()
    ax.set_xlabel("nats")
    ax.tick_params(axis="y", labelsize=17)


def draw_labeled_row(model: Model, x: Array) -> Figure:
    row, y_one_hot = ref.SIX_X[[LABELED_ROW]], np.eye(2)[ref.SIX_Y[[LABELED_ROW]]]
    outputs = ref.run_networks(model.params, scaled(model, row), y_one_hot, NOISE, model.settings)
    terms = ref.labeled_elbo(outputs, scaled(model, row), y_one_hot, model.settings)

    figure = slide("Eq. 6 for one labeled point and one draw of z", height=5)
    left, right = figure.subplots(1, 2)
    draw_moons(left, x)
    mean = model.shift + model.scale * outputs["p_x_mean"].ravel()
    std = model.scale * np.exp(outputs["p_x_log_var"].ravel() / 2)
    label = "p(x|z), to 2 standard deviations"
    left.add_patch(Ellipse(mean, *(4 * std), fill=False, edgecolor=BLUE, lw=2.5, label=label))
    left.scatter(row[:, 0], row[:, 1], s=120, c="black", label="the point, of class 0")
    left.legend(loc="lower center", bbox_to_anchor=(0.5, 1))
    parts = {
        "log p(x|z)": terms["log_p_x"].item(),
        "log p(y|z,x)": terms["log_p_y"].item(),
        "$-$KL of z": -terms["kl_z"].item(),
    }
    draw_sum(right, parts, "the ELBO")
    right.set_title("Each bar starts where the last ended")
    return figure


# ---- Step 3 ----

TOY_X, TOY_Y, TOY_SLOPE = -1.0, 1.0, 6.0
TOY_STEPS = 60
SHOWN_STEPS = {0: (PURPLE, ":"), 10: (GREEN, "--"), TOY_STEPS: (RED, "-")}


def toy_log_joint(z: Array) -> Array:
    """log p(x, y, z), where z is N(0, 1), x is N(z, 1), and p(y = 1|z) is sigmoid(6 z)."""
    log_p_z = ref.gaussian_log_density(z, 0.0, 0.0)
    log_p_x = ref.gaussian_log_density(np.array([TOY_X]), z, 0.0)
    log_p_y = ref.bernoulli_log_density(np.array([TOY_Y]), TOY_SLOPE * z)
    return log_p_z + log_p_x + log_p_y


def draw_evidence(seed: int) -> Figure:
    grid, cell = np.linspace(-6, 6, 1201, retstep=True)
    joint = np.exp(toy_log_joint(grid[:, None]))
    evidence = np.sum(joint) * cell
    noise = np.random.default_rng(seed).standard_normal((10_000, 1))

    def loss(q: Params, step: int) -> Any:
        mean, log_var = q["z"]
        z = ref.reparameterize(mean, log_var, noise)
        return -np.mean(toy_log_joint(z) - ref.gaussian_log_density(z, mean, log_var))

    prior = {"z": [np.zeros(1), np.zeros(1)]}
    run = ref.minimize(loss, prior, steps=TOY_STEPS, learning_rate=0.1)
    history = [prior] + [q for q, _, _ in run]
    bounds = np.array([-loss(q, 0) for q in history])

    figure = slide("The gap between the ELBO and the evidence is KL(q, the true posterior)")
    left, right = figure.subplots(1, 2)
    left.fill_between(grid, joint / evidence, color=GREY, label="p(z|x,y)")
    right.plot(bounds, c="black")
    for step, (color, style) in SHOWN_STEPS.items():
        density = np.exp(ref.gaussian_log_density(grid[:, None], *history[step]["z"]))
        left.plot(grid, density, style, c=color, label=f"q, step {step}")
        right.scatter(step, bounds[step], s=140, c=color, zorder=3)
    left.set(xlim=(-3, 2.5), xlabel="z", ylabel="density")
    left.legend(loc="upper left")

    log_evidence = np.log(evidence)
    right.axhline(log_evidence, c=BLUE, ls="--")
    right.text(0, log_evidence + 0.07, f"log p(x,y) = {log_evidence:.2f}", color=BLUE)
    right.text(TOY_STEPS, bounds[-1] - 0.3, f"the ELBO ends at {bounds[-1]:.2f}", ha="right")
    right.set(xlabel="step", ylabel="nats", ylim=(bounds[0] - 0.2, log_evidence + 0.35))
    return figure


# ---- Step 4 ----

UNCERTAIN = 0.75  # the row shown is the one whose q(y = 1|x) is nearest to this


def uncertain_row(model: Model, x: Array) -> Array:
    q_y = ref.softmax(ref.mlp(model.params["q_y"], scaled(model, x)))
    return x[[np.argmin(np.abs(q_y[:, 1] - UNCERTAIN))]]


def draw_unlabeled_row(model: Model, x: Array, seed: int) -> Figure:
    row = uncertain_row(model, x)
    noise = np.random.default_rng(seed).standard_normal((1000, 2, 1, 2))
    inputs = scaled(model, row)
    outputs = ref.run_networks(model.params, inputs, ref.every_class(2), noise, model.settings)
    terms = ref.unlabeled_elbo(outputs, inputs, model.settings)
    bound_0, bound_1 = terms["elbo_per_class"].ravel()
    q_of_1, elbo = np.exp(terms["log_q_y"][0, 1]), terms["elbo"].item()

    figure = slide("Eq. 8: the K ELBOs, averaged under q(y|x), plus its entropy")
    left, right = figure.subplots(1, 2, width_ratios=[2, 3])
    draw_moons(left, x)
    left.scatter(row[:, 0], row[:, 1], s=120, c="black")
    left.set_title("An uncertain point")

    q = np.linspace(0.001, 0.999, 200)
    average = (1 - q) * bound_0 + q * bound_1
    entropy = -q * np.log(q) - (1 - q) * np.log(1 - q)
    right.plot(q, average + entropy, c=RED, label="Eq. 8, for any q")
    right.plot(q, average, "--", c="black", label="the average alone")
    right.scatter(0, bound_0, s=160, c=BLUE, zorder=3, label=f"ELBO if y = 0: {bound_0:.2f}")
    label = f"ELBO if y = 1: {bound_1:.2f}"
    right.scatter(1, bound_1, s=160, c=ORANGE, marker="^", zorder=3, label=label)
    height = terms["entropy"].item()
    right.vlines(q_of_1, elbo - height, elbo, GREEN, lw=5, label=f"entropy: {height:.2f}")
    label = f"at q = {q_of_1:.2f}: {elbo:.2f}"
    right.scatter(q_of_1, elbo, s=160, c=RED, marker="D", zorder=3, label=label)
    right.set(xlabel="q(y = 1|x)", ylabel="nats")
    figure.legend(loc="outside lower center", ncols=3)
    return figure
