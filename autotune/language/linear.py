"""Index expressions that are linear in their axes."""

from dataclasses import dataclass
from typing import cast

from autotune.language.expr import Access, Axis, Call, Const, Expr
from autotune.spec.sizes import always_below, highest, lowest


@dataclass(frozen=True)
class Linear:
    steps: dict[Axis, int]
    start: int

    @property
    def lowest(self) -> int:
        return self.start + sum(step * (axis.extent - 1) for axis, step in self.steps.items() if step < 0)

    @property
    def highest(self) -> int:
        return self.start + sum(step * (axis.extent - 1) for axis, step in self.steps.items() if step > 0)

    def plus(self, other: "Linear", factor: int) -> "Linear":
        steps = dict(self.steps)
        for axis, step in other.steps.items():
            steps[axis] = steps.get(axis, 0) + factor * step
        return Linear(steps, self.start + factor * other.start)


ZERO = Linear({}, 0)


def linear(expr: Expr) -> Linear | None:
    if isinstance(expr, Const):
        return Linear({}, cast(int, expr.value)) if expr.is_index else None
    if isinstance(expr, Axis):
        return Linear({expr: 1}, 0)
    if not isinstance(expr, Call) or expr.op not in ("add", "sub", "mul"):
        return None
    left, right = map(linear, expr.args)
    if left is None or right is None:
        return None
    if expr.op != "mul":
        return left.plus(right, 1 if expr.op == "add" else -1)
    if left.steps and right.steps:
        return None
    form, factor = (left, right.start) if left.steps else (right, left.start)
    return None if form.steps and lowest(factor) < 0 < highest(factor) else ZERO.plus(form, factor)


def linear_indices(access: Access) -> list[Linear] | None:
    forms = [form for index in access.indices if (form := linear(index)) is not None]
    return forms if len(forms) == len(access.indices) and not access.limits else None


def stays_inside(forms: list[Linear], shape: tuple[int, ...]) -> bool:
    ends = zip(forms, shape, strict=True)
    return all(always_below(-1, form.lowest) and always_below(form.highest, extent) for form, extent in ends)


def address(forms: list[Linear], strides: tuple[int, ...]) -> Linear:
    result = ZERO
    for form, stride in zip(forms, strides, strict=True):
        result = result.plus(form, stride)
    return result
