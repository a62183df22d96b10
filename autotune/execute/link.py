"""Makes one program of many. It takes and gives plain data, and needs no device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from autotune.execute.slots import assign_slots
from autotune.spec.program import Buffer, Launch, Program, Role
from autotune.spec.sizes import highest, larger, variables


class Step(NamedTuple):
    task: Any  # the key of its program
    inputs: tuple[int, ...]  # buffers, in the order of that program's inputs and constants
    outputs: tuple[int, ...]
    sizes: tuple[tuple[str, int], ...] = ()  # each variable of that program, and the size that stands there
    reaches: tuple[tuple[str, int], ...] = ()  # each of its buffers that is a view, and the bytes up to its end
    scalars: tuple[bytes, ...] = ()  # the value of each of its scalars, which are not among the inputs


@dataclass
class Steps:
    """Buffers are numbered. The caller's inputs and outputs are C-ordered, and each output has its own buffer."""

    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: dict[int, Callable[[], Any]] = field(default_factory=dict)  # each makes its NumPy array
    steps: list[Step] = field(default_factory=list)


def link(steps: Steps, programs: Mapping[Any, Program]) -> Program:
    """Its inputs, constants and outputs are those of `steps`, in their order, and as long as what is used of them.

    All that lies between shares its scratch buffers. Steps that pack the same constants alike share the result.
    Only the inputs and outputs keep bytes that vary: the rest are as long as the largest sizes need.
    The programs are those for views, whose layouts are among a step's sizes.
    """
    return link_with_origins(steps, programs)[0]


def link_with_origins(steps: Steps, programs: Mapping[Any, Program]) -> tuple[Program, list[Step]]:
    """And the step that each of its `run` launches comes from."""
    linker, placed = _Linker(steps), cache(lambda task, sizes: programs[task].at(dict(sizes)))
    for step in steps.steps:
        linker.add(step, placed(step.task, step.sizes) if step.sizes else programs[step.task])
    return linker.program(), linker.origins


class _Linker:
    def __init__(self, steps: Steps) -> None:
        self._names: dict[int, str] = {}
        self._buffers: dict[str, Buffer] = {}  # all but the scratch
        self._declare("input", steps.inputs)
        self._declare("constant", list(steps.constants))
        self._declare("output", steps.outputs)
        self._packings: dict[tuple[tuple[Launch, ...], tuple[str, ...]], int] = {}
        self._scratch: list[dict[str, int]] = []  # the bytes that each step uses
        self._written: set[str] = set()
        self._prepare: list[Launch] = []
        self._run: list[Launch] = []
        self.origins: list[Step] = []

    def _declare(self, role: Role, numbers: list[int]) -> None:
        for position, number in enumerate(numbers):
            name = self._names[number] = f"{role}{position}"
            self._buffers[name] = Buffer(name, 0, role)

    def add(self, step: Step, program: Program) -> None:
        position = len(self._scratch)
        given = (*program.with_role("input", "constant", "updated"), *program.with_role("output"))
        names = {buffer.name: f"{position}.{buffer.name}" for buffer in program.buffers}
        for buffer, number in zip(given, step.inputs + step.outputs, strict=True):
            names[buffer.name] = self._names.get(number, str(number))
        for buffer, data in zip(program.with_role("scalar"), step.scalars, strict=True):
            name = names[buffer.name] = f"scalar{position}_{buffer.name}"
            self._buffers[name] = Buffer(name, len(data), "scalar", bits=int.from_bytes(data, "little"))

        weights = tuple(names[buffer.name] for buffer in program.with_role("constant"))
        is_fixed = not variables(*(extent for launch in program.prepare for extent in launch.extents))
        if is_fixed and all(name in self._buffers and self._buffers[name].role == "constant" for name in weights):
            first = self._packings.setdefault((program.prepare, weights), position)
            for buffer in program.with_role("packed"):
                name = names[buffer.name] = f"packed{first}_{buffer.name}"
                self._buffers[name] = Buffer(name, highest(buffer.nbytes), "packed")
            prepare, run = program.prepare if first == position else (), program.run
        else:  # its weights change, so every call packs them
            prepare, run = (), program.launches
        self._prepare += (launch.renamed(names) for launch in prepare)
        self._run += [self._ordered(launch.renamed(names)) for launch in run]
        self._written.update(names[buffer.name] for buffer in program.with_role("output", "updated"))
        self.origins += [step] * len(run)

        self._scratch.append({})
        for buffer in program.buffers:
            nbytes = dict(step.reaches).get(buffer.name, buffer.nbytes)
            if known := self._buffers.get(name := names[buffer.name]):
                nbytes = nbytes if known.role in ("input", "output") else highest(nbytes)
                self._buffers[name] = replace(known, nbytes=larger(known.nbytes, nbytes))
            else:
                self._scratch[-1][name] = max(highest(nbytes), self._scratch[-1].get(name, 0))

    def _ordered(self, launch: Launch) -> Launch:
        """Once an earlier step has begun, whatever wrote the inputs is done."""
        settled = ("constant", "packed", "input") if self._run else ("constant", "packed")
        preloaded = (self._buffers.get(launch.buffers[at]) for at in launch.preloaded)
        is_safe = all(each and each.role in settled and each.name not in self._written for each in preloaded)
        return launch if is_safe else launch.after_writes()

    def program(self) -> Program:
        slots = assign_slots(self._scratch)
        scratch = [Buffer(f"scratch{slot}", nbytes, "scratch") for slot, nbytes in enumerate(slots.sizes)]
        places = {name: scratch[slot].name for name, slot in slots.of.items()}
        run = tuple(launch.renamed(places) for launch in self._run)
        return Program((*self._buffers.values(), *scratch), tuple(self._prepare), run)
