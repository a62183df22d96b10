"""Chooses a config for a task: from the logs in force, the shipped ones, a similar record, or the default rule."""

import shlex
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, cast

from autotune.dispatch.cover import Cover, fewest, logged_cover, logged_ranges
from autotune.dispatch.nearest import nearest, twins_of
from autotune.dispatch.points import anchors
from autotune.dispatch.records import from_logs
from autotune.dispatch.scope import log_option, logs_for_calls, scopes
from autotune.dispatch.untuned import untuned
from autotune.logs.best import LogIndex
from autotune.logs.hub import shipped_logs
from autotune.logs.record import Record
from autotune.operators.task import Task
from autotune.runtime.targets import describe, resolve
from autotune.schedule.knobs import KnobValue
from autotune.schedule.space import Candidate, Space
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import NotTunedError
from autotune.spec.program import Program

Origin = Literal["log", "shipped", "nearest", "default"]


@dataclass(frozen=True)
class Choice:
    """What runs for a task, and where that config came from."""

    task: Task
    schedule: str
    knobs: dict[str, KnobValue]
    origin: Origin
    device: str
    donor: str | None = None  # the workload whose record `nearest` adapted, or the range whose record serves
    # For a range, each config with the largest sizes that it serves, in order. The fields above are the last one's.
    cover: tuple[tuple[dict[str, int], str, dict[str, KnobValue]], ...] = ()


class Fallback(NamedTuple):
    candidate: Candidate
    origin: Origin
    donor: Record | None = None


def fallback(space: Space, logs: tuple[LogIndex, ...] = ()) -> Fallback:
    """What runs where no applied log has the task. Besides the shipped records, those of `logs` may be adapted."""
    if space.task.point:
        tuned = from_logs(space.at_point, logs, most_warnings=0)
        fixed = Fallback(tuned, "nearest") if tuned else fallback(space.at_point, logs)
        adopted = space.adopt(fixed.candidate) if fixed.candidate.schedule.may_be_default else None
        if not adopted:
            return Fallback(space.default, "default")
        return Fallback(adopted, "default" if fixed.origin == "default" else "nearest", fixed.donor)
    if not space.task.digest:  # nothing is shipped for a user's workload
        shipped = shipped_logs(space.device)
        # A record may need a newer driver. The user cannot mend it, and is told that the workload is not tuned.
        if candidate := from_logs(space, (shipped,), most_warnings=0):
            return Fallback(candidate, "shipped")
        logs = (*logs, shipped)
    if adapted := nearest(space, logs):
        return Fallback(adapted.candidate, "nearest" if adapted.record else "default", adapted.record)
    return Fallback(space.default, "default")


def logged(space: Space, logs: tuple[LogIndex, ...]) -> tuple[Candidate, str | None] | None:
    """The config of a fixed task's own records, or else that of a range's, with that range."""
    return (tuned, None) if (tuned := from_logs(space, logs)) else from_ranges(space, logs)


def from_ranges(space: Space, logs: tuple[LogIndex, ...]) -> tuple[Candidate, str] | None:
    task, device = space.task, space.device
    for whole in logged_ranges(logs):
        if (sizes := whole.sizes_of(task)) and (serving := logged_cover(whole, device, logs).serving(sizes)):
            return serving.at(sizes), str(whole)
    return None


def completed(cover: Cover, device: DeviceInfo, logs: tuple[LogIndex, ...]) -> tuple[Cover, Origin]:
    """With fallbacks for the sizes beyond its points."""
    task, shipped = cover.task, logged_cover(cover.task, device, (shipped_logs(device),))
    if shipped.is_whole and not cover.parts:
        return shipped, "shipped"
    missing = [point for point in anchors(task) if not cover.serving(point)]
    fallbacks = [fallback(Space(task.pointed(point), device), logs) for point in missing]
    return Cover(task, cover.parts + fewest([each.candidate for each in fallbacks])), fallbacks[0].origin


def choose(task: Task, device: DeviceInfo, target: str) -> tuple[Choice, Candidate]:
    """For a fixed task. `target` is how the tuning command would name the device."""
    space, logs = Space(task, device), logs_for_calls()
    if found := logged(space, logs):
        return _choice(task, found[0], "log", found[1]), found[0]
    _refuse_if_strict(task, device, target)
    candidate, origin, donor = fallback(space, logs)
    if origin != "shipped":
        _report(task, device, target, _described(space, donor))
    return _choice(task, candidate, origin, donor.input.workload if donor else None), candidate


def choose_cover(task: Task, device: DeviceInfo, target: str) -> tuple[Choice, Cover]:
    """For a range. Where its records end below its highest sizes, fallbacks serve the rest."""
    logs, origin = logs_for_calls(), cast(Origin, "log")
    cover = logged_cover(task, device, logs)
    if not cover.is_whole:
        _refuse_if_strict(task, device, target)
        cover, origin = completed(cover, device, logs)
        if origin != "shipped":
            _report(task, device, target, "default configs" if origin == "default" else "adapted configs")
    parts = tuple((dict(each.plan.point or {}), each.schedule.name, dict(each.knobs)) for each in cover.parts)
    return replace(_choice(task, cover.parts[-1], origin), cover=parts), cover


def choose_program(task: Task, device: DeviceInfo, target: str, for_views: bool = False) -> tuple[Choice, Program]:
    if task.ranges:
        choice, cover = choose_cover(task, device, target)
        return choice, cover.program(for_views)
    choice, candidate = choose(task, device, target)
    return choice, candidate.plan.program(for_views)


def _choice(task: Task, candidate: Candidate, origin: Origin, donor: str | None = None) -> Choice:
    return Choice(task, candidate.schedule.name, dict(candidate.knobs), origin, candidate.plan.device.name, donor)


def _remedy(task: Task, target: str) -> str:
    imports = ["--import", "YOUR_FILE.py"] if task.digest else []
    return f"To tune it: autotune tune {shlex.join([str(task), '--target', target, *imports, *log_option()])}"


def _refuse_if_strict(task: Task, device: DeviceInfo, target: str) -> None:
    if scopes()[0].strict:
        raise NotTunedError(f"{task} is not tuned for {device.name} in any applied log. {_remedy(task, target)}")


def _report(task: Task, device: DeviceInfo, target: str, instead: str) -> None:
    if not scopes()[0].collectors:
        message = f"{task} is not tuned for {device.name}, so it runs {instead}. {_remedy(task, target)}"
        untuned.report((task, device.name), message)


def _described(space: Space, donor: Record | None) -> str:
    if not donor:
        return "a default config"
    text, target = f"a config adapted from {donor.input.workload}", donor.input.target
    if not target.is_model_of(space.device):
        return f"{text} on {target.device} with {target.compute_units or 'unknown'} compute units"
    keys = (key for twin, key in twins_of(space.task).items() if str(twin) == donor.input.workload)
    return text + "".join(f", which differs only in {key}" for key in keys)


def explain(task: Task | str, target: str | None = None) -> Choice:
    """What `build` or an operator would run now, without compiling it."""
    chosen, task = resolve(target), Task.parse(task)
    return (choose_cover if task.ranges else choose)(task, describe(chosen), str(chosen))[0]
