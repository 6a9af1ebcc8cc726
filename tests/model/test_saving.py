"""save_model and load_model: every kind of model comes back whole, and damage is named."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import MOONS, ROOT, fit

import bssl_ref as ref
from bssl_kit import archive
from bssl_kit.archive import load_model, save_model
from bssl_kit.baselines import train_m2, train_vae
from bssl_kit.consistency import train_consistent

SIX = ref.SIX_X, ref.SIX_Y
SMALL = {"hidden": (8,), "steps": 5}
MODELS = {
    "SSLAPD": fit,
    "SSLPE": lambda: fit(bayesian=False, hidden=(), kl="sampled", alpha=3),
    "Bernoulli": lambda: fit(SIX[0] > 0.3, u=MOONS > 0.3, likelihood="bernoulli"),
    "untrained": lambda: ref.init_model(*SIX, hidden=[np.int8(4)]),
    "consistent": lambda: train_consistent(*SIX, MOONS, **SMALL),
    "M2": lambda: train_m2(*SIX, MOONS, **SMALL),
    "VAE": lambda: train_vae(MOONS, **SMALL),
    "DNN": lambda: ref.train_dnn(*SIX, **SMALL),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_predicts_bit_for_bit_the_same(name, path):
    model = MODELS[name]()
    save_model(path, model)
    loaded = load_model(path)
    assert np.array_equal(ref.predict_proba(loaded, MOONS), ref.predict_proba(model, MOONS))
    assert loaded.settings == model.settings


def test_training_resumes_from_a_file_as_if_uninterrupted(path):
    seen = []
    whole = fit(learning_rate=0.02, batch_size=7, callback=lambda model, _: seen.append(model))
    save_model(path, seen[4])
    resumed = ref.train(*SIX, MOONS, resume=load_model(path))
    assert np.array_equal(resumed.adam.position, whole.adam.position)


def test_an_objective_that_no_file_can_hold_is_not_swapped_for_the_papers(path):
    save_model(path, MODELS["consistent"]())
    with pytest.raises(ValueError, match="pass it again"):
        ref.train(*SIX, MOONS, resume=load_model(path), steps=6)
    assert train_consistent(*SIX, MOONS, resume=load_model(path), steps=6).adam.step == 6


def test_the_file_holds_no_value_of_any_row(path):
    model = MODELS["consistent"]()
    save_model(path, model)
    numbers = np.concatenate([a.ravel() for a in archive.read(path).values() if a.dtype == float])
    assert not np.isin(np.r_[MOONS, (MOONS - model.shift) / model.scale], numbers).any()


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError("No space left on device")

    save_model(path, fit())
    before = path.read_bytes()
    with pytest.raises(ValueError, match="not finite"):
        save_model(path, replace(fit(), shift=np.array([0, np.nan])))
    monkeypatch.setattr(np.lib.format, "write_array", disk_full)
    with pytest.raises(OSError, match="No space"):
        save_model(path, fit(rng=1))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"scale": None}, "lacks 'scale'"),
        ({"param/q_z/1/b": None}, "lacks 'param/q_z/1/b'"),
        ({"param/q_z/1/b": None, "param/q_z/1/w": None}, "damaged: .*(outputs|do not fit)"),
        ({"param/p_y/0/w": np.zeros((3, 3))}, "p_y's layers do not fit"),
        ({"param/q_y/0/b": np.full(8, np.inf)}, "not finite"),
        ({"scale": np.zeros(2)}, "not positive"),
        ({"strays": [[5, 1, 1]]}, "no column 5"),
        ({"setting/likelihood": "poisson"}, "gaussian or bernoulli"),
        ({"format": 5}, "upgrade"),
        ({"model": "sslapd", "format": 1}, "not a file that save_model wrote"),
        ({"model": "classifier"}, "BSSLClassifier.load"),
    ],
)
def test_damage_is_named(change, message, path):
    save_model(path, fit())
    arrays = archive.read(path) | change
    np.savez(path, **{key: a for key, a in arrays.items() if a is not None})
    with pytest.raises(ValueError, match=message):
        load_model(path)


def test_no_key_can_be_lost_and_change_a_prediction_in_silence(path):
    model = fit()
    save_model(path, model)
    arrays = archive.read(path)
    for lost in [*arrays, "param/p_y_log_var", "param/p_y"]:
        np.savez(path, **{key: a for key, a in arrays.items() if not key.startswith(lost)})
        try:
            loaded = load_model(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert np.array_equal(*(ref.predict_proba(m, MOONS[:3]) for m in (loaded, model))), lost


def test_a_truncated_file_is_named(path):
    save_model(path, fit())
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_model(path)


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_model_predicts_as_it_did(version):
    model = load_model(ROOT / f"tests/stored/model_format_{version}.npz")
    expected = archive.read(ROOT / f"tests/stored/model_format_{version}_predictions.npz")
    np.testing.assert_allclose(ref.predict_proba(model, expected["x"]), expected["probs"])


def test_a_model_that_was_saved_with_strays_predicts_as_it_did_even_when_saved_again(path):
    stored = load_model(ROOT / "tests/stored/model_format_3_strays.npz")
    expected = archive.read(ROOT / "tests/stored/model_format_3_strays_predictions.npz")
    save_model(path, stored)
    for model in stored, load_model(path):
        np.testing.assert_allclose(ref.predict_proba(model, expected["x"]), expected["probs"])
        np.testing.assert_allclose(ref.uncertainty(model, expected["x"]).total, expected["total"])
    assert ref.train(*SIX, MOONS, resume=stored, steps=201).adam.step == 201
