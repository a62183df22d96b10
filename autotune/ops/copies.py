"""Strided views to C-ordered arrays."""

from functools import lru_cache

from autotune.language.contiguous import reach
from autotune.language.keys import joined
from autotune.language.task import Task
from autotune.ops import dispatch
from autotune.ops.arguments import check_shape, common_dtype
from autotune.ops.arrays import Array, Kind, Signature, kind_of, signature
from autotune.ops.arrays.base import Span
from autotune.ops.runner import Runner, runner_for
from autotune.runtime.base import Device
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import dense_strides

_BY_SIZE = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}


def is_contiguous(view: Array) -> bool:
    """Whether the elements lie in C order with no gaps. Axes of length one, and empty arrays, always do."""
    axes = zip(view.shape, kind_of(view).byte_strides(view), dense_strides(view.shape), strict=True)
    return 0 in view.shape or all(
        length == 1 or stride == dense * view.dtype.itemsize for length, stride, dense in axes
    )


def contiguous(view: Array, out: Array = None, target: str | None = None) -> Array:
    """A C-ordered copy of any permuted, sliced, broadcast or reversed view of up to eight axes."""
    kind = kind_of(view)
    own = kind.signature(view)
    device = _checked_device(own, signature(out), target)
    if out is not None:
        kind.check_out(out)
    if 0 in view.shape:
        return kind.empty(own[1], view) if out is None else out
    task, span = view_task(kind, view, device)
    return _bind(task, device, target, dispatch.scopes()).run(kind, view, [span], own[1], out)


@lru_cache(maxsize=256)
def _checked_device(view: Signature, out: Signature | None, target: str | None) -> Device:
    common_dtype({"view": view, "out": out})
    check_shape("out", out, tuple(view[1]))
    return view[0].device(view[3], target)


def view_task(kind: Kind, view: Array, device: Device) -> tuple[Task, Span]:
    """The task that copies a view that is not empty, and the memory that it reads."""
    shape, strides = view.shape, kind.byte_strides(view)
    workload, lowest, end = _layout(kind, shape, strides, view.dtype)
    span = kind.in_context(device, kind.span, view, lowest, end, device)
    offset, misaligned = divmod(span.offset, view.dtype.itemsize)
    if misaligned:
        raise WorkloadError("the view does not start on a multiple of its element size")
    return Task.parse(f"{workload},offset={offset}"), span


@lru_cache(maxsize=256)
def _layout(kind: Kind, shape: tuple[int, ...], byte_strides: tuple[int, ...], dtype: object) -> tuple[str, int, int]:
    size, name = getattr(dtype, "itemsize", 0), kind.dtype_name(dtype)
    if size not in _BY_SIZE:
        raise WorkloadError(f"elements must have 1, 2, 4, 8 or 16 bytes, and {name} has {size}")
    if any(stride % size and length > 1 for length, stride in zip(shape, byte_strides, strict=True)):
        raise WorkloadError(f"the view's strides {byte_strides} are not whole elements of {size} bytes")
    strides = tuple(stride // size for stride in byte_strides)
    lowest, highest = reach(shape, strides)
    known = name if name in SIZES else _BY_SIZE[size]
    keys = f"shape={joined(shape or (1,))},strides={joined(strides or (1,))},dtype={known}"
    return f"contiguous:{keys}", lowest * size, (highest + 1) * size


@lru_cache(maxsize=256)
def _bind(task: Task, device: Device, target: str | None, in_force: tuple[dispatch.Scope, dispatch.Scope]) -> Runner:
    _, candidate = dispatch.choose(task, device.info, target or device.info.kind, in_force)
    return runner_for(device, candidate.plan.program())
