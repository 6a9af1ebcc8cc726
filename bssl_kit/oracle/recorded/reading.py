"""Read what a user recorded of their own networks into a Record. docs/oracle.md lists the keys."""

from typing import Any, NamedTuple

import numpy as np

import bssl_ref as ref
from bssl_kit.archive import Arrays, under
from bssl_kit.oracle.declared import CHOICES, SCALES, SETTINGS, SUM_TOLERANCE, Declared, as_log_var
from bssl_kit.oracle.differences import precision_of
from bssl_kit.oracle.keys import LOSSES, ROWS, TERMS, require_known
from bssl_kit.oracle.mistakes.entry import WITH_LABEL_NETWORK
from bssl_kit.oracle.record import WEIGHTS, Batch, Record
from bssl_ref import Array, require

TINY = 1e-300  # stands in for a probability that underflowed to 0
TENSORS = ["q_z_mean", "z", "p_x_mean"]
TENSORS += [f"{net}_{scale}" for net in ("q_z", "p_x") for scale in SCALES]
TENSORS += [f"{net}_{form}" for net in ("p_x", "p_y", "q_y") for form in ("logits", "probs")]


class Tensor(NamedTuple):
    """One recorded output, in the user's own layout but as a log-variance or as logits."""

    key: str  # after output/ or grad/
    recorded: Array
    value: Array
    slope: Any  # of value, against what was recorded


Tensors = dict[tuple[str, str], Tensor]  # by batch, or WEIGHTS, and the reference's name
Positions = dict[tuple[str, str], Array]  # for each entry as the reference holds it, where it was


def read_tensor(key: str, recorded: Array) -> tuple[str, Tensor]:
    a, name = recorded.astype(float), key.split("/", 1)[1]
    for scale in SCALES:
        if name.endswith(scale):
            return name.removesuffix(scale) + "log_var", Tensor(key, a, *as_log_var(a, scale))
    if name == "p_x_probs":
        logits = np.log(a + TINY) - np.log(1 - a + TINY)
        return "p_x_logits", Tensor(key, a, logits, 1 / (a * (1 - a) + TINY))
    if name.endswith("probs"):
        return name.replace("probs", "logits"), Tensor(key, a, np.log(a + TINY), 1 / (a + TINY))
    return name, Tensor(key, a, a, 1)


def read_tensors(file: Arrays) -> Tensors:
    tensors: Tensors = {}
    for key, recorded in under("output", file).items():
        rows, (name, tensor) = key.split("/")[0], read_tensor(key, recorded)
        require((rows, name) not in tensors, f"output/{rows}/{name} is given in two conventions")
        tensors[rows, name] = tensor
    return tensors


def validate(file: Arrays) -> None:
    require(not under("param", file), "this is a case or a saved model; give CASE, then RESULTS")
    models = " or ".join(CHOICES["model"])
    require("model" in file, f"declare model: {models}; or for a case, give CASE, then RESULTS")
    require(str(file["model"]) in CHOICES["model"], f"model must be {models}, not {file['model']}")

    outputs = [f"{rows}/{name}" for rows in ROWS for name in TENSORS]
    arrays = {key.rsplit("/", 1)[0] for key in under("output/weights", file)}
    outputs += [f"weights/{a}/{name}" for a in arrays for name in ("mean", "draw", *SCALES)]
    known = ["format", "model", "data/x_labeled", "data/y_labeled", "data/x_unlabeled", *SETTINGS]
    known += ["value/weight_kl", "value/objective", *LOSSES]
    known += [f"value/{rows}/{term}" for rows in ROWS for term in TERMS if term not in TENSORS]
    known += [f"{group}/{key}" for group in ("output", "grad") for key in outputs]
    require_known(file, known)

    for key, a in file.items():
        if key == "model" or key in SETTINGS:
            continue
        require(a.dtype.kind != "U" and a.size, f"{key} must hold numbers")
        if key.startswith(("data/", "output/")):
            require(np.isfinite(a).all(), f"{key} holds NaN or infinity; record an earlier batch")
        if key.startswith("output/") and key.endswith("probs"):
            require(np.all((a >= 0) & (a <= 1)), f"{key} is not within [0, 1]; are these logits?")
            sums_to_1 = "p_x" in key or np.allclose(a.sum(axis=-1), 1, atol=SUM_TOLERANCE)
            require(sums_to_1, f"{key} does not sum to 1 over classes; check the softmax's axis")
        if key.startswith("output/") and key.endswith(("std", "var")) and "log_" not in key:
            require(np.all(a > 0), f"{key} must be positive; is it a logarithm?")


def count_classes(file: Arrays) -> int:
    for key, a in under("output", file).items():
        if key.split("/")[-1].startswith(("q_y_", "p_y_")) and a.ndim:
            return a.shape[-1]
    y = file.get("data/y_labeled")
    if y is None:
        return 1
    require(y.ndim == 2, "record q_y_logits or q_y_probs, or one-hot labels, to give K")
    return y.shape[1]


