"""The benchmarks' compiled training takes the steps that `train` takes."""

import numpy as np
from helpers import MOONS, ROOT, fit, needs

import bssl_ref as ref
from bssl_kit.consistency import train_consistent


def test_compiled_training_follows_train_to_float32s_precision(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with needs("compiled").compiled():
        found = fit(steps=30)
    np.testing.assert_allclose(
        ref.as_vector(found.params), ref.as_vector(fit(steps=30).params), atol=1e-4
    )
    assert found.adam is None, "autograd's descend ran, so the swap took no effect"


def test_the_term_and_the_users_augment_are_compiled_too(monkeypatch):
    def fit_with(augment):
        options = {"hidden": (), "steps": 2, "augment": augment}
        return train_consistent(ref.SIX_X, ref.SIX_Y, MOONS, **options)

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    with needs("compiled").compiled():
        kept, shrunk = fit_with(lambda x, rng: x), fit_with(lambda x, rng: x / 2)
    assert kept.adam is None
    assert not np.array_equal(kept.params["q_y"][0], shrunk.params["q_y"][0])
