"""BSSLClassifier: SSLAPD as a scikit-learn estimator. docs/classifier.md is its manual."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

import bssl_ref as ref
from bssl_kit import archive
from bssl_kit.classifier import acquisition, columns, labels, storage, training
from bssl_kit.classifier.diagnosis import Diagnosis
from bssl_kit.classifier.label_check import LabelCheck, check_labels
from bssl_kit.classifier.prediction import Predictor, Uncertainty, weights_to_match
from bssl_kit.classifier.scaling import Scaling, learn_scaling, warn_of_outliers
from bssl_ref import Array, Model, Params, require

__all__ = ["BSSLClassifier", "Uncertainty"]

LOW_TRUST = 0.25  # below this, fit warns
TYPICAL_ROWS = 1000  # the sample on which class shares are matched and reported
NEEDS_REFIT = "{} needs more than a classifier saved in format 1 holds: refit it, and save it again"


def as_generator(random_state: Any) -> np.random.Generator:
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


def shapes(params: Params) -> dict[str, list[tuple[int, ...]]]:
    return {name: [a.shape for a in net] for name, net in params.items()}


class BSSLClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for a few labeled rows among many unlabeled ones.

    Parameters
    ----------
    additions : True trains on pseudo-labels from a graph; False is the paper's objective,
        which trusts every row and label.
    class_prior : the classes' known shares of the rows, by class or in the order of classes_.
        The classes are reweighted until the training rows' mean probabilities are those shares.
    standardize : False keeps the numeric columns' relative scales, as principal components need.
    hidden : the widths of every network's hidden layers.
    n_latent : the dimensions of z.
    steps : Adam steps. None takes 200 to 1,200, by the number of rows, or 2,000 without the
        additions. More give better samples.
    batch_size : rows a step. None takes 256, or 64 unlabeled rows without the additions.
    learning_rate : Adam's first rate. None takes 0.01, or 0.003 without the additions.
    warm_start : start from the last fit's weights, if the classes and categories are the same.
        That halves the default steps.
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
        """y is -1, None, NaN, pd.NA or "" for an unlabeled row. A failed fit changes nothing."""
        last = self if self.warm_start and hasattr(self, "model_") else None
        if last:
            last._split(X, reset=False)  # the columns must not have changed
        fitted = clone(self)
        with np.errstate(under="ignore"):
            fitted._fit(X, y, last, as_generator(self.random_state))
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update({name: a for name, a in vars(fitted).items() if name.endswith("_")})
        return self

    def _fit(self, X: Any, y: Any, last: BSSLClassifier | None, rng: np.random.Generator) -> None:
        table = self._split(X, reset=True)
        self.columns_ = columns.learn_columns(table)
        x = columns.encode(table, self.columns_)
        self.classes_, codes = labels.encode_labels(y, len(x))
        self.labeled_rows_ = x[codes >= 0]
        prior = None
        if self.class_prior is not None:
            prior = labels.read_prior(self.class_prior, self.classes_)
        scaling = learn_scaling(x, self.columns_, self.standardize)
        warn_of_outliers(x, scaling, self.columns_, [cells.name for cells in table])

        model, found = self._train(x, codes, scaling, last, rng)
        self.model_ = replace(model, shift=scaling.shift, scale=scaling.scale)
        self.predictor_ = Predictor(self.model_, scaling, found.detector)

        typical = x[rng.permutation(len(x))[:TYPICAL_ROWS]]
        if prior is not None:
            draws = np.hstack([draws for draws, _ in self.predictor_.draws(typical)])
            self.predictor_ = replace(self.predictor_, class_weights=weights_to_match(draws, prior))
        self.diagnosis_: Diagnosis | None = Diagnosis(
            trust=found.trust,
            label_shares=self._shares(codes[codes >= 0]),
            predicted_shares=self._shares(self.predictor_.probabilities(typical).argmax(axis=1)),
            suspects=found.suspects.tolist(),
            set_aside=found.set_aside.tolist(),
        )

    def _train(
        self,
        x: Array,
        codes: Array,
        scaling: Scaling,
        last: BSSLClassifier | None,
        rng: np.random.Generator,
    ) -> tuple[Model, LabelCheck]:
        """A model of the scaled rows, and the labels' check, with positions in x."""
        rows = training.choose_rows(codes, self.additions, rng)
        scaled, y = scaling.apply(x[rows]), codes[rows]
        schedule = training.choose_schedule(self, len(x), is_warm=False)
        model = training.new_model(self, x.shape[1], y, schedule.batch_size, rng)
        is_warm = last is not None and self._can_carry_on(last, model)
        if last and is_warm:
            model = replace(model, params=last.model_.params)
            schedule = training.choose_schedule(self, len(x), is_warm=True)

        found = check_labels(scaled, y, rng)
        if self.additions:
            if found.trust < LOW_TRUST and np.any(y < 0):
                warnings.warn(
                    "the unlabeled rows were of little or no use: nothing shows that near rows"
                    f" share a label, so they got a weight of {found.trust:.0%}. Label more rows"
                    " or drop irrelevant columns; see diagnose()",
                    stacklevel=4,
                )
            y[found.set_aside] = -1
            loss = training.loss_on_pseudo_labels(model, scaled, y, found.trust, schedule)
        else:  # the paper's objective takes every row and label as it comes
            found = found._replace(trust=1.0, set_aside=found.set_aside[:0])
            loss = training.papers_loss(model, scaled, y, schedule, is_warm)
        found = found._replace(suspects=rows[found.suspects], set_aside=rows[found.set_aside])
        return training.descend(model, loss, schedule, self.verbose), found

    def _can_carry_on(self, last: BSSLClassifier, model: Model) -> bool:
        return (
            np.array_equal(self.classes_, last.classes_)
            and [c.categories for c in self.columns_] == [c.categories for c in last.columns_]
            and shapes(model.params) == shapes(last.model_.params)
        )

    def _shares(self, codes: Array) -> dict[Any, float]:
        shares = np.bincount(codes, minlength=len(self.classes_)) / len(codes)
        return dict(zip(self.classes_.tolist(), shares.tolist(), strict=True))

    def _split(self, X: Any, reset: bool) -> list[columns.Cells]:
        """X's columns, whose number and names are recorded if `reset` and otherwise checked."""
        table = columns.split_table(X)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self.column_names_ = columns.column_names(X)
        columns.check_names(columns.column_names(X), self.column_names_)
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

    @np.errstate(under="ignore")
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy on the rows that have a label."""
        x = self._read(X)
        truth, has_label, _ = labels.split_labels(y)
        require(len(has_label) == len(x), f"X has {len(x)} rows but y has {len(has_label)}")
        require(has_label.any(), "y has no labeled row to score")
        for kind in str, bytes:
            alike = isinstance(truth[0], kind) == isinstance(self.classes_[0], kind)
            require(alike, "y and the fitted classes are not both text or both numbers")
        best = self.predictor_.probabilities(x[has_label]).argmax(axis=1)
        weights = None if sample_weight is None else np.asarray(sample_weight)[has_label]
        return float(np.average(self.classes_[best] == truth, weights=weights))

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
        detector, scaling = self.predictor_.detector, self.predictor_.scaling
        if detector is None:
            raise ValueError(NEEDS_REFIT.format("novelty"))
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
        new = acquisition.new_rows(x, self.labeled_rows_)
        picks = new[self._pick(x[new], min(n, len(new)), strategy)]
        others = np.setdiff1d(np.arange(len(x)), new)
        return np.concatenate([picks, others])[:n]

    def _pick(self, x: Array, n: int, strategy: str) -> Array:
        rng = np.random.default_rng([self.model_.seed, 3, len(self.labeled_rows_)])
        if strategy == "random" or n == 0:
            return rng.permutation(len(x))[:n]
        scaling, uncertainty = self.predictor_.scaling, self.predictor_.uncertainty(x)
        pool, labeled = scaling.apply(x), scaling.apply(self.labeled_rows_)
        if strategy == "coverage":
            weights = uncertainty.total + acquisition.MIN_WEIGHT
            return acquisition.cover(pool, labeled, weights, n, rng)
        scores = uncertainty.model if strategy == "bald" else uncertainty.total
        return acquisition.top_spread(pool, labeled, scores, n)

    def save(self, path: archive.StrPath) -> None:
        """Write the fitted model as an .npz file. It includes a sample of the training rows."""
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
            self.predictor_.uncertainty(self.labeled_rows_[:1])
        except (KeyError, TypeError, ValueError, IndexError) as error:
            raise ValueError(f"{source} is incomplete or damaged: {error}") from None
        return self
