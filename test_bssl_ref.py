"""Tests of bssl_ref.py, in the order to read them: one row by hand, closed forms, gradients, draws.

Each is named for its claim and takes its expected value from elsewhere: arithmetic, quadrature,
finite differences or a naive loop. Monte Carlo tolerances are 4.5 standard errors, and every
generator is seeded. The tests of input checks, resuming and schedules are in tests/.
"""

import itertools
import os
import warnings
from dataclasses import replace
from math import log, pi

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # more only slow matrices this small

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad, make_jvp
from autograd.misc.optimizers import adam as autograd_adam

import bssl_ref as ref


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


# ---- One row, one latent dimension and two classes: check these with a pencil ----

# Each network is one layer, [w, b]. The row is x = 3, and z's noise is 0.5.
PENCIL = {
    # q(y|x) = (1/4, 3/4).
    "q_y": [np.zeros((1, 2)), np.log([1.0, 3.0])],
    # q(z|x,y) = N(y, 4). The inputs are x, y == 0 and y == 1; the outputs, mean and log-variance.
    "q_z": [np.array([[0.0, 0.0], [0.0, 0.0], [1.0, 0.0]]), np.array([0.0, log(4)])],
    # p(x|z) = N(z, 1).
    "p_x": [np.array([[1.0, 0.0]]), np.zeros(2)],
    # p(y = 1|z,x) = 2^z / (1 + 2^z). The inputs are z and x.
    "p_y": [np.array([[0.0, log(2)], [0.0, 0.0]]), np.zeros(2)],
}
LOG_ROOT_2_PI = log(2 * pi) / 2  # log p(x|z) is -(3 - z)^2 / 2, less this
# Under y = 0:  z = 0 + 2 * 0.5 = 1,  p(y|z,x) = 1/3,  KL = (0 + 4 - log 4 - 1) / 2.
BOUND_0 = -((3 - 1) ** 2) / 2 - LOG_ROOT_2_PI + log(1 / 3) - (3 - log(4)) / 2
# Under y = 1:  z = 1 + 2 * 0.5 = 2,  p(y|z,x) = 4/5,  KL = (1 + 4 - log 4 - 1) / 2.
BOUND_1 = -((3 - 2) ** 2) / 2 - LOG_ROOT_2_PI + log(4 / 5) - (4 - log(4)) / 2
ENTROPY = -(1 / 4) * log(1 / 4) - (3 / 4) * log(3 / 4)


def pencil_terms(params=PENCIL, weight_noise=()):
    """The objective's terms for a data set that holds x = 3 twice: in class 1, and unlabeled."""
    x = np.array([[3.0]])
    data = {"x_labeled": x, "y_labeled": np.array([1]), "x_unlabeled": x}
    noise = {
        "z_labeled": np.full((1, 1, 1), 0.5),
        "z_unlabeled": np.full((1, 2, 1, 1), 0.5),
        "p_y": weight_noise,
    }
    return ref.objective(params, data, noise, ref.Settings(n_labeled=1, n_unlabeled=1, alpha=0.1))


def test_eq_6_for_one_row_by_hand():
    terms = pencil_terms()["labeled"]
    assert terms["z"].item() == pytest.approx(2)
    assert terms["log_p_x"].item() == pytest.approx(-1 / 2 - LOG_ROOT_2_PI)
    assert terms["log_p_y"].item() == pytest.approx(log(4 / 5))
    assert terms["kl_z"].item() == pytest.approx(2 - log(2))
    assert terms["elbo"].item() == pytest.approx(BOUND_1)


def test_eq_8_for_one_row_by_hand():
    terms = pencil_terms()["unlabeled"]
    assert terms["elbo_per_class"].ravel() == pytest.approx([BOUND_0, BOUND_1])
    assert terms["entropy"].item() == pytest.approx(ENTROPY)
    assert terms["elbo"].item() == pytest.approx(BOUND_0 / 4 + 3 * BOUND_1 / 4 + ENTROPY)


def test_eq_9_as_printed_is_the_two_sums_plus_the_alpha_term():
    unlabeled_bound = BOUND_0 / 4 + 3 * BOUND_1 / 4 + ENTROPY
    expected = BOUND_1 + unlabeled_bound + 0.1 * log(3 / 4)
    assert pencil_terms()["objective"] == pytest.approx(expected)


