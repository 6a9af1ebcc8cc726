"""Tables and labels as they come."""

import datetime

import numpy as np
import pytest
from test_classifier import FRAME, MIXED, TRUTH, X, Y, first_labels, pd, small

from bssl_kit.classifier import columns
from bssl_kit.classifier.labels import encode_labels
from bssl_kit.classifier.scaling import learn_scaling


@pytest.fixture(scope="module")
def model():
    return small(steps=1).fit(X, Y)


@pytest.fixture(scope="module")
def mixed():
    return small(steps=200).fit(MIXED, Y)


@pytest.fixture
def every_category_kept(monkeypatch):
    monkeypatch.setattr(columns, "MIN_GROUP", 1)


def encoded(table, like=None):
    kinds = [columns.learn_column(c) for c in columns.split_table(table if like is None else like)]
    return columns.encode(columns.split_table(table), kinds)


def scaled(x, standardize=True):
    return learn_scaling(x, [columns.Column("number")] * x.shape[1], standardize).apply(x)


def texts(marker):
    return [marker if k < 0 else "abc"[k] for k in Y]


@pytest.mark.parametrize(
    "labels",
    [
        Y.astype(float),
        np.where(Y < 0, np.nan, Y),
        [None if k < 0 else int(k) for k in Y],
        pd.Series(Y, dtype="Int64").replace(-1, pd.NA),
        Y.astype(str),
        Y.astype("S"),
        [f"{k:e}" for k in Y],
        np.ma.masked_array(TRUTH, Y < 0),
        np.ma.masked_array(TRUTH.astype(str), Y < 0),
        np.array(texts("")),
        *map(texts, [None, np.nan, pd.NA, -1, "-1", "", " "]),
        *map(
            texts, ["?", "N/A", " n/a", "Unlabeled", "UNLABELLED", "TBD", "NA", "nan", "-", "-999"]
        ),
        Y.astype(np.uint8),
        Y.astype(np.uint16).astype(float),
        pd.Series(texts(None), dtype="category"),
        pd.Series(texts(None), dtype="string"),
    ],
)
def test_every_way_to_write_labels_means_the_same(labels, recwarn):
    classes, codes = encode_labels(labels, 150)
    assert len(classes) == 3 and np.array_equal(codes, Y) and not recwarn


