"""A value that need not be in memory yet: a formula over strided views of buffers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from autotune.language.contiguous import reach
from autotune.language.network.formula import OPERANDS, Formula, spell
from autotune.language.reference import Array
from autotune.language.task import Task, task_of
from autotune.networks.activations import IDENTITY
from autotune.networks.products import channels_last
from autotune.spec.integers import dense_strides

Order = tuple[int, ...]  # axes, the outermost in memory first


class View(NamedTuple):
    """Strides and the offset are in elements. An axis of length one has stride zero."""

    buffer: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def rearranged(self, rearrange: Callable[[Array], Array]) -> "View | None":
        """NumPy does it to a stand-in, whose memory is never touched. None where it had to copy."""
        memory = np.empty(self.offset + reach(self.shape, self.strides)[1] + 1, np.uint8)
        moved = rearrange(np.ndarray(self.shape, np.uint8, memory.data, self.offset, self.strides))
        if not np.may_share_memory(memory, moved):
            return None
        strides = tuple(stride * (length > 1) for length, stride in zip(moved.shape, moved.strides, strict=True))
        return self._replace(shape=moved.shape, strides=strides, offset=moved.ctypes.data - memory.ctypes.data)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)


@dataclass(frozen=True)
class Pending:
    formula: Formula
    views: tuple[View, ...]  # its operands, all of its shape and of one type
    dtype: str

    @staticmethod
    def stored(buffer: int, shape: tuple[int, ...], dtype: str, order: Order) -> "Pending":
        by_axis = dict(zip(order, dense_strides([shape[axis] for axis in order]), strict=True))
        strides = tuple(by_axis[axis] * (length > 1) for axis, length in enumerate(shape))
        return Pending(IDENTITY, (View(buffer, dtype, shape, strides),), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.views[0].shape

    @property
    def is_view(self) -> bool:
        return self.formula == IDENTITY and self.views[0].dtype == self.dtype

    def is_dense(self, order: Order) -> bool:
        return self == Pending.stored(self.views[0].buffer, self.shape, self.dtype, order)

    def rearranged(self, rearrange: Callable[[Array], Array]) -> "Pending | None":
        views = [moved for view in self.views if (moved := view.rearranged(rearrange))]
        return replace(self, views=tuple(views)) if len(views) == len(self.views) else None

    def order(self) -> Order:
        """That of its largest operand. Axes on which that one does not move keep their places."""

        def moving(view: View) -> list[int]:
            return [axis for axis, stride in enumerate(view.strides) if stride]

        view = max(self.views, key=lambda each: math.prod(each.shape[axis] for axis in moving(each)))
        by_stride = sorted(moving(view), key=lambda axis: -abs(view.strides[axis]))
        if len(self.shape) == 4 and by_stride == [axis for axis in channels_last(4) if axis in by_stride]:
            return channels_last(4)  # also for a single pixel, which may be resized next
        return tuple(by_stride.pop(0) if stride else axis for axis, stride in enumerate(view.strides))

    def task(self, order: Order) -> tuple[Task, list[int]]:
        """The task that stores it in that order, and the buffers that it reads."""
        shape = [self.shape[axis] for axis in order] or [1]
        strides = [[view.strides[axis] for axis in order] or [0] for view in self.views]
        keys = {"shape": shape, "formula": spell(self.formula), "dtype": self.dtype, "source": self.views[0].dtype}
        offsets = [view.offset for view in self.views]
        task = task_of("net.elementwise", keys | dict(zip(OPERANDS, strides, strict=False)) | {"offsets": offsets})
        if self.is_view:  # its template knows more ways to transpose
            lowest = task.values["a"], offsets[0] + reach(task.shape, task.a)[0]
            task = task_of(
                "contiguous", {"shape": task.shape, "strides": lowest[0], "offset": lowest[1], "dtype": self.dtype}
            )
        return task, [view.buffer for view in self.views]
