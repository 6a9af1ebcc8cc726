"""The estimator's interface and its files. The other classifier tests share this data."""

import re
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from helpers import ROOT, needs

sklearn = needs("sklearn", "classifier")
pd = needs("pandas", "dev")

from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils import get_tags  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

from bssl_kit import archive  # noqa: E402
from bssl_kit.classifier import BSSLClassifier, pseudo_labels  # noqa: E402

# Three far-apart blobs, with three labels each.
TRUTH = np.arange(150) % 3
X = np.random.default_rng(0).normal(size=(150, 2)) + np.array([[0, 0], [8, 0], [0, 8]])[TRUTH]
Y = np.where(np.arange(150) < 9, TRUTH, -1)
FRAME, NAMES = pd.DataFrame(X, columns=["größe", "=A1"]), np.array(["007", "nan", "é,\n"], object)

# The same rows with every kind of column, and gaps.
MIXED = pd.DataFrame(
    {
        "size": np.where(np.arange(150) == 20, np.nan, X[:, 0]),
        "site": np.where(np.arange(150) == 40, None, np.array(["east", "west", "nörth"])[TRUTH]),
        "weight": X[:, 1],
        "tall": X[:, 1] > 4,
        "grade": pd.Categorical(10 * (TRUTH == 1) + 5),
    }
)


def small(**options):
    defaults = {"hidden": (16,), "steps": 40, "learning_rate": 0.03, "random_state": 0}
    return BSSLClassifier(**defaults | options)


def first_labels(truth, per_class):
    """truth with all but the first few labels of each class hidden."""
    y = np.full(len(truth), -1)
    for k in np.unique(truth):
        y[np.flatnonzero(truth == k)[:per_class]] = k
    return y


@pytest.fixture(scope="module")
def fitted():
    return small(steps=200, learning_rate=0.01).fit(FRAME, np.where(Y < 0, None, NAMES[Y]))


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_estimator_checks_pass(monkeypatch):
    monkeypatch.setattr(pseudo_labels, "TREES", 3)  # the checks fit over a hundred times
    reason = "it uses -1 as a class; scikit-learn exempts its semi-supervised estimators by name"
    estimator = small(hidden=(), steps=12, batch_size=64, learning_rate=0.3)
    assert get_tags(estimator).input_tags.categorical
    check_estimator(estimator, expected_failed_checks={"check_classifiers_classes": reason})


def test_it_works_in_a_pipeline_under_a_parallel_search():
    pipeline = make_pipeline(StandardScaler(), small())
    search = GridSearchCV(pipeline, {"bsslclassifier__n_latent": [1, 2]}, cv=2, n_jobs=2)
    assert search.fit(X, np.where(np.arange(150) < 18, TRUTH, -1)).best_score_ == 1


def test_the_papers_objective_is_one_argument_away(monkeypatch):
    monkeypatch.setattr("bssl_kit.classifier.pseudo_labels.blend", None)
    assert small(additions=False, steps=100).fit(X, Y).score(X, TRUTH) > 0.9


def test_changed_columns_are_named(fitted):
    with pytest.raises(ValueError, match="größe"):
        fitted.predict(FRAME.rename(columns={"größe": "size"}))


