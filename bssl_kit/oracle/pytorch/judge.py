"""check_torch: judge one call of the loss, and call it again for what one call cannot show."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from bssl_kit.oracle.formula.wording import TITLES
from bssl_kit.oracle.mistakes.classes import q_y_detached
from bssl_kit.oracle.mistakes.draws import z_detached
from bssl_kit.oracle.mistakes.objective import term_detached
from bssl_kit.oracle.pytorch import KEY, CannotFollow
from bssl_kit.oracle.pytorch.arguments import Given, read_data, read_settings
from bssl_kit.oracle.pytorch.calling import Watched, left_as_it_was, require_watchable, watch
from bssl_kit.oracle.pytorch.data import Data
from bssl_kit.oracle.pytorch.noise import judge_freshness
from bssl_kit.oracle.pytorch.reading import Outcome, judge_watched
from bssl_kit.oracle.pytorch.replays import Poisoning, Undetaching, Untagged
from bssl_kit.oracle.pytorch.watching import Watcher
from bssl_kit.oracle.report import Report, blame, doubt, fail, some
from bssl_ref import require

SAME_WEIGHT = 0.01  # relatively, in two calls
NAMED_DETACHES = {term_detached.name, z_detached.name, q_y_detached.name}
PROVED = (
    "Each row, class and draw was followed, the noise is fresh, and no path is detached. This"
    " covers how the loss is assembled and wired, not what is inside your networks' layers."
)


@dataclass
class Check:
    loss: Callable[[], Any]
    module: nn.Module
    data: Data
    given: Given

    def watch(self, watcher: Watcher) -> Watched:
        return watch(self.loss, self.given.extra, watcher)

    def first_call(self) -> tuple[Outcome, bool]:
        """The outcome, and whether anything in the value is detached."""
        with left_as_it_was(self.module):
            watched = self.watch(Watcher(self.data))
            outcome = judge_watched(watched, self.module, self.given)
            if outcome.draws and outcome.report.verdict != "fail":
                again = self.watch(Untagged(self.data)).watcher.draws
                judge_freshness(outcome.report, outcome.draws, again, self.module)
        return outcome, bool(watched.marks.detached)

    def judge_detaches(self, outcome: Outcome) -> None:
        """A detach is the fault if the loss has a bound's gradient without it, and another with."""
        watcher, other = Undetaching(self.data), Outcome()
        with left_as_it_was(self.module):
            try:
                other = judge_watched(self.watch(watcher), self.module, self.given)
            except CannotFollow as reason:
                doubt(other.report, str(reason))
        where, report = some(list(watcher.lines)), outcome.report
        is_sound = bool(other.weights) and other.report.verdict != "fail"
        lost = [
            TITLES[term.name]
            for term, weight in other.weights.items()
            if not np.isclose(outcome.weights.get(term, 0), weight, rtol=SAME_WEIGHT, atol=0)
        ]
        if is_sound and (lost or report.verdict == "fail"):
            outcome.report, outcome.summary = Report(), []
            fail(outcome.report, KEY, "does not have the bound's gradient.")
            detail = f"It is right without the detach at {where}."
            if outcome.weights and lost:
                detail += f" It is the {some(list(dict.fromkeys(lost)))}."
            blame(outcome.report, term_detached, detail)
        elif not is_sound and report.verdict == "pass":
            doubt(report, f"Its value holds something that is detached, at {where}. Is it a term?")

    def judge_plain_numbers(self, report: Report) -> None:
        """A term that left PyTorch, as by .item(), is in the value and not in the gradient."""
        watcher = Poisoning(self.data)
        with left_as_it_was(self.module), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the NaN
            try:
                is_used = bool(self.watch(watcher).value.isnan())
            except (CannotFollow, ValueError, AssertionError) as error:
                is_used = False
                doubt(report, f"It needs a number taken at {some(list(watcher.lines))}: {error}")
        if is_used:
            fail(report, KEY, "does not have the bound's gradient.")
            where = some(list(watcher.lines))
            blame(report, term_detached, f"It adds a plain number, taken at {where}.")

    def judge(self) -> Outcome:
        require_watchable(self.module)
        outcome, has_detached = self.first_call()
        is_settled = outcome.is_whole and outcome.report.verdict != "fail"
        if has_detached and not is_settled and not NAMED_DETACHES & set(outcome.report.causes):
            self.judge_detaches(outcome)
        if outcome.report.verdict == "pass" and not outcome.is_whole:
            self.judge_plain_numbers(outcome.report)
        return outcome


@np.errstate(all="ignore")
def judge_call(
    loss: Callable[[], Any], module: Any, x: Any, labeled: Any, settings: Mapping[str, Any]
) -> Report:
    require(
        callable(loss), "loss must be a function of no argument, as in lambda: my_loss(model, x)"
    )
    modules = module if isinstance(module, list | tuple) else [module]
    require(all(isinstance(m, nn.Module) for m in modules), "module must be a torch.nn.Module")
    module = nn.ModuleList(modules) if len(modules) != 1 else modules[0]
    data = read_data(x, labeled)
    check = Check(loss, module, data, read_settings(settings, data.n_features))
    gpus = {parameter.device for parameter in module.parameters() if parameter.is_cuda}
    outcome = Outcome()
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        try:
            outcome = check.judge()
        except CannotFollow as reason:
            doubt(outcome.report, f"check_torch cannot follow this loss: {reason}.")
    report = outcome.report
    report.lines = [outcome.heading, *report.lines, *outcome.summary]
    report.lines += [PROVED] if report.verdict == "pass" else []
    return report