def test_eq_16_for_one_row_by_hand():
    log_vars = [np.zeros((2, 2)), np.zeros(2)]  # every variance is 1, as in the prior
    noise = [np.zeros((2, 2)), np.array([0.0, log(2)])]  # class 1's odds double, from 4 to 8
    terms = pencil_terms(PENCIL | {"p_y_log_var": log_vars}, noise)
    assert terms["labeled"]["log_p_y"].item() == pytest.approx(log(8 / 9))
    assert terms["weight_kl"] == pytest.approx(log(2) ** 2 / 2)  # only one mean is not 0


def test_eq_20_for_one_row_by_hand():
    w_y = [a[None, None] for a in PENCIL["p_y"]]
    noise = np.full((1, 2, 1, 1), 0.5)
    # 0.3 is past q(y = 0|x) = 1/4, so y = 1 and z = 2. Then 0.1 is short of 1/5, so y = 0, z = 1.
    uniforms = np.array([[[0.3], [0.1]]])
    probs = ref.gibbs_predict(PENCIL, np.array([[3.0]]), w_y, noise, uniforms)
    np.testing.assert_allclose(probs[0, :, 0], [[1 / 5, 4 / 5], [1 / 3, 2 / 3]])


# ---- A larger problem, and a slow twin: one row, one class and one draw at a time ----

D, K, Z, L, BL, BU = 4, 3, 5, 2, 6, 7  # all different, so that a wrong axis cannot hide


def problem(
    bayesian=True, likelihood="gaussian", n_latent=Z, n_classes=K, hidden=(8, 9), **settings
):
    """Parameters with non-zero biases, a batch, its noise, and settings with no neutral value."""
    rng = np.random.default_rng(0)
    sizes = {"n_latent": n_latent, "hidden": hidden}
    params = ref.init_params(D, n_classes, rng, likelihood=likelihood, bayesian=bayesian, **sizes)
    for name, net in params.items():
        params[name] = [a + 0.15 * rng.normal(size=a.shape) for a in net]
    if bayesian:
        params["p_y_log_var"] = [rng.uniform(-4, 0.5, a.shape) for a in params["p_y"]]
    draw = rng.standard_normal if likelihood == "gaussian" else rng.random
    data = {
        "x_labeled": draw((BL, D)),
        "y_labeled": np.arange(BL) % n_classes,
        "x_unlabeled": draw((BU, D)),
    }
    values = {"n_labeled": 17, "n_unlabeled": 50, "alpha": 1.3, "labeled_weight": 2.5} | settings
    noise = ref.draw_noise(params, data, L, rng)
    return params, data, noise, ref.Settings(likelihood=likelihood, **values)


def net_of(net, *inputs):
    h = np.concatenate(inputs, axis=-1) @ net[0] + net[1]
    for w, b in zip(net[2::2], net[3::2], strict=True):
        h = np.maximum(h, 0) @ w + b
    return h


def normal_pdf(x, mean, var):
    return np.exp(-((x - mean) ** 2) / (2 * var)) / np.sqrt(2 * np.pi * var)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def naive_q_z(params, x, y):
    mean, log_var = np.split(net_of(params["q_z"], x, np.eye(len(params["q_y"][-1]))[y]), 2)
    return mean, np.exp(log_var)


def naive_likelihood(params, w_y, x, y, z, s):
    """p(x|z) p(y|z,x), for one z or a column of them."""
    out = net_of(params["p_x"], z)
    if s.likelihood == "gaussian":
        p_x = normal_pdf(x, out[..., :D], s.min_variance + np.exp(out[..., D:]))
    else:
        on = 1 / (1 + np.exp(-out))
        p_x = on**x * (1 - on) ** (1 - x)
    rows = np.broadcast_to(x, (*z.shape[:-1], D))
    return p_x.prod(axis=-1) * softmax(net_of(w_y, z, rows))[..., y]


def naive_kl(mean, var):
    return np.sum(np.log(1 / np.sqrt(var)) + (var + mean**2) / 2 - 1 / 2)


def naive_bound(params, w_y, x, y, draws, s):
    mean, var = naive_q_z(params, x, y)
    total = 0
    for noise in draws:
        z = mean + np.sqrt(var) * noise
        sampled = np.log(normal_pdf(z, mean, var) / normal_pdf(z, 0, 1)).sum()
        kl = sampled if s.kl == "sampled" else naive_kl(mean, var)
        total += np.log(naive_likelihood(params, w_y, x, y, z, s)) - s.kl_z_weight * kl
    return total / len(draws)


