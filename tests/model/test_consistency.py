"""The added term: each part by hand, its gradient, and what it learns."""

from math import log

import numpy as np
import pytest
from autograd import grad
from helpers import MOONS, needs

import bssl_ref as ref
from bssl_kit import consistency
from bssl_kit.consistency import train_consistent

pytestmark = pytest.mark.filterwarnings("error")


def test_disagreement_by_hand():
    q, q_twin = np.array([[0.5, 0.5], [0.9, 0.1]]), np.array([[0.25, 0.75], [0.9, 0.1]])
    there = 0.5 * log(2) + 0.5 * log(2 / 3)
    back = 0.25 * log(1 / 2) + 0.75 * log(3 / 2)
    assert consistency.disagreement(np.log(q), np.log(q_twin)) == pytest.approx((there + back) / 2)


def test_imbalance_by_hand_and_with_an_unused_class():
    log_q, shares = np.log([[0.9, 0.1], [0.3, 0.7]]), np.array([0.8, 0.2])
    expected = -2 * (0.8 * log(0.6) + 0.2 * log(0.4))
    assert consistency.imbalance(shares, log_q) == pytest.approx(expected)
    with_unused = np.c_[log_q, [-1e4, -2e4]]
    assert np.isfinite(grad(consistency.imbalance, 1)(np.ones(3) / 3, with_unused)).all()


def test_every_twin_lies_the_same_distance_away():
    moves = consistency.draw_twins(np.ones((9, 4)), 0.1, np.random.default_rng(0)) - 1
    np.testing.assert_allclose(np.linalg.norm(moves, axis=1), 0.2)


def test_a_neighbour_is_neither_the_row_nor_its_duplicate():
    x = np.array([[0.0], [0], [1], [5]])
    assert consistency.nearest_neighbours(x).tolist() == [2, 2, 0, 2]


def test_a_row_goes_no_further_than_half_its_neighbours_distance():
    x = np.array([[0.0], [0], [1], [5]])
    partners, neighbours = np.array([3, 0, 3, 1]), np.array([2, 2, 0, 2])
    fractions = consistency.draw_fractions(x, partners, neighbours, FixedNoise())
    moved = consistency.part_way(x, partners, fractions)
    np.testing.assert_allclose(moved[:, 0], [0.25, 0, 1.25, 4])  # row 1's partner is its duplicate


@pytest.mark.parametrize("progress, share", [(0, 0.5), (0.15, 0.7), (0.3, 0.9), (1, 0.9)])
def test_the_shares_start_equal_and_end_as_the_linear_models(progress, share):
    found = consistency.shares_so_far(np.array([0.9, 0.1]), progress)
    np.testing.assert_allclose(found, [share, 1 - share])


def test_mismatch_is_one_less_scikit_learns_kappa():
    rng = np.random.default_rng(0)
    a = rng.choice(3, 200, p=[0.6, 0.3, 0.1])
    b = np.where(rng.random(200) < 0.7, a, rng.choice(3, 200))
    kappa = needs("sklearn.metrics", "classifier").cohen_kappa_score(a, b)
    assert consistency.mismatch(np.eye(3)[a], np.eye(3)[b], 0) == pytest.approx(1 - kappa)


HALVES, STRIPES = [0] * 50 + [1] * 50, [0, 1] * 50  # these two agree only by chance


@pytest.mark.parametrize(
    "classes, linear_classes, n_rows, say",
    [
        (HALVES, STRIPES, 10**6, 0),  # each row's neighbour is in its own class
        ([0] * 49 + [1] * 51, [0] * 100, 10**6, (0.02 / 0.4998 / 0.12) ** 2),  # but for one pair
        (HALVES, STRIPES, 500, (0.01 / 0.51 / 0.12) ** 2),
        (HALVES, STRIPES, 50, 1),
        (STRIPES, HALVES, 10**6, 1),  # no gap from here on
        (STRIPES, STRIPES, 10**6, 0),
        (STRIPES, [1, 0] * 5 + [0, 1] * 45, 10**6, 0.1 / 0.5),
        (STRIPES, [1, 0] * 50, 10**6, 1),
        ([0] * 100, HALVES, 10**6, 1),
    ],
)
def test_the_linear_models_say_by_hand(classes, linear_classes, n_rows, say):
    pairs = np.arange(100) ^ 1  # rows 0 and 1 are neighbours, then 2 and 3
    linear_probs = 0.4 + 0.2 * np.eye(2)[linear_classes]  # only its likeliest class counts
    found = consistency.linear_say(np.eye(2)[classes], linear_probs, pairs, n_rows)
    assert found == pytest.approx(say, abs=1e-4)


