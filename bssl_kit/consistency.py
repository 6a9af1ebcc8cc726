"""One added term, with which the paper's model learns from a few random labels.

The term is ours, not the paper's, and with it the objective is no longer a bound on anything.
This file is the worked example of `train`'s `objective` argument.

In the model p(x) does not depend on the classifier, so nothing carries a label along a cluster.
The term makes q(y|x) do that. But clusters need not be classes, so a logistic regression on the
labels alone gives a second opinion. The label network learns a mixture of the two, which leaves
Eq. 20 unsure where they disagree. q is q(y|x), (B, K), and each part is a mean over the B rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, NamedTuple

import autograd.numpy as np
from numpy.typing import ArrayLike

import bssl_ref as ref
from bssl_ref import Array, Model, Objective, Params, Settings, Terms

__all__ = ["train_consistent"]


def cross_entropy(probs: Array, log_q: Array) -> Any:
    return -np.mean(np.sum(probs * log_q, axis=-1))


# ---- What the labels alone say ----

PRIOR_VARIANCE = 0.5  # of each of the linear model's weights
LINEAR_STEPS, LINEAR_RATE = 300, 0.1
SHARE_SMOOTHING = 0.05  # added to each class's share, since a few labels give a rough estimate


class Features(NamedTuple):
    """The linear model reads x, and its distance from the centre: classes can differ in spread."""

    centre: Array
    units: Array
    radius_shift: Array | float = 0.0
    radius_scale: Array | float = 1.0

    def of(self, x: Array) -> Array:
        offsets = (x - self.centre) / self.units
        radius = np.linalg.norm(offsets, axis=-1, keepdims=True)
        return ref.join(offsets, (radius - self.radius_shift) / self.radius_scale)


class LogisticModel(NamedTuple):
    features: Features
    layer: ref.Network
    shares: Array  # of the unlabeled rows that it gives to each class, (K,)

    def probs(self, x: Array) -> Array:
        return ref.softmax(ref.mlp(self.layer, self.features.of(x)))


def choose_features(x: Array) -> Features:
    """Standardising blows up a rare category, so a column with two values gets a range of 1."""
    low, high = np.min(x, axis=0), np.max(x, axis=0)
    has_two_values = np.all((x == low) | (x == high), axis=0) & (high > low)
    centre, units = np.mean(x, axis=0), np.where(has_two_values, high - low, 1.0)
    radius = Features(centre, units).of(x)[:, -1:]
    return Features(centre, units, *ref.standardization(radius))


def fit_linear(x_l: Array, y_l: Array, x_u: Array, n_classes: int) -> LogisticModel:
    """Multinomial logistic regression, at the mode of its posterior."""
    features = choose_features(np.concatenate([x_l, x_u]))
    inputs, y_one_hot = features.of(x_l), np.eye(n_classes)[y_l]

    def loss(params: Params, step: int) -> Any:
        log_probs = ref.log_softmax(ref.mlp(params["layer"], inputs))
        weights, _ = params["layer"]
        return np.sum(weights**2) / (2 * PRIOR_VARIANCE) - np.sum(y_one_hot * log_probs)

    start = {"layer": [np.zeros((inputs.shape[1], n_classes)), np.zeros(n_classes)]}
    for params, _, _ in ref.minimize(loss, start, steps=LINEAR_STEPS, learning_rate=LINEAR_RATE):
        layer = params["layer"]

    # A weak model would give every row to the class with the most labels, so take that lead away.
    log_counts = np.log(np.maximum(np.sum(y_one_hot, axis=0), 1))
    classes = np.argmax(ref.mlp(layer, features.of(x_u)) - log_counts, axis=-1)
    shares = np.bincount(classes, minlength=n_classes) / len(x_u) + SHARE_SMOOTHING
    return LogisticModel(features, layer, shares / np.sum(shares))


# ---- The parts that shape q(y|x) ----

MOVE = 0.1  # from a row to its twin, as a root mean square over the columns
SAME_ROW = 1e-4  # a squared distance under this share of the mean one is a duplicate's
SHARE_RAMP = 0.3  # of the steps, over which the classes' shares move to the linear model's


def draw_twins(x: Array, move: float, rng: np.random.Generator) -> Array:
    """Each row, moved the same distance in a random direction."""
    direction = rng.standard_normal(x.shape)
    return x + move * direction / np.sqrt(np.mean(direction**2, axis=-1, keepdims=True))


def disagreement(log_q: Array, log_q_twin: Array) -> Any:
    """KL(q, q') + KL(q', q), as in Bachman et al. (2014). The boundary avoids dense places."""
    return np.sum((np.exp(log_q) - np.exp(log_q_twin)) * (log_q - log_q_twin)) / len(log_q)


def nearest_neighbours(x: Array) -> Array:
    """For each row of the batch, the position of the nearest one that differs from it, (B,)."""
    squares = np.sum(x**2, axis=-1)
    distances = squares[:, None] + squares - 2 * x @ x.T
    is_same = distances <= SAME_ROW * np.mean(distances)
    return np.argmin(np.where(is_same, np.inf, distances), axis=-1)


def draw_fractions(x: Array, partners: Array, neighbours: Array, rng: np.random.Generator) -> Array:
    """How much of the way to its partner each row goes, (B, 1).

    It goes at most half as far as its nearest neighbour lies, and so seldom crosses a gap.
    """
    to_partner = np.linalg.norm(x[partners] - x, axis=-1, keepdims=True)
    to_neighbour = np.linalg.norm(x[neighbours] - x, axis=-1, keepdims=True)
    distance = rng.random((len(x), 1)) * to_neighbour / 2
    return distance / np.where(to_partner > distance, to_partner, np.inf)  # 0 for a duplicate


def part_way(a: Array, partners: Array, fractions: Array) -> Array:
    """Each row of a, moved a fraction, (B, 1), of the way to its partner."""
    return (1 - fractions) * a + fractions * a[partners]


def interpolation_error(q_between: Array, expected: Array) -> Any:
    """Between two rows, q should lie between theirs (Verma et al., 2019)."""
    return np.sum((q_between - expected) ** 2) / len(expected)


def shares_so_far(shares: Array, progress: float) -> Array:
    """They start equal, since a rough estimate can hold q at a boundary that cuts a cluster."""
    trust = np.minimum(1.0, progress / SHARE_RAMP)
    return trust * shares + (1 - trust) / len(shares)


def imbalance(shares: Array, log_q: Array) -> Any:
    """The batch's mean q should match the shares (Mann and McCallum, 2007). No class vanishes."""
    peak = np.max(ref.untraced(log_q), axis=0)  # it cancels, and keeps an unused class off log 0
    log_mean_q = peak + np.log(np.mean(np.exp(log_q - peak), axis=0))
    return len(shares) * cross_entropy(shares, log_mean_q)  # so each class pulls alike for any K


