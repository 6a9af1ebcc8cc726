"""check_torch: watch the loss, read its formula, and test its noise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import bssl_ref as ref
from bssl_kit.archive import as_array, as_arrays
from bssl_kit.oracle.declared import SCALES, SUM_TOLERANCE, Declared, as_log_var, read_declared
from bssl_kit.oracle.formula.verdict import judge_record
from bssl_kit.oracle.keys import require_known
from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.mistakes.likelihoods import decoder_variance_unused
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.locating import Scene, has_cancelled, is_after_z
from bssl_kit.oracle.pytorch.rows import Data, as_numpy
from bssl_kit.oracle.pytorch.watching import NORMAL, Source, Watcher
from bssl_kit.oracle.record import Record
from bssl_kit.oracle.report import Report, blame, doubt, fail, some
from bssl_kit.oracle.statistics import (
    is_shared,
    noise_fault,
    one_class_if_shared,
    warn_of_positive_log_variances,
)
from bssl_ref import Array, require

KEY = "loss/total"
VARIANCES = {f"p_x_{scale}": scale for scale in SCALES}
SETTINGS = ["sign", "kl", "alpha", "labeled_weight", "kl_z_weight", "n_labeled", "n_unlabeled"]
SETTINGS += ["reduction", "extra", "p_y_probs", *VARIANCES]
PARALLEL = 1e-4  # the most that a weight decay's gradient strays from its parameter's direction


def flat_rows(name: str, x: Any) -> Array:
    array = as_array(name, x)
    require(array.ndim > 1 and len(array), f"{name} must be a batch of rows, not {array.shape}")
    return ref.as_rows(name, array.reshape(len(array), -1))


def read_data(x: Any, labeled: Any) -> Data:
    require(x is not None or labeled is not None, "give x, or labeled=(x_l, y_l), or both")
    batches, y = {}, None
    if labeled is not None:
        is_pair = isinstance(labeled, tuple | list) and len(labeled) == 2
        require(is_pair, "labeled must be a pair: the rows, and their classes")
        batches["labeled"] = flat_rows("labeled's rows", labeled[0])
        y = as_array("labeled's classes", labeled[1])
        if y.ndim == 2 and y.shape[1] > 1:
            require(
                np.array_equal(y, np.eye(y.shape[1])[y.argmax(1)]), "labeled's y is not one-hot"
            )
            y = y.argmax(axis=1)
        _, y, _ = ref.as_labeled(batches["labeled"], y.ravel(), None)
    if x is not None:
        batches["unlabeled"] = flat_rows("x", x)
    require(len({a.shape[1] for a in batches.values()}) == 1, "x and labeled's rows differ in size")
    return Data(batches, y)


class Given(NamedTuple):
    """check_torch's settings."""

    declared: Declared
    extra: Any  # a number, or a function that returns a tensor
    decoder_log_var: Array | None
    class_prior: Array | None


def read_settings(settings: Mapping[str, Any], n_features: int) -> Given:
    settings = {key.removeprefix("setting/"): value for key, value in settings.items()}
    require_known(settings, SETTINGS)
    extra, log_var, prior = settings.pop("extra", 0), None, None
    for key in settings.keys() & VARIANCES:
        require(log_var is None, "declare the decoder's variance in one way only")
        a = as_array(key, settings.pop(key)).astype(float).ravel()
        require(a.size in (1, n_features), f"{key} must be one number, or one for each feature")
        log_var, _ = as_log_var(a, VARIANCES[key])
        require(np.isfinite(log_var).all(), f"{key} must be a positive, finite scale")
    if "p_y_probs" in settings:
        prior = as_array("p_y_probs", settings.pop("p_y_probs")).astype(float).ravel()
        are_shares = np.all(prior > 0) and abs(prior.sum() - 1) < SUM_TOLERANCE
        require(are_shares, "p_y_probs must be positive, and sum to 1")
    declared = read_declared(as_arrays({f"setting/{key}": a for key, a in settings.items()}))
    return Given(declared, extra, log_var, prior)


