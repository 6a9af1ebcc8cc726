"""Which row of x, which class and which draw of z each decoded row belongs to."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.mistakes.classes import classes_not_enumerated
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.watching import Draw, Reconstruction, Source
from bssl_ref import Array

SAME_ROW = 1e-6  # the most that two fingerprints of one row differ, relative to the largest
UNKNOWN = -1


def as_numpy(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float64).numpy()


def fingerprints(rows: Array) -> Array:
    """One number for each row. Two rows that differ almost surely get different numbers."""
    return rows @ np.random.default_rng(0).uniform(1, 2, rows.shape[1])


class Stretch(NamedTuple):
    """Decoded rows that follow each other, and are all of one batch."""

    batch: str
    row: Array


class Data:
    """The batches that the user passed, with each row flattened."""

    def __init__(self, x: dict[str, Array], y: Array | None) -> None:
        self.x, self.y = x, y
        self.n_features = next(iter(x.values())).shape[1]
        self.prints = {rows: fingerprints(a) for rows, a in x.items()}
        self.tolerance = SAME_ROW * max(fingerprints(np.abs(a)).max() for a in x.values())

    def prints_of(self, tensor: Tensor) -> Array:
        return fingerprints(as_numpy(tensor).reshape(-1, self.n_features))

    def as_data(self, tensor: Tensor) -> Tensor | None:
        """The rows of x that the tensor holds, whether as x, as -x or as 1 - x."""
        if tensor.numel() % self.n_features:
            return None
        known = np.concatenate(list(self.prints.values()))
        prints, of_ones = self.prints_of(tensor), fingerprints(np.ones((1, self.n_features)))
        for sign, shift in (1, 0), (-1, 0), (-1, 1):
            distances = np.abs(
                np.unique(sign * prints + shift * of_ones)[: len(known) + 1, None] - known
            )
            if np.all(distances.min(axis=1) <= self.tolerance):
                return tensor if sign > 0 else shift - tensor.double()
        return None

    def tiling(self, prints: Array, rows: str) -> Array | None:
        """Each row's position in that batch, if these rows are the batch repeated in some order."""
        n, n_rows = len(prints), len(self.x[rows])
        for inner in range(1, n // n_rows + 1):
            if n % (inner * n_rows) == 0:
                positions = np.arange(n) // inner % n_rows
                if np.all(np.abs(prints - self.prints[rows][positions]) <= self.tolerance):
                    return positions
        return None

    def one_by_one(self, prints: Array) -> list[Stretch]:
        """For rows in no regular order, as when one tensor mixes both batches."""
        places = [(rows, i) for rows, x in self.x.items() for i in range(len(x))]
        known = np.concatenate(list(self.prints.values()))
        matches = np.abs(prints[:, None] - known) <= self.tolerance
        if np.any(matches.sum(axis=1) != 1):
            raise CannotFollow(
                "its rows come in no regular order, and some are equal. Drop repeats"
            )
        return [Stretch(places[at][0], np.array([places[at][1]])) for at in matches.argmax(axis=1)]


@dataclass(frozen=True)
class Decoded:
    """For each row that any decoder call made, in order: whose it is."""

    batch: Array  # "labeled" or "unlabeled"
    row: Array
    classes: Array  # UNKNOWN where no one-hot vector or index was seen
    counts: Array  # False where the loss's gradient is 0


def leading_shape(shape: torch.Size, n_rows: int) -> torch.Size | None:
    """The first axes, if they hold n_rows between them and others are left."""
    return next((shape[:i] for i in range(len(shape)) if math.prod(shape[:i]) == n_rows), None)


def classes_of(reconstruction: Reconstruction, n_rows: int, n_classes: int) -> Array:
    """The class that each decoded row was given. Labels that the decoder read itself come first."""
    encoders = set().union(*(draw.marks.labels for draw in reconstruction.marks.draws))
    shape = leading_shape(reconstruction.output.shape, n_rows) or (n_rows,)
    for group in reconstruction.marks.labels - encoders, encoders:
        fitting = []
        for labels in group:
            classes = labels.classes.cpu().numpy()
            if labels.n_classes not in (None, n_classes) or classes.max() >= n_classes:
                continue
            ends = zip(classes.shape[::-1], shape[::-1], strict=False)
            if classes.size == n_rows:
                fitting.append(classes.ravel())
            elif classes.ndim <= len(shape) and all(a in (1, b) for a, b in ends):
                fitting.append(np.broadcast_to(classes, shape).ravel())
        if fitting and all(np.array_equal(classes, fitting[0]) for classes in fitting):
            return fitting[0]
    return np.full(n_rows, UNKNOWN)


def stretches(
    data: Data, prints: Array, classes: Array, taken: set[str]
) -> Iterator[list[Stretch]]:
    """Ways to read one call's rows: as one batch, or as one batch and then the other."""

    def stretch(batch: str, part: slice) -> Stretch | None:
        row = data.tiling(prints[part], batch)
        if row is None:
            return None
        is_same_x = len(data.x) == 2 and np.array_equal(data.x["labeled"], data.x["unlabeled"])
        if batch == "labeled" and is_same_x and data.y is not None:  # only the classes can tell
            is_unknown = np.all(classes[part] == UNKNOWN) and "labeled" not in taken
            return (
                Stretch(batch, row) if is_unknown or np.all(classes[part] == data.y[row]) else None
            )
        return Stretch(batch, row)

    ways = [[(batch, slice(None))] for batch in data.x]
    for first, second in [list(data.x), list(data.x)[::-1]] if len(data.x) == 2 else []:
        for end in range(len(data.x[first]), len(prints), len(data.x[first])):
            ways.append([(first, slice(end)), (second, slice(end, None))])
    for way in ways:
        found = [s for batch, part in way if (s := stretch(batch, part))]
        if len(found) == len(way):
            yield found


def counted_rows(
    reconstruction: Reconstruction, n_rows: int, gradients: dict[Source, Tensor]
) -> Array:
    for source in reconstruction.marks.sources & gradients.keys():
        if source.leaf.numel() % n_rows == 0:
            return as_numpy(gradients[source].reshape(n_rows, -1).any(dim=1)) > 0
    return np.ones(n_rows, dtype=bool)


def identify(
    data: Data,
    reconstructions: list[Reconstruction],
    n_classes: int,
    gradients: dict[Source, Tensor],
) -> Decoded:
    found: list[Stretch] = []
    classes, counts = [], []
    for reconstruction in reconstructions:
        prints = data.prints_of(reconstruction.target)
        classes.append(classes_of(reconstruction, len(prints), n_classes))
        counts.append(counted_rows(reconstruction, len(prints), gradients))
        ways = list(stretches(data, prints, classes[-1], {s.batch for s in found}))
        ways = ways or [data.one_by_one(prints)]
        # Where the two batches are one x, the way that has labeled rows is the telling one.
        found += max(ways, key=lambda way: any(s.batch == "labeled" for s in way))
    batch = np.concatenate([np.full(len(s.row), s.batch) for s in found])
    row = np.concatenate([s.row for s in found])
    return Decoded(batch, row, np.concatenate(classes), np.concatenate(counts))


def arrangement(decoded: Decoded, data: Data, batch: str, n_classes: int | None) -> Array:
    """The decoded rows of one batch, as (L, B), or as (L, K, B) if n_classes is given."""
    positions, n_rows = np.flatnonzero(decoded.batch == batch), len(data.x[batch])
    counted = positions[decoded.counts[positions]]  # code may decode more, and mask some out
    copies = np.bincount(decoded.row[counted], minlength=n_rows)
    if copies[0] > 0 and np.ptp(copies) == 0 and copies[0] % (n_classes or 1) == 0:
        positions = counted
    if np.ptp(np.bincount(decoded.row[positions], minlength=n_rows)):
        raise CannotFollow(f"it reconstructs some {batch} rows more often than others")
    by_row = positions[np.argsort(decoded.row[positions], kind="stable")].reshape(n_rows, -1)
    classes, n_copies = decoded.classes[by_row], by_row.shape[1]
    if n_classes is None:
        if batch == "unlabeled" and np.ptp(classes, axis=1).any():
            raise CannotFollow(
                "each row is tried under several classes, but no q(y|x) gets a gradient"
            )
        return by_row.T
    n_draws, left_over = divmod(n_copies, n_classes)
    if np.any(classes == UNKNOWN):  # then the classes are taken to come in order
        classes = np.broadcast_to(np.arange(n_copies) % n_classes, classes.shape)
    if left_over or np.any(np.sort(classes) != np.repeat(np.arange(n_classes), n_draws)):
        seen = ", ".join(map(str, decoded.classes[by_row[0]]))
        detail = f"Its first row is decoded {n_copies} time(s), for {n_classes} classes"
        raise Mistaken(
            classes_not_enumerated, f"{detail}." if "-" in seen else f"{detail}: as {seen}."
        )
    by_class = np.take_along_axis(by_row, np.argsort(classes, kind="stable"), axis=1)
    return by_class.reshape(n_rows, n_classes, n_draws).T


def z_width(draw: Draw, n_decoded: int) -> int:
    """Z. It is the last axis, unless z is a small image for each decoded row."""
    shape = leading_shape(draw.z.shape, n_decoded)
    return draw.z.shape[-1] if shape is None else draw.z.numel() // n_decoded


def z_positions(draws: list[Draw], rows: Array, first_layers: list[Source]) -> Array:
    """For each row of one decoder call, its place among the rows of its draws, end to end."""
    width = z_width(draws[0], len(rows))
    if any(draw.z.numel() % width for draw in draws):
        raise CannotFollow("the decoder reads several latent variables")
    z = np.concatenate([as_numpy(draw.z).reshape(-1, width) for draw in draws])
    place_of = {row.tobytes(): place for place, row in enumerate(z)}
    for layer in first_layers:  # look for z itself in what the decoder was given
        if layer.first_input is None or layer.first_input.numel() % len(rows):
            continue
        given = as_numpy(layer.first_input).reshape(len(rows), -1)
        for start in range(given.shape[1] - width + 1):
            block = given[:, start : start + width]
            if block[0].tobytes() in place_of:
                places = [place_of.get(row.tobytes(), UNKNOWN) for row in block]
                if set(places) == set(range(len(z))):
                    return np.array(places)
    if len(draws) == 1 and len(z) == len(rows):
        return np.arange(len(rows))
    if len(draws) == 1 and len(z) == rows.max() + 1:  # one z for each row of x
        return rows
    raise CannotFollow("the decoder reads several latent variables, or a sampled y")
