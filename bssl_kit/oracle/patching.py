"""Run the project's own code with some of its functions swapped.

This is how the oracle asks "what would the numbers be after this mistake?" and "how far can
rounding move them?" without keeping a second copy of any formula. The real modules are untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

Patch = Mapping[str, Callable[..., Any]]


def patched(module: ModuleType, patch: Patch, copies: dict[str, Any] | None = None) -> Any:
    """A copy of module, and of our modules that it imports whole, with names rebound by patch.

    A replacement that calls the real module gets the real behaviour from there on.
    """
    copies = {} if copies is None else copies
    if module.__name__ not in copies:
        copies[module.__name__] = ModuleType(module.__name__)
        scope = vars(copies[module.__name__])
        for name, value in vars(module).items():
            if name in patch:
                value = patch[name]
            elif isinstance(value, ModuleType) and value.__name__.startswith("bssl_"):
                value = patched(value, patch, copies)
            elif isinstance(value, FunctionType) and value.__globals__ is vars(module):
                keyword_defaults = value.__kwdefaults__
                value = FunctionType(value.__code__, scope, name, value.__defaults__)
                value.__kwdefaults__ = keyword_defaults
            scope[name] = value
    return copies[module.__name__]
