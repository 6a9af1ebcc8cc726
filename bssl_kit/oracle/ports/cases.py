"""Make cases: inputs chosen so that mistakes show, beside all that the reference makes of them.

Random numbers come from RandomState, whose stream NumPy promises never to change.
"""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

import bssl_ref as ref
from bssl_kit import archive, baselines
from bssl_kit.archive import Arrays, as_arrays, pack_networks, pack_settings
from bssl_kit.oracle import evaluate
from bssl_kit.oracle.keys import require_known
from bssl_kit.oracle.mistakes.patching import patched
from bssl_kit.oracle.ports.quadrature import exact_values
from bssl_ref import Array, Params, require

MODELS = ("sslpe", "sslapd", "m2", "vae")
MARGIN = 1e-3  # sought between each ReLU input or Gibbs uniform and its threshold
MAX_THRESHOLDS = 10_000  # with more, no draw can be clear of them all
SEARCH_BUDGET, COST_OF_A_TRY = 5_000_000, 1000  # in thresholds
GIBBS_STEPS = 9


def random_params(model: str, d: int, k: int, rng: Any, **sizes: Any) -> Params:
    """Non-zero biases, and variances that lie well above and below 1."""
    params = ref.init_params(d, k, rng, bayesian=model == "sslapd", **sizes)
    if model == "m2":
        params = baselines.as_m2(params, rng)
    if model == "vae":
        params = {"q_z": [params["q_z"][0][:d], *params["q_z"][1:]], "p_x": params["p_x"]}
    for net in params.values():
        net[1::2] = [rng.uniform(-0.5, 0.5, len(b)) for b in net[1::2]]
    params["q_z"][-1][sizes["n_latent"] :] += np.linspace(-2.5, 1.5, sizes["n_latent"])
    if sizes["likelihood"] == "gaussian":
        params["p_x"][-1][d:] += np.linspace(1.5, -1.5, d)
        # Damped, or a rare z, through exp(-log_var), swamps every other term.
        params["p_x"][-2][:, d:] *= 0.1
    if model == "sslapd":
        params["p_y_log_var"] = [rng.uniform(-7, -3, a.shape) for a in params["p_y"]]
        params["p_y_log_var"][-1][0] = 1.0
    return params


def random_inputs(
    model: str, params: Params, batch: Sequence[int], n_samples: int, likelihood: str, rng: Any
) -> Arrays:
    n_classes = 0 if model == "vae" else ref.count_classes(params)
    n_encoder_inputs = len(params["q_z"][0])
    d, n_latent = n_encoder_inputs - n_classes, ref.count_latent(params)
    draw = rng.standard_normal if likelihood == "gaussian" else rng.random
    if model == "vae":
        noise = rng.standard_normal((n_samples, batch[1], n_latent))
        return {"data/x_unlabeled": draw((batch[1], d)), "noise/z_unlabeled": noise}
    data = {
        "x_labeled": draw((batch[0], d)),
        "y_labeled": rng.permutation(batch[0]) % n_classes,
        "x_unlabeled": draw((batch[1], d)),
    }
    noise = ref.draw_noise(params, data, n_samples, rng)
    inputs = {f"data/{name}": a for name, a in data.items()}
    inputs |= pack_networks("noise", {"p_y": noise.pop("p_y")})
    inputs |= {f"noise/{name}": a for name, a in noise.items()}
    if ref.has_label_network(params):
        shape = (2 if n_latent <= 2 else 1, GIBBS_STEPS)  # two chains only where the case is small
        draws = [rng.standard_normal(shape + a.shape) for a in params.get("p_y_log_var", [])]
        inputs |= pack_networks("gibbs", {"p_y": draws})
        inputs["gibbs/z"] = rng.standard_normal((*shape, batch[1], n_latent))
        inputs["gibbs/uniforms"] = rng.random((*shape, batch[1]))
    inputs["adam/start"], inputs["adam/learning_rate"] = rng.standard_normal(5), np.array(0.1)
    inputs["adam/gradients"] = rng.standard_normal((4, 5)) * np.logspace(-8, 2, 5)
    return inputs


