"""Reads a model's constants: dense or sparse, within its file or beside it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from autotune.networks.graph import Value
from autotune.networks.onnx.stored import WeightFile
from autotune.runtime.memory import host_bytes
from autotune.spec.errors import WorkloadError

_MOST_OPEN = 64  # files; some models have one for each weight


def check_size(what: str, shape: Sequence[int], itemsize: int) -> None:
    nbytes, memory = math.prod(shape) * itemsize, host_bytes()
    if nbytes > memory:
        raise WorkloadError(
            f"{what} of shape {list(shape)} takes {nbytes / 2**30:,.0f} GiB, and memory holds {memory / 2**30:,.0f} GiB"
        )


def array_of(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Any:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _dense(tensor)
    if external_data_helper.uses_external_data(tensor):
        raise WorkloadError(f"the weight {tensor.name} is in an external file: load the model by its path")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise WorkloadError(f"the weight {tensor.name} is damaged: {error}") from None


def _dense(tensor: onnx.SparseTensorProto) -> Any:
    """Its indices are positions in the flat tensor, or a row of coordinates for each value."""
    name, values = tensor.values.name, array_of(tensor.values)
    check_size(f"the weight {name}", tensor.dims, values.itemsize)
    try:
        dense = np.zeros(tensor.dims, values.dtype)
        if values.size:
            indices = array_of(tensor.indices)
            dense[tuple(indices.T) if indices.ndim == 2 else np.unravel_index(indices, dense.shape)] = values
    except (ValueError, IndexError, TypeError) as error:
        raise WorkloadError(f"the weight {name} is damaged: {error}") from None
    return dense


def load_external(model: onnx.ModelProto, path: Path) -> dict[str, Value]:
    """Returns the large weights, which stay in their files.

    The onnx package refuses links, and the Hugging Face cache, Nix and DVC are made of them.
    """
    opened, stored, weights = lru_cache(_MOST_OPEN)(WeightFile), {}, list(model.graph.initializer)
    for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
        entries = {each.key: each.value for each in tensor.external_data}
        location = Path(entries.get("location", ""))
        if location.is_absolute() or ".." in location.parts:
            raise ValueError(f"{str(location)!r} lies outside the model's folder")
        file = next(filter(Path.is_file, (path.parent / location, path.resolve().parent / location)), None)
        if file is None:
            raise ValueError(f"there is no file {str(path.parent / location)!r}")
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or size - offset
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(f"{str(file)!r} is cut short")
        may_stay = opened.cache_info().misses < _MOST_OPEN and any(tensor is each for each in weights)
        if may_stay and (value := opened(file).value(tensor, offset, offset + length)):
            stored[tensor.name] = value
            continue
        tensor.raw_data, tensor.data_location = opened(file).read(offset, offset + length), onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return stored


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    nodes = itertools.chain(model.graph.node, *(function.node for function in model.functions))
    attributes = [each for node in nodes for each in node.attribute]
    yield from (*model.graph.initializer, *(each.t for each in attributes))
    for sparse in (*model.graph.sparse_initializer, *(each.sparse_tensor for each in attributes)):
        yield from (sparse.values, sparse.indices)
