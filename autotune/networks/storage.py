"""Where each of a graph's values is, and the steps that have put it there."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from autotune.execute.link import Step, Steps
from autotune.language.elementwise import OPERANDS, A
from autotune.language.expr import view_unit
from autotune.language.reference import Array
from autotune.networks.fusion import Fused
from autotune.networks.graph import Value
from autotune.networks.lengths import placed_task, same
from autotune.networks.products import channels_last
from autotune.networks.views import Rearrange, View, broadcast_to
from autotune.operators.contiguous import merged, reach
from autotune.operators.formula import spell
from autotune.ops.quantized import stored_codes
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.integers import dense_strides
from autotune.spec.sizes import bound, factor_of, highest, lowest, varies

Order = tuple[int, ...]  # axes, the outermost in memory first


@dataclass(frozen=True)
class Pending(Fused):
    """A value that need not be in memory yet. Its operands are views, all of its shape."""

    dtype: str
    is_cast: bool = field(default=False, compare=False)  # only storing it does the rounding

    @staticmethod
    def stored(buffer: int, shape: tuple[int, ...], dtype: str, order: Order) -> "Pending":
        by_axis = dict(zip(order, dense_strides([shape[axis] for axis in order]), strict=True))
        strides = tuple(by_axis[axis] * (length > 1) for axis, length in enumerate(shape))
        return Pending(A, (View(buffer, dtype, shape, strides),), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.operands[0].shape)

    @property
    def is_view(self) -> bool:
        return self.formula is A and self.operands[0].dtype == self.dtype

    @property
    def steps_back_by_a_size(self) -> bool:
        """Only `contiguous` reads that, whose offset is that of the lowest element and so suits any sizes."""
        return any(varies(reach(view.shape, view.strides)[0]) for view in self.operands)

    def rearranged(self, rearrange: Rearrange) -> "Pending | None":
        views = [moved for view in self.operands if (moved := view.rearranged(rearrange))]
        return replace(self, operands=tuple(views)) if len(views) == len(self.operands) else None

    def broadcast(self, shape: tuple[int, ...]) -> "Pending":
        return replace(self, operands=tuple(broadcast_to(view, shape) for view in self.operands))

    def order(self) -> Order:
        """That of its largest operand. Axes on which that one does not move keep their places."""

        def moving(view: View) -> list[int]:
            return [axis for axis, stride in enumerate(view.strides) if stride]

        view = max(self.operands, key=lambda each: math.prod(each.shape[axis] for axis in moving(each)))
        by_stride = sorted(moving(view), key=lambda axis: -highest(abs(view.strides[axis])))
        if len(self.shape) == 4 and by_stride == [axis for axis in channels_last(4) if axis in by_stride]:
            return channels_last(4)  # also for a single pixel, which may be resized next
        return tuple(by_stride.pop(0) if stride else axis for axis, stride in enumerate(view.strides))

    def workload(self, order: Order) -> tuple[str, dict[str, Any]]:
        """The operator and the keys that store it in that order."""
        shape = [self.shape[axis] for axis in order] or [1]
        strides = [[view.strides[axis] for axis in order] or [0] for view in self.operands]
        if self.is_view:  # the template of `contiguous` knows more ways to transpose
            lengths, steps = zip(*merged(zip(shape, strides[0], strict=True)) or [(1, 0)], strict=True)
            offset = self.operands[0].offset + reach(lengths, steps)[0]
            return "contiguous", {"shape": lengths, "strides": steps, "offset": offset, "dtype": self.dtype}
        source = "/".join(view.dtype for view in self.operands)
        keys = {"shape": shape, "formula": spell(self.formula), "dtype": self.dtype, "source": source}
        offsets = [view.offset for view in self.operands]
        return "net.elementwise", keys | dict(zip(OPERANDS, strides, strict=False)) | {"offsets": offsets}


class Storage:
    def __init__(self) -> None:
        self.steps = Steps()
        self.pending: dict[Value, Pending] = {}
        self._stored: dict[tuple[Value, Order, str], int] = {}
        self.buffer = itertools.count(1).__next__
        self._written: dict[int, Step] = {}

    def new(self, value: Value, order: Order | None = None) -> int:
        buffer = self.buffer()
        self.pending[value] = Pending.stored(buffer, value.shape, value.stored_as, order or in_order(value))
        return buffer

    def emit(self, op: str, keys: Mapping[str, Any], inputs: Sequence[int], *outputs: int) -> int:
        task, sizes = placed_task(op, keys)
        self.add_step(Step(task, tuple(inputs), outputs, tuple(sizes.items())))
        return outputs[0]

    def add_step(self, step: Step) -> None:
        self._written |= dict.fromkeys(step.outputs, step)
        self.steps.steps.append(step)

    def emit_on_views(self, op: str, keys: Mapping[str, Any], views: Mapping[str, View], *others: int) -> None:
        """For a task that takes layouts at run time. `views` are its first inputs and then its output, by name."""
        *inputs, output = (view.buffer for view in views.values())
        task, sizes = placed_task(op, keys)
        layouts, reaches = dict(sizes), {}
        for name, view in views.items():
            axes = zip(view.strides[:-1], dense_strides(view.shape), strict=False)
            layouts[f"{name}.start"] = view.offset
            layouts |= {f"{name}.{axis}": stride or dense for axis, (stride, dense) in enumerate(axes)}
            last = sum((length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True))
            reaches[name] = (view.offset + last + 1) * numpy_dtype(view.dtype).itemsize
        self.add_step(Step(task, (*inputs, *others), (output,), tuple(layouts.items()), tuple(reaches.items())))

    def in_rows(self, value: Value, dtype: str) -> View:
        """Where it lies, if kernels can take that layout at run time. Otherwise a dense copy."""
        if not value.data and (pending := replace(self.pending[value], dtype=dtype)).is_view:
            view, unit = pending.operands[0], view_unit(value.shape[-1], dtype)
            *outer, last = (stride if n != 1 else None for n, stride in zip(view.shape, view.strides, strict=True))
            steps = [stride for stride in outer if stride is not None]
            is_aligned = not any(factor_of(each) % unit for each in (view.offset, *steps))
            if last in (1, None) and is_aligned and all(lowest(stride) > 0 for stride in steps):
                return view
        order = in_order(value)
        return Pending.stored(self.in_memory(value, order, dtype), value.shape, dtype, order).operands[0]

    def operand(self, value: Value, dtype: str) -> Pending:
        """Constants take the type of what they meet, unless it would lose them."""
        if value.data:
            order, dtype = in_order(value), "float32" if value.is_wide else dtype
            return Pending.stored(self.in_memory(value, order, dtype), value.shape, dtype, order)
        return self.pending[value]

    def _write(self, pending: Pending, order: Order) -> int:
        return self.emit(*pending.workload(order), [view.buffer for view in pending.operands], self.buffer())

    def store(self, pending: Pending, order: Order) -> Pending:
        return Pending.stored(self._write(pending, order), pending.shape, pending.dtype, order)

    def as_view(self, pending: Pending) -> Pending:
        return pending if pending.is_view else self.store(pending, pending.order())

    def in_memory(self, value: Value, order: Order, dtype: str) -> int:
        """A buffer that holds the value densely, with its axes in `order`."""
        key = (value, order, dtype)
        if key not in self._stored:
            if value.data:
                self._stored[key] = self.buffer()
                self.steps.constants[self._stored[key]] = partial(_laid_out, value, order, dtype)
            else:
                pending = replace(self.pending[value], dtype=dtype)
                buffer = pending.operands[0].buffer
                is_dense = pending == Pending.stored(buffer, value.shape, dtype, order)
                self._stored[key] = buffer if is_dense else self._write(pending, order)
        return self._stored[key]

    def add_output(self, value: Value) -> None:
        """It is copied unless a step writes exactly it, to a buffer that no other output has."""
        order, nbytes = in_order(value), value.size * numpy_dtype(value.dtype).itemsize
        buffer = self.in_memory(value, order, value.dtype)
        writer = self._written.get(buffer)
        is_exact = writer and same(_written_bytes(writer, buffer), nbytes)
        if buffer in self.steps.outputs or buffer in self.steps.inputs or not is_exact:
            buffer = self._write(Pending.stored(buffer, value.shape, value.dtype, order), order)
        self.steps.outputs.append(buffer)


def _written_bytes(step: Step, buffer: int) -> int:
    return bound(step.task.definition.outputs[step.outputs.index(buffer)].nbytes, dict(step.sizes))


def in_order(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def _laid_out(constant: Value, order: Order, dtype: str) -> Array:
    if dtype in ("int4", "uint4"):  # a product's weight, whose codes lie two to a byte
        return stored_codes(constant.array().transpose(order).astype(np.int8), dtype)
    with np.errstate(over="ignore"):
        return constant.array().transpose(order).astype(numpy_dtype(dtype), order="C", copy=False)
