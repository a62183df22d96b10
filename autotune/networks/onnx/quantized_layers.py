"""Converters of operators on codes, the standard's and ONNX Runtime's. Each is a float one between conversions."""

from functools import partial
from typing import Any

import numpy as np

from autotune.language.elementwise import A, B
from autotune.networks.definitions.quantization import dequantize, dynamic_quantize, quantize
from autotune.networks.graph import Value
from autotune.networks.lengths import broadcast_shapes, same_shapes
from autotune.networks.onnx import arithmetic, elements, layers, shapes
from autotune.networks.onnx.call import Call, Converter, require
from autotune.networks.onnx.narrow import unpacked
from autotune.networks.onnx.quantized import along
from autotune.spec.dtypes import FLOAT8S
from autotune.spec.integers import ceil_div

TABLE_READ = "com.microsoft.GatherBlockQuantized"
_STANDARD = arithmetic.CONVERTERS | elements.CONVERTERS | layers.CONVERTERS | shapes.CONVERTERS


def _standard(call: Call, op: str, *inputs: Value | None, **attributes: Any) -> Value:
    result = _STANDARD[op](call.as_op(op, list(inputs), **attributes))
    assert isinstance(result, Value)
    return result


def _decoded(call: Call, x: Value, scale: Any, zero: Any, axis: int = 0, dtype: str = "float32") -> Value:
    """Several scales or zero points run along the axis, or have the rank of a batch of matrices."""

    def fitted(numbers: Value | None) -> Value | None:
        is_whole = numbers and len(numbers.shape) == len(x.shape) > 1
        if numbers and is_whole and not same_shapes(broadcast_shapes(numbers.shape, x.shape), x.shape):
            raise ValueError(f"a scale or a zero point of shape {numbers.shape} does not fit {x.shape}")
        return numbers if is_whole else along(call, x, numbers, axis)

    require(x.dtype in ("int8", "uint8", *FLOAT8S), f"on {x.dtype}")
    return dequantize(call.graph, x, fitted(scale), fitted(zero), dtype)


def _encoded(call: Call, y: Value, position: int, like: Value) -> Value:
    """By the scale at that position, and the zero point after it."""
    scale, zero = (along(call, y, call.input(position + n), -1) for n in (0, 1))
    if not scale:
        raise ValueError("it has no scale for its result")
    return quantize(call.graph, y, scale, zero, (zero or like).dtype)


def _at(call: Call, position: int, axis: int = 0, dtype: str = "float32") -> Value:
    """The codes at that position, with the scale and the zero point after them."""
    return _decoded(call, call.inputs[position], call.inputs[position + 1], call.input(position + 2), axis, dtype)


def _bias(call: Call, position: int, dtype: str = "float32") -> Value | None:
    """Whole numbers in units of both factors' scales."""
    if not (bias := call.input(position)):
        return None
    unit = call.graph.elementwise(A * B, *(call.reshaped(call.inputs[n], (-1,)) for n in (1, 4)), dtype="float32")
    shape = broadcast_shapes(bias.shape, unit.shape)
    bias = _standard(call, "Expand", bias, Value.of(np.array(shape))) if shape != bias.shape else bias
    return dequantize(call.graph, bias, along(call, bias, unit, -1), None, dtype)


def _conv(call: Call) -> Value:
    return _encoded(call, _standard(call, "Conv", _at(call, 0, 1), _at(call, 3), _bias(call, 8)), 6, call.x)


def _matmul(call: Call) -> Value:
    return _encoded(call, _standard(call, "MatMul", _at(call, 0, -2), _at(call, 3, -1)), 6, call.x)


def _gemm(call: Call) -> Value:
    dtype = "float32" if call.input(7) else call.typed("float32")
    a, b = _at(call, 0, call.setting("transA", 0), dtype), _at(call, 3, 1 - call.setting("transB", 0), dtype)
    y = _standard(call, "Gemm", a, b, _bias(call, 6, dtype), beta=call.setting("alpha", 1.0))
    return _encoded(call, y, 7, call.x) if call.input(7) else y


def _of_whole_numbers(op: str, axes: tuple[int, int], call: Call) -> Value:
    factors = (_decoded(call, call.inputs[n], None, call.input(n + 2), axes[n], "int32") for n in (0, 1))
    return _standard(call, op, *factors)


def _to_floats(call: Call, a: list[Any], b: list[Any], bias: Value | None, dtype: str) -> Value:
    """Each factor is its codes, their scale and their zero point."""
    left, right = (_decoded(call, x, scale, zero, axis, dtype) for (x, scale, zero), axis in ((a, -2), (b, -1)))
    y = _standard(call, "MatMul", left, right)
    return _standard(call, "Add", y, bias) if bias else y


def _integer_to_float(call: Call) -> Value:
    a, b = ([call.input(n) for n in positions] for positions in ((0, 2, 4), (1, 3, 5)))
    return _to_floats(call, a, b, call.input(6), call.typed(call.inputs[2].dtype))


def _dynamic_matmul(call: Call) -> Value:
    b = [call.input(n) for n in (1, 2, 3)]
    return _to_floats(call, dynamic_quantize(call.graph, call.x), b, call.input(4), call.x.dtype)


