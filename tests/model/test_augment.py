"""`augment=`, and the distortions that supply it for images."""

import numpy as np
import pytest
from helpers import MOONS

import bssl_ref as ref
from bssl_kit import images
from bssl_kit.archive import load_model, save_model
from bssl_kit.consistency import train_consistent
from bssl_kit.demos.tour import load_digits
from bssl_kit.images import distortion

pytestmark = pytest.mark.filterwarnings("error")

SIX = ref.SIX_X, ref.SIX_Y
TINY = {"hidden": (8,), "steps": 4}


def jitter(x, rng):
    return x + 0.1 * rng.standard_normal(x.shape)


def weights(model):
    return ref.as_vector(model.params).tolist()


def test_a_known_invariance_overrules_the_clusters():
    """The wider gap is in column 0, and so are the labels' differences. The class is column 1."""
    rng = np.random.default_rng(0)
    x = rng.choice([-1.0, 1], (600, 2)) + rng.normal(0, [0.02, 0.3], (600, 2))
    y, labeled = x[:, 1] > 0, [[-1, -0.6], [1, 0.6]]

    def mirror(x, rng):
        return x * np.c_[rng.choice([-1, 1], len(x)), np.ones(len(x))]

    def accuracy(**augment):
        options = {"hidden": (16,), "steps": 200, "learning_rate": 0.02}
        model = train_consistent(labeled, [0, 1], x, **options, **augment)
        return np.mean(ref.predict_proba(model, x, chains=2).argmax(axis=1) == y)

    assert accuracy(augment=mirror) > 0.97
    assert accuracy() < 0.8, "the control"


def test_the_function_gets_the_users_own_counts_exactly():
    counts, seen = np.random.default_rng(0).poisson([0.3, 7, 900], (200, 3)), []

    def resample(x, rng):
        seen.append(x)
        return rng.poisson(x)

    train_consistent(counts[:2], [0, 1], counts, augment=resample, **TINY)
    assert set(map(tuple, np.concatenate(seen))) == set(map(tuple, counts))


def test_writing_to_its_argument_harms_nothing():
    def in_place(x, rng):
        x += 0.1 * rng.standard_normal(x.shape)
        return x

    rows = MOONS.copy()
    found = train_consistent(*SIX, rows, augment=in_place, **TINY)
    assert weights(found) == weights(train_consistent(*SIX, MOONS, augment=jitter, **TINY))
    assert np.array_equal(rows, MOONS)


@pytest.mark.parametrize(
    "augment, message",
    [
        (lambda x, rng: x[:1], r"augment returned is \(1, 2\), and not"),
        (lambda x, rng: x[:, 0], "augment returned must be"),
        (lambda x, rng: None, "augment returned must be"),
        (lambda x, rng: np.where(x > 0, np.nan, x), "augment returned holds NaN"),
        (lambda x, rng: x + 0.5, r"augment returned must lie in \[0, 1\]"),
        ("shift", "augment must be a function"),
        (distortion(3, 3), "images of 3 by 3"),
    ],
)
def test_a_bad_function_is_refused_by_name(augment, message):
    rows = SIX[0] > 0.3, SIX[1], MOONS > 0.3
    with pytest.raises(ValueError, match=message):
        train_consistent(*rows, augment=augment, likelihood="bernoulli", **TINY)


def test_ink_on_a_pixel_that_seldom_has_any_does_not_blow_up_a_gaussian_model():
    x, y = load_digits()
    x, distort = 255 * x[:500], distortion(8, 8)
    model = train_consistent(x[:10], y[:10], x, augment=distort, **TINY)
    moves = distort(x, np.random.default_rng(1)) - x
    assert np.max(np.abs(moves) / ref.standardization(x)[1]) > 100, "the control"
    assert np.max(np.abs(moves) / model.scale) < 6


def test_resuming_keeps_the_function_or_asks_for_it_again(tmp_path):
    seen = []
    whole = train_consistent(
        *SIX, MOONS, augment=jitter, callback=lambda model, _: seen.append(model), **TINY
    )
    assert weights(train_consistent(*SIX, MOONS, resume=seen[1])) == weights(whole)
    assert weights(train_consistent(*SIX, MOONS, resume=seen[1], augment=None)) != weights(whole)

    save_model(tmp_path / "model.npz", seen[1])
    loaded = load_model(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="your own augment: pass it again"):
        train_consistent(*SIX, MOONS, resume=loaded)
    assert weights(train_consistent(*SIX, MOONS, resume=loaded, augment=jitter)) == weights(whole)


def test_with_no_randomness_a_distortion_leaves_an_oblong_image_as_it_was(monkeypatch):
    for name in "LINEAR_STD", "SHIFT_STD", "BUMP_STD":
        monkeypatch.setattr(images, name, 0)
    x = np.arange(24.0).reshape(2, 12)
    assert np.array_equal(distortion(3, 4)(x, np.random.default_rng(0)), x)


def test_a_dot_at_the_centre_moves_as_far_as_the_shift_and_the_bumps_say():
    """In pixels, the shift's deviation is 1. The bumps' is 1.2; they are 5 wide and 7 apart."""
    image = np.zeros((28, 28))
    image[12:16, 12:16] = 1
    moved = distortion(28, 28)(np.tile(image.ravel(), (2000, 1)), np.random.default_rng(0))
    ink_by_line = moved.reshape(-1, 28, 28).sum(axis=2)
    centres = ink_by_line @ np.arange(28) / ink_by_line.sum(axis=1)
    bumps_squared = (1 + 2 * np.exp(-(7**2) / 5**2)) ** 2
    assert set(moved.ravel()) == {0, 1} and centres.mean() == pytest.approx(13.5, abs=0.15)
    assert centres.std() == pytest.approx(np.sqrt(1 + 1.2**2 * bumps_squared), rel=0.1)
