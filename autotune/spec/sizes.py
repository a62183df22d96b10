"""Sizes that are known only when a kernel is launched.

A `Size` stands where an extent's `int` does, and is annotated as one. Arithmetic on it gives a size, or an int where
the result is the same throughout. What is true of it only now and then, such as `size % 8 == 0`, counts as false.
An order or a float takes the highest value, so a tile that holds `size` holds every one. Code that needs the other
end asks for `lowest`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeAlias

from autotune.spec.errors import WorkloadError
from autotune.spec.index import ALWAYS, Atom, Index, as_index, below, less, minimum

Sizes: TypeAlias = Mapping[str, int]  # a value for each variable

estimated_at: ContextVar[Sizes | None] = ContextVar("autotune_estimated_at", default=None)  # in place of the highest
as_number: ContextVar[Callable[[Any], Any] | None] = ContextVar("autotune_as_number", default=None)  # in users' code


def _whole(operation: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[[Size, Any], Any]:
    def method(size: Size, other: Any) -> Any:
        if isinstance(other, float) or (
            operation in (operator.truediv, operator.pow) and isinstance(other, int | Size)
        ):
            left, right = size._number(), other._number() if isinstance(other, Size) else other
            return operation(right, left) if swapped else operation(left, right)
        if not isinstance(other, int | Size):
            return NotImplemented
        return _applied(operation, other, size) if swapped else _applied(operation, size, other)

    return method


@lru_cache(maxsize=16384)  # a search plans thousands of configs on the same few sizes
def _applied(operation: Callable[[Any, Any], Any], left: int, right: int) -> int:
    return of(operation(as_index(left), as_index(right)))


def _order(operation: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def method(size: Size, other: Any) -> Any:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        if as_number.get() and operation(lowest(size), highest(other)) != operation(highest(size), lowest(other)):
            raise size._not_known("compared")
        return operation(estimate(size), estimate(other))

    return method


class Size:
    __slots__ = ("_value", "index")
    __array_ufunc__ = None

    def __init__(self, index: Index) -> None:
        self.index = index
        self._value: Callable[[Sizes], tuple[int, ...]] | None = None

    __add__ = __radd__ = _whole(operator.add)
    __mul__ = __rmul__ = _whole(operator.mul)
    __sub__, __rsub__ = _whole(operator.sub), _whole(operator.sub, True)
    __floordiv__, __rfloordiv__ = _whole(operator.floordiv), _whole(operator.floordiv, True)
    __mod__, __rmod__ = _whole(operator.mod), _whole(operator.mod, True)
    __truediv__, __rtruediv__ = _whole(operator.truediv), _whole(operator.truediv, True)
    __pow__ = _whole(operator.pow)
    __lt__, __le__, __gt__, __ge__ = map(_order, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> int:
        return of(self.index * -1)

    def __abs__(self) -> int:
        return (
            -self if self.index.high <= 0 else of(self.index) if self.index.low >= 0 else larger(of(self.index), -self)
        )

    def __eq__(self, other: object) -> bool:
        if as_number.get() and isinstance(other, int) and self.index.low <= other <= self.index.high:
            raise self._not_known("compared")
        return isinstance(other, Size) and self.index == other.index

    def __hash__(self) -> int:
        return hash(self.index)

    def __bool__(self) -> bool:
        return self != 0

    def __float__(self) -> float:
        if as_number.get():
            raise self._not_known("made a Python float")
        return float(estimate(self))

    def _number(self) -> Any:
        return (as_number.get() or float)(self)

    def _not_known(self, use: str) -> WorkloadError:
        names = " and ".join(variables(self))
        return WorkloadError(f"Here {names} is {use}")

    def __str__(self) -> str:
        """As a range is written."""
        unit = self.index.divisor
        return f"{self.index.low}..{self.index.high}" + (f"/{unit}" if unit > 1 else "")

    def __repr__(self) -> str:
        return formula(self, str)  # type: ignore[arg-type]


def of(index: Index) -> int:
    return Size(index) if index.terms else index.constant  # type: ignore[return-value]


def between(name: str, low: int, high: int, unit: int = 1) -> int:
    """A variable that takes the multiples of `unit`, both ends included."""
    return low if low == high else of(Index({Atom("size", name, (), low // unit, high // unit, True, unit=unit): unit}))


def varies(value: object) -> bool:
    return isinstance(value, Size)


def lowest(size: Any) -> int:
    return size.index.low if isinstance(size, Size) else size


def highest(size: Any) -> int:
    return size.index.high if isinstance(size, Size) else size


def factor_of(size: int) -> int:
    """The largest number known to divide it."""
    return size.index.divisor if isinstance(size, Size) else size


def values_of(size: int) -> range:
    return range(lowest(size), highest(size) + 1, factor_of(size) or 1)


def estimate(size: Any) -> int:
    if not isinstance(size, Size) or not (sizes := estimated_at.get()):
        return highest(size)
    size._value = size._value or evaluator([size])  # type: ignore[list-item]
    return size._value(sizes)[0]


def smaller(left: int, right: int) -> int:
    return of(minimum(as_index(left), right))


def larger(left: int, right: int) -> int:
    return -smaller(-left, -right)


def at_most(left: int, right: int) -> int:
    """One or zero."""
    return of(less(as_index(left), as_index(right + 1)))


def always_below(left: int, right: int) -> bool:
    return below(left, right) == ALWAYS if varies(left) or varies(right) else left < right


def variables(*sizes: object) -> dict[str, int]:
    """Those in `sizes`, by name."""
    atoms = (atom for size in sizes if isinstance(size, Size) for atom in size.index.atoms())
    return {atom.name: of(Index({atom: atom.unit})) for atom in atoms if atom.op == "size"}


def bound(size: Any, sizes: Sizes) -> int:
    """With some variables replaced, by numbers or by other sizes."""
    if not isinstance(size, Size):
        return size
    return of(size.index.replaced(lambda atom: sizes[atom.name] // atom.unit if atom.name in sizes else None))


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


_SPELLINGS = {"div": " // ", "mod": " % ", "mul": " * ", "less": " < ", "min": ", "}


def formula(size: int, spell: Callable[[str], str]) -> str:
    """In Python. With `/` for `//` it is C too, since nothing negative is divided. `spell` gives a variable's text."""

    def atom_text(atom: Atom) -> str:
        if atom.op == "size":
            return spell(atom.name) if atom.unit == 1 else f"({spell(atom.name)} // {atom.unit})"
        return f"{'min' * (atom.op == 'min')}({_SPELLINGS[atom.op].join(map(text, atom.args))})"

    def text(index: Index) -> str:
        terms = [atom_text(atom) + (f" * {factor}" if factor != 1 else "") for atom, factor in index.terms.items()]
        terms += [str(index.constant)] * bool(index.constant or not terms)
        return terms[0] if index.sole_atom or not index.terms else f"({' + '.join(terms)})"

    return text(as_index(size))


@lru_cache(maxsize=8192)
def _compiled(text: str) -> Callable[[Sizes], tuple[int, ...]]:
    return eval(f"lambda sizes: ({text})", {"min": min})  # names are in it only as string literals


def evaluator(sizes: Sequence[int]) -> Callable[[Sizes], tuple[int, ...]]:
    """Compiled, because every launch calls one."""
    return _compiled("".join(f"+{formula(size, lambda name: f'sizes[{name!r}]')}, " for size in sizes))
