"""Records kept in a list."""

from keras_activations.records import Record


class Memory:
    """Keeps every record in `records`, which is complete when `fit` returns."""

    lossless = True

    def __init__(self) -> None:
        self.records: list[Record] = []

    def write(self, record: Record) -> None:
        self.records.append(record)

    def flush(self) -> None:
        """A list has nothing to flush."""
