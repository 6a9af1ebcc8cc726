import math

import numpy as np
import pytest
from helpers import needs

from bssl_kit import mixture
from bssl_kit.mixture import fit_mixture

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
BLOBS = np.r_[RNG.normal(size=(300, 2)) @ [[1, 0.8], [0, 0.5]], RNG.normal(size=(100, 2)) + [9, -6]]
AWKWARD = {
    "duplicates": np.repeat(BLOBS[:4], 30, axis=0),
    "a flat direction": np.c_[BLOBS, BLOBS @ [1, 2]],
    "a constant column": np.c_[BLOBS, np.full(400, 0.1)],
    "three points": BLOBS[:3],
    "one point": BLOBS[:1],
    "a tiny scale": 1e-8 * BLOBS,
    "a large offset": 1e6 + BLOBS,
}


def shared_prior(n_components, *fields):
    return mixture.Belief(*(np.array([field] * n_components, float) for field in fields))


def test_digamma_is_the_slope_of_log_gamma():
    x = np.array([0.01, 0.5, 1, 7.3, 400])
    slope = [(math.lgamma(a * (1 + 1e-6)) - math.lgamma(a * (1 - 1e-6))) / (2e-6 * a) for a in x]
    np.testing.assert_allclose(mixture.digamma(x), slope, rtol=1e-8)


def test_one_update_matches_scikit_learn():
    theirs = needs("sklearn.mixture", "classifier").BayesianGaussianMixture(
        n_components=4,
        reg_covar=0,
        weight_concentration_prior=0.7,
        mean_precision_prior=0.3,
        mean_prior=[1, 2],
        degrees_of_freedom_prior=3.5,
        covariance_prior=[[2, 0.3], [0.3, 1]],
    )
    prior = shared_prior(4, 1, 0.7, [1, 2], 0.3, 3.5, [[2, 0.3], [0.3, 1]])
    theirs._check_parameters(BLOBS)
    gaps = []
    for seed in 0, 1:
        start = np.random.default_rng(seed).dirichlet(np.ones(4), len(BLOBS))
        theirs._initialize(BLOBS, start)
        q = mixture.update_components(BLOBS, start, prior)
        for ours, expected in [
            ((q.taken, q.left), theirs.weight_concentration_),
            (q.mean, theirs.means_),
            (q.scatter / q.dof[:, None, None], theirs.covariances_),
            (mixture.update_responsibilities(BLOBS, q), theirs._e_step(BLOBS)[1]),
        ]:
            np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-8)
        gaps.append(
            mixture.lower_bound(start, q, prior) - theirs._compute_lower_bound(np.log(start), 0)
        )
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-8)  # its bound leaves out constants


def test_with_one_component_the_bound_is_the_log_evidence_by_quadrature():
    x = np.array([[0.3], [-1.0], [2.0]])
    prior = shared_prior(1, 1, 1, [0], 2, 4, [[1]])
    mean, precision = np.meshgrid(np.arange(-8, 8, 0.01), np.arange(0.005, 25, 0.01))

    def normal(a, centre, p):
        return np.sqrt(p / (2 * np.pi)) * np.exp(-p * (a - centre) ** 2 / 2)

    joint = precision * np.exp(-precision / 2) / 4 * normal(mean, 0, 2 * precision)
    evidence = np.sum(joint * np.prod([normal(a, mean, precision) for a in x], axis=0)) * 1e-4
    one = np.ones((3, 1))
    bound = mixture.lower_bound(one, mixture.update_components(x, one, prior), prior)
    assert bound == pytest.approx(np.log(evidence / 4), abs=1e-4)  # all three take stick 1: 1/4


@pytest.mark.parametrize("seed", range(3))
def test_unneeded_components_are_switched_off(seed):
    fitted = fit_mixture(BLOBS, max_components=25, rng=seed)
    assert len(fitted.weights) <= 3
    np.testing.assert_allclose(fitted.weights[:2], [0.75, 0.25], atol=0.02)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_points_fit_and_the_bound_never_falls(name):
    points = AWKWARD[name]
    fitted = fit_mixture(points)
    assert np.all(np.diff(fitted.bounds) > -1e-9 * abs(fitted.bounds[-1]))
    assert np.isfinite(fitted.log_density(np.r_[points, fitted.sample(50, 0)])).all()


