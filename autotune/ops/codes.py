"""quantize: floats to the eight-bit codes that `dense` and `conv2d` take."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from autotune.dispatch.scope import note_call, scopes
from autotune.execute.arguments import check_shape, common_dtype, float_dtype, signature_of
from autotune.execute.arrays import Array, Kind, signature
from autotune.execute.executor import Executor
from autotune.operators.quantization import EIGHT_BITS
from autotune.operators.quantize import EPS
from autotune.operators.task import Task, task_of
from autotune.ops.families import Family
from autotune.ops.forms import Form
from autotune.ops.repeats import GLANCES, remember, without_shapes
from autotune.ops.scaling import as_constant, type_named
from autotune.spec.errors import WorkloadError


class _Call(NamedTuple):
    kind: Kind
    outputs: list[tuple[str, tuple[int, ...], str]]
    executor: Executor | None  # none if there are no rows
    has_gradients: bool
    task: Task | None  # where it is collected


_calls: dict[Any, _Call] = {}
_forms: dict[Any, Form] = {}


def quantize(
    x: Array,
    dtype: Any = "int8",
    scale: Array = None,
    zero: Array = None,
    *,
    norm: str | None = None,
    weight: Array = None,
    bias: Array = None,
    eps: float = EPS,
    target: str | None = None,
) -> tuple[Array, Array]:
    """The codes of `x[..., k]` and their scales, such that `(codes - zero) * scales` is nearest to it.

    Each row's scale is its largest magnitude over the largest code, unless one `scale` is given for all. That is then
    the second result. With `norm`, "layer" or "rms", the rows are first normalised in the same kernel.
    """
    return _apply(x, weight, bias, scale, zero, dtype, norm, eps, target)


def _apply(
    x: Array,
    weight: Array,
    bias: Array,
    scale: Array,
    zero: Array,
    dtype: Any,
    norm: str | None,
    eps: float,
    target: str | None,
) -> tuple[Array, Array]:
    given = x, weight, bias, scale, zero
    try:
        key = (dtype, norm, eps, target, scopes(), tuple([GLANCES[type(each)](each) for each in given]))
        call = _calls.get(key)
    except RuntimeError:  # a nested tensor has no shape
        form_of(given, dtype, norm, eps, target)  # names the cause
        raise
    except TypeError as error:
        raise WorkloadError(f"a setting is neither a number nor a string ({error})") from None
    if not call:
        alike = (*key[:-1], without_shapes(key[-1]))
        form = _forms.get(alike) or remember(_forms, alike, form_of(given, dtype, norm, eps, target))
        call = remember(_calls, key, _bind(given, form))
    kind, outputs, executor, has_gradients, task = call
    if has_gradients:
        kind.check_gradients_off()
    inputs = [each for each in given[:3] if each is not None]
    for name, number, own in (("scale", scale, "float32"), ("zero", zero, outputs[0][2])):
        if number is not None:
            inputs.append(as_constant(name, float(number), own) if isinstance(number, Real) else number)
    if task:
        note_call(task)
    results = executor.run_new(kind, x, inputs, outputs) if executor else [kind.empty_as(*o[1:], x) for o in outputs]
    return results[0], results[1] if scale is None else scale


def check_shapes(given: tuple[Array, ...]) -> None:
    (_, weight, bias, scale, zero), shape = given, tuple(given[0].shape)
    if not shape or not shape[-1]:
        raise WorkloadError(f"quantize needs x[..., k] with elements in its rows, but x has shape {shape}")
    check_shape("weight", signature_of(weight), shape[-1:])
    check_shape("bias", signature_of(bias), shape[-1:])
    for name, number in (("scale", scale), ("zero", zero)):
        if math.prod(own := tuple(getattr(number, "shape", ()))) != 1:
            raise WorkloadError(f"{name} has shape {own}, but one number is needed")


def _bind(given: tuple[Array, ...], form: Form) -> _Call:
    check_shapes(given)
    shape, scale = tuple(given[0].shape), given[3]

    def task_at(sizes: Mapping[str, object]) -> Task:
        return task_of("quantize", {**form.keys, "k": shape[-1], **sizes})

    outputs = [("out", shape, form.keys["dtype"]), ("scales", shape[:-1], "float32")][: 1 + (scale is None)]
    sizes, families = {"m": math.prod(shape[:-1]) or 1}, form.families
    family = families.get(shape[-1]) or remember(families, shape[-1], Family(task_at, sizes, form.device, form.target))
    if 0 in shape:
        return _Call(form.kind, outputs, None, form.has_gradients, None)
    task = task_at(sizes) if form.is_collected else None
    return _Call(form.kind, outputs, family.executor(sizes), form.has_gradients, task)


def form_of(given: tuple[Array, ...], dtype: Any, norm: str | None, eps: float, target: str | None) -> Form:
    (x, weight, bias, scale, zero), result = given, type_named(dtype, EIGHT_BITS)
    if (first := signature(x)) is None:
        raise WorkloadError("x must be an array, not None")
    source = float_dtype({"x": first, "weight": signature_of(weight), "bias": signature_of(bias)})
    for name, number, needed in (("scale", scale, "float32"), ("zero", zero, result)):
        if not isinstance(number, Real) and (own := signature_of(number)):
            common_dtype({"x": first, name: own}, may_differ=True)
            if (found := own[0].dtype_name(own[2])) != needed:
                raise WorkloadError(f"{name} is {found}, but it must be {needed}: cast it")
    keys: dict[str, Any] = {
        "dtype": result,
        "input_dtype": source,
        "scale": None if scale is None else "fixed",
        "zero": zero is not None,
    }
    keys |= {"norm": norm, "weight": weight is not None, "bias": bias is not None, "eps": eps}
    return Form.of(first, given, target, keys)
