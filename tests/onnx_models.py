"""Small ONNX models, written in a few lines each."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from autotune.networks.fusion import fuse
from autotune.networks.lowering import lower
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of


class Model:
    """`m.Relu(x)` adds a node. Arrays and numbers among its inputs become weights."""

    def __init__(self, opset=17, **inputs):
        self.opset, self.inputs, self.nodes, self.weights = opset, inputs, [], []
        self.rng = np.random.default_rng(0)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            names = [f"{op.lower()}{len(self.nodes)}_{position}" for position in range(outputs)]
            self.nodes.append(helper.make_node(op, list(map(self.name, inputs)), names, names[0], **attributes))
            return names if outputs > 1 else names[0]

        return add

    def name(self, given):
        if isinstance(given, str):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def conv(self, x, ci, co, kernel=1, stride=1, group=1, bias=True, **attributes):
        w = self.rng.normal(size=(co, ci // group, kernel, kernel)) / (kernel * (ci // group) ** 0.5)
        attributes = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": group} | attributes
        return self.Conv(x, w, *[self.rng.normal(size=co)] * bias, **attributes)

    def norm(self, x, channels):
        return self.BatchNormalization(x, *self.rng.uniform(0.5, 1.5, (4, channels)))

    def finish(self, *outputs):
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in self.inputs.items()]
        ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, ends, self.weights)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("elsewhere", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def parsed(opset, text, **constants):
    """From ONNX's own text form: a graph's signature and body, and any functions after it."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]> net {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def by_onnx_runtime(model, *inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})


def by_the_definitions(model, inputs, dtype=None):
    """Each task by its NumPy reference, which takes no compiling."""
    reading = read_model(model, dtype=dtype)
    reading.require_complete()
    fuse(reading.graph)
    steps = lower(reading.graph)
    assert len({*steps.outputs} - {*steps.inputs, *steps.constants}) == len(steps.outputs)
    return outputs_of(reading.graph, inputs)


def resnet(batch=2):
    m = Model(image=(batch, 3, 16, 16))
    x = m.Relu(m.norm(m.conv("image", 3, 8, 3, bias=False), 8))
    x = m.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(2):
        y = m.Relu(m.norm(m.conv(x, 8, 8, 3), 8))
        x = m.Relu(m.Add(m.norm(m.conv(y, 8, 8, 3), 8), x))
    return m.finish(
        m.Softmax(m.Gemm(m.Flatten(m.GlobalAveragePool(x)), m.rng.normal(size=(5, 8)), np.ones(5), transB=1))
    )


def segmenter():
    """MobileNetV3's block, then DeepLab's pooled branch and its resize to the input's own size."""
    m = Model(image=(1, 8, 12, 10))
    y = m.conv(m.Pad("image", [0, 0, 0, 0, 0, 0, 1, 1]), 8, 8, 3, stride=2, group=8, pads=[0] * 4)
    y = m.Mul(y, m.HardSigmoid(y, alpha=1 / 6))
    y = m.Mul(m.HardSigmoid(m.conv(m.ReduceMean(y, axes=[2, 3]), 8, 8)), y)
    sizes = m.Concat([1, 8], m.Slice(m.Shape(y), [2], [4]), axis=0)
    y = m.Concat(y, m.Resize(m.GlobalAveragePool(y), "", "", sizes, mode="linear"), axis=1)
    sizes = m.Concat([1, 3], m.Slice(m.Shape("image"), [2], [4]), axis=0)
    return m.finish(m.Resize(m.conv(y, 16, 3), "", "", sizes, mode="linear"))


def detector():
    """YOLOv5's upsampling and its head."""
    m = Model(image=(2, 4, 4, 6))
    y = m.conv("image", 4, 4, stride=2)
    y = m.Resize(
        m.Mul(y, m.Sigmoid(y)),
        "",
        [1.0, 1.0, 2.0, 2.0],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    y = m.Reshape(m.conv(m.Concat(y, "image", axis=1), 8, 14), [0, 2, 7, 4, -1])
    centre, size, scores = m.Split(m.Sigmoid(m.Transpose(y, perm=[0, 1, 3, 4, 2])), [2, 2, 3], axis=4, outputs=3)
    centre = m.Mul(m.Add(m.Mul(centre, 2.0), m.rng.normal(size=(1, 1, 4, 6, 2))), 8.0)
    return m.finish(m.Reshape(m.Concat(centre, m.Pow(size, 2.0), scores, axis=-1), [2, -1, 7]), y)


def attention():
    m = Model(tokens=(2, 5, 8))
    x = m.LayerNormalization("tokens", *m.rng.normal(size=(2, 8)))
    q, k, v = (m.Reshape(m.Add(m.MatMul(x, m.rng.normal(size=(8, 8)) / 3), np.ones(8)), [2, 5, 2, 4]) for _ in range(3))
    scores = m.MatMul(m.Transpose(q, perm=[0, 2, 1, 3]), m.Transpose(k, perm=[0, 2, 3, 1]))
    y = m.MatMul(m.Softmax(m.Div(scores, 2.0)), m.Transpose(v, perm=[0, 2, 1, 3]))
    y = m.MatMul(m.Reshape(m.Transpose(y, perm=[0, 2, 1, 3]), [2, 5, 8]), m.rng.normal(size=(8, 8)) / 3)
    y = m.Mul(m.Mul(y, m.Add(m.Erf(m.Div(y, 2**0.5)), 1.0)), 0.5)
    return m.finish(m.Gather(m.Add("tokens", y), 0, axis=1))


MODELS = [resnet, segmenter, detector, attention]
