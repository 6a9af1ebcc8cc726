"""A check's verdict."""

from __future__ import annotations

from dataclasses import dataclass, field

from bssl_kit.archive import Arrays


@dataclass
class Report:
    """What a check found. Printing it gives the text that `bssl-ref check` prints."""

    verdict: str = "pass"  # "pass", "fail" or "inconclusive"
    first_difference: str | None = None  # the key of the first value that differs
    causes: list[str] = field(default_factory=list)  # names from docs/mistakes.md
    gradients: Arrays = field(default_factory=dict, repr=False)  # from check_outputs
    lines: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([self.verdict.upper(), *self.lines])


def fail(report: Report, key: str, text: str) -> None:
    report.verdict, report.first_difference = "fail", report.first_difference or key
    report.lines.append(f"{key}: {text}")


def doubt(report: Report, text: str) -> None:
    report.verdict = "fail" if report.verdict == "fail" else "inconclusive"
    report.lines.append(text)


class CheckFailed(AssertionError):
    """The verdict was not "pass". `report` holds the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
