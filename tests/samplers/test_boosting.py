import re
from dataclasses import replace

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import elementwise_grad
from helpers import ROOT
from targets import banana, correlated_gaussian, standard_normal, two_modes

from bssl_kit import boosting
from bssl_kit.boosting import boost_mixture
from bssl_kit.mixture import Mixture, fit_mixture

pytestmark = pytest.mark.filterwarnings("error")


def mixture(weights, means, variances):
    """Round components."""
    means = np.array(means, dtype=float)
    covariances = np.multiply.outer(variances, np.eye(means.shape[1]))
    return Mixture(np.array(weights), means, covariances, np.empty(0))


START = mixture([1.0], [[0.5, -0.5]], [0.1])


def test_the_mixtures_score_is_the_gradient_of_its_density():
    covariances = np.array([[[1, 0.6], [0.6, 2]], [[0.5, -0.2], [-0.2, 0.3]]])
    q = Mixture(np.array([0.3, 0.7]), np.array([[0.0, 1], [1, -1]]), covariances, np.empty(0))

    def log_q(x):
        total = 0
        for weight, mean, c in zip(q.weights, q.means, q.covariances, strict=True):
            squares = anp.sum((x - mean) @ np.linalg.inv(c) * (x - mean), axis=1)
            total = total + weight * anp.exp(-squares / 2) / np.sqrt(np.linalg.det(2 * np.pi * c))
        return anp.log(total)

    x = np.random.default_rng(0).normal(size=(7, 2))
    value, score = boosting.mixture_value_and_score(q, x)
    np.testing.assert_allclose(value, log_q(x))
    np.testing.assert_allclose(score, elementwise_grad(log_q)(x))


def test_a_step_at_rate_one_jumps_to_a_narrower_gaussian_target():
    wide = mixture([1.0], [[1, -2, 0.5]], [9.0])
    q = boosting.step(correlated_gaussian(3, 0.5), wide, 1.0, np.random.default_rng(0))
    np.testing.assert_allclose(q.means, 0, atol=1e-10)
    np.testing.assert_allclose(q.covariances[0], [[1, 0.5, 0.25], [0.5, 1, 0.5], [0.25, 0.5, 1]])


@pytest.mark.parametrize("unit, shift", [(1, 0), (np.logspace(-6, 6, 20), 50)])
def test_a_correlated_gaussian_and_its_mass_are_found_whatever_the_units(unit, shift):
    target, unit = correlated_gaussian(20), unit * np.ones(20)
    narrow = np.diag(0.05 * unit**2)
    start = Mixture(np.ones(1), (unit * (shift + 1))[None], narrow[None], np.empty(0))
    q = boost_mixture(lambda x: target(x / unit - shift) + 1234, start, rng=0)
    lags = abs(np.arange(20)[:, None] - np.arange(20))
    assert len(q.weights) == 1
    np.testing.assert_allclose(q.means[0] / unit, shift, atol=0.01)
    np.testing.assert_allclose(q.covariances[0] / np.outer(unit, unit), 0.8**lags, atol=0.01)
    assert q.bounds[-1] == pytest.approx(1234 + np.log(unit).sum(), abs=0.01)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_start_in_the_wrong_units_recovers(unit):
    q = boost_mixture(lambda x: standard_normal(x / unit - 3), START, max_components=1)
    np.testing.assert_allclose(q.means[0] / unit, 3, atol=0.01)
    np.testing.assert_allclose(q.covariances[0] / unit**2, np.eye(2), atol=0.01)


def test_distant_modes_get_their_weights_even_if_one_starts_badly():
    q = boost_mixture(two_modes, mixture([0.9, 0.1], [[-4], [7]], [1, 1e-4]))
    np.testing.assert_allclose(q.weights, [0.75, 0.25], atol=0.005)
    np.testing.assert_allclose(q.means, [[4], [-4]], atol=0.02)


def test_a_mode_that_no_component_is_near_is_missed_and_the_bound_shows_it():
    q = boost_mixture(lambda x: two_modes(x, distance=20), mixture([1.0], [[-19]], [1]))
    assert np.all(q.means < 0)
    assert q.bounds[-1] == pytest.approx(np.log(0.25), abs=0.01)


def test_components_are_added_until_the_banana_is_fitted():
    def kl(q):
        draws = q.sample(20_000, 1)
        return np.mean(q.log_density(draws) - banana(draws))

    assert kl(boost_mixture(banana, START, max_components=1)) > 0.4
    q = boost_mixture(banana, START, max_components=7)
    assert kl(q) < 0.05 and 3 < len(q.weights) <= 7
    assert np.all(np.diff(q.bounds) > 0) and np.all(np.diff(q.weights) <= 0)


