"""Read a table, train on it, report, and write the predictions."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

from bssl_kit.archive import replacing
from bssl_kit.classifier import BSSLClassifier, labels
from bssl_kit.classifier.acquisition import first_rows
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


def read_classes(typed: Array, is_asking: bool) -> tuple[Array, Array]:
    """As encode_labels, but a user who asks for rows to label may have one class, or none."""
    names = list(map(labels.fold, typed))
    classes = set(names) - labels.find_markers(names)
    require(classes or is_asking, "there is no labeled row; --ask 10 lists ten to start with")
    may_hide_a_class = classes and "" in names and labels.MINUS_ONE & set(names)
    if len(classes) > 1 or may_hide_a_class or not is_asking:
        return labels.encode_labels(typed, len(typed))
    has_label = np.array([name in classes for name in names])
    return typed[has_label][:1], np.where(has_label, 0, -1)


def report_input(sheet: Sheet, table: Table, classes: Array, codes: Array) -> None:
    names = first_few([sheet.header[j].strip() for j in table.features])
    say(f"Read {len(codes):,} rows, of which {np.sum(codes >= 0):,} have a label")
    say(f"{len(table.features):,} features: {names}")
    for note in [*sheet.notes, *table.notes]:
        say(note)
    for k, name in enumerate(classes):
        rows = table.row_numbers[codes == k]
        doubt = f", only in row {rows[0]}: is it mistyped?" if len(rows) == 1 else ""
        say(f"Labels of {name!r}: {len(rows):,}{doubt}")


def predict(sheet: Sheet, table: Table, x: Array, y: Array, out: Path) -> BSSLClassifier:
    """Train, write the output, and say how far to trust it."""
    if out.is_file():  # find out now, and not after training, if a spreadsheet has locked it
        out.open("ab").close()
    with replacing(out) as file:
        model = BSSLClassifier(verbose=True, random_state=0).fit(x, y)
        probs = model.predict_proba(x)
        confidence, predicted = probs.max(axis=1), model.classes_[probs.argmax(axis=1)]
        scores = np.column_stack([confidence, model.novelty(x)])
        file.write(output.with_results(sheet, table, predicted, scores))
        if output.may_hold_other_labels(out, sheet):
            say(f"Kept {out} as {output.keep_copy(out)}: it has labeled rows that the input lacks")
    suspects = table.row_numbers[model.diagnose().suspects].tolist()
    for line in str(replace(model.diagnose(), suspects=suspects)).splitlines():
        say(line)
    n_unsure = np.sum(confidence < UNSURE)
    say(f"Mean confidence: {confidence.mean():.0%}, with {n_unsure:,} rows below {UNSURE:.0%}")
    say(f"Wrote {out}")
    return model


def list_rows(sheet: Sheet, table: Table, picks: Array, has_output: bool) -> None:
    say("Rows to label next:" if len(picks) else "No new row is left to label")
    for number, in_output in zip(table.row_numbers[picks], picks + 2, strict=True):  # 1 is a header
        moved = f" (row {in_output} of the output)" if has_output and number != in_output else ""
        say(f"  row {number}: {' | '.join(sheet.rows[number][:SHOWN_CELLS])}{moved}")


def classify(args: Namespace) -> None:
    require(args.ask >= 0, f"--ask must be 0 or more, not {args.ask}")
    out = args.out or args.file.parent / f"{args.file.stem}_predictions{args.file.suffix}"
    is_input = out.exists() and out.samefile(args.file)
    require(not is_input, f"--out {out} is the input; name another")
    try:
        sheet = output.without_results(read_sheet(args.file, args.label or "label", args.encoding))
        if args.ask and not args.label:
            sheet = sheet.with_label_column()
        table = read_table(sheet, args.ignore or [])
        classes, codes = read_classes(table.labels, is_asking=args.ask > 0)
    except ValueError as error:
        raise ValueError(f"{args.file}: {error}") from None
    report_input(sheet, table, classes, codes)

    # Sorted by their contents, so that the order of the file's columns changes nothing.
    x = np.column_stack(sorted(table.features.values(), key=lambda cells: str(cells.tolist())))
    n_asked = min(args.ask, len(x))
    if len(classes) < 2:
        say("Nothing is predicted or written until two classes have labels")
        picks = first_rows(x, n_asked, np.flatnonzero(codes >= 0))
        list_rows(sheet, table, picks, has_output=False)
        return
    model = predict(sheet, table, x, np.where(codes < 0, "", table.labels), out)
    if n_asked:
        picks = model.query(x, n_asked)
        list_rows(sheet, table, picks[codes[picks] < 0], has_output=True)
