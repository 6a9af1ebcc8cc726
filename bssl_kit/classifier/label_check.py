"""Before training, check the labels against the graph, and against each other."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bssl_kit.classifier import gaussian_process as gp
from bssl_kit.classifier.novelty import NoveltyDetector
from bssl_kit.classifier.pseudo_labels import trust_in_graph
from bssl_ref import Array

__all__: list[str] = []

# The Gaussian process takes time as the cube of its rows, so it gets a sample.
MAX_LABELED = 1000
MAX_UNLABELED = 1500
FLAT_CONTRADICTION = 2.5  # log-odds against a label, past which it is set aside
MAX_SET_ASIDE = 5


class LabelCheck(NamedTuple):
    trust: float
    suspects: Array  # positions, the most contradicted first
    set_aside: Array  # positions
    detector: NoveltyDetector


def sample_labels(y: Array, rng: np.random.Generator) -> Array:
    """The positions of at most MAX_LABELED random labels, with at least one of each class."""
    shuffled = rng.permutation(np.flatnonzero(y >= 0))
    _, first_of_each = np.unique(y[shuffled], return_index=True)
    ordered = np.concatenate([shuffled[first_of_each], np.delete(shuffled, first_of_each)])
    return ordered[:MAX_LABELED]


def flatly_contradicted(features: list[Array], y: Array, against: Array) -> Array:
    """The positions of the labels to leave out. The labels y belong to the rows of `features`.

    They go one at a time, since a wrong label contradicts its right neighbours too.
    """
    everyone = kept = np.arange(len(y))
    while against.max() > FLAT_CONTRADICTION and len(y) - len(kept) < MAX_SET_ASIDE:
        kept = np.delete(kept, np.argmax(against))
        against = gp.contradiction(gp.of_rows(features, kept), y[kept])
    return np.setdiff1d(everyone, kept)


def check_labels(x: Array, y: Array, rng: np.random.Generator) -> LabelCheck:
    """x is scaled, and y is -1 where a row is unlabeled."""
    labeled = sample_labels(y, rng)
    unlabeled = rng.permutation(np.flatnonzero(y < 0))[:MAX_UNLABELED]
    sample = x[np.concatenate([labeled, unlabeled])]
    labels, positions = y[labeled], np.arange(len(labeled))

    features = gp.walk_features(sample)
    of_labels = gp.of_rows(features, positions)
    against = gp.contradiction(of_labels, labels)
    set_aside = flatly_contradicted(of_labels, labels, against)
    is_suspect = (against > 0) | np.isin(positions, set_aside)
    worst_first = np.argsort(-against)
    return LabelCheck(
        trust=trust_in_graph(gp.gains(of_labels, labels)),
        suspects=labeled[worst_first[is_suspect[worst_first]]],
        set_aside=labeled[set_aside],
        detector=NoveltyDetector.of(sample, gp.posterior_variance(features, positions)),
    )
