"""A network's inputs and outputs, for timing it."""

import math
from collections.abc import Sequence

import numpy as np

from autotune.execute.arguments import Port
from autotune.language.definition import weight_scale
from autotune.language.reference import Array
from autotune.runtime.base import Allocation, Device, as_bytes
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.program import Program
from autotune.spec.sizes import highest

_MOST_DRAWN = 1_000_003  # elements, which then repeat


def drawn(rng: np.random.Generator, port: Port, scale: float = 1) -> Array:
    """Whole numbers are zeros and ones, which suit ids and masks alike."""
    shape = tuple(map(highest, port.shape))
    count = min(math.prod(shape), _MOST_DRAWN)
    values = rng.normal(0, scale, count) if "float" in port.dtype else rng.integers(0, 2, count)
    return np.resize(values.astype(numpy_dtype(port.dtype)), shape)


def drawn_weight(port: Port) -> Array:
    """Such that a product keeps the size of its input."""
    return drawn(np.random.default_rng(0), port, weight_scale(math.prod(port.shape[1:])))


def ends_of(program: Program, device: Device, inputs: Sequence[Array]) -> dict[str, Allocation]:
    """The inputs on the device, and room for the outputs."""
    memory, filled = {}, [each for each in inputs if each.size]
    for buffer, array in zip(program.with_role("input"), filled, strict=True):
        memory[buffer.name] = device.allocate(array.nbytes)
        device.upload(memory[buffer.name].handle, as_bytes(array))
    return memory | {each.name: device.allocate(highest(each.nbytes)) for each in program.with_role("output")}
