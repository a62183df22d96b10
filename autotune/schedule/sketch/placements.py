"""Rules that make the next tensor of a draft into kernels. Each one that applies gives a sketch."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from autotune.codegen.kernels.columns import Columns
from autotune.codegen.kernels.gemm.problem import Contraction
from autotune.codegen.kernels.map import Map, last_long_axis
from autotune.codegen.kernels.rows import Rows, row_shape
from autotune.codegen.plan import Stage
from autotune.language.expr import Axis, Call, Const, Reduce, Tensor, accesses, reductions, substitute, volume
from autotune.language.linear import address, linear_indices
from autotune.language.tables import table_factor
from autotune.schedule.cores import CORES
from autotune.schedule.cores.common import VECTORS, Setting, block_sizes
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.schedule.sketch import forms
from autotune.schedule.sketch.attention.rules import attention_in, tile_attention
from autotune.schedule.sketch.consumers import with_consumers
from autotune.schedule.sketch.draft import FUSED, Draft, Part, Rule, body_of
from autotune.schedule.sketch.statistics import with_statistics
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.integers import ceil_div, dense_strides
from autotune.spec.sizes import highest, varies

_NARROW = 16  # columns or rows, below which a contraction may do better as a map
_MOST_UNROLLED = 256  # terms of a reduction
_MOST_IN_AN_OPENCL_TILE = 512  # such terms of all its elements; thousands can take a compiler minutes
_SHORTEST_COLUMN = 32
_LONGEST_WINDOW = 64  # below it, threads have too little of a reduction to share


def _oriented(tensor: Tensor, product: forms.Product) -> Contraction:
    """With the output's innermost axes as columns, so that stores are wide, and with an axis on each side."""
    left, right = product.left, product.right
    unshared = [
        axis for axis in tensor.axes if axis.extent > 1 and (axis in left.free_axes) != (axis in right.free_axes)
    ]
    if unshared[-1] in left.free_axes:
        left, right = right, left
        tensor = replace(
            tensor, body=substitute(body_of(tensor), {product.node: Reduce(left * right, product.node.axes)})
        )
    if all(axis in right.free_axes for axis in tensor.axes):
        tensor = replace(tensor, shape=(1, *tensor.shape), axes=(Axis(1), *tensor.axes))
    return Contraction.of(tensor)


def _contraction(draft: Draft) -> Contraction | None:
    tensor = draft.pending[0]
    product = None if draft.is_marked("rows", tensor) else forms.contraction_in(tensor)
    return _oriented(tensor, product) if product else None


def tile_contraction(draft: Draft) -> Iterator[Draft]:
    """Tiles for blocks, threads and registers, with operands cached, on each core that the device has for it."""
    if problem := _contraction(draft):
        names = {problem.output.name}
        if draft.fuses_outputs and not problem.output.is_constant:
            problem, names = with_consumers(draft, problem)
        setting = Setting(problem, draft.device, draft.definition.precision)
        cores = [core for core in CORES if core.applies(setting)]
        chosen = {part.kind.removesuffix(FUSED) for part in draft.parts}
        # Later contractions follow the first one's core, or the sketches would multiply.
        for core in [core for core in cores if core.name in chosen][:1] or cores:
            kind, labels = core.name + FUSED * (len(names) > 1), ", ".join(each.label for each in problem.outputs)
            part = Part(draft.pending[0], kind, partial(core.stages, setting), partial(core.suggest, setting))
            yield draft.placing(part, names).noting(f"{labels} on the {core.name} core")


def reduce_across_threads(draft: Draft) -> Iterator[Draft]:
    """Shares each row's reductions among a team of threads, or among a CPU's lanes."""
    tensor = draft.pending[0]
    nodes = forms.loops(tensor)
    if not draft.is_marked("rows", tensor) and (not nodes or nodes[0].length < _LONGEST_WINDOW or _contraction(draft)):
        return
    yield draft.placing(_rows(tensor, (), draft.device)).noting(tensor.label)


def fuse_statistics(draft: Draft) -> Iterator[Draft]:
    """As `reduce_across_threads`, for a row's statistics that must be stored and the elements that use them."""
    if draft.fuses_statistics and (group := with_statistics(draft)):
        labels = ", ".join(each.label for each in (*group.statistics, group.output))
        yield draft.placing(_rows(group.output, group.statistics, draft.device), group.names).noting(labels)


def _rows(tensor: Tensor, statistics: tuple[Tensor, ...], device: DeviceInfo) -> Part:
    longest = row_shape(tensor, statistics).longest

    def stages(knobs: Knobs) -> list[Stage]:
        vector = knobs.choice("vector", covering(VECTORS, longest))
        team = teams = 1
        if not device.is_cpu:
            sizes = block_sizes(device, 1024)
            members = [1 << exponent for exponent in range(sizes[-1].bit_length())]
            team = knobs.choice("team", covering(members, ceil_div(longest, vector)))
            teams = knobs.choice("threads", [n for n in sizes if n >= team]) // team
        return [Rows(tensor, team, teams, vector, knobs.choice("held", (False, True)), statistics).bounded(device)]

    def suggest() -> Iterator[Config]:
        for team, held in itertools.product((8, 32, 64, 128, 512), (True, False)):
            shape = {"team": team, "threads": max(128, team), "held": held and not device.is_cpu}
            yield {**shape, "vector": _natural_vector(tensor, device), "overlap": "start"}

    return Part(tensor, "rows" + FUSED * bool(statistics), stages, suggest)


