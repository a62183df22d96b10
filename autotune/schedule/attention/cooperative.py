"""The knobs that attention's simt and mma cores share."""

import itertools
from collections.abc import Callable, Iterator

from autotune.codegen.kernels.attention.cooperative import Cooperative
from autotune.codegen.kernels.attention.loader import sides_of
from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.plan import Stage
from autotune.schedule.attention.common import choose_tiling, filling_splits, with_merge
from autotune.schedule.knobs import Config, Knobs
from autotune.spec.device import DeviceInfo
from autotune.spec.sizes import highest


def pipelined(
    stage: Callable[..., Cooperative],
    problem: Attention,
    device: DeviceInfo,
    knobs: Knobs,
    dtype: str,
    shape: tuple[int, ...],
) -> list[Stage]:
    """`shape` is a block's threads, rows, keys and heads, and `dtype` that of its shared tiles."""
    threads, rows, tile_kv, heads = shape
    tiling = choose_tiling(problem, device, knobs, rows // heads, tile_kv, heads)
    _, keys, _ = sides_of(problem)
    is_async = (
        device.has_mma and keys.tensor.dtype == dtype and keys.run * keys.size >= 4 and not problem.k.data_indices
    )
    has_steps = tiling.most_steps > 1
    stages = knobs.choice("stages", (1, 2, 3, 4)[: 4 if is_async else 2] if has_steps else (1,))
    may_be_lazy = has_steps and problem.has_softmax and device.kind == "cuda"
    lazy = knobs.choice("lazy", (False, True) if may_be_lazy else (False,))
    core = stage(problem, rows, tile_kv, heads, tiling.splits, tiling.longest_first, threads, stages, is_async, lazy)
    return with_merge(tiling, device, core)


def pipelines(problem: Attention, device: DeviceInfo, rows: int) -> Iterator[Config]:
    """For tiles of that many rows. A short tile waits for memory, so it is given more stages."""
    rows = min(rows, highest(problem.query.extent) * problem.group)
    for splits, stages in itertools.product(filling_splits(problem, device, rows), (1, 3 if rows <= 16 else 2)):
        yield {"split_kv": splits, "stages": stages, "heads": problem.group, "order": "longest", "overlap": "start"}
