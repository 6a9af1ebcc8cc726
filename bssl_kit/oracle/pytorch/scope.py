"""Refuse, with the true reason, a model that is not one of ours, or whose draws are unsound."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.mistakes import draws, likelihoods
from bssl_kit.oracle.mistakes.classes import best_class_only, classes_not_enumerated
from bssl_kit.oracle.mistakes.wiring import path_detached
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.calling import Watched
from bssl_kit.oracle.pytorch.functions import BERNOULLIS, NORMAL, NOTED
from bssl_kit.oracle.pytorch.gaussians import Gaussian
from bssl_kit.oracle.pytorch.marks import Reconstruction, Source
from bssl_kit.oracle.pytorch.watching import UNSEEN

OTHER_LIKELIHOOD = "its likelihood is neither Bernoulli nor Gaussian"
TWO_LATENTS = "there are two layers of latent variables"
LOCAL = (
    "a layer's outputs are drawn in place of its weights, as in local reparameterisation or"
    " Flipout. Check a version that draws the weights"
)


def check_likelihood(watched: Watched, reconstructions: list[Reconstruction]) -> None:
    if watched.marks.notes & NOTED:
        raise CannotFollow(
            f"{OTHER_LIKELIHOOD}: it has a log-gamma, as a Poisson's or a beta's has"
        )
    if not reconstructions:
        raise CannotFollow(
            "no network's output meets x in a squared error or a binary cross-entropy. Either"
            f" {OTHER_LIKELIHOOD}, or x must be the very rows that it reconstructs: scaled,"
            " permuted or binarised as there"
        )
    if len({r.is_gaussian for r in reconstructions}) > 1:
        raise CannotFollow(f"{OTHER_LIKELIHOOD} alone: it both subtracts and multiplies by x")
    is_outside = any(np.any((x < 0) | (x > 1)) for x in watched.watcher.data.x.values())
    for reconstruction in reconstructions:
        if reconstruction.is_swapped:
            raise Mistaken(likelihoods.cross_entropy_swapped, f"See {reconstruction.line}.")
        if is_outside and reconstruction.function in BERNOULLIS:
            raise Mistaken(likelihoods.bernoulli_out_of_range, f"See {reconstruction.line}.")
        if is_outside and not reconstruction.is_gaussian:
            raise CannotFollow(
                f"{OTHER_LIKELIHOOD}: x is not within [0, 1], and has no squared error"
            )


def check_one_latent(watched: Watched, reconstructions: list[Reconstruction]) -> None:
    layers = [layer.inputs for layer in watched.layers if layer.inputs]
    if any(UNSEEN in given.notes for given in layers):
        raise CannotFollow(
            "a layer reads a tensor that was computed before the call, or by TorchScript"
        )
    decoded = {draw for r in reconstructions for draw in r.marks.draws}
    if any(draw.marks.draws for draw in decoded):
        raise CannotFollow(f"{TWO_LATENTS}, or y is sampled")
    for marks in [*layers, watched.marks]:
        drawn_from = [draw.marks.sources for draw in marks.draws - decoded]
        if any(all(s.is_after_z for s in sources if s.inputs) for sources in drawn_from):
            has_labels = watched.watcher.data.y is not None
            raise CannotFollow(f"{TWO_LATENTS}, or {LOCAL}" if has_labels else TWO_LATENTS)
    if any(marks.pending for layer in watched.layers for _, marks in layer.weights):
        raise CannotFollow(LOCAL)


def check_z_is_drawn(watched: Watched, reconstruction: Reconstruction) -> None:
    marks = reconstruction.marks
    if marks.draws:
        return
    if watched.watcher.draws_without_gradient:
        raise Mistaken(draws.z_detached, "z comes from .sample() or torch.normal.")
    if any(noise.function in NORMAL for noise in marks.noise):
        raise CannotFollow(
            "no mean + scale * noise is decoded. If z's noise goes through a diagonal matrix, draw"
            " from a Normal"
        )
    if marks.picks or any(noise.function != "bernoulli" for noise in marks.noise):
        raise CannotFollow("its latent variable is not Gaussian")
    detail = "No noise reaches the decoder. If the model is in eval mode, call .train()."
    raise Mistaken(draws.z_noise_left_out, detail)


def check_y_is_given(reconstruction: Reconstruction, classifiers: list[Source]) -> None:
    marks = reconstruction.marks
    if marks.picks or marks.ancestors.intersection(classifiers):
        if marks.noise.difference(*(draw.origins for draw in marks.draws)):
            raise CannotFollow("y is sampled, where Eq. 10 sums over the classes")
        mistake = best_class_only if marks.picks else classes_not_enumerated
        raise Mistaken(mistake, "The networks are given q(y|x)'s own guess at the class.")


def check_nothing_is_detached(watched: Watched) -> None:
    """Between layers. A detach after the last ones shows in the gradients."""
    for layer in watched.layers:
        given = layer.inputs
        assert given is not None
        for draw in given.draws:
            if any(source.inputs for source in draw.marks.detached):
                raise Mistaken(draws.z_detached, f"At {draw.line}, z's mean or scale is detached.")
        if any(source.inputs for source in given.detached):
            is_z = any(draw.marks.sources & given.detached for draw in given.draws)
            detail = f"The layer at {layer.line} reads a detached {'z' if is_z else 'input'}."
            raise Mistaken(draws.z_detached if is_z else path_detached, detail)
        for weights, marks in layer.weights:
            if marks.detached and (marks.noise or not weights.requires_grad):
                mistake = draws.weight_scale_detached if marks.noise else path_detached
                raise Mistaken(mistake, f"The layer at {layer.line} reads detached weights.")


def check_kl_is_unclamped(
    watched: Watched, gaussians: list[Gaussian], encoders: set[Source]
) -> None:
    """A clamp on the mean or the scale is the encoder's own. One on both is on the KL."""
    leaves = [source.leaf for source in encoders if source.leaf.requires_grad]

    def reach(tensors: list[Tensor]) -> Tensor:
        """Which entries of the encoder's outputs they depend on."""
        total = sum(tensor.sum() for tensor in tensors)
        if not (isinstance(total, Tensor) and total.requires_grad):
            return torch.zeros(sum(leaf.numel() for leaf in leaves), dtype=torch.bool)
        found = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
        return torch.cat([gradient.flatten().cpu() != 0 for gradient in found])

    before_z = {kink for gaussian in gaussians for kink in gaussian.draw.marks.kinks}
    for kink in watched.marks.kinks - before_z:
        clamped, of_scale = reach([kink.operand]), reach([g.scale for g in gaussians])
        if (clamped & of_scale).any() and (clamped & ~of_scale).any():
            raise CannotFollow(
                f"at {kink.line} it clamps a term of q(z), or takes its absolute value, as free"
                " bits, a target for the KL or a Laplace prior do. Check it with the plain KL"
            )
