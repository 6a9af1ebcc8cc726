"""Write the table with its results, in the input's form, and never over a typed label."""

import csv
import io
import re
import shutil
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

from bssl_kit.classifier.command.formulas import guard
from bssl_kit.classifier.command.sheet import Sheet, read_sheet
from bssl_kit.classifier.command.table import Table
from bssl_kit.classifier.labels import fold
from bssl_ref import Array

RESULTS = ["prediction", "confidence", "novelty"]
SUFFIX = "_model"  # for a result whose name the table has already
SCORE = re.compile(r"\d+[.,]\d{1,4}")


def result_names(header: list[str]) -> list[str]:
    taken, names = set(map(fold, header)), []
    for name in RESULTS:
        while name in taken:
            name += SUFFIX
        names.append(name)
    return names


def without_results(sheet: Sheet) -> Sheet:
    """Two or three of our names, with scores under them, are an earlier run's results."""
    names = [fold(name) for name in sheet.header]
    latest = [name.removesuffix(SUFFIX) for name in result_names(sheet.header)]
    ours = [names.index(name) for name in latest if name in names and name != fold(sheet.label)]
    has_scores = any(SCORE.fullmatch(row[j]) for row in sheet.rows.values() for j in ours)
    if len(ours) < 2 or not has_scores:
        return sheet
    kept = [j for j in range(len(names)) if j not in ours]
    rows = {number: [row[j] for j in kept] for number, row in sheet.rows.items()}
    rows = {number: row for number, row in rows.items() if "".join(row).strip()}
    notes = [*sheet.notes, "Left out the columns of an earlier run's results"]
    return replace(sheet, header=[sheet.header[j] for j in kept], rows=rows, notes=notes)


def may_hold_other_labels(path: Path, sheet: Sheet) -> bool:
    """Whether an earlier output may have a labeled row that the input lacks."""
    if not path.exists() or path.stat().st_size == 0:
        return False
    try:
        old = without_results(read_sheet(path, sheet.label, sheet.encoding))
        j = old.find(sheet.label, "--label")
    except ValueError:  # it is no longer as we wrote it, so anything may have been typed into it
        return True
    labeled = Counter(tuple(row) for row in old.rows.values() if row[j].strip())
    return not labeled <= Counter(map(tuple, sheet.rows.values()))


def keep_copy(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}_{n}") for n in count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def with_results(sheet: Sheet, table: Table, predicted: Array, scores: Array) -> bytes:
    """The header and the data rows as typed, each followed by its results."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sheet.separator)
    writer.writerow(guard(c, sheet.separator) for c in sheet.header + result_names(sheet.header))
    for number, name, numbers in zip(table.row_numbers, predicted, scores, strict=True):
        written = [f"{value:.4f}".replace(".", table.decimal_mark) for value in numbers]
        writer.writerow([guard(c, sheet.separator) for c in (*sheet.rows[number], name)] + written)
    return (sheet.hint + text.getvalue()).encode(sheet.encoding, "surrogateescape")
