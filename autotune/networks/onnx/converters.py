"""The operators that are supported."""

from autotune.networks.graph import Value
from autotune.networks.onnx import (
    arithmetic,
    convolutions,
    einsum,
    elements,
    indexing,
    layers,
    quantized,
    quantized_layers,
    resize,
    shapes,
)
from autotune.networks.onnx.call import Call, Converter

_MODULES = (arithmetic, convolutions, einsum, elements, indexing, layers, quantized, quantized_layers, resize, shapes)
CONVERTERS: dict[str, Converter] = {op: converter for module in _MODULES for op, converter in module.CONVERTERS.items()}
# The first input of any other that runs must be a float.
ON_ANY_TYPE = {
    *arithmetic.ON_WHOLE_NUMBERS,
    *elements.CONVERTERS,
    *indexing.CONVERTERS,
    *shapes.CONVERTERS,
    *quantized.CONVERSIONS,
    *quantized_layers.CONVERTERS,
    *("Einsum", "MaxPool", "Resize"),
} - {"com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulNBits"}


def convert(call: Call) -> list[Value]:
    result = CONVERTERS[call.op](call)
    return result if isinstance(result, list) else [result]
