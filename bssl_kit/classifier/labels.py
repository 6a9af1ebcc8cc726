"""Read a user's labels: which rows have one, what the classes are, and their known shares."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from bssl_ref import MAX_CLASSES, Array, require

__all__: list[str] = []

MINUS_ONE = ("-1", "-1.0")
# These often mean "no label", but any of them can be a real class. So they stay, with a warning.
LIKELY_MARKERS = {
    *("na", "n/a", "#n/a", "<na>", "nan", "none", "null", "?", "-", "--", ".", "–", "—", "−1"),
    *("unlabeled", "unlabelled", "-99", "-999", "-9999"),
    *(str(2**bits - 1) for bits in (8, 16, 32, 64)),  # -1 in an unsigned type
}
SUSPICIOUS_SHARE = 0.8  # of class 0 among three or more, when no row is unlabeled
PRIOR_TOLERANCE = 0.02  # on the sum of class_prior, which lets shares be rounded
CALLER = 5  # the stack level of the line that called fit


def is_missing(value: Any) -> bool:
    """True for None, NaN, NaT, pd.NA and a masked entry."""
    equals_itself = value == value  # False for NaN; neither True nor False for pd.NA
    return value is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def as_text(label: Any) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def is_blank(label: Any) -> bool:
    return not as_text(label).strip() if isinstance(label, str | bytes) else is_missing(label)


def is_minus_one(label: Any) -> bool:
    return as_text(label).strip() in MINUS_ONE


def look_alikes(names: list[str]) -> list[str]:
    """The names that differ from another only in case or Unicode form."""
    folded = [unicodedata.normalize("NFKC", name).casefold() for name in names]
    counts = Counter(folded)
    return [name for name, key in zip(names, folded, strict=True) if counts[key] > 1]


def with_plain_type(labels: Array) -> Array:
    """Give numbers or bytes held as objects their NumPy type, unless that would merge classes."""
    require(labels.dtype.kind not in "cV", f"Unknown label type: y is {labels.dtype}")
    if labels.dtype != object or all(isinstance(label, str) for label in labels):
        return labels
    all_numbers = all(isinstance(label, Real | np.bool_) for label in labels)
    all_bytes = all(isinstance(label, bytes) for label in labels)
    require(all_numbers or all_bytes, "Unknown label type: y must hold only text, or only numbers")
    plain = np.array(labels.tolist())
    return plain if len(set(plain)) == len(set(labels)) else labels


def split_labels(y: Any) -> tuple[Array, Array, Array]:
    """The labels; which rows they belong to; and which of the other rows are marked -1."""
    if isinstance(y, list | tuple):
        y = np.array(y, dtype=object)  # or NumPy would turn a NaN among text into the class "nan"
    elif hasattr(y, "iloc") and np.asarray(y).dtype.kind == "f":
        y = y.astype(object)  # or pandas would turn the integers beside a gap into floats
    masked = np.ma.getmaskarray(y).ravel() if np.ma.isMaskedArray(y) else False
    y = np.asarray(y)
    if y.ndim != 1:
        y = column_or_1d(y, warn=True)
    blank = masked | np.fromiter(map(is_blank, y), bool, len(y))
    minus_one = ~blank & np.fromiter(map(is_minus_one, y), bool, len(y))
    has_label = ~(blank | minus_one)
    return with_plain_type(y[has_label]), has_label, minus_one


def check_classes(classes: Array, has_minus_one: bool) -> None:
    names = [as_text(name) for name in classes]
    if has_minus_one and len(names) == 1:
        raise ValueError(
            f"y holds one class, {names[0]}, beside -1. -1 is ambiguous: here it means unlabeled,"
            " so if it is a class, recode the classes as 0 and 1"
        )
    require(len(names) > 1, f"y holds one class, {names[0]}; label rows of at least two")
    require(len(names) <= MAX_CLASSES, f"y has {len(names)} classes; the limit is {MAX_CLASSES}")
    stripped = Counter(name.strip() for name in names)
    twins = [name for name in names if stripped[name.strip()] > 1]
    require(not twins, f"y's classes {twins} differ only in spaces; strip them")


def warn_of_odd_classes(classes: Array, codes: Array, minus_one: Array) -> None:
    names = [as_text(name) for name in classes]
    has_other_marker = np.any(codes[~minus_one] < 0)
    has_signed_class = any(re.match(r"[-+]\d", name) for name in names)
    if minus_one.any() and (has_other_marker or has_signed_class):
        warnings.warn(
            f"the {minus_one.sum():,} rows with -1 count as unlabeled. If -1 is a class, recode it",
            stacklevel=CALLER,
        )
    for code, name in enumerate(names):
        if name.strip().casefold().removesuffix(".0") in LIKELY_MARKERS:
            warnings.warn(
                f"{name!r} counts as a class, of {np.sum(codes == code):,} rows. If it means"
                " unlabeled, replace it by -1, None or NaN",
                stacklevel=CALLER,
            )
    if twins := look_alikes(names):
        message = f"the classes {twins} differ only in case or Unicode form, yet count as different"
        warnings.warn(message, stacklevel=CALLER)
    looks_recoded = len(names) > 2 and names[0] == "0" and codes.min() == 0
    if looks_recoded and np.mean(codes == 0) > SUSPICIOUS_SHARE:
        warnings.warn(
            "no row is unlabeled, and most are in class 0. If y had -1, then a wrapper such as"
            " cross_val_predict or VotingClassifier has turned it into that class",
            stacklevel=CALLER,
        )


def encode_labels(y: Any, n_rows: int) -> tuple[Array, Array]:
    """The classes, and each row's position among them, or -1."""
    require(y is not None, "BSSLClassifier requires y to be passed, but the target y is None")
    labels, has_label, minus_one = split_labels(y)
    require(len(has_label) == n_rows, f"X has {n_rows} rows but y has {len(has_label)}")
    require(has_label.any(), "y has no labeled row: -1, None, NaN and empty text mean unlabeled")
    if labels.dtype.kind == "f":
        require(np.isfinite(labels).all(), "y holds infinity")
        require(not np.any(labels % 1), "Unknown label type: y is continuous, not classes")
    classes, positions = np.unique(labels, return_inverse=True)
    check_classes(classes, has_minus_one=bool(minus_one.any()))
    codes = np.full(n_rows, -1)
    codes[has_label] = positions
    warn_of_odd_classes(classes, codes, minus_one)
    return classes, codes


def read_prior(class_prior: Any, classes: Array) -> Array:
    """The share of each class, from a mapping by class or a sequence in the order of `classes`."""
    names = classes.tolist()
    if hasattr(class_prior, "keys"):
        given = dict(class_prior)
        require(set(given) == set(names), f"class_prior has {list(given)}; the classes are {names}")
        class_prior = [given[name] for name in names]
    try:
        shares = np.array(class_prior, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"class_prior must hold numbers, not {class_prior!r}") from None
    require(shares.shape == (len(names),), f"class_prior needs one share for each of {names}")
    are_shares = np.all(shares > 0) and abs(shares.sum() - 1) <= PRIOR_TOLERANCE
    require(are_shares, f"class_prior must be positive and sum to 1, not {shares.tolist()}")
    return shares / shares.sum()
