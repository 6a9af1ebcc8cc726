"""Follow one call of a loss, operation by operation, and note where z, x and the classes enter.

Each layer's output is replaced by an equal tensor with no history. One pass back from the loss then
gives its gradient at the layers that it reads directly, which by the chain rule settles the
gradient of every parameter before them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NORMAL = words("randn randn_like normal")
RANDOM = NORMAL | words("rand rand_like uniform exponential bernoulli multinomial gumbel_softmax")
LAYERS = words(
    "linear bilinear matmul rmatmul mm bmm addmm einsum embedding getitem lstm gru conv1d conv2d"
    " conv3d conv_transpose1d conv_transpose2d conv_transpose3d batch_norm layer_norm group_norm"
    " instance_norm rms_norm multi_head_attention_forward"
)
SUMS = words("add radd iadd sub rsub isub subtract addcmul")
PRODUCTS = words("mul rmul imul multiply div truediv")
SQUARED_ERRORS = SUMS | words("mse_loss gaussian_nll_loss l1_loss smooth_l1_loss huber_loss")
CROSS_ENTROPIES = words("binary_cross_entropy binary_cross_entropy_with_logits where xlogy")
SIGMOIDS = words("sigmoid log_sigmoid expit special_expit")
SOFTMAXES = words("softmax log_softmax cross_entropy logsumexp")
TAKE_LABELS = words("cat concat concatenate linear matmul embedding getitem")
READ_ONLY_THE_FIRST = words("to type_as expand_as view_as reshape_as")
PADDINGS = words("add radd clamp clip clamp_min")
LARGEST_PADDING = 1e-4


@dataclass(eq=False)
class Source:
    """A parameter, or the output of a layer."""

    leaf: Tensor
    inputs: Marks | None = None  # None for a parameter
    first_input: Tensor | None = None
    class_logits: Tensor | None = None  # what a softmax was first given of it


@dataclass(eq=False)
class Noise:
    function: str
    values: Tensor


@dataclass(eq=False)
class Draw:
    """Noise, from where it meets the model until it has become z."""

    noise: Tensor  # as it was used
    origins: frozenset[Noise]
    handle: Tensor  # zeros added to the noise, so that z can be differentiated by it
    z: Any = None
    marks: Any = None


@dataclass(eq=False)
class Labels:
    classes: Tensor
    n_classes: int | None  # unknown if they came as integers


@dataclass(eq=False)
class Reconstruction:
    """Where a decoder's output meets the data."""

    output: Tensor  # a Gaussian's mean, or a Bernoulli's logits
    target: Tensor
    is_gaussian: bool
    marks: Marks
    companions: set[Source] = field(default_factory=set)  # what scales its errors, entry by entry


@dataclass(frozen=True)
class Marks:
    """What a tensor was computed from."""

    sources: frozenset[Source] = frozenset()  # the nearest
    reconstructions: frozenset[Reconstruction] = frozenset()  # since the last layer
    pending: frozenset[Draw] = frozenset()  # scaled, but not yet added to a mean
    ancestors: frozenset[Source] = frozenset()  # every layer before it
    noise: frozenset[Noise] = frozenset()
    draws: frozenset[Draw] = frozenset()
    labels: frozenset[Labels] = frozenset()
    picks: frozenset[Source] = frozenset()  # layers that an integer was read from, as by argmax
    has_gradient: bool = False
    is_detached: bool = False  # from one of its sources
    logits: Tensor | None = None  # what the first sigmoid since the last layer was given
    padding: float = 0.0  # what the last operation added to it, or clamped it by

    @property
    def has_layer(self) -> bool:
        return any(source.inputs for source in self.sources)

    @property
    def is_weights(self) -> bool:
        return bool(self.sources) and not self.has_layer


UNMARKED = Marks()
SETS = ("sources", "reconstructions", "pending", "ancestors", "noise", "draws", "labels", "picks")


def merged(marks: Iterable[Marks]) -> Marks:
    marks = list(marks)
    sets: dict[str, Any] = {s: frozenset().union(*(getattr(m, s) for m in marks)) for s in SETS}
    logits = next((m.logits for m in marks if m.logits is not None), None)
    return Marks(**sets, is_detached=any(m.is_detached for m in marks), logits=logits)


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, list | tuple):
        return [tensor for item in nest for tensor in tensors_in(item)]
    return [nest] if isinstance(nest, Tensor) and nest.numel() else []


def address(tensor: Tensor) -> int:
    """Marks go with the memory, so that they outlive views, .data and Variable(...)."""
    return tensor.untyped_storage().data_ptr()


