"""Find the parts of the model in a watched call: its z, its decoder and its classifiers."""

from collections.abc import Iterable

import numpy as np

from bssl_kit.oracle.pytorch import CannotFollow, rows
from bssl_kit.oracle.pytorch.calling import Watched
from bssl_kit.oracle.pytorch.marks import Reconstruction, Source
from bssl_kit.oracle.pytorch.tagging import HIGH, LOST, ROW, UNKNOWN_INPUT


def in_order(things: Iterable, order: list) -> list:
    things = set(things)
    return [thing for thing in order if thing in things]


class ModelParts:
    """Which layers and draws play which part. Nothing here is yet known to be wired rightly."""

    def __init__(self, watched: Watched) -> None:
        self.watched, self.watcher, self.data = watched, watched.watcher, watched.watcher.data
        self.gradients = watched.gradients
        self.reconstructions = self.find_reconstructions()
        of_decoders = [reconstruction.marks for reconstruction in self.reconstructions]
        self.draws = in_order((d for marks in of_decoders for d in marks.draws), self.watcher.draws)
        self.encoders = {source for draw in self.draws for source in draw.marks.sources}
        self.decoders = {source for marks in of_decoders for source in marks.sources}
        known = self.encoders | self.decoders
        others = [source for source in self.gradients if source.inputs and source not in known]
        before_z = [source for source in others if not source.is_after_z]
        self.encoders |= {layer for layer in before_z if self.is_a_head_of_q_z(layer)}
        self.classifiers = [layer for layer in before_z if layer not in self.encoders]
        self.label_networks = [s for s in others if s.is_after_z and s.has_softmax]
        self.has_classes = bool(self.classifiers) or "labeled" in self.data.x

    def is_a_head_of_q_z(self, layer: Source) -> bool:
        """True if z is drawn from one layer alone, and this layer has the same shape."""
        lone_heads = [s for d in self.draws for s in d.marks.sources if d.marks.sources == {s}]
        return not layer.has_softmax and any(s.leaf.shape == layer.leaf.shape for s in lone_heads)

    @property
    def model(self) -> str:
        if not self.has_classes:
            return "vae"
        if not self.label_networks:
            return "m2"
        weights = [marks for layer in self.watched.layers for _, marks in layer.weights]
        return "sslapd" if any(marks.weight_draws for marks in weights) else "sslpe"

    def find_reconstructions(self) -> list[Reconstruction]:
        """Each decoded row's first comparison that counts in the loss: with x, or else 1 - x."""
        found: dict[object, Reconstruction] = {}
        counted = in_order(self.watched.marks.reconstructions, self.watcher.reconstructions)
        for one in sorted(counted, key=lambda one: one.is_complement):
            if one.marks.sources & self.gradients.keys():
                found.setdefault((one.marks.sources, self.decodings(one)), one)
        return list(found.values())

    def decodings(self, reconstruction: Reconstruction) -> bytes:
        """A key for the draws and the classes that it decodes."""
        return np.unique(rows.signatures(self.watcher.tags.read(reconstruction.compared))).tobytes()

    def count_classes(self) -> int:
        if not self.has_classes:
            return max(self.watcher.inputs.class_widths, default=1)
        layers = self.classifiers + self.label_networks
        fewest = 1 if self.data.y is None else int(self.data.y.max()) + 1
        if not layers:
            return min((k for k in self.watcher.inputs.class_widths if k >= fewest), default=fewest)
        k = layers[0].leaf.shape[-1]
        is_of_x = {(kind, HIGH) for kind in (ROW, LOST, UNKNOWN_INPUT)}
        for layer in layers:
            if layer.leaf.shape[-1] != k or not is_of_x & self.watcher.tags.read(layer.leaf).keys():
                raise CannotFollow(rows.NOT_Q_Y)
        if k == 1:
            raise CannotFollow("a classifier's layer has one output, as with one sigmoid")
        is_k_read = k in self.watcher.inputs.class_widths or self.data.y is not None
        if not layers[0].has_softmax and (fewest > k or not is_k_read):
            raise CannotFollow(rows.NOT_Q_Y)
        if fewest > k:
            raise CannotFollow(f"we found {k} logits, so we expect labels from 0 to {k - 1}")
        return k
