"""Turns a definition into what a measurer checks against."""

import numpy as np

from autotune.language.definition import Definition
from autotune.language.reference import evaluate
from autotune.measure.protocol import Problem
from autotune.runtime.base import as_bytes

_DRAWS = 16


def random_problem(definition: Definition, seed: int) -> Problem:
    # A tiny output can come out all but zero, by cancellation or a ReLU. It would then prove nothing, or fail
    # every kernel on rounding alone.
    for draw in range(_DRAWS):
        inputs = definition.random_inputs(abs(seed) * _DRAWS + draw)
        expected = evaluate(definition.output, inputs)
        if not definition.tolerance or max(expected.max(), -expected.min()) > 0.25:
            break
    if definition.tolerance:
        expected = expected.astype(np.float32)
    data = {name: as_bytes(array).data for name, array in inputs.items()}
    return Problem(data, as_bytes(expected).data, definition.output.dtype, definition.tolerance)
