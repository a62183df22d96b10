"""dense, batch_matmul and the convolutions. Each result is `post(combine(act(y + bias), residual))`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autotune.dispatch.scope import note_call, scopes
from autotune.execute.arguments import check_shape, float_dtype, signature_of
from autotune.execute.arrays import Array, Kind, signature
from autotune.execute.constant import Constant
from autotune.execute.executor import Executor
from autotune.operators.task import Task, task_of
from autotune.ops.families import Family
from autotune.ops.forms import Form
from autotune.ops.layers import Layer, Shape, Window, batch_layer, conv_layer, dense_layer, transposed_layer
from autotune.ops.quantized import Quantized
from autotune.ops.repeats import GLANCES, remember, without_shapes
from autotune.ops.scaling import UNSCALED, Scaled, Scaling
from autotune.spec.errors import WorkloadError


class _Call(NamedTuple):
    kind: Kind
    shape: Shape
    executor: Executor | None  # none if there is nothing to multiply
    has_gradients: bool
    task: Task | None  # where it is collected
    scaled: Scaled | None


_calls: dict[Any, _Call] = {}
_forms: dict[Any, tuple[Form, Scaled | None]] = {}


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
    *,
    out_dtype: Any = None,
    x_scale: Array = None,
    x_zero: Array = None,
    residual_scale: Array = None,
    residual_zero: Array = None,
    out_scale: Array = None,
    out_zero: Array = None,
) -> Array:
    """`x[..., k] @ w[n, k].T`, then the epilogue.

    `w` may be `autotune.quantized`. An eight-bit `x`, residual or result stands for `(codes - zero) * scale`.
    """
    scaling = None
    if not out_dtype is x_scale is x_zero is residual_scale is residual_zero is out_scale is out_zero is None:
        scaling = out_dtype, x_scale, x_zero, residual_scale, residual_zero, out_scale, out_zero
    return _apply(dense_layer, (), x, w, bias, residual, out, (act, combine, post, precision), target, scaling)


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
    """`x[b, m, k] @ w[b, n, k].T` for each `b`, which may be several axes, then the epilogue."""
    return _apply(batch_layer, (), x, w, bias, residual, out, (act, combine, post, precision), target)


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
    *,
    out_dtype: Any = None,
    x_scale: Array = None,
    x_zero: Array = None,
    residual_scale: Array = None,
    residual_zero: Array = None,
    out_scale: Array = None,
    out_zero: Array = None,
) -> Array:
    """`x[n, h, w, ci]` convolved with `w[co, kh, kw, ci / groups]`, then the epilogue. The result is NHWC.

    `pad` is a number, (height, width), (top, left, bottom, right) or "same". Quantized arrays are as `dense`'s.
    """
    scaling = None
    if not out_dtype is x_scale is x_zero is residual_scale is residual_zero is out_scale is out_zero is None:
        scaling = out_dtype, x_scale, x_zero, residual_scale, residual_zero, out_scale, out_zero
    window = (stride, pad, dilation, groups)
    if type(stride) is list or type(pad) is list or type(dilation) is list:
        window = tuple(tuple(value) if isinstance(value, list) else value for value in window)  # type: ignore[assignment]
    return _apply(conv_layer, window, x, w, bias, residual, out, (act, combine, post, precision), target, scaling)


def conv2d_transpose(
    x: Array,
    w: Array,
    bias: Array = None,
    stride: Window = 1,
    pad: Window = 0,
    output_pad: Window = 0,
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
    """Each pixel of `x[n, h, w, ci]` adds its product with `w[co, kh, kw, ci / groups]` to a window of the NHWC result.

    Windows lie `stride` apart. `pad` is cut from the result's sides, and `output_pad` added at its bottom and right.
    """
    window = tuple(tuple(each) if type(each) is list else each for each in (stride, pad, output_pad, dilation, groups))
    return _apply(transposed_layer, window, x, w, bias, residual, out, (act, combine, post, precision), target)


def _apply(
    layer: Callable[..., Layer],
    window: tuple[Any, ...],
    x: Array,
    w: Array,
    bias: Array,
    residual: Array,
    out: Array,
    settings: tuple[Any, ...],
    target: str | None,
    scaling: Scaling | None = None,
) -> Array:
    at = GLANCES
    try:
        arrays = at[type(x)](x), at[type(w)](w), at[type(bias)](bias), at[type(residual)](residual), at[type(out)](out)
    except RuntimeError:  # a nested tensor has no shape
        form_of(layer, (x, w, bias, residual, out), settings, target, scaling)  # names the cause
        raise
    if scaling:
        arrays += (str(scaling[0]), *[at[type(each)](each) for each in scaling[1:]])  # type: ignore[assignment]
    key = (layer, window, settings, target, scopes(), arrays)
    try:
        call = _calls.get(key)
    except TypeError as error:
        raise WorkloadError(f"a setting is neither a number, a string nor a tuple ({error})") from None
    if not call:
        given, alike = (x, w, bias, residual, out), (*key[:-1], without_shapes(arrays))
        form = _forms.get(alike) or remember(_forms, alike, form_of(layer, given, settings, target, scaling))
        call = remember(_calls, key, _bind(layer, window, given, *form, scaling or UNSCALED))
    kind, shape, executor, has_gradients, task, scaled = call
    if has_gradients:
        kind.check_gradients_off()
    if out is not None:
        kind.check_out(out)
    if scaled and out is None:
        out = kind.empty_as(shape, scaled.dtype, x)
    if executor:
        if task:
            note_call(task)
        if scaled:
            return executor.run(kind, x, scaled.inputs(x, w, bias, residual, scaling or UNSCALED), shape, out)
        return executor.run(kind, x, (x, w, residual) if bias is None else (x, w, bias, residual), shape, out)
    if 0 in shape:
        return kind.zeros(shape, x) if out is None else out
    if scaled:
        raise WorkloadError(f"a quantized product needs terms to add up, but x has shape {tuple(x.shape)}")
    # An empty sum is zero, and the epilogue still applies to it.
    x, w = kind.zeros((*shape[:-1], 1), x), kind.zeros((shape[-1], 1), x)
    return _apply(dense_layer, (), x, w, bias, residual, out, settings, target)


def checked(layer: Layer, given: tuple[Array, ...], scaled: Scaled | None, scaling: Scaling) -> Layer:
    """Against the other arrays' shapes, and with the keys that those add."""
    bias, residual, out = given[2:]
    for name, array, shape in (
        ("bias", bias, layer.shape[-1:]),
        ("residual", residual, layer.shape),
        ("out", out, layer.shape),
    ):
        if array is not None and array.shape != shape:
            check_shape(name, signature(array), shape)
    if scaled:
        layer.keys.update(scaled.shape_keys(scaling, layer.shape[: -1 if layer.op == "dense" else 1]))
    return layer


