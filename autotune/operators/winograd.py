"""Winograd's minimal filtering F(m x m, 3 x 3), as exact matrices and as four plain definitions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

from autotune.language.expr import Axis, Expr, Tensor, compute, reductions, substitute, table, total
from autotune.operators.task import Task
from autotune.spec.integers import ceil_div

Matrix = list[list[Fraction]]

_TAPS = 3
# Pairing 1/2 with -2 keeps the matrices' entries, and so the rounding errors, smaller than 2 and -2 do.
_POINTS = (Fraction(0), Fraction(1), Fraction(-1), Fraction(1, 2), Fraction(-2))


class Transforms(NamedTuple):
    """In one dimension, `y = output @ ((weight @ w) * (input @ x))`."""

    input: Matrix
    weight: Matrix
    output: Matrix


def _polynomial_with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    coefficients, zero = [Fraction(1)], [Fraction(0)]
    for root in roots:
        coefficients = [up - root * same for up, same in zip(zero + coefficients, coefficients + zero, strict=True)]
    return coefficients


@cache
def transforms(tile: int) -> Transforms:
    """Toom-Cook: evaluate at `tile + 1` points and at infinity, then interpolate."""
    points = _POINTS[: tile + _TAPS - 2]
    inputs, weights = [], []
    for point in points:
        others = [other for other in points if other != point]
        inputs.append([*_polynomial_with_roots(others), Fraction(0)])
        weights.append([point**power / math.prod(point - other for other in others) for power in range(_TAPS)])
    inputs.append(_polynomial_with_roots(points))
    weights.append([Fraction(power == _TAPS - 1) for power in range(_TAPS)])
    outputs = [[*(point**power for point in points), Fraction(power == tile - 1)] for power in range(tile)]
    return Transforms(inputs, weights, outputs)


@cache
def error_growth(tile: int) -> float:
    """How many times larger rounding errors come out in two dimensions, for independent random data."""
    inputs, weights, outputs = transforms(tile)
    sizes = [sum(v * v for v in b) * sum(v * v for v in g) for b, g in zip(inputs, weights, strict=True)]
    return float(max(sum(a * a * size for a, size in zip(row, sizes, strict=True)) for row in outputs) / _TAPS)


class Stages(NamedTuple):
    weights: Tensor
    patches: Tensor
    products: Tensor
    output: Tensor


def _both_ways(matrix: Tensor, row: Expr, column: Expr, element: Callable[[Axis, Axis], Expr]) -> Expr:
    """Element (row, column) of `matrix @ elements @ matrix.T`."""
    down, across = Axis(matrix.shape[1]), Axis(matrix.shape[1])
    return total(matrix[row, down] * total(matrix[column, across] * element(down, across), across), down)


@lru_cache(maxsize=64)
def stages(task: Task, tile: int, dtype: str) -> Stages:
    """For a 3x3 conv2d with no stride, dilation or groups. Transformed operands are stored as `dtype`."""
    definition = task.definition
    x, w = definition.inputs[:2]
    to_patch, to_weight, to_output = map(table, ("input", "weight", "output"), transforms(tile))
    size = tile + _TAPS - 1
    down, across = (ceil_div(extent, tile) for extent in definition.output.shape[1:3])
    tiles = task.n * down * across

    def weight(i: Axis, j: Axis, co: Axis, ci: Axis) -> Expr:
        return _both_ways(to_weight, i, j, lambda r, s: w[0, co, r, s, ci])

    def patch(i: Axis, j: Axis, number: Axis, ci: Axis) -> Expr:
        top, left = number // across % down * tile - task.pad[0], number % across * tile - task.pad[1]
        return _both_ways(to_patch, i, j, lambda r, s: x[number // across // down, top + r, left + s, 0, ci])

    weights = compute("w_transformed", (size, size, task.co, task.ci), dtype, weight)
    patches = compute("x_transformed", (size, size, tiles, task.ci), dtype, patch)

    def product(i: Axis, j: Axis, number: Axis, co: Axis) -> Expr:
        ci = Axis(task.ci, "channel")
        return total(patches[i, j, number, ci] * weights[i, j, co, ci], ci)

    products = compute("products", (size, size, tiles, task.co), "float32", product)

    direct = definition.output
    image, row, column, _, co = direct.axes
    number = (image * down + row // tile) * across + column // tile
    value = _both_ways(to_output, row % tile, column % tile, lambda i, j: products[i, j, number, co])
    assert direct.body is not None  # its epilogue stays, around another sum
    output = replace(direct, body=substitute(direct.body, dict.fromkeys(reductions(direct.body), value)))
    return Stages(weights, patches, products, output)
