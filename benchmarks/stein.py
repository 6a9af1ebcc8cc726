"""The default sampler, plain SVGD, the mixture and boosting. Each cell is the worst over the seeds.

python benchmarks/stein.py known|mixture
python benchmarks/stein.py nuts --table FILE  (a CSV file of numbers, with a 0 or 1 last)
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any
from unittest.mock import patch

from common import header, np, row  # isort: skip

import autograd.numpy as anp

from bssl_kit.boosting import boost_mixture
from bssl_kit.mixture import fit_mixture
from bssl_kit.stein import svgd
from bssl_kit.stein.thinning import Draws
from bssl_ref import Array

SEEDS, N_PARTICLES, N_EXACT, N_ROWS = range(3), 200, 100_000, 400
COLUMNS = "Target", "Default", "Plain SVGD", "SVGD kept", "Boosting's gain, first seed"
EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12])  # Rubin's eight schools (1981)
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18])


def run_default(log_prob: Any, starts: list[Array]) -> tuple[list[Array], int]:
    """The particles from each start, and in how many runs SVGD's adjustment of them was kept."""
    verdicts, agree_with = [], Draws.agree_with

    def recorded(draws: Draws, points: Array) -> bool:
        verdicts.append(agree_with(draws, points))
        return verdicts[-1]

    with patch.object(Draws, "agree_with", recorded):
        runs = [svgd(log_prob, start, rng=seed) for seed, start in enumerate(starts)]
    return runs, sum(verdicts)


def compare(name: str, log_prob: Any, exact: Array) -> None:
    """Mean errors and spreads, in exact standard deviations, by default and with a bandwidth."""
    starts = [np.random.default_rng(s).normal(size=(N_PARTICLES, exact.shape[1])) for s in SEEDS]
    default, n_kept = run_default(log_prob, starts)
    plain = [svgd(log_prob, start, bandwidth="median") for start in starts]
    cells = []
    for runs in default, plain:
        errors = abs(np.mean(runs, axis=1) - exact.mean(axis=0)) / exact.std(axis=0)
        spreads = np.std(runs, axis=1) / exact.std(axis=0)
        cells.append(f"{errors.max():.2g}; {spreads.min():.2g} to {spreads.max():.3g}")
    bounds = boost_mixture(log_prob, fit_mixture(default[0])).bounds
    row(name, *cells, n_kept, f"{bounds[-1] - bounds[0]:.2f}")


def gaussian(d: int, correlation: float, mean: float, scales: Any) -> tuple[Any, Array]:
    lags = abs(np.arange(d)[:, None] - np.arange(d))
    factor = np.linalg.cholesky(correlation**lags).T * scales
    inverse = np.linalg.inv(factor)
    exact = mean + np.random.default_rng(0).normal(size=(N_EXACT, d)) @ factor
    return lambda x: -anp.sum(((x - mean) @ inverse) ** 2, axis=1) / 2, exact


def two_modes(x: Array) -> Array:
    return anp.logaddexp(-((x[:, 0] + 4) ** 2) / 2, np.log(3) - (x[:, 0] - 4) ** 2 / 2)


def known() -> None:
    header(*COLUMNS)
    compare("N(170, 10²), d = 2", *gaussian(2, 0, 170, 10))
    compare("Standard normal, d = 50", *gaussian(50, 0, 0, 1))
    compare("Correlated, scales 1e-4 to 1e4", *gaussian(50, 0.8, 3, np.logspace(-4, 4, 50)))
    compare("Standard normal, d = 250", *gaussian(250, 0, 0, 1))
    rng = np.random.default_rng(0)
    z = rng.normal(size=(N_EXACT, 10))
    exact = z[:, :1] + rng.choice([-4, 4], (N_EXACT, 1), p=[0.25, 0.75])
    compare("Modes at ±4", two_modes, exact)
    exact = np.column_stack([z[:, 0], z[:, 0] ** 2 + z[:, 1] / 2])
    compare("Banana", lambda x: -(x[:, 0] ** 2) / 2 - 2 * (x[:, 1] - x[:, 0] ** 2) ** 2, exact)
    exact = z / np.sqrt(rng.chisquare(5, (N_EXACT, 1)) / 5)
    compare("Student's t(5), d = 10", lambda x: -7.5 * anp.log(5 + anp.sum(x**2, axis=1)), exact)


def eight_schools(xp: Any, x: Array) -> Array:
    """Non-centred: the mean, N(0, 25); the log of the scale, half-Cauchy(5); and eight N(0, 1)."""
    mean, log_scale, z = x[:, :1], x[:, 1:2], x[:, 2:]
    prior = -(mean**2) / 50 + log_scale - xp.logaddexp(np.log(25), 2 * log_scale)
    residuals = (mean + xp.exp(log_scale) * z - EFFECTS) / ERRORS
    return prior[:, 0] - xp.sum(z**2 + residuals**2, axis=1) / 2


def beside_nuts(path: str) -> None:
    import blackjax
    import jax

    jax.config.update("jax_enable_x64", True)
    table = np.random.default_rng(0).permutation(np.loadtxt(path, delimiter=",", skiprows=1))
    x, y = np.column_stack([table[:N_ROWS, :-1], np.ones(N_ROWS)]), table[:N_ROWS, -1]

    def logistic(xp: Any, w: Array) -> Array:
        """Unscaled columns and an intercept, each weight N(0, 100)."""
        logits = w @ x.T
        return logits @ y - xp.sum(xp.logaddexp(0, logits), axis=1) - xp.sum(w**2, axis=1) / 200

    def nuts(log_prob: Any, d: int) -> Array:
        def density(w: Any) -> Any:
            return log_prob(jax.numpy, w[None])[0]

        warm_up = blackjax.window_adaptation(blackjax.nuts, density, is_mass_matrix_diagonal=False)
        (state, tuned), _ = warm_up.run(jax.random.key(0), np.zeros(d), 2000)
        sampler = blackjax.nuts(density, **tuned)
        run = blackjax.util.run_inference_algorithm
        _, (states, _) = run(jax.random.key(1), sampler, N_EXACT // 5, initial_state=state)
        return np.asarray(states.position)

    header(*COLUMNS)
    compare("Eight schools", partial(eight_schools, anp), nuts(eight_schools, 10))
    compare("Logistic regression", partial(logistic, anp), nuts(logistic, x.shape[1]))


def mixture() -> None:
    header("Eight clusters of 30", "Components, by seed", "KL")
    for name, gap in ("10 sd apart", 10), ("100 sd apart", 100), ("rounded", 10), ("far row", 10):
        fits, kls = [], []
        for rng in map(np.random.default_rng, SEEDS):
            noise = rng.normal(size=(N_EXACT, 2))
            exact = gap * np.resize(list(np.ndindex(4, 2)), noise.shape) + noise
            points = exact[:240].round() if name == "rounded" else exact[:240]
            fits.append(fit_mixture(np.r_[points, [[0, -9999]]] if name == "far row" else points))
            entropy = np.log(8) + np.log(2 * np.pi * np.e)
            kls.append(-fits[-1].log_density(exact[240:]).mean() - entropy)
        row(name, [len(fit.weights) for fit in fits], f"{max(kls):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["known", "nuts", "mixture"])
    parser.add_argument("--table", default="data/htru2.csv")
    args = parser.parse_args()
    if args.part == "nuts":
        beside_nuts(args.table)
    else:
        {"known": known, "mixture": mixture}[args.part]()
