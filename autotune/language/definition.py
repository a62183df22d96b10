"""A computation as the rest of the package sees it: inputs, an output, and what counts as right."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from autotune.language.expr import Expr, Sum, Tensor
from autotune.language.reference import Array
from autotune.spec.dtypes import FLOATS, numpy_dtype

_TOLERANCES = {"float32": 5e-5, "float16": 3e-3, "tf32": 3e-3, "bfloat16": 2e-2, "half": 2e-2}


@dataclass(frozen=True, eq=False)
class Definition:
    inputs: tuple[Tensor, ...]
    output: Tensor
    precision: str | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # where callers see the same memory otherwise
    scales: dict[str, float] = field(default_factory=dict)  # of random inputs
    tail: Callable[..., Expr] | None = None  # (sum, *output indices) -> output element

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return self.shapes.get(tensor.name, tensor.shape)

    @property
    def tolerance(self) -> float:
        """The largest error allowed, over the reference's largest magnitude. Zero means equal bits."""
        return _TOLERANCES.get(self.precision or self.output.dtype, 0.0)

    @cached_property
    def flops(self) -> int:
        assert self.output.body is not None
        return sum(2 * self.output.size * node.length for node in self.output.body.walk() if isinstance(node, Sum))

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.inputs, self.output))

    def random_inputs(self, seed: int) -> dict[str, Array]:
        generator = np.random.default_rng(abs(seed))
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


def weight_scale(reduction_length: int) -> float:
    """Keeps sums near one, where a dropped bias shows and a sigmoid is not saturated."""
    return 1 / math.sqrt(reduction_length)
