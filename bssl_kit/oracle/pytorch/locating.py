"""Make a Record of a watched call: its z, its decoder, its q(y|x), and its gradients at each."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import bssl_ref as ref
from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.mistakes.classes import best_class_only, classes_not_enumerated
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.gaussians import decoder_log_vars, gaussian_of, meant_log_vars
from bssl_kit.oracle.pytorch.rows import Data, arrangement, as_numpy, identify, z_positions, z_width
from bssl_kit.oracle.pytorch.watching import NORMAL, Reconstruction, Source, Watcher
from bssl_kit.oracle.record import Batch, Gradient, Slopes, View
from bssl_ref import Array, Terms

Outputs = dict[tuple[str, str], Tensor]  # by batch and name, laid out as the reference's are
TWO_LATENTS = "there are two layers of latent variables, or y is sampled"
BAYESIAN = "the weights are drawn too. Record its outputs, and use check_outputs"
CANCELLING_EPSILONS = 100  # a sum of many gradients rounds by several times the dtype's epsilon


class Piece(NamedTuple):
    """Some rows of a classifier's output."""

    source: Source
    rows: slice | Array

    @property
    def logits(self) -> Tensor:
        whole = self.source.leaf if self.source.class_logits is None else self.source.class_logits
        return whole.reshape(-1, whole.shape[-1])[self.rows]


def has_cancelled(left: Tensor, subtracted: Tensor) -> bool:
    """Whether all that is left of a gradient, once another is subtracted, is rounding error."""
    rounding = CANCELLING_EPSILONS * torch.finfo(left.dtype).eps * subtracted.abs().max()
    return bool(left.abs().max() <= rounding)


def is_after_z(source: Source) -> bool:
    return source.inputs is not None and bool(source.inputs.draws)


def in_order(things: Iterable, order: list) -> list:
    things = set(things)
    return [thing for thing in order if thing in things]


