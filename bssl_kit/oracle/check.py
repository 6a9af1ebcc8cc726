"""The two checks: results against a case, and losses against a user's own network outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bssl_kit.archive import Arrays, StrPath, as_arrays, under
from bssl_kit.oracle import evaluate, outputs
from bssl_kit.oracle.compare import compare, precision_of, some
from bssl_kit.oracle.keys import require_known
from bssl_kit.oracle.own_networks import judge_outputs
from bssl_kit.oracle.patching import patched
from bssl_kit.oracle.report import CheckFailed, Report
from bssl_kit.oracle.statistics import check_draws, check_estimates
from bssl_ref import require

Source = StrPath | Mapping[str, Any]


def gaussians(case: Arrays) -> dict[str, tuple[str, str]]:
    """The keys for a user's own draws, and each one's mean and log-variance."""
    pairs = {
        f"estimate/{rows}/z": (f"value/{rows}/q_z_mean", f"value/{rows}/q_z_log_var")
        for rows in outputs.ROWS
        if f"value/{rows}/z" in case
    }
    for layer in under("param/p_y_log_var", case):
        pairs[f"estimate/p_y/{layer}"] = f"param/p_y/{layer}", f"param/p_y_log_var/{layer}"
    return pairs


@np.errstate(all="ignore")
def judge_results(case: Arrays, results: Arrays) -> Report:
    expected = {key: a for key, a in case.items() if key.startswith(evaluate.COMPUTED)}
    require("model" in case and expected, "the first file is not a case: give CASE, then RESULTS")
    means = {f"estimate/{name}": name for name in under("exact", case)}
    require_known(results, [*case, *means, *gaussians(case)])
    for key in sorted(results.keys() & case.keys() - expected.keys()):
        a, b = results[key], case[key]
        same = a.shape == b.shape and (np.all(a == b) or b.dtype.kind == "f" and np.allclose(a, b))
        require(same, f"{key} differs from the case's: these results are for another case")
    got = {key: a for key, a in results.items() if key in expected}
    drawn = {key: a for key, a in results.items() if key.startswith("estimate/")}
    require(got or drawn, "the results hold no value/, output/, grad/ or estimate/ key to check")
    precision, report = precision_of(got | drawn), Report()

    if got:
        try:
            in_order = {key: expected[key] for key in evaluate.evaluate(case)}
        except (KeyError, IndexError, TypeError) as error:
            raise ValueError(f"the case is incomplete or damaged: {error}") from None
        compare(
            report, got, in_order, lambda p, k: patched(evaluate, p).evaluate(case, k), precision
        )
    for key, (mean, log_var) in gaussians(case).items():
        if key in drawn:
            shape = case[mean].shape
            require(drawn[key].shape[1:] == shape, f"{key} must be (repeats, *{shape})")
            class_axis = 1 if len(shape) == 3 else None
            check_draws(report, key, drawn[key], case[mean], case[log_var], class_axis)
    for key, name in means.items():
        if key in drawn:
            exact = case[f"exact/{name}"], case[f"exact_error/{name}"]
            check_estimates(report, key, drawn[key].astype(float), *exact)
    if missing := [key for key in expected if key not in got]:
        report.lines.append(f"Not supplied, so not compared: {some(missing)}.")
    return report


def passed(report: Report) -> Report:
    if report.verdict != "pass":
        raise CheckFailed(report)
    return report


def assert_matches(case: Source, results: Source) -> Report:
    """Compare results with a case; each is a path, or a mapping of NumPy, JAX or PyTorch arrays.

    Returns the report of a pass. Otherwise it raises CheckFailed, an AssertionError, or
    ValueError if the input cannot be used.
    """
    return passed(judge_results(as_arrays(case), as_arrays(results)))


def check_outputs(recorded: Source) -> Report:
    """Check losses against the network outputs they were computed from, as assert_matches does."""
    return passed(judge_outputs(as_arrays(recorded)))
