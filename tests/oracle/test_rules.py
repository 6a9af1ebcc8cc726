"""check_torch's four rules, each on a small model with one part changed."""

import copy
import itertools
import re
import tracemalloc

import numpy as np
import pytest
from helpers import needs, report_of

from bssl_kit.oracle import check_torch

torch = needs("torch")

from small_models import VAE, B, D, H, K, Z, bce, papers_model, plain_kl  # noqa: E402
from torch import distributions as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from bssl_kit.oracle.pytorch import watching  # noqa: E402


def test_the_unchanged_models_pass():
    for report in VAE().report(), papers_model(), papers_model(bayesian=True):
        assert report.verdict == "pass", report


# ---- The gradient is measured ----


def with_backward(factor):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, a):
            return a.clone()

        @staticmethod
        def backward(context, gradient):
            return None if factor is None else factor * gradient

    return Function.apply


def hooked(a):
    a = a.clone()
    a.register_hook(lambda gradient: gradient / 2)
    return a


CUTS = {
    "rewrapped": lambda a: torch.autograd.Variable(a.data, requires_grad=True).view(a.shape),
    "no backward": with_backward(None),
    "a reversed backward": with_backward(-1),
    "a hook": hooked,
    "one column detached": lambda a: torch.cat([a[:, :1].detach(), a[:, 1:]], 1),
    "rounded": lambda a: (8 * a).round() / 8 if a.shape[1] == H else a.round(),
    "through a list": lambda a: torch.tensor(a.tolist(), requires_grad=True),
}


@pytest.mark.parametrize("place", ["hidden", "outputs", "code"])
@pytest.mark.parametrize("cut", CUTS)
def test_a_gradient_that_is_lost_or_changed_does_not_pass(cut, place):
    report = VAE(**{place: CUTS[cut]}).report()
    assert report.verdict == "fail" or (cut == "through a list" and report.verdict != "pass"), (
        report
    )


def test_a_gap_is_told_by_both_slopes_and_a_parameter():
    text = str(VAE(hidden=with_backward(2)).report())
    slopes = re.search(r"backward gives a slope of (\S+), and a finite difference (\S+)\.", text)
    assert float(slopes[1]) == pytest.approx(2 * float(slopes[2]), 1e-3)
    assert "change of trunk." in text


def sampled_kl(prior, hold=lambda a: a):
    def kl(mean, log_var, z):
        q = dist.Normal(hold(mean), hold(log_var / 2).exp())
        return (q.log_prob(z) - prior.log_prob(z)).sum(-1)

    return kl


def kept_noise(mean):
    kept_noise.last = torch.randn_like(mean)
    return kept_noise.last


def kl_from_the_noise(mean, log_var, z):
    return (z**2).sum(1) / 2 - (kept_noise.last**2 + log_var).sum(1) / 2


def filled_in(h):
    out = torch.empty(h.shape)
    for column in range(H):
        out[:, column] = h[:, column]
    return out


STANDARD, GENERATOR = dist.Normal(0.0, 1.0), np.random.default_rng(0)
SOUND = {
    "a backward of its own": {"hidden": with_backward(1)},
    "a detach that cancels": {"hidden": lambda h: (h - h.detach().max()).softmax(1)},
    "a cast": {"hidden": lambda h: h.float().to(torch.float32).type(torch.FloatTensor)},
    "the path derivative": {"kl": sampled_kl(STANDARD, torch.Tensor.detach)},
    "NumPy's noise": {"noise": lambda a: torch.tensor(GENERATOR.normal(size=a.shape)).float()},
    "the top k": {"hidden": lambda h: torch.zeros_like(h).scatter(1, *h.topk(4)[::-1])},
    "an array that is filled in": {"hidden": filled_in},
    "log q from the noise": {"kl": kl_from_the_noise, "noise": kept_noise},
    "a mask": {"hidden": lambda h: h * (h > 0)},
    "a checkpoint": {"hidden": lambda h: checkpoint(torch.sin, h, use_reentrant=False)},
}


@pytest.mark.parametrize("name", SOUND)
def test_what_keeps_the_gradient_passes(name):
    report = VAE(**SOUND[name]).report()
    assert report.verdict == "pass", report


def test_a_known_estimator_does_not_excuse_another_detach():
    vae = VAE(hidden=CUTS["one column detached"], **SOUND["the path derivative"])
    assert vae.report().verdict != "pass"


