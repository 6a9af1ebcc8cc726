"""What the demos' pictures share: the palette, and type that can be read from the back row."""

from contextlib import AbstractContextManager

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette. As in Figure 2, blue is class 0 and orange class 1.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
GREY = "#BBBBBB"
WIDTH = 12  # inches


def large_type() -> AbstractContextManager[None]:
    """Draw within this. It leaves matplotlib's settings as they were."""
    return matplotlib.rc_context(
        {
            "font.size": 16,
            "axes.titlesize": 17,
            "figure.titlesize": 20,
            "xtick.labelsize": 14,
            "ytick.labelsize": 14,
            "legend.fontsize": 15,
            "legend.frameon": False,
            "lines.linewidth": 2.5,
            "axes.spines.top": False,
            "axes.spines.right": False,
        }
    )


def slide(title: str, height: float = 5.5) -> Figure:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(title)
    return figure
