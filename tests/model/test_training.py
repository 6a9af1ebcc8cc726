"""The training recipe: its defaults and schedules, resuming, recording, and memory."""

import tracemalloc
from dataclasses import replace

import autograd.numpy as anp
import numpy as np
import pytest
from helpers import MOONS, fit

import bssl_ref as ref
from bssl_kit.baselines import train_m2
from bssl_kit.consistency import train_consistent

pytestmark = pytest.mark.filterwarnings("error")


def test_the_rate_falls_linearly_to_zero():
    def slope_of_one(params, step):  # on which Adam moves by exactly its rate
        return anp.sum(params["w"][0])

    run = ref.minimize(slope_of_one, {"w": [np.zeros(1)]}, steps=4, learning_rate=0.8)
    path = [params["w"][0].item() for params, _, _ in run]
    np.testing.assert_allclose(-np.diff([0, *path]), [0.8, 0.6, 0.4, 0.2], rtol=1e-6)


def test_train_starts_at_its_rate_and_ends_near_zero():
    seen = [ref.init_model(ref.SIX_X, ref.SIX_Y, MOONS, hidden=(8,))]
    fit(steps=50, callback=lambda model, _: seen.append(model))
    moves = np.abs(np.diff([ref.as_vector(model.params) for model in seen], axis=0)).max(axis=1)
    assert moves[0] == pytest.approx(0.003, rel=1e-4)
    assert moves[-1] < 0.003 / 10


@pytest.mark.parametrize(
    "bayesian, expected", [(True, [3 / 6, 4 / 6, 5 / 6, 1, 1]), (False, [1, 1, 1, 1, 1])]
)
def test_by_default_only_sslapd_warms_up_its_kl(bayesian, expected):
    weights = []

    def record(terms):
        row = terms["labeled"]
        weights.append((row["log_p_x"] + row["log_p_y"] - row["elbo"])[0, 0] / row["kl_z"][0])

    fit(steps=20, bayesian=bayesian, record=record)
    assert weights[:5] == pytest.approx(expected)


@pytest.mark.parametrize(
    "n_labeled, n_unlabeled, labeled_weight, alpha",
    [(8, 300, 250, 20_000), (8, 40_000, 1000, 80_000), (5000, 300, 1, 50_000)],
)
def test_the_default_weights_are_the_documented_ones(n_labeled, n_unlabeled, labeled_weight, alpha):
    settings = fit(*ref.two_moons(n_labeled, 0), ref.two_moons(n_unlabeled, 1)[0], steps=1).settings
    assert (settings.labeled_weight, settings.alpha) == (labeled_weight, alpha)


def test_recorded_terms_are_plain_arrays_that_add_up_to_the_loss():
    history, losses = [], []
    fit(labeled_weight=2, alpha=3, record=history.append, callback=lambda _, v: losses.append(v))
    assert len(history) == 12 and type(history[0]["unlabeled"]["entropy"]) is np.ndarray
    for terms, loss in zip(history, losses, strict=True):
        bounds = 2 * terms["labeled"]["elbo"].sum() + 300 * terms["unlabeled"]["elbo"].mean()
        log_q_y = terms["labeled"]["log_q_y"]  # of rows in an unknown order, so only bracketed
        alpha_term = -loss - bounds + terms["weight_kl"]
        assert 3 * log_q_y.min(axis=1).mean() < alpha_term < 3 * log_q_y.max(axis=1).mean()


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


def test_one_seed_gives_one_result_watched_or_not():
    watched = fit(rng=3, callback=lambda model, _: ref.sample(model, 5, 0), record=len)
    assert np.array_equal(fit(rng=3).adam.position, watched.adam.position)
    assert not np.array_equal(fit(rng=4).adam.position, watched.adam.position)


@pytest.fixture
def snapshots():
    seen = []
    fit(rng=3, warmup=0.8, callback=lambda model, _: seen.append(model))
    return seen


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


def test_resumed_training_equals_uninterrupted_training(snapshots):
    early, whole = snapshots[4], snapshots[-1]
    frozen = {name: list(map(read_only, net)) for name, net in reversed(early.params.items())}
    adam = ref.AdamState(*map(read_only, early.adam[:3]), step=5)
    untrained = ref.init_model(ref.SIX_X, ref.SIX_Y, MOONS, hidden=(8,), rng=3)
    for start in early, replace(early, params=frozen, adam=adam), untrained:
        assert np.array_equal(fit(resume=start, warmup=0.8).adam.position, whole.adam.position)
    with pytest.raises(ValueError, match="resume has no steps left"):
        fit(resume=whole)


def test_resuming_keeps_each_option_that_is_not_restated():
    def doubled(params, data, noise, settings, rng, progress):
        return {"objective": 2 * ref.objective(params, data, noise, settings)["objective"]}

    seen = []
    options = {"alpha": 0.6, "labeled_weight": 1, "min_variance": 0, "bayesian": False}
    options |= {"learning_rate": 0.02, "batch_size": 9, "n_samples": 2, "warmup": 0.9}
    whole = fit(**options, n_latent=2, objective=doubled, callback=lambda m, _: seen.append(m))
    resumed = ref.train(ref.SIX_X, ref.SIX_Y, MOONS, resume=seen[3])
    assert np.array_equal(resumed.adam.position, whole.adam.position)
    assert fit(resume=seen[3], alpha=5).settings == replace(whole.settings, alpha=5)


