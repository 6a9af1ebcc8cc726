"""Establish which row, class and draw each network's output belongs to.

A link that is broken raises Mistaken, and one that cannot be established raises CannotFollow.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bssl_kit.oracle.pytorch import CannotFollow, Mistaken, tagging
from bssl_kit.oracle.pytorch.marks import Draw, Reconstruction, Source
from bssl_kit.oracle.pytorch.tagging import DRAW, LOST, NONE, ROW, ClassOf, Span, Tags
from bssl_kit.oracle.pytorch.watching import MASKED, RESCALED, Watcher
from bssl_ref import Array

ORDER = "`repeat` and `repeat_interleave` order rows differently."
ALTERED_Z = "a function of z, and not z itself, as with a flow or a draw that is built in steps"


def first(is_true: Array) -> int | None:
    return int(np.argmax(is_true)) if np.any(is_true) else None


@dataclass(frozen=True)
class Rows:
    """The rows of one tensor, and their tags."""

    name: str  # as the report calls it
    count: int
    tags: Tags

    def span(self, kind: Hashable) -> Span:
        return Span(*(np.broadcast_to(end, self.count) for end in tagging.span(self.tags, kind)))

    def has(self, kind: Hashable) -> Array:
        return self.span(kind).high != NONE


class Links:
    def __init__(
        self, watcher: Watcher, draws: list[Draw], n_classes: int, has_classes: bool
    ) -> None:
        self.watcher, self.data, self.draws = watcher, watcher.data, draws
        self.n_classes, self.has_classes = n_classes, has_classes
        self.bypasses: list[Source] = []  # layers that read z combined with more of the encoder

    def rows_of(self, name: str, line: str, tensor: Tensor, width: int) -> Rows:
        tags = self.watcher.tags.by_row(tensor, width)
        rows = Rows(f"{name} ({line})", tensor.numel() // width, tags)
        if rows.has(LOST).any():
            operation = self.watcher.tracer.unknown_operations[rows.span(LOST).high.max()]
            raise CannotFollow(f"the rows of {rows.name} cannot be followed through {operation}")
        return rows

    def ids(self, rows: Rows, hint: str = ORDER) -> Array:
        """The one row of x that each is computed from."""
        low, high = found = rows.span(ROW)
        if (at := first(found.is_mixed)) is not None:
            both = f"{self.data.name(low[at])} and {self.data.name(high[at])}"
            raise Mistaken("rows_mismatched", f"In {rows.name}, one row mixes {both}. {hint}")
        if np.any(high == NONE):
            raise CannotFollow(f"{rows.name} cannot be traced to a row of x within the call")
        return high

    def classes(self, rows: Rows) -> Array:
        """The class that each row was given: NONE if it read none, and K if a blank one-hot."""
        k = self.n_classes
        kinds = [ClassOf(k), ClassOf(k + 1), ClassOf(1)] if k > 1 else []  # k + 1 has a spare
        kind = next((kind for kind in kinds if rows.has(kind).any()), None)
        low, high = found = rows.span(kind)
        if not self.has_classes:  # these are a VAE's covariates, or positions
            return np.where(found.is_mixed | (high >= k), NONE, high)
        has_one_hots = self.watcher.inputs.class_widths & {k, k + 1}
        if kind == ClassOf(1) and (found.is_mixed.any() or high.max() >= k or has_one_hots):
            return np.full(rows.count, NONE)  # a column of some other numbers
        if k > 1 and np.all((low == 0) & (high >= k - 1)):
            raise CannotFollow(f"{rows.name} reads all {k} classes, or as many positions, at once")
        if (at := first(found.is_mixed)) is not None:
            detail = f"In {rows.name}, one row reads both class {low[at]} and class {high[at]}."
            raise Mistaken("class_mismatched", detail)
        if k > 1 and kind is None and rows.has(tagging.UNKNOWN_INPUT).any():
            raise CannotFollow(f"{rows.name} reads what may be y, but is no one-hot or embedding")
        return np.minimum(high, k)

    # ---- z ----

    def check_means_and_scales(self) -> None:
        hint = f"The encoder mixes them, or the mean and the scale come from one each. {ORDER}"
        for draw in self.draws:
            self.ids(self.rows_of("z", draw.line, draw.z, 1), hint)

    def draw_of(self, entries: Array) -> Array:
        starts = [draw.first_entry for draw in self.draws]
        return np.searchsorted(starts, entries, side="right") - 1

    def z_width(self, decoded: Rows) -> int:
        """Z, found as the smallest block of z's last axes that holds all that one row decodes."""
        low, high = decoded.span(DRAW)
        draw = self.draws[self.draw_of(low[:1])[0]]
        is_its = self.draw_of(low) == self.draws.index(draw)
        low, high = low[is_its] - draw.first_entry, high[is_its] - draw.first_entry
        widths = [draw.z.shape[i:].numel() for i in range(draw.z.ndim, -1, -1)]
        width = next((w for w in widths if np.all(low // w == high // w)), widths[-1])
        if len(np.unique(low)) > len(np.unique(low // width)):
            raise CannotFollow(f"at {draw.line}, the latent dimensions are not z's last axes")
        return width

    def z_places(self, rows: Rows, width: int) -> Array:
        """For each row, the place of its z among the rows of all draws."""
        low, high = rows.span(DRAW)
        if np.any(high == NONE):
            raise CannotFollow(f"some rows of {rows.name} cannot be traced to a draw of z")
        which = self.draw_of(low)
        if np.any(which != self.draw_of(high)) or any(d.z.numel() % width for d in self.draws):
            raise CannotFollow(f"{rows.name} reads several latent variables, or a sampled y")
        starts = np.array([draw.first_entry for draw in self.draws])[which]
        counts = np.array([draw.z.numel() // width for draw in self.draws])
        if np.any((low - starts) // width != (high - starts) // width):
            raise Mistaken("rows_mismatched", f"In {rows.name}, one row mixes two draws of z.")
        return (np.cumsum(counts) - counts)[which] + (low - starts) // width

    # ---- The networks after z ----

    def check_reads_z_itself(self, layers: Iterable[Source]) -> None:
        for layer in layers:
            if layer.inputs and layer.inputs.notes & {RESCALED, MASKED} == {RESCALED}:
                raise CannotFollow(f"at {layer.line} a layer reads {ALTERED_Z}")

    def decoded(self, reconstruction: Reconstruction) -> Rows:
        """The decoder's rows, each of which must be compared with the row that it came from."""
        compared, width = reconstruction.compared, self.data.n_features
        rows = self.rows_of("the decoder's output", reconstruction.line, compared, width)
        layers = reconstruction.marks.ancestors
        if not rows.has(tagging.BYPASS).any():
            self.check_reads_z_itself(layers)
        elif altered := [s for s in layers if s.inputs and RESCALED in s.inputs.notes]:
            self.bypasses += altered
        else:
            raise CannotFollow(
                f"{rows.name} depends on x other than through z as it was drawn, as with a flow"
                " that reads x, a skip connection or an autoregressive decoder"
            )
        ids, targets = self.ids(rows), self.data.ids_in(reconstruction.target)
        if targets is None:
            raise CannotFollow(f"{rows.name} is broadcast across the features of x")
        if (at := first(ids != targets)) is not None:
            raise Mistaken(
                "rows_mismatched",
                f"Row {at} of {rows.name} decodes a z that comes from {self.data.name(ids[at])},"
                f" but is compared with {self.data.name(targets[at])}. {ORDER}",
            )
        return rows

    def scored_classes(self, decoded: Rows, encoded: Array, counts: Array) -> Array:
        """The class of each decoded row, on which the encoder and the decoder must agree."""
        given, ids = self.classes(decoded), decoded.span(ROW).high
        for network, classes in ("encoder", encoded), ("decoder", given):
            if (at := first(counts & (classes == self.n_classes))) is not None:
                detail = f"For {self.data.name(ids[at])}, the {network}'s one-hot names no class."
                raise Mistaken("class_mismatched", detail)
        disagree = (given != encoded) & (given != NONE) & (encoded != NONE)
        if (at := first(counts & disagree)) is not None:
            raise Mistaken(
                "class_mismatched",
                f"For {self.data.name(ids[at])}, z is encoded under class {encoded[at]}, but"
                f" {decoded.name} decodes it under class {given[at]}. {ORDER}",
            )
        return np.maximum(given, encoded)

    def classified(self, network: str, layer: Source) -> Rows:
        """The rows of q(y|x) or of the label network, neither of which may be told the class."""
        rows = self.rows_of(network, layer.line, layer.leaf, self.n_classes)
        hint = f"Its z comes from one, and its x from the other. {ORDER}"
        self.ids(rows, hint if layer.is_after_z else ORDER)
        of_q_z = {source for draw in self.draws for source in draw.marks.sources}
        reads_q_z = not layer.is_after_z and of_q_z & layer.network
        if rows.has(ClassOf(self.n_classes)).any() and reads_q_z:
            detail = f"The classifier at {layer.line} reads q(z|x,y)'s mean or scale, and not z."
            raise Mistaken("z_bypassed", detail)
        if rows.has(ClassOf(self.n_classes)).any():
            raise Mistaken("class_mismatched", f"{rows.name} is given the class that it predicts.")
        self.check_reads_z_itself(layer.network)
        return rows
