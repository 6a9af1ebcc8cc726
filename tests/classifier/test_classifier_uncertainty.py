"""The pseudo-labels, the training on them, and what the classifier says that it does not know."""

import tracemalloc

import numpy as np
import pytest
from autograd import grad
from helpers import needs
from test_classifier import TRUTH, X, Y, first_labels, pd, small

from bssl_kit.classifier import BSSLClassifier, graph, guided, pseudo_labels
from bssl_kit.classifier import gaussian_process as gp
from bssl_kit.classifier.label_check import check_labels
from bssl_ref import init_model, two_moons

sparse = needs("scipy.sparse", "classifier")
stats = needs("scipy.stats", "classifier")
null_space = needs("scipy.linalg", "classifier").null_space

MOONS, MOON = two_moons(600, 0)


@pytest.fixture(scope="module")
def blobs():
    return small().fit(X, Y)


def as_votes(y):
    return 1.0 * (y[:, None] == np.arange(y.max() + 1))


def test_harmonic_scores_are_linear_along_a_chain():
    ring = np.roll(np.eye(8), 1, axis=0)
    known = np.zeros((8, 2))
    known[0, 0] = known[4, 1] = 1
    scores = graph.harmonic(sparse.csr_array(ring + ring.T), known, np.zeros((8, 2)), np.ones(2))
    assert scores[:, 1] == pytest.approx(np.array([0, 1, 2, 3, 4, 3, 2, 1]) / 4, abs=1e-3)


def test_a_part_that_no_label_reaches_keeps_the_mean_of_its_start():
    """Class 1's label touches only class 0's, so nothing pulls a free row towards class 1."""
    edges = np.zeros((5, 5))
    edges[[0, 0, 3], [1, 2, 4]] = 1
    start = np.array([[0, 0], [0, 0], [0.5, 0.5], [0.1, 0.9], [0.3, 0.7]])
    scores = graph.harmonic(sparse.csr_array(edges + edges.T), np.eye(5, 2), start, np.ones(2))
    np.testing.assert_allclose(scores[2:], [[1, 0], [0.2, 0.8], [0.2, 0.8]], atol=1e-3)


def test_a_few_wide_rows_need_no_matrix_of_columns_by_columns():
    x = np.random.default_rng(0).normal(size=(20, 2000))
    tracemalloc.start()
    graph.spread_labels(x, as_votes(Y[:20]), np.full(3, 3), np.full((20, 3), 1 / 3))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2000 * 2000 * x.itemsize


def test_a_class_with_more_labels_does_not_take_the_other_classes_rows():
    """In many dimensions, most rows are far from every label."""
    truth = np.arange(3000) % 2
    x = np.random.default_rng(0).normal(size=(3000, 20)) + 0.9 * truth[:, None]
    y = np.where((np.arange(3000) < 10) | ((np.arange(3000) < 50) & (truth == 0)), truth, -1)
    probs = pseudo_labels.blend(x, y, as_votes(y), trust=1, seed=0)
    assert np.mean(probs.argmax(axis=1) == truth) > 0.9


def test_whitening_makes_the_classes_round(monkeypatch):
    monkeypatch.setattr(graph, "SHRINKAGE", 0)
    monkeypatch.setattr(graph, "PRIOR_VARIANCE", 0)
    whitened = graph.whiten_classes(X @ [[3, 1], [0, 0.5]], np.eye(3)[TRUTH])
    within = np.mean([np.cov(whitened[k == TRUTH].T) for k in range(3)], axis=0)
    np.testing.assert_allclose(within, np.eye(2), atol=0.04)


@pytest.mark.parametrize("min_rows, counted", [(1000, 1000), (10, 150)])
def test_the_prior_pulls_on_a_weight_that_the_rows_never_use(min_rows, counted, monkeypatch):
    """Only the KL depends on the weights out of a dead unit: (mean^2 + var - log var - 1) / 2."""
    monkeypatch.setattr(guided, "MIN_ROWS", min_rows)
    model = init_model(X[:9], Y[:9], X[9:], hidden=(4,), batch_size=16)
    _, biases, means, _ = model.params["p_y"]
    biases[0] = -1000
    loss = guided.guided_loss(model, X, np.eye(3)[TRUTH])
    gradient = grad(lambda params: loss({k: list(a) for k, a in params.items()}, 0))(model.params)
    variances = np.exp(model.params["p_y_log_var"][2][0])
    np.testing.assert_allclose(gradient["p_y"][2][0], means[0] / counted)
    np.testing.assert_allclose(gradient["p_y_log_var"][2][0], (variances - 1) / 2 / counted)


