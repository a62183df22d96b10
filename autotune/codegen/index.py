"""Integer expressions, kept simplified with the help of their bounds.

An `Index` is a sum of atoms times integers, plus a constant. Division and remainder round down, and
are only ever left on operands that cannot be negative, so C's operators print them faithfully.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

IndexLike: TypeAlias = "Index | int"


class Atom(NamedTuple):
    op: str  # "var", "div", "mod", "min" or "xor"
    name: str
    args: tuple[Index, ...]
    low: int
    high: int


class Index:
    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms = terms
        self.constant = self.low = self.high = constant
        for atom, factor in terms.items():
            self.low += factor * (atom.low if factor > 0 else atom.high)
            self.high += factor * (atom.high if factor > 0 else atom.low)
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __repr__(self) -> str:
        terms = (f"{factor}*{atom.name or f'{atom.op}{atom.args}'}" for atom, factor in self.terms.items())
        return " + ".join([*terms, str(self.constant)])

    def __add__(self, other: IndexLike) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            if combined := terms.pop(atom, 0) + factor:
                terms[atom] = combined
        return Index(terms, self.constant + other.constant)

    __radd__ = __add__

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index({atom: own * factor for atom, own in self.terms.items()} if factor else {}, self.constant * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if found := rest._coarser(divisor):
            unit, coarse, _ = found
            return whole + coarse // (divisor // unit)
        if (inner := rest.sole_atom) and inner.op == "div":
            return whole + inner.args[0] // (inner.args[1].constant * divisor)
        return whole + _atom("div", (rest, as_index(divisor)), rest.low // divisor, rest.high // divisor)

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        if rest.high < divisor:
            return rest
        if found := rest._coarser(divisor):
            unit, coarse, fine = found
            return coarse % (divisor // unit) * unit + fine
        if (inner := rest.sole_atom) and inner.op == "mod" and inner.args[1].constant % divisor == 0:
            return inner.args[0] % divisor
        return _atom("mod", (rest, as_index(divisor)), 0, divisor - 1)

    def __xor__(self, other: Index) -> Index:
        assert self.low >= 0 and other.low >= 0
        if not self.high or not other.high:
            return self + other
        return _atom("xor", (self, other), 0, (1 << max(self.high, other.high).bit_length()) - 1)

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """(whole, rest) with `self == whole * divisor + rest` and the lowest `rest` in [0, divisor)."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        rest = Index({atom: factor for atom, factor in self.terms.items() if factor % divisor}, self.constant)
        shift = rest.low // divisor
        return Index(whole, shift), rest - shift * divisor

    def _coarser(self, divisor: int) -> tuple[int, Index, Index] | None:
        """(unit, coarse, fine) with `self == coarse * unit + fine`, `fine` below a unit that divides `divisor`."""
        for unit in sorted({math.gcd(factor, divisor) for factor in self.terms.values()} - {1}, reverse=True):
            coarse, fine = self._split(unit)
            if fine.high < unit:
                return unit, coarse, fine
        return None

    @property
    def sole_atom(self) -> Atom | None:
        if self.constant or len(self.terms) != 1:
            return None
        [(atom, factor)] = self.terms.items()
        return atom if factor == 1 else None

    @property
    def divisor(self) -> int:
        """The largest number known to divide every value. Zero for the constant zero."""
        return math.gcd(self.constant, *self.terms.values())

    def atoms(self) -> Iterator[Atom]:
        for atom in self.terms:
            yield atom
            for arg in atom.args:
                yield from arg.atoms()

    def step(self, variable: Atom) -> int | None:
        """How much the value grows with `variable`, or None where that is not constant."""
        if any(variable in arg.atoms() for atom in self.terms for arg in atom.args):
            return None
        return self.terms.get(variable, 0)

    def at(self, variable: Atom, value: IndexLike) -> Index:
        result = as_index(self.constant)
        for atom, factor in self.terms.items():
            if atom.args:
                left, right = (arg.at(variable, value) for arg in atom.args)
                result += _rebuild(atom.op, left, right) * factor
            else:
                result += (value if atom == variable else Index({atom: 1})) * factor
        return result

    def recombined(self) -> Index:
        """With each `x // k * k + x % k` turned back into `x`."""
        for atom, factor in self.terms.items():
            if atom.op == "mod":
                dividend, divisor = atom.args[0], atom.args[1].constant
                quotient = dividend // divisor * (divisor * factor)
                if all(self.terms.get(part) == own for part, own in quotient.terms.items()):
                    return (self - quotient - Index({atom: factor}) + dividend * factor).recombined()
        return self


def _atom(op: str, args: tuple[Index, ...], low: int, high: int, name: str = "") -> Index:
    return as_index(low) if low == high else Index({Atom(op, name, args, low, high): 1})


def _rebuild(op: str, left: Index, right: Index) -> Index:
    if op in ("div", "mod"):
        return left // right.constant if op == "div" else left % right.constant
    return minimum(left, right) if op == "min" else left ^ right


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else Index({}, value)


def variable(name: str, low: int, high: int) -> Index:
    return _atom("var", (), low, high, name)


def minimum(left: Index, other: IndexLike) -> Index:
    right = as_index(other)
    gap = left - right
    if gap.high <= 0 or gap.low >= 0:
        return left if gap.high <= 0 else right
    return _atom("min", (left, right), min(left.low, right.low), min(left.high, right.high))


def unflatten(index: Index, shape: Sequence[int]) -> list[Index]:
    """Digits of `index`. The first one with more than one value takes any excess, so a bounds check sees it."""
    top = next((position for position, extent in enumerate(shape) if extent > 1), len(shape) - 1)
    digits = [as_index(0)] * len(shape)
    for position in range(len(shape) - 1, top, -1):
        digits[position] = index % shape[position]
        index //= shape[position]
    if shape:
        digits[top] = index
    return digits


def flatten(digits: Sequence[Index], shape: Sequence[int]) -> Index:
    result = as_index(0)
    for digit, extent in zip(digits, shape, strict=True):
        result = (result * extent + digit).recombined()
    return result


class Guard(NamedTuple):
    """A condition that holds where all of `negatives` are below zero."""

    negatives: tuple[Index, ...] = ()

    def __and__(self, other: Guard) -> Guard:
        if NEVER in (self, other):
            return NEVER
        return Guard(tuple(dict.fromkeys(self.negatives + other.negatives)))

    def uses(self, variable: Atom) -> bool:
        return any(variable in index.atoms() for index in self.negatives)

    def at(self, variable: Atom, value: IndexLike) -> Guard:
        result = ALWAYS
        for index in self.negatives:
            result &= below(index.at(variable, value), 0)
        return result


ALWAYS = Guard()
NEVER = Guard((as_index(0),))


def below(left: IndexLike, right: IndexLike) -> Guard:
    gap = as_index(left) - right
    if gap.high < 0 or gap.low >= 0:
        return ALWAYS if gap.high < 0 else NEVER
    if found := gap._coarser(0):
        return below(found[1], 0)
    if (atom := (gap - gap.constant).sole_atom) and atom.op == "div":
        return below(atom.args[0], -gap.constant * atom.args[1].constant)
    return Guard((gap,))


def inside(digits: Sequence[Index], shape: Sequence[int]) -> Guard:
    guard = ALWAYS
    for digit, extent in zip(digits, shape, strict=True):
        if digit.low < 0 or digit.high >= extent:
            guard &= below(-1, digit) & below(digit, extent)
    return guard
