"""The `nearest` fallback: adapts the best configs of similar workloads, and picks one without measuring.

The roofline estimate alone would pick much what the default rule does. A record shows a plan that really is fast, so
a candidate is also judged by how closely it repeats that plan: as many waves of blocks, and the same bottleneck.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from autotune.codegen.plan import Plan
from autotune.codegen.profile import Illegal
from autotune.language.tail import PRODUCTS
from autotune.language.task import Task
from autotune.logs.best import LogIndex, ranked
from autotune.logs.record import Record
from autotune.ops.neighbours import Neighbour, neighbours
from autotune.schedule.knobs import Knobs, closest_to
from autotune.schedule.registry import Schedule, templates
from autotune.schedule.sketch.derive import sketches
from autotune.schedule.space import Candidate, Space
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import NoKernelError, WorkloadError

_DONORS = 8
_REFITTED_DONORS = 4
_SKETCH_DONORS = 2  # each one's sketches have to be derived
_FARTHEST = 8.0
# The knobs that fit a config to a shape, and how many options away each is tried.
_REFITTED = {"tile_n": 2, "tile_m": 1, "split_k": 1, "spread_rows": 1, "rows": 1, "row_tiles": 1, "tile_w": 1}
_SHARES = ("arithmetic_share", "cache_share", "memory_share", "latency_share")
_SAMPLED_DEFAULTS = 6  # of each schedule's suggestions
_HOPELESS = 3  # times too slow, after two samples of a schedule
_DEFAULT_HANDICAP = 1.3  # the default rule picks by the estimate, and so profits from its errors


class Adapted(NamedTuple):
    candidate: Candidate
    record: Record


class _Donor(NamedTuple):
    record: Record
    distance: float
    plan: Plan  # of the record, on its own workload
    schedule: str  # that takes it here


def twin_of(task: Task) -> Task | None:
    """The same workload with the other `weight` setting."""
    if task.op not in PRODUCTS:
        return None
    text = str(task)
    return Task.parse(text.replace(",weight=constant", "") if task.weight == "constant" else f"{text},weight=constant")


def nearest(space: Space, logs: Sequence[LogIndex]) -> Adapted | None:
    """None where no record is close, none is legal here, or the default config promises far more."""
    if twin := _from_twin(space, logs):
        return twin
    close = (each for each in neighbours(space.task, space.device, logs) if each.distance <= _FARTHEST)
    count = _DONORS if space.task.op in PRODUCTS else _SKETCH_DONORS
    donors = list(itertools.islice(filter(None, (_donor(space, each) for each in close)), count))
    offers = [(plain, donor) for donor in donors if (plain := space.adapt(donor.schedule, donor.record.config.knobs))]
    if not offers:
        return None
    promising = sorted(offers, key=lambda offer: _corrected_estimate(*offer))[:_REFITTED_DONORS]
    offers += [(moved, donor) for plain, donor in promising for moved in _refitted(space, plain, donor)]
    candidate, donor = _cheapest(offers, donors)
    if _default_beats(space, candidate.plan.estimated_seconds / _DEFAULT_HANDICAP):
        return None
    return Adapted(candidate, donor.record)


def _from_twin(space: Space, logs: Sequence[LogIndex]) -> Adapted | None:
    """Any schedule will do, because a trial has checked it on this very shape."""
    twin = twin_of(space.task)
    for record in (entry.record for log in logs if twin for entry in ranked(log.entries(twin, space.device))):
        if candidate := space.adapt(record.config.schedule, record.config.knobs):
            return Adapted(candidate, record)
    return None


def _sound_templates(task: Task, device: DeviceInfo, core: str | None = None) -> Iterator[Schedule]:
    """Those that may run with no trial to check them."""
    own = (each for each in templates() if each.op == task.op and core in (None, each.name.partition(".")[2]))
    return (each for each in own if each.may_be_default and each.applies(task, device))


def _counterpart(name: str, task: Task, device: DeviceInfo) -> Schedule | None:
    """The task's sound schedule that has the knobs of the named one."""
    template, _, core = name.partition(".")
    if template == "sketch" and task.op not in PRODUCTS:
        return next((each for each in sketches(task, device) if each.name == name), None)
    if template != "sketch" and not any(each.name == name and each.may_be_default for each in templates()):
        return None
    return next(_sound_templates(task, device, core), None)


