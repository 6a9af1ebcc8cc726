"""Tests of bssl_ref.py. Each is named for its claim and takes its expected value from elsewhere:
a closed form, quadrature, finite differences or a naive loop. Monte Carlo tolerances are 4.5
standard errors, and every generator is seeded."""

import contextlib
import io
import itertools
import re
import warnings
from dataclasses import replace
from pathlib import Path

import autograd.numpy as anp
import numpy as np
import pytest
from autograd import grad
from autograd.misc.optimizers import adam as autograd_adam

import bssl_ref as ref

D, K, Z, L, BL, BU = 4, 3, 5, 2, 6, 7  # all different, so that a wrong axis cannot hide
TINY = {"hidden": (8,), "steps": 12}


@pytest.fixture(autouse=True)
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def problem(bayesian=True, likelihood="gaussian", n_latent=Z, n_classes=K, **settings):
    """Parameters with non-zero biases, a batch, its noise, and settings with no neutral value."""
    rng = np.random.default_rng(0)
    params = ref.init_params(
        D,
        n_classes,
        rng,
        n_latent=n_latent,
        hidden=(8, 9),
        likelihood=likelihood,
        bayesian=bayesian,
    )
    params = {k: [a + 0.15 * rng.normal(size=a.shape) for a in net] for k, net in params.items()}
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


def assert_mean(draws, expected):
    error = draws.std(axis=0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(axis=0) - expected) <= 4.5 * error + 1e-12)


# ---- A slow twin: one row, one class and one draw at a time, in probabilities ----


def net_of(net, *inputs):
    h = np.concatenate(inputs, axis=-1)
    for i in range(0, len(net), 2):
        h = (np.maximum(h, 0) if i else h) @ net[i] + net[i + 1]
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
    {"bayesian": b, "likelihood": likelihood, "kl": kl, "min_variance": 0.3 * b, "kl_z_weight": 0.7}
    for b, likelihood, kl in itertools.product(
        (False, True), ("gaussian", "bernoulli"), ("analytic", "sampled")
    )
]


@pytest.mark.parametrize("variant", [*VARIANTS, {"n_classes": 2}, {"n_classes": 11}], ids=str)
def test_enumeration_equals_a_naive_loop(variant):
    args = problem(**variant)
    assert ref.objective(*args)["objective"] == pytest.approx(naive_objective(*args), rel=1e-12)


def test_eq_9_as_printed_is_the_two_sums_plus_the_alpha_term():
    params, data, noise, _ = problem(bayesian=False)
    terms = ref.objective(
        params, data, noise, ref.Settings(n_labeled=BL, n_unlabeled=BU, alpha=0.1 * BL)
    )
    log_q = np.log(softmax(net_of(params["q_y"], data["x_labeled"])))[range(BL), data["y_labeled"]]
    sums = terms["labeled"]["elbo"].sum() + terms["unlabeled"]["elbo"].sum()
    assert terms["objective"] == pytest.approx(sums + 0.1 * BL * log_q.mean(), rel=1e-12)


def test_minibatch_objectives_average_to_the_full_one():
    params, data, noise, s = problem(n_labeled=BL, n_unlabeled=BU)

    def on(i, j):
        batch = {k: v[j if k == "x_unlabeled" else i] for k, v in data.items()}
        z = {"z_labeled": noise["z_labeled"][:, i], "z_unlabeled": noise["z_unlabeled"][:, :, j]}
        return ref.objective(params, batch, noise | z, s)["objective"]

    batches = itertools.product([[0, 1], [2, 3], [4, 5]], [[j] for j in range(BU)])
    full = on(list(range(BL)), list(range(BU)))
    assert np.mean([on(i, j) for i, j in batches]) == pytest.approx(full, rel=1e-12)


# ---- Gradients ----


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_gradient_entry_matches_central_differences(variant):
    params, *rest = problem(**variant)
    vector = np.concatenate([a.ravel() for net in params.values() for a in net])

    def f(v):
        return ref.objective(ref.unflatten(v, params), *rest)["objective"]

    numeric = np.array([f(vector + h) - f(vector - h) for h in 1e-6 * np.eye(len(vector))]) / 2e-6
    np.testing.assert_allclose(grad(f)(vector), numeric, rtol=1e-6, atol=1e-7 * abs(numeric).max())


def test_relu_has_derivative_zero_at_zero():
    net = [np.ones((1, 1)), np.zeros(1), np.ones((1, 1)), np.zeros(1)]
    slope = grad(lambda x: anp.sum(ref.mlp(net, x)))(np.array([[-1.0], [0.0], [1.0]]))
    assert slope.ravel().tolist() == [0, 0, 1]


