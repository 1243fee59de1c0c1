"""A small CNN on scikit-learn's 8x8 digits, with the monitor on."""

import shlex
from pathlib import Path

import keras
from keras import layers
from sklearn.datasets import load_digits

from keras_activations.callbacks.monitor import ActivationMonitor
from keras_activations.report.page import write_report


def run(log_dir: str) -> None:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Conv2D(16, 3, padding="same", activation="relu", name="conv_1"),
            layers.Conv2D(32, 3, activation="relu", name="conv_2"),
            layers.MaxPooling2D(name="pool"),
            layers.Flatten(name="flatten"),
            layers.Dense(64, activation="tanh", name="hidden"),
            layers.Dense(10, name="logits"),
        ]
    )
    model.compile(
        "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    print(f"Training on {len(digits.target)} digits with the {keras.backend.backend()} backend.")
    model.fit(
        digits.images[..., None].astype("float32") / 16,
        digits.target,
        epochs=10,
        validation_split=0.2,
        verbose=2,
        callbacks=[ActivationMonitor(interval=5, log_dir=log_dir)],
    )
    is_remote = "://" in log_dir
    report = write_report(log_dir, Path("" if is_remote else log_dir, "report.html").expanduser())
    print(f"\nThe report is in {report}. To watch in TensorBoard:\n")
    print(f"    tensorboard --logdir {shlex.quote(log_dir)}")