@contextmanager
def left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Undo what a call does to the buffers, the parameters and their gradients."""
    buffers = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    gradients = [(parameter, parameter.grad) for parameter in module.parameters()]
    tensors = [*module.parameters(), *module.buffers(), *(g for _, g in gradients if g is not None)]
    copies = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def watch(loss: Callable[[], Any], extra: Any, data: Data) -> tuple[Watcher, Tensor, Any]:
    """The watcher, the loss without its declared extra term, and that term."""
    with Watcher(data.as_data) as watcher:
        value = loss()
        require(isinstance(value, Tensor), f"loss must return a tensor, not {type(value).__name__}")
        require(value.numel() == 1, f"loss must return one number, not shape {tuple(value.shape)}")
        extra = extra() if callable(extra) else extra
        value = value - extra
        require(value.numel() == 1, f"extra must be one number, not shape {tuple(value.shape)}")
    require(value.requires_grad, "the loss has no gradient: it was detached, or made under no_grad")
    return watcher, value.sum(), extra


def differentiate(value: Any, sources: list[Source]) -> dict[Source, Tensor]:
    """The gradient at each source that the value depends on."""
    if not (isinstance(value, Tensor) and value.requires_grad):
        return {}
    leaves = [source.leaf for source in sources]
    found = torch.autograd.grad(value, leaves, retain_graph=True, allow_unused=True)
    return {source: g for source, g in zip(sources, found, strict=True) if g is not None}


def gradients_of(value: Tensor, extra: Any, watcher: Watcher) -> dict[Source, Tensor]:
    sources = [source for source in watcher.sources if source.leaf.requires_grad]
    if not any(source.inputs for source in sources):
        raise CannotFollow(
            "it ran no network. The networks must run inside the function, each time"
        )
    gradients = differentiate(value, sources)
    for source, subtracted in differentiate(extra, sources).items():
        if has_cancelled(gradients[source], subtracted):
            gradients[source] = torch.zeros_like(subtracted)
    # A decoder is kept even with no gradient: q(y|x) may be 0 for its class.
    return {source: g for source, g in gradients.items() if g.any() or is_after_z(source)}


def is_parallel(gradient: Array, direction: Array) -> bool:
    lengths = np.linalg.norm(gradient) * np.linalg.norm(direction)
    return not gradient.any() or np.vdot(gradient, direction) > (1 - PARALLEL) * lengths


def weight_decay(scene: Scene, module: nn.Module) -> float:
    """The value of the penalty on the parameters that no term accounts for."""
    names, total, strange = {p: name for name, p in module.named_parameters()}, 0.0, []
    for source in scene.gradients.keys() - scene.used:
        parameter, gradient = as_numpy(source.leaf), as_numpy(scene.gradients[source])
        if is_parallel(gradient, parameter):
            total += np.vdot(gradient, parameter) / 2
        elif is_parallel(gradient, np.sign(parameter)):
            total += np.vdot(gradient, parameter)
        else:
            strange.append(names.get(source.leaf, "a parameter outside the module"))  # type: ignore[call-overload]
    if strange:
        raise CannotFollow(f"it uses {some(sorted(strange))} in a term that is no weight decay")
    return total


def judge_unused_variance(report: Report, scene: Scene, module: nn.Module) -> None:
    """For a Gaussian decoder whose variance is fixed, as far as the loss goes."""
    if scene.computes_an_unused_scale():
        fail(report, KEY, "never reads the decoder's second output.")
        blame(report, decoder_variance_unused)
        return
    read = {source.leaf for source in scene.watcher.sources}
    for name, parameter in module.named_parameters():
        is_like_a_scale = parameter.numel() in (1, scene.data.n_features) and "bias" not in name
        if is_like_a_scale and parameter not in read:
            doubt(
                report,
                f"The loss never reads {name}. Is that the decoder's scale"
                " (decoder_variance_unused)? If not, declare the variance as p_x_var.",
            )


def judge_noise(report: Report, scene: Scene, has_formula: bool) -> None:
    """Without a formula, what looked like several draws for a row may be something else."""
    functions = {origin.function for draw in scene.draws for origin in draw.origins}
    for rows, noise in scene.noise().items():
        noise = one_class_if_shared(noise, 1 if noise.ndim == 4 else None)
        noise = noise if has_formula else noise[:1]
        key, fault = f"output/{rows}/z", noise_fault(noise)
        if is_shared(noise, 0) or is_shared(noise, -2):
            fail(report, key, "its noise is not drawn afresh for each row and sample.")
            blame(report, draws.z_noise_shared)
        elif functions - NORMAL and not (has_formula and (fault or noise.min() >= 0)):
            doubt(report, f"{key}: its noise comes from {some(sorted(functions))}. Is it normal?")
        elif functions - NORMAL:
            fail(report, key, f"its noise comes from {some(sorted(functions))}.")
            blame(report, draws.noise_not_normal)
        elif fault:
            fail(report, key, f"not a draw from its Gaussian: {fault[1]}.")
            blame(report, fault[0])


def precision_of(value: Tensor, gradients: dict[Source, Tensor]) -> str:
    dtypes = {value.dtype, *(gradient.dtype for gradient in gradients.values())}
    require(dtypes <= {torch.float32, torch.float64}, "half precision is too coarse; use float32")
    return "float32" if torch.float32 in dtypes else "float64"


def judge_watched(
    watcher: Watcher, value: Tensor, extra: Any, module: nn.Module, data: Data, given: Given
) -> Report:
    gradients = gradients_of(value, extra, watcher)
    precision = precision_of(value, gradients)
    if not all(tensor.isfinite().all() for tensor in [value, *gradients.values()]):
        report = Report()
        fail(report, KEY, "it or its gradient is NaN or infinite, as from log(0). Use logits.")
        return report

    scene = Scene(watcher, data, gradients)
    views = scene.views()
    decay = weight_decay(scene, module)
    is_gaussian = scene.reconstructions[0].is_gaussian
    if not is_gaussian:
        for x in data.x.values():
            ref.refuse_rows((x < 0) | (x > 1), "x must lie in [0, 1] for a Bernoulli")
    learns_variance = any("p_x_log_var" in a for a in views["p_x"][0].outputs().values())
    model = "vae"
    if scene.has_classes:
        model = "sslpe" if "p_y" in views else "m2"
    record = Record(
        model=model,
        precision=precision,
        declared=replace(given.declared, extra=decay),
        batches=scene.batches(views, given.decoder_log_var, given.class_prior),
        results={KEY: as_numpy(value)},
        differentiated=KEY,
        views=views,
        has_every_gradient=True,
        knows_variance=not is_gaussian or learns_variance or given.decoder_log_var is not None,
        was_watched=True,
    )

    findings = judge_record(record)
    report = findings.report
    judge_noise(report, scene, has_formula=KEY in findings.weights)
    if not record.knows_variance:
        judge_unused_variance(report, scene, module)
    if decay:
        report.lines.append(f"It adds a weight decay of {decay:.6g}, which is harmless.")
    if watcher.paddings:
        paddings = " and ".join(f"{padding:.2g}" for padding in sorted(watcher.paddings))
        report.lines.append(
            f"It takes the log of something padded or clamped by {paddings}, which is harmless."
        )
    if "labeled" in data.x and "labeled" not in scene.class_logits:
        report.lines.append("No label reaches q(y|x) directly: alpha is 0 in this loss.")
    warn_of_positive_log_variances(report, record)
    report.lines += findings.summary
    sizes = record.sizes(list(data.x)[-1])
    report.lines.append(
        f"Read as {model} with a {record.likelihood} decoder: D = {sizes.features}, Z ="
        f" {sizes.latent}, K = {sizes.classes}, L = {sizes.samples}. This covers how the loss is"
        " assembled, not what is inside your networks."
    )
    return report


@np.errstate(all="ignore")
def judge_call(
    loss: Callable[[], Any], module: Any, x: Any, labeled: Any, settings: Mapping[str, Any]
) -> Report:
    require(
        callable(loss), "loss must be a function of no argument, as in lambda: my_loss(model, x)"
    )
    modules = module if isinstance(module, list | tuple) else [module]
    require(all(isinstance(m, nn.Module) for m in modules), "module must be a torch.nn.Module")
    module = nn.ModuleList(modules) if len(modules) != 1 else modules[0]
    data = read_data(x, labeled)
    given = read_settings(settings, data.n_features)
    report = Report()
    with left_as_it_was(module), torch.enable_grad():
        watcher, value, extra = watch(loss, given.extra, data)
        try:
            return judge_watched(watcher, value, extra, module, data, given)
        except CannotFollow as reason:
            doubt(report, f"check_torch cannot follow this loss: {reason}.")
        except Mistaken as found:
            fail(report, KEY, "is not the bound.")
            blame(report, found.mistake, str(found))
    return report
