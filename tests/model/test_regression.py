"""Continuous y. Monte Carlo tolerances are 4.5 standard errors, and every generator is seeded."""

import itertools
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from autograd import grad
from helpers import ROOT, needs

import bssl_ref as ref
from bssl_kit.regression import (
    bounds,
    log_predictive,
    sample_predictive,
    train_regression,
    training,
)
from bssl_kit.regression.linear import RIDGES, fit_linear
from bssl_kit.regression.prediction import Regression

pytestmark = pytest.mark.filterwarnings("error")

D, Z, C, BL, BU = 3, 2, bounds.N_COMPONENTS, 5, 6
SETTINGS = ref.Settings(n_labeled=17, n_unlabeled=50, alpha=1.3, labeled_weight=2.5)
RNG = np.random.default_rng(0)
DATA = {
    "x_labeled": RNG.normal(size=(BL, D)),
    "y_labeled": RNG.normal(size=(BL, 1)),
    "x_unlabeled": RNG.normal(size=(BU, D)),
}


def assert_mean(draws, expected):
    error = draws.std(axis=0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - expected) <= 4.5 * error)


def log_normal(x, mean, var):
    return -((x - mean) ** 2 / var + np.log(2 * np.pi * var)) / 2


def log_joint_normal(rows, covariance):
    squares = np.sum(rows @ np.linalg.inv(covariance) * rows, axis=1)
    return -(squares + np.log(np.linalg.det(2 * np.pi * covariance))) / 2


# ---- Gradients ----


@pytest.mark.parametrize(
    "bayesian, generative, kl", [(True, True, "analytic"), (False, False, "sampled")]
)
def test_every_gradient_entry_matches_central_differences(bayesian, generative, kl):
    rng = np.random.default_rng(1)
    fresh = training.init_params(D, Z, (4,), rng, bayesian=bayesian, generative=generative)
    vector = ref.as_vector(fresh) + 0.3 * rng.normal(size=len(ref.as_vector(fresh)))
    noise = bounds.draw_noise(fresh, DATA, rng)
    settings = replace(SETTINGS, kl=kl, kl_z_weight=0.7, min_variance=0.3)

    def f(v):
        return bounds.objective(ref.unflatten(v, fresh), DATA, noise, settings)

    numeric = np.array([f(vector + h) - f(vector - h) for h in 1e-6 * np.eye(len(vector))]) / 2e-6
    np.testing.assert_allclose(grad(f)(vector), numeric, rtol=1e-6, atol=1e-7 * abs(numeric).max())


# ---- A linear-Gaussian model, in which every network can be exact ----

# x = z A + noise, and y = z Y_ON_Z + x Y_ON_X + noise. A's rows are orthogonal and y reads only
# one dimension of z, so that the posterior over z is diagonal.
A = np.array([[1.0, 0.5, 0.0], [-0.5, 1.0, 1.0]])
Y_ON_Z, Y_ON_X = np.array([2.0, 0.0]), np.array([0.3, -0.2, 0.5])
X_VAR, Y_VAR = 2.0, 0.4


def covariance_of_z_x_y(generative):
    """Without a decoder, x is any variable that is independent of z."""
    z, x_noise, y_noise = np.split(np.eye(Z + D + 1), [Z, Z + D], axis=1)
    x = np.sqrt(X_VAR) * x_noise + (z @ A if generative else 0)
    y = (z @ Y_ON_Z + x @ Y_ON_X)[:, None] + np.sqrt(Y_VAR) * y_noise
    together = np.c_[z, x, y]
    return together.T @ together


def conditional(covariance, wanted, given):
    """The weights of a Gaussian conditional's mean, and its variances."""
    weights = np.linalg.solve(covariance[given, given], covariance[given, wanted])
    return weights, np.diag(covariance[wanted, wanted] - covariance[wanted, given] @ weights)


def output_for(var, ceiling, floor=0.0):
    """What a network must output for this variance, given its ceiling and floor."""
    return -np.log(1 / (var - floor) - 1 / ceiling)


def output_for_y(var):
    return output_for(var, bounds.MAX_Y_VARIANCE, bounds.MIN_Y_VARIANCE)


