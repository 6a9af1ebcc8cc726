"""Find the parts of the model in a watched call: its z, its decoder and its classifiers."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.mistakes.classes import best_class_only, classes_not_enumerated
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.classifier import ClassifierRows
from bssl_kit.oracle.pytorch.gaussians import gaussian_of
from bssl_kit.oracle.pytorch.rows import Data, arrangement, identify, z_positions, z_width
from bssl_kit.oracle.pytorch.watching import NORMAL, Reconstruction, Source, Watcher
from bssl_ref import Array

TWO_LATENTS = "there are two layers of latent variables, or y is sampled"
BAYESIAN = "the weights are drawn too. Record its outputs, and use check_outputs"


def is_after_z(source: Source) -> bool:
    return source.inputs is not None and bool(source.inputs.draws)


def in_order(things: Iterable, order: list) -> list:
    things = set(things)
    return [thing for thing in order if thing in things]


class ModelParts:
    """The parts of a VAE or an M2, as they were found in one call."""

    def __init__(self, watcher: Watcher, data: Data, gradients: dict[Source, Tensor]) -> None:
        """gradients holds the loss's, for each source that it reads directly."""
        self.watcher, self.data, self.gradients = watcher, data, gradients
        self.reconstructions = self.find_reconstructions()
        self.draws = in_order(
            (d for m in self.reconstructions for d in m.marks.draws), watcher.draws
        )
        self.encoders = {source for draw in self.draws for source in draw.marks.sources}
        self.classifiers = [
            source
            for source in gradients
            if source.inputs and not is_after_z(source) and source not in self.encoders
        ]
        self.check_draws()
        self.n_classes = self.count_classes()
        self.decoded = identify(data, self.reconstructions, self.n_classes, gradients)
        self.class_logits = ClassifierRows(
            self.classifiers, gradients, data, self.decoded, self.n_classes
        ).find_class_logits()
        self.arrangements = {rows: self.arrange(rows) for rows in data.x}
        self.z_places, self.z_width = self.find_z_places()
        self.gaussians = [gaussian_of(draw) for draw in self.draws]

    def find_reconstructions(self) -> list[Reconstruction]:
        """The first reconstruction of each decoder output that the loss reads."""
        reconstructions: dict[frozenset[Source], Reconstruction] = {}
        for reconstruction in self.watcher.reconstructions:
            if reconstruction.marks.sources & self.gradients.keys():
                reconstructions.setdefault(reconstruction.marks.sources, reconstruction)
        if not reconstructions:
            raise CannotFollow(
                "no network's output meets x in a squared error or a cross-entropy. If it has one,"
                " pass the very rows that it reconstructs: scaled, permuted or binarised as there"
            )
        if len({reconstruction.is_gaussian for reconstruction in reconstructions.values()}) > 1:
            raise CannotFollow("the loss has both a Gaussian and a Bernoulli reconstruction")
        return list(reconstructions.values())

    def first_layers(self, reconstruction: Reconstruction) -> list[Source]:
        """The decoder's layers that read z itself."""
        return [
            source
            for source in in_order(reconstruction.marks.ancestors, self.watcher.sources)
            if is_after_z(source) and source.inputs and source.inputs.sources & self.encoders
        ]

    def check_draws(self) -> None:
        layers = [source.inputs for source in self.watcher.sources if source.inputs]
        read_by_layers = {draw for inputs in layers for draw in inputs.draws}
        if any(not draw.marks.has_layer for draw in read_by_layers):
            raise CannotFollow(BAYESIAN)
        if any(draw.marks.draws for draw in read_by_layers):
            raise CannotFollow(TWO_LATENTS)
        for reconstruction in self.reconstructions:
            if not reconstruction.marks.draws and self.watcher.draws_without_gradient:
                raise Mistaken(draws.z_detached, "z comes from .sample() or torch.normal.")
            if not reconstruction.marks.draws and any(
                n.function in NORMAL for n in reconstruction.marks.noise
            ):
                raise CannotFollow(
                    "z's noise goes through a matrix. If that is diagonal, draw from a Normal"
                )
            if not reconstruction.marks.draws:
                if reconstruction.marks.picks or any(
                    n.function != "bernoulli" for n in reconstruction.marks.noise
                ):
                    raise CannotFollow("its latent variable is not Gaussian")
                detail = (
                    "No noise reaches the decoder. If the model is in eval mode, call .train()."
                )
                raise Mistaken(draws.z_noise_left_out, detail)
            if reconstruction.marks.picks or reconstruction.marks.ancestors.intersection(
                self.classifiers
            ):
                if reconstruction.marks.noise.difference(*(draw.origins for draw in self.draws)):
                    raise CannotFollow("y is sampled, where Eq. 10 sums over the classes")
                mistake = best_class_only if reconstruction.marks.picks else classes_not_enumerated
                raise Mistaken(mistake, "The networks are given q(y|x)'s own guess at the class.")
            if any(
                layer.inputs and layer.inputs.is_detached
                for layer in self.first_layers(reconstruction)
            ):
                raise Mistaken(draws.z_detached, "The decoder's input is cut off from the encoder.")

    def count_classes(self) -> int:
        if self.classifiers:
            return self.classifiers[0].leaf.shape[-1]
        widths = [labels.n_classes for m in self.reconstructions for labels in m.marks.labels]
        highest = [
            int(labels.classes.max()) for m in self.reconstructions for labels in m.marks.labels
        ]
        highest += [] if self.data.y is None else [int(self.data.y.max())]
        return max(filter(None, widths), default=max(highest, default=0) + 1)

    def arrange(self, rows: str) -> Array:
        if rows not in self.decoded.batch:
            raise CannotFollow(
                f"it has no bound for the {rows} rows. Check each batch's loss by itself"
            )
        is_enumerated = rows == "unlabeled" and rows in self.class_logits
        n_classes = self.n_classes if is_enumerated else None
        return arrangement(self.decoded, self.data, rows, n_classes)

    def n_decoded(self, reconstruction: Reconstruction) -> int:
        return reconstruction.target.numel() // self.data.n_features

    def find_z_places(self) -> tuple[Array, int]:
        """For each decoded row, its z's place among the rows of all draws; and Z."""
        first = self.reconstructions[0]
        width = z_width(in_order(first.marks.draws, self.draws)[0], self.n_decoded(first))
        if any(draw.z.numel() % width for draw in self.draws):
            raise CannotFollow(TWO_LATENTS)
        counts = [draw.z.numel() // width for draw in self.draws]
        places_of = dict(
            zip(self.draws, np.split(np.arange(sum(counts)), np.cumsum(counts)), strict=False)
        )
        places, start = [], 0
        for reconstruction in self.reconstructions:
            its_draws = in_order(reconstruction.marks.draws, self.draws)
            rows = self.decoded.row[start : start + self.n_decoded(reconstruction)]
            positions = z_positions(its_draws, rows, self.first_layers(reconstruction))
            places.append(np.concatenate([places_of[draw] for draw in its_draws])[positions])
            start += len(rows)
        return np.concatenate(places), width

    def find_label_networks(self, used: set[Source]) -> list[Source]:
        """For each decoder call, the layer after the same z that gives K logits for each row."""
        found: list[Source] = []
        for reconstruction in self.reconstructions:
            for source in self.gradients.keys() - used:
                has_same_z = source.inputs and source.inputs.draws == reconstruction.marks.draws
                has_size = source.leaf.numel() == self.n_decoded(reconstruction) * self.n_classes
                if has_same_z and has_size and source.class_logits is not None:
                    found.append(source)
        return found if len(found) == len(self.reconstructions) else []

    @property
    def has_classes(self) -> bool:
        return bool(self.class_logits) or "labeled" in self.data.x

    def computes_an_unused_scale(self) -> bool:
        """True if a decoder has a second output for each feature, which the loss never reads."""
        last = {
            source
            for reconstruction in self.reconstructions
            for source in reconstruction.marks.sources
        }
        inner = {
            source
            for reconstruction in self.reconstructions
            for source in reconstruction.marks.ancestors
        }
        size = self.reconstructions[0].target.numel()
        if any(source.leaf.numel() == 2 * size for source in last):
            return True
        unread = set(self.watcher.sources) - inner - self.gradients.keys()
        return any(is_after_z(source) and source.leaf.numel() == size for source in unread)
