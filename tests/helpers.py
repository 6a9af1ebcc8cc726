from contextlib import contextmanager
from pathlib import Path

import pytest

import bssl_ref as ref
from bssl_kit.oracle import CheckFailed

ROOT = Path(__file__).parents[1]
CASE_NAMES = sorted(path.stem for path in (ROOT / "tests/stored/cases").glob("*.npz"))


def needs(module, extra="peers"):
    reason = f"needs {module}: install the {extra} extra"
    return pytest.importorskip(module, reason=reason, exc_type=ImportError)


@contextmanager
def jax_precision(bits):
    """jax.enable_x64 would do, but our lowest version of JAX lacks it."""
    config = needs("jax").config
    before = config.jax_enable_x64
    config.update("jax_enable_x64", bits == 64)
    try:
        yield
    finally:
        config.update("jax_enable_x64", before)


def report_of(check, *args):
    """The report, whatever the verdict."""
    try:
        return check(*args)
    except CheckFailed as failure:
        return failure.report


def edited(example, old, new):
    """The names in an example file, with one piece of its source replaced."""
    source = (ROOT / example).read_text(encoding="utf-8")
    assert old in source
    scope = {"__name__": "edited"}
    exec(source.replace(old, new), scope)
    return scope


MOONS = ref.two_moons(300, 0)[0]


def fit(x=ref.SIX_X, y=ref.SIX_Y, u=MOONS, **options):
    """A tiny model, trained for a moment."""
    return ref.train(x, y, u, **{"hidden": (8,), "steps": 12} | options)
