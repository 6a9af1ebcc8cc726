"""What a user's code computed on one batch, in the reference's conventions.

recorded/ reads a Record from a dict of keys, and pytorch/ from one call of a loss.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bssl_kit.oracle.declared import Declared
from bssl_kit.oracle.mistakes.entry import MISTAKES, Mistake, Sizes
from bssl_ref import Array, Terms

WEIGHTS = "weights"  # stands where "labeled" or "unlabeled" would, for what belongs to no batch
Slopes = dict[tuple[str, str], Array]  # gradients, by batch and name of the output


@dataclass(frozen=True)
class Batch:
    x: Array  # (B, D)
    y_one_hot: Array  # as labeled_elbo takes it
    outputs: Terms  # q_y_logits is (B, K); the rest are (L, B, ...), or (L, K, B, ...)

    @property
    def is_enumerated(self) -> bool:
        return "z" in self.outputs and self.outputs["z"].ndim == 4

    @cached_property
    def fixed_variance(self) -> float:
        """The decoder's variance if it is the same everywhere, and otherwise 1."""
        log_var = self.outputs.get("p_x_log_var")
        return 1.0 if log_var is None or np.ptp(log_var) else float(np.exp(log_var.flat[0]))


class Gradient(NamedTuple):
    """The user's gradient at one tensor, and the size of the rounding in getting it."""

    key: str
    value: Array
    rounding: float = 0.0


def of_each(posterior: Terms, name: str) -> list[Array]:
    """Each Bayesian array's "mean", "log_var" or "draw", in one order. There may be no draws."""
    arrays = [key.removesuffix("/mean") for key in posterior if key.endswith("/mean")]
    return [posterior[f"{array}/{name}"] for array in arrays if f"{array}/{name}" in posterior]


@dataclass(frozen=True, eq=False)
class View:
    """The user's gradients at one network, under one reading of what its outputs mean."""

    gradients: list[Gradient]
    pull_back: Callable[[Slopes], list[Array]]  # the reference's gradients, at the same tensors
    outputs: Callable[[], dict[str, Terms]] = dict  # those that differ from the batches'
    mistake: Mistake | None = None  # what is wrong, if this is the view that fits


@dataclass(frozen=True)
class Record:
    model: str
    precision: str
    declared: Declared
    batches: dict[str, Batch]  # "labeled", "unlabeled" or both
    results: Terms  # the user's losses and values, by key
    posterior: Terms = field(default_factory=dict)  # <array>/mean, /log_var and perhaps /draw
    differentiated: str | None = None  # the result that the gradients are of
    views: dict[str, list[View]] = field(default_factory=dict)  # by network, the likeliest first
    has_every_gradient: bool = False
    knows_variance: bool = True  # False for a bare squared error
    has_alpha_on_mean: bool = False  # although the bounds are summed
    was_watched: bool = False  # True if we, and not the user, said which model this is

    @property
    def bounds(self) -> dict[str, Batch]:
        """The batches that have a bound. Labeled rows may have only q(y|x)."""
        return {rows: batch for rows, batch in self.batches.items() if "z" in batch.outputs}

    @property
    def likelihood(self) -> str:
        is_bernoulli = any("p_x_logits" in batch.outputs for batch in self.batches.values())
        return "bernoulli" if is_bernoulli else "gaussian"

    @cached_property
    def possible_mistakes(self) -> list[Mistake]:
        return [mistake for mistake in MISTAKES if mistake.applies_to(self.model, self.likelihood)]

    def factor_mistakes(self, term: str, rows: str) -> dict[Mistake, float]:
        """The catalogue's factors on a term, or on a batch's bound, that change it there."""
        sizes, mistakes = self.sizes(rows), self.possible_mistakes
        factors = {m: m.factor(sizes) for m in mistakes if m.factor and term in m.terms}
        return {mistake: factor for mistake, factor in factors.items() if factor != 1}

    @property
    def has_several_draws(self) -> bool:
        return any(len(batch.outputs["z"]) > 1 for batch in self.bounds.values())

    def sizes(self, rows: str) -> Sizes:
        """For WEIGHTS, the sizes are the last batch's."""
        n_weights = sum(mean.size for mean in of_each(self.posterior, "mean"))
        if not self.batches:
            return Sizes(n_weights=n_weights)
        rows = list(self.batches)[-1] if rows == WEIGHTS else rows
        batch, declared = self.batches[rows], self.declared
        z = self.bounds.get(rows, self.batches.get("unlabeled", batch)).outputs["z"]
        labeled_weight = 1 if declared.labeled_weight is None else declared.labeled_weight
        all_rows = labeled_weight * (declared.n_labeled or 0) + (declared.n_unlabeled or 0)
        return Sizes(
            features=batch.x.shape[1],
            classes=batch.y_one_hot.shape[-1],
            latent=z.shape[-1],
            samples=len(z),
            rows=len(batch.x),
            total=int(declared.total(rows) or len(batch.x)),
            all_rows=all_rows or 1,
            labeled_weight=labeled_weight,
            kl_z_weight=declared.kl_z_weight,
            n_weights=n_weights,
            variance=batch.fixed_variance,
        )
