"""Classifiers saved in formats 1 to 3, which scale rows differently. 1 and 2 hold training rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from bssl_kit.archive import Arrays
from bssl_kit.classifier.acquisition import fingerprints
from bssl_kit.classifier.columns import MIN_GROUP, Column
from bssl_kit.classifier.novelty import nearest_to
from bssl_kit.classifier.prediction import Predictor
from bssl_kit.classifier.scaling import FAR, Scaling
from bssl_ref import Array


@dataclass(frozen=True)
class OldScaling(Scaling):
    """It clips every tail, and takes for missing only the far values that its fit found."""

    strays: list[Any]  # each one's column, its magnitude, and its fill

    def magnitude(self, x: Array) -> Array:
        """Scaled values, rounded away from 0 to a power of two."""
        with np.errstate(over="ignore"):  # infinity is clipped
            scaled = np.clip((x - self.shift) / self.scale, -FAR, FAR)
        fraction, exponent = np.frexp(scaled)
        return np.ldexp(np.sign(fraction), exponent)

    def is_marker(self, x: Array) -> Array:
        found, magnitudes = np.zeros(x.shape, dtype=bool), self.magnitude(x)
        for column, magnitude, _ in self.strays:
            found[:, column] |= magnitudes[:, column] == magnitude
        return found

    def with_rounded_limits(self) -> OldScaling:
        """Moved outwards, so that no limit is a row's cell."""
        low = self.shift + self.scale * np.floor((self.low - self.shift) / self.scale)
        high = self.shift + self.scale * np.ceil((self.high - self.shift) / self.scale)
        least, most = self.shift + self.scale * self.magnitude(np.array([self.least, self.most]))
        return replace(self, low=low, high=high, least=least, most=most)


def format_1_as_2(arrays: Arrays, described: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """Every column is numeric, its mean fills its gaps, and no value or row is too far out."""
    rows = (arrays["labeled_rows"] - arrays["shift"]) / arrays["scale"]
    far = np.full(len(arrays["shift"]), np.inf)
    limits = {"low": -far, "high": far, "least": -far, "most": far}
    atlas = {"rows": rows, "unreached": np.zeros(len(rows)), "usual_gap": 1.0, "widest_gap": np.inf}
    encoding = [{"kind": "number", "fill": mean, "categories": []} for mean in arrays["shift"]]
    return (
        arrays | limits | {f"atlas/{key}": np.asarray(a) for key, a in atlas.items()},
        described | {"encoding": encoding, "class_weights": None, "diagnosis": None},
    )


def convert(arrays: Arrays, described: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """The same classifier under format 3's keys. Its rows stand in as groups of one."""
    if "encoding" not in described:
        arrays, described = format_1_as_2(arrays, described)
    encoding, centres = described["encoding"], arrays["atlas/rows"].astype(float)
    widths = [len(column["categories"]) or 1 for column in encoding]
    clipped = np.clip(arrays["labeled_rows"], arrays["low"], arrays["high"])
    new_arrays = {
        "fill": np.repeat([column["fill"] for column in encoding], widths),
        "groups/centres": centres,
        "groups/variance": arrays["atlas/unreached"],
        "groups/has_label": nearest_to((clipped - arrays["shift"]) / arrays["scale"], centres),
        "groups/usual_gap": arrays["atlas/usual_gap"],
        "groups/widest_gap": arrays["atlas/widest_gap"],
    }
    labeled = {"positions": [], "crc": 0, "fingerprints": fingerprints(arrays["labeled_rows"])}
    defaults = {"column_names": described["columns"], "strays": [], "labeled": labeled}
    return arrays | new_arrays, defaults | described


def without_rows(predictor: Predictor, columns: list[Column]) -> tuple[Predictor, list[Column]]:
    """What may be saved again: no row, no extreme value, and no rare category's name."""
    scaling, detector = cast(OldScaling, predictor.scaling), predictor.detector
    counts = np.round(scaling.shift + scaling.scale * detector.centres).sum(axis=0)
    starts = np.cumsum([0, *(column.width for column in columns)])
    blanked = []
    for column, start in zip(columns, starts, strict=False):
        named = enumerate(column.categories, start)
        common = [name if counts[j] >= MIN_GROUP else None for j, name in named]
        blanked.append(replace(column, categories=tuple(common)))
    summary = detector.of(detector.centres, detector.variance, detector.centres[detector.has_label])
    summary = summary._replace(widest_gap=max(summary.widest_gap, detector.widest_gap))
    return replace(predictor, scaling=scaling.with_rounded_limits(), detector=summary), blanked
