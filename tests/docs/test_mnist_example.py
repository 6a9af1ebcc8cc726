"""examples/mnist.py, for a few steps, on enlarged digits that are saved as Keras saves MNIST."""

import re
import sys

import numpy as np
from helpers import ROOT

from bssl_kit.demos.tour import load_digits


def test_the_example_reads_digits_far_better_than_chance(tmp_path, monkeypatch, capsys):
    pixels, digits = load_digits()
    enlarged = np.kron(pixels.reshape(-1, 8, 8), np.ones((3, 3)))
    images = np.pad(255 * enlarged, [(0, 0), (2, 2), (2, 2)]).astype(np.uint8)
    parts = {"x_train": images[:600], "y_train": digits[:600]}
    np.savez(tmp_path / "mnist.npz", **parts, x_test=images[-100:], y_test=digits[-100:])
    monkeypatch.setattr(sys, "argv", ["mnist.py", str(tmp_path / "mnist.npz")])

    source = (ROOT / "examples/mnist.py").read_text(encoding="utf-8")
    assert source.count("4000") == 1  # the steps
    exec(source.replace("4000", "100"), {})

    printed = capsys.readouterr().out
    assert "step 100 of 100" in printed
    assert float(re.search(r"accuracy on 100 test images: ([\d.]+)%", printed)[1]) > 50
