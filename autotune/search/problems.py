"""Turns a definition into what a measurer checks against."""

import threading
import warnings

import numpy as np

from autotune.language.definition import Definition
from autotune.language.margins import margins
from autotune.language.reference import Array, Evaluator, held_bytes
from autotune.measure.protocol import Problem, expected_type, sliced
from autotune.operators.products import PRODUCTS
from autotune.operators.task import Task
from autotune.runtime.base import as_bytes
from autotune.runtime.memory import host_bytes, require_memory
from autotune.spec.errors import AutotuneWarning, WorkloadError

_DRAWS = 16
_FEW = 16
_FAINTEST_ROW = 2**-10  # of the largest


def random_problem(definition: Definition, seed: int) -> Problem:
    reference_bytes = held_bytes(definition.outputs) if definition.tolerance else 0
    require_memory("checking the workload", 2 * definition.nbytes + reference_bytes, host_bytes(), "this machine")
    # A tiny output can come out all but zero, by cancellation or a ReLU. It would then prove nothing, or fail
    # every kernel on rounding alone.
    for draw in range(_DRAWS):
        inputs = definition.random_inputs(abs(seed) * _DRAWS + draw)
        evaluator = Evaluator(inputs)
        expected = evaluator.all_values(definition.outputs)
        doubts = margins(evaluator, definition.outputs, definition.sum_error) if definition.minds_ties else []
        is_telling = np.abs(expected[0]).max() > 0.25 and not any(each.any() for each in doubts)
        if not definition.tolerance or expected[0].size > _FEW or is_telling:
            break
    if definition.tolerance:
        with np.errstate(over="ignore"):  # a kernel overflows there too, as a mask's lowest float does
            pairs = zip(expected, definition.outputs, strict=True)
            expected = [each.astype(expected_type(output.dtype)) for each, output in pairs]
        if any(np.isnan(each).any() for each in expected):
            raise WorkloadError("the reference result holds NaN on random inputs: give the workload its own `inputs`")
    _warn_of_faint_updates(definition, inputs, expected)
    return Problem(
        {name: as_bytes(array).data for name, array in inputs.items()},
        np.concatenate(list(map(as_bytes, expected))).data,
        definition.output.dtype,
        definition.tolerance,
        tuple((output.dtype, output.size) for output in definition.outputs[1:]),
        _margins(definition, doubts, expected),
    )


class RangeProblems:
    """At the points of a range. Where only a product's leading axis varies, each is a slice of the largest."""

    def __init__(self, task: Task, seed: int) -> None:
        self._task, self._seed, self._lock = task, seed, threading.Lock()
        self._largest: Problem | None = None

    def at(self, point: Task) -> Problem:
        definition, whole = point.timed.definition, self._task
        is_sliced = whole.op in PRODUCTS and list(whole.ranges) == list(whole.values)[:1]
        is_sliced = is_sliced and len(definition.outputs) == 1 and point.whole == whole
        if not is_sliced or definition.minds_ties or definition.output.size <= _FEW:
            return random_problem(definition, self._seed)
        with self._lock:
            largest = self._largest = self._largest or random_problem(whole.timed.definition, self._seed)
        return sliced(largest, {each.name: each.nbytes for each in definition.inputs}, 4 * definition.output.size)


def _warn_of_faint_updates(definition: Definition, inputs: dict[str, Array], expected: list[Array]) -> None:
    for updated, want in ((t.updates, want) for t, want in zip(definition.outputs, expected, strict=True) if t.updates):
        allowed = definition.tolerance * peak if want.dtype.kind == "f" and (peak := np.abs(want).max()) < np.inf else 0
        before = inputs[updated.name].astype(want.dtype).reshape(want.shape)
        if np.allclose(before, want, rtol=0, atol=allowed):
            advice = "give its scalars an `example`, or the workload its own `inputs`"
            message = f"a kernel that left {updated.label} as it is would pass the check: {advice}"
            warnings.warn(message, AutotuneWarning, stacklevel=1)


def _row_margins(want: Array, tolerance: float) -> Array:
    """Below zero: they take back what the tolerance of the largest value allows beyond that of the row's."""
    rows = np.abs(want).max(-1, keepdims=True, where=np.isfinite(want), initial=0)
    width, largest = want.shape[-1], rows.max()
    least = _FAINTEST_ROW if width >= _FEW else 1 / width  # all of a short row can cancel
    return np.broadcast_to(tolerance * (np.maximum(rows, least * largest) - largest), want.shape)


def _margins(definition: Definition, doubts: list[Array], expected: list[Array]) -> bytes:
    pairs = zip(doubts, expected, strict=False)
    if any(doubt.any() and (doubt > np.abs(want).max() / 8).mean() > 0.5 for doubt, want in pairs):
        message = "most of a result hangs on near ties, so its check is weak: give the workload its own `inputs`"
        warnings.warn(message, AutotuneWarning, stacklevel=1)
    if definition.judges_rows:
        rows = _row_margins(expected[0], definition.tolerance)
        doubts = [doubts[0] + rows, *doubts[1:]] if doubts else [rows, *map(np.zeros_like, expected[1:])]
    if not any(each.any() for each in doubts):
        return b""
    return b"".join(np.minimum(each, np.finfo(np.float32).max).astype(np.float32).tobytes() for each in doubts)
