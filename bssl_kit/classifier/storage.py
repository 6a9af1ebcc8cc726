"""A fitted classifier as plain arrays and JSON text. docs/format.md lists the keys."""

import json
from dataclasses import asdict
from numbers import Integral
from typing import Any

import numpy as np

from bssl_kit import archive
from bssl_kit.classifier import old_formats
from bssl_kit.classifier.acquisition import LabeledRows
from bssl_kit.classifier.columns import MIN_GROUP, Column
from bssl_kit.classifier.diagnosis import Diagnosis
from bssl_kit.classifier.novelty import NoveltyDetector
from bssl_kit.classifier.prediction import Predictor
from bssl_kit.classifier.scaling import Scaling
from bssl_ref import Array, Model, as_vector, require

FORMAT = 4
FIRST_WITHOUT_ROWS = 3
SCALING = ("shift", "scale", "fill", "low", "high", "tail", "least", "most")
GROUPS = ("centres", "variance", "has_label", "usual_gap", "widest_gap")
SHARES = ("label_shares", "predicted_shares")


def as_plain(value: Any) -> Any:
    """What JSON holds in place of a NumPy value, or of bytes."""
    if isinstance(value, bytes):
        return value.decode("latin-1")
    plain = np.asarray(value).tolist()
    require(type(plain) is not type(value), f"the class or argument {value!r} cannot be saved")
    return plain


def pack_classes(classes: Array) -> list[Any]:
    """Dates and durations become counts of their dtype's unit."""
    return (classes.astype(np.int64) if classes.dtype.kind in "Mm" else classes).tolist()


def unpack_classes(names: list[Any], dtype: str) -> Array:
    if dtype.startswith("StringDType"):  # which np.dtype cannot parse
        return np.array(names, dtype=object)
    if np.dtype(dtype).kind == "S":
        names = [name.encode("latin-1") for name in names]
    return np.array(names, dtype=dtype)


def pack_arguments(arguments: dict[str, Any], class_dtype: Any) -> dict[str, Any]:
    seed, prior = arguments["random_state"], arguments["class_prior"]
    if hasattr(prior, "keys"):  # JSON would turn a mapping's keys into text
        by_class = dict(prior)
        classes = pack_classes(np.array(list(by_class), dtype=class_dtype))
        prior = {"classes": classes, "shares": list(by_class.values())}
    return arguments | {
        "random_state": seed if isinstance(seed, Integral) else None,
        "hidden": list(arguments["hidden"]),
        "class_prior": prior,
    }


def unpack_arguments(described: dict[str, Any]) -> dict[str, Any]:
    arguments = described["arguments"] | {"hidden": tuple(described["arguments"]["hidden"])}
    if isinstance(prior := arguments.get("class_prior"), dict):
        classes = unpack_classes(prior["classes"], described["class_dtype"]).tolist()
        arguments["class_prior"] = dict(zip(classes, prior["shares"], strict=True))
    return arguments


def pack_diagnosis(diagnosis: Diagnosis) -> dict[str, Any]:
    return asdict(diagnosis) | {key: list(getattr(diagnosis, key).values()) for key in SHARES}


def unpack_diagnosis(saved: dict[str, Any], classes: Array) -> Diagnosis:
    labeled, predicted = (dict(zip(classes.tolist(), saved[key], strict=True)) for key in SHARES)
    return Diagnosis(saved["trust"], labeled, predicted, saved["suspects"])


def pack(estimator: Any) -> dict[str, Any]:
    """The arrays to write."""
    predictor, columns = estimator.predictor_, estimator.columns_
    n_rows = predictor.model.settings.n_labeled + predictor.model.settings.n_unlabeled
    require(n_rows >= MIN_GROUP, f"a fit to under {MIN_GROUP} rows would give them away if saved")
    if predictor.detector.holds_rows:
        predictor, columns = old_formats.without_rows(predictor, columns)
    described = {
        "arguments": pack_arguments(estimator.get_params(), estimator.classes_.dtype),
        "classes": pack_classes(estimator.classes_),
        "class_dtype": estimator.classes_.dtype.str,
        "class_weights": predictor.class_weights,
        "columns": list(getattr(estimator, "feature_names_in_", [])),
        "column_names": estimator.column_names_,
        "encoding": [asdict(column) for column in columns],
        "strays": getattr(predictor.scaling, "strays", None),  # only from an older format
        "labeled": {"positions": estimator.labeled_.positions, "crc": estimator.labeled_.crc},
        "diagnosis": estimator.diagnosis_ and pack_diagnosis(estimator.diagnosis_),
        "seed": predictor.model.seed,
    }
    return {
        "format": FORMAT,
        "model": "classifier",
        "classifier/description": json.dumps(described, default=as_plain),
        **{f"classifier/{key}": getattr(predictor.scaling, key) for key in SCALING},
        **{f"classifier/groups/{key}": getattr(predictor.detector, key) for key in GROUPS},
        **archive.pack_settings(predictor.model.settings),
        **archive.pack_networks("param", predictor.model.params),
    }


def unpack(file: archive.Arrays) -> tuple[dict[str, Any], dict[str, Any]]:
    """The estimator's arguments, and its fitted attributes."""
    arrays = archive.under("classifier", file)
    described = json.loads(str(arrays["description"]))
    version = file.get("format", 1)
    is_old = bool(version < FIRST_WITHOUT_ROWS)
    if is_old:
        arrays, described = old_formats.convert(arrays, described)
    if version < FORMAT:
        arrays["tail"] = np.zeros_like(arrays["shift"])

    scaling = Scaling(**{key: arrays[key] for key in SCALING})
    if described["strays"] is not None:
        scaling = old_formats.OldScaling(**vars(scaling), strays=described["strays"])
    groups: dict[str, Any] = {key: arrays[f"groups/{key}"] for key in GROUPS}
    detector = NoveltyDetector(**groups, holds_rows=is_old)
    params, settings = archive.unpack_networks("param", file), archive.unpack_settings(file)
    model = Model(params, settings, scaling.shift, scaling.scale, seed=described["seed"])
    columns = [Column(c["kind"], tuple(c["categories"])) for c in described["encoding"]]
    numbers = np.concatenate([as_vector(params), model.shift, model.scale])
    require(np.isfinite(numbers).all(), "a weight or a scale is not finite")
    require(sum(c.width for c in columns) == len(model.shift), "the columns do not fit the model")
    lengths = {len(detector.centres), len(detector.variance), len(detector.has_label)}
    require(len(lengths) == 1, "the groups' arrays differ in length")

    weights = None if described["class_weights"] is None else np.array(described["class_weights"])
    classes = unpack_classes(described["classes"], described["class_dtype"])
    fitted = {
        "classes_": classes,
        "model_": model,
        "predictor_": Predictor(model, scaling, detector, weights),
        "columns_": columns,
        "column_names_": described["column_names"],
        "n_features_in_": len(columns),
        "labeled_": LabeledRows(**described["labeled"]),
        "diagnosis_": described["diagnosis"] and unpack_diagnosis(described["diagnosis"], classes),
    }
    if described["columns"]:
        fitted["feature_names_in_"] = np.array(described["columns"], dtype=object)
    return unpack_arguments(described), fitted
