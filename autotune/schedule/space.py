"""The configs of one task on one device, over all the schedules that compete for it."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.codegen.plan import OVERLAPS, Plan
from autotune.codegen.profile import Illegal
from autotune.language.task import Task
from autotune.schedule.knobs import Chooser, Config, Knobs, KnobValue, closest_to, exactly
from autotune.schedule.registry import Schedule, all_schedules
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import NoKernelError

_DRAWS = 3000  # before a space with no legal config is given up
_ILLEGAL_RUN = 20000  # likewise, in a walk over the grid


@dataclass(frozen=True, eq=False)
class Candidate:
    schedule: Schedule
    knobs: dict[str, KnobValue]
    options: dict[str, Sequence[KnobValue]]
    plan: Plan

    @cached_property
    def key(self) -> tuple[str, frozenset[tuple[str, KnobValue]]]:
        return self.schedule.name, frozenset(self.knobs.items())


class Space:
    def __init__(
        self, task: Task, device: DeviceInfo, schedules: Sequence[Schedule] | None = None, fixed: Config | None = None
    ) -> None:
        """`fixed` knobs keep one value, and schedules that lack them drop out."""
        self.task, self.device = task, device
        offered = all_schedules() if schedules is None else schedules
        self.schedules = [schedule for schedule in offered if schedule.op == task.op and schedule.applies(task, device)]
        self._fixed = fixed or {}
        self._refusals: Counter[str] = Counter()

    def _make(self, schedule: Schedule, knobs: Knobs) -> Candidate:
        stages = schedule.stages(self.task, self.device, knobs)
        overlap = knobs.choice("overlap", OVERLAPS) if self.device.has_dependent_launch else None
        if absent := self._fixed.keys() - knobs.values.keys():
            raise Illegal(f"no knob named {min(absent)}")
        return Candidate(
            schedule, knobs.values, knobs.options, Plan(self.task.definition, self.device, stages, overlap)
        )

    def _try(self, schedule: Schedule, choose: Chooser) -> Candidate | None:
        try:
            return self._make(schedule, Knobs(choose, self._fixed))
        except Illegal as refusal:
            self._refusals[str(refusal)] += 1
            return None

    def restore(self, name: str, config: Config) -> Candidate:
        """A stored config. Raises `Illegal` with the reason where it does not build here."""
        schedule = next((schedule for schedule in self.schedules if schedule.name == name), None)
        if schedule is None:
            raise Illegal(f"there is no schedule {name!r} for this workload and device")
        candidate = self._make(schedule, Knobs(exactly(config), self._fixed))
        if unknown := config.keys() - candidate.knobs.keys():
            raise Illegal(f"{name} has no knob {min(unknown)!r}")
        return candidate

    def adapt(self, schedule: Schedule, config: Config) -> Candidate | None:
        """The closest thing here to a config from elsewhere, if that is legal."""
        return self._try(schedule, closest_to(config)) if schedule in self.schedules else None

    @cached_property
    def suggestions(self) -> list[Candidate]:
        """The best estimate first."""
        adapted = (self.adapt(s, config) for s in self.schedules for config in s.suggest(self.task, self.device))
        distinct = {candidate.key: candidate for candidate in adapted if candidate}
        return sorted(distinct.values(), key=lambda candidate: candidate.plan.estimated_seconds)

    @cached_property
    def default(self) -> Candidate:
        sound = [candidate for candidate in self.suggestions if candidate.schedule.may_be_default]
        if found := sound or self.sample(random.Random(0), 32, _DRAWS):
            return min(found, key=lambda c: (not c.schedule.may_be_default, c.plan.estimated_seconds))
        reasons = "; ".join(reason for reason, _ in self._refusals.most_common(4)) or "no schedule applies"
        raise NoKernelError(f"no legal config for {self.task} on {self.device.name}: {reasons}")

    def sample(self, rng: random.Random, count: int, draws: int | None = None) -> list[Candidate]:
        """Up to `count` legal configs, from schedules drawn evenly."""

        def draw() -> Candidate | None:
            return self._try(rng.choice(self.schedules), lambda _, options: rng.choice(options))

        attempts = (draws or 20 * count) if self.schedules else 0
        return list(itertools.islice(filter(None, (draw() for _ in range(attempts))), count))

    def mutate(self, parent: Candidate, rng: random.Random, changes: int) -> Candidate | None:
        """Moves some knobs, mostly to a neighbouring option. Knobs that depend on them follow."""
        config = dict(parent.knobs)
        free = [name for name, options in parent.options.items() if len(options) > 1]
        for name in rng.sample(free, min(changes, len(free))):
            options = parent.options[name]
            position = options.index(config[name])
            reach = 1 if rng.random() < 0.6 else len(options)
            config[name] = rng.choice([*options[max(0, position - reach) : position], *options[position + 1 :][:reach]])
        nearest = closest_to(config)
        return self._try(
            parent.schedule, lambda name, opts: nearest(name, opts) if name in config else rng.choice(opts)
        )

    def grid(self) -> Iterator[Candidate]:
        """Every legal config in order, the schedules taking turns."""
        for turn in itertools.zip_longest(*map(self._walk, self.schedules)):
            yield from filter(None, turn)

    def _walk(self, schedule: Schedule) -> Iterator[Candidate]:
        odometer: list[int] = []
        sizes: list[int] = []

        def choose(_: str, options: Sequence[Any]) -> Any:
            sizes.append(len(options))
            if len(odometer) < len(sizes):
                odometer.append(0)
            return options[odometer[len(sizes) - 1]]

        illegal_run = 0
        while illegal_run < _ILLEGAL_RUN:
            sizes.clear()
            candidate = self._try(schedule, choose)
            illegal_run = 0 if candidate else illegal_run + 1
            if candidate:
                yield candidate
            while odometer and odometer[-1] + 1 == sizes[len(odometer) - 1]:
                odometer.pop()
            if not odometer:
                return
            odometer[-1] += 1
