"""Call the loss under the watcher, take its gradients, and leave the model as it was."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.marks import Marks, Source
from bssl_kit.oracle.pytorch.watching import Watcher
from bssl_ref import require

CANCELLING_EPSILONS = 100  # a sum of many gradients rounds by several times the dtype's epsilon
REGISTRIES = ("_parameters", "_buffers", "_modules")


def require_watchable(module: nn.Module) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise CannotFollow("it is compiled by TorchScript. Check the model before you script it")
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise CannotFollow("a lazy layer has no weights yet. Call the loss once, and then check it")


@contextmanager
def left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Undo what a call does to the modules' attributes, their tensors and their gradients."""
    attributes = [
        (part, vars(part) | {name: copy(vars(part)[name]) for name in REGISTRIES})
        for part in module.modules()
    ]
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    tensors = [*module.parameters(), *module.buffers(), *(g for _, g in gradients if g is not None)]
    memories = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    contents = [memory.clone() for memory in memories]
    aliases = [tensor.data for tensor in tensors]
    try:
        yield
    finally:
        for memory, content in zip(memories, contents, strict=True):
            memory.copy_(content)
        for tensor, alias in zip(tensors, aliases, strict=True):
            tensor.data = alias
        for part, before in attributes:
            vars(part).clear()
            vars(part).update(before)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def uncompiled() -> AbstractContextManager:
    """Keeps PyTorch's compiler, if it is loaded, from tracing the watcher itself."""
    can_stop = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if can_stop else nullcontext()


def has_cancelled(left: Tensor, subtracted: Tensor) -> bool:
    """Whether all that is left of a gradient, once another is subtracted, is rounding error."""
    rounding = CANCELLING_EPSILONS * torch.finfo(left.dtype).eps * subtracted.abs().max()
    return bool(left.abs().max() <= rounding)


def differentiate(value: Any, sources: list[Source]) -> dict[Source, Tensor]:
    """The gradient at each source that the value depends on."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return {}
    leaves = [source.leaf for source in sources]
    found = torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)
    return {source: g for source, g in zip(sources, found, strict=True) if g is not None}


@dataclass
class Watched:
    """One call of the loss."""

    watcher: Watcher
    value: Tensor  # without the declared extra term
    extra: Any
    marks: Marks  # the value's

    @cached_property
    def gradients(self) -> dict[Source, Tensor]:
        """At each source that the loss reads directly."""
        sources = [source for source in self.watcher.sources if source.leaf.requires_grad]
        if not any(source.inputs for source in sources):
            raise CannotFollow("it ran no network. The networks must run inside the function")
        gradients = differentiate(self.value, sources)
        for source, subtracted in differentiate(self.extra, sources).items():
            if has_cancelled(gradients[source], subtracted):
                gradients[source] = torch.zeros_like(subtracted)
        # A decoder is kept even with no gradient: q(y|x) may be 0 for its class.
        return {source: g for source, g in gradients.items() if g.any() or source.is_after_z}

    @cached_property
    def layers(self) -> list[Source]:
        """Those that the loss depends on, in order."""
        before = {layer for source in self.gradients for layer in source.network}
        return [source for source in self.watcher.sources if source in before]

    @cached_property
    def read_by_layers(self) -> set[Source]:
        """Every layer and parameter that one of those layers reads."""
        return {source for layer in self.layers if layer.inputs for source in layer.inputs.sources}

    def reads(self, handle: Tensor) -> bool:
        """Whether the loss reads a draw directly, as a sampled KL does."""
        (gradient,) = torch.autograd.grad(self.value, handle, retain_graph=True, allow_unused=True)
        return gradient is not None and bool(gradient.any())


def watch(loss: Callable[[], Any], extra: Any, watcher: Watcher) -> Watched:
    try:
        with uncompiled(), watcher:
            value = loss()
            extra = extra() if callable(extra) else extra
            is_sound = isinstance(value, Tensor) and value.numel() == 1
            net = value - extra if is_sound else None
    except CannotFollow:
        raise
    except Exception as error:
        loss()  # an error of the loss's own is raised here
        raise CannotFollow(f"it runs only when it is not watched ({error})") from error
    require(isinstance(value, Tensor), f"loss must return a tensor, not {type(value).__name__}")
    require(is_sound, f"loss must return one number, not shape {tuple(value.shape)}")
    assert net is not None
    require(net.numel() == 1, f"extra must be one number, not shape {tuple(net.shape)}")
    require(net.requires_grad, "the loss has no gradient: it was detached, or made under no_grad")
    return Watched(watcher, net.sum(), extra, watcher.marks_of(net))
