"""Turn a user's table into numbers and back, and refuse the columns that are ambiguous."""

import datetime
import re
import unicodedata
import warnings
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_array

from bssl_kit.classifier import numerals
from bssl_kit.classifier.labels import fold, is_missing
from bssl_ref import Array, require

MAX_CATEGORIES = 100
MIN_GROUP = 5  # a fit remembers no category, and no group of rows, that has fewer rows than this
MISSING = ""  # the category of a missing cell

MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2024-01-31
    r"\d\d?[-/.]\d\d?[-/.]\d{2,4}",  # 31/01/2024
    r"(19|20)\d\d-(0\d|1[0-2])",  # 2024-01
    rf"(\d\d?[-. ]*)?{MONTH}[- ]+(\d\d?,? )?\d{{2,4}}",  # 31 Jan 2024, or January 31, 2024
    r"\d\d?:\d\d(:\d\d)?",  # 14:30
    rf"\d\d?-{MONTH}",  # 31-Jan, as Excel shortens it
)
DATE = re.compile(rf"({'|'.join(DATE_FORMS)})([ T].*)?", re.I)
DATE_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class Cells(NamedTuple):
    """One column of the user's table."""

    name: Any
    values: Array  # of a numeric type, dates, or objects
    is_categorical: bool = False  # by its pandas dtype, which settles what is otherwise ambiguous


@dataclass(frozen=True)
class Column:
    """What a fit learned of a column: enough to read new rows in the same way."""

    kind: str  # "number", "boolean" or "category"
    categories: tuple[Any, ...] = ()

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "category" else 1


def split_table(X: Any) -> list[Cells]:
    """The columns of a DataFrame, an array or a list of rows."""
    if hasattr(X, "iloc") and X.ndim == 2:
        require(X.size, f"X is empty: its shape is {X.shape}")
        return [split_series(name, series) for name, series in X.items()]
    if np.ma.is_masked(X):
        X = np.where(X.mask, None, X.data)
    elif isinstance(X, list | tuple):
        X = np.array(X, dtype=object)  # or NumPy would turn the numbers beside text into text
    table = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    return [Cells(j, values) for j, values in enumerate(table.T)]


def split_series(name: Any, series: Any) -> Cells:
    require(series.dtype.kind != "c", f"column {name!r} holds complex numbers")
    is_categorical = series.dtype.name == "category"
    if series.dtype.kind in "iuf":
        return Cells(name, series.to_numpy(dtype=float, na_value=np.nan))
    return Cells(name, series.to_numpy(dtype=object), is_categorical)


def check_names(names: list[str], fitted: list[str]) -> None:
    """scikit-learn compares the names only if all are strings, and so misses 2019 and 2020."""
    if names and fitted and names != fitted:
        new, old = next(pair for pair in zip(names, fitted, strict=True) if pair[0] != pair[1])
        message = f"X has the column {new} where the fit had {old}"
        require(sorted(names) != sorted(fitted), f"{message}; put the columns in the fit's order")
        warnings.warn(f"{message}; columns are read by position", stacklevel=6)


def tidy(cell: Any) -> Any:
    """A cell as a plain number or as text, without the differences that no reader would see."""
    if isinstance(cell, bytes):
        cell = cell.decode()
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", str(cell).strip())
    if is_missing(cell):
        return MISSING
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, Number):
        return float(cell)  # type: ignore[arg-type]
    return str(cell)


def category_name(cell: Any) -> str:
    """The same name for 1, 1.0 and "1", since a CSV reader may give any of them."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def is_number(cell: Any) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def example(cells: Cells, is_at_fault: Any) -> str:
    """The first cell at fault, and its row."""
    present = ((row, cell) for row, cell in enumerate(map(tidy, cells.values)) if cell != MISSING)
    return next(f"such as {cell!r} in row {row}" for row, cell in present if is_at_fault(cell))


def refuse_objects(cells: Cells) -> None:
    """Only numbers and text can be features. A categorical may also hold pd.cut's intervals."""
    for row, cell in enumerate(cells.values):
        if isinstance(cell, str | bytes | float) or is_missing(cell):
            continue
        if isinstance(cell, DATE_TYPES) or type(cell).__name__ == "Period":
            raise ValueError(f"holds dates, such as {str(cell)!r} in row {row}; make them numbers")
        if not (cells.is_categorical or isinstance(cell, Number | np.bool_)):
            raise TypeError(
                f"column {cells.name!r} has a {type(cell).__name__} in row {row}: every cell of"
                " the X argument must be a string or a number"
            )


def read_numbers(cells: Cells) -> Array:
    """The column as floats, with NaN where a cell is missing."""
    if cells.values.dtype.kind in "biuf":
        numbers = cells.values.astype(float, copy=False)
    else:
        refuse_objects(cells)
        values = [np.nan if cell == MISSING else cell for cell in map(tidy, cells.values)]
        if not all(map(is_number, values)):
            text = example(cells, lambda cell: not is_number(cell))
            raise ValueError(f"holds text where numbers belong, {text}; mend or empty such cells")
        numbers = np.array([float(cell) for cell in values])
    if np.isinf(numbers).any():
        row = np.argmax(np.isinf(numbers))
        raise ValueError(f"has an infinity in row {row}; mend or empty such cells")
    return numbers


