"""The paper's Figure 1, for the tour."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

from bssl_kit.demos.style import GREY, slide

RADIUS = 0.3


class Diagram(NamedTuple):
    title: str
    nodes: dict[str, tuple[float, float]]  # each variable's place
    arrows: list[tuple[str, str]]
    abilities: str


DIAGRAMS = [
    Diagram(
        "(a) VAE",
        {"z": (1, 1.2), "x": (1, 0)},
        [("z", "x")],
        "learns from unlabeled x\nhas no labels",
    ),
    Diagram(
        "(b) Conditional\nVAE, or M2",
        {"z": (0.4, 1.2), "y": (1.6, 1.2), "x": (1, 0)},
        [("z", "x"), ("y", "x")],
        "learns from unlabeled x\nclassifies by Bayes'\nrule, or q(y|x)",
    ),
    Diagram(
        "(c) Bayesian net with\nstochastic inputs",
        {"z": (0.4, 1.2), "W_y": (1.6, 1.2), "x": (0.4, 0), "y": (1.6, 0)},
        [("z", "y"), ("x", "y"), ("W_y", "y")],
        "cannot use unlabeled x\nBayesian classifier",
    ),
    Diagram(
        "(d) This paper",
        {"z": (0.4, 1.2), "W_y": (1.6, 1.2), "x": (0.4, 0), "y": (1.6, 0)},
        [("z", "x"), ("z", "y"), ("x", "y"), ("W_y", "y")],
        "learns from unlabeled x\nBayesian classifier",
    ),
]


def draw_diagram(ax: Axes, diagram: Diagram) -> None:
    for name, place in diagram.nodes.items():
        fill = GREY if name in ("x", "y") else "white"
        ax.add_patch(Circle(place, RADIUS, facecolor=fill, edgecolor="black", lw=2))
        ax.text(*place, f"${name}$", size=22, ha="center", va="center")
    for cause, effect in diagram.arrows:
        start, end = np.array(diagram.nodes[cause]), np.array(diagram.nodes[effect])
        rim = RADIUS * (end - start) / np.linalg.norm(end - start)
        tail, head = tuple(start + rim), tuple(end - rim)
        ax.add_patch(FancyArrowPatch(tail, head, arrowstyle="-|>", mutation_scale=28, lw=2, fc="k"))
    ax.text(1, 2.0, diagram.title, size=17, ha="center", va="center")
    ax.text(1, -0.55, diagram.abilities, ha="center", va="top", linespacing=1.4)
    ax.set(xlim=(-0.2, 2.2), ylim=(-1.4, 2.4), aspect="equal")
    ax.set_axis_off()


def draw_models() -> Figure:
    figure = slide("Four models. Grey: observed (y only in labeled data)", height=5.3)
    for ax, diagram in zip(figure.subplots(1, len(DIAGRAMS)), DIAGRAMS, strict=True):
        draw_diagram(ax, diagram)
    return figure
