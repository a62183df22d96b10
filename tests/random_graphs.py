"""Random ONNX graphs of what the passes fuse. Any value may have several readers, or be an output too."""

import math
import random

import numpy as np
import onnxruntime
from onnx_models import Model, by_the_definitions

import autotune
from autotune.networks.fusion import fuse
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of

TOLERANCE = 3e-4  # of an output's largest value, or of one; errors add up over a dozen layers


class _Builder:
    """A step takes a value and its shape, and gives None where it does not apply. The first axis stays the batch."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        batch, lengths = rng.choice((1, 2, 3)), (1, 2, 3, 4, 6)
        shapes = (batch, rng.choice((3, 4, 8)), *rng.choices((4, 5, 6), k=2)), (batch, rng.choice(lengths), 8)
        self.m = Model(18, x=rng.choice(shapes))
        self.values = [("x", self.m.inputs["x"])]

    def weights(self, *shape):
        return self.m.rng.normal(size=shape) / math.sqrt(shape[0] if len(shape) == 2 else 1)

    def kept(self, x, shape):
        """Part of a pattern, which later steps may read as well."""
        self.values += [(x, tuple(shape))] * (self.rng.random() < 0.25)
        return x

    def activation(self, x, shape):
        m = self.m
        spellings = (
            *(m.Relu, m.Sigmoid, m.Tanh, m.HardSwish, m.Neg, m.Abs, m.Softplus),
            lambda x: m.Clip(x, 0.0, self.rng.choice((6.0, 1.0))),
            lambda x: m.LeakyRelu(x, alpha=0.1),
            lambda x: m.Mul(x, self.kept(m.Sigmoid(x), shape)),
            lambda x: m.Mul(m.Mul(x, m.Add(self.kept(m.Erf(m.Div(x, 2**0.5)), shape), 1.0)), 0.5),
        )
        return self.rng.choice(spellings)(x), shape

    def constant_term(self, x, shape):
        own = [n if axis and self.rng.random() < 0.4 else 1 for axis, n in enumerate(shape)]
        term, op = self.m.rng.uniform(0.5, 1.5, own), self.rng.choice(("Add", "Sub", "Mul", "Div"))
        return getattr(self.m, op)(*(x, term)[:: 1 if op == "Div" else self.rng.choice((1, -1))]), shape

    def combined(self, x, shape):
        def fits(own):
            return len(own) == len(shape) and all(a in (b, 1) for a, b in zip(own, shape, strict=True))

        other = self.rng.choice([name for name, own in self.values if fits(own)])
        return getattr(self.m, self.rng.choice(("Add", "Add", "Mul", "Sub", "Max")))(
            *self.rng.sample((x, other), 2)
        ), shape

    def linear(self, x, shape, n=None):
        n = n or self.rng.choice((8, 8, 16, 5, shape[-1]))
        y = self.m.MatMul(x, self.weights(shape[-1], n))
        return self.m.Add(y, self.weights(n)) if self.rng.random() < 0.5 else y, (*shape[:-1], n)

    def gate(self, x, shape):
        (gate, own), (up, _) = self.linear(x, shape, 8), self.linear(x, shape, 8)
        return self.m.Mul(*self.rng.sample((self.activation(self.kept(gate, own), own)[0], self.kept(up, own)), 2)), own

    def norm(self, x, shape):
        m = self.m
        if shape[-1] < 4:  # nearly equal values would magnify rounding
            return None
        if self.rng.random() < 0.4:
            return m.LayerNormalization(x, self.weights(shape[-1]), self.weights(shape[-1]), epsilon=1e-2), shape
        root = self.kept(m.Sqrt(m.Add(m.ReduceMean(m.Pow(x, 2.0), [-1]), 1e-2)), (*shape[:-1], 1))
        return m.Mul(self.kept(m.Div(x, root), shape), self.weights(shape[-1])), shape

    def attention(self, x, shape):
        if len(shape) != 3:
            return None
        m, (batch, length, _), heads = self.m, shape, self.rng.choice((1, 2))
        projected = (self.kept(*self.linear(x, shape, 8)) for _ in range(3))
        q, k, v = (m.Transpose(m.Reshape(each, [0, 0, heads, -1]), perm=[0, 2, 1, 3]) for each in projected)
        if self.rng.random() < 0.4:
            angles = np.tile(self.weights(length, 4 // heads), 2)
            halves = (m.Split(each, axis=-1, num_outputs=2, outputs=2) for each in (q, k))
            turned = [m.Mul(m.Concat(m.Neg(high), low, axis=-1), np.sin(angles)) for low, high in halves]
            q, k = (m.Add(m.Mul(each, np.cos(angles)), own) for each, own in zip((q, k), turned, strict=True))
        scores = m.Mul(m.MatMul(q, m.Transpose(k, perm=[0, 1, 3, 2])), 0.25)
        masks = np.triu(np.full((length, length), -np.inf), 1), self.weights(length)
        scores = m.Add(scores, self.rng.choice(masks)) if self.rng.random() < 0.6 else scores
        y = m.MatMul(self.kept(m.Softmax(scores), (batch, heads, length, length)), v)
        return m.Reshape(m.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]), (batch, length, 8)

    def convolution(self, x, shape):
        if len(shape) != 4:
            return None
        kernel, stride, co = self.rng.choice((1, 3)), self.rng.choice((1, 1, 2)), self.rng.choice((shape[1], 4, 8))
        group = co if co == shape[1] and self.rng.random() < 0.4 else 1
        y = self.m.conv(x, shape[1], co, kernel, stride, group, self.rng.random() < 0.5)
        own = (shape[0], co, *(-(-side // stride) for side in shape[2:]))
        return self.m.norm(self.kept(y, own), co) if self.rng.random() < 0.4 else y, own

    def pool(self, x, shape):
        op = getattr(self.m, self.rng.choice(("MaxPool", "AveragePool")))
        return (op(x, kernel_shape=[3, 3], pads=[1] * 4), shape) if len(shape) == 4 else None

    def padded(self, x, shape):
        sides = [[0, *(self.rng.choice((0, 0, 1)) for _ in shape[1:])] for _ in range(2)]
        own = tuple(map(sum, zip(shape, *sides, strict=True)))
        return self.m.Pad(x, sides[0] + sides[1], self.rng.choice((0.0, 0.0, 1.0))), own

    def transposed(self, x, shape):
        order = [0, *self.rng.sample(range(1, len(shape)), len(shape) - 1)]
        return self.m.Transpose(x, perm=order), tuple(shape[axis] for axis in order)

    def reshaped(self, x, shape):
        rest, size = [], math.prod(shape[1:])
        for _ in range(self.rng.choice((0, 1, 1, 2))):
            rest.append(self.rng.choice([n for n in range(1, size + 1) if size % n == 0]))
            size //= rest[-1]
        return self.m.Reshape(x, [0, *rest, size]), (shape[0], *rest, size)

    def sliced(self, x, shape):
        axis, step = self.rng.randrange(1, len(shape)), self.rng.choice((1, 1, 2, -1))
        start = self.rng.randrange(shape[axis])
        length = len(range(shape[axis])[start::step])
        return self.m.Slice(x, [start], [step * 10**6], [axis], [step]), (*shape[:axis], length, *shape[axis + 1 :])

    def joined(self, x, shape):
        axis = self.rng.randrange(1, len(shape))
        before, after = shape[:axis], shape[axis + 1 :]
        others = [
            (y, own) for y, own in self.values if len(own) > axis and (own[:axis], own[axis + 1 :]) == (before, after)
        ]
        y, own = self.rng.choice(others)
        return self.m.Concat(x, y, axis=axis), (*before, shape[axis] + own[axis], *after)

    def reduced(self, x, shape):
        axis, op = self.rng.randrange(1, len(shape)), self.rng.choice(("ReduceMean", "ReduceMax", "Softmax"))
        if op == "Softmax":
            return self.m.Softmax(x, axis=axis), shape
        return getattr(self.m, op)(x, [axis]), (*shape[:axis], 1, *shape[axis + 1 :])

    def model(self):
        steps = [self.activation, self.combined, self.linear, self.convolution, self.constant_term] * 2
        steps += [self.gate, self.norm, self.attention, self.pool, self.padded, self.transposed, self.reshaped]
        steps += [self.sliced, self.joined, self.reduced]
        count = self.rng.randrange(3, 14)
        while len(self.values) <= count:
            x, shape = self.values[-1] if self.rng.random() < 0.7 else self.rng.choice(self.values)
            if math.prod(shape) <= 4096 and (made := self.rng.choice(steps)(x, shape)):
                self.values.append(made)
        read = {name for node in self.m.nodes for name in node.input}
        return self.m.finish(*(x for x, _ in self.values[1:] if x not in read or self.rng.random() < 0.1))


class _Everything:
    def __contains__(self, match):
        return True


def _apart(model, x):
    """With no pattern, join or residual."""
    fuse(graph := read_model(model).graph, residuals=False, apart=_Everything())
    return outputs_of(graph, [x])


def check(seed, target=None):
    """Unfused and fused definitions against ONNX Runtime, and with a `target` the kernels too, half with any batch."""
    builder = _Builder(seed)
    model, shape = builder.model(), builder.m.inputs["x"]
    x, options = np.random.default_rng(seed).standard_normal(shape, np.float32), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})
    results = {"unfused": _apart(model, x), "fused": by_the_definitions(model, [x])}
    if target and seed % 2:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    if target:
        results["kernels"] = autotune.load_model(model, target, {"x": ("1..4", *shape[1:]) if seed % 2 else shape})(x)
    for name, outputs in results.items():
        for got, want in zip(outputs, wanted, strict=True):
            assert got.shape == want.shape, f"seed {seed}, {name}"
            np.testing.assert_allclose(
                got, want, 0, TOLERANCE * max(1, abs(want).max()), err_msg=f"seed {seed}, {name}"
            )
