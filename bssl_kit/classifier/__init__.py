"""Label propagation, which the paper's networks learn to reproduce, as a scikit-learn estimator.

docs/classifier.md is its manual.
"""

try:
    from bssl_kit.classifier.estimator import BSSLClassifier
except ImportError as error:
    message = f'the classifier needs {error.name}: run pip install ".[classifier]" in a clone'
    raise ImportError(message, name=error.name) from error

__all__ = ["BSSLClassifier"]