def read_labels(file: Arrays, n_rows: int, k: int) -> Array:
    key = "data/y_labeled"
    require(key in file, f"{key} is missing")
    y = file[key]
    if y.shape == (n_rows, k) and np.array_equal(y, np.eye(k)[y.argmax(axis=1)]):
        return y.astype(float)
    are_classes = y.shape in [(n_rows,), (n_rows, 1)] and np.isin(y, range(k)).all()
    require(are_classes, f"{key} must be {n_rows} classes in 0..{k - 1}, or one-hot rows")
    return np.eye(k)[y.ravel().astype(int)]


def unstacked(a: Array, k: int, stacking: str | None) -> Array:
    """(..., K * B, width) as (..., K, B, width)."""
    require(stacking, "declare setting/stacking: by_class or by_row")
    if stacking == "by_class":
        return a.reshape(*a.shape[:-2], k, -1, a.shape[-1])
    return a.reshape(*a.shape[:-2], -1, k, a.shape[-1]).swapaxes(-2, -3)


def lay_out(
    tensors: Tensors, rows: str, x: Array, k: int | None, stacking: str | None
) -> Positions:
    """Give a batch's outputs the axes (L, K, B, width). Without k there is no class axis."""
    n_rows, n_features = x.shape
    lead = (n_rows,) if k is None else (k, n_rows)
    positions: Positions = {}
    names = sorted((name for r, name in tensors if r == rows), reverse=True)  # z first, for L and Z
    for name in names:
        tensor = tensors[rows, name]
        key = f"output/{tensor.key}"
        at: Array = np.arange(tensor.value.size).reshape(tensor.value.shape)
        if name == "p_x_log_var" and at.shape in [(), (1,), (n_features,)]:  # one for all rows
            positions[rows, name] = np.broadcast_to(at, positions[rows, "p_x_mean"].shape)
            continue
        require(at.ndim >= 2, f"{key} needs an axis of rows, then one of columns")
        if name == "q_y_logits":
            require(len(at) == n_rows and at.ndim == 2, f"{key} must be one row for each row of x")
            positions[rows, name] = at
            continue
        if name.startswith("p_x"):
            message = f"{key} must be flat, with x's {n_features} features on its last axis"
            require(at.shape[-1] == n_features, f"{message}, not {at.shape}")
        if k is not None and at.shape[-2] == k * n_rows:
            at = unstacked(at, k, stacking)
        if k is not None and at.shape[:-1] == (n_rows,):
            require(
                name.startswith(("q_z", "z")),
                f"{key} has one row for each unlabeled row, but Eq. 8 decodes each row under every"
                f" one of the {k} classes. If y is sampled, only the labeled bound can be checked",
            )
            at = np.broadcast_to(at, (*lead, at.shape[-1]))  # a q(z|x) that serves every class
        at = at[None] if at.ndim == len(lead) + 1 else at
        z_shape = at.shape if name == "z" else positions[rows, "z"].shape
        width = z_shape[-1] if name.startswith("q_z") else at.shape[-1]
        n_draws = [z_shape[0], 1] if name.startswith("q_z") else [z_shape[0]]
        fits = at.shape[1:] == (*lead, width) and len(at) in n_draws
        axes = f"{n_rows} rows" if k is None else f"{k} classes, then {n_rows} rows"
        due = f"z's draws (if several), then {axes}, then its own columns"
        require(fits, f"{key} must be shaped as {due}, not {tensor.value.shape}")
        positions[rows, name] = np.broadcast_to(at, (z_shape[0], *lead, width))
    return positions


def read_batch(
    file: Arrays, tensors: Tensors, rows: str, stacking: str | None
) -> tuple[Batch, Positions]:
    model, k = str(file["model"]), count_classes(file)
    require(f"data/x_{rows}" in file, f"data/x_{rows} is missing")
    require(model != "vae" or rows == "unlabeled", "a VAE's rows are unlabeled")
    x = ref.as_rows(f"data/x_{rows}", file[f"data/x_{rows}"])
    is_enumerated = rows == "unlabeled" and model != "vae"
    is_bernoulli = (rows, "p_x_logits") in tensors
    needed = ["q_z_mean", "q_z_log_var", "z", "p_x_logits" if is_bernoulli else "p_x_mean"]
    if is_enumerated:
        needed.append("q_y_logits")
    if model in WITH_LABEL_NETWORK:
        needed.append("p_y_logits")
    for name in needed:
        require((rows, name) in tensors, f"output/{rows}/{name} is missing, in any convention")
    if is_bernoulli:
        ref.refuse_rows((x < 0) | (x > 1), f"data/x_{rows} must lie in [0, 1] for a Bernoulli")

    positions = lay_out(tensors, rows, x, k if is_enumerated else None, stacking)
    outputs = {name: tensors[rows, name].value.ravel()[at] for (_, name), at in positions.items()}
    for name in "q_y_logits", "p_y_logits":
        is_consistent = name not in outputs or outputs[name].shape[-1] == k
        require(is_consistent, f"output/{rows}/{name} must have a column for each of {k} classes")
    outputs.setdefault("p_y_logits", np.zeros((*outputs["z"].shape[:-1], k)))  # M2's uniform prior
    if not is_bernoulli:
        outputs.setdefault("p_x_log_var", np.zeros(outputs["p_x_mean"].shape))
    if rows == "labeled":
        return Batch(x, read_labels(file, len(x), k), outputs), positions
    return Batch(x, ref.every_class(k) if is_enumerated else np.ones(1), outputs), positions


