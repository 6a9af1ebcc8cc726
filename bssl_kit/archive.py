"""The project's one file format: a flat .npz of plain arrays. docs/format.md lists the keys."""

from __future__ import annotations

import math
import os
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import bssl_ref as ref
from bssl_ref import Array, Model, Params, Settings, require

__all__ = ["load_model", "read", "save_model", "write"]

FORMAT = 1
MODEL_FORMAT = 4
# What a file holds, under "model", and the formats that it may declare. Cases have only FORMAT.
SAVED_FORMATS = {"classifier": (1, 2, 3, 4), "trained": (3, MODEL_FORMAT)}
MAX_BYTES = 512 * 2**20

Arrays = dict[str, Array]
StrPath = str | os.PathLike[str]


def check_size(n_bytes: int) -> None:
    require(n_bytes <= MAX_BYTES, f"it unpacks to {n_bytes:,} bytes; the limit is {MAX_BYTES:,}")


def check_format(arrays: Arrays) -> None:
    version = arrays.get("format", np.array(FORMAT))
    require(version.shape == () and version.dtype.kind in "iuf", "format must be one number")
    known = SAVED_FORMATS.get(str(arrays.get("model")), (FORMAT,))
    newest = max(known)
    require(not version > newest, f"format {version} is newer than {newest}; upgrade bssl-ref")
    require(version in known, f"there is no format {version}")


def as_native(array: Array) -> Array:
    """The same values in this machine's byte order."""
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """One array, after checking that its header promises no more than the member holds."""
    require(not member.filename.endswith(".pkl"), "it is pickled, as by torch.save; use np.savez")
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            read_header = np.lib.format.read_array_header_1_0
        else:
            read_header = np.lib.format.read_array_header_2_0
        try:
            shape, _, dtype = read_header(file)
        except (tokenize.TokenError, SyntaxError, TypeError, IndexError) as error:
            # NumPy parses the header as Python source, and lets these through.
            raise ValueError(f"{member.filename} has a damaged header ({error})") from None
        require(not dtype.hasobject, f"{member.filename} is a pickled object; save plain arrays")
        n_bytes = math.prod(shape) * max(dtype.itemsize, 1)
        require(n_bytes <= member.file_size, f"{member.filename} is truncated")
        file.seek(0)
        return as_native(np.lib.format.read_array(file, allow_pickle=False))


def read(path: StrPath) -> Arrays:
    """A file's arrays by key. A file that cannot be used raises a ValueError that says why."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            check_size(sum(member.file_size for member in members))
            arrays = {m.filename.removesuffix(".npy"): read_member(archive, m) for m in members}
        check_format(arrays)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{path}: truncated, pickled or not an .npz file ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return arrays


def as_array(key: str, value: Any) -> Array:
    """A NumPy, JAX or PyTorch array, a number, a string or a list of them, as a NumPy array."""
    require(not np.ma.is_masked(value), f"{key} has masked values")
    if isinstance(value, list | tuple):
        value = [as_array(key, item) for item in value]
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} is not a plain array: {error}") from None
    require(array.dtype.kind in "biufUS", f"{key} is {array.dtype}, not real numbers or text")
    return array.astype(str) if array.dtype.kind == "S" else as_native(array)


def as_arrays(source: StrPath | Mapping[str, Any]) -> Arrays:
    """The arrays in a file or a mapping."""
    mapping = source if isinstance(source, Mapping) else read(source)
    arrays = {key: as_array(key, value) for key, value in mapping.items()}
    check_format(arrays)
    return arrays


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A file to write, which replaces the one at path whole or not at all.

    The new file keeps the old one's mode and group, and so the same people may read it.
    """
    is_special = os.path.exists(path) and not os.path.isfile(path)
    require(not is_special, f"{path} is a folder, a pipe or a device; give the path of a file")
    target = Path(os.path.realpath(path))  # a link stays a link
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                if target.stat().st_gid != partial.stat().st_gid:
                    shutil.chown(partial, group=target.stat().st_gid)
                shutil.copymode(target, partial)
            yield file
        partial.replace(target)
    except OSError as error:  # the user knows nothing of the partial file
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        if os.path.exists(partial):
            partial.unlink()


