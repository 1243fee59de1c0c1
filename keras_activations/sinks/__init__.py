"""Where records go. Nothing here imports Keras or TensorFlow."""

from keras_activations.sinks.memory import Memory
from keras_activations.sinks.protocol import Sink
from keras_activations.sinks.tensorboard import TensorBoard

__all__ = ["Memory", "Sink", "TensorBoard"]
