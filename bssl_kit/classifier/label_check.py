"""Before training, check the labels against the graph, and against each other."""

from typing import NamedTuple

import numpy as np
from scipy.stats import binomtest
from sklearn.neighbors import NearestNeighbors

from bssl_kit.classifier import gaussian_process as gp
from bssl_kit.classifier.labels import DOUBTFUL, as_text, fold
from bssl_kit.classifier.novelty import NoveltyDetector
from bssl_kit.classifier.pseudo_labels import trust_in_graph
from bssl_ref import Array

# The Gaussian process takes time as the cube of its rows, so it gets a sample.
MAX_LABELED = 1000
MAX_UNLABELED = 1500
CLEAR_CONTRADICTION = 1.5  # log-odds against a label, past which its vote in the graph is split
DOMINANT_SHARE = 0.8  # of the rows: a class this large is checked, whatever its name
SIGNIFICANCE = 0.001  # of the evidence that a class's rows lie together


class LabelCheck(NamedTuple):
    trust: float
    votes: Array  # (rows, K): each label's say in the graph, and zeros for an unlabeled row
    suspects: Array  # positions, the most contradicted first
    detector: NoveltyDetector


def sample_labels(y: Array, rng: np.random.Generator) -> Array:
    """The positions of at most MAX_LABELED random labels, with at least one of each class."""
    shuffled = rng.permutation(np.flatnonzero(y >= 0))
    _, first_of_each = np.unique(y[shuffled], return_index=True)
    ordered = np.concatenate([shuffled[first_of_each], np.delete(shuffled, first_of_each)])
    return ordered[:MAX_LABELED]


def is_scattered(x: Array, in_class: Array) -> bool:
    """Whether a class was dealt to the rows as if at random, as a word for "no label" would be."""
    is_fewer = in_class if in_class.mean() < 0.5 else ~in_class
    rows = np.flatnonzero(is_fewer)[:MAX_LABELED]
    _, nearest = NearestNeighbors(n_neighbors=2, algorithm="brute").fit(x).kneighbors(x[rows])
    neighbor = np.where(nearest[:, 0] == rows, nearest[:, 1], nearest[:, 0])
    alike = binomtest(is_fewer[neighbor].sum(), len(rows), is_fewer.mean(), alternative="greater")
    return alike.statistic < 0.5 and alike.pvalue > SIGNIFICANCE


def refuse_markers(x: Array, y: Array, classes: Array) -> None:
    """Where no row is unlabeled, a class may be the user's own word for that."""
    if np.any(y < 0):
        return
    for k, (name, count) in enumerate(zip(classes, np.bincount(y), strict=True)):
        is_dominant = len(classes) > 2 and count > DOMINANT_SHARE * len(y)
        if (is_dominant or fold(name) in DOUBTFUL) and is_scattered(x, y == k):
            raise ValueError(
                f"no row is unlabeled, and the {count:,} with the label {as_text(name)!r} lie among"
                " the others as if at random. If it means unlabeled, empty those labels; if it is a"
                " class, leave one row unlabeled"
            )


def check_labels(x: Array, y: Array, rng: np.random.Generator) -> LabelCheck:
    """x is scaled, and y is -1 where a row is unlabeled."""
    labeled = sample_labels(y, rng)
    unlabeled = rng.permutation(np.flatnonzero(y < 0))[:MAX_UNLABELED]
    sample = x[np.concatenate([labeled, unlabeled])]
    labels, positions = y[labeled], np.arange(len(labeled))

    features = gp.walk_features(sample)
    of_labels = [vectors[positions] for vectors in features]
    evidence = gp.evidence(of_labels, labels)
    against = evidence.max(axis=1) - evidence[positions, labels]
    worst_first = np.argsort(-against)
    votes = (y[:, None] == np.arange(y.max() + 1)).astype(float)
    is_doubted = against > CLEAR_CONTRADICTION
    votes[labeled[is_doubted]] = gp.true_classes(evidence, labels)[is_doubted]
    return LabelCheck(
        trust=trust_in_graph(gp.gains(of_labels, labels)),
        votes=votes,
        suspects=labeled[worst_first[against[worst_first] > 0]],
        detector=NoveltyDetector.of(sample, gp.posterior_variance(features, positions), x[labeled]),
    )