def naive_objective(params, data, noise, s):
    w_y, total = list(params["p_y"]), 0
    for i, log_var in enumerate(params.get("p_y_log_var", [])):
        total -= naive_kl(w_y[i], np.exp(log_var))
        w_y[i] = w_y[i] + np.sqrt(np.exp(log_var)) * noise["p_y"][i]
    for i, (x, y) in enumerate(zip(data["x_labeled"], data["y_labeled"], strict=True)):
        bound = naive_bound(params, w_y, x, y, noise["z_labeled"][:, i], s)
        total += s.labeled_weight * s.n_labeled * bound / BL
        total += s.alpha * np.log(softmax(net_of(params["q_y"], x))[y]) / BL
    for i, x in enumerate(data["x_unlabeled"]):
        for y, q in enumerate(softmax(net_of(params["q_y"], x))):
            bound = naive_bound(params, w_y, x, y, noise["z_unlabeled"][:, y, i], s)
            total += s.n_unlabeled * q * (bound - np.log(q)) / BU
    return total


VARIANTS = [
    {
        "bayesian": bayesian,
        "min_variance": floor,
        "likelihood": likelihood,
        "kl": kl,
        "kl_z_weight": 0.7,
    }
    for bayesian, floor in [(False, 0.0), (True, 0.3)]
    for likelihood in ["gaussian", "bernoulli"]
    for kl in ["analytic", "sampled"]
]


@pytest.mark.parametrize("variant", [*VARIANTS, {"n_classes": 2}, {"n_classes": 11}], ids=str)
def test_enumeration_equals_a_naive_loop(variant):
    args = problem(**variant)
    assert ref.objective(*args)["objective"] == pytest.approx(naive_objective(*args), rel=1e-12)


def test_minibatch_objectives_average_to_the_full_one():
    params, data, noise, s = problem(n_labeled=BL, n_unlabeled=BU)
    estimates = []
    for i, j in itertools.product([[0, 1], [2, 3], [4, 5]], range(BU)):
        batch = {
            "x_labeled": data["x_labeled"][i],
            "y_labeled": data["y_labeled"][i],
            "x_unlabeled": data["x_unlabeled"][[j]],
        }
        z = {"z_labeled": noise["z_labeled"][:, i], "z_unlabeled": noise["z_unlabeled"][:, :, [j]]}
        estimates.append(ref.objective(params, batch, noise | z, s)["objective"])
    assert np.mean(estimates) == pytest.approx(naive_objective(params, data, noise, s), rel=1e-12)


# ---- Closed forms ----

GRID, STEP = np.linspace(-25, 25, 100_001, retstep=True)


@pytest.mark.parametrize("prior_std", [1.0, 2.5])
@pytest.mark.parametrize("mean, var", [(0, 1), (1.5, 0.6), (-2, 4)])
def test_kl_equals_its_integral(mean, var, prior_std):
    q, p = normal_pdf(GRID, mean, var), normal_pdf(GRID, 0, prior_std**2)
    integral = np.sum(q * np.log(q / p)) * STEP
    kl = ref.gaussian_kl(np.array([mean]), np.log([var]), prior_std)
    assert kl == pytest.approx(integral, abs=1e-9)


def linear_gaussian(shift=0.0):
    """x = z A + noise with orthogonal rows in A, and labels that ignore z. The posterior over z is
    then diagonal, so a linear encoder can be exact; `shift` moves it off."""
    rng = np.random.default_rng(1)
    a = np.linalg.qr(rng.normal(size=(D, 2)))[0].T * np.array([[2.0], [0.5]])
    var, prior = 0.3, np.array([0.2, 0.5, 0.3])
    posterior_var = 1 / (1 + np.sum(a**2, axis=1) / var)
    encoder = np.zeros((D + K, 4))
    encoder[:D, :2] = a.T * posterior_var / var
    params = {
        "q_y": [np.zeros((D, K)), np.log(prior)],
        "q_z": [encoder, np.r_[0, 0, np.log(posterior_var)] + shift],
        "p_x": [np.c_[a, np.zeros((2, D))], np.r_[np.zeros(D), np.full(D, np.log(var))]],
        "p_y": [np.zeros((2 + D, K)), np.log(prior)],
    }
    _, data, _, s = problem()
    cov = a.T @ a + var * np.eye(D)

    def log_p(x):
        squares = np.sum(x @ np.linalg.inv(cov) * x, axis=1)
        return -(squares + np.linalg.slogdet(2 * np.pi * cov)[1]) / 2

    labeled = log_p(data["x_labeled"]) + np.log(prior)[data["y_labeled"]]
    return params, data, s, {"labeled": labeled, "unlabeled": log_p(data["x_unlabeled"])}