@pytest.mark.parametrize("points", [BLOBS, BLOBS[::20]], ids=["400", "20"])
def test_the_density_integrates_to_one_and_samples_follow_it_in_random_order(points):
    fitted, axis = fit_mixture(points), np.arange(-40, 40, 0.1) + 0.05
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    mass = np.exp(fitted.log_density(grid)) * 0.01
    assert mass.sum() == pytest.approx(1, abs=1e-6)
    draws = fitted.sample(40_000, np.random.default_rng(0))

    def moments(x):
        return np.c_[x, x**2, x.prod(axis=1), x[:, 0] > 5]

    for part in map(moments, (draws[:2000], draws)):
        error = part.std(axis=0) / np.sqrt(len(part))
        assert np.all(abs(part.mean(axis=0) - mass @ moments(grid)) < 4.5 * error)


def test_a_banana_is_fitted_at_least_twice_as_well_as_by_one_gaussian():
    noise = np.random.default_rng(0).normal(size=(20_200, 2))
    x = np.c_[noise[:, 0], noise[:, 0] ** 2 + 0.5 * noise[:, 1]]
    log_p = -np.sum(noise[200:] ** 2, axis=1) / 2 - np.log(np.pi)
    kl = [
        np.mean(log_p - fit_mixture(x[:200], max_components=k).log_density(x[200:]))
        for k in (25, 1)
    ]
    assert kl[0] < kl[1] / 2


@pytest.mark.parametrize(
    "points, options, message",
    [
        ([[np.nan]], {}, "NaN"),
        (np.ma.masked_equal([[1.0], [-99.0], [2.0]], -99), {}, "masked value, first in row 1"),
        ([1, 2], {}, "rows, features"),
        (np.zeros((0, 2)), {}, "empty"),
        (BLOBS, {"max_components": 0}, "max_components"),
        (np.zeros((30, 9000)), {}, "the limit is"),
        (np.zeros((50_000, 2)), {"max_components": np.int32(50_000)}, "the limit is"),
        (1e160 * BLOBS, {}, "column 0 spans.*units"),
        ([1, 1e-170] * BLOBS, {}, "column 1 spans.*units"),
    ],
)
def test_bad_input_is_refused(points, options, message):
    with pytest.raises(ValueError, match=message):
        fit_mixture(points, **options)


NOISE = np.random.default_rng(1).normal(size=(300, 2))
FAR_ROWS = {
    "one at 1e4": np.array([[0, 1e4]]),
    "one at 1e9": np.array([[0, 1e9]]),
    "one at 1e20 in both columns": np.array([[1e20, 1e20]]),
    "ten of -9999": np.c_[NOISE[:10, 0], np.full(10, -9999)],
    "a wide cluster": 1e6 + 1e3 * NOISE[:40],
    "a long cluster": 1e6 + [1, 1e3] * NOISE[:60],
    "a wide cluster that holds most rows": 1e6 + 1e3 * NOISE,
    "a narrow cluster that holds most rows": 1e4 + 1e-4 * NOISE,
}


@pytest.mark.parametrize("name", FAR_ROWS)
def test_far_rows_leave_each_other_cluster_its_own_mean_and_width(name):
    centres = 10 * np.array(list(np.ndindex(3, 2)))
    clusters = centres[:, None] + np.random.default_rng(0).normal(size=(6, 40, 2))
    points = np.concatenate([FAR_ROWS[name], *clusters])
    fitted = fit_mixture(points)
    found = np.linalg.norm(fitted.means - centres[:, None], axis=2).argmin(axis=1)
    np.testing.assert_allclose(fitted.weights[found], 40 / len(points), rtol=0.01)
    np.testing.assert_allclose(fitted.means[found], clusters.mean(axis=1), atol=0.01)
    widths = np.sqrt(np.diagonal(fitted.covariances[found], axis1=1, axis2=2))
    np.testing.assert_allclose(widths, clusters.std(axis=1), rtol=0.15)
    assert fitted.log_density(FAR_ROWS[name]).min() > -30


