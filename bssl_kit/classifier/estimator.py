"""BSSLClassifier, the scikit-learn estimator. docs/classifier.md is its manual."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from tqdm.auto import tqdm

import bssl_ref as ref
from bssl_kit import active, archive
from bssl_kit.classifier import acquisition, columns, labels, pseudo_labels, storage, training
from bssl_kit.classifier.diagnosis import Diagnosis
from bssl_kit.classifier.guided import guided_loss
from bssl_kit.classifier.label_check import LabelCheck, check_labels, refuse_markers
from bssl_kit.classifier.prediction import Predictor, weights_to_match
from bssl_kit.classifier.scaling import Scaling, learn_scaling, warn_of_markers, with_class_medians
from bssl_ref import Array, Model, Params, Uncertainty, require

LOW_TRUST = 0.25  # below this, fit warns
TYPICAL_ROWS = 1000  # the sample on which class shares are matched and reported
NEEDS_REFIT = "{} needs more than a classifier saved in format 1 holds: refit it, and save it again"


def shapes(params: Params) -> dict[str, list[tuple[int, ...]]]:
    return {name: [a.shape for a in net] for name, net in params.items()}


class BSSLClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for a few labeled rows among many unlabeled ones.

    It is label propagation, which the paper's networks learn to reproduce.

    Parameters
    ----------
    additions : True trains on pseudo-labels from a graph; False on the paper's objective.
    class_prior : the classes' known shares of the rows, by class or in the order of classes_.
    standardize : False keeps the numeric columns' relative scales, as principal components need.
    hidden, n_latent : the widths of every network's hidden layers, and the dimensions of z.
    steps, batch_size, learning_rate : Adam's schedule. None chooses by the table and `additions`.
    warm_start : start from the last fit's weights, if the classes and categories are the same.
    verbose : show a progress bar.
    random_state : an integer makes the fit, and so all predictions, repeat on one machine.
    """

    def __init__(
        self,
        *,
        additions: bool = True,
        class_prior: Any = None,
        standardize: bool = True,
        hidden: Sequence[int] = (128, 128),
        n_latent: int = 8,
        steps: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.additions = additions
        self.class_prior = class_prior
        self.standardize = standardize
        self.hidden = hidden
        self.n_latent = n_latent
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        # As for OneHotEncoder, this covers text. The tag `string` would promise to take any object.
        tags.input_tags.categorical = True
        return tags

    def fit(self, X: Any, y: Any) -> BSSLClassifier:
        """y is -1, None, NaN, "" or "?" for an unlabeled row. A failed fit changes nothing."""
        last = self if self.warm_start and hasattr(self, "model_") else None
        if last:
            last._split(X, reset=False)  # the columns must not have changed
        fitted, seed = clone(self), check_random_state(self.random_state).randint(2**31)
        with np.errstate(under="ignore"):
            fitted._fit(X, y, last, np.random.default_rng(seed))
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update({name: a for name, a in vars(fitted).items() if name.endswith("_")})
        return self

    def _fit(self, X: Any, y: Any, last: BSSLClassifier | None, rng: np.random.Generator) -> None:
        table = self._split(X, reset=True)
        self.columns_ = columns.for_each_column(columns.learn_column, table)
        x = columns.encode(table, self.columns_)
        self.classes_, codes = labels.encode_labels(y, len(x))
        require(x.size, "X has no column that can be used")
        prior = None
        if self.class_prior is not None:
            prior = labels.read_prior(self.class_prior, self.classes_)
        scaling = learn_scaling(x, self.columns_, self.standardize)
        warn_of_markers(x, scaling, self.columns_, [cells.name for cells in table])
        self.labeled_ = acquisition.LabeledRows.of(scaling.complete(x), np.flatnonzero(codes >= 0))

        rows = training.training_positions(codes, self.additions, rng)
        scaled = scaling.apply(with_class_medians(x[rows], codes[rows], scaling))
        refuse_markers(scaled, codes[rows], self.classes_)
        self.model_, found = self._train(scaled, codes[rows], scaling, last, rng)
        self.predictor_ = Predictor(self.model_, scaling, found.detector)

        typical = x[rng.permutation(len(x))[:TYPICAL_ROWS]]
        if prior is not None:
            draws = np.hstack([draws for draws, _ in self.predictor_.draws(typical)])
            self.predictor_ = replace(self.predictor_, class_weights=weights_to_match(draws, prior))
        self.diagnosis_: Diagnosis | None = Diagnosis(
            trust=found.trust if self.additions else 1.0,
            label_shares=self._shares(codes[codes >= 0]),
            predicted_shares=self._shares(self.predictor_.probabilities(typical).argmax(axis=1)),
            suspects=rows[found.suspects].tolist(),
        )

    def _train(
        self,
        x: Array,
        y: Array,
        scaling: Scaling,
        last: BSSLClassifier | None,
        rng: np.random.Generator,
    ) -> tuple[Model, LabelCheck]:
        """A model of the scaled rows x, and the labels' check."""
        rows, n_classes = (x[y >= 0], y[y >= 0], x[y < 0]), len(self.classes_)
        recipe = training.choose_recipe(self, len(x), is_warm=False)
        sizes = recipe.hidden, x.shape[1], n_classes, recipe.n_latent
        ref.check_networks(*sizes, n_rows=recipe.batch_size)
        model = ref.fresh_model(recipe, rows, (scaling.shift, scaling.scale), n_classes, rng)
        if last and self._can_carry_on(last, model):
            recipe = training.choose_recipe(self, len(x), is_warm=True)
            model = replace(model, params=last.model_.params, recipe=recipe)

        found = check_labels(x, y, rng)
        if self.additions:
            if found.trust < LOW_TRUST and np.any(y < 0):
                warnings.warn(
                    "the unlabeled rows were of little or no use: nothing shows that near rows"
                    f" share a label, so they got a weight of {found.trust:.0%}. Label more rows"
                    " or drop irrelevant columns",
                    stacklevel=4,
                )
            probs = pseudo_labels.blend(x, y, found.votes, found.trust, seed=model.seed % 2**32)
            loss = guided_loss(model, x, probs)
        else:
            loss = ref.batch_loss(model, *rows)
        with tqdm(total=int(recipe.steps), disable=not self.verbose, unit="step") as bar:
            model = ref.descend(model, loss, lambda *_: bar.update())
        return replace(model, adam=None), found  # a warm start begins Adam afresh

    def _can_carry_on(self, last: BSSLClassifier, model: Model) -> bool:
        same_table = np.array_equal(self.classes_, last.classes_) and self.columns_ == last.columns_
        return same_table and shapes(model.params) == shapes(last.model_.params)

    def _shares(self, codes: Array) -> dict[Any, float]:
        shares = np.bincount(codes, minlength=len(self.classes_)) / len(codes)
        return dict(zip(self.classes_.tolist(), shares.tolist(), strict=True))

    def _split(self, X: Any, reset: bool) -> list[columns.Cells]:
        """X's columns, whose number and names are recorded if `reset` and otherwise checked."""
        table = columns.split_table(X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = [str(name) for name in getattr(X, "columns", [])]
        if reset:
            self.column_names_ = names
        columns.check_names(names, self.column_names_)
        return table

    def _read(self, X: Any) -> Array:
        check_is_fitted(self)
        return columns.encode(self._split(X, reset=False), self.columns_)

    @np.errstate(under="ignore")
    def predict_proba(self, X: Any) -> Array:
        """Class probabilities, with columns in the order of classes_."""
        x = self._read(X)
        return self.predictor_.probabilities(x)

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy on the rows that have a label."""
        return labels.accuracy(y, self.predict(X), self.classes_, sample_weight)

    @np.errstate(under="ignore")
    def uncertainty(self, X: Any) -> Uncertainty:
        """The entropy of predict_proba, and its split into the model's part and the data's."""
        x = self._read(X)
        return self.predictor_.uncertainty(x)

    @np.errstate(under="ignore")
    def novelty(self, X: Any) -> Array:
        """How unlike any labeled class each row is.

        It is near 0 beside a label, nears 1 in a cluster that has none, and grows without bound
        away from all the training rows.
        """
        x = self._read(X)
        require(self.diagnosis_ is not None, NEEDS_REFIT.format("novelty"))
        detector, scaling = self.predictor_.detector, self.predictor_.scaling
        return detector.novelty(scaling.apply(x), scaling.overshoot(x))

    def diagnose(self) -> Diagnosis:
        """A record to print: the trust in the unlabeled rows, class shares, and suspect labels."""
        check_is_fitted(self)
        if self.diagnosis_ is None:
            raise ValueError(NEEDS_REFIT.format("diagnose"))
        return self.diagnosis_

    @np.errstate(under="ignore")
    def sample(self, n: int, random_state: Any = None) -> tuple[Array, Array]:
        """n generated rows, in the columns and units of X, and their classes.

        The array holds objects if a column is text.
        """
        check_is_fitted(self)
        seed = check_random_state(random_state).randint(2**31)
        x, codes = ref.sample(self.model_, n, seed)
        if self.predictor_.class_weights is not None:  # the networks know nothing of class_prior
            uniforms = np.random.default_rng([seed, 1]).random(n)
            codes = ref.pick_class(self.predictor_.probabilities(x), uniforms)
        return columns.decode(x, self.columns_), self.classes_[codes]

    @np.errstate(under="ignore")
    def query(self, X: Any, n: int = 1, *, strategy: str = "coverage") -> Array:
        """n distinct positions in X of rows to label next, the most useful first.

        strategy is "coverage", "bald", "entropy" or "random". Rows that were labeled in the last
        fit come last, and so do repeats of a row.
        """
        x, choices = self._read(X), acquisition.STRATEGIES
        ref.check_numbers(1, Integral, n=n)
        require(n <= len(x), f"n is {n}, but X has only {len(x)} rows")
        require(strategy in choices, f"strategy must be one of {choices}, not {strategy!r}")
        x = self.predictor_.scaling.complete(x)
        is_labeled = self.labeled_.find(x)
        _, first = np.unique(x, axis=0, return_index=True)
        rng = np.random.default_rng([self.model_.seed, 3, len(self.labeled_.positions)])
        new = rng.permutation(first[~is_labeled[first]])
        picks = new if strategy == "random" else self._pick(x, new, is_labeled, n, strategy, rng)
        in_order = dict.fromkeys([*picks, *new, *range(len(x))])
        return np.array(list(in_order))[:n]

    def _pick(
        self, x: Array, new: Array, is_labeled: Array, n: int, strategy: str, rng: ref.Seed
    ) -> Array:
        """At most n of the positions `new`."""
        predictor, n = self.predictor_, min(int(n), len(new))
        if n == 0:
            return new
        # X may lack the labeled rows. The centres of their groups then stand in for them.
        centres = predictor.detector.centres[predictor.detector.has_label]
        points = np.concatenate([predictor.scaling.apply(x), centres])
        labeled = np.append(np.flatnonzero(is_labeled), np.arange(len(x), len(points)))

        def entropy_of(positions: Array) -> Array:
            return ref.entropy(predictor.probabilities(x[positions]))

        if strategy == "coverage":
            return active.cover_in_rounds(points, n, labeled, entropy_of, rng)
        uncertainty = predictor.uncertainty(x[new])
        scores = uncertainty.model if strategy == "bald" else uncertainty.total
        return new[acquisition.top_spread(points[new], points[labeled], scores, n)]

    def save(self, path: archive.StrPath) -> None:
        """Write the fitted model as an .npz file. It holds no training row."""
        check_is_fitted(self)
        arrays = archive.as_arrays(storage.pack(self))
        self._restore(arrays, "the model to be saved")  # so that no file is written that won't load
        archive.write(path, arrays)

    @classmethod
    def load(cls, path: archive.StrPath) -> BSSLClassifier:
        """The classifier that `save` wrote."""
        file = archive.read(path)
        require(str(file.get("model")) == "classifier", f"{path} is not a saved BSSLClassifier")
        return cls._restore(file, str(path))

    @classmethod
    @np.errstate(under="ignore")
    def _restore(cls, arrays: archive.Arrays, source: str) -> BSSLClassifier:
        try:
            arguments, fitted = storage.unpack(arrays)
            self = cls(**arguments)
            self.__dict__.update(fitted)
            # One prediction makes damage show now, and not at the first use.
            self.predictor_.uncertainty(self.model_.shift[None])
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{source} is incomplete or damaged: {error}") from None
        return self
