"""Draw the figures. With no name: the paper's Table 1 and Figure 2.

python figures.py [paper] [stein] [active] [--seed S] [--out DIR]
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # more gain little on matrices this small

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_ref import Array, Model

__all__ = ["main"]

PAPER = {"DNN": (83.6, -1.20), "SSLPE": (99.2, -0.07), "SSLAPD": (99.7, -0.01)}
# Both use the paper's decoder, with no floor on its variance. SSLAPD classifies well after 2,000
# steps; the rest are for Figure 2(e).
SHARED = {"min_variance": 0, "learning_rate": 0.008, "alpha": 2000}
RECIPES: dict[str, dict[str, Any]] = {
    "SSLPE": SHARED | {"bayesian": False, "steps": 1200},
    "SSLAPD": SHARED | {"labeled_weight": 250, "warmup": 0.2, "steps": 6000},
}
BLUE, ORANGE = "#0072B2", "#E69F00"  # from Okabe and Ito's colour-blind-safe palette


def moons_data(seed: int) -> tuple[Array, Array, Array, Array]:
    """10,000 training rows and their hidden labels, then an independent test set."""
    rng = np.random.default_rng([seed, 2])
    return *ref.two_moons(10_000, rng), *ref.two_moons(10_000, rng)


def fit(method: str, x: Array, seed: int, **options: Any) -> Model:
    """One of the paper's models, on the six labels. The DNN does better on raw inputs."""
    if method == "DNN":
        return ref.train_dnn(ref.SIX_X, ref.SIX_Y, standardize=False, rng=seed)
    return ref.train(ref.SIX_X, ref.SIX_Y, x, rng=seed, **RECIPES[method] | options)


def score(model: Model, x: Array, y: Array) -> tuple[float, float]:
    """Accuracy in percent, and mean log-likelihood."""
    probs = ref.predict_proba(model, x, chains=4)
    return 100 * np.mean(probs.argmax(axis=1) == y), np.log(probs[np.arange(len(y)), y]).mean()


def progress(method: str) -> Callable[[Model, float], None]:
    def show(model: Model, loss: float) -> None:
        if model.adam and model.adam.step % 100 == 0:
            line = f"{method}: step {model.adam.step}, loss {loss:,.0f}"
            print(f"\r{line:<40}", end="", file=sys.stderr, flush=True)

    return show


def draw_figure2(x: Array, y: Array, models: dict[str, Model], seed: int) -> Figure:
    """The data, each model's predictions far past the data, and SSLAPD's samples."""
    figure = Figure(figsize=(13, 7.6), layout="constrained")
    axes = figure.subplot_mosaic("aaaeee;bbccdd", height_ratios=[1, 1.05])
    generated = ref.sample(models["SSLAPD"], 3000, seed)
    for key, title, (points, labels) in [
        ("a", "The data, with every label shown", (x[:3000], y[:3000])),
        ("e", "Samples from SSLAPD's generative model", generated),
    ]:
        for k, (color, marker) in enumerate([(BLUE, "o"), (ORANGE, "^")]):
            axes[key].scatter(
                points[labels == k, 0],
                points[labels == k, 1],
                s=7,
                c=color,
                marker=marker,
                lw=0,
                label=f"class {k}",
            )
        axes[key].set(title=f"({key}) {title}", xlim=(-2, 3), ylim=(-1.1, 1.6))
    axes["a"].legend(markerscale=3, frameon=False)

    grid = np.stack(np.meshgrid(np.linspace(-4, 5, 110), np.linspace(-3.25, 3.75, 86)), axis=-1)
    colors = LinearSegmentedColormap.from_list("classes", [BLUE, "white", ORANGE])
    titles = ["DNN: six labels alone", "SSLPE: a point estimate", "SSLAPD: a weight posterior"]
    for key, title, model in zip("bcd", titles, models.values(), strict=True):
        probs = ref.predict_proba(model, grid.reshape(-1, 2))[:, 1].reshape(grid.shape[:2])
        filled = axes[key].contourf(
            grid[..., 0], grid[..., 1], probs.clip(0, 1), np.linspace(0, 1, 21), cmap=colors
        )
        axes[key].scatter(x[:1500, 0], x[:1500, 1], s=1.5, c="black", alpha=0.35, lw=0)
        for k, marker in enumerate("o^"):
            six = ref.SIX_X[k == ref.SIX_Y]
            axes[key].scatter(
                six[:, 0],
                six[:, 1],
                s=60,
                c="white",
                edgecolors="black",
                marker=marker,
                label=f"labeled {k}",
            )
        axes[key].set_title(f"({key}) {title}")
    axes["b"].legend(loc="lower left")
    for ax in axes.values():
        ax.set(aspect="equal", xlabel="$x_1$", ylabel="$x_2$")
        ax.title.set_fontsize(14)
    figure.colorbar(
        filled, ax=axes["d"], label="probability of class 1", ticks=[0, 0.5, 1], shrink=0.8
    )
    return figure


def write(path: Path, content: bytes | Figure) -> None:
    """Write beside the target and rename, so that Ctrl-C never leaves half a file."""
    if isinstance(content, Figure):
        buffer = io.BytesIO()
        content.savefig(buffer, format="png", dpi=130)
        content = buffer.getvalue()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    print(f"wrote {path}")


def paper(seed: int, out: Path) -> None:
    x, y, x_test, y_test = moons_data(seed)
    models = {m: fit(m, x, seed, callback=progress(m)) for m in PAPER}
    print(file=sys.stderr)
    print("Table 1    accuracy (paper)   log-likelihood (paper)")
    table = "method,accuracy,log_likelihood\n"
    for method, model in models.items():
        accuracy, log_likelihood = score(model, x_test, y_test)
        print(
            f"{method:<10} {accuracy:8.2f}  ({PAPER[method][0]})"
            f"   {log_likelihood:14.3f} ({PAPER[method][1]:.2f})"
        )
        table += f"{method},{accuracy:.2f},{log_likelihood:.4f}\n"
    write(out / "table1.csv", table.encode())
    write(out / "figure2.png", draw_figure2(x, y, models, seed))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Draw the figures of bssl-ref.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="paper (default), stein or active")
    parser.add_argument("--seed", type=int, default=0, help="drives data and training")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="output folder")
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error("--seed must not be negative")
    if unknown := set(args.names) - {"paper", "stein", "active"}:
        parser.error(f"no figure is named {min(unknown)}; choose from paper, stein and active")
    try:
        kit = {
            name: importlib.import_module(f"bssl_kit.demos.{name}")
            for name in args.names
            if name != "paper"
        }
        args.out.mkdir(parents=True, exist_ok=True)
        for name in args.names or ["paper"]:
            if name == "paper":
                paper(args.seed, args.out)
            else:
                write(args.out / f"{name}.png", kit[name].run(args.seed))
    except (ImportError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\ninterrupted\n")


if __name__ == "__main__":
    main()
