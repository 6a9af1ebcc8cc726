"""check_torch fails only what it has measured, counts every number, and says only what it knows."""

import collections
import math
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import needs

torch = needs("torch")

from small_models import M2, VAE, B, D, H, K, Z, bce, plain_kl  # noqa: E402
from torch import distributions as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.fx.immutable_collections import immutable_list  # noqa: E402
from torch.nn import functional as F  # noqa: E402

STANDARD = dist.Normal(0.0, 1.0)
ADMISSION = "could not read"


def q_z(mean, log_var):
    return dist.Normal(mean, (log_var / 2).exp())


def log_ratio(mean, log_var, z):
    return (q_z(mean, log_var).log_prob(z) - STANDARD.log_prob(z)).sum(1)


# ---- A call that is repeated ----


def with_kl_from(encode_again):
    vae = VAE()
    vae.kl = lambda *_: plain_kl(*encode_again(vae).chunk(2, 1))
    return vae


def test_an_encoder_that_is_called_again_for_the_kl_passes():
    assert with_kl_from(VAE.encode).report().verdict == "pass"
    assert M2().report().verdict == "pass"


def test_a_second_call_does_not_hide_a_mistake():
    assert with_kl_from(lambda vae: vae.encode().detach()).report().causes == ["term_detached"]


def test_a_decoder_that_is_called_for_each_half_of_the_likelihood_passes():
    vae = VAE(decode=lambda z: z)
    vae.error = lambda z, x: (F.softplus(vae.decoder(z)) - x * vae.decoder(z)).sum(1)
    assert vae.report().verdict == "pass"


def test_a_call_that_only_logs_changes_nothing():
    vae = VAE()
    vae.encode = lambda: (torch.inference_mode()(VAE.encode)(vae), VAE.encode(vae))[1]
    assert vae.report().verdict == "pass"


@pytest.mark.parametrize(
    "encode_again",
    [
        lambda vae: vae.head(vae.trunk(vae.x.flip(0)).tanh()),
        lambda vae: vae.trunk(vae.x).tanh() @ vae.head.weight.T + vae.head.bias,
    ],
    ids=["on reversed rows", "by other functions"],
)
def test_a_second_call_that_cannot_be_matched_is_inconclusive(encode_again):
    report = with_kl_from(encode_again).report()
    assert report.verdict == "inconclusive" and "twice" in str(report), report


# ---- Right code that must not fail ----


def uniform(like):
    return torch.rand_like(like).clamp(1e-6, 1 - 1e-6)


def score_function_loss(vae):
    mean, log_var = vae.encode().chunk(2, 1)
    z = q_z(mean, log_var).rsample().detach()
    error = bce(vae.decode(z), vae.x)
    score = error.detach() * q_z(mean, log_var).log_prob(z).sum(1)
    return (error + score + plain_kl(mean, log_var)).mean()


def two_halves_added(vae):
    mean, log_var = vae.encode().chunk(2, 1)
    logits = vae.decode(q_z(mean, log_var).rsample())
    costs = F.softplus(logits).sum(1) - torch.einsum("ij,ij->i", vae.x, logits)
    return sum((costs + plain_kl(mean, log_var)).chunk(2)).sum()


def with_loss(loss):
    vae = VAE()
    vae.loss = lambda: loss(vae)
    return vae


def with_parts(model, **parts):
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def surrogate(m2, log_q, costs):
    """Its gradient is Eq. 8's, and its value is not."""
    return (log_q.exp().detach() * costs + log_q.exp() * (costs + log_q).detach()).sum(1)


class Draw(torch.autograd.Function):
    @staticmethod
    def forward(context, mean, std):
        context.noise = torch.randn_like(mean)
        return mean + std * context.noise

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient * context.noise


def packed_encoder():
    vae = VAE()
    vae.encode = lambda: vae.rnn(nn.utils.rnn.pack_sequence(list(vae.x.view(B, 3, 4))))[1][0]
    return vae


def twice_for_class_0(m2, x, y):
    return M2.cost(m2, x, y) if y.any() else (M2.cost(m2, x, y) + M2.cost(m2, x, y)) / 2