class Scene:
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
        self.class_logits = self.find_class_logits()
        self.arrangements = {rows: self.arrange(rows) for rows in data.x}
        self.z_places, self.z_width = self.find_z_places()
        self.gaussians = [gaussian_of(draw) for draw in self.draws]
        self.used: set[Source] = set()  # the sources that some view accounts for

    # ---- Finding the parts ----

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

    def merge_repeated_classifiers(self) -> None:
        """A classifier that is run twice on the same rows counts once, with both gradients."""
        for later in reversed(self.classifiers[:]):
            first = next((s for s in self.classifiers if torch.equal(s.leaf, later.leaf)), later)
            if first is not later and len(self.classifiers) > len(self.data.x):
                again = self.gradients.pop(later)
                self.gradients[first] = self.gradients[first] + again
                self.classifiers.remove(later)
                if has_cancelled(self.gradients[first], again):  # it was the declared extra term
                    del self.gradients[first]
                    self.classifiers.remove(first)

    def looks_labeled(self, piece: Piece) -> float:
        """How nearly the gradient there is a cross-entropy's with the labels: 1 at most."""
        gradient = self.gradients[piece.source].reshape(-1, self.n_classes)[piece.rows]
        errors = ref.softmax(as_numpy(piece.logits)) - np.eye(self.n_classes)[self.data.y]
        product = np.linalg.norm(errors) * np.linalg.norm(as_numpy(gradient))
        return float(abs(np.vdot(errors, as_numpy(gradient))) / product) if product else 0.0

    def find_class_logits(self) -> dict[str, Tensor]:
        """Share the classifiers' rows out between the batches."""
        self.merge_repeated_classifiers()
        if not self.classifiers:
            return {}
        if self.data.y is not None:
            ref.require(
                self.data.y.max() < self.n_classes, f"the labels must be below {self.n_classes}"
            )
        ways = []
        for n_batches in range(len(self.data.x), 0, -1):
            for order in permutations(self.data.x, n_batches):
                if pieces := self.pieces_for(order):
                    ways.append(pieces)
        if mixed := self.mixed_pieces():
            ways.append(mixed)
        if not ways:
            raise CannotFollow(
                "it reads a network that is not q(y|x) on the rows given, such as a learned prior."
                " If it classifies labeled rows, pass them as labeled="
            )

        def merit(way: dict[str, Piece]) -> float:
            return self.looks_labeled(way["labeled"]) if "labeled" in way else 1 / 2

        return {rows: piece.logits for rows, piece in max(ways, key=merit).items()}

    def pieces_for(self, order: tuple[str, ...]) -> dict[str, Piece] | None:
        """The classifiers' rows, read as those batches in turn, if they add up."""
        sources, pieces, start = list(self.classifiers), {}, 0
        for rows in order:
            if not sources or sources[0].leaf.shape[-1] != self.n_classes or self.n_classes < 2:
                return None
            pieces[rows] = Piece(sources[0], slice(start, start + len(self.data.x[rows])))
            start += len(self.data.x[rows])
            if start * self.n_classes == sources[0].leaf.numel():
                sources, start = sources[1:], 0
        return None if sources else pieces

    def mixed_pieces(self) -> dict[str, Piece] | None:
        """One classifier's rows, read as both batches mixed in the order that they were decoded."""
        in_order_decoded = list(
            dict.fromkeys(zip(self.decoded.batch, self.decoded.row, strict=True))
        )
        place_of = {row: place for place, row in enumerate(in_order_decoded)}
        n_rows, (source, *others) = sum(map(len, self.data.x.values())), self.classifiers
        if others or not len(place_of) == n_rows == source.leaf.numel() // self.n_classes:
            return None
        return {
            rows: Piece(source, np.array([place_of[rows, i] for i in range(len(x))]))
            for rows, x in self.data.x.items()
        }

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

    def find_label_networks(self) -> list[Source]:
        """For each decoder call, the layer after the same z that gives K logits for each row."""
        found: list[Source] = []
        for reconstruction in self.reconstructions:
            for source in self.gradients.keys() - self.used:
                has_same_z = source.inputs and source.inputs.draws == reconstruction.marks.draws
                has_size = source.leaf.numel() == self.n_decoded(reconstruction) * self.n_classes
                if has_same_z and has_size and source.class_logits is not None:
                    found.append(source)
        return found if len(found) == len(self.reconstructions) else []

    # ---- Laying them out as the reference does ----

    def laid_out(
        self, name: str, tensors: list[Tensor], width: int, places: Array | None
    ) -> Outputs:
        """tensors has an entry for each decoder call, or for each draw if `places` is given."""
        whole = torch.cat([tensor.reshape(-1, width) for tensor in tensors])
        outputs = {}
        for rows, at in self.arrangements.items():
            index = torch.as_tensor(
                (at if places is None else places[at]).ravel(), device=whole.device
            )
            outputs[rows, name] = whole.index_select(0, index).reshape(*at.shape, width)
        return outputs

    def of_draws(self, name: str, tensors: list[Tensor]) -> Outputs:
        return self.laid_out(name, tensors, self.z_width, self.z_places)

    def of_calls(self, name: str, tensors: list[Tensor]) -> Outputs:
        return self.laid_out(name, tensors, self.data.n_features, None)

    def view(
        self, make: Callable[[], Outputs], sources: Iterable[Source], mistake: Mistake | None = None
    ) -> View:
        """The gradients at those sources, which the outputs were computed from."""
        sources = [s for s in in_order(sources, self.watcher.sources) if s.leaf.requires_grad]
        self.used.update(sources)
        leaves, make = [source.leaf for source in sources], cache(make)

        def as_arrays(gradients: Iterable[Tensor | None]) -> list[Array]:
            pairs = zip(gradients, leaves, strict=True)
            return [np.zeros(leaf.shape) if g is None else as_numpy(g) for g, leaf in pairs]

        def pull_back(slopes: Slopes) -> list[Array]:
            outputs = {
                place: t for place, t in make().items() if place in slopes and t.requires_grad
            }
            weights = [torch.as_tensor(slopes[place]).to(t) for place, t in outputs.items()]
            tensors = list(outputs.values())
            return as_arrays(
                torch.autograd.grad(tensors, leaves, weights, retain_graph=True, allow_unused=True)
            )

        @cache
        def outputs() -> dict[str, Terms]:
            arrays: dict[str, Terms] = {rows: {} for rows in self.data.x}
            for (rows, name), tensor in make().items():
                arrays[rows][name] = as_numpy(tensor)
            return arrays

        observed = as_arrays(self.gradients.get(source) for source in sources)
        return View([Gradient("loss/total", a) for a in observed], pull_back, outputs, mistake)

    def encoder_views(self) -> list[View]:
        shared = self.of_draws("z", [g.z for g in self.gaussians])
        shared |= self.of_draws("q_z_mean", [g.mean for g in self.gaussians])

        def with_log_var(log_vars: list[Tensor]) -> Outputs:
            return shared | self.of_draws("q_z_log_var", log_vars)

        used = [2 * g.scale.abs().log() for g in self.gaussians]
        views = [self.view(partial(with_log_var, used), self.encoders)]
        meant = [
            meant_log_vars(self.watcher, *pair)
            for pair in zip(self.draws, self.gaussians, strict=True)
        ]
        for mistake in meant[0]:
            if all(mistake in log_vars for log_vars in meant):
                make = partial(with_log_var, [log_vars[mistake] for log_vars in meant])
                views.append(self.view(make, self.encoders, mistake))
        return views

    def decoder_views(self) -> list[View]:
        sources = {
            source
            for reconstruction in self.reconstructions
            for source in reconstruction.marks.sources
        }
        name = "p_x_mean" if self.reconstructions[0].is_gaussian else "p_x_logits"
        outputs = self.of_calls(
            name, [reconstruction.output for reconstruction in self.reconstructions]
        )
        readings = (
            decoder_log_vars(self.watcher, self.reconstructions) if name == "p_x_mean" else []
        )
        if not readings:
            return [self.view(lambda: outputs, sources)]
        scales = {
            source
            for reconstruction in self.reconstructions
            for source in reconstruction.companions
        }
        sources |= scales.difference(self.classifiers)

        def with_log_var(log_vars: list[Tensor]) -> Outputs:
            return outputs | self.of_calls("p_x_log_var", log_vars)

        return [self.view(partial(with_log_var, log_vars), sources) for log_vars in readings]

    def views(self) -> dict[str, list[View]]:
        views = {"p_x": self.decoder_views(), "q_z": self.encoder_views()}
        if self.class_logits:
            logits = {(rows, "q_y_logits"): t for rows, t in self.class_logits.items()}
            views["q_y"] = [self.view(lambda: logits, self.classifiers)]
        if layers := self.find_label_networks():
            p_y = self.laid_out("p_y_logits", [s.leaf for s in layers], self.n_classes, None)
            views["p_y"] = [self.view(lambda: p_y, layers)]
        if any(source.inputs for source in self.gradients.keys() - self.used):
            raise CannotFollow(
                "the loss reads other layers than the encoder's, the decoder's and q(y|x)'s last,"
                " as a flow, a learned prior or a perceptual loss does"
            )
        return views

    def batches(
        self, views: dict[str, list[View]], log_var: Array | None, prior: Array | None
    ) -> dict[str, Batch]:
        """The outputs, under each network's first view, with the declared log_var and p(y)."""
        batches, k = {}, self.n_classes if self.has_classes else 1
        log_var = np.zeros(1) if log_var is None else log_var
        log_prior = np.zeros(k) if prior is None else np.log(prior)
        ref.require(len(log_prior) == k, f"p_y_probs must have an entry for each of {k} classes")
        for rows, x in self.data.x.items():
            outputs: Terms = {}
            for first, *_ in views.values():
                outputs |= first.outputs()[rows]
            if "p_x_mean" in outputs:
                outputs.setdefault("p_x_log_var", log_var + np.zeros(outputs["p_x_mean"].shape))
            outputs.setdefault("p_y_logits", log_prior + np.zeros((*outputs["z"].shape[:-1], k)))
            if rows == "labeled":
                y_one_hot = np.eye(k)[self.data.y]
            else:
                y_one_hot = ref.every_class(k) if outputs["z"].ndim == 4 else np.ones(1)
            batches[rows] = Batch(x, y_one_hot, outputs)
        return batches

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

    def noise(self) -> dict[str, Array]:
        """For each batch, the noise of each decoded row."""
        outputs = self.of_draws("noise", [gaussian.noise for gaussian in self.gaussians])
        return {rows: as_numpy(tensor) for (rows, _), tensor in outputs.items()}
