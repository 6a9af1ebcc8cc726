"""How unfamiliar a row is, judged against the centres of groups of training rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min
from sklearn.neighbors import NearestNeighbors

from bssl_kit.classifier import graph
from bssl_kit.classifier.columns import MIN_GROUP
from bssl_kit.classifier.pooling import pooled
from bssl_kit.classifier.scaling import FAR
from bssl_ref import Array

MEAN_GROUP = 8  # distinct rows
USUAL_SHARE = 0.9  # of the training rows lie within usual_gap of a centre
HEADROOM = 1.5  # over the mean of the widest gaps, since the widest of all is one row's own
MIN_GAP = 0.01  # in scaled units; copies of one row have no gap at all


class NoveltyDetector(NamedTuple):
    centres: Array  # scaled
    variance: Array  # the Gaussian process's: 0 beside a label, 1 where no label says anything
    has_label: Array  # whether each centre is the nearest to a labeled row
    usual_gap: float  # between a training row and the nearest centre
    widest_gap: float
    holds_rows: bool = False  # an old file's rows stand in as groups of one

    @classmethod
    def of(cls, x: Array, variance: Array, labeled: Array) -> NoveltyDetector:
        """Summarise the scaled rows x. A lone row, or a group of very few, gets no centre."""
        rows, first = np.unique(x, axis=0, return_index=True)
        group = KMeans(max(len(rows) // MEAN_GROUP, 1), random_state=0).fit(rows).labels_
        sizes = np.bincount(group)
        members = [group == k for k in np.flatnonzero(sizes >= min(MIN_GROUP, sizes.max()))]
        means = np.array([rows[member].mean(axis=0) for member in members])
        variances = np.array([variance[first][member].mean() for member in members])

        # Exact means could be subtracted from the table's mean, to leave the rows in no group.
        _, gaps = pairwise_distances_argmin_min(rows, means)
        step = max(np.median(gaps), MIN_GAP) / np.sqrt(x.shape[1])
        centres = step * np.round(means / step)

        _, gaps = pairwise_distances_argmin_min(rows, centres)
        gaps = pooled(np.maximum(gaps, MIN_GAP), min(MIN_GROUP, len(gaps)))
        usual_gap, widest_gap = np.quantile(gaps, [USUAL_SHARE, 1])
        has_label = nearest_to(labeled, centres)
        return cls(centres, variances, has_label, usual_gap, HEADROOM * widest_gap)

    def locate(self, x: Array, overshoot: Array) -> tuple[Array, Array]:
        """Each scaled row's distance from the centres, and the positions of the nearest."""
        n_nearest = min(MIN_GROUP, len(self.centres)) if self.holds_rows else 1
        search = NearestNeighbors(n_neighbors=n_nearest, algorithm="brute").fit(self.centres)
        distances, nearest = search.kneighbors(np.clip(x, -FAR, FAR))
        return np.hypot(distances[:, 0], overshoot), nearest

    def novelty(self, x: Array, overshoot: Array) -> Array:
        """A row is novel if no label reaches its group, or if it is far from every group."""
        gap, nearest = self.locate(x, overshoot)
        return self.variance[nearest].mean(axis=1) + np.maximum(gap / self.usual_gap - 1, 0)

    def familiarity(self, x: Array, overshoot: Array) -> Array:
        """1 for a row no lonelier than the loneliest training rows, and falling to 0 beyond."""
        gap, _ = self.locate(x, overshoot)
        return np.minimum(self.widest_gap / np.maximum(gap, graph.TINY), 1) ** 2


def nearest_to(rows: Array, centres: Array) -> Array:
    """Which centres are the nearest to one of the rows."""
    nearest, _ = pairwise_distances_argmin_min(rows, centres)
    return np.isin(np.arange(len(centres)), nearest)