def test_the_linear_model_is_scikit_learns_on_flags_and_the_radius():
    rng, y = np.random.default_rng(0), np.arange(12) % 3
    numbers, flag = rng.normal(size=(200, 2)), np.arange(200) % 10 == 0
    x = np.c_[numbers, (flag - 0.1) / 0.3]  # standardised
    offsets = np.c_[numbers - numbers.mean(axis=0), flag - 0.1]
    radius = np.linalg.norm(offsets, axis=1)
    inputs = np.c_[offsets, (radius - radius.mean()) / radius.std()]
    theirs = needs("sklearn.linear_model", "classifier").LogisticRegression(tol=1e-8)
    expected = theirs.fit(inputs[:12], y, np.full(12, 0.5)).predict_proba(inputs[12:])

    ours = consistency.fit_linear(x[:12], y, x[12:], 3)
    np.testing.assert_allclose(ours.probs(x[12:]), expected, atol=1e-3)
    shares = np.bincount(expected.argmax(axis=1)) / 188
    np.testing.assert_allclose(ours.shares, (shares + 0.05) / 1.15, atol=0.01)


def test_a_class_with_more_labels_is_not_given_more_of_the_rows():
    x_u = np.random.default_rng(0).normal(size=(2000, 1))  # symmetric about the boundary, 0
    shares = consistency.fit_linear(np.c_[[-0.5, -0.5, -0.5, 0.5]], [0, 0, 0, 1], x_u, 2).shares
    np.testing.assert_allclose(shares, 0.5, atol=0.05)


class FixedNoise:
    """Twins lie to the right of their rows, and each row goes a quarter of the way to the other."""

    def standard_normal(self, shape):
        return np.ones(shape)

    def random(self, shape):
        return np.full(shape, 0.5)


def sigmoid(logit):
    return 1 / (1 + np.exp(-logit))


def surprise(p, q):
    return np.mean(-p * np.log(q) - (1 - p) * np.log(1 - q))


# q(y = 1|x) = sigmoid(x), p(y = 1|z,x) = 3/4, and the linear model says sigmoid(x - 1).
PENCIL = {
    "q_y": [np.array([[0.0, 1]]), np.zeros(2)],
    "q_z": [np.zeros((3, 2)), np.zeros(2)],
    "p_x": [np.zeros((1, 2)), np.zeros(2)],
    "p_y": [np.zeros((2, 2)), np.log([1.0, 3])],
}
LINEAR = consistency.LogisticModel(
    consistency.Features(np.zeros(1), np.ones(1)),
    layer=[np.array([[0.0, 1], [0, 0]]), np.array([0.0, -1])],
    shares=np.array([0.7, 0.3]),
)
SETTINGS = ref.Settings(n_labeled=1, n_unlabeled=50, alpha=0, labeled_weight=0)
DATA = {"x_labeled": np.ones((1, 1)), "y_labeled": [0], "x_unlabeled": np.array([[-1.0], [3]])}


def terms_of(params):
    noise = ref.draw_noise(params, DATA, 1, np.random.default_rng(0))
    arguments = params, DATA, noise, SETTINGS, FixedNoise(), 0.15
    return consistency.ConsistentObjective(LINEAR)(*arguments)


def penalties_on_q(slope):
    """By hand, if q(y = 1|x) = sigmoid(slope x)."""
    x = np.array([-1.0, 3])
    q, q_twin, q_between = (sigmoid(slope * a) for a in (x, x + 0.1, np.array([0, 2])))
    expected_between = 0.75 * sigmoid(x) + 0.25 * sigmoid(x[::-1])  # a target, so no slope
    return {
        "disagreement": np.mean((q_twin - q) * slope * 0.1),  # the change in q, times the logit's
        "interpolation": 2 * np.mean((q_between - expected_between) ** 2),
        "entropy": 0.15 * surprise(q, q),
        "imbalance": 2 * surprise(0.4, q.mean()),  # halfway from 0.5 to 0.3
    }


def weighted(parts):
    return sum(consistency.PART_WEIGHTS[name] * part for name, part in parts.items())


def test_each_part_and_the_whole_objective_by_hand():
    x, terms = np.array([-1.0, 3]), terms_of(PENCIL)
    against_linear = (sigmoid(-1) + 1 - sigmoid(3)) / 2  # by chance, 0.5
    say = (against_linear + 5 / 50) / (0.5 + 5 / 50)  # the two neighbours differ: there is no gap
    mixture = (1 - say) * sigmoid(x) + say * sigmoid(x - 1)
    parts = penalties_on_q(1) | {"imitation": surprise(mixture, 0.75)}
    assert {name: terms[name] for name in parts} == pytest.approx(parts)
    elbo = np.mean(-(x**2) / 2 - log(2 * np.pi) / 2) - surprise(sigmoid(x), 0.75)
    assert terms["objective"] == pytest.approx(10_000 * (elbo - weighted(parts)))


