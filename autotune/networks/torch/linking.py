"""Chooses a program for each of a region's steps, and links them for the sizes that come."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from autotune.dispatch import scope
from autotune.dispatch.choice import choose_program
from autotune.execute.kernels import compile_in_parallel, load
from autotune.execute.link import Step, Steps, link
from autotune.execute.workspace import Workspace
from autotune.networks.ends import drawn_weight
from autotune.networks.finals import finals_of
from autotune.networks.torch.excerpts import Excerpt, Lowered
from autotune.networks.torch.layers import Kernels
from autotune.networks.torch.symbols import Unsupported
from autotune.operators.task import Task
from autotune.runtime.base import Device
from autotune.spec.program import Program
from autotune.spec.sizes import Sizes, between, bound, evaluator, highest, lowest, variables

_MOST_LINKED = 16


class Ticketed(NamedTuple):
    """A step whose weight comes as a ticket, or as one for each joined layer. Its own program packs it."""

    tickets: tuple[int, ...]
    program: Program
    names: list[str]  # of the buffers that its kernels read of that


class Packing(NamedTuple):
    """The part of a step's program that is run once for a frozen weight."""

    program: Program
    others: tuple[int, ...]  # the places of its further constants among the steps' inputs


class Linked:
    """`packings` has, for each frozen operand, what packs it. Its buffers are the first that are lent.

    Those of the `ticketed` steps follow.
    """

    def __init__(
        self, workspace: Workspace, packings: list[Packing | None], ticketed: list[Ticketed], capacity: Sizes
    ) -> None:
        self.workspace, self.packings, self.ticketed, self.capacity = workspace, packings, ticketed, capacity
        self.by_tickets: dict[object, Any] = {}  # what its region has packed


class _Use(NamedTuple):
    """Steps that are alike."""

    task: Task
    sizes: tuple[tuple[str, int], ...]
    layer: Hashable