# ---- Closed forms ----

GRID, STEP = np.linspace(-25, 25, 100_001, retstep=True)


@pytest.mark.parametrize("mean, var", [(0, 1), (1.5, 0.6), (-2, 4)])
def test_kl_equals_its_integral(mean, var):
    q, p = normal_pdf(GRID, mean, var), normal_pdf(GRID, 0, 1)
    integral = np.sum(q * np.log(q / p)) * STEP
    assert ref.gaussian_kl(np.array([mean]), np.log([var])) == pytest.approx(integral, abs=1e-9)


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
            assert np.all(gap > 0.01) if shift else np.allclose(gap, 0, atol=1e-12)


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
    x = data["x_unlabeled"]
    outputs = ref.run_networks(params, x, ref.every_class(K), noise["z_unlabeled"], s)
    ours = ref.unlabeled_elbo(outputs, x, s)
    best = ref.unlabeled_elbo(outputs | {"q_y_logits": ours["elbo_per_class"].T}, x, s)
    np.testing.assert_allclose(best["elbo"], np.log(np.exp(ours["elbo_per_class"]).sum(axis=0)))
    assert np.all(ours["elbo"] < best["elbo"])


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
    params, *rest = problem()
    point = ref.objective({k: v for k, v in params.items() if k != "p_y_log_var"}, *rest)
    for rows in "labeled", "unlabeled":
        gaps = []
        for log_var in -5, -15, -45:
            narrow = params | {"p_y_log_var": [np.full(a.shape, log_var) for a in params["p_y"]]}
            gaps.append(abs(ref.objective(narrow, *rest)[rows]["elbo"] - point[rows]["elbo"]).max())
        assert gaps[0] > 50 * gaps[1] > 0 and gaps[2] < 1e-8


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


# ---- Samplers ----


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
    for part in (lambda n: [n["z_labeled"]], lambda n: [n["z_unlabeled"]], lambda n: n["p_y"]):
        noise = np.concatenate([a.ravel() for n in draws for a in part(n)])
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
    for i in range(3):  # given x, a label's law is the posterior mean of p(y|z,x)
        z = GRID[35_000:65_000:250, None]
        joint = np.array(
            [
                [
                    naive_likelihood(params, params["p_y"], row, k, z, s)
                    @ normal_pdf(z[:, 0], 0, 1)
                    for k in range(K)
                ]
                for row in x[500 * i : 500 * (i + 1)]
            ]
        )
        assert_mean(np.eye(K)[y[500 * i : 500 * (i + 1)]] - joint / joint.sum(1, keepdims=True), 0)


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


def exact_chain_law(params, x, steps):
    """The law of y after each step: q(y|x) times powers of the K x K transition matrix."""
    p_y = softmax(net_of(params["p_y"], GRID[::20, None], np.tile(x, (len(GRID[::20]), 1))))
    move = [normal_pdf(GRID[::20], *naive_q_z(params, x, y)) @ p_y * 20 * STEP for y in range(K)]
    start = softmax(net_of(params["q_y"], x))
    return np.array([start @ np.linalg.matrix_power(move, t + 1) for t in range(steps)])


def test_gibbs_follows_the_exact_law_of_its_label_chain():
    params, x, _ = sticky_chain()
    rng, n, steps = np.random.default_rng(0), 20_000, 4
    noise, uniforms = rng.normal(size=(1, steps, n, 1)), rng.random((1, steps, n))
    w_y = [a[None, None] for a in params["p_y"]]
    probs = ref.gibbs_predict(params, np.tile(x[0], (n, 1)), w_y, noise, uniforms)
    law = exact_chain_law(params, x[0], steps)
    assert abs(law[0] - law[-1]).max() > 0.05
    assert_mean(probs[0].swapaxes(0, 1), law)


def test_predict_proba_averages_the_chains_probabilities_in_the_users_units():
    params, x, s = sticky_chain()
    model = ref.Model(params, s, np.full(D, 5.0), np.full(D, 2.0))
    runs = [ref.predict_proba(model, 5 + 2 * x, i, chains=20, gibbs_steps=3) for i in range(100)]
    assert_mean(np.array(runs), [exact_chain_law(params, row, 3).mean(axis=0) for row in x])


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


