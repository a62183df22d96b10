"""A computation as the rest of the package sees it: inputs, an output, and what counts as right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from autotune.language.expr import Expr, Tensor, in_order, reductions, volume
from autotune.language.reference import Array
from autotune.spec.dtypes import FLOATS, numpy_dtype
from autotune.spec.errors import WorkloadError

_TOLERANCES = {"float32": 5e-5, "float16": 3e-3, "tf32": 3e-3, "bfloat16": 2e-2, "half": 2e-2}


@dataclass(frozen=True, eq=False)
class Definition:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    precision: str | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where callers see the same memory otherwise
    scales: dict[str, float] = field(default_factory=dict)  # of random inputs
    tail: Callable[..., Expr] | None = None  # (sum, *output indices) -> output element
    own_tolerance: float | None = None
    make_inputs: Callable[[np.random.Generator], Sequence[Any]] | None = None
    digest: str = ""  # of a user's definition, whose records hold only as long as it stays the same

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
            if tensor.dtype in FLOATS:
                values = generator.standard_normal(shape, np.float32)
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
        return {t.name: array.astype(numpy_dtype(t.dtype)) for t, array in zip(self.inputs, arrays, strict=True)}


def tolerance_of(precision: str) -> float:
    return _TOLERANCES.get(precision, 0.0)


def weight_scale(reduction_length: int) -> float:
    """Keeps sums near one, where a dropped bias shows and a sigmoid is not saturated."""
    return 1 / math.sqrt(reduction_length)
