"""The catalogue of known mistakes, a file for each subject. entry.py says how to write one.

A mistake is named when the reference, with that mistake made in it, gives the user's numbers.
"""

from bssl_kit.oracle.mistakes import (
    classes,
    draws,
    kl,
    likelihoods,
    networks,
    objective,
    particles,
    prediction,
    weights,
    wiring,
)
from bssl_kit.oracle.mistakes.entry import MISTAKES as MISTAKES

__all__: list[str] = []

SUBJECTS = [
    wiring,
    networks,
    draws,
    likelihoods,
    kl,
    classes,
    weights,
    objective,
    prediction,
    particles,
]
