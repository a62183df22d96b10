"""Rotary embedding, as a sum of two products or as the two halves of its result."""

from autotune.language.expr import Expr
from autotune.networks.definitions.transformer import rotary
from autotune.networks.graph import Value
from autotune.networks.lengths import same_shapes
from autotune.networks.patterns.spelling import Leaf, Spelling, dense, same_views
from autotune.spec.dtypes import FLOATS
from autotune.spec.sizes import varies


def as_rotary(s: Spelling, y: Value) -> Value | None:
    if y.dtype not in FLOATS or not y.shape or varies(y.shape[-1]):
        return None
    found = _as_sum(s, y) or _as_halves(s, y)
    return rotary(s.graph, *found) if found and found[0].dtype == y.dtype else None


def _as_sum(s: Spelling, y: Value) -> tuple[Value, Value, Value, bool] | None:
    """`x * cos + joined(-b, a) * sin`."""
    for straight, turned in s.pairs(Leaf(y), "add"):
        for joined, sin in _factors(s, turned):
            if not same_shapes(joined.shape, y.shape) or not (parts := _joined(s, joined)):
                continue
            negated, first, interleaved = parts
            scaled = s.scaled(Leaf(negated))
            second = s.value(scaled[0]) if scaled and scaled[1] == -1 else None
            for x, cos in _factors(s, straight):
                if second and same_shapes(x.shape, y.shape) and _are_pairs(s, x, first, second, interleaved):
                    return x, cos, sin, interleaved
    return None


def _as_halves(s: Spelling, y: Value) -> tuple[Value, Value, Value, bool] | None:
    """`joined(a * cos - b * sin, a * sin + b * cos)`."""
    if not (parts := _joined(s, y)) or not (difference := s.arguments(Leaf(parts[0]), "sub")):
        return None
    sums = [[_factors(s, each) for each in pair] for pair in s.pairs(Leaf(parts[1]), "add")]
    for first, cos in _factors(s, difference[0]):
        for second, sin in _factors(s, difference[1]):
            if not any((first, sin) in left and (second, cos) in right for left, right in sums):
                continue
            for x, _ in s.views(first):
                fits = same_shapes(x.shape, y.shape) and same_shapes(first.shape, parts[0].shape)
                if fits and _are_pairs(s, x, first, second, parts[2]):
                    return x, cos, sin, parts[2]
    return None


def _factors(s: Spelling, term: Expr) -> list[tuple[Value, Value]]:
    return [(a, b) for left, right in s.pairs(term, "mul") if (a := s.value(left)) and (b := s.value(right))]


def _joined(s: Spelling, y: Value) -> tuple[Value, Value, bool] | None:
    """The two parts of its last axis, and whether they take turns."""
    half = (*y.shape[:-1], y.shape[-1] // 2)
    for source in s.reshaped_from(y):
        node = s.maker(source, "concat")
        if not node or len(node.inputs) != 2 or node.settings["axis"] != len(source.shape) - 1:
            continue
        interleaved = same_shapes(source.shape, (*half, 2))
        if all(same_shapes(part.shape, (*half, *[1] * interleaved)) for part in node.inputs):
            left, right = ([x for x in s.reshaped_from(part) if same_shapes(x.shape, half)] for part in node.inputs)
            return (left[-1], right[-1], interleaved) if left and right else None
    return None


def _are_pairs(s: Spelling, x: Value, first: Value, second: Value, interleaved: bool) -> bool:
    half, rest = x.shape[-1] // 2, (slice(None),) * (len(x.shape) - 1)
    slices = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    return all(
        any(
            s.same(Leaf(source), Leaf(x)) and same_views(view, dense(x)[(*rest, own)]) for source, view in s.views(part)
        )
        for part, own in zip((first, second), slices, strict=True)
    )
