"""Two callbacks that watch one layer report the same tag for the same step."""

import dataclasses

from keras_activations.records import Record


class RepeatFilter:
    """Lets each tag through once for a step."""

    def __init__(self) -> None:
        self._moment: tuple[str, int, float] | None = None
        self._seen: set[str | tuple[str, str]] = set()

    def continues_step(self, record: Record) -> bool:
        # The time tells another callback's record from a later pass at the same step.
        return self._moment == (record.phase, record.step, record.wall_time)

    def new_part(self, record: Record) -> Record:
        seen = self._seen
        if self.continues_step(record):
            record = dataclasses.replace(
                record,
                scalars={tag: v for tag, v in record.scalars.items() if tag not in seen},
                histograms={tag: v for tag, v in record.histograms.items() if tag not in seen},
                findings=[f for f in record.findings if (f.kind, f.path) not in seen],
            )
        else:
            self._moment = (record.phase, record.step, record.wall_time)
            seen.clear()
        seen.update(record.scalars, record.histograms, ((f.kind, f.path) for f in record.findings))
        return record
