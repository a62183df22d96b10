"""Recognises an activation however a model spells it, by comparing values.

Exporters write hardswish alone in at least four ways, so patterns of nodes would always miss one.
"""

from functools import cache

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.elementwise import A, op_on, values_of
from autotune.language.expr import Expr, call
from autotune.language.reference import Array

# How far a spelling's constants, such as 1/6, can have been rounded.
_SLACK = {"float32": 2e-6, "float16": 5e-4, "bfloat16": 4e-3}
_FAR = 1e3  # beyond it, an activation is either its argument or a constant


@cache
def _probes() -> Array:
    """Dense where activations bend, and out to where a distant clip would show."""
    far = np.geomspace(1e-6, 1e38, 200)
    return np.concatenate([np.linspace(-16, 16, 2049), far, -far])


@cache
def _known() -> dict[str, Array]:
    return {name: values_of(call(name, A), [_probes()]) for name in ACTIVATIONS} | {"identity": _probes()}


def recognise(formula: Expr, dtype: str) -> str | None:
    """The name of the activation that a formula of one operand computes, or "identity"."""
    if (op := op_on(formula, A)) in ACTIVATIONS:
        return op
    values, scale = values_of(formula, [_probes()]), np.abs(_probes()).clip(1e-3)
    with np.errstate(all="ignore"):
        errors = {
            name: (np.abs(values - known) / np.maximum(np.abs(known), np.minimum(scale, 1))).max()
            for name, known in _known().items()
        }
    name = min(errors, key=errors.__getitem__)
    # No rounding moves a value at zero or a plateau. A small epsilon there guards a later log or division.
    known = _known()[name]
    is_exact = (_probes() == 0) | ((np.abs(_probes()) > _FAR) & (np.abs(known) < _FAR))
    return name if errors[name] <= _SLACK[dtype] and np.array_equal(values[is_exact], known[is_exact]) else None
