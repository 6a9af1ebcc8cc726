"""The rows that the user passed, and how to know one of them by its values."""

import numpy as np
from torch import Tensor

from bssl_kit.oracle.pytorch.tagging import NONE
from bssl_ref import Array

SAME_ROW = 1e-6  # the most that two fingerprints of one row differ, relative to the largest
SPOT_CHECKS = 8  # rows that are tried first, so that a whole data set is never copied


def as_numpy(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()  # Apple's GPUs have no float64


class Data:
    """The batches, with each row flattened. Equal rows are interchangeable, and share an id."""

    def __init__(self, x: dict[str, Array], y: Array | None) -> None:
        self.x, self.y = x, y
        self.n_features = next(iter(x.values())).shape[1]
        # A row's fingerprint is its product with this, which almost surely differs between rows.
        self.mixer = np.random.default_rng(0).uniform(1, 2, self.n_features)
        self.tolerance = SAME_ROW * max(np.max(np.abs(a) @ self.mixer) for a in x.values())
        self.known = np.unique(np.concatenate([a @ self.mixer for a in x.values()]))
        is_new = np.diff(self.known, prepend=self.known[0]) > 2 * self.tolerance
        self.id_of_known = np.cumsum(is_new)
        self.ids = {rows: self.ids_of(a) for rows, a in x.items()}

    def ids_of(self, rows: Array) -> Array:
        """NONE for a row that is in neither batch."""
        prints = rows @ self.mixer
        at = np.searchsorted(self.known, prints - self.tolerance).clip(max=len(self.known) - 1)
        is_known = np.abs(self.known[at] - prints) <= self.tolerance
        return np.where(is_known, self.id_of_known[at], NONE)

    def ids_in(self, tensor: Tensor, sign: int = 1, shift: int = 0) -> Array | None:
        """The ids of shift + sign * tensor, if it holds rows of x and nothing else."""
        if tensor.numel() % self.n_features or tensor.is_complex():
            return None
        rows = tensor.reshape(-1, self.n_features)
        for part in rows[:: max(len(rows) // SPOT_CHECKS, 1)], rows:
            ids = self.ids_of(shift + sign * as_numpy(part))
            if np.any(ids == NONE):
                return None
        return ids

    def as_target(self, tensor: Tensor) -> tuple[Tensor, int, bool] | None:
        """The rows that the tensor holds as x, -x or 1 - x, their sign, and if it is 1 - x."""
        for sign, shift in (1, 0), (-1, 0), (-1, 1):
            if self.ids_in(tensor, sign, shift) is not None:
                return tensor if sign > 0 else shift - tensor.cpu().double(), sign, shift == 1
        return None

    def name(self, row_id: int) -> str:
        """The first row with that id, as the user would count it."""
        rows = next(rows for rows in reversed(self.ids) if row_id in self.ids[rows])
        position = np.argmax(self.ids[rows] == row_id)
        return f"labeled row {position}" if rows == "labeled" else f"row {position} of x"


def occurrences(numbers: Array) -> Array:
    """For each number, how many equal ones come before it."""
    order = np.argsort(numbers, kind="stable")
    counts = np.empty(len(numbers), dtype=int)
    counts[order] = np.arange(len(numbers)) - np.searchsorted(numbers[order], numbers[order])
    return counts


def places_of(wanted: Array, held: Array) -> Array:
    """Where each wanted number is held, or NONE. Equal numbers take their places in turn."""
    order = np.argsort(held, kind="stable")
    first = np.searchsorted(held[order], wanted, side="left")
    copies = np.searchsorted(held[order], wanted, side="right") - first
    at = first + occurrences(wanted) % np.maximum(copies, 1)
    return np.where(copies > 0, np.append(order, NONE)[at], NONE)
