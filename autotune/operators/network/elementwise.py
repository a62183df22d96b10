"""A formula over strided views, which also serves broadcasts, slices, transposes and casts.

`net.elementwise:shape=8x196x960,formula=a/b/mul,a=188160x960x1,b=960x0x1` gives each operand's strides.
"""

import itertools

import numpy as np

from autotune.language.definition import Definition
from autotune.language.elementwise import OPERANDS, expanded, ops_of, values_of
from autotune.language.expr import Axis, Expr, as_expr, compute, tensor
from autotune.language.reference import Array
from autotune.operators import formula
from autotune.operators.contiguous import merged, reach
from autotune.operators.keys import DTYPE, Key, Operator, Values, check_ranks, check_signs, numbers
from autotune.spec.sizes import lowest

_RANGES = ((0.5, 1.5), (0.1, 0.4), (2.0, 4.0), (-1.5, -0.5))
_PARTIAL = {"log", "sqrt", "div", "pow", "exp"}
_LARGEST_RESULT = 1e4  # well within float16


def _operands(values: Values) -> list[str]:
    return [name for name in OPERANDS if values[name] is not None]


def _types(values: Values) -> list[str]:
    types: list[str] = (values["source"] or values["dtype"]).split("/")
    return types if len(types) > 1 else types * len(_operands(values))


def _normalize(values: Values) -> None:
    names = _operands(values)
    used = sorted({word for word in values["formula"].split("/") if word in OPERANDS})
    if not names or names != used or names != list(OPERANDS)[: len(names)]:
        raise ValueError("the formula must use operands from a on, and each needs its strides")
    check_ranks(values, *names)
    check_signs(values, *names)
    offsets = values["offsets"] or (0,) * len(names)
    if len(offsets) != len(names):
        raise ValueError("offsets must have one number for each operand")
    axes = merged(zip(values["shape"], *(values[name] for name in names), strict=True)) or [(1, *[0] * len(names))]
    values.update(zip(("shape", *names), zip(*axes, strict=True), strict=True))
    for name, offset in zip(names, offsets, strict=True):
        if lowest(offset + reach(values["shape"], values[name])[0]) < 0:
            raise ValueError(f"{name} steps back past the start of its memory: give it an offset")
    values["offsets"] = offsets if any(offsets) else None
    types = _types(values)
    if len(types) != len(names):
        raise ValueError("source must have one type, or one for each operand")
    values["source"] = "/".join(types) if len(set(types)) > 1 else None if types[0] == values["dtype"] else types[0]


def _safe_ranges(function: Expr, count: int) -> tuple[tuple[float, float], ...]:
    """For each operand, such that the result is a number of ordinary size."""
    samples = np.random.default_rng(0).random((count, 256))
    for ranges in itertools.product(_RANGES, repeat=count):
        operands = [low + (high - low) * row for (low, high), row in zip(ranges, samples, strict=True)]
        if np.abs(values_of(function, operands)).max() < _LARGEST_RESULT:
            return ranges
    return _RANGES[:1] * count


def _define(values: Values) -> Definition:
    shape, function, names = values["shape"], formula.parse(values["formula"]), _operands(values)
    offsets = values["offsets"] or (0,) * len(names)
    inputs = tuple(
        tensor(name, (offset + reach(shape, values[name])[1] + 1,), dtype)
        for name, offset, dtype in zip(names, offsets, _types(values), strict=True)
    )

    def element(*indices: Axis) -> Expr:
        reads = [
            each[sum((i * step for i, step in zip(indices, values[each.name], strict=True) if step), as_expr(offset))]
            for each, offset in zip(inputs, offsets, strict=True)
        ]
        return expanded(function, reads)

    def in_domain(rng: np.random.Generator) -> list[Array]:
        ranges = _safe_ranges(function, len(inputs))
        return [rng.uniform(*ends, each.shape) for ends, each in zip(ranges, inputs, strict=True)]

    output = compute("out", shape, values["dtype"], element)
    return Definition(inputs, (output,), make_inputs=in_domain if _PARTIAL & ops_of(function) else None)


_KEYS = {
    "shape": numbers(1),
    "formula": formula.key(),
    **dict.fromkeys(OPERANDS, numbers(None, None)),
    "offsets": numbers(0, None),
    # The operands' type, or that of each, where it is not the result's.
    "source": Key(lambda text: "/".join(map(DTYPE["dtype"].parse, text.split("/"))), None),
}
ELEMENTWISE = Operator("net.elementwise", _KEYS | DTYPE, _normalize, _define, varying=("shape", *OPERANDS, "offsets"))
