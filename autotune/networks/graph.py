"""A model as both front ends see it. Shapes are the model's own, with channels first; layouts come later.
A length that varies between calls is a `Size`.

| op | inputs | settings |
|---|---|---|
| conv2d, dense, batch_matmul | x, w, bias, residual | the workload's window keys. Its `formula` is the epilogue |
| conv2d_transpose | likewise, and w has its output channels first too | likewise |
| conv2d or dense, on codes | also the rest of `PRODUCT_INPUTS`, or None for each that it lacks | also `group` |
| dense, after `joining` | also any of `NORM_INPUTS` and `ROTARY_INPUTS` | their keys, and a gate's |
| cache | the result of a dense layer with `rotary`, and the old cache that its kernel writes to | |
| conv2d, with live weights | also `BATCH_NORM_INPUTS` | also `batch_norm` and `eps` |
| moments | the result of a dense layer with a norm, whose kernel also writes these | |
| mlp | x, both weights, both biases, residual | the first's formula `inner`, and `is_pointwise` for convolutions |
| joined_convolution | its workload's, or None for each that it lacks | the `workload`'s name and its `keys` |
| quantize, dequantize | x, scale, zero or None | `block`. Both are made by `definitions.quantization` |
| quantize_rows | x, and its norm's weight and bias or None | any `norm` and `eps`, as the workload has them |
| row_scales | the codes of a quantize_rows, whose kernel also writes these | |
| elementwise | its operands, which broadcast | for batch norm's factor, the result's `deviation` by channel |
| view | x | rearrange: a function of `views`, which only moves elements |
| pool, reduce, resize, pad, concat | as `lowering` reads them | |
| attention | q, k, v, and any mask, all with four axes | `causal` and `scale`, as the workload has them |
| compute | whatever it reads | `element`, which gives an expression of tensors and indices |
| task | its arrays | a user's `call`, which a node for each output shares, and that output's `number` |
| opaque | whatever it reads | |

A front end writes a quantized layer as a float product between conversions, which `fusion` then takes into it. In such
a product the values' types say which are codes. The weight has an element for each code, also of four bits, and its
`scales` and `zeros` are [n, groups]. `x_scale` and `x_zero` have one element, or the shape of x with a last axis of
one. A product of int32, whose factors are `dequantize`d with no scale, is exact. With a `qdq`, the settings
have the epilogue's keys too, since a formula cannot say where it rounds.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from autotune.language.elementwise import A, B, op_on, values_of
from autotune.language.expr import Access, Expr, Tensor, tensor
from autotune.language.reference import Array
from autotune.networks.lengths import broadcast_shapes
from autotune.networks.views import Rearrange, View, shape_after
from autotune.operators.batch_norm import BATCH_NORM_INPUTS
from autotune.operators.projection import NORM_INPUTS
from autotune.operators.quantization import QDQ, SCALING
from autotune.operators.rotary import ROTARY_INPUTS

FACTORS = ("mul", "div")  # the folds that scale a product. The others shift it
JOINED_INPUTS = (*NORM_INPUTS, *ROTARY_INPUTS, *BATCH_NORM_INPUTS)
PRODUCT_INPUTS = ("x", "w", "bias", "residual", "scales", "zeros", *SCALING, *QDQ, *JOINED_INPUTS)


@dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]
    dtype: str
    data: Callable[[], Array] | None = None  # of a constant. A function, since PyTorch's weights can be replaced
    number: float | None = None  # of a constant with one element that can never change, which kernels take as a literal
    is_wide: bool = False  # kept in float32, since its own type would lose it
    formulas: Array | None = None  # of one that the host computes from sizes: an object for each element
    decoding: "Node | None" = None  # of a constant that stands for codes: its `dequantize`, which is in no graph
    seen_as: tuple[tuple[Any, ...], str] | None = None  # of an input or an output that is held as bytes

    @property
    def port(self) -> tuple[tuple[Any, ...], str]:
        """The shape and the type that a caller sees."""
        return self.seen_as or (self.shape, self.dtype)

    @property
    def stored_as(self) -> str:
        return "float32" if self.is_wide else self.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @staticmethod
    def of(array: Array) -> "Value":
        is_number = array.size == 1 and array.dtype.kind not in "OSUc" and array.item() == array.item()
        return Value(array.shape, array.dtype.name, lambda: array, float(array.item()) if is_number else None)

    def array(self) -> Array:
        assert self.data is not None
        return self.data()


@dataclass(frozen=True)
class Readable:
    """A value as a tensor of the language, indexed in the model's order whichever order it is stored in."""

    tensor: Tensor
    order: tuple[int, ...]

    @staticmethod
    def in_order(value: Value) -> "Readable":
        """For passes that look at a `compute` node's element."""
        dtype = "float32" if value.stored_as == "float64" else value.stored_as
        return Readable(tensor("x", value.shape or (1,), dtype), tuple(range(len(value.shape))))

    def __getitem__(self, indices: Any) -> Access:
        indices = indices if isinstance(indices, tuple) else (indices,)
        assert len(indices) == len(self.order)
        return self.tensor[tuple(indices[axis] for axis in self.order)]


