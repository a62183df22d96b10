"""Computes a node that depends only on constants and shapes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from autotune.networks.graph import Graph, Value
from autotune.networks.onnx.call import Call, Unsupported, require
from autotune.networks.onnx.converters import convert
from autotune.networks.onnx.quantized_layers import TABLE_READ
from autotune.networks.onnx.tensors import array_of
from autotune.networks.precision import survives
from autotune.networks.reference import outputs_of
from autotune.spec.dtypes import FLOATS, numpy_dtype

# For these the onnx package's evaluator departs from the standard: in older opsets, at the edges of a window, or far
# from zero. The converters of the first kind take constants as they are.
_CONVERTED = (
    *("Celu", "Elu", "Gelu", "HardSwish", "Mish", "PRelu", "Selu", "Sigmoid", "Softplus", "Swish"),
    *("Flatten", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"),
)
_KEEP_CODES = ("Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_DEFINED = (
    "AveragePool",
    "BatchNormalization",
    "GlobalMaxPool",
    "GroupNormalization",
    "LogSoftmax",
    "MaxPool",
    "Resize",
    "Softmax",
    "Upsample",
)
# The first opset whose meaning the evaluator knows.
_EVALUATED_FROM = {"Hardmax": 13, "RoiAlign": 16, "Tile": 6}
_EVALUATED_AS = {"QuantizeLinear": 19}  # it lacks the early opsets, to which this one only added
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Reduce")


def computed(node: onnx.NodeProto, inputs: list[Any], opsets: Mapping[str, int]) -> list[Value]:
    op, opset = node.op_type, opsets.get("", 1)
    if op == "Identity":
        return inputs
    if op == "Constant" and node.attribute[0].name in ("value", "sparse_value"):
        return [Value.of(array_of(helper.get_attribute_value(node.attribute[0])))]
    call = Call(Graph(knows_constants=True), node, inputs, opset, None)
    if op == "DequantizeLinear" or (op in _KEEP_CODES and call.x.decoding):  # a product may yet take the codes
        return convert(call)
    if call.op == TABLE_READ:
        return convert(call)
    if op == "Dropout" and opset < 7:
        return inputs[:1]
    if op in _CONVERTED:
        return [rounded(each.array(), inputs[0].dtype) for each in convert(call)]
    if op in _DEFINED:
        return _by_the_definitions(node, inputs, opset)
    if op == "MeanVarianceNormalization":  # the evaluator subtracts squares, which can leave a negative variance
        x, axes = call.x.array().astype(np.float64), tuple(call.numbers("axes", (0, 2, 3)))
        deviation = x.std(axes, keepdims=True) + call.setting("epsilon", 1e-9)
        return [rounded((x - x.mean(axes, keepdims=True)) / deviation, call.x.dtype)]
    if op == "GatherElements":  # before onnx 1.24, the evaluator fails where the indices are the shorter
        return [_gathered(call.x.array(), inputs[1].array(), call.setting("axis", 0))]
    require(opset >= _EVALUATED_FROM.get(op, 1), f"before opset {_EVALUATED_FROM.get(op)}")
    if op == "ConvTranspose":  # the evaluator gets these wrong
        require(call.setting("group", 1) == 1, "with groups")
        require(not call.setting("auto_pad", "").startswith("SAME"), "with auto_pad")
    if call.op == "com.microsoft.QuantizeLinear":  # the standard's, for opsets that lack its types
        node, opset = helper.make_node(op, node.input, node.output, axis=call.setting("axis", 1)), 21
    return _by_the_evaluator(node, inputs, {**opsets, "": max(opset, _EVALUATED_AS.get(op, 1))})


def _gathered(x: Any, indices: Any, axis: int) -> Value:
    places = list(np.indices(indices.shape, sparse=True))
    try:
        places[axis] = indices
        return Value.of(x[tuple(places)])
    except IndexError as error:
        raise Unsupported(f"on these constants ({error})") from None


def rounded(array: Any, dtype: str) -> Value:
    """A constant of that type. Its elements stay in float32 where float16 would lose them."""
    if dtype == "float16" and array.dtype.kind == "f" and not survives(array, dtype):
        return replace(Value.of(array.astype(np.float32)), dtype=dtype)
    with np.errstate(over="ignore"):
        return Value.of(np.asarray(array, numpy_dtype(dtype)))


def _by_the_definitions(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[Value]:
    """As a model of one node, whose input is the first constant."""
    given, x = inputs[0], Value(inputs[0].shape, "float32")
    require(given.dtype in FLOATS, f"on {given.dtype}")
    require(0 not in given.shape, "on an empty tensor")
    graph = Graph(inputs={"x": x})
    graph.outputs = convert(Call(graph, node, [x, *inputs[1:]], opset, None))
    return [rounded(each, given.dtype) for each in outputs_of(graph, [given.array().astype(np.float32)])]


def _by_the_evaluator(node: onnx.NodeProto, inputs: list[Any], opsets: Mapping[str, int]) -> list[Value]:
    from onnx.reference import ReferenceEvaluator

    feeds = {
        name: each.array() if each.data else np.broadcast_to(False, each.shape)
        for name, each in zip(node.input, inputs, strict=True)
        if each
    }
    halves = [name for name, each in zip(node.input, inputs, strict=True) if each and each.dtype == "float16"]
    is_widened = not node.op_type.startswith("Cast") and any(
        node.op_type.startswith(_ARITHMETIC) or feeds[name].dtype == np.float32 for name in halves
    )
    feeds |= {name: feeds[name].astype(np.float32) for name in halves if is_widened}
    if node.op_type.startswith("Reduce") and len(inputs) > 1 and inputs[1]:  # axes may be a scalar
        feeds[node.input[1]] = np.ravel(feeds[node.input[1]])
    if node.op_type == "CumSum":  # and an axis a list
        feeds[node.input[1]] = np.squeeze(feeds[node.input[1]])
    ends = [[helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feeds, node.output)]
    try:
        evaluator = ReferenceEvaluator(helper.make_graph([node], "constant", *ends), dict(opsets))
        with np.errstate(all="ignore"):
            results = evaluator.run(None, feeds)
    except Exception as error:  # it raises every kind
        raise Unsupported(f"on these constants ({type(error).__name__})") from None
    require(all(isinstance(each, np.ndarray | np.generic) for each in results), "")
    values = [
        rounded(each, "float16") if is_widened and each.dtype == np.float32 else Value.of(np.asarray(each))
        for each in results
    ]
    named = dict(zip(filter(None, node.output), values, strict=False))
    return [named.get(name, values[0]) for name in node.output]  # nothing reads one that is left out