def test_terms_in_any_container_are_recorded_as_plain_arrays():
    def with_containers(params, data, noise, settings, rng, progress):
        terms = ref.objective(params, data, noise, settings)
        elbo = terms["labeled"]["elbo"]
        return terms | {"pair": (elbo, [elbo]), "named": ref.AdamState(elbo)}

    history = []
    fit(steps=1, objective=with_containers, record=history.append)
    (first, (second,)), third = history[0]["pair"], history[0]["named"].position
    assert type(first) is type(second) is type(third) is np.ndarray


def test_resuming_starts_from_edited_parameters(snapshots):
    model = snapshots[-2]
    edited = model.params | {"q_y": [*model.params["q_y"][:-1], np.array([7.0, -7.0])]}
    bias = fit(resume=replace(model, params=edited)).params["q_y"][-1]
    np.testing.assert_allclose(bias, [7, -7], atol=0.01)


def test_the_sampled_kl_is_trained_on_and_survives_resuming():
    seen, history = [], []
    whole = fit(kl="sampled", callback=lambda model, _: seen.append(model), record=history.append)
    row = history[0]["labeled"]
    noise = (row["z"][0] - row["q_z_mean"]) / np.exp(row["q_z_log_var"] / 2)
    log_q_less_log_p = np.sum(row["z"][0] ** 2 - noise**2 - row["q_z_log_var"], axis=1) / 2
    np.testing.assert_allclose(row["kl_z"], log_q_less_log_p)
    assert np.array_equal(fit(resume=seen[4]).adam.position, whole.adam.position)
    assert fit(resume=seen[4], kl="analytic").settings.kl == "analytic"


def test_an_objective_of_ones_own_is_maximised_with_fresh_noise_and_can_be_resumed():
    calls, seen = [], []

    def pull_a_bias_to_one(params, data, noise, settings, rng, progress):
        target = 1 + 0.01 * rng.standard_normal()
        calls.append((progress, target))
        return {"objective": -anp.sum((params["q_y"][-1] - target) ** 2)}

    options = {"objective": pull_a_bias_to_one, "steps": 100, "learning_rate": 0.1}
    whole = fit(**options, callback=lambda model, _: seen.append(model))
    np.testing.assert_allclose(whole.params["q_y"][-1], 1, atol=0.02)
    progress, targets = zip(*calls, strict=True)
    assert progress == pytest.approx(np.arange(100) / 100) and len(set(targets)) == 100
    assert np.array_equal(fit(**options, resume=seen[49]).adam.position, whole.adam.position)


def test_the_papers_objective_passed_as_ones_own_gives_the_same_model():
    own = fit(objective=lambda *args: ref.objective(*args[:4]))
    assert np.array_equal(own.adam.position, fit().adam.position)


@pytest.mark.parametrize("trainer", [ref.train, ref.init_model, train_consistent, train_m2])
@pytest.mark.parametrize("typo, meant", [("lr_rate", "learning_rate"), ("step", "steps")])
def test_a_mistyped_option_is_told_the_nearest_real_one(trainer, typo, meant):
    with pytest.raises(TypeError, match=f"{typo}; the nearest is {meant}"):
        trainer(ref.SIX_X, ref.SIX_Y, MOONS, **{typo: 1})


def test_help_shows_every_option_with_its_default():
    for name, default in vars(ref.Recipe()).items():
        assert f"{name}={default!r}  " in ref.train.__doc__


def test_the_term_is_added_on_one_path(monkeypatch):
    calls = []
    for name in "check_values", "init_params", "build_model", "descend":
        real = getattr(ref, name)
        monkeypatch.setattr(ref, name, lambda *a, f=real, **k: calls.append(f) or f(*a, **k))
    train_consistent(ref.SIX_X, ref.SIX_Y, MOONS, hidden=(8,), steps=1)
    assert len(calls) == len(set(calls)) == 4


def test_divergence_stops_at_its_step():
    def loss(params, step):
        return anp.sum(params["w"][0] ** 2) * (np.nan if step == 3 else 1)

    with pytest.raises(FloatingPointError, match="step 4"):
        list(ref.minimize(loss, {"w": [np.ones(2)]}, steps=9, learning_rate=0.1))
    with pytest.raises(FloatingPointError, match="diverged at step 2"):
        fit(learning_rate=1e3)


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_prediction_holds_few_draws_of_the_weights_at_once():
    model = ref.init_model(np.eye(2, 3000), [0, 1], hidden=(32,))
    one_draw = sum(a.nbytes for a in model.params["p_y"])
    assert peak_bytes(lambda: ref.predict_proba(model, np.ones((1, 3000)))) < 8 * one_draw


def test_sampling_needs_little_more_memory_than_its_result():
    model, n = ref.init_model(ref.SIX_X, ref.SIX_Y, hidden=(16,)), 200_000
    result = n * 3 * 8  # two features and a label
    assert peak_bytes(lambda: ref.sample(model, n, 0)) < 1.5 * result
