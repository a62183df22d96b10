"""A network on one device: its kernels loaded, its weights packed and its buffers planned."""

from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from autotune.language.task import Task
from autotune.measure.local import usable_cores
from autotune.networks.memory import assign_slots
from autotune.networks.storage import Step, Steps
from autotune.runtime.base import Allocation, Device, Executable, Handle, Stream, as_bytes
from autotune.spec.program import Program, TensorMap


class Resident:
    """Made and used while the device is current."""

    def __init__(self, device: Device, steps: Steps, programs: Mapping[Task, Program]) -> None:
        self._device, self._steps = device, steps
        self._memory: list[Allocation] = []
        self._constants: dict[int, Handle] = {}
        executables = _load(device, programs)
        names = [_names(position, step, programs[step.task]) for position, step in enumerate(steps.steps)]
        apart = {None, *steps.inputs, *steps.outputs, *steps.constants}
        slots = assign_slots(
            [
                {own[b.name]: b.nbytes for b in programs[step.task].buffers if own.get(b.name) not in apart}
                for step, own in zip(steps.steps, names, strict=True)
            ]
        )
        self.activation_bytes = sum(slots.sizes)
        shared = [self._allocate(nbytes) for nbytes in slots.sizes]
        self._calls: list[tuple[Executable, dict[str, Handle], dict[str, Hashable]]] = []
        for step, own in zip(steps.steps, names, strict=True):
            fixed = {name: shared[slots.of[buffer]] for name, buffer in own.items() if buffer in slots.of}
            fixed |= self._weights(executables[step.task], own)
            callers: dict[str, Hashable] = {
                name: buffer for name, buffer in own.items() if buffer in (*steps.inputs, *steps.outputs)
            }
            self._calls.append((executables[step.task], fixed, callers))
        device.synchronize(device.stream)

    def _allocate(self, nbytes: int) -> Handle:
        self._memory.append(self._device.allocate(nbytes))
        return self._memory[-1].handle

    def _weights(self, executable: Executable, names: dict[str, Hashable]) -> dict[str, Handle]:
        """Its constants and what is packed from them. A constant that only the packing reads does not stay."""
        device, program = self._device, executable.program
        arguments = (each for launch in program.run for each in launch.arguments)
        read_later = {each.buffer if isinstance(each, TensorMap) else each for each in arguments}
        handles, passing = {}, []
        for name, buffer in names.items():
            if isinstance(buffer, int) and buffer in self._steps.constants and buffer not in self._constants:
                data = as_bytes(self._steps.constants[buffer]())
                if name in read_later:
                    handles[name] = self._constants[buffer] = self._allocate(data.nbytes)
                else:
                    passing.append(device.allocate(data.nbytes))
                    handles[name] = passing[-1].handle
                device.upload(handles[name], data)
            elif isinstance(buffer, int) and buffer in self._constants:
                handles[name] = self._constants[buffer]
        handles |= {buffer.name: self._allocate(buffer.nbytes) for buffer in program.with_role("packed")}
        executable.prepare(handles, device.stream)
        device.synchronize(device.stream)
        return {name: handle for name, handle in handles.items() if name in read_later}

    def launch(self, inputs: Sequence[Handle], outputs: Sequence[Handle], stream: Stream) -> None:
        given: dict[Hashable, Handle]
        given = dict(zip((*self._steps.inputs, *self._steps.outputs), (*inputs, *outputs), strict=True))
        for executable, fixed, callers in self._calls:
            executable.run(fixed | {name: given[buffer] for name, buffer in callers.items()}, stream)


def _names(position: int, step: Step, program: Program) -> dict[str, Hashable]:
    """The network's buffer behind each of the program's, but for the packed ones."""
    definition = step.task.definition
    tensors = (*definition.inputs, definition.output)
    names: dict[str, Hashable] = {
        t.name: buffer for t, buffer in zip(tensors, (*step.inputs, step.output), strict=True)
    }
    return names | {buffer.name: (position, buffer.name) for buffer in program.with_role("scratch")}


def _load(device: Device, programs: Mapping[Task, Program]) -> dict[Task, Executable]:
    sources = list(dict.fromkeys(launch.source for program in programs.values() for launch in program.launches))
    with ThreadPoolExecutor(usable_cores() if device.info.kind == "cuda" else 1) as threads:  # PoCL takes one at a time
        binaries = dict(zip(sources, threads.map(device.compile, sources), strict=True))
    return {
        task: Executable(device, program, [binaries[launch.source] for launch in program.launches])
        for task, program in programs.items()
    }
