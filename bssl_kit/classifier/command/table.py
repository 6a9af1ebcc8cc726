"""From a sheet's cells to the features and labels that the classifier gets."""

from typing import NamedTuple

import numpy as np

from bssl_kit.classifier import numerals
from bssl_kit.classifier.columns import Column
from bssl_kit.classifier.command.features import SheetColumn, read_feature
from bssl_kit.classifier.command.rows import Rows
from bssl_kit.classifier.command.sheet import Sheet
from bssl_kit.classifier.scaling import learn_scaling
from bssl_ref import Array, require

USUAL_MARKS = {",": ".", ";": ","}  # by separator; tabs and bars go with either decimal mark
AMBIGUOUS = "is ambiguous: save the column without thousands separators, or with four decimals"


class Table(NamedTuple):
    row_numbers: Array
    labels: Array
    features: dict[int, Array]  # by position in the sheet: floats, or objects for categories
    decimal_mark: str
    notes: list[str]  # what was left out, or taken for missing


def settle_mark(cells: SheetColumn, shown: set[str], separator: str) -> Array:
    """The values of a column that may hold a number such as 1.200. Any column may show a mark."""
    reading = cells.reading
    is_open = np.array([cell in reading.two_ways for cell in cells.typed])
    is_large = np.abs(reading.values) >= 1000
    if reading.mark and is_large.sum() == 1:  # one alone among decimals may be a slip of the finger
        cells.refuse(is_open & is_large, AMBIGUOUS)
    if reading.mark or separator == "," or (separator == ";" and "." not in shown):
        return reading.values
    # If every number is open, the mark changes only the column's scale, and so no prediction.
    if shown != {"."} or np.any(~is_open & ~np.isnan(reading.values)):
        cells.refuse(is_open, AMBIGUOUS)
    return numerals.read(cells.typed, ".").values if is_open.any() else reading.values


def find_markers(values: Array) -> Array:
    """The cells such as -999 that the fit would take for missing, but could name only by number."""
    column = values[:, None]
    return learn_scaling(column, [Column("number")], standardize=True).is_marker(column)[:, 0]


def read_table(sheet: Sheet, ignore: list[str]) -> Table:
    label_column = sheet.find(sheet.label, "--label")
    ignored = [sheet.find(name, "--ignore") for name in ignore]
    typed = np.array(list(sheet.rows.values()), dtype=object)
    labels = np.array([cell.strip() for cell in typed[:, label_column]], dtype=object)
    usual_mark = USUAL_MARKS.get(sheet.separator, ".")
    readings = [numerals.read(cells, usual_mark) for cells in typed.T]
    shown = {r.mark for j, r in enumerate(readings) if r.mark and j not in [label_column, *ignored]}
    numbers = np.array(list(sheet.rows))
    kept = Rows(typed, np.column_stack([r.values for r in readings]), labels).find_data(numbers)
    notes = [f"Left out row {n}: it is a total, a note or units" for n in np.delete(numbers, kept)]

    features = {}
    for j, (name, reading) in enumerate(zip(sheet.header, readings, strict=True)):
        if j == label_column:
            continue
        reading = reading._replace(values=reading.values[kept])
        cells = SheetColumn(name.strip(), j == 0, numbers[kept], typed[kept, j], reading)
        feature = "--ignore names it" if j in ignored else read_feature(cells)
        if isinstance(feature, str):
            notes.append(f"Left out column {j + 1}, {cells.name!r}: {feature}")
        elif feature.dtype == float:
            features[j] = settle_mark(cells, shown, sheet.separator)
            if (is_marker := find_markers(features[j])).any():
                features[j][is_marker] = np.nan
                notes.append(f"Took {cells.cite(is_marker)}, and any like it, for missing")
        else:
            features[j] = feature
    require(features, ". ".join(["no column can be a feature", *notes]))
    mark = shown.pop() if len(shown) == 1 else usual_mark
    return Table(numbers[kept], labels[kept], features, mark, notes)
