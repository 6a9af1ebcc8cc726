"""SVGD and mixture resampling.

python benchmarks/stein.py accuracy|moons
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

from common import header, mean_and_error, np, row, scores  # isort: skip

from paper import far_entropy

import bssl_ref as ref
import figures
from bssl_kit.demos.stein import experiment
from bssl_kit.demos.targets import banana, standard_normal, two_modes
from bssl_kit.mixture import Mixture, fit_mixture
from bssl_kit.stein import svgd
from bssl_ref import Array, Model, Network

N_PARTICLES = 200
N_RUNS = 5


# ---- Accuracy ----


def the_posts_problem() -> None:
    runs = [experiment(seed).scores for seed in range(10)]
    header("Method", "Worst mean error", "Spread", "Median KL", "Test accuracy", "Its spread")
    for name in runs[0]:
        error, spread, kl, mean, std = np.transpose([list(run[name].values()) for run in runs])
        row(
            name,
            f"{error.max():.3f}",
            f"{spread.min():.2f} to {spread.max():.2f}",
            "" if name == "SVGD" else f"{np.median(kl):.3f}",
            f"{mean.mean():.2f}",
            f"{std.mean():.2f}",
        )
    gap = max(abs(run["SVGD"]["accuracy"] - run["mixture"]["accuracy"]) for run in runs)
    print(f"\nLargest gap in test accuracy, mixture to particles: {gap:.2f} points.")


def kl_to_fit(log_prob: Callable[[Array], Array], exact_draws: Array, fit: Mixture) -> float:
    return np.mean(log_prob(exact_draws) - fit.log_density(exact_draws))


def accuracy() -> None:
    the_posts_problem()

    rng = np.random.default_rng(0)
    header("Modes at", "Weight found for the mode of weight 0.75")
    for distance in 2, 3, 4:
        log_prob = partial(two_modes, distance=distance)
        clouds = [svgd(log_prob, rng.normal(size=(N_PARTICLES, 1))) for _ in range(N_RUNS)]
        row(f"±{distance}", mean_and_error((np.mean(cloud > 0) for cloud in clouds), 2))

    exact = rng.normal(size=(50_000, 2)) * [1, 0.5]
    exact[:, 1] += exact[:, 0] ** 2
    clouds = [svgd(banana, rng.normal(size=(N_PARTICLES, 2)), steps=1000) for _ in range(N_RUNS)]
    header("Fitted to 200 particles on a banana", "KL")
    for title, max_components in ("Mixture", 25), ("One Gaussian", 1):
        fits = [fit_mixture(cloud, max_components=max_components) for cloud in clouds]
        row(title, mean_and_error((kl_to_fit(banana, exact, fit) for fit in fits), 3))

    header("Dimension", "Particles' spread", "KL, fitted to particles", "KL, fitted to exact draws")
    for d in 2, 5, 10, 20, 50, 100:
        start, exact = rng.normal(size=(N_PARTICLES, d)), rng.normal(size=(20_000, d))
        particles = svgd(standard_normal, start, steps=1000, learning_rate=0.05)
        from_particles = kl_to_fit(standard_normal, exact, fit_mixture(particles))
        from_exact = kl_to_fit(standard_normal, exact, fit_mixture(start))
        row(d, f"{particles.std(axis=0).mean():.2f}", f"{from_particles:.2f}", f"{from_exact:.2f}")


# ---- In the paper's model. A particle is p_y's last weights, then its biases. ----

N_CLASSES = 2
BATCH_SIZE = 100
CHAINS_AND_STEPS = (10, 10)


def last_layer_score(model: Model, x: Array, rng: np.random.Generator) -> Callable[[Array], Array]:
    """The minibatch score of p_y's last layer under the objective, with all else as trained."""
    params, settings = model.params, model.settings
    x_labeled = (ref.SIX_X - model.shift) / model.scale
    x_unlabeled = (x - model.shift) / model.scale
    # Each labeled row counts under its own class, and each unlabeled one under both, by q(y|x).
    classes = np.concatenate([ref.SIX_Y, np.repeat(np.arange(N_CLASSES), BATCH_SIZE)])
    y_one_hot = np.eye(N_CLASSES)[classes]
    labeled_counts = np.full(len(x_labeled), settings.labeled_weight)

    def score(particles: Array) -> Array:
        batch = x_unlabeled[rng.integers(len(x_unlabeled), size=BATCH_SIZE)]
        rows = np.concatenate([x_labeled, batch, batch])
        q_y = ref.softmax(ref.mlp(params["q_y"], batch))
        counts = np.append(labeled_counts, q_y.T * settings.n_unlabeled / BATCH_SIZE)

        noise = rng.standard_normal((len(rows), ref.count_latent(params)))
        z = ref.encode(params, rows, y_one_hot, noise)["z"]
        last_hidden = ref.relu(ref.mlp(params["p_y"][:-2], z, rows))
        features = np.column_stack([last_hidden, np.ones(len(rows))])
        probs = ref.softmax(features @ particles.reshape(len(particles), -1, N_CLASSES))
        score_of_likelihood = (features.T * counts) @ (y_one_hot - probs)
        score_of_prior = -particles
        return score_of_likelihood.reshape(particles.shape) + score_of_prior

    return score


