"""SVGD's step and a mixture's density, written the plain way, for the oracle to check."""

import numpy as np


def svgd(case):
    x, scores = case["data/particles"], case["data/scores"]
    n, differences = len(x), x[:, None] - x
    squares = np.sum(differences**2, axis=-1)
    h = np.median(squares) / np.log(n + 1) or 1.0
    kernel = np.exp(-squares / h)
    pull, push = kernel @ scores / n, np.mean(2 / h * differences * kernel[..., None], axis=1)
    return {
        "value/squared_distances": squares,
        "value/bandwidth": h,
        "value/kernel": kernel,
        "value/attraction": pull,
        "value/repulsion": push,
        "value/direction": pull + push,
        "value/update": x + 0.1 * (pull + push) / (abs(pull + push) + 1e-8),
    }


def mixture(case):
    x, weights = case["data/points"], case["param/weights"]
    logs = np.transpose(
        [
            -(
                np.sum((x - m) @ np.linalg.inv(c) * (x - m), 1)
                + np.log(np.linalg.det(2 * np.pi * c))
            )
            / 2
            for m, c in zip(case["param/means"], case["param/covariances"], strict=True)
        ]
    )
    total = np.logaddexp.reduce(np.log(weights) + logs, axis=1)
    return {"value/component_log_density": logs, "value/log_density": total}
