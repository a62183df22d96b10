"""The operators that are supported."""

from autotune.networks.graph import Value
from autotune.networks.onnx import arithmetic, layers, resize, shapes
from autotune.networks.onnx.call import Call, Converter

CONVERTERS: dict[str, Converter] = arithmetic.CONVERTERS | layers.CONVERTERS | resize.CONVERTERS | shapes.CONVERTERS


def convert(call: Call) -> list[Value]:
    result = CONVERTERS[call.op](call)
    return result if isinstance(result, list) else [result]