def with_last_layer(model: Model, particles: Array) -> Network:
    """Draws of W_y that differ only in the last layer: one particle for each step of each chain."""
    layers = particles[: np.prod(CHAINS_AND_STEPS)].reshape(*CHAINS_AND_STEPS, -1, N_CLASSES)
    shared = [a[None, None] for a in model.params["p_y"][:-2]]
    return [*shared, layers[:, :, :-1], layers[:, :, -1]]


def predict(model: Model, w_y: Network, x: Array) -> Array:
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((*CHAINS_AND_STEPS, 1, ref.count_latent(model.params)))
    uniforms = rng.random((*CHAINS_AND_STEPS, 1))
    scaled = (x - model.shift) / model.scale
    probs = [
        ref.gibbs_predict(model.params, scaled[block], w_y, noise, uniforms).mean(axis=(0, 1))
        for block in ref.blocks(len(x))
    ]
    return np.concatenate(probs)


def moons() -> None:
    runs: dict[str, list[list[float]]] = {}
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x, _, x_test, y_test = figures.moons_data(seed)
        model = figures.fit("SSLAPD", x, seed, steps=2000)
        *_, weights, biases = ref.sample_weights(model.params, (N_PARTICLES,), rng)
        start = np.column_stack([weights.reshape(N_PARTICLES, -1), biases])
        score = last_layer_score(model, x, rng)
        particles = svgd(particles=start, score=score, steps=1000, learning_rate=0.02)
        resampled = fit_mixture(particles, rng=rng).sample(N_PARTICLES, rng)
        every_layer = ref.sample_weights(model.params, CHAINS_AND_STEPS, rng)
        posteriors = {
            "Bayes-by-backprop, every layer": every_layer,
            "Bayes-by-backprop, last layer": with_last_layer(model, start),
            "SVGD particles, last layer": with_last_layer(model, particles),
            "Mixture draws, last layer": with_last_layer(model, resampled),
        }
        for name, w_y in posteriors.items():
            percent_right, log_likelihood, _ = scores(predict(model, w_y, x_test), y_test)
            far = far_entropy(partial(predict, model, w_y), x)
            spread = w_y[-2].std(axis=(0, 1)).mean()
            runs.setdefault(name, []).append([percent_right, log_likelihood, far, spread])

    header("Posterior", "Accuracy", "Log-likelihood", "Far entropy", "Last layer's spread")
    for name, table in runs.items():
        columns = zip(np.transpose(table), [2, 3, 3, 2], strict=True)
        row(name, *(mean_and_error(column, digits) for column, digits in columns))


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "moons": moons}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