class Linker:
    """Layers take the configs that they would alone. A log need not have the other steps, even under `strict`."""

    def __init__(self, lowered: Lowered, excerpt: Excerpt, kernels: Kernels, device: Device) -> None:
        self.lowered, self._kernels, self._device = lowered, kernels, device
        self._lent, self._fixed = excerpt.lent, excerpt.fixed
        self._uses = [self._use(at, step) for at, step in enumerate(lowered.steps.steps)]
        self._sizes_at = {use: evaluator([size for _, size in use.sizes]) for use in self._uses}
        self._programs: dict[Task, Program] = {}
        self._binaries: dict[str, bytes] = {}
        self.linked_now = OrderedDict[Linked, tuple[Task, ...]]()  # the least recently used first
        with kernels.of_other_steps():
            self._logs = [log for log in scope.logs_for_calls() if lowered.ranges]

    def _use(self, at: int, step: Step) -> _Use:
        if at in self.lowered.layers:
            layer, sizes = self.lowered.layers[at]
            return _Use(step.task, tuple(sizes.items()), self._kernels.key_of(layer))
        return _Use(step.task, tuple(each for each in step.sizes if each[0] in step.task.ranges), None)

    def _own(self, use: _Use, sizes: Sizes) -> dict[str, int]:
        return dict(zip((name for name, _ in use.sizes), self._sizes_at[use](sizes), strict=True))

    def _serving(self, use: _Use, sizes: Sizes) -> Task:
        """A record of the exact size comes before a range."""
        if use.layer is not None:
            return self._kernels.family(use.layer, self._own(use, sizes), self._device).serving(self._own(use, sizes))
        workload = use.task.spelled_at(self._own(use, sizes)) if use.sizes else ""
        has_record = (log.entries(Task.parse(workload), self._device.info) for log in self._logs if workload in log)
        return Task.parse(workload) if any(has_record) else use.task

    def tasks(self, sizes: Sizes) -> list[tuple[Task, Task | None]]:
        """For each step, its task at those sizes and its range."""
        found: dict[_Use, tuple[Task, Task | None]] = {}
        for use in self._sizes_at:
            own = self._own(use, sizes)
            if use.layer is None:
                found[use] = (use.task.at(own), use.task) if own else (use.task, None)
            else:
                found[use] = self._kernels.tasks(use.layer, own)
        return [found[use] for use in self._uses]

    def finals(self) -> tuple[scope.Finals, ...]:
        """Of fixed sizes. They run on random weights, so that a collector keeps none of the model's alive."""
        whole, ports = self.lowered.steps, self.lowered.ports
        live = whole.inputs[len(self.lowered.frozen) + self._fixed :]
        weights = {buffer: partial(drawn_weight, port) for buffer, port in ports.items() if buffer not in live}
        steps = [step._replace(task=task) for step, (task, _) in zip(whole.steps, self.tasks({}), strict=True)]
        return finals_of(Steps(live, whole.outputs, whole.constants | weights, steps), [ports[each] for each in live])

    def linked(self, sizes: Sizes) -> Linked:
        """Memory is planned for the first sizes, and then for powers of two. Nothing is compiled for that."""
        with self._kernels.of_layers():
            serving = {use: self._serving(use, sizes) for use in self._sizes_at}
        tasks = tuple(serving.values())
        alike = [each for each, own in self.linked_now.items() if own == tasks]
        found = next((each for each in alike if all(sizes[n] <= most for n, most in each.capacity.items())), None)
        if not found:
            ranges = self.lowered.ranges
            capacity = {n: min(1 << sizes[n].bit_length(), highest(ranges[n])) if alike else sizes[n] for n in ranges}
            for each in alike:
                if all(most <= capacity[name] for name, most in each.capacity.items()):
                    del self.linked_now[each]
            if len(self.linked_now) >= _MOST_LINKED:
                self.linked_now.popitem(last=False)
            self._choose(serving, sizes)
            self.linked_now[found := self._link(serving, capacity)] = tasks
        self.linked_now.move_to_end(found)
        return found

    def _choose(self, serving: dict[_Use, Task], sizes: Sizes) -> None:
        for use, task in serving.items():
            if use.layer is not None:
                own = self._own(use, sizes)
                with self._kernels.of_layers():
                    family = self._kernels.family(use.layer, own, self._device)
                    program = self._programs[task] = self._programs.get(task) or family.program(task)
                if isinstance(use.layer, int):  # freezing does nothing for the others
                    packed = sum(bound(each.nbytes, own) for each in program.with_role("packed"))
                    self._kernels.note_moved(use.layer, own, packed, self._uses.count(use))
            elif task not in self._programs:
                with self._kernels.of_other_steps():
                    self._programs[task] = choose_program(task, self._device.info, "", for_views=True)[1]
        launches = [each for task in serving.values() for each in self._programs[task].launches]
        new = Program((), (), tuple(each for each in launches if each.source not in self._binaries))
        self._binaries |= zip((each.source for each in new.run), compile_in_parallel(self._device, new), strict=True)

    def _link(self, serving: dict[_Use, Task], capacity: Sizes) -> Linked:
        lowered, whole = self.lowered, self.lowered.steps
        within = {name: between(name, lowest(size), capacity[name]) for name, size in lowered.ranges.items()}
        frozen = {buffer: at for at, buffer in enumerate(whole.inputs[: len(lowered.frozen)])}
        packings: list[Packing | None] = [None] * len(frozen)
        packed: dict[int, list[int]] = {buffer: [] for buffer in frozen}
        steps, programs, numbers = [], dict[Any, Program](), itertools.count(-1, -1)
        ticketed, of_tickets = list[Ticketed](), list[int]()
        for at, (step, use) in enumerate(zip(whole.steps, self._uses, strict=True)):
            task, inputs = serving[use], step.inputs
            program, sizes = self._programs[task], step.sizes if use.layer is None else use.sizes * bool(task.ranges)
            packing: Packing | bool | None = at in lowered.tickets
            if packing:
                names = _read_of_weights(program)
                ticketed.append(Ticketed(lowered.tickets[at], program, names))
                of_tickets += (own := [next(numbers) for _ in names])
                given = zip(inputs, program.given, strict=True)
                inputs = (*(number for number, buffer in given if buffer.role != "constant"), *own)
                program = _given_weights(program, names)
            elif packing := len(inputs) > 1 and inputs[1] in frozen and self._packing(program, inputs):
                packings[frozen[inputs[1]]] = packing
                packed[inputs[1]] = [next(numbers) for _ in program.with_role("packed")]
                program, inputs = _already_packed(program), (*inputs, *packed[inputs[1]])
            programs[task, bool(packing)] = program
            sizes, reaches = (tuple((name, bound(n, within)) for name, n in each) for each in (sizes, step.reaches))
            steps.append(Step((task, bool(packing)), inputs, step.outputs, sizes, reaches))
        lent = [each for buffer in frozen for each in (buffer, *packed[buffer])] + of_tickets
        program = link(Steps(lent + whole.inputs[len(frozen) :], whole.outputs, whole.constants, steps), programs)
        loaded = load(self._device, program.launches, [self._binaries[each.source] for each in program.launches])
        workspace = Workspace(self._device, program, [*whole.constants.values()], loaded, len(lent) + self._lent)
        return Linked(workspace, packings, ticketed, capacity)

    def _packing(self, program: Program, inputs: tuple[int, ...]) -> Packing | None:
        packing = Program(program.with_role("constant", "packed"), program.prepare, ())
        given = zip(inputs, program.given, strict=True)
        others = [number for number, buffer in given if buffer.role == "constant"][1:]
        fixed = self.lowered.steps.inputs[: len(self.lowered.frozen) + self._fixed]
        is_once = program.prepare and not packing.variables and set(others) <= set(fixed)
        return Packing(packing, tuple(map(fixed.index, others))) if is_once and program.with_role("constant") else None


def _read_of_weights(program: Program) -> list[str]:
    if variables(*(extent for launch in program.prepare for extent in launch.extents)):
        raise Unsupported("a constant weight is packed anew for each size")
    used = {name for launch in program.run for name in launch.buffers}
    return [each.name for each in program.with_role("constant", "packed") if each.name in used]


def _given_weights(program: Program, names: list[str]) -> Program:
    """Those are its last inputs."""
    weights = {each.name: replace(each, role="input") for each in program.with_role("constant", "packed")}
    others = (each for each in program.buffers if each.name not in weights)
    return Program((*others, *map(weights.__getitem__, names)), (), program.run)


def _already_packed(program: Program) -> Program:
    given = (replace(each, role="input") for each in program.with_role("packed"))
    return Program((*(each for each in program.buffers if each.role != "packed"), *given), (), program.run)