def read_posterior(tensors: Tensors) -> Arrays:
    posterior = {name: t.value for (rows, name), t in tensors.items() if rows == WEIGHTS}
    has_draws = any(name.endswith("/draw") for name in posterior)
    parts = ["mean", "log_var", "draw"] if has_draws else ["mean", "log_var"]
    for array in {name.rsplit("/", 1)[0] for name in posterior}:
        shapes = [posterior[name].shape for p in parts if (name := f"{array}/{p}") in posterior]
        wanted = "a mean, a scale and a draw" if has_draws else "a mean and a scale"
        is_whole = len(shapes) == len(parts) and len(set(shapes)) == 1
        require(is_whole, f"output/weights/{array} needs {wanted} of one shape")
    return posterior


def require_enough(file: Arrays, record: Record) -> None:
    """Refuse a result whose ingredients were not all recorded or declared."""
    results, declared = record.results, record.declared

    def require_declared(name: str) -> None:
        options = " or ".join(CHOICES.get(f"setting/{name}", ["a number"]))
        require(getattr(declared, name) is not None, f"declare setting/{name}: {options}")

    require(results, "there is no loss/ or value/ key to check")
    if any(key.startswith("loss/") for key in results):
        require_declared("sign")
        require_declared("reduction")
    for key, gradient in under("grad", file).items():
        require(f"output/{key}" in file, f"grad/{key} needs output/{key}")
        require(record.differentiated, f"grad/{key} needs the loss/ that it is a gradient of")
        is_alike = gradient.shape == file[f"output/{key}"].shape
        require(is_alike, f"grad/{key} must be shaped like output/{key}")
    for rows in ROWS:
        is_needed = any(key.split("/")[1] == rows for key in results)
        require(rows in record.batches or not is_needed, f"loss/{rows} needs output/{rows}/...")
        if "value/objective" in results and rows in record.batches:
            require_declared(f"n_{rows}")
    if "loss/weight_kl" in results or (record.model == "sslapd" and "value/weight_kl" in results):
        require(record.posterior, "the weight KL needs output/weights/...")
    if record.posterior and "loss/total" in results:
        require_declared("weight_kl_weight")
    has_q_y = "labeled" in record.batches and "q_y_logits" in record.batches["labeled"].outputs
    has_alpha = declared.alpha and "labeled" in record.batches
    is_classified = "loss/classification" in results or has_alpha
    require(has_q_y or not is_classified, "log q(y|x) needs output/labeled/q_y_logits or q_y_probs")


def read_record(file: Arrays) -> tuple[Record, Tensors, Positions]:
    """The record without its gradients, and what is needed to add those."""
    validate(file)
    declared, tensors = Declared.read(file), read_tensors(file)
    batches: dict[str, Batch] = {}
    positions: Positions = {}
    for rows in ROWS:
        if any(r == rows for r, _ in tensors):
            batches[rows], batch_positions = read_batch(file, tensors, rows, declared.stacking)
            positions |= batch_positions
    posterior = read_posterior(tensors)
    for name, a in posterior.items():
        positions[WEIGHTS, name] = np.arange(a.size).reshape(a.shape)
    require(positions, "there is no output/ key, so nothing to compute the loss from")
    likelihoods = {"p_x_logits" in batch.outputs for batch in batches.values()}
    require(len(likelihoods) <= 1, "one batch's decoder is Bernoulli and the other's Gaussian")

    results = {key: a for key, a in file.items() if key.startswith(("value/", "loss/"))}
    numbers = {key: a for key, a in file.items() if key.startswith(("output/", "grad/"))}
    scalars = [*reversed(LOSSES), "value/objective", "value/weight_kl"]
    record = Record(
        model=str(file["model"]),
        precision=precision_of(results | numbers),
        declared=declared,
        batches=batches,
        results=results,
        posterior=posterior,
        differentiated=next((key for key in scalars if key in file), None),
        knows_variance=all(
            (rows, "p_x_logits") in tensors or (rows, "p_x_log_var") in tensors for rows in batches
        ),
    )
    require_enough(file, record)
    return record, tensors, positions
