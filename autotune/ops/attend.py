"""attention."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from autotune.dispatch.scope import note_call, scopes
from autotune.execute.arguments import check_shape, common_dtype, float_dtype
from autotune.execute.arrays import Array, Kind, signature
from autotune.execute.executor import Executor
from autotune.operators.attention import MASK_AXES
from autotune.operators.task import Task, task_of
from autotune.ops.families import Family
from autotune.ops.forms import Form
from autotune.ops.repeats import GLANCES, STRIDES, remember, without_shapes
from autotune.ops.views import View, ViewCall, layout_of
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError

_NAMES = ("q", "k", "v", "mask", "kv_lengths", "out")

Shape = tuple[int, ...]


class _Call(NamedTuple):
    kind: Kind
    shape: Shape
    executor: Executor | None  # if the arrays are dense, or go to the device as dense copies
    views: ViewCall | None  # otherwise, unless something is empty
    mask_part: tuple[slice, ...] | None  # of a mask that its library has broadcast already
    has_gradients: bool
    task: Task | None  # where it is collected


_calls: dict[Any, _Call] = {}
_forms: dict[Any, Form] = {}


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    causal: bool = False,
    scale: float | None = None,
    kv_lengths: Array = None,
    out: Array = None,
    target: str | None = None,
) -> Array:
    """`softmax(q @ k.T * scale + mask) @ v`, for `q[b, heads, q, d]`, and `k` and `v` of `[b, kv_heads, kv, d]`.

    `mask` broadcasts to `[b, heads, q, kv]`: truth values say which keys count, and floats are added. `causal` aligns
    the last query with the last key. Keys from `kv_lengths[b]` on have no effect. A query with no key gives zeros.
    """
    at, of, given = GLANCES, STRIDES, (q, k, v, mask, kv_lengths, out)
    a, b, c, m, o = type(q), type(k), type(v), type(mask), type(out)
    try:
        arrays = at[a](q), at[b](k), at[c](v), at[m](mask), at[type(kv_lengths)](kv_lengths), at[o](out)
        key = (causal, scale, target, scopes(), arrays, of[a](q), of[b](k), of[c](v), of[m](mask), of[o](out))
    except RuntimeError:  # a nested tensor has no shape
        _form(given, causal, scale, target)  # names the cause
        raise
    try:
        call = _calls.get(key)
    except TypeError as error:
        raise WorkloadError(f"causal must be a truth value, scale a number, and target a string ({error})") from None
    if not call:
        alike = (*key[:4], without_shapes(arrays))
        form = _forms.get(alike) or remember(_forms, alike, _form(given, causal, scale, target))
        call = remember(_calls, key, _bind(given, form))
    kind, shape, executor, views, mask_part, has_gradients, task = call
    if has_gradients:
        kind.check_gradients_off()
    if task:
        note_call(task)
    if mask_part:
        mask = mask[mask_part]
    inputs = [q, k, v] if mask is None else [q, k, v, mask]
    if kv_lengths is not None:
        inputs.append(kv_lengths)
    if views:
        return views.run(inputs, shape, out)
    if executor:
        if out is not None:
            kind.check_out(out)
        return executor.run(kind, q, inputs, shape, out)
    if out is None or 0 in shape:
        return kind.zeros(shape, q) if out is None else out
    nothing = kind.zeros((shape[0], 1, 1, shape[3]), q)  # one value of zero fills any view
    return attention(kind.zeros(shape, q), nothing, nothing, out=out, target=target)


def _form(given: tuple[Array, ...], causal: bool, scale: float | None, target: str | None) -> Form:
    arrays = dict(zip(_NAMES, map(signature, given), strict=True))
    if (q := arrays["q"]) is None or arrays["k"] is None or arrays["v"] is None:
        raise WorkloadError("q, k and v must be arrays, not None")
    dtype, kind = float_dtype({name: arrays[name] for name in ("q", "k", "v", "out")}), q[0]
    common_dtype(arrays, may_differ=True)
    mask, lengths = (own and kind.dtype_name(own[2]) for own in (arrays["mask"], arrays["kv_lengths"]))
    if mask not in (None, "bool", *FLOATS):
        raise WorkloadError(f"mask is {mask}, but must be bool or one of {', '.join(FLOATS)}: cast it")
    if lengths not in (None, "int32"):
        raise WorkloadError(f"kv_lengths is {lengths}, but must be int32: cast it")
    keys = {"causal": causal, "dtype": dtype, "scale": scale, "mask": mask, "kv_lengths": bool(lengths)}
    return Form.of(q, given, target, keys)


def _bind(given: tuple[Array, ...], form: Form) -> _Call:
    """All that depends on the shapes and strides. A decoder pays for it at each new length."""
    q, k, v, mask, kv_lengths, out = given
    kind, device, target, has_gradients, is_collected, keys, families = form
    batch, heads, queries, d = shape = _checked_shape(tuple(q.shape), tuple(k.shape), tuple(v.shape))
    _, kv_heads, count, _ = k.shape
    for name, array, needed in (("kv_lengths", kv_lengths, (batch,)), ("out", out, shape)):
        if array is not None and array.shape != needed:
            check_shape(name, signature(array), needed)
    mask_axes, mask_part = (None, None) if mask is None else _broadcast(mask, kind, (*shape[:3], count))
    sizes = {"b": batch or 1, "q": queries or 1, "kv": count or 1}
    fixed = {"heads": heads or kv_heads or 1, "kv_heads": kv_heads or 1, "d": d or 1, "mask_axes": mask_axes}

    def task_at(sizes: Mapping[str, object]) -> Task:
        return task_of("attention", {**keys, **fixed, **sizes})

    if 0 in shape or not count:
        task_at(sizes)  # checks the settings
        return _Call(kind, shape, None, None, None, has_gradients, None)
    alike = (*fixed.values(), queries == 1)  # decoding wants other kernels than any range of queries would give it
    family = families.get(alike) or remember(families, alike, Family(task_at, sizes, device, target, for_views=True))
    views = [View.of(name, array, kind, keys["dtype"]) for name, array in (("q", q), ("k", k), ("v", v))]
    views.append(views[0].like("out") if out is None else View.of("out", out, kind, keys["dtype"]))
    bind, task = partial(family.executor, sizes), task_at(sizes) if is_collected else None
    is_dense = kind.is_cuda and all(view.strides == view.dense for view in views)  # in OpenCL it may have an offset
    if kind.is_on_device and not is_dense:
        return _Call(kind, shape, None, ViewCall(kind, device, views, bind), mask_part, has_gradients, task)
    return _Call(kind, shape, bind(layout_of(views, [None] * len(views))), None, mask_part, has_gradients, task)


def _checked_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    if len(q) != 4 or len(k) != 4 or k != v or (q[0], q[3]) != (k[0], k[3]):
        needed = "q[b, heads, q, d], and k and v of [b, kv_heads, kv, d]"
        raise WorkloadError(f"attention needs {needed}, but q has shape {q}, k {k} and v {v}")
    if q[1] % k[1] if k[1] else q[1]:
        raise WorkloadError(f"q has shape {q} and k {k}, but {q[1]} heads are not a multiple of {k[1]}")
    return q


def _broadcast(mask: Array, kind: Kind, scores: Shape) -> tuple[str, tuple[slice, ...] | None]:
    """The axes that it varies along, and if it repeats itself, the part that does not."""
    shape = tuple(mask.shape)
    if len(shape) > 4 or any(own not in (1, side) for own, side in zip(shape[::-1], scores[::-1], strict=False)):
        raise WorkloadError(f"mask has shape {shape}, which does not broadcast to [b, heads, q, kv] = {scores}")
    repeats = [length > 1 and not stride for length, stride in zip(shape, kind.strides(mask), strict=True)]
    axes = zip(MASK_AXES[::-1], shape[::-1], scores[::-1], repeats[::-1], strict=False)
    letters = "".join(letter for letter, own, side, is_repeated in axes if own == side and not is_repeated)
    letters = letters.replace("q", "") if scores[2] == 1 else letters  # so that it fits a range with a mask of keys
    return letters or "none", tuple(slice(1 if each else None) for each in repeats) if any(repeats) else None
