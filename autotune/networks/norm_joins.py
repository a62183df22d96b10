"""Joins a norm of rows to the dense layers that read it."""

import math
from collections.abc import Callable, Iterator, Sequence

from autotune.networks.definitions.transformer import Norm
from autotune.networks.graph import Graph, Node, Value
from autotune.networks.patterns.spelling import Spelling
from autotune.networks.views import reshaped_to
from autotune.spec.dtypes import SIZES
from autotune.spec.sizes import highest

NORM, FOLDED_NORM = "norm of a layer", "norm in the weights"

_FEW_ROWS = 4  # beyond them, the kernel that applies a gain as it reads is not the fastest for the product
_INPUT, _RESIDUAL = 0, 3  # places among a layer's inputs


def join_norms(
    graph: Graph, layers: list[Node], wants: Callable[[str, Sequence[Node]], bool], is_frozen: Callable[[Value], bool]
) -> None:
    """One of the `layers` must take the norm as its input. Later ones may take it as their residual, as in BERT."""
    spelling, readers, places = Spelling(graph), graph.readers(), {layer: at for at, layer in enumerate(layers)}
    before: dict[Node, list[Node]] = {layer: [] for layer in layers}
    after: dict[Node, list[Node]] = {}

    def uses(value: Value) -> Iterator[tuple[Node | None, int]]:
        """Through reshapes. None stands for any but a layer's."""
        yield from [(None, 0)] * (value in graph.outputs)
        for reader in readers[value]:
            if reader.op == "view" and value in spelling.reshaped_from(reader.output):
                yield from uses(reader.output)
            else:
                own = reader if reader in places else None
                yield from ((own, at) for at, each in enumerate(reader.inputs) if each is value)

    def give(layer: Node, value: Value, shape: Sequence[int]) -> Value:
        view = Node("view", [value], Value(tuple(shape), value.dtype), {"rearrange": reshaped_to(shape)})
        before[layer].append(view)
        return view.output

    for maker in filter(_is_norm_of_rows, graph.nodes):
        norm, (x, *terms), found = maker.settings["norm"], maker.inputs, list(uses(maker.output))
        if not found or not all(layer and layer.inputs[at].shape[-1] == x.shape[-1] for layer, at in found):
            continue
        (first, at), *later = sorted(((n, at) for n, at in found if n), key=lambda use: places[use[0]])
        are_residuals = all(at == _RESIDUAL and layer is not first for layer, at in later)
        if at != _INPUT or not are_residuals or (later and not norm.centred):
            continue
        is_folded = norm.centred or highest(math.prod(x.shape[:-1])) > _FEW_ROWS
        are_frozen = not first.given("scales") and all(map(is_frozen, (first.inputs[1], *terms)))
        if is_folded and not (SIZES[x.dtype] == 2 and are_frozen):
            continue
        if not wants(FOLDED_NORM if is_folded else NORM, [first, *(layer for layer, _ in later)]):
            continue
        first.inputs[_INPUT] = give(first, x, first.inputs[_INPUT].shape)
        first.settings = first.settings | {"norm": "layer" if norm.centred else "rms", "eps": norm.epsilon}
        first.settings |= {"gain": "constant", "moments": bool(later)} if is_folded else {}
        for name, term in zip(("gain", "shift"), terms, strict=False):
            first.give(name, term)
        moments = Node("moments", [first.output], Value((*first.output.shape[:-1], 2), "float32"), {})
        after[first] = [moments]
        for layer, _ in later:
            shape, layer.settings = layer.output.shape, layer.settings | {"residual_norm": True}
            layer.inputs[_RESIDUAL] = give(layer, x, shape)
            layer.give("residual_moments", give(layer, moments.output, (*shape[:-1], 2)))
            layer.give("residual_gain", terms[0])
            layer.give("residual_shift", terms[1])
    graph.nodes = [new for node in graph.nodes for new in (*before.get(node, ()), node, *after.get(node, ()))]
    graph.drop_unused()


def _is_norm_of_rows(node: Node) -> bool:
    """An RMS norm with a gain, or a layer norm with a gain and a shift, all in one type."""
    norm: Norm | None = node.settings.get("norm") if node.op == "compute" else None
    if not norm or not norm.scale or norm.centred != bool(norm.shift):
        return False
    x, *terms = node.inputs
    is_by_row = norm.axes == (len(x.shape) - 1,) and all(x.shape[-1:] == n.shape[-1:] == (n.size,) for n in terms)
    are_alike = all(not each.is_wide and (each.data or each.dtype == x.dtype) for each in terms)
    return is_by_row and are_alike and not x.data and x.stored_as == x.dtype == node.output.stored_as
