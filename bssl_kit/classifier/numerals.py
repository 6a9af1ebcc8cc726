"""Numbers as people write them: with a sign, thousands, a decimal point or comma, and a unit."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from math import isfinite, nan
from typing import NamedTuple

import numpy as np

from bssl_ref import Array

FEW = 10  # different numbers, such as the steps of a rating scale
PARTS = re.compile(
    r"(\D{0,16}?)"  # a prefix, if it is short enough for a unit
    r"((?:(?<!\w)[.,])?\d(?:[\d.,'’ ]*\d)?(?:\.(?![^\W\d]{2}))?)"  # digits and marks
    r"([eE][-+]?\d+)?(.*)"  # an exponent, and a suffix
)
DIGITS = {  # by decimal mark: the whole part, which India groups by twos, and the fraction
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(?:[, '’]\d{2,3})*[, '’]\d{3})(?:\.(\d*))?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(?:[. '’]\d{2,3})*[. '’]\d{3})(?:,(\d*))?"),
}
GROUPING = re.compile(r"\D")
MINUS = re.compile(r"(?<![A-Za-z])[-−–]")  # after a letter it is a hyphen, as in "AB-12"
# Accounts show zero as a dash, either beside the currency or padded to line up with the digits.
ZERO_DASH = re.compile(r"\s*([^\sA-Za-z\d-] *-|- *[^\sA-Za-z\d-])\s*|\D* -   \D*")
NO_UNIT = ("", "")
WORD = re.compile("[A-Za-z]([a-z]{2}|[A-Z]{3})")  # as no currency is written: USD, Rs or kr
PLURAL = re.compile(r"(?<=[a-z]{2})s$")


class Reading(NamedTuple):
    values: Array  # NaN where a cell is no number, or has another unit than most
    unit: tuple[str, str]  # the prefix and the suffix
    mark: str | None  # the decimal mark, if more cells are numbers with it than with the other
    two_ways: set[str]  # cells such as 1.200, whose value depends on the mark
    are_names: bool


def read_digits(digits: str, exponent: str, mark: str) -> float:
    parts = DIGITS[mark].fullmatch(digits)
    return float(f"{GROUPING.sub('', parts[1])}.{parts[2] or 0}{exponent}") if parts else nan


@lru_cache(maxsize=2**16)  # short numbers recur in column after column
def parse(cell: str) -> tuple[tuple[str, str], float, float] | None:
    """A number's unit, and its values with a decimal point and with a decimal comma."""
    text = cell.replace("-", "0") if ZERO_DASH.fullmatch(cell) else cell
    parts = PARTS.fullmatch(" ".join(unicodedata.normalize("NFKC", text).split()))
    if parts is None:
        return None
    prefix, digits, exponent, suffix = parts.groups("")
    prefix, n_minus = MINUS.subn("", prefix.removeprefix("+"))
    if "(" in prefix and ")" in suffix:  # accounts write -35 as (35), or as 35-
        prefix, suffix, n_minus = prefix.replace("(", ""), suffix.replace(")", ""), 1
    elif suffix == "-" and not digits.endswith("."):
        suffix, n_minus = "", 1
    point, comma = ((-1) ** n_minus * read_digits(digits, exponent, mark) for mark in DIGITS)
    is_text = prefix.startswith(("(", "[")) or re.match(r"[-_.]\w", suffix)  # (0,5], 10-19 or 5.jpg
    if is_text or not (isfinite(point) or isfinite(comma)):
        return None
    return (prefix.strip(), PLURAL.sub("", suffix.strip().lower())), point, comma


def read(cells: Collection[str], usual_mark: str = ".") -> Reading:
    """The numbers of a column, with usual_mark unless the column shows its own."""
    parsed = {cell: number for cell in dict.fromkeys(cells) if (number := parse(cell))}
    units = Counter(unit for unit, _, _ in parsed.values())
    usual = max(units, key=units.__getitem__, default=NO_UNIT)
    pairs = {
        cell: both
        for cell, (unit, *both) in parsed.items()
        if unit == usual or (unit == NO_UNIT and 0 in both)  # a zero needs none
    }
    points, commas = np.reshape([pairs.get(cell, [nan, nan]) for cell in cells], (-1, 2)).T
    lead = np.isnan(commas).sum() - np.isnan(points).sum()
    mark = None if lead == 0 else "." if lead > 0 else ","
    two_ways = {cell for cell, (point, comma) in pairs.items() if abs(point - comma) > 0}
    values = points if (mark or usual_mark) == "." else commas
    return Reading(values, usual, mark, two_ways, are_names(usual[0], pairs, values))


def are_names(prefix: str, cells: Collection[str], values: Array) -> bool:
    """Whether whole numbers after letters name things, and measure nothing."""
    if not re.search("[A-Za-z#]", prefix) or np.any(values % 1 > 0):
        return False
    is_joined = all(cell.strip().isalnum() for cell in cells)
    is_code = prefix[-1] in "-_#" or (is_joined and len(set(map(len, cells))) == 1)  # ORD-7, A1043
    counts_up = np.nanmax(values) <= len(cells)  # Q1 to Q30, or Zone 1 to Zone 30
    return len(cells) <= FEW or is_code or (counts_up and (is_joined or bool(WORD.search(prefix))))
