"""The backend that Keras runs on, chosen once."""

import importlib

import keras

from keras_activations.backends import protocol

_NAME = keras.backend.backend()
if _NAME not in ("tensorflow", "jax", "torch"):
    raise ImportError(
        "Expected Keras to run on the tensorflow, jax or torch backend. "
        f"Received: {_NAME!r}. Set KERAS_BACKEND before importing Keras."
    )

_tensors, _export, _step, _processes = (
    importlib.import_module(f"{__package__}.{_NAME}.{module}")
    for module in ("tensors", "export", "step", "processes")
)

tensors: protocol.Tensors = _tensors.Tensors()
Channel: type[protocol.Channel] = _export.Channel
StepCall: type[protocol.StepCall] = _step.StepCall
SecondStep: type[protocol.SecondStep] = _step.SecondStep
Processes: type[protocol.Processes] = _processes.Processes
