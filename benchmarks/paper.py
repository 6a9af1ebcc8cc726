"""The paper's experiment over seeds 0 to 19, and its controls.

python benchmarks/paper.py table1 [--quick]
python benchmarks/paper.py controls|claims|printed|cut|noise|weight_noise|labels
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from common import header, mean_and_error, np, random_labels, row, scores  # isort: skip


import bssl_ref as ref
import figures
from bssl_kit.baselines import m2_networks, train_m2
from bssl_ref import Array, Model, Params, Settings, Terms


def far_circle(x: Array, n: int) -> Array:
    """n points, five standard deviations from the data's centre."""
    angle = np.linspace(0, 2 * np.pi, n, endpoint=False)
    return x.mean(0) + 5 * x.std(0) * np.c_[np.cos(angle), np.sin(angle)]


def mean_entropy(probs: Array) -> float:
    return ref.entropy(probs).mean()


def far_entropy(predict: Callable[[Array], Array], x: Array) -> float:
    return mean_entropy(predict(far_circle(x, 200)))


def sample_quality(model: Model, seed: int) -> tuple[float, float]:
    """Percent of samples within 0.25 of an arc, and the least share nearest to a tenth of one."""
    angle = (np.arange(200) + 0.5) * np.pi / 200
    arc = np.c_[np.cos(angle), np.sin(angle)]
    points = ref.sample(model, 10_000, seed)[0]
    distance = np.linalg.norm(points[:, None] - np.r_[arc, [1, 0.5] - arc], axis=2)
    shares = np.bincount(distance.argmin(axis=1) // 20, minlength=20) / len(points)
    return 100 * np.mean(distance.min(axis=1) < 0.25), 100 * shares.min()


def accuracy_cells(runs: Array) -> list[str]:
    return [
        mean_and_error(runs[:, 0], 2),
        f"{runs[:, 0].min():.2f}",
        f"{np.sum(runs[:, 0] >= 99)} of {len(runs)}",
        mean_and_error(runs[:, 1], 3),
    ]


COLUMNS = ("Accuracy", "Worst", "Seeds at 99 or more", "Log-likelihood")


def table1(seeds: int, quick: bool) -> None:
    header("Method", *COLUMNS, "Far entropy")
    for method in ["SSLAPD"] if quick else figures.PAPER:  # --quick changes no other
        runs = []
        for seed in range(seeds):
            x, _, *test = figures.moons_data(seed)
            model = figures.fit(method, x, seed, quick=quick)
            samples = sample_quality(model, seed) if method == "SSLAPD" else (0, 0)
            far = far_entropy(partial(ref.predict_proba, model), x)
            runs.append([*figures.score(model, *test), far, *samples])
            print(method, seed, np.round(runs[-1], 3), file=sys.stderr, flush=True)
        table = np.array(runs)
        row(method, *accuracy_cells(table), mean_and_error(table[:, 2], 3))
    print(
        f"\nSSLAPD's samples near an arc: {mean_and_error(table[:, 3])}%, worst seed"
        f" {table[:, 3].min():.1f}%. Least-covered tenth of an arc: {table[:, 4].min():.1f}%."
    )


def m2_by_bayes_rule(model: Model, x: Array, seed: int) -> Array:
    """M2's p(y|x), with each class's ELBO standing in for log p(x,y)."""
    scaled = (x - model.shift) / model.scale
    noise = np.random.default_rng(seed).standard_normal((20, 1, 1, ref.count_latent(model.params)))
    probs = []
    for block in ref.blocks(len(x)):
        outputs = m2_networks(
            model.params, scaled[block], ref.every_class(2), noise, model.settings
        )
        bounds = ref.unlabeled_elbo(outputs, scaled[block], model.settings)["elbo_per_class"]
        probs.append(ref.softmax(bounds.T))
    return np.concatenate(probs)


def controls(seeds: int) -> None:
    nearest, by_q_y, by_bayes = [], [], []
    for seed in range(seeds):
        x, _, x_test, y_test = figures.moons_data(seed)
        nearest.append(figures.nearest_label_accuracy(x_test, y_test))
        model = train_m2(ref.SIX_X, ref.SIX_Y, x, rng=seed)
        by_q_y.append(figures.score(model, x_test, y_test))
        by_bayes.append(scores(m2_by_bayes_rule(model, x_test, seed), y_test))
    header("Method", *COLUMNS)
    row("The nearest label", mean_and_error(nearest, 2), f"{min(nearest):.2f}", "", "")
    row("M2, by q(y\\|x)", *accuracy_cells(np.array(by_q_y)))
    row("M2, by Bayes' rule", *accuracy_cells(np.array(by_bayes)))


def cut_objective(params: Params, data: Terms, noise: Any, s: Settings, *_: Any) -> dict[str, Any]:
    """The tour's exercise 5: unlabeled rows give no gradient to either classifier."""
    terms = ref.objective(params, data, noise, s)
    u = terms["unlabeled"]
    per_class = u["log_p_x"].mean(axis=0) - u["kl_z"]
    vae_only = ref.sum_over_classes(np.exp(ref.untraced(u["log_q_y"])), per_class)
    return {"objective": terms["objective"] + s.n_unlabeled * (vae_only - u["elbo"]).mean()}


def without_noise(*names: str, hide_y: bool = False) -> ref.Objective:
    """The tour's section 5: in the unlabeled rows' p(y|z,x) alone, z or W_y is at its mean.

    hide_y averages z over the classes there, so that the encoder cannot pass the class on.
    """

    def objective(params: Params, data: Terms, noise: Any, s: Settings, *_: Any) -> dict[str, Any]:
        def networks(weights: Params, x: Array, y_one_hot: Array, *rest: Any) -> Terms:
            outputs = ref.run_networks(weights, x, y_one_hot, *rest)
            if x is data["x_unlabeled"]:
                z = outputs["q_z_mean"][None] if "z" in names else outputs["z"]
                if hide_y:
                    z = np.ones(z.shape) * z.mean(axis=1, keepdims=True)
                w_y = params["p_y"] if "W_y" in names else weights["p_y"]
                outputs["p_y_logits"] = ref.mlp(w_y, z, x)
            return outputs

        return ref.objective(params, data, noise, s, networks=networks)

    return objective


PRINTED = {"labeled_weight": 1, "alpha": 0.6, "warmup": 0, "min_variance": 0}
TOUR: dict[str, Any] = {
    "n_latent": 2,
    "hidden": (64, 64),
    "learning_rate": 0.02,
    "steps": 1000,
    "alpha": 2000,
}
SSLPE = TOUR | {"bayesian": False}
CUT = TOUR | {"objective": cut_objective}
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {  # options of `train`, for each part
    "claims": {"SSLPE, as printed": PRINTED | {"bayesian": False}, "SSLAPD, as printed": PRINTED},
    "cut": {
        "SSLPE, cut": CUT | {"bayesian": False},
        "SSLAPD, cut": CUT,
        "SSLAPD, cut, each label counted once": CUT | {"labeled_weight": 1},
        "SSLAPD": TOUR,
    },
    "noise": {
        "SSLPE": SSLPE,
        "SSLPE, z at its mean": SSLPE | {"objective": without_noise("z")},
        "SSLPE, y hidden": SSLPE | {"objective": without_noise(hide_y=True)},
        "SSLPE, z at its mean, y hidden": SSLPE | {"objective": without_noise("z", hide_y=True)},
    },
    "weight_noise": {
        "SSLAPD": TOUR,
        "SSLAPD, z at its mean": TOUR | {"objective": without_noise("z")},
        "SSLAPD, W_y at its mean": TOUR | {"objective": without_noise("W_y")},
        "SSLAPD, both at their means": TOUR | {"objective": without_noise("z", "W_y")},
    },
}


def variants(part: str, seeds: int) -> None:
    header("Method", *COLUMNS)
    for name, options in VARIANTS[part].items():
        runs = []
        for seed in range(seeds):
            x, _, *test = figures.moons_data(seed)
            model = ref.train(ref.SIX_X, ref.SIX_Y, x, rng=seed, **options)
            runs.append(figures.score(model, *test))
        row(name, *accuracy_cells(np.array(runs)))


def printed(seeds: int) -> None:
    """The mean probability that Eq. 9 as printed gives to the six true labels."""
    header("Method", "No unlabeled rows", f"{figures.N_ROWS:,}")
    for name, bayesian in ("SSLPE", False), ("SSLAPD", True):
        options: dict[str, Any] = TOUR | PRINTED | {"bayesian": bayesian}
        runs = []
        for seed in range(seeds):
            tables = None, figures.moons_data(seed)[0]
            models = [ref.train(ref.SIX_X, ref.SIX_Y, x, rng=seed, **options) for x in tables]
            probs = [ref.predict_proba(model, ref.SIX_X) for model in models]
            runs.append([p[np.arange(len(p)), ref.SIX_Y].mean() for p in probs])
        row(name, *(mean_and_error(column, 2) for column in np.transpose(runs)))


def labels(seeds: int) -> None:
    """The paper reports 100% from over ten labels. Ours are random, with Table 1's recipes."""
    header("Method", "Labels", *COLUMNS)
    for (method, recipe), per_class in product(figures.RECIPES.items(), (6, 20)):
        runs, options = [], recipe | {"steps": min(recipe["steps"], figures.QUICK_STEPS)}
        for seed in range(seeds):
            x, y, *test = figures.moons_data(seed)
            known = random_labels(y, per_class, seed)
            runs.append(figures.score(ref.train(x[known], y[known], x, rng=seed, **options), *test))
        row(method, 2 * per_class, *accuracy_cells(np.array(runs)))


if __name__ == "__main__":
    parts = {"controls": controls, "printed": printed, "labels": labels}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table1", *parts, *VARIANTS])
    parser.add_argument("--seeds", type=int, help="20 for table1, and otherwise 5")
    parser.add_argument("--quick", action="store_true", help="table1 as figures.py --quick trains")
    args = parser.parse_args()
    if args.part == "table1":
        table1(args.seeds or 20, args.quick)
    elif args.part in parts:
        parts[args.part](args.seeds or 5)
    else:
        variants(args.part, args.seeds or 5)
