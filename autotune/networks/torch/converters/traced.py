"""The converter of a model's own calls of `ops`.

A weight that comes as a ticket adds inputs to the graph, which no tensor of PyTorch's stands for.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from autotune.networks.definitions import quantization, transformer
from autotune.networks.graph import PRODUCT_INPUTS, Node, Value
from autotune.networks.lengths import placed_task
from autotune.networks.products import channels_last, product_keys
from autotune.networks.torch.bounds import bounds_of
from autotune.networks.torch.converters.call import CONVERTERS, Call, inverse
from autotune.networks.torch.symbols import require
from autotune.operators.products import CONVOLUTIONS, epilogue_of
from autotune.operators.quantization import SCALING
from autotune.operators.task import task_of
from autotune.ops import codes, products
from autotune.ops.layers import window_of
from autotune.ops.quantized import Quantized
from autotune.ops.scaling import as_constant
from autotune.ops.torch_operator import CALL, LAYERS, layer_of, parsed, scaling_of
from autotune.spec.integers import ceil_div

_ANY_PAD = (1 << 20,) * 4  # with "same", no image is too small


class _Checked(NamedTuple):
    keys: dict[str, Any]  # of its workload, but for the sizes
    types: dict[str, str]  # of the scales and zero points that it takes


def ticket_of(node: Any) -> Any:
    """The argument that names a call's weight, if any."""
    if node.target is CALL and (call := parsed(node.args[1])).form:
        return node.args[0][call.tensors.index("w")]
    return None


def _converted(own: Call, tensors: Sequence[Value], text: str) -> list[Value]:
    call = parsed(text)
    require(call.name != "einsum", "")
    if call.name == "contiguous":
        return list(tensors)
    if "given" not in own.node.meta:
        own.node.meta["given"] = call.arguments([each.meta["val"] for each in own.node.args[0]])
    given = own.node.meta["given"] | dict(zip(call.tensors, tensors, strict=True))
    if call.name == "attention":
        return [_attention(own, **given)]
    return _quantize(own, given) if call.name == "quantize" else [_product(own, call.name, given, bool(call.form))]


CONVERTERS[CALL] = _converted


def _once(own: Call, name: str, make: Callable[[dict[str, Any]], Any]) -> Any:
    """From the traced arguments, whose sizes can only be compared while PyTorch is compiling."""
    if name not in own.node.meta:
        own.node.meta[name] = make(own.node.meta["given"])
    return own.node.meta[name]


def _attention(own: Call, q: Value, k: Value, v: Value, mask: Value | None, **settings: Any) -> Value:
    require(settings["kv_lengths"] is None, "with kv_lengths")
    require(transformer.can_attend(q, k, v), "on these shapes")
    if mask:
        own.spread(mask, (*q.shape[:3], k.shape[2]))  # raises where it does not broadcast
    return transformer.attention(own.graph, q, k, v, mask, settings["causal"], settings["scale"])


def _number(own: Call, name: str, given: Any, dtype: str) -> Value:
    is_number = given is None or isinstance(given, Real)
    return Value.of(as_constant(name, float(given or 0), dtype)._array) if is_number else own.reshaped(given, (1,))


def _checked_quantize(given: dict[str, Any]) -> dict[str, Any]:
    arrays = tuple(given[name] for name in ("x", "weight", "bias", "scale", "zero"))
    keys = codes.form_of(arrays, given["dtype"], given["norm"], given["eps"], None).keys
    codes.check_shapes(arrays)
    return task_of("quantize", keys | {"m": 1, "k": int(given["x"].shape[-1])}).values


def _quantize(own: Call, given: dict[str, Any]) -> list[Value]:
    """Its norm is a node of its own, which later passes take in as they do any other."""
    keys, x = _once(own, "checked", _checked_quantize), given["x"]
    if keys["norm"]:
        terms = given["weight"], given["bias"]
        x = transformer.norm(own.graph, x, [len(x.shape) - 1], keys["eps"], *terms, keys["norm"] == "layer")
    if given["scale"] is None:
        return quantization.quantize_rows(own.graph, x, own.dtype)
    zero = _number(own, "zero", given["zero"], own.dtype) if keys["zero"] else None
    return [quantization.quantize(own.graph, x, _number(own, "scale", given["scale"], "float32"), zero, own.dtype)]


