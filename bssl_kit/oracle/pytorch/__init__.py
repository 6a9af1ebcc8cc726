"""check_torch. Only this package imports PyTorch, and it computes no term of a bound.

arguments.py  what the user gave and declared
calling.py    call the loss, and leave the model as it was
watching.py   follow one call of the loss, marking what each tensor was computed from
rows.py       which row, class and draw of z each decoded row belongs to
locating.py   the parts of the model; classifier.py and gaussians.py help
layout.py     their outputs and gradients, as the reference holds them
judge.py      the verdict; noise.py, that on the noise
"""

from bssl_kit.oracle.mistakes.entry import Mistake


class CannotFollow(Exception):
    """The loss is not one that check_torch can read. The message says why."""


class Mistaken(Exception):
    """Watching showed a mistake that leaves no bound to read."""

    def __init__(self, mistake: Mistake, detail: str) -> None:
        super().__init__(detail)
        self.mistake = mistake
