"""Reads an ONNX graph node by node. Whatever depends on shapes alone is a constant, or a formula of sizes."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from autotune.networks.graph import Graph, Value
from autotune.networks.lengths import extremes
from autotune.networks.onnx.angles import widen_angles
from autotune.networks.onnx.call import Call, Unsupported, name_of, require
from autotune.networks.onnx.constants import computed, rounded
from autotune.networks.onnx.converters import CONVERTERS, ON_ANY_TYPE, convert
from autotune.networks.onnx.files import declared_shape, true_inputs, weights_of
from autotune.networks.onnx.formulas import as_tensor, evaluated
from autotune.networks.onnx.functions import Opsets, Placed, expansion, function_schema, inlined, subgraphs
from autotune.networks.onnx.narrow import NARROW, Narrow, as_bytes, from_bytes
from autotune.networks.onnx.opsets import aligned_inputs, require_inference, without_widening
from autotune.networks.onnx.order import names_read, needed_nodes
from autotune.networks.onnx.quantized import CONVERSIONS
from autotune.networks.onnx.quantized_layers import TABLE_READ
from autotune.networks.onnx.tensors import array_of, check_size
from autotune.networks.onnx.user_nodes import check_declared, converted
from autotune.networks.onnx.user_operators import user_converter
from autotune.operators.keys import MAX_RANK, joined
from autotune.spec.dtypes import DTYPES, ELEMENT_TYPES, FLOATS, float_type, numpy_dtype
from autotune.spec.errors import WorkloadError
from autotune.spec.sizes import variables, varies

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# The first of their inputs that is a shape, a position or a scale, as all after it are.
_FIRST_SETTING = {"Range": 0} | dict.fromkeys(
    ("Expand", "Gather", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze", "Upsample"), 1
)
_IN_FLOAT32 = '. To run its float64 parts in float32, give dtype="float32" or --dtype float32'
_LARGEST_SHAPE_INPUT = 1024  # elements; inference reads no larger constant


class ModelReading:
    """The graph, with an opaque node wherever something was passed over."""

    def __init__(
        self,
        model: onnx.ModelProto,
        input_shapes: dict[str, tuple[int, ...]],
        dtype: str | None,
        stored: dict[str, Value],
    ) -> None:
        """`stored` has the weights that were left in their files."""
        self.model, self.graph = model, Graph(knows_constants=True)
        self.passed_over: dict[str, list[str]] = {}  # the nodes, by their operator and what about it is unsupported
        self._dtype = None if dtype is None else float_type(dtype.strip() if isinstance(dtype, str) else dtype)
        self._declared = {each.name: each for each in (*model.graph.value_info, *model.graph.output)}
        self._expansions = itertools.count()
        self._shapeless: set[Value] = set()
        self._values = {name: stored.get(name) or Value.of(array_of(each)) for name, each in weights_of(model).items()}
        for each in true_inputs(model):
            value = self._values[each.name] = Value(input_shapes[each.name], self._type_of(each.type))
            self.graph.inputs[each.name] = value
            if value.dtype in NARROW:
                self.graph.inputs[each.name], self._values[each.name] = from_bytes(self.graph, value)
            self._shapeless.update([] if each.type.HasField("tensor_type") else [value])
        self.output_names = [each.name for each in model.graph.output]
        nodes = without_widening(inlined(model))
        self._read_names = {name for node, _ in nodes for name in names_read(node)} | {*self.output_names}
        for position, (node, opsets) in needed_nodes(nodes, self.output_names, self._values):
            self._read(node, opsets, repr(node.name) if node.name else f"number {position}")
        self.graph.outputs = [self._output(name) for name in self.output_names]
        widen_angles(self.graph)

    def require_complete(self) -> None:
        if kinds := [what for what in self.passed_over if not what.endswith("of unknown shape")] or [*self.passed_over]:
            named = "; ".join(f"{what} (node {self.passed_over[what][0]})" for what in kinds)
            hint = _IN_FLOAT32 * any(what.endswith(" float64") for what in kinds)
            raise WorkloadError(f"the model holds operators that are not supported: {named}{hint}")
        if all(0 in value.shape for value in self.graph.inputs.values()):
            raise WorkloadError("the model has no input" + " that is not empty" * bool(self.graph.inputs))
        outputs = list(zip(self.output_names, self.graph.outputs, strict=True))
        for name, value in (*self.graph.inputs.items(), *outputs):
            if value.dtype not in ELEMENT_TYPES:
                types = ", ".join(ELEMENT_TYPES) + _IN_FLOAT32 * (value.dtype == "float64")
                raise WorkloadError(f"{name} is {value.dtype}, but a model's inputs and outputs must hold {types}")
        if empty := [name for name, value in outputs if 0 in value.shape]:
            raise WorkloadError(f"the model's output {empty[0]} is empty")

    def shape_options(self, given: Mapping[str, Sequence[int | str]]) -> list[str]:
        """What --shape has to say for this reading, which had those shapes."""
        options = []
        for each in true_inputs(self.model):
            shape, own = self.graph.inputs[each.name].port[0], given.get(each.name, given.get("", ()))
            if any("+" in str(length) for length in own):
                options.append(f"{each.name}={','.join(map(str, own))}")
            elif declared_shape(each) != list(shape) and (own or "+" not in str(declared_shape(each))):
                options.append(f"{each.name}={joined(shape)}")
        return options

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
        if isinstance(value, Narrow):
            return as_bytes(self.graph, value)
        if value.formulas is not None and value.dtype in ELEMENT_TYPES:
            return as_tensor(self.graph, value, self._dtype)
        return Value(value.shape, self._type_of(self._declared[name].type), value.data) if value.data else value

    def _inputs(self, node: onnx.NodeProto) -> list[Any]:
        return [self._value(name) if name else None for name in node.input]

    def _read(self, node: onnx.NodeProto, opsets: Opsets, label: str) -> None:
        inputs = self._inputs(node)
        first_new = len(self.graph.nodes)
        try:
            if node.op_type == "If" and not node.domain and inputs[0].data:
                return self._read_branch(node, opsets, label)
            results = self._results(node, opsets, inputs)
        except Unsupported as reason:
            del self.graph.nodes[first_new:]
            self.passed_over.setdefault(f"{name_of(node)} {reason}".strip(), []).append(label)
            results = self._opaque(node, opsets, inputs)
        except MemoryError:
            raise WorkloadError(f"the model's {node.op_type} node {label} takes more memory than there is") from None
        except (ValueError, IndexError, KeyError, TypeError, AttributeError, WorkloadError) as error:
            problem = f"the model's {node.op_type} node {label} is not valid here: {error}"
            raise WorkloadError(problem + _described_ranges(inputs)) from None
        for each in self.graph.nodes[first_new:]:
            each.label = f"{node.op_type} node {label}"
        self._values.update(zip(node.output, results, strict=False))

    def _branch(self, node: onnx.NodeProto, opsets: Opsets) -> list[Placed]:
        """The nodes that an If on a constant comes to."""
        taken = "then_branch" if self._value(node.input[0]).array().item() else "else_branch"
        branch = helper.get_node_attr_value(node, taken)
        self._values |= {each.name: Value.of(array_of(each)) for each in branch.initializer}
        ends = zip(branch.output, node.output, strict=True)
        copies = [helper.make_node("Identity", [own.name], [name]) for own, name in ends]
        return [Placed(each, opsets) for each in (*branch.node, *copies)]

    def _needed_for(self, node: onnx.NodeProto, body: list[Placed]) -> list[Placed]:
        """The part of a node's body that its outputs need, as far as those are read."""
        outputs = [name for name in node.output if name in self._read_names]
        needed = [each for _, each in needed_nodes(body, outputs, self._values)]
        self._read_names.update(name for each, _ in needed for name in names_read(each))
        return needed

    def _read_branch(self, node: onnx.NodeProto, opsets: Opsets, label: str) -> None:
        for each, own in self._needed_for(node, self._branch(node, opsets)):
            self._read(each, own, repr(each.name) if each.name else label)

    def _results(self, node: onnx.NodeProto, opsets: Opsets, inputs: list[Any]) -> list[Any]:
        """By its converter or, where there is none that takes it, by the function that defines it."""
        first_new = len(self.graph.nodes)
        if results := self._by_user(node, opsets, inputs):
            return results
        if node.op_type == "If" and not node.domain:
            require(inputs[0].data, "on a condition that is not known at load time")
            return self._through(node, self._branch(node, opsets))
        try:
            return self._convert(node, opsets, inputs)
        except Unsupported as reason:
            del self.graph.nodes[first_new:]
            if self._shapeless.intersection(inputs) or node.op_type.startswith(_RANDOM):
                raise
            types = [_type_proto(each, self._dtype) if each else onnx.TypeProto() for each in inputs]
            if not (body := expansion(node, opsets, types, f"\0{node.op_type}{next(self._expansions)}/")):
                raise
            try:
                return self._through(node, body)
            except Unsupported as inner:
                raise (reason if node.op_type in CONVERTERS else inner) from None

    def _by_user(self, node: onnx.NodeProto, opsets: Opsets, inputs: list[Any]) -> list[Value] | None:
        if not (converter := user_converter(node.op_type, node.domain)):
            return None
        require(not self._shapeless.intersection(inputs), "of unknown shape")
        results = converted(Call(self.graph, node, inputs, opsets.get("", 1), self._dtype), node, converter)
        for name, result in zip(node.output, results or (), strict=False):
            if info := self._declared.get(name):
                check_declared(result, name, declared_shape(info), self._type_of(info.type))
        return results

    def _through(self, node: onnx.NodeProto, body: list[Placed]) -> list[Any]:
        for each, opsets in self._needed_for(node, body):
            try:
                self._values.update(zip(each.output, self._results(each, opsets, self._inputs(each)), strict=False))
            except Unsupported as reason:
                raise Unsupported(f"that needs {each.op_type} {reason}".strip()) from None
        return [self._values.get(name) for name in node.output]

    def _convert(self, node: onnx.NodeProto, opsets: Opsets, inputs: list[Any]) -> list[Value]:
        given, is_standard = list(filter(None, inputs)), node.domain in ("", "ai.onnx")
        require(is_standard or name_of(node) in CONVERTERS, "")
        require(not list(subgraphs(node)) and not node.op_type.startswith(_RANDOM), "")
        require(not self._shapeless.intersection(given), "of unknown shape" * _can_run(node, opsets))
        call = Call(self.graph, node, inputs, opsets.get("", 1), self._dtype)
        require_inference(call)
        inputs = call.inputs = aligned_inputs(call)
        if results := evaluated(call, lambda own: computed(node, own, opsets)):
            return self._covering_all_read(node, results)
        is_folded = is_standard or call.op in (*CONVERSIONS, TABLE_READ)  # the evaluator has no other domain
        if node.op_type in ("Shape", "Size") or (is_folded and all(each.data for each in given)):
            _check_result_sizes(node, opsets, inputs)
            return self._covering_all_read(node, computed(node, inputs, opsets))
        if node.op_type == "CastLike" and inputs[0].data:
            require(inputs[1].dtype in DTYPES, f"to {inputs[1].dtype}")
            return [rounded(inputs[0].array(), inputs[1].dtype)]
        is_of_sizes = all(each.data or each.formulas is not None for each in given)
        require(call.op in CONVERTERS, "on sizes that vary" if is_of_sizes else "")
        call.inputs = self._tensors(call)
        running = [each for each in call.inputs if each and not each.data and each.formulas is None]
        for each in running[:1] if node.op_type == "CastLike" else running:
            is_held = isinstance(each, Narrow) and call.op in CONVERSIONS
            require(is_held or each.dtype in ELEMENT_TYPES, f"on {each.dtype}")
        if call.op not in ON_ANY_TYPE:
            for each in running[:1]:
                require(each.dtype in FLOATS, f"on {each.dtype}")
        if any(0 in each.shape for each in running[: 1 if call.op == "CastLike" else None]) and call.op != "Concat":
            return self._empty_results(node, opsets, inputs)
        results = self._covering_all_read(node, convert(call))
        for each in results:
            require(each.data or isinstance(each, Narrow) or each.dtype in ELEMENT_TYPES, f"on {each.dtype}")
        ranks = [len(each.shape) for each in (*running, *results)]
        require(max(ranks) <= MAX_RANK, f"with more than {MAX_RANK} axes")
        for shape in (each.shape for each in results if variables(*each.shape) and each not in running):
            require(all(extremes(length)[0] > 0 for length in shape), f"whose result {shape} is empty at some sizes")
        return [_empty(each) if 0 in each.shape else each for each in results]

    def _empty_results(self, node: onnx.NodeProto, opsets: Opsets, inputs: list[Any]) -> list[Value]:
        """As an empty cache is cast, quantized or transposed on its way to the Concat that drops it."""
        inferred, sizes = _inferred(node, opsets, inputs, self._dtype), _sizes_in(filter(None, inputs))
        shapes = [_known_shape(inferred[name], sizes) if name in inferred else None for name in node.output]
        require(all(shape and 0 in shape for shape in shapes), "on an empty tensor")
        pairs = zip(node.output, shapes, strict=True)
        return [_empty(Value(tuple(shape or ()), self._type_of(inferred[name].type))) for name, shape in pairs]

    def _tensors(self, call: Call) -> list[Any]:
        """The inputs of a node that runs. Formulas stay so only where they are settings."""
        inputs, first_setting = list(call.inputs), _FIRST_SETTING.get(call.op, len(call.inputs))
        for position, each in enumerate(inputs[:first_setting]):
            if each and each.formulas is not None:
                require(each.dtype in (*ELEMENT_TYPES, "float64"), f"on {each.dtype}")
                inputs[position] = as_tensor(self.graph, each, self._dtype)
        if first_setting and all(each.data or each.formulas is not None for each in inputs if each):
            require(call.x.dtype in ELEMENT_TYPES, f"on {call.x.dtype}, by sizes that vary")
            inputs[0] = self.graph.in_device_memory(call.x, call.typed(call.x.dtype))
        return inputs

    def _covering_all_read(self, node: onnx.NodeProto, results: list[Value]) -> list[Value]:
        require(not self._read_names.intersection(filter(None, node.output[len(results) :])), "with further outputs")
        return results

    def _opaque(self, node: onnx.NodeProto, opsets: Opsets, inputs: list[Any]) -> list[Value]:
        """With shapes where the onnx package or the model knows them, so that the tasks after it are still found."""
        inferred = {} if self._shapeless.intersection(inputs) else _inferred(node, opsets, inputs, self._dtype)
        read = [self._value(name) for name in names_read(node) if name in self._values]
        sizes, results = _sizes_in(read), []
        for name in node.output:
            known = [infos[name] for infos in (inferred, self._declared) if name in infos]
            static = [(each, shape) for each in known if (shape := _known_shape(each, sizes)) is not None]
            shape, dtype = (static[0][1], self._type_of(static[0][0].type)) if static else ([], "unknown")
            results.append(self.graph.add("opaque", read, shape, dtype))
            self._shapeless.update([] if static else results[-1:])
        return results


