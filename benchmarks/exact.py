"""How far the paper's three approximations lie from the model's own answers.

python benchmarks/exact.py [--seeds N]
"""

from __future__ import annotations

import argparse
import sys
import time
from dataclasses import replace

from common import header, mean_and_error, np, row  # isort: skip

from paper import far_circle, mean_entropy

import bssl_ref as ref
import figures
from bssl_kit.exact import exact_predict, exact_weights
from bssl_ref import Array, Model, Network

N_NEAR, N_FAR = 40, 20
N_SCORED = 1000
NO_VARIANCE = -1000.0  # as a log-variance
N_WEIGHT_DRAWS, N_Z_DRAWS = 20, 20  # over which the ELBO is averaged


def mean_elbo(model: Model, x: Array, rng: np.random.Generator) -> Array:
    """Eq. 8 for each row, in the data's units, averaged over q(W_y)."""
    params, rows = model.params, model.scaled(x)
    bounds = []
    for _ in range(N_WEIGHT_DRAWS):
        weights = params | {"p_y": ref.sample_weights(params, (), rng)}
        noise = rng.standard_normal((N_Z_DRAWS, 2, len(x), ref.count_latent(params)))
        outputs = ref.run_networks(weights, rows, ref.every_class(2), noise, model.settings)
        bounds.append(ref.unlabeled_elbo(outputs, rows, model.settings)["elbo"])
    return np.mean(bounds, axis=0) - np.sum(np.log(model.scale))


def with_w_y_at_its_mean(model: Model) -> Model:
    return replace(model, params={n: net for n, net in model.params.items() if n != "p_y_log_var"})


def with_z_at_its_mean(model: Model) -> Model:
    *layers, w, b = model.params["q_z"]
    is_mean = np.arange(len(b)) < ref.count_latent(model.params)
    encoder = [*layers, w * is_mean, np.where(is_mean, b, NO_VARIANCE)]
    return replace(model, params=model.params | {"q_z": encoder})


def errors_at(model: Model, x: Array, w_y: Network, seed: int) -> dict[str, float]:
    start = time.process_time()
    exact = exact_predict(model, x, seed)
    seconds = time.process_time() - start
    under_posterior = exact_predict(model, x, seed, w_y=w_y).probs
    eq_20 = ref.predict_proba(model, x, chains=100)
    gaps = exact.log_p_x - mean_elbo(model, x, np.random.default_rng(seed))
    scaled = (x - model.shift) / model.scale
    _, log_var = ref.gaussian_head(ref.mlp(model.params["q_z"], scaled, ref.every_class(2)))
    return {
        "log p(x) less the ELBO, median": np.median(gaps),
        "Standard error of log p(x), median": np.median(exact.log_p_x_error),
        "Eq. 20 against p(y\\|x)": np.mean(np.abs(eq_20 - exact.probs)),
        "q(W_y) against the exact posterior": np.mean(np.abs(exact.probs - under_posterior)),
        "Entropy: Eq. 20": mean_entropy(eq_20),
        "with W_y at its mean": mean_entropy(ref.predict_proba(with_w_y_at_its_mean(model), x)),
        "with z at its mean": mean_entropy(ref.predict_proba(with_z_at_its_mean(model), x)),
        "under the true p(z\\|x)": mean_entropy(exact.probs),
        "and the exact posterior over W_y": mean_entropy(under_posterior),
        "The encoder's largest standard deviation, median": np.median(np.exp(log_var.max(2) / 2)),
        "CPU seconds for 100 rows": 100 * seconds / len(x),
    }


def accuracy_under(model: Model, w_y: Network, x: Array, y: Array, seed: int) -> float:
    """Eq. 20's accuracy, with one Gibbs step for each of these draws of W_y."""
    rng, n_draws = np.random.default_rng(seed), len(w_y[0])
    noise = rng.standard_normal((1, n_draws, 1, ref.count_latent(model.params)))
    scaled, one_chain = (x - model.shift) / model.scale, [a[None] for a in w_y]
    probs = ref.gibbs_predict(model.params, scaled, one_chain, noise, rng.random((1, n_draws, 1)))
    return 100 * np.mean(probs.mean(axis=(0, 1)).argmax(axis=1) == y)


def measure(seed: int) -> tuple[dict[str, float], ...]:
    """The errors on the data, the errors far from it, and the accuracies."""
    x, _, x_test, y_test = figures.moons_data(seed)
    test = x_test[:N_SCORED], y_test[:N_SCORED]
    model = figures.fit("SSLAPD", x, seed)
    start = time.process_time()
    w_y = exact_weights(model, ref.SIX_X, ref.SIX_Y, seed)
    seconds = time.process_time() - start
    untrained = ref.init_model(ref.SIX_X, ref.SIX_Y, x, rng=seed)
    control = exact_weights(untrained, ref.SIX_X, ref.SIX_Y, seed)
    accuracies = {
        "q(W_y), as trained": figures.score(model, *test)[0],
        "The exact posterior": accuracy_under(model, w_y, *test, seed),
        "The same, with the other networks untrained": accuracy_under(
            untrained, control, *test, seed
        ),
        "CPU seconds for exact_weights": seconds,
    }
    near = errors_at(model, x_test[:N_NEAR], w_y, seed)
    return near, errors_at(model, far_circle(x, N_FAR), w_y, seed), accuracies


def main(seeds: int) -> None:
    runs = []
    for seed in range(seeds):
        runs.append(measure(seed))
        print(seed, runs[-1], file=sys.stderr, flush=True)
    near, far, accuracies = zip(*runs, strict=True)
    header("", "On the data", "Far from it")
    for name in near[0]:
        row(name, *(mean_and_error((run[name] for run in rows), 3) for rows in (near, far)))
    header("W_y", "Accuracy")
    for name in accuracies[0]:
        row(name, mean_and_error(run[name] for run in accuracies))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    main(parser.parse_args().seeds)
