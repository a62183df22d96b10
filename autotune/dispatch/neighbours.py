"""Finds the logged workloads that are most like a task. It reads their keys, and builds no definition."""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from autotune.logs.best import LogIndex
from autotune.logs.files import Entry
from autotune.logs.record import Target
from autotune.operators.conv2d import output_size
from autotune.operators.products import CONVOLUTIONS, PRODUCTS
from autotune.operators.projection import all_columns
from autotune.operators.task import Task
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import ceil_div

_OTHER_MODEL = 1.5  # as far as a product with 4.5 times the rows
_SIBLING = 0.2
_MOST_NEIGHBOURS = 36
_NOT_SIZES = ("perm", "axes")


class Neighbour(NamedTuple):
    distance: float
    task: Task
    entries: list[Entry]  # of one device model


class _Place(NamedTuple):
    family: Hashable  # a config is only lent within it
    point: tuple[float, ...]


_Table = dict[Hashable, dict[Target, list[tuple[tuple[float, ...], Task, list[Entry]]]]]
_tables: WeakKeyDictionary[LogIndex, dict[tuple[str, ...], _Table]] = WeakKeyDictionary()


def neighbours(task: Task, device: DeviceInfo, logs: Iterable[LogIndex]) -> list[Neighbour]:
    """Of devices of the same kind, the closest first."""
    family, point = _place(task)
    found: list[tuple[float, Task, list[Entry]]] = []
    for log in logs:
        for target, places in _table(log, task.op).get((device.kind, family), {}).items():
            apart = 0 if target.is_model_of(device) else _SIBLING if target.is_sibling_of(device) else _OTHER_MODEL
            found += [(math.dist(point, other_point) + apart, other, entries) for other_point, other, entries in places]
    return [Neighbour(*each) for each in heapq.nsmallest(_MOST_NEIGHBOURS, found, key=itemgetter(0))]


def distance(one: Task, other: Task) -> float:
    """Infinite where neither could lend the other a config."""
    (family, point), (other_family, other_point) = _place(one), _place(other)
    is_related = family == other_family and (one.op == other.op or {one.op, other.op} <= set(PRODUCTS))
    return math.dist(point, other_point) if is_related else math.inf


def _table(log: LogIndex, op: str) -> _Table:
    prefixes = tuple(f"{each}:" for each in (PRODUCTS if op in PRODUCTS else (op,)))
    tables = _tables.setdefault(log, {})
    if prefixes not in tables:
        table: _Table = defaultdict(lambda: defaultdict(list))
        for workload in (each for each in log.workloads() if each.startswith(prefixes) and each not in log.ranges):
            with suppress(WorkloadError):  # a user's operator has other keys by now
                family, point = _place(other := Task.parse(workload))
                for entries in log.groups(workload):
                    target = entries[0].record.input.target
                    table[target.kind, family][target].append((point, other, entries))
        tables[prefixes] = table
    return tables[prefixes]


@lru_cache(maxsize=4096)
def _place(task: Task) -> _Place:
    if task.op == "attention":
        return _attention_place(task)
    return _product_place(task) if task.op in PRODUCTS else _keys_place(task)


def _product_place(task: Task) -> _Place:
    """The weights say how much a difference changes the best config. Products share their cores, so all lend to all."""
    keys, size = task.values, SIZES[task.values.get("input_dtype") or task.dtype]
    if task.op in CONVOLUTIONS:
        batch, taps, run = keys["groups"], math.prod(keys["kernel"]), keys["ci"] // keys["groups"]
        m, n = keys["n"] * math.prod(output_size(keys)), keys["co"] // batch
        if task.op == "conv2d_transpose":  # its phases are columns
            taps = math.prod(map(ceil_div, keys["kernel"], keys["stride"]))
            m, n = keys["n"] * keys["h"] * keys["w"], n * math.prod(keys["stride"])
        is_window = batch > 1 and run <= 16  # too narrow for a matrix product: its vectors run across the groups
    else:
        batch, taps, run, m, n, is_window = keys.get("b", 1), 1, keys["k"], keys["m"], all_columns(keys), False
    run_bytes = size * (keys["ci"] if is_window else run)
    point = (
        *(0.7 * math.log(extent) for extent in (m, n, batch * m * n)),
        math.log(taps * run),
        0.7 * (taps > 1),
        0.4 * bool(keys["residual"]),
        0.2 * (keys["weight"] == "constant"),
        3.0 * bool(run_bytes % 16),  # no wide load can read it
        0.5 * bool(run_bytes % 128),
    )
    return _Place((size, keys["precision"], keys.get("weight_dtype"), is_window), point)


def _attention_place(task: Task) -> _Place:
    """The head's width sets the registers, and a group's rows and the keys set the tiles."""
    keys, size = task.values, SIZES[task.dtype]
    kv_heads = keys["kv_heads"] or keys["heads"]
    rows = keys["q"] * keys["heads"] // kv_heads
    point = (
        2.0 * math.log(keys["d"]),
        math.log(min(rows, 256)),
        0.7 * math.log(keys["kv"]),
        0.4 * math.log(keys["b"] * kv_heads * rows),
        1.5 * keys["causal"],
        1.0 * bool(keys["mask"]),
        0.2 * keys["kv_lengths"],
        3.0 * bool(size * keys["d"] % 16),  # no wide load can read it
    )
    return _Place(size, point)


def _keys_place(task: Task) -> _Place:
    """Sizes may differ, and everything else must be equal."""
    family: list[object] = []
    sizes: list[int] = []
    for name, value in task.values.items():
        if type(value) is int:
            family.append(name)
            sizes.append(value)
        elif type(value) is tuple and name not in _NOT_SIZES and all(type(part) is int for part in value):
            family.append((name, len(value)))
            sizes += value
        elif type(value) is not float:
            family.append((name, value))
    return _Place(tuple(family), tuple(math.log1p(abs(size)) for size in sizes))