@pytest.mark.parametrize(
    "x, y, message",
    [
        (FRAME.assign(day=pd.Timestamp(0)), Y, "column 'day' holds dates"),
        (np.c_[X, np.where(Y == 2, np.inf, 0)], Y, "column 2 has an infinity in row 2"),
        (X, np.where(Y < 0, -1, 0), "one class"),
        (X, np.where(TRUTH > 0, 1, -1), "-1 is ambiguous"),
        (X, np.where(TRUTH > 0, 0, -1), "-1 is ambiguous"),
        (X, np.where(Y < 0, np.nan, Y - 1), "beside empty labels, -1 is ambiguous"),
        (X, np.ma.masked_array(TRUTH - 1, Y < 0), "beside empty labels, -1 is ambiguous"),
        (X, ["-1", "0", "+1", ""] * 37 + ["", ""], "beside empty labels, -1 is ambiguous"),
        (X, Y + 1j, "Unknown label type"),
        (X, np.full(150, -1), "no labeled row"),
        (X, X[:, 0], "continuous"),
        (X, Y[:-1], "150 rows but y has 149"),
        (X, [1, "a"] * 75, "only text, or only numbers"),
        (X, texts("Unknown"), "141 of 150 rows have the label 'Unknown'"),
        (X, texts("None"), "141 of 150 rows have the label 'None'"),
        (X, texts("à faire"), "141 with the label 'à faire' lie among the others"),
        (X, Y + 1, "141 with the label '0' lie among the others"),
        (X, np.where(np.arange(150) % 5, TRUTH.astype(str), "NA"), "30 with the label 'NA' lie"),
        (pd.DataFrame({"name": [f"a{row // 2}" for row in range(150)]}), Y, "no column"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(model, x, y, message):
    before = model.predict_proba(X[:3])
    with pytest.raises(ValueError, match=message):
        model.fit(x, y)
    assert np.array_equal(model.predict_proba(X[:3]), before)


@pytest.mark.parametrize("names", [("Cat", "cat"), ("cat ", "cat"), ("1.0", "1"), ("e\u0301", "é")])
def test_spellings_of_one_name_are_one_class_under_the_commonest(names):
    y = np.array([names[1], "x", "y"], dtype=object)[TRUTH]
    y[0] = names[0]
    model = small().fit(X, np.where(Y < 0, "?", y))
    assert sorted(model.classes_) == sorted([names[1], "x", "y"]) and model.score(X[:9], y[:9]) == 1


def test_score_passes_over_markers_that_are_not_classes():
    model = small().fit(X, texts("NA"))
    assert model.score(X, texts("NA")) == model.score(X[:10], texts("NA")[:10]) == 1


@pytest.mark.filterwarnings("ignore:.*counts as a class")
@pytest.mark.parametrize("names", [("normal", "b", "c"), ("-", "+", "++"), ("none", "b", "b")])
def test_a_real_class_of_most_rows_is_no_marker(names):
    rows = np.r_[np.flatnonzero(TRUTH == 0), 1, 2, 4, 5, 7, 8, 10, 11]
    y = np.array(names)[TRUTH[rows]]
    assert small().fit(X[rows], y).score(X[rows], y) == 1


@pytest.mark.parametrize(
    "labels, message",
    [
        (["EU", "NA", ""] * 50, "50 of 150 rows have the label 'NA', which counts as a class"),
        (["-1", "a", "b", ""] * 37 + ["", ""], "37 rows have the label -1"),
        (np.arange(150) % 5 - 2, "30 rows have"),
        (["-1", "0", "+1"] * 50, "50 rows have"),
    ],
)
def test_other_doubtful_classes_draw_a_warning(labels, message):
    with pytest.warns(UserWarning, match=message):
        encode_labels(labels, 150)


@pytest.mark.parametrize("first", [1, 2**53])
@pytest.mark.parametrize("dtype", ["Int64", "UInt64", "category", object])
def test_integer_labels_beside_gaps_stay_integers(first, dtype):
    classes, codes = encode_labels(pd.Series(first + TRUTH, dtype=dtype).where(Y >= 0), 150)
    assert classes.dtype.kind in "iu" and classes.tolist() == [first, first + 1, first + 2]
    assert np.array_equal(codes, Y)


ROWS = [[1.0, "b", True], [None, "a", False], [4.0, None, True], [2.0, "b", None]]
BY_HAND = [[1, 0, 0, 1, 1], [np.nan, 0, 1, 0, 0], [4, 1, 0, 0, 1], [2, 0, 0, 1, np.nan]]


@pytest.mark.parametrize(
    "table",
    [
        ROWS,
        np.array(ROWS, dtype=object),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).convert_dtypes(),
        pd.DataFrame(ROWS).astype({1: "category", 2: "category"}),
        np.array([["1", " b", "1"], ["", "a", "0"], ["4e0", " ", "1"], ["2 ", "b ", "nan"]]),
        np.ma.masked_equal(np.array([[9 if c is None else c for c in r] for r in ROWS], object), 9),
    ],
)
def test_numbers_text_booleans_and_gaps_are_encoded_as_by_hand(table, every_category_kept):
    np.testing.assert_equal(encoded(table), np.array(BY_HAND))


def test_new_rows_are_read_as_the_fit_read_its_own(every_category_kept):
    fit = pd.DataFrame({"code": ["1", "x", "y", "é"], "n": [1, 2, 3, 10]})
    new = pd.DataFrame({"code": [1.0, "unseen", None, "e\u0301"], "n": None})
    expected = [[1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]]
    np.testing.assert_equal(encoded(new, like=fit), np.c_[expected, np.full(4, np.nan)])
    with pytest.raises(ValueError, match=r"column 'n' holds text.*'\?' in row 0"):
        encoded(new.assign(n="?"), like=fit)


def with_cell(cell):
    return [cell if row == 7 else str(row % 5) for row in range(150)]


AMBIGUOUS = {
    "question": (with_cell("?"), "'?' in row 7"),
    "excel": (with_cell("#DIV/0!"), "'#DIV/0!' in row 7"),
    "thousands": (with_cell("3,600"), "'3,600' in row 7"),
    "mostly unknown": (["?"] * 147 + ["1", "2", "3"], "'?' in row 0"),
    "decimal commas": (["1,5", "2,5"] * 75, "'1,5' in row 0"),
    "money": (["$12", "$7"] * 75, "'$12' in row 0"),
    "rupees": (["₹5", "₹12"] * 75, "'₹5' in row 0"),
    "currency": ([f"USD {row % 30}" for row in range(150)], "'USD 0' in row 0"),
    "weights": ([f"{50 + row % 30}kg" for row in range(150)], "'50kg' in row 0"),
    "iso": (["2024-01-31", "2024-02-01 10:00"] * 75, "dates, such as '2024-01-31'"),
    "european": (["31.01.2024"] * 150, "dates, such as '31.01.2024'"),
    "spelled": (["Jan 31, 2024", "1-Feb-24"] * 75, "dates, such as 'Jan 31, 2024'"),
    "objects": ([datetime.date(2024, 1, 31)] * 150, "dates, such as '2024-01-31'"),
    "periods": (pd.period_range("2024-01", periods=150, freq="M"), "dates, such as '2024-01'"),
    "names": ([f"id{row}" for row in range(150)], "150 distinct values, such as 'id0'"),
}


def test_one_message_lists_every_ambiguous_column_with_a_cell():
    table = FRAME.assign(**{name: cells for name, (cells, _) in AMBIGUOUS.items()})
    with pytest.raises(ValueError) as refusal:
        small().fit(table, Y)
    lines = str(refusal.value).splitlines()[1:]
    for line, (name, (_, cell)) in zip(lines, AMBIGUOUS.items(), strict=True):
        assert f"column {name!r}" in line and cell in line


@pytest.mark.parametrize(
    "cells",
    [
        ["1st", "2nd", "3rd"],
        ["10-19", "20-29", "30-39"],
        ["A11", "A12", "A14"],
        ["Zone 1", "Zone 2", "Zone 5"],
        ["(0,5]", "(5,10]", "(10,15]"],
        ["36 months", "60 months", "72 months"],
        ["may", "june", "july"],
        pd.Categorical(["1", "2", "3+"]),
        pd.cut([1, 5, 9], 3),
    ],
)
def test_plain_categories_are_not_taken_for_numbers_or_dates(cells, every_category_kept):
    assert encoded(pd.DataFrame({"a": cells})).sum(axis=0).tolist() == [1, 1, 1]


def test_many_numbered_names_are_categories(every_category_kept):
    assert encoded(pd.DataFrame({"a": [f"Room {n}" for n in range(100, 130)]})).shape == (30, 30)


def test_categories_that_look_alike_draw_a_warning(every_category_kept):
    with pytest.warns(UserWarning, match="'sex' has.*'Male', 'male'"):
        encoded(pd.DataFrame({"sex": ["Male", "male", "female"]}))


def test_a_category_in_another_case_is_the_fits_unless_the_fit_had_both(every_category_kept):
    new = pd.DataFrame({"a": ["Yes", "NO", "yes"]})
    fit = pd.DataFrame({"a": ["no", "yes"]})
    assert encoded(new, like=fit).tolist() == [[0, 1], [1, 0], [0, 1]]
    with pytest.warns(UserWarning, match="look alike"):
        assert encoded(new, like=new).tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1]]