@pytest.mark.parametrize(
    "names",
    [[2019, 2020], [0, 1], [0.5, 1.5], [("a", 1), ("a", 2)], pd.date_range("2020", periods=2)],
    ids=lambda names: str(names[0]),
)
def test_reordered_columns_are_refused_whatever_their_names(names, tmp_path):
    table = pd.DataFrame(X, columns=names)
    model = small(steps=1, warm_start=True).fit(table, Y)
    model.save(tmp_path / "model.npz")
    loaded = BSSLClassifier.load(tmp_path / "model.npz")
    for use in model.predict, loaded.novelty, lambda swapped: model.fit(swapped, Y):
        with pytest.raises(ValueError, match="the fit's order"):
            use(table.iloc[:, ::-1])
    with pytest.warns(UserWarning, match="column 7 where the fit had"):
        renamed = loaded.predict_proba(table.set_axis([7, 8], axis=1))
    assert np.array_equal(renamed, model.predict_proba(X))


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("n_roundings", [1, 2])
def test_a_constant_column_of_large_values_does_no_harm(n_roundings, standardize):
    nanoseconds = 1_700_000_000_123_456_789.0
    x = np.c_[X, nanoseconds + np.spacing(nanoseconds) * (np.arange(150) % n_roundings)]
    assert small(standardize=standardize).fit(x, Y).score(x, TRUTH) > 0.95


def test_a_harmless_underflow_stops_nothing(tmp_path):
    with np.errstate(all="raise"):
        model = small(learning_rate=0.3, class_prior=[1 / 3] * 3).fit(X, Y)
        model.save(tmp_path / "model.npz")
        model = BSSLClassifier.load(tmp_path / "model.npz")
        for method in model.predict, model.uncertainty, model.novelty, model.query:
            method(np.r_[X, [[1e-200, 1e200]]])
        model.sample(5, 0)
        assert model.score(X, TRUTH) > 0.9


@pytest.mark.parametrize("additions", [True, False])
def test_small_numpy_integers_mean_what_pythons_do(additions):
    def outputs(kind):
        sizes = {"steps": kind(3), "batch_size": kind(100), "n_latent": kind(100)}
        model = small(additions=additions, hidden=(kind(100),), **sizes).fit(X, Y)
        return model.predict_proba(X[:3]), model.query(X, kind(100)), model.sample(kind(100), 0)

    np.testing.assert_equal(outputs(np.int8), outputs(int))


def test_units_and_constant_or_repeated_columns_and_rows_do_no_harm():
    x = np.repeat(np.c_[X * [1e9, 1e-9], X[:, 0], np.full(150, 0.1)], 20, axis=0)
    assert small().fit(x, np.repeat(Y, 20)).score(x[::20], TRUTH) > 0.97


def test_uncertainty_adds_up_and_the_models_part_grows_far_away(fitted):
    probs, near = fitted.predict_proba(FRAME), fitted.uncertainty(FRAME)
    np.testing.assert_allclose(near.model + near.data, -np.sum(probs * np.log(probs), axis=1))
    angle = np.linspace(0, 6.28, 100)
    far = pd.DataFrame(60 * np.c_[np.cos(angle), np.sin(angle)], columns=FRAME.columns)
    assert fitted.uncertainty(far).model.mean() > 3 * near.model.mean() > 0


def test_a_rows_prediction_ignores_the_other_rows(fitted):
    probs = fitted.predict_proba(FRAME)
    np.testing.assert_allclose(fitted.predict_proba(FRAME[::-7]), probs[::-7], atol=1e-12)


def test_samples_are_in_the_users_units(fitted):
    x, labels = fitted.sample(3000, 0)
    np.testing.assert_allclose(
        [x.mean(axis=0), x.std(axis=0)], [X.mean(axis=0), X.std(axis=0)], 0.2
    )
    assert set(labels) == set(NAMES)


def test_warm_start_carries_on_unless_the_classes_change():
    model = small(warm_start=True).fit(X, np.where(Y == 2, -1, Y))
    assert model.fit(X, Y).score(X, TRUTH) > 0.97
    assert model.set_params(steps=1, learning_rate=1e-6).fit(X, TRUTH).score(X, TRUTH) > 0.97
    assert model.set_params(warm_start=False).fit(X, TRUTH).score(X, TRUTH) < 0.9


def test_verbose_shows_a_progress_bar(capsys):
    small(steps=5, verbose=True).fit(X, Y)
    assert "5/5" in capsys.readouterr().err


