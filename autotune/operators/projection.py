"""What a transformer puts around a dense layer: an RMS norm of its input, and a gate of its two halves.

With `gate`, w and the bias have 2n rows, and the result is `gate(first half) * second half`. With `norm`, a last
input `gain` scales the normalized row.
"""

from autotune.language.activations import ACTIVATIONS
from autotune.language.definition import Definition, weight_scale
from autotune.language.elementwise import B, C, expanded
from autotune.language.expr import Axis, Expr, Tensor, call, compute, tensor, total
from autotune.operators import keys, products, quantization
from autotune.operators.keys import Key, Values

_EPS = 1e-5
KEYS = {"gate": keys.one_of(tuple(ACTIVATIONS)), "norm": keys.one_of(("rms",)), "eps": Key(keys.parse_finite, _EPS)}


def is_projection(values: Values) -> bool:
    """Of any built-in product's."""
    return bool(values.get("gate") or values.get("norm"))


def normalize(values: Values) -> None:
    if is_projection(values) and quantization.is_quantized(values):
        raise ValueError("gate and norm need arrays of one float type")
    if values["gate"] and any(values[key] for key in ("act", "residual", "post", "epilogue")):
        raise ValueError("gate is the whole epilogue, but for a bias")
    if values["eps"] < 0:
        raise ValueError("eps must not be negative")
    values["eps"] = values["eps"] if values["norm"] else _EPS


def inverse_root(x: Tensor, row: Axis, k: Axis, eps: float) -> Expr:
    element = x[row, k]
    return call("rsqrt", total(element * element, k) * (1 / k.extent) + eps)


def define(values: Values) -> Definition:
    m, n, k, dtype, epilogue = *(values[key] for key in ("m", "n", "k", "dtype")), products.epilogue_of(values)
    halves = (2,) * bool(values["gate"])
    x, w = tensor("x", (m, k), dtype), tensor("w", (*halves, n, k), dtype, values["weight"] == "constant")
    bias = tensor("bias", (*halves, n), dtype) if B in epilogue.walk() else None
    residual = tensor("residual", (m, n), dtype) if C in epilogue.walk() else None
    gain, left = tensor("gain", (k,), dtype) if values["norm"] else None, x
    if gain:
        factor = compute("factor", (m,), "float32", lambda row: inverse_root(x, row, Axis(k, "k"), values["eps"]))
        left = compute("normed", (m, k), dtype, lambda row, at: x[row, at] * factor[row] * gain[at])

    def element(row: Axis, column: Axis) -> Expr:
        def layer(*half: int) -> Expr:
            along = Axis(k, "k")
            y = total(left[row, along] * w[*half, column, along], along)
            return expanded(epilogue, [y, bias[*half, column] if bias else B, residual[row, column] if residual else C])

        return ACTIVATIONS[values["gate"]](layer(0)) * layer(1) if halves else layer()

    return Definition(
        tuple(filter(None, (x, w, bias, residual, gain))),
        (compute("out", (m, n), dtype, element),),
        values["precision"],
        {"w": (2 * n, k), "bias": (2 * n,)} if halves else {},
        {"w": weight_scale(k)},
    )
