"""A computation as the rest of the package sees it: inputs, an output, and what counts as right."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from autotune.language.expr import Tensor, in_order, reductions, volume
from autotune.language.reference import Array
from autotune.spec.dtypes import DTYPES, numpy_dtype
from autotune.spec.errors import WorkloadError

_TOLERANCES = {"float32": 5e-5, "float16": 3e-3, "tf32": 3e-3, "bfloat16": 2e-2, "half": 2e-2, "float64": 1e-12}
_SCALARS = (0.5, 0.9)  # positive, for roots and logarithms, and far enough from zero and one to show


@dataclass(frozen=True, eq=False)
class Definition:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    precision: str | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where callers see the same memory otherwise
    scales: Mapping[str, float | Array] = field(default_factory=dict)  # of random inputs; an array broadcasts
    own_tolerance: float | None = None
    make_inputs: Callable[[np.random.Generator], Sequence[Any]] | None = None
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # of random whole numbers, both ends included
    minds_ties: bool = False  # whether the check allows either side of a near tie
    sum_error: float = 0  # there, what narrow factors add to a sum's error, as a share of its terms' magnitudes
    judges_rows: bool = False  # whether the tolerance is of each row's largest magnitude, along the last axis
    digest: str = ""  # of a user's definition, whose records hold only as long as it stays the same
    examples: Mapping[str, bytes] = field(default_factory=dict)  # the scalars that are not drawn

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return self.shapes.get(tensor.name, tensor.shape)

    @property
    def tolerance(self) -> float:
        """The largest error allowed, over the reference's largest magnitude. Zero means equal bits."""
        return self.own_tolerance or tolerance_of(self.precision or self.output.dtype)

    @cached_property
    def flops(self) -> int:
        nodes = (node for tensor in in_order(self.outputs) for node in reductions(tensor.body))
        return sum(2 * volume(node.free_axes) * node.length for node in nodes)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.inputs + self.outputs)

    def random_inputs(self, seed: int) -> dict[str, Array]:
        generator = np.random.default_rng(abs(seed))
        if self.make_inputs:
            return self._checked(self.make_inputs(generator))
        arrays = {}
        for tensor in self.inputs:
            shape = self.shape_of(tensor)
            if tensor.name in self.examples:
                arrays[tensor.name] = np.frombuffer(self.examples[tensor.name], numpy_dtype(tensor.dtype)).reshape(())
            elif tensor.name in self.ranges:
                arrays[tensor.name] = generator.integers(*self.ranges[tensor.name], shape, tensor.dtype, endpoint=True)
            elif DTYPES[tensor.dtype].kind == "complex":
                arrays[tensor.name] = (generator.standard_normal((*shape, 2)) @ [1, 1j]).astype(tensor.dtype)
            elif tensor.by_value and DTYPES[tensor.dtype].is_float:
                arrays[tensor.name] = np.array(generator.uniform(*_SCALARS), numpy_dtype(tensor.dtype))
            elif DTYPES[tensor.dtype].is_float:  # with all its digits, or a kernel could drop some unnoticed
                values = generator.standard_normal(shape, np.float64 if tensor.dtype == "float64" else np.float32)
                values *= self.scales.get(tensor.name, 1.0)
                arrays[tensor.name] = values.astype(numpy_dtype(tensor.dtype), copy=False)
            else:  # never all ones, which is what unwritten output holds
                arrays[tensor.name] = generator.integers(np.iinfo(tensor.dtype).max, size=shape, dtype=tensor.dtype)
        return arrays

    def _checked(self, made: Sequence[Any]) -> dict[str, Array]:
        arrays = [made] if isinstance(made, np.ndarray) else list(map(np.asarray, made))
        shapes, wanted = [array.shape for array in arrays], list(map(self.shape_of, self.inputs))
        if shapes != wanted:
            raise WorkloadError(f"the input generator gives shapes {shapes}, but the inputs have {wanted}")
        return {
            t.name: array.astype(numpy_dtype(t.dtype), order="C") for t, array in zip(self.inputs, arrays, strict=True)
        }


def tolerance_of(precision: str) -> float:
    return _TOLERANCES.get(precision, 0.0)


def weight_scale(reduction_length: int) -> float:
    """Keeps sums near one, where a dropped bias shows and a sigmoid is not saturated."""
    return 1 / math.sqrt(reduction_length)
