"""Active learning on the two moons."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from bssl_kit.classifier import BSSLClassifier
from bssl_kit.demos.style import BLUE, GREEN, ORANGE, RED, large_type, slide
from bssl_ref import Array, two_moons

STYLES = {"coverage": "o-", "bald": "s--", "entropy": "^-.", "random": "x:"}
COLORS = [BLUE, RED, GREEN, "black"]
SHADES = LinearSegmentedColormap.from_list("classes", [BLUE, "white", ORANGE])
NOISE = 0.17  # at the paper's 0.1, four random labels are already enough
N_GIVEN = 4
BATCHES = [2, 2, 4, 4]
PANELS = {4: "a", 8: "b", 16: "c"}  # by the number of labels
X_LIMITS, Y_LIMITS = (-1.6, 2.6), (-1.2, 1.7)


def label_in_rounds(
    x: Any, y: Array, labeled: Array, strategy: str, batches: Sequence[int], seed: int
) -> Iterator[tuple[BSSLClassifier, Array]]:
    """The model and the labeled positions, at the start and after each batch of questions."""
    model = BSSLClassifier(warm_start=True, random_state=seed)

    def fit() -> BSSLClassifier:
        with warnings.catch_warnings():  # the first few labels are expected to prove little
            warnings.filterwarnings("ignore", "the unlabeled rows were of little")
            return model.fit(x, np.where(np.isin(np.arange(len(y)), labeled), y, -1))

    yield fit(), labeled
    for n in batches:
        labeled = np.append(labeled, model.query(x, n, strategy=strategy))
        yield fit(), labeled


def moons_start(seed: int) -> tuple[Array, Array, Array]:
    """A pool, its hidden labels, and two random positions from each class."""
    rng = np.random.default_rng([seed, 6])
    x, y = two_moons(1000, rng, noise=NOISE)
    given = [rng.choice(np.flatnonzero(y == k), N_GIVEN // 2, replace=False) for k in (0, 1)]
    return x, y, np.concatenate(given)


def draw_panel(ax: Axes, model: BSSLClassifier, x: Array, labeled: Array) -> Any:
    """Shade the predictions, and number the labels in the order that they were chosen."""
    across, up = np.meshgrid(np.linspace(*X_LIMITS, 70), np.linspace(*Y_LIMITS, 50))
    probs = model.predict_proba(np.column_stack([across.ravel(), up.ravel()]))[:, 1]
    levels = np.linspace(0, 1, 21)
    shading = ax.contourf(across, up, probs.reshape(across.shape), levels, cmap=SHADES)
    given, chosen = x[labeled[:N_GIVEN]], x[labeled[N_GIVEN:]]
    ax.scatter(x[:, 0], x[:, 1], s=3, c="black", alpha=0.3, lw=0)
    ax.scatter(given[:, 0], given[:, 1], s=80, c="black", marker="s", ec="white")
    ax.scatter(chosen[:, 0], chosen[:, 1], s=330, c="white", ec="black")
    for order, point in enumerate(chosen, N_GIVEN + 1):
        ax.annotate(str(order), point, ha="center", va="center", fontsize=12)
    ax.set_title(f"{len(labeled)} labels: trust {model.diagnose().trust:.0%}")
    ax.set(aspect="equal", xticks=[], yticks=[], xlim=X_LIMITS, ylim=Y_LIMITS)
    return shading


def draw(seed: int) -> Figure:
    x, y, start = moons_start(seed)
    test = two_moons(2000, np.random.default_rng([seed, 7]), noise=NOISE)
    figure = slide("Given four labels (squares), coverage asks for the numbered points", height=7.2)
    axes = figure.subplot_mosaic("abc;ddd", height_ratios=[1, 1.1])
    for (strategy, style), color in zip(STYLES.items(), COLORS, strict=True):
        curve = {}
        for model, labeled in label_in_rounds(x, y, start, strategy, BATCHES, seed):
            curve[len(labeled)] = 100 * model.score(*test)
            if strategy == "coverage" and len(labeled) in PANELS:
                shading = draw_panel(axes[PANELS[len(labeled)]], model, x, labeled)
        print(f"{strategy:<9}", ", ".join(f"{n} labels {a:.1f}%" for n, a in curve.items()))
        axes["d"].plot(list(curve), list(curve.values()), style, c=color, label=strategy)
    axes["d"].set_title(f"Learning curves: one run on moons with noise {NOISE}")
    axes["d"].set(xlabel="labels", ylabel="test accuracy (%)")
    axes["d"].legend()
    figure.colorbar(shading, ax=axes["c"], label="p(y = 1|x)", ticks=[0, 0.5, 1], shrink=0.8)
    return figure


def run(seed: int) -> Figure:
    with large_type():
        return draw(seed)