def _bind(
    describe: Callable[..., Layer],
    window: tuple[Any, ...],
    given: tuple[Array, ...],
    form: Form,
    scaled: Scaled | None,
    scaling: Scaling,
) -> _Call:
    """All that depends on the shapes. A server pays for it at each new size."""
    layer = checked(describe(tuple(given[0].shape), tuple(given[1].shape), *window), given, scaled, scaling)
    kind, device, target, has_gradients, is_collected, keys, families = form

    def task_at(sizes: Mapping[str, object]) -> Task:
        return task_of(layer.op, {**keys, **layer.keys, **sizes})

    if 0 in layer.shape or not layer.k:
        return _Call(kind, layer.shape, None, has_gradients, task_at(layer.sizes), scaled)
    fixed = tuple(layer.keys.values())
    family = families.get(fixed) or remember(families, fixed, Family(task_at, layer.sizes, device, target))
    task = task_at(layer.sizes) if is_collected else None
    return _Call(kind, layer.shape, family.executor(layer.sizes), has_gradients, task, scaled)


def form_of(
    describe: Callable[..., Layer],
    given: tuple[Array, ...],
    settings: tuple[Any, ...],
    target: str | None,
    scaling: Scaling | None,
) -> tuple[Form, Scaled | None]:
    is_quantized = type(given[1]) is Quantized
    x, bias, residual, out = map(signature, (given[0], *given[2:]))
    if x is None or given[1] is None:
        raise WorkloadError("x and w must be arrays, not None")
    if is_quantized and describe not in (dense_layer, conv_layer):
        raise WorkloadError("only dense and conv2d take a quantized weight")
    scaled = Scaled(given, scaling or UNSCALED) if scaling or is_quantized else None
    w = None if is_quantized else signature_of(given[1])
    types = (
        scaled.keys
        if scaled
        else {"dtype": float_dtype({"x": x, "w": w, "bias": bias, "residual": residual, "out": out})}
    )
    act, combine, post, precision = settings
    if combine not in ("add", "mul"):
        raise WorkloadError(f"combine must be 'add' or 'mul', not {combine!r}")
    weight = "constant" if type(given[1]) is Constant else None
    keys = types | {"precision": precision, "weight": weight, "bias": bool(bias), "act": act, "post": post}
    return Form.of(x, given, target, keys | {"residual": residual and combine}), scaled
