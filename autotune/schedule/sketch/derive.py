"""Runs the rules, and makes a schedule of each finished draft."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from autotune.codegen.plan import Plan, Stage
from autotune.codegen.profile import Illegal
from autotune.language.expr import External, in_order
from autotune.operators.attention import ATTENTION
from autotune.operators.products import PRODUCTS
from autotune.operators.quantize import QUANTIZE
from autotune.operators.task import Task
from autotune.schedule.knobs import Config, Knobs, closest_to
from autotune.schedule.registry import Schedule
from autotune.schedule.sketch.attention.rules import fuse_attention
from autotune.schedule.sketch.draft import FUSED, Draft, Part, Rule
from autotune.schedule.sketch.forms import contraction_in
from autotune.schedule.sketch.placements import PLACEMENTS
from autotune.schedule.sketch.rewrites import REWRITES
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneError, suggestion, walking_a_definition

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
        if len(draft.trace) > _MOST_STEPS + 4 * len(start.pending):
            raise AutotuneError(f"the sketch rules do not come to an end; the last was {draft.trace[-1]}")
        if not draft.pending:
            yield draft
            continue
        rewritten = None if draft.parts else next(filter(None, (_applied(rule, draft) for rule in REWRITES)), None)
        drafts += reversed(rewritten or [result for rule in PLACEMENTS for result in _applied(rule, draft)])


@lru_cache(maxsize=256)
@walking_a_definition()
def sketches(task: Task, device: DeviceInfo) -> tuple[Schedule, ...]:
    if any(isinstance(tensor.body, External) for tensor in in_order(task.definition.outputs)):
        return ()
    if task.op in PRODUCTS and task.values.get("weight_dtype"):  # the rules would keep a decoded copy of the weight
        return ()
    start = Draft.of(task.definition, device)
    if task.op == QUANTIZE.name:  # it is always one kernel
        whole = finished_drafts(replace(start, fuses_statistics=True))
        return tuple(schedule_of(task, draft) for draft in whole if len(draft.parts) == 1)
    attending = with_attention_fused(start)
    if attending and task.op == ATTENTION.name:  # its templates are the same kernels
        return ()
    drafts = list(itertools.islice(finished_drafts(start), _MOST_SKETCHES))
    # Logs name the sketches above, so the others come after them and have limits of their own.
    if any(contraction_in(part.tensor) for draft in drafts for part in draft.parts[:-1]):
        drafts += _fused(replace(start, fuses_outputs=True))
    if len(task.definition.outputs) > 1:
        fused = _fused(replace(start, fuses_statistics=True))
        drafts += [draft for draft in fused if len(draft.parts) == min(len(each.parts) for each in fused)]
    schedules = [replace(schedule_of(task, draft), may_be_default=not attending) for draft in drafts]
    if attending:
        schedules += (schedule_of(task, each) for each in itertools.islice(finished_drafts(attending), _MOST_SKETCHES))
    return tuple({schedule.name: schedule for schedule in schedules}.values())


def _fused(start: Draft) -> list[Draft]:
    drafts = itertools.islice(finished_drafts(start), _MOST_SKETCHES)
    return [draft for draft in drafts if any(part.kind.endswith(FUSED) for part in draft.parts)]


def with_attention_fused(start: Draft) -> Draft | None:
    draft = start
    while found := _applied(fuse_attention, draft):
        [draft] = found
    return None if draft is start else draft


def schedule_of(task: Task, draft: Draft) -> Schedule:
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
