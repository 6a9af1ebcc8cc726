"""Step 5: each term during training, and the curves that the paper describes and omits."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.demos.style import BLUE, GREEN, ORANGE, PURPLE, RED, slide
from bssl_ref import Array, Model

Curves = dict[str, Array]  # each measure at every check, and the checks' "step"

N_ROWS, N_TEST = 10_000, 500
RECIPE: dict[str, Any] = {"n_latent": 2, "hidden": (64, 64), "learning_rate": 0.02}
STEPS = 1000
CURVE_STEPS = 500  # for the runs that compare numbers of labels
CHECK_EVERY = 20
LABEL_COUNTS = (6, 20, 100, 1000)
STYLES = [(PURPLE, ":"), (ORANGE, "-."), (GREEN, "--"), (BLUE, "-")]


def objective_options(n_labeled: int, as_printed: bool) -> dict[str, Any]:
    if as_printed:
        return {"labeled_weight": 1, "alpha": 0.1 * n_labeled}
    return {"alpha": 2000}  # with train's labeled_weight, which makes the labels 2,000 rows in all


def terms_on(model: Model, x: Array, y: Array) -> dict[str, Any]:
    """The objective's terms for these rows, both labeled and not. The noise is always the same."""
    scaled = (x - model.shift) / model.scale
    data = {"x_labeled": scaled, "y_labeled": y, "x_unlabeled": scaled}
    noise = ref.draw_noise(model.params, data, 1, np.random.default_rng(0))
    return ref.objective(model.params, data, noise, model.settings)


def measure(model: Model, x_test: Array, y_test: Array) -> dict[str, float]:
    """Means over rows that training never sees, but for the last, which is over the six labels."""
    terms = terms_on(model, x_test, y_test)
    labeled, unlabeled = terms["labeled"], terms["unlabeled"]
    six = terms_on(model, ref.SIX_X, ref.SIX_Y)["labeled"]
    q_y = np.exp(unlabeled["log_q_y"]).T
    return {
        "labeled ELBO": labeled["elbo"].mean(),
        "unlabeled ELBO": unlabeled["elbo"].mean(),
        "log p(x|z)": np.sum(q_y * unlabeled["log_p_x"][0], axis=0).mean(),
        "KL of z": np.sum(q_y * unlabeled["kl_z"], axis=0).mean(),
        "entropy of q(y|x)": unlabeled["entropy"].mean(),
        "accuracy of q(y|x), %": 100 * np.mean(q_y.argmax(axis=0) == y_test),
        "log p(y|z,x), six labels": six["log_p_y"].mean(),
    }


def train_and_watch(
    title: str, x_labeled: Array, y_labeled: Array, x: Array, seed: int, steps: int, **options: Any
) -> tuple[Model, Curves]:
    x_test, y_test = ref.two_moons(N_TEST, np.random.default_rng([seed, 4]))
    checks = []

    def watch(model: Model, loss: float) -> None:
        if model.adam and model.adam.step % CHECK_EVERY == 0:
            checks.append({"step": model.adam.step} | measure(model, x_test, y_test))
            print(f"\r{title}: step {model.adam.step} of {steps}", end="", file=sys.stderr)

    options |= RECIPE
    model = ref.train(x_labeled, y_labeled, x, steps=steps, rng=seed, callback=watch, **options)
    print(file=sys.stderr)
    return model, {name: np.array([check[name] for check in checks]) for name in checks[0]}


def train_on_six(x: Array, seed: int, *, as_printed: bool) -> tuple[Model, Curves]:
    """SSLAPD on the paper's six labels."""
    title = "Eq. 9 as printed" if as_printed else "The weighted objective"
    options = objective_options(len(ref.SIX_X), as_printed)
    return train_and_watch(title, ref.SIX_X, ref.SIX_Y, x, seed, STEPS, **options)


def first_of_each_class(y: Array, n: int) -> Array:
    """n random rows, half from each moon. The rows are in random order, so take the first."""
    return np.concatenate([np.flatnonzero(y == k)[: n // 2] for k in (0, 1)])


def train_on_random(x: Array, y: Array, n: int, seed: int) -> Curves:
    """SSLPE on n random labels."""
    rows = first_of_each_class(y, n)
    options = objective_options(n, as_printed=False) | {"bayesian": False}
    _, curves = train_and_watch(f"{n} labels", x[rows], y[rows], x, seed, CURVE_STEPS, **options)
    return curves


def draw_terms(printed: Curves, weighted: Curves) -> Figure:
    figure = slide("Eq. 9 as printed models x just as well, and barely learns the labels", height=7)
    names = [
        "log p(x|z)",
        "KL of z",
        "unlabeled ELBO",
        "log p(y|z,x), six labels",
        "entropy of q(y|x)",
        "accuracy of q(y|x), %",
    ]
    panels = figure.subplots(2, 3, sharex=True)
    for ax, name in zip(panels.flat, names, strict=True):
        ax.plot(printed["step"], printed[name], "--", c=RED, label="Eq. 9 as printed")
        ax.plot(weighted["step"], weighted[name], c=BLUE, label="the labels weighted")
        ax.set_title(name)
    for ax in panels[-1]:
        ax.set_xlabel("step")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def draw_label_counts(curves: dict[int, Curves]) -> Figure:
    figure = slide("More random labels, measured on held-out points", height=5)
    names = ["labeled ELBO", "unlabeled ELBO", "accuracy of q(y|x), %"]
    for ax, name in zip(figure.subplots(1, 3), names, strict=True):
        for (n, curve), (color, style) in zip(curves.items(), STYLES, strict=True):
            ax.plot(curve["step"], curve[name], style, c=color, label=f"{n:,} labels")
        ax.set(title=name, xlabel="step")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=len(curves))
    return figure
