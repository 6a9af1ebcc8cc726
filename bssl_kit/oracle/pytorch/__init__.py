"""check_torch. Only this package imports PyTorch, and it computes no term of a bound.

Watch one call:
  arguments.py, data.py      what the user gave
  calling.py                 call the loss, move its parameters, and leave the model as it was
  watching.py, marks.py      mark each tensor with the layers and draws that it came from
  functions.py               what the functions that the loss calls mean
  operations.py, tagging.py  tag each entry with its row, class and draw; inputs.py starts them
Read it:
  locating.py                the parts of the model; scope.py refuses what is not one of ours
  wiring.py, links.py        establish each link; rows.py sorts the rows
  views.py                   outputs and gradients as the reference holds them, with the means and
                             scales of gaussians.py and weights.py
Judge it:
  verdict.py                 on one call, with noise.py, accounting.py and explaining.py
  judge.py, measuring.py     at a second point, and against a finite difference
"""

KEY = "loss/total"
MISREAD = "Right code in a form that we could not read gets this message too."


class CannotFollow(Exception):
    """The loss is not one that check_torch can read. It is raised with the reason."""

    def __str__(self) -> str:
        return f"check_torch cannot follow this loss: {self.args[0]}. {MISREAD}"


class Mistaken(Exception):
    """Watching showed a mistake that leaves no bound to read. It may have no name."""

    def __init__(self, cause: str | None, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause
