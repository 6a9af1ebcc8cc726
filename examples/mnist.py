"""Read MNIST's handwritten digits from thirty labels. It takes about ten minutes.

python examples/mnist.py mnist.npz

The file is the one that Keras downloads, with x_train, y_train, x_test and y_test.
"""

import sys

import numpy as np

import bssl_ref as ref
from bssl_kit.active import choose_rows
from bssl_kit.consistency import train_consistent
from bssl_kit.images import distortion

N_LABELS, STEPS = 30, 4000
SIDE, FULL_INK = 28, 255


def show_progress(model: ref.Model, loss: float) -> None:
    if model.adam and model.adam.step % 100 == 0:
        print(f"step {model.adam.step} of {STEPS}", flush=True)


if len(sys.argv) != 2:
    sys.exit(__doc__)
with np.load(sys.argv[1]) as file:
    x = file["x_train"].reshape(-1, SIDE * SIDE) / FULL_INK  # a row for each image, in [0, 1]
    x_test = file["x_test"].reshape(-1, SIDE * SIDE) / FULL_INK
    y, y_test = file["y_train"], file["y_test"]

asked = choose_rows(x, N_LABELS)  # it sees no label, and training sees only these
print("labels asked for:", np.sort(y[asked]))

model = train_consistent(
    x[asked],
    y[asked],
    x,
    augment=distortion(SIDE, SIDE),
    likelihood="bernoulli",
    steps=STEPS,
    callback=show_progress,
)
guesses = ref.predict_proba(model, x_test).argmax(axis=1)
print(f"accuracy on {len(y_test):,} test images: {np.mean(guesses == y_test):.1%}")
