"""Check another implementation against the reference. Start at docs/oracle.md."""

from bssl_kit.oracle.check import assert_matches, check_outputs, check_torch
from bssl_kit.oracle.ports.cases import make_case, standard_cases
from bssl_kit.oracle.report import CheckFailed, Report

__all__ = [
    "CheckFailed",
    "Report",
    "assert_matches",
    "check_outputs",
    "check_torch",
    "make_case",
    "standard_cases",
]
