"""Draw the figures. With no name: the paper's Table 1 and Figure 2.

python figures.py [paper] [tour] [stein] [active] [--quick] [--seed S] [--out DIR]
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # more gain little on matrices this small

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure

import bssl_ref as ref
from bssl_ref import Array, Model

__all__ = ["main"]

OUTPUTS = {  # of each name on the command line; the tour has more beside its first
    "paper": ["table1.csv", "figure2.png"],
    "tour": ["tour/models.png"],
    "stein": ["stein.png"],
    "active": ["active.png"],
}
# The paper's Table 1: accuracy and log-likelihood.
PAPER = {"DNN": (83.6, -1.20), "SSLPE": (99.2, -0.07), "SSLAPD": (99.7, -0.01)}
# Both use the paper's decoder, with no floor on its variance.
SHARED = {"min_variance": 0, "learning_rate": 0.008, "alpha": 2000}
RECIPES: dict[str, dict[str, Any]] = {
    "SSLPE": SHARED | {"bayesian": False, "steps": 1200},
    "SSLAPD": SHARED | {"labeled_weight": 250, "warmup": 0.2, "steps": 6000},
}
QUICK_STEPS = 2000  # SSLAPD classifies well by then; its other steps are for Figure 2(e)
N_ROWS = 10_000
CHAINS = 4

BLUE, ORANGE = "#0072B2", "#E69F00"  # from Okabe and Ito's colour-blind-safe palette
CLASS_STYLES = [(BLUE, "o"), (ORANGE, "^")]
N_POINTS_SHOWN = 3000
PANELS = {
    "DNN": ("b", "DNN: six labels alone"),
    "SSLPE": ("c", "SSLPE: a point estimate"),
    "SSLAPD": ("d", "SSLAPD: a weight posterior"),
}


def moons_data(seed: int) -> tuple[Array, Array, Array, Array]:
    """The training rows and their hidden labels, then an independent test set."""
    rng = np.random.default_rng([seed, 2])
    x, y = ref.two_moons(N_ROWS, rng)
    x_test, y_test = ref.two_moons(N_ROWS, rng)
    return x, y, x_test, y_test


def fit(method: str, x: Array, seed: int, *, quick: bool = False, **options: Any) -> Model:
    """One of the paper's models, on the six labels. The DNN does better on raw inputs."""
    if method == "DNN":
        return ref.train_dnn(ref.SIX_X, ref.SIX_Y, standardize=False, rng=seed)
    recipe = RECIPES[method] | options
    if quick:
        recipe["steps"] = min(recipe["steps"], QUICK_STEPS)
    return ref.train(ref.SIX_X, ref.SIX_Y, x, rng=seed, **recipe)


def score(model: Model, x: Array, y: Array) -> tuple[float, float]:
    """Accuracy in percent, and mean log-likelihood."""
    probs = ref.predict_proba(model, x, chains=CHAINS)
    accuracy = 100 * np.mean(probs.argmax(axis=1) == y)
    log_likelihood = np.mean(np.log(probs[np.arange(len(y)), y]))
    return float(accuracy), float(log_likelihood)


def nearest_label_accuracy(x: Array, y: Array) -> float:
    """Table 1's simplest control, in percent: give each row the class of the nearest of the six."""
    distances = np.linalg.norm(x[:, None] - ref.SIX_X, axis=-1)
    return float(100 * np.mean(ref.SIX_Y[distances.argmin(axis=1)] == y))


def progress(method: str) -> Callable[[Model, float], None]:
    def show(model: Model, loss: float) -> None:
        if model.adam and model.adam.step % 100 == 0:
            line = f"{method}: step {model.adam.step}, loss {loss:,.0f}"
            print(f"\r{line:<40}", end="", file=sys.stderr, flush=True)

    return show


def draw_points(ax: Axes, x: Array, y: Array, title: str) -> None:
    for k, (color, marker) in enumerate(CLASS_STYLES):
        x_1, x_2 = x[y == k].T
        ax.scatter(x_1, x_2, s=7, c=color, marker=marker, lw=0, label=f"class {k}")
    ax.set(title=title, xlim=(-2, 3), ylim=(-1.1, 1.6))


def draw_predictions(ax: Axes, model: Model, x: Array, title: str) -> ContourSet:
    """The probability of class 1 far past the data, under some rows and the six labeled ones."""
    grid_1, grid_2 = np.meshgrid(np.linspace(-4, 5, 110), np.linspace(-3.25, 3.75, 86))
    grid = np.column_stack([grid_1.ravel(), grid_2.ravel()])
    probs = ref.predict_proba(model, grid, chains=CHAINS)[:, 1].reshape(grid_1.shape)
    colors = LinearSegmentedColormap.from_list("classes", [BLUE, "white", ORANGE])
    filled = ax.contourf(grid_1, grid_2, probs.clip(0, 1), np.linspace(0, 1, 21), cmap=colors)
    ax.scatter(x[:, 0], x[:, 1], s=1.5, c="black", alpha=0.35, lw=0)
    for k, (_, marker) in enumerate(CLASS_STYLES):
        x_1, x_2 = ref.SIX_X[k == ref.SIX_Y].T
        ax.scatter(x_1, x_2, s=60, c="white", ec="black", marker=marker, label=f"labeled {k}")
    ax.set_title(title)
    return filled


