"""MNIST's pixels from a few chosen labels, with `augment=`, beside the distorted labels alone.

python benchmarks/distortions.py --data DIR [--labels N] [--steps N] [--draws N] [--plain]
"""

from __future__ import annotations

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from common import header, load_pixels, mean_and_error, np, row, scores  # isort: skip

from compiled import compiled

import bssl_ref as ref
from bssl_kit.active import choose_rows
from bssl_kit.consistency import cross_entropy, train_consistent
from bssl_kit.images import distortion
from bssl_ref import Array, Params

N_CLASSES = 10
DISTORT = distortion(28, 28)


def fit_labels_alone(x: Array, y: Array, steps: int, seed: int) -> ref.Network:
    """The control: a network like q(y|x), fitted to fresh distortions of the labeled images."""
    rng, recipe = np.random.default_rng(seed), ref.Recipe()

    def loss(params: Params, step: int) -> Any:
        log_probs = ref.log_softmax(ref.mlp(params["q_y"], DISTORT(x, rng)))
        return cross_entropy(np.eye(N_CLASSES)[y], log_probs)

    start = {"q_y": ref.init_mlp([x.shape[1], *recipe.hidden, N_CLASSES], rng)}
    for params, _, _ in ref.minimize(loss, start, steps=steps, learning_rate=recipe.learning_rate):
        network = params["q_y"]
    return network


def one_draw(args: argparse.Namespace, seed: int) -> list[float]:
    x, y, x_test, y_test = load_pixels(args.data)
    start = time.process_time()
    asked = choose_rows(x, args.labels, rng=seed)
    options = {"likelihood": "bernoulli", "n_classes": N_CLASSES, "steps": args.steps, "rng": seed}
    with nullcontext() if args.plain else compiled():
        model = train_consistent(x[asked], y[asked], x, augment=DISTORT, **options)
    by_eq_20 = scores(ref.predict_proba(model, x_test), y_test)
    minutes = (time.process_time() - start) / 60

    networks = model.params["q_y"], fit_labels_alone(x[asked], y[asked], args.steps, seed)
    by_q, by_control = (scores(ref.softmax(ref.mlp(net, x_test)), y_test)[0] for net in networks)
    return [*by_eq_20, by_q, by_control, minutes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), metavar="DIR")
    parser.add_argument("--labels", type=int, default=30)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--plain", action="store_true", help="train with autograd, not compiled")
    args = parser.parse_args()
    header("Draw", "Eq. 20", "Its log-likelihood", "q alone", "Labels alone", "CPU minutes")
    draws = []
    for seed in range(args.draws):
        draws.append(one_draw(args, seed))
        row(seed, *np.round(draws[-1], 2))
    row("Mean", *(mean_and_error(column, 2) for column in np.transpose(draws)))
