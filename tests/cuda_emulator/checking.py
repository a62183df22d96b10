"""Holds an emulated program's outputs to the measurer's standard."""

import numpy as np

from autotune.measure.protocol import expected_type
from autotune.search.problems import random_problem
from autotune.spec.dtypes import FLOATS, numpy_dtype
from cuda_emulator.errors import EmulationError
from cuda_emulator.launching import run_program


def emulated_failures(candidates, fixed=None):
    """Describes those that do not pass. Those of a range are checked against the `fixed` definition at their point."""
    assert candidates
    problems = {each: random_problem(fixed or each, 0) for each in {c.plan.definition for c in candidates}}
    return [
        f"{c.schedule.op} {c.plan.definition.output.shape} {c.plan.definition.output.dtype} {c.schedule.name}"
        f" {c.knobs}: {message}"
        for c in candidates
        if (message := complaint(c.plan.program(), problems[c.plan.definition]))
    ]


def complaint(program, problem):
    """What is wrong with the program, or None."""
    try:
        written = run_program(program, {name: np.frombuffer(data, np.uint8) for name, data in problem.inputs.items()})
    except EmulationError as error:
        return str(error)
    expected, margins = np.frombuffer(problem.expected, np.uint8), np.frombuffer(problem.margins, np.float32)
    dtypes = [problem.dtype, *(dtype for dtype, _ in problem.further)]
    for output, dtype in zip(program.with_role("output"), dtypes, strict=True):
        got = written[output.name].view(numpy_dtype(dtype) if problem.tolerance else np.uint8)
        held = np.dtype(expected_type(dtype) if problem.tolerance else np.uint8)
        want, expected = np.split(expected, [got.size * held.itemsize])
        own, margins = np.split(margins, [got.size])
        tolerance = problem.tolerance if dtype in (*FLOATS, "float64") else 0
        if message := _compare(got.astype(held), want.view(held), tolerance, own if own.size else 0):
            return f"{output.name}: {message}"
    return f"{expected.size} expected bytes are in no output" if expected.size else None


def _compare(got, want, tolerance, margins):
    allowed = tolerance * max(float(np.abs(want).max(where=np.isfinite(want), initial=0)), 1e-30) + margins
    with np.errstate(invalid="ignore"):
        errors = np.abs(got.astype(np.float64) - want)
    # As a float64, a large whole number could equal its neighbour.
    errors = np.where(got == want, 0, errors if want.dtype.kind == "f" else np.maximum(errors, 1))
    if not (wrong := np.flatnonzero(~(errors <= allowed))).size:
        return None
    first = wrong[0]
    return f"{wrong.size} of {got.size} elements are wrong; at {first}, {got[first]:g} stands for {want[first]:g}"
