"""The configs of one task on one device, over all the schedules that compete for it."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from autotune.codegen.plan import OVERLAPS, Plan
from autotune.codegen.profile import Illegal
from autotune.operators.task import Task
from autotune.schedule.knobs import Chooser, Config, Knobs, KnobValue, Restrictions, closest_to, exactly
from autotune.schedule.registry import Schedule, templates
from autotune.schedule.sketch.derive import sketches
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import NoKernelError
from autotune.spec.sizes import Sizes

_ADOPTED = 16  # of the suggestions of one schedule for a fixed size
_DRAWS = 3000  # before a space with no legal config is given up
_ILLEGAL_RUN = 20000  # likewise, in a walk over the grid


@dataclass(frozen=True, eq=False)
class Candidate:
    schedule: Schedule
    knobs: dict[str, KnobValue]
    options: dict[str, Sequence[KnobValue]]
    plan: Plan
    implied: dict[str, KnobValue] = field(default_factory=dict)

    @cached_property
    def key(self) -> tuple[str, frozenset[tuple[str, KnobValue]]]:
        return self.schedule.name, frozenset(self.knobs.items())

    def at(self, sizes: Sizes) -> "Candidate":
        """A range's config, planned at another point."""
        return replace(self, plan=self.plan.at(sizes))

    @cached_property
    def kernels(self) -> int:
        """Equal where a sketch and a template have arrived at the same plan."""
        return hash((self.plan.stages, self.plan.overlap))