def test_a_loss_that_changes_from_call_to_call_is_inconclusive():
    calls = itertools.count(1)
    report = VAE(total=lambda error, kl: next(calls) * (error + kl)).report()
    assert report.verdict == "inconclusive" and "schedule" in str(report)


# ---- A formula holds at a second point ----


@pytest.mark.parametrize("total", [lambda a, b: (a + b) ** 2, lambda a, b: (a + b).log()])
def test_a_function_of_the_bound_fails(total):
    assert "is not a sum of terms" in str(VAE(total=total).report())


def test_a_product_of_two_terms_fails():
    assert papers_model("a product").verdict == "fail"


@pytest.mark.parametrize("shape", [(), (D,)])
@pytest.mark.parametrize(("start", "to_std"), [(0.0, torch.exp), (1.0, torch.clone)])
def test_a_decoder_scale_that_starts_at_1_is_told_from_its_mistakes(shape, start, to_std):
    vae = VAE()
    vae.scale = nn.Parameter(torch.full(shape, start))
    vae.error = lambda mean, x: -dist.Normal(mean, to_std(vae.scale)).log_prob(x).sum(1)
    assert vae.report().verdict == "pass"
    vae.error = lambda m, x: ((x - m) ** 2 / to_std(vae.scale) / 2 + to_std(vae.scale).log()).sum(1)
    assert vae.report().verdict == "fail"


def test_a_learned_scale_may_divide_the_summed_squares():
    vae = VAE(
        error=lambda m, x: ((x - m) ** 2).sum(1) / 2 / vae.log_var.exp() + D * vae.log_var / 2
    )
    vae.log_var = nn.Parameter(torch.tensor(-0.6))
    assert vae.report().verdict == "pass"


def test_a_head_that_starts_at_0_is_told_from_its_mistakes():
    for draw, verdict in ({}, "pass"), ({"draw": lambda m, s, noise: m + s**2 * noise}, "fail"):
        vae = VAE(**draw)
        vae.head.weight.data[Z:], vae.head.bias.data[Z:] = 0, 0
        assert vae.report().verdict == verdict


@pytest.mark.parametrize("failing_call", [None, 1, 4, 6])
def test_the_model_comes_back_bit_for_bit_even_after_an_error(failing_call):
    vae, calls = VAE(), itertools.count(1)
    vae.decoder.insert(1, nn.BatchNorm1d(H))
    vae.history, vae.steps = [], torch.zeros(())
    before, addresses = copy.deepcopy(vae.state_dict()), [p.data_ptr() for p in vae.parameters()]

    def loss():
        vae.history.append(vae.steps.add_(1))
        value = vae.loss()
        return value if next(calls) < (failing_call or np.inf) else 1 / 0

    if failing_call:
        with pytest.raises(ZeroDivisionError):
            check_torch(loss, vae, vae.x)
    else:
        check_torch(loss, vae, vae.x)
    after = vae.state_dict()
    assert all(a.dtype == after[key].dtype and a.equal(after[key]) for key, a in before.items())
    assert [p.data_ptr() for p in vae.parameters()] == addresses
    assert not vae.history and not vae.steps


# ---- A missing part is not a smaller model ----


@pytest.mark.parametrize(
    "slip", ["no label term", "no label network", "no weight noise", "a stale scale"]
)
def test_the_papers_model_without_a_part_does_not_pass(slip):
    assert papers_model(slip, bayesian="label" not in slip).verdict != "pass"


def test_a_parameter_that_nothing_reads_is_named_until_it_is_frozen():
    vae = VAE()
    vae.spare = nn.Linear(Z, K)
    report = vae.report()
    assert report.verdict == "inconclusive" and "spare.bias, spare.weight" in str(report)
    assert "may be the bug" in str(report)
    vae.spare.requires_grad_(False)
    assert vae.report().verdict == "pass"


def test_a_network_that_only_a_declared_term_reads_is_accounted_for():
    vae = VAE(total=lambda error, kl: error + kl + extra())
    vae.other = nn.Sequential(nn.Linear(D, H), nn.Linear(H, 1))

    def extra():
        return vae.other(vae.x).square().mean()

    assert vae.report(extra=extra).verdict == "pass"


def test_an_encoder_whose_scale_is_never_read_does_not_pass():
    vae = VAE(draw=lambda mean, std, noise: mean + noise, kl=lambda m, v, z: (m**2).sum(1) / 2)
    assert vae.report().verdict == "inconclusive"


