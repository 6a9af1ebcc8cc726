"""Read a user's labels: which rows have one, what the classes are, and their known shares."""

import re
import unicodedata
import warnings
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from bssl_ref import MAX_CLASSES, Array, require

# Ways to write "no label", as `fold` leaves them. The plain ones can mean nothing else.
PLAIN = {
    *("", "?", "??", "???", "n/a", "n.a.", "#n/a", "<na>", "\\n", "tbd", "todo", "to do"),
    *("unlabeled", "unlabelled", "no label", "not labeled", "not labelled"),
}
MINUS_ONE = {"-1", "−1"}
# What programs write in a gap. Yet NA can be a continent, so it takes most rows to settle it.
GAP_WORDS = {"na", "nan", "null", "-", "--", "---", ".", "–", "—"}
GAPS = PLAIN | GAP_WORDS
GAP_NUMBERS = {"-99", "-999", "-9999", *(str(2**bits - 1) for bits in (8, 16, 32, 64))}
DOUBTFUL = {
    *("unknown", "unk", "none", "missing", "blank", "empty", "pending", "unsure", "undefined"),
    *("unassigned", "unclassified", "uncategorized", "uncategorised", *GAP_WORDS, *GAP_NUMBERS),
}
ADVICE = "If it means unlabeled, empty those labels; if it is a class, rename it"
PRIOR_TOLERANCE = 0.02  # on the sum of class_prior, which lets shares be rounded
CALLER = 5  # the stack level of the line that called fit


def is_missing(value: Any) -> bool:
    """True for None, NaN, NaT, pd.NA and a masked entry."""
    equals_itself = value == value  # False for NaN; neither True nor False for pd.NA
    return value is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def as_text(label: Any) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def fold(label: Any) -> str:
    """One text for names that differ only in case, spacing or Unicode form, or as 1 and 1.0."""
    text = unicodedata.normalize("NFKC", as_text(label)).casefold()
    return re.sub(r"^(-?\d+)[.,]0+(e\+0+)?$", r"\1", " ".join(text.split()))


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


def read_labels(y: Any, n_rows: int) -> tuple[Array, list[str]]:
    """y as an array, and each label folded, with "" for a gap."""
    require(y is not None, "BSSLClassifier requires y to be passed, but the target y is None")
    if isinstance(y, list | tuple):
        y = np.array(y, dtype=object)  # or NumPy would turn a NaN among text into the class "nan"
    elif hasattr(y, "iloc") and np.asarray(y).dtype.kind == "f":
        y = y.astype(object)  # or pandas would turn the integers beside a gap into floats
    masked = np.ma.getmaskarray(y).ravel() if np.ma.isMaskedArray(y) else False
    y = np.asarray(y)
    if y.ndim != 1:
        y = column_or_1d(y, warn=True)
    require(len(y) == n_rows, f"X has {n_rows} rows but y has {len(y)}")
    is_gap = masked | np.fromiter(map(is_missing, y), bool, len(y))
    return y, ["" if gap else fold(label) for label, gap in zip(y, is_gap, strict=True)]


def find_markers(names: list[str]) -> set[str]:
    """The folded names that mean unlabeled."""
    markers = PLAIN | MINUS_ONE
    counts = Counter(name for name in names if name not in markers)
    if len(counts) > 2 and "+" not in counts:  # beside "+", "-" is a test's result
        commonest, count = counts.most_common(1)[0]
        if commonest in GAP_WORDS | GAP_NUMBERS and 2 * count > len(names):
            return markers | {commonest}
    return markers


def in_commonest_spelling(labels: Array) -> Array:
    spelling: dict[str, Any] = {}
    for label, _ in Counter(labels).most_common():
        spelling.setdefault(fold(label), label)
    return np.array([spelling[fold(label)] for label in labels], dtype=labels.dtype)


def check_classes(classes: Array, codes: Array, names: list[str]) -> None:
    """Refuse classes that cannot be learned, and name those that may be meant as no label."""
    n_minus_one = sum(name in MINUS_ONE for name in names)
    one_class = f"the labels hold one class, {as_text(classes[0])}"
    ambiguous = "-1 is ambiguous: here it means unlabeled, so if it is a class, recode it"
    require(len(classes) > 1 or not n_minus_one, f"{one_class}, beside -1. {ambiguous}")
    require(len(classes) > 1, f"{one_class}; label rows of at least two")
    too_many = f"the labels hold {len(classes):,} classes; the limit is {MAX_CLASSES:,}"
    require(len(classes) <= MAX_CLASSES, too_many)

    folded = list(map(fold, classes))
    has_both_markers = 0 < n_minus_one < np.sum(codes < 0)
    could_be_class = has_both_markers and any(name.lstrip("+-").isdigit() for name in folded)
    require(not could_be_class, "beside empty labels, -1 is ambiguous; empty it, or rename it")
    has_signed_class = any(re.match(r"[-+]\d", name) for name in folded)
    if has_both_markers or (n_minus_one and has_signed_class):
        warnings.warn(f"{n_minus_one:,} rows have the label -1. {ambiguous}", stacklevel=CALLER)
    for name, count in zip(classes, np.bincount(codes[codes >= 0]), strict=True):
        if fold(name) in DOUBTFUL and "+" not in folded:
            found = f"{count:,} of {len(codes):,} rows have the label {as_text(name)!r}"
            require(len(classes) == 2 or 2 * count <= len(codes), f"{found}. {ADVICE}")
            warnings.warn(f"{found}, which counts as a class. {ADVICE}", stacklevel=CALLER)


def encode_labels(y: Any, n_rows: int) -> tuple[Array, Array]:
    """The classes, and each row's position among them, or -1."""
    y, names = read_labels(y, n_rows)
    markers = find_markers(names)
    has_label = np.array([name not in markers for name in names])
    require(has_label.any(), "there is no labeled row: a gap, -1, ? and N/A mean unlabeled")
    labels = with_plain_type(y[has_label])
    if labels.dtype.kind == "f":
        require(np.isfinite(labels).all(), "y holds infinity")
        require(not np.any(labels % 1), "Unknown label type: y is continuous, not classes")
    classes, positions = np.unique(in_commonest_spelling(labels), return_inverse=True)
    codes = np.full(n_rows, -1)
    codes[has_label] = positions
    check_classes(classes, codes, names)
    return classes, codes


def accuracy(y: Any, predicted: Array, classes: Array, weights: Any) -> float:
    """On the rows that have a label."""
    y, names = read_labels(y, len(predicted))
    markers = (PLAIN | MINUS_ONE | DOUBTFUL) - set(map(fold, classes))
    has_label = np.array([name not in markers for name in names])
    require(has_label.any(), "y has no labeled row to score")
    truth, predicted = with_plain_type(y[has_label]), predicted[has_label]
    for kind in str, bytes:
        alike = isinstance(truth[0], kind) == isinstance(classes[0], kind)
        require(alike, "y and the fitted classes are not both text or both numbers")
    is_right = [a == b or fold(a) == fold(b) for a, b in zip(truth, predicted, strict=True)]
    weights = None if weights is None else np.asarray(weights)[has_label]
    return float(np.average(is_right, weights=weights))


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
