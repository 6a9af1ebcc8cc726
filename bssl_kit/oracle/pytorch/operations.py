"""Carry tags through PyTorch's primitive operations, which every function and layer is made of."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bssl_kit.oracle.pytorch import CannotFollow, tagging
from bssl_kit.oracle.pytorch.tagging import ROW, Span, Tags, pooled, span, union


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


OVERWRITES = words("normal_ uniform_ bernoulli_ exponential_ random_ zero_ fill_")
ENTRYWISE = words(  # besides those that PyTorch itself calls pointwise
    "to_copy clone bernoulli normal poisson native_dropout masked_fill relu elu celu gelu silu mish"
    " leaky_relu prelu_kernel rrelu_with_noise hardtanh hardsigmoid hardswish hardshrink softshrink"
    " softplus threshold log_sigmoid_forward floor_divide rsub tril triu mse_loss smooth_l1_loss"
    " huber_loss binary_cross_entropy binary_cross_entropy_with_logits copy"
)
MOVES = words(
    "cat stack repeat roll flip where index index_select gather take embedding masked_select"
    " index_put index_put_impl index_copy index_add scatter masked_scatter constant_pad_nd"
    " diag_embed"
)
MATRIX_PRODUCTS = words("mm bmm addmm baddbmm")
ALONG_ONE_AXIS = words("softmax log_softmax safe_softmax cumsum cumprod sort topk glu")
REDUCTIONS = words(
    "sum nansum mean prod amax amin max min argmax argmin median var std var_mean std_mean"
    " logsumexp norm linalg_vector_norm any all"
)
# Their names hold one of these, and each row of the first axis is computed by itself.
ROW_BY_ROW = words(
    "convolution pool upsample group_norm pixel_ im2col col2im attention trilinear nll_loss"
    " grid_sampler reflection_pad replication_pad"
)
LIBRARIES = ("torch", "pyro", "bssl_kit")


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, list | tuple):
        return [tensor for item in nest for tensor in tensors_in(item)]
    return [nest] if isinstance(nest, Tensor) and nest.numel() else []


def callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def users_line() -> str:
    """The innermost line of the user's own code that is running."""
    for frame in callers():
        if frame.f_globals.get("__name__", "").split(".")[0] not in LIBRARIES:
            return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return "?"


class Clash(NamedTuple):
    """Two rows of x whose values were combined, entry by entry."""

    rows: tuple[int, int]
    line: str
    is_pairwise: bool  # every row met every other, as in a kernel
    total: Any  # the result, if they were added or subtracted


def is_of_one_row_each(tags: Tags) -> bool:
    return not span(tags, ROW).is_mixed.any()


class OperationMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch imports its compiler, which takes seconds."""
        return False


class Tracer(OperationMode):
    def __init__(self) -> None:
        super().__init__()
        self.tags = tagging.TagStore()
        self.clashes: list[Clash] = []
        self.class_clashes: list[tuple[int, int, str]] = []  # two classes, and the line
        self.unknown_operations: list[str] = []  # a tagging.LOST tag holds a position in this

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        operands = tensors_in([value for name, value in named.items() if name != "out"])
        if full_name == "copy_":
            operands = operands[1:]
        elif full_name in OVERWRITES or full_name.endswith("_like") or full_name.startswith("new_"):
            operands = []
        inputs = [self.tags.read(operand) for operand in operands]

        result = func(*args, **kwargs)
        outputs, name = tensors_in(result), full_name.strip("_")
        if any(output.layout != torch.strided for output in outputs):
            raise CannotFollow(f"a tensor at {users_line()} is sparse. Check a dense version")
        is_view = any(a.untyped_storage() is b.untyped_storage() for a in outputs for b in operands)
        if is_view and not func._schema.is_mutable:
            return result  # a view that does not declare itself, such as unsafe_split
        is_entrywise = torch.Tag.pointwise in func.tags or name in ENTRYWISE
        if not any(inputs) or not outputs:
            found: list[Tags] = [{}] * len(outputs)
        elif name in MOVES:
            found = [self.moved(func, named, outputs[0])]
        elif is_entrywise and (name not in ("max", "min") or "other" in named):
            tags = self.combined(inputs, outputs[0] if name in ("add", "sub") else None)
            found = [tags] if outputs[0].ndim >= operands[0].ndim else []  # or a summed loss
        else:
            found = self.computed(name, named, inputs, outputs)
        for output, tags in zip(outputs, found, strict=False):
            self.tags.write(output, tags)
        return result

    def moved(self, func: Any, named: dict[str, Any], output: Tensor) -> Tags:
        """The same operation moves the tags. Its integer and boolean arguments say where to."""
        if not output.is_floating_point():
            return {}
        data = [t for t in tensors_in(list(named.values())) if t.is_floating_point()]
        tags_of = {id(tensor): self.tags.read(tensor) for tensor in data}

        def stand_in(value: Any, key: Any) -> Any:
            if isinstance(value, list | tuple):
                return [stand_in(item, key) for item in value]
            if not (isinstance(value, Tensor) and value.is_floating_point()):
                return value
            tags = np.broadcast_to(tags_of.get(id(value), {}).get(key, np.int32(0)), value.shape)
            return torch.from_numpy(tags.copy()).to(value.device)

        fill = {"value": 0} if "value" in named else {}
        moved = {}
        for key in {key for tags in tags_of.values() for key in tags}:
            arguments = {name: stand_in(value, key) for name, value in named.items()}
            moved[key] = func(**arguments | fill).cpu().numpy()
        return moved

    def computed(
        self, name: str, named: dict[str, Any], inputs: list[Tags], outputs: list[Tensor]
    ) -> list[Tags]:
        """The tags of the first outputs. Any others are statistics or workspace."""
        first, ndim = inputs[0], tensors_in(list(named.values()))[0].ndim
        if name in MATRIX_PRODUCTS:
            *bias, left, right = inputs
            if outputs[0].shape[-2:] == (1, 1):  # inner products, as einsum makes them
                self.combined([left, {key: a.swapaxes(-1, -2) for key, a in right.items()}])
            return [union([*bias, pooled(left, [-1]), pooled(right, [-2])])]
        if name == "dot":
            self.combined(inputs)
            return []
        if name == "mv":
            return [union([{k: a.max(axis=-1) for k, a in tags.items()} for tags in inputs])]
        if name in REDUCTIONS:
            return [self.reduced(first, named)] * len(outputs)
        if name in ALONG_ONE_AXIS:
            dim = named.get("dim", -1)
            tags = pooled(first, [dim] if ndim else [])
            is_by_row = ndim == 2 and dim % ndim == 1
            if "softmax" in name and is_by_row and not tagging.only(tags, tagging.DRAW):
                width = outputs[0].shape[1]
                tags |= tagging.tagged(tagging.ColumnOf(width), np.arange(width)[None])
            return [tags]
        if "batch_norm" in name:  # a statistic of the whole batch belongs to no row
            return [first]
        if name == "native_layer_norm":
            return [pooled(first, range(ndim - len(named["normalized_shape"]), ndim))]
        if name == "mkldnn_rnn_layer":  # an LSTM, whose rows lie on the last axis but one
            by_row = [{k: np.moveaxis(a, -2, 0) for k, a in tags.items()} for tags in inputs]
            return [along_first_axis(by_row, 2)] * 3
        if any(part in name for part in ROW_BY_ROW):
            return [along_first_axis(inputs, outputs[0].ndim)] if outputs[0].ndim else []
        self.unknown_operations.append(name)
        return [tagging.tagged(tagging.LOST, len(self.unknown_operations) - 1)] * len(outputs)

    def combined(self, inputs: list[Tags], total: Tensor | None = None) -> Tags:
        tags = union(inputs)
        if sum(map(bool, inputs)) < 2 or not torch.is_grad_enabled():
            return tags
        for kind in {kind for kind, _ in tags if isinstance(kind, tagging.ColumnOf)}:
            self.note_class_clash(span(tags, kind), span(tags, tagging.ClassOf(kind.width)))
        rows = span(tags, ROW)
        if rows.low.size > 1 and rows.is_mixed.any() and all(map(is_of_one_row_each, inputs)):
            pairs = np.unique(np.stack([rows.low, rows.high], axis=-1)[rows.is_mixed], axis=0)
            n_rows = len(np.unique(pairs))
            is_pairwise = len(pairs) == n_rows * (n_rows - 1) // 2
            self.clashes.append(Clash(tuple(pairs[0]), users_line(), is_pairwise, total))
        return tags

    def note_class_clash(self, columns: Span, classes: Span) -> None:
        """The probability of one class meets what was computed under another, at every entry."""
        is_one_each = not (columns.is_mixed.any() or classes.is_mixed.any())
        if is_one_each and np.all((classes.high != tagging.NONE) & (columns.high != classes.high)):
            self.class_clashes.append((columns.high.flat[0], classes.high.flat[0], users_line()))

    @staticmethod
    def reduced(tags: Tags, named: dict[str, Any]) -> Tags:
        ndim, dim = named["self"].ndim, named.get("dim")
        axes = tuple(range(ndim)) if dim in (None, []) or not ndim else tuple(np.ravel(dim))
        result = pooled(tags, axes)
        if is_of_one_row_each(tags) and span(result, ROW).is_mixed.all():
            return {}  # a statistic of the whole batch, as in batch normalisation
        return result if named.get("keepdim") else {k: a.squeeze(axes) for k, a in result.items()}


def along_first_axis(inputs: list[Tags], ndim: int) -> Tags:
    """For an output with that many axes, each of whose rows reads that row of every input."""
    trailing = (1,) * (ndim - 1)
    return union(
        {key: a.reshape(len(a), -1).max(axis=1).reshape(-1, *trailing) for key, a in tags.items()}
        for tags in inputs
    )
