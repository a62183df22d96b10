"""The dense and batch_matmul operators."""

from autotune.language.definition import Definition
from autotune.language.expr import Axis, Reduce, Tensor, total
from autotune.operators import keys, products, projection, quantization, rotary
from autotune.operators.keys import Key, Operator, Values


def _define(values: Values) -> Definition:
    batch = (values["b"],) if "b" in values else ()
    m, n, k = values["m"], values["n"], values["k"]

    def product(x: Tensor, w: Tensor, *axes: Axis) -> Reduce:
        *leading, row, column = axes
        reduction = Axis(k, "k")
        return total(x[*leading, row, reduction] * w[*leading, column, reduction], reduction)

    return products.define(values, (*batch, m, k), (*batch, n, k), (*batch, m, n), product)


def _normalize_dense(values: Values) -> None:
    quantization.normalize(values, values["k"], may_group=True)
    products.normalize(values)
    projection.normalize(values)
    rotary.normalize(values)


def _define_dense(values: Values) -> Definition:
    layer = _define(projection.layer_of(values))
    layer = projection.define(values, layer) if projection.is_projection(values) else layer
    return rotary.define(values, layer) if values["rotary"] else layer


def _sizes(names: str) -> dict[str, Key]:
    return {name: keys.integer() for name in names}


_DENSE_KEYS = _sizes("mnk") | products.QUANTIZABLE_KEYS | projection.KEYS | rotary.KEYS
DENSE = Operator("dense", _DENSE_KEYS, _normalize_dense, _define_dense, varying=("m",))
BATCH_MATMUL = Operator("batch_matmul", _sizes("bmnk") | products.KEYS, products.normalize, _define, varying=(*"bmnk",))