NO_BOUND = {
    "no reconstruction": {"total": lambda error, kl: kl},
    "no x in the error": {"error": lambda out, x: out.square().sum(1)},
    "half a cross-entropy": {"error": lambda out, x: -(x * F.logsigmoid(out)).sum(1)},
    "an error that is not squared": {"error": lambda out, x: (out - x).sum(1)},
    "no mean in z": {"draw": lambda mean, std, noise: std * noise},
    "divided by the noise": {"draw": lambda mean, std, noise: mean + std / noise},
    "another scale in z": {"draw": lambda mean, std, noise: mean + std.sigmoid() * noise},
    "a scale that can be 0": {"draw": lambda mean, std, noise: mean + std.log().relu() * noise},
    "a cubed mean": {"kl": lambda m, log_var, z: plain_kl(m, log_var) + (m**3 - m**2).sum(1) / 2},
    "a KL capped at 0": {"kl": lambda m, log_var, z: plain_kl(m, log_var).clamp(0, 0)},
    "two halves missing": {"kl": lambda m, v, z: (m**2 + v.exp() - v / 2 - 1 / 2).sum(1)},
}


@pytest.mark.parametrize("name", NO_BOUND)
def test_what_no_model_would_give_fails(name):
    assert VAE(**NO_BOUND[name]).report().verdict == "fail"


def closed_form(prior):
    return lambda m, v, z: dist.kl_divergence(dist.Normal(m, (v / 2).exp()), prior).sum(1)


def plus(penalty):
    return {"kl": lambda mean, log_var, z: plain_kl(mean, log_var) + penalty(mean, z)}


def likelihood(make):
    return {"error": lambda out, x: -make(out).log_prob(x).sum(1)}


OTHER_MODELS = {
    "a narrow prior": {"kl": closed_form(dist.Normal(0.0, 0.5))},
    "a shifted prior": {"kl": closed_form(dist.Normal(1.0, 2.0))},
    "a prior for each dimension": {"kl": closed_form(dist.Normal(torch.arange(4.0), 1.0))},
    "a Laplace prior": {"kl": closed_form(dist.Laplace(0.0, 1.0))},
    "a Cauchy prior": {"kl": sampled_kl(dist.Cauchy(0.0, 1.0))},
    "a penalty on the covariance": plus(lambda mean, z: (mean.T @ mean / B).square().sum()),
    "a kernel": plus(lambda mean, z: torch.cdist(mean, mean + 1).neg().exp().mean()),
    "free bits": {"kl": lambda mean, log_var, z: plain_kl(mean, log_var).clamp(min=50)},
    "a continuous Bernoulli": likelihood(lambda out: dist.ContinuousBernoulli(logits=out)),
    "a Laplace likelihood": likelihood(lambda out: dist.Laplace(out, 0.3)),
    "a Cauchy likelihood": likelihood(lambda out: dist.Cauchy(out, 0.3)),
    "an exponential": likelihood(lambda out: dist.Exponential(out.exp())),
    "a multinomial": {"error": lambda out, x: -(x * out.log_softmax(1)).sum(1)},
    "weighted features": {"error": lambda out, x: (torch.arange(1, 13) * (out - x) ** 2).sum(1)},
}


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_what_another_model_would_give_is_inconclusive(name):
    report = VAE(**OTHER_MODELS[name]).report()
    assert report.verdict == "inconclusive", report


def test_eq_8_must_hold_with_some_prior_but_the_labels_may_be_scored_in_any_way():
    assert papers_model("q for log q").verdict == "fail"
    assert papers_model("another p(y)").verdict == "inconclusive"
    assert papers_model("smoothed labels").verdict == "inconclusive"


# ---- Only what was tested is named ----


@pytest.mark.parametrize("slip", ["reads the noise", "reads the mean"])
def test_a_label_network_that_does_not_read_z_alone_is_told_so(slip):
    assert papers_model(slip).causes == ["z_bypassed"]


@pytest.mark.parametrize("draw", [lambda m, s, noise: m, lambda m, s, noise: m + noise])
def test_a_vae_with_two_heads_is_not_told_of_classes(draw):
    vae = VAE(draw=draw)
    vae.head = nn.ModuleList([nn.Linear(H, Z), nn.Linear(H, Z)])

    def loss():
        mean, log_var = (head(vae.trunk(vae.x)) for head in vae.head)
        z = draw(mean, None, torch.randn_like(mean))
        return (bce(vae.decoder(z), vae.x) + plain_kl(mean, log_var)).mean()

    report = report_of(check_torch, loss, vae, vae.x)
    assert report.verdict == "fail" and "class" not in str(report) and "m2" not in str(report)


