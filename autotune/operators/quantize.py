"""The quantize operator: rows of floats to eight-bit codes, after any layer norm or RMS norm.

Its inputs are x, then those of `weight`, `bias`, `scale` and `zero` that the keys call for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from autotune.language.definition import Definition, tolerance_of
from autotune.language.expr import Axis, Expr, Reduce, Tensor, call, compute, tensor
from autotune.operators import keys
from autotune.operators.keys import Key, Operator, Values
from autotune.operators.quantization import EIGHT_BITS, FLOAT8, LIMITS, code_of, nearest_code
from autotune.spec.dtypes import parse_type

EPS = 1e-5
_LEAST_SCALE = 2.0**-126  # of a row of zeros. A subnormal one would be flushed on some devices

Element = Callable[[Axis, Axis], Expr]


def _normalize(values: Values) -> None:
    is_fixed = values["scale"] == "fixed"
    for key, is_possible, needed in (
        ("weight", values["norm"], "a norm"),
        ("bias", values["norm"], "a norm"),
        ("zero", is_fixed, "a fixed scale"),
        ("zero", values["dtype"] != FLOAT8, "a dtype of int8 or uint8"),
    ):
        if values[key] and not is_possible:
            raise ValueError(f"{key} needs {needed}")
    if values["dtype"] == "uint8" and not is_fixed:
        raise ValueError("uint8 has no negative codes, so it needs a fixed scale")
    if values["eps"] < 0:
        raise ValueError("eps must not be negative")
    values["eps"] = values["eps"] if values["norm"] else EPS


def _of_rows(name: str, x: Tensor, op: str, element: Element, finish: Callable[[Expr], Expr]) -> Tensor:
    column = Axis(x.shape[1], "k")
    return compute(name, x.shape[:1], "float32", lambda row: finish(Reduce(element(row, column), (column,), op)))


def _normed(values: Values, inputs: dict[str, Tensor]) -> Element:
    """It is never rounded to the type of x."""
    x, share = inputs["x"], 1 / values["k"]
    mean = _of_rows("mean", x, "add", lambda *at: x[at], lambda total: total * share)

    def centred(row: Axis, column: Axis) -> Expr:
        return x[row, column] - mean[row] if values["norm"] == "layer" else x[row, column]

    def inverse_root(total: Expr) -> Expr:
        return call("rsqrt", total * share + values["eps"])

    factor = _of_rows("factor", x, "add", lambda *at: centred(*at) ** 2, inverse_root)

    def element(row: Axis, column: Axis) -> Expr:
        y = centred(row, column) * factor[row] if values["norm"] else x[row, column]
        y = y * inputs["weight"][column] if "weight" in inputs else y
        return y + inputs["bias"][column] if "bias" in inputs else y

    return element


def _define(values: Values) -> Definition:
    dtype, shape = values["dtype"], (values["m"], values["k"])
    inputs = {"x": tensor("x", shape, values["input_dtype"])}
    inputs |= {name: tensor(name, shape[1:], values["input_dtype"]) for name in ("weight", "bias") if values[name]}
    inputs |= {"scale": tensor("scale", (1,), "float32")} if values["scale"] == "fixed" else {}
    inputs |= {"zero": tensor("zero", (1,), dtype)} if values["zero"] else {}
    value = _normed(values, inputs)

    def scale_for(peak: Expr) -> Expr:
        return call("maximum", peak / LIMITS[dtype][1], _LEAST_SCALE)

    scales = _of_rows("scales", inputs["x"], "maximum", lambda *at: abs(value(*at)), scale_for)

    def code(row: Axis, column: Axis) -> Expr:
        zero = inputs["zero"][0] if "zero" in inputs else 0
        if "scale" in inputs:
            return code_of(value(row, column), dtype, inputs["scale"][0], zero)
        return nearest_code(value(row, column) * (1 / scales[row]), dtype, zero)  # its own scale needs no exact ties

    codes = compute("out", shape, dtype, code)
    return Definition(
        tuple(inputs.values()),
        (codes,) if "scale" in inputs else (codes, scales),
        own_tolerance=tolerance_of("float32"),
        make_inputs=lambda rng: [_drawn(rng, each, dtype) for each in inputs.values()],
        minds_ties=True,
    )


def _drawn(rng: np.random.Generator, given: Tensor, dtype: str) -> Any:
    """Rows differ in their mean and their spread, and a fixed scale lets some values saturate."""
    low, high = LIMITS[dtype]
    if given.name == "scale":
        return rng.uniform(4, 6, 1) / (high - low)
    if given.name == "zero":
        return rng.integers(low + 96, high - 96, 1)
    normal = rng.standard_normal(given.shape, np.float32)
    if given.name == "x":
        normal += rng.uniform(-1, 1, (len(normal), 1))
        normal *= rng.uniform(0.25, 1.75, (len(normal), 1))
    return normal


_KEYS = {
    "m": keys.integer(),
    "k": keys.integer(),
    "dtype": Key(partial(parse_type, options=EIGHT_BITS), "int8"),
    "input_dtype": keys.DTYPE["dtype"],
    "scale": keys.one_of(("rows", "fixed"), "rows"),
    "zero": keys.flag(),
    "norm": keys.one_of(("layer", "rms")),
    "weight": keys.flag(),
    "bias": keys.flag(),
    "eps": Key(keys.parse_finite, EPS),
}
QUANTIZE = Operator("quantize", _KEYS, _normalize, _define, varying=("m",))