def test_save_and_load_restore_predictions_names_and_queries(fitted, tmp_path):
    fitted.save(tmp_path / "model.npz")
    loaded = BSSLClassifier.load(tmp_path / "model.npz")
    assert loaded.get_params() == fitted.get_params()
    assert list(loaded.classes_) == list(NAMES) and list(loaded.feature_names_in_) == list(FRAME)
    for method in "predict_proba", "predict", "query":
        assert np.array_equal(getattr(loaded, method)(FRAME), getattr(fitted, method)(FRAME))
    arrays = archive.read(tmp_path / "model.npz")
    archive.write(tmp_path / "model.npz", {k: a for k, a in arrays.items() if "p_y/1" not in k})
    with pytest.raises(ValueError, match="damaged"):
        BSSLClassifier.load(tmp_path / "model.npz")
    archive.write(tmp_path / "model.npz", arrays | {"param/p_y/1/b": np.full(3, np.nan)})
    with pytest.raises(ValueError, match="damaged.*not finite"):
        BSSLClassifier.load(tmp_path / "model.npz")


def test_a_model_saved_in_format_1_still_predicts_as_it_did():
    model = BSSLClassifier.load(ROOT / "tests/stored/classifier_format_1.npz")
    expected = archive.read(ROOT / "tests/stored/classifier_format_1_predictions.npz")["probs"]
    np.testing.assert_allclose(model.predict_proba(FRAME), expected, atol=1e-9)
    assert np.mean(model.classes_[TRUTH] == model.predict(FRAME)) > 0.97


def test_format_1_says_to_refit():
    model = BSSLClassifier.load(ROOT / "tests/stored/classifier_format_1.npz")
    for method in model.diagnose, lambda: model.novelty(FRAME):
        with pytest.raises(ValueError, match="refit"):
            method()
    assert model.predict_proba(FRAME[:1] * 1e307) == pytest.approx(1 / 3)
    assert model.set_params(warm_start=True, steps=2).fit(FRAME, Y).diagnose().trust > 0.5


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_model_saved_in_a_later_format_still_predicts_as_it_did(version):
    model = BSSLClassifier.load(ROOT / f"tests/stored/classifier_format_{version}.npz")
    expected = archive.read(ROOT / f"tests/stored/classifier_format_{version}_predictions.npz")
    table = pd.concat([MIXED, MIXED[:2].assign(weight=40.0, site="south")])
    if version >= 3:  # these take it for missing
        table = pd.concat([table, MIXED[:2].assign(weight=-9999.0)])
    np.testing.assert_allclose(model.predict_proba(table), expected["probs"], atol=1e-9)
    np.testing.assert_allclose(model.novelty(table), expected["novelty"], atol=1e-6)
    assert model.score(MIXED, NAMES[TRUTH]) > 0.97


def test_a_model_saved_with_strays_predicts_as_it_did_even_when_saved_again(tmp_path):
    model = BSSLClassifier.load(ROOT / "tests/stored/classifier_format_3_strays.npz")
    expected = archive.read(ROOT / "tests/stored/classifier_format_3_strays_predictions.npz")
    model.save(tmp_path / "model.npz")
    for loaded in model, BSSLClassifier.load(tmp_path / "model.npz"):
        np.testing.assert_allclose(
            loaded.predict_proba(expected["x"]), expected["probs"], atol=1e-9
        )
        np.testing.assert_allclose(loaded.novelty(expected["x"]), expected["novelty"], atol=1e-6)


def test_the_manuals_examples_run(monkeypatch):
    monkeypatch.setattr("bssl_kit.classifier.BSSLClassifier", small)
    manual, names = (ROOT / "docs/classifier.md").read_text(encoding="utf-8"), {"X": X, "y": Y}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["accuracies"].tolist() == [1, 1, 1] and names["to_label"].min() >= 9