def test_eq_7_equals_the_log_evidence_for_every_draw_from_the_exact_posterior():
    params, data, s, evidence = linear_gaussian()
    for seed in range(5):
        noise = ref.draw_noise(params, data, 1, np.random.default_rng(seed))
        terms = ref.objective(params, data, noise, replace(s, kl="sampled"))
        for rows, expected in evidence.items():
            np.testing.assert_allclose(terms[rows]["elbo"], expected, rtol=1e-12)


@pytest.mark.parametrize("kl", ["analytic", "sampled"])
def test_the_expected_bound_is_below_the_log_evidence_off_the_exact_posterior(kl):
    # The integrand is quadratic in the noise, so these four points give its mean exactly.
    corners = np.array(list(itertools.product([-1.0, 1.0], repeat=2)))
    noise = {
        "z_labeled": np.broadcast_to(corners[:, None], (4, BL, 2)),
        "z_unlabeled": np.broadcast_to(corners[:, None, None], (4, K, BU, 2)),
    }
    for shift in 0.0, 0.3, -0.2:
        params, data, s, evidence = linear_gaussian(shift)
        terms = ref.objective(params, data, noise, replace(s, kl=kl))
        for rows, expected in evidence.items():
            gap = expected - terms[rows]["elbo"]
            if shift == 0:
                np.testing.assert_allclose(gap, 0, atol=1e-12)
            else:
                assert np.all(gap > 0.01)


def test_each_bound_is_the_log_evidence_less_the_kl_to_the_true_posterior():
    params, data, _, s = problem(bayesian=False, n_latent=1)
    x, z = data["x_unlabeled"][0], np.linspace(-9, 9, 18_001)[:, None]
    dz = z[1, 0] - z[0, 0]
    joint = np.array([naive_likelihood(params, params["p_y"], x, y, z, s) for y in range(K)])
    joint = joint * normal_pdf(z[:, 0], 0, 1) + 1e-300
    q_z = np.array([normal_pdf(z[:, 0], *naive_q_z(params, x, y)) for y in range(K)]) + 1e-300
    q_yz = softmax(net_of(params["q_y"], x))[:, None] * q_z

    # Normal quantiles as noise turn the mean over L into a quadrature.
    n = 50_000
    cdf = np.cumsum(normal_pdf(GRID, 0, 1)) * STEP
    quantiles = np.interp((np.arange(n) + 0.5) / n, cdf, GRID + STEP / 2)
    batch = {"x_labeled": np.array([x] * K), "y_labeled": np.arange(K), "x_unlabeled": x[None]}
    noise = {
        "z_labeled": np.broadcast_to(quantiles[:, None, None], (n, K, 1)),
        "z_unlabeled": np.broadcast_to(quantiles[:, None, None, None], (n, K, 1, 1)),
    }
    terms = ref.objective(params, batch, noise, s)
    pairs = [(terms["labeled"]["elbo"][y], q_z[y], joint[y]) for y in range(K)]
    for bound, q, p in [*pairs, (terms["unlabeled"]["elbo"][0], q_yz, joint)]:
        evidence = p.sum() * dz
        gap = np.sum(q * np.log(q / (p / evidence))) * dz
        assert gap > 0.01
        assert np.log(evidence) - bound == pytest.approx(gap, abs=1e-3)


def test_the_unlabeled_bound_peaks_at_the_log_sum_exp_of_the_labeled_ones():
    params, data, noise, s = problem(bayesian=False)
    x, z_noise = data["x_unlabeled"], noise["z_unlabeled"]
    bounds = np.empty((BU, K))
    for i, y in np.ndindex(BU, K):
        bounds[i, y] = naive_bound(params, params["p_y"], x[i], y, z_noise[:, y, i], s)
    peak = np.log(np.exp(bounds).sum(axis=1))

    outputs = ref.run_networks(params, x, ref.every_class(K), z_noise, s)
    assert np.all(ref.unlabeled_elbo(outputs, x, s)["elbo"] < peak)
    best_q_y = {"q_y_logits": bounds}
    np.testing.assert_allclose(ref.unlabeled_elbo(outputs | best_q_y, x, s)["elbo"], peak)


