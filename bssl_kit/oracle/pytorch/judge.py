"""check_torch: judge the loss at two points, and measure its gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bssl_kit.oracle.formula.wording import TITLES
from bssl_kit.oracle.pytorch import KEY, CannotFollow, calling
from bssl_kit.oracle.pytorch.arguments import Given, read_data, read_settings
from bssl_kit.oracle.pytorch.data import Data
from bssl_kit.oracle.pytorch.measuring import Meter
from bssl_kit.oracle.pytorch.noise import judge_freshness
from bssl_kit.oracle.pytorch.verdict import CallReport, judge_watched
from bssl_kit.oracle.pytorch.watching import Watcher
from bssl_kit.oracle.report import Report, doubt, fail
from bssl_ref import require

ERRORS_APART = 3  # at which two fitted weights differ
OUR_FAULT = "check_torch has a fault: your loss runs when it is not being checked"
TIES_BROKEN = "Parameters that are 0, or all equal, make formulas coincide, so those were moved."
UNSETTLED = "Finite differences do not settle, as under a schedule, or at a jump in the loss."
PROVED = (
    "Each row, class and draw was followed, the noise is fresh, the formula holds at a second"
    " point, and the gradient matches a finite difference. This covers how the loss is assembled"
    " and wired, not what is inside your networks' layers."
)


@dataclass
class Check:
    loss: Callable[[], Any]
    module: nn.Module
    data: Data
    given: Given

    def __post_init__(self) -> None:
        """Two parameters that wrap one array share a name, so that either accounts for both."""
        named = dict(self.module.named_parameters())
        by_array = {(p.data_ptr(), p.shape): name for name, p in named.items()}
        self.names: dict[Tensor, str] = {p: by_array[p.data_ptr(), p.shape] for p in named.values()}

    def watch(self) -> calling.Watched:
        return calling.watch(self.loss, self.given.extra, Watcher(self.data, self.names))

    def without_extra(self) -> Tensor:
        extra = self.given.extra
        return self.loss() - (extra() if callable(extra) else extra)

    def as_given(self) -> CallReport:
        with calling.left_as_it_was(self.module):
            watched = self.watch()
            call = judge_watched(watched, self.given)
            if call.draws and call.report.verdict != "fail":
                judge_freshness(call.report, call.draws, self.watch().watcher.draws, self.module)
        # From here on, the parameters that the loss read count as given too.
        read = [source.leaf for source in watched.watcher.sources if not source.inputs]
        self.module = nn.ModuleList([self.module, nn.ParameterList(read)])
        return call

    def judge_gradient(self, call: CallReport) -> None:
        meter = Meter(self.without_extra, self.module)
        if (difference := meter.disagreement()) is None:
            return
        if not meter.is_settled(difference):
            doubt(call.report, UNSETTLED)
            return
        is_in_the_loss = meter.is_in_the_loss()
        if call.is_an_estimator and is_in_the_loss:
            return
        text, gap = "does not have the gradient of its own value.", meter.describe_gap(self.names)
        if call.may_stop_gradients or (call.has_every_term and is_in_the_loss):
            doubt(call.report, f"It {text} A surrogate loss may mean that. {gap}")
        else:
            call.report, call.summary = Report(), []
            cause = "term_detached" if is_in_the_loss else "path_detached"
            fail(call.report, KEY, text, cause, gap)

    def at_a_second_point(self, first: CallReport) -> CallReport:
        """Move the parameters. The first report stands if the same formula is read there."""
        with calling.left_as_it_was(self.module):
            calling.move(self.module)
            second = judge_watched(self.watch(), self.given)
        for term in first.fit.weights.keys() & second.fit.weights.keys():
            one, other = first.fit.weights[term], second.fit.weights[term]
            errors = first.fit.errors[term] + second.fit.errors[term]
            if abs(one - other) > ERRORS_APART * errors and second.report.verdict == "pass":
                text = f"The weight on the {TITLES[term.name]} went from {one:.6g} to {other:.6g}"
                fail(second.report, KEY, f"is not a sum of terms. {text}, as in a product.")
        if second.report.verdict != "fail" and second.has_formula:
            return first
        second.report.lines.insert(0, "It fits the bound as given. With its parameters moved:")
        return second

    def judge(self) -> CallReport:
        call = self.as_given()
        if not call.is_finite:
            return call
        with calling.left_as_it_was(self.module):
            if call.report.verdict != "pass" and calling.break_ties(self.module):
                untied = self.as_given()
                findings = {(c.report.verdict, *c.report.causes) for c in (call, untied)}
                if len(findings) > 1 and untied.is_finite:
                    call = untied
                    call.report.lines.append(TIES_BROKEN)
            if call.needs_measuring:
                self.judge_gradient(call)
            return self.at_a_second_point(call) if call.report.verdict == "pass" else call


@np.errstate(all="ignore")
def judge_call(
    loss: Callable[[], Any], module: Any, x: Any, labeled: Any, settings: Mapping[str, Any]
) -> Report:
    require(callable(loss), "loss must be a function of no argument, as in lambda: f(model, x)")
    modules = module if isinstance(module, list | tuple) else [module]
    require(all(isinstance(m, nn.Module) for m in modules), "module must be a torch.nn.Module")
    module = nn.ModuleList(modules) if len(modules) != 1 else modules[0]
    data = read_data(x, labeled)
    given, call = read_settings(settings, data.n_features), CallReport()
    with torch.inference_mode(False), torch.enable_grad():
        try:
            calling.require_watchable(module)
            check = Check(loss, module, data, given)
            call = check.judge()
        except CannotFollow as reason:
            doubt(call.report, str(reason))
        except calling.RaisedInTheLoss as raised:
            with calling.left_as_it_was(module):
                check.without_extra()  # an error is ours, unless this raises one too
            raise RuntimeError(OUR_FAULT) from raised.__cause__
    report = call.report
    report.lines = [*call.heading, *report.lines, *call.summary]
    report.lines += [PROVED] if report.verdict == "pass" else []
    return report
