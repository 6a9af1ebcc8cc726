"""Which rows of x each row of q(y|x) belongs to."""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import bssl_ref as ref
from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.rows import Data, Decoded, as_numpy
from bssl_kit.oracle.pytorch.watching import Source
from bssl_ref import Array

CANCELLING_EPSILONS = 100  # a sum of many gradients rounds by several times the dtype's epsilon


class Piece(NamedTuple):
    """Some rows of a classifier's output."""

    source: Source
    rows: slice | Array

    @property
    def logits(self) -> Tensor:
        whole = self.source.leaf if self.source.class_logits is None else self.source.class_logits
        return whole.reshape(-1, whole.shape[-1])[self.rows]


def has_cancelled(left: Tensor, subtracted: Tensor) -> bool:
    """Whether all that is left of a gradient, once another is subtracted, is rounding error."""
    rounding = CANCELLING_EPSILONS * torch.finfo(left.dtype).eps * subtracted.abs().max()
    return bool(left.abs().max() <= rounding)


class ClassifierRows:
    def __init__(
        self,
        classifiers: list[Source],
        gradients: dict[Source, Tensor],
        data: Data,
        decoded: Decoded,
        n_classes: int,
    ) -> None:
        self.classifiers, self.gradients, self.data = classifiers, gradients, data
        self.decoded, self.n_classes = decoded, n_classes

    def merge_repeated_classifiers(self) -> None:
        """A classifier that is run twice on the same rows counts once, with both gradients."""
        for later in reversed(self.classifiers[:]):
            first = next((s for s in self.classifiers if torch.equal(s.leaf, later.leaf)), later)
            if first is not later and len(self.classifiers) > len(self.data.x):
                again = self.gradients.pop(later)
                self.gradients[first] = self.gradients[first] + again
                self.classifiers.remove(later)
                if has_cancelled(self.gradients[first], again):  # it was the declared extra term
                    del self.gradients[first]
                    self.classifiers.remove(first)

    def looks_labeled(self, piece: Piece) -> float:
        """How nearly the gradient there is a cross-entropy's with the labels: 1 at most."""
        gradient = self.gradients[piece.source].reshape(-1, self.n_classes)[piece.rows]
        errors = ref.softmax(as_numpy(piece.logits)) - np.eye(self.n_classes)[self.data.y]
        product = np.linalg.norm(errors) * np.linalg.norm(as_numpy(gradient))
        return float(abs(np.vdot(errors, as_numpy(gradient))) / product) if product else 0.0

    def find_class_logits(self) -> dict[str, Tensor]:
        """Share the classifiers' rows out between the batches."""
        self.merge_repeated_classifiers()
        if not self.classifiers:
            return {}
        if self.data.y is not None:
            ref.require(
                self.data.y.max() < self.n_classes, f"the labels must be below {self.n_classes}"
            )
        ways = []
        for n_batches in range(len(self.data.x), 0, -1):
            for order in permutations(self.data.x, n_batches):
                if pieces := self.pieces_for(order):
                    ways.append(pieces)
        if mixed := self.mixed_pieces():
            ways.append(mixed)
        if not ways:
            raise CannotFollow(
                "it reads a network that is not q(y|x) on the rows given, such as a learned prior."
                " If it classifies labeled rows, pass them as labeled="
            )

        def merit(way: dict[str, Piece]) -> float:
            return self.looks_labeled(way["labeled"]) if "labeled" in way else 1 / 2

        return {rows: piece.logits for rows, piece in max(ways, key=merit).items()}

    def pieces_for(self, order: tuple[str, ...]) -> dict[str, Piece] | None:
        """The classifiers' rows, read as those batches in turn, if they add up."""
        sources, pieces, start = list(self.classifiers), {}, 0
        for rows in order:
            if not sources or sources[0].leaf.shape[-1] != self.n_classes or self.n_classes < 2:
                return None
            pieces[rows] = Piece(sources[0], slice(start, start + len(self.data.x[rows])))
            start += len(self.data.x[rows])
            if start * self.n_classes == sources[0].leaf.numel():
                sources, start = sources[1:], 0
        return None if sources else pieces

    def mixed_pieces(self) -> dict[str, Piece] | None:
        """One classifier's rows, read as both batches mixed in the order that they were decoded."""
        in_order_decoded = list(
            dict.fromkeys(zip(self.decoded.batch, self.decoded.row, strict=True))
        )
        place_of = {row: place for place, row in enumerate(in_order_decoded)}
        n_rows, (source, *others) = sum(map(len, self.data.x.values())), self.classifiers
        if others or not len(place_of) == n_rows == source.leaf.numel() // self.n_classes:
            return None
        return {
            rows: Piece(source, np.array([place_of[rows, i] for i in range(len(x))]))
            for rows, x in self.data.x.items()
        }