UNUSUAL = {
    "a quantile function": lambda: VAE(draw=lambda m, s, _: dist.Normal(m, s).icdf(uniform(m))),
    "a radius and an angle": lambda: VAE(
        draw=lambda m, s, _: m + s * (-2 * uniform(m).log()).sqrt() * (math.tau * uniform(m)).sin()
    ),
    "two normals added": lambda: VAE(
        draw=lambda m, s, noise: m + s * (noise + torch.randn_like(m)) / math.sqrt(2)
    ),
    "a sample that is given its gradient back": lambda: M2(
        draw=lambda _, m, s: m + s * ((torch.normal(m, s) - m) / s).detach()
    ),
    "a score function": lambda: with_loss(score_function_loss),
    "a surrogate": lambda: M2(mix=surrogate),
    "a KL at z and at its mirror image": lambda: VAE(
        kl=lambda m, v, z: (log_ratio(m, v, z) + log_ratio(m, v, 2 * m - z)) / 2
    ),
    "a KL with p / q - 1 added": lambda: VAE(
        kl=lambda m, v, z: log_ratio(m, v, z) + (-log_ratio(m, v, z)).expm1()
    ),
    "rows that are added in pairs": lambda: with_loss(two_halves_added),
    "a code of zeros for class 0": lambda: M2(code=lambda _, y: torch.eye(K)[y] * (y > 0)[:, None]),
    "a draw in an autograd function": lambda: VAE(draw=lambda m, s, _: Draw.apply(m, s)),
    "packed sequences": lambda: with_parts(packed_encoder(), rnn=nn.RNN(4, 2 * Z)),
    "embeddings less their mean": lambda: with_parts(
        M2(code=lambda m2, y: m2.table(y) - m2.table(torch.arange(K)).mean(0)),
        table=nn.Embedding(K, K),
    ),
    "more draws for one class": lambda: M2(cost=twice_for_class_0),
    "an embedding by columns": lambda: with_parts(
        M2(code=lambda m2, y: m2.table[:, y].T), table=nn.Parameter(torch.randn(K, K))
    ),
    "an encoder that reads the classifier's logits": lambda: M2(
        encode=lambda m2, x, y: m2.q_z(torch.cat([x, m2.q_y(x) + m2.code(y)], 1)).chunk(2, 1)
    ),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_right_code_in_an_unusual_form_does_not_fail(name):
    report = UNUSUAL[name]().report()
    assert report.verdict != "fail", report


@pytest.mark.parametrize(
    "choose",
    [
        lambda outputs, y: outputs[range(len(y)), y],
        lambda outputs, y: (outputs * torch.eye(K)[y, :, None]).sum(1),
    ],
    ids=["by an index", "by a one-hot"],
)
def test_the_encoders_that_a_class_does_not_choose_are_not_called_detached(choose):
    def encode(m2, x, y):
        return choose(torch.stack([encoder(x) for encoder in m2.q_z], 1), y).chunk(2, 1)

    encoders = nn.ModuleList(nn.Linear(D, 2 * Z) for _ in range(K))
    report = with_parts(M2(encode=encode), q_z=encoders).report()
    assert report.verdict != "fail", report


def test_labeled_rows_that_also_serve_as_unlabeled_do_not_fail():
    def loss(m2):
        costs = torch.stack([m2.cost(m2.x_l, torch.full_like(m2.y_l, k)) for k in range(K)], 1)
        return M2.loss(m2) + m2.mix(m2.log_q(m2.x_l), costs).sum() / B

    assert M2(loss=loss).report().verdict == "inconclusive"


def test_scaled_noise_that_is_detached_fails():
    assert VAE(draw=lambda m, s, noise: m + (s * noise).detach()).report().verdict == "fail"


def test_uniform_noise_that_is_never_made_normal_fails():
    report = VAE(noise=torch.rand_like).report()
    assert report.verdict == "fail" and "noise_not_normal" in report.causes


def by_probability(to_probability):
    def error(out, x):
        p = to_probability(out)
        return -(x * p.log() + (1 - x) * (1 - p).log()).sum(1)

    return error


def test_the_sign_of_a_decoders_output_is_read_from_its_use():
    assert VAE(error=by_probability(lambda out: 1 - (-out).sigmoid())).report().verdict == "pass"
    squares = VAE(error=lambda out, x: (-out + x).square().sum(1) / 2)
    assert squares.report(p_x_var=1).verdict == "pass"


def test_a_gate_on_a_decoders_output_is_not_taken_for_an_unused_scale():
    vae = VAE(error=lambda out, x: -dist.Normal(F.glu(out), 1.0).log_prob(x).sum(1))
    vae.decoder = nn.Linear(Z, 2 * D)
    assert vae.report().verdict == "pass"
    vae.error = lambda out, x: -dist.Normal(out[:, :D], 1.0).log_prob(x).sum(1)
    assert "decoder_variance_unused" in vae.report().causes


def test_labels_that_are_scored_in_another_order_fail():
    report = M2(classification=lambda m2: F.nll_loss(m2.log_q(m2.x_l), m2.y_l.roll(1))).report()
    assert report.verdict == "fail" and "class_mismatched" in report.causes


# ---- Every number ----


@pytest.mark.parametrize(
    "change, unread",
    [
        ({"outputs": lambda out: out[:, :Z].repeat(1, 2)}, f"{Z} of the {2 * Z} outputs"),
        ({"hidden": lambda h: h[:, : H // 2].repeat(1, 2)}, f"{H // 2} of the {H} outputs"),
    ],
    ids=["the mean as the log-variance", "half of a hidden layer"],
)
def test_outputs_that_nothing_reads_are_counted_and_do_not_pass(change, unread):
    report = VAE(**change).report()
    assert report.verdict == "inconclusive" and unread in str(report), report


def test_part_of_a_parameter_that_nothing_reads_does_not_pass():
    vae = with_parts(VAE(), gains=nn.Parameter(torch.rand(2, H)))
    vae.hidden = lambda h: h * vae.gains[0]
    assert f"reads {H} of gains" in str(vae.report())


def test_layers_may_be_cut_from_one_parameter():
    vae = with_parts(VAE(), trunk=None, head=None, flat=nn.Parameter(torch.randn(D + 2 * Z, H) / 3))
    vae.encode = lambda: (vae.x @ vae.flat[:D]).tanh() @ vae.flat[D:].T
    assert vae.report().verdict == "pass"


def test_a_layer_may_lie_outside_the_module():
    vae, outside = with_parts(VAE(), decoder=None), nn.Linear(Z, D)
    vae.decode = lambda z: outside(z)
    assert vae.report().verdict == "pass"


def test_a_layer_that_is_off_on_this_batch_is_not_called_detached():
    vae = VAE()
    vae.decoder[0].bias.data[:] = -100
    assert vae.report().verdict != "fail"


def test_a_unit_that_is_off_on_this_batch_is_still_read():
    vae = VAE()
    vae.decoder[0].bias.data[0] = -100
    assert vae.report().verdict == "pass"


@pytest.mark.parametrize("to_std", [F.softplus, torch.exp, torch.abs])
def test_a_scale_that_pays_a_kl_must_multiply_noise(to_std):
    def report(noise):
        model = M2()
        model.mean = nn.Parameter(torch.randn(K, Z) / 3)
        model.raw = nn.Parameter(torch.full((K, Z), -0.7))

        def kl_and_label_term(x, y, z):
            weights = model.mean + to_std(model.raw) * noise(model.mean)
            label_term = F.cross_entropy(F.linear(z, weights), y, reduction="none")
            return plain_kl(*model.encode(x, y)) + label_term

        def loss():
            weight_kl = plain_kl(model.mean, 2 * to_std(model.raw).log()).sum()
            return M2.loss(model) + weight_kl / 50

        return with_parts(model, kl=kl_and_label_term, loss=loss).report()

    assert report(torch.randn_like).verdict == "pass"
    assert "never drawn" in str(report(torch.ones_like))


# ---- Sentences ----


def test_one_labeled_row_is_enough():
    assert M2(n_labeled=1).report().verdict == "pass"


def test_an_m2_may_sample_the_prior_and_take_the_entropy_exactly():
    def kl(m2, x, y, z):
        return -q_z(*m2.encode(x, y)).entropy().sum(1) - STANDARD.log_prob(z).sum(1)

    assert M2(kl=kl).report().verdict == "pass"


def test_a_classifier_may_fix_one_logit_at_zero():
    m2 = M2(log_q=lambda m2, x: F.pad(m2.q_y(x), (1, 0)).log_softmax(1))
    assert with_parts(m2, q_y=nn.Linear(D, K - 1)).report().verdict == "pass"


def test_a_likelihood_that_we_cannot_read_is_told_so():
    def error(logits, x):
        return F.softplus(logits).sum(1) - (logits @ x.T).diag()

    report = VAE(error=error).report()
    assert report.verdict == "inconclusive" and ADMISSION in str(report)


def test_a_flow_that_reads_the_encoder_is_called_a_flow():
    def loss(vae):
        mean, log_var = vae.encode().chunk(2, 1)
        start = q_z(mean, log_var).rsample()
        z = start + F.pad(vae.shift(torch.cat([start[:, :1], vae.x], 1)), (1, 0))
        kl = (q_z(mean, log_var).log_prob(start) - STANDARD.log_prob(z)).sum(1)
        return (bce(vae.decode(z), vae.x) + kl).mean()

    report = with_parts(with_loss(loss), shift=nn.Linear(1 + D, Z - 1)).report()
    assert report.verdict == "inconclusive" and "a flow" in str(report), report


# ---- The user's model ----


def test_state_that_is_nested_on_the_model_is_restored():
    def loss(vae):
        value = VAE.loss(vae)
        vae.log["train"][0].append(value.item())
        vae.meter.recent.append(value.item())
        vae.meter.calls += 1
        vae.meter.by_row += 1
        return value

    vae = with_loss(loss)
    vae.log, vae.config = {"train": ([0.5],)}, immutable_list([1])
    vae.meter = SimpleNamespace(recent=collections.deque(maxlen=3), calls=0, by_row=np.zeros(B))
    assert vae.report().verdict == "pass"
    assert vae.log == {"train": ([0.5],)}
    assert not (vae.meter.recent or vae.meter.calls or vae.meter.by_row.any())


def test_a_hook_that_refuses_nan_gradients_sees_none():
    def refuse_nan(gradient):
        assert not gradient.isnan().any()

    def guarded(outputs):
        outputs.register_hook(refuse_nan)
        return outputs

    assert VAE(outputs=guarded).report().verdict == "pass"
