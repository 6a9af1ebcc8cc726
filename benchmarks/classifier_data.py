"""The classifier's data sets, and the methods that it is compared with."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from common import load, np, random_labels  # isort: skip

import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.semi_supervised import LabelSpreading

from bssl_kit.classifier import BSSLClassifier
from bssl_ref import Array

CLUSTERED = ["digits", "pendigits", "dry_bean", "banknote", "mnist"]
TABLES = [
    *("adult", "banking_intents", "ecoli", "german_credit", "glass", "htru2", "ionosphere"),
    *("mammography", "oil_spill", "penguins", "phoneme", "seeds", "sonar"),
]
UNSEEN = ["iris", "wine", "breast_cancer", "skewed", "noise"]  # no choice was made on these
LABELS_A_CLASS = {"mnist": 10}  # every other set gets 5
MIN_CLASS_ROWS = 15

OURS = "BSSLClassifier"
BASELINES = ["LogisticRegression", "RandomForest", "LabelSpreading"]


class Data(NamedTuple):
    name: str
    x: Any  # an array or a DataFrame
    y: Array
    x_test: Any
    y_test: Array

    def draw(self, seed: int, per_class: int | None = None) -> Array:
        """y with only a few random labels of each class showing."""
        labeled = random_labels(self.y, per_class or LABELS_A_CLASS.get(self.name, 5), seed)
        return np.where(np.isin(np.arange(len(self.y)), labeled), self.y, -1)

    def classifier(self, seed: int, **options: Any) -> BSSLClassifier:
        """MNIST comes as principal components, whose relative scales mean something."""
        return BSSLClassifier(standardize=self.name != "mnist", random_state=seed, **options)


def read_table(name: str, folder: Path) -> tuple[Any, Array]:
    table = pd.read_csv(folder / "tables" / f"{name}.csv")
    label = "species" if name == "penguins" else "label"
    table = table[table.groupby(label)[label].transform("size") >= MIN_CLASS_ROWS]
    _, y = np.unique(table[label], return_inverse=True)
    return table.drop(columns=label), y


def built_in(name: str) -> tuple[Array, Array]:
    if name == "noise":
        return np.random.default_rng(1).normal(size=(1000, 8)), np.arange(1000) % 3
    if name == "skewed":
        sizes = {"n_samples": 1500, "n_features": 12, "n_informative": 4}
        return datasets.make_classification(**sizes, weights=[0.9], random_state=0)
    return getattr(datasets, f"load_{name}")(return_X_y=True)


def load_data(name: str, folder: Path) -> Data:
    """A fixed quarter of the rows is the test set. MNIST has its own."""
    if name in CLUSTERED:
        return Data(name, *load(name, folder))
    x, y = read_table(name, folder) if name in TABLES else built_in(name)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, stratify=y, random_state=0)
    return Data(name, x, y, x_test, y_test)


def as_numbers(data: Data) -> tuple[Array, Array]:
    """What the baselines get: standardised numbers, or one scale for pixels, and one-hot text."""
    if data.name in ("digits", "mnist"):
        shift = data.x.mean(axis=0)
        scale = np.std(data.x - shift)
        return (data.x - shift) / scale, (data.x_test - shift) / scale
    numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    text = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    is_numeric = make_column_selector(dtype_include="number")
    encoder = make_column_transformer((numbers, is_numeric), remainder=text)
    return encoder.fit_transform(pd.DataFrame(data.x)), encoder.transform(pd.DataFrame(data.x_test))


def predict(method: str, data: Data, y: Array, seed: int) -> Array:
    """The method's probabilities for the test rows, after a fit to the labels that y shows."""
    if method == OURS:
        return data.classifier(seed).fit(data.x, y).predict_proba(data.x_test)
    x, x_test = as_numbers(data)
    if method == "LabelSpreading":
        model = LabelSpreading(kernel="knn", n_neighbors=10, alpha=0.9, max_iter=100).fit(x, y)
        with np.errstate(invalid="ignore"):
            probs = model.predict_proba(x_test)
        return np.nan_to_num(probs, nan=1 / probs.shape[1])  # where no label reached a row
    if method == "RandomForest":
        model = RandomForestClassifier(random_state=seed)
    else:
        model = LogisticRegression(max_iter=1000)
    return model.fit(x[y >= 0], y[y >= 0]).predict_proba(x_test)
