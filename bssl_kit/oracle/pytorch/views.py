"""Lay the model's outputs and gradients out as the reference holds them."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.autograd import grad

import bssl_ref as ref
from bssl_kit.oracle.mistakes.draws import IN_WEIGHTS
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.data import as_numpy
from bssl_kit.oracle.pytorch.gaussians import Gaussian, decoder_scales, gaussian_of, meant_scales
from bssl_kit.oracle.pytorch.locating import in_order
from bssl_kit.oracle.pytorch.marks import Source
from bssl_kit.oracle.pytorch.rows import stacked
from bssl_kit.oracle.pytorch.weights import bayesian_arrays
from bssl_kit.oracle.pytorch.wiring import Wiring
from bssl_kit.oracle.record import WEIGHTS, Batch, Gradient, Slopes, View
from bssl_ref import Array, Terms

Outputs = dict[tuple[str, str], Tensor]  # by batch and name, laid out as the reference's are


def laid_out(name: str, whole: Tensor, places: dict[str, Array]) -> Outputs:
    """`places` gives, for each batch, the rows of `whole` that belong at each of its positions."""
    outputs = {}
    for rows, at in places.items():
        index = torch.tensor(at.ravel(), device=whole.device)
        outputs[rows, name] = whole.index_select(0, index).reshape(*at.shape, -1)
    return outputs


class Networks:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.parts = wiring, wiring.parts
        self.arrays = bayesian_arrays(self.parts)
        self.sources: dict[str, list[Source]] = {}  # by network, where its gradients are taken
        self.kl_draws: list[Gaussian] = []  # of z, for a sampled KL alone
        self.kl_draws_view: View | None = None
        self.views = self.find_views()

    def of_draws(self, name: str, tensors: list[Tensor]) -> Outputs:
        whole = torch.cat([tensor.reshape(-1, self.wiring.z_width) for tensor in tensors])
        places = {rows: self.wiring.z_places[at] for rows, at in self.wiring.arrangements.items()}
        return laid_out(name, whole, places)

    def of_calls(self, name: str, tensors: list[Tensor]) -> Outputs:
        whole = torch.cat([tensor.reshape(-1, self.parts.data.n_features) for tensor in tensors])
        return laid_out(name, whole, self.wiring.arrangements)

    @property
    def gaussians(self) -> list[Gaussian]:
        """Every draw that the bound reads, of z and of the weights."""
        of_weights = [gaussian for array in self.arrays for gaussian in array.gaussians]
        return self.wiring.gaussians + self.kl_draws + of_weights

    @property
    def used(self) -> set[Source]:
        return {source for sources in self.sources.values() for source in sources}

    def take_gradients_at(self, network: str, sources: Iterable[Source]) -> None:
        ordered = in_order(sources, self.parts.watcher.sources)
        self.sources[network] = [source for source in ordered if source.leaf.requires_grad]

    def view(self, network: str, made: Outputs, mistake: Mistake | None = None) -> View:
        """The gradients at the network's sources, which the outputs were computed from."""
        sources = self.sources[network]
        leaves = [source.leaf for source in sources]

        def as_arrays(gradients: Iterable[Tensor | None]) -> list[Array]:
            pairs = zip(gradients, leaves, strict=True)
            return [np.zeros(leaf.shape) if g is None else as_numpy(g) for g, leaf in pairs]

        def pull_back(slopes: Slopes) -> list[Array]:
            places = [place for place in made if place in slopes and made[place].requires_grad]
            tensors = [made[place].cpu() for place in places]
            weights = [torch.as_tensor(slopes[place]).to(made[place].dtype) for place in places]
            return as_arrays(grad(tensors, leaves, weights, retain_graph=True, allow_unused=True))

        @cache
        def outputs() -> dict[str, Terms]:
            arrays: dict[str, Terms] = {}
            for (rows, name), tensor in made.items():
                arrays.setdefault(rows, {})[name] = as_numpy(tensor)
            return arrays

        observed = as_arrays(self.parts.gradients.get(source) for source in sources)
        return View([Gradient("loss/total", a) for a in observed], pull_back, outputs, mistake)

    def readings(self, gaussians: list[Gaussian]) -> dict[Mistake | None, list[Tensor]]:
        """The log-variances that were used; then those that each wrong draw would have meant."""
        meant = [meant_scales(self.parts.watcher, gaussian) for gaussian in gaussians]
        readings: dict[Mistake | None, list[Tensor]] = {None: [g.log_var for g in gaussians]}
        for mistake in meant[0]:
            if all(mistake in log_vars for log_vars in meant):
                readings[mistake] = [log_vars[mistake] for log_vars in meant]
        return readings

    def encoder_views(self) -> list[View]:
        gaussians = self.wiring.gaussians
        self.take_gradients_at("q_z", self.parts.encoders)
        shared = self.of_draws("z", [g.z for g in gaussians])
        shared |= self.of_draws("q_z_mean", [g.mean for g in gaussians])
        readings = self.readings(gaussians)
        made = {m: shared | self.of_draws("q_z_log_var", logs) for m, logs in readings.items()}
        views = [self.view("q_z", outputs, mistake) for mistake, outputs in made.items()]
        if zs := self.find_kl_draws():
            own = made[None]
            each = [own | self.of_draws("z", list(one)) for one in zip(*zs, strict=True)]
            outputs = {place: torch.cat([one[place] for one in each]) for place in own}
            self.kl_draws_view = self.view("q_z", outputs)
            views.append(self.kl_draws_view)
        return views

    def find_kl_draws(self) -> list[Tensor]:
        """For each decoded draw, those that only a sampled KL reads, along a new first axis."""
        watched, zs = self.parts.watched, []
        others = in_order(watched.marks.draws.difference(self.parts.draws), watched.watcher.draws)
        candidates = [gaussian_of(draw) for draw in others if watched.reads(draw.handle)]
        for gaussian in self.wiring.gaussians:
            twins = [twin for twin in candidates if twin.is_from(gaussian)]
            siblings = [g.draw for g in self.wiring.gaussians if g.is_from(gaussian)]
            if len(twins) % len(siblings) == 0:  # as in a loop over draws: each has its own
                twins = twins[siblings.index(gaussian.draw) :: len(siblings)]
            self.kl_draws += [t for t in twins if not any(t is seen for seen in self.kl_draws)]
            copies = [torch.broadcast_tensors(t.z, gaussian.z)[0] for t in twins or [gaussian]]
            zs.append(torch.cat([z.reshape(-1, *gaussian.z.shape) for z in copies]))
        counts = {len(z) for z in zs}
        has_one_draw = all(len(at) == 1 for at in self.wiring.arrangements.values())
        is_regular = counts == {1} or (len(counts) == 1 and has_one_draw)
        return zs if self.kl_draws and is_regular else []

    def decoder_views(self) -> list[View]:
        reconstructions = self.parts.reconstructions
        self.take_gradients_at("p_x", self.parts.decoders)
        if not reconstructions[0].is_gaussian:
            logits = self.of_calls("p_x_logits", [one.output for one in reconstructions])
            return [self.view("p_x", logits)]
        means = self.of_calls("p_x_mean", [one.output for one in reconstructions])
        readings = decoder_scales(self.parts.watcher, reconstructions)
        if not readings:
            return [self.view("p_x", means)]
        scales = {source for one in reconstructions for source in one.companions}
        self.take_gradients_at("p_x", self.parts.decoders | scales - set(self.parts.classifiers))
        return [self.view("p_x", means | self.of_calls("p_x_log_var", one)) for one in readings]

    def weight_views(self) -> list[View]:
        drawn = [array.draws() for array in self.arrays]
        n_draws = min(len(draws) for draws in drawn)
        self.take_gradients_at(WEIGHTS, (s for array in self.arrays for s in array.sources))
        views = []
        for mistake, log_vars in self.readings([a.gaussians[0] for a in self.arrays]).items():
            outputs = {}
            for i, (array, log_var) in enumerate(zip(self.arrays, log_vars, strict=True)):
                outputs[WEIGHTS, f"{i}/mean"] = array.one_copy(array.gaussians[0].mean)
                outputs[WEIGHTS, f"{i}/log_var"] = array.one_copy(log_var)
                outputs[WEIGHTS, f"{i}/draw"] = drawn[i][:n_draws]
            views.append(self.view(WEIGHTS, outputs, IN_WEIGHTS.get(mistake, mistake)))
        return views

    def classifier_view(self, network: str, layers: list[Source], places: dict[str, Array]) -> View:
        self.take_gradients_at(network, layers)
        logits = laid_out(f"{network}_logits", stacked([layer.logits for layer in layers]), places)
        return self.view(network, logits)

    def find_views(self) -> dict[str, list[View]]:
        parts, wiring = self.parts, self.wiring
        views = {"p_x": self.decoder_views(), "q_z": self.encoder_views()}
        if wiring.q_y_places:
            views["q_y"] = [self.classifier_view("q_y", parts.classifiers, wiring.q_y_places)]
        if wiring.p_y_places:
            views["p_y"] = [self.classifier_view("p_y", parts.label_networks, wiring.p_y_places)]
        if self.arrays:
            views[WEIGHTS] = self.weight_views()
        if any(source.inputs for source in parts.gradients.keys() - self.used):
            raise CannotFollow("the loss reads a further layer, as a flow or a learned prior does")
        return views

    def outputs(self, rows: str) -> Terms:
        """Under each network's first view."""
        by_network = [first.outputs().get(rows, {}) for first, *_ in self.views.values()]
        return {name: a for outputs in by_network for name, a in outputs.items()}

    def batches(self, log_var: Array | None, prior: Array | None) -> dict[str, Batch]:
        """With the declared log_var of the decoder, and p(y)."""
        batches, k = {}, self.wiring.n_classes if self.parts.has_classes else 1
        log_var = np.zeros(1) if log_var is None else log_var
        log_prior = np.zeros(k) if prior is None else np.log(prior)
        ref.require(len(log_prior) == k, f"p_y_probs must have an entry for each of {k} classes")
        for rows, x in self.parts.data.x.items():
            outputs = self.outputs(rows)
            if "p_x_mean" in outputs:
                outputs.setdefault("p_x_log_var", log_var + np.zeros(outputs["p_x_mean"].shape))
            if "z" in outputs:
                outputs.setdefault("p_y_logits", log_prior + np.zeros_like(outputs["z"][..., :1]))
            if rows == "labeled":
                y_one_hot = np.eye(k)[self.parts.data.y]
            else:
                y_one_hot = ref.every_class(k) if outputs["z"].ndim == 4 else np.ones(1)
            batches[rows] = Batch(x, y_one_hot, outputs)
        return batches
