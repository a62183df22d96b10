"""`autotune::call`, the PyTorch operator that a traced call of `ops` becomes. Dynamo imports this when it meets one."""

import inspect
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from autotune.operators.quantization import EIGHT_BITS, SCALING
from autotune.ops.attend import attention
from autotune.ops.codes import quantize
from autotune.ops.copies import contiguous
from autotune.ops.equations import einsum, result_shape
from autotune.ops.layers import Layer, batch_layer, conv_layer, dense_layer, transposed_layer
from autotune.ops.products import batch_matmul, conv2d, conv2d_transpose, dense
from autotune.ops.quantized import Quantized
from autotune.ops.scaling import Scaled, Scaling, type_named
from autotune.ops.tickets import holder_of
from autotune.ops.torch_library import LIBRARY, TAGS, check_no_gradient
from autotune.spec.errors import WorkloadError

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (attention, batch_matmul, contiguous, conv2d, conv2d_transpose, dense, einsum, quantize)
}
_NEEDED: dict[str, Sequence[str]] = {"attention": "qkv", "contiguous": ("view",), "einsum": "0", "quantize": "x"}
LAYERS: dict[str, Callable[..., Layer]] = {
    "batch_matmul": batch_layer,
    "conv2d": conv_layer,
    "conv2d_transpose": transposed_layer,
    "dense": dense_layer,
}
_WINDOW = ("stride", "pad", "output_pad", "dilation", "groups")


class TracedCall(NamedTuple):
    """All but its tensors. A node holds it as text, which is also what PyTorch's caches know it by."""

    name: str
    tensors: list[str]  # their parameters
    settings: dict[str, Any]  # the other arguments
    form: str  # of w, where its tensor is a ticket

    def arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """With the defaults. For a ticket there is a weight of that form, which holds nothing."""
        parameters = inspect.signature(_FUNCTIONS[self.name]).parameters
        given = {name: each.default for name, each in parameters.items()} | self.settings
        given |= zip(self.tensors, tensors, strict=True)
        if self.form:
            shape, dtype, *others = json.loads(self.form)
            if others:
                given["w"] = Quantized.hollow(tuple(shape), dtype, *others)
            else:
                given["w"] = given["x"].new_empty(shape, dtype=getattr(torch, dtype))
        return given


@lru_cache(maxsize=1024)
def parsed(text: str) -> TracedCall:
    name, tensors, settings, form = json.loads(text)
    return TracedCall(name, tensors, {key: tuple(v) if type(v) is list else v for key, v in settings}, form)


@torch.compiler.assume_constant_result
def _spelled(name: str, tensors: tuple[str, ...], settings: tuple[Any, ...], form: str) -> str:
    def type_name(dtype: Any) -> str:
        return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else np.dtype(dtype).name

    return json.dumps([name, tensors, settings, form], default=type_name)


def _fixed(setting: Any) -> Any:
    """Dynamo may have made a symbol of a number."""
    if isinstance(setting, (tuple, list)):
        return tuple([_fixed(each) for each in setting])
    return guard_scalar(setting) if isinstance(setting, (int, float)) else setting


def traced(name: str, given: dict[str, Any]) -> Any:
    """Dynamo traces this. What is no tensor of PyTorch's breaks the graph, and runs as it would outside."""
    tensors, settings, form = {}, {}, ""
    out: Any = given.get("out")
    for key, each in given.items():
        if key == "w" and hasattr(each, "_ticket"):
            tensors[key], form = each._ticket, each._form
        elif isinstance(each, torch.Tensor):
            check_no_gradient(each)
            tensors[key] = each
        elif each is None or isinstance(each, (str, int, float, tuple, list, type, np.dtype, torch.dtype)):
            settings[key] = _fixed(each)
        else:
            return untraced(name, (), given)
    if any(key not in tensors for key in _NEEDED.get(name, "xw")) or any(key.isdigit() for key in settings):
        return untraced(name, (), given)
    if "out" in tensors:
        del tensors["out"]
        if name in ("dense", "conv2d") and settings.get("out_dtype") is None and out.dtype != given["x"].dtype:
            settings["out_dtype"] = out.dtype
    results = CALL(list(tensors.values()), _spelled(name, tuple(tensors), tuple(settings.items()), form))
    if name == "quantize":
        return results[0], results[1] if given.get("scale") is None else given["scale"]
    if out is not None and (out.shape != results[0].shape or out.dtype != results[0].dtype):
        raise WorkloadError("out must have the shape and the type of the result")
    return results[0] if out is None else out.copy_(results[0])


@torch.compiler.disable
def untraced(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _called(name, args, kwargs)


def _called(name: str, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
    if operands := [given.pop(key) for key in list(given) if key.isdigit()]:
        args = given.pop("equation"), *operands
    return _FUNCTIONS[name](*args, **given)


def _run(tensors: list[Any], text: str) -> list[Any]:
    name, names, settings, form = parsed(text)
    given = dict(zip(names, tensors, strict=True)) | settings
    if form:
        given["w"] = holder_of(given["w"])
    result = _called(name, (), given)
    if name != "quantize":
        return [result]
    return [result[0]] if given.get("scale") is not None else list(result)


def layer_of(name: str, given: dict[str, Any]) -> Layer:
    """A dense layer's rows may depend on data, so nothing asks whether there are any."""
    x, w = tuple(given["x"].shape), tuple(map(int, given["w"].shape)) if name != "batch_matmul" else given["w"].shape
    if name == "dense" and x and len(w) == 2 and x[-1] == w[1]:
        return dense_layer(w[1:], w)._replace(shape=(*x[:-1], w[0]))
    channels = x[-1:] if name == "batch_matmul" else map(int, x[-1:])
    return LAYERS[name]((*x[:-1], *channels), tuple(w), *(given[key] for key in _WINDOW if key in given))


def scaling_of(given: dict[str, Any]) -> tuple[Scaled | None, Scaling]:
    scaling = tuple(given.get(key) for key in ("out_dtype", *SCALING))
    is_scaled = type(given["w"]) is Quantized or any(each is not None for each in scaling)
    return Scaled(
        [given[key] for key in ("x", "w", "bias", "residual", "out")], scaling
    ) if is_scaled else None, scaling


def _fix(*lengths: Any) -> None:
    """No range has them, so PyTorch must compile for each value."""
    for length in lengths:
        int(length)


def _fake(tensors: list[Any], text: str) -> list[Any]:
    """It checks what its results depend on, and the call itself checks the rest."""
    name, first, given = parsed(text).name, tensors[0], parsed(text).arguments(tensors)
    if name == "attention":
        for each in tensors[:3]:
            _fix(*each.shape[1::2])
        return [first.new_empty(first.shape)]
    if name in ("contiguous", "einsum"):
        shapes = [tuple(each.shape) for each in tensors]
        return [first.new_empty(result_shape(given["equation"], shapes) if name == "einsum" else first.shape)]
    if name == "quantize":
        _fix(*first.shape[-1:])
        codes = first.new_empty(first.shape, dtype=getattr(torch, type_named(given["dtype"], EIGHT_BITS)))
        return [codes, first.new_empty(first.shape[:-1], dtype=torch.float32)][: 1 + (given["scale"] is None)]
    scaled, _ = scaling_of(given)
    return [first.new_empty(layer_of(name, given).shape, dtype=getattr(torch, scaled.dtype) if scaled else None)]


LIBRARY.define("call(Tensor[] tensors, str text) -> Tensor[]", tags=TAGS)
LIBRARY.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("autotune::call", _fake, lib=LIBRARY)
CALL = torch.ops.autotune.call.default
