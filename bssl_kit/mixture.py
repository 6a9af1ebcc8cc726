"""A variational Gaussian mixture with a Dirichlet-process prior (Blei and Jordan, 2006).

The weights come from breaking a stick: component k takes a Beta(1, concentration) share of what
is left. Each component's mean and precision have a normal-Wishart prior. Fitting alternates two
exact maximisations of one lower bound, so the bound never falls. n points, d dimensions, K
components; the updates are those of Bishop's Pattern Recognition and Machine Learning, 10.2.
"""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bssl_ref import Array, Terms, as_counts, as_rows, check_numbers, log_softmax, require

__all__ = ["Mixture", "fit_mixture"]

MAX_SIZE = 100_000_000  # components x (points + dimensions) x dimensions: about 2.4 GB
BLOCK_SIZE = 100_000  # points x dimensions in one pass of log_density, which bounds its memory
TOLERANCE = 1e-3  # a fit has settled when its bound rises by less than this
MIN_POINTS = 0.5  # a component that explains less than this many points is switched off
MIN_SPAN, MAX_SPAN = 1e-150, 1e150  # of a column that varies: its square must be a float
MIN_MEASURED = 5  # points, from which a cluster's width is taken seriously
FAR_SEED_EVERY = 4  # one seed in this many is chosen by its distance alone
TRIAL_ITERATIONS = 20  # for each number of components. Only the best fit is taken further
COLUMN_COMPONENTS, COLUMN_ITERATIONS = 8, 3  # of the rough fit to each column alone

# The prior. Its scale comes from within the points' clusters, so units and gaps do not matter.
CONCENTRATION = 1.0
MEAN_PRECISION = 0.01  # a component's mean is as sure as if it had this many points
NEIGHBOURHOOD = 100.0  # a cluster's widths inform others up to about this many widths away
WIDTH_RATIO = 2.0  # a cluster's prior width is within this factor of its measured width
STRENGTHS = np.array([1, 8])  # a prior covariance counts as this many points for each dimension
FLAT_VARIANCE = 1e-6  # the share of a column's variance that keeps a flat direction's above 0

DIGAMMA_SHIFT = 10  # from here on, the series is exact to rounding
DIGAMMA_SERIES = [691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12, 0]  # in 1 / x^2

log_gamma = np.vectorize(math.lgamma, otypes=[float])


def digamma(x: Array) -> Array:
    """The derivative of log Gamma, from its asymptotic series at a larger argument."""
    far = x + DIGAMMA_SHIFT
    at_far = np.log(far) - 0.5 / far + np.polyval(DIGAMMA_SERIES, far**-2)
    rises = 1 / (x[..., None] + np.arange(DIGAMMA_SHIFT))  # digamma(x + 1) = digamma(x) + 1 / x
    return at_far - np.sum(rises, axis=-1)


def component_log_densities(points: Array, means: Array, covariances: Array) -> Array:
    """log N(point; mean_k, covariance_k), (n, K)."""
    factors = np.linalg.cholesky(covariances)
    whitened = np.linalg.inv(factors) @ (points.T - means[:, :, None])  # (K, d, n)
    squares = np.einsum("kdn,kdn->nk", whitened, whitened)
    log_det = 2 * np.sum(np.log(np.diagonal(factors, axis1=1, axis2=2)), axis=1)
    return -0.5 * (squares + log_det + points.shape[1] * np.log(2 * np.pi))


def mix(log_densities: Array, weights: Array) -> Array:
    """log of the weighted sum of the components' densities, (n,)."""
    return np.logaddexp.reduce(np.log(weights) + log_densities, axis=1)


def density_terms(points: Array, weights: Array, means: Array, covariances: Array) -> Terms:
    components = component_log_densities(points, means, covariances)
    return {"component_log_density": components, "log_density": mix(components, weights)}


