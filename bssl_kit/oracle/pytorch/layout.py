"""Lay the model's outputs and gradients out as the reference holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

import bssl_ref as ref
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.gaussians import decoder_log_vars, meant_log_vars
from bssl_kit.oracle.pytorch.locating import ModelParts, in_order
from bssl_kit.oracle.pytorch.rows import as_numpy
from bssl_kit.oracle.pytorch.watching import Source
from bssl_kit.oracle.record import Batch, Gradient, Slopes, View
from bssl_ref import Array, Terms

Outputs = dict[tuple[str, str], Tensor]  # by batch and name, laid out as the reference's are


class Layout:
    def __init__(self, parts: ModelParts) -> None:
        self.parts = parts
        self.used: set[Source] = set()  # the sources that some view accounts for

    def laid_out(
        self, name: str, tensors: list[Tensor], width: int, places: Array | None
    ) -> Outputs:
        """tensors has an entry for each decoder call, or for each draw if `places` is given."""
        whole = torch.cat([tensor.reshape(-1, width) for tensor in tensors])
        outputs = {}
        for rows, at in self.parts.arrangements.items():
            index = torch.as_tensor(
                (at if places is None else places[at]).ravel(), device=whole.device
            )
            outputs[rows, name] = whole.index_select(0, index).reshape(*at.shape, width)
        return outputs

    def of_draws(self, name: str, tensors: list[Tensor]) -> Outputs:
        return self.laid_out(name, tensors, self.parts.z_width, self.parts.z_places)

    def of_calls(self, name: str, tensors: list[Tensor]) -> Outputs:
        return self.laid_out(name, tensors, self.parts.data.n_features, None)

    def view(
        self, make: Callable[[], Outputs], sources: Iterable[Source], mistake: Mistake | None = None
    ) -> View:
        """The gradients at those sources, which the outputs were computed from."""
        sources = [s for s in in_order(sources, self.parts.watcher.sources) if s.leaf.requires_grad]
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
            arrays: dict[str, Terms] = {rows: {} for rows in self.parts.data.x}
            for (rows, name), tensor in make().items():
                arrays[rows][name] = as_numpy(tensor)
            return arrays

        observed = as_arrays(self.parts.gradients.get(source) for source in sources)
        return View([Gradient("loss/total", a) for a in observed], pull_back, outputs, mistake)

    def encoder_views(self) -> list[View]:
        shared = self.of_draws("z", [g.z for g in self.parts.gaussians])
        shared |= self.of_draws("q_z_mean", [g.mean for g in self.parts.gaussians])

        def with_log_var(log_vars: list[Tensor]) -> Outputs:
            return shared | self.of_draws("q_z_log_var", log_vars)

        used = [2 * g.scale.abs().log() for g in self.parts.gaussians]
        views = [self.view(partial(with_log_var, used), self.parts.encoders)]
        meant = [
            meant_log_vars(self.parts.watcher, *pair)
            for pair in zip(self.parts.draws, self.parts.gaussians, strict=True)
        ]
        for mistake in meant[0]:
            if all(mistake in log_vars for log_vars in meant):
                make = partial(with_log_var, [log_vars[mistake] for log_vars in meant])
                views.append(self.view(make, self.parts.encoders, mistake))
        return views

    def decoder_views(self) -> list[View]:
        sources = {
            source
            for reconstruction in self.parts.reconstructions
            for source in reconstruction.marks.sources
        }
        name = "p_x_mean" if self.parts.reconstructions[0].is_gaussian else "p_x_logits"
        outputs = self.of_calls(
            name, [reconstruction.output for reconstruction in self.parts.reconstructions]
        )
        readings = (
            decoder_log_vars(self.parts.watcher, self.parts.reconstructions)
            if name == "p_x_mean"
            else []
        )
        if not readings:
            return [self.view(lambda: outputs, sources)]
        scales = {
            source
            for reconstruction in self.parts.reconstructions
            for source in reconstruction.companions
        }
        sources |= scales.difference(self.parts.classifiers)

        def with_log_var(log_vars: list[Tensor]) -> Outputs:
            return outputs | self.of_calls("p_x_log_var", log_vars)

        return [self.view(partial(with_log_var, log_vars), sources) for log_vars in readings]

    def views(self) -> dict[str, list[View]]:
        views = {"p_x": self.decoder_views(), "q_z": self.encoder_views()}
        if self.parts.class_logits:
            logits = {(rows, "q_y_logits"): t for rows, t in self.parts.class_logits.items()}
            views["q_y"] = [self.view(lambda: logits, self.parts.classifiers)]
        if layers := self.parts.find_label_networks(self.used):
            p_y = self.laid_out("p_y_logits", [s.leaf for s in layers], self.parts.n_classes, None)
            views["p_y"] = [self.view(lambda: p_y, layers)]
        if any(source.inputs for source in self.parts.gradients.keys() - self.used):
            raise CannotFollow(
                "the loss reads other layers than the encoder's, the decoder's and q(y|x)'s last,"
                " as a flow, a learned prior or a perceptual loss does"
            )
        return views

    def batches(
        self, views: dict[str, list[View]], log_var: Array | None, prior: Array | None
    ) -> dict[str, Batch]:
        """The outputs, under each network's first view, with the declared log_var and p(y)."""
        batches, k = {}, self.parts.n_classes if self.parts.has_classes else 1
        log_var = np.zeros(1) if log_var is None else log_var
        log_prior = np.zeros(k) if prior is None else np.log(prior)
        ref.require(len(log_prior) == k, f"p_y_probs must have an entry for each of {k} classes")
        for rows, x in self.parts.data.x.items():
            outputs: Terms = {}
            for first, *_ in views.values():
                outputs |= first.outputs()[rows]
            if "p_x_mean" in outputs:
                outputs.setdefault("p_x_log_var", log_var + np.zeros(outputs["p_x_mean"].shape))
            outputs.setdefault("p_y_logits", log_prior + np.zeros((*outputs["z"].shape[:-1], k)))
            if rows == "labeled":
                y_one_hot = np.eye(k)[self.parts.data.y]
            else:
                y_one_hot = ref.every_class(k) if outputs["z"].ndim == 4 else np.ones(1)
            batches[rows] = Batch(x, y_one_hot, outputs)
        return batches

    def noise(self) -> dict[str, Array]:
        """For each batch, the noise of each decoded row."""
        outputs = self.of_draws("noise", [gaussian.noise for gaussian in self.parts.gaussians])
        return {rows: as_numpy(tensor) for (rows, _), tensor in outputs.items()}
