"""Verdicts on code that draws its own noise: are its means right, and is its noise normal?"""

from statistics import NormalDist

import numpy as np

from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.record import Record
from bssl_kit.oracle.report import Report, blame, doubt, fail
from bssl_ref import Array, gaussian_log_density, require

FALSE_ALARM = 1e-4  # for each array, however many entries it has
SURE = 2  # standard errors past a limit, at which an error shows 98 times in 100
MOSTLY = 0.75
MIN_ESTIMATES, MAX_DISTINCT_NEEDED = 100, 10_000  # float32 has only so many values near a mean
ESTIMATE_ROUNDING = 1e-6
MAX_VISIBLE_BIAS = 0.25  # of the largest exact value

MIN_VALUES, MIN_DRAWS = 4, 20
N_NOISE_TESTS = 3  # of its mean, its spread and its shape
SEPARATION = 3  # nats by which right draws must be likelier than each wrong scale
# By chance, a wrong scale is likelier than the right one by this many nats about FALSE_ALARM of
# the time, at worst: where the ratio is normal with a mean of 7 and so a variance of 14.
CONVICTION = 7
SAME_NOISE, SAME_NOISE_IN_CLASSES, NEARLY_NO_NOISE = 1e-3, 1e-2, 0.05
ROUNDED_AWAY = 1e-4  # noise scaled by less than this share of the mean cannot be recovered
NEARLY_ZERO = 1e-6


def threshold(n_tests: int, dof: float = np.inf) -> float:
    """Student's two-sided quantile for n_tests at once, by its expansion about the normal's."""
    z = NormalDist().inv_cdf(1 - FALSE_ALARM / (2 * n_tests))
    return z + (z**3 + z) / (4 * dof) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * dof**2)


def check_estimates(report: Report, key: str, estimates: Array, exact: Array, error: Array) -> None:
    """estimates is (repeats, ...) and should average to exact, whose standard error is error."""
    has_shape = estimates.ndim > 0 and estimates.shape[1:] == exact.shape
    require(has_shape, f"{key} must be (repeats, *{exact.shape})")
    n = len(estimates)
    if not np.isfinite(estimates).all():
        return fail(report, key, "holds NaN or infinity, as from log(0) or an overflow.")
    if n < MIN_ESTIMATES:
        return doubt(report, f"{key}: {n} repeats are too few; supply at least {MIN_ESTIMATES}.")
    distinct = len(np.unique(estimates.reshape(n, -1), axis=0))
    if distinct < MOSTLY * min(n, MAX_DISTINCT_NEEDED):
        return fail(report, key, f"only {distinct} of {n} estimates differ.", "noise_reused")

    mean = estimates.mean(axis=0)
    total_error = np.sqrt(estimates.var(axis=0, ddof=1) / n + error**2)
    total_error += ESTIMATE_ROUNDING * (1 + abs(exact))
    limit = threshold(exact.size, n - 1)
    # Bounds have a long lower tail. This is the first Edgeworth term's allowance for it.
    skew = np.abs(np.mean((estimates - mean) ** 3, axis=0)) / n**2 / total_error**3
    allowed = (limit + skew * (2 * limit**2 + 1) / 6) * total_error
    if not np.isfinite(allowed).all():
        return doubt(report, f"{key}: some estimates are so wild that their mean settles nothing.")

    bias = mean - exact
    at = np.unravel_index(np.argmax(abs(bias) / allowed), exact.shape)
    where = f" at {list(map(int, at))}" if at else ""
    visible = np.max(allowed + SURE * total_error)
    text = (
        f"mean {mean[at]:.6g} against {exact[at]:.6g}{where}, {abs(bias / total_error)[at]:.1f}"
        f" standard errors apart (limit {(allowed / total_error)[at]:.1f}; nominal false-alarm rate"
        f" {FALSE_ALARM:g}). The smallest bias sure to be seen is {visible:.2g}."
    )
    if abs(bias[at]) > allowed[at]:
        fail(report, key, f"{text} A term is wrong, or the noise is rescaled. Draws of z tell.")
    elif visible > MAX_VISIBLE_BIAS * np.abs(exact).max():
        doubt(report, f"{key}: {text} That is too large to settle anything; supply more repeats.")
    else:
        report.lines.append(f"{key}: {text}")
    return None


def is_shared(noise: Array, axis: int) -> bool:
    steps = np.abs(np.diff(noise, axis=axis))
    steps = steps[np.isfinite(steps)]
    if steps.size < MIN_VALUES or np.nanstd(noise) < NEARLY_NO_NOISE:
        return False
    return bool(np.mean(steps < SAME_NOISE) > MOSTLY)


