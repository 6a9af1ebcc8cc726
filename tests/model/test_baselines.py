import numpy as np
import pytest

import bssl_ref as ref
from bssl_kit.baselines import train_m2, train_vae


def test_m2_learns_to_classify_and_its_decoder_reads_the_label():
    y = np.arange(400) % 2
    x = np.random.default_rng(0).normal(size=(400, 3)) + 6 * y[:, None]
    model = train_m2(x[:4], y[:4], x[4:], hidden=(16,), n_latent=1, steps=300, learning_rate=0.02)
    assert np.mean(ref.predict_proba(model, x).argmax(axis=1) == y) > 0.98
    means = ref.mlp(model.params["p_x"], np.zeros((2, 1)), np.eye(2))[:, :3]
    np.testing.assert_allclose(model.shift + model.scale * means, [[0] * 3, [6] * 3], atol=1)


def test_a_vae_with_linear_networks_learns_a_correlated_gaussian_in_the_users_units():
    unit, covariance = np.array([1e3, 1e-3]), np.array([[1, 0.9], [0.9, 1]])
    x = np.random.default_rng(0).multivariate_normal([5, -5], covariance, 2000)
    model = train_vae(x * unit, hidden=(), n_latent=1, steps=400, learning_rate=0.05)
    drawn, classes = ref.sample(model, 20_000, 0)
    assert not classes.any()
    np.testing.assert_allclose(np.mean(drawn / unit, axis=0), [5, -5], atol=0.1)
    np.testing.assert_allclose(np.cov((drawn / unit).T), covariance, atol=0.12)

    # As a model with one class, its bound is the Gaussian's log-density: the posterior is exact.
    scaled = (x * unit - model.shift) / model.scale
    data = {"x_labeled": scaled[:1], "y_labeled": np.array([0]), "x_unlabeled": scaled}
    noise = ref.draw_noise(model.params, data, 10, np.random.default_rng(0))
    elbo = ref.objective(model.params, data, noise, model.settings)["unlabeled"]["elbo"]
    entropy = np.log(np.linalg.det(2 * np.pi * np.e * np.corrcoef(x.T))) / 2
    assert elbo.mean() == pytest.approx(-entropy, abs=0.03)
    assert np.all(ref.predict_proba(model, x[:3]) == 1)


def test_a_bernoulli_vae_draws_bits_at_their_rates():
    rates = np.array([0.1, 0.5, 0.9])
    x = np.random.default_rng(0).random((1000, 3)) < rates
    model = train_vae(x, likelihood="bernoulli", hidden=(8,), steps=200, learning_rate=0.05)
    np.testing.assert_allclose(ref.sample(model, 5000, 0)[0].mean(axis=0), rates, atol=0.06)


def test_a_models_recipe_is_the_one_that_trained_it():
    bits, options = ref.SIX_X > 0.3, {"hidden": (3,), "steps": 2, "learning_rate": 0.02}
    vae = train_vae(bits, likelihood="bernoulli", n_latent=1, **options)
    m2 = train_m2(bits, ref.SIX_Y, bits, n_latent=1, **options)
    for model in vae, m2, ref.train_dnn(bits, ref.SIX_Y, **options):
        assert options.items() <= vars(model.recipe).items() and not model.recipe.bayesian
    assert (vae.recipe.likelihood, vae.recipe.n_latent, m2.recipe.n_latent) == ("bernoulli", 1, 1)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": np.zeros((0, 2))}, "x is empty"),
        ({"x": [1, 2]}, "x must be"),
        ({"x": np.ma.masked_equal(ref.SIX_X, 1)}, "masked value, first in row 1"),
        ({"likelihood": "bernoulli"}, r"x must lie in \[0, 1\]"),
        ({"likelihood": "poisson"}, "likelihood"),
        ({"batch_size": 0}, "batch_size"),
        ({"warmup": 2}, "warmup"),
        ({"hidden": (10**6, 10**6)}, "the limit is"),
    ],
)
def test_the_vae_refuses_bad_input_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        train_vae(**{"x": ref.SIX_X} | change)


def test_a_diverging_vae_says_so():
    with pytest.raises(FloatingPointError, match="diverged"):
        train_vae(ref.SIX_X, learning_rate=1e3, steps=20)
