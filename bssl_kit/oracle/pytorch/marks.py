"""What the watcher notes of a tensor as a whole: the layers, noise and draws that it came from."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bssl_kit.oracle.pytorch.operations import OperationMode, tensors_in, users_line


@dataclass(eq=False)
class Source:
    """A parameter, or the output of a layer."""

    leaf: Tensor
    is_trained: bool  # False for a frozen parameter, and a layer with none but those before it
    inputs: Marks | None = None  # None for a parameter
    operands: list[tuple[Tensor, Marks]] = field(default_factory=list)  # that the layer read
    name: str = ""  # the parameter's, or the layer's function, such as "linear"
    # What happens to it on its way to the loss:
    weighs_error: bool = False  # it multiplies a reconstruction error
    meets_x: bool = False
    meets_an_array: bool = False  # of constants, other than x
    meets_erf: bool = False  # or another function that no Gaussian or Bernoulli has
    has_softmax: bool = False
    class_logits: Tensor | None = None  # what the softmax was given, if in the leaf's order
    line: str = field(default_factory=users_line)

    @property
    def weights(self) -> list[tuple[Tensor, Marks]]:
        return [(tensor, marks) for tensor, marks in self.operands if marks.is_weights]

    @property
    def parameters(self) -> frozenset[Source]:
        """Those that the layer's weights were computed from. All its calls share them."""
        return frozenset(source for _, marks in self.weights for source in marks.sources)

    @property
    def logits(self) -> Tensor:
        return self.leaf if self.class_logits is None else self.class_logits

    @property
    def network(self) -> frozenset[Source]:
        """This layer, and every one before it."""
        return self.inputs.ancestors | {self} if self.inputs else frozenset()

    @property
    def is_after_z(self) -> bool:
        return self.inputs is not None and bool(self.inputs.draws)

    def repeats(self, other: Source) -> bool:
        """Two calls of a layer are one call if they give equal values on equal inputs."""
        origins = [
            [(m.sources, m.draws, t.requires_grad, t.dtype) for t, m in layer.operands]
            for layer in (self, other)
        ]
        if self.name != other.name or origins[0] != origins[1] or other.leaf.is_inference():
            return False
        pairs = zip(self.operands, other.operands, strict=True)
        return self.leaf.equal(other.leaf) and all(a.equal(b) for (a, _), (b, _) in pairs)


@dataclass(eq=False)
class Noise:
    function: str
    values: Tensor


@dataclass(eq=False)
class Draw:
    """Noise, from where it meets the model until it has become z, or a layer's weights."""

    noise: Tensor  # as it was used
    origins: frozenset[Noise]
    handle: Tensor  # zeros added to the noise, so that z can be differentiated by it
    z: Any = None
    marks: Any = None
    first_entry: int = 0  # the DRAW tag of z's first entry
    line: str = field(default_factory=users_line)

    def gives(self, z: Tensor, sources: frozenset[Source]) -> bool:
        """The gradients must be equal too, since one of the two may have had a part detached."""
        if self.marks.sources != sources or not self.z.equal(z):
            return False
        ours, its = (differentiate(tensor.sum(), sources) for tensor in (self.z, z))
        return ours.keys() == its.keys() and all(ours[s].equal(its[s]) for s in ours)


@dataclass(eq=False)
class Reconstruction:
    """Where a decoder's output is compared with the data."""

    function: str
    is_gaussian: bool
    is_swapped: bool  # the target came first, in a function that takes it second
    is_complement: bool  # the output met 1 - x, so it may be the negative of the logits
    marks: Marks
    output: Tensor  # a Gaussian's mean, or a Bernoulli's logits
    compared: Tensor  # what was computed from that, such as log p, as it met the target
    target: Tensor
    companions: set[Source] = field(default_factory=set)  # what scales its errors, entry by entry
    line: str = field(default_factory=users_line)


@dataclass(eq=False)
class Kink:
    """A clamp, a maximum or an absolute value."""

    operand: Tensor
    line: str = field(default_factory=users_line)


@dataclass(frozen=True)
class Marks:
    """What a tensor was computed from."""

    # Since the last layer:
    sources: frozenset[Source] = frozenset()
    reconstructions: frozenset[Reconstruction] = frozenset()
    pending: frozenset[Draw] = frozenset()  # scaled, but not yet added to a mean
    weight_draws: frozenset[Draw] = frozenset()
    kinks: frozenset[Kink] = frozenset()
    notes: frozenset[str] = frozenset()  # each is one of LOG_GAMMAS, or defined in watching.py
    logits: Tensor | None = None  # what the first sigmoid was given
    # Through every layer:
    ancestors: frozenset[Source] = frozenset()
    noise: frozenset[Noise] = frozenset()  # other than through z
    draws: frozenset[Draw] = frozenset()  # of z
    picks: frozenset[Source] = frozenset()  # layers that an index or a mask was read from
    # Of the tensor itself:
    padding: float = 0.0  # what the last operation added to it, or clamped it by

    @property
    def has_layer(self) -> bool:
        return any(source.inputs for source in self.sources)

    @property
    def is_weights(self) -> bool:
        return bool(self.sources) and not self.has_layer

    @property
    def is_z(self) -> bool:
        """True from a draw until the next layer."""
        return any(draw.marks.sources == self.sources for draw in self.draws)

    def negate(self, tensor: Tensor) -> bool:
        """Whether the tensor falls as its sources rise."""
        return sum(g.sum().item() for g in differentiate(tensor.sum(), self.sources).values()) < 0


UNMARKED = Marks()
SETS = [name for name, value in vars(UNMARKED).items() if isinstance(value, frozenset)]


def merged(marks: Iterable[Marks]) -> Marks:
    marks = [m for m in marks if m is not UNMARKED]
    sets: dict[str, Any] = {s: frozenset().union(*(getattr(m, s) for m in marks)) for s in SETS}
    return Marks(**sets, logits=next((m.logits for m in marks if m.logits is not None), None))


def differentiate(value: Any, sources: Collection[Source]) -> dict[Source, Tensor]:
    """The gradient at each source that the value depends on."""
    sources = [source for source in sources if source.leaf.requires_grad]
    if not (isinstance(value, Tensor) and value.requires_grad and sources):
        return {}
    leaves = [source.leaf for source in sources]
    found = torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)
    return {source: g for source, g in zip(sources, found, strict=True) if g is not None}


class Ungated(OperationMode):
    """A backward pass in which a NaN is not stopped by a ReLU, a clamp, a mask or a maximum."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = func.overloadpacket.__name__, func(*args, **kwargs or {})
        if name == "isnan":  # asked by a hook on the gradient, such as Pyro's, which would warn
            return torch.zeros_like(result)
        is_gate = name.endswith("_backward") or name.startswith(("where", "masked_fill", "tri"))
        for operand in tensors_in(args) if isinstance(result, Tensor) else []:
            if name.startswith("scatter") or (is_gate and operand.shape == result.shape):
                is_reached = operand.isnan().any() if "scatter" in name else operand.isnan()
                result = result.masked_fill(is_reached, torch.nan) if is_reached.any() else result
        return result


def entries_read(tensors: list[Tensor], sources: Collection[Source]) -> dict[Source, Tensor]:
    """A gradient of NaN reaches each entry that the tensors read, even if they multiply it by 0."""
    probe = torch.nan * sum(tensor.sum() for tensor in tensors)
    with torch.autograd.set_detect_anomaly(False), Ungated():
        gradients = differentiate(probe, sources)
    return {source: gradient.isnan() for source, gradient in gradients.items()}
