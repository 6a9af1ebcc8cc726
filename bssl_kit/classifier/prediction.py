"""From a trained model to class probabilities, and their uncertainty."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import bssl_ref as ref
from bssl_kit.classifier.novelty import NoveltyDetector
from bssl_kit.classifier.scaling import Scaling
from bssl_ref import Array, Model, Uncertainty

CHAINS, GIBBS_STEPS = 20, 5
MATCHING_ROUNDS = 200
MIN_PROBABILITY = 1e-12  # when classes are reweighted, so that none is beyond reach


def reweight(probs: Array, class_weights: Array) -> Array:
    weighted = np.maximum(probs, MIN_PROBABILITY) * class_weights
    return weighted / weighted.sum(axis=-1, keepdims=True)


def weights_to_match(probs: Array, shares: Array) -> Array:
    """The class weights under which the mean of probs, (..., K), is `shares`."""
    probs, weights = probs.reshape(-1, len(shares)), np.ones(len(shares))
    for _ in range(MATCHING_ROUNDS):
        weights = weights * shares / reweight(probs, weights).mean(axis=0)
        weights = weights / weights.max()
    return weights


@dataclass(frozen=True)
class Predictor:
    """Takes encoded rows in the user's units."""

    model: Model
    scaling: Scaling
    detector: NoveltyDetector
    class_weights: Array | None = None

    def draws(self, x: Array) -> Iterator[tuple[Array, Array]]:
        """For each block of rows: every chain's prediction, (chains, B, K), and the familiarity.

        A chain holds one draw of W_y. All rows share the noise, so none depends on the others.
        """
        params, rng = self.model.params, np.random.default_rng([self.model.seed, 2])
        w_y = ref.sample_weights(params, (CHAINS, 1), rng)
        noise = rng.standard_normal((CHAINS, GIBBS_STEPS, 1, ref.count_latent(params)))
        uniforms = rng.random((CHAINS, GIBBS_STEPS, 1))
        for block in ref.blocks(len(x)):
            with np.errstate(all="ignore"):  # only in format 1, which does not clip: see below
                scaled = self.scaling.apply(x[block])
                draws = ref.gibbs_predict(params, scaled, w_y, noise, uniforms).mean(axis=1)
            overflowed = ~np.isfinite(draws).all(axis=(0, 2))
            draws[:, overflowed] = 1 / draws.shape[-1]
            if self.class_weights is not None:
                draws = reweight(draws, self.class_weights)
            overshoot = self.scaling.overshoot(self.scaling.complete(x[block]))
            yield draws, np.where(overflowed, 0.0, self.detector.familiarity(scaled, overshoot))

    def probabilities(self, x: Array) -> Array:
        return np.concatenate([shrink_to_uniform(*block) for block in self.draws(x)])

    def uncertainty(self, x: Array) -> Uncertainty:
        """The model's part is the chains' disagreement, and what a row's unfamiliarity adds."""
        parts = []
        for draws, familiarity in self.draws(x):
            prediction = shrink_to_uniform(draws, familiarity)
            parts.append(ref.split_entropy(prediction, familiarity * ref.entropy(draws)))
        return Uncertainty(*np.hstack(parts))


def shrink_to_uniform(draws: Array, familiarity: Array) -> Array:
    """The chains' mean, (B, K), moved towards even odds as far as a row is unfamiliar."""
    weight = familiarity[:, None]
    return weight * draws.mean(axis=0) + (1 - weight) / draws.shape[-1]
