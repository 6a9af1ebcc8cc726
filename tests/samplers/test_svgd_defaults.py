"""svgd with its defaults, on targets whose moments are known. A right run must be silent.

Most targets are given by a score written out, which is several times faster than autograd's.
"""

import re
import tracemalloc
from functools import reduce

import autograd.numpy as anp
import numpy as np
import pytest
from targets import standard_normal, two_modes

from bssl_kit.demos.stein import run
from bssl_kit.stein import svgd

pytestmark = pytest.mark.filterwarnings("error")


def start(d, n=200):
    return np.random.default_rng(0).normal(size=(n, d))


def assert_moments(x, mean, std, mean_error=0.1, spread_error=0.1):
    np.testing.assert_allclose((x.mean(axis=0) - mean) / std, 0, atol=mean_error)
    np.testing.assert_allclose(x.std(axis=0) / std, 1, atol=spread_error)


def with_noise(score, size):
    rng = np.random.default_rng(1)
    return lambda x: score(x) + size * rng.normal(size=x.shape[1])


@pytest.mark.parametrize("mean, std", [(170, 10), (1e4, [1e-4, 1e4]), (0, 1e-12), (0, 1e30)])
def test_a_gaussian_is_found_in_any_units(mean, std):
    x = svgd(particles=start(2, 50), score=lambda x: (mean - x) / np.square(std))
    assert_moments(x, mean, std)


def test_svgds_steps_set_a_whole_covariance_which_the_chains_alone_cannot():
    factor = np.linalg.cholesky(0.8 ** abs(np.arange(50)[:, None] - np.arange(50))).T
    inverse = np.linalg.inv(factor * np.logspace(-4, 4, 50))

    def log_prob(x):
        return standard_normal((x - 3) @ inverse)

    def spreads(**options):
        x = svgd(log_prob, start(50), **options)
        return np.linalg.svd((x - 3) @ inverse, compute_uv=False) / np.sqrt(len(x))

    np.testing.assert_allclose(spreads(), 1, atol=0.05)
    assert spreads(learning_rate=0, steps=250).min() < 0.7


def test_distant_modes_get_their_weights_and_widths():
    x = svgd(two_modes, start(1), steps=250)
    assert abs(np.mean(x > 0) - 0.75) < 0.04
    assert_moments(x[x > 0], 4, 1, 0.2, 0.15)


def test_modes_get_their_weights_from_a_score_alone_in_several_dimensions():
    def score(x):  # modes at ±4 in each coordinate
        return 4 * np.tanh(4 * x.sum(axis=1, keepdims=True) + np.log(3) / 2) - x

    assert abs(np.mean(svgd(particles=start(5, 100), score=score)[:, 0] > 0) - 0.75) < 0.08


def equal_modes(centres):
    """The log-density of unit Gaussians of equal weight."""

    def log_prob(x):
        return reduce(anp.logaddexp, [-anp.sum((x - c) ** 2, axis=1) / 2 for c in centres])

    return log_prob