def test_a_mixed_table_is_classified_even_with_unseen_categories(mixed):
    assert mixed.score(MIXED, TRUTH) > 0.97
    assert mixed.score(MIXED.assign(site="south"), TRUTH) > 0.9


def test_samples_come_back_in_the_users_columns(mixed):
    rows, classes = mixed.sample(300, 0)
    table = pd.DataFrame(rows, columns=MIXED.columns)
    assert isinstance(rows, np.ndarray) and {type(cell) for cell in table["tall"]} == {bool}
    assert set(table["grade"]) == {5, 15}
    assert np.mean(table["site"] == np.array(["east", "west", "nörth"])[classes]) > 0.8
    assert table["size"].mean() == pytest.approx(X[:, 0].mean(), abs=1)


def test_scaling_ignores_units_and_the_order_of_columns():
    x = np.random.default_rng(0).normal(size=(600, 12))
    units = np.logspace(1, 0, 12)  # falling, as the scales of principal components do
    np.testing.assert_allclose(scaled(x * units + 7), scaled(x), atol=1e-12)
    np.testing.assert_allclose(scaled(x[:, ::-1]), scaled(x)[:, ::-1], atol=1e-12)


def test_without_standardizing_the_columns_keep_their_relative_scales():
    x = X * [1, 100]
    ratio = scaled(x, standardize=False).std(axis=0) / x.std(axis=0)
    assert ratio[0] == pytest.approx(ratio[1], rel=0.01)  # the tails are drawn in a little


@pytest.mark.parametrize("n_cells", [1, 3, 30])
def test_a_marker_is_named_and_taken_for_missing(n_cells):
    table = FRAME.copy()
    table.iloc[5 : 5 + n_cells, 1] = -9999
    with pytest.warns(UserWarning, match=f"column '=A1' has {n_cells}, first -9999 in row 5"):
        model = small().fit(table, Y)
    assert model.score(FRAME, TRUTH) > 0.97
    emptied = table.replace(-9999, np.nan)
    assert np.array_equal(model.predict_proba(table), model.predict_proba(emptied))
    assert model.novelty(table).argmax() in range(5, 5 + n_cells)


@pytest.mark.parametrize("n_amounts", [1, 3, 20])
def test_a_column_of_zeros_with_a_few_amounts_leaves_the_rows_confident(n_amounts, recwarn):
    fee = np.zeros(150)
    fee[50 : 50 + n_amounts] = np.linspace(49.9, 50.2, n_amounts)
    x = np.c_[X, fee]
    assert np.median(small().fit(x, Y).predict_proba(x).max(axis=1)) > 0.8 and not recwarn


def test_a_rare_far_class_is_not_taken_for_a_sentinel(recwarn):
    is_rare = np.arange(150) % 15 == 0
    x = X + 1000 * is_rare[:, None]
    model = small().fit(x, first_labels(is_rare.astype(int), 4))
    assert model.predict_proba(x[is_rare])[:, 1].min() > 0.7
    assert not any("taken for missing" in str(warning.message) for warning in recwarn)
