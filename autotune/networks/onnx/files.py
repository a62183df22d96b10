"""Opens a model, and settles the shapes of its inputs."""

import numbers
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from autotune.networks.graph import Value
from autotune.networks.onnx.stored import parse
from autotune.networks.onnx.tensors import load_external
from autotune.operators.keys import integer, joined, ranges
from autotune.spec.errors import WorkloadError, suggestion, why_unreadable
from autotune.spec.sizes import varies


def open_model(model: Any) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """From a path, with any external weight files beside it, or as it is given. Large weights stay in files."""
    if isinstance(model, str | os.PathLike):
        return _load(Path(model).expanduser())
    if not isinstance(model, onnx.ModelProto):
        raise WorkloadError(f"a model is the path of an ONNX file, or a ModelProto, not {type(model).__name__}")
    return model, {}


def _load(path: Path) -> tuple[onnx.ModelProto, dict[str, Value]]:
    try:
        model, stored = parse(path)
    except OSError as error:
        raise WorkloadError(f"cannot read the model {path}: {error.strerror}") from None
    except DecodeError:
        model, stored = onnx.ModelProto(), {}
    if not model.graph.output:
        with path.open("rb") as file:
            raise WorkloadError(f"{path} is not an ONNX model: {why_unreadable(file.read(64))}")
    try:
        stored |= load_external(model, path)
    except (OSError, ValueError) as error:
        raise WorkloadError(f"cannot read the external weights of {path}: {error}") from None
    return model, stored


def declared_shape(info: onnx.ValueInfoProto) -> list[int | str] | None:
    """A dynamic axis is its name, or "?". None where even the rank is unknown."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?" for dim in dims]


def weights_of(model: onnx.ModelProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    sparse = {each.values.name: each for each in model.graph.sparse_initializer}
    return {**{each.name: each for each in model.graph.initializer}, **sparse}


def true_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old models list their weights among the inputs too."""
    weights = weights_of(model)
    return [each for each in model.graph.input if each.name not in weights]


def input_shapes(model: onnx.ModelProto, given: Mapping[str, Sequence[int | str]]) -> dict[str, tuple[int, ...]]:
    """A shape with an empty name is that of the only input. An axis named in one input takes its length in all."""
    declared = {  # a sequence or a map has no shape to ask for, and what reads it is passed over
        each.name: declared_shape(each) if each.type.HasField("tensor_type") else [] for each in true_inputs(model)
    }
    if not isinstance(given, Mapping):
        raise WorkloadError(f"shapes must map each input's name to its shape; the inputs are {', '.join(declared)}")
    shapes: dict[str, tuple[Any, ...]] = {}
    named: dict[int | str, int] = {}
    for name, shape in given.items():
        name = next(iter(declared)) if not name and len(declared) == 1 else name
        if name not in declared:
            raise WorkloadError(f"the model has no input {name!r}: {suggestion(str(name), declared)}")
        shapes[name] = _checked(name, shape, declared[name])
        for axis, length in zip(declared[name] or (), shapes[name], strict=False):
            if isinstance(length, str):
                continue
            if (known := named.get(axis, length)) != length and (varies(known) or varies(length)):
                raise WorkloadError(f"the model's axis {axis!r} cannot be both {known} and {length}")
            named |= {} if axis == "?" else {axis: length}
    for name, shape in shapes.items():
        shapes[name] = tuple(_summed(length, named) for length in shape)
        if unknown := [length for length in shapes[name] if isinstance(length, str)]:
            known_axes = ", ".join(axis for axis in named if isinstance(axis, str)) or "none"
            raise WorkloadError(f"{unknown[0]!r} in the shape of {name} is no sum of the named axes: {known_axes}")
    for name, own in declared.items():
        lengths = [_summed(named.get(axis, axis), named) for axis in own or ()]
        if name not in shapes and (own is None or any(isinstance(length, str) for length in lengths)):
            example = joined([1 if isinstance(length, str) else length for length in lengths] or (1, 3, 224, 224))
            raise WorkloadError(
                f"the input {name} has a dynamic shape, {lengths or 'of unknown rank'}: "
                f"fix it with --shape {name}={example}, or with shapes= in Python or a jobs file. "
                "A length may be a range, as in 1..32"
            )
        shapes.setdefault(name, tuple(length for length in lengths if not isinstance(length, str)))
    return {name: shapes[name] for name in declared}


def _summed(length: int | str, named: Mapping[int | str, int]) -> int | str:
    """A sum of named axes and numbers, such as a mask's "past + length". Any other text stays."""
    if not isinstance(length, str) or "+" not in length:
        return length
    terms = [
        int(term) if re.fullmatch("[0-9]+", term) else named.get(term) for term in map(str.strip, length.split("+"))
    ]
    return length if any(term is None for term in terms) else sum(filter(None, terms))


def _checked(name: str, shape: Any, declared: list[int | str] | None) -> tuple[int | str, ...]:
    if isinstance(shape, str) or not isinstance(shape, Sequence) or not all(map(_is_length, shape)):
        raise WorkloadError(f'the shape of {name} must be whole numbers, or ranges such as "1..32", not {shape!r}')
    axes = ["?"] * len(shape) if declared is None else declared
    lengths = tuple(_length(name, at, *pair) for at, pair in enumerate(zip(axes, shape, strict=False)))
    if len(shape) != len(axes) or any(isinstance(a, int) and a != b for a, b in zip(axes, lengths, strict=True)):
        raise WorkloadError(f"the model fixes the shape of {name} as {declared}, so it cannot be {list(shape)}")
    return lengths


def _is_length(given: object) -> bool:
    if isinstance(given, str):
        return ".." in given or "+" in given
    return isinstance(given, numbers.Integral) and int(given) >= 0


def _length(name: str, position: int, axis: int | str, given: Any) -> int | str:
    """A range is the variable of the axis's name, or one of its own."""
    if not isinstance(given, str):
        return int(given)
    if "+" in given:
        return given
    try:
        return ranges(f"{name}.shape[{position}]" if axis == "?" else str(axis), integer(), "".join(given.split()))
    except ValueError as error:
        raise WorkloadError(f"bad range {given!r} for axis {position} of {name}: {error}") from None
