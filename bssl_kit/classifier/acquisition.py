"""What the classifier adds to bssl_kit.active: tables, and the strategies to compare it with."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

from bssl_kit import active
from bssl_kit.classifier import columns
from bssl_kit.classifier.graph import TINY
from bssl_kit.classifier.scaling import learn_scaling
from bssl_ref import Array, require

STRATEGIES = ("coverage", "bald", "entropy", "random")


def fingerprints(x: Array) -> list[bytes]:
    return [hashlib.sha256(row.tobytes()).digest() for row in x + 0.0]  # -0.0 + 0.0 is 0.0


class LabeledRows(NamedTuple):
    """Enough to recognise the labeled rows, without keeping them.

    A row of few possible values could be guessed from its fingerprint, so those are not saved.
    A loaded model knows the rows if they stand where they stood, by one checksum of them all.
    """

    positions: list[int]
    crc: int
    fingerprints: Sequence[bytes] = ()

    @classmethod
    def of(cls, x: Array, positions: Array) -> LabeledRows:
        prints = fingerprints(x[positions])
        return cls(positions.tolist(), zlib.crc32(b"".join(prints)), prints)

    def find(self, x: Array) -> Array:
        """Which rows of x were labeled."""
        prints = fingerprints(x)
        in_place = [prints[row] for row in self.positions if row < len(x)]
        known = set(self.fingerprints)
        if zlib.crc32(b"".join(in_place)) == self.crc:
            known.update(in_place)
        return np.array([row in known for row in prints])


def first_rows(X: Any, n: int, labeled_positions: Any = ()) -> Array:
    """At most n positions of rows to label, in a table that has too few labels to fit."""
    table = columns.split_table(X)
    kinds = columns.for_each_column(columns.learn_column, table)
    x = columns.encode(table, kinds)
    require(x.size, "X has no column that can be used")
    points = learn_scaling(x, kinds, standardize=True).apply(x)
    labeled = active.as_positions(labeled_positions, len(x))
    return active.cover_in_rounds(points, n, labeled, lambda rows: np.ones(len(rows)), rng=0)


def top_spread(x: Array, labeled: Array, scores: Array, n: int) -> Array:
    """The n best scores, each damped where a pick is nearer than any label was."""
    _, nearest = pairwise_distances_argmin_min(x, labeled)
    damping = np.ones(len(x))
    picks: list[Any] = []
    for _ in range(n):
        damped = (scores + TINY) * damping  # rows that all score 0 are still spread out
        damped[picks] = -np.inf
        picks.append(np.argmax(damped))
        distances = np.linalg.norm(x - x[picks[-1]], axis=1)
        damping = np.minimum(damping, distances / np.maximum(nearest, TINY))
    return np.array(picks, dtype=int)