def linear_gaussian(generative=True):
    """Exact networks, the covariance of (x, y), and p(y|x)'s weights and variance."""
    covariance = covariance_of_z_x_y(generative)
    z_weights, z_var = conditional(covariance, slice(0, Z), slice(Z, None))
    y_weights, (y_var,) = conditional(covariance, slice(-1, None), slice(Z, -1))
    n_z_outputs = np.count_nonzero(z_var < 1)  # a dimension that nothing reads keeps its prior
    z_outputs = np.r_[output_for(z_var[:n_z_outputs], 1), np.full(Z - n_z_outputs, 50)]
    same_gaussians = np.ravel([[logit, 0, output_for_y(y_var)] for logit in range(C)])
    params = {
        "q_y": [np.tile(y_weights * [0, 1, 0], C), same_gaussians],
        "q_z": [np.c_[z_weights, np.zeros((D + 1, Z))], np.r_[np.zeros(Z), z_outputs]],
        "p_y": [np.c_[np.r_[Y_ON_Z, Y_ON_X], np.zeros(Z + D)], np.array([0, output_for_y(Y_VAR)])],
    }
    if generative:
        params["p_x"] = [np.c_[A, np.zeros((Z, D))], np.repeat([0, np.log(X_VAR)], D)]
    return params, covariance[Z:, Z:], y_weights[:, 0], y_var


def log_evidence(covariance):
    labeled = log_joint_normal(np.c_[DATA["x_labeled"], DATA["y_labeled"]], covariance)
    return labeled, log_joint_normal(DATA["x_unlabeled"], covariance[:D, :D])


def both_bounds(params, noise, kl):
    w_y, settings = params["p_y"], replace(SETTINGS, kl=kl)
    x_l, y_l, x_u = DATA.values()
    y_noise, z_noise = noise["y_unlabeled"], noise["z_unlabeled"]
    return (
        bounds.labeled_elbo(params, w_y, x_l, y_l, noise["z_labeled"], settings),
        bounds.unlabeled_elbo(params, w_y, x_u, y_noise, z_noise, settings),
    )


def corner_noise(y_noise):
    """The bounds are quadratic in z's noise, so these four points give their means exactly."""
    corners = np.array(list(itertools.product([-1.0, 1.0], repeat=Z)))
    return {
        "z_labeled": corners[:, None],
        "y_unlabeled": np.full((C, BU, 1), y_noise),
        "z_unlabeled": corners[:, None, None],
    }


@pytest.mark.parametrize("kl", ["sampled", "analytic"])
def test_both_bounds_equal_the_log_evidence_at_the_exact_posterior(kl):
    params, covariance, _, _ = linear_gaussian()
    any_noise = bounds.draw_noise(params, DATA, np.random.default_rng(0))
    both = both_bounds(params, any_noise if kl == "sampled" else corner_noise(0.7), kl)
    for bound, expected in zip(both, log_evidence(covariance), strict=True):
        np.testing.assert_allclose(bound, expected, rtol=1e-10)


def test_figure_1c_bounds_the_density_of_y_given_x():
    params, _, _, _ = linear_gaussian(generative=False)
    labeled, _ = both_bounds(params, corner_noise(0.7), "analytic")
    var = Y_ON_Z @ Y_ON_Z + Y_VAR
    expected = log_normal(DATA["y_labeled"][:, 0], DATA["x_labeled"] @ Y_ON_X, var)
    np.testing.assert_allclose(labeled, expected, rtol=1e-10)


def test_a_wrong_mixture_costs_the_unlabeled_bound_its_kl_to_the_true_p_of_y():
    params, covariance, y_weights, y_var = linear_gaussian()
    weights, offsets, variances = [0.1, 0.2, 0.3, 0.4], [-3, -1, 0, 2], [0.5, 1, 2, 0.7]
    params["q_y"][1] = np.c_[np.log(weights), offsets, output_for_y(np.array(variances))].ravel()
    grid, cell = np.linspace(-15, 15, 3001, retstep=True)
    q = np.exp(log_normal(grid[:, None], np.array(offsets), np.array(variances))) @ weights
    kl = np.sum(q * (np.log(q) - log_normal(grid, 0, y_var))) * cell

    nodes, node_weights = np.polynomial.hermite_e.hermegauss(60)
    bounds = [both_bounds(params, corner_noise(node), "analytic")[1] for node in nodes]
    mean_bound = np.average(bounds, axis=0, weights=node_weights)
    np.testing.assert_allclose(log_evidence(covariance)[1] - mean_bound, kl, atol=1e-5)
    assert kl > 0.1


