"""Links between the networks."""

from __future__ import annotations

from bssl_kit.oracle.mistakes.entry import WITH_CLASSES, noticed


@noticed(fix="stack and unstack every tensor in one order")
def rows_mismatched() -> None:
    """tensors of different rows or draws are paired."""


@noticed(fix="give each network the class being scored", models=WITH_CLASSES)
def class_mismatched() -> None:
    """a network reads, or is scored against, another class."""


@noticed(fix="decode z itself")
def z_bypassed() -> None:
    """the encoder reaches the decoder other than through z."""


@noticed(fix="remove the detach")
def path_detached() -> None:
    """no gradient flows from a layer back to what it reads."""


@noticed(fix="add the missing part, or correct the setting")
def model_differs() -> None:
    """the loss is not the declared model's."""