def test_held_out_probabilities_match_trying_every_class_for_every_label():
    rng = np.random.default_rng(0)
    features, y = list(rng.normal(size=(2, 6, 3))), np.array([0, 0, 0, 1, 1, 2])
    targets = gp.class_targets(y) @ null_space(np.ones((1, 3)))

    def likelihood(labels):
        """The two free coordinates of the targets are independent draws from the process."""
        total = 0.0
        for vectors in features:
            for noise in gp.NOISE_SHARES:
                covariance = (1 - noise) * vectors @ vectors.T + noise * np.eye(6)
                total += stats.multivariate_normal(cov=covariance).pdf(targets[labels].T).prod()
        return total

    rows = np.arange(6)
    joint = np.array([[likelihood(np.where(rows == i, k, y)) for k in range(3)] for i in rows])
    held_out = np.exp(gp.hold_out_each(features, y, gp.NOISE_SHARES))
    np.testing.assert_allclose(held_out, joint / joint.sum(axis=1, keepdims=True), rtol=1e-8)


def test_unlabeled_rows_teach_it_the_moons_from_four_random_labels(recwarn):
    x, y = two_moons(1000, 0)
    model = BSSLClassifier(random_state=0).fit(x, first_labels(y, 2))
    assert model.score(*two_moons(500, 1)) > 0.97
    assert model.diagnose().trust > 0.5 and not recwarn


def test_stray_rows_between_the_moons_do_not_carry_labels_across():
    x, y = two_moons(10_000, 107)
    probs = graph.spread_labels(
        x / x.std(axis=0), as_votes(first_labels(y, 3)), np.full(2, 3), np.full((len(y), 2), 0.5)
    )
    assert np.mean(probs.argmax(axis=1) == y) > 0.995


@pytest.mark.parametrize("seed", range(3))
def test_noise_draws_a_warning_and_little_confidence(seed):
    noise = np.random.default_rng(seed).normal(size=(300, 5))
    with pytest.warns(UserWarning, match="unlabeled rows were of little or no use"):
        model = small().fit(noise, first_labels(MOON[:300], 6))
    assert model.predict_proba(noise).max(axis=1).mean() < 0.72


def test_lopsided_labels_on_noise_are_no_evidence():
    rng = np.random.default_rng(0)
    y = np.repeat([0, 1, -1], [54, 6, 240])
    assert check_labels(rng.normal(size=(300, 5)), y, rng).trust < 0.25


def test_one_label_a_class_is_no_evidence_either_way():
    found = check_labels(X, first_labels(TRUTH, 1), np.random.default_rng(0))
    assert found.trust == pytest.approx(0.5) and not len(found.suspects)


def test_the_labels_win_where_the_clusters_are_not_the_classes():
    rng = np.random.default_rng(0)
    truth, cluster = np.arange(600) % 2, rng.integers(40, size=600)
    x = np.c_[3 * rng.normal(size=(40, 3))[cluster], truth + 0.1 * rng.normal(size=600)]
    x[:, -1] *= 0.05  # so faint that the graph hardly sees it
    x[:, :-1] += 0.3 * rng.normal(size=(600, 3))
    y = first_labels(truth, 8)
    assert (
        np.mean(pseudo_labels.blend(x, y, as_votes(y), trust=1, seed=0).argmax(axis=1) == truth)
        < 0.7
    )
    found = check_labels(x, y, rng)
    probs = pseudo_labels.blend(x, y, found.votes, found.trust, seed=0)
    assert np.mean(probs.argmax(axis=1) == truth) > 0.8


def test_a_wrong_label_is_the_first_suspect_and_captures_nothing():
    x, truth = MOONS[::-1], MOON[::-1]  # so that the labeled rows are not the first ones
    y = first_labels(MOON, 15)[::-1].copy()
    y[595] = 1 - y[595]
    model = small(hidden=(32, 32), steps=150).fit(x, y)
    assert model.diagnose().suspects[0] == 595
    nearest = np.argsort(np.linalg.norm(x - x[595], axis=1))[:20]
    assert model.score(x[nearest], truth[nearest]) == 1
    assert "contradict: 595" in str(model.diagnose())