def _donor(space: Space, neighbour: Neighbour) -> _Donor | None:
    """The neighbour's best config that can be lent."""
    records = [entry.record for entry in ranked(neighbour.entries)]
    for name in dict.fromkeys(record.config.schedule for record in records):
        record = next(record for record in records if record.config.schedule == name)
        schedule = _counterpart(name, space.task, space.device)
        if schedule and (plan := _plan_of(record, neighbour.task, space.device)):
            return _Donor(record, neighbour.distance, plan, schedule.name)
    return None


def _plan_of(record: Record, task: Task, like: DeviceInfo) -> Plan | None:
    """None if the record is stale, or of another sort of device. A whole `Space` would cost several times as much."""
    device = replace(like, compute_units=record.input.target.compute_units or like.compute_units)
    knobs = Knobs(closest_to(record.config.knobs), {})
    try:
        schedule = task.digest == record.input.definition and _counterpart(record.config.schedule, task, device)
        plan = Plan(task.definition, device, schedule.stages(task, device, knobs), None) if schedule else None
    except (Illegal, WorkloadError):
        return None
    # A CPU and a GPU share some schedules, but differ in threads.
    return plan if (knobs.values.get("threads", 1) == 1) == (record.config.knobs.get("threads", 1) == 1) else None


def _refitted(space: Space, plain: Candidate, donor: _Donor) -> Iterator[Candidate]:
    """The neighbours of the donor's config in each knob that depends on the shape."""
    config = donor.record.config.knobs
    for name, reach in _REFITTED.items():
        if options := plain.options.get(name):
            position = options.index(plain.knobs[name])
            for value in (*options[max(0, position - reach) : position], *options[position + 1 :][:reach]):
                if moved := space.adapt(donor.schedule, {**config, name: value}):
                    yield moved


def _cheapest(offers: list[tuple[Candidate, _Donor]], donors: list[_Donor]) -> tuple[Candidate, _Donor]:
    """By the logarithm of a time, with penalties for straying from what was measured."""
    best, lowest = offers[0], math.inf
    for floor, offer in sorted(((_corrected_estimate(*offer), offer) for offer in offers), key=lambda each: each[0]):
        if floor >= lowest:  # penalties only add
            break
        if (cost := floor + _penalty(*offer, donors)) < lowest:
            best, lowest = offer, cost
    return best


def _corrected_estimate(candidate: Candidate, donor: _Donor) -> float:
    correction = math.log(donor.record.seconds / donor.plan.estimated_seconds)
    is_measured_here = donor.record.input.target.is_model_of(candidate.plan.device)
    distance = donor.distance + _changes(candidate, donor)
    return math.log(candidate.plan.estimated_seconds) + 0.3 * correction * is_measured_here + 0.05 * distance


def _penalty(candidate: Candidate, donor: _Donor, donors: list[_Donor]) -> float:
    ours, theirs = candidate.plan.features, donor.plan.features
    peers = [each for each in donors if each.schedule == donor.schedule]  # they vote, the closest loudest
    return (
        0.3 * sum(abs(ours[share] - theirs[share]) for share in _SHARES)
        + 0.3 * abs(math.log(ours["waves"] / theirs["waves"]))
        + 0.03 * fmean([_changes(candidate, each) for each in peers], [math.exp(-each.distance) for each in peers])
    )


def _changes(candidate: Candidate, donor: _Donor) -> int:
    return len(candidate.knobs.items() - donor.record.config.knobs.items())


def _default_beats(space: Space, seconds: float) -> bool:
    """By a sample of the default rule's configs: ranking them all would take longer than the rest of the choice."""
    has_samples = False
    for schedule in _sound_templates(space.task, space.device):
        configs, estimates = list(schedule.suggest(space.task, space.device)), []
        for config in random.Random(0).sample(configs, min(len(configs), _SAMPLED_DEFAULTS)):
            if candidate := space.adapt(schedule.name, config):
                estimates.append(candidate.plan.estimated_seconds)
                has_samples = True
                if estimates[-1] < seconds:
                    return True
                if len(estimates) > 1 and min(estimates) > _HOPELESS * seconds:
                    break
    try:
        return not has_samples and space.default.plan.estimated_seconds < seconds
    except NoKernelError:
        return False