def _binary(op: str, call: Call) -> Value:
    return _encoded(call, _standard(call, op, _at(call, 0), _at(call, 3)), 6, call.x)


def _unary(op: str, call: Call) -> Value:
    x, rank = _at(call, 0), len(call.x.shape)
    if not call.setting("channels_last"):
        return _encoded(call, _standard(call, op, x), 3, call.x)
    y = _standard(call, op, _standard(call, "Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return _encoded(call, _standard(call, "Transpose", y, perm=[0, *range(2, rank), 1]), 3, call.x)


def _softmax(call: Call) -> Value:
    own = call.as_op(call.op, call.inputs, axis=call.setting("axis", -1))
    own.opset = call.setting("opset", 13)
    return _unary("Softmax", own)


def _concat(call: Call) -> Value:
    parts = (_at(call, position) for position in range(2, len(call.inputs), 3))
    return _encoded(call, _standard(call, "Concat", *parts), 0, call.inputs[2])


def _where(call: Call) -> Value:
    return _encoded(call, _standard(call, "Where", call.x, _at(call, 1), _at(call, 4)), 7, call.inputs[1])


def _matmul_n_bits(call: Call) -> Value:
    x, packed, scales, zeros, groups, bias = map(call.input, range(6))
    n, k, bits, block = (call.setting(*each) for each in (("N", 0), ("K", 0), ("bits", 4), ("block_size", 0)))
    require(bits in (2, 4, 8), f"with {bits} bits")
    require(all(each.data for each in (packed, scales, zeros, groups) if each), "with weights that are not constants")
    if min(n, k, block) < 1 or block * bits % 8:
        raise ValueError(f"it has N={n}, K={k} and block_size={block}")
    require(not groups or np.array_equal(groups.array()[:k], np.arange(k) // block), "with a g_idx that reorders rows")
    count, dtype = ceil_div(k, block), "uint8" if bits == 8 else "uint4"

    def rows(name: str, given: Value, length: int, stored: int, is_packed: bool) -> Value:
        """`stored` is the length of a row with its padding."""
        if given.size != n * (width := ceil_div(stored * bits, 8) if is_packed else stored):
            raise ValueError(f"its {name} of shape {given.shape} do not hold {n} rows of {width}")
        if not is_packed:
            return call.reshaped(given, (n, length))
        require(given.dtype == "uint8", f"with {name} of {given.dtype}")
        return Value((n, length), dtype, lambda: unpacked(given.array().reshape(n, width), bits)[:, :length])

    codes, scale = rows("weights", packed, k, count * block, True), rows("scales", scales, count, count, False)
    middle = Value.of(np.array(1 << bits - 1, np.uint8))
    zero = rows("zero points", zeros, count, count, zeros.dtype == "uint8") if zeros else middle
    w = dequantize(call.graph, codes, scale, zero, call.typed(x.dtype), block)
    y = _standard(call, "MatMul", x, _standard(call, "Transpose", w))
    return _standard(call, "Add", y, bias) if bias else y


def _gather_blocks(call: Call) -> Value:
    """Bytes hold several codes along the last axis, which are centred unless there are zero points."""
    codes, indices, scale, zero = map(call.input, range(4))
    require(all(each.data for each in (codes, scale, zero) if each), "with a table that is not a constant")
    require(codes.dtype in ("int4", "uint4", "uint8"), f"on {codes.dtype}")
    bits, block = call.setting("bits", 4), call.setting("block_size", 128)
    require(bits in (2, 4, 8) and block > 0, f"with {bits} bits in blocks of {block}")

    def bytewise(packed: Value, length: int) -> Value:
        if packed.shape[-1] != ceil_div(length * bits, 8):
            raise ValueError(f"zero points of shape {packed.shape} do not fit scales of shape {scale.shape}")
        return Value((*packed.shape[:-1], length), "uint8", lambda: unpacked(packed.array(), bits)[..., :length])

    if codes.dtype == "uint8":
        codes = bytewise(codes, codes.shape[-1] * 8 // bits)
        zero = bytewise(zero, scale.shape[-1]) if zero else Value.of(np.array(1 << bits - 1, np.uint8))
    factors, shifts = (along(call, codes, each, call.setting("quantize_axis", 1), block) for each in (scale, zero))
    table = dequantize(call.graph, codes, factors, shifts, call.typed(scale.dtype), block)
    [axis] = call.axes(call.setting("gather_axis", 0))
    if indices.data:
        return Value.of(np.asarray(table.array().take(indices.array(), axis)))
    return _standard(call, "Gather", table, indices, axis=axis)


_CONTRIBUTED: dict[str, Converter] = {
    **{f"QLinear{op}": partial(_binary, op) for op in ("Add", "Mul")},
    **{f"QLinear{op}": partial(_unary, op) for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")},
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _integer_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
CONVERTERS: dict[str, Converter] = {
    "ConvInteger": partial(_of_whole_numbers, "Conv", (1, 0)),
    "MatMulInteger": partial(_of_whole_numbers, "MatMul", (-2, -1)),
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    TABLE_READ: _gather_blocks,
    **{f"com.microsoft.{op}": converter for op, converter in _CONTRIBUTED.items()},
}