def refuse_ambiguous_text(cells: Cells, counts: Counter[Any]) -> None:
    """Text that spells dates or numbers must not become categories unless the user says so."""
    if are_mostly(map(DATE.fullmatch, map(str, counts)), counts):
        date = example(cells, lambda cell: DATE.fullmatch(str(cell)))
        raise ValueError(f"holds dates, {date}; make them numbers")
    reading = numerals.read([str(cell) for cell in counts])
    prefix, suffix = reading.unit
    is_scale = len(counts) <= numerals.FEW and suffix.islower()  # 1st, or 36 months
    are_names = reading.are_names or numerals.WORD.search(prefix)  # Room 101 to Room 130
    if are_mostly(~np.isnan(reading.values), counts) and not (are_names or is_scale):
        text = example(cells, lambda cell: not is_number(cell))
        raise ValueError(
            f"looks numeric but holds text, {text}; mend or empty such cells, or use"
            ' astype("category") if the values are categories'
        )


def are_mostly(is_meant: Any, counts: Counter[Any]) -> bool:
    """Whether those that are meant make up half of the cells, or half of the distinct values."""
    meant = list(compress(counts.values(), is_meant))
    return 2 * sum(meant) >= counts.total() or 2 * len(meant) >= len(counts)


def learn_categories(name: Any, counts: Counter[Any]) -> Column:
    """A value that few rows share, such as a person's name, teaches nothing and is private."""
    common = {category_name(cell): cell for cell, n in counts.items() if n >= MIN_GROUP}
    spellings = Counter(map(fold, common))
    if twins := [cell for cell in common if spellings[fold(cell)] > 1]:
        message = f"column {name!r} has {twins}, which look alike but count as different"
        warnings.warn(message, stacklevel=6)  # the line that called fit
    if not common:
        warnings.warn(f"column {name!r} is unused: no {MIN_GROUP} rows share a value", stacklevel=6)
    return Column("category", tuple(common[key] for key in sorted(common)))


def learn_column(cells: Cells) -> Column:
    """Decide what a column holds. A ValueError says what is wrong with it."""
    if cells.values.dtype.kind in "biuf":
        return Column("boolean" if cells.values.dtype.kind == "b" else "number")
    refuse_objects(cells)
    counts = Counter(map(tidy, cells.values))
    n_gaps = counts.pop(MISSING, 0)
    is_boolean = bool(counts) and all(isinstance(cell, bool) for cell in counts)
    few = len(counts) <= MAX_CATEGORIES
    declared = cells.is_categorical and few and not is_boolean
    if not declared:
        if all(map(is_number, counts)):
            return Column("boolean" if is_boolean else "number")
        refuse_ambiguous_text(cells, counts)
    if not few:
        raise ValueError(
            f"holds text with {len(counts):,} distinct values, {example(cells, lambda _: True)};"
            f" the limit is {MAX_CATEGORIES}, so drop it or group its values"
        )
    return learn_categories(cells.name, counts + Counter({MISSING: n_gaps}))


def encode_column(cells: Cells, column: Column) -> Array:
    """(rows, column.width). A category that the fit did not keep is all zeros."""
    if column.kind != "category":
        return read_numbers(cells)[:, None]
    position = {category_name(c): j for j, c in enumerate(column.categories) if c is not None}
    alike = {fold(name): j for name, j in position.items()}  # so Yes is the yes of the fit
    names = map(category_name, map(tidy, cells.values))
    codes = np.array([position[n] if n in position else alike.get(fold(n), -1) for n in names])
    return codes[:, None] == np.arange(column.width)


def for_each_column(job: Any, table: list[Cells], *more: list[Any]) -> list[Any]:
    """job(cells, ...) for every column, or one error that lists all the columns at fault."""
    results, faults = [], []
    for cells, *others in zip(table, *more, strict=True):
        try:
            results.append(job(cells, *others))
        except ValueError as fault:
            faults.append(f"column {cells.name!r} {fault}")
    require(not faults, "X cannot be used as it is (rows count from 0):\n  " + "\n  ".join(faults))
    return results


def encode(table: list[Cells], columns: list[Column]) -> Array:
    """Numbers in their own units, with NaN for a gap, and a 0 or 1 for each category."""
    return np.hstack(for_each_column(encode_column, table, columns), dtype=float)


def decode(x: Array, columns: list[Column]) -> Array:
    """Undo `encode` for generated rows. The result holds floats, or objects if any is text."""
    has_text = any(isinstance(cell, str) for column in columns for cell in column.categories)
    table = np.empty((len(x), len(columns)), dtype=object if has_text else float)
    ends = np.cumsum([column.width for column in columns])
    for j, (column, end) in enumerate(zip(columns, ends, strict=True)):
        block = x[:, end - column.width : end]
        if column.width == 0:
            table[:, j] = None
        elif column.kind == "category":
            categories = [None if cell == MISSING else cell for cell in column.categories]
            table[:, j] = np.array(categories, dtype=object)[block.argmax(axis=1)]
        elif column.kind == "boolean":
            table[:, j] = block[:, 0] > 0.5
        else:
            table[:, j] = block[:, 0]
    return table
