"""The `nearest` fallback: adapts the best configs of similar workloads, and picks one without measuring.

The shipped model picks where it can. The roofline estimate alone would pick much what the default rule does. A record
shows a plan that really is fast, so without that model a candidate is also judged by how closely it repeats that plan:
as many waves of blocks, and the same bottleneck.
"""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from autotune.codegen.kernels.source import source_digest
from autotune.codegen.plan import Plan
from autotune.codegen.profile import Illegal
from autotune.dispatch.descent import descend
from autotune.dispatch.neighbours import Neighbour, neighbours
from autotune.dispatch.prior import Prior, shipped_prior
from autotune.logs.best import LogIndex, ranked
from autotune.logs.files import Entry
from autotune.logs.record import Record
from autotune.operators.products import PRODUCTS
from autotune.operators.task import Task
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
# Without a prior: the knobs that fit a config to a shape, and how many options away each is tried.
_REFITTED = {"tile_n": 2, "tile_m": 1, "split_k": 1, "spread_rows": 1, "rows": 1, "row_tiles": 1, "tile_w": 1}
_REFITTED |= {"tile_kv": 4, "split_kv": 3, "groups": 1, "heads": 1, "resident": 1, "order": 1}
_SHARES = ("arithmetic_share", "cache_share", "memory_share", "latency_share")
_SAMPLED_DEFAULTS, _DRAWN_DEFAULTS = 6, 24  # of each schedule's suggestions: legal ones, and in all
_HOPELESS = 3  # times too slow, after two samples of a schedule
_DEFAULT_HANDICAP = 1.3  # the default rule picks by the estimate, and so profits from its errors


class Adapted(NamedTuple):
    candidate: Candidate
    record: Record | None  # none if one of the default rule's configs led to it


class _Donor(NamedTuple):
    record: Record
    distance: float
    plan: Plan  # of the record, on its own workload
    schedule: str  # that takes it here


_Offer = tuple[Candidate, _Donor]


def twins_of(task: Task) -> dict[Task, str]:
    """The same workload with the other `weight` setting, and without its batch norm. Each with the difference."""
    if task.op not in PRODUCTS or task.values.get("weight_dtype"):
        return {}
    text = str(task)
    other = text.replace(",weight=constant", "") if task.weight == "constant" else f"{text},weight=constant"
    plain = {Task.parse(text.replace(",batch_norm=true", "")): "batch_norm"} if task.values.get("batch_norm") else {}
    return {Task.parse(other): "weight=constant"} | plain


def nearest(space: Space, logs: Sequence[LogIndex]) -> Adapted | None:
    """None where no record is close, none is legal here, or the default config promises far more."""
    if checked := _from_sibling(space, logs) or _from_twin(space, logs):
        return checked
    task = space.task
    close = [each for each in neighbours(task, space.device, logs) if each.distance <= _FARTHEST]
    prior = shipped_prior(space.device) if close and task.op in (*PRODUCTS, "attention") else None
    if prior and (rated := _by_prior(space, close, prior)):
        return rated
    # Their default rules beat another shape's config, so only another card's is lent.
    if task.op == "attention" or (task.op == "contiguous" and not space.device.is_cpu):
        close = [each for each in close if each.task == task]
    count = _DONORS if task.op in PRODUCTS else _SKETCH_DONORS
    donors = list(itertools.islice(filter(None, (_donor(space, each) for each in close)), count))
    offers = [(plain, donor) for donor in donors if (plain := space.adapt(donor.schedule, donor.record.config.knobs))]
    if not offers:
        return None
    promising = [offer for _, offer in _by_estimate(offers)[:_REFITTED_DONORS]]
    offers += [(moved, donor) for plain, donor in promising for moved in _refitted(space, plain, donor)]
    candidate, donor = _cheapest(_by_estimate(offers), donors)
    if _default_beats(space, candidate.plan.estimated_seconds / _DEFAULT_HANDICAP):
        return None
    return Adapted(candidate, donor.record)


def _by_prior(space: Space, close: Sequence[Neighbour], prior: Prior) -> Adapted | None:
    """None unless it knows the kinds of kernel that the closest records have."""
    lent: dict[Candidate, Record] = {}
    closest: dict[Task, Neighbour] = {}  # two cards' records of a workload are much alike
    for neighbour in close:
        closest.setdefault(neighbour.task, neighbour)
    for neighbour in closest.values():
        for record, schedule in itertools.islice(_lendable(space, neighbour), 1):
            if candidate := space.adapt(schedule, record.config.knobs):
                lent[candidate] = record
    if not lent or not all(prior.knows(each.plan) for each in [*lent][:_DONORS]):
        return None
    defaults = _sampled_defaults(space, min(each.plan.estimated_seconds for each in lent))
    _, best, start = descend(space, prior, [each for each in (*lent, *defaults) if prior.knows(each.plan)])
    return Adapted(best, lent.get(start))


