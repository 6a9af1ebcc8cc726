"""Refuse, with the true reason, a model that is not one of ours, or whose draws are unsound."""

import numpy as np
import torch
from torch import Tensor

from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.calling import Watched
from bssl_kit.oracle.pytorch.functions import BERNOULLIS, LOG_GAMMAS, NORMAL
from bssl_kit.oracle.pytorch.gaussians import Gaussian
from bssl_kit.oracle.pytorch.locating import ModelParts
from bssl_kit.oracle.pytorch.marks import Draw, Reconstruction, Source, differentiate, entries_read
from bssl_kit.oracle.pytorch.rows import signatures
from bssl_kit.oracle.pytorch.watching import UNSEEN

TWO_LATENTS = "there are two layers of latent variables"
LOCAL = "a layer's outputs are drawn, and not its weights, as in local reparameterisation"
SCORE = "q(z) seems to multiply the reconstruction, as in a score-function estimator"
TWICE = "it runs a network twice, and the values or gradients differ, as they do under dropout"


def check_decoder_counts(watched: Watched) -> None:
    """Whatever the likelihood, the loss must read a decoder's output, and set it beside data."""
    watcher, decoders = watched.watcher, []
    read = {source for layer in watcher.sources if layer.inputs for source in layer.inputs.sources}
    for layer in watcher.sources:
        n_rows = len(np.unique(signatures(watcher.tags.read(layer.leaf))))
        is_as_wide_as_x = layer.leaf.numel() % (n_rows * watcher.data.n_features) == 0
        if layer.is_after_z and is_as_wide_as_x and layer not in read:
            decoders.append(layer)
    counted = [x for x in decoders if x in watched.gradients and watched.gradients[x].any()]
    if decoders and not any(layer.meets_x or layer.meets_an_array for layer in counted):
        detail = f"z is decoded at {decoders[-1].line}, but the loss has no gradient from"
        raise Mistaken(None, f"{detail} comparing that with x.")


def check_likelihood(watched: Watched, reconstructions: list[Reconstruction]) -> None:
    if watched.marks.notes & LOG_GAMMAS:
        raise CannotFollow("it has a log-gamma, as a Poisson, a binomial or a Student's t has")
    if not reconstructions and not any(draw.marks.has_layer for draw in watched.watcher.draws):
        raise CannotFollow("as far as we see, it draws no Gaussian z and reconstructs no x")
    if not reconstructions:
        check_decoder_counts(watched)
        raise CannotFollow(
            "we could not read where the decoder's output meets x. The likelihood may be neither"
            " Bernoulli nor Gaussian, or x may not be the very rows that are reconstructed"
        )
    if len({r.is_gaussian for r in reconstructions}) > 1:
        raise CannotFollow("its likelihood both subtracts x and multiplies by it")
    is_outside = any(np.any((x < 0) | (x > 1)) for x in watched.watcher.data.x.values())
    for reconstruction in reconstructions:
        if reconstruction.is_swapped:
            raise Mistaken("cross_entropy_swapped", f"See {reconstruction.line}.")
        if is_outside and reconstruction.function in BERNOULLIS:
            raise Mistaken("bernoulli_out_of_range", f"See {reconstruction.line}.")
        if is_outside and not reconstruction.is_gaussian:
            raise CannotFollow("it multiplies by x, as a Bernoulli does, but x is outside [0, 1]")


def check_one_latent(watched: Watched, reconstructions: list[Reconstruction]) -> None:
    layers = [layer.inputs for layer in watched.layers if layer.inputs]
    if any(UNSEEN in given.notes for given in layers):
        raise CannotFollow("a layer reads what was computed before the call, or by TorchScript")
    decoded = {draw for r in reconstructions for draw in r.marks.draws}
    if any(draw.marks.draws for draw in decoded):
        raise CannotFollow(f"{TWO_LATENTS}, y is sampled, or z is drawn in several steps")
    for marks in [*layers, watched.marks]:
        drawn_from = [draw.marks.sources for draw in marks.draws - decoded]
        if any(all(s.is_after_z for s in sources if s.inputs) for sources in drawn_from):
            has_labels = watched.watcher.data.y is not None
            raise CannotFollow(f"{TWO_LATENTS}, or {LOCAL}" if has_labels else TWO_LATENTS)
    if any(marks.pending for layer in watched.layers for _, marks in layer.weights):
        raise CannotFollow(LOCAL)


def check_each_network_runs_once(parts: ModelParts) -> None:
    """The watcher has merged the calls that agree, so any that are left differ in some way."""
    drawn_from = {source for draw in parts.draws for source in draw.marks.sources}
    of_heads = {parameter for source in drawn_from for parameter in source.parameters}
    others = [layer for layer in parts.gradients.keys() - drawn_from if not layer.is_after_z]
    decoded = [parts.decodings(one) for one in parts.reconstructions if one.marks.draws]
    if any(layer.parameters & of_heads for layer in others) or len(set(decoded)) < len(decoded):
        raise CannotFollow(TWICE)


