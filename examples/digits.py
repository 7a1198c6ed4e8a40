"""A small classifier of scikit-learn's handwritten digits, for the training examples.

It computes with NumPy on the CPU and with PyTorch on a GPU. The factors of each matrix product are
snapped to a coarse grid, so the product is exact in float64 in whatever order a library adds it
up. Together with Allfold's reductions, that gives the same weights on every machine.
"""

import hashlib
import importlib
from typing import Any

import ml_dtypes
import numpy as np
from sklearn.datasets import load_digits

Array = Any  # A NumPy array or a PyTorch tensor.

PIXELS, HIDDEN, CLASSES = 64, 64, 10
BATCH = 32  # Images per rank and step.
LEARNING_RATE = 0.04
MOMENTUM = 0.9


def snap(values: Array) -> Array:
    return (values * 4096).round() / 4096


class Classifier:
    """One hidden layer, a squared hinge loss, and gradient descent with momentum."""

    def __init__(self, device: str) -> None:
        self._device = str(device)
        self._xp: Any = np if device == "cpu" else importlib.import_module("torch")
        self._bfloat16 = ml_dtypes.bfloat16 if device == "cpu" else self._xp.bfloat16

        images, labels = load_digits(return_X_y=True)
        targets = np.where(labels[:, None] == np.arange(CLASSES), 1.0, -1.0)
        is_test = np.arange(len(images)) % 5 == 0
        self._images = self.to_device(images[~is_test] / 16)
        self._targets = self.to_device(targets[~is_test])
        self._test_images = self.to_device(images[is_test] / 16)
        self._test_labels = self.to_device(labels[is_test])

        weights = np.random.RandomState(0).uniform(-0.2, 0.2, (PIXELS + CLASSES) * HIDDEN)
        #: All that training changes: the weights, and their velocity.
        self.state = self.to_device(np.stack([weights, np.zeros_like(weights)]))

    def gradients(self, step: int, rank: int) -> Array:
        """The gradients on a batch that this rank draws for itself, as one bfloat16 vector."""
        batch = np.random.RandomState([step, rank]).randint(len(self._images), size=BATCH)
        images, targets = self._images[batch], self._targets[batch]
        first, second = self._layers()
        hidden = (images @ first).clip(0)
        score_error = snap(-targets * (1 - targets * (hidden @ second)).clip(0))
        hidden_error = (score_error @ second.T) * (hidden > 0)
        sums = [(images.T @ hidden_error).ravel(), (hidden.T @ score_error).ravel()]
        mean = self._xp.asarray(self._xp.concatenate(sums) / BATCH, dtype=self._xp.float32)
        return self._xp.asarray(mean, dtype=self._bfloat16)

    def update(self, gradients: Array) -> None:
        weights, velocity = self.state
        velocity *= MOMENTUM
        velocity += self._xp.asarray(gradients, dtype=self._xp.float64)
        weights -= LEARNING_RATE * velocity

    def summary(self) -> str:
        """The accuracy on images that training never saw, and a hash of the weights."""
        first, second = self._layers()
        guesses = ((self._test_images @ first).clip(0) @ second).argmax(1)
        accuracy = int((guesses == self._test_labels).sum()) / len(guesses)
        digest = hashlib.sha256(np.array(self.state[0].tolist()).tobytes()).hexdigest()
        return f"accuracy {accuracy:.1%}, weights {digest[:16]}"

    def to_device(self, values: Array) -> Array:
        return values if self._xp is np else self._xp.asarray(values, device=self._device)

    def _layers(self) -> tuple[Array, Array]:
        weights, split = snap(self.state[0]), PIXELS * HIDDEN
        return weights[:split].reshape(PIXELS, HIDDEN), weights[split:].reshape(HIDDEN, CLASSES)