def reduce_columns(draft: Draft) -> Iterator[Draft]:
    """Shares a reduction over outer axes among a team of threads, each of which keeps a vector of results."""
    tensor, device, nodes = draft.pending[0], draft.device, reductions(draft.pending[0].body)
    if device.is_cpu or draft.is_marked("rows", tensor) or len(nodes) != 1 or not forms.loops(tensor):
        return
    along, length = last_long_axis(tensor), nodes[0].length
    if length < _SHORTEST_COLUMN or _source_axis(tensor) != along or _contraction(draft):
        return

    def stages(knobs: Knobs) -> list[Stage]:
        vector = knobs.choice("vector", [n for n in (1, 2, 4, 8) if tensor.shape[along] % n == 0])
        across = knobs.choice("across", covering((1, 2, 4, 8, 16, 32, 64), tensor.size // vector))
        teams = [n for n in (2, 4, 8, 16, 32, 64, 128, 256, 512) if n * across in block_sizes(device, 1024)]
        return [Columns(tensor, vector, across, knobs.choice("team", covering(teams, length)))]

    def suggest() -> Iterator[Config]:
        for across, threads in itertools.product((2, 4, 8, 32), (128, 256, 1024)):
            shape = {"across": across, "team": threads // across}
            yield {**shape, "vector": _natural_vector(tensor, device), "overlap": "start"}

    yield draft.placing(Part(tensor, "columns", stages, suggest)).noting(tensor.label)


def _natural_vector(tensor: Tensor, device: DeviceInfo) -> int:
    return device.vector_lanes if device.is_cpu else 16 // min(SIZES[each.dtype] for each in (tensor, *tensor.sources))


def _table_spans(tensor: Tensor) -> dict[int, int]:
    """For each axis that indexes a table, the tile that makes the table's entries known."""
    spans = {}
    for index in (i for node in reductions(tensor.body) if (factor := table_factor(node)) for i in factor.indices):
        match index:
            case Axis(extent) if index in tensor.axes:
                spans[tensor.axes.index(index)] = extent
            case Call("mod", (Axis() as axis, Const(period))) if axis in tensor.axes:
                spans[tensor.axes.index(axis)] = int(period)
    return spans


def _source_axis(tensor: Tensor) -> int | None:
    """The axis along which its largest source is contiguous."""
    read = max(accesses(body_of(tensor)), key=lambda each: each.tensor.size, default=None)
    if read is None or not (indices := linear_indices(read)):
        return None
    steps = address(indices, dense_strides(read.tensor.shape)).steps
    return next((n for n, axis in enumerate(tensor.axes) if axis.extent > 1 and abs(steps.get(axis, 0)) == 1), None)


def _rolled_to_leave(window: Reduce, terms: int) -> list[int]:
    """The numbers of its axes that may stay loops, if no more than `terms` are to be written out."""
    left = (volume(window.axes[count:]) for count in range(len(window.axes) + 1))
    return [count for count, own in enumerate(left) if not varies(own) and own <= terms]


def _rollings(window: Reduce, elements: int, device: DeviceInfo) -> list[int]:
    is_limited = device.kind == "opencl" and not device.is_cpu
    most = max(1, _MOST_IN_AN_OPENCL_TILE // elements) if is_limited else _MOST_UNROLLED
    return _rolled_to_leave(window, min(most, _MOST_UNROLLED))


def vectorise_map(draft: Draft) -> Iterator[Draft]:
    """One thread for each small tile: a vector along the innermost axis, with windows and tables unrolled."""
    tensor, device, problem = draft.pending[0], draft.device, _contraction(draft)
    if draft.is_marked("rows", tensor) or attention_in(tensor) or (problem and min(problem.m, problem.n) > _NARROW):
        return
    spans = _table_spans(tensor)
    free = [axis for axis, extent in enumerate(tensor.shape) if extent > 1 and axis not in spans]
    along = free.pop() if free else last_long_axis(tensor)
    is_permuted = _source_axis(tensor) in free
    second = _source_axis(tensor) if is_permuted else free[-1] if free and not spans else None
    window = next(iter(forms.loops(tensor)), None)

    def stages(knobs: Knobs) -> list[Stage]:
        tile, patch = [spans.get(axis, 1) for axis in range(len(tensor.shape))], [1] * len(tensor.shape)
        tile[along], widen = knobs.choice("vector", covering(VECTORS, tensor.shape[along])), 1
        if second is not None:
            tile[second] = knobs.choice("lines", covering((1, 2, 4, 8), tensor.shape[second]))
            if is_permuted and not device.is_cpu:
                widen, patch[second] = tile[second], knobs.choice("patch", (1, 4, 16))
                patch[along] = min(8, ceil_div(highest(tensor.shape[along]), tile[along]))
        threads = knobs.choice("threads", block_sizes(device, 256))
        rolled_axes = knobs.choice("rolled_axes", _rollings(window, math.prod(tile), device)) if window else 0
        return [Map(tensor, tuple(tile), threads, tuple(patch), widen, rolled_axes, vector_along=along).bounded(device)]

    def suggest() -> Iterator[Config]:
        natural = _natural_vector(tensor, device)
        vectors = (2,) if spans and not device.is_cpu else (natural, 1)
        rolled = _rolled_to_leave(window, _LONGEST_WINDOW)[0] if window else 0
        for vector, lines in itertools.product(vectors, (1, 4)):
            shape = {"vector": vector, "lines": lines, "patch": 16, "rolled_axes": rolled}
            yield {**shape, "threads": 64 if spans else 128}

    yield draft.placing(Part(tensor, "map", stages, suggest)).noting(tensor.label)


PLACEMENTS: list[Rule] = [
    fuse_statistics,
    tile_attention,
    tile_contraction,
    reduce_across_threads,
    reduce_columns,
    vectorise_map,
]