def test_the_objective_weighs_its_terms_as_eq_9_and_16_do():
    params, covariance, y_weights, y_var = linear_gaussian()
    params["p_y_log_var"] = [np.full(a.shape, -2.0) for a in params["p_y"]]
    noise = corner_noise(0.7) | {"p_y": [np.zeros(a.shape) for a in params["p_y"]]}
    labeled, unlabeled = log_evidence(covariance)
    log_q = log_normal(DATA["y_labeled"][:, 0], DATA["x_labeled"] @ y_weights, y_var)
    weight_kl = np.sum(ref.flatten(params["p_y"]) ** 2 + np.exp(-2) + 2 - 1) / 2
    expected = 2.5 * 17 * labeled.mean() + 50 * unlabeled.mean() + 1.3 * log_q.mean() - weight_kl
    assert bounds.objective(params, DATA, noise, SETTINGS) == pytest.approx(expected)


def in_other_units(params):
    """A model for 5 + 2 x and 100 + 10 y."""
    return Regression(params, np.full(D, 5.0), np.full(D, 2.0), y_shift=100.0, y_scale=10.0)


@pytest.mark.parametrize("generative", [True, False])
def test_the_chains_law_is_the_exact_p_of_y_given_x_in_the_users_units(generative):
    params, _, y_weights, y_var = linear_gaussian(generative)
    model, x = in_other_units(params), DATA["x_labeled"]
    mean, var = 100 + 10 * x @ y_weights, 100 * y_var

    standardized = (sample_predictive(model, 5 + 2 * x, 2000, 0) - mean) / np.sqrt(var)
    for power, moment in enumerate([0, 1, 0, 3], start=1):
        assert_mean(standardized**power, moment)
    assert_mean(standardized[:, 0] * standardized[:, 1], 0)  # rows are independent

    y = mean + np.sqrt(var) * np.linspace(-2, 1.5, BL)
    runs = [log_predictive(model, 5 + 2 * x, y, seed, chains=40) for seed in range(50)]
    assert_mean(np.exp(runs), np.exp(log_normal(y, mean, var)))


def test_a_chain_forgets_a_wrong_start_at_the_rate_of_the_linear_model():
    params, _, _, y_var = linear_gaussian()
    weights, offsets = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.0, 2.0, 4.0, 8.0])
    params["q_y"][1][0::3], params["q_y"][1][1::3] = np.log(weights), offsets
    kept_each_step = 1 - Y_VAR / y_var  # the share of y's variance that passes through z
    expected = weights @ offsets * np.mean(kept_each_step ** np.arange(1, 7))
    model = Regression(params, np.zeros(D), np.ones(D), 0.0, 1.0)
    assert_mean(sample_predictive(model, np.zeros((8, D)), 1000, 0, gibbs_steps=6), expected)


def test_each_draw_has_its_own_weights():
    params, _, _, _ = linear_gaussian()
    params["p_y"][0] = np.zeros((Z + D, 2))
    params["p_y_log_var"] = [np.full((Z + D, 2), -99.0), np.array([np.log(9), -99])]
    model = Regression(params, np.zeros(D), np.ones(D), 0.0, 1.0)
    draws = sample_predictive(model, np.zeros((1, D)), 4000, 0, gibbs_steps=1)[:, 0]
    assert_mean(draws**2, 9 + Y_VAR)
    assert_mean(draws[0::2] * draws[1::2], 0)


def test_a_rows_density_ignores_the_other_rows():
    model = in_other_units(linear_gaussian()[0])
    x = np.random.default_rng(0).normal(5, 2, size=(70, D))
    y = np.linspace(80, 120, 70)
    np.testing.assert_allclose(
        log_predictive(model, x, y)[::-7], log_predictive(model, x[::-7], y[::-7])
    )
    assert log_predictive(model, [], []).shape == (0,)