# ---- The part that shapes p(y|z,x,W_y) ----

NO_GAP = 0.12  # there is none once neighbours differ this often, relative to any two rows
CHANCE_ROWS = 5  # counted as differing, since a few rows can leave a gap by chance


def guesses(probs: Array) -> Array:
    """Each row's likeliest class, as a one-hot vector."""
    return np.eye(probs.shape[-1])[np.argmax(probs, axis=-1)]


def mismatch(a: Array, b: Array, floor: float) -> Any:
    """How often two classifiers differ on a row, relative to chance: 1 - Cohen's kappa."""
    on_one_row = 1 - np.mean(np.sum(a * b, axis=-1))
    on_any_two = 1 - np.sum(np.mean(a, axis=0) * np.mean(b, axis=0))
    return (on_one_row + floor) / (on_any_two + floor)


def linear_say(q: Array, linear_probs: Array, neighbours: Array, n_unlabeled: int) -> Any:
    """The linear model's weight in the mixture, from 0 to 1.

    q has earned trust if a clean gap parts its classes, or if the linear model mostly agrees.
    """
    floor = CHANCE_ROWS / n_unlabeled
    no_gap = np.minimum(1.0, mismatch(q, q[neighbours], floor) / NO_GAP) ** 2
    return no_gap * np.minimum(1.0, mismatch(q, guesses(linear_probs), floor))


def imitation_error(target: Array, q: Array, p_y_logits: Array) -> Any:
    """Distillation (Hinton et al., 2015), averaged under q over the class that the encoder read."""
    per_class = -np.mean(ref.label_log_likelihood(p_y_logits, target), axis=0)  # (K, B)
    return np.mean(ref.sum_over_classes(q, per_class))


# ---- What the user knows ----

Augment = Callable[[Array, np.random.Generator], ArrayLike]

