"""The converter of Einsum. Floats are contracted in pairs, from the left, each as a matrix product."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

from autotune.language.expr import Axis, Expr, total
from autotune.networks.definitions.elements import type_of
from autotune.networks.graph import Value
from autotune.networks.lengths import broadcast_shapes
from autotune.networks.onnx.call import Call, Converter
from autotune.networks.onnx.layers import matrix_product
from autotune.spec.dtypes import FLOATS

Label = str | int  # a letter, or an axis under the ellipsis, counted from the end


class Term(NamedTuple):
    value: Value
    labels: list[Label]


def _labels(text: str, spare: int) -> list[Label]:
    before, dots, after = text.partition("...")
    return [*before, *range(-spare if dots else 0, 0), *after]


def _term(call: Call, text: str, x: Value) -> Term:
    """Without its axes of length one, so that those broadcast."""
    labels = _labels(text, len(x.shape) - len(text.replace("...", "")))
    kept = [(label, length) for label, length in zip(labels, x.shape, strict=True) if length != 1]
    return Term(call.reshaped(x, [length for _, length in kept]), [label for label, _ in kept])


def _summed(call: Call, terms: Sequence[Term], labels: list[Label], lengths: dict[Label, int]) -> Term:
    """As its definition, which also takes diagonals."""
    if len(terms) == 1 and len(terms[0].labels) == len(labels):
        order = list(map(terms[0].labels.index, labels))
        return Term(call.graph.view(terms[0].value, lambda array: array.transpose(order)), labels)

    def element(*given: Any) -> Expr:
        inner = {label: Axis(lengths[label]) for term in terms for label in term.labels if label not in labels}
        at = dict(zip(labels, given[len(terms) :], strict=True)) | inner
        body = reduce(mul, (x[tuple(map(at.get, term.labels))] for x, term in zip(given, terms, strict=False)))
        return total(body, *inner.values()) if inner else body

    values = [term.value for term in terms]
    return Term(call.graph.compute(values, [lengths[n] for n in labels], call.typed(type_of(*values)), element), labels)


def _paired(call: Call, left: Term, right: Term, needed: set[Label], lengths: dict[Label, int]) -> Term:
    ours, theirs = dict.fromkeys(left.labels), dict.fromkeys(right.labels)
    batch, inner = ([n for n in ours if n in theirs and (n in needed) == kept] for kept in (True, False))
    rows, columns = ([n for n in a if n not in b and n in needed] for a, b in ((ours, theirs), (theirs, ours)))
    labels = batch + rows + columns
    if not inner or type_of(left.value, right.value) not in FLOATS or (left.value.data and right.value.data):
        return _summed(call, [left, right], labels, lengths)

    def matrices(term: Term, own: list[Label]) -> Value:
        shape = [math.prod(lengths[n] for n in group) for group in (*[batch] * bool(batch), own, inner)]
        return call.reshaped(_summed(call, [term], batch + own + inner, lengths).value, shape)

    product = matrix_product(call, matrices(left, rows), matrices(right, columns))
    return Term(call.reshaped(product, [lengths[n] for n in labels]), labels)


def _einsum(call: Call) -> Value:
    given, arrow, result = call.setting("equation").replace(" ", "").partition("->")
    texts, lengths = given.split(","), dict[Label, int]()
    for text, x in zip(texts, call.inputs, strict=True):
        for label, length in zip(_labels(text, len(x.shape) - len(text.replace("...", ""))), x.shape, strict=True):
            [lengths[label]] = broadcast_shapes((lengths.get(label, 1),), (length,))
    result = result if arrow else "..." + "".join(sorted(n for n in given if n.isalpha() and given.count(n) == 1))
    labels = _labels(result, sum(isinstance(label, int) for label in lengths))
    if len(set(labels)) < len(labels):
        raise ValueError(f"the result {result!r} names an axis twice")
    term, *others = (_term(call, text, x) for text, x in zip(texts, call.inputs, strict=True))
    while others:
        needed = {*labels, *(label for each in others[1:] for label in each.labels)}
        term = _paired(call, term, others.pop(0), needed, lengths)
    ordered = _summed(call, [term], [label for label in labels if lengths[label] != 1], lengths)
    return call.reshaped(ordered.value, [lengths[label] for label in labels])


CONVERTERS: dict[str, Converter] = {"Einsum": _einsum}
