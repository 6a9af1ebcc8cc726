"""The pictures of docs/tour.md. With seed 0 they show the model that its code trains."""

from __future__ import annotations

from collections.abc import Iterator

from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_kit.demos.style import large_type
from bssl_kit.demos.tour import (
    approximations,
    bounds,
    diagrams,
    prediction,
    random_labels,
    training,
)

__all__: list[str] = []


def pictures(seed: int) -> Iterator[tuple[str, Figure]]:
    x, y = ref.two_moons(training.N_ROWS, seed)
    yield "1_models", diagrams.draw_models()

    model, weighted = training.train_on_six(x, seed, as_printed=False)
    yield "2_labeled_row", bounds.draw_labeled_row(model, x)
    yield "3_evidence", bounds.draw_evidence(seed)
    yield "4_unlabeled_row", bounds.draw_unlabeled_row(model, x, seed)

    _, printed = training.train_on_six(x, seed, as_printed=True)
    yield "5_training", training.draw_terms(printed, weighted)
    curves = {n: training.train_on_random(x, y, n, seed) for n in training.LABEL_COUNTS}
    yield "5_more_labels", training.draw_label_counts(curves)

    yield "6_latent", prediction.draw_latent(model, x, y)
    yield "6_gibbs", prediction.draw_chain(model, x, seed)
    yield "7_doubt", prediction.draw_uncertainty(model, x, seed)
    yield "8_random_labels", random_labels.draw_random_labels(x, y, seed)
    yield "9_approximations", approximations.draw_approximations(model, x, seed)


def run(seed: int) -> Iterator[tuple[str, Figure]]:
    with large_type():  # which holds while the caller saves each picture, too
        for name, figure in pictures(seed):
            yield f"tour/{name}", figure