def _checked_product(op: str, given: dict[str, Any]) -> _Checked:
    arrays, (_, scaling) = tuple(given[name] for name in ("x", "w", "bias", "residual", "out")), scaling_of(given)
    settings = tuple(given[name] for name in ("act", "combine", "post", "precision"))
    is_scaled = any(each is not None for each in scaling)
    form, scaled = products.form_of(LAYERS[op], arrays, settings, None, scaling if is_scaled else None)
    layer = products.checked(layer_of(op, given), arrays, scaled, scaling)
    keys = form.keys | layer.keys
    if op in CONVOLUTIONS:
        window = window_of(op, tuple((name, each) for name, each in layer.keys.items() if name != "x_scale"))
        keys |= {name: window[name] or "same" for name in ("stride", "pad", "dilation")}
    return _Checked(keys, {name: dtype for name, dtype in scaled._types.items() if dtype} if scaled else {})


def _weight(own: Call, w: Any) -> dict[str, Value]:
    """The parts of what a ticket names."""
    parts = {"w": Value(tuple(w.shape), str(w.dtype).removeprefix("torch."))}
    if type(w) is Quantized:
        shape = (w.shape[0], ceil_div(w.shape[1], w.group) if w.group else 1)
        parts |= {name: Value(shape, "float32") for name in ("scales", "zeros")[: 1 + w._has_zeros]}
    for value in parts.values():
        own.graph.inputs[f"part {len(own.graph.inputs)}"] = value
    return parts


def _product(own: Call, op: str, given: dict[str, Any], has_ticket: bool) -> Value:
    """The call's tensors have their channels last, and the graph's have them first."""
    (keys, types), traced = _once(own, "checked", partial(_checked_product, op)), own.node.meta["given"]
    inputs = {name: given[name] for name in PRODUCT_INPUTS[:4]} | (_weight(own, traced["w"]) if has_ticket else {})
    rows = (*own.shape[:-1], 1) if op == "dense" else own.shape[:1]
    for name in SCALING:
        if name.startswith("x") and name in types and isinstance(given[name], Value) and given[name].size != 1:
            inputs[name] = own.reshaped(given[name], rows)
        elif name in types:
            inputs[name] = _number(own, name, given[name], types[name])
    order = channels_last(4) if op in CONVOLUTIONS else tuple(range(len(own.shape)))
    for name in ("x", "w", "residual") if op in CONVOLUTIONS else ():
        inputs[name] = inputs[name] and own.permuted(inputs[name], inverse(order))
    steps = {name: keys[name] for name in ("bias", "act", "residual", "post")}
    formula = epilogue_of(task_of("dense", steps | dict.fromkeys("mnk", 1)).values)
    kept = ("stride", "pad", "output_pad", "dilation", "groups", "group", "precision", "input_dtype", "x_scale")
    settings = {name: keys[name] for name in kept if keys.get(name) is not None}
    settings["weight"] = "constant" if has_ticket else None
    shape = [own.shape[axis] for axis in inverse(order)]
    y = own.graph.add(op, list(map(inputs.get, PRODUCT_INPUTS)), shape, own.dtype, formula, **settings)
    placed_task(op, product_keys(product := own.graph.nodes[-1], inputs["x"].shape, inputs["w"].shape, own.dtype))
    if op in ("dense", "conv2d"):
        _once(own, "bounds", partial(_bounds, product))
    return own.permuted(y, order)


def _bounds(product: Node, given: dict[str, Any]) -> Any:
    x = given["x"].shape
    if product.op == "dense":
        return bounds_of(product, (math.prod(x[:-1]), x[-1]))
    padded = product.settings | {"pad": _ANY_PAD} if product.settings["pad"] == "same" else product.settings
    return bounds_of(replace(product, settings=padded), (x[0], x[3], *x[1:3]))
