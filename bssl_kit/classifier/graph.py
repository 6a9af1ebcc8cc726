"""Label propagation: spread the labels over nearest-neighbour graphs.

Shapes: n rows, K classes. `known` holds the labeled rows' class probabilities, and zeros elsewhere.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from bssl_ref import Array

NEIGHBORS = 15
MAX_DIMENSIONS = 50  # wider rows are reduced to this many principal components
EDGE_DECAY = 6  # the edge to the last neighbour has the weight exp(-EDGE_DECAY)
DENSE_SHARE = 0.75  # the other rows, which lie in the sparsest places, are thinned
THINNING = 2  # the power by which their pull falls with their distance from others
MIN_PULL = 1e-3
TINY = 1e-12  # keeps a divisor from being 0

SOLVER_TOLERANCE = 1e-4
SOLVER_STEPS = 1000
PRIOR_VARIANCE = 0.5  # within a class, until there are more rows than columns
SHRINKAGE = 0.1  # added to the variance within a class
SHARPNESS = 2.5  # logits for one standard deviation of a graph's scores


def distinct_rows(x: Array) -> tuple[Array, Array]:
    """The graph's nodes, and each row's node. Copies of a row would crowd out its neighbours."""
    points, node = np.unique(x, axis=0, return_inverse=True)
    return points, node.ravel()


def compact(x: Array) -> Array:
    """Centred rows of unit variance, in few enough dimensions to search for neighbours quickly."""
    if x.shape[1] > MAX_DIMENSIONS:
        pca = PCA(min(MAX_DIMENSIONS, len(x)), random_state=0)
        x = pca.set_output(transform="default").fit_transform(x)
    x = x - x.mean(axis=0)
    return x / max(x.std(), TINY)


def neighbor_graph(x: Array) -> sparse.csr_array:
    """Symmetric edge weights, (n, n), that fall with distance on each row's own scale."""
    n, k = len(x), min(NEIGHBORS, len(x) - 1)
    distance, index = NearestNeighbors(n_neighbors=k).fit(x).kneighbors()
    reach = np.maximum(distance[:, -1], TINY)
    closeness = np.exp(-EDGE_DECAY * (distance / reach[:, None]) ** 2)
    # With many rows, outliers bridge the gaps between classes. So rows in sparse places pull less.
    density = np.minimum(np.quantile(reach, DENSE_SHARE) / reach, 1)
    pull = density**THINNING + MIN_PULL
    weight = closeness * pull[:, None] * pull[index]
    row_starts = k * np.arange(n + 1)
    edges = sparse.csr_array((weight.ravel(), index.ravel(), row_starts), shape=(n, n))
    return (edges + edges.T) / 2


def keep_labels(known: Array, probs: Array) -> Array:
    return np.where(known.any(axis=1, keepdims=True), known, probs)


def harmonic(edges: sparse.csr_array, known: Array, start: Array, n_labels: Array) -> Array:
    """Scores, (n, K), in which each free row is the mean of its neighbours (Zhu et al., 2003).

    Each class's n_labels labels share the same total edge weight, or a label in a dense spot, or
    a class with more labels, would outvote the rest. A part of the graph that no label reaches
    keeps the mean of its `start`.
    """
    labeled = known.any(axis=1)
    free = ~labeled
    degree = edges.sum(axis=1)
    to_free = edges[free][:, free]
    weight = known[labeled] @ (n_labels.mean() / n_labels) * degree.mean() / degree[labeled]
    to_labels = edges[free][:, labeled] @ sparse.diags_array(weight)
    total = to_free.sum(axis=1) + to_labels.sum(axis=1)
    laplacian = sparse.diags_array(total) - to_free
    options = {"rtol": 0, "maxiter": SOLVER_STEPS, "M": sparse.diags_array(1 / total)}
    scores = keep_labels(known, start)
    for k, pull in enumerate((to_labels @ known[labeled]).T):
        # Solve for the change from `start`: cg ignores its x0 when the right side is 0.
        residual = pull - laplacian @ start[free, k]
        tolerance = SOLVER_TOLERANCE * (np.linalg.norm(pull) or 1)
        change, _ = cg(laplacian, residual, atol=tolerance, **options)  # unconverged will do
        scores[free, k] += change
    return scores


def whiten_classes(x: Array, membership: Array) -> Array:
    """x in coordinates that make the spread within a class round. membership is (n, K)."""
    n_rows, n_features = x.shape
    means = membership.T @ x / membership.sum(axis=0)[:, None]
    residuals = x - membership @ means
    scatter = residuals.T @ residuals + PRIOR_VARIANCE * n_features * np.eye(n_features)
    covariance = scatter / (n_rows + n_features) + SHRINKAGE * np.eye(n_features)
    return x @ np.linalg.cholesky(np.linalg.inv(covariance))


def as_logits(scores: Array) -> Array:
    """Far from the labels harmonic scores are nearly flat, so they are scaled by their spread."""
    spread = np.std(scores - scores.mean(axis=0))
    return SHARPNESS * scores / max(spread, TINY)


def spread_labels(x: Array, votes: Array, n_labels: Array, fallback: Array) -> Array:
    """Class probabilities, (n, K), for the rows of x. `votes` is as `known`, for every row.

    Two graphs vote: one of x, and one of x whitened within the classes that the first finds.
    The probabilities `fallback` decide a cluster that no label reaches.
    """
    points, node = distinct_rows(x)
    one_hot = np.eye(votes.shape[1])
    counts = np.zeros((len(points), len(one_hot)))
    np.add.at(counts, node, votes)
    known = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    if known.any(axis=1).all():
        return known[node]

    points = compact(points)
    start = np.empty_like(known)
    start[node] = fallback
    first = harmonic(neighbor_graph(points), known, start, n_labels)
    found = keep_labels(known, one_hot[first.argmax(axis=1)])
    second = harmonic(neighbor_graph(whiten_classes(points, found)), known, start, n_labels)
    logits = (as_logits(first) + as_logits(second)) / 2
    return keep_labels(known, softmax(logits, axis=1))[node]
