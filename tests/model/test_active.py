"""choose_rows: what it picks, what it never picks, and what it refuses."""

import tracemalloc

import numpy as np
import pytest

import bssl_ref as ref
from bssl_kit import active
from bssl_kit.active import choose_rows

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
SIZES = [200, 100, 60, 40]
CLUSTER = np.repeat(np.arange(4), SIZES)
X = 10 * np.eye(4)[CLUSTER] + RNG.normal(size=(400, 4))


def test_each_pick_is_the_one_that_a_naive_search_finds():
    points, labeled, weights = RNG.normal(size=(25, 3)), RNG.normal(size=(2, 3)), RNG.random(25)

    def cost(labels):
        return sum(
            weight * min(np.linalg.norm(point - label) for label in labels)
            for point, weight in zip(points, weights, strict=True)
        )

    expected = []
    for _ in range(6):
        expected.append(min(range(25), key=lambda i: cost([*labeled, *points[[*expected, i]]])))
    assert active.cover(points, labeled, weights, 6) == expected


def test_with_no_label_it_asks_once_in_each_cluster_and_then_where_there_is_none():
    assert sorted(CLUSTER[choose_rows(X, 4)]) == [0, 1, 2, 3]
    assert sorted(CLUSTER[choose_rows(X, 2, labeled=[0, 200])]) == [2, 3]


def test_an_outlier_is_not_worth_a_label():
    assert 400 not in choose_rows(np.r_[X, [[0, -12, 0, -12]]], 4)


@pytest.mark.parametrize("n_copies", [1, 8])  # 8 make more rows than one sample of candidates
def test_no_labeled_row_returns_nor_a_duplicate_of_one_or_of_a_pick(n_copies):
    picks = choose_rows(np.tile(X, (n_copies, 1)), 390, labeled=range(10))
    assert sorted(picks % 400) == list(range(10, 400))


def test_the_columns_units_do_not_matter():
    other_units = X * [1e-6, 1e6, -3, 1] + [0, 5e7, 100, 0]
    assert np.array_equal(choose_rows(other_units, 12), choose_rows(X, 12))


def test_rare_pixels_do_not_outweigh_the_clusters():
    """Standardised, each row's own pixel would be 20, and hide two clusters that lie 2 apart."""
    x = np.c_[np.arange(400) % 2, np.eye(400)]
    points = active.without_units(x)
    assert np.ptp(points, axis=0).max() == pytest.approx(4)
    assert sorted(choose_rows(x, 2) % 2) == [0, 1]


def test_a_model_draws_the_pick_to_where_it_is_unsure():
    x = np.r_[RNG.normal(-5, 0.1, 300), RNG.normal(5, 0.1, 100), 0][:, None]
    sure_on_the_left = {"q_y": [np.array([[0.0, 3]]), np.array([0.0, -15])]}
    settings = ref.Settings(n_labeled=1, n_unlabeled=0, alpha=1)
    model = ref.Model(sure_on_the_left, settings, np.zeros(1), np.ones(1))
    assert x[choose_rows(x, 1, labeled=[400])] < 0, "the control: the larger cluster"
    assert x[choose_rows(x, 1, labeled=[400], model=model)] > 0
    assert x[choose_rows(x, 1, labeled=[400], model=[model, model])] > 0


def test_memory_does_not_grow_with_the_square_of_the_rows():
    x = RNG.normal(size=(40_000, 3))
    tracemalloc.start()
    choose_rows(x, 2, labeled=range(5000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # all pairs would take 12,800 MB


@pytest.mark.parametrize(
    "change, message",
    [
        ({"n": 0}, "n must be an integer"),
        ({"n": 401}, "only 400 rows"),
        ({"x": np.ones((9, 2))}, "only 1 distinct unlabeled"),
        ({"x": np.where(X > 12, np.nan, X)}, "NaN"),
        ({"labeled": CLUSTER == 0}, "flatnonzero"),
        ({"labeled": [-1]}, "from 0 to 399"),
        ({"model": ref.init_model(ref.SIX_X, ref.SIX_Y, hidden=())}, "4 columns; expected 2"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        choose_rows(**{"x": X, "n": 3} | change)
