"""Keeps the parts of a fusion where the logs in force have them, and either lack the whole or show it slower."""

import math
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache, partial, reduce
from operator import and_, or_
from typing import NamedTuple

from autotune.dispatch.choice import from_ranges
from autotune.dispatch.cover import logged_cover
from autotune.dispatch.records import from_logs
from autotune.dispatch.scope import Rivals, logs_for_calls
from autotune.logs.best import ranked
from autotune.networks.fusion import fuse
from autotune.networks.graph import Graph, Value
from autotune.networks.joining import IF_MEASURED, JOINS
from autotune.networks.lowering import lower
from autotune.networks.patterns import Match
from autotune.operators.task import Task
from autotune.schedule.space import Space
from autotune.spec.device import DeviceInfo
from autotune.spec.sizes import variables

_STEP_SECONDS = 0.5e-6  # that a kernel takes longer between others than alone, where its calls overlap each other


class Variant(NamedTuple):
    """A network with some fusions left apart. It has a task for each step."""

    matches: Sequence[Match]
    needed: Sequence[Task]  # that a log should have
    others: Sequence[Task] = ()


def best_apart(variant: Callable[[Set[Match]], Variant], device: DeviceInfo) -> frozenset[Match]:
    """A fusion also changes the tasks around it, so whole networks are compared."""
    logs, apart, variant = logs_for_calls(), frozenset[Match](), cache(variant)
    if not any(logs) or not (best := variant(apart)).matches:
        return apart

    @cache
    def seconds(task: Task) -> float | None:
        """NaN for what a range serves, which has no one time."""
        if task.ranges:
            return math.nan if logged_cover(task, device, logs).is_whole else None
        space = Space(task, device)
        if log := next((each for each in logs if from_logs(space, (each,), most_warnings=0)), None):
            return ranked(log.entries(task, device))[0].record.seconds
        return math.nan if from_ranges(space, logs) else None

    def lacking(*tasks: Task) -> set[Task]:
        return {task for task in tasks if seconds(task) is None}

    def is_better(new: Variant, old: Variant) -> bool:
        ours, theirs = ([*each.needed, *each.others] for each in (new, old))
        if lacking(*ours) != lacking(*theirs):
            return lacking(*new.needed) < lacking(*old.needed)
        saved = sum(seconds(task) or 0 for task in theirs) - sum(seconds(task) or 0 for task in ours)
        return saved > (len(ours) - len(theirs)) * _STEP_SECONDS

    def time_without(match: Match) -> float:
        own = variant(frozenset([match]))
        total = sum(math.nan if (each := seconds(task)) is None else each for task in (*own.needed, *own.others))
        return math.inf if math.isnan(total) else total

    matches = set(best.matches)
    for match in sorted(best.matches, key=time_without):  # or a gate would go for the fault of its norm
        if is_better(other := variant(apart | {match}), best):
            apart, best = apart | {match}, other
        matches.update(other.matches)
    if not lacking(*best.needed):
        return apart
    # Neighbours' parts may share a task, and parts may fuse otherwise.
    while True:
        all_apart = frozenset(match for match in matches if match[0] not in IF_MEASURED)
        if matches.issuperset((other := variant(all_apart)).matches):
            return all_apart if is_better(other, best) else apart
        matches.update(other.matches)


def logged_apart(graph: Graph, residuals: bool, device: DeviceInfo) -> frozenset[Match]:
    """For `fuse`."""
    return best_apart(partial(_variant, graph, residuals), device)


def rivals_of(graph: Graph, residuals: bool) -> tuple[Rivals, ...]:
    """Of a graph that is not fused yet. A range has none, as its records give no one time to compare."""
    is_fixed = not variables(*(length for value in graph.inputs.values() for length in value.shape))
    return (partial(rivals_among, partial(_variant, _copy(graph), residuals)),) if is_fixed else ()


def rivals_among(variant: Callable[[Set[Match]], Variant]) -> Counter[Task]:
    """What differs if a join is made the other way. The parts of attention and of norms are never the faster."""
    usual = variant(set())
    others = [variant({match}) for match in usual.matches if match[0] in JOINS]
    counts = [Counter([*each.needed, *each.others]) for each in (usual, *others)]
    return reduce(or_, counts) - reduce(and_, counts)


def _variant(graph: Graph, residuals: bool, apart: Set[Match]) -> Variant:
    matches = fuse(own := _copy(graph), residuals, apart)
    return Variant(matches, [step.task for step in lower(own).steps] if matches else [])


def _copy(graph: Graph) -> Graph:
    """Passes change nodes and values in place."""

    @cache
    def own(value: Value) -> Value:
        return value and replace(value)

    nodes = [
        replace(n, inputs=[*map(own, n.inputs)], output=own(n.output), settings={**n.settings}, folds=[*n.folds])
        for n in graph.nodes
    ]
    inputs = {name: own(value) for name, value in graph.inputs.items()}
    return replace(graph, inputs=inputs, outputs=[*map(own, graph.outputs)], nodes=nodes)
