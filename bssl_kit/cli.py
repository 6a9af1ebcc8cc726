"""The bssl-ref command."""

import argparse
import io
import re
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path

from bssl_kit import archive
from bssl_kit.oracle import CheckFailed, assert_matches, check_outputs, standard_cases
from bssl_kit.oracle.keys import meaning

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 2}
UNUSABLE, INTERRUPTED = 2, 130


def read_version() -> str:
    """A clone's own version, which may be newer than the installed one, or else the latter."""
    project = Path(__file__).parents[1] / "pyproject.toml"
    text = project.read_text(encoding="utf-8") if project.exists() else ""
    if own := re.search(r'name = "bssl-ref"\nversion = "(.*)"', text):
        return own[1]
    return next((found.version for found in metadata.distributions(name="bssl-ref")), "unknown")


def write_cases(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    cases = standard_cases()
    for name, case in cases.items():
        archive.write(folder / f"{name}.npz", case)
    print(f"wrote {len(cases)} cases to {folder}")


def show(path: Path) -> None:
    for key, a in archive.read(path).items():
        summary = f"= {a}" if a.ndim == 0 else str(a.shape)
        print(f"{key:<34} {summary:<22} {meaning(key)}")


def check(file: Path, results: Path | None) -> int:
    try:
        report = assert_matches(file, results) if results else check_outputs(file)
    except CheckFailed as failure:
        report = failure.report
    print(report)
    return EXIT_CODES[report.verdict]


def classify(args: argparse.Namespace) -> None:
    from bssl_kit.classifier.command import run  # only this command needs the classifier extra

    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the table's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        say_once = cache(run.say)  # the labels are checked for the report, and again by the fit
        warnings.showwarning = lambda message, *_: say_once(f"Warning: {message}")
        run.classify(args)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="bssl-ref",
        description="Check an implementation against the reference, or classify a table.",
    )
    parser.add_argument("--version", action="version", version=f"bssl-ref {read_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("cases", help="write the standard cases").add_argument("dir", type=Path)
    commands.add_parser("show", help="list a file's keys").add_argument("file", type=Path)
    checker = commands.add_parser(
        "check",
        help="check CASE RESULTS, or one file of your own networks' outputs",
        epilog="Exits with 0 for a match, 1 for a difference, and 2 if nothing is settled.",
    )
    checker.add_argument("file", type=Path, help="a case, or your recorded outputs")
    checker.add_argument("results", type=Path, nargs="?", help="your results for the case")
    table = commands.add_parser("classify", help="predict the missing labels of a CSV file")
    table.add_argument("file", type=Path, help="a table with a header, and a few rows labeled")
    table.add_argument("--label", metavar="NAME", help="the column of labels; by default, label")
    table.add_argument("--out", type=Path, metavar="FILE", help="by default, *_predictions.csv")
    table.add_argument("--ask", type=int, default=0, metavar="N", help="list N rows to label next")
    table.add_argument("--ignore", action="append", metavar="COLUMN", help="leave a column out")
    table.add_argument("--encoding", metavar="NAME", help="such as cp1252; by default, a guess")
    args = parser.parse_args(argv)
    try:
        if args.command == "check":
            return check(args.file, args.results)
        if args.command == "cases":
            write_cases(args.dir)
        elif args.command == "classify":
            classify(args)
        else:
            show(args.file)
    except (ValueError, OSError) as error:
        print("bssl-ref:", *str(error).split(), file=sys.stderr)
        return UNUSABLE
    except ImportError as error:
        advice = 'run pip install ".[classifier]" in a clone'
        print(f"bssl-ref: {args.command} needs {error.name}: {advice}", file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt:
        print("bssl-ref: interrupted", file=sys.stderr)
        return INTERRUPTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
