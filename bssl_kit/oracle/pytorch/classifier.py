"""Share the rows of q(y|x) out between the batches."""

from itertools import permutations

import numpy as np
import torch
from torch import Tensor

import bssl_ref as ref
from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.data import Data, as_numpy, places_of
from bssl_kit.oracle.pytorch.marks import Source
from bssl_ref import Array

PARALLEL = 1e-4  # the most that the cosine of two parallel vectors falls short of 1
SAME_LOGIT = 1e-5
NOT_Q_Y = (
    "the loss reads a layer that is not part of q(z), the decoder or q(y|x) on the rows given. It"
    " may be a learned prior, a classifier of other rows, or one that is run twice with dropout"
)


def stacked(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])


def likeness_to_cross_entropy(logits: Array, gradient: Array, y: Array) -> float:
    """1 if the gradient is that of a cross-entropy with the labels, and otherwise less."""
    errors = ref.softmax(logits) - np.eye(logits.shape[-1])[y]
    product = np.linalg.norm(errors) * np.linalg.norm(gradient)
    return float(abs(np.vdot(errors, gradient)) / product) if product else 0.0


def classified(data: Data, ids: Array) -> list[str]:
    return [rows for rows in data.x if np.isin(data.ids[rows], ids).all()]


def rows_by_batch(data: Data, ids: Array, logits: Array, gradient: Array) -> dict[str, Array]:
    """For each batch that was classified, which row of the classifier's output each row has.

    The result is empty unless each row of that output is used exactly once.
    """
    ways = []
    for order in permutations(classified(data, ids)):
        places = places_of(np.concatenate([[], *(data.ids[rows] for rows in order)]), ids)
        if np.array_equal(np.sort(places), np.arange(len(ids))):
            by_batch = np.split(places, [len(data.x[order[0]])])
            ways.append(dict(zip(order, by_batch, strict=False)))

    def merit(way: dict[str, Array]) -> float:
        """Where a row is in both batches, only the gradient tells its two copies apart."""
        if "labeled" not in way or data.y is None:
            return 1 / 2
        return likeness_to_cross_entropy(logits[way["labeled"]], gradient[way["labeled"]], data.y)

    return max(ways, key=merit, default={})


def fold_copies(
    data: Data, ids: Array, layers: list[Source], gradients: dict[Source, Tensor]
) -> dict[str, Array]:
    """Like rows_by_batch, for a row that is classified several times, or once for both batches.

    The gradients of all its copies are moved to the first.
    """
    distinct, first, which = np.unique(ids, return_index=True, return_inverse=True)
    logits = as_numpy(stacked([layer.logits for layer in layers]))
    batches = classified(data, ids)
    is_whole = np.isin(distinct, np.concatenate([[], *(data.ids[rows] for rows in batches)])).all()
    if not (is_whole and np.allclose(logits, logits[first[which]], atol=SAME_LOGIT)):
        raise CannotFollow(NOT_Q_Y)
    each = stacked([gradients[layer] for layer in layers])
    folded = torch.zeros_like(each).index_add(0, torch.tensor(first[which]).to(each.device), each)
    pieces = folded.flatten().split([layer.leaf.numel() for layer in layers])
    for layer, piece in zip(layers, pieces, strict=True):
        gradients[layer] = piece.reshape(layer.leaf.shape)
    return {rows: first[np.searchsorted(distinct, data.ids[rows])] for rows in batches}


def misread_label(logits: Tensor, gradient: Tensor, classes: Array) -> tuple[int, int] | None:
    """A row whose gradient is a cross-entropy's with another class than its own, and that class."""
    gradients, probs = as_numpy(gradient), ref.softmax(as_numpy(logits))
    scored = gradients.argmin(axis=1)
    errors = probs - np.eye(probs.shape[1])[scored]
    lengths = np.linalg.norm(errors, axis=1) * np.linalg.norm(gradients, axis=1)
    is_cross_entropy = np.sum(errors * gradients, axis=1) >= (1 - PARALLEL) * lengths
    wrong = np.flatnonzero(is_cross_entropy & (scored != classes) & (lengths > 0))
    if np.median(is_cross_entropy) < 1 or not len(wrong):
        return None
    return int(wrong[0]), int(scored[wrong[0]])
