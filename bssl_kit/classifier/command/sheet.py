"""Read a CSV file as a spreadsheet shows it."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode

import chardet
import clevercsv

from bssl_kit.classifier.command.formulas import unguard
from bssl_kit.classifier.diagnosis import first_few
from bssl_kit.classifier.labels import fold
from bssl_ref import require

MAX_BYTES, MAX_ROWS = 50_000_000, 2**20  # a spreadsheet holds no more rows
HEAD_ROWS, HEAD_CHARACTERS = 50, 100_000  # the top of a file, which shows its header and separator
# What spreadsheets save. The output is in the input's encoding, so a wrong guess changes no byte.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "mac_roman"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "gb18030"),
)


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: dict[int, list[str]]  # by the spreadsheet's row number; each as long as the header
    label: str  # the name of the column of labels
    encoding: str
    separator: str
    hint: str  # a first line such as "sep=;", which Excel obeys and does not show
    notes: list[str]  # for the report

    def find(self, name: str, option: str) -> int:
        """The position of the column that the user named with this option."""
        matches = [j for j, cell in enumerate(self.header) if cell == name]
        matches = matches or [j for j, cell in enumerate(self.header) if fold(cell) == fold(name)]
        names = first_few([repr(cell) for cell in self.header])
        missing = f"no column is named {name!r}; choose one with {option}. They are {names}"
        if not self.encoding.lower().startswith(("ascii", "utf-8")):
            missing += f". It was read as {self.encoding}; name another encoding with --encoding"
        require(matches, missing)
        require(len(matches) == 1, f"{len(matches)} columns are named {name!r}; rename all but one")
        return matches[0]

    def with_label_column(self) -> "Sheet":
        if fold(self.label) in map(fold, self.header):
            return self
        rows = {number: [*row, ""] for number, row in self.rows.items()}
        notes = [*self.notes, f"Add a column {self.label!r}, or name yours with --label"]
        return replace(self, header=[*self.header, self.label], rows=rows, notes=notes)


def count_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The file's text and its encoding."""
    require(path.stat().st_size <= MAX_BYTES, f"it is larger than the limit, {MAX_BYTES:,} bytes")
    raw = path.read_bytes()
    require(raw.strip(), "it is empty")
    n_lines = max(raw.count(b"\n"), raw.count(b"\r"))
    require(n_lines <= MAX_ROWS, f"it has {n_lines:,} lines; the limit is {MAX_ROWS:,}")
    if encoding is None:
        encoding = chardet.detect(raw, max_bytes=len(raw), include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not a text file; save it as CSV")
    try:
        return raw.decode(encoding, "surrogateescape"), encoding
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown; try utf-8 or cp1252") from None


def split_rows(text: str, separator: str | None) -> tuple[list[list[str]], str]:
    """Every row's cells, and the separator."""
    lines = io.StringIO(text, newline="").readlines()
    head, rows = "".join(lines[:HEAD_ROWS])[:HEAD_CHARACTERS], []
    try:
        if separator is None:
            dialect = clevercsv.Sniffer().detect(head, ",;\t|")
            separator = (dialect and dialect.delimiter) or ","
        is_spaced = f'{separator} "' in head
        for row in csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True):
            rows.append([unguard(cell) if "'" in cell else cell for cell in row])
    except (csv.Error, clevercsv.Error) as error:
        fault = f"a quote or a character from row {len(rows) + 1} on is amiss: {error}"
        raise ValueError(fault) from None
    return rows, separator


def find_header(head: list[list[str]], label: str) -> int:
    """The first row that names most of the columns, the label's among them if any row does."""
    require(any(map(count_filled, head)), f"it has no header in its first {HEAD_ROWS} rows")
    # No title fills every column, so the search ends there. An index's name may be blank.
    first_full = max(head, key=lambda row: (count_filled(row[1:]), bool(count_filled(row))))
    tops = head[: head.index(first_full) + 1]
    wide = [row for row in tops if 2 * count_filled(row) > count_filled(first_full)]
    named = [row for row in wide + tops if fold(label) in map(fold, row)]
    return head.index((named or wide)[0])


def read_sheet(path: Path, label: str, encoding: str | None = None) -> Sheet:
    """The table, without its title, empty rows, repeated headers and trailing separators."""
    text, encoding = read_text(path, encoding)
    hint = re.match(r'\ufeff?(?:"?sep=(.)"?[,;\t]*(?:\r\n?|\n))?', text, re.IGNORECASE)
    assert hint  # every part of the pattern is optional
    lines, separator = split_rows(text[hint.end() :], hint[1])
    top = find_header(lines[:HEAD_ROWS], label)
    header, below = lines[top], enumerate(lines[top + 1 :], top + 2)
    rows = {number: row for number, row in below if "".join(row).strip() and row != header}
    require(rows, "it has no rows below its header")

    longest = max(len(header), mode(map(len, rows.values())))
    for number, row in rows.items():
        if len(row) > longest or count_filled(row[len(header) :]):
            raise ValueError(
                f"row {number} has {len(row)} cells, but the header has {len(header)}; a cell that"
                f" holds {separator!r} needs quotes"
            )
        row[:] = (row + [""] * len(header))[: len(header)]
    while not count_filled([row[-1] for row in (header, *rows.values())]):
        for row in header, *rows.values():
            row.pop()
    notes = [f"Left out what stands above the header, which is row {top + 1}"] if top else []
    return Sheet(header, rows, label, encoding, separator, hint[0], notes)
