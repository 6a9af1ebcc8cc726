"""SSLPE, SSLAPD and M2 in Pyro, on TraceEnum_ELBO, with a Gaussian p(x|z).

    python pyro_port.py CASE RESULTS    writes estimates for `bssl-ref check CASE RESULTS`

Pyro draws its own noise, so use a case whose name ends in _exact.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from torch import Tensor, nn

ELBO = TraceEnum_ELBO(max_plate_nesting=1)


def mlp(weights: list[Tensor], *inputs: Tensor) -> Tensor:
    """weights is [w0, b0, w1, b1, ...], so that a draw of them can stand in for parameters."""
    rows = torch.broadcast_shapes(*(a.shape[:-1] for a in inputs))
    h = torch.cat([a.expand(*rows, -1) for a in inputs], dim=-1)
    for i in range(0, len(weights), 2):
        h = nn.functional.linear(h.relu() if i else h, weights[i].T, weights[i + 1])
    return h


def gaussian(out: Tensor, min_variance: float = 0) -> Any:
    mean, raw = out.chunk(2, dim=-1)
    return dist.Normal(mean, (min_variance + raw.exp()).sqrt()).to_event(1)


class Model(nn.Module):
    """Built from a case's param/ and setting/ keys. Without a p_y network it is M2."""

    def __init__(self, case: Mapping[str, Any], dtype: torch.dtype = torch.float64) -> None:
        super().__init__()
        self.s = {k.removeprefix("setting/"): case[k].item() for k in case if "setting/" in k}
        nets: dict[str, list[Tensor]] = {}
        for key in sorted(k for k in case if k.startswith("param/") and k.endswith("/w")):
            layer = [torch.tensor(case[key[:-1] + part], dtype=dtype) for part in "wb"]
            nets.setdefault(key.split("/")[1], []).extend(layer)
        self.nets: Any = nn.ModuleDict({name: nn.ParameterList(net) for name, net in nets.items()})
        self.classes = torch.eye(len(nets["q_y"][-1]), dtype=dtype)
        self.origin = torch.zeros(len(nets["q_z"][-1]) // 2, dtype=dtype)

    def batches(self, x_l: Tensor, y_l: Tensor, x_u: Tensor) -> list[Any]:
        return [
            ("labeled", x_l, y_l, self.s["labeled_weight"] * self.s["n_labeled"] / len(x_l)),
            ("unlabeled", x_u, None, self.s["n_unlabeled"] / len(x_u)),
        ]

    def model(self, x_l: Tensor, y_l: Tensor, x_u: Tensor) -> None:
        pyro.module("networks", self)
        w_y = list(self.nets["p_y"]) if "p_y" in self.nets else []
        if "p_y_log_var" in self.nets:
            priors = [dist.Normal(torch.zeros_like(w), 1).to_event(w.ndim) for w in w_y]
            w_y = [pyro.sample(f"w_{i}", prior) for i, prior in enumerate(priors)]
        q_y = dist.Categorical(logits=mlp(list(self.nets["q_y"]), x_l))
        pyro.factor("alpha_term", self.s["alpha"] * q_y.log_prob(y_l).mean())
        uniform = dist.Categorical(logits=0 * self.classes[0])
        for name, x, known, scale in self.batches(x_l, y_l, x_u):
            with pyro.plate(name, len(x)), poutine.scale(scale=scale):
                # Enumeration needs y before z, as in the guide. So y is drawn from a placeholder
                # that scores nothing, and its real probability is added once z is known.
                y = pyro.sample(f"y_{name}", uniform.mask(torch.tensor(not w_y)), obs=known)
                z = pyro.sample(f"z_{name}", dist.Normal(self.origin, 1).to_event(1))
                if w_y:
                    p_y = dist.Categorical(logits=mlp(w_y, z, x))
                    pyro.factor(f"log_p_y_{name}", p_y.log_prob(y))
                out = mlp(list(self.nets["p_x"]), *([z] if w_y else [z, self.classes[y]]))
                pyro.sample(f"x_{name}", gaussian(out, self.s["min_variance"]), obs=x)

    def guide(self, x_l: Tensor, y_l: Tensor, x_u: Tensor) -> None:
        if "p_y_log_var" in self.nets:
            pairs = zip(self.nets["p_y"], self.nets["p_y_log_var"], strict=True)
            for i, (mean, log_var) in enumerate(pairs):
                pyro.sample(f"w_{i}", dist.Normal(mean, (log_var / 2).exp()).to_event(mean.ndim))
        for name, x, y, scale in self.batches(x_l, y_l, x_u):
            with pyro.plate(name, len(x)), poutine.scale(scale=scale):
                if y is None:
                    q_y = dist.Categorical(logits=mlp(list(self.nets["q_y"]), x))
                    y = pyro.sample(f"y_{name}", q_y, infer={"enumerate": "parallel"})
                pyro.sample(f"z_{name}", gaussian(mlp(list(self.nets["q_z"]), x, self.classes[y])))


def results_for(case: Mapping[str, Any], repeats: int = 1000) -> dict[str, Any]:
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    m = Model(case)
    data = [
        torch.tensor(case[f"data/{name}"]) for name in ("x_labeled", "y_labeled", "x_unlabeled")
    ]
    return {"estimate/objective": [-ELBO.loss(m.model, m.guide, *data) for _ in range(repeats)]}


if __name__ == "__main__":
    np.savez(sys.argv[2], **results_for(np.load(sys.argv[1])))
