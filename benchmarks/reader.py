"""Time and memory for `bssl-ref classify` to read a file at its limit. Nothing is trained.

python benchmarks/reader.py
"""

from __future__ import annotations

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import header, np, row  # isort: skip

from bssl_kit.classifier.command.sheet import MAX_BYTES, MAX_ROWS, read_sheet
from bssl_kit.classifier.command.table import read_table

# For each kind of file: its columns, the form of a cell, and the largest number in one.
FILES = {
    "Decimals that all differ": (20, "{:.4f}", 1000),
    "Amounts such as $1,234.50": (5, '"${:,.2f}"', 10_000),
    "Short decimals in many columns": (1000, "{:.2f}", 1000),
    "Single digits": (24, "{:.0f}", 9),
    "Categories": (20, "kind {:.0f}", 9),
}


def write(path: Path, n_columns: int, form: str, largest: float) -> None:
    rng = np.random.default_rng(0)
    with path.open("w", encoding="ascii", newline="") as file:
        size = file.write(",".join(f"x{j}" for j in range(n_columns)) + ",label\n")
        for _ in range(MAX_ROWS - 1):
            line = ",".join(map(form.format, rng.uniform(0, largest, n_columns).tolist())) + ",\n"
            if size + len(line) > MAX_BYTES:
                break
            size += file.write(line)


def measure(path: Path) -> tuple[str, ...]:
    start = time.process_time()
    table = read_table(read_sheet(path, "label"), ignore=[])
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{len(table.labels):,}", f"{len(table.features)}", f"{seconds:.0f}", f"{peak:,.0f}"


if __name__ == "__main__":
    header("Cells", "Rows", "Columns", "CPU seconds", "Peak MB")
    for kind, style in FILES.items():
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as fresh:
            write(Path(folder, "rows.csv"), *style)
            row(kind, *fresh.submit(measure, Path(folder, "rows.csv")).result())
