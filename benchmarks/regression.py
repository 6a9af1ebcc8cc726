"""Continuous y, on two problems whose true densities are known and on real tables.

python benchmarks/regression.py toys|outside|few|diabetes [--seeds N]
python benchmarks/regression.py tables --data DIR [--seeds N]
python benchmarks/regression.py picture
"""

from __future__ import annotations

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import header, mean_and_error, np, row  # isort: skip

import autograd.numpy as anp
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.demos.style import BLUE, GREEN, GREY, ORANGE, large_type, slide
from bssl_kit.regression import bounds, log_predictive, sample_predictive, train_regression
from bssl_kit.regression.prediction import Regression
from bssl_kit.regression.training import steps_to_check
from bssl_ref import Array, Params

N_LABELS, N_UNLABELED, N_TEST = 1000, 3000, 1000
HOLDOUT, STEPS = 0.15, 1500  # train_regression's, for the baseline
FEW_STEPS = 400  # with few labels, the held-out rows choose an early step
SLICE_AT = -1.0  # the x at which the picture shows the density


def alone(model: Regression) -> Regression:
    """Eq. 20, without the linear model."""
    return replace(model, linear_weight=0.0)


# ---- Known densities, after the bimodal and heteroskedastic examples of Depeweg et al. (2016) ----


def normal_log_density(y: Array, mean: Array, std: Array | float) -> Array:
    return ref.gaussian_log_density(((y - mean) / std)[:, None], 0.0, 0.0) - np.log(std)


def two_branches_log_density(x: Array, y: Array) -> Array:
    on_sine = normal_log_density(y, 10 * np.sin(x), 1.0)
    on_cosine = normal_log_density(y, 10 * np.cos(x), 1.0)
    return np.logaddexp(on_sine, on_cosine) - np.log(2)


