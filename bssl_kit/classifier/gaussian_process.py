"""Do the labels follow the graph? A Gaussian process on the graph predicts each from the others.

Its kernel is the graph's heat kernel (Kondor and Lafferty, 2002): two rows are alike if random
walks that start from them end in the same places. How long the walks are, and how noisy the labels,
is not known, so every answer is averaged over a grid of both.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.special import log_softmax, softmax

from bssl_kit.classifier import graph
from bssl_ref import Array

WALK_LENGTHS = (3, 10, 30, 100, 300, 1000, 3000, 10_000)  # thin clusters need the long ones
NOISE_SHARES = (0.03, 0.1, 0.3, 0.6, 0.9)  # of a label's variance
WARY_NOISE_SHARES = (0.3, 0.6, 0.9)  # with less, the process is too quick to call a label wrong
TYPICAL_NOISE = 0.1  # for the variance that labels leave, which is only ever ranked
MISLABELED = 0.05  # the share of labels expected to be wrong, which caps the cost of any one
DOUBT = 0.25  # the chance, before the others are heard, that a label misleads its neighbours
FADED = 1e-6  # an eigenvector whose weight in the kernel falls below this is left out


def walk_features(x: Array) -> list[Array]:
    """For each length of walk, unit vectors for the rows, whose dot products are the kernel.

    The time grows as the cube of the rows, so pass a sample.
    """
    points, node = graph.distinct_rows(x)
    if len(points) == 1:
        return [np.ones((len(x), 1))]
    edges = graph.neighbor_graph(graph.compact(points)).toarray()
    root_degree = np.sqrt(edges.sum(axis=1))
    laplacian = np.eye(len(points)) - edges / np.outer(root_degree, root_degree)
    rates, modes = np.linalg.eigh(laplacian)
    features = []
    for length in WALK_LENGTHS:
        weight = np.exp(-length * rates)
        kept = weight > FADED
        vectors = modes[:, kept] * np.sqrt(weight[kept])
        features.append((vectors / np.linalg.norm(vectors, axis=1, keepdims=True))[node])
    return features


def class_targets(y: Array) -> Array:
    """(K, K): each class's one-hot vector, moved and scaled so the labels have unit variance."""
    shares = np.bincount(y) / len(y)
    n_free = len(shares) - 1  # one-hot vectors sum to 1
    variance = (1 - np.sum(shares**2)) / n_free
    return (np.eye(len(shares)) - shares) / np.sqrt(variance)


def hold_out_each(features: list[Array], y: Array, noise_shares: Sequence[float]) -> Array:
    """(labels, K): the log-probability of each class for each label, given the other labels.

    The labels y belong to the rows of `features`. The probability is in proportion to the marginal
    likelihood of the labels with this one changed to the class, which has a closed form
    (Rasmussen and Williams, 2006, section 5.4.2).
    """
    kernels = [vectors @ vectors.T for vectors in features]
    targets = class_targets(y)
    observed, n_free = targets[y], len(targets) - 1
    log_joint = np.full(observed.shape, -np.inf)
    for (variances, axes), noise in product(map(np.linalg.eigh, kernels), noise_shares):
        variances = (1 - noise) * variances + noise
        precision = (axes / variances) @ axes.T
        weights = precision @ observed
        log_likelihood = -0.5 * (np.sum(observed * weights) + n_free * np.sum(np.log(variances)))

        own_precision = np.diag(precision)[:, None]
        predicted = observed - weights / own_precision
        log_fit = own_precision * (predicted @ targets.T - 0.5 * np.sum(targets**2, axis=1))
        change = log_fit - np.take_along_axis(log_fit, y[:, None], axis=1)
        log_joint = np.logaddexp(log_joint, log_likelihood + change)
    return log_softmax(log_joint, axis=1)


def posterior_variance(features: list[Array], labeled: Array) -> Array:
    """For each row: from 0 beside a label, to 1 where no label says anything."""
    explained = []
    for vectors in features:
        covariance = vectors[labeled] @ vectors.T
        among_labels = covariance[:, labeled] + TYPICAL_NOISE * np.eye(len(labeled))
        explained.append(np.sum(covariance * np.linalg.solve(among_labels, covariance), axis=0))
    return 1 - np.mean(explained, axis=0)


def can_be_checked(y: Array) -> Array:
    """The only label of a class has no other to bear it out, and that says nothing against it."""
    return np.bincount(y)[y] > 1


def evidence(features: list[Array], y: Array) -> Array:
    """(labels, K): what the other labels say for each class, in logits for each free class."""
    held_out = hold_out_each(features, y, WARY_NOISE_SHARES)
    n_free = held_out.shape[1] - 1
    return np.where(can_be_checked(y)[:, None], held_out / n_free, 0.0)


def true_classes(logits: Array, y: Array) -> Array:
    """(labels, K): Bayes' rule for each row's class, given its label and the others' evidence."""
    n_classes = logits.shape[1]
    is_own = y[:, None] == np.arange(n_classes)
    chance_of_label = np.where(is_own, 1 - DOUBT, DOUBT / (n_classes - 1))
    return softmax(logits + np.log(chance_of_label), axis=1)


def gains(features: list[Array], y: Array) -> Array:
    """For each label that can be checked, the share of its surprise that the graph removes.

    Their mean is the graph's skill: near 1 at best, and 0 or less for labels that are noise.
    """
    shares = np.bincount(y) / len(y)
    held_out = hold_out_each(features, y, NOISE_SHARES)
    own = np.exp(held_out[np.arange(len(y)), y])
    mixed = (1 - MISLABELED) * own + MISLABELED * shares[y]
    entropy = -np.sum(shares * np.log(shares))
    return np.log(mixed / shares[y])[can_be_checked(y)] / entropy
