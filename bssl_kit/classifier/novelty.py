"""How unfamiliar a row is, judged against a sample of the training rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from sklearn.neighbors import NearestNeighbors

from bssl_kit.classifier import graph
from bssl_ref import Array

__all__: list[str] = []

NEAREST = 5  # the kept rows over which a new one averages the variance
USUAL_SHARE = 0.9  # of the kept rows lie within usual_gap of another
MIN_GAP = 0.01  # in scaled units; copies of one row have no gap at all


class NoveltyDetector(NamedTuple):
    rows: Array  # distinct and scaled, as float32 to halve a saved file
    variance: Array  # the Gaussian process's: 0 beside a label, 1 where no label says anything
    usual_gap: float  # between a row and its nearest neighbour
    widest_gap: float

    @classmethod
    def of(cls, x: Array, variance: Array) -> NoveltyDetector:
        rows, first = np.unique(x.astype(np.float32), axis=0, return_index=True)
        gaps = np.full(1, MIN_GAP)
        if len(rows) > 1:
            distances, _ = NearestNeighbors(n_neighbors=1).fit(rows.astype(float)).kneighbors()
            gaps = np.maximum(distances, MIN_GAP)
        return cls(rows, variance[first], float(np.quantile(gaps, USUAL_SHARE)), float(gaps.max()))

    def locate(self, x: Array, overshoot: Array) -> tuple[Array, Array]:
        """Each scaled row's distance from the kept rows, and the positions of the nearest."""
        search = NearestNeighbors(n_neighbors=min(NEAREST, len(self.rows)), algorithm="brute")
        distances, nearest = search.fit(self.rows.astype(float)).kneighbors(x)
        return np.hypot(distances[:, 0], overshoot), nearest

    def novelty(self, x: Array, overshoot: Array) -> Array:
        """A row is novel if no label reaches its neighbours, or if it has no near neighbour."""
        gap, nearest = self.locate(x, overshoot)
        return self.variance[nearest].mean(axis=1) + np.maximum(gap / self.usual_gap - 1, 0)

    def familiarity(self, x: Array, overshoot: Array) -> Array:
        """1 for a row no lonelier than some training row was, and falling to 0 beyond that."""
        gap, _ = self.locate(x, overshoot)
        return np.minimum(self.widest_gap / np.maximum(gap, graph.TINY), 1) ** 2