def test_memory_does_not_grow_with_the_chains():
    rng = np.random.default_rng(0)
    params = training.init_params(D, Z, (64, 64), rng, bayesian=True, generative=True)
    tracemalloc.start()
    log_predictive(in_other_units(params), np.zeros((1, D)), [0], chains=2000, gibbs_steps=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6  # 2,000 draws of W_y would be 75 MB


# ---- The linear model, and its share ----


@pytest.mark.parametrize("n, d", [(20, 3), (6, 9)])
def test_the_linear_models_density_is_a_ratio_of_marginal_likelihoods(n, d):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n + 1, d))
    y = x[:, 0] + rng.normal(size=n + 1)

    def log_marginal(rows, ridge):
        """By quadrature over the noise's log-variance, of y's joint Gaussian."""
        shape = np.eye(rows) + (x[:rows] @ x[:rows].T + 1) / ridge
        log_vars = np.arange(-25, 15, 0.02)
        squares = y[:rows] @ np.linalg.solve(shape, y[:rows]) / np.exp(log_vars)
        log_det = np.linalg.slogdet(2 * np.pi * shape).logabsdet + rows * log_vars
        return np.logaddexp.reduce(-(squares + log_det) / 2)

    model = fit_linear(x[:n], y[:n])
    assert model.ridge == max(RIDGES, key=lambda ridge: log_marginal(n, ridge))
    expected = log_marginal(n + 1, model.ridge) - log_marginal(n, model.ridge)
    np.testing.assert_allclose(model.log_density(x[n:], y[n:]), expected, rtol=1e-6)


def test_rows_that_only_one_model_explains_give_laplaces_rule_of_succession():
    linear = np.array([0.0] * 2 + [-1000.0] * 6)
    assert training.weigh_linear(linear, -1000 - linear) == pytest.approx(3 / 10, abs=1e-4)


def test_draws_follow_the_density_of_the_mixture():
    linear = fit_linear(DATA["x_labeled"], DATA["y_labeled"][:, 0] + 4)
    model = replace(in_other_units(linear_gaussian()[0]), linear=linear, linear_weight=0.3)
    grid, cell = np.linspace(-300, 500, 401, retstep=True)
    mass = cell * np.exp(log_predictive(model, np.full((401, D), 5), grid, chains=512))
    assert mass.sum() == pytest.approx(1, abs=0.002)
    draws = sample_predictive(model, np.full((1, D), 5), 4000, 0)
    for edge in 81, 111, 141:
        assert np.mean(draws < edge) == pytest.approx(mass[grid < edge].sum(), abs=0.04)


# ---- Training ----


def two_branches(n, rng):
    """x, y, and the true log p(y|x)."""
    x = rng.uniform(-2, 2, n)
    y = 10 * np.where(rng.random(n) < 0.5, np.sin(x), np.cos(x)) + rng.standard_normal(n)
    on_either = np.logaddexp(log_normal(y, 10 * np.sin(x), 1), log_normal(y, 10 * np.cos(x), 1))
    return x[:, None], y, on_either - np.log(2)


X, Y, _ = two_branches(40, np.random.default_rng(0))


def fit(x=X, y=Y, u=None, **options):
    return train_regression(x, y, u, **{"hidden": (8,), "steps": 6} | options)


def test_the_manuals_example_recovers_two_branches_even_in_a_third_of_the_steps(monkeypatch):
    monkeypatch.setitem(train_regression.__kwdefaults__, "steps", 500)
    manual = (ROOT / "docs/regression.md").read_text(encoding="utf-8")
    scope = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL).group(1), scope)
    on_sine, between, on_cosine = scope["log_densities"]
    assert between < min(on_sine, on_cosine) - 2
    assert 0.3 < np.mean(scope["draws"] > 0) < 0.7
    x, y, true = two_branches(200, np.random.default_rng(1))
    assert np.mean(true - log_predictive(scope["model"], x, y)) < 0.35  # one Gaussian: 0.8


def test_held_out_rows_stop_a_few_labels_from_being_overfitted():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(240, 6)), rng.normal(size=240)  # there is nothing to learn
    gaps = []
    for holdout in 0.15, 0:
        model = train_regression(x[:40], y[:40], steps=100, holdout=holdout)
        gaps.append(np.mean(log_normal(y[40:], 0, 1) - log_predictive(model, x[40:], y[40:])))
    assert gaps[0] < 0.5 and gaps[1] > 2
    assert model.step == 100


def test_fifty_labels_on_mixed_columns_and_a_skewed_y_keep_up_with_a_linear_model():
    rng = np.random.default_rng(0)
    x = np.c_[rng.lognormal(size=(400, 3)), np.eye(8)[rng.integers(8, size=400)]]
    y = 30 * x[:, 0] + 20 * x[:, 3] + rng.lognormal(0, 0.7, 400)
    model = fit(x[:50], y[:50], x[50:200], hidden=(16,), steps=60)
    ridge = needs("sklearn.linear_model", "classifier").BayesianRidge().fit(x[:50], y[:50])
    x, y = x[200:], y[200:]
    mean, std = ridge.predict(x, return_std=True)
    floor = log_normal(y, mean, std**2).mean() - 0.7
    assert log_predictive(model, x, y).mean() > floor
    assert log_predictive(replace(model, linear_weight=0), x, y).mean() < floor, "the control"
    low, high = np.quantile(sample_predictive(model, x, 100, 0), [0.05, 0.95], axis=0)
    assert np.mean((low < y) & (y < high)) > 0.75