@dataclass(eq=False)
class Node:
    op: str
    inputs: list[Any]  # values, and None for a product's absent bias or residual
    output: Value
    settings: dict[str, Any]
    formula: Expr = A
    label: str = ""  # for messages
    folds: list[tuple[str, Value]] = field(default_factory=list)  # of a product: each op and constant that it took in

    @property
    def binary_op(self) -> str | None:
        """Of an element-wise node that is one op on its two inputs."""
        return op_on(self.formula, A, B) if self.op == "elementwise" else None

    def given(self, name: str) -> Any:
        """A product's input of that name, or None."""
        return dict(zip(PRODUCT_INPUTS, self.inputs, strict=False)).get(name)

    def give(self, name: str, value: Value | None) -> None:
        self.inputs += [None] * (len(PRODUCT_INPUTS) - len(self.inputs))
        self.inputs[PRODUCT_INPUTS.index(name)] = value


@dataclass
class Graph:
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # each after those that it reads
    knows_constants: bool = False  # whether passes may read the constants' elements, which then never change

    def add(
        self, op: str, inputs: Sequence[Any], shape: Sequence[Any], dtype: str = "", formula: Expr = A, **settings: Any
    ) -> Value:
        dtype = dtype or next((value for value in inputs if value and not value.data), inputs[0]).dtype
        self.nodes.append(Node(op, list(inputs), Value(tuple(shape), dtype), settings, formula))
        return self.nodes[-1].output

    def elementwise(self, formula: Expr, *operands: Value, dtype: str = "", **settings: Any) -> Value:
        """Constants are folded in float64, so that a folded weight is rounded only once."""
        shape = broadcast_shapes(*(each.shape for each in operands))
        if all(each.data for each in operands):
            array = values_of(formula, [each.array() for each in operands])
            return Value(shape, "float64", lambda: array)
        return self.add("elementwise", operands, shape, dtype, formula, **settings)

    def compute(self, inputs: Sequence[Value], shape: Sequence[int], dtype: str, element: Callable[..., Expr]) -> Value:
        """Any definition of one tensor. `element` takes a `Readable` for each input, and then the result's indices."""
        return self.add("compute", inputs, shape, dtype, element=element)

    def view(self, x: Value, rearrange: Rearrange) -> Value:
        if x.data:
            result = Value(rearrange(np.broadcast_to(False, x.shape)).shape, x.dtype, lambda: rearrange(x.array()))
            if x.decoding:
                result.decoding = self._decoding_of(result, x.decoding, rearrange)
            return result
        return self.add("view", [x], shape_after(x.shape, rearrange), rearrange=rearrange)

    def _decoding_of(self, view: Value, decoding: Node, rearrange: Rearrange) -> Node | None:
        """None unless the axes that the scales and zero points run along stay whole."""
        (codes, *others), inputs = decoding.inputs, list[Value | None]()
        for numbers in others:
            if numbers and numbers.size > 1:
                places = {a: _place_of(a, codes.shape, rearrange) for a, n in enumerate(numbers.shape) if n > 1}
                if -1 in places.values():
                    return None
                lengths = {place: numbers.shape[axis] for axis, place in places.items()}
                order = sorted(range(len(numbers.shape)), key=lambda axis: places.get(axis, -1))
                shape = [lengths.get(axis, 1) for axis in range(len(view.shape))]
                numbers = self.view(numbers, partial(_moved, order, shape))
            inputs.append(numbers)
        return Node(decoding.op, [self.view(codes, rearrange), *inputs], view, decoding.settings)

    def in_device_memory(self, constant: Value, dtype: str) -> Value:
        """As a value that is not folded any further, so that views of it may depend on sizes."""
        return self.add("view", [constant], constant.shape, dtype, rearrange=lambda whole: whole)

    def readers(self) -> defaultdict[Value, set[Node]]:
        readers = defaultdict[Value, set[Node]](set)
        for node in self.nodes:
            for value in filter(None, node.inputs):
                readers[value].add(node)
        return readers

    def drop_unused(self) -> None:
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def _place_of(axis: int, shape: tuple[int, ...], rearrange: Rearrange) -> int:
    """Where an axis is afterwards, or -1 if it does not stay whole."""
    view = View(0, "", shape, tuple(int(own == axis) for own in range(len(shape)))).rearranged(rearrange)
    if not view or view.offset or [stride for stride in view.strides if stride] != [1]:
        return -1
    return view.strides.index(1) if view.shape[view.strides.index(1)] == shape[axis] else -1


def _moved(order: Sequence[int], shape: Sequence[int], array: Array) -> Array:
    return array.transpose(order).reshape(shape)