def labels_in(name: str, tensor: Tensor) -> Labels | None:
    """The classes, if this constant is an index, one-hot rows, or one-hot planes of an image."""
    if name in ("embedding", "getitem"):
        return Labels(tensor.clone(), None) if tensor.dtype == torch.long else None
    is_planes = tensor.ndim == 4 and torch.equal(tensor, tensor[..., :1, :1].expand_as(tensor))
    rows = tensor[..., 0, 0] if is_planes else tensor
    if rows.ndim == 0 or rows.shape[-1] < 2 or not (rows.sum(-1) == 1).all():
        return None
    return Labels(rows.argmax(-1), rows.shape[-1]) if (rows.amax(-1) == 1).all() else None


class Watcher(TorchFunctionMode):
    def __init__(self, as_data: Callable[[Tensor], Tensor | None]) -> None:
        """as_data gives the rows of x that a tensor holds, or None if it holds something else."""
        super().__init__()
        self.as_data = as_data
        self.marked: dict[int, tuple[Tensor, Marks]] = {}  # holding a tensor reserves its address
        self.history: list[tuple[Tensor, Marks]] = []  # all that the model computed, in order
        self.sources: list[Source] = []
        self.draws: list[Draw] = []
        self.reconstructions: list[Reconstruction] = []
        self.paddings: set[float] = set()  # added before a log
        self.draws_without_gradient = False

    def marks_of(self, tensor: Tensor) -> Marks:
        if isinstance(tensor, torch.nn.Parameter) and address(tensor) not in self.marked:
            self.sources.append(Source(tensor))
            self.mark(tensor, Marks(sources=frozenset(self.sources[-1:])))
        _, marks = self.marked.get(address(tensor), (None, UNMARKED))
        if marks.has_gradient and not tensor.requires_grad:
            return replace(marks, is_detached=True)
        return marks

    def mark(self, tensor: Tensor, marks: Marks) -> None:
        marks = replace(marks, has_gradient=tensor.requires_grad)
        self.marked[address(tensor)] = tensor, marks
        self.history.append((tensor, marks))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        name = full_name.strip("_")
        is_in_place = full_name == f"{name}_" or name in ("iadd", "isub", "imul", "setitem")
        operands = tensors_in([args, list(kwargs.values())])
        if name in READ_ONLY_THE_FIRST:
            operands = operands[:1]
        elif name.endswith("_like") or name.startswith("new") or (name in RANDOM and is_in_place):
            operands = []  # these take only a shape from their argument
        marks = [self.marks_of(tensor) for tensor in operands]
        now = merged(marks)

        if name in TAKE_LABELS:
            now = self.with_labels(name, operands, marks, now)
        if reconstruction := self.reconstruction(name, operands, marks):
            now = replace(now, reconstructions=now.reconstructions | {reconstruction})
        elif (
            name in SUMS | PRODUCTS
            and (noise := self.noise_among(name, operands, marks)) is not None
        ):
            args, draw = self.start_draw(noise, operands, args, is_in_place)
            now = replace(now, pending=now.pending | {draw})
        elif self.is_layer(name, operands, marks, now) and not is_in_place:
            with torch.no_grad():
                outputs = func(*args, **kwargs)
            return self.cut(outputs, operands[0], now)
        now = self.before(name, args, kwargs, operands, marks, now)

        result = func(*args, **kwargs)
        if name in RANDOM:
            self.draws_without_gradient |= name == "normal" and now.has_layer
            now = replace(now, noise=now.noise | {Noise(name, result.detach().clone())})
        if name in SUMS and now.pending and any(m.sources and not m.pending for m in marks):
            now = self.finish_draws(result, now)
        self.after(args[0] if is_in_place else result, is_in_place, operands, marks, now)
        return result

    def before(
        self,
        name: str,
        args: Any,
        kwargs: Any,
        operands: list[Tensor],
        marks: list[Marks],
        now: Marks,
    ) -> Marks:
        """Keep what an activation or a logarithm is given, since it may work in place."""
        if not now.has_layer:
            return now
        if name in SIGMOIDS and now.logits is None:
            return replace(now, logits=operands[0].clone())
        if name in SOFTMAXES and len(marks[0].sources) == 1:
            (source,) = marks[0].sources
            if source.class_logits is None and operands[0].shape == source.leaf.shape:
                source.class_logits = operands[0].clone()
        if name in PADDINGS:
            numbers = [a for a in (*args, *kwargs.values()) if isinstance(a, float)]
            return replace(now, padding=next((a for a in numbers if 0 < a <= LARGEST_PADDING), 0))
        if name == "log" and marks[0].padding:
            self.paddings.add(marks[0].padding)
        return now

    def after(
        self, result: Any, is_in_place: bool, operands: list[Tensor], marks: list[Marks], now: Marks
    ) -> None:
        if not (now.sources or now.noise or now.labels):
            return
        was_met = any(m.reconstructions for m in marks)
        for tensor in tensors_in(result):
            is_view = any(address(tensor) == address(operand) for operand in operands)
            if is_view and not is_in_place:
                self.history.append((tensor, self.marks_of(tensor)))
                continue
            had_gradient = any(operand.requires_grad for operand in operands)
            is_cut_off = had_gradient and tensor.is_floating_point() and not tensor.requires_grad
            picks = now.picks | now.sources if tensor.dtype == torch.long else now.picks
            self.mark(tensor, replace(now, is_detached=now.is_detached or is_cut_off, picks=picks))
            for reconstruction in now.reconstructions:
                if tensor.numel() == reconstruction.target.numel():
                    others = [m for m in marks if not m.reconstructions and was_met]
                    reconstruction.companions.update(*(m.sources for m in others))

    def with_labels(
        self, name: str, operands: list[Tensor], marks: list[Marks], now: Marks
    ) -> Marks:
        if name == "getitem" and not now.is_weights:
            return now
        constants = [tensor for tensor, m in zip(operands, marks, strict=True) if not m.sources]
        found = {labels for tensor in constants if (labels := labels_in(name, tensor))}
        return replace(now, labels=now.labels | found)

    def is_layer(self, name: str, operands: list[Tensor], marks: list[Marks], now: Marks) -> bool:
        """Weights meet an input: in a layer's own function, or as a bias added by hand."""
        has_weights = any(m.is_weights for m in marks)
        if name in LAYERS:
            return has_weights and not all(m.is_weights for m in marks)
        is_bias = any(isinstance(operand, torch.nn.Parameter) for operand in operands)
        return (
            name == "add" and is_bias and now.has_layer and not (now.reconstructions or now.pending)
        )

    def cut(self, outputs: Any, first_input: Tensor, inputs: Marks) -> Any:
        if isinstance(outputs, tuple):
            return tuple(self.cut(output, first_input, inputs) for output in outputs)
        if outputs is None:
            return None
        source = Source(outputs.detach().requires_grad_(), inputs, first_input.detach())
        self.sources.append(source)
        output = source.leaf.clone()  # which the user's code may change in place
        marks = Marks(
            sources=frozenset([source]),
            ancestors=inputs.ancestors | {source},
            noise=inputs.noise,
            draws=inputs.draws,
            labels=inputs.labels,
            picks=inputs.picks,
            is_detached=not torch.is_grad_enabled(),
        )
        self.mark(output, marks)
        return output

    def reconstruction(
        self, name: str, operands: list[Tensor], marks: list[Marks]
    ) -> Reconstruction | None:
        if name not in SQUARED_ERRORS | CROSS_ENTROPIES | PRODUCTS:
            return None
        pairs = list(zip(operands, marks, strict=True))
        decoded = [
            (t, m) for t, m in pairs if m.has_layer and not m.reconstructions and t.requires_grad
        ]
        targets = [self.as_data(t) for t, m in pairs if decoded and not m.sources]
        target = next((t for t in targets if t is not None), None)
        if target is None:
            return None
        output, its = decoded[0]
        is_gaussian = name in SQUARED_ERRORS
        logits = its.logits
        if logits is None and name in PRODUCTS and len(its.sources) == 1:
            logits = next(iter(its.sources)).leaf  # as in x * softplus(-logits)
        if not is_gaussian and logits is not None and logits.numel() == output.numel():
            output = logits.reshape(output.shape)
        output, target = torch.broadcast_tensors(output.clone(), target)
        self.reconstructions.append(
            Reconstruction(output, target.detach().clone(), is_gaussian, its)
        )
        if name == "gaussian_nll_loss":
            self.reconstructions[-1].companions.update(marks[-1].sources)
        return self.reconstructions[-1]

    def noise_among(self, name: str, operands: list[Tensor], marks: list[Marks]) -> Tensor | None:
        """The operand that is noise, if the model is scaling it or adding it to a mean."""
        if not any(m.sources for m in marks) or any(m.reconstructions or m.pending for m in marks):
            return None
        for tensor, m in zip(operands, marks, strict=True):
            if m.sources or not tensor.is_floating_point() or tensor.numel() < 2:
                continue
            if m.noise and len(tensor.unique()) > 2:  # with two values it is a mask, as in dropout
                return tensor
            # Noise made before the call, or by NumPy, is known only by its look.
            is_scaled = name in PRODUCTS or name == "addcmul"
            if is_scaled and tensor.ndim > 1 and tensor.min() < 0 < tensor.max():
                return tensor
        return None

    def start_draw(
        self, noise: Tensor, operands: list[Tensor], args: Any, is_in_place: bool
    ) -> tuple[Any, Draw]:
        """The operation's arguments, with a handle on the noise."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        handle = noise.new_zeros(shape, requires_grad=True)
        draw = Draw(noise.detach().expand(shape).clone(), self.marks_of(noise).noise, handle)
        if is_in_place and noise is args[0]:
            noise.add_(handle)
            return args, draw
        return [noise + handle if a is noise else a for a in args], draw

    def finish_draws(self, z: Tensor, now: Marks) -> Marks:
        for draw in now.pending:
            draw.z, draw.marks = z.clone(), now
            self.draws.append(draw)
        return replace(now, pending=frozenset(), draws=now.draws | now.pending)
