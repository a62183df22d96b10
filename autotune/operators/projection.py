"""What a transformer puts around a dense layer: a norm of its input or of its residual, and a gate of its two halves.

With `gate`, w and the bias have 2n rows, and the result is `gate(first half) * second half`. After the residual, the
inputs are those of `NORM_INPUTS` that the keys call for. A row's moments are its mean and the factor that standardizes
it: one layer writes them, so that a later one can add the same normalized rows, which never reach memory.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from autotune.language.activations import ACTIVATIONS
from autotune.language.definition import Definition
from autotune.language.elementwise import C
from autotune.language.expr import Axis, Expr, Tensor, accesses, call, compute, substitute, tensor, total
from autotune.language.reference import Array
from autotune.operators import keys, products, rotary
from autotune.operators.keys import Key, Values
from autotune.spec.dtypes import FLOATS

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
    return any(map(values.get, ("gate", "norm", "residual_norm", "rotary")))


def normalize(values: Values) -> None:
    if is_projection(values) and (values["input_dtype"] or values["qdq"] or values["dtype"] not in FLOATS):
        raise ValueError("gate, norm and rotary need an input and a result of one float type, and no qdq")
    for name, other in (("gate", "rotary"), ("rotary", "moments")):
        if values[name] and (given := [key for key in ("act", "residual", "post", "epilogue", other) if values[key]]):
            raise ValueError(f"{name} is the whole epilogue, but for a bias, so it cannot have {given[0]}")
    if values["eps"] < 0:
        raise ValueError("eps must not be negative")
    if values["moments"] and values["norm"] != "layer":
        raise ValueError("moments needs norm=layer")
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


def all_columns(values: Values) -> int:
    """Those of both halves, or of the keys and the values too."""
    return values["n"] * (2 if values.get("gate") else 1) + 2 * rotary.cached_columns(values)


def layer_of(values: Values) -> Values:
    """The dense layer within."""
    own = {name: key.default for name, key in (KEYS | rotary.KEYS).items() if name != "residual_norm"}
    return values | own | {"n": all_columns(values)}


def gated(values: Values, wide: Tensor, column: Axis, first: Expr, second: Expr) -> Tensor:
    """Of the layer's results in that column of each half, for the row that is the first axis of `wide`."""
    body = ACTIVATIONS[values["gate"]](first) * second
    return Tensor("out", (wide.shape[0], values["n"]), wide.dtype, (wide.axes[0], column), body)


def define(values: Values, layer: Definition) -> Definition:
    """`layer` is the definition of `layer_of(values)`, with a plain residual."""
    (m, n, k, dtype), output = (values[key] for key in ("m", "n", "k", "dtype")), layer.output
    assert output.body is not None
    reads, is_constant = {each.tensor.name: each for each in accesses(output.body)}, values["gain"] == "constant"
    added = [tensor("gain", (k,), dtype, is_constant)] * bool(values["norm"])
    added += [tensor("shift", (k,), dtype, is_constant)] * (values["norm"] == "layer")
    if values["residual_norm"]:
        added += [tensor("residual_moments", (m, 2), "float32")]
        added += [tensor(name, (n,), dtype) for name in ("residual_gain", "residual_shift")]
    inputs, normed, moments = {each.name: each for each in added}, dict[Expr, Expr](), list[Tensor]()
    if values["norm"]:
        rows, *moments = _normalized(reads["x"].tensor, values, inputs)
        normed[reads["x"]] = rows[reads["x"].indices]
    if values["residual_norm"]:
        (row, column), (both, gain, shift) = output.axes, added[-3:]
        normed[reads["residual"]] = (reads["residual"] - both[row, 0]) * both[row, 1] * gain[column] + shift[column]
    body, column = substitute(output.body, normed), output.axes[1]
    own = Axis(n, "column")
    halves = (substitute(body, {column: at}) for at in (own, own + n))
    output = gated(values, output, own, *halves) if values["gate"] else replace(output, body=body)
    make_inputs = partial(_drawn, values, layer, added)
    return replace(layer, inputs=(*layer.inputs, *added), outputs=(output, *moments), make_inputs=make_inputs)


def _drawn(values: Values, layer: Definition, added: list[Tensor], rng: np.random.Generator) -> list[Array]:
    """Long normal rows all have nearly the same moments, which would hide a norm that is skipped or misplaced."""
    arrays, rows = layer.random_inputs(int(rng.integers(1 << 31))), (values["m"], 1)
    if values["norm"]:
        arrays["x"] = (arrays["x"].astype(np.float32) + rng.uniform(-1, 1, rows)) * rng.uniform(0.5, 2, rows)
    return [*arrays.values(), *(rng.standard_normal(each.shape) for each in added)]