@dataclass(frozen=True)
class Mixture:
    """Gaussian components, heaviest first, and the history of the bound that fitted them."""

    weights: Array  # (K,)
    means: Array  # (K, d)
    covariances: Array  # (K, d, d)
    bounds: Array = field(default_factory=lambda: np.empty(0))

    @np.errstate(under="ignore")  # a distant component adds 0
    def log_density(self, points: ArrayLike) -> Array:
        """The normalised log-density of what `sample` draws, (n,)."""
        points = as_rows("points", points, self.means.shape[1])
        log_densities = []
        for block in np.array_split(points, points.size // BLOCK_SIZE + 1):
            terms = density_terms(block, self.weights, self.means, self.covariances)
            log_densities.append(terms["log_density"])
        return np.concatenate(log_densities)

    def sample(self, n: int, rng: np.random.Generator | int) -> Array:
        """n independent draws, (n, d)."""
        check_numbers(0, Integral, n=n)
        rng = np.random.default_rng(rng)
        component = rng.choice(len(self.weights), int(n), p=self.weights)
        draws = rng.standard_normal((n, self.means.shape[1]))
        for k, factor in enumerate(np.linalg.cholesky(self.covariances)):
            rows = component == k
            draws[rows] = self.means[k] + draws[rows] @ factor.T
        return draws


class Belief(NamedTuple):
    """A distribution over K components. The prior and the posterior both have this form."""

    taken: Array  # (K,). Each stick's share is Beta(taken, left)
    left: Array
    mean: Array  # (K, d)
    mean_precision: Array  # (K,)
    dof: Array  # (K,), the Wishart's degrees of freedom
    scatter: Array  # (K, d, d), the inverse of the Wishart's scale


def update_components(points: Array, responsibilities: Array, prior: Belief) -> Belief:
    """The best posterior over weights, means and precisions, given responsibilities, (n, K)."""
    counts = responsibilities.sum(axis=0)
    counts_from_here_on = np.cumsum(counts[::-1])[::-1]
    later_counts = np.append(counts_from_here_on[1:], 0)

    mean_precision = prior.mean_precision + counts
    totals = prior.mean_precision[:, None] * prior.mean + responsibilities.T @ points
    mean = totals / mean_precision[:, None]

    residuals = points.T - mean[:, :, None]  # (K, d, n)
    scatter_of_points = (residuals * responsibilities.T[:, None]) @ residuals.swapaxes(1, 2)
    offset = mean - prior.mean
    scatter_of_mean = np.einsum("k,ki,kj->kij", prior.mean_precision, offset, offset)
    return Belief(
        taken=prior.taken + counts,
        left=prior.left + later_counts,
        mean=mean,
        mean_precision=mean_precision,
        dof=prior.dof + counts,
        scatter=prior.scatter + scatter_of_points + scatter_of_mean,
    )


def update_responsibilities(points: Array, q: Belief) -> Array:
    """The best log-probability of each point's component, (n, K), given the posterior."""
    log_taken = digamma(q.taken) - digamma(q.taken + q.left)  # both are expected logs of a share
    log_left = digamma(q.left) - digamma(q.taken + q.left)
    log_left_by_earlier = np.append(0, np.cumsum(log_left)[:-1])
    log_weights = log_left_by_earlier + log_taken

    # Uncertainty about a component costs it this much, against using its expected precision.
    d = points.shape[1]
    digammas = digamma((q.dof[:, None] - np.arange(d)) / 2)
    doubt_of_precision = d * np.log(q.dof / 2) - digammas.sum(axis=1)
    doubt_of_mean = d / q.mean_precision
    cost = (doubt_of_precision + doubt_of_mean) / 2

    log_densities = component_log_densities(points, q.mean, q.scatter / q.dof[:, None, None])
    return log_softmax(log_densities + (log_weights - cost))


def log_normalizer(p: Belief) -> Array:
    """log of each Beta's and normal-Wishart's integral, (K,), less what cancels in the bound."""
    d = p.mean.shape[1]
    log_beta = log_gamma(p.taken) + log_gamma(p.left) - log_gamma(p.taken + p.left)
    gammas = log_gamma((p.dof[:, None] - np.arange(d)) / 2).sum(axis=1)
    log_det = np.linalg.slogdet(p.scatter).logabsdet
    return log_beta + gammas - (p.dof * log_det + d * np.log(p.mean_precision)) / 2


def lower_bound(responsibilities: Array, q: Belief, prior: Belief) -> float:
    """The bound on log p(points), where q is update_components of these responsibilities."""
    components = np.sum(log_normalizer(q) - log_normalizer(prior))
    used = responsibilities[responsibilities > 0]
    entropy = -np.sum(used * np.log(used))
    n, d = len(responsibilities), q.mean.shape[1]
    return float(components + entropy - n * d * np.log(np.pi) / 2)


def one_hot(owner: Array) -> Array:
    """From each point's cluster, (n,), a column for each cluster that has any, heaviest first."""
    return (owner[:, None] == heaviest_first(np.bincount(owner), 0)).astype(float)


def seed_components(points: Array, n_components: int, rng: np.random.Generator) -> Array:
    """One-hot responsibilities: each point joins the nearest of some well-spread points."""
    nearest = np.full(len(points), np.inf)  # each point's squared distance to its centre
    owner = np.zeros(len(points), dtype=int)
    centre = int(rng.integers(len(points)))
    for k in range(n_components):
        squares = np.sum((points - points[centre]) ** 2, axis=1)
        owner[squares < nearest] = k
        nearest = np.minimum(squares, nearest)
        if np.all(nearest == 0):
            break
        odds = nearest
        if k % FAR_SEED_EVERY > 0:  # split a populous cluster, or a wide one would take every seed
            usual = np.bincount(owner, nearest)[owner] / np.bincount(owner)[owner]
            odds = nearest / np.where(usual > 0, usual, 1)
        centre = rng.choice(len(points), p=odds / odds.sum())
    return one_hot(owner)


class Fit(NamedTuple):
    prior: Belief
    q: Belief
    responsibilities: Array  # (n, K), from which q was computed
    bounds: list[float]


def ascend(points: Array, responsibilities: Array, prior: Belief, max_iterations: int) -> Fit:
    """Alternate the two updates until the bound settles."""
    q = update_components(points, responsibilities, prior)
    bounds = [lower_bound(responsibilities, q, prior)]
    for _ in range(max_iterations - 1):
        responsibilities = np.exp(update_responsibilities(points, q))
        q = update_components(points, responsibilities, prior)
        bounds.append(lower_bound(responsibilities, q, prior))
        if bounds[-1] - bounds[-2] < TOLERANCE:
            break
    return Fit(prior, q, responsibilities, bounds)


def heaviest_first(weights: Array, least: float) -> Array:
    """The components that weigh more than the least, in the order that the prior expects."""
    return np.argsort(-weights)[: np.count_nonzero(weights > least)]


def expected_widths(means: Array, widths: Array, counts: Array) -> Array:
    """The standard deviations, (K, d), to expect of clusters whose measured ones are `widths`.

    Each cluster takes the geometric mean of its neighbours', so a far cluster changes no other.
    """
    is_measured = (counts >= min(MIN_MEASURED, counts.max())) & (widths > 0)
    measured = np.where(is_measured, widths, np.inf)
    squared_gaps = np.sum(((means[:, None] - means) / measured) ** 2, axis=2)
    votes = counts.T / (NEIGHBOURHOOD**2 + squared_gaps)  # (K, K): of each cluster, for each
    varies = is_measured.any(axis=0)
    log_widths = np.log(np.where(is_measured, widths, 1))
    typical = np.exp(votes @ log_widths / np.where(varies, votes @ is_measured, 1))
    if varies.any():  # a constant column borrows the other columns' widths
        typical[:, ~varies] = typical[:, varies].mean(axis=1, keepdims=True)
    return np.clip(typical, widths / WIDTH_RATIO, measured * WIDTH_RATIO)


def prior_for(points: Array, members: Array) -> Belief:
    """A prior for each of the clusters that members, (n, K), lists one-hot."""
    n, d = points.shape
    counts = members.sum(axis=0)[:, None]
    means = members.T @ points / counts
    residuals = points - members @ means
    widths = np.sqrt(members.T @ residuals**2 / np.maximum(1, counts - 1))
    widths = expected_widths(means, widths, counts)
    scaled = residuals / (members @ widths)
    scaled /= np.where(scaled.any(axis=0), scaled.std(axis=0), 1)
    correlations = scaled.T @ scaled / n + FLAT_VARIANCE * np.eye(d)  # shared by all clusters
    covariances = widths[:, :, None] * correlations * widths[:, None, :]

    def prior_with(strengths: Array) -> Belief:
        ones = np.ones(len(means))
        dof = d * strengths * ones
        scatter = dof[:, None, None] * covariances
        return Belief(ones, CONCENTRATION * ones, means, MEAN_PRECISION * ones, dof, scatter)

    priors = [prior_with(strength) for strength in STRENGTHS]
    after = np.array([log_normalizer(update_components(points, members, p)) for p in priors])
    evidence = after - [log_normalizer(p) for p in priors]
    return prior_with(STRENGTHS[np.argmax(evidence, axis=0)])


def merge_nearest(fit: Fit) -> Array:
    """Each point's likeliest component, one-hot, after the two closest have become one."""
    counts = fit.responsibilities.sum(axis=0) + np.finfo(float).eps
    owner = fit.responsibilities.argmax(axis=1)
    gaps = fit.q.mean[:, None] - fit.q.mean
    precisions = fit.prior.dof[:, None, None] * np.linalg.inv(fit.prior.scatter)
    squares = np.sum(gaps @ precisions * gaps, axis=2)
    costs = squares / (1 / counts[:, None] + 1 / counts)  # Ward's criterion
    np.fill_diagonal(costs, np.inf)
    kept, dropped = np.unravel_index(costs.argmin(), costs.shape)
    return one_hot(np.where(owner == dropped, kept, owner))


def best_fit(points: Array, responsibilities: Array, max_iterations: int) -> Fit:
    """A needless component clings to its points. So merge down to one, and keep the best bound."""
    best = None
    while True:
        prior = prior_for(points, responsibilities)
        fit = ascend(points, responsibilities, prior, min(TRIAL_ITERATIONS, max_iterations))
        if best is None or fit.bounds[-1] > best.bounds[-1]:
            best = fit
        if responsibilities.shape[1] == 1:
            return ascend(points, best.responsibilities, best.prior, max_iterations)
        responsibilities = merge_nearest(fit)


def dequantize(points: Array, rng: np.random.Generator) -> Array:
    """Spread each rounded value over its interval, or a component would collapse onto it."""
    steps = np.zeros(points.shape[1])
    for j, column in enumerate(points.T):
        values = np.unique(column)
        if 1 < len(values) < len(column):
            steps[j] = np.quantile(np.diff(values), 0.5, method="lower")
    return points + steps * rng.uniform(-0.5, 0.5, points.shape)


def first_clusters(points: Array, max_components: int, rng: np.random.Generator) -> Array:
    """Seed components, measuring each column by the width of the clusters that it shows alone."""
    n, d = points.shape
    affordable = max(1, (n - d) // 2)  # more would leave too few points for their covariance
    n_components = min(max_components, affordable)
    widths = np.ones(d)
    for j in range(d if n_components > 1 else 0):
        column = points[:, [j]]
        start = seed_components(column, min(n_components, COLUMN_COMPONENTS), rng)
        fit = best_fit(column, start, COLUMN_ITERATIONS)
        variances = fit.prior.scatter[:, 0, 0] / fit.prior.dof
        widths[j] = np.sqrt(np.median(variances[fit.responsibilities.argmax(axis=1)]))
    return seed_components(points / widths, n_components, rng)


@np.errstate(under="ignore")  # a distant component's responsibility is 0
def fit_mixture(
    points: ArrayLike,
    *,
    max_components: int = 25,
    rng: np.random.Generator | int = 0,
    max_iterations: int = 500,
) -> Mixture:
    """Fit a mixture to points, (n, d)."""
    points = as_rows("points", points)
    n, d = points.shape
    require(n > 0, "points is empty")
    max_components, max_iterations = as_counts(
        max_components=max_components, max_iterations=max_iterations
    )
    n_components = min(max_components, n)
    size = n_components * (n + max(d, n_components)) * d
    require(size <= MAX_SIZE, f"components x points x d is {size:,}; the limit is {MAX_SIZE:,}")
    for column, span in enumerate(np.ptp(points, axis=0)):
        problem = f"points' column {column} spans {span:.3g}, and its variance is beyond a float"
        require(span == 0 or MIN_SPAN <= span <= MAX_SPAN, f"{problem}: rescale it to other units")

    rng = np.random.default_rng(rng)
    # Sums of large values, such as timestamps, would lose their differences.
    origin = np.median(points, axis=0)
    x = dequantize(points - origin, rng)
    start = first_clusters(x, max_components, rng)
    _, q, responsibilities, bounds = best_fit(x, start, max_iterations)

    on = heaviest_first(responsibilities.sum(axis=0), MIN_POINTS)
    counts, means = q.taken[on] - 1, origin + q.mean[on]
    covariances = q.scatter[on] / q.dof[on, None, None]
    return Mixture(counts / counts.sum(), means, covariances, np.array(bounds))
