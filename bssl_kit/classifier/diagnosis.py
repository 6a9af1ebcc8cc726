"""What a fit found out about the data and the labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_PRINTED = 10  # classes, or rows


def first_few(items: Sequence[Any]) -> str:
    more = f" and {len(items) - MAX_PRINTED:,} more" if len(items) > MAX_PRINTED else ""
    return ", ".join(map(str, items[:MAX_PRINTED])) + more if len(items) else "none"


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Rows are positions in the X that was fitted, as `iloc` takes them."""

    trust: float  # the weight, from 0 to 1, of label propagation against supervised models
    label_shares: dict[Any, float]  # by class, among the labels
    predicted_shares: dict[Any, float]  # by class, among the predictions for the training rows
    suspects: list[int]  # rows whose label the others contradict, the worst first

    def __repr__(self) -> str:
        largest = sorted(self.predicted_shares, key=lambda name: -self.predicted_shares[name])
        shown = largest[:MAX_PRINTED]
        width = max(len(str(name)) for name in ["Class", *shown])
        lines = [f"Trust that near rows share a label: {self.trust:.0%}"]
        lines.append(f"{'Class':<{width}}  Labels  Predicted")
        for name in shown:
            labels, predicted = self.label_shares[name], self.predicted_shares[name]
            lines.append(f"{name!s:<{width}}  {labels:6.0%}  {predicted:9.0%}")
        if len(largest) > len(shown):
            lines.append(f"and {len(largest) - len(shown)} more classes")
        lines.append(f"Rows whose label the others contradict: {first_few(self.suspects)}")
        return "\n".join(lines)
