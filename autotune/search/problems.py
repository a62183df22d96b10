"""Turns a definition into what a measurer checks against."""

import numpy as np

from autotune.language.definition import Definition
from autotune.language.reference import evaluate_all
from autotune.measure.protocol import Problem
from autotune.runtime.base import as_bytes
from autotune.spec.errors import WorkloadError

_DRAWS = 16
_FEW = 16


def random_problem(definition: Definition, seed: int) -> Problem:
    # A tiny output can come out all but zero, by cancellation or a ReLU. It would then prove nothing, or fail
    # every kernel on rounding alone.
    for draw in range(_DRAWS):
        inputs = definition.random_inputs(abs(seed) * _DRAWS + draw)
        expected = evaluate_all(definition.outputs, inputs)
        if not definition.tolerance or expected[0].size > _FEW or np.abs(expected[0]).max() > 0.25:
            break
    if definition.tolerance:
        expected = [each.astype(np.float32) for each in expected]
        if any(np.isnan(each).any() for each in expected):
            raise WorkloadError("the reference result holds NaN on random inputs: give the workload its own `inputs`")
    data = {name: as_bytes(array).data for name, array in inputs.items()}
    further = tuple((output.dtype, output.size) for output in definition.outputs[1:])
    return Problem(
        data, np.concatenate(list(map(as_bytes, expected))).data, definition.output.dtype, definition.tolerance, further
    )
