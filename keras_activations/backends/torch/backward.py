"""PyTorch's backward pass."""

import traceback
from collections.abc import Sequence
from typing import Any

import keras
import torch
import torch.distributed as dist

from keras_activations.backends import protocol
from keras_activations.backends.protocol import Listener, Tensor
from keras_activations.backends.protocol.backward import LossOf, OfZero
from keras_activations.backends.torch import private
from keras_activations.backends.torch.processes import data_parallel_size

_CHANGED = "its output is changed in place, in a way that hides the gradient through it"
_APPLY = torch.autograd.Function.apply.__code__


class Backward(protocol.Backward):
    def __init__(self) -> None:
        self._views: list[_View] = []

    def tap(self, x: Tensor, mask: Tensor | None, listener: Listener, is_new: bool) -> Tensor:
        if not x.requires_grad or x.layout != torch.strided or not torch.is_grad_enabled():
            return x
        if is_new and not x.is_leaf and private.base_of(x) is x:
            x.register_hook(lambda grad: None if grad is None else listener.receive(grad, mask))
            return x
        # A hook on `x` would hear of its other uses too. Unlike a copy, a view changes nothing.
        self._views.append(_View(view := x.view_as(x), mask, listener))
        return view

    @staticmethod
    def differentiate(
        loss_of: LossOf, weights: Sequence[keras.Variable]
    ) -> Sequence[Tensor | None]:
        with torch.enable_grad():
            loss = loss_of([]).sum()
            return torch.autograd.grad(loss, [w.value for w in weights], allow_unused=True)

    @staticmethod
    def by_zero(function: OfZero) -> object:
        with torch.enable_grad():
            number, result = function(zero := keras.ops.zeros((), "float32").requires_grad_())
            if number.requires_grad:
                torch.autograd.grad(number, zero, allow_unused=True)
        return result

    def is_differentiated(self) -> bool:
        return bool(torch.is_grad_enabled())

    def why_no_gradient(self, x: Tensor) -> str | None:
        frames = () if torch.is_grad_enabled() else traceback.walk_stack(None)
        if any(frame.f_code is _APPLY for frame, _ in frames):
            return "it runs in an `autograd.Function`, such as `checkpoint(use_reentrant=True)`"
        return None

    def after_forward(self) -> None:
        self._views = [view for view in self._views if view.is_unchanged_or_followed()]

    def finish(self) -> None:
        views, self._views = self._views, []
        for view in views:
            view.finish()

    def weight_key(self, weight: object) -> int:
        return id(weight.value if isinstance(weight, keras.Variable) else weight)

    def share_of_global(self, x: Tensor) -> Tensor:
        # Each process differentiates the mean over its own rows only.
        size = data_parallel_size()
        return x if size == 1 else x / size

    def is_first_replica(self) -> bool:
        return data_parallel_size() == 1 or dist.get_rank() == 0


class _View:
    """The gradient at a view. A change in place reroutes it, past any hook on the view."""

    def __init__(self, view: Tensor, mask: Tensor | None, listener: Listener) -> None:
        self._mask, self._listener = mask, listener
        self._base = base = private.base_of(view)
        self._version, self._source = private.version(view), base.grad_fn
        self._window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
        self._form = base.stride(), view.dtype
        self._was_heard = self._is_followed = False
        view.register_hook(self._direct)

    def is_unchanged_or_followed(self) -> bool:
        if self._is_followed or not self._was_changed():
            return True
        first_change, node = None, self._base.grad_fn
        while node is not None and node is not self._source:
            first_change, node = node, node.next_functions[0][0] if node.next_functions else None
        if node is None or first_change is None or not private.is_change_of_a_view(first_change):
            self._listener.miss(_CHANGED)
        else:
            first_change.register_hook(self._rerouted)
            self._is_followed = True
        return self._is_followed

    def finish(self) -> None:
        if not self._was_heard and not self._is_followed and self._was_changed():
            self._listener.miss(_CHANGED)
        self._base = self._source = None  # the hooks keep this object, and the graph keeps them

    def _was_changed(self) -> bool:
        # Only an optimizer changes a leaf, and that after the backward pass.
        return self._source is not None and private.version(self._base) != self._version

    def _direct(self, gradient: Tensor | None) -> None:
        if gradient is not None and self._was_changed():  # and used both before and after that
            self._listener.miss(_CHANGED)
        elif gradient is not None:
            self._was_heard = True
            self._listener.receive(gradient, self._mask)

    def _rerouted(self, at_inputs: Any, at_outputs: Any) -> None:
        if (whole := at_inputs[0]) is None:
            return
        if (whole.stride(), whole.dtype) == self._form:
            self._listener.receive(whole.as_strided(*self._window), self._mask)
        else:
            self._listener.miss(_CHANGED)
