"""Strided views to C-ordered arrays."""

from typing import Any

from autotune.language.contiguous import reach
from autotune.language.keys import joined
from autotune.language.task import Task
from autotune.ops import dispatch
from autotune.ops.arguments import check_shape, common_dtype
from autotune.ops.arrays import Array, Kind, kind_of, signature
from autotune.ops.repeats import GLANCES, remember
from autotune.ops.runner import Runner, runner_for
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import dense_strides
from autotune.spec.program import Program

_BY_SIZE = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}
_layouts: dict[Any, "Layout"] = {}


def is_contiguous(view: Array) -> bool:
    """Whether the elements lie in C order with no gaps. Axes of length one, and empty arrays, always do."""
    axes = zip(view.shape, kind_of(view).byte_strides(view), dense_strides(view.shape), strict=True)
    return 0 in view.shape or all(
        length == 1 or stride == dense * view.dtype.itemsize for length, stride, dense in axes
    )


def contiguous(view: Array, out: Array = None, target: str | None = None) -> Array:
    """A C-ordered copy of any permuted, sliced, broadcast or reversed view of up to eight axes."""
    kind = kind_of(view)
    key = (target, dispatch.scopes(), GLANCES[type(view)](view), kind.strides(view), GLANCES[type(out)](out))
    return (_layouts.get(key) or remember(_layouts, key, Layout(view, out, target))).copy(kind, view, out)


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
        self.runners: dict[int, tuple[Task, Runner]] = {}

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
            return kind.empty(self.shape, view) if out is None else out
        span = kind.span(view, self.lowest, self.end, self.device)
        task, runner = self.runners.get(span.offset) or self.bind(span.offset)
        dispatch.note_call(task)
        return runner.run(kind, view, (span,), self.shape, out)

    def task(self, byte_offset: int) -> Task:
        if byte_offset % self._size:
            raise WorkloadError("the view does not start on a multiple of its element size")
        return Task.parse(f"contiguous:{self._keys},offset={byte_offset // self._size}")

    def bind(self, byte_offset: int) -> tuple[Task, Runner]:
        info, task = self.device.info, self.task(byte_offset)
        needed, program = self._only or (task, dispatch.choose(task, info, self._target or info.kind)[1].plan.program())
        if task != needed:
            raise WorkloadError(f"this kernel is for {needed}, but the view given is {task}")
        return self.runners.setdefault(byte_offset, (task, runner_for(self.device, program)))