def check_z_is_drawn(parts: ModelParts, reconstruction: Reconstruction) -> None:
    marks = reconstruction.marks
    if marks.draws:
        return
    heads = {s for s in parts.gradients if s.inputs and not s.has_softmax} - parts.decoders
    has_normal_noise = any(noise.function in NORMAL for noise in marks.noise)
    if has_normal_noise and any(head.weighs_error for head in heads & marks.ancestors):
        raise CannotFollow(SCORE)
    if heads and (has_normal_noise or any(head.meets_an_array for head in heads)):
        read = [tensor for layer in parts.watched.layers for tensor, _ in layer.operands]
        if reach(read, heads)[reach([parts.watched.value], heads)].all():
            raise CannotFollow("we could not read its draw of z as mean + scale * noise")
    if has_normal_noise and parts.watcher.draws_without_gradient:
        raise Mistaken("z_detached", "z comes from .sample() or torch.normal.")
    if has_normal_noise:
        raise Mistaken(None, "The decoder reads noise, but not both q(z)'s mean and its scale.")
    if marks.picks or any(noise.function != "bernoulli" for noise in marks.noise):
        raise CannotFollow("its latent variable does not seem to be Gaussian")
    detail = "No noise reaches the decoder. If the model is in eval mode, call .train()."
    raise Mistaken("z_noise_left_out", detail)


def check_y_is_given(parts: ModelParts, reconstruction: Reconstruction) -> None:
    """q(y|x) is known by its weights, since the loss may not read the call that gave the guess."""
    marks, classifiers = reconstruction.marks, [s for s in parts.classifiers if s.has_softmax]
    of_q_y = {source for layer in classifiers for source in layer.parameters}
    guesses = {layer for layer in marks.ancestors if layer.parameters & of_q_y}
    if not guesses and not any(layer.has_softmax and marks.noise for layer in marks.picks):
        return
    if marks.noise:
        raise CannotFollow("y is sampled, where Eq. 10 sums over the classes")
    n_decoded = sum(one.target.numel() for one in parts.reconstructions)
    n_due = parts.data.x.get("unlabeled", np.empty(0)).size * parts.count_classes()
    if n_due and n_decoded == n_due + parts.data.x.get("labeled", np.empty(0)).size:
        raise CannotFollow("the networks that are run for each class also read q(y|x)")
    mistake = "best_class_only" if guesses & marks.picks else "classes_not_enumerated"
    raise Mistaken(mistake, "The networks are given q(y|x)'s own guess at the class.")


def check_each_layer_passes_a_gradient(watched: Watched, decoded: list[Draw]) -> None:
    """A step, such as round, passes none back, and a finite difference would agree with that."""
    for layer in watched.layers:
        for tensor, marks in layer.operands:
            of_z = {source for draw in marks.draws for source in draw.marks.sources}
            due = [s for s in marks.sources - (marks.picks - of_z) if s.is_trained]
            if isinstance(tensor, torch.nn.Parameter) or not due:
                continue
            found = entries_read([tensor], due)  # an index may pick only some of the sources
            lost = set(due) - found.keys() if any(map(torch.any, found.values())) else set(due)
            if lost and any(source.weighs_error for source in of_z):
                raise CannotFollow(SCORE)
            if lost and sum(layer.leaf.equal(other.leaf) for other in watched.layers) > 1:
                raise CannotFollow(TWICE)  # the other call may pass the gradient
            text = f"The layer at {layer.line} passes no gradient back to"
            if any(source.inputs for source in lost & of_z):
                raise Mistaken("z_detached", f"{text} z's mean or scale.")
            if lost and marks.is_weights and marks.noise:
                raise Mistaken("weight_scale_detached", f"{text} its weights' mean or scale.")
            if any(source.inputs for source in lost) or lost == set(due):
                raise Mistaken("path_detached", f"{text} what it reads.")
    squares = [tensor * tensor for layer in watched.layers for tensor, _ in layer.operands]
    for head in {s for draw in decoded for s in draw.marks.sources if s.inputs}:
        if head.is_trained and head in watched.gradients and not reach(squares, {head}).any():
            raise Mistaken("z_detached", f"z's gradient cancels at the layer at {head.line}.")


def check_noise_enters_through_z(watched: Watched, decoded: list[Draw]) -> None:
    origins = {origin for draw in decoded for origin in draw.origins}
    for layer in watched.layers:
        if layer.inputs and layer.is_after_z and layer.inputs.noise & origins:
            raise Mistaken("z_bypassed", f"The layer at {layer.line} reads z's noise as well as z.")


def reach(tensors: list[Tensor], sources: set[Source]) -> Tensor:
    """Which entries of those sources the tensors depend on."""
    found = differentiate(sum(tensor.sum() for tensor in tensors), sources)
    gradients = [found.get(source, torch.zeros_like(source.leaf)) for source in sources]
    return torch.cat([gradient.flatten().cpu() != 0 for gradient in gradients])


def check_kl_is_unclamped(parts: ModelParts, gaussians: list[Gaussian]) -> None:
    """A clamp on the mean or the scale is the encoder's own. One on both is on the KL."""
    before_z = {kink for gaussian in gaussians for kink in gaussian.draw.marks.kinks}
    for kink in parts.watched.marks.kinks - before_z:
        clamped = reach([kink.operand], parts.encoders)
        of_scale = reach([gaussian.scale for gaussian in gaussians], parts.encoders)
        if (clamped & of_scale).any() and (clamped & ~of_scale).any():
            text = "it clamps a term of q(z), or takes its absolute value, as with free bits"
            raise CannotFollow(f"at {kink.line} {text}")
