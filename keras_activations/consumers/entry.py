"""What is written for a tensor, and under which tags."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

from keras_activations import kinds, tags
from keras_activations.capture.request import Series
from keras_activations.kinds import Kind
from keras_activations.records import Histogram, Record
from keras_activations.summaries import attention
from keras_activations.summaries.needs import Needs
from keras_activations.summaries.statistics import (
    SATURATION_BOUNDS,
    STATISTICS,
    Compute,
    Statistic,
    needs_of,
)
from keras_activations.summaries.summary import Summary


class _Tags(NamedTuple):
    scalars: list[tuple[str, Compute]]
    histogram: str
    hide_kind: bool  # the tensor's name suggests another kind


@dataclasses.dataclass
class Entry:
    """What a record gets for each tensor of one kind, from layers with one activation."""

    statistics: Mapping[str, Statistic]
    bins: int = 0  # of its histogram; 0 is none
    saturation: tuple[float, float] | None = None
    _tags: dict[Series, _Tags] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, kind: Kind, statistics: Mapping[str, Statistic], bins: int, activation: str | None
    ) -> "Entry":
        if kind == kinds.ATTENTION:
            return cls(attention.STATISTICS)
        wanted = dict(statistics)
        if kind.is_gradient:
            wanted["total_norm"] = STATISTICS["total_norm"]
        bounds = SATURATION_BOUNDS.get(activation or "") if kind == kinds.OUTPUT else None
        if bounds is None:
            wanted.pop("saturated_fraction", None)
        return cls(
            wanted, bins * kind.has_histogram, bounds if "saturated_fraction" in wanted else None
        )

    @functools.cached_property
    def needs(self) -> Needs:
        needs = needs_of(self.statistics.values())
        return dataclasses.replace(needs, bins=self.bins, saturation=self.saturation)

    def write(
        self, series: Series, summary: Summary, histogram: Histogram | None, record: Record
    ) -> None:
        own, scalars = self._tags.get(series) or self._name(series), record.scalars
        for tag, compute in own.scalars:
            if (value := compute(summary)) is not None:
                scalars[tag] = float(value)
        if histogram is not None:
            record.histograms[own.histogram] = histogram
            if own.hide_kind:
                record.kinds[own.histogram] = series.kind.name
        if own.hide_kind:
            record.kinds.update((tag, series.kind.name) for tag, _ in own.scalars if tag in scalars)
        if series.kind == kinds.ATTENTION and (heads := attention.heads_of(summary)) is not None:
            record.vectors[tags.heads_tag("entropy", series.path)] = heads.entropy
            record.vectors[tags.heads_tag("max_logit", series.path)] = heads.max_logit

    def _name(self, series: Series) -> _Tags:
        path, name = series.path, series.name
        self._tags[series] = own = _Tags(
            [(tags.scalar_tag(stat, path, name), s.compute) for stat, s in self.statistics.items()],
            tags.histogram_tag(path, name, series.alone and name == f"{series.kind.name}_0"),
            tags.kind_of(name) != series.kind.name,
        )
        return own
