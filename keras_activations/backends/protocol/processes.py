"""The processes that train one model together."""

import collections
import json
import time
from typing import Any, Protocol

import keras

from keras_activations import errors

# Long enough for a process that is still loading data; shorter than a collective's usual limit.
ROLL_CALL_SECONDS = 180.0

_roll_calls: collections.Counter[str] = collections.Counter()
# After a miss, the processes no longer agree on which call has which number.
_missed: dict[str, list[int]] = {}


class Board(Protocol):
    """The framework's key-value store. Unlike a collective, it never waits for a process."""

    def post(self, key: str, value: str) -> None:
        """Does nothing if the key has a value."""

    def read(self, key: str) -> str | None: ...


class Processes:
    """This base is the single process."""

    def __init__(self, model: keras.Model) -> None:
        self.index, self.count = 0, 1
        # Whether merely looking at a tensor is something that all must do together.
        self.share_tensors = False

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def gather(self, value: Any) -> list[Any]:
        """`value` from each process that sees rows of its own. All must call this together."""
        return [value]

    def board(self) -> Board | None:
        return None

    def absent_from(self, occasion: str) -> list[int]:
        """The processes that do not call this in time. All get the same answer, even late ones."""
        if self.count > 1 and occasion not in _missed:
            try:
                board = self.board()
                absent = [] if board is None else self._call_roll(board, occasion)
            except Exception as error:  # these stores are private, and may change
                errors.warn(
                    f"Assuming that all processes have this callback ({errors.describe(error)})."
                )
                return []
            if absent:
                _missed[occasion] = absent
        return _missed.get(occasion, [])

    def _call_roll(self, board: Board, occasion: str) -> list[int]:
        _roll_calls[occasion] += 1
        key = f"keras_activations/{occasion}/{_roll_calls[occasion]}"
        board.post(f"{key}/{self.index}", "present")
        absent = [index for index in range(self.count) if index != self.index]
        deadline = time.monotonic() + ROLL_CALL_SECONDS
        while (verdict := board.read(f"{key}/absent")) is None:
            is_overdue = time.monotonic() > deadline
            if is_overdue:
                absent = [index for index in absent if board.read(f"{key}/{index}") is None]
            # The chief alone reads the list, so that the store's load grows with it only once.
            while self.is_chief and absent and board.read(f"{key}/{absent[-1]}") is not None:
                absent.pop()
            if is_overdue or not absent:
                board.post(f"{key}/absent", json.dumps(absent))
            else:
                time.sleep(0.02)
        return list(json.loads(verdict))
