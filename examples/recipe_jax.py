"""Check a JAX model: its loss on the networks' outputs, and the gradient through the networks."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bssl_kit.oracle import CheckFailed, Report, check_outputs

STEP, TOLERANCE, ROUNDING = 1e-3, 0.05, 1e-6
KINKED = 0.2  # the share of entries whose finite differences a ReLU's kink may spoil


def check_model(networks: Callable, params: Any, loss_of: Callable, declared: dict) -> Report:
    """networks(params) runs the networks on one batch with one key, and returns their outputs."""
    if stopped := stopped_gradients(networks, params):
        lines = [f"Read as {declared['model']}, as declared."]
        lines += [f"A gradient is stopped on the way from {path}." for path in stopped]
        raise CheckFailed(Report("fail", causes=["path_detached"], lines=lines))
    report = check(loss_of, networks(params), declared)
    report.lines.append("The recipe then checked that last point, by finite differences.")
    return report


def check(loss_of: Callable, outputs: dict, declared: dict) -> Report:
    """outputs is keyed like "unlabeled/q_z_mean"; declared holds model, data/ and setting/ keys.

    This sees only loss_of, and so no stop_gradient before the outputs.
    """
    loss, grads = jax.value_and_grad(loss_of)(outputs)
    return check_outputs(
        {
            **declared,
            "loss/total": loss,
            "setting/gradients": "direct",  # each with the rest fixed
            **{f"output/{key}": a for key, a in outputs.items()},
            **{f"grad/{key}": g for key, g in grads.items()},
        }
    )


def stopped_gradients(networks: Callable, params: Any) -> list[str]:
    """Where an output's derivative by an array of parameters is not its finite difference."""
    named, tree = jax.tree_util.tree_flatten_with_path(params)
    rng, stopped = np.random.default_rng(0), []
    for moved, (path, leaf) in enumerate(named):
        direction = rng.standard_normal(leaf.shape).astype(leaf.dtype)

        def after(step: Any, moved: int = moved, direction: Any = direction) -> dict:
            leaves = [a + step * direction if i == moved else a for i, (_, a) in enumerate(named)]
            return networks(jax.tree_util.tree_unflatten(tree, leaves))

        outputs, slopes = jax.jvp(after, (0.0,), (1.0,))
        ahead, behind = after(STEP), after(-STEP)
        for key, slope in slopes.items():
            difference = np.asarray(ahead[key] - behind[key]) / (2 * STEP)
            allowed = TOLERANCE * np.abs(difference).mean()
            allowed += ROUNDING * np.abs(outputs[key]).max() / STEP
            if np.mean(np.abs(slope - difference) > allowed) > KINKED:
                stopped.append(f"params{jax.tree_util.keystr(path)} to {key}")
    return stopped
