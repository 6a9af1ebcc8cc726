"""Put the columns on scales that make distances between rows meaningful, whatever the units."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np

from bssl_kit.classifier.columns import Column
from bssl_ref import Array, standardization

__all__: list[str] = []

CLIPPED_SHARE = 0.01  # of a column's distinct values, at each end
STDS_IN_RANGE = 4  # a column is divided by at least its range over this
OUTSIDE_BULK = 0.1  # a column's bulk leaves out this share of its distinct values, the furthest
OUTLIER_WIDTHS = 15  # an outlier lies further than this many of the bulk's widths outside it
MAX_OUTLIERS = 5  # distinct values; more are a long tail or a rare class, and are real
MAX_OVERSHOOT = 1e6  # in scaled units: far enough for any purpose, and it squares safely
MAX_NAMED = 5  # columns in a warning


class Scaling(NamedTuple):
    """One entry for each encoded column, in that column's units."""

    shift: Array
    scale: Array
    low: Array  # values are clipped to low..high before they are scaled
    high: Array
    least: Array  # the training values, apart from outliers, span least..most
    most: Array

    @classmethod
    def unclipped(cls, shift: Array, scale: Array) -> Scaling:
        far = np.full(len(shift), np.inf)
        return cls(shift, scale, -far, far, -far, far)

    def apply(self, x: Array) -> Array:
        return (np.clip(x, self.low, self.high) - self.shift) / self.scale

    def overshoot(self, x: Array) -> Array:
        """How far each row lies outside the span of the training values, in scaled units."""
        with np.errstate(over="ignore"):  # infinity is capped on the next line
            outside = np.abs(x - np.clip(x, self.least, self.most)) / self.scale
        return np.linalg.norm(np.minimum(outside, MAX_OVERSHOOT), axis=1)


def without_outliers(values: Array) -> Array:
    """A column's distinct values, less any that lie far from all the others, such as -9999.

    Counting each value once finds a sentinel however many cells hold it.
    """
    distinct = np.unique(values)
    if len(distinct) < 3:
        return distinct
    n_outside = int(np.ceil(OUTSIDE_BULK * len(distinct)))
    bulk = distinct[np.argsort(np.abs(distinct - np.median(distinct)))[:-n_outside]]
    margin = OUTLIER_WIDTHS * np.ptp(bulk)
    is_outlier = (distinct < bulk.min() - margin) | (distinct > bulk.max() + margin)
    return distinct[~is_outlier] if is_outlier.sum() <= MAX_OUTLIERS else distinct


def learn_scaling(x: Array, columns: list[Column], standardize: bool) -> Scaling:
    """Numeric columns get a variance of 1 on average. The 0 or 1 of a category keeps its size."""
    tail = CLIPPED_SHARE if standardize else 0.0
    shares = [tail, 1 - tail, 0.0, 1.0]
    limits = [np.quantile(without_outliers(values), shares, method="nearest") for values in x.T]
    low, high, least, most = np.transpose(limits)
    shift, std = standardization(np.clip(x, low, high))

    widths = [column.width for column in columns]
    is_numeric = np.repeat([column.kind != "category" for column in columns], widths)
    varies = is_numeric & (high - low > std)  # a constant column's "std" exceeds its range
    scale = np.where(is_numeric, std, 1.0)
    if varies.any():
        std = std[varies]
        # A column that is nearly always the same would be blown up by its tiny standard deviation.
        at_least = (high - low)[varies] / STDS_IN_RANGE if standardize else std.max()
        unit = np.maximum(std, at_least)
        scale[varies] = unit * np.sqrt(np.mean((std / unit) ** 2))
    return Scaling(shift, scale, low, high, least, most)


def warn_of_outliers(x: Array, scaling: Scaling, columns: list[Column], names: list[Any]) -> None:
    owner = np.repeat(np.arange(len(columns)), [column.width for column in columns])
    is_outlier = (x < scaling.least) | (x > scaling.most)
    found = []
    for j in np.flatnonzero(is_outlier.any(axis=0)):
        rows = np.flatnonzero(is_outlier[:, j])
        first = f"{x[rows[0], j]:g} in row {rows[0]}"
        found.append(f"column {names[owner[j]]!r} has {len(rows)}, first {first}")
    if len(found) > MAX_NAMED:
        found[MAX_NAMED:] = [f"and {len(found) - MAX_NAMED} more columns"]
    if found:
        warnings.warn(
            f"X has values far from all others: {'; '.join(found)}. They were clipped, and their"
            " rows get uncertain predictions. Empty such a cell if it means missing, or else take"
            " the column's logarithm",
            stacklevel=4,
        )
