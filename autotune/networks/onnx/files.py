"""Opens a model, and settles the shapes of its inputs."""

import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, inliner

from autotune.language.keys import joined
from autotune.spec.errors import WorkloadError, suggestion


def open_model(model: Any) -> onnx.ModelProto:
    """From a path, with any external weight files beside it, or as it is given."""
    if isinstance(model, str | os.PathLike):
        model = _load(Path(model).expanduser())
    elif not isinstance(model, onnx.ModelProto):
        raise WorkloadError(f"a model is the path of an ONNX file, or a ModelProto, not {type(model).__name__}")
    return inliner.inline_local_functions(model) if model.functions else model


def _load(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise WorkloadError(f"cannot read the model {path}: {error.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        with path.open("rb") as file:
            is_pointer = file.read(64).startswith(b"version https://git-lfs")
        cause = "it is a Git LFS pointer: run git lfs pull" if is_pointer else "it is cut short, or in another format"
        raise WorkloadError(f"{path} is not an ONNX model: {cause}")
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise WorkloadError(f"cannot read the external weights of {path}: {error}") from None
    return model


def declared_shape(info: onnx.ValueInfoProto) -> list[int | str] | None:
    """A dynamic axis is its name, or "?". None where even the rank is unknown."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    dims = info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?" for dim in dims]


def true_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Old models list their weights among the inputs too."""
    weights = {each.name for each in model.graph.initializer}
    return [each for each in model.graph.input if each.name not in weights]


def input_shapes(model: onnx.ModelProto, given: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, ...]]:
    """A shape with an empty name is that of the only input. An axis named in one input takes its length in all."""
    declared = {  # a sequence or a map has no shape to ask for, and what reads it is passed over
        each.name: declared_shape(each) if each.type.HasField("tensor_type") else [] for each in true_inputs(model)
    }
    if not isinstance(given, Mapping):
        raise WorkloadError(f"shapes must map each input's name to its shape; the inputs are {', '.join(declared)}")
    shapes: dict[str, tuple[int, ...]] = {}
    named: dict[int | str, int] = {}
    for name, shape in given.items():
        name = next(iter(declared)) if not name and len(declared) == 1 else name
        if name not in declared:
            raise WorkloadError(f"the model has no input {name!r}: {suggestion(str(name), declared)}")
        shapes[name] = _checked(name, shape, declared[name])
        named |= {axis: length for axis, length in zip(declared[name] or (), shape, strict=False) if axis != "?"}
    for name, own in declared.items():
        lengths = [named.get(axis, axis) for axis in own or ()]
        if name not in shapes and (own is None or any(isinstance(length, str) for length in lengths)):
            example = joined([1 if isinstance(length, str) else length for length in lengths] or (1, 3, 224, 224))
            raise WorkloadError(
                f"the input {name} has a dynamic shape, {lengths or 'of unknown rank'}: "
                f"fix it with --shape {name}={example}, or with shapes= in Python"
            )
        shapes.setdefault(name, tuple(length for length in lengths if isinstance(length, int)))
    return {name: shapes[name] for name in declared}


def _checked(name: str, shape: Any, declared: list[int | str] | None) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(isinstance(n, numbers.Integral) and int(n) >= 1 for n in shape):
        raise WorkloadError(f"the shape of {name} must be positive whole numbers, not {shape!r}")
    if declared is not None and (
        len(shape) != len(declared) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape, strict=True))
    ):
        raise WorkloadError(f"the model fixes the shape of {name} as {declared}, so it cannot be {list(shape)}")
    return tuple(map(int, shape))
