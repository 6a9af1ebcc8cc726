"""Recognise, by their values, the rows of x and the classes where they enter the model."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.pytorch.data import Data, as_numpy
from bssl_kit.oracle.pytorch.tags import BYPASS, ROW, UNKNOWN_INPUT, ClassOf, Tags, tagged
from bssl_ref import Array

IMAGE_AXES = 4
ROWS_AT_ONCE = 256  # whose distances to every row of a batch are held together


def of_rows(ids: Array, shape: torch.Size) -> Tags:
    """The tags of a tensor that holds those rows of x in turn."""
    n_axes = next((i for i in range(len(shape)) if shape[:i].numel() == len(ids)), None)
    if n_axes is None:
        ids = np.repeat(ids, shape.numel() // len(ids)).reshape(shape)
    else:
        ids = ids.reshape(*shape[:n_axes], *[1] * (len(shape) - n_axes))
    return tagged(ROW, ids) | tagged(BYPASS)


def of_x(tensor: Tensor, data: Data) -> Tags:
    """No tags, unless it holds rows of x. One row alone could be a constant, such as all zeros."""
    ids = data.ids_in(tensor)
    is_x = ids is not None and (np.ptp(ids) > 0 or len(data.known) == 1)
    return of_rows(ids, tensor.shape) if ids is not None and is_x else {}


def of_table(table: Tensor) -> Tags:
    """Row k of an embedding stands for class k."""
    return tagged(ClassOf(len(table)), np.arange(len(table)).reshape(-1, *[1] * (table.ndim - 1)))


def of_classes(tensor: Tensor) -> Tags:
    """For one-hot vectors or planes, however scaled or smoothed, or a column of class numbers.

    A vector that has no hot entry gets the number after the last class.
    """
    values = as_numpy(tensor)
    is_planes = values.ndim == IMAGE_AXES and np.all(values == values[..., :1, :1])
    vectors, spread = (
        (values[..., 0, 0], (..., None, None, None)) if is_planes else (values, (..., None))
    )
    width, low, high = vectors.shape[-1], vectors.min(), vectors.max()
    if width == 1 and low >= 0 and np.all(vectors % 1 == 0):
        return tagged(ClassOf(1), vectors[..., 0][spread])
    is_hot = (vectors == high) & (high > min(low, 0))
    if width == 1 or np.any(~is_hot & (vectors != low)) or np.any(is_hot.sum(axis=-1) > 1):
        return {}
    classes = np.where(is_hot.any(axis=-1), is_hot.argmax(axis=-1), width)
    return tagged(ClassOf(width), classes[spread])


def standardised(rows: Array) -> Tensor:
    spread = rows.std(axis=0)
    return torch.from_numpy((rows - rows.mean(axis=0)) / np.where(spread > 0, spread, 1))


def of_altered_x(tensor: Tensor, data: Data) -> Tags:
    """For rows that were rescaled or given noise before the call.

    Each is taken for the row that it lies nearest, if that uses all of a batch equally often.
    """
    if tensor.numel() % data.n_features:
        return {}
    rows = as_numpy(tensor).reshape(-1, data.n_features)
    for x in [*data.x.values(), np.concatenate(list(data.x.values()))]:
        if len(rows) % len(x) or len(x) < 2:
            continue
        blocks, batch, ids = standardised(rows).split(ROWS_AT_ONCE), standardised(x), data.ids_of(x)
        nearest = torch.cat([torch.cdist(block, batch).argmin(dim=1) for block in blocks]).numpy()
        if np.array_equal(np.sort(ids[nearest]), np.sort(ids).repeat(len(rows) // len(x))):
            return of_rows(ids[nearest], tensor.shape)
    return {}


def of_input(tensor: Tensor, data: Data) -> Tags:
    """For a constant that a network reads, and that was not computed from x during the call."""
    return of_classes(tensor) or of_altered_x(tensor, data) or tagged(UNKNOWN_INPUT)
