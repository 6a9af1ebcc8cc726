"""Call the loss under the watcher, take its gradients, and leave the model as it was."""

import math
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.marks import Marks, Source, differentiate
from bssl_kit.oracle.pytorch.watching import Watcher
from bssl_ref import require

CONTAINERS, NAMESPACES = (list, dict, set, deque), (SimpleNamespace, Namespace)
CANCELLING_EPSILONS = 100  # a sum of many gradients rounds by several times the dtype's epsilon
MOVE = 0.2  # the most by which a parameter shrinks, as a share of itself
FROM_ZERO = 0.3  # the most that one of 0 moves, over the number of its layer's inputs


def require_watchable(module: nn.Module) -> None:
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise CannotFollow("it is compiled by TorchScript. Check the model before you script it")
    if any(map(nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
        raise CannotFollow("a lazy layer has no weights yet. Call the loss once, and then check it")


def held_by(module: nn.Module) -> list[Any]:
    """Everything that is nested in the module's attributes, each once."""
    found, waiting = {}, [module]
    while waiting:
        thing: Any = waiting.pop()
        if id(thing) in found:
            continue
        found[id(thing)] = thing
        if isinstance(thing, (*CONTAINERS, tuple)):
            waiting += thing.values() if isinstance(thing, dict) else thing
        # The standard library's objects, such as loggers and locks, belong to the whole process.
        is_shared = type(thing).__module__.split(".")[0] in sys.stdlib_module_names
        if hasattr(thing, "__dict__") and (not is_shared or isinstance(thing, NAMESPACES)):
            waiting.append(vars(thing))
    return list(found.values())


def refill(container: Any, items: list[Any], values: list[Any]) -> None:
    """One that is unchanged is left alone, since it may refuse any change."""
    now = [*container, *container.values()] if isinstance(container, dict) else container
    if list(map(id, now)) == list(map(id, items + values)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, values, strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


@contextmanager
def left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Afterwards, put back the random state and all that the module holds, however deeply.

    Meanwhile its tensors work on copies of their memory.
    """
    tensors = {*module.parameters(), *module.buffers()}
    most = sum(map(torch.numel, tensors))  # any other array that is larger is a data set
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng({a.device for a in tensors if a.is_cuda}))
        for thing in held_by(module):
            if isinstance(thing, Tensor) and thing.is_leaf and thing.numel() <= most:
                undo.callback(setattr, thing, "grad", thing.grad)
                undo.callback(setattr, thing, "data", thing.data)
                thing.data, thing.grad = thing.data.clone(), None
            elif isinstance(thing, np.ndarray) and thing.flags.writeable and thing.size <= most:
                undo.callback(np.copyto, thing, thing.copy())
            elif isinstance(thing, torch.Generator):
                undo.callback(thing.set_state, thing.get_state())
            elif isinstance(thing, CONTAINERS):
                values = thing.values() if isinstance(thing, dict) else []
                undo.callback(refill, thing, list(thing), list(values))
        yield


def trained_with_noise(module: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
    """The entries of each trained parameter, and a number between 1/2 and 1 for each."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        if parameter.requires_grad:
            noise = (1 + torch.rand(parameter.shape, generator=generator)) / 2
            yield parameter.data, noise.to(parameter)


def break_ties(module: nn.Module) -> bool:
    """Move the parameters that are 0, or all equal. False if there are none."""
    has_ties = False
    for entries, noise in trained_with_noise(module):
        is_tied = (entries == 0) | (entries == entries.flatten()[:1]).all()
        has_ties |= bool(is_tied.any())
        size = torch.where(entries == 0, -FROM_ZERO / math.prod(entries.shape[1:]), MOVE * entries)
        entries -= is_tied * size * noise
    return has_ties


def move(module: nn.Module) -> None:
    """To a second point. Shrinking keeps each parameter's sign, and saturates nothing."""
    break_ties(module)
    for entries, noise in trained_with_noise(module):
        entries *= 1 - MOVE * noise


def gradient_at(tensor: Tensor, value: Tensor) -> Tensor:
    return torch.autograd.grad(value, tensor, retain_graph=True, materialize_grads=True)[0]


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
        sources = self.watcher.sources
        if not any(source.inputs for source in sources):
            raise CannotFollow("we saw no layer, such as a linear map, run during the call")
        gradients = differentiate(self.value, sources)
        for source, subtracted in differentiate(self.extra, sources).items():
            rounding = CANCELLING_EPSILONS * torch.finfo(subtracted.dtype).eps
            if gradients[source].abs().max() <= rounding * subtracted.abs().max():
                gradients[source] = torch.zeros_like(subtracted)
        # A decoder is kept even with no gradient: q(y|x) may be 0 for its class.
        return {source: g for source, g in gradients.items() if g.any() or source.is_after_z}

    @cached_property
    def layers(self) -> list[Source]:
        """Those that the loss depends on, in order."""
        before = {layer for source in self.gradients for layer in source.network}
        return [source for source in self.watcher.sources if source in before]

    @property
    def has_a_source_without_gradient(self) -> bool:
        """No estimator holds a whole layer or parameter of the value still."""
        return any(s.is_trained and s not in self.gradients for s in self.marks.sources)

    def reads(self, handle: Tensor) -> bool:
        """Whether the loss reads a draw directly, as a sampled KL does."""
        return bool(gradient_at(handle, self.value).any())


class RaisedInTheLoss(Exception):
    """Wraps an error that was raised while the loss ran, whether in its code or in ours."""


def run_under(mode: TorchFunctionMode, function: Callable[[], Any]) -> Any:
    # PyTorch's compiler, if it is loaded, must not trace the mode itself.
    can_stop = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    try:
        with torch.compiler.set_stance("force_eager") if can_stop else nullcontext(), mode:
            return function()
    except CannotFollow:
        raise
    except Exception as error:
        raise RaisedInTheLoss from error


def watch(loss: Callable[[], Any], extra: Any, watcher: Watcher) -> Watched:
    value = run_under(watcher, loss)
    extra = run_under(watcher, extra) if callable(extra) else extra
    require(isinstance(value, Tensor), f"loss must return a tensor, not {type(value).__name__}")
    require(value.numel() == 1, f"loss must return one number, not shape {tuple(value.shape)}")
    net = run_under(watcher, lambda: value - extra)
    require(net.numel() == 1, f"extra must be one number, not shape {tuple(net.shape)}")
    require(net.requires_grad, "the loss has no gradient: it was detached, or made under no_grad")
    return Watched(watcher, net.sum(), extra, watcher.marks_of(net))
