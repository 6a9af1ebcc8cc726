"""Read a table, train on it, report, and write the predictions."""

import warnings
from argparse import Namespace
from dataclasses import replace

import numpy as np

from bssl_kit.archive import replacing
from bssl_kit.classifier import BSSLClassifier, labels
from bssl_kit.classifier.command import output
from bssl_kit.classifier.command.sheet import Sheet, read_sheet
from bssl_kit.classifier.command.table import Table, read_table
from bssl_kit.classifier.diagnosis import first_few
from bssl_ref import Array, require

UNSURE = 0.7  # a confidence below this is counted in the report
SHOWN_CELLS = 8  # of a row to label


def say(line: str) -> None:
    """Print one line, whatever line breaks or terminal codes the user's cells hold."""
    print("".join(char if char.isprintable() else " " for char in line), flush=True)


def report_input(sheet: Sheet, table: Table, classes: Array, codes: Array) -> None:
    names = first_few([sheet.header[j].strip() for j in table.features])
    say(f"Read {len(codes):,} rows, of which {np.sum(codes >= 0):,} have a label")
    say(f"{len(table.features):,} features: {names}")
    for note in table.notes:
        say(note)
    for k, name in enumerate(classes):
        rows = table.row_numbers[codes == k]
        doubt = f", only in row {rows[0]}: is it mistyped?" if len(rows) == 1 else ""
        say(f"Labels of {name!r}: {len(rows):,}{doubt}")


def classify(args: Namespace) -> None:
    file, label = args.file, args.label or "label"
    require(args.ask >= 0, f"--ask must be 0 or more, not {args.ask}")
    out = args.out or file.parent / f"{file.stem}_predictions{file.suffix}"
    require(not (out.exists() and out.samefile(file)), f"--out {out} is the input; name another")
    try:
        whole = read_sheet(file, label, args.encoding)
        sheet = output.without_results(whole, label)
        ignored = [sheet.find(name, "--ignore") for name in args.ignore or []]
        table = read_table(sheet, sheet.find(label, "--label"), ignored)
        classes, codes = labels.encode_labels(table.labels, len(table.labels))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    require(out.is_file() or not out.exists(), f"--out {out} is not an ordinary file")
    if out.exists():  # find out now, and not after training, if a spreadsheet has locked it
        out.open("ab").close()
    report_input(sheet, table, classes, codes)
    if sheet is not whole:
        say("Left out the columns of an earlier run's results")

    # Sorted by their contents, so that the order of the file's columns changes nothing.
    x = np.column_stack(sorted(table.features.values(), key=lambda cells: str(cells.tolist())))
    y = np.where(codes < 0, "", table.labels)
    with replacing(out) as written, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* rows have the label")  # it was reported above
        model = BSSLClassifier(verbose=True, random_state=0).fit(x, y)
        probs = model.predict_proba(x)
        confidence, predicted = probs.max(axis=1), model.classes_[probs.argmax(axis=1)]
        scores = np.column_stack([confidence, model.novelty(x)])
        written.write(output.with_results(sheet, table, predicted, scores))
        if output.may_hold_other_labels(out, sheet, label):
            say(f"Kept {out} as {output.set_aside(out)}: it has labeled rows that {file} lacks")
    suspects = table.row_numbers[model.diagnose().suspects].tolist()
    for line in str(replace(model.diagnose(), suspects=suspects)).splitlines():
        say(line)
    n_unsure = np.sum(confidence < UNSURE)
    say(f"Mean confidence: {confidence.mean():.0%}, with {n_unsure:,} rows below {UNSURE:.0%}")
    say(f"Wrote {out}")

    if args.ask:
        picks = model.query(x, min(args.ask, len(x)))
        picks = picks[codes[picks] < 0]
        say("Rows to label next:" if len(picks) else "No new row is left to label")
        for i, number in zip(picks, table.row_numbers[picks], strict=True):
            moved = "" if number == i + 2 else f" (row {i + 2} of the output)"  # after its header
            say(f"  row {number}: {' | '.join(sheet.rows[number][:SHOWN_CELLS])}{moved}")
