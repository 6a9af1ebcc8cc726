import os
from pathlib import Path

import pytest

from bssl_kit import archive

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="session")
def cases():
    """The stored copy of the standard cases, which test_cases.py ties to today's code."""
    return {path.stem: archive.read(path) for path in sorted((STORED / "cases").glob("*.npz"))}


def pytest_sessionfinish(session):
    """With BSSL_NO_SKIPS set, as in CI, a skipped test fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("BSSL_NO_SKIPS") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