def test_bayes_by_backprop_recovers_a_conjugate_posterior():
    rng = np.random.default_rng(2)
    design = np.linalg.qr(rng.normal(size=(12, 2)))[0] * [3.0, 1.0]  # so mean-field is exact
    y = design @ [1.0, -2.0] + rng.normal(size=12)
    var = 1 / (1 + np.sum(design**2, axis=0))

    def loss(p, _):
        (w,) = ref.draw_weights(p, [rng.normal(size=(200, 2))])
        fit = anp.mean(ref.gaussian_log_density(y, w @ design.T, 0.0))
        return ref.weight_kl(p["p_y"], p["p_y_log_var"]) - fit

    start = {"p_y": [np.zeros(2)], "p_y_log_var": [np.zeros(2)]}
    *_, (fitted, _, _) = ref.minimize(loss, start, steps=900, learning_rate=0.03)
    np.testing.assert_allclose(fitted["p_y"][0], var * (y @ design), atol=0.02)
    np.testing.assert_allclose(np.exp(fitted["p_y_log_var"][0]), var, rtol=0.05)


def test_sslapd_tends_to_sslpe_as_its_variance_vanishes():
    params, *rest = problem(bayesian=False)
    sslpe = naive_objective(params, *rest)
    data, noise, s = rest
    noise["p_y"] = [np.random.default_rng(1).normal(size=a.shape) for a in params["p_y"]]
    gaps = []
    for log_var in -5.0, -15.0, -55.0:
        narrow = params | {"p_y_log_var": [np.full(a.shape, log_var) for a in params["p_y"]]}
        terms = ref.objective(narrow, data, noise, s)
        gaps.append(abs(terms["objective"] + terms["weight_kl"] - sslpe))
    assert gaps[0] > 50 * gaps[1] > 0
    assert gaps[2] < 1e-8


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("sign", [-1, 1])
def test_huge_logits_and_log_variances_stay_finite(variant, sign):
    params, *rest = problem(**variant)
    for name in "q_y", "p_y":
        params[name][-1] = sign * np.array([1e4, -1e4, 0])
    params["q_z"][-1][Z:] = 50 * sign
    params["p_x"][0] *= 1e-12  # or z, near exp(25), would make outputs far beyond those claimed
    params["p_x"][-1][-D:] = sign * (50 if variant["likelihood"] == "gaussian" else 1e4)
    if variant["bayesian"]:
        params["p_y_log_var"][-1][:] = 50 * sign
    gradient = grad(lambda p: ref.objective(p, *rest)["objective"])(params)
    assert np.isfinite(ref.objective(params, *rest)["objective"])
    assert all(np.isfinite(a).all() for net in gradient.values() for a in net)


def test_saturated_log_probabilities_are_exact_not_clipped():
    assert ref.log_softmax(np.array([1e4, -1e4])).tolist() == [0, -2e4]
    assert ref.bernoulli_log_density(np.array([0.0, 1.0]), np.array([1e4, -1e4])) == -2e4


# ---- Gradients ----


def as_function(variant):
    """The objective as a function of one vector, that vector, and a direction to move it in."""
    params, *rest = problem(**variant, hidden=(6,))
    vector = ref.as_vector(params)

    def f(v):
        return ref.objective(ref.unflatten(v, params), *rest)["objective"]

    return f, vector, np.random.default_rng(1).normal(size=len(vector))


def central_difference(f, vector, direction, h=1e-6):
    return (f(vector + h * direction) - f(vector - h * direction)) / (2 * h)


def assert_slopes_equal(actual, numeric):
    np.testing.assert_allclose(actual, numeric, rtol=1e-6, atol=1e-7 * np.abs(numeric).max())


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_gradient_entry_matches_central_differences(variant):
    f, vector, _ = as_function(variant)
    numeric = [central_difference(f, vector, entry) for entry in np.eye(len(vector))]
    assert_slopes_equal(grad(f)(vector), numeric)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_forward_mode_and_second_derivatives_match_central_differences(variant):
    f, vector, direction = as_function(variant)
    _, slope = make_jvp(f)(vector)(direction)
    assert_slopes_equal(slope, central_difference(f, vector, direction))
    curvature = grad(lambda v: grad(f)(v) @ direction)(vector)
    assert_slopes_equal(curvature, central_difference(grad(f), vector, direction))


def test_relu_has_derivative_zero_at_zero():
    net = [np.ones((1, 1)), np.zeros(1), np.ones((1, 1)), np.zeros(1)]
    slope = grad(lambda x: anp.sum(ref.mlp(net, x)))(np.array([[-1.0], [0.0], [1.0]]))
    assert slope.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize("kl", ["analytic", "sampled"])
