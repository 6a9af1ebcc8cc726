"""check_torch on the models in tests/oracle/styles, and both checks' cost.

python benchmarks/oracle.py right|planted|links|source|rewrites|speed
"""

import argparse
import random
import sys
import time
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import import_module

from common import ROOT, header, row  # isort: skip

import torch

from bssl_kit.oracle import CheckFailed, Report, check_torch

sys.path += [str(ROOT / "tests"), str(ROOT / "tests/oracle")]
styles, checks, stranger = map(import_module, ["styles", "style_checks", "strangers.m2_mean_loss"])
link_mutants, source_mutants = map(import_module, ["mutants", "source_mutants"])
rewriting = import_module("rewrites")

VERDICTS = ("pass", "inconclusive", "fail")
TRAINING_STEPS = 100
ROWS, FEATURES, CLASSES, LATENT, WIDTH, DATA_SET = 200, 784, 10, 50, 500, 60_000
Trials = Iterator[tuple[str, Report]]  # each one's row of the table, and its report


def right(name: str, count: int, seed: int) -> Trials:
    for title, steps in ("Untrained", 0), (f"After {TRAINING_STEPS} steps", TRAINING_STEPS):
        model = checks.built(styles.STYLES[name], seed, steps=steps)
        for dtype in torch.float32, torch.float64:
            yield f"{title}, {dtype}", checks.checked(model.to(dtype))


def planted(name: str, count: int, seed: int) -> Trials:
    for bug in styles.STYLES[name].bugs:
        report = checks.checked(checks.built(styles.STYLES[name], seed, bug))
        title = "Named" if bug in report.causes else f"Not named: {bug} in {name}"
        yield "Still a bound" if checks.is_still_a_bound(name, bug) else title, report


def links(name: str, count: int, seed: int) -> Trials:
    every = link_mutants.mutants_of(name)
    for mutant in random.Random(seed).sample(every, min(count, len(every))):
        is_wrong, report = link_mutants.judged(mutant)
        link = "link named" if link_mutants.LINKS.intersection(report.causes) else "no link named"
        yield f"Gradient differs, {link}" if is_wrong else "Gradient the same", report


def source(name: str, count: int, seed: int) -> Trials:
    for mutant, kind in source_mutants.sample(name, count, seed):
        yield kind.capitalize(), checks.checked(checks.built(source_mutants.style_of(mutant)))


def rewrites(name: str, count: int, seed: int) -> Trials:
    """`count` of each kind."""
    for kind in rewriting.KINDS:
        for rewrite in rewriting.sample(name, kind, count, seed):
            yield kind, checks.checked(checks.built(source_mutants.style_of(rewrite)))


def timed(entropy_sign: int) -> str:
    """An M2 at MNIST's size, on a batch that is sliced from the whole data set."""
    torch.manual_seed(0)
    model = stranger.M2(FEATURES, CLASSES, LATENT, alpha=1, width=WIDTH)
    data = torch.rand(DATA_SET, FEATURES)
    x, labeled = data[:ROWS], (data[-CLASSES:], torch.eye(CLASSES))
    start = time.process_time()
    try:
        report = check_torch(lambda: model(*labeled, x, entropy_sign), model, x, labeled=labeled)
    except CheckFailed as failure:
        report = failure.report
    return f"{time.process_time() - start:.1f} ({report.verdict})"


def speed() -> None:
    """The memory is what NumPy and Python allocate; PyTorch's own tensors are not traced."""
    seconds = [timed(entropy_sign) for entropy_sign in (1, -1)]
    tracemalloc.start()
    timed(1)
    header("Seconds, if right", "With the entropy negated", "Peak MB")
    row(*seconds, round(tracemalloc.get_traced_memory()[1] / 1e6))


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (right, planted, links, source, rewrites)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "speed"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--per-style", type=int, default=20, help="how many mutants or rewrites")
    args = parser.parse_args()
    if args.part == "speed":
        speed()
    else:
        counts: dict[str, Counter] = defaultdict(Counter)
        for style in styles.STYLES:
            for title, report in PARTS[args.part](style, args.per_style, args.seed):
                counts[title][report.verdict] += 1
        header("", *VERDICTS)
        for title in sorted(counts):
            row(title, *(counts[title][verdict] for verdict in VERDICTS))
