"""assert_matches: judge a user's results for a case."""

import numpy as np

from bssl_kit.archive import Arrays, under
from bssl_kit.oracle import evaluate
from bssl_kit.oracle.differences import precision_of
from bssl_kit.oracle.keys import ROWS, require_known
from bssl_kit.oracle.ports.compare import compare
from bssl_kit.oracle.report import Report, some
from bssl_kit.oracle.statistics import check_draws, check_estimates
from bssl_ref import Array, require


def gaussians(case: Arrays) -> dict[str, tuple[str, str]]:
    """The keys for a user's own draws, and each one's mean and log-variance."""
    pairs = {
        f"estimate/{rows}/z": (f"value/{rows}/q_z_mean", f"value/{rows}/q_z_log_var")
        for rows in ROWS
        if f"value/{rows}/z" in case
    }
    for layer in under("param/p_y_log_var", case):
        pairs[f"estimate/p_y/{layer}"] = f"param/p_y/{layer}", f"param/p_y_log_var/{layer}"
    return pairs


def is_same_input(theirs: Array, ours: Array) -> bool:
    if theirs.shape != ours.shape:
        return False
    if ours.dtype.kind == "f" and theirs.dtype.kind != "U":
        return np.allclose(theirs, ours)
    return bool(np.all(theirs == ours))


def in_order_of_computation(case: Arrays) -> Arrays:
    """The case's own values and gradients."""
    try:
        return {key: case[key] for key in evaluate.evaluate(case)}
    except (KeyError, IndexError, TypeError) as error:
        raise ValueError(f"the case is incomplete or damaged: {error}") from None


@np.errstate(all="ignore")
def judge_results(case: Arrays, results: Arrays) -> Report:
    computed = [key for key in case if key.startswith(evaluate.COMPUTED)]
    require("model" in case and computed, "the first file is not a case: give CASE, then RESULTS")
    means = {f"estimate/{name}": name for name in under("exact", case)}
    require_known(results, [*case, *means, *gaussians(case)])
    for key in sorted(results.keys() & case.keys() - set(computed)):
        is_same = is_same_input(results[key], case[key])
        require(is_same, f"{key} differs from the case's: these results are for another case")
    got = {key: a for key, a in results.items() if key in computed}
    drawn = {key: a for key, a in results.items() if key.startswith("estimate/")}
    require(got or drawn, "the results hold no value/, output/, grad/ or estimate/ key to check")
    precision, report = precision_of(got | drawn), Report()
    if got:
        report = compare(case, got, in_order_of_computation(case), precision)
    for key, (mean, log_var) in gaussians(case).items():
        if key in drawn:
            shape = case[mean].shape
            require(drawn[key].shape[1:] == shape, f"{key} must be (repeats, *{shape})")
            gaussian, of_weights = (case[mean], case[log_var]), key.startswith("estimate/p_y/")
            check_draws(report, key, drawn[key], *gaussian, of_weights=of_weights)
    for key, name in means.items():
        if key in drawn:
            exact = case[f"exact/{name}"], case[f"exact_error/{name}"]
            check_estimates(report, key, drawn[key].astype(float), *exact)
    if missing := [key for key in computed if key not in got]:
        report.lines.append(f"Not supplied, so not compared: {some(missing)}.")
    return report