@pytest.mark.parametrize(
    "name, edit", [("relu", anp.tanh), ("WEIGHT_PRIOR_STD", 0.3), ("Z_PRIOR_STD", 2.0)]
)
def test_one_edit_changes_the_model_and_keeps_the_gradients_right(name, edit, kl, monkeypatch):
    f, vector, direction = as_function({"kl": kl})
    before = f(vector)
    monkeypatch.setattr(ref, name, edit)
    assert abs(f(vector) - before) > 1
    assert_slopes_equal(grad(f)(vector) @ direction, central_difference(f, vector, direction))


def test_the_prior_of_z_is_the_same_in_both_kls_and_in_generation(monkeypatch):
    monkeypatch.setattr(ref, "Z_PRIOR_STD", 2.0)
    mean, log_var = np.array([1.0]), np.log([4.0])  # N(1, 4) is 1/8 nat from N(0, 4)
    assert ref.analytic_kl(mean, log_var) == pytest.approx(1 / 8)
    assert ref.sampled_kl(np.array([[-1.0], [3.0]]), mean, log_var) == pytest.approx(1 / 8)
    settings = ref.Settings(n_labeled=1, n_unlabeled=1, alpha=1)
    x, _ = ref.generate(PENCIL, PENCIL["p_y"], 20_000, settings, np.random.default_rng(0))
    assert_mean(x**2, 4 + 1)


# ---- Samplers ----


def assert_mean(draws, expected):
    error = draws.std(axis=0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - expected) <= 4.5 * error + 1e-12)


def test_reparameterized_draws_have_the_stated_mean_and_variance():
    var = np.array([0.04, 9.0])
    z = ref.reparameterize(1.5, np.log(var), np.random.default_rng(0).normal(size=(20_000, 2)))
    assert_mean(z, 1.5)
    assert_mean((z - 1.5) ** 2, var)


def test_classes_are_picked_in_proportion_and_never_with_probability_zero():
    picks = ref.pick_class(np.array([0, 0.2, 0, 0.8]), np.arange(1000) / 1000)
    assert np.bincount(picks).tolist() == [0, 200, 0, 800]


def test_training_noise_is_standard_normal_and_shared_by_nothing():
    params, data, _, _ = problem()
    rng = np.random.default_rng(0)
    draws = [ref.draw_noise(params, data, L, rng) for _ in range(100)]
    assert draws[0]["z_unlabeled"].shape == (L, K, BU, Z)
    for name in "z_labeled", "z_unlabeled", "p_y":
        noise = np.concatenate([a.ravel() for draw in draws for a in draw[name]])
        assert len(np.unique(noise)) == len(noise)
        assert_mean(np.c_[noise, noise**2, noise**4], [0, 1, 3])


def test_weight_draws_follow_their_posterior():
    params = problem()[0]
    draws = ref.sample_weights(params, (4000,), np.random.default_rng(0))
    for w, mean, log_var in zip(draws, params["p_y"], params["p_y_log_var"], strict=True):
        assert_mean(w, mean)
        assert_mean((w - mean) ** 2, np.exp(log_var))


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
def test_generated_rows_and_labels_follow_the_model(likelihood):
    params, _, _, s = problem(False, likelihood, n_latent=1, min_variance=0.4)
    shift, scale = np.arange(D), 1 + np.arange(D)
    x, y = ref.sample(ref.Model(params, s, shift, scale), 40_000, 0)
    x = (x - shift) / scale
    out, weight = net_of(params["p_x"], GRID[:, None]), normal_pdf(GRID, 0, 1) * STEP
    if likelihood == "gaussian":
        assert_mean(x, weight @ out[:, :D])
        assert_mean(x**2, weight @ (out[:, :D] ** 2 + 0.4 + np.exp(out[:, D:])))
    else:
        assert set(x.ravel()) == {0, 1}
        assert_mean(x, weight @ (1 / (1 + np.exp(-out))))

    # Given x, a label's distribution is the posterior mean of p(y|z,x).
    z = np.linspace(-7.5, 7.5, 120)[:, None]
    prior = normal_pdf(z[:, 0], 0, 1)
    joint = np.empty((1500, K))
    for i, k in np.ndindex(joint.shape):
        joint[i, k] = naive_likelihood(params, params["p_y"], x[i], k, z, s) @ prior
    assert_mean(np.eye(K)[y[:1500]] - joint / joint.sum(axis=1, keepdims=True), 0)


