"""Soft pseudo-labels for every row: label propagation, blended with two supervised models."""

import numpy as np
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight

from bssl_kit.classifier import graph
from bssl_ref import Array

# These two were chosen on the benchmark's data sets, and lean towards clustered data.
EVEN_SKILL = 0.4  # the skill at which the graph gets half of the weight
STEEPNESS = 6.5  # the log-odds that a unit of skill adds
PRIOR_LABELS = 1  # imagined labels that show EVEN_SKILL, so that no evidence gives even odds

TREES = 50
MIN_LEAF_SHARE = 0.002  # of the labels, which keeps the forests small when there are many
LABEL_WEIGHT = 0.5  # against the linear model's default penalty. It equals scikit-learn's C
LINEAR_STEPS = 1000


def trust_in_graph(gains: Array) -> float:
    """The graph's weight, from 0 to 1, given what it gained on each held-out label."""
    skill = (np.sum(gains) + PRIOR_LABELS * EVEN_SKILL) / (len(gains) + PRIOR_LABELS)
    return float(expit(STEEPNESS * (skill - EVEN_SKILL)))


def from_labels_alone(x: Array, y: Array, seed: int) -> Array:
    """The mean of two supervised models, which err in different ways."""
    x_l, y_l = x[y >= 0], y[y >= 0]
    # Halfway to equal classes, or a class with few of the labels is hardly ever predicted.
    weights = np.sqrt(compute_sample_weight("balanced", y_l))
    linear = LogisticRegression(max_iter=LINEAR_STEPS).fit(x_l, y_l, LABEL_WEIGHT * weights)
    forest = RandomForestClassifier(TREES, min_samples_leaf=MIN_LEAF_SHARE, random_state=seed)
    return (linear.predict_proba(x) + forest.fit(x_l, y_l).predict_proba(x)) / 2


def blend(x: Array, y: Array, votes: Array, trust: float, seed: int) -> Array:
    """Class probabilities, (n, K), for the scaled rows x. y is -1 where a row is unlabeled."""
    supervised = from_labels_alone(x, y, seed)
    propagated = graph.spread_labels(x, votes, np.bincount(y[y >= 0]), supervised)
    return trust * propagated + (1 - trust) * supervised
