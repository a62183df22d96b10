"""dense, batch_matmul and conv2d. Each result is `post(combine(act(y + bias), residual))`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.language.conv2d import output_size
from autotune.language.task import Task, task_of
from autotune.ops import dispatch
from autotune.ops.arguments import check_shape, float_dtype, signature_of
from autotune.ops.arrays import Array, Kind, signature
from autotune.ops.constant import Constant
from autotune.ops.repeats import GLANCES, remember
from autotune.ops.runner import Runner, runner_for
from autotune.spec.errors import WorkloadError

Shape = tuple[int, ...]
Window = int | tuple[int, ...] | list[int]


class _Layer(NamedTuple):
    """What the shapes of x and w say."""

    op: str
    keys: dict[str, Any]
    shape: Shape
    depth: int


class _Call(NamedTuple):
    kind: Kind
    shape: Shape
    runner: Runner | None  # none if there is nothing to multiply
    has_gradients: bool
    task: Task


_calls: dict[Any, _Call] = {}


def dense(
    x: Array,
    w: Array,
    bias: Array = None,
    act: str | None = None,
    residual: Array = None,
    combine: str = "add",
    post: str | None = None,
    out: Array = None,
    target: str | None = None,
    precision: str | None = None,
) -> Array:
    """`x[..., k] @ w[n, k].T`, then the tail."""
    return _apply(_dense_layer, (), x, w, bias, residual, out, (act, combine, post, precision), target)


def batch_matmul(
    x: Array,
    w: Array,
    bias: Array = None,
    act: str | None = None,
    residual: Array = None,
    combine: str = "add",
    post: str | None = None,
    out: Array = None,
    target: str | None = None,
    precision: str | None = None,
) -> Array:
    """`x[b, m, k] @ w[b, n, k].T` for each `b`, which may be several axes, then the tail."""
    return _apply(_batch_layer, (), x, w, bias, residual, out, (act, combine, post, precision), target)


def conv2d(
    x: Array,
    w: Array,
    bias: Array = None,
    stride: Window = 1,
    pad: Window | str = 0,
    dilation: Window = 1,
    groups: int = 1,
    act: str | None = None,
    residual: Array = None,
    combine: str = "add",
    post: str | None = None,
    out: Array = None,
    target: str | None = None,
    precision: str | None = None,
) -> Array:
    """`x[n, h, w, ci]` convolved with `w[co, kh, kw, ci / groups]`, then the tail. The result is NHWC.

    `pad` is a number, (height, width), (top, left, bottom, right) or "same".
    """
    window = (stride, pad, dilation, groups)
    if type(stride) is list or type(pad) is list or type(dilation) is list:
        window = tuple(tuple(value) if isinstance(value, list) else value for value in window)  # type: ignore[assignment]
    return _apply(_conv_layer, window, x, w, bias, residual, out, (act, combine, post, precision), target)


def _apply(
    layer: Callable[..., _Layer],
    window: tuple[Any, ...],
    x: Array,
    w: Array,
    bias: Array,
    residual: Array,
    out: Array,
    tail: tuple[Any, ...],
    target: str | None,
) -> Array:
    at = GLANCES
    arrays = (at[type(x)](x), at[type(w)](w), at[type(bias)](bias), at[type(residual)](residual), at[type(out)](out))
    key = (layer, window, tail, target, dispatch.scopes(), arrays)
    try:
        call = _calls.get(key)
    except TypeError as error:
        raise WorkloadError(f"a setting is neither a number, a string nor a tuple ({error})") from None
    kind, shape, runner, has_gradients, task = call or remember(
        _calls, key, _bind(layer, window, (x, w, bias, residual, out), tail, target)
    )
    if has_gradients:
        kind.check_gradients_off()
    if out is not None:
        kind.check_out(out)
    if runner:
        dispatch.note_call(task)
        return runner.run(kind, x, (x, w, residual) if bias is None else (x, w, bias, residual), shape, out)
    if 0 in shape:
        return kind.empty(shape, x) if out is None else out
    # An empty sum is zero, and the tail still applies to it.
    x, w = kind.zeros((*shape[:-1], 1), x), kind.zeros((shape[-1], 1), x)
    return _apply(_dense_layer, (), x, w, bias, residual, out, tail, target)


def _bind(
    describe: Callable[..., _Layer],
    window: tuple[Any, ...],
    given: tuple[Array, ...],
    tail: tuple[Any, ...],
    target: str | None,
) -> _Call:
    arrays = [signature_of(array) if position == 1 else signature(array) for position, array in enumerate(given)]
    x, w, bias, residual, out = arrays
    if x is None or w is None:
        raise WorkloadError("x and w must be arrays, not None")
    dtype = float_dtype(dict(zip(("x", "w", "bias", "residual", "out"), arrays, strict=True)))
    layer = describe(tuple(x[1]), tuple(w[1]), *window)
    check_shape("bias", bias, layer.shape[-1:])
    check_shape("residual", residual, layer.shape)
    check_shape("out", out, layer.shape)
    act, combine, post, precision = tail
    if combine not in ("add", "mul"):
        raise WorkloadError(f"combine must be 'add' or 'mul', not {combine!r}")
    weight = "constant" if type(given[1]) is Constant else None
    keys = {"dtype": dtype, "precision": precision, "weight": weight, "bias": bool(bias), "act": act, "post": post}
    task = task_of(layer.op, layer.keys | keys | {"residual": residual and combine})
    kind, device = x[0], x[0].device(x[3], target)
    has_gradients = any(getattr(array, "requires_grad", False) for array in given)
    if 0 in layer.shape or not layer.depth:
        return _Call(kind, layer.shape, None, has_gradients, task)
    _, candidate = dispatch.choose(task, device.info, target or device.info.kind)
    return _Call(kind, layer.shape, runner_for(device, candidate.plan.program()), has_gradients, task)


def _sizes(**sizes: int) -> dict[str, Any]:
    """An empty array still has its settings checked, as one of length one."""
    return {name: max(1, size) for name, size in sizes.items()}


def _dense_layer(x: Shape, w: Shape) -> _Layer:
    if not x or len(w) != 2 or x[-1] != w[1]:
        raise WorkloadError(f"dense needs x[..., k] and w[n, k], but x has shape {x} and w {w}")
    return _Layer("dense", _sizes(m=math.prod(x[:-1]), n=w[0], k=w[1]), (*x[:-1], w[0]), w[1])


def _batch_layer(x: Shape, w: Shape) -> _Layer:
    if len(x) < 3 or len(w) != len(x) or x[:-2] != w[:-2] or x[-1] != w[-1]:
        raise WorkloadError(f"batch_matmul needs x[b, m, k] and w[b, n, k], but x has shape {x} and w {w}")
    return _Layer("batch_matmul", _sizes(b=math.prod(x[:-2]), m=x[-2], n=w[-2], k=w[-1]), (*x[:-1], w[-2]), w[-1])


def _conv_layer(x: Shape, w: Shape, stride: Window, pad: Window | str, dilation: Window, groups: int) -> _Layer:
    if len(x) != 4 or len(w) != 4 or x[3] != w[3] * groups:
        needed = "x[n, h, w, ci] and w[co, kh, kw, ci / groups]"
        raise WorkloadError(f"conv2d needs {needed}, but x has shape {x}, w {w}, and groups is {groups!r}")
    keys = {"kernel": w[1:3], "stride": stride, "pad": pad, "dilation": dilation, "groups": groups}
    keys |= _sizes(n=x[0], ci=x[3] or groups, co=w[0] or groups)
    if x[1] and x[2]:
        keys |= {"h": x[1], "w": x[2]}
        size = output_size(task_of("conv2d", keys).values)
    else:  # an empty image: only its padding is left
        keys |= {"h": x[1] or 1 << 20, "w": x[2] or 1 << 20}
        size = tuple(max(0, side) for side in output_size(task_of("conv2d", keys).values | {"h": x[1], "w": x[2]}))
    return _Layer("conv2d", keys, (x[0], *size, w[0]), math.prod(x[1:]))
