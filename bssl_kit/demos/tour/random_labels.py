"""Step 8: six random labels, without the consistency term and with it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.consistency import train_consistent
from bssl_kit.demos.style import slide
from bssl_kit.demos.tour import training
from bssl_kit.demos.tour.prediction import CLASS_STYLES, GRID, draw_probabilities
from bssl_ref import Array, Model

N_SCORED = 1000
TRAINERS: dict[str, Callable[..., Model]] = {
    "Without the term": ref.train,
    "With it": train_consistent,
}


def draw_random_labels(x: Array, y: Array, seed: int) -> Figure:
    chosen = training.first_of_each_class(y, 6)
    figure = slide("The same six random labels", height=4.9)
    for ax, name in zip(figure.subplots(1, 2), TRAINERS, strict=True):
        options = training.RECIPE | {"steps": training.STEPS, "rng": seed}
        model = TRAINERS[name](x[chosen], y[chosen], x, **options)
        accuracy = np.mean(ref.predict_proba(model, x[:N_SCORED]).argmax(axis=1) == y[:N_SCORED])
        probs = ref.predict_proba(model, GRID)
        filled = draw_probabilities(ax, probs, x, f"{name}: {accuracy:.1%} right")
        for k, (_, marker) in enumerate(CLASS_STYLES):
            x_1, x_2 = x[chosen[y[chosen] == k]].T
            ax.scatter(x_1, x_2, s=160, c="white", ec="black", marker=marker, label=f"labeled {k}")
        ax.set(xlim=(-1.8, 2.8), ylim=(-1.3, 1.8))
    figure.colorbar(filled, ax=ax, label="probability of class 1", ticks=[0, 0.5, 1], shrink=0.8)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
