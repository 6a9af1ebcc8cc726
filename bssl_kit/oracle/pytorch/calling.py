"""Call the loss under the watcher, take its gradients, and leave the model as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.classifier import has_cancelled
from bssl_kit.oracle.pytorch.locating import is_after_z
from bssl_kit.oracle.pytorch.rows import Data
from bssl_kit.oracle.pytorch.watching import Source, Watcher
from bssl_ref import require


@contextmanager
def left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Undo what a call does to the buffers, the parameters and their gradients."""
    buffers = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    tensors = [*module.parameters(), *module.buffers(), *(g for _, g in gradients if g is not None)]
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def watch(loss: Callable[[], Any], extra: Any, data: Data) -> tuple[Watcher, Tensor, Any]:
    """The watcher, the loss without its declared extra term, and that term."""
    with Watcher(data.as_data) as watcher:
        value = loss()
        require(isinstance(value, Tensor), f"loss must return a tensor, not {type(value).__name__}")
        require(value.numel() == 1, f"loss must return one number, not shape {tuple(value.shape)}")
        extra = extra() if callable(extra) else extra
        value = value - extra
        require(value.numel() == 1, f"extra must be one number, not shape {tuple(value.shape)}")
    require(value.requires_grad, "the loss has no gradient: it was detached, or made under no_grad")
    return watcher, value.sum(), extra


def differentiate(value: Any, sources: list[Source]) -> dict[Source, Tensor]:
    """The gradient at each source that the value depends on."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return {}
    leaves = [source.leaf for source in sources]
    found = torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)
    return {source: g for source, g in zip(sources, found, strict=True) if g is not None}


def gradients_of(value: Tensor, extra: Any, watcher: Watcher) -> dict[Source, Tensor]:
    sources = [source for source in watcher.sources if source.leaf.requires_grad]
    if not any(source.inputs for source in sources):
        raise CannotFollow(
            "it ran no network. The networks must run inside the function, each time"
        )
    gradients = differentiate(value, sources)
    for source, subtracted in differentiate(extra, sources).items():
        if has_cancelled(gradients[source], subtracted):
            gradients[source] = torch.zeros_like(subtracted)
    # A decoder is kept even with no gradient: q(y|x) may be 0 for its class.
    return {source: g for source, g in gradients.items() if g.any() or is_after_z(source)}
