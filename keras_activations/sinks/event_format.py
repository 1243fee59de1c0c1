"""Records as TensorBoard events, and back."""

import array
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from keras_activations.records import Finding, Histogram, Record
from keras_activations.sinks import event_values, frames, layout

HISTOGRAM_PLUGIN = "histograms"
# TensorBoard ignores plugins that it does not know, so what it cannot show can ride along.
FINDINGS_PLUGIN = "keras_activations"
FINDINGS_FORMAT = 1
KINDS_PLUGIN = "keras_activations_kinds"
VECTORS_PLUGIN = "keras_activations_vectors"
DIAGNOSED_PLUGIN = "keras_activations_diagnosed"
# In a file's first event. Version 0.1.0, which stored no kinds, left it out.
WRITER = "keras_activations"

_MARKDOWN_PUNCTUATION = re.compile(r"[^\w ,;%']|_|\A ")
_SPARE = np.zeros(1, np.int64)


def frame(event: Any) -> bytes:
    return frames.frame(event.SerializeToString())


def parse(data: bytes) -> Any:
    """The event in a frame's data, or None if that holds something else."""
    try:
        event = event_pb2.Event.FromString(data)
    except DecodeError:
        return None
    return event if event.WhichOneof("what") else None


def read_events(file: BinaryIO) -> Iterator[Any]:
    """Every intact event, with no word of the rest."""
    return _events(data for data in frames.read(file) if isinstance(data, bytes))


def read_events_backwards(file: BinaryIO) -> Iterator[Any]:
    return _events(frames.read_backwards(file))


def last_step(file: BinaryIO) -> int | None:
    return next((e.step for e in read_events_backwards(file) if e.HasField("summary")), None)


def _events(contents: Iterable[bytes]) -> Iterator[Any]:
    return (event for event in map(parse, contents) if event is not None)


def first_event(wall_time: float) -> Any:
    event = event_pb2.Event(wall_time=wall_time, file_version="brain.Event:2")
    event.source_metadata.writer = WRITER
    return event


def restart_frames(record: Record) -> bytes:
    """These make TensorBoard's Python loader drop all of a run's points from this step on."""
    event = event_pb2.Event(wall_time=record.wall_time, step=record.step)
    event.session_log.status = event_pb2.SessionLog.START
    return frame(event) * 2  # it ignores a run's first start


def is_restart(event: Any) -> bool:
    return bool(event.session_log.status == event_pb2.SessionLog.START)


def to_event(record: Record) -> Any:
    blank, places = _template(tuple(record.scalars), tuple(record.histograms))
    data = blank.copy()
    data[places] = np.asarray(array.array("f", record.scalars.values()), "<f4").view(np.uint8)
    event = event_pb2.Event.FromString(data.tobytes())
    event.wall_time, event.step = record.wall_time, record.step
    add = event.summary.value.add
    if record.histograms:
        _set_buckets(event.summary.value[len(record.scalars) :], record.histograms)
    for tag, vector in record.vectors.items():
        _set_vector(add(tag=tag), vector)
    for finding in record.findings:
        name = f"findings/{finding.kind}/{finding.path}"
        set_string(add(tag=name), "text", escape_markdown(finding.message).encode())
        fields = {"format": FINDINGS_FORMAT, **dataclasses.asdict(finding)}
        fields.update(step=int(finding.step), value=float(finding.value))  # not NumPy's types
        set_string(add(tag=f"_{name}"), FINDINGS_PLUGIN, json.dumps(fields).encode())
    if record.kinds:  # in every event, so that none depends on another
        set_string(add(tag="_kinds"), KINDS_PLUGIN, json.dumps(record.kinds).encode())
    if record.diagnosed is not None:
        set_string(add(tag="_diagnosed"), DIAGNOSED_PLUGIN, b"1" if record.diagnosed else b"0")
    return event


@functools.lru_cache(maxsize=16)  # step after step has the same tags
def _template(scalar_tags: tuple[str, ...], histogram_tags: tuple[str, ...]) -> tuple[Any, Any]:
    """The bytes of an event that lacks only its numbers, and which of them are the scalars'.

    Filling them in and parsing them is far quicker than building the event.
    """
    # Every byte of 0.1 differs from those of 0.
    blank, other = (_blank(scalar_tags, histogram_tags, number) for number in (0.0, 0.1))
    return blank, np.flatnonzero(blank != other)


def _blank(scalar_tags: Iterable[str], histogram_tags: Iterable[str], number: float) -> np.ndarray:
    event = event_pb2.Event()
    for tag in scalar_tags:
        event.summary.value.add(tag=tag, simple_value=number)
    for tag in histogram_tags:
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = HISTOGRAM_PLUGIN
        value.tensor.dtype = types_pb2.DT_DOUBLE
        value.tensor.tensor_shape.dim.add()
        value.tensor.tensor_shape.dim.add(size=3)
    return np.frombuffer(event.SerializeToString(), np.uint8)