def draw_figure2(x: Array, y: Array, models: dict[str, Model], seed: int) -> Figure:
    """The data, each model's predictions, and SSLAPD's samples."""
    figure = Figure(figsize=(13, 7.6), layout="constrained")
    axes = figure.subplot_mosaic("aaaeee;bbccdd", height_ratios=[1, 1.05])
    x, y = x[:N_POINTS_SHOWN], y[:N_POINTS_SHOWN]
    draw_points(axes["a"], x, y, "(a) The data, with every label shown")
    for method, (key, title) in PANELS.items():
        filled = draw_predictions(axes[key], models[method], x[::2], f"({key}) {title}")
    x_drawn, y_drawn = ref.sample(models["SSLAPD"], N_POINTS_SHOWN, seed)
    draw_points(axes["e"], x_drawn, y_drawn, "(e) Samples from SSLAPD's generative model")

    axes["a"].legend(markerscale=3, frameon=False)
    axes["b"].legend(loc="lower left")
    for ax in axes.values():
        ax.set(aspect="equal", xlabel="$x_1$", ylabel="$x_2$")
        ax.title.set_fontsize(14)
    label = "probability of class 1"
    figure.colorbar(filled, ax=axes["d"], label=label, ticks=[0, 0.5, 1], shrink=0.8)
    return figure


def refuse_special(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a folder, a pipe or a device")


def write(path: Path, content: bytes | Figure) -> None:
    """Write beside the target and rename, so that Ctrl-C never leaves half a file."""
    if isinstance(content, Figure):
        buffer = io.BytesIO()
        content.savefig(buffer, format="png", dpi=130)
        content = buffer.getvalue()
    refuse_special(path)
    target = path.resolve()  # a link stays a link
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        partial.write_bytes(content)
        if target.exists():
            if target.stat().st_gid != partial.stat().st_gid:
                shutil.chown(partial, group=target.stat().st_gid)
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    print(f"wrote {path}")


def check_writable(out: Path, names: Sequence[str]) -> None:
    """Raise now the OSError that writing would raise after minutes of training."""
    for name in names:
        for file in OUTPUTS[name]:
            refuse_special(out / file)
            target = (out / file).resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                tempfile.TemporaryFile(dir=target.parent).close()
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(out / file)) from None


def paper(seed: int, out: Path, quick: bool) -> None:
    x, y, x_test, y_test = moons_data(seed)
    models = {}
    for method in PAPER:
        models[method] = fit(method, x, seed, quick=quick, callback=progress(method))
    print(file=sys.stderr)
    print("Table 1    accuracy (paper)   log-likelihood (paper)")
    table = "method,accuracy,log_likelihood\n"
    for method, (their_accuracy, their_log_likelihood) in PAPER.items():
        accuracy, log_likelihood = score(models[method], x_test, y_test)
        print(
            f"{method:<10} {accuracy:8.2f}  ({their_accuracy})"
            f"   {log_likelihood:14.3f} ({their_log_likelihood:.2f})"
        )
        table += f"{method},{accuracy:.2f},{log_likelihood:.4f}\n"
    control = nearest_label_accuracy(x_test, y_test)
    print(f"Control: the nearest neighbour among the six labels scores {control:.2f}")
    write(out / "table1.csv", table.encode())
    write(out / "figure2.png", draw_figure2(x, y, models, seed))


def run_demo(name: str, demo: ModuleType, seed: int, out: Path) -> None:
    """A demo in the kit gives one picture, or several with their names."""
    result = demo.run(seed)
    pictures = [(name, result)] if isinstance(result, Figure) else result
    for stem, figure in pictures:
        write(out / f"{stem}.png", figure)


def main(argv: Sequence[str] | None = None) -> None:
    choices = ", ".join(OUTPUTS)
    parser = argparse.ArgumentParser(description="Draw the figures of bssl-ref.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{choices}; paper by default")
    parser.add_argument("--quick", action="store_true", help="paper in half the time; rougher (e)")
    parser.add_argument("--seed", type=int, default=0, help="drives data and training")
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="output folder")
    args = parser.parse_args(argv)
    if args.seed < 0:
        parser.error("--seed must not be negative")
    for name in args.names:
        if name not in OUTPUTS:
            parser.error(f"no figure is named {name}; choose from {choices}")
    try:
        demos = {
            name: importlib.import_module(f"bssl_kit.demos.{name}")
            for name in args.names
            if name != "paper"
        }
        check_writable(args.out, args.names or ["paper"])
        for name in args.names or ["paper"]:
            if name == "paper":
                paper(args.seed, args.out, args.quick)
            else:
                run_demo(name, demos[name], args.seed, args.out)
    except (ImportError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\ninterrupted\n")


if __name__ == "__main__":
    main()
