"""Train SSLAPD with soft pseudo-labels standing in for q(y|x). Not in the paper.

Eq. 8 is a bound on log p(x) whatever distribution weighs the classes. Here that distribution is
held fixed, so its entropy is a constant. The encoder is given one draw of y, so a step costs the
same for any K, and log p(y|z,x) is averaged over an independent y, so z cannot give the class
away. The network q(y|x), which starts the Gibbs chain, learns to imitate the pseudo-labels.
"""

from typing import Any

import autograd.numpy as anp
import numpy as np
from sklearn.neighbors import NearestNeighbors

import bssl_ref as ref
from bssl_ref import Array, Model, Params

# On small data the prior outweighs the rows in a mean-field posterior over thousands of weights,
# so the rows are counted as if there were at least this many. That tempers the posterior.
MIN_ROWS = 50_000
JITTER_SAMPLE = 500  # rows whose nearest neighbours set the jitter


def jitter_size(x: Array, rng: np.random.Generator) -> float:
    """The noise in each column that moves a row about as far as its nearest neighbour.

    With few rows in many columns, it teaches the networks the space between the rows too.
    """
    search = NearestNeighbors(n_neighbors=2, algorithm="brute").fit(x)
    distances, _ = search.kneighbors(x[rng.permutation(len(x))[:JITTER_SAMPLE]])
    return float(np.median(distances[:, 1]) / np.sqrt(x.shape[1]))  # the first is the row itself


def guided_loss(model: Model, x: Array, probs: Array) -> ref.Loss:
    """loss(params, step) for the scaled rows x and their class probabilities."""
    one_hot, n_latent = np.eye(probs.shape[1]), ref.count_latent(model.params)
    batch_size = int(model.recipe.batch_size)
    jitter = jitter_size(x, np.random.default_rng([model.seed, 4]))

    def loss(params: Params, step: int) -> Any:
        rng = np.random.default_rng([model.seed, 1, step])
        batch = rng.integers(len(x), size=batch_size)
        drawn_y = one_hot[ref.pick_class(probs[batch], rng.random(batch_size))]
        w_y = ref.draw_weights(params, [rng.standard_normal(a.shape) for a in params["p_y"]])
        noise = rng.standard_normal((1, batch_size, n_latent))
        jittered = x[batch] + jitter * rng.standard_normal((batch_size, x.shape[1]))
        outputs = ref.run_networks(params | {"p_y": w_y}, jittered, drawn_y, noise, model.settings)
        terms = ref.labeled_elbo(outputs, x[batch], probs[batch], model.settings)
        imitation = anp.sum(probs[batch] * terms["log_q_y"], axis=-1)
        kl_w = ref.weight_kl(params["p_y"], params["p_y_log_var"])
        return kl_w / max(len(x), MIN_ROWS) - anp.mean(terms["elbo"] + imitation)

    return loss
