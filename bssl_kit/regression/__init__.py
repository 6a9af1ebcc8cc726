"""The paper's model with a continuous y (Section 3.2). docs/regression.md is its manual."""

from bssl_kit.regression.prediction import log_predictive, sample_predictive
from bssl_kit.regression.training import train_regression

__all__ = ["log_predictive", "sample_predictive", "train_regression"]
