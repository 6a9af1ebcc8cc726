"""Sort the rows of the decoder and of q(y|x) by batch, row and class."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

import bssl_ref as ref
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.data import Data, as_numpy, places_of
from bssl_kit.oracle.pytorch.links import ORDER, Rows, first
from bssl_kit.oracle.pytorch.marks import Source
from bssl_kit.oracle.pytorch.tagging import DRAW, HIGH, NONE, ClassOf, Tags, TagStore
from bssl_ref import Array

SAME_LOGIT = 1e-5
NOT_Q_Y = (
    "the loss reads a layer that is not part of q(z), the decoder or q(y|x) on the rows given. It"
    " may be a learned prior, a classifier of other rows, or one that is run twice with dropout"
)
Stretch = tuple[str, Array]  # decoded rows that follow each other: their one batch, and its rows


@dataclass(frozen=True)
class Decoded:
    """For each row that any decoder call made, in order: whose it is."""

    batch: Array  # "labeled" or "unlabeled"
    row: Array
    classes: Array  # NONE where no network read one
    counts: Array  # False where the loss's gradient is 0


def signatures(tags: Tags) -> Array:
    """A number that tells apart the decodings of different draws, or under different classes."""
    number = np.zeros((), dtype=np.int64) + tags.get((DRAW, HIGH), 0)
    for kind in sorted(kind for kind, end in tags if isinstance(kind, ClassOf) and end == HIGH):
        number = number * (kind.width + 2) + tags[kind, HIGH]
    return number


def counted_rows(rows: Rows, gradients: dict[Source, Tensor], store: TagStore) -> Array:
    """Which decoded rows the loss has a gradient at, from those at the decoder's last layers."""
    counts = np.zeros(rows.count, dtype=bool)
    for source, gradient in gradients.items():
        numbers = np.array(signatures(store.read(source.leaf)), ndmin=gradient.ndim)
        shared = tuple(axis for axis, length in enumerate(numbers.shape) if length == 1)
        has_gradient = (gradient != 0).cpu().numpy().any(axis=shared, keepdims=True)
        counts |= np.isin(signatures(rows.tags), numbers[has_gradient])
    return counts if counts.any() or gradients else ~counts


