"""Leaves a model's large weights in their files until they are needed, so that the host holds one at a time."""

import math
import os
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from autotune.language.reference import Array
from autotune.networks.graph import Value
from autotune.networks.onnx.narrow import NARROW, unpacked
from autotune.operators.quantization import EIGHT_BITS
from autotune.spec.dtypes import DTYPES, FLOATS, numpy_dtype
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import ceil_div

_LEAST_BYTES = 1 << 16
_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)): dtype for dtype in (*FLOATS, *EIGHT_BITS)}
_TYPES |= {onnx.TensorProto.INT4: "int4", onnx.TensorProto.UINT4: "uint4"}
_LENGTH_DELIMITED, _FIXED_BYTES = 2, {1: 8, 5: 4}  # protobuf's wire types

Span = tuple[int, int]  # of bytes


class WeightFile:
    """It stays open, so the file may be deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream, self._lock = path, path.open("rb"), threading.Lock()
        weakref.finalize(self, self.stream.close)
        self._state = self._current_state()

    def _current_state(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            if self._current_state() != self._state:
                raise WorkloadError(f"{self.path} has been written to since the model was loaded: load it again")
            self.stream.seek(start)
            return self.stream.read(end - start)

    def value(self, tensor: onnx.TensorProto, start: int, end: int) -> Value | None:
        """None unless those bytes are a large tensor of floats or codes."""
        shape, dtype = tuple(tensor.dims), _TYPES.get(tensor.data_type)
        bits = (NARROW.get(dtype) or DTYPES[dtype].bits) if dtype else 0
        if not dtype or not _LEAST_BYTES <= end - start == ceil_div(math.prod(shape) * bits, 8):
            return None
        return Value(shape, dtype, partial(self._array, shape, dtype, start, end)) if min(shape) > 0 else None

    def _array(self, shape: tuple[int, ...], dtype: str, start: int, end: int) -> Array:
        data = np.frombuffer(self.read(start, end), np.uint8)
        data = unpacked(data, NARROW[dtype])[: math.prod(shape)] if dtype in NARROW else data
        return data.view(numpy_dtype(dtype)).reshape(shape)


def parse(path: Path) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """The model, whose large weights have no data, and those by name. Protobuf itself would hold each twice."""
    file, model, stored = WeightFile(path), onnx.ModelProto(), dict[str, Value]()
    size = file.stream.seek(0, os.SEEK_END)
    for graph in _merge_all_but(file, model, "graph", (0, size)):
        for weight in _merge_all_but(file, model.graph, "initializer", graph):
            tensor = model.graph.initializer.add()
            for data in _merge_all_but(file, tensor, "raw_data", weight)[-1:]:
                if value := file.value(tensor, *data):
                    stored[tensor.name] = value
                else:
                    tensor.raw_data = file.read(*data)
    return model, stored


def _merge_all_but(
    file: WeightFile, message: onnx.TensorProto | onnx.GraphProto | onnx.ModelProto, name: str, span: Span
) -> list[Span]:
    """Returns where the contents of the fields of that name are."""
    wanted, found, (merged, end) = message.DESCRIPTOR.fields_by_name[name].number, list[Span](), span
    for number, first, contents in list(_delimited_fields(file.stream, *span)):
        if number == wanted:
            message.MergeFromString(file.read(merged, first))
            found.append(contents)
            merged = contents[1]
    message.MergeFromString(file.read(merged, end))
    return found


def _delimited_fields(stream: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, Span]]:
    """Each one's number, its first byte and its contents."""
    while position < end:
        stream.seek(first := position)
        number, kind = divmod(_varint(stream), 8)
        if not number or kind not in (0, _LENGTH_DELIMITED, *_FIXED_BYTES):
            raise DecodeError
        length = _FIXED_BYTES.get(kind) or _varint(stream)
        position = (start := stream.tell()) + length * (kind != 0)
        if position > end:
            raise DecodeError
        if kind == _LENGTH_DELIMITED:
            yield number, first, (start, position)


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise DecodeError