def test_moons_are_two_noisy_half_circles():
    x, y = ref.two_moons(20_000, 0, noise=0)
    upper = np.where(y[:, None] == 0, x, [1, 0.5] - x)
    assert y.sum() == 10_000 and np.allclose(np.hypot(*upper.T), 1)
    angle = np.arctan2(upper[:, 1], upper[:, 0])
    assert_mean(np.c_[angle, angle**2], [np.pi / 2, np.pi**2 / 3])
    assert_mean((ref.two_moons(20_000, 0)[0] - x) ** 2, 0.01)


# ---- The Gibbs predictor ----


def sticky_chain():
    """A model whose z remembers y, so that the chain's start and its length both matter."""
    params, data, _, s = problem(bayesian=False, n_latent=1)
    params["q_z"] = [np.r_[np.zeros((D, 2)), [[-2, 0], [0, -1], [2, 0.5]]], np.zeros(2)]
    params["p_y"] = [np.r_[[[-2.0, 0, 2]], 0.3 * params["q_y"][0][:, :K]], np.array([0, 1.0, 0])]
    params["q_y"][-1] += [3, 0, -3]
    return params, data["x_unlabeled"][:2], s


def chain_distributions(params, x, steps):
    """The distribution of y after each step: q(y|x) times powers of the K x K transition matrix."""
    p_y = softmax(net_of(params["p_y"], GRID[::20, None], np.tile(x, (len(GRID[::20]), 1))))
    move = [normal_pdf(GRID[::20], *naive_q_z(params, x, y)) @ p_y * 20 * STEP for y in range(K)]
    start = softmax(net_of(params["q_y"], x))
    return np.array([start @ np.linalg.matrix_power(move, t + 1) for t in range(steps)])


def test_gibbs_follows_the_distribution_of_its_label_chain():
    params, x, _ = sticky_chain()
    rng, n, steps = np.random.default_rng(0), 20_000, 4
    noise, uniforms = rng.normal(size=(1, steps, n, 1)), rng.random((1, steps, n))
    w_y = [a[None, None] for a in params["p_y"]]
    probs = ref.gibbs_predict(params, np.tile(x[0], (n, 1)), w_y, noise, uniforms)
    expected = chain_distributions(params, x[0], steps)
    assert abs(expected[0] - expected[-1]).max() > 0.05
    assert_mean(probs[0].swapaxes(0, 1), expected)


def test_predict_proba_averages_the_chains_probabilities_in_the_users_units():
    params, x, s = sticky_chain()
    model = ref.Model(params, s, np.full(D, 5.0), np.full(D, 2.0))
    runs = [ref.predict_proba(model, 5 + 2 * x, i, chains=20, gibbs_steps=3) for i in range(100)]
    assert_mean(np.array(runs), [chain_distributions(params, row, 3).mean(axis=0) for row in x])


def test_each_gibbs_step_uses_its_own_draw_of_the_weights():
    params, x, _ = sticky_chain()
    rng = np.random.default_rng(0)
    biases = rng.normal(size=(3, 4, K))
    w_y = [np.zeros((1, 1, 1 + D, K)), biases]
    probs = ref.gibbs_predict(params, x, w_y, rng.normal(size=(3, 4, 1, 1)), rng.random((3, 4, 1)))
    np.testing.assert_allclose(probs[:, :, 1], softmax(biases))


def test_predictions_average_over_the_weight_posterior_at_every_step():
    params, x, s = sticky_chain()
    params["p_y"] = [np.zeros((1 + D, K)), np.array([2.0, 0, -1000])]
    params["p_y_log_var"] = [np.full((1 + D, K), -99.0), np.array([np.log(9), -99, -99])]
    model = ref.Model(params, s, np.zeros(D), np.ones(D))
    runs = np.array([ref.predict_proba(model, x, i, chains=1)[0, 0] for i in range(300)])
    weight, p = normal_pdf(GRID, 2, 9) * STEP, 1 / (1 + np.exp(-GRID))
    assert_mean(runs, weight @ p)
    assert_mean((runs - weight @ p) ** 2, (weight @ p**2 - (weight @ p) ** 2) / 10)


