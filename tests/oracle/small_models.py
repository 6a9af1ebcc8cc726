"""Small right models, in which a test replaces one part."""

from types import MethodType

import torch
from helpers import report_of
from torch import nn
from torch.nn import functional as F

from bssl_kit.oracle import check_torch

B, D, H, K, Z = 16, 12, 8, 3, 4


def plain_kl(mean, log_var):
    return (mean**2 + log_var.exp() - log_var - 1).sum(-1) / 2


def bce(logits, x):
    return F.binary_cross_entropy_with_logits(logits, x, reduction="none").sum(-1)


class VAE(nn.Module):
    """Right, but for the methods that are replaced by keyword."""

    def __init__(self, **changes):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(D, H), nn.Linear(H, 2 * Z)
        self.decoder = nn.Sequential(nn.Linear(Z, H), nn.ReLU(), nn.Linear(H, D))
        self.x = torch.rand(B, D)
        self.hidden = self.outputs = self.code = lambda a: a
        self.noise, self.error, self.total = torch.randn_like, bce, torch.add
        self.draw = lambda mean, std, noise: mean + std * noise
        self.kl = lambda mean, log_var, z: plain_kl(mean, log_var)
        vars(self).update(changes)

    def encode(self):
        return self.outputs(self.head(self.hidden(self.trunk(self.x).tanh())))

    def decode(self, z):
        return self.decoder(self.code(z))

    def loss(self):
        mean, log_var = self.encode().chunk(2, 1)
        z = self.draw(mean, (log_var / 2).exp(), self.noise(mean))
        return self.total(
            self.error(self.decode(z), self.x).mean(), self.kl(mean, log_var, z).mean()
        )

    def report(self, **settings):
        return report_of(lambda: check_torch(self.loss, self, self.x, settings=settings))


class M2(nn.Module):
    """Right, but for the methods that are replaced. Each replacement takes the model first."""

    def __init__(self, n_labeled=6, **changes):
        super().__init__()
        torch.manual_seed(0)
        self.q_y, self.q_z = nn.Linear(D, K), nn.Linear(D + K, 2 * Z)
        self.p_x = nn.Linear(Z + K, D)
        self.x, self.x_l = torch.rand(B, D), torch.rand(n_labeled, D)
        self.y_l = torch.arange(n_labeled) % K
        vars(self).update({name: MethodType(method, self) for name, method in changes.items()})

    def code(self, y):
        return torch.eye(K)[y]

    def encode(self, x, y):
        return self.q_z(torch.cat([x, self.code(y)], 1)).chunk(2, 1)

    def draw(self, mean, std):
        return mean + std * torch.randn_like(mean)

    def kl(self, x, y, z):
        """It calls the encoder a second time."""
        return plain_kl(*self.encode(x, y))

    def cost(self, x, y):
        mean, log_var = self.encode(x, y)
        z = self.draw(mean, (log_var / 2).exp())
        return bce(self.p_x(torch.cat([z, self.code(y)], 1)), x) + self.kl(x, y, z)

    def log_q(self, x):
        return self.q_y(x).log_softmax(1)

    def mix(self, log_q, costs):
        return (log_q.exp() * (costs + log_q)).sum(1)

    def classification(self):
        return F.nll_loss(self.log_q(self.x_l), self.y_l)

    def loss(self):
        costs = torch.stack([self.cost(self.x, torch.full((B,), k)) for k in range(K)], 1)
        unlabeled = self.mix(self.log_q(self.x), costs).mean()
        return self.cost(self.x_l, self.y_l).mean() + unlabeled + self.classification()

    def report(self):
        return report_of(lambda: check_torch(self.loss, self, self.x, labeled=(self.x_l, self.y_l)))


def papers_model(slip=None, bayesian=False, **settings):
    """The report on an SSLPE or an SSLAPD."""
    torch.manual_seed(0)
    m = nn.ModuleDict({"q_y": nn.Linear(D, K), "q_z": nn.Linear(D + K, 2 * Z)})
    m["p_x"], m.w = nn.Linear(Z, D), nn.Parameter(0.4 * torch.randn(K, Z + D))
    if bayesian:
        m.log_var = nn.Parameter(torch.full((K, Z + D), -3.0))
        stale = m.log_var.detach().clone()
    x, x_l, y_l = torch.rand(B, D), torch.rand(6, D), torch.arange(6) % K

    def bound(x, y, w):
        mean, log_var = m.q_z(torch.cat([x, y], 1)).chunk(2, 1)
        noise = torch.randn_like(mean)
        z = mean + (log_var / 2).exp() * noise
        rest = -bce(m.p_x(z), x) - plain_kl(mean, log_var)
        if slip == "no label network":
            return rest
        inputs = {"reads the noise": [z, noise, x[:, Z:]], "reads the mean": [mean, x]}
        log_p_y = (y * F.linear(torch.cat(inputs.get(slip, [z, x]), 1), w).log_softmax(1)).sum(1)
        return rest if slip == "no label term" else rest + log_p_y

    def loss():
        w, weight_kl, eye = m.w, 0, torch.eye(K)
        if bayesian:
            log_var = stale if slip == "a stale scale" else m.log_var
            noise = torch.zeros_like(w) if slip == "no weight noise" else torch.randn_like(w)
            w, weight_kl = w + (log_var / 2).exp() * noise, plain_kl(m.w, log_var).sum()
        each = torch.stack([bound(x, y.expand(B, K), w) for y in eye], 1)
        log_q = m.q_y(x).log_softmax(1)
        inside = {"q for log q": log_q.exp(), "another p(y)": log_q - torch.tensor([0, 1, 2])}
        unlabeled = (log_q.exp() * (each - inside.get(slip, log_q))).sum(1).mean()
        elbo = bound(x_l, eye[y_l], w).mean() + unlabeled
        smoothing = 0.1 if slip == "smoothed labels" else 0
        cross_entropy = F.cross_entropy(m.q_y(x_l), y_l, label_smoothing=smoothing)
        if slip == "a product":
            return -elbo * cross_entropy
        return cross_entropy - elbo + weight_kl / 100

    return report_of(lambda: check_torch(loss, m, x, labeled=(x_l, y_l), settings=settings))