def test_another_random_stream_would_move_a_saved_models_predictions_little(fitted):
    reseeded = replace(fitted.predictor_, model=replace(fitted.model_, seed=1))
    assert 0 < np.abs(reseeded.probabilities(X) - fitted.predict_proba(FRAME)).mean() < 0.01


def test_a_model_that_would_not_load_leaves_the_old_file(fitted, tmp_path):
    fitted.save(tmp_path / "model.npz")
    model = small(steps=1).fit(X, np.where(Y < 0, None, Y * Fraction(1)))
    with pytest.raises(ValueError, match="Fraction.*cannot be saved"):
        model.save(tmp_path / "model.npz")
    model.fit(X, Y).model_.params["p_x"][0][0, 0] = np.nan
    with pytest.raises(ValueError, match="to be saved.*not finite"):
        model.save(tmp_path / "model.npz")
    assert list(BSSLClassifier.load(tmp_path / "model.npz").classes_) == list(NAMES)


KINDS_OF_CLASS = [
    np.array([3, 5, 8]),
    np.array([5, 2**63, 2**63 + 1], object),
    NAMES,
    NAMES.astype(getattr(np.dtypes, "StringDType", str)),  # NumPy 2 has the first
    np.array([b"a", b"b", b"\xe9"]),
    *(np.array([3, 5, 8], kind) for kind in ("M8[D]", "M8[us]", "M8[ns]", "m8[h]")),
]


@pytest.mark.filterwarnings("ignore:.*the label 'nan'")
@pytest.mark.parametrize("classes", KINDS_OF_CLASS, ids=lambda classes: str(classes.dtype))
def test_a_saved_model_keeps_its_columns_prior_and_diagnosis(classes, tmp_path):
    prior = dict(zip(classes.tolist(), [0.5, 0.3, 0.2], strict=True))
    labels = np.ma.masked_array(classes[TRUTH], Y < 0)
    model = small(steps=2, class_prior=prior, standardize=False).fit(MIXED, labels)
    assert model.classes_.tolist() == classes.tolist()
    model.save(tmp_path / "model.npz")
    assert archive.read(tmp_path / "model.npz")["format"] == 4
    loaded = BSSLClassifier.load(tmp_path / "model.npz")
    assert loaded.get_params() == model.get_params() and loaded.diagnose() == model.diagnose()
    for method in "predict_proba", "predict", "novelty":
        assert np.array_equal(getattr(loaded, method)(MIXED), getattr(model, method)(MIXED))
    np.testing.assert_equal(loaded.sample(20, 0), model.sample(20, 0))


def test_pandas_output_in_scikit_learns_settings_changes_nothing():
    wide = MIXED.join(pd.DataFrame(np.random.default_rng(0).random((150, 60))).add_prefix("x"))
    expected = small(steps=2).fit(wide, Y).predict_proba(wide)
    with sklearn.config_context(transform_output="pandas"):
        assert np.array_equal(small(steps=2).fit(wide, Y).predict_proba(wide), expected)


@pytest.mark.parametrize("strategy", ["coverage", "bald", "entropy", "random"])
def test_a_query_asks_distinct_new_questions(fitted, strategy):
    pool = pd.concat([FRAME] * 3)
    assert len({i % 150 for i in fitted.query(pool, 30, strategy=strategy)} - set(range(9))) == 30
    assert sorted(fitted.query(pool[:20], 20, strategy=strategy)) == list(range(20))
    with pytest.raises(ValueError, match="only 20 rows"):
        fitted.query(pool[:20], 21, strategy=strategy)


def test_the_kit_needs_no_extra_and_the_classifier_says_that_it_does():
    code = (
        "import sys; sys.modules.update(sklearn=None, scipy=None, tqdm=None, pandas=None)\n"
        "import bssl_kit.cli, bssl_kit.demos.stein; print('imported')\n"
        "bssl_kit.cli.main(['classify', 'rows.csv']); import bssl_kit.classifier"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "imported\n" and done.stderr.count('".[classifier]"') == 2
