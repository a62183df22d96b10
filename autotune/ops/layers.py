"""What the shapes of a product's arrays say: its workload's keys, and the result's shape."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from autotune.operators.conv2d import output_size
from autotune.operators.conv2d_transpose import output_size as transposed_size
from autotune.operators.task import task_of
from autotune.spec.errors import WorkloadError
from autotune.spec.integers import ceil_div

_EMPTY = 1 << 20  # stands for a side of an empty image, of which only the padding is left

Shape = tuple[int, ...]
Window = int | tuple[int, ...] | list[int]


class Layer(NamedTuple):
    op: str
    sizes: dict[str, int]  # the keys that may vary
    keys: dict[str, Any]
    shape: Shape
    k: int


def _sizes(**sizes: int) -> dict[str, Any]:
    """An empty array still has its settings checked, as one of length one."""
    return {name: max(1, size) for name, size in sizes.items()}


def dense_layer(x: Shape, w: Shape) -> Layer:
    if not x or len(w) != 2 or x[-1] != w[1]:
        raise WorkloadError(f"dense needs x[..., k] and w[n, k], but x has shape {x} and w {w}")
    return Layer("dense", {"m": math.prod(x[:-1]) or 1}, {"n": w[0] or 1, "k": w[1] or 1}, (*x[:-1], w[0]), w[1])


def batch_layer(x: Shape, w: Shape) -> Layer:
    if len(x) < 3 or len(w) != len(x) or x[:-2] != w[:-2] or x[-1] != w[-1]:
        raise WorkloadError(f"batch_matmul needs x[b, m, k] and w[b, n, k], but x has shape {x} and w {w}")
    return Layer("batch_matmul", _sizes(b=math.prod(x[:-2]), m=x[-2], n=w[-2], k=w[-1]), {}, (*x[:-1], w[-2]), w[-1])


def _conv_keys(op: str, x: Shape, w: Shape, groups: int, **window: Window | str) -> dict[str, Any]:
    if len(x) != 4 or len(w) != 4 or x[3] != w[3] * groups:
        needed = "x[n, h, w, ci] and w[co, kh, kw, ci / groups]"
        raise WorkloadError(f"{op} needs {needed}, but x has shape {x}, w {w}, and groups is {groups!r}")
    return {"kernel": w[1:3], **window, "groups": groups} | _sizes(ci=x[3] or groups, co=w[0] or groups)


def conv_layer(x: Shape, w: Shape, stride: Window, pad: Window | str, dilation: Window, groups: int) -> Layer:
    keys = _conv_keys("conv2d", x, w, groups, stride=stride, pad=pad, dilation=dilation)
    sizes = _sizes(n=x[0], h=x[1] or _EMPTY, w=x[2] or _EMPTY)
    window = window_of("conv2d", tuple(keys.items()))
    if window["pad"] is None:
        size = tuple(map(ceil_div, x[1:3], window["stride"]))
    else:
        size = tuple(max(0, side) for side in output_size(window | {"h": x[1], "w": x[2]}))
    if 0 in size and x[1] and x[2]:
        task_of("conv2d", keys | sizes)  # says that the window is too large
    return Layer("conv2d", sizes, keys, (x[0], *size, w[0]), math.prod(x[1:]))


def transposed_layer(
    x: Shape, w: Shape, stride: Window, pad: Window, output_pad: Window, dilation: Window, groups: int
) -> Layer:
    op = "conv2d_transpose"
    keys = _conv_keys(op, x, w, groups, stride=stride, pad=pad, output_pad=output_pad, dilation=dilation)
    sizes = _sizes(n=x[0], h=x[1] or _EMPTY, w=x[2] or _EMPTY)
    size = tuple(max(0, side) for side in transposed_size(window_of(op, tuple(keys.items())) | {"h": x[1], "w": x[2]}))
    if 0 in size and x[1] and x[2]:
        task_of(op, keys | sizes)  # says that the pad is too large
    return Layer(op, sizes, keys, (x[0], *size, w[0]), math.prod(x[1:]))


@lru_cache(maxsize=256)
def window_of(op: str, keys: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """Checked and in one spelling. "same" gives no pad, since that depends on the image."""
    given = dict(keys)
    values = task_of(op, given | {"n": 1, "h": _EMPTY, "w": _EMPTY}).values
    return values | {"pad": None} if str(given["pad"]).strip().lower() == "same" else values