@pytest.mark.parametrize("centres, d", [([0, 20], 5), ([0, 20, 40], 4)])
def test_each_mode_that_a_wide_start_covers_keeps_its_weight_and_its_width(centres, d):
    wide = np.mean(centres) + max(centres) * start(d, 100)
    x = svgd(equal_modes(centres), wide, steps=200)
    mode = np.abs(x.mean(axis=1, keepdims=True) - centres).argmin(axis=1)
    np.testing.assert_allclose(np.bincount(mode) / len(x), 1 / len(centres), atol=0.1)
    assert np.std(x - np.take(centres, mode)[:, None]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", ["exact", "noisy", "plain"])
def test_shifting_the_target_and_the_start_shifts_the_particles(kind):
    def run_at(origin):
        def score(x):  # of unit Gaussians at 0 and 20 from the origin
            x = x - origin - 10
            return 10 * np.tanh(10 * x.sum(axis=1, keepdims=True)) - x

        options = {"score": with_noise(score, 0.3) if kind == "noisy" else score, "steps": 10}
        bandwidth = "median" if kind == "plain" else None
        with pytest.warns(UserWarning, match="not converged"):  # a few steps show any difference
            return svgd(particles=origin + 10 + 20 * start(3, 40), bandwidth=bandwidth, **options)

    shift = np.array([-20, 1000, 0.5])
    np.testing.assert_allclose(run_at(shift) - shift, run_at(0), atol=1e-3)


def test_a_narrower_mode_far_from_the_start_is_found_and_weighed():
    def log_prob(x):
        return anp.logaddexp(standard_normal(x), np.log(2) + standard_normal(2 * (x - 10)))

    assert abs(np.mean(svgd(log_prob, start(1), steps=250) > 5) - 0.5) < 0.08


def test_a_particle_that_starts_in_a_negligible_mode_leaves_it():
    def log_prob(x):
        return anp.logaddexp(standard_normal(x), standard_normal(x - 100) - 30)

    assert_moments(svgd(log_prob, np.r_[start(1, 49), [[100]]], steps=200), 0, 1)


def test_the_bananas_spreads_are_within_five_percent():
    def score(x):
        gap = x[:, 1] - x[:, 0] ** 2
        return np.column_stack([(8 * gap - 1) * x[:, 0], -4 * gap])

    assert_moments(svgd(particles=start(2), score=score), [0, 1], [1, 1.5], spread_error=0.05)


def test_heavy_tails_keep_their_quartiles():
    x = svgd(lambda x: -6.5 * anp.log(3 + anp.sum(x**2, axis=1)), start(10), steps=250)
    assert np.median(abs(x)) == pytest.approx(0.765, rel=0.1)  # Student's t(3), from a table


def test_eight_schools_matches_quadrature():
    effects = np.array([28, 8, -3, 7, -1, 1, 18, 12])
    errors = np.array([15, 10, 16, 11, 9, 11, 10, 18])

    def log_prior(mean, log_scale):
        return -(mean**2) / 50 + log_scale - anp.logaddexp(np.log(25), 2 * log_scale)

    def log_prob(x):
        residuals = (x[:, :1] + anp.exp(x[:, 1:2]) * x[:, 2:] - effects) / errors
        return log_prior(x[:, 0], x[:, 1]) - anp.sum(x[:, 2:] ** 2 + residuals**2, axis=1) / 2

    grid = np.mgrid[-20:30:0.2, -12:6:0.1].reshape(2, -1).T
    variances = errors**2 + np.exp(2 * grid[:, 1:])  # with each school's effect integrated out
    misfit = np.sum((effects - grid[:, :1]) ** 2 / variances + np.log(variances), axis=1)
    mass = np.exp(log_prior(*grid.T) - misfit / 2)
    mean = np.average(grid, axis=0, weights=mass)
    std = np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=mass))
    assert_moments(svgd(log_prob, start(10), steps=250)[:, :2], mean, std)


@pytest.mark.parametrize("batch_size, origin", [(100, 0), (25, 0), (100, 50)])
def test_logistic_regression_on_unscaled_columns_matches_quadrature(batch_size, origin):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.lognormal(10, 1, 100), np.ones(100)])
    y = rng.logistic(size=100) < rows @ [3e-5, -1]

    def score(w):
        w = w - origin
        batch = rng.permutation(100)[:batch_size]
        probs = (1 + np.tanh(w @ rows[batch].T / 2)) / 2
        return (y[batch] - probs) @ rows[batch] * 100 / batch_size - w / 100

    grid = np.mgrid[-2e-5:1.2e-4:1e-6, -4:2:0.05].reshape(2, -1).T
    logits = grid @ rows.T
    mass = np.exp(logits @ y - np.logaddexp(0, logits).sum(axis=1) - np.sum(grid**2, axis=1) / 200)
    mean = np.average(grid, axis=0, weights=mass)
    std = np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=mass))
    x = svgd(particles=origin + start(2, 50), score=score)
    assert_moments(x - origin, mean, std, 0.15, 0.15)


