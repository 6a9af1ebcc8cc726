"""To the classifier, only a far, negative run of nines is missing. Every other value is data."""

import numpy as np
import pytest
from test_classifier import TRUTH, X, Y, small

NOISE = np.random.default_rng(0).normal(size=3000)


@pytest.mark.parametrize("prices", [[9.99, 14.99, 119.99], [0, 5, 500], [-9, -59, -99]])
def test_it_learns_from_one_far_value_in_three(prices, recwarn):
    x, truth = np.c_[np.array(prices)[TRUTH], NOISE[:150]], (TRUTH == 2).astype(int)
    assert small(steps=100).fit(x, np.where(np.arange(150) < 15, truth, -1)).score(x, truth) > 0.95
    assert not any("missing" in str(warning.message) for warning in recwarn)


@pytest.mark.parametrize("n_rows", [200, 3000])
def test_a_rare_class_of_large_amounts_is_found(n_rows):
    amount = np.random.default_rng(1).uniform(50, 110, n_rows)
    amount[:16] = np.tile([5000.5, 7500.2, 9000.1, 12000.7], 4)
    x, y = np.c_[amount, NOISE[:n_rows]], np.full(n_rows, -1)
    y[:4], y[20:30] = 1, 0
    found = small(steps=200).fit(x, y).predict(x)
    assert found[:16].all() and found[16:].mean() < 0.01


def test_a_marker_that_the_fit_never_saw_is_missing_too():
    model = small().fit(X, Y)
    marked, emptied = model.predict_proba([[8, -999], [8, np.nan]])
    np.testing.assert_allclose(marked, emptied)
