"""The tour's digits, and its pictures: `run` executes docs/tour.md and keeps what it draws."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from bssl_kit.demos.diagrams import draw_models
from bssl_kit.demos.style import large_type
from bssl_ref import Array

__all__ = ["load_digits"]

HERE = Path(__file__).parent
IN_A_WHEEL, IN_A_CLONE = HERE / "tour.md", HERE.parents[1] / "docs/tour.md"
FULL_INK = 16
# A cell, and the name of its picture if one follows it.
CELL = re.compile(r"```python\n(.*?)```(?:\s*<!-- #raw -->\s*!\[.*?\]\((\S+)\.png\))?", re.DOTALL)


def load_digits() -> tuple[Array, Array]:
    """1,797 handwritten digits as rows of 8 x 8 pixels in [0, 1], and which digit each is.

    Made and labelled by E. Alpaydin and C. Kaynak: the test part of "Optical Recognition of
    Handwritten Digits", UCI Machine Learning Repository, doi:10.24432/C50P49, CC BY 4.0.
    """
    with np.load(HERE / "digits.npz") as file:
        return file["pixels"] / FULL_INK, file["digits"].astype(int)


def run(seed: int) -> Iterator[tuple[str, Figure]]:
    page = IN_A_WHEEL if IN_A_WHEEL.exists() else IN_A_CLONE
    lecture, _ = page.read_text(encoding="utf-8").split("\n## Exercises\n")
    with large_type():
        yield "tour/models", draw_models()

    variables: dict[str, Any] = {}
    with plt.rc_context(), patch.object(plt, "show"):
        for cell, picture in CELL.findall(lecture.replace("\nseed = 0", f"\nseed = {seed}")):
            exec(cell, variables)
            if picture:
                yield picture, plt.gcf()
                plt.close()