def test_a_rows_prediction_ignores_the_other_rows():
    model = ref.train(ref.SIX_X, ref.SIX_Y, **TINY)
    x = ref.two_moons(700, 0)[0]
    np.testing.assert_allclose(
        ref.predict_proba(model, x)[::-7], ref.predict_proba(model, x[::-7]), atol=1e-12
    )
    assert ref.predict_proba(model, x[:0]).shape == (0, 2)


# ---- Training ----

MOONS = ref.two_moons(300, 0)[0]


def fit(x=ref.SIX_X, y=ref.SIX_Y, u=MOONS, **options):
    return ref.train(x, y, u, **TINY | options)


def test_adam_matches_autograds():
    def gradient(x, step):
        return np.sin(3 * x + step) * [1e-7, 1, 100]

    state = ref.AdamState(np.ones(3))
    for step in range(20):
        state = ref.adam_step(state, gradient(state.position, step), 0.05)
    expected = autograd_adam(gradient, np.ones(3), num_iters=20, step_size=0.05)
    np.testing.assert_allclose(state.position, expected, rtol=1e-10)


def test_one_seed_gives_one_result_watched_or_not():
    watched = fit(rng=3, callback=lambda model, _: ref.sample(model, 5, 0))
    assert np.array_equal(fit(rng=3).adam.position, watched.adam.position)
    assert not np.array_equal(fit(rng=4).adam.position, watched.adam.position)


def test_resumed_training_equals_uninterrupted_training():
    seen = []
    whole = fit(rng=3, warmup=0.8, callback=lambda model, _: seen.append(model))
    resumed = fit(resume=seen[4], warmup=0.8)
    assert seen[4].adam.step == 5
    assert np.array_equal(resumed.adam.position, whole.adam.position)
    with pytest.raises(ValueError, match="resume has no steps left"):
        fit(resume=whole)


def test_each_step_sees_a_fresh_batch_fresh_noise_and_the_whole_data_sets_size(monkeypatch):
    calls, objective = [], ref.objective
    monkeypatch.setattr(ref, "objective", lambda *a, **_: calls.append(a[1:]) or objective(*a))
    model = fit(steps=60, warmup=0.5, batch_size=50, n_samples=3, labeled_weight=1, alpha=0.6)
    data, noise, settings = zip(*calls, strict=True)
    rows = np.unique(np.concatenate([d["x_unlabeled"] for d in data]), axis=0)
    np.testing.assert_allclose(rows * model.scale + model.shift, np.unique(MOONS, axis=0))
    assert len({n["z_labeled"].tobytes() for n in noise}) == 60
    assert noise[0]["z_unlabeled"].shape == (3, 2, 50, 5)
    assert [s.kl_z_weight for s in settings[::15]] == [0.5, 0.75, 1, 1]
    assert settings[-1] == ref.Settings(n_labeled=6, n_unlabeled=300, alpha=0.6, min_variance=0.01)


def test_unlabeled_rows_lift_accuracy_past_what_six_labels_give():
    (x, _), (x_test, y_test) = ref.two_moons(10_000, 1), ref.two_moons(1000, 2)

    def accuracy(model):
        return np.mean(ref.predict_proba(model, x_test).argmax(axis=1) == y_test)

    assert accuracy(ref.train(ref.SIX_X, ref.SIX_Y, x, bayesian=False, steps=1200)) > 0.97
    assert accuracy(ref.train(ref.SIX_X, ref.SIX_Y, bayesian=False, steps=300)) < 0.9
    assert 0.7 < accuracy(ref.train_dnn(ref.SIX_X, ref.SIX_Y, standardize=False)) < 0.9


def test_units_do_not_change_the_model():
    def convert(x):
        return x * [1e160, 1e-6] + [0, 0.001]

    expected = ref.predict_proba(fit(), MOONS)
    converted = ref.predict_proba(fit(convert(ref.SIX_X), u=convert(MOONS)), convert(MOONS))
    np.testing.assert_allclose(converted, expected, atol=1e-6)


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, np.int16, np.float32, np.asfortranarray, np.vectorize(float, "O")],
)
def test_lists_integers_and_float32_give_the_same_model(convert):
    x, u = np.round(10 * ref.SIX_X), np.round(10 * MOONS)
    ours = fit(convert(x), convert(ref.SIX_Y), convert(u))
    np.testing.assert_allclose(ours.adam.position, fit(x, u=u).adam.position, atol=1e-9)


