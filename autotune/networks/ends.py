"""A network's inputs and outputs, for timing it."""

from collections.abc import Sequence

import numpy as np

from autotune.execute.arguments import Port
from autotune.language.reference import Array
from autotune.runtime.base import Allocation, Device, as_bytes
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.program import Program
from autotune.spec.sizes import highest


def drawn(rng: np.random.Generator, port: Port) -> Array:
    """Whole numbers are zeros and ones, which suit ids and masks alike."""
    shape = tuple(map(highest, port.shape))
    values = rng.normal(size=shape) if "float" in port.dtype else rng.integers(0, 2, shape)
    return values.astype(numpy_dtype(port.dtype))


def ends_of(program: Program, device: Device, inputs: Sequence[Array]) -> dict[str, Allocation]:
    """The inputs on the device, and room for the outputs."""
    memory, filled = {}, [each for each in inputs if each.size]
    for buffer, array in zip(program.with_role("input"), filled, strict=True):
        memory[buffer.name] = device.allocate(array.nbytes)
        device.upload(memory[buffer.name].handle, as_bytes(array))
    return memory | {each.name: device.allocate(highest(each.nbytes)) for each in program.with_role("output")}
