"""Active learning on the two moons."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from bssl_kit.classifier import BSSLClassifier
from bssl_ref import Array, two_moons

__all__: list[str] = []

STYLES = {"coverage": "o-", "bald": "s--", "entropy": "^-.", "random": "x:"}
COLORS = ["#0072B2", "#D55E00", "#009E73", "#000000"]
NOISE = 0.17  # at the paper's 0.1, four random labels are already enough


def label_in_rounds(
    x: Array, y: Array, labeled: Array, strategy: str, batches: Sequence[int], seed: int
) -> Iterator[tuple[BSSLClassifier, Array]]:
    """The model and the labeled positions, at the start and after each batch of questions."""
    model = BSSLClassifier(warm_start=True, random_state=seed)
    for n in [0, *batches]:
        labeled = np.append(labeled, model.query(x, n, strategy=strategy)) if n else labeled
        yield model.fit(x, np.where(np.isin(np.arange(len(y)), labeled), y, -1)), labeled


def moons_start(seed: int, n: int = 2000, noise: float = 0.1) -> tuple[Array, Array, Array]:
    """A pool, its hidden labels, and two random positions from each class."""
    rng = np.random.default_rng([seed, 6])
    x, y = two_moons(n, rng, noise=noise)
    return x, y, np.concatenate([rng.choice(np.flatnonzero(y == k), 2, False) for k in (0, 1)])


def run(seed: int) -> Figure:
    x, y, start = moons_start(seed, 1000, NOISE)
    test = two_moons(2000, np.random.default_rng([seed, 7]), noise=NOISE)
    figure = Figure(figsize=(13, 7.2), layout="constrained")
    axes = figure.subplot_mosaic("abc;ddd", height_ratios=[1, 1.1])
    grid = np.meshgrid(np.linspace(-1.6, 2.6, 70), np.linspace(-1.2, 1.7, 50))
    shades = LinearSegmentedColormap.from_list("classes", ["#0072B2", "white", "#E69F00"])
    panels = {4: axes["a"], 8: axes["b"], 16: axes["c"]}
    for (strategy, style), color in zip(STYLES.items(), COLORS, strict=True):
        curve = {}
        for model, labeled in label_in_rounds(x, y, start, strategy, [2, 2, 4, 4], seed):
            curve[len(labeled)] = 100 * model.score(*test)
            if strategy == "coverage" and (ax := panels.get(len(labeled))):
                probs = model.predict_proba(np.stack(grid, axis=-1).reshape(-1, 2))[:, 1]
                filled = ax.contourf(
                    *grid, probs.reshape(50, 70), np.linspace(0, 1, 21), cmap=shades
                )
                ax.scatter(x[:, 0], x[:, 1], s=3, c="black", alpha=0.3, lw=0)
                ax.scatter(
                    x[start, 0],
                    x[start, 1],
                    s=80,
                    c="black",
                    marker="s",
                    edgecolors="w",
                    label="given",
                )
                ax.scatter(
                    x[labeled[4:], 0],
                    x[labeled[4:], 1],
                    s=190,
                    c="white",
                    edgecolors="black",
                    label="chosen",
                )
                for order, point in enumerate(x[labeled[4:]], 5):
                    ax.annotate(str(order), point, ha="center", va="center", fontsize=8)
                ax.set(
                    title=f"{len(labeled)} labels, by coverage",
                    aspect="equal",
                    xlabel="$x_1$",
                    ylabel="$x_2$",
                    xlim=(-1.6, 2.6),
                    ylim=(-1.2, 1.7),
                )
        print(f"{strategy:<9}", ", ".join(f"{n} labels {a:.1f}%" for n, a in curve.items()))
        axes["d"].plot(list(curve), list(curve.values()), style, c=color, label=strategy)
    axes["a"].legend(loc="lower left", markerscale=0.7)
    axes["d"].set(
        xlabel="labels",
        ylabel="test accuracy (%)",
        title=f"Learning curves: one run on moons with noise {NOISE}",
    )
    axes["d"].legend()
    figure.colorbar(
        filled, ax=axes["c"], label="probability of class 1", ticks=[0, 0.5, 1], shrink=0.8
    )
    return figure
