"""A fitted classifier, and its file, give no training row away."""

import json
import pickle

import numpy as np
import pytest
from helpers import ROOT
from test_classifier import FRAME, MIXED, TRUTH, X, Y, pd, small

from bssl_kit import archive
from bssl_kit.classifier import BSSLClassifier, old_formats
from bssl_kit.classifier.columns import Column

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROWS = np.random.default_rng(1).normal(size=(150, 6)) + 6 * TRUTH[:, None]
NOISE = np.random.default_rng(2).normal(size=(4, 6))
TABLES = {
    "plain": ROWS,
    "a lone outlier": np.r_[ROWS[1:], 60 + NOISE[:1]],
    "a stray in every column": np.r_[ROWS[1:], 1e4 * NOISE[:1]],
    "a tiny group": np.r_[ROWS[4:], 60 + 0.001 * NOISE],
    "copies": np.tile(ROWS[:15], (10, 1)),
    "few rows": np.r_[ROWS[:11], 60 + NOISE[:1]],
}


def saved(model, folder):
    model.save(folder / "model.npz")
    return archive.read(folder / "model.npz")


def distance_to_rows(file, x):
    """From the rows of x to anything in the file that is as wide, in x's units or scaled."""
    width, shift, scale = x.shape[1], file["classifier/shift"], file["classifier/scale"]
    wide = np.vstack([a for a in file.values() if a.shape[-1:] == (width,)])
    return np.abs(np.r_[wide, shift + scale * wide][:, None] - x).max(axis=2).min()


@pytest.mark.parametrize("name", TABLES)
def test_no_row_is_in_the_file_or_in_the_fitted_model(name, tmp_path):
    x = TABLES[name]
    model = small(steps=1).fit(x, Y[: len(x)])
    file = saved(model, tmp_path)
    assert distance_to_rows(file, x) > 0.1
    in_text = numbers_in(str(file["classifier/description"]))
    assert not np.isclose(in_text[:, None], x[-1], rtol=1e-6).any()
    in_memory = pickle.dumps(model)
    assert not any(row.tobytes() in in_memory for row in x)


def with_cells(cells, among):
    column = np.resize(np.array(among, dtype=float), 150)
    column[50 : 50 + len(cells)] = cells
    return column


AMOUNTS = [73512.25, -18250.75, 40961.5, 977.125, 5210.375, 66019.0, 12.0625, 30303.5, 8118.75]


@pytest.mark.parametrize("among", [[np.nan], [0], [0, 1], [1, 2, 3, np.nan], ROWS[:, 0]], ids=len)
@pytest.mark.parametrize("n_cells", [1, 2, 3, 4, 5, 6, 9])
def test_no_rare_cell_is_in_the_file_nor_a_multiple_that_gives_it_away(among, n_cells, tmp_path):
    column = with_cells(AMOUNTS[:n_cells], among)
    file = saved(small(steps=1).fit(column[:, None], Y), tmp_path)
    arrays = [a.ravel() for key, a in file.items() if "classifier/" in key and a.dtype == float]
    stored = np.concatenate([*arrays, numbers_in(str(file["classifier/description"]))])
    stored = np.r_[stored, file["classifier/shift"] + file["classifier/scale"] * stored]
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    for count in 1, 2, 4, 5, 150:  # a mean over that many rows, of which the others are 0
        assert not np.isclose(count * stored[:, None], values[counts < 5], 1e-9, 0).any()


@pytest.mark.parametrize("among", [[np.nan], [0], [1, 2, 3]], ids=len)
def test_four_rare_cells_leave_no_trace_in_the_scaling(among, tmp_path):
    tables = [np.c_[X, with_cells(cells, among)] for cells in (AMOUNTS[:4], AMOUNTS[4:8])]
    first, second = (saved(small(steps=1).fit(x, Y), tmp_path) for x in tables)
    for key in "shift", "scale", "fill", "low", "high", "least", "most":
        np.testing.assert_array_equal(first[f"classifier/{key}"], second[f"classifier/{key}"])


def test_a_fit_to_four_rows_predicts_but_is_not_saved(tmp_path):
    model = small().fit(X[[0, 1, 3, 4]], [0, 1, 0, 1])
    assert model.predict(X[[6, 7]]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="under 5 rows"):
        model.save(tmp_path / "model.npz")


def numbers_in(description):
    numbers = []
    json.loads(description, parse_float=lambda text: numbers.append(float(text)))
    return np.array(numbers)


def test_the_one_row_in_no_group_is_not_the_tables_sum_less_the_groups(tmp_path):
    x = np.r_[ROWS[:45:3], 30 + NOISE[:1]]  # a cluster of 15, and a lone row
    file = saved(small(steps=1).fit(x, np.r_[0, 1, [-1] * 14]), tmp_path)
    shift, scale = file["classifier/shift"], file["classifier/scale"]
    (centre,) = shift + scale * file["classifier/groups/centres"]
    assert np.abs(16 * shift - 15 * centre - x[-1]).max() > 1


def test_a_value_that_few_rows_share_is_not_saved(tmp_path):
    names = [f"person {row % 75}" for row in range(150)]
    table = FRAME.assign(name=names, town=["Smallville"] * 4 + ["Bigtown"] * 146)
    with pytest.warns(UserWarning, match="column 'name' is unused"):
        model = small().fit(table, Y)
    description = str(saved(model, tmp_path)["classifier/description"])
    assert "Bigtown" in description and "person" not in description and "Small" not in description
    loaded = BSSLClassifier.load(tmp_path / "model.npz")
    assert loaded.score(table, TRUTH) > 0.97 and loaded.sample(1, 0)[0][0, 2] is None


@pytest.mark.parametrize("version, table", [(1, FRAME), (2, MIXED)])
def test_an_old_file_loses_its_rows_when_saved_again(version, table, tmp_path):
    path = ROOT / f"tests/stored/classifier_format_{version}.npz"
    old, model = archive.read(path), BSSLClassifier.load(path)
    rows = old["classifier/labeled_rows"]
    if version == 2:
        scaled = old["classifier/atlas/rows"]
        rows = np.r_[rows, old["classifier/shift"] + old["classifier/scale"] * scaled]
    file = saved(model, tmp_path)
    assert file["format"] == 4 and distance_to_rows(file, rows) > 0.01
    again = BSSLClassifier.load(tmp_path / "model.npz")
    assert np.array_equal(again.predict(table), model.predict(table))
    assert set(model.query(table, 141)) == set(range(9, 150))


def test_an_old_files_rare_categories_lose_their_names():
    model = BSSLClassifier.load(ROOT / "tests/stored/classifier_format_2.npz")
    assert model.columns_[1].categories == ("", "east", "nörth", "west")  # one row has a gap
    _, columns = old_formats.without_rows(model.predictor_, model.columns_)
    assert columns[1] == Column("category", (None, "east", "nörth", "west"))


def test_the_labeled_rows_are_still_not_asked_for(tmp_path):
    model = small(steps=1).fit(X, Y)
    assert set(model.query(X[::-1], 141)) == set(range(141))
    saved(model, tmp_path)
    loaded = BSSLClassifier.load(tmp_path / "model.npz")
    assert set(loaded.query(np.r_[X, X[:9]], 141)) == set(range(9, 150))
    assert len(set(loaded.query(X[9:], 141))) == 141  # other rows stand where the labels stood


def test_without_the_labeled_rows_in_the_pool_it_asks_where_there_are_none():
    model = small().fit(X, np.where(Y == 2, -1, Y))
    assert TRUTH[9:][model.query(pd.DataFrame(X[9:]))] == 2
