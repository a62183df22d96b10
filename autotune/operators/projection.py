"""What a transformer puts around a dense layer: a norm of its input or of its residual, and a gate of its two halves.

With `gate`, w and the bias have 2n rows, and the result is `gate(first half) * second half`. After the residual, the
inputs are those of `NORM_INPUTS` that the keys call for. A row's moments are its mean and the factor that standardizes
it: one layer writes them, so that a later one can add the same normalized rows, which never reach memory.
"""

from functools import partial

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.definition import Definition, weight_scale
from autotune.language.elementwise import B, C, expanded
from autotune.language.expr import Axis, Expr, Tensor, call, compute, tensor, total
from autotune.language.reference import Array
from autotune.operators import keys, products, quantization
from autotune.operators.keys import Key, Values

_EPS = 1e-5
KEYS = {
    "gate": keys.one_of(tuple(ACTIVATIONS)),
    "norm": keys.one_of(("rms", "layer")),
    "eps": Key(keys.parse_finite, _EPS),
    "gain": keys.one_of(("constant", "variable"), "variable"),
    "moments": keys.flag(),
    "residual_norm": keys.flag(),
}
NORM_INPUTS = ("gain", "shift", "residual_moments", "residual_gain", "residual_shift")


def is_projection(values: Values) -> bool:
    """Of any built-in product's."""
    return bool(values.get("gate") or values.get("norm") or values.get("residual_norm"))


def normalize(values: Values) -> None:
    if is_projection(values) and quantization.is_quantized(values):
        raise ValueError("gate and norm need arrays of one float type")
    if values["gate"] and any(values[key] for key in ("act", "residual", "post", "epilogue")):
        raise ValueError("gate is the whole epilogue, but for a bias")
    if values["eps"] < 0:
        raise ValueError("eps must not be negative")
    if values["moments"] and (values["norm"] != "layer" or values["n"] < 2):
        raise ValueError("moments needs norm=layer, and an n of at least 2")
    if values["residual_norm"] and C not in products.epilogue_of(values).walk():
        raise ValueError("residual_norm needs a residual")
    values["eps"] = values["eps"] if values["norm"] else _EPS
    values["gain"] = values["gain"] if values["norm"] and values["weight"] == "constant" else "variable"


def inverse_root(element: Expr, k: Axis, eps: float) -> Expr:
    return call("rsqrt", total(element * element, k) * (1 / k.extent) + eps)


def _normalized(x: Tensor, values: Values, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """The rows, and then their moments if those are an output."""
    (m, k), first, second = x.shape, Axis(x.shape[1], "k"), Axis(x.shape[1], "k")
    mean = compute("mean", (m,), "float32", lambda row: total(x[row, first], first) * (1 / k))

    def centred(row: Axis, at: Axis) -> Expr:
        return x[row, at] - mean[row] if "shift" in inputs else x[row, at]

    def element(row: Axis, at: Axis) -> Expr:
        scaled = centred(row, at) * factor[row] * inputs["gain"][at]
        return scaled + inputs["shift"][at] if "shift" in inputs else scaled

    factor = compute("factor", (m,), "float32", lambda row: inverse_root(centred(row, second), second, values["eps"]))
    moments = compute("moments", (m, 2), "float32", lambda row, at: call("where", at < 1, mean[row], factor[row]))
    return compute("normed", (m, k), x.dtype, element), *[moments] * values["moments"]


def define(values: Values) -> Definition:
    m, n, k, dtype, epilogue = *(values[key] for key in ("m", "n", "k", "dtype")), products.epilogue_of(values)
    halves, is_constant = (2,) * bool(values["gate"]), values["gain"] == "constant"
    given = [tensor("x", (m, k), dtype), tensor("w", (*halves, n, k), dtype, values["weight"] == "constant")]
    given += [tensor("bias", (*halves, n), dtype)] * (B in epilogue.walk())
    given += [tensor("residual", (m, n), dtype)] * (C in epilogue.walk())
    given += [tensor("gain", (k,), dtype, is_constant)] * bool(values["norm"])
    given += [tensor("shift", (k,), dtype, is_constant)] * (values["norm"] == "layer")
    if values["residual_norm"]:
        given += [tensor("residual_moments", (m, 2), "float32")]
        given += [tensor(name, (n,), dtype) for name in ("residual_gain", "residual_shift")]
    inputs = {each.name: each for each in given}
    left, *moments = _normalized(inputs["x"], values, inputs) if values["norm"] else [inputs["x"]]

    def residual(row: Axis, column: Axis) -> Expr:
        if not values["residual_norm"]:
            return inputs["residual"][row, column] if "residual" in inputs else C
        mean, factor = (inputs["residual_moments"][row, at] for at in (0, 1))
        standard = (inputs["residual"][row, column] - mean) * factor
        return standard * inputs["residual_gain"][column] + inputs["residual_shift"][column]

    def element(row: Axis, column: Axis) -> Expr:
        def layer(*half: int) -> Expr:
            along = Axis(k, "k")
            y = total(left[row, along] * inputs["w"][*half, column, along], along)
            bias = inputs["bias"][*half, column] if "bias" in inputs else B
            return expanded(epilogue, [y, bias, residual(row, column)])

        return ACTIVATIONS[values["gate"]](layer(0)) * layer(1) if halves else layer()

    shapes = {each.name: each.shape for each in given} | ({"w": (2 * n, k), "bias": (2 * n,)} if halves else {})
    return Definition(
        tuple(given),
        (compute("out", (m, n), dtype, element), *moments),
        values["precision"],
        shapes,
        make_inputs=partial(_drawn, values, {name: shapes[name] for name in inputs}),
    )


def _drawn(values: Values, shapes: dict[str, tuple[int, ...]], rng: np.random.Generator) -> list[Array]:
    """Long normal rows all have nearly the same moments, which would hide a norm that is skipped or misplaced."""
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays["w"] *= weight_scale(values["k"])
    if values["norm"]:
        rows = (values["m"], 1)
        arrays["x"] = (arrays["x"] + rng.uniform(-1, 1, rows)) * rng.uniform(0.5, 2, rows)
    return list(arrays.values())
