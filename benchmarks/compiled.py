"""Run the reference's own objective and Adam under jax.jit, in float32, for long benchmarks.

Within `with compiled():`, `train` takes the same batches and noise and is several times faster.
Only noise that an objective draws for itself comes from another generator.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np

import bssl_ref as ref
from bssl_kit import consistency
from bssl_kit.consistency import ConsistentObjective
from bssl_ref import Params, Settings, batch_loss

# The linear model's arrays become arguments, so that a step compiles once for many runs.
jax.tree_util.register_dataclass(ConsistentObjective, ["linear", "augment"], ["objective"])


class Generator:
    """As much of NumPy's generator as an objective uses."""

    def __init__(self, seed: Any) -> None:
        self.key = jax.random.key(seed)

    def standard_normal(self, shape: tuple[int, ...]) -> Any:
        self.key, key = jax.random.split(self.key)
        return jax.random.normal(key, shape)

    def random(self, shape: tuple[int, ...]) -> Any:
        self.key, key = jax.random.split(self.key)
        return jax.random.uniform(key, shape)


def take_next(altered: list[Any], x: Any, rng: Generator) -> Any:
    """Stands in for `augment`, which is NumPy code, and so has run before the compiled step."""
    return altered.pop(0)


@contextmanager
def jax_for_autograd() -> Iterator[None]:
    with (
        patch.multiple(ref, np=jnp, getval=jax.lax.stop_gradient, check_batch=lambda *_: None),
        patch.object(consistency, "np", jnp),
    ):
        yield


@partial(jax.jit, static_argnums=1, donate_argnums=2)
def step(objective: Any, settings: Settings, states: Any, rate: Any, batch: Any) -> Any:
    """One step of Adam, which has a state for each array."""
    data, noise, kl_z_weight, seed, progress = batch

    def loss(params: Params) -> Any:
        arguments = params, data, noise, replace(settings, kl_z_weight=kl_z_weight)
        if objective:
            return -objective(*arguments, Generator(seed), progress)["objective"]
        return -ref.objective(*arguments)["objective"]

    with jax_for_autograd():
        gradient = jax.grad(loss)(positions(states))
        return jax.tree.map(lambda g, state: ref.adam_step(state, g, rate), gradient, states)


def positions(states: Any) -> Params:
    return {name: [state.position for state in net] for name, net in states.items()}


def descend(model: ref.Model, data: Any, callback: None) -> ref.Model:
    """`data` is what batch_loss was given. It draws each batch, and hands it over unused."""
    recipe, objective, batches = model.recipe, model.recipe.objective, []
    if objective and not isinstance(objective, ConsistentObjective):
        objective = jax.tree_util.Partial(objective)

    def hand_over(params: Params, data: Any, noise: Any, s: Settings, rng: Any, done: float) -> Any:
        own = objective
        if isinstance(own, ConsistentObjective) and own.augment:
            altered = [own.augment(data[name], rng) for name in ("x_labeled", "x_unlabeled")]
            own = replace(own, augment=jax.tree_util.Partial(take_next, altered))
        batches.append((own, (data, noise, float(s.kl_z_weight), int(rng.integers(2**31)), done)))
        return {"objective": 0.0}

    def start(a: Any) -> ref.AdamState:
        return ref.AdamState(*(b.astype(np.float32) for b in (a, 0 * a, 0 * a)))

    draw_batch = batch_loss(replace(model, recipe=replace(recipe, objective=hand_over)), *data)
    states = jax.tree.map(start, model.params)
    for number in range(recipe.steps):
        draw_batch(model.params, number)
        rate = recipe.learning_rate * (1 - number / recipe.steps)
        own, batch = batches.pop()
        states = step(own, model.settings, states, rate, batch)
    found = {name: [np.array(a, float) for a in positions(states)[name]] for name in model.params}
    if not np.isfinite(ref.as_vector(found)).all():
        raise FloatingPointError("training diverged")
    return replace(model, params=found)


def compiled() -> AbstractContextManager[Any]:
    return patch.multiple(ref, batch_loss=lambda model, *data: data, descend=descend)