def _from_sibling(space: Space, logs: Sequence[LogIndex]) -> Adapted | None:
    """If the config builds here unchanged."""
    groups = (group for log in logs for group in log.groups(str(space.task)))
    for entry in (entry for group in groups for entry in ranked(group)[:1]):
        given, config = entry.record.input, entry.record.config
        if given.target.is_sibling_of(space.device) and given.definition == space.task.digest:
            found = _first_that_builds(space, [entry])
            if found and config.knobs.items() <= found.candidate.knobs.items():
                return found
    return None


def _from_twin(space: Space, logs: Sequence[LogIndex]) -> Adapted | None:
    groups = (log.entries(twin, space.device) for twin in twins_of(space.task) for log in logs)
    return _first_that_builds(space, (each for group in groups for each in ranked(group)))


def _first_that_builds(space: Space, entries: Iterable[Entry]) -> Adapted | None:
    """Any schedule will do, because a trial has checked it on this very shape."""
    for record in (entry.record for entry in entries):
        candidate = space.adapt(record.config.schedule, record.config.knobs)
        if candidate and record.config.source in ("", source_digest(candidate.plan.stages)):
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
        return next((each for each in sketches(task, device) if each.name == name and each.may_be_default), None)
    if template != "sketch" and not any(each.name == name and each.may_be_default for each in templates()):
        return None
    return next(_sound_templates(task, device, core), None)


def _lendable(space: Space, neighbour: Neighbour) -> Iterator[tuple[Record, str]]:
    """The neighbour's best record of each schedule, with the schedule that takes it here. The best comes first."""
    records = [entry.record for entry in ranked(neighbour.entries)]
    for name in dict.fromkeys(record.config.schedule for record in records):
        if schedule := _counterpart(name, space.task, space.device):
            yield next(record for record in records if record.config.schedule == name), schedule.name


def _donor(space: Space, neighbour: Neighbour) -> _Donor | None:
    for record, schedule in _lendable(space, neighbour):
        if plan := _plan_of(record, neighbour.task, space.device):
            return _Donor(record, neighbour.distance, plan, schedule)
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


def _by_estimate(offers: list[_Offer]) -> list[tuple[float, _Offer]]:
    """By the logarithm of a time, which the donor's own corrects."""
    times = [math.log(own.plan.estimated_seconds) + 0.3 * _correction(own, donor) for own, donor in offers]
    costs = (time + 0.05 * (offer[1].distance + _changes(*offer)) for time, offer in zip(times, offers, strict=True))
    return sorted(zip(costs, offers, strict=True), key=lambda each: each[0])


def _cheapest(offers: list[tuple[float, _Offer]], donors: list[_Donor]) -> _Offer:
    """With penalties for straying from what was measured."""
    best, lowest = offers[0][1], math.inf
    for floor, offer in offers:
        if floor >= lowest:  # penalties only add
            break
        if (cost := floor + _penalty(*offer, donors)) < lowest:
            best, lowest = offer, cost
    return best


def _correction(candidate: Candidate, donor: _Donor) -> float:
    is_measured_here = donor.record.input.target.is_model_of(candidate.plan.device)
    return math.log(donor.record.seconds / donor.plan.estimated_seconds) * is_measured_here


def _penalty(candidate: Candidate, donor: _Donor, donors: list[_Donor]) -> float:
    ours, theirs = candidate.plan.features, donor.plan.features
    peers = [each for each in donors if each.schedule == donor.schedule]  # they vote, the closest loudest
    return (
        0.3 * sum(abs(ours[share] - theirs[share]) for share in _SHARES)
        + 0.3 * abs(math.log(ours["waves"] / theirs["waves"]))
        + 0.03 * fmean([_changes(candidate, each) for each in peers], [math.exp(-each.distance) for each in peers])
    )


def _changes(candidate: Candidate, donor: _Donor) -> int:
    theirs = donor.record.config.knobs  # which has a knob's first option where it lacks the knob
    return sum(value != theirs.get(name, candidate.options[name][0]) for name, value in candidate.knobs.items())


def _sampled_defaults(space: Space, seconds: float) -> Iterator[Candidate]:
    """Of the default rule's configs, as rivals to that estimate. Planning them all would take longer than a choice."""
    for schedule in _sound_templates(space.task, space.device):
        configs, estimates = list(schedule.suggest(space.task, space.device)), []
        drawn = random.Random(0).sample(configs, min(len(configs), _DRAWN_DEFAULTS))
        for candidate in filter(None, (space.adapt(schedule.name, config) for config in drawn)):
            yield candidate
            estimates.append(candidate.plan.estimated_seconds)
            if len(estimates) == _SAMPLED_DEFAULTS or (len(estimates) > 1 and min(estimates) > _HOPELESS * seconds):
                break


def _default_beats(space: Space, seconds: float) -> bool:
    sample = _sampled_defaults(space, seconds)
    try:
        first = next(sample, None) or space.default
    except NoKernelError:
        return False
    return any(each.plan.estimated_seconds < seconds for each in itertools.chain([first], sample))
