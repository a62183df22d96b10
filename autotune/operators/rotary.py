"""A decoder's queries, keys and values as one dense layer, with their rotation and the writes into its caches.

`n` counts the queries' columns, which are the result. The keys' rows of w follow theirs, and then the values'. A row of
x is one token of one sequence. A position out of range is not written, and one named twice may mix its tokens.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from autotune.language.definition import Definition
from autotune.language.expr import Access, Axis, Expr, Tensor, as_expr, call, compute, converted, tensor
from autotune.language.indices import from_the_front, last_naming
from autotune.language.reference import Array
from autotune.operators import keys
from autotune.operators.keys import Values
from autotune.spec.sizes import varies

KEYS = {
    "rotary": keys.one_of(("halves", "neighbours")),
    "cache": keys.numbers(1, None),
    "angles": keys.numbers(1, None),
}
ROTARY_INPUTS = ("cos", "sin", "positions", "keys", "values")


def normalize(values: Values) -> None:
    if not values["rotary"]:
        if values["cache"] or values["angles"]:
            raise ValueError("cache and angles need rotary")
        return
    if len(values["cache"] or ()) != 4:
        raise ValueError("rotary needs cache, as batch x heads x room x d")
    m, (batch, _, room, d) = values["m"], values["cache"]
    if varies(m) or m % batch or m > batch * room:
        raise ValueError("with rotary, m is the batch times a fixed number of tokens, for which the cache has room")
    if d % 2 or values["n"] % d:
        raise ValueError("the cache's d must be even, and divide n")
    if values["angles"] not in (None, *((rows, width) for rows in (m, m // batch) for width in (d, d // 2))):
        raise ValueError("angles has a row for each row of x or each token, and d or half as many columns")
    values["angles"] = None if values["angles"] == (m, d) else values["angles"]


def cached_columns(values: Values) -> int:
    """Of the keys, and also of the values."""
    return values["cache"][1] * values["cache"][3] if values.get("rotary") else 0


def column_of(values: Values, pair: Expr, side: Expr | int) -> Expr:
    half = values["cache"][3] // 2
    return (
        pair * 2 + side if values["rotary"] == "neighbours" else pair // half * (2 * half) + pair % half + side * half
    )


def rotated(
    values: Values, inputs: dict[str, Tensor], row: Expr, pair: Expr, side: Expr | int, own: Expr, other: Expr
) -> Expr:
    """One side of a pair."""
    (rows, width), d = inputs["cos"].shape, values["cache"][3]
    at = row % rows, column_of(values, pair % (d // 2), side) if width == d else pair % width
    return own * inputs["cos"][at] + other * converted(as_expr(2 * side - 1), "float32") * inputs["sin"][at]


def _position(inputs: dict[str, Tensor], token: Expr) -> Expr:
    return from_the_front(inputs["positions"][token], inputs["keys"].shape[2])


def places(values: Values, definition: Definition, row: Expr, column: Expr) -> tuple[Access, ...]:
    """Of an element of the layer, in each output. It lies inside one of them at most."""
    inputs, (queries, *caches) = {each.name: each for each in definition.inputs}, definition.outputs
    (tokens,), (_, heads, _, d) = inputs["positions"].shape, values["cache"]
    position, head = _position(inputs, row % tokens), column // d - values["n"] // d
    cached = (each[row // tokens, head - at * heads, position, column % d] for at, each in enumerate(caches))
    return queries[row, column], *cached


def outputs_of(values: Values, inputs: dict[str, Tensor], wide: Tensor) -> tuple[Tensor, ...]:
    """From all the layer's columns."""
    (tokens,), (_, _, room, d), n = inputs["positions"].shape, values["cache"], values["n"]

    def turned(row: Expr, head: Expr, at: Expr) -> Expr:
        pair, side = (at // 2, at % 2) if values["rotary"] == "neighbours" else (at % (d // 2), at // (d // 2))
        both = wide[row, head * d + at], wide[row, head * d + column_of(values, pair, 1 - side)]
        return rotated(values, inputs, row, pair, side, *both)

    def naming(position: Axis) -> Expr:
        token = Axis(tokens, "token")
        return last_naming(position, _position(inputs, token), token)

    def written(old: Tensor, first_column: int, new: Callable[[Expr, Expr, Expr], Expr]) -> Tensor:
        def element(batch: Axis, head: Axis, position: Axis, at: Axis) -> Expr:
            token = named[position]
            own = new(batch * tokens + call("maximum", token, 0), head + first_column // d, at)
            return call("where", token < 0, old[batch, head, position, at], own)

        return replace(compute(f"new_{old.name}", old.shape, old.dtype, element), updates=old)

    named = compute("named", (room,), "int32", naming)
    return (
        compute("out", (values["m"], n), wide.dtype, lambda row, column: turned(row, column // d, column % d)),
        written(inputs["keys"], n, turned),
        written(inputs["values"], n + cached_columns(values), lambda row, head, at: wide[row, head * d + at]),
    )


def define(values: Values, layer: Definition) -> Definition:
    """`layer` gives all the columns."""
    m, cache, dtype = values["m"], values["cache"], values["dtype"]
    shapes = (*[values["angles"] or (m, cache[3])] * 2, (m // cache[0],), cache, cache)
    types = (dtype, dtype, "int64", dtype, dtype)
    added = dict(zip(ROTARY_INPUTS, map(tensor, ROTARY_INPUTS, shapes, types), strict=True))
    return replace(
        layer,
        inputs=(*layer.inputs, *added.values()),
        outputs=outputs_of(values, added, replace(layer.output, name="wide")),
        make_inputs=partial(_drawn, layer, added),
    )


def _drawn(layer: Definition, added: dict[str, Tensor], rng: np.random.Generator) -> list[Array]:
    """Positions differ, and some count from the end."""
    (tokens,), cache, angles = added["positions"].shape, added["keys"].shape, rng.uniform(0, 7, added["cos"].shape)
    positions = rng.choice(cache[2], tokens, replace=False) - cache[2] * rng.integers(0, 2, tokens)
    arrays = layer.random_inputs(int(rng.integers(1 << 31))).values()
    return [*arrays, np.cos(angles), np.sin(angles), positions, *rng.standard_normal((2, *cache), np.float32)]
