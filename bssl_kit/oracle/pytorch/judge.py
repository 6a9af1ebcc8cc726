"""check_torch: watch the loss, read its formula, and test its noise."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import bssl_ref as ref
from bssl_kit.oracle.formula.verdict import judge_record
from bssl_kit.oracle.mistakes.likelihoods import decoder_variance_unused
from bssl_kit.oracle.pytorch import CannotFollow, Mistaken
from bssl_kit.oracle.pytorch.arguments import Given, read_data, read_settings
from bssl_kit.oracle.pytorch.calling import gradients_of, left_as_it_was, watch
from bssl_kit.oracle.pytorch.layout import Layout
from bssl_kit.oracle.pytorch.locating import ModelParts
from bssl_kit.oracle.pytorch.noise import judge_noise
from bssl_kit.oracle.pytorch.rows import Data, as_numpy
from bssl_kit.oracle.pytorch.watching import Source, Watcher
from bssl_kit.oracle.record import Record
from bssl_kit.oracle.report import Report, blame, doubt, fail, some
from bssl_kit.oracle.statistics import warn_of_positive_log_variances
from bssl_ref import Array, require

KEY = "loss/total"
PARALLEL = 1e-4  # the most that a weight decay's gradient strays from its parameter's direction


def is_parallel(gradient: Array, direction: Array) -> bool:
    lengths = np.linalg.norm(gradient) * np.linalg.norm(direction)
    return not gradient.any() or np.vdot(gradient, direction) > (1 - PARALLEL) * lengths


def weight_decay(parts: ModelParts, used: set[Source], module: nn.Module) -> float:
    """The value of the penalty on the parameters that no term accounts for."""
    names, total, strange = {p: name for name, p in module.named_parameters()}, 0.0, []
    for source in parts.gradients.keys() - used:
        parameter, gradient = as_numpy(source.leaf), as_numpy(parts.gradients[source])
        if is_parallel(gradient, parameter):
            total += np.vdot(gradient, parameter) / 2
        elif is_parallel(gradient, np.sign(parameter)):
            total += np.vdot(gradient, parameter)
        else:
            strange.append(names.get(source.leaf, "a parameter outside the module"))  # type: ignore[call-overload]
    if strange:
        raise CannotFollow(f"it uses {some(sorted(strange))} in a term that is no weight decay")
    return total


def judge_unused_variance(report: Report, parts: ModelParts, module: nn.Module) -> None:
    """For a Gaussian decoder whose variance is fixed, as far as the loss goes."""
    if parts.computes_an_unused_scale():
        fail(report, KEY, "never reads the decoder's second output.")
        blame(report, decoder_variance_unused)
        return
    read = {source.leaf for source in parts.watcher.sources}
    for name, parameter in module.named_parameters():
        is_like_a_scale = parameter.numel() in (1, parts.data.n_features) and "bias" not in name
        if is_like_a_scale and parameter not in read:
            doubt(
                report,
                f"The loss never reads {name}. Is that the decoder's scale"
                " (decoder_variance_unused)? If not, declare the variance as p_x_var.",
            )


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

    parts = ModelParts(watcher, data, gradients)
    layout = Layout(parts)
    views = layout.views()
    decay = weight_decay(parts, layout.used, module)
    is_gaussian = parts.reconstructions[0].is_gaussian
    if not is_gaussian:
        for x in data.x.values():
            ref.refuse_rows((x < 0) | (x > 1), "x must lie in [0, 1] for a Bernoulli")
    learns_variance = any("p_x_log_var" in a for a in views["p_x"][0].outputs().values())
    model = "vae"
    if parts.has_classes:
        model = "sslpe" if "p_y" in views else "m2"
    record = Record(
        model=model,
        precision=precision,
        declared=replace(given.declared, extra=decay),
        batches=layout.batches(views, given.decoder_log_var, given.class_prior),
        results={KEY: as_numpy(value)},
        differentiated=KEY,
        views=views,
        has_every_gradient=True,
        knows_variance=not is_gaussian or learns_variance or given.decoder_log_var is not None,
        was_watched=True,
    )

    findings = judge_record(record)
    report = findings.report
    judge_noise(report, layout, has_formula=KEY in findings.weights)
    if not record.knows_variance:
        judge_unused_variance(report, parts, module)
    if decay:
        report.lines.append(f"It adds a weight decay of {decay:.6g}, which is harmless.")
    if watcher.paddings:
        paddings = " and ".join(f"{padding:.2g}" for padding in sorted(watcher.paddings))
        report.lines.append(
            f"It takes the log of something padded or clamped by {paddings}, which is harmless."
        )
    if "labeled" in data.x and "labeled" not in parts.class_logits:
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
