"""Sizes as plain data. A number from `FIRST` on stands for a formula in a table, so typed readers take it as an int."""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from typing import Annotated, Any, Literal, TypeVar, cast

from msgspec import Meta, Struct

from autotune.spec.index import Atom, Index, as_index
from autotune.spec.sizes import Size, of

FIRST = 1 << 52  # a true number as large as this goes into the table too
_Data = TypeVar("_Data")
_Operation = Literal["size", "div", "mod", "mul", "min", "less"]


class Term(Struct, omit_defaults=True):
    """`factor` times an operation on `args`, or times the variable `name` over its `unit`. That lies in the bounds."""

    factor: int
    op: _Operation
    low: int
    high: int
    args: tuple[int, ...] = ()  # numbers, or earlier formulas
    name: str = ""
    unit: Annotated[int, Meta(ge=1)] = 1


class Formula(Struct):
    constant: int
    terms: list[Term]


def with_table(data: _Data) -> tuple[_Data, list[Formula]]:
    """Of dataclasses and tuples: the same with a number for each size, and the table of those."""
    table: list[Formula] = []
    numbers: dict[Index, int] = {}

    def number(index: Index) -> int:
        if (index.terms or index.constant >= FIRST) and index not in numbers:
            terms = [
                Term(factor, cast(_Operation, a.op), a.low, a.high, tuple(map(number, a.args)), a.name, a.unit)
                for a, factor in index.terms.items()
            ]
            numbers[index] = FIRST + len(table)
            table.append(Formula(index.constant, terms))
        return numbers.get(index, index.constant)

    return _mapped(data, lambda size: number(as_index(size))), table


def with_sizes(data: _Data, table: Iterable[Formula]) -> _Data:
    """The inverse. Raises `IndexError` for a formula that is not there."""
    sizes: list[int] = []

    def size(number: int) -> int:
        return number if number < FIRST else sizes[number - FIRST]

    def atom(term: Term) -> Atom:
        args = tuple(as_index(size(each)) for each in term.args)
        return Atom(term.op, term.name, args, term.low, term.high, is_size=True, unit=term.unit)

    for formula in table:
        sizes.append(of(Index({atom(term): term.factor for term in formula.terms}, formula.constant)))
    return _mapped(data, size) if sizes else data


def _mapped(data: Any, change: Callable[[Any], int]) -> Any:
    if type(data) in (int, Size):
        return change(data)
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(_mapped(each, change) for each in data)
    if is_dataclass(data) and not isinstance(data, type):
        return replace(data, **{each.name: _mapped(getattr(data, each.name), change) for each in fields(data)})
    return data
