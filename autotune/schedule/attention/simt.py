"""Knobs of attention on plain multiply-adds. A `team` of threads shares each row."""

from collections.abc import Iterator
from functools import partial

from autotune.codegen.kernels.attention.problem import Attention
from autotune.codegen.kernels.attention.simt import SimtAttention
from autotune.codegen.plan import Stage
from autotune.schedule.attention.common import Core, choose_heads, has_fixed_widths
from autotune.schedule.attention.cooperative import pipelined, pipelines
from autotune.schedule.attention.mma import MMA
from autotune.schedule.knobs import Config, Knobs, covering
from autotune.spec.device import DeviceInfo
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import highest


def _applies(problem: Attention, device: DeviceInfo) -> bool:
    return not device.is_cpu and has_fixed_widths(problem)


def _stages(problem: Attention, device: DeviceInfo, knobs: Knobs) -> list[Stage]:
    threads = knobs.choice("threads", [n for n in (16, 32, 64, 128, 256) if n <= device.max_threads])
    team = knobs.choice("team", [n for n in (4, 8, 16, 32) if n <= threads])
    teams, queries = threads // team, highest(problem.query.extent)
    thread_rows = knobs.choice("thread_rows", covering((1, 2, 4, 8), ceil_div(queries * problem.group, teams)))
    heads = choose_heads(problem, knobs, teams * thread_rows)
    thread_keys = knobs.choice("thread_keys", covering((1, 2, 4, 8), ceil_div(highest(problem.key.extent), team)))
    shape = (threads, teams * thread_rows, team * thread_keys, heads)
    return pipelined(partial(SimtAttention, team=team), problem, device, knobs, "float32", shape)


_SHAPES = ((128, 8, 8, 4), (128, 8, 4, 8), (128, 8, 4, 4), (256, 16, 8, 4), (256, 16, 4, 4), (128, 16, 8, 2))
_SMALL_SHAPES = ((128, 16, 4, 2), (128, 16, 2, 1), (128, 32, 1, 1), (64, 8, 2, 2), (64, 16, 1, 1), (64, 8, 1, 1))
_LEAST_SHAPES = ((32, 8, 1, 1), (16, 4, 1, 1))  # for long lines in little shared memory


def _suggest(problem: Attention, device: DeviceInfo) -> Iterator[Config]:
    if MMA.applies(problem, device) and problem.depth.extent % 2 == problem.column.extent % 2 == 0:
        return  # only long lines of an odd length can be too much for tensor cores
    is_tall = problem.query.extent * problem.group > 16
    for threads, team, rows, keys in _SHAPES * is_tall + _SMALL_SHAPES + _LEAST_SHAPES:
        for rest in pipelines(problem, device, threads // team * rows):
            yield {**rest, "threads": threads, "team": team, "thread_rows": rows, "thread_keys": keys}


SIMT = Core("simt", _applies, _stages, _suggest)