def write(path: StrPath, arrays: Mapping[str, Any]) -> None:
    """Save arrays under their keys."""
    contents: dict[str, Any] = {"format": np.array(FORMAT)} | as_arrays(arrays)
    check_size(sum(a.nbytes + 256 for a in contents.values()))
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for key, array in contents.items():  # np.savez would take some keys for its options
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def under(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    """The arrays whose keys start with prefix/, keyed by the rest."""
    start = f"{prefix}/"
    return {key.removeprefix(start): a for key, a in arrays.items() if key.startswith(start)}


def pack_networks(prefix: str, params: Params) -> Arrays:
    arrays = {}
    for name, net in params.items():
        for layer, (w, b) in enumerate(zip(net[0::2], net[1::2], strict=True)):
            arrays[f"{prefix}/{name}/{layer}/w"] = w
            arrays[f"{prefix}/{name}/{layer}/b"] = b
    return arrays


def unpack_networks(prefix: str, arrays: Arrays) -> Params:
    layers = under(prefix, arrays)
    params: Params = {}
    names = dict.fromkeys(key.split("/")[0] for key in layers if "/" in key)  # in order, once each
    for name in names:
        depth = math.ceil(len(under(name, layers)) / 2)  # a layer is a w and a b
        keys = [f"{prefix}/{name}/{layer}/{part}" for layer in range(depth) for part in ("w", "b")]
        params[name] = [arrays[key].astype(float, copy=False) for key in keys]
    return params


def pack_settings(settings: Settings) -> Arrays:
    return {f"setting/{name}": np.array(value) for name, value in asdict(settings).items()}


def unpack_settings(arrays: Arrays) -> Settings:
    return Settings(**{f.name: arrays[f"setting/{f.name}"].item() for f in fields(Settings)})


# ---- A trained Model ----

NETWORKS = [  # of the plain network, M2, SSLPE and SSLAPD
    {"q_y"},
    {"q_y", "q_z", "p_x"},
    {"q_y", "q_z", "p_x", "p_y"},
    {"q_y", "q_z", "p_x", "p_y", "p_y_log_var"},
]


@dataclass(frozen=True)
class ModelWithStrays(Model):
    """A model from format 3, which took some values for missing, and must predict as it did."""

    strays: Sequence[Sequence[float]] = ()  # each one's column, its value, and what replaces it

    def scaled(self, x: Array) -> Array:
        filled = x.copy()
        for column, value, fill in self.strays:
            filled[x[:, int(column)] == value, int(column)] = fill
        return super().scaled(filled)


@dataclass(frozen=True)
class Unsaved:
    """Stands in for a function, which no file holds, so that resuming cannot swap it in silence.

    `objective` and `augment` mirror the user's functions within train_consistent's objective.
    """

    advice: str
    objective: Unsaved | None = None
    augment: Unsaved | None = None

    def __call__(self, *_: Any) -> Any:
        raise ValueError(f"resume was trained with {self.advice}")


def pack_recipe(recipe: ref.Recipe) -> dict[str, Any]:
    options = vars(recipe) | {"objective": recipe.objective is not None}
    options["hidden"] = np.array(recipe.hidden, dtype=int)
    arrays = {f"recipe/{name}": value for name, value in options.items() if value is not None}
    bound = getattr(recipe.objective, "objective", recipe.objective)
    augment = getattr(recipe.objective, "augment", None)
    return arrays | {"own/objective": bound is not None, "own/augment": augment is not None}


def unpack_recipe(arrays: Arrays) -> ref.Recipe:
    options = {name: a.tolist() for name, a in under("recipe", arrays).items()}
    options["hidden"] = tuple(options["hidden"])
    had = [name for name, flag in under("own", arrays).items() if flag]
    own = {name: Unsaved(f"your own {name}: pass it again") for name in had}
    objective = Unsaved("its own objective: pass it again, or call train_consistent", **own)
    options["objective"] = objective if options["objective"] else None
    return ref.Recipe(**options)


def check_networks_fit(model: Model) -> None:
    params, n_features = model.params, len(model.shift)
    require(set(params) in NETWORKS, f"no model has just the networks {sorted(params)}")
    n_classes = ref.count_classes(params)
    n_latent = ref.count_latent(params) if "q_z" in params else 0
    n_decoder_inputs = n_latent if ref.has_label_network(params) else n_latent + n_classes
    n_decoded = ref.LIKELIHOODS[model.settings.likelihood].n_outputs * n_features
    inputs_and_outputs = {
        "q_y": (n_features, n_classes),
        "q_z": (n_features + n_classes, 2 * n_latent),
        "p_x": (n_decoder_inputs, n_decoded),
        "p_y": (n_latent + n_features, n_classes),
    }
    for name in params.keys() & inputs_and_outputs.keys():
        width, n_outputs = inputs_and_outputs[name]
        for w, b in zip(params[name][0::2], params[name][1::2], strict=True):
            require(b.ndim == 1 and w.shape == (width, len(b)), f"{name}'s layers do not fit")
            width = len(b)
        require(width == n_outputs, f"{name} has {width} outputs, not {n_outputs}")
    if ref.is_bayesian(params):
        ref.check_like("p_y_log_var", params["p_y_log_var"], params["p_y"])


def check_model(model: Model) -> None:
    ref.check_shape("scale", model.scale, "D", D=[len(model.shift)])
    check_networks_fit(model)
    numbers = np.concatenate([ref.as_vector(model.params), model.shift, model.scale])
    require(np.isfinite(numbers).all(), "a weight, shift or scale is not finite")
    require(np.all(model.scale > 0), "a scale is not positive")
    for column, _, _ in getattr(model, "strays", []):
        require(0 <= column < len(model.shift), f"there is no column {column:g}")


def save_model(path: StrPath, model: Model) -> None:
    """Keep a Model, with all that predicting and resuming need, and none of its training rows."""
    require(isinstance(model, Model), f"model must be a bssl_ref.Model, not {type(model).__name__}")
    check_model(model)
    arrays = {
        "format": MODEL_FORMAT,
        "model": "trained",
        "shift": model.shift,
        "scale": model.scale,
        "seed": model.seed,
        "networks": list(model.params),
        "strays": getattr(model, "strays", []),
        **pack_networks("param", model.params),
        **pack_settings(model.settings),
        **pack_recipe(model.recipe),
    }
    if model.adam:
        arrays["adam/mean_gradient"] = model.adam.mean_gradient
        arrays["adam/mean_square"] = model.adam.mean_square
        arrays["adam/step"] = model.adam.step
    write(path, arrays)


def unpack_model(arrays: Arrays) -> Model:
    params, adam = unpack_networks("param", arrays), None
    require(list(params) == arrays["networks"].tolist(), "a network is missing")
    if under("adam", arrays):
        averages = arrays["adam/mean_gradient"], arrays["adam/mean_square"]
        adam = ref.AdamState(ref.as_vector(params), *averages, step=int(arrays["adam/step"]))
    model = Model(
        params,
        unpack_settings(arrays),
        arrays["shift"],
        arrays["scale"],
        adam=adam,
        seed=int(arrays["seed"]),
        recipe=unpack_recipe(arrays),
    )
    strays = arrays["strays"].tolist()
    return ModelWithStrays(**vars(model), strays=strays) if strays else model


def load_model(path: StrPath) -> Model:
    """The Model that save_model wrote. Any other file raises a ValueError that says why."""
    arrays = read(path)
    kind = str(arrays.get("model"))
    require(kind != "classifier", f"{path}: a classifier; open it with BSSLClassifier.load")
    require(kind == "trained", f"{path}: not a file that save_model wrote")
    try:
        model = unpack_model(arrays)
        check_model(model)
    except KeyError as error:
        raise ValueError(f"{path}: damaged: it lacks {error}") from None
    except (ValueError, TypeError, IndexError) as error:
        raise ValueError(f"{path}: damaged: {error}") from None
    return model