def _can_run(node: onnx.NodeProto, opsets: Opsets) -> bool:
    """Whether the operator is supported, whatever its inputs."""
    return name_of(node) in (*CONVERTERS, "ConstantOfShape", "Shape", "Size") or bool(function_schema(node, opsets))


def _type_proto(value: Value, dtype: str | None) -> onnx.TypeProto:
    element = helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype if dtype and value.dtype in FLOATS else value.dtype))
    return helper.make_tensor_type_proto(
        element, [repr(length) if varies(length) else length for length in value.shape]
    )


def _inferred(node: onnx.NodeProto, opsets: Opsets, inputs: list[Any], dtype: str | None) -> dict[str, Any]:
    """The outputs' ValueInfoProtos. `dtype` is the type that all floating-point tensors take, if there is one."""
    given = {name: each for name, each in zip(node.input, inputs, strict=True) if each}
    with suppress(Exception):  # it raises every kind
        types = {name: _type_proto(each, dtype) for name, each in given.items()}
        small = {name: v for name, v in given.items() if v.data and np.prod(v.shape) <= _LARGEST_SHAPE_INPUT}
        data = {name: numpy_helper.from_array(each.array(), name) for name, each in small.items()}
        domain = "" if node.domain == "ai.onnx" else node.domain
        schema = onnx.defs.get_schema(node.op_type, opsets[domain], domain)
        outputs = shape_inference.infer_node_outputs(schema, node, types, data)
        return {name: helper.make_value_info(name, each) for name, each in outputs.items()}
    return {}


