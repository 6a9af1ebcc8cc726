"""Active learning on the shipped digits: what each strategy asks for, and how fast it learns."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.active import choose_rows
from bssl_kit.consistency import train_consistent
from bssl_kit.demos.style import BLUE, RED, large_type, slide
from bssl_kit.demos.tour import load_digits
from bssl_ref import Array, Model

STYLES = {"choose_rows": ("o-", BLUE), "random": ("x:", "black"), "BALD": ("s--", RED)}
RECIPE: dict[str, Any] = {"n_classes": 10, "hidden": (64,), "learning_rate": 0.02, "steps": 300}
N_LABELS = (10, 20, 30, 50)  # after each round
N_RUNS, N_HELD_OUT = 3, 500
SIDE, IMAGES_A_LINE, N_LINES = 8, 10, 2


class Run(NamedTuple):
    asked: Array  # the images, in order
    accuracies: list[float]  # in percent, after each round


def ask(strategy: str, x: Array, n: int, labeled: Array, model: Model | None, seed: int) -> Array:
    """BALD needs a model, so its first round is the random strategy's."""
    if strategy == "choose_rows":
        return choose_rows(x, n, labeled=labeled, model=model, rng=seed)
    pool = np.random.default_rng(seed).permutation(np.delete(np.arange(len(x)), labeled))
    if strategy == "random" or model is None:
        return pool[:n]
    disagreement = ref.uncertainty(model, x[pool]).model
    return pool[np.argsort(-disagreement)[:n]]


def one_run(strategy: str, seed: int) -> Run:
    images, digits = load_digits()
    order = np.random.default_rng([seed, 6]).permutation(len(images))
    held_out, seen = np.split(order, [N_HELD_OUT])
    x, y = images[seen], digits[seen]
    labeled, model, accuracies = np.zeros(0, dtype=int), None, []
    for n_labels in N_LABELS:
        asked = ask(strategy, x, n_labels - len(labeled), labeled, model, seed)
        labeled = np.append(labeled, asked)
        model = train_consistent(
            x[labeled], y[labeled], x, likelihood="bernoulli", rng=seed, **RECIPE
        )
        guesses = ref.predict_proba(model, images[held_out]).argmax(axis=1)
        accuracies.append(100 * float(np.mean(guesses == digits[held_out])))
    print(f"{strategy:<12} seed {seed}:", ", ".join(f"{a:.1f}%" for a in accuracies), flush=True)
    return Run(x[labeled], accuracies)


def draw_images(ax: Axes, images: Array) -> None:
    """The first rounds' images, with a line for each round."""
    squares = images[: N_LINES * IMAGES_A_LINE].reshape(N_LINES, IMAGES_A_LINE, SIDE, SIDE)
    sheet = np.block([[np.pad(square, 1) for square in line] for line in squares])
    ax.imshow(sheet, cmap="gray_r", vmin=0, vmax=1)
    ax.set_axis_off()


def draw(seed: int) -> Figure:
    figure = slide("Which handwritten digits should get a label?", height=6)
    axes = figure.subplot_mosaic([[strategy, "curves"] for strategy in STYLES])
    curves = axes["curves"]
    for strategy, (style, color) in STYLES.items():
        runs = [one_run(strategy, N_RUNS * seed + number) for number in range(N_RUNS)]
        draw_images(axes[strategy], runs[0].asked)
        axes[strategy].set_title(f"{strategy}: its first two rounds", color=color)
        table = np.array([run.accuracies for run in runs])
        curves.plot(N_LABELS, table.mean(axis=0), style, c=color, label=strategy)
        curves.fill_between(N_LABELS, table.min(axis=0), table.max(axis=0), fc=color, alpha=0.12)
    curves.set(title=f"Mean and range of {N_RUNS} runs", xticks=N_LABELS)
    curves.set(xlabel="labels", ylabel="test accuracy (%)")
    curves.legend(loc="center right")
    return figure


def run(seed: int) -> Figure:
    with large_type():
        return draw(seed)
