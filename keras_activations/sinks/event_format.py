"""Records as TensorBoard events, and events as the framed bytes of an event file."""

import dataclasses
import json
import os
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from keras_activations.records import Finding, Histogram, Record

try:
    from google_crc32c import value as _crc32c
except ImportError:  # an install with --no-deps: correct, but about 100 times slower
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import (  # type: ignore[no-redef]
        crc32c as _crc32c,
    )

HISTOGRAM_PLUGIN = "histograms"
# TensorBoard ignores plugins that it does not know, so exact findings can ride along.
FINDINGS_PLUGIN = "keras_activations"
FINDINGS_FORMAT = 1

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_MARKDOWN_PUNCTUATION = re.compile(r"[^\w ,;%']|_|\A ")


def _checksum(data: bytes) -> int:
    crc = _crc32c(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def frame(event: Any) -> bytes:
    data = event.SerializeToString()
    header = _HEADER.pack(len(data), _checksum(struct.pack("<Q", len(data))))
    return header + data + _CHECKSUM.pack(_checksum(data))


def _frame_spans(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Offset and length of each whole frame's data."""
    size = file.seek(0, os.SEEK_END)
    offset = 0
    while offset + _HEADER.size <= size:
        file.seek(offset)
        header = file.read(_HEADER.size)
        length, checksum = _HEADER.unpack(header)
        start = offset + _HEADER.size
        offset = start + length + _CHECKSUM.size
        if checksum != _checksum(header[:8]) or offset > size:
            return
        yield start, length


def _read_frame(file: BinaryIO, start: int, length: int) -> Any:
    file.seek(start)
    data = file.read(length)
    intact = file.read(_CHECKSUM.size) == _CHECKSUM.pack(_checksum(data))
    return event_pb2.Event.FromString(data) if intact else None


def read_events(file: BinaryIO) -> Iterator[Any]:
    """Every intact event. A file that was cut off or is still being written just ends early."""
    for start, length in _frame_spans(file):
        if (event := _read_frame(file, start, length)) is not None:
            yield event


def last_step(file: BinaryIO) -> int | None:
    for start, length in reversed(list(_frame_spans(file))):
        event = _read_frame(file, start, length)
        if event is not None and event.HasField("summary"):
            return int(event.step)
    return None


def first_event(wall_time: float) -> Any:
    return event_pb2.Event(wall_time=wall_time, file_version="brain.Event:2")


def to_event(record: Record) -> Any:
    event = event_pb2.Event(wall_time=record.wall_time, step=record.step)
    add = event.summary.value.add
    for tag, value in record.scalars.items():
        add(tag=tag, simple_value=value)
    for tag, histogram in record.histograms.items():
        _set_histogram(add(tag=tag), histogram)
    for finding in record.findings:
        name = f"findings/{finding.kind}/{finding.path}"
        set_string(add(tag=name), "text", escape_markdown(finding.message).encode())
        fields = {"format": FINDINGS_FORMAT, **dataclasses.asdict(finding)}
        fields.update(step=int(finding.step), value=float(finding.value))  # not NumPy's types
        set_string(add(tag=f"_{name}"), FINDINGS_PLUGIN, json.dumps(fields).encode())
    return event


def _set_histogram(value: Any, histogram: Histogram) -> None:
    buckets = np.empty((len(histogram.counts), 3), "<f8")
    buckets[:, 0] = histogram.edges[:-1]
    buckets[:, 1] = histogram.edges[1:]
    buckets[:, 2] = histogram.counts
    value.metadata.plugin_data.plugin_name = HISTOGRAM_PLUGIN
    tensor = value.tensor
    tensor.dtype = types_pb2.DT_DOUBLE
    tensor.tensor_shape.dim.add(size=len(buckets))
    tensor.tensor_shape.dim.add(size=3)
    tensor.tensor_content = buckets.tobytes()


def set_string(value: Any, plugin: str, content: bytes) -> None:
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(content)


def from_event(event: Any, phase: str) -> Record:
    """The inverse of `to_event`; values that it does not write are passed over."""
    record = Record(phase, event.step, event.wall_time)
    for value in event.summary.value:
        if value.HasField("simple_value"):
            record.scalars[value.tag] = value.simple_value
        elif (plugin := value.metadata.plugin_data.plugin_name) == HISTOGRAM_PLUGIN:
            buckets = np.frombuffer(value.tensor.tensor_content, "<f8").reshape(-1, 3)
            if len(buckets):
                edges = np.append(buckets[:, 0], buckets[-1, 1])
                record.histograms[value.tag] = Histogram(edges, buckets[:, 2].astype(np.int64))
        elif plugin == FINDINGS_PLUGIN:
            stored = json.loads(value.tensor.string_val[0])
            record.findings.append(Finding(*(stored[f.name] for f in dataclasses.fields(Finding))))
    return record


def escape_markdown(text: str) -> str:
    """Character references survive both Markdown and TensorBoard's HTML cleaning as text."""
    return _MARKDOWN_PUNCTUATION.sub(_character_reference, text)


def _character_reference(match: re.Match[str]) -> str:
    text, at = match.string, match.start()
    inside_word = at > 0 and text[at - 1].isalnum() and text[at + 1 : at + 2].isalnum()
    # These mean nothing between letters or digits, and `dense_1` should stay searchable.
    return match[0] if inside_word and match[0] in "_/-" else f"&#{ord(match[0])};"
