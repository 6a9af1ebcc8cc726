"""What the benchmarks share. Import it first: it fixes the thread count and finds the checkout."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

for variable in "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS":
    os.environ[variable] = "1"
ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

import numpy as np  # noqa: E402

from bssl_ref import Array  # noqa: E402

SMALL: dict[str, Any] = {"hidden": (64, 64), "learning_rate": 0.01, "steps": 600}  # for --small


def row(*cells: Any) -> None:
    """One row of a Markdown table, printed as soon as it is known."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: Any) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def mean_and_error(values: Iterable[Any], digits: int = 1) -> str:
    a = np.array(list(values))
    error = a.std(ddof=1) / np.sqrt(len(a)) if len(a) > 1 else np.nan
    return f"{a.mean():.{digits}f} ± {error:.{digits}f}"


def scores(probs: Array, y: Array) -> tuple[float, float]:
    """Accuracy in percent, and log-likelihood with a floor, so that one zero sinks no method."""
    log_likelihood = np.log(np.maximum(probs[np.arange(len(y)), y], 1e-6)).mean()
    return 100 * np.mean(probs.argmax(axis=1) == y), log_likelihood


def random_labels(y: Array, per_class: int, seed: int) -> Array:
    rng = np.random.default_rng([seed, 3])
    return np.concatenate(
        [rng.choice(np.flatnonzero(y == k), per_class, False) for k in np.unique(y)]
    )


def load_pixels(folder: Path) -> Sequence[Array]:
    """MNIST's x and y for training, then for testing. Each image is a row of pixels in [0, 1]."""
    with np.load(folder / "mnist.npz") as file:
        x, x_test = (file[key].reshape(-1, 784) / 255 for key in ("x_train", "x_test"))
        return x, file["y_train"].astype(int), x_test, file["y_test"]


def load(name: str, folder: Path) -> Sequence[Array]:
    """x and y for training, then for testing: a fixed quarter of the rows, or MNIST's own split."""
    if name == "mnist":
        from sklearn.decomposition import PCA

        x, y, x_test, y_test = load_pixels(folder)
        pca = PCA(50, random_state=0).fit(x)
        return pca.transform(x), y, pca.transform(x_test), y_test
    if name == "digits":
        from sklearn.datasets import load_digits

        x, y = load_digits(return_X_y=True)
    else:
        import pandas as pd

        table = pd.read_csv(folder / f"{name}.csv").drop_duplicates()
        x, y = table.iloc[:, :-1].to_numpy(float), np.unique(table["label"], return_inverse=True)[1]
    test, train = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) // 4])
    return x[train], y[train], x[test], y[test]
