"""Which of a graph's nodes its outputs need, and in which order they can be read."""

import heapq
from collections import defaultdict
from collections.abc import Container

import onnx

from autotune.networks.onnx.functions import Placed, subgraphs


def names_read(node: onnx.NodeProto) -> list[str]:
    """With those that its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for each in graph.node for name in each.output)
        inner = [*(name for each in graph.node for name in names_read(each)), *(each.name for each in graph.output)]
        names += (name for name in inner if name not in own)
    return names


def needed_nodes(placed: list[Placed], outputs: list[str], known: Container[str]) -> list[tuple[int, Placed]]:
    """Each with its position in the file. The `known` names need no node."""
    needed, nodes = set(outputs), []
    for position in reversed(_makers_first(placed, known)):
        if needed.intersection((node := placed[position].node).output):
            needed.update(names_read(node))
            nodes.append((position, placed[position]))
    return nodes[::-1]


def _makers_first(placed: list[Placed], known: Container[str]) -> list[int]:
    """Tools that edit a model, such as those for float16, append their nodes. A cycle comes last, as it is."""
    makers: dict[str, int] = {}
    for position, (node, _) in reversed(list(enumerate(placed))):
        makers.update((name, position) for name in node.output if name not in known)
    awaited = [{makers[name] for name in names_read(node) if name in makers} for node, _ in placed]
    readers = defaultdict(list)
    for position, own in enumerate(awaited):
        for maker in own:
            readers[maker].append(position)
    ready, order = [position for position, own in enumerate(awaited) if not own], []
    while ready:
        order.append(maker := heapq.heappop(ready))
        for position in readers[maker]:
            awaited[position].remove(maker)
            if not awaited[position]:
                heapq.heappush(ready, position)
    return order + [position for position, own in enumerate(awaited) if own]
