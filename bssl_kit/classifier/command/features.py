"""What a sheet's column holds: numbers, categories, or nothing to learn from."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from bssl_kit.classifier import columns, numerals
from bssl_kit.classifier.labels import GAPS, fold
from bssl_kit.classifier.numerals import FEW
from bssl_ref import Array, require

# Names in lower case, with spaces between the words. Pandas calls its index "Unnamed: 0".
ID_NAME = re.compile(r"(.* )?(id|uuid|guid)|id .*|index|unnamed 0")
CODE_NAME = re.compile(r"(?!.* of )(.* )?(id|code|zip|zipcode|postcode)|(tele)?phone( number)?")
CODE = re.compile(r"[A-Za-z]*0\d{4,}|\+[\d ]{11,}|\d{16,}")  # nobody writes an amount in these ways
CHANCE = 1e-4  # that measurements would all differ; below this, the numbers count the rows
MAX_SPREAD = 10  # a counter's range over its length, after rows were filtered or sampled
MAX_SLIPS = 0.1  # of a column's cells; more text than this, of many forms, is there on purpose


class SheetColumn(NamedTuple):
    name: str
    is_first: bool
    row_numbers: Array
    typed: Array
    reading: numerals.Reading

    def cite(self, is_meant: Array) -> str:
        first = np.argmax(is_meant)
        return f"{self.typed[first]!r} in row {self.row_numbers[first]}, column {self.name!r}"

    def refuse(self, is_at_fault: Array, fault: str) -> None:
        cell = self.cite(is_at_fault)
        require(not is_at_fault.any(), f"{cell}, {fault}, or leave the column out with --ignore")


def is_counter(numbers: Array) -> bool:
    """Whether whole numbers lie too close together for all of them to differ by chance."""
    if len(numbers) <= FEW or np.diff(np.sort(numbers)).min() != 1:
        return False
    span, n = np.ptp(numbers) + 1, len(numbers)
    return span <= MAX_SPREAD * n and np.prod(1 - np.arange(n) / span) < CHANCE


def as_words(name: str) -> str:
    """A column's name in lower case, with spaces between its words: PassengerId is passenger id."""
    spaced = re.sub(r"([a-z])([A-Z])", r"\1 \2", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold()


def read_feature(cells: SheetColumn) -> Array | str:
    """The column's numbers or categories, or else why it is left out."""
    is_number = ~np.isnan(cells.reading.values)
    numbers, is_text = cells.reading.values[is_number], ~is_number
    is_text[is_text] = [fold(cell) not in GAPS for cell in cells.typed[is_text]]
    counts = Counter(cells.typed[is_number | is_text])
    n_numbers = len(np.unique(numbers))
    is_whole = not np.any(numbers % 1)
    is_mostly_text = is_text.sum() > is_number.sum()
    name, (_, suffix) = as_words(cells.name), cells.reading.unit

    # Columns that measure nothing: identifiers, dates and codes.
    is_plain = is_whole and not (is_mostly_text or suffix)
    is_index = cells.is_first and not cells.name and n_numbers > FEW  # as R and pandas save it
    is_named_id = is_whole and ID_NAME.fullmatch(name) and len(counts) > FEW
    if is_named_id or (is_plain and (is_index or is_counter(numbers))):
        return "it identifies the rows"
    if counts and columns.are_mostly((columns.DATE.fullmatch(c.strip()) for c in counts), counts):
        return "it holds dates"
    is_code = CODE_NAME.fullmatch(name) or any(map(CODE.fullmatch, counts))
    if cells.reading.are_names or (is_whole and is_code):
        return read_categories(cells.typed)
    if not is_text.any():
        return cells.reading.values if n_numbers > 1 else read_categories(cells.typed)

    # Text that is there on purpose makes categories. A slip among numbers is refused.
    forms = {(numerals.parse(cell) or [cell])[0] for cell in set(cells.typed[is_text])}
    if len(forms) > FEW and is_text.sum() > MAX_SLIPS * counts.total():
        return read_categories(cells.typed) if is_mostly_text else "it holds codes of many forms"
    is_scale = min(counts.values()) >= columns.MIN_GROUP  # such as 1, 2 and 3+
    if n_numbers > FEW or not (is_mostly_text or is_scale or suffix.islower()):
        cells.refuse(is_text, "is not a number like the others; mend or empty such cells")
    return read_categories(cells.typed)


def read_categories(typed: Array) -> Array | str:
    names = ["" if name in GAPS else name.rstrip(".") for name in map(fold, typed)]
    if len(set(names) - {""}) == 1:  # nothing but the case may vary, as in the genes AA, Aa and aa
        names = [name and cell.strip() for name, cell in zip(names, typed, strict=True)]
    counts = Counter(filter(None, names))
    if len(set(names)) == 1:
        return "it never varies" if counts else "it is empty"
    if len(counts) > columns.MAX_CATEGORIES or max(counts.values()) < columns.MIN_GROUP:
        return f"its {len(counts):,} different text(s) are too many, or too rare, to be categories"
    # Named by their first appearance, so that no spelling or encoding changes the result.
    codes = {name: f"category {k:03}" for k, name in enumerate(dict.fromkeys(names))}
    return np.array([codes[name] for name in names], dtype=object)
