"""Recognise, by their values, the rows of x and the classes where they enter the model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.pytorch import tagging
from bssl_kit.oracle.pytorch.data import Data, as_numpy
from bssl_kit.oracle.pytorch.functions import JOINS, LINEAR_MAPS, LOOKUPS, PRODUCTS, SUMS, Call
from bssl_kit.oracle.pytorch.marks import Marks
from bssl_kit.oracle.pytorch.tagging import HIGH, ROW, ClassOf, Tags, TagStore, tagged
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
    return tagged(ROW, ids) | tagged(tagging.BYPASS)


def of_x(tensor: Tensor, data: Data) -> Tags:
    """No tags, unless it holds rows of x.

    A constant or a one-hot can equal a row by chance, so one row counts only as a whole batch.
    """
    ids = data.ids_in(tensor)
    if ids is None or (tensor.min() == tensor.max() and len(data.known) > 1):
        return {}
    is_row_by_row = any(tensor.shape[:i].numel() == len(ids) for i in range(tensor.ndim))
    has_a_batch = any(np.isin(of_batch, ids).all() for of_batch in data.ids.values())
    return of_rows(ids, tensor.shape) if has_a_batch or (is_row_by_row and np.ptp(ids)) else {}


def of_classes(tensor: Tensor) -> Tags:
    """For one-hot vectors or planes, however scaled or smoothed, or a column of class numbers.

    A vector that has no hot entry gets the number after the last class.
    """
    values = as_numpy(tensor)
    is_planes = values.ndim == IMAGE_AXES and np.all(values == values[..., :1, :1])
    vectors = values[..., 0, 0] if is_planes else values
    spread = (..., None, None, None) if is_planes else (..., None)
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


def of_x_and_classes(tensor: Tensor, data: Data) -> Tags:
    """For x and y that were joined before the call, in either order."""
    d = data.n_features
    if tensor.shape[-1] > d:
        for x, y in (tensor[..., :d], tensor[..., d:]), (tensor[..., -d:], tensor[..., :-d]):
            if tags := of_x(x, data):
                return tags | (of_classes(y) or tagged(tagging.UNKNOWN_INPUT))
    return {}


def of_untagged_columns(tensor: Tensor, tags: Tags) -> Tags:
    """For a y that was written into a layer's input, beside x or z."""
    is_tagged = np.zeros(tensor.shape[-1], dtype=bool)
    for a in tags.values():
        is_tagged |= a.reshape(-1, a.shape[-1]).any(axis=0)
    if is_tagged.all():
        return {}
    return of_classes(tensor.detach()[..., ~is_tagged]) or tagged(tagging.UNKNOWN_INPUT)


class Inputs:
    """Starts the tags, on the operands of each call."""

    def __init__(self, data: Data, tags: TagStore) -> None:
        self.data, self.tags = data, tags
        self.class_widths: set[int] = set()  # of the one-hot vectors and embeddings

    def is_constant(self, tensor: Tensor, marks: Marks) -> bool:
        """Not computed from the model, nor from x."""
        return not marks.sources and (ROW, HIGH) not in self.tags.read(tensor)

    def tag_x(self, call: Call) -> None:
        for tensor, marks in call.pairs():
            if self.is_constant(tensor, marks) and (tags := of_x(tensor, self.data)):
                # A slice of a data set is copied, since tags lie beside the whole of its memory.
                is_slice = tagging.memory_size(tensor) != tensor.numel() and not call.is_in_place
                copy = tensor.clone() if is_slice else tensor
                self.tags.write(copy, tags)
                call.substitute(tensor, copy)
                call.operands = [copy if t is tensor else t for t in call.operands]

    def tag_summary(self, operand: Tensor, result: Any) -> None:
        """A decoder may be told one number about each row, as scVI's is told its total count."""
        if isinstance(result, Tensor) and result.numel() * self.data.n_features == operand.numel():
            tags = tagging.only(self.tags.read(result), ROW)
            self.tags.write(result, tags and tags | tagged(tagging.SUMMARY))

    def tag_inputs(self, call: Call) -> None:
        """The function is given a tagged copy, since the same tensor may serve other ends later."""
        for tensor, marks in call.pairs():
            if tensor.ndim and (tags := self.input_tags(call, tensor, marks)):
                copy = tensor.clone()
                self.tags.write(copy, tagging.union([self.tags.read(tensor), tags]))
                call.substitute(tensor, copy)
                self.class_widths |= {kind.width for kind, _ in tags if isinstance(kind, ClassOf)}

    def input_tags(self, call: Call, tensor: Tensor, marks: Marks) -> Tags:
        """What one operand brings into a network, and has no tag for yet."""
        now, tags = call.joint, self.tags.read(tensor)
        if call.name in LOOKUPS:
            index = call.args[1] if len(call.args) > 1 else 0  # or index_select's axis
            first = index[0] if isinstance(index, tuple) else index
            picks_rows = isinstance(first, Tensor) or first in (0, -tensor.ndim)
            if not (marks.is_weights and tensor.ndim > 1 and call.is_layer_function and picks_rows):
                return {}
            classes = np.arange(len(tensor)).reshape(-1, *[1] * (tensor.ndim - 1))
            return tagged(ClassOf(len(tensor)), classes)  # row k of an embedding is class k
        is_mapped = call.name in LINEAR_MAPS and any(m.is_weights for m in call.marks)
        if is_mapped and (ROW, HIGH) in tags:
            return of_untagged_columns(tensor, tags)
        if marks.sources or tags:
            return {}
        if is_mapped or call.name in JOINS:
            found = of_classes(tensor) or of_x_and_classes(tensor, self.data)
            found = found or of_altered_x(tensor, self.data) or tagged(tagging.UNKNOWN_INPUT)
            is_read = is_mapped or not all(self.is_constant(*pair) for pair in call.pairs())
            return found if is_read or (ROW, HIGH) in found else {}
        is_gate = call.name in SUMS | PRODUCTS and now.has_layer and not marks.noise
        is_gate = is_gate and not now.reconstructions and tensor.ndim > 1 and tensor.shape[-1] > 1
        return of_classes(tensor) if is_gate and tensor.any() else {}