def test_two_clusters_stay_apart_at_a_far_dose():
    doses = np.repeat([0, 5, 10, 500], 50)
    responses = NOISE[:200, 0] + np.resize([0, 20], 200)
    fitted = fit_mixture(np.c_[doses, responses])
    is_far = fitted.means[:, 0] > 250
    np.testing.assert_allclose(fitted.weights[is_far], [1 / 8, 1 / 8], rtol=0.01)
    np.testing.assert_allclose(np.sort(fitted.means[is_far, 1]), [0, 20], atol=0.8)


@pytest.mark.parametrize("unit", [1e-140, 1e140])
def test_units_and_a_constant_timestamp_do_not_change_the_fit(unit):
    plain = fit_mixture(np.c_[BLOBS, np.zeros(400)], max_components=4)
    other = fit_mixture(unit * np.c_[BLOBS, np.full(400, 1.7e18)], max_components=4)
    np.testing.assert_allclose(other.means / unit, plain.means + [0, 0, 1.7e18], rtol=1e-6)
    np.testing.assert_allclose(other.covariances / unit**2, plain.covariances, atol=1e-6)


def test_shifting_the_points_shifts_the_means_and_nothing_else():
    shift = np.array([1e6, -9999])
    here, there = (fit_mixture(x, max_components=5) for x in (BLOBS, BLOBS + shift))
    np.testing.assert_allclose(there.means - shift, here.means, atol=1e-6)
    np.testing.assert_allclose(there.covariances, here.covariances, atol=1e-6)
    np.testing.assert_allclose(there.weights, here.weights, atol=1e-6)


def test_small_integers_and_numpys_error_state_change_nothing():
    points = np.r_[BLOBS, BLOBS + 300]
    expected = fit_mixture(points, max_components=5).log_density(points)
    with np.errstate(all="raise"):
        fitted = fit_mixture(points, max_components=np.int8(5), max_iterations=np.int16(500))
        assert np.array_equal(fitted.log_density(points), expected)
        assert fitted.sample(np.int8(127), 0).shape == (127, 2)


@pytest.mark.parametrize(
    "gap, d, widths",
    [
        (6, 2, 1),
        (10, 2, 1),
        (100, 2, 1),
        (1e5, 2, 1),
        (100, 10, 1),
        (100, 2, np.logspace(-1, 1, 8)),
    ],
)
def test_eight_clusters_are_found_with_their_widths(gap, d, widths):
    centres = gap * np.pad(list(np.ndindex(4, 2)), [(0, 0), (0, d - 2)])
    widths = widths * np.ones(8)
    noise = np.random.default_rng(0).normal(size=(30, 8, d))
    fitted = fit_mixture(np.reshape(centres + widths[:, None] * noise, (-1, d)))
    found = np.linalg.norm(fitted.means - centres[:, None], axis=2).argmin(axis=1)
    assert sorted(found) == list(range(len(fitted.weights)))
    assert np.all(abs(fitted.means[found] - centres) < 4.5 * widths[:, None] / np.sqrt(30))
    variances = np.trace(fitted.covariances[found], axis1=1, axis2=2) / d
    ratios, measured = np.sqrt(variances) / widths, np.sqrt(noise.var(axis=0).mean(axis=1))
    assert np.all(ratios > 0.85 * np.minimum(measured, 1))  # between the truth and the sample
    assert np.all(ratios < 1.15 * np.maximum(measured, 1))


@pytest.mark.parametrize("step", [0.5, 1, 2])
def test_no_component_collapses_onto_a_rounded_value(step):
    exact = np.random.default_rng(0).normal(size=(5300, 2))
    fitted = fit_mixture(step * np.round(exact[:300] / step))
    assert fitted.log_density(exact[300:]).mean() > -np.log(2 * np.pi * np.e) - 0.2


def test_a_row_80_standard_deviations_out_widens_nothing():
    fitted = fit_mixture(np.r_[BLOBS, [[0, 80]]])
    assert fitted.log_density(BLOBS).mean() > fit_mixture(BLOBS).log_density(BLOBS).mean() - 0.03


@pytest.mark.parametrize("d", [5, 20, 50])
def test_one_gaussian_in_many_dimensions_keeps_one_component(d):
    assert len(fit_mixture(np.random.default_rng(d).normal(size=(200, d))).weights) == 1