MAX_MOVE = 4  # the furthest that altering a row moves a scaled value
N_TRIAL_ROWS = 2000  # that are altered to find how far each column moves
ROUNDING_ERROR = 16  # adjacent floats: scaling a value and back changes it by under half as many


@dataclass(frozen=True, eq=False)
class Augmentation:
    """The user's function, which works in x's own units, applied to scaled rows and checked."""

    function: Augment
    shift: Array
    scale: Array
    likelihood: str

    def in_own_units(self, x: Array) -> Array:
        """A new array, which the function may write to. A count of 0 or 3 is exactly that again."""
        offsets = self.scale * x
        precision = ROUNDING_ERROR * np.spacing(np.abs(self.shift) + np.abs(offsets) + self.scale)
        return precision * np.round((self.shift + offsets) / precision)

    def moves(self, x: Array, rng: np.random.Generator) -> Array:
        name = "what augment returned"
        altered = ref.as_rows(name, self.function(self.in_own_units(x), rng))
        ref.require(altered.shape == x.shape, f"{name} is {altered.shape}, and not {x.shape}")
        if ref.LIKELIHOODS[self.likelihood].bounds:
            ref.check_values(self.likelihood, **{name: altered})
        return (altered - self.shift) / self.scale - x

    def __call__(self, x: Array, rng: np.random.Generator) -> Array:
        return x + np.clip(self.moves(x, rng), -MAX_MOVE, MAX_MOVE)  # one that the trial missed


def widening(alter: Augmentation, x: Array, rng: np.random.Generator) -> Array:
    """By how much to multiply each column's scale, so that altering moves no value too far.

    Standardising blows up a pixel that seldom has ink, and a shifted image often puts ink there.
    """
    moves = alter.moves(x[rng.integers(len(x), size=N_TRIAL_ROWS)], rng)
    return np.maximum(1.0, np.max(np.abs(moves), axis=0) / MAX_MOVE)


def fickleness(probs: Array, probs_altered: Array, floor: float) -> Any:
    """How often a classifier's guess changes when a row is altered, relative to chance."""
    return mismatch(guesses(probs), guesses(probs_altered), floor)


def label_network_on(x: Array, params: Params, noise: Any, rng: np.random.Generator) -> Array:
    """log p(y|z,x,W_y), (B, K), for rows that the encoder has not read. z comes from its prior."""
    z = rng.standard_normal((len(x), ref.count_latent(params)))
    return ref.log_softmax(ref.mlp(ref.draw_weights(params, noise["p_y"]), z, x))


# ---- The whole objective ----

MIN_ROWS = 10_000  # fewer unlabeled rows count as this many, or the labels would drown them
PART_WEIGHTS = {
    "disagreement": 25,
    "interpolation": 12,
    "entropy": 1.5,
    "imbalance": 0.25,
    "imitation": 30,
    "invariance": 5,  # these two only with `augment`
    "altered_imitation": 30,
}


def papers_objective(params: Params, data: Terms, noise: Any, settings: Settings, *_: Any) -> Any:
    return ref.objective(params, data, noise, settings)


