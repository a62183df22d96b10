"""What early opsets mean otherwise, for nodes that run and for those that are folded alike."""

from typing import Any

import onnx

from autotune.networks.onnx.call import Call, name_of, require
from autotune.networks.onnx.functions import Placed


def without_widening(placed: list[Placed]) -> list[Placed]:
    """IsInf took no 16-bit floats before opset 20, so exporters cast to float64 first, which changes no answer."""
    casts = (node for node, _ in placed if name_of(node) == "Cast")
    sources = {
        name: source
        for node in casts
        if any(each.name == "to" and each.i == onnx.TensorProto.DOUBLE for each in node.attribute)
        for name, source in zip(node.output, node.input, strict=False)
    }

    def rewired(node: onnx.NodeProto) -> onnx.NodeProto:
        if name_of(node) == "IsInf" and sources.keys() & node.input:
            node = onnx.NodeProto.FromString(node.SerializeToString())
            node.input[0] = sources[node.input[0]]
        return node

    return [Placed(rewired(node), opsets) for node, opsets in placed]


def aligned_inputs(call: Call) -> list[Any]:
    """Before opset 7 the second operand may start at an axis of the first, where NumPy aligns their ends."""
    other = call.input(1)
    if call.opset >= 7 or not other or all(length == 1 for length in other.shape):
        return call.inputs
    if call.op == "PRelu" and other.shape == call.x.shape[1:2]:
        axis = 1
    elif call.setting("broadcast") and call.setting("axis") is not None:
        [axis] = call.axes(call.setting("axis"))
    else:
        return call.inputs
    return [call.x, call.reshaped(other, other.shape + (1,) * (len(call.x.shape) - axis - len(other.shape)))]


def require_inference(call: Call) -> None:
    if call.op not in ("BatchNormalization", "Dropout"):
        return
    if call.opset < 7:
        is_training = not call.setting("is_test")
    elif call.op == "Dropout":
        is_training = call.setting("training_mode", False, 2)
    else:  # before opset 14, asking for the statistics says so
        is_training = call.setting("training_mode") or any(call.outputs[1:])
    require(not is_training, "in training mode")
