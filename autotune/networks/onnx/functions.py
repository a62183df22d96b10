"""Puts the body of a function, the model's own or the standard's, in the place of its calls.

The onnx package's inliner drops the defaults of attributes, and leaves a function that imports another opset.
"""

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from autotune.networks.onnx.user_operators import user_converter
from autotune.spec.errors import WorkloadError

_MOST_NODES = 1_000_000  # calls within calls multiply

Opsets = Mapping[str, int]


class Placed(NamedTuple):
    node: onnx.NodeProto
    opsets: Opsets  # of the model or the function that holds it


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def inlined(model: onnx.ModelProto) -> list[Placed]:
    functions = {(each.domain, each.name, getattr(each, "overload", "")): each for each in model.functions}
    _check_size(model.graph.node, functions)
    opsets = _opsets(model.opset_import)
    waiting, nodes, calls = [Placed(node, opsets) for node in reversed(model.graph.node)], [], 0
    while waiting:
        node, opsets = waiting.pop()
        if (function := functions.get(_callee(node))) and not user_converter(node.op_type, node.domain):
            calls, opsets = calls + 1, {**opsets, **_opsets(function.opset_import)}
            waiting += [Placed(each, opsets) for each in reversed(_body(function, node, f"\0{calls}/"))]
        else:
            nodes.append(Placed(node, opsets))
    return nodes


def function_schema(node: onnx.NodeProto, opsets: Opsets) -> Any:
    """None unless the standard defines the operator as a function."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    if not onnx.defs.has(node.op_type, opsets.get(domain, 1), domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opsets.get(domain, 1), domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def expansion(node: onnx.NodeProto, opsets: Opsets, types: Sequence[onnx.TypeProto], prefix: str) -> list[Placed]:
    """The nodes that the standard defines this one by, for inputs of those types. There may be none."""
    if not (schema := function_schema(node, opsets)):
        return []
    if schema.has_context_dependent_function:
        given = node.SerializeToString(), [each.SerializeToString() for each in types]
        version = max(schema.context_dependent_function_opset_versions)
        text = schema.get_context_dependent_function_with_opset_version(version, *given)
    else:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(text)
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    own = {**opsets, **_opsets(function.opset_import)}
    return [Placed(each, own) for each in _body(function, node, prefix)] if function.node else []


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> Opsets:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, getattr(node, "overload", "")


def _check_size(nodes: Iterable[onnx.NodeProto], functions: Mapping[tuple[str, str, str], onnx.FunctionProto]) -> None:
    callees = {key: list(map(_callee, function.node)) for key, function in functions.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        raise WorkloadError(f"the model is not valid: its function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[tuple[str, str, str], int] = {}
    for key in order:
        sizes[key] = 1 + sum(sizes[each] for each in callees.get(key, ()))
    if sum(sizes.get(_callee(node), 0) for node in nodes) > _MOST_NODES:
        raise WorkloadError(f"the model's functions come to more than {_MOST_NODES:,} nodes")


def _body(function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str) -> list[onnx.NodeProto]:
    """Its own names take the prefix. Its outputs are copied out, since one may be an input, or be given twice."""
    names = dict.fromkeys(("", *function.input), "") | dict(zip(function.input, call.input, strict=False))
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}

    def bind(node: onnx.NodeProto) -> None:
        for side in (node.input, node.output):
            side[:] = [names.get(name, prefix + name) for name in side]
        for graph in subgraphs(node):
            for named in (*graph.input, *graph.initializer, *graph.output):
                named.name = names.get(named.name, prefix + named.name)
            for inner in graph.node:
                bind(inner)
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            node.attribute.remove(attribute)
            if attribute.ref_attr_name in given:
                node.attribute.append(given[attribute.ref_attr_name])
                node.attribute[-1].name = attribute.name

    body = [onnx.NodeProto.FromString(node.SerializeToString()) for node in function.node]
    for node in body:
        bind(node)
        node.name = f"{function.name}/{node.name}" if node.name else call.name
    ends = zip(function.output, call.output, strict=False)
    return body + [onnx.helper.make_node("Identity", [names.get(own, prefix + own)], [out]) for own, out in ends if out]