def closest_threshold(case: Arrays) -> tuple[float, int]:
    """How near any ReLU input or Gibbs uniform is to where rounding could flip it; their count."""
    gaps = []

    def relu(h: Array) -> Array:
        gaps.append(np.abs(h).ravel())
        return ref.relu(h)

    def pick_class(probs: Array, uniform: Array) -> Array:
        gaps.append(np.abs(np.cumsum(probs, axis=-1) - uniform[..., None]).ravel())
        return ref.pick_class(probs, uniform)

    patched(evaluate, {ref.relu: relu, ref.pick_class: pick_class}).evaluate(case, ["value/gibbs/"])
    return min((g.min(initial=1) for g in gaps), default=1), sum(map(len, gaps))


@np.errstate(under="ignore")
def make_case(
    model: str = "sslapd",
    *,
    given: Mapping[str, Any] | None = None,
    n_features: int = 4,
    n_classes: int = 3,
    n_latent: int = 5,
    hidden: Sequence[int] = (8, 11),
    batch: tuple[int, int] = (6, 7),
    n_samples: int = 2,
    likelihood: str = "gaussian",
    kl: str = "analytic",
    exact: bool = False,
    seed: int = 0,
) -> Arrays:
    """A case for sslpe, sslapd, m2 or vae, keyed as in docs/format.md.

    `given` holds any inputs of your own under their keys: param/, data/, noise/ or setting/.
    Their sizes override the arguments, and the rest is drawn at random. `batch` counts the
    labeled and the unlabeled rows. `exact` adds the values that need quadrature.
    """
    require(model in MODELS, f"model must be one of {', '.join(MODELS)}, not {model!r}")
    own = as_arrays(given or {})
    own |= {key: a.astype(float) for key, a in own.items() if a.dtype.kind == "f"}
    likelihood, kl = str(own.get("setting/likelihood", likelihood)), str(own.get("setting/kl", kl))

    def size(keys: list[str], axis: int, default: int) -> int:
        """The length of that axis in the first of those keys that was given."""
        lengths = [own[key].shape[axis] for key in keys if key in own and own[key].ndim]
        return lengths[0] if lengths else default

    def depth(net: str) -> int:
        return len(archive.under(f"param/{net}", own)) // 2

    def n_outputs(net: str, default: int) -> int:
        return size([f"param/{net}/{depth(net) - 1}/b"], 0, default)

    d = size(["data/x_unlabeled", "data/x_labeled"], -1, size(["param/q_y/0/w"], 0, n_features))
    k, z = n_outputs("q_y", n_classes), n_outputs("q_z", 2 * n_latent) // 2
    batch = size(["data/x_labeled"], 0, batch[0]), size(["data/x_unlabeled"], 0, batch[1])
    n_samples = size(["noise/z_unlabeled", "noise/z_labeled"], 0, n_samples)
    if depth("q_z"):
        hidden = [size([f"param/q_z/{layer}/b"], 0, 0) for layer in range(depth("q_z") - 1)]
    ref.check_numbers(1, Integral, n_features=d, n_classes=k, n_latent=z, n_samples=n_samples)
    ref.check_numbers(1, Integral, batch=min(batch))
    ref.check_networks(hidden, d, k, z, n_rows=n_samples * (batch[0] + k * batch[1]))
    settings = ref.Settings(
        n_labeled=3 * batch[0] + 1,
        n_unlabeled=8 * batch[1] + 5,
        alpha=1.7,
        labeled_weight=2.5,
        likelihood=likelihood,
        kl=kl,
    )

    rng: Any = np.random.RandomState(seed)
    searched = 0
    while True:
        params = random_params(model, d, k, rng, n_latent=z, hidden=hidden, likelihood=likelihood)
        case = {"format": np.array(archive.FORMAT), "model": np.array(model)}
        case |= pack_settings(settings) | pack_networks("param", params)
        case |= random_inputs(model, params, batch, n_samples, likelihood, rng)
        check_given(own, case, k)
        case |= own
        with np.errstate(all="ignore"):
            margin, n_thresholds = closest_threshold(case)
        searched += n_thresholds + COST_OF_A_TRY
        if margin >= MARGIN or n_thresholds > MAX_THRESHOLDS or searched > SEARCH_BUDGET:
            break
    case |= evaluate.evaluate(case)
    return case | (exact_values(case, rng) if exact else {})