@pytest.mark.parametrize("alter", [lambda e: e.clamp(-1.5, 1.5), torch.tanh, lambda e: e + 0.1])
def test_noise_that_is_altered_is_called_not_normal(alter):
    report = VAE(noise=lambda mean: alter(torch.randn_like(mean))).report()
    assert report.causes == ["noise_not_normal"], report


def test_a_missing_kl_is_called_missing_however_small_its_beta():
    assert VAE(kl=lambda *_: torch.zeros(1)).report(kl_z_weight=1e-6).causes == ["kl_dropped"]


def test_an_absolute_error_is_not_called_gaussian():
    text = str(VAE(error=lambda out, x: (out - x).abs().sum(1)).report())
    assert "gaussian decoder" not in text and "p_x_var" not in text


def test_plain_squares_have_their_reductions_named():
    vae = VAE(error=F.mse_loss, kl=lambda mean, log_var, z: plain_kl(mean, log_var).sum())
    assert "log_p_x_mean, kl_summed_over_rows" in str(vae.report())


def test_a_relu_on_the_log_variance_draws_the_warning():
    vae = VAE(outputs=lambda out: torch.cat([out[:, :Z], out[:, Z:].relu()], 1))
    assert "softplus_on_log_var" in str(vae.report())


def test_a_network_alone_is_told_that_it_has_no_z():
    vae = VAE()
    report = report_of(check_torch, lambda: vae.trunk(vae.x).logsumexp(1).sum(), vae, vae.x)
    assert report.verdict == "inconclusive" and "draws no Gaussian z" in str(report)


def test_an_error_of_ours_is_called_ours(monkeypatch):
    monkeypatch.setattr(watching.Watcher, "before", lambda *_: [][0])
    with pytest.raises(RuntimeError, match="check_torch has a fault") as raised:
        VAE().report()
    assert isinstance(raised.value.__cause__, IndexError)


# ---- What is assumed of PyTorch ----


def test_two_parameters_may_wrap_one_array():
    vae = VAE()
    vae.twin = nn.Parameter(vae.head.weight)
    assert vae.report().verdict == "pass"


def test_parameters_may_share_one_vector():
    vae = VAE()
    vae.log_std = nn.Parameter(torch.full((D,), -0.3))
    vae.error = lambda mean, x: -dist.Normal(mean, vae.log_std.exp()).log_prob(x).sum(1)
    vector = nn.utils.parameters_to_vector(vae.parameters()).detach()
    nn.utils.vector_to_parameters(vector, vae.parameters())
    assert vae.report().verdict == "pass"


@pytest.mark.parametrize(
    ("layer", "dtype"), [(nn.RNN, torch.float32), (nn.GRU, torch.float32), (nn.LSTM, torch.float64)]
)
def test_a_recurrent_encoder_passes(layer, dtype):
    vae = VAE()
    vae.trunk, vae.head = layer(4, 2 * Z, batch_first=True), None
    vae.to(dtype).x = vae.x.to(dtype)
    steps = vae.x.view(B, 3, 4)
    vae.encode = lambda: vae.trunk(steps)[0][:, -1]
    assert vae.report().verdict == "pass"


@pytest.mark.parametrize(("is_reentrant", "verdict"), [(True, "inconclusive"), (False, "pass")])
def test_a_checkpointed_decoder_gets_a_verdict(is_reentrant, verdict):
    vae = VAE()
    vae.decode = lambda z: checkpoint(vae.decoder, z, use_reentrant=is_reentrant)
    assert vae.report().verdict == verdict


@pytest.mark.parametrize("is_sliced_in_the_call", [False, True])
def test_a_slice_of_a_data_set_takes_no_memory_in_proportion_to_it(is_sliced_in_the_call):
    vae, data = VAE(), torch.rand(400_000, D)
    vae.x = data[:B]

    def loss():
        vae.x = data[:B] if is_sliced_in_the_call else vae.x
        return vae.loss()

    check_torch(loss, vae, vae.x)  # which imports all that it needs
    tracemalloc.start()
    try:
        check_torch(loss, vae, vae.x)
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 10
    finally:
        tracemalloc.stop()