def _set_buckets(values: Iterable[Any], histograms: Mapping[str, Histogram]) -> None:
    """One table has a row for each edge of them all. Those of the last edges are spare."""
    edges, counts = [], list[np.ndarray]()
    for tag, histogram in histograms.items():
        if len(histogram.counts) != max(len(histogram.edges) - 1, 0):
            raise ValueError(f"The histogram {tag!r} needs one edge more than it has counts.")
        edges.append(histogram.edges if len(histogram.edges) else _SPARE)
        counts += histogram.counts, _SPARE
    lows = np.concatenate(edges)
    table = np.zeros((len(lows), 3), "<f8")
    table[:, 0], table[:-1, 1], table[:, 2] = lows, lows[1:], np.concatenate(counts)
    rows, row_bytes, start = table.tobytes(), table.strides[0], 0
    for value, own in zip(values, edges, strict=True):
        tensor, count = value.tensor, len(own) - 1
        tensor.tensor_shape.dim[0].size = count
        tensor.tensor_content = rows[start : start + count * row_bytes]
        start += (count + 1) * row_bytes


def _set_vector(value: Any, vector: np.ndarray) -> None:
    """With no data class, so that TensorBoard's default loader keeps none in its memory."""
    value.metadata.plugin_data.plugin_name = VECTORS_PLUGIN
    value.tensor.dtype = types_pb2.DT_FLOAT
    value.tensor.tensor_shape.dim.add(size=len(vector))
    with np.errstate(over="ignore"):  # to infinity, as a scalar does
        value.tensor.tensor_content = np.asarray(vector, "<f4").tobytes()


def add_note(record: Record, plugin: str, content: bytes) -> None:
    """Read the kinds, or whether the callback diagnosed."""
    if plugin == DIAGNOSED_PLUGIN:
        object.__setattr__(record, "diagnosed", {b"0": False, b"1": True}[content])  # it is frozen
    else:
        record.kinds.update((tag, str(kind)) for tag, kind in dict(json.loads(content)).items())


def set_string(value: Any, plugin: str, content: bytes) -> None:
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(content)


def from_event(event: Any, phase: str) -> Record:
    """The inverse of `to_event`."""
    return Decoder(phase).decode(event)


class Decoder:
    """Reads the events of one file, which another program may have written."""

    def __init__(self, phase: str) -> None:
        self._phase = phase
        self._plugins: dict[str, str] = {}  # some writers name a tag's plugin only once
        self.passed_over: dict[str, None] = {}  # tags, as an ordered set
        self.has_newer_findings = False

    def decode(self, event: Any) -> Record:
        record = Record(self._phase, event.step, event.wall_time)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                record.scalars[value.tag] = value.simple_value
                continue
            try:
                self._add(value, record)
            except (ValueError, TypeError, LookupError):
                self.passed_over[value.tag] = None
        return record

    def _add(self, value: Any, record: Record) -> None:
        tag = value.tag
        if plugin := value.metadata.plugin_data.plugin_name:
            self._plugins[tag] = plugin
        else:
            plugin = self._plugins.get(tag, "")
        if plugin == HISTOGRAM_PLUGIN or value.HasField("histo"):
            if (histogram := event_values.histogram(value)) is not None:
                record.histograms[tag] = histogram
        elif plugin == "scalars":
            record.scalars[tag] = event_values.scalar(value)
        elif plugin == FINDINGS_PLUGIN:
            record.findings.append(self._finding(json.loads(value.tensor.string_val[0])))
        elif plugin == VECTORS_PLUGIN:
            record.vectors[tag] = event_values.vector(value)
        elif plugin in (KINDS_PLUGIN, DIAGNOSED_PLUGIN):
            add_note(record, plugin, value.tensor.string_val[0])
        elif plugin != layout.PLUGIN and not (plugin == "text" and tag.startswith("findings/")):
            raise ValueError("neither a scalar nor a histogram")

    def _finding(self, stored: dict[str, Any]) -> Finding:
        if stored["format"] != FINDINGS_FORMAT:  # its fields may mean something else
            self.has_newer_findings = True
            raise ValueError("another format")
        kind, path, message = (str(stored[name]) for name in ("kind", "path", "message"))
        return Finding(kind, path, int(stored["step"]), float(stored["value"]), message)


def escape_markdown(text: str) -> str:
    """Character references survive both Markdown and TensorBoard's HTML cleaning as text."""
    return _MARKDOWN_PUNCTUATION.sub(_character_reference, text)


def _character_reference(match: re.Match[str]) -> str:
    text, at = match.string, match.start()
    inside_word = at > 0 and text[at - 1].isalnum() and text[at + 1 : at + 2].isalnum()
    # These mean nothing between letters or digits, and `dense_1` should stay searchable.
    return match[0] if inside_word and match[0] in "_/-" else f"&#{ord(match[0])};"