def two_branches(x: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """y, which is 10 sin x or 10 cos x plus noise, and its true log p(y|x)."""
    n = len(x)
    y = 10 * np.where(rng.random(n) < 0.5, np.sin(x), np.cos(x)) + rng.standard_normal(n)
    return y, two_branches_log_density(x, y)


def varying_noise(x: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The same, where y is 7 sin x plus noise whose size depends on x."""
    mean, std = 7 * np.sin(x), 3 * np.abs(np.cos(x / 2))
    y = rng.normal(mean, std)
    return y, normal_log_density(y, mean, std)


PROBLEMS = {"Two branches": (two_branches, 2), "Varying noise": (varying_noise, 4)}  # and |x|'s end


def draw(problem: str, n: int, rng: np.random.Generator, outside: bool = False) -> Any:
    """x, (n, 1), y, and the true log p(y|x). Outside, |x| is 1 to 2 times its end in training."""
    draw_y, end = PROBLEMS[problem]
    x = rng.uniform(-end, end, n)
    if outside:
        x += end * np.sign(x)
    return x[:, None], *draw_y(x, rng)


def draw_data(problem: str, n_labeled: int, seed: int) -> tuple[Any, Array, Any]:
    """The labeled rows, the unlabeled ones, and the test rows with their true log-densities."""
    rng = np.random.default_rng([seed, 8])
    test = draw(problem, N_TEST, rng)
    x_unlabeled, _, _ = draw(problem, N_UNLABELED, rng)
    x, y, _ = draw(problem, n_labeled, rng)
    return (x, y), x_unlabeled, test


def gaussian_network(x: Array, y: Array, x_test: Array, y_test: Array, seed: int) -> Array:
    """Test log-densities under one Gaussian from a network, sized and stopped as ours are."""
    shift, scale = ref.standardization(x)
    rng = np.random.default_rng(seed)
    held_out, kept = np.split(rng.permutation(len(x)), [math.ceil(HOLDOUT * len(x))])

    def log_density(params: Params, rows: Array, targets: Array) -> Array:
        mean, log_var = bounds.y_gaussian(ref.mlp(params["net"], (rows - shift) / scale))
        scaled = (targets[:, None] - y.mean()) / y.std()
        return ref.gaussian_log_density(scaled, mean, log_var) - np.log(y.std())

    def loss(params: Params, step: int) -> Any:
        batch = rng.permutation(kept)[:200]
        return -anp.mean(log_density(params, x[batch], y[batch]))

    start = {"net": ref.init_mlp([x.shape[1], 64, 64, 2], rng)}
    run = ref.minimize(loss, start, steps=STEPS, learning_rate=0.01)
    checked = steps_to_check(STEPS)
    candidates = [params for params, adam, _ in run if adam.step in checked]
    best = max(candidates, key=lambda params: log_density(params, x[held_out], y[held_out]).sum())
    return log_density(best, x_test, y_test)


def q_y_log_density(model: Regression, x: Array, y: Array) -> Array:
    """log q(y|x), in y's own units."""
    q_y = bounds.guess_y(model.params, (x - model.shift) / model.scale)
    scaled = (y - model.y_shift) / model.y_scale
    return q_y.log_density(scaled[None, :, None])[0] - np.log(model.y_scale)


def report(
    problem: str, title: str, seeds: int, n_labeled: int, unlabeled: bool = False, **options: Any
) -> Array:
    """Print a row of nats below the true density, and return each seed's for Eq. 20."""
    gaps, q_y_gaps = [], []
    for seed in range(seeds):
        (x_l, y_l), x_u, (x, y, true) = draw_data(problem, n_labeled, seed)
        model = train_regression(x_l, y_l, x_u if unlabeled else None, rng=seed, **options)
        gaps.append(np.mean(true - log_predictive(alone(model), x, y)))
        q_y_gaps.append(np.mean(true - q_y_log_density(model, x, y)))
    row(problem, title, mean_and_error(gaps, 2), mean_and_error(q_y_gaps, 2))
    return np.array(gaps)


def toys(seeds: int) -> None:
    header("Problem", "Model", "Eq. 20 alone", "q(y\\|x) alone")
    for problem in PROBLEMS:
        gaps = []
        for seed in range(seeds):
            (x_labeled, y_labeled), _, (x, y, true) = draw_data(problem, N_LABELS, seed)
            gaps.append(np.mean(true - gaussian_network(x_labeled, y_labeled, x, y, seed)))
        row(problem, "A Gaussian network", mean_and_error(gaps, 2), "")
        report(problem, "Labels alone", seeds, N_LABELS)
        report(problem, "With unlabeled rows", seeds, N_LABELS, unlabeled=True)
        report(problem, "Figure 1(c)", seeds, N_LABELS, generative=False)
        report(problem, "A posterior over W_y", seeds, N_LABELS, bayesian=True)


def few(seeds: int) -> None:
    header("Problem", "Model", "Eq. 20 alone", "q(y\\|x) alone")
    for problem in PROBLEMS:
        without = report(problem, "30 labels alone", seeds, 30, steps=FEW_STEPS)
        helped = report(problem, "With unlabeled rows", seeds, 30, unlabeled=True, steps=FEW_STEPS)
        row(problem, "Their gain, seed by seed", mean_and_error(without - helped, 2), "")


def outside(seeds: int) -> None:
    """Nats below the true density, within the training range and beyond it."""
    header("Problem", "bayesian", "Inside", "Eq. 20 alone", "Outside", "Eq. 20 alone")
    for problem in PROBLEMS:
        for bayesian in False, True:
            gaps = []
            for seed in range(seeds):
                labeled, _, within = draw_data(problem, N_LABELS, seed)
                beyond = draw(problem, N_TEST, np.random.default_rng([seed, 9]), outside=True)
                model = train_regression(*labeled, bayesian=bayesian, rng=seed)
                gaps.append(
                    [
                        np.mean(true - log_predictive(predictor, x, y))
                        for x, y, true in (within, beyond)
                        for predictor in (model, alone(model))
                    ]
                )
            row(problem, bayesian, *(mean_and_error(gap, 3) for gap in np.transpose(gaps)))


def draw_branches(seed: int) -> Figure:
    rng = np.random.default_rng(seed)
    x, y, _ = draw("Two branches", N_LABELS, rng)
    model = alone(train_regression(x, y, rng=rng))
    (drawn,) = sample_predictive(model, x, 1, rng)
    grid = np.linspace(-14, 14, 281)
    at = np.full(len(grid), SLICE_AT)
    predicted = np.exp(log_predictive(model, at[:, None], grid, chains=1024))

    with large_type():
        figure = slide("p(y|z,x) is one Gaussian, and z chooses the branch", height=5)
        data, draws, density = figure.subplots(1, 3, sharey=True)
        data.scatter(x[:, 0], y, s=10, c=BLUE, lw=0)
        data.set(title=f"{N_LABELS:,} labeled rows", xlabel="x", ylabel="y")
        draws.scatter(x[:, 0], drawn, s=10, c=ORANGE, lw=0)
        draws.axvline(SLICE_AT, c=GREEN, ls=":")
        draws.set(title="The model's draws", xlabel="x")
        true = np.exp(two_branches_log_density(at, grid))
        density.fill_betweenx(grid, true, color=GREY, label="true")
        density.plot(predicted, grid, c=GREEN, label="Eq. 20")
        density.set(title=f"p(y|x) at x = {SLICE_AT:g}", xlabel="density")
        density.legend(loc="center right")
    return figure


# ---- Real tables ----

TARGETS = {  # the column that serves as y
    "adult": "x12",
    "german_credit": "x4",
    "mammography": "x1",
    "penguins": "body_mass_g",
    "sonar": "x0",
}
N_TABLE_LABELS, MAX_TABLE_TEST, N_DRAWS = 50, 500, 200


def bayesian_ridge(model: Regression, x: Array, y: Array, x_test: Array) -> tuple[Array, Array]:
    """scikit-learn's predictive mean and standard deviation, on columns scaled as model's are."""
    from sklearn.linear_model import BayesianRidge

    ridge = BayesianRidge().fit((x - model.shift) / model.scale, y)
    return ridge.predict((x_test - model.shift) / model.scale, return_std=True)


def coverage(draws: Array, y: Array) -> float:
    """The percentage of y that lies within the central 90% of its draws."""
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return 100 * np.mean((low <= y) & (y <= high))


def tables(folder: Path, seeds: int) -> None:
    """Nats a row above BayesianRidge. A third of the rows are tested, and the rest unlabeled."""
    import pandas as pd

    header("Table", "Nats", "Covered", "Eq. 20 alone: nats", "Covered", "Linear weight")
    for name, target in TARGETS.items():
        table = pd.read_csv(folder / "tables" / f"{name}.csv").dropna()
        y = table.pop(target).to_numpy(float)
        x = pd.get_dummies(table).to_numpy(float)
        runs = []
        for seed in range(seeds):
            order = np.random.default_rng([seed, 8]).permutation(len(x))
            n_test = min(len(x) // 3, MAX_TABLE_TEST)
            test, labeled, unlabeled = np.split(order, [n_test, n_test + N_TABLE_LABELS])
            model = train_regression(x[labeled], y[labeled], x[unlabeled], rng=seed)
            mean, std = bayesian_ridge(model, x[labeled], y[labeled], x[test])
            baseline = normal_log_density(y[test], mean, std)
            run = []
            for predictor in model, alone(model):
                run.append(np.mean(log_predictive(predictor, x[test], y[test]) - baseline))
                run.append(coverage(sample_predictive(predictor, x[test], N_DRAWS, 0), y[test]))
            runs.append([*run, model.linear_weight])
        columns = zip(np.transpose(runs), [2, 0, 2, 0, 2], strict=True)
        row(name, *(mean_and_error(column, digits) for column, digits in columns))


def diabetes(seeds: int) -> None:
    """300 random rows to train on, and the other 142 to test."""
    from sklearn.datasets import load_diabetes

    table, targets = load_diabetes(return_X_y=True, scaled=False)
    runs = []
    for seed in range(seeds):
        train, test = np.split(np.random.default_rng(seed).permutation(len(table)), [300])
        x, y, x_test, y_test = table[train], targets[train], table[test], targets[test]
        model = train_regression(x, y, steps=FEW_STEPS, rng=seed)
        mean, std = bayesian_ridge(model, x, y, x_test)
        runs.append(
            {
                "Bayesian linear regression": normal_log_density(y_test, mean, std),
                "Eq. 20 alone": log_predictive(alone(model), x_test, y_test),
            }
        )
    header("Model", "Test log-likelihood")
    for name in runs[0]:
        row(name, mean_and_error((run[name].mean() for run in runs), 2))


if __name__ == "__main__":
    parts = {"toys": toys, "outside": outside, "few": few, "diabetes": diabetes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*parts, "tables", "picture"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    if args.part == "picture":
        draw_branches(seed=0).savefig("regression.png", dpi=100)
        print("wrote regression.png")
    elif args.part == "tables":
        tables(args.data, args.seeds)
    else:
        parts[args.part](args.seeds)