@dataclass(frozen=True)
class ConsistentObjective:
    """A bound, less our penalties for each unlabeled row. `train` calls it as its objective."""

    linear: LogisticModel
    objective: Objective | None = None  # the user's own bound, in place of the paper's
    augment: Callable[[Array, np.random.Generator], Array] | None = None

    def __call__(
        self,
        params: Params,
        data: Terms,
        noise: dict[str, Any],
        settings: Settings,
        rng: np.random.Generator,
        progress: float,
    ) -> dict[str, Any]:
        if self.augment:
            data = data | {"x_labeled": self.augment(data["x_labeled"], rng)}
        n_rows, floor = max(settings.n_unlabeled, MIN_ROWS), CHANCE_ROWS / settings.n_unlabeled
        bound = self.objective or papers_objective
        terms = bound(params, data, noise, replace(settings, n_unlabeled=n_rows), rng, progress)
        check_bound_terms(terms)
        x, unlabeled = data["x_unlabeled"], terms["unlabeled"]
        log_q = unlabeled["log_q_y"]
        q = np.exp(ref.untraced(log_q))  # as a target, it gets no gradient

        twins = draw_twins(x, MOVE, rng)
        log_q_twin = ref.log_softmax(ref.mlp(params["q_y"], twins))
        neighbours = nearest_neighbours(x)
        partners = np.roll(np.arange(len(x)), 1)  # the batch is in random order
        fractions = draw_fractions(x, partners, neighbours, rng)
        q_between = ref.softmax(ref.mlp(params["q_y"], part_way(x, partners, fractions)))
        linear_probs = self.linear.probs(x)
        say = linear_say(q, linear_probs, neighbours, settings.n_unlabeled)

        parts = {
            "disagreement": disagreement(log_q, log_q_twin),
            "interpolation": interpolation_error(q_between, part_way(q, partners, fractions)),
            # Grandvalet and Bengio (2004). Confidence too early would lock in a wrong boundary.
            "entropy": progress * cross_entropy(np.exp(log_q), log_q),
            "imbalance": imbalance(shares_so_far(self.linear.shares, progress), log_q),
        }
        if self.augment:
            altered = self.augment(x, rng)
            log_q_altered = ref.log_softmax(ref.mlp(params["q_y"], altered))
            parts["invariance"] = cross_entropy(q, log_q_altered)  # Xie et al. (2020)
            # The linear model loses its say if it breaks the user's rule more often than q does.
            of_q = fickleness(q, ref.untraced(log_q_altered), floor)
            of_linear = fickleness(linear_probs, self.linear.probs(altered), floor)
            say = say * np.minimum(1.0, of_q / of_linear) ** 2

        mixture = (1 - say) * q + say * linear_probs
        parts["imitation"] = imitation_error(mixture, q, unlabeled["p_y_logits"])
        if self.augment:
            log_p_y_altered = label_network_on(altered, params, noise, rng)
            parts["altered_imitation"] = cross_entropy(mixture, log_p_y_altered)
        penalty = sum(PART_WEIGHTS[name] * part for name, part in parts.items())

        # Eq. 8 would pull q towards the label network, and so the linear model: hold q fixed.
        elbo_with_q_fixed = ref.sum_over_classes(q, unlabeled["elbo_per_class"])
        change = np.mean(elbo_with_q_fixed - unlabeled["elbo"]) - penalty
        return terms | parts | {"say": say, "objective": terms["objective"] + n_rows * change}


def check_bound_terms(terms: Any) -> None:
    ref.check_terms(terms)
    advice = 'return terms | {"objective": total}, with the terms that bssl_ref.objective gave'
    ref.require("unlabeled" in terms, f"the added term needs your objective's terms: {advice}")


MAX_SAMPLE = 10_000  # unlabeled rows that set the linear model's units and shares


def train_consistent(
    x_labeled: ArrayLike,
    y_labeled: ArrayLike,
    x_unlabeled: ArrayLike,
    *,
    augment: Augment | EllipsisType | None = ...,
    callback: ref.Callback = None,
    record: ref.Record = None,
    **options: Any,
) -> Model:
    """`train`, with the term added to the paper's objective, or to yours. It takes train's options.

    augment  f(x, rng), which returns altered rows of the same classes, in x's own units. By
             default there is none, or a resumed run keeps the one that it had.
    """
    ref.check_option_names(options, "augment")
    model, (x_l, y_l, x_u) = ref.prepare(x_labeled, y_labeled, x_unlabeled, **options)
    ref.require(len(x_u) > 0, "x_unlabeled is empty: without it, use train")
    resume = options.get("resume")
    if augment is ...:  # a resumed run's objective holds the user's own functions
        alter = getattr(resume.recipe.objective, "augment", None) if resume else None
    else:
        ref.require(augment is None or callable(augment), "augment must be a function f(x, rng)")
        alter = augment and Augmentation(augment, model.shift, model.scale, model.recipe.likelihood)
    if alter and not resume:
        factors = widening(alter, np.concatenate([x_l, x_u]), np.random.default_rng(model.seed))
        x_l, x_u, scale = x_l / factors, x_u / factors, model.scale * factors
        model, alter = replace(model, scale=scale), replace(alter, scale=scale)

    sample = np.random.default_rng(model.seed).permutation(len(x_u))[:MAX_SAMPLE]
    linear = fit_linear(x_l, y_l, x_u[sample], ref.count_classes(model.params))
    given = model.recipe.objective
    bound = getattr(given, "objective", given)  # a resumed run's has our term already: take it off
    recipe = replace(model.recipe, objective=ConsistentObjective(linear, bound, alter))
    model = replace(model, recipe=recipe)
    return ref.descend(model, ref.batch_loss(model, x_l, y_l, x_u, record), callback)
