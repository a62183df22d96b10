"""Two dense layers in a row, with constant weights: `epilogue(inner(x @ first.T) @ second)`.

Where both ends are narrow, one kernel keeps the hidden activations in its registers.
"""

from autotune.language.definition import Definition, weight_scale
from autotune.language.elementwise import B, C, expanded
from autotune.language.expr import Axis, Expr, compute, tensor, total
from autotune.operators import formula, keys
from autotune.operators.keys import Operator, Values

FORMULA_KEYS = {"inner": formula.key("a"), "epilogue": formula.key("a")}


def formulas_of(values: Values) -> tuple[Expr, Expr]:
    return formula.parse(values["inner"]), formula.parse(values["epilogue"])


def check_formulas(values: Values) -> None:
    for key, others, named in (("inner", {B}, "its bias b"), ("epilogue", {B, C}, "the bias b and the residual c")):
        if key in values and not formula.reads_product(formula.parse(values[key]), *others):
            raise ValueError(f"{key} reads the product a, and may also read {named}")


def _define(values: Values) -> Definition:
    m, k, width, n, dtype = (values[key] for key in ("m", "k", "hidden", "n", "dtype"))
    inner, epilogue = formulas_of(values)
    x = tensor("x", (m, k), dtype)
    first, second = tensor("first", (width, k), dtype, True), tensor("second", (width, n), dtype, True)
    first_bias = tensor("first_bias", (width,), dtype) if B in inner.walk() else None
    bias = tensor("bias", (n,), dtype) if B in epilogue.walk() else None
    residual = tensor("residual", (m, n), dtype) if C in epilogue.walk() else None

    def activation(row: Axis, unit: Axis) -> Expr:
        along = Axis(k, "k")
        return expanded(
            inner, [total(x[row, along] * first[unit, along], along), first_bias[unit] if first_bias else B]
        )

    hidden = compute("hidden", (m, width), dtype, activation)

    def element(row: Axis, column: Axis) -> Expr:
        unit = Axis(width, "unit")
        y = total(hidden[row, unit] * second[unit, column], unit)
        return expanded(epilogue, [y, bias[column] if bias else B, residual[row, column] if residual else C])

    inputs = tuple(filter(None, (x, first, second, first_bias, bias, residual)))
    scales = {"first": weight_scale(k), "second": weight_scale(width)}
    return Definition(inputs, (compute("out", (m, n), dtype, element),), None, {}, scales)


_KEYS = {name: keys.integer() for name in ("m", "k", "hidden", "n")} | keys.DTYPE | FORMULA_KEYS
MLP = Operator("net.mlp", _KEYS, check_formulas, _define, varying=("m",))
