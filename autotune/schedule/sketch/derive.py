"""Runs the rules, and makes a schedule of each finished draft."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from autotune.codegen.plan import Plan, Stage
from autotune.codegen.profile import Illegal
from autotune.language.expr import External, in_order
from autotune.language.task import Task
from autotune.schedule.knobs import Config, Knobs, closest_to
from autotune.schedule.registry import Schedule
from autotune.schedule.sketch.draft import Draft, Part, Rule
from autotune.schedule.sketch.placements import PLACEMENTS
from autotune.schedule.sketch.rewrites import REWRITES
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, suggestion

_MOST_SKETCHES = 16
_MOST_STEPS = 500


def sketch_rule(before: str | None = None, places: bool = False) -> Callable[[Rule], Rule]:
    """Provisional. Adds a rewriting rule, or with `places` one that makes kernels, last or `before` a named one."""

    def add(rule: Rule) -> Rule:
        rules = PLACEMENTS if places else REWRITES
        names = [each.__name__ for each in rules]
        if before is not None and before not in names:
            raise AutotuneError(f"there is no rule {before!r}: {suggestion(before, names)}")
        rules.insert(names.index(before) if before else len(rules), rule)
        sketches.cache_clear()
        return rule

    return add


def _applied(rule: Rule, draft: Draft) -> list[Draft]:
    def named(result: Draft) -> Draft:
        return replace(result, trace=(*draft.trace, " ".join([f"{rule.__name__}:", *result.trace[len(draft.trace) :]])))

    return list(map(named, rule(draft)))


def finished_drafts(start: Draft) -> Iterator[Draft]:
    drafts = [start]
    while drafts:
        draft = drafts.pop()
        if len(draft.trace) > _MOST_STEPS:
            raise AutotuneError(f"the sketch rules do not come to an end; the last was {draft.trace[-1]}")
        if not draft.pending:
            yield draft
            continue
        rewritten = None if draft.parts else next(filter(None, (_applied(rule, draft) for rule in REWRITES)), None)
        drafts += reversed(rewritten or [result for rule in PLACEMENTS for result in _applied(rule, draft)])


@lru_cache(maxsize=256)
def sketches(task: Task, device: DeviceInfo) -> tuple[Schedule, ...]:
    if any(isinstance(tensor.body, External) for tensor in in_order(task.definition.outputs)):
        return ()
    drafts = itertools.islice(finished_drafts(Draft.of(task.definition, device)), _MOST_SKETCHES)
    return tuple({schedule.name: schedule for schedule in (_schedule(task, draft) for draft in drafts)}.values())


def _schedule(task: Task, draft: Draft) -> Schedule:
    """Knobs and the name's parts carry their tensor's name, but for the last tensor's."""
    prefixes = {part: "" if part is draft.parts[-1] else f"{part.tensor.label}." for part in draft.parts}

    def stages(_: Task, __: DeviceInfo, knobs: Knobs) -> list[Stage]:
        found: list[Stage] = []
        for part, prefix in prefixes.items():
            if part.tensor.is_constant and part.kind == "map":  # not timed, so not worth a knob
                found += part.stages(Knobs(closest_to(_ranked(draft, part)[0]), {}))
            else:
                found += part.stages(knobs.under(prefix))
        return found

    def suggest(_: Task, __: DeviceInfo) -> Iterator[Config]:
        """Each part's own suggestions in turn, beside the best of the others'."""
        ranked = [
            [{(name if name == "overlap" else prefix + name): v for name, v in c.items()} for c in _ranked(draft, part)]
            for part, prefix in prefixes.items()
        ]
        best = {name: value for configs in ranked for name, value in configs[0].items()}
        return ({**best, **config} for configs in ranked for config in configs)

    name = "+".join(prefix.replace(".", ":") + part.kind for part, prefix in prefixes.items())
    return Schedule(f"sketch.{name}", task.op, lambda *_: True, stages, suggest, rules=draft.trace)


@lru_cache(maxsize=1024)
def _ranked(draft: Draft, part: Part) -> list[Config]:
    """The part's legal suggestions, as whole configs, the best estimate first."""
    estimates: list[tuple[float, Config]] = []
    for config in part.suggest():
        with suppress(Illegal):
            knobs = Knobs(closest_to(config), {})
            plan = Plan(draft.definition, draft.device, part.stages(knobs), None)
            estimates.append((plan.estimated_seconds, {**config, **knobs.values}))
    return [config for _, config in sorted(estimates, key=lambda pair: pair[0])] or [{}]
