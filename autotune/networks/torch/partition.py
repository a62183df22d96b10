"""Divides an ATen graph into regions, and what is left to PyTorch between them.

Nodes take turns by stage: even stages are regions. A view costs nothing, so whoever reads one makes it, and only the
tensor that it is a view of passes between stages.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from autotune.networks.torch.converters.call import aten
from autotune.networks.torch.converters.traced import ticket_of
from autotune.networks.torch.excerpts import Excerpt, Source
from autotune.networks.torch.layers import LAYER
from autotune.networks.torch.symbols import Unsupported, require, tensors_in
from autotune.networks.torch.translation import is_folding, is_number, note_known
from autotune.networks.torch.weights import is_pure
from autotune.ops.torch_operator import CALL

_IDLE = ("aten._assert_tensor_metadata.default",)  # tracing has checked them


class Partition(NamedTuple):
    regions: dict[int, Excerpt]  # by stage
    left: dict[Any, str]  # each node that PyTorch computes, and in which case we lack it
    stages: dict[Any, int]
    uploads: list[Any]  # they come before all else


def partition(module: Any, source: Source, takes_all: bool) -> Partition:
    """Unless it `takes_all`, a stage with no layer is left to PyTorch, which would not have to wait for a copy."""
    graph = module.graph
    note_known(module)
    uploads = [node for node in graph.nodes if _is_upload(node, source)]
    left = dict(_lacking(graph, source, uploads))
    writes = [node for node in left if node.target is aten.copy_.default and source.can_write(node)]
    if len(writes) == len(left):
        left.clear()
    results = set(_roots(graph.output_node().all_input_nodes, left))
    ours = [node for node in graph.nodes if node not in left and node not in uploads and _is_computed(node, results)]
    stages = _stages(graph, left, source.weights)
    members: dict[int, list[Any]] = {}
    for node in ours:
        members.setdefault(stages[node], []).append(node)
    for stage, nodes in list(members.items()):
        if not takes_all and not any(node.target in (LAYER, CALL) for node in nodes):
            left |= dict.fromkeys(members.pop(stage), "")

    needed = set(_roots((each for node in left for each in node.all_input_nodes), left)) | results
    read = {stage: _read_by(nodes, left) for stage, nodes in members.items()}
    needed.update(each for _, inputs in read.values() for each in inputs)
    regions = {}
    for stage, (inside, inputs) in read.items():
        nodes, outputs = [n for n in graph.nodes if n in inside], [n for n in members[stage] if n in needed]
        regions[stage] = Excerpt(source, nodes, inputs, [n for n in outputs if n.target is not aten.copy_.default])
    return Partition(regions, left, stages, uploads)


def retrace(graph: Any, fake_mode: Any) -> None:
    """The nodes around our layers have no traced results yet, and those after them have other strides now."""
    changed = set[Any]()
    for node in list(graph.nodes):
        if str(node.target).startswith("aten._scaled_dot_product"):  # else each of a cache's tensors has its own length
            torch._check(node.args[1].meta["val"].shape[-2] == node.args[2].meta["val"].shape[-2])
        if str(node.target) in _IDLE:
            graph.erase_node(node)
        elif "val" not in node.meta or node.target is LAYER or changed.intersection(node.all_input_nodes):
            is_plain = (
                is_pure(node)
                and node.target is not aten.copy_.default
                and not any(map(_depends_on_data, tensors_in(node)))
            )
            if (is_plain and not is_number(node)) or is_folding(node) or node.target is LAYER or _is_new(node):
                args, kwargs = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
                with fake_mode, torch._dispatch.python.enable_python_dispatcher():
                    node.meta["val"] = node.target(*args, **kwargs)
                changed.add(node)


def _is_new(node: Any) -> bool:
    return "val" not in node.meta and is_pure(node) and bool(node.users) and node.target is not operator.getitem


def _depends_on_data(tensor: Any) -> bool:
    return bool(free_unbacked_symbols(tensor))


def _lacking(graph: Any, source: Source, uploads: list[Any]) -> Iterator[tuple[Any, str]]:
    trial = source.translation(source.ranges)
    for node in graph.nodes:
        if node.op == "call_function" and "known" not in node.meta and not _is_size(node) and node not in uploads:
            try:
                own = (n for n in (node, *node.all_input_nodes) if "known" not in n.meta and n is not ticket_of(node))
                for tensor in (tensor for each in own for tensor in tensors_in(each)):
                    require(tensor.device == source.device, f"on {tensor.device}")
                require(not is_number(node) and node.target is not aten.copy_.default, "")
                trial.add(node)
            except Exception as error:  # whatever a converter cannot take, PyTorch still can
                trial.values.pop(node, None)
                yield node, str(error) if isinstance(error, Unsupported) else f"where {error}"


def _is_upload(node: Any, source: Source) -> bool:
    """It moves an argument from the host. No kernel could, so regions take the result as they would an argument."""
    if node.target is not aten._to_copy.default or node.args[0].op != "placeholder":
        return False
    before, after = (each.meta["val"].device for each in (node.args[0], node))
    return bool(before.type == "cpu" and before != after == source.device)


def _is_size(node: Any) -> bool:
    return is_number(node) and node.target is not aten._local_scalar_dense.default


def _is_view(node: Any) -> bool:
    maker = node.args[0] if node.target is operator.getitem else node
    if not getattr(maker.target, "is_view", False) or (base := next(tensors_in(maker.args[0]), None)) is None:
        return False
    return all(torch._C._is_alias_of(each, base) for each in tensors_in(node))


def _is_free(node: Any) -> bool:
    return node.op == "call_function" and (is_number(node) or _is_view(node))


def _is_computed(node: Any, results: set[Any]) -> bool:
    """What is known becomes a constant of each region that reads it."""
    if node.op != "call_function" or _is_free(node):
        return False
    is_kept = node in results and torch.is_tensor(known := node.meta.get("known")) and known.numel()
    return "known" not in node.meta or bool(is_kept and known.dtype is not torch.float64)


def _roots(nodes: Iterable[Any], left: dict[Any, str]) -> Iterator[Any]:
    for node in nodes:
        yield from _roots(node.all_input_nodes, left) if node not in left and _is_free(node) else [node]


def _stages(graph: Any, left: dict[Any, str], weights: set[Any]) -> dict[Any, int]:
    """As early as can be, but what follows from weights alone comes as late as can be. PyTorch's keep their order."""
    stages: dict[Any, int] = {}
    latest, idle = 1, set(weights)
    for node in graph.nodes:
        is_ours = node not in left and not is_number(node)
        inputs = [each for each in node.all_input_nodes if not (is_ours and is_number(each))]
        stage = max((stages[each] for each in inputs), default=0)
        if node in left:
            stage = latest = max(latest, stage | 1, *(stages.values() if node.target is aten.copy_.default else ())) | 1
        stages[node] = stage + (stage % 2 if is_ours else 0)
        idle.update([node] if is_ours and node.op == "call_function" and idle.issuperset(inputs) else ())
    for node in reversed(graph.nodes):
        if node in idle and node.users:
            stages[node] = max(stages[node], min(_even(stages[user], user) for user in node.users))
    return stages


