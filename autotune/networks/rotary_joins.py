"""Joins a decoder's rotation of queries and keys, and its writes into both caches, to the layer that makes them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from autotune.networks.graph import Graph, Node, Value
from autotune.networks.patterns.spelling import dense, padded, same_views
from autotune.networks.views import View
from autotune.operators.rotary import ROTARY_INPUTS
from autotune.spec.sizes import variables

ROTARY = "rotation and caches"

_FEW_ROWS = 64  # beyond them, the epilogue's scattered stores are estimated to cost more than a launch
_ORDERS = ((0, 2, 1, 3), (0, 1, 2, 3))  # of batch, tokens, heads and d: a cache's, and the layer's own


class _End(NamedTuple):
    """What reads some columns, how they lie in the layer's result, and any rotation on their way."""

    reader: Node | None
    view: View | None
    rotation: "_End | None" = None


def join_rotations(
    graph: Graph, layers: list[Node], wants: Callable[[str, Sequence[Node]], bool], written_to: Mapping[Value, Value]
) -> None:
    """`written_to` has the outputs that take an input's memory, each with that input."""
    readers = graph.readers()

    def ends(value: Value, view: View | None, rotation: _End | None = None) -> Iterator[_End]:
        """Through views."""
        yield from [_End(None, view)] * (value in graph.outputs)
        for reader in readers[value]:
            if reader.op == "view":
                yield from ends(reader.output, view and view.rearranged(reader.settings["rearrange"]), rotation)
            else:
                places = [at for at, each in enumerate(reader.inputs) if each is value]
                is_subject = places == [0 if "interleaved" in reader.settings else 2]  # and no table, or old cache
                yield _End(reader if is_subject else None, view, rotation)

    def cached(end: _End) -> _End | None:
        """The write that is all that becomes of it, into a cache whose old contents nothing else needs."""
        if end.reader and _is_rotation(end) and len(after := [*ends(end.reader.output, end.view, end)]) == 1:
            end = after[0]
        if not (put := end.reader) or put.settings.get("axis") != 2 or not put.settings.get("overwrites"):
            return None
        old: Value = put.inputs[0]
        return end if written_to.get(put.output) is old and readers[old] == {put} and old not in graph.outputs else None

    for layer in layers:
        found = [*ends(layer.output, dense(layer.output))]
        if len(found) != 3 or not all(each.view for each in found) or variables(*layer.output.shape):
            continue
        queries, *others = sorted(found, key=lambda each: each.view.offset if each.view else 0)
        keys, values = map(cached, others)
        parts = keys and values and _parts(layer, queries, keys, values)
        if parts and not _needs_itself(graph, parts) and wants(ROTARY, [layer]):
            _join(graph, layer, parts)
    graph.drop_unused()


class _Parts(NamedTuple):
    rotation: Node  # of the queries
    order: tuple[int, ...]  # of its axes
    writes: tuple[Node, Node]
    inputs: tuple[Value, ...]
    settings: dict[str, Any]


def _is_rotation(end: _End) -> bool:
    return bool(end.reader and "interleaved" in end.reader.settings)


def _heads(rows: tuple[int, int], d: int, order: tuple[int, ...], array: Any) -> Any:
    return array.reshape((*rows, -1, d)).transpose(order)


def _parts(layer: Node, queries: _End, keys: _End, values: _End) -> _Parts | None:
    """None unless the three are the layer's columns in turn, split into heads and treated alike."""
    if not (_is_rotation(queries) and keys.rotation) or values.rotation:
        return None
    rotation, twin, first, second = (each.reader for each in (queries, keys.rotation, keys, values))
    assert rotation and twin and first and second
    (_, cos, sin), positions, cache = rotation.inputs, first.settings["positions"], first.output.shape
    is_alike = (twin.inputs[1:], twin.settings["interleaved"]) == ([cos, sin], rotation.settings["interleaved"])
    is_alike = is_alike and (second.settings["positions"], second.output.shape) == (positions, cache)
    if not is_alike or len(cache) != 4 or variables(*cache, *positions.shape) or cos.shape != sin.shape:
        return None
    (batch, heads, room, d), (*leading, width) = cache, layer.output.shape
    rows, n, dtype = (batch, positions.size), width - 2 * heads * d, layer.output.dtype
    types = {each.stored_as for each in (rotation.output, twin.output, first.output, second.output, cos, sin)}
    fits = math.prod(leading) == math.prod(rows) <= _FEW_ROWS and positions.size <= room and n > 0 and not n % d
    if not fits or types != {dtype} or positions.dtype != "int64":
        return None

    def is_heads(end: _End, start: int, stop: int, order: tuple[int, ...]) -> bool:
        return same_views(end.view, _heads(rows, d, order, dense(layer.output).reshape((-1, width))[:, start:stop]))

    for order in _ORDERS:
        angles = [padded(cos.shape, 4)[order.index(axis)] for axis in range(4)]
        has_rows = angles[1:3] == [positions.size, 1] and angles[3] in (d, d // 2)
        of_keys = (n, n + heads * d)
        is_rotated = has_rows and is_heads(queries, 0, n, order) and is_heads(keys.rotation, *of_keys, order)
        if is_rotated and is_heads(keys, *of_keys, _ORDERS[0]) and is_heads(values, of_keys[1], width, _ORDERS[0]):
            pairs = "neighbours" if rotation.settings["interleaved"] else "halves"
            settings = {"rotary": pairs, "cache": cache, "angles": (math.prod(angles[:2]), angles[3])}
            inputs = (cos, sin, positions, first.inputs[0], second.inputs[0])
            return _Parts(rotation, order, (first, second), inputs, settings)
    return None


def _after(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Those, and all that follows from them."""
    found, made = list[Node](), {each.output for each in nodes}
    for node in graph.nodes:
        if node.output in made or not made.isdisjoint(node.inputs):
            found.append(node)
            made.add(node.output)
    return found


def _needs_itself(graph: Graph, parts: _Parts) -> bool:
    return any(node.output in parts.inputs for node in _after(graph, [parts.rotation, *parts.writes]))


def _join(graph: Graph, layer: Node, parts: _Parts) -> None:
    """The layer moves behind its new inputs, and what has read its results so far moves with it."""
    rotation, (batch, heads, _, d) = parts.rotation, parts.settings["cache"]
    *leading, width = layer.output.shape
    layer.output, layer.settings = (
        Value((*leading, width - 2 * heads * d), layer.output.dtype),
        layer.settings | parts.settings,
    )
    for name, value in zip(ROTARY_INPUTS, parts.inputs, strict=True):
        layer.give(name, value)
    split = partial(_heads, (batch, math.prod(leading) // batch), d, parts.order)
    rotation.op, rotation.inputs, rotation.settings = "view", [layer.output], {"rearrange": split}
    for write in parts.writes:
        write.op, write.inputs, write.settings = "cache", [layer.output, write.inputs[0]], {}
    cut = max(map(graph.nodes.index, parts.writes)) + 1
    moved = set(_after(graph, [layer]))
    graph.nodes[:cut] = sorted(graph.nodes[:cut], key=moved.__contains__)
