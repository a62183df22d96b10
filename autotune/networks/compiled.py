"""A network that is ready to call, wherever it came from. Running it needs neither the generator nor the logs."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from autotune.execute.arguments import Port, check_ports, in_order
from autotune.execute.arrays import Array, kind_of
from autotune.execute.executor import Executor
from autotune.execute.shapes import Shapes
from autotune.execute.workspace import Constants
from autotune.networks.network_file import write_network
from autotune.runtime.base import Device
from autotune.runtime.targets import Target, open_device
from autotune.spec.dtypes import DTYPES
from autotune.spec.errors import WorkloadError
from autotune.spec.program import Program
from autotune.spec.sizes import variables


class CompiledNetwork:
    """Called with the model's inputs, in order or by name. It returns a list of arrays of the caller's kind.

    `ranges` has the sizes that vary in the shapes of its `inputs` and `outputs`, by name.
    """

    def __init__(
        self,
        inputs: list[Port],
        outputs: list[Port],
        program: Program,
        binaries: Sequence[bytes],
        constants: Constants,
        target: Target,
    ) -> None:
        self.inputs, self.outputs, self.program = inputs, outputs, program
        self.ranges = variables(*(length for port in inputs for length in port.shape))
        self._shapes = Shapes("the model", self.ranges, inputs, outputs)
        self._binaries, self._constants = binaries, constants
        self._device, self._target = open_device(target), str(target)
        self._filled = [number for number, port in enumerate(inputs) if 0 not in port.shape]
        self._sub_byte = [port.dtype for port in outputs if port.dtype not in DTYPES]
        self._varies = bool(program.variables)
        self._executors: dict[Device, Executor] = {}
        self._lock = threading.Lock()
        self.executor_on(self._device)

    def executor_on(self, device: Device) -> Executor:
        """Besides the target, a device may be a PyOpenCL context of the caller's on it."""
        if device not in self._executors:
            with device.current(), self._lock:  # a forked child is refused before it can wait
                if device not in self._executors:
                    self._executors[device] = Executor(device, self.program, self._binaries, self._constants)
        return self._executors[device]

    @property
    def activation_bytes(self) -> int:
        """The device memory that holds everything between the inputs and the outputs."""
        return sum(buffer.nbytes for buffer in self.program.with_role("scratch"))

    def __call__(self, /, *inputs: Array, **named: Array) -> list[Array]:
        arrays = in_order("the model", self.inputs, inputs, named)
        signatures = [kind_of(array).signature(array) for array in arrays]
        sizes = self._shapes.sizes([shape for _, shape, _, _ in signatures], {})
        ports = self._shapes.ports(sizes) if sizes else self.inputs + self.outputs
        check_ports("the model", ports, signatures)
        kind, _, _, where = signatures[0]
        if self._sub_byte and kind.library != "NumPy":
            raise WorkloadError(
                f"the model gives {self._sub_byte[0]}, which only NumPy holds: call it with NumPy arrays"
            )
        device = kind.device(where, self._target)
        self._note_call()
        executor = self.executor_on(device).at(sizes) if self._varies else self.executor_on(device)
        return executor.run_new(kind, arrays[0], [arrays[number] for number in self._filled], ports[len(arrays) :])

    def _note_call(self) -> None:
        """For a network that knows its tasks."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file for `load_network`. An earlier file is replaced only once the new one is whole."""
        read = self._executors[self._device].workspace.read
        write_network(Path(path), self._device, self.inputs, self.outputs, self.program, self._binaries, read)
