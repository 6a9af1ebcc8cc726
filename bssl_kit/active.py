"""Active learning: which rows to label next.

A label teaches most about the rows near it. So we pick the rows that bring most others near a
label, which is the greedy solution of the k-medoids, or facility location, problem. A typical row
of an unlabeled cluster scores high. An outlier scores low, however uncertain the model is of it.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_ref import Array, Model

__all__ = ["choose_rows"]

STDS_IN_RANGE = 4  # a column is divided by at least its range over this
DECIMALS = 6  # that scaled values keep, so that rounding in other units breaks no tie
MIN_WEIGHT = 0.01  # in nats: even a row that the model is sure of is worth covering
N_CANDIDATES = 2000  # random rows, which are compared with each other
PICKS_A_ROUND = 200  # after which new candidates are drawn


def without_units(x: Array) -> Array:
    """Standardise, but do not blow up a column that is nearly constant, such as a rare pixel."""
    shift, std = ref.standardization(x)
    unit = np.maximum(std, np.ptp(x, axis=0) / STDS_IN_RANGE)
    return np.round((x - shift) / unit, DECIMALS)


def distances(a: Array, b: Array) -> Array:
    """From each row of a to each row of b, (len(a), len(b))."""
    squares = np.sum(a**2, axis=1)[:, None] + np.sum(b**2, axis=1) - 2 * a @ b.T
    return np.sqrt(np.maximum(squares, 0))  # rounding can take a square below 0


def cover(points: Array, labeled: Array, weights: Array, n: int) -> list[int]:
    """Pick, n times, the point that most shortens the weighted distances to the nearest label."""
    between = distances(points, points)
    # With no label yet, all points count as equally far, so the first pick is the most central.
    to_label = np.full(len(points), np.inf if len(labeled) else between.max())
    for block in ref.blocks(len(labeled)):
        to_label = np.minimum(to_label, distances(points, labeled[block]).min(axis=1))

    picks: list[int] = []
    for _ in range(n):
        shortening = np.maximum(to_label - between, 0)  # [i, j]: what labeling i does for j
        gains = np.round(shortening @ weights, DECIMALS)
        gains[picks] = -np.inf
        picks.append(int(np.argmax(gains)))
        to_label = np.minimum(to_label, between[picks[-1]])  # so that the picks spread out
    return picks


def cover_in_rounds(
    points: Array, n: int, labeled: Array, entropy_of: Callable[[Array], Array], rng: ref.Seed
) -> Array:
    """`cover` on random samples, which bounds its memory. It stops early if no new point is left.

    `labeled`, the argument of entropy_of, and the result all hold positions in `points`.
    """
    rng = np.random.default_rng(rng)
    identity = np.unique(points, axis=0, return_inverse=True)[1].ravel()  # duplicates share one
    picks = np.zeros(0, dtype=int)
    while len(picks) < n:
        taken = np.concatenate([labeled, picks])
        sample = rng.permutation(np.flatnonzero(~np.isin(identity, identity[taken])))[:N_CANDIDATES]
        if len(sample) == 0:
            break
        _, first, n_copies = np.unique(identity[sample], return_index=True, return_counts=True)
        candidates, n_copies = sample[np.sort(first)], n_copies[np.argsort(first)]
        weights = n_copies * (entropy_of(candidates) + MIN_WEIGHT)
        n_now = min(n - len(picks), PICKS_A_ROUND, len(candidates))
        best = cover(points[candidates], points[taken], weights, n_now)
        picks = np.append(picks, candidates[best])
    return picks


def as_positions(labeled: ArrayLike, n_rows: int) -> Array:
    positions = np.asarray(sorted(labeled) if isinstance(labeled, set) else labeled)
    are_whole = positions.ndim == 1 and (positions.size == 0 or positions.dtype.kind in "iu")
    ref.require(are_whole, "labeled must list positions in x; np.flatnonzero gives a mask's")
    are_in_x = np.all((positions >= 0) & (positions < n_rows))
    ref.require(are_in_x, f"labeled must hold positions from 0 to {n_rows - 1}")
    return positions.astype(int)


def choose_rows(
    x: ArrayLike,
    n: int,
    *,
    labeled: ArrayLike = (),
    model: Model | Sequence[Model] | None = None,
    rng: ref.Seed = 0,
) -> Array:
    """The positions in x of n rows to label next, the most useful first.

    x        Every row, labeled or not, (rows, D), in any units.
    labeled  The positions of the rows that have a label. Neither they nor their duplicates return.
    model    A trained model, or several. A row then counts by the entropy of its prediction.
             Up to about four labels a class, it is better left out.
    """
    rows, (n,) = ref.as_rows("x", x), ref.as_counts(n=n)
    ref.require(n <= len(rows), f"n is {n}, but x has only {len(rows)} rows")
    labeled = as_positions(labeled, len(rows))

    def entropy_of(positions: Array) -> Array:
        if model is None:
            return np.ones(len(positions))
        predictions = [ref.predict_proba(run, rows[positions]) for run in ref.as_models(model)]
        return ref.entropy(np.mean(predictions, axis=0))

    picks = cover_in_rounds(without_units(rows), n, labeled, entropy_of, rng)
    ref.require(len(picks) == n, f"n is {n}, but x has only {len(picks)} distinct unlabeled rows")
    return picks
