"""einsum, in NumPy's notation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from autotune.dispatch.scope import scopes
from autotune.execute.arguments import check_shape, float_dtype
from autotune.execute.arrays import Array, kind_of, signature
from autotune.operators.einsum import canonical_keys
from autotune.operators.task import task_of
from autotune.ops.kernel import Kernel
from autotune.ops.repeats import remember
from autotune.spec.errors import WorkloadError

_FIRST_SPARE = 0x100  # letters for an ellipsis's axes, which no equation can hold
_calls: dict[Any, Kernel | tuple[int, ...]] = {}  # a shape alone, where there is nothing to sum


def einsum(equation: str, *operands: Array, out: Array = None, target: str | None = None) -> Array:
    """Up to four operands, multiplied from left to right. Axes of one letter must have one length."""
    key = (equation, target, scopes(), signature(out), *map(signature, operands))
    call = _calls[key] if key in _calls else remember(_calls, key, _bind(equation, operands, out, target))
    if isinstance(call, Kernel):
        return call(*operands, out=out)
    zeros = kind_of(operands[0]).zeros(call, operands[0])
    if out is None:
        return zeros
    kind_of(out).assign(out, zeros)
    return out


@contextmanager
def _naming(equation: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise WorkloadError(f"in einsum {equation!r}: {error}") from None


def result_shape(equation: str, shapes: list[tuple[int, ...]]) -> list[int]:
    with _naming(equation):
        _, result, sizes = _parse(equation, shapes)
        if stray := set(result) - set(sizes):
            raise ValueError(f"no operand has the letter {min(stray)!r}")
    return [sizes[letter] for letter in result]


def _bind(equation: str, operands: tuple[Array, ...], out: Array, target: str | None) -> Kernel | tuple[int, ...]:
    arrays = {f"operand {number}": signature(each) for number, each in enumerate(operands)}
    with _naming(equation):
        if not operands or None in arrays.values():
            raise ValueError("every operand must be an array")
        terms, result, sizes = _parse(equation, [tuple(each.shape) for each in operands])
        keys = canonical_keys(terms, result, {letter: max(1, size) for letter, size in sizes.items()})
    task = task_of("einsum", {**keys, "dtype": float_dtype(arrays | {"out": signature(out)})})
    shape = tuple(sizes[letter] for letter in result)
    check_shape("out", signature(out), shape)
    kind, _, _, where = kind_of(operands[0]).signature(operands[0])
    return shape if 0 in sizes.values() else Kernel(task, kind.device(where, target), target)


def _parse(equation: str, shapes: list[tuple[int, ...]]) -> tuple[list[str], str, dict[str, int]]:
    """The operands' letters, the result's, and each letter's length."""
    left, arrow, result = "".join(str(equation).split()).partition("->")
    terms = left.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, result)):
        raise ValueError("expected letters, as in 'ij,jk->ik'")
    if len(terms) != len(shapes):
        raise ValueError(f"it names {len(terms)} operands, but {len(shapes)} are given")
    hidden = [len(shape) - len(term) + 3 if "..." in term else 0 for term, shape in zip(terms, shapes, strict=True)]
    spare = "".join(chr(_FIRST_SPARE + number) for number in range(max(hidden)))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    sizes: dict[str, int] = {}
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        if len(term) != len(shape):
            raise ValueError(f"operand {number} has shape {shape}, which does not fit its letters")
        for letter, length in zip(term, shape, strict=True):
            if sizes.setdefault(letter, length) != length:
                raise ValueError(f"{'...' if letter in spare else letter} has lengths {sizes[letter]} and {length}")
    return terms, result.replace("...", spare), sizes
