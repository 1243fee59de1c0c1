"""The networks that are timed, each with random data for one short fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers


class Workload(NamedTuple):
    build: Callable[[], keras.Model]
    shape: tuple[int, ...]
    batch_size: int
    steps: int = 8

    def model(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        return compiled(self.build())

    def data(self, steps: int | None = None) -> tuple[Any, Any]:
        rng, rows = np.random.default_rng(0), self.batch_size * (steps or self.steps)
        return rng.standard_normal((rows, *self.shape), "float32"), rng.integers(0, 10, rows)


def compiled(model: keras.Model) -> keras.Model:
    # Slow enough that random labels do not kill the ReLUs, whose zeros are cheap to count.
    optimizer = keras.optimizers.Adam(1e-5)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def mlp(depth: int = 2, width: int = 512, inputs: int = 784) -> keras.Model:
    hidden = [layers.Dense(width, "relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(10)])


def cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10),
        ]
    )


def normalized_cnn() -> keras.Model:
    """Three tensors for each convolution, where `cnn` has one."""
    stack = [keras.Input((28, 28, 1))]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3), layers.BatchNormalization(), layers.ReLU()]
        stack.append(layers.MaxPooling2D())
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(10)])


def block(x: Any, heads: int, is_causal: bool = False) -> Any:
    width, normed = x.shape[-1], layers.LayerNormalization()(x)
    attention = layers.MultiHeadAttention(heads, width // heads)
    x = layers.Add()([x, attention(normed, normed, use_causal_mask=is_causal)])
    wide = layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x))
    return layers.Add()([x, layers.Dense(width)(wide)])


def transformer() -> keras.Model:
    x = inputs = keras.Input((64, 128))
    for _ in range(2):
        x = block(x, heads=4)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


class Positions(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        self.embeddings = self.add_weight(shape[1:], "random_normal", name="embeddings")

    def call(self, x: Any) -> Any:
        return x + self.embeddings


def gpt2(
    blocks: int = 12, width: int = 768, tokens: int = 1024, vocabulary: int = 50_257
) -> keras.Model:
    """GPT-2 small's sizes, with a head that shares no weights."""
    ids = keras.Input((tokens,), dtype="int32")
    x = Positions()(layers.Embedding(vocabulary, width)(ids))
    for _ in range(blocks):
        x = block(x, heads=width // 64, is_causal=True)
    head = layers.Dense(vocabulary, use_bias=False)
    return keras.Model(ids, head(layers.LayerNormalization()(x)))


def resnet50(side: int = 64) -> keras.Model:
    return keras.applications.ResNet50(
        weights=None, input_shape=(side, side, 3), classes=10, classifier_activation=None
    )


WORKLOADS = {
    "mlp": Workload(mlp, (784,), 128, steps=50),
    "cnn": Workload(cnn, (28, 28, 1), 128),
    "normalized-cnn": Workload(normalized_cnn, (28, 28, 1), 128),
    "deep-narrow": Workload(lambda: mlp(100, 16, 16), (16,), 32, steps=50),
    "transformer": Workload(transformer, (64, 128), 32),
    "resnet50": Workload(resnet50, (64, 64, 3), 16, steps=3),
    # For the growth of our time with layers and values. Narrow, so that it stands out of the noise.
    "base": Workload(lambda: mlp(8, 32, 32), (32,), 2048, steps=40),
    "10x-layers": Workload(lambda: mlp(80, 32, 32), (32,), 2048),
    # Its untimed first fit outlasts the steps in which diagnosis reads these many targets.
    "10x-values": Workload(lambda: mlp(8, 32, 32), (32,), 20480, steps=100),
}