def _check_result_sizes(node: onnx.NodeProto, opsets: Opsets, inputs: list[Any]) -> None:
    """Before a constant is computed, since a few bytes of a model can ask for any amount."""
    for each in _inferred(node, opsets, inputs, None).values() if any(inputs) else ():
        lengths = [length for length in declared_shape(each) or () if isinstance(length, int)]
        if element := each.type.tensor_type.elem_type:
            check_size("its result", lengths, helper.tensor_dtype_to_np_dtype(element).itemsize)


def _empty(value: Value) -> Value:
    """A tensor with no elements is known without running anything."""
    return value if variables(*value.shape) else Value.of(np.empty(value.shape, numpy_dtype(value.dtype)))


def _sizes_in(values: Iterable[Value]) -> dict[str, int]:
    """By the names that `_type_proto` gives them."""
    return {repr(length): length for each in values for length in each.shape if varies(length)}


def _known_shape(info: onnx.ValueInfoProto, sizes: dict[str, int]) -> list[Any] | None:
    """None unless each axis has a length, or the name of one of the sizes."""
    if (declared := declared_shape(info)) is None:
        return None
    shape = [sizes.get(length) if isinstance(length, str) else length for length in declared]
    return None if None in shape else shape


def _described_ranges(inputs: list[Any]) -> str:
    """For an error, since lengths that agree at some sizes often do so at all the multiples of a stride."""
    ranges = variables(*(length for each in inputs if each for length in each.shape))
    own = ", ".join(f"{name} is {size}" for name, size in ranges.items())
    return own and f". It must hold at every size, where {own}. A range such as 32..512/32 takes only multiples"
