"""Random distortions of grey images, for `train_consistent`'s `augment=`.

A digit that is a little shifted, turned, stretched or bent is still the same digit. The bending is
an elastic distortion, as in Simard et al. (2003). Lengths here are fractions of the image's side.
"""

from collections.abc import Callable

import numpy as np

import bssl_ref as ref
from bssl_ref import Array

__all__ = ["distortion"]

LINEAR_STD = 0.12  # of each entry of the matrix that turns, stretches and shears an image
SHIFT_STD = 1 / 28  # one pixel of MNIST's
BUMP_STD = 1.2 / 28  # how far each bump moves the pixels at its centre
BUMP_WIDTH = 5 / 28
BUMP_CENTRES = (-0.25, 0.0, 0.25)  # along each axis, which makes nine bumps


def grid(downs: Array, acrosses: Array) -> Array:
    """Every pair (down, across), in the order of an image's pixels."""
    return np.stack(np.meshgrid(downs, acrosses, indexing="ij"), axis=-1).reshape(-1, 2)


def distortion(height: int, width: int) -> Callable[[Array, np.random.Generator], Array]:
    """f(x, rng), which distorts each row of x differently. A row holds an image line by line."""
    height, width = ref.as_counts(height=height, width=width)
    size = np.array([height, width])
    middle = (size - 1) / 2
    places = (grid(np.arange(height), np.arange(width)) - middle) / size  # (pixels, 2)
    centres = grid(np.array(BUMP_CENTRES), np.array(BUMP_CENTRES))
    squared_distances = np.sum((places[:, None] - centres) ** 2, axis=-1)
    bumps = np.exp(-squared_distances / (2 * BUMP_WIDTH**2))  # (pixels, 9)

    def distort(x: Array, rng: np.random.Generator) -> Array:
        x = ref.as_rows(f"x, as images of {height} by {width},", x, height * width)
        matrices = np.eye(2) + rng.normal(0, LINEAR_STD, (len(x), 2, 2))
        shifts = rng.normal(0, SHIFT_STD, (len(x), 1, 2))
        pushes = rng.normal(0, BUMP_STD, (len(x), len(centres), 2))
        sources = places @ matrices + shifts + bumps @ pushes  # where each pixel reads from

        nearest = np.clip(np.rint(middle + size * sources), 0, size - 1).astype(int)
        return np.take_along_axis(x, nearest[..., 0] * width + nearest[..., 1], axis=1)

    return distort