def check_given(own: Arrays, case: Arrays, n_classes: int) -> None:
    require_known(own, case)
    for key, a in own.items():
        require(a.shape == case[key].shape, f"{key} must be {case[key].shape}, not {a.shape}")
        if case[key].dtype.kind != "U":
            require(a.dtype.kind != "U" and np.isfinite(a).all(), f"{key} must be finite numbers")
    if "data/y_labeled" in own:
        y = own["data/y_labeled"]
        require(np.isin(y, range(n_classes)).all(), "data/y_labeled: not 0..K-1")
        own["data/y_labeled"] = y.astype(int)


def evaluated(model: str, inputs: Mapping[str, Any]) -> Arrays:
    case = as_arrays({"format": archive.FORMAT, "model": model, **inputs})
    return case | evaluate.evaluate(case)


def svgd_case(particles: Array, bandwidth: str | float) -> Arrays:
    settings = {"setting/bandwidth": bandwidth, "setting/learning_rate": 0.1}
    scores = (1 - particles) * [0.5, 1, 4]  # those of a Gaussian
    return evaluated("svgd", settings | {"data/particles": particles, "data/scores": scores})


def mixture_case(rng: Any, spread: float) -> Arrays:
    factors = rng.standard_normal((4, 3, 3))
    inputs = {
        "param/weights": [0.1, 0.2, 0.3, 0.4],
        "param/means": rng.standard_normal((4, 3)),
        "param/covariances": factors @ factors.swapaxes(1, 2) + 0.2 * np.eye(3),
        "data/points": spread * rng.standard_normal((7, 3)),
    }
    return evaluated("mixture", inputs)


@np.errstate(under="ignore")
def standard_cases() -> dict[str, Arrays]:
    """The cases that `bssl-ref cases` writes, by name."""
    cases = {
        f"{model}_{likelihood}_{kl}": make_case(model, likelihood=likelihood, kl=kl)
        for model in MODELS
        for likelihood in ("gaussian", "bernoulli")
        for kl in ("analytic", "sampled")
    }
    warm = {"setting/min_variance": 0.3, "setting/kl_z_weight": 0.6}
    cases["sslapd_warm_up_and_variance_floor"] = make_case("sslapd", given=warm)
    for model in "sslpe", "sslapd", "m2":
        cases[f"{model}_exact"] = make_case(model, n_latent=2, n_samples=5, hidden=[8], exact=True)

    saturated = {"param/q_y/2/b": [800.0, 0.5, 799.0], "param/p_x/2/b": [800.0, -800.0, 0.3, -40.0]}
    cases["m2_hard_saturated_logits"] = make_case("m2", likelihood="bernoulli", given=saturated)
    given = saturated | {"param/p_y/2/b": [-799.0, 1.0, 0.5]}
    cases["sslpe_hard_saturated_logits"] = make_case("sslpe", likelihood="bernoulli", given=given)
    means = [0.1, -0.2, 0.3, 0.4, -0.5]
    tiny = {"param/q_z/2/b": [*means, -40, -25, -1, 0.5, 1]}
    tiny["param/p_y_log_var/2/b"] = [-40.0, -25, -3]
    cases["sslapd_hard_tiny_variances"] = make_case(given=tiny)
    tiny = {"param/q_z/2/b": [*means, -20, -2, -1, 0.5, 1]}
    cases["sslapd_hard_tiny_variances_sampled"] = make_case(kl="sampled", given=tiny)
    tiny = {"param/p_x/2/b": [*means[:4], -18, -1, 0.5, 1]}
    cases["sslapd_hard_tiny_decoder_variance"] = make_case(given=tiny)

    rng = np.random.RandomState(0)
    particles = rng.standard_normal((8, 3)) * [2, 1, 0.5]
    cases["svgd_median"] = svgd_case(particles, "median")
    cases["svgd_blackjax"] = svgd_case(particles, "blackjax")
    cases["svgd_fixed_bandwidth"] = svgd_case(particles, 3.7)
    cases["svgd_hard_coincident"] = svgd_case(particles[[0, 0, 0, 0, 0, 0, 0, 1]], "median")
    cases["mixture"] = mixture_case(rng, 2)
    cases["mixture_hard_far_points"] = mixture_case(rng, 200)
    return cases
