"""Strided views to C-ordered arrays."""

from typing import Any

from autotune.dispatch.choice import choose
from autotune.dispatch.scope import note_call, scopes
from autotune.execute.arguments import check_shape, common_dtype
from autotune.execute.arrays import Array, Kind, kind_of, signature
from autotune.execute.executor import Executor, executor_for
from autotune.operators.contiguous import reach
from autotune.operators.keys import joined
from autotune.operators.task import Task
from autotune.ops.repeats import GLANCES, remember
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import dense_strides
from autotune.spec.program import Program

_BY_SIZE = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}
_layouts: dict[Any, "Layout"] = {}


def is_contiguous(view: Array) -> bool:
    """Whether the elements lie in C order with no gaps. Axes of length one, and empty arrays, always do."""
    strides = kind_of(view).byte_strides(view)
    axes = zip(view.shape, strides, dense_strides(view.shape), strict=True)
    return 0 in view.shape or all(
        length == 1 or stride == dense * view.dtype.itemsize for length, stride, dense in axes
    )


def contiguous(view: Array, out: Array = None, target: str | None = None) -> Array:
    """A C-ordered copy of any permuted, sliced, broadcast or reversed view of up to eight axes."""
    kind = kind_of(view)
    key = (target, scopes(), kind.strides(view), GLANCES[type(view)](view), signature(out))
    return (_layouts.get(key) or remember(_layouts, key, Layout(view, out, target))).copy(kind, view, out)


Kind.copy_view = contiguous


class Layout:
    """A view's shape and strides as a workload. Only its offset from an aligned address changes between calls."""

    def __init__(self, view: Array, out: Array, target: str | None, only: tuple[Task, Program] | None = None) -> None:
        """`only` is a built kernel's task and program, which then takes the place of the logs' choice."""
        kind, shape, dtype, where = own = kind_of(view).signature(view)
        name = common_dtype({"view": own, "out": signature(out)})
        self.shape, self.device, self._target = tuple(shape), kind.device(where, target), target
        check_shape("out", signature(out), self.shape)
        self.has_gradients = any(getattr(array, "requires_grad", False) for array in (view, out))
        self._only = only
        self.executors: dict[int, tuple[Task, Executor]] = {}

        size, byte_strides = dtype.itemsize, kind.byte_strides(view)
        if size not in _BY_SIZE:
            raise WorkloadError(f"elements must have 1, 2, 4, 8 or 16 bytes, and {name} has {size}")
        if any(stride % size and length > 1 for length, stride in zip(shape, byte_strides, strict=True)):
            raise WorkloadError(f"the view's strides {byte_strides} are not whole elements of {size} bytes")
        strides = tuple(stride // size for stride in byte_strides)
        lowest, highest = reach(shape, strides)
        self._size, self.lowest, self.end = size, lowest * size, (highest + 1) * size
        self._keys = f"shape={joined(shape or (1,))},strides={joined(strides or (1,))}"
        self._keys += f",dtype={name if name in SIZES else _BY_SIZE[size]}"

    def copy(self, kind: Kind, view: Array, out: Array) -> Array:
        if self.has_gradients:
            kind.check_gradients_off()
        if out is not None:
            kind.check_out(out)
        if 0 in self.shape:
            return kind.zeros(self.shape, view) if out is None else out
        span = kind.span(view, self.lowest, self.end, self.device)
        task, executor = self.executors.get(span.offset) or self.bind(span.offset)
        note_call(task)
        return executor.run(kind, view, (span,), self.shape, out)

    def task(self, byte_offset: int) -> Task:
        if byte_offset % self._size:
            raise WorkloadError("the view does not start on a multiple of its element size")
        return Task.parse(f"contiguous:{self._keys},offset={byte_offset // self._size}")

    def bind(self, byte_offset: int) -> tuple[Task, Executor]:
        info, task = self.device.info, self.task(byte_offset)
        needed, program = self._only or (task, choose(task, info, self._target or info.kind)[1].plan.program())
        if not (sizes := needed.sizes_of(task)) and task != needed:
            raise WorkloadError(f"this kernel is for {needed}, but the view given is {task}")
        executor = executor_for(self.device, program)
        return self.executors.setdefault(byte_offset, (needed, executor.at(sizes) if sizes else executor))
