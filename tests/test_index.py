"""The integer simplifier against Python's own arithmetic."""

import itertools
import operator

from helpers import H100
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.codegen.targets.cuda import CudaPrinter
from autotune.spec.index import ALWAYS, NEVER, as_index, below, flatten, minimum, unflatten, variable

BOUNDS = {"a": (0, 7), "b": (-2, 3), "c": (0, 3)}
POINTS = [
    dict(zip(BOUNDS, values, strict=True))
    for values in itertools.product(*(range(lo, hi + 1) for lo, hi in BOUNDS.values()))
]
trees = st.recursive(
    st.sampled_from(list(BOUNDS)) | st.integers(-9, 40),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "min"]), inner, inner)
        | st.tuples(st.just("mul"), inner, st.sampled_from([-4, -1, 0, 2, 3, 4, 8, 12, 16]))
        | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, st.sampled_from([1, 2, 3, 4, 6, 8, 16, 24]))
    ),
    max_leaves=8,
)
seeded = settings(max_examples=400, derandomize=True, deadline=None)


def plain(tree, point):
    if not isinstance(tree, tuple):
        return point.get(tree, tree)
    op, left, right = tree
    return (min if op == "min" else getattr(operator, op))(plain(left, point), plain(right, point))


def simplified(tree):
    if not isinstance(tree, tuple):
        return variable(tree, *BOUNDS[tree]) if tree in BOUNDS else as_index(tree)
    op, left, right = tree
    if op in ("mul", "floordiv", "mod"):
        return getattr(operator, op)(simplified(left), right)
    return (minimum if op == "min" else getattr(operator, op))(simplified(left), simplified(right))


def value(index, point):
    total = index.constant
    for atom, factor in index.terms.items():
        args = [value(arg, point) for arg in atom.args]
        assert atom.op not in ("div", "mod") or args[0] >= 0, "C would round this the other way"
        function = {"div": operator.floordiv, "mod": operator.mod, "min": min}.get(atom.op)
        total += factor * (function(*args) if function else point[atom.name])
    return total


@seeded
@given(trees)
def test_values_bounds_and_divisors_hold(tree):
    index = simplified(tree)
    recombined = index.recombined()
    for point in POINTS:
        want = plain(tree, point)
        assert value(index, point) == value(recombined, point) == want
        assert index.low <= want <= index.high
        assert want % index.divisor == 0 if index.divisor else want == 0


@seeded
@given(trees, st.integers(-8, 40))
def test_guards_hold_exactly_where_the_comparison_does(tree, limit):
    guard = below(simplified(tree), limit)
    for point in POINTS:
        assert all(value(index, point) < 0 for index in guard.negatives) == (plain(tree, point) < limit)


@seeded
@given(trees, st.integers(0, 3))
def test_substitution(tree, number):
    index = simplified(tree).at(variable("c", 0, 3).sole_atom, number)
    assert all(value(index, point) == plain(tree, point | {"c": number}) for point in POINTS)


def test_what_vector_accesses_rely_on_simplifies():
    tile, lane = variable("tile", 0, 99), variable("lane", 0, 3)
    position = tile * 4 + lane
    assert flatten(unflatten(position, (5, 10, 8)), (5, 10, 8)) == position
    assert position // 8 == tile // 2
    assert position % 8 == tile % 2 * 4 + lane
    assert below(position, 200) == below(tile, 50)
    assert (below(position, 400), below(position, 0)) == (ALWAYS, NEVER)


def test_printing():
    printer, tile = CudaPrinter(H100), variable("tile", 0, 99)
    assert printer.index((tile + 1) // 3 * 2 - tile % 8 - 5) == "((tile + 1) / 3) * 2 - (tile & 7) - 5"
    assert printer.index(tile * (1 << 26)) == "(long long)tile * 67108864"
    assert printer.guard(below(4, tile) & below(tile, 9)) == "tile >= 5 && tile < 9"
