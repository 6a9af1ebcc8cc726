"""Every trainer uses each row as it is, or refuses a value by name."""

import numpy as np
import pytest
from helpers import MOONS, fit

import bssl_ref as ref
from bssl_kit.baselines import train_m2, train_vae
from bssl_kit.consistency import train_consistent
from bssl_kit.regression import sample_predictive, train_regression

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
SMALL = {"hidden": (4,), "steps": 1}
TRAINERS = {
    "train": lambda x: ref.train(x[:6], ref.SIX_Y, x[6:], **SMALL),
    "consistent": lambda x: train_consistent(x[:6], ref.SIX_Y, x[6:], **SMALL),
    "M2": lambda x: train_m2(x[:6], ref.SIX_Y, x[6:], **SMALL),
    "VAE": lambda x: train_vae(x, **SMALL),
    "DNN": lambda x: ref.train_dnn(x, np.arange(len(x)) % 2, **SMALL),
    "regression": lambda x: train_regression(x, np.arange(len(x)), **SMALL),
}
REAL = {
    "doses": np.resize([0, 5, 10, 500], 200),
    "prices": np.resize([9.99, 14.99, 119.99], 200),
    "a price of nines": np.resize([4.99, 9.99, 14.99, 99.99], 200),
    "volts": np.resize([110, 120, 230, 240], 200),
    "answers beside two codes": np.array([1, 2] * 90 + [98, 99] * 10),
    "nines among the others": np.arange(-99, 101),
    "a rare flag": np.arange(200) == 7,
    "amounts among zeros": np.r_[np.zeros(197), 5, 20, 3000],
    "a long tail": RNG.lognormal(0, 1.5, 200),
    "a rare class": np.r_[RNG.normal(size=197), RNG.normal(1000, 1, 3)],
}
UNUSABLE = {
    "-9999": np.r_[np.linspace(0, 2500, 190), [-9999] * 10],
    "-999": np.r_[np.linspace(0, 300, 190), -999, [-9999] * 9],
    "999.9": np.r_[np.linspace(0, 25, 190), [999.9] * 10].astype(np.float32),
    "99": np.r_[np.arange(190) % 5, [99] * 10],
    "17250": np.r_[np.linspace(1.5, 2, 190), 17250, np.full(9, 1.7)],
    "0": np.r_[np.linspace(1990, 2020, 190), 0, np.full(9, 2000)],
}


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("name", REAL)
def test_real_values_are_used_as_they_are(trainer, name):
    column = REAL[name].astype(float)
    model = TRAINERS[trainer](np.c_[MOONS[:200, 0], column])
    assert (model.shift[1], model.scale[1]) == pytest.approx((column.mean(), column.std()))


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("value", UNUSABLE)
def test_a_marker_or_a_lone_far_value_is_refused_with_its_place_and_the_ways_out(trainer, value):
    column = UNUSABLE[value][:191]
    row = 184 if trainer in ("train", "consistent", "M2") else 190  # those split off six labels
    message = f"has {value}.* in row {row}, column 1.*Correct it, drop the row, or .* logarithm"
    with pytest.raises(ValueError, match=message):
        TRAINERS[trainer](np.c_[MOONS[:191, 0], column])


@pytest.mark.parametrize("value", ["-9999", "-999", "999.9", "99"])
def test_a_marker_is_refused_in_many_rows_too(value):
    with pytest.raises(ValueError, match='marker for "missing"'):
        TRAINERS["train"](np.c_[MOONS[:200, 0], UNUSABLE[value]])


def test_a_marker_among_the_labeled_rows_is_found_by_the_unlabeled_ones():
    with pytest.raises(ValueError, match="x_labeled has -99 in row 1, column 0"):
        fit([[0, 0], [-99, 0]], [0, 1])


def test_regression_predicts_a_far_third_of_its_targets_and_refuses_a_marker_among_them():
    x = np.linspace(0, 2.99, 200)
    model = train_regression(x[:, None], np.array([9.99, 14.99, 119.99])[x.astype(int)], steps=60)
    assert np.median(sample_predictive(model, [[2.5]], 50, 0)) > 80
    with pytest.raises(ValueError, match="y_labeled has -9999 in row 190"):
        train_regression(x[:, None], UNUSABLE["-9999"], steps=1)