def tiling(ids: Array, of_batch: Array) -> Array | None:
    """Each row's position in a batch, if these rows are the batch repeated in some order."""
    n, n_rows = len(ids), len(of_batch)
    for inner in range(1, n // n_rows + 1):
        if n % (inner * n_rows) == 0:
            positions = np.arange(n) // inner % n_rows
            if np.array_equal(ids, of_batch[positions]):
                return positions
    return None


def one_by_one(data: Data, ids: Array) -> list[Stretch]:
    """For rows in no regular order, as when one tensor mixes both batches."""
    places = [(rows, np.array([i])) for rows, x in data.x.items() for i in range(len(x))]
    found = places_of(ids, np.concatenate(list(data.ids.values())))
    return [places[at] for at in found]


def stretches(data: Data, ids: Array, classes: Array, taken: set[str]) -> Iterator[list[Stretch]]:
    """Ways to read one call's rows: as one batch, or as one batch and then the other."""
    is_same_x = len(data.x) == 2 and np.array_equal(data.ids["labeled"], data.ids["unlabeled"])

    def stretch(batch: str, part: slice) -> Stretch | None:
        row = tiling(ids[part], data.ids[batch])
        if row is None:
            return None
        if batch == "labeled" and is_same_x and data.y is not None:  # only the classes can tell
            is_unknown = np.all(classes[part] == NONE) and "labeled" not in taken
            if not (is_unknown or np.all(classes[part] == data.y[row])):
                return None
        return batch, row

    ways = [[(batch, slice(None))] for batch in data.x]
    for one, other in [list(data.x), list(data.x)[::-1]] if len(data.x) == 2 else []:
        for end in range(len(data.x[one]), len(ids), len(data.x[one])):
            if (len(ids) - end) % len(data.x[other]) == 0:
                ways.append([(one, slice(end)), (other, slice(end, None))])
    for way in ways:
        found = [s for batch, part in way if (s := stretch(batch, part))]
        if len(found) == len(way):
            yield found


def identify(data: Data, ids: list[Array], classes: list[Array], counts: list[Array]) -> Decoded:
    """The lists have an entry for each call of the decoder."""
    found: list[Stretch] = []
    for its_ids, its_classes in zip(ids, classes, strict=True):
        ways = list(stretches(data, its_ids, its_classes, set(dict(found))))
        ways = ways or [one_by_one(data, its_ids)]
        # Where the two batches are one x, the way that has labeled rows is the telling one.
        found += max(ways, key=lambda way: "labeled" in dict(way))
    batch = np.concatenate([np.full(len(rows), name) for name, rows in found])
    row = np.concatenate([rows for _, rows in found])
    return Decoded(batch, row, np.concatenate(classes), np.concatenate(counts))


def by_row(decoded: Decoded, data: Data, batch: str, n_classes: int) -> Array:
    """The decoded rows of one batch, as (B, copies of each)."""
    positions, n_rows = np.flatnonzero(decoded.batch == batch), len(data.x[batch])
    counted = positions[decoded.counts[positions]]  # code may decode more, and mask some out
    copies = np.bincount(decoded.row[counted], minlength=n_rows)
    if copies[0] > 0 and np.ptp(copies) == 0 and copies[0] % n_classes == 0:
        positions = counted
    if np.ptp(np.bincount(decoded.row[positions], minlength=n_rows)):
        raise CannotFollow(f"it reconstructs some {batch} rows more often than others")
    return positions[np.argsort(decoded.row[positions], kind="stable")].reshape(n_rows, -1)


def under_one_class(decoded: Decoded, data: Data, batch: str) -> Array:
    """The decoded rows of a batch whose classes are not summed over, as (L, B)."""
    positions = by_row(decoded, data, batch, 1)
    classes = decoded.classes[positions]
    if batch == "unlabeled" and np.ptp(classes, axis=1).any():
        raise CannotFollow("each row is tried under several classes, but no q(y|x) gets a gradient")
    if batch == "labeled" and data.y is not None:
        is_wrong = (classes != NONE) & (classes != data.y[:, None])
        if np.all(is_wrong.any(axis=1) & (np.sum(~is_wrong, axis=1) > 1)):
            raise CannotFollow("the labeled rows seem to serve as unlabeled too, but are not in x")
        if (row := first(is_wrong.any(axis=1))) is not None:
            raise Mistaken(
                "class_mismatched",
                f"Labeled row {row} has the label {data.y[row]}, but its bound is computed under"
                f" class {classes[row][is_wrong[row]][0]}.",
            )
    return positions.T


def under_each_class(decoded: Decoded, data: Data, n_classes: int) -> Array:
    """The decoded unlabeled rows, as (L, K, B)."""
    positions = by_row(decoded, data, "unlabeled", n_classes)
    classes, (n_rows, n_copies) = decoded.classes[positions], positions.shape
    n_draws, left_over = divmod(n_copies, n_classes)
    if np.all(classes == NONE) and left_over:  # no network reads y, so one decoding serves all
        return np.broadcast_to(positions.T[:, None], (n_copies, n_classes, n_rows))
    if np.all(classes == NONE):  # the gradients fit only if the copies are scored in this order
        classes = np.broadcast_to(np.arange(n_copies) % n_classes, classes.shape)
    expected = np.repeat(np.arange(n_classes), n_draws)
    row = 0 if left_over else first(np.any(np.sort(classes) != expected, axis=1))
    if row is not None and all(np.any(classes == k, axis=1).all() for k in range(n_classes)):
        raise CannotFollow("it decodes each row more often under some classes than under others")
    if row is not None:
        raise Mistaken(
            "classes_not_enumerated",
            f"Row {row} of x is decoded under the classes {classes[row].tolist()}, where each of"
            f" {n_classes} is due equally often. {ORDER}",
        )
    by_class = np.take_along_axis(positions, np.argsort(classes, kind="stable"), axis=1)
    return by_class.reshape(n_rows, n_classes, n_draws).T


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
