"""What a fit found out about the data and the labels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

__all__: list[str] = []

MAX_PRINTED = 10  # classes, or rows


def first_few(rows: list[int]) -> str:
    if not rows:
        return "none"
    more = f" and {len(rows) - MAX_PRINTED} more" if len(rows) > MAX_PRINTED else ""
    return f"rows {rows[:MAX_PRINTED]}{more}"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Rows are positions in the X that was fitted, as `iloc` takes them."""

    trust: float  # the weight, from 0 to 1, of label propagation against supervised models
    label_shares: dict[Any, float]  # by class, among the labels
    predicted_shares: dict[Any, float]  # by class, among the predictions for the training rows
    suspects: list[int]  # rows whose label the others contradict, the worst first
    set_aside: list[int]  # the suspects that the fit treated as unlabeled

    def __repr__(self) -> str:
        largest = sorted(self.predicted_shares, key=lambda name: -self.predicted_shares[name])
        shown = largest[:MAX_PRINTED]
        width = max(len(str(name)) for name in ["Class", *shown])
        lines = [f"Trust in the unlabeled rows: {self.trust:.0%}"]
        lines.append(f"{'Class':<{width}}  Labels  Predicted")
        for name in shown:
            labels, predicted = self.label_shares[name], self.predicted_shares[name]
            lines.append(f"{name!s:<{width}}  {labels:6.0%}  {predicted:9.0%}")
        if len(largest) > len(shown):
            lines.append(f"and {len(largest) - len(shown)} more classes")
        lines.append(f"Labels that the others contradict: {first_few(self.suspects)}")
        lines.append(f"Of those, set aside: {first_few(self.set_aside)}")
        return "\n".join(lines)
