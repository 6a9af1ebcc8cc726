"""Fill a table's gaps, and scale its columns so that distances between rows mean something."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import bssl_ref as ref
from bssl_kit.active import STDS_IN_RANGE
from bssl_kit.classifier.columns import MIN_GROUP, Column
from bssl_kit.classifier.diagnosis import first_few
from bssl_kit.classifier.pooling import pooled, split_rare
from bssl_ref import Array

TAIL_SHARE = 0.01  # of a column's distinct values, at each end, have no say in its scale
MAX_TAIL_SHARE = 0.1  # of its rare cells, at each end
FAR = 1e6  # in scaled units: far enough for any purpose, and it squares safely
NEAR = 1e-9  # relative to a constant column's value, a smaller difference is rounding


@dataclass(frozen=True)
class Scaling:
    """Each array has one entry for each encoded column, in that column's units."""

    shift: Array
    scale: Array
    fill: Array  # stands in for a missing value
    low: Array  # beyond low..high, a value grows only as its logarithm,
    high: Array
    tail: Array  # times this, which is 0 or 1
    least: Array  # the training values lie within least..most
    most: Array

    def is_marker(self, x: Array) -> Array:
        """Which cells are a negative run of nines, such as -999, far below the column's values."""
        return ref.are_nines(x) & (x < 0) & (x < self.low - ref.MARKER_RANGES * self.width)

    @property
    def width(self) -> Array:
        return np.maximum(self.high - self.low, self.scale)

    def complete(self, x: Array) -> Array:
        return np.where(np.isnan(x) | self.is_marker(x), self.fill, x)

    def excess(self, x: Array, low: Array, high: Array) -> Array:
        """How far each cell lies above high or, if negative, below low, in scaled units."""
        with np.errstate(over="ignore"):  # infinity is clipped
            return np.clip((x - np.clip(x, low, high)) / self.scale, -FAR, FAR)

    def apply(self, x: Array) -> Array:
        x = self.complete(x)
        within = (np.clip(x, self.low, self.high) - self.shift) / self.scale
        beyond = self.excess(x, self.low, self.high)
        return within + self.tail * np.sign(beyond) * np.log1p(np.abs(beyond))

    def overshoot(self, x: Array) -> Array:
        """How far each row lies outside the span of the training values, in scaled units."""
        return np.linalg.norm(np.nan_to_num(self.excess(x, self.least, self.most)), axis=1)


class Summary(NamedTuple):
    """Of one column. The fields are Scaling's."""

    shift: float
    scale: float
    fill: float
    low: float
    high: float
    tail: float = 0.0
    least: float = -np.inf
    most: float = np.inf


def without_tails(cells: Array, group_size: int) -> Array:
    """The cells that set a column's scale. A few far ones would otherwise set it alone."""
    shares = [TAIL_SHARE, 1 - TAIL_SHARE]
    low, high = np.quantile(np.unique(cells), shares, method="nearest")
    common, rare = split_rare(cells[(low <= cells) & (cells <= high)])
    n_far = min(MIN_GROUP - 1, int(MAX_TAIL_SHARE * len(rare)))
    rare = rare[n_far : len(rare) - n_far]
    return np.concatenate([common, rare]) if len(rare) >= group_size else common


def summarise_constant(value: float) -> Summary:
    """With no spread to go by, a cell is scaled to -1, 0 or 1: below, at or above the value."""
    step = NEAR * max(abs(value), NEAR**2)
    return Summary(value, step, value, low=value - step, high=value + step)


def summarise_numbers(column: Array) -> Summary:
    group_size = min(MIN_GROUP, len(column))  # a smaller table cannot be saved
    may_be_missing = np.isnan(column) | (ref.are_nines(column) & (column < 0))
    cells = column[~may_be_missing]
    usual = without_tails(cells, group_size) if len(cells) else cells
    if len(usual) == 0:
        return summarise_constant(0.0)

    safe = pooled(usual, group_size)
    fill = float(np.median(safe))
    filled = np.concatenate([usual, np.full(may_be_missing.sum(), fill)])
    (shift,), (std,) = ref.standardization(filled[:, None])
    if np.ptp(usual) < std:  # a constant column's "std" exceeds its range
        return summarise_constant(fill)
    # No cell lies further out than group_size times the mean of its group.
    offsets = group_size * (pooled(cells, group_size) - shift)
    least, most = shift + min(offsets.min(), -std), shift + max(offsets.max(), std)
    return Summary(shift, std, fill, safe.min(), safe.max(), 1.0, least, most)


def summarise_category(column: Array) -> Summary:
    return Summary(column.mean(), 1.0, fill=0.0, low=0.0, high=1.0)


def learn_scaling(x: Array, columns: list[Column], standardize: bool) -> Scaling:
    """Numeric columns get a variance of 1 on average. The 0 or 1 of a category keeps its size."""
    kinds = np.repeat([column.kind for column in columns], [column.width for column in columns])
    summaries = [
        summarise_category(cells) if kind == "category" else summarise_numbers(cells)
        for kind, cells in zip(kinds, x.T, strict=True)
    ]
    scaling = Scaling(*np.transpose(summaries))
    varies = scaling.tail > 0
    if varies.any():
        std, span = scaling.scale[varies], (scaling.high - scaling.low)[varies]
        # A column that is nearly always the same would be blown up by its tiny standard deviation.
        unit = np.maximum(std, span / STDS_IN_RANGE if standardize else std.max())
        scaling.scale[varies] = unit * np.sqrt(np.mean((std / unit) ** 2))
    return scaling


def with_class_medians(x: Array, y: Array, scaling: Scaling) -> Array:
    """Fill a labeled row's gap from its own class, since the column's median may lie in another."""
    filled = np.ma.masked_array(x, np.isnan(x) | scaling.is_marker(x), copy=True)
    for k in range(y.max() + 1):
        filled[y == k] = filled[y == k].filled(np.ma.median(filled[y == k], axis=0).filled(np.nan))
    return filled.filled(np.nan)


def warn_of_markers(x: Array, scaling: Scaling, columns: list[Column], names: list[Any]) -> None:
    owner = np.repeat(np.arange(len(columns)), [column.width for column in columns])
    is_marker = scaling.is_marker(x)
    counts = is_marker.sum(axis=0)
    found = []
    for j in np.flatnonzero(counts):
        row = np.argmax(is_marker[:, j])
        found.append(
            f"column {names[owner[j]]!r} has {counts[j]}, first {x[row, j]:g} in row {row}"
        )
    if found:
        warnings.warn(
            f"X has negative runs of nines far from the other values, which are taken for missing:"
            f" {first_few(found)}",
            stacklevel=4,
        )
