"""What the cores' knobs have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from autotune.codegen.kernels.gemm.packing import with_aligned_k
from autotune.codegen.kernels.gemm.problem import Contraction, split_k
from autotune.codegen.kernels.gemm.projection import WithGain, as_one_product, in_stages, is_one_product, layer_within
from autotune.codegen.kernels.gemm.quantized import Stored, stored_weight, with_codes
from autotune.codegen.kernels.map import plain_map
from autotune.codegen.plan import Stage
from autotune.language.expr import Tensor
from autotune.operators.projection import is_projection
from autotune.operators.task import Task
from autotune.schedule.knobs import Config, Knobs
from autotune.schedule.registry import Schedule
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import lowest, varies

VECTORS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Setting:
    problem: Contraction
    device: DeviceInfo
    precision: str | None
    stored: Stored | None = None  # a quantized weight
    later: tuple[Tensor, ...] = ()  # the outputs that stages after the core's write

    @property
    def suits_tensor_cores(self) -> bool:
        a, b = self.problem.a, self.problem.b
        return a.size == b.size == 1 or (a.dtype == b.dtype and (a.size == 2 or self.precision == "tf32"))

    def suits_split_operands(self, least_side: int) -> bool:
        """Whether three TF32 products may beat one of float32. Up to `least_side`, the splitting costs too much."""
        problem = self.problem
        is_float32 = problem.a.tensor.dtype == problem.b.tensor.dtype == "float32" and not self.precision
        return is_float32 and self.device.has_fast_tf32 and min(problem.m, problem.n) > least_side

    @property
    def half_sums(self) -> bool:
        """Whether sums may be packed halves. Past this k they would miss the accuracy bound."""
        has_halves = self.device.kind == "cuda" and self.device.has_mma
        return self.precision == "half" and has_halves and self.problem.a.size == 2 and self.problem.k <= 4096

    def tiles(self, tile_m: int, tile_n: int) -> int:
        return self.problem.extents.tiles(tile_m, tile_n)


@dataclass(frozen=True)
class Core:
    name: str
    applies: Callable[[Setting], bool]
    stages: Callable[[Setting, Knobs], list[Stage]]
    suggest: Callable[[Setting], Iterable[Config]]
    sums_rows: bool = False  # whether it can add up a problem's `row_sums`
    reads_elements: bool = False  # whether it reads its operands through `Operand.read` alone, in any order
    experiments: Callable[[Setting], Iterable[Config]] = lambda _: ()


def block_sizes(device: DeviceInfo, most: int) -> list[int]:
    """Only those that the device allows, so that a suggested or borrowed config shrinks to fit it."""
    if device.is_cpu:
        return [1]
    powers = [1 << exponent for exponent in range(min(most, device.max_threads).bit_length())]
    return [size for size in powers if size >= 32] or powers[-1:]


@lru_cache(maxsize=256)
def _setting(task: Task, device: DeviceInfo, reads_elements: bool) -> Setting | None:
    """None where only the sketches serve. Codes have none, so a gate or a norm that a core cannot take runs apart."""
    layer, precision = layer_within(task), task.definition.precision
    stored = stored_weight(layer)
    problem = with_codes(layer, stored, device) if stored else Contraction.of(layer.definition.output)
    if stored and not (reads_elements and is_one_product(task)):
        problem, later = in_stages(task, problem)
        return Setting(problem, device, precision, stored, later)
    joined = as_one_product(task, problem) if is_one_product(task) else None
    is_usable = joined and (reads_elements or not isinstance(joined.a, WithGain))
    return Setting(joined, device, precision, stored) if joined and is_usable else None


def schedule_for(template: str, op: str, core: Core) -> Schedule:
    """Computes the operator's own definition on `core`."""

    def find(task: Task, device: DeviceInfo) -> Setting | None:
        """All cores share that of a plain layer."""
        return _setting(task, device, core.reads_elements and is_projection(task.values))

    def setting(task: Task, device: DeviceInfo) -> Setting:
        found = find(task, device)
        assert found is not None
        return found

    def applies(task: Task, device: DeviceInfo) -> bool:
        own = find(task, device)
        return own is not None and (core.sums_rows or not own.problem.row_sums) and core.applies(own)

    def stages(task: Task, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
        own = setting(task, device)
        return [*core.stages(own, knobs), *(plain_map(output, device) for output in own.later)]

    return Schedule(
        f"{template}.{core.name}",
        op,
        applies,
        stages,
        lambda task, device: core.suggest(setting(task, device)),
        experiments=lambda task, device: core.experiments(setting(task, device)),
    )


def packing_stages(problem: Contraction, device: DeviceInfo) -> list[Stage]:
    return [plain_map(tensor, device, transposed_axis) for tensor, transposed_axis in problem.packed]


def with_splits(
    problem: Contraction, splits: int, device: DeviceInfo, core: Callable[[Contraction], Stage]
) -> list[Stage]:
    """The packing, the core and, where k is split, the stages that add up the parts."""
    if splits == 1:
        return [*packing_stages(problem, device), core(problem)]
    partial, outputs = split_k(problem, splits)
    return [*packing_stages(problem, device), core(partial), *(plain_map(output, device) for output in outputs)]


def choose_splits(setting: Setting, knobs: Knobs, tiles: int, steps: int) -> int:
    room = 6 * setting.device.compute_units
    counts = [n for n in (2, 3, 4, 6, 8, 12, 16, 32, 64) if lowest(tiles) * n <= room and 2 * n <= lowest(steps)]
    problem = setting.problem
    is_whole = varies(steps) or problem.places or problem.row_sums or problem.targets
    return knobs.choice("split_k", [1] if is_whole else [1, *counts])


def choose_band(setting: Setting, knobs: Knobs, tile_m: int, tile_n: int) -> int:
    """Tile order matters once the tiles in flight no longer cover the output."""
    rows = ceil_div(setting.problem.m, tile_m)
    matters = setting.tiles(tile_m, tile_n) > setting.device.compute_units and setting.problem.n > 4 * tile_n
    return knobs.choice("band", [1, *(band for band in (4, 8, 16) if matters and (varies(rows) or rows % band == 0))])


def choose_k_layout(problem: Contraction, knobs: Knobs, is_usable: Callable[[Contraction], bool]) -> Contraction:
    layouts = usable_k_layouts(problem, is_usable)
    return layouts[knobs.choice("depth_layout", list(layouts))]


def usable_k_layouts(problem: Contraction, is_usable: Callable[[Contraction], bool]) -> dict[str, Contraction]:
    """Operands as they are, or copies whose k runs in whole 32-byte sectors."""
    axes, size = problem.a.k_axes, problem.a.size
    layouts = {"direct": problem} if is_usable(problem) else {}
    if not layouts or problem.a.run * size < 16 or (problem.channels * size < 64 and problem.taps > 1):
        kept = {"padded": len(axes) - 1} | ({"folded": 1} if len(axes) == 3 else {})
        kept |= {"im2col": 0} if len(axes) > 1 else {}
        copies = {name: with_aligned_k(problem, 32 // size, count) for name, count in kept.items()}
        layouts |= {name: copy for name, copy in copies.items() if is_usable(copy)}
    return layouts


def k_layouts(problem: Contraction) -> tuple[str, ...]:
    """Those worth suggesting."""
    return ("direct",) if problem.a.run * problem.a.size >= 16 else ("padded", "folded", "im2col")