def _even(stage: int, user: Any) -> int:
    return 0 if user.op == "output" else stage - stage % 2


def _read_by(members: Sequence[Any], left: dict[Any, str]) -> tuple[set[Any], list[Any]]:
    """The nodes of a region with the views that they read, and the tensors that come from outside."""
    inside, inputs, waiting = set(members), dict[Any, None](), [node for node in members if "known" not in node.meta]
    while waiting:
        for node in waiting.pop().all_input_nodes:
            if node in inside or is_number(node) or "known" in node.meta:
                continue
            if node not in left and _is_free(node):
                inside.add(node)
                waiting.append(node)
            else:
                inputs[node] = None
    return inside, list(inputs)


def rest_of(module: Any, parts: Partition, call: Any) -> Any:
    """The module that runs the regions and what is left. `call` adds a region's node, given its number and inputs."""
    graph, copies = torch.fx.Graph(), dict[Any, Any]()

    def copy(node: Any) -> Any:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in (*module.graph.find_nodes(op="placeholder"), *parts.uploads):
        copy(node)
    numbers = {stage: number for number, stage in enumerate(parts.regions)}
    left = [node for node in module.graph.nodes if node in parts.left]
    for stage in sorted({*parts.regions, *(parts.stages[node] for node in left)}):
        if region := parts.regions.get(stage):
            sizes = [copies[node] for node in region.source.symbols.nodes.values()]
            results = call(graph, numbers[stage], list(map(copy, region.inputs + region.tickets)), sizes)
            copies |= {n: graph.call_function(operator.getitem, (results, at)) for at, n in enumerate(region.outputs)}
            copies |= {node: copies[node.args[0]] for node in region.writes}
        for node in left:
            if parts.stages[node] == stage:
                copy(node)
    copy(module.graph.output_node())
    return torch.fx.GraphModule(module, graph)