def test_a_labels_vote_follows_bayes_rule():
    """Right with probability 3/4, against odds of 1 to 6 from the others: 3 to 6."""
    votes = gp.true_classes(np.log([[1, 6], [1, 1]]), np.array([0, 0]))
    np.testing.assert_allclose(votes, [[1 / 3, 2 / 3], [3 / 4, 1 / 4]])


@pytest.mark.filterwarnings("ignore:the unlabeled rows")
def test_the_labels_of_a_rare_class_count_although_their_neighbours_contradict_them():
    rng = np.random.default_rng(0)
    is_rare = np.arange(600) % 15 == 0
    x = 3 * rng.normal(size=(4, 12))[np.arange(600) % 4] + rng.normal(size=(600, 12))
    x[:, 0] = 3 * is_rare + rng.normal(size=600) / 2
    model = small(hidden=(32,), steps=150).fit(x, np.where(np.arange(600) < 70, is_rare, -1))
    assert is_rare[model.diagnose().suspects].sum() >= 3
    assert model.predict(x)[is_rare].mean() > 1 / 3  # without those labels, it finds none


def test_the_diagnosis_sets_predicted_shares_beside_the_labels():
    rows = np.flatnonzero((TRUTH == 0) | (np.arange(150) < 75))  # 50, 25 and 25 rows
    found = small().fit(X[rows], Y[rows]).diagnose()
    assert found.label_shares == pytest.approx({0: 1 / 3, 1: 1 / 3, 2: 1 / 3})
    assert found.predicted_shares == pytest.approx({0: 0.5, 1: 0.25, 2: 0.25}, abs=0.02)
    assert str(found).splitlines()[2].split() == ["0", "33%", "50%"]


def test_a_cluster_without_a_label_is_novel():
    novelty = small(steps=1).fit(X, np.where(Y == 2, -1, Y)).novelty(X)
    assert np.quantile(novelty[TRUTH == 2], 0.1) > np.quantile(novelty[TRUTH < 2], 0.9)


def test_a_row_in_an_empty_corner_is_novel(blobs):
    assert blobs.novelty([[8, 8]]) > blobs.novelty(X).max()


@pytest.mark.parametrize("far", [1e3, -1e6, 1e308])
def test_a_far_row_is_uncertain_and_leaves_its_batch_alone(blobs, far, recwarn):
    batch = np.vstack([X[:5], [[far, 0]]])
    probs, uncertainty = blobs.predict_proba(batch), blobs.uncertainty(batch)
    np.testing.assert_allclose(probs[:5], blobs.predict_proba(X[:5]), atol=1e-12)
    np.testing.assert_allclose(probs[5], 1 / 3, atol=0.01)
    assert uncertainty.model[5] == pytest.approx(np.log(3), abs=0.01)
    assert np.isfinite(blobs.novelty(batch)).all() and not recwarn


@pytest.mark.filterwarnings("ignore:the unlabeled rows")
@pytest.mark.parametrize("prior", [[0.95, 0.05], pd.Series({1: 0.05, 0: 0.95})])
def test_known_shares_correct_a_rare_class(prior):
    truth = (np.arange(800) % 20 == 0).astype(int)
    x = np.random.default_rng(0).normal(size=(800, 2)) + 1.2 * truth[:, None]
    y = first_labels(truth, 5)
    assert small().fit(x, y).predict_proba(x)[:, 1].mean() > 0.15
    model = small(class_prior=prior).fit(x, y)
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(0.05, abs=0.002)
    assert model.score(x, truth) > 0.92
    assert model.sample(2000, 0)[1].mean() < 0.1


@pytest.mark.parametrize(
    "prior, message",
    [
        ([0.5, 0.5], "one share for each"),
        ({0: 0.5, 1: 0.3, 7: 0.2}, "the classes are"),
        ([50, 30, 20], "sum to 1"),
        ([1, 0, 0], "positive"),
        ("balanced", "must hold numbers"),
    ],
)
def test_a_bad_prior_is_refused(prior, message):
    with pytest.raises(ValueError, match=message):
        small(class_prior=prior).fit(X, Y)


@pytest.mark.filterwarnings("ignore:the unlabeled rows")
@pytest.mark.parametrize("x", [np.zeros((150, 2)), (TRUTH == 0)[:, None], X[:2]], ids=np.shape)
def test_the_smallest_graphs_give_probabilities(x):
    model = small(steps=2).fit(x, Y[: len(x)])
    np.testing.assert_allclose(model.predict_proba(x).sum(axis=1), 1)
    assert np.isfinite(model.novelty(x)).all()
