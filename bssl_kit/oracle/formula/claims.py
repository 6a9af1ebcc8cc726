"""What each of the user's results should be: a weight on each term."""

from dataclasses import dataclass

from bssl_kit.oracle.formula.terms import CLASSIFICATION, WEIGHT_KL, Term
from bssl_kit.oracle.keys import LOSSES, ROWS
from bssl_kit.oracle.record import Record
from bssl_ref import Array

Weights = dict[Term, float]
TOTALS = ("loss/total", "value/objective")


@dataclass(frozen=True)
class Claim:
    key: str
    value: Array  # signed as a loss
    weights: Weights
    level: str = "mean"  # as ReferenceTerms.value takes it
    sign: int = 1  # the user's own number is sign * value
    free: tuple[Term, ...] = ()  # those whose weights were not declared

    @property
    def batches(self) -> list[str]:
        return [rows for rows in ROWS if any(term.rows == rows for term in self.weights)]

    @property
    def is_scalable(self) -> bool:
        """A sum of terms is as good at any scale. A single term is not."""
        return self.level == "mean" and len(self.weights) > 1


def bound(record: Record, rows: str, weight: float = 1, *, entropy: bool = True) -> Weights:
    """The weights of one batch's bound, as a loss."""
    if rows not in record.bounds:
        return {}
    weights = {"log_p_x": 1.0, "kl_z": record.declared.kl_z_weight}
    if record.model != "vae":
        weights["log_p_y"] = 1
    if entropy and record.batches[rows].is_enumerated:
        weights["entropy"] = 1
    return {Term(rows, name): weight * w for name, w in weights.items()}


def total(record: Record, labeled: float, unlabeled: float, alpha: float, kl_w: float) -> Weights:
    """Eq. 9 and 16. The arguments multiply the declared weights."""
    declared = record.declared
    if declared.labeled_weight is not None:
        labeled *= declared.labeled_weight
    weights = bound(record, "labeled", labeled) | bound(record, "unlabeled", unlabeled)
    if "labeled" in record.batches and "q_y_logits" in record.batches["labeled"].outputs:
        weights[CLASSIFICATION] = alpha * (1 if declared.alpha is None else declared.alpha)
    if record.posterior:
        weights[WEIGHT_KL] = kl_w
    return weights


def loss_weights(record: Record, name: str) -> Weights:
    declared = record.declared
    n = dict.fromkeys(ROWS, 1)  # how many times each batch's mean counts
    if declared.reduction == "sum":
        n |= {rows: len(batch.x) for rows, batch in record.batches.items()}
    n_classified = 1 if record.has_alpha_on_mean else n["labeled"]
    if name in ROWS:
        return bound(record, name, n[name])
    if name == "classification":
        return {CLASSIFICATION: n_classified}
    if name == "weight_kl":
        return {WEIGHT_KL: 1}
    kl_w = 1 if declared.weight_kl_weight is None else declared.weight_kl_weight
    return total(record, n["labeled"], n["unlabeled"], n_classified, kl_w)


def value_claims(record: Record, rows: str) -> dict[str, tuple[Weights, str, int]]:
    """For each value/<rows>/ key, in the order of computation: weights, level and sign."""
    batch = record.batches[rows]
    claims: dict[str, tuple[Weights, str, int]] = {}
    claims["log_p_x"] = {Term(rows, "log_p_x"): 1}, "draws", -1
    if record.model != "vae":
        claims["log_p_y"] = {Term(rows, "log_p_y"): 1}, "draws", -1
    claims["kl_z"] = {Term(rows, "kl_z"): 1}, "classes", 1
    if batch.is_enumerated:
        claims["elbo_per_class"] = bound(record, rows, entropy=False), "classes", -1
    if "q_y_logits" in batch.outputs:
        claims["log_q_y"] = {Term(rows, "log_q_y"): 1}, "rows", -1
    if batch.is_enumerated:
        claims["entropy"] = {Term(rows, "entropy"): 1}, "rows", -1
    claims["elbo"] = bound(record, rows), "rows", -1
    return {f"value/{rows}/{name}": claim for name, claim in claims.items()}


def possible_claims(record: Record) -> dict[str, tuple[Weights, str, int]]:
    declared = record.declared
    claims: dict[str, tuple[Weights, str, int]] = {}
    for rows in record.bounds:
        claims |= value_claims(record, rows)
    claims["value/weight_kl"] = ({WEIGHT_KL: 1} if record.posterior else {}), "mean", 1
    objective = total(record, declared.n_labeled or 0, declared.n_unlabeled or 0, 1, 1)
    claims["value/objective"] = objective, "mean", -1
    for key in LOSSES:
        claims[key] = loss_weights(record, key.removeprefix("loss/")), "mean", declared.loss_sign
    return claims


def claims_of(record: Record) -> list[Claim]:
    """The record's results, in the order of computation."""
    claims = []
    for key, (weights, level, sign) in possible_claims(record).items():
        if key not in record.results:
            continue
        value = record.results[key].astype(float)
        if level == "mean" and value.size == 1:
            value = value.reshape(())
        free = []
        if key in TOTALS:
            value = value - (record.declared.extra or 0)
            if CLASSIFICATION in weights and record.declared.alpha is None:
                free.append(CLASSIFICATION)
        if key == TOTALS[0] and WEIGHT_KL in weights and record.declared.weight_kl_weight is None:
            free.append(WEIGHT_KL)
        if not record.knows_variance:
            free += [term for term in weights if term.name == "log_p_x"]
        claims.append(Claim(key, sign * value, weights, level, sign, tuple(free)))
    return claims