def test_the_posts_picture_is_plain_svgd_and_beats_bayes_by_backprop(capsys, monkeypatch):
    monkeypatch.delattr("bssl_kit.stein.chains_then_svgd")
    run(0)
    mixture, mean_field = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert mixture < 0.03 and mean_field > 0.1


def test_fewer_particles_than_dimensions_keep_their_spread():
    assert_moments(svgd(particles=start(40, 30), score=lambda x: 3 - x), 3, 1)


@pytest.mark.parametrize("n, d", [(10, 3000), (200, 1000)])
def test_memory_grows_neither_as_d_squared_nor_as_n_squared_times_d(n, d):
    x = start(d, n)
    tracemalloc.start()
    with pytest.warns(UserWarning, match="not converged"):
        svgd(standard_normal, x, steps=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60 * x.nbytes  # a (d, d) or an (n, n, d) array would be 200 times or more


def test_a_noisy_score_finds_a_distant_target():
    x = svgd(particles=start(2, 50), score=with_noise(lambda x: (170 - x) / 100, 0.3))
    assert_moments(x, 170, 10, mean_error=0.2)  # 4.5 standard errors of 4,000 calls


def test_a_noisy_score_cannot_weigh_distant_modes_and_says_so():
    score = with_noise(lambda x: 4 * np.tanh(4 * x + np.log(3) / 2) - x, 0.5)
    with pytest.warns(UserWarning, match="do not mix"):
        svgd(particles=start(1, 100), score=score, steps=200)


def test_a_funnel_whose_neck_the_chains_cannot_cross_warns():
    def log_prob(x):
        squares = anp.sum(x[:, 1:] ** 2, axis=1)
        return -(x[:, 0] ** 2 / 9 + 9 * x[:, 0] + squares * anp.exp(-x[:, 0])) / 2

    with pytest.warns(UserWarning, match="do not mix"):
        svgd(log_prob, start(10, 50), steps=100)


def test_a_flat_direction_is_named():
    with pytest.raises(FloatingPointError, match="infinite mass"):
        svgd(particles=start(2, 30), score=lambda x: x * [-1, 0])


@pytest.mark.parametrize("d", [1, 2, 5])
def test_a_density_that_rises_for_ever_is_named(d):
    with pytest.raises(FloatingPointError, match="infinite mass"):
        svgd(lambda x: anp.sum(x, axis=1), start(d, 30))


@pytest.mark.parametrize(
    "score", [np.positive, lambda x: -x / 1e60], ids=["for ever", "still widening"]
)
def test_chains_that_are_still_on_their_way_warn(score):
    with pytest.warns(UserWarning, match="not converged"):
        svgd(particles=start(2, 50), score=score, steps=100)


def test_a_target_ten_million_times_narrower_than_the_start_is_reached():
    assert_moments(svgd(particles=start(2, 50), score=lambda x: 1e14 * (5 - x), steps=100), 5, 1e-7)


@pytest.mark.parametrize("n", [1, 2, 30])
def test_particles_that_start_at_one_point_separate_and_one_climbs_to_the_mode(n):
    x = svgd(particles=np.full((n, 2), 3.1), score=np.negative, steps=300)
    assert np.all(abs(x.mean(axis=0)) < 0.3) and (n == 1 or np.all(x.std(axis=0) > 0.3))


def test_a_seed_fixes_the_result_whatever_numpys_error_state_and_the_start_is_left_alone():
    def score(x):
        x -= 3  # it edits its argument
        return -x

    x = start(2, 30)
    first, other = (svgd(particles=x, score=score, steps=100, rng=seed) for seed in (0, 1))
    with np.errstate(all="raise"):
        assert np.array_equal(svgd(particles=x, score=score, steps=np.int8(100)), first)
    assert not np.array_equal(first, other) and np.array_equal(x, start(2, 30))
    assert_moments(first, 3, 1)