def test_uncertainty_splits_the_entropy_as_quadrature_does(monkeypatch):
    """p(y = 0|z,W_y) = sigmoid(b + 2 z), where z is N(0, 1) and q(b) is N(1, 9)."""
    monkeypatch.setattr(ref, "N_WEIGHT_DRAWS", 60)
    params = {
        "q_y": [np.zeros((1, 2)), np.zeros(2)],
        "q_z": [np.zeros((3, 2)), np.zeros(2)],
        "p_y": [np.array([[2.0, 0], [0, 0]]), np.array([1.0, 0])],
        "p_y_log_var": [np.full((2, 2), -99.0), np.array([log(9), -99])],
    }
    settings = ref.Settings(n_labeled=1, n_unlabeled=0, alpha=1)
    model = ref.Model(params, settings, np.zeros(1), np.ones(1))
    runs = np.array([ref.uncertainty(model, [[0]], seed) for seed in range(15)])[..., 0]

    def coin_entropy(p):
        return -p * np.log(p) - (1 - p) * np.log(1 - p)

    z, b = np.linspace(-6, 6, 121), np.linspace(-17, 19, 361)
    p_given_b = (0.1 * normal_pdf(z, 0, 1)) @ (1 / (1 + np.exp(-b - 2 * z[:, None])))
    q_b = 0.1 * normal_pdf(b, 1, 9)
    total, data = coin_entropy(q_b @ p_given_b), q_b @ coin_entropy(p_given_b)
    assert_mean(runs, [total, total - data, data])


def test_runs_that_are_each_sure_of_another_class_leave_only_model_uncertainty():
    def run(probs):
        params = {"q_y": [np.zeros((1, 2)), np.log(probs)]}
        settings = ref.Settings(n_labeled=1, n_unlabeled=0, alpha=1)
        return ref.Model(params, settings, np.zeros(1), np.ones(1))

    own = -0.99 * log(0.99) - 0.01 * log(0.01)
    found = ref.uncertainty([run([0.99, 0.01]), run([0.01, 0.99])], [[0]])
    np.testing.assert_allclose(np.ravel(found), [log(2), log(2) - own, own])
    np.testing.assert_allclose(ref.uncertainty([run([0.99, 0.01])] * 2, [[0]]).model, 0, atol=1e-12)
    with pytest.raises(ValueError, match="one or more models"):
        ref.uncertainty([], [[0]])


def test_noise_in_z_is_no_model_uncertainty():
    params, x, s = sticky_chain()
    model = ref.Model(params, s, np.zeros(D), np.ones(D))
    probs = ref.predict_proba(model, x)
    point_estimate = ref.uncertainty(model, x)
    np.testing.assert_allclose(point_estimate.total, -np.sum(probs * np.log(probs), axis=1))
    assert np.all(point_estimate.model == 0)
    params["p_y_log_var"] = [np.full(a.shape, -99.0) for a in params["p_y"]]  # all draws are alike
    np.testing.assert_allclose(ref.uncertainty(model, x).model, 0, atol=1e-12)


def test_a_rows_prediction_ignores_the_other_rows():
    model = ref.train(ref.SIX_X, ref.SIX_Y, hidden=(8,), steps=12)
    x = ref.two_moons(2 * ref.BLOCK_ROWS + 5, 0)[0]
    np.testing.assert_allclose(
        ref.predict_proba(model, x)[::-7], ref.predict_proba(model, x[::-7]), atol=1e-12
    )
    assert ref.predict_proba(model, x[:0]).shape == (0, 2)


# ---- Training ----


def test_adam_matches_autograds():
    def gradient(x, step):
        return np.sin(3 * x + step) * [1e-7, 1, 100]

    state = ref.AdamState(np.ones(3))
    for step in range(20):
        state = ref.adam_step(state, gradient(state.position, step), 0.05)
    expected = autograd_adam(gradient, np.ones(3), num_iters=20, step_size=0.05)
    np.testing.assert_allclose(state.position, expected, rtol=1e-10)


def test_unlabeled_rows_lift_sslpe_past_what_six_labels_give():
    (x, _), (x_test, y_test) = ref.two_moons(10_000, 1), ref.two_moons(1000, 2)

    def accuracy(model):
        return np.mean(ref.predict_proba(model, x_test).argmax(axis=1) == y_test)

    assert accuracy(ref.train(ref.SIX_X, ref.SIX_Y, x, bayesian=False, steps=1200)) > 0.97
    assert accuracy(ref.train(ref.SIX_X, ref.SIX_Y, bayesian=False, steps=300)) < 0.9
    assert 0.7 < accuracy(ref.train_dnn(ref.SIX_X, ref.SIX_Y, standardize=False)) < 0.9
