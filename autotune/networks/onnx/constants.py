"""Computes a node that depends only on constants and shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from autotune.networks.graph import Graph, Value
from autotune.networks.onnx.call import Call, Unsupported, require
from autotune.networks.onnx.converters import convert
from autotune.networks.reference import outputs_of
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError

# For these the onnx package's evaluator departs from the standard, in older opsets or at the edges of a window.
_MISEVALUATED = ("AveragePool", "BatchNormalization", "LogSoftmax", "MaxPool", "Resize", "Softmax", "Upsample")


def array_of(tensor: onnx.TensorProto) -> Any:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise WorkloadError(f"the weight {tensor.name} is in an external file: load the model by its path")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise WorkloadError(f"the weight {tensor.name} is damaged: {error}") from None


def computed(node: onnx.NodeProto, inputs: list[Any], opsets: Mapping[str, int]) -> list[Value]:
    op, opset = node.op_type, opsets.get("", 1)
    if op == "Identity":
        return inputs
    if op == "Constant" and node.attribute[0].name == "value":
        return [Value.of(array_of(node.attribute[0].t))]
    if op == "Slice":  # the evaluator does not clamp the start of a backward one
        return [Value.of(each.array()) for each in convert(Call(Graph(), node, inputs, opset, None))]
    if op in _MISEVALUATED:
        return _by_the_definitions(node, inputs, opset)
    require(op != "Hardmax" or opset >= 13, "before opset 13")  # the evaluator knows only its later meaning
    return _by_the_evaluator(node, inputs, opsets)


def _by_the_definitions(node: onnx.NodeProto, inputs: list[Any], opset: int) -> list[Value]:
    """As a model of one node, whose input is the first constant."""
    given, x = inputs[0], Value(inputs[0].shape, "float32")
    require(given.dtype in FLOATS, f"on {given.dtype}")
    require(0 not in given.shape, "on an empty tensor")
    graph = Graph(inputs={"x": x})
    graph.outputs = convert(Call(graph, node, [x, *inputs[1:]], opset, None))
    array = given.array()
    return [Value.of(each.astype(array.dtype)) for each in outputs_of(graph, [array.astype(np.float32)])]


def _by_the_evaluator(node: onnx.NodeProto, inputs: list[Any], opsets: Mapping[str, int]) -> list[Value]:
    from onnx.reference import ReferenceEvaluator

    feeds = {
        name: each.array() if each.data else np.broadcast_to(False, each.shape)
        for name, each in zip(node.input, inputs, strict=True)
        if each
    }
    ends = [[helper.make_empty_tensor_value_info(name) for name in names if name] for names in (feeds, node.output)]
    try:
        evaluator = ReferenceEvaluator(helper.make_graph([node], "constant", *ends), dict(opsets))
        with np.errstate(all="ignore"):
            results = evaluator.run(None, feeds)
    except Exception as error:  # it raises every kind
        raise Unsupported(f"on these constants ({type(error).__name__})") from None
    require(all(isinstance(each, np.ndarray | np.generic) for each in results), "")
    return [Value.of(np.asarray(each)) for each in results]