def noise_fault(noise: Array) -> tuple[str, str] | None:
    """Why this is not independent standard normal noise, if it is not. NaN means unknown."""
    for axis, length in enumerate(noise.shape):
        if is_shared(noise, axis):
            return "noise_reused", f"the noise is reused along the axis of length {length}"
    values = np.sort(noise[np.isfinite(noise)])
    n, limit = len(values), threshold(N_NOISE_TESTS)
    if n < MIN_VALUES:
        return None
    summary = f"(draw - mean) / std has mean {values.mean():.3g} and spread {values.std():.3g}"
    if abs(values.mean()) * np.sqrt(n) > limit * max(values.std(), 1):
        return "noise_not_normal", f"{summary}; the noise may be uniform, or the mean left out"
    # Wilson and Hilferty: the cube root of a chi-squared variable is nearly normal.
    variance_of_root = 2 / (9 * n)
    root = np.cbrt(np.mean(values**2))
    if abs(root - 1 + variance_of_root) > limit * np.sqrt(variance_of_root):
        return "noise_rescaled", f"{summary}; it is rescaled, or std and variance are confused"
    grid = np.linspace(-3, 3, 61)
    gap = np.abs(np.searchsorted(values, grid) / n - [NormalDist().cdf(g) for g in grid]).max()
    # Dvoretzky, Kiefer and Wolfowitz's bound on the gap between the two distribution functions.
    if gap > np.sqrt(np.log(2 * N_NOISE_TESTS / FALSE_ALARM) / (2 * n)):
        return "noise_not_normal", f"{summary}, but is not normal in shape"
    return None


def once_for_all_classes(noise: Array, tolerance: float) -> Array:
    """(L, K, B, Z) noise, with NaN where a class shares an earlier one's, which is sound."""
    noise = noise.copy()
    for k in range(noise.shape[1] - 1, 0, -1):
        differs = np.any(np.abs(noise[:, :k] - noise[:, k : k + 1]) > tolerance, axis=-1)
        noise[:, k][~differs.all(axis=1)] = np.nan
    return noise


def evidence_against(mistake: Mistake, offsets: Array, log_var: Array) -> float:
    """The log-likelihood ratio, in nats, of right draws to draws with that mistake."""
    wrong_std = np.abs(mistake.replacement(0.0, log_var, 1.0)) + np.finfo(float).tiny ** 0.25
    right = gaussian_log_density(offsets, 0.0, log_var)
    return float(right - gaussian_log_density(offsets, 0.0, 2 * np.log(wrong_std)))


def check_draws(
    report: Report,
    key: str,
    values: Array,
    mean: Array,
    log_var: Array,
    *,
    of_weights: bool = False,
    must_separate: bool = True,
) -> None:
    """values should be independent draws from N(mean, exp(log_var)).

    must_separate is False where something else has shown that the noise is scaled rightly.
    """
    if not np.isfinite(values).all():
        return fail(report, key, "holds NaN or infinity.")
    std = np.exp(log_var / 2)
    noise = np.where(std > ROUNDED_AWAY * np.abs(mean), (values - mean) / std, np.nan)
    noise = once_for_all_classes(noise, SAME_NOISE_IN_CLASSES) if noise.ndim == 4 else noise
    log_var, is_known = np.broadcast_to(log_var, values.shape), np.isfinite(noise)
    n, offsets = is_known.sum(), (noise * np.exp(log_var / 2))[is_known]

    suspects = [draws.IN_WEIGHTS[m] if of_weights else m for m in draws.WRONG_SCALES]
    evidence = {m: evidence_against(m, offsets, log_var[is_known]) for m in suspects}
    likeliest = min(evidence, key=evidence.__getitem__)
    fault = noise_fault(noise)
    causes = [fault[0]] if fault else []
    if evidence[likeliest] < -CONVICTION and "noise_reused" not in causes:
        wrong_std = np.abs(likeliest.replacement(0.0, log_var[is_known], 1.0))
        is_exact = not offsets.any()
        if is_exact or (wrong_std.all() and not noise_fault(offsets / wrong_std)):
            causes.append(likeliest.name)
        nats = -evidence[likeliest]
        fault = fault or (likeliest.name, f"another scale is likelier, by {nats:.3g} nats")

    if fault:
        fail(report, key, f"not a draw from its Gaussian: {fault[1]}.")
        for mistake in causes or ["noise_rescaled"]:
            blame(report, mistake)
    elif must_separate and n < MIN_DRAWS:
        doubt(report, f"{key}: {n} draws are too few to test; supply at least {MIN_DRAWS}.")
    elif must_separate and evidence[likeliest] < SEPARATION:
        text = f"{key}: these draws cannot rule out that {likeliest.symptom} ({likeliest.name})."
        doubt(report, f"{text} More rows, scales further from 1, or gradients would tell.")
    else:
        visible = (threshold(N_NOISE_TESTS) + SURE) / np.sqrt(2 * max(n, 1))
        report.lines.append(f"{key}: {n} draws look normal; {visible:.0%} more spread would show.")
    return None


def warn_of_positive_log_variances(report: Report, record: Record) -> None:
    for rows, batch in record.bounds.items():
        log_var = batch.outputs["q_z_log_var"]
        if log_var.min() > -NEARLY_ZERO and log_var.max() > NEARLY_ZERO:
            report.lines.append(
                f"Warning: no {rows} log-variance is negative. Is a softplus or ReLU on it"
                " (softplus_on_log_var)? The bound is still true, but q(z) cannot narrow."
            )
