"""Converters between floats and codes."""

from autotune.networks.definitions import quantization
from autotune.networks.graph import Value
from autotune.networks.lengths import same_shapes
from autotune.networks.onnx.call import Call, Converter, require, type_named
from autotune.networks.onnx.narrow import NARROW, held_in, narrowed, readable
from autotune.spec.dtypes import FLOAT8S, FLOATS
from autotune.spec.integers import ceil_div


def along(call: Call, x: Value, numbers: Value | None, axis: int, block: int = 0) -> Value | None:
    """A scale or a zero point as the graph has it. It serves the whole tensor, a place on the axis, or a block."""
    if not numbers or numbers.size == 1:
        return numbers and call.reshaped(numbers, ())
    [axis] = call.axes(axis, len(x.shape))
    if block:
        needed = shape = tuple(ceil_div(n, block) if own == axis else n for own, n in enumerate(x.shape))
    else:
        needed, shape = (x.shape[axis],), tuple(n if own == axis else 1 for own, n in enumerate(x.shape))
    if not same_shapes(numbers.shape, needed):
        raise ValueError(f"a scale or a zero point of shape {numbers.shape} does not fit {x.shape}")
    return call.reshaped(numbers, shape)


def _scaling(call: Call, inputs: list[Value]) -> tuple[Value, Value | None, int]:
    """The scale, the zero point and the length of a block."""
    if (block := call.setting("block_size", 0)) < 0:
        raise ValueError(f"its block_size is {block}")
    scale, zero = (along(call, call.x, each, call.setting("axis", 1), block) for each in (*inputs, None)[1:3])
    assert scale
    return scale, zero, block or 1


def _dequantize(call: Call) -> Value:
    named, inputs = call.setting("output_dtype"), list(filter(None, call.inputs))
    require((dtype := call.typed(type_named(named) if named else inputs[1].dtype)) in FLOATS, f"to {dtype}")
    inputs = inputs if all(each.data for each in inputs) else list(map(readable, inputs))
    scale, zero, block = _scaling(call, inputs)
    return quantization.dequantize(call.graph, inputs[0], scale, zero, dtype, block)


def decoded_when_read(call: Call) -> Value | None:
    """The first input, if it is a constant that stands for codes, such that the device holds only those."""
    if not (decoding := call.x.decoding):
        return None
    inputs = [each and readable(each) for each in decoding.inputs]
    return call.graph.add("dequantize", inputs, call.x.shape, call.typed(call.x.dtype), **decoding.settings)


def _quantize(call: Call) -> Value:
    named, given = call.setting("output_dtype"), call.input(2)
    dtype = given.dtype if given else type_named(named) if named else "uint8"
    require(dtype in ("int8", "uint8", *FLOAT8S, *NARROW), f"to {dtype}")
    require(dtype not in FLOAT8S or call.setting("saturate", 1), f"to {dtype} without saturation")
    scale, zero, block = _scaling(call, [readable(each) for each in call.inputs if each])
    codes = quantization.quantize(call.graph, call.x, scale, zero, held_in(dtype), block)
    return narrowed(call.graph, codes, dtype) if dtype in NARROW else codes


CONVERSIONS: dict[str, Converter] = {"DequantizeLinear": _dequantize, "QuantizeLinear": _quantize}
CONVERSIONS |= {f"com.microsoft.{op}": converter for op, converter in CONVERSIONS.items()}
CONVERTERS = CONVERSIONS | {"DynamicQuantizeLinear": lambda call: quantization.dynamic_quantize(call.graph, call.x)}