@pytest.mark.parametrize("u", [None, [], np.empty((0, 3)), np.c_[MOONS, np.full(300, 0.1)]])
def test_a_constant_column_and_no_unlabeled_rows_train(u):
    x = np.c_[ref.SIX_X, np.full(6, 0.1)]
    model = fit(x, u=u, bayesian=False, steps=200, hidden=(32, 32), learning_rate=0.03)
    assert model.scale[2] == 1
    assert np.array_equal(ref.predict_proba(model, x).argmax(axis=1), ref.SIX_Y)


def test_the_callers_arrays_are_never_written():
    x, y, u = ref.SIX_X.copy(), ref.SIX_Y.copy(), MOONS.copy()
    for a in x, y, u:
        a.flags.writeable = False
    for model in fit(x, y, u), ref.train_dnn(x, y, steps=2):
        np.testing.assert_allclose(ref.predict_proba(model, u).sum(axis=1), 1)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": np.where(ref.SIX_X == 1, np.nan, 0)}, "x_labeled holds NaN.*row 1"),
        ({"u": [[0, np.inf]]}, "x_unlabeled holds NaN or infinity"),
        ({"u": [[0, 1, 2]]}, "x_unlabeled has 3 columns; expected 2"),
        ({"u": [[0, 1], [2]]}, "x_unlabeled must be a table"),
        ({"u": [["a", "b"]]}, "x_unlabeled must be a table"),
        ({"u": [[1j, 0]]}, "x_unlabeled must be a table"),
        ({"x": np.zeros(6)}, r"x_labeled must be \(rows, features\)"),
        ({"x": [], "y": []}, "at least one labeled row"),
        ({"y": [0, 1]}, r"y_labeled must be \(6,\)"),
        ({"y": ref.SIX_Y - 1}, "y_labeled spans -1..0"),
        ({"y": ref.SIX_Y * 2, "n_classes": 2}, "y_labeled spans 0..2"),
        ({"y": ref.SIX_Y / 2}, "y_labeled must hold whole numbers"),
        ({"y": ref.SIX_Y * np.nan}, "y_labeled must hold whole numbers"),
        ({"y": list("aaabbb")}, "y_labeled must hold whole numbers"),
        ({"y": ref.SIX_Y * 10**9}, "classes; the limit is 1000"),
        ({"n_samples": 10**9}, "the limit is 50,000,000"),
        ({"hidden": (10**6, 10**6)}, "the limit is 50,000,000"),
        ({"hidden": (8, 0)}, r"hidden\[1\]"),
        ({"hidden": 8}, "hidden must be a sequence"),
        ({"likelihood": "bernoulli"}, r"x_labeled must lie in \[0, 1\]"),
        ({"likelihood": "poisson"}, "likelihood"),
        ({"resume": ref.train_dnn(ref.SIX_X, ref.SIX_Y, steps=1)}, "resume"),
        *[
            ({name: value}, name)
            for name, value in [
                ("steps", 0),
                ("steps", 2.5),
                ("batch_size", 0),
                ("n_latent", -1),
                ("alpha", -1),
                ("labeled_weight", np.nan),
                ("min_variance", np.inf),
                ("learning_rate", 0),
                ("warmup", 2),
            ]
        ],
    ],
)
def test_bad_input_is_refused_by_name_before_training(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**change, callback=lambda *_: pytest.fail("training began"))


def test_prediction_refuses_what_it_cannot_answer():
    model = fit()
    with pytest.raises(ValueError, match="x has 3 columns"):
        ref.predict_proba(model, [[1, 2, 3]])
    with pytest.raises(ValueError, match="x is too far.*row 300"):
        ref.predict_proba(model, [*MOONS, [1e300, -1e300]])


def test_a_misspelt_form_of_the_kl_is_not_taken_for_the_other():
    with pytest.raises(ValueError, match="kl must be"):
        ref.Settings(n_labeled=1, n_unlabeled=1, alpha=1, kl="analytical")


def test_divergence_stops_at_its_step():
    def loss(params, step):
        return anp.sum(params["w"][0] ** 2) * (np.nan if step == 3 else 1)

    with pytest.raises(FloatingPointError, match="step 4"):
        list(ref.minimize(loss, {"w": [np.ones(2)]}, steps=9, learning_rate=0.1))
    with pytest.raises(FloatingPointError, match="diverged at step 2"):
        fit(learning_rate=1e3)


def test_the_readme_example_prints_what_the_readme_shows():
    text = Path(__file__).with_name("README.md").read_text(encoding="utf-8")
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL).groups()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, {})
    assert printed.getvalue() == shown
