"""Whole-number expressions as a constant plus multiples of atoms: axes, quotients, extrema and reads."""

from dataclasses import dataclass
from typing import cast

from autotune.language.expr import Axis, Call, Const, Expr
from autotune.schedule.sketch.attention.algebra import Values
from autotune.spec.sizes import varies


@dataclass(frozen=True)
class Combination:
    values: Values
    multiples: list[tuple[int, Expr]]
    constant: int

    @staticmethod
    def of(values: Values, expr: Expr) -> "Combination":
        found: dict[int, tuple[int, Expr]] = {}

        def add(node: Expr, step: int) -> int:
            """Gives its constant."""
            match node:
                case Const(value):
                    return step * cast(int, value)
                case Call("add" | "sub" as op, (left, right)):
                    return add(left, step) + add(right, step if op == "add" else -step)
                case Call("mul", (Const(int(factor)), inner) | (inner, Const(int(factor)))):
                    return add(inner, step * factor)
                case Call("mod", (inner, Const(int(divisor)))) if node.is_index:
                    return add(inner, step) + add(inner // divisor, -step * divisor)
            found[values.key(node)] = (found.get(values.key(node), (0,))[0] + step, node)
            return 0

        constant = add(expr, 1)
        return Combination(values, [each for each in found.values() if each[0]], constant)

    def split(self, axis: Axis) -> tuple[list[tuple[int, Expr]], "Combination"]:
        """The multiples that depend on the axis, and all else."""
        own = [each for each in self.multiples if axis in each[1].free_axes]
        return own, Combination(self.values, [each for each in self.multiples if each not in own], self.constant)

    def times(self, factor: int, plus: int) -> "Combination":
        multiples = [(step * factor, atom) for step, atom in self.multiples]
        return Combination(self.values, multiples, self.constant * factor + plus)

    def is_multiple_of(self, unit: int) -> bool:
        return not varies(unit) and all(each % unit == 0 for each in (self.constant, *(s for s, _ in self.multiples)))

    def over(self, divisor: int) -> Expr:
        """Rounded down."""
        if not self.is_multiple_of(divisor):
            return self.over(1) // divisor
        parts = [atom if step == divisor else atom * (step // divisor) for step, atom in self.multiples]
        first, *others = parts + [Const(self.constant // divisor)] * (self.constant != 0 or not parts)
        return sum(others, first)

    def never_falls(self, axis: Axis) -> bool:
        """As the axis rises."""

        def holds_for(atom: Expr) -> bool:
            is_monotone = isinstance(atom, Call) and atom.op in ("floordiv", "maximum", "minimum")
            inner = (Combination.of(self.values, each).never_falls(axis) for each in atom.children)
            return atom is axis or (is_monotone and all(inner))

        return all(step > 0 and holds_for(atom) for step, atom in self.split(axis)[0])
