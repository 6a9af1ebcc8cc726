"""Verdicts on code that draws its own noise: are its means right, and is its noise normal?"""

from __future__ import annotations

from statistics import NormalDist

import numpy as np

from bssl_kit.oracle.report import Report, doubt, fail
from bssl_ref import Array, require

FALSE_ALARM = 1e-4  # for each array, however many entries it has
MIN_ESTIMATES = 100


def threshold(n_tests: int, dof: float = np.inf) -> float:
    """Student's two-sided quantile for n_tests at once, by its expansion about the normal's."""
    z = NormalDist().inv_cdf(1 - FALSE_ALARM / (2 * n_tests))
    return z + (z**3 + z) / (4 * dof) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * dof**2)


def check_estimates(report: Report, key: str, draws: Array, exact: Array, error: Array) -> None:
    """draws is (repeats, ...) and should average to exact, whose own standard error is error."""
    require(
        draws.shape[1:] == exact.shape and draws.ndim, f"{key} must be (repeats, *{exact.shape})"
    )
    n = len(draws)
    if not np.isfinite(draws).all():
        return fail(report, key, "holds NaN or infinity, as from log(0) or an overflow.")
    if n < MIN_ESTIMATES:
        return doubt(report, f"{key}: {n} repeats are too few; supply at least {MIN_ESTIMATES}.")
    distinct = len(np.unique(draws.reshape(n, -1), axis=0))
    if distinct < 0.75 * min(n, 10_000):
        report.causes.append("noise_reused")
        return fail(report, key, f"only {distinct} of {n} estimates differ: the noise is reused.")
    centred = draws - draws.mean(axis=0)
    total_error = np.sqrt(draws.var(axis=0, ddof=1) / n + error**2) + 1e-6 * (1 + abs(exact))
    limit = threshold(exact.size, n - 1)
    # Bounds have a long lower tail. This is the first Edgeworth term's allowance for it.
    skew = np.abs(np.mean(centred**3, axis=0)) / n**2 / total_error**3
    allowed = (limit + skew * (2 * limit**2 + 1) / 6) * total_error
    bias = draws.mean(axis=0) - exact
    at = np.unravel_index(np.argmax(abs(bias) / allowed), exact.shape)
    visible = np.max(allowed + 2 * total_error)
    text = (
        f"mean {draws.mean(axis=0)[at]:.6g} against {exact[at]:.6g}"
        f"{f' at {list(map(int, at))}' if at else ''}, {abs(bias / total_error)[at]:.1f} standard"
        f" errors apart (limit {(allowed / total_error)[at]:.1f}; nominal false-alarm rate"
        f" {FALSE_ALARM:g}). The smallest bias sure to be seen is {visible:.2g}."
    )
    if abs(bias[at]) > allowed[at]:
        fail(report, key, f"{text} A term is wrong, or the noise is rescaled: supply draws of z.")
    elif visible > 0.25 * np.abs(exact).max():
        doubt(report, f"{key}: {text} That is too large to settle anything; supply more repeats.")
    else:
        report.lines.append(f"{key}: {text}")


def noise_fault(noise: Array, axes: list[int]) -> tuple[str, str] | None:
    """Why this is not independent standard normal noise, if it is not. NaN means unknown."""
    for axis in axes:
        steps = np.abs(np.diff(noise, axis=axis))
        steps = steps[np.isfinite(steps)]
        if steps.size >= 4 and np.mean(steps < 1e-3) > 0.75 and np.nanstd(noise) > 0.05:
            return (
                "noise_reused",
                f"the noise is reused along the axis of length {noise.shape[axis]}",
            )
    values = np.sort(noise[np.isfinite(noise)])
    n, limit = len(values), threshold(3)
    if n < 4:
        return None
    summary = f"(draw - mean) / std has mean {values.mean():.3g} and spread {values.std():.3g}"
    # Wilson and Hilferty: the cube root of a chi-squared variable is nearly normal.
    spread_z = (np.cbrt(np.mean(values**2)) - 1 + 2 / (9 * n)) / np.sqrt(2 / (9 * n))
    grid = np.linspace(-3, 3, 61)
    gap = np.abs(np.searchsorted(values, grid) / n - [NormalDist().cdf(g) for g in grid]).max()
    if abs(values.mean()) * np.sqrt(n) > limit * max(values.std(), 1):
        return "noise_not_normal", f"{summary}; the noise may be uniform, or the mean left out"
    if abs(spread_z) > limit:
        return "noise_rescaled", f"{summary}; the noise is rescaled, or std and variance confused"
    if gap > np.sqrt(np.log(6 / FALSE_ALARM) / (2 * n)):  # the Dvoretzky-Kiefer-Wolfowitz bound
        return "noise_not_normal", f"{summary}, but is not normal in shape"
    return None


def check_draws(
    report: Report,
    key: str,
    draws: Array,
    mean: Array,
    log_var: Array,
    class_axis: int | None = None,
) -> None:
    """draws should be independent draws from N(mean, exp(log_var))."""
    if not np.isfinite(draws).all():
        return fail(report, key, "holds NaN or infinity.")
    std = np.exp(log_var / 2)
    noise = np.where(std > 1e-4 * np.abs(mean), (draws - mean) / std, np.nan)  # or it is rounding
    if class_axis is not None:  # one draw shared by the classes is sound, and lowers the variance
        first = noise.take([0], axis=class_axis)
        noise = first if not np.any(np.abs(noise - first) > 1e-2) else noise
    if fault := noise_fault(noise, list(range(noise.ndim))):
        report.causes.append(fault[0])
        fail(report, key, f"not a draw from its Gaussian ({fault[0]}): {fault[1]}.")
        if report.first_difference == key:
            report.lines.insert(0, report.lines.pop())
        return
    n = np.isfinite(noise).sum()
    seen = (threshold(3) + 2) / np.sqrt(2 * max(n, 1))
    report.lines.append(f"{key}: {n} draws look normal; a scale error of {seen:.0%} would show.")