class Space:
    def __init__(
        self, task: Task, device: DeviceInfo, patterns: Sequence[str] = (), fixed: Restrictions | None = None
    ) -> None:
        """`patterns` pick schedules. A knob `fixed` to one value also rules out the schedules that lack it."""
        self.task, self.device = task, device
        self._patterns, self._fixed = patterns, fixed or {}
        self._needed = {name for name, value in self._fixed.items() if not isinstance(value, list | tuple)}
        self._templates = self._wanted(
            each for each in templates() if each.op == task.op and each.applies(task.whole, device)
        )
        self._refusals: Counter[str] = Counter()
        self._by_schedule: dict[str, list[Candidate]] = {}

    def _wanted(self, schedules: Iterable[Schedule]) -> list[Schedule]:
        return [each for each in schedules if not self._patterns or any(map(each.matches, self._patterns))]

    @cached_property
    def schedules(self) -> list[Schedule]:
        """Templates first. Sketches are derived only when they are needed."""
        return self._templates + self._wanted(sketches(self.task.whole, self.device))

    def _named(self, name: str) -> Schedule | None:
        among = self.schedules if name.startswith("sketch.") else self._templates
        return next((schedule for schedule in among if schedule.name == name), None)

    def _make(self, schedule: Schedule, knobs: Knobs) -> Candidate:
        stages = schedule.stages(self.task.whole, self.device, knobs)
        can_overlap = self.device.has_dependent_launch and schedule.is_generated
        overlap = knobs.choice("overlap", OVERLAPS) if can_overlap else None
        if self._needed and (absent := self._needed - {*knobs.values, *(n.rpartition(".")[2] for n in knobs.values)}):
            raise Illegal(f"no knob named {min(absent)}")
        plan = Plan(self.task.definition, self.device, stages, overlap, self.task.point)
        return Candidate(schedule, knobs.values, knobs.options, plan, knobs.implied)

    def _try(self, schedule: Schedule, choose: Chooser) -> Candidate | None:
        try:
            return self._make(schedule, Knobs(choose, self._fixed))
        except Illegal as refusal:
            self._refusals[str(refusal)] += 1
            return None

    def restore(self, name: str, config: Config) -> Candidate:
        """A stored config. Raises `Illegal` with the reason where it does not build here."""
        schedule = self._named(name)
        if schedule is None:
            raise Illegal(f"there is no schedule {name!r} for this workload and device")
        candidate = self._make(schedule, Knobs(exactly(config), self._fixed))
        if unknown := config.keys() - candidate.knobs.keys():
            raise Illegal(f"{name} has no knob {min(unknown)!r}")
        return candidate

    def adapt(self, name: str, config: Config) -> Candidate | None:
        """The closest thing here to a config from elsewhere, if that is legal."""
        schedule = self._named(name)
        return self._try(schedule, closest_to(config)) if schedule else None

    def adopt(self, fixed: Candidate) -> Candidate | None:
        """A range's closest thing to the config of one size."""
        return self.adapt(fixed.schedule.name, fixed.implied | fixed.knobs)

    @cached_property
    def at_point(self) -> "Space":
        """Of the fixed task that a range is timed at."""
        return Space(self.task.timed, self.device, self._patterns, self._fixed)

    def _suggestions_of(self, schedule: Schedule) -> list[Candidate]:
        if schedule.name not in self._by_schedule:
            adapted: Iterable[Candidate | None]
            if self.task.point and (own := self.at_point._named(schedule.name)):
                adapted = map(self.adopt, self.at_point._suggested([own])[:_ADOPTED])
            else:
                adapted = (self.adapt(schedule.name, each) for each in schedule.suggest(self.task.whole, self.device))
            self._by_schedule[schedule.name] = list(filter(None, adapted))
        return self._by_schedule[schedule.name]

    def _suggested(self, schedules: Iterable[Schedule], more: Iterable[Candidate] = ()) -> list[Candidate]:
        distinct = {each.key: each for each in itertools.chain(*map(self._suggestions_of, schedules), more)}
        return sorted(distinct.values(), key=lambda candidate: candidate.plan.estimated_seconds)

    @cached_property
    def _experiments(self) -> list[Candidate]:
        task, device = self.task.timed if self.task.point else self.task, self.device
        more = (self.adapt(each.name, config) for each in self._templates for config in each.experiments(task, device))
        return list(filter(None, more))

    @cached_property
    def suggestions(self) -> list[Candidate]:
        """With the experiments. The best estimate first."""
        return self._suggested(self.schedules, self._experiments)

    @cached_property
    def first_suggestions(self) -> list[Candidate]:
        """Without the sketches' where a template serves, as they mostly repeat its plans."""
        is_served = self.default.schedule in self._templates
        return self._suggested(self._templates, self._experiments) if is_served else self.suggestions

    @cached_property
    def default(self) -> Candidate:
        """A template's rule where there is one, else a sketch's, else anything legal."""
        sound = self._suggested(each for each in self._templates if each.may_be_default)
        sound = sound or self._suggested(each for each in self.schedules if each.may_be_default)
        if found := sound or self.suggestions + self.sample(random.Random(0), 32, _DRAWS):
            return min(found, key=lambda c: (not c.schedule.may_be_default, c.plan.estimated_seconds))
        unserved = "no schedule applies" + ", and a hand-written kernel serves no range" * bool(self.task.ranges)
        reasons = "; ".join(reason for reason, _ in self._refusals.most_common(4)) or unserved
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
            other = rng.randrange(max(0, position - reach), min(len(options) - 1, position + reach))
            config[name] = options[other + (other >= position)]
        nearest = closest_to(config)
        return self._try(
            parent.schedule, lambda name, opts: nearest(name, opts) if name in config else rng.choice(opts)
        )

    def neighbours(self, parent: Candidate, reach: int = 3) -> list[Candidate]:
        """The legal configs that differ in one knob, by up to `reach` places, and in those that depend on it."""
        moves = (
            {**parent.knobs, name: value}
            for name, options in parent.options.items()
            for position, value in enumerate(options)
            if 0 < abs(position - options.index(parent.knobs[name])) <= reach
        )
        found: list[Candidate | None] = []
        for config in moves:
            if moved := self._try(parent.schedule, closest_to(config)):
                # A knob at its limit, such as stages that fill shared memory, may also follow a limit that has risen.
                risen = {
                    name: options[-1]
                    for name, options in moved.options.items()
                    if type(options[-1]) is int
                    and len(before := parent.options.get(name, ())) > 1
                    and moved.knobs[name] == parent.knobs[name] == before[-1] != options[-1]
                }
                found += [moved, self._try(parent.schedule, closest_to(config | risen))] if risen else [moved]
        return list(filter(None, found))

    def size(self, schedule: Schedule) -> float:
        """An estimate of its legal configs, from random walks: each counts for the choices that it passed by."""
        rng, draws = random.Random(0), 400
        walks = (self._try(schedule, lambda _, options: rng.choice(options)) for _ in range(draws))
        return sum(math.prod(map(len, walk.options.values())) for walk in walks if walk) / draws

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
