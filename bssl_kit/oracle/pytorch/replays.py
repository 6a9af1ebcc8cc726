"""Watchers for a second call, which shows fresh noise, or what a value without a gradient does."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.pytorch.data import Data
from bssl_kit.oracle.pytorch.functions import Call, name_of
from bssl_kit.oracle.pytorch.operations import users_line, words
from bssl_kit.oracle.pytorch.watching import Watcher

DETACHES = words("detach detach_ data")
EXITS = words("item __float__ tolist numpy __array__")  # from PyTorch


class Untagged(Watcher):
    """Finds the draws, and spends no time on following rows."""

    def run_with_tags(self, func: Any, call: Call) -> Any:
        return self.run(func, call)


class Undetaching(Watcher):
    """Runs the loss as if it had no detach and no no_grad."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.lines: dict[str, None] = {}  # where one was undone, in order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tensor = name_of(func), args[0] if args else None
        has_gradient = isinstance(tensor, Tensor) and tensor.requires_grad
        is_update = name == "data" and isinstance(
            tensor, torch.nn.Parameter
        )  # as in .data.clamp_()
        if has_gradient and name in DETACHES and not is_update:
            self.lines[users_line()] = None
            return tensor
        if has_gradient and name in EXITS:
            return func(args[0].detach(), *args[1:], **kwargs or {})
        if name == "_set_grad_enabled" or torch.is_grad_enabled():
            return super().__torch_function__(func, types, args, kwargs)
        with torch.enable_grad():
            result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor) and result.requires_grad:
            self.lines[users_line()] = None
        return result


class Poisoning(Watcher):
    """Each number that the user's code takes out of the networks' outputs is NaN."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self.lines: dict[str, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if name_of(func) not in EXITS or not args[0].is_floating_point():
            return result
        is_pyros = any(
            f.frame.f_globals.get("__package__") == "pyro.infer" for f in inspect.stack(0)[:3]
        )
        if is_pyros or not self.marks_of(args[0]).cut_off():  # Pyro puts its value on a surrogate
            return result
        self.lines[users_line()] = None
        return (np.array(result) * np.nan).tolist() if isinstance(result, list) else result * np.nan
