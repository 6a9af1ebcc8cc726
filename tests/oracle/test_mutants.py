"""No generated mutant passes, and no rewrite fails. benchmarks/oracle.py runs more of them."""

import random
from itertools import cycle

from helpers import needs

needs("torch")
needs("pyro")

import rewrites  # noqa: E402
import source_mutants as source  # noqa: E402
from mutants import LINKS, judged, mutants_of  # noqa: E402
from style_checks import built, checked  # noqa: E402
from styles import STYLES  # noqa: E402

PER_STYLE, SOURCE_PER_STYLE = 1, 2


def test_no_wrong_mutant_passes_and_most_fail_with_the_link_named():
    rng, n_wrong, n_named = random.Random(0), 0, 0
    for name in STYLES:
        for mutant in rng.sample(mutants_of(name), PER_STYLE):
            is_wrong, report = judged(mutant)
            if is_wrong:
                assert report.verdict != "pass", mutant
                n_wrong += 1
                n_named += report.verdict == "fail" and bool(LINKS.intersection(report.causes))
            else:
                assert report.verdict != "fail", (mutant, str(report))
    assert n_wrong > len(STYLES) * PER_STYLE / 2
    assert n_named >= 0.75 * n_wrong


def test_no_source_mutant_that_breaks_the_bound_passes_and_no_equivalent_one_fails():
    verdicts = {source.BREAKS: [], source.EQUIVALENT: [], source.ANOTHER_BOUND: []}
    for name in STYLES:
        for mutant, kind in source.sample(name, SOURCE_PER_STYLE, seed=0):
            verdict = checked(built(source.style_of(mutant))).verdict
            assert (kind, verdict) not in [(source.BREAKS, "pass"), (source.EQUIVALENT, "fail")], (
                mutant
            )
            verdicts[kind].append(verdict)
    assert verdicts[source.EQUIVALENT]
    assert verdicts[source.BREAKS].count("fail") > 2 / 3 * len(verdicts[source.BREAKS])


def test_no_rewrite_that_keeps_the_loss_fails_and_most_pass():
    verdicts = []
    for name, kind in zip(STYLES, cycle(rewrites.KINDS), strict=False):
        for rewrite in rewrites.sample(name, kind, 1, seed=0):
            report = checked(built(source.style_of(rewrite)))
            assert report.verdict != "fail", (rewrite, str(report))
            verdicts.append(report.verdict)
    assert verdicts.count("pass") > 3 / 4 * len(STYLES)


def test_one_batch_that_is_detached_from_a_pass_over_both_fails():
    every = mutants_of("m2_one_pass")
    (mutant,) = [m for m in every if m.site.startswith("named terms") and m.change == "detached"]
    is_wrong, report = judged(mutant)
    assert is_wrong and report.verdict == "fail" and "term_detached" in report.causes
