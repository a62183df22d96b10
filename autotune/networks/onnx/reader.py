"""Reads an ONNX graph node by node. Shapes are all known, so whatever depends on them alone is a constant."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from autotune.language import tail
from autotune.language.contiguous import MAX_RANK
from autotune.language.keys import joined
from autotune.networks.graph import Graph, Value
from autotune.networks.onnx.call import Call, Unsupported, require
from autotune.networks.onnx.constants import array_of, computed
from autotune.networks.onnx.converters import CONVERTERS, convert
from autotune.networks.onnx.files import declared_shape, true_inputs
from autotune.spec.dtypes import FLOATS, numpy_dtype
from autotune.spec.errors import WorkloadError

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_MOST_NAMED = 5
_LARGEST_SHAPE_INPUT = 1024  # elements; inference reads no larger constant


class PassedOver(NamedTuple):
    what: str  # the operator, and what about it is unsupported
    node: str


class ModelReading:
    """The graph, with an opaque node wherever something was passed over."""

    def __init__(self, model: onnx.ModelProto, input_shapes: dict[str, tuple[int, ...]], dtype: str | None) -> None:
        self.model, self.graph, self.passed_over = model, Graph(), list[PassedOver]()
        self._dtype = None if dtype is None else tail.float_type(dtype.strip() if isinstance(dtype, str) else dtype)
        self._opsets = {
            each.domain.replace("ai.onnx", "", each.domain == "ai.onnx"): each.version for each in model.opset_import
        }
        self._declared = {each.name: each for each in (*model.graph.value_info, *model.graph.output)}
        self._shapeless: set[Value] = set()
        self._values = {each.name: Value.of(array_of(each)) for each in model.graph.initializer}
        for each in true_inputs(model):
            value = self._values[each.name] = Value(input_shapes[each.name], self._type_of(each.type))
            self.graph.inputs[each.name] = value
            self._shapeless.update([] if each.type.HasField("tensor_type") else [value])
        self.output_names = [each.name for each in model.graph.output]
        self._read_names = {name for node in model.graph.node for name in _names_read(node)} | {*self.output_names}
        for position, node in _needed_nodes(model.graph):
            self._read(node, repr(node.name) if node.name else f"number {position}")
        self.graph.outputs = [self._output(name) for name in self.output_names]

    def require_complete(self) -> None:
        known = [each for each in self.passed_over if not each.what.endswith("of unknown shape")] or self.passed_over
        if first := dict(reversed(known)):
            named = "; ".join(f"{what} (node {node})" for what, node in list(first.items())[::-1][:_MOST_NAMED])
            more = f"; and {len(first) - _MOST_NAMED} more kinds" if len(first) > _MOST_NAMED else ""
            raise WorkloadError(f"the model holds operators that are not supported: {named}{more}")
        if not self.graph.inputs:
            raise WorkloadError("the model has no input")
        for name, value in (*self.graph.inputs.items(), *zip(self.output_names, self.graph.outputs, strict=True)):
            if value.dtype not in FLOATS or 0 in value.shape:
                problem = "empty" if value.dtype in FLOATS else value.dtype
                raise WorkloadError(
                    f"{name} is {problem}, but a model's inputs and outputs must hold {', '.join(FLOATS)}"
                )

    def shape_options(self) -> list[str]:
        """What --shape has to say for this reading."""
        dynamic = (
            each.name
            for each in true_inputs(self.model)
            if declared_shape(each) != list(self.graph.inputs[each.name].shape)
        )
        return [f"{name}={joined(self.graph.inputs[name].shape)}" for name in dynamic]

    def _type_of(self, declared: onnx.TypeProto) -> str:
        element = declared.tensor_type.elem_type
        name = helper.tensor_dtype_to_np_dtype(element).name if element else "not a tensor"
        return self._dtype if self._dtype and name in (*FLOATS, "float64") else name

    def _value(self, name: str) -> Value:
        if name not in self._values:
            raise WorkloadError(f"the model is not valid: nothing computes {name!r} before it is read")
        return self._values[name]

    def _output(self, name: str) -> Value:
        value = self._value(name)
        return Value(value.shape, self._type_of(self._declared[name].type), value.data) if value.data else value

    def _read(self, node: onnx.NodeProto, label: str) -> None:
        inputs = [self._value(name) if name else None for name in node.input]
        first_new = len(self.graph.nodes)
        try:
            results = self._convert(node, inputs)
        except Unsupported as reason:
            del self.graph.nodes[first_new:]
            op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            self.passed_over.append(PassedOver(f"{op} {reason}".strip(), label))
            results = self._opaque(node, inputs)
        except (ValueError, IndexError, KeyError, TypeError, AttributeError, WorkloadError) as error:
            raise WorkloadError(f"the model's {node.op_type} node {label} is not valid here: {error}") from None
        for each in self.graph.nodes[first_new:]:
            each.label = f"{node.op_type} node {label}"
        self._values.update(zip(node.output, results, strict=False))

    def _convert(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Value]:
        given, is_standard = list(filter(None, inputs)), node.domain in ("", "ai.onnx")
        require(is_standard and not list(_subgraphs(node)) and not node.op_type.startswith(_RANDOM), "")
        require(not self._shapeless.intersection(given), "of unknown shape")
        if node.op_type in ("Shape", "Size") or all(each.data for each in given):
            return self._covering_all_read(node, computed(node, inputs, self._opsets))
        if node.op_type == "CastLike" and inputs[0].data:
            return [Value.of(inputs[0].array().astype(numpy_dtype(inputs[1].dtype)))]
        require(node.op_type in CONVERTERS, "")
        running = [each for each in given if not each.data]
        for each in running if node.op_type in ("Cast", "Pow") else running[:1]:
            require(each.dtype in FLOATS, f"on {each.dtype}")
        require(
            not any(0 in each.shape for each in running) or node.op_type in ("Concat", "CastLike"), "on an empty tensor"
        )
        call = Call(self.graph, node, inputs, self._opsets.get("", 1), self._dtype)
        results = self._covering_all_read(node, convert(call))
        ranks = [len(each.shape) for each in (*running, *results)]
        require(max(ranks) <= MAX_RANK, f"with more than {MAX_RANK} axes")
        return [_empty(each) if 0 in each.shape else each for each in results]

    def _covering_all_read(self, node: onnx.NodeProto, results: list[Value]) -> list[Value]:
        require(not self._read_names.intersection(filter(None, node.output[len(results) :])), "with further outputs")
        return results

    def _opaque(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Value]:
        """With shapes where the onnx package or the model knows them, so that the tasks after it are still found."""
        inferred, results = self._inferred(node, inputs), []
        read = [self._value(name) for name in _names_read(node) if name in self._values]
        for name in node.output:
            known = [helper.make_value_info(name, inferred[name])] if name in inferred else []
            known += [self._declared[name]] if name in self._declared else []
            static = [(each, shape) for each in known if _is_static(shape := declared_shape(each))]
            shape, dtype = (static[0][1] or [], self._type_of(static[0][0].type)) if static else ([], "unknown")
            results.append(self.graph.add("opaque", read, shape, dtype))
            self._shapeless.update([] if static else results[-1:])
        return results

    def _inferred(self, node: onnx.NodeProto, inputs: list[Any]) -> dict[str, onnx.TypeProto]:
        given = {name: each for name, each in zip(node.input, inputs, strict=True) if each}
        if self._shapeless.intersection(given.values()):
            return {}
        with suppress(Exception):  # it raises every kind
            types = {
                name: helper.make_tensor_type_proto(
                    helper.np_dtype_to_tensor_dtype(
                        numpy_dtype(self._dtype if self._dtype and each.dtype in FLOATS else each.dtype)
                    ),
                    each.shape,
                )
                for name, each in given.items()
            }
            small = {name: v for name, v in given.items() if v.data and np.prod(v.shape) <= _LARGEST_SHAPE_INPUT}
            data = {name: numpy_helper.from_array(each.array(), name) for name, each in small.items()}
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            return shape_inference.infer_node_outputs(schema, node, types, data)
        return {}


def _empty(value: Value) -> Value:
    """A tensor with no elements is known without running anything."""
    return Value.of(np.empty(value.shape, numpy_dtype(value.dtype)))


def _is_static(shape: list[int | str] | None) -> bool:
    return shape is not None and all(isinstance(length, int) for length in shape)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _names_read(node: onnx.NodeProto) -> list[str]:
    inner = (name for graph in _subgraphs(node) for each in graph.node for name in _names_read(each))
    return [name for name in (*node.input, *inner) if name]


def _needed_nodes(graph: onnx.GraphProto) -> list[tuple[int, onnx.NodeProto]]:
    needed, nodes = {each.name for each in graph.output}, []
    for position, node in reversed(list(enumerate(graph.node))):
        if needed.intersection(node.output):
            needed.update(_names_read(node))
            nodes.append((position, node))
    return nodes[::-1]
