"""The ONNX front end. Importing this much needs no onnx package."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autotune.spec.errors import require_extra

if TYPE_CHECKING:
    from autotune.networks.onnx.reader import ModelReading

Shapes = Mapping[str, Sequence[int | str]]  # a string is a range


def read_model(model: Any, shapes: Shapes | None = None, dtype: str | None = None) -> "ModelReading":
    require_extra("onnx", "onnx")
    from autotune.networks.onnx.files import input_shapes, open_model
    from autotune.networks.onnx.reader import ModelReading

    proto, stored = open_model(model)
    return ModelReading(proto, input_shapes(proto, shapes or {}), dtype, stored)
