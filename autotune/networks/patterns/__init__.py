"""Replaces the parts of attention, norms and rotary embedding by one node each, however a model spells them."""

from collections.abc import Container

from autotune.networks.graph import Graph, Node
from autotune.networks.patterns.attention import as_attention
from autotune.networks.patterns.norms import as_norm
from autotune.networks.patterns.rotary import as_rotary
from autotune.networks.patterns.spelling import Spelling

Match = tuple[str, tuple[tuple[int, ...], ...]]  # the pattern and its inputs' shapes, which like layers share

_PATTERNS = {"attention": as_attention, "norm": as_norm, "rotary": as_rotary}


def replace_patterns(graph: Graph, apart: Container[Match] = ()) -> list[Match]:
    """From the last node to the first, so that each match is the longest. Those in `apart` keep their parts."""
    spelling, waiting, graph.nodes = Spelling(graph), graph.nodes, []
    needed, kept, found = set(graph.outputs), list[Node](), list[Match]()
    declined = set[Node]()  # the parts of what stays apart, within which no shorter match may be taken
    while waiting:
        if (node := waiting.pop()).output not in needed:
            continue
        for name, pattern in _PATTERNS.items() if node not in declined else ():
            graph.nodes = []
            if not (result := pattern(spelling, node.output)):
                continue
            whole, last = next(n for n in reversed(graph.nodes) if n.op != "view"), graph.nodes[-1]
            assert last.output is result
            found.append(match := (name, tuple(each.shape for each in whole.inputs)))
            if match in apart:
                declined |= spelling.parts_of(node.output)
                continue
            for each in graph.nodes:
                each.label = node.label
            last.output = node.output
            waiting, node = waiting + graph.nodes[:-1], last
            break
        needed.update(node.inputs)
        kept.append(node)
    graph.nodes = list(dict.fromkeys(reversed(kept)))
    return list(dict.fromkeys(found))
