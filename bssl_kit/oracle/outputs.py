"""Assemble the reference's bounds from the outputs of a user's own networks."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import grad

import bssl_ref as ref
from bssl_kit import baselines
from bssl_kit.archive import Arrays, under
from bssl_kit.oracle import evaluate
from bssl_kit.oracle.keys import TERMS, require_known
from bssl_ref import Array, require

ROWS = ("labeled", "unlabeled")
TINY = 1e-300  # stands in for a probability that underflowed to 0
TO_LOG_VAR = {
    "log_var": lambda a: a,
    "log_std": lambda a: 2 * a,
    "var": anp.log,
    "std": lambda a: 2 * anp.log(a),
}
TENSORS = ["q_z_mean", "z", "p_x_mean"]
TENSORS += [f"{net}_{scale}" for net in ("q_z", "p_x") for scale in TO_LOG_VAR]
TENSORS += [f"{net}_{form}" for net in ("p_x", "p_y", "q_y") for form in ("logits", "probs")]
LOSSES = [f"loss/{name}" for name in (*ROWS, "classification", "weight_kl", "total")]
CHOICES = {
    "model": ("m2", "sslpe", "sslapd", "vae"),
    "setting/sign": ("loss", "elbo"),
    "setting/reduction": ("mean", "sum"),
    "setting/kl": ("analytic", "sampled"),
    "setting/stacking": ("by_class", "by_row"),
    "setting/gradients": ("total", "direct"),
}
NUMBERS = ["alpha", "labeled_weight", "kl_z_weight", "weight_kl_weight", "n_labeled", "n_unlabeled"]


def setting(file: Arrays, name: str, default: Any = None) -> Any:
    """A declared setting. Without a default it must be declared, for nothing is fitted."""
    key = f"setting/{name}"
    require(
        key in file or default is not None,
        f"declare {key}: {' or '.join(CHOICES.get(key, ['a number']))}",
    )
    return file[key].item() if key in file else default


def validate(file: Arrays) -> None:
    outputs = [f"{rows}/{name}" for rows in ROWS for name in TENSORS]
    layers = {key.rsplit("/", 1)[0] for key in under("output/weights", file)}
    outputs += [f"weights/{layer}/{name}" for layer in layers for name in ("mean", *TO_LOG_VAR)]
    known = ["format", "data/x_labeled", "data/y_labeled", "data/x_unlabeled", *CHOICES, *LOSSES]
    known += ["value/weight_kl", "value/objective", *(f"setting/{name}" for name in NUMBERS)]
    known += [f"value/{r}/{t}" for r in ROWS for t in TERMS if t not in TENSORS]
    require(
        "model" in file,
        f"declare model: {' or '.join(CHOICES['model'])}; or for a case, give CASE, then RESULTS",
    )
    require_known(
        file, known + [f"{group}/{key}" for group in ("output", "grad") for key in outputs]
    )
    for key, a in file.items():
        if key in CHOICES:
            require(str(a) in CHOICES[key], f"{key} must be {' or '.join(CHOICES[key])}, not {a}")
            continue
        require(a.dtype.kind != "U" and a.size, f"{key} must hold numbers")
        require(not key.startswith("setting/") or a.ndim == 0, f"{key} must be one number")
        if key.startswith(("setting/", "data/", "output/")):
            require(np.isfinite(a).all(), f"{key} holds NaN or infinity; record an earlier batch")
        if key.startswith("output/") and key.endswith("probs"):
            require(np.all((a >= 0) & (a <= 1)), f"{key} is not within [0, 1]; are these logits?")
            sums_to_1 = "p_x" in key or np.allclose(a.sum(axis=-1), 1, atol=1e-4)
            require(
                sums_to_1, f"{key} does not sum to 1 over classes; is the softmax's axis right?"
            )
        if key.startswith("output/") and key.endswith(("std", "var")) and "log_" not in key:
            require(np.all(a > 0), f"{key} must be positive; is it a logarithm?")


def recorded(a: Array) -> Array:
    """Every recorded tensor passes through here, so that its rounding can be simulated."""
    return a


def in_our_conventions(tensors: Arrays, prefix: str) -> Arrays:
    """The tensors under prefix, with every scale as a log-variance and probabilities as logits."""
    converted = {}
    for name, a in under(prefix, tensors).items():
        a, scale = recorded(a), next((s for s in TO_LOG_VAR if name.endswith(s)), None)
        if scale:
            name, a = name.removesuffix(scale) + "log_var", TO_LOG_VAR[scale](a)
        elif name.endswith("probs"):
            a = anp.log(a + TINY) - (anp.log(anp.abs(1 - a) + TINY) if "p_x" in name else 0)
            name = name.removesuffix("probs") + "logits"
        require(name not in converted, f"output/{prefix}/{name} is given in two conventions")
        converted[name] = a
    return converted


def count_classes(file: Arrays) -> int:
    widths = [a.shape[-1] for k, a in under("output", file).items() if "_y_" in k and a.ndim]
    y = file.get("data/y_labeled", np.zeros(0))
    widths += [y.shape[1]] if y.ndim == 2 else []
    require(widths or not y.size, "record q_y_logits or q_y_probs, or one-hot labels, to give K")
    return widths[0] if widths else 1


def unstacked(a: Array, k: int, stacking: str) -> Array:
    """(..., K * B, width) as (..., K, B, width)."""
    if stacking == "by_class":
        return anp.reshape(a, (*a.shape[:-2], k, -1, a.shape[-1]))
    return anp.swapaxes(anp.reshape(a, (*a.shape[:-2], -1, k, a.shape[-1])), -2, -3)


def arranged(file: Arrays, tensors: Arrays, rows: str) -> tuple[Arrays, Array]:
    """One batch's outputs in the reference's conventions and shapes, and its x."""
    require(f"data/x_{rows}" in file, f"data/x_{rows} is missing")
    x, k = ref.as_rows(f"data/x_{rows}", file[f"data/x_{rows}"]), count_classes(file)
    out = in_our_conventions(tensors, rows)
    enumerated = rows == "unlabeled" and str(file["model"]) != "vae"
    needed = ["q_z_mean", "q_z_log_var", "z"] + ["q_y_logits"] * enumerated
    needed += [] if "p_x_logits" in out else ["p_x_mean", "p_x_log_var"]
    needed += ["p_y_logits"] * (str(file["model"]) in ("sslpe", "sslapd"))
    for name in needed:
        require(name in out, f"output/{rows}/{name} is missing, in any convention")
    lead = (k, len(x)) if enumerated else (len(x),)
    for name in sorted(out, reverse=True):  # z comes first, since it gives L and Z
        a = out[name]
        if name == "p_x_log_var" and a.shape in ((), x.shape[1:]):  # one variance for all rows
            a = a + np.zeros(tensors[f"{rows}/p_x_mean"].shape)
        require(a.ndim >= 2, f"output/{rows}/{name} needs an axis of rows, then one of columns")
        width = {"p_x": x.shape[1], "p_y": k, "q_y": k}.get(name[:3]) or out["z"].shape[-1]
        shape = (len(x), k) if name == "q_y_logits" else (*lead, width)
        if len(shape) == 3 and a.shape[-2:] == (k * len(x), width):
            a = unstacked(a, k, setting(file, "stacking"))
        if not name.startswith("q_"):  # z and what depends on it lead with L, unless L is 1
            a = anp.expand_dims(a, 0) if a.ndim == len(shape) else a
            shape = (len(a if name == "z" else out["z"]), *shape)
        require(a.shape == shape, f"output/{rows}/{name} must be {shape}, not {a.shape}")
        out[name] = a
    out.setdefault("p_y_logits", np.zeros((*out["z"].shape[:-1], k)))  # M2's uniform prior
    out.setdefault("q_y_logits", np.zeros((len(x), k)))
    return out, x


def labels(file: Arrays, n_rows: int) -> Array:
    require("data/y_labeled" in file, "data/y_labeled is missing")
    y, k = file["data/y_labeled"], count_classes(file)
    if y.shape == (n_rows, k) and np.array_equal(y, np.eye(k)[y.argmax(axis=1)]):
        return y.astype(float)
    classes = y.shape == (n_rows,) and np.isin(y, range(k)).all()
    require(classes, f"data/y_labeled must be {n_rows} classes in 0..{k - 1}, or one-hot rows")
    return np.eye(k)[y.astype(int)]


def posterior_kl(tensors: Arrays) -> Any:
    weights = in_our_conventions(tensors, "weights")
    layers = list(dict.fromkeys(key.rsplit("/", 1)[0] for key in weights))
    for layer in layers:
        mean, scale = (weights.get(f"{layer}/{name}") for name in ("mean", "log_var"))
        paired = mean is not None and scale is not None and mean.shape == scale.shape
        require(paired, f"output/weights/{layer} needs a mean and a scale of one shape")
    parts = ([weights[f"{layer}/{name}"] for layer in layers] for name in ("mean", "log_var"))
    return ref.weight_kl(*parts) if layers else 0.0


def assemble(file: Arrays, tensors: Arrays) -> dict[str, Any]:
    """Every value and loss that these outputs determine, in the order of computation."""
    s = ref.Settings(
        n_labeled=setting(file, "n_labeled", 0),
        n_unlabeled=setting(file, "n_unlabeled", 0),
        alpha=setting(file, "alpha", 0),
        labeled_weight=setting(file, "labeled_weight", 1),
        kl=setting(file, "kl"),
        kl_z_weight=setting(file, "kl_z_weight", 1),
    )
    terms: dict[str, Any] = {"weight_kl": posterior_kl(tensors)}
    y = np.zeros((1, count_classes(file)))
    for rows in (r for r in ROWS if under(r, tensors)):
        out, x = arranged(file, tensors, rows)
        own = replace(s, likelihood="bernoulli" if "p_x_logits" in out else "gaussian")
        if rows == "labeled":
            y = labels(file, len(x))
            terms[rows] = ref.labeled_elbo(out, x, y, own)
        else:
            bound = baselines.vae_elbo if file["model"] == "vae" else ref.unlabeled_elbo
            terms[rows] = bound(out, x, own)
    absent = {"elbo": np.zeros(1), "log_q_y": 0 * y}
    batches = terms.get("labeled", absent), terms.get("unlabeled", absent), y
    terms["objective"] = ref.combine(*batches, terms["weight_kl"], s)
    values = evaluate.pack_terms(terms)
    if any(key in file for key in LOSSES):
        sign = -1 if setting(file, "sign") == "loss" else 1
        n_l, n_u = (
            len(b["elbo"]) if setting(file, "reduction") == "sum" else 1 for b in batches[:2]
        )
        declared = [s.labeled_weight, 1, s.alpha, setting(file, "weight_kl_weight", 1)]
        for key, (w_l, w_u, alpha, w_kl) in zip(LOSSES, [*np.eye(4), declared], strict=True):
            own = replace(
                s, n_labeled=n_l, labeled_weight=w_l, n_unlabeled=int(w_u * n_u), alpha=alpha * n_l
            )
            values[key] = sign * ref.combine(*batches, w_kl * terms["weight_kl"], own)
    return values


def differentiated(file: Arrays) -> str | None:
    """The scalar that gradients are of: the last that the user supplied."""
    return next(
        (k for k in [*LOSSES[::-1], "value/objective", "value/weight_kl"] if k in file), None
    )


def gradients(file: Arrays, tensors: Arrays, through_z: bool) -> Arrays:
    """The scalar's gradient for each recorded tensor, with the others held still.

    With through_z, the user's own gradient for z flows on into q(z)'s mean and scale.
    """

    def scalar(traced: Any) -> Any:
        traced = {key: traced[key] for key in tensors}
        total = assemble(file, traced)[str(differentiated(file))] + 0 * sum(
            map(anp.sum, traced.values())
        )
        for rows in (r for r in ROWS if through_z and f"grad/{r}/z" in file):
            now, then = in_our_conventions(traced, rows), in_our_conventions(tensors, rows)
            noise = (then["z"] - then["q_z_mean"]) * np.exp(-then["q_z_log_var"] / 2)
            z = ref.reparameterize(now["q_z_mean"], now["q_z_log_var"], noise)
            total = total + anp.sum(file[f"grad/{rows}/z"] * z)
        return total

    return {f"grad/{key}": a for key, a in grad(scalar)(tensors).items()}


def comparable(file: Arrays, values: Arrays) -> Arrays:
    """Gradients for probabilities, restated for logits: only changes that keep a sum of 1 count."""
    restated = dict(values)
    for key, g in values.items():
        p = file.get(key.replace("grad/", "output/"), np.zeros(0))
        if key.startswith("grad/") and key.endswith("probs") and g.shape == p.shape:
            along = g * (1 - p) if "p_x" in key else g - np.sum(p * g, axis=-1, keepdims=True)
            restated[key] = p * along
    return restated


def tensors_of(file: Arrays) -> Arrays:
    return {key: a.astype(float) for key, a in under("output", file).items()}


def evaluate_outputs(file: Arrays, keys: Collection[str]) -> Arrays:
    tensors = tensors_of(file)
    values = {key: np.asarray(a) for key, a in assemble(file, tensors).items()}
    if any(key.startswith("grad/") for key in keys):
        values |= gradients(file, tensors, setting(file, "gradients", "total") == "total")
    return comparable(file, values)
