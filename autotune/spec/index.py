"""Integer expressions, kept simplified with the help of their bounds.

An `Index` is a sum of atoms times integers, plus a constant. Division and remainder round down, and
are only ever left on operands that cannot be negative, so C's operators print them faithfully.
Wherever a number is taken, so is a `Size` of `sizes`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple, TypeAlias

IndexLike: TypeAlias = "Index | int"


class Atom(NamedTuple):
    op: str  # "var", "size", "div", "mod", "mul", "min", "less" or "xor"
    name: str
    args: tuple[Index, ...]
    low: int
    high: int
    is_size: bool = False  # known when the kernel is launched
    limit: Index | None = None  # a size that a variable stays below
    unit: int = 1  # a "size" is the one of its name, over this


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
        terms, other = dict(self.terms), as_index(other)
        for atom, factor in other.terms.items():
            if combined := terms.pop(atom, 0) + factor:
                terms[atom] = combined
        return Index(terms, self.constant + other.constant)

    __radd__ = __add__

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: IndexLike) -> Index:
        if not isinstance(factor, int):
            return _product(self, as_index(factor))
        if factor == 1:
            return self
        return Index({atom: own * factor for atom, own in self.terms.items()} if factor else {}, self.constant * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: IndexLike) -> Index:
        if not isinstance(divisor, int):
            return self._divmod(as_index(divisor))[0]
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if found := rest._coarser(divisor):
            unit, coarse, _ = found
            return whole + coarse // (divisor // unit)
        if (inner := rest.sole_atom) and inner.op == "div":
            return whole + inner.args[0] // (inner.args[1] * divisor)
        return whole + _atom("div", (rest, as_index(divisor)), rest.low // divisor, rest.high // divisor)

    def __mod__(self, divisor: IndexLike) -> Index:
        if not isinstance(divisor, int):
            return self._divmod(as_index(divisor))[1]
        _, rest = self._split(divisor)
        if rest.high < divisor:
            return rest
        if found := rest._coarser(divisor):
            unit, coarse, fine = found
            return coarse % (divisor // unit) * unit + fine
        if (inner := rest.sole_atom) and inner.op == "mod" and inner.args[1].divisor % divisor == 0:
            return inner.args[0] % divisor
        return _atom("mod", (rest, as_index(divisor)), 0, divisor - 1)

    def __xor__(self, other: Index) -> Index:
        assert self.low >= 0 and other.low >= 0
        if not self.high or not other.high:
            return self + other
        return _atom("xor", (self, other), 0, (1 << max(self.high, other.high).bit_length()) - 1)

    def _divmod(self, divisor: Index) -> tuple[Index, Index]:
        """By what is at least one wherever the result is used."""
        if not divisor.terms:
            return self // divisor.constant, self % divisor.constant
        if (unit := divisor.divisor) > 1:
            whole, rest = (self // unit)._divmod(divisor // unit)
            return whole, rest * unit + self % unit
        whole, rest = _multiples(self, divisor)
        least = max(1, divisor.low)
        if rest.low < 0:
            return _shifted(whole, rest, divisor, -(rest.low // least))
        if below(rest, divisor) == ALWAYS:
            return whole, rest
        quotient = _atom("div", (rest, divisor), rest.low // divisor.high, rest.high // least)
        return whole + quotient, _atom("mod", (rest, divisor), 0, min(rest.high, divisor.high - 1))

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

    @property
    def is_size(self) -> bool:
        return all(atom.is_size for atom in self.terms)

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
        return self.replaced(lambda atom: value if atom == variable else None)

    def replaced(self, value_of: Callable[[Atom], IndexLike | None]) -> Index:
        """With the variables and sizes that `value_of` has a value for."""
        result = as_index(self.constant)
        for atom, factor in self.terms.items():
            if not atom.args:
                value = value_of(atom)
            else:
                args = tuple(arg.replaced(value_of) for arg in atom.args)
                value = None if args == atom.args else reduce(_OPERATIONS[atom.op], args)
            result += (Index({atom: 1}) if value is None else value) * factor
        return result

    def recombined(self) -> Index:
        """With each `x // k * k + x % k` turned back into `x`."""
        for atom, factor in self.terms.items():
            if atom.op == "mod":
                dividend, divisor = atom.args
                quotient = dividend // divisor * (divisor * factor)
                if all(self.terms.get(part) == own for part, own in quotient.terms.items()):
                    return (self - quotient - Index({atom: factor}) + dividend * factor).recombined()
        return self

    @property
    def has_size(self) -> bool:
        return any(atom.is_size or atom.limit for atom in self.atoms())

    def ceiling(self) -> Index:
        """A size that it never exceeds."""
        result = as_index(self.constant)
        for atom, factor in self.terms.items():
            result += (Index({atom: 1}) if atom.is_size else _ceiling(atom) if factor > 0 else atom.low) * factor
        return result


def _atom(op: str, args: tuple[Index, ...], low: int, high: int) -> Index:
    return as_index(low) if low == high else Index({Atom(op, "", args, low, high, all(a.is_size for a in args)): 1})


def _factors(index: Index) -> tuple[Index, ...]:
    return atom.args if (atom := index.sole_atom) and atom.op == "mul" else (index,)


def _product(left: Index, right: Index) -> Index:
    """Sums are not multiplied out, so that a factor can be divided out again."""
    if not left.terms or not right.terms:
        return left * right.constant if left.terms else right * left.constant
    factors = sorted(_factors(left // left.divisor) + _factors(right // right.divisor), key=repr)
    ends = [math.prod(choice) for choice in itertools.product(*((each.low, each.high) for each in factors[-2:]))]
    for each in factors[:-2]:
        ends = [end * own for end in (min(ends), max(ends)) for own in (each.low, each.high)]
    return _atom("mul", tuple(factors), min(ends), max(ends)) * (left.divisor * right.divisor)


def _multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """(whole, rest) with `index == whole * divisor + rest`, from the parts that have `divisor` as a factor."""
    if index.terms and index // index.divisor == divisor:
        return as_index(index.divisor), as_index(0)
    whole, rest, wanted = as_index(0), index, Counter(_factors(divisor))
    for atom, factor in index.terms.items():
        if wanted <= (own := Counter(_factors(Index({atom: 1})))):
            whole += reduce(_product, (own - wanted).elements(), as_index(factor))
            rest -= Index({atom: factor})
    return whole, rest


def _shifted(whole: Index, rest: Index, divisor: Index, shift: int) -> tuple[Index, Index]:
    """Divides a `rest` that may be negative, by adding `shift` divisors first."""
    args = (rest + divisor * shift, divisor)
    quotient = _atom("div", args, 0, args[0].high // max(1, divisor.low))
    return whole + quotient - shift, _atom("mod", args, 0, divisor.high - 1)


def _ceiling(atom: Atom) -> IndexLike:
    if atom.op == "var":
        return atom.high if atom.limit is None else atom.limit - 1
    if atom.op == "mod":
        return atom.args[1].ceiling() - 1
    if atom.op == "div" and atom.args[1].is_size:
        count, rest = (atom.args[0].ceiling() + 1)._divmod(atom.args[1])
        return count - 1 if rest == as_index(0) else atom.args[0].ceiling() // atom.args[1]
    if atom.op == "min":
        return max((arg.ceiling() for arg in atom.args), key=lambda each: (bool(each.terms), -each.high))
    return atom.high


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else getattr(value, "index", None) or Index({}, value)


def variable(name: str, low: int, high: int, end: IndexLike = 0) -> Index:
    """It also stays below `end`, which counts where that depends on a size."""
    limit = as_index(end).ceiling()
    atom = Atom("var", name, (), low, high, limit=limit if limit.terms else None)
    return as_index(low) if low == high else Index({atom: 1})


def minimum(left: Index, other: IndexLike) -> Index:
    right = as_index(other)
    gap = left - right
    if gap.high <= 0 or gap.low >= 0:
        return left if gap.high <= 0 else right
    return _atom("min", (left, right), min(left.low, right.low), min(left.high, right.high))


def maximum(left: Index, other: IndexLike) -> Index:
    return minimum(left * -1, as_index(other) * -1) * -1


def less(left: Index, right: Index) -> Index:
    """One or zero."""
    return _atom("less", (left, right), int((left - right).high < 0), int((left - right).low < 0))


_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {
    "div": Index.__floordiv__,
    "mod": Index.__mod__,
    "mul": _product,
    "min": minimum,
    "less": less,
    "xor": Index.__xor__,
}


def unflatten(index: Index, shape: Sequence[int]) -> list[Index]:
    """Digits of `index`. The first one with more than one value takes any excess, so a bounds check sees it."""
    top = next((position for position, extent in enumerate(shape) if extent != 1), len(shape) - 1)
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
    if any(atom.is_size for atom in gap.terms) and _is_negative(gap.ceiling()):
        return ALWAYS
    if found := gap._coarser(0):
        return below(found[1], 0)
    if (atom := (gap - gap.constant).sole_atom) and atom.op == "div":
        return below(atom.args[0], atom.args[1] * -gap.constant)
    # A quotient below a size needs no division.
    sizes = Index({atom: factor for atom, factor in gap.terms.items() if atom.is_size}, gap.constant)
    if sizes.terms and (atom := (gap - sizes).sole_atom) and atom.op == "div":
        return below(atom.args[0], atom.args[1] * (sizes * -1))
    return Guard((gap,))


def _is_negative(size: Index) -> bool:
    """Knowing that `x // d * d` lies between `x - d + 1` and `x`."""
    for atom, factor in size.terms.items():
        if size.high >= 0 and atom.op == "div" and not atom.args[1].terms:
            dividend, divisor = atom.args[0], atom.args[1].constant
            bound = dividend if factor > 0 else dividend - divisor + 1
            return _is_negative((size - Index({atom: factor})) * divisor + bound * factor)
    return size.high < 0


def inside(digits: Sequence[Index], shape: Sequence[int]) -> Guard:
    guard = ALWAYS
    for digit, extent in zip(digits, shape, strict=True):
        if digit.low < 0 or digit.high >= as_index(extent).low:
            guard &= below(-1, digit) & below(digit, extent)
    return guard
