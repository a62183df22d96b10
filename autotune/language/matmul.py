"""The dense and batch_matmul operators."""

from autotune.language import keys, tail
from autotune.language.definition import Definition
from autotune.language.expr import Axis, Reduce, Tensor, total
from autotune.language.keys import Operator, Values


def _define(values: Values) -> Definition:
    batch = (values["b"],) if "b" in values else ()
    m, n, k = values["m"], values["n"], values["k"]

    def product(x: Tensor, w: Tensor, *axes: Axis) -> Reduce:
        *leading, row, column = axes
        depth = Axis(k, "k")
        return total(x[*leading, row, depth] * w[*leading, column, depth], depth)

    return tail.define(values, (*batch, m, k), (*batch, n, k), (*batch, m, n), product)


DENSE = Operator("dense", {name: keys.integer() for name in "mnk"} | tail.KEYS, tail.normalize, _define)
BATCH_MATMUL = Operator("batch_matmul", {name: keys.integer() for name in "bmnk"} | tail.KEYS, tail.normalize, _define)
