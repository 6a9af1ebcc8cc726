import numpy as np

import bssl_ref as ref
from bssl_kit.baselines import train_m2


def test_m2_learns_to_classify_and_its_decoder_reads_the_label():
    y = np.arange(400) % 2
    x = np.random.default_rng(0).normal(size=(400, 3)) + 6 * y[:, None]
    model = train_m2(x[:4], y[:4], x[4:], hidden=(16,), n_latent=1, steps=300, learning_rate=0.02)
    assert np.mean(ref.predict_proba(model, x).argmax(axis=1) == y) > 0.98
    means = ref.mlp(model.params["p_x"], np.zeros((2, 1)), np.eye(2))[:, :3]
    np.testing.assert_allclose(model.shift + model.scale * means, [[0] * 3, [6] * 3], atol=1)