def test_shifting_the_target_and_the_start_shifts_the_means_and_nothing_else():
    shift = np.array([1e6, -20])
    here = boost_mixture(banana, START, max_components=2)
    shifted = replace(START, means=START.means + shift)
    there = boost_mixture(lambda x: banana(x - shift), shifted, max_components=2)
    np.testing.assert_allclose(there.means - shift, here.means, atol=1e-6)
    np.testing.assert_allclose(there.covariances, here.covariances, atol=1e-6)
    np.testing.assert_allclose(there.bounds, here.bounds, atol=1e-6)


def test_one_seed_gives_one_result_and_the_start_is_left_alone():
    start = mixture([1.0], [[0.5, -0.5]], [0.1])
    first, second = (boost_mixture(banana, start, rng=3, max_components=1) for _ in range(2))
    assert np.array_equal(first.means, second.means)
    assert np.array_equal(start.means, START.means)
    assert np.array_equal(start.covariances, START.covariances)


@pytest.mark.parametrize(
    "log_prob, message",
    [
        (lambda x: -standard_normal(x), "infinite mass"),
        (lambda x: -((x[:, 0] + x[:, 1]) ** 2), "singular|infinite mass"),
    ],
    ids=["the wrong sign", "a flat direction"],
)
def test_a_diverging_run_says_so(log_prob, message):
    with pytest.raises(FloatingPointError, match=f"diverged.*({message})"):
        boost_mixture(log_prob, START)


def separable(margins):
    """A logistic likelihood of rows that are all on the right side, with no prior."""
    return -anp.sum(anp.logaddexp(0, -margins), axis=1)


@pytest.mark.parametrize(
    "log_prob, d, message",
    [
        (lambda w: separable(w * np.array([1.0, 1, 2, 2])), 1, "infinite"),
        (lambda w: separable(w @ np.array([[1.0, 2, -1], [2, -1, 3]])), 2, "prior"),
        (lambda w: separable(w[:, :1]) - w[:, 1] ** 2, 2, "infinite"),
        (lambda x: anp.logaddexp(standard_normal(x), -5.0), 1, "infinite"),
        (lambda x: anp.where(abs(x[:, 0]) < 1, standard_normal(x), -1e10), 1, "cliff"),
    ],
    ids=["separable", "in a cone", "one weight without a prior", "a floor", "a cliff"],
)
def test_a_run_that_settles_on_a_wrong_answer_warns(log_prob, d, message):
    start = fit_mixture(np.random.default_rng(0).normal(size=(50, d)))
    with pytest.warns(UserWarning, match=f"not converged.*{message}"):
        boost_mixture(log_prob, start, max_components=2)


def test_a_heavy_tail_is_not_taken_for_infinite_mass():
    q = boost_mixture(
        lambda x: -anp.log1p(x[:, 0] ** 2), mixture([1.0], [[0]], [1]), max_components=2
    )
    assert q.bounds[-1] == pytest.approx(np.log(np.pi), abs=0.1)


def test_a_log_prob_that_edits_its_argument_is_safe_and_so_is_numpys_error_state():
    def log_prob(x):
        x -= 3
        return two_modes(x, distance=30)

    with np.errstate(all="raise"):
        q = boost_mixture(
            log_prob, mixture([0.5, 0.5], [[-26], [32]], [1, 1]), max_components=np.int8(2)
        )
    np.testing.assert_allclose(q.means, [[33], [-27]], atol=0.02)
    assert q.bounds[-1] == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"log_prob": START}, "log_prob must be a function"),
        ({"log_prob": anp.sum}, r"log_prob must return \(\d+,\)"),
        ({"log_prob": lambda x: anp.where(x[:, 0] > 0, -x[:, 0], -np.inf)}, "finite everywhere"),
        ({"start": np.zeros((200, 2))}, "start must be a Mixture"),
        ({"start": replace(START, weights=[0.5])}, "start.weights must be positive, and sum"),
        ({"start": replace(START, weights=[0.5, 0.5])}, "start.weights must have the shape"),
        ({"start": replace(START, means=[[np.nan, 0]])}, "start holds NaN"),
        ({"start": replace(START, covariances=np.ones((1, 2)))}, "start.covariances must have"),
        ({"start": replace(START, covariances=np.ones((1, 2, 3)))}, "start.covariances must have"),
        ({"start": replace(START, covariances=np.ones((1, 3, 2)))}, "start.covariances must have"),
        ({"start": replace(START, covariances=np.ones((1, 2, 2)))}, "positive definite"),
        ({"start": mixture([1.0], np.zeros((1, 600)), [1])}, "the limit is"),
        ({"max_components": 10**6}, "max_components.*the limit is"),
        ({"max_components": np.int32(5000)}, "max_components.*the limit is"),
        ({"max_components": 0}, "max_components"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        boost_mixture(**{"log_prob": banana, "start": START} | change)


def test_the_manuals_example_reaches_the_bananas_mass():
    manual = (ROOT / "docs/stein.md").read_text(encoding="utf-8")
    scope = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL).group(1), scope)
    assert scope["boosted"].bounds[-1] == pytest.approx(np.log(np.pi), abs=0.05)
