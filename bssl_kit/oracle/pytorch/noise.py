"""The verdict on the noise in the draws."""

from __future__ import annotations

from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.pytorch.layout import Layout
from bssl_kit.oracle.pytorch.watching import NORMAL
from bssl_kit.oracle.report import Report, blame, doubt, fail, some
from bssl_kit.oracle.statistics import is_shared, noise_fault, one_class_if_shared


def judge_noise(report: Report, layout: Layout, has_formula: bool) -> None:
    """Without a formula, what looked like several draws for a row may be something else."""
    functions = {origin.function for draw in layout.parts.draws for origin in draw.origins}
    for rows, noise in layout.noise().items():
        noise = one_class_if_shared(noise, 1 if noise.ndim == 4 else None)
        noise = noise if has_formula else noise[:1]
        key, fault = f"output/{rows}/z", noise_fault(noise)
        if is_shared(noise, 0) or is_shared(noise, -2):
            fail(report, key, "its noise is not drawn afresh for each row and sample.")
            blame(report, draws.z_noise_shared)
        elif functions - NORMAL and not (has_formula and (fault or noise.min() >= 0)):
            doubt(report, f"{key}: its noise comes from {some(sorted(functions))}. Is it normal?")
        elif functions - NORMAL:
            fail(report, key, f"its noise comes from {some(sorted(functions))}.")
            blame(report, draws.noise_not_normal)
        elif fault:
            fail(report, key, f"not a draw from its Gaussian: {fault[1]}.")
            blame(report, fault[0])