def test_small_integers_and_numpys_error_state_change_nothing():
    def run(integer):
        sizes = {"steps": integer(3), "batch_size": integer(127), "n_latent": integer(70)}
        model = fit(u=X, hidden=[integer(100)], **sizes)
        log_densities = log_predictive(
            model, X[:2], [0, 1e4], chains=integer(40), gibbs_steps=integer(4)
        )
        return np.r_[log_densities, sample_predictive(model, X[:2], integer(127), 0).ravel()]

    expected = run(int)
    with np.errstate(all="raise"):
        assert np.array_equal(run(np.int8), expected)


def test_two_labels_are_enough_to_run():
    assert np.isfinite(log_predictive(fit(X[:2], Y[:2]), X, Y, chains=2)).all()


def test_a_text_column_is_named():
    table = needs("pandas", "dev").DataFrame({"age": Y, "region": ["north", "south"] * 20})
    with pytest.raises(ValueError, match="region"):
        fit(table)


def test_unlabeled_rows_reach_the_networks():
    assert not np.allclose(fit(u=X).params["p_x"][0], fit(u=X[::-1]).params["p_x"][0])


@pytest.mark.parametrize("options", [{}, {"bayesian": True}, {"generative": False}], ids=str)
def test_units_and_a_constant_column_do_not_change_the_model(options):
    def converted(x):
        return np.c_[1e150 * x, np.full(len(x), 1_700_000_000_123_456_789.0)]

    plain = fit(np.c_[X, np.zeros(40)], **options)
    other = fit(converted(X).tolist(), (1e-6 * Y + 0.01)[:, None], **options)
    expected = log_predictive(plain, np.c_[X, np.zeros(40)], Y, chains=4) - np.log(1e-6)
    got = log_predictive(other, converted(X), 1e-6 * Y + 0.01, chains=4)
    np.testing.assert_allclose(got, expected, rtol=1e-6)
    assert ("p_x" in other.params) == options.get("generative", True)
    assert ref.is_bayesian(other.params) == options.get("bayesian", False)


def test_a_diverging_run_says_so():
    with pytest.raises(FloatingPointError, match="diverged"):
        fit(learning_rate=1e100)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": X[:, 0]}, r"x_labeled must be \(rows, features\)"),
        ({"y": Y[1:]}, "y_labeled must have one number for each of 40 rows"),
        ({"y": np.c_[Y, Y]}, "y_labeled must have one number"),
        ({"y": ["a"] * 40}, "y_labeled must hold real numbers"),
        ({"y": np.ma.masked_equal(Y, Y[5])}, "y_labeled .* masked value, first in row 5"),
        ({"y": np.ones(40)}, "y_labeled needs two different values"),
        ({"x": X[:0], "y": []}, "y_labeled needs two"),
        ({"u": np.zeros((3, 2))}, "x_unlabeled has 2 columns"),
        ({"u": X, "generative": False}, "x_unlabeled is of no use"),
        ({"holdout": 15}, "holdout is a share"),
        ({"holdout": -0.1}, "holdout"),
        ({"steps": 0}, "steps"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"n_latent": 0}, "n_latent"),
        ({"hidden": (10**6, 10**6)}, "the limit is"),
    ],
)
def test_bad_training_input_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**change)


def test_prediction_refuses_what_it_cannot_answer():
    model = fit()
    with pytest.raises(ValueError, match="x has 2 columns"):
        log_predictive(model, [[1, 2]], [0])
    with pytest.raises(ValueError, match="y holds NaN"):
        log_predictive(model, [[1]], [np.nan])
    with pytest.raises(ValueError, match="too far.*row 1"):
        log_predictive(model, [[1], [1]], [0, 1e200])
    with pytest.raises(ValueError, match="n must be"):
        sample_predictive(model, X, 0, 0)
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        sample_predictive(model, X, 10**9, 0)
    with pytest.raises(ValueError, match="model must come from train_regression"):
        sample_predictive(ref.init_model(ref.SIX_X, ref.SIX_Y), X, 1, 0)