def test_q_gets_no_gradient_from_eq_8_or_from_being_a_target():
    found = grad(lambda params: terms_of(params)["objective"])(PENCIL)["q_y"][0][0, 1]
    numeric = (weighted(penalties_on_q(1 + 1e-6)) - weighted(penalties_on_q(1 - 1e-6))) / 2e-6
    assert found == pytest.approx(-10_000 * numeric)


def accuracy(trainer, x, y, labeled, **options):
    model = trainer(x[labeled], y[labeled], x, **options)
    return np.mean(ref.predict_proba(model, x, chains=2).argmax(axis=1) == y)


@pytest.mark.parametrize("bayesian", [True, False])
def test_a_label_spreads_along_its_cluster(bayesian):
    rng, y = np.random.default_rng(0), np.arange(2000) % 2
    x = np.c_[rng.uniform(-1, 1, 2000), rng.normal(y, 0.05)]  # two bars, labeled at opposite ends
    x[:2] = [[-1, 0], [1, 1]]
    options = {"bayesian": bayesian, "hidden": (16,), "steps": 200, "learning_rate": 0.02}
    assert accuracy(train_consistent, x, y, [0, 1], **options) > 0.99
    assert accuracy(ref.train, x, y, [0, 1], **options) < 0.9, "the control"


def test_bernoulli_rows_are_learned_from_one_label_a_class():
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    x = (rng.random((3, 40)) < 0.5)[y] ^ (rng.random((600, 40)) < 0.2)  # noisy copies of 3 patterns
    options = {"likelihood": "bernoulli", "hidden": (16,), "steps": 200, "learning_rate": 0.01}
    assert accuracy(train_consistent, x, y, [0, 1, 2], **options) > 0.94
    assert accuracy(ref.train, x, y, [0, 1, 2], **options) < 0.92, "the control"


def test_it_is_not_confidently_wrong_where_the_clusters_are_not_the_classes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 6))
    y = (x[:, 0] + 0.3 * rng.normal(size=2000) > 1.3).astype(int)  # one rare side of a cloud
    known = np.concatenate([np.flatnonzero(y == k)[:5] for k in (0, 1)])
    model = train_consistent(x[known], y[known], x, hidden=(16,), steps=300, learning_rate=0.02)
    probs = ref.predict_proba(model, x, chains=2)
    assert np.mean(np.log(probs[np.arange(len(y)), y])) > log(0.5)


def test_it_resumes_and_records_as_train_does():
    seen, history, rows = [], [], (ref.SIX_X, ref.SIX_Y, MOONS)
    options = {"hidden": (8,), "steps": 6, "record": history.append}
    whole = train_consistent(*rows, callback=lambda model, _: seen.append(model), **options)
    resumed = train_consistent(*rows, resume=seen[2], **options)
    assert np.array_equal(resumed.adam.position, whole.adam.position)
    assert 0 < float(history[0]["say"]) <= 1


def test_the_term_is_added_to_your_own_bound_which_resuming_keeps():
    def less_seven(params, data, noise, settings, rng, progress):
        terms = ref.objective(params, data, noise, settings)
        return terms | {"objective": terms["objective"] - 7}

    def losses(**options):
        found = []
        rows, callback = (ref.SIX_X, ref.SIX_Y, MOONS), lambda _, loss: found.append(loss)
        return train_consistent(*rows, callback=callback, **options), np.array(found)

    paper, papers_losses = losses(hidden=(8,), steps=3)
    own, own_losses = losses(hidden=(8,), steps=3, objective=less_seven)
    np.testing.assert_allclose(own_losses - papers_losses, 7)
    np.testing.assert_allclose(losses(resume=own, steps=4)[1] - losses(resume=paper, steps=4)[1], 7)
    with pytest.raises(ValueError, match="needs your objective's terms"):
        losses(objective=lambda *_: {"objective": 0.0})


@pytest.mark.parametrize("x_u", [[[0.5, 0.5]], [[0.5, 0.5]] * 5])
def test_it_trains_when_no_unlabeled_row_has_a_neighbour(x_u):
    model = train_consistent(ref.SIX_X, ref.SIX_Y, x_u, hidden=(8,), steps=3)
    assert np.isfinite(ref.predict_proba(model, x_u)).all()


def test_it_needs_unlabeled_rows():
    with pytest.raises(ValueError, match="x_unlabeled is empty"):
        train_consistent(ref.SIX_X, ref.SIX_Y, None)
