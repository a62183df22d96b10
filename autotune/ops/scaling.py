"""What a quantized call of dense or conv2d adds to a plain one: its types, scales and zero points."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from autotune.execute.arguments import common_dtype, signature_of
from autotune.execute.arrays import Array, Signature
from autotune.execute.constant import Constant
from autotune.operators.quantization import EIGHT_BITS, LIMITS, SCALING, has_reciprocal
from autotune.ops.quantized import Quantized
from autotune.spec.dtypes import FLOATS, any_type
from autotune.spec.errors import WorkloadError

Scaling = tuple[Any, ...]  # `out_dtype`, then an array, a number or None for each of `SCALING`
UNSCALED: Scaling = (None,) * (1 + len(SCALING))
_SCALES = 2.0**-149, float(np.finfo(np.float32).max)


@lru_cache(maxsize=4096)
def as_constant(name: str, value: float, dtype: str) -> Constant:
    if dtype == "float32" and not _SCALES[0] <= abs(value) <= _SCALES[1]:
        raise WorkloadError(f"{name} must be finite and not zero in float32, but is {value}")
    if name == "out_scale" and not has_reciprocal(value):
        raise WorkloadError(f"out_scale is {value:g}, whose reciprocal overflows float32: scale the weights up")
    if dtype != "float32" and value not in range(LIMITS[dtype][0], LIMITS[dtype][1] + 1):
        raise WorkloadError(f"{name} is {value:g}, which is not a value of {dtype}")
    return Constant(np.full(1, value, dtype), is_snapshot=True, stays_on_host=True)


class Scaled:
    """For calls whose arrays differ only in shape."""

    def __init__(self, given: Sequence[Array], scaling: Scaling) -> None:
        (x, w, bias, residual, out), numbers = given, dict(zip(SCALING, scaling[1:], strict=True))
        arrays = {"x": x, "w": None if type(w) is Quantized else w, "bias": bias, "residual": residual, "out": out}
        seen = {name: signature_of(each) for name, each in (arrays | numbers).items() if not isinstance(each, Real)}
        common_dtype(seen, may_differ=True)
        types = {name: _type_of(each) for name, each in seen.items() if each}
        if (source := types["x"]) not in (*FLOATS, *EIGHT_BITS):
            raise WorkloadError(f"x is {source}, but only {', '.join((*FLOATS, *EIGHT_BITS))} are supported: cast it")
        self.dtype = result = _result_type(scaling[0], types, numbers["out_scale"] is not None)
        has_residual, has_zero = (
            residual is not None,
            any(numbers[f"{n}_zero"] is not None for n in ("residual", "out")),
        )
        wanted = {"bias": result if result in FLOATS else "float32", "residual": result, "out": result, "w": source}
        self._types = {
            "x_scale": "float32" * (source in EIGHT_BITS and numbers["x_scale"] is not None),
            "x_zero": source * (source in ("int8", "uint8") and numbers["x_zero"] is not None),
            "residual_scale": "float32" * (result in EIGHT_BITS and has_residual),
            "residual_zero": result * (result in ("int8", "uint8") and has_residual and has_zero),
            "out_scale": "float32" * (result in EIGHT_BITS),
            "out_zero": result * (result in ("int8", "uint8") and has_zero),
        }
        if source in EIGHT_BITS and "w" in types:
            raise WorkloadError(f"x is {source}, so w must be made by autotune.quantized")
        for name, dtype in self._types.items():
            if not dtype and numbers[name] is not None:
                raise WorkloadError(f"{name} is given, but {name.partition('_')[0]} has no such codes")
            if dtype and numbers[name] is None and name.endswith("scale"):
                raise WorkloadError(f"a result of {result} needs {name}")
        for name, dtype in (wanted | self._types).items():
            if types.get(name, dtype) != dtype:
                raise WorkloadError(f"{name} is {types[name]}, but with these arrays it must be {dtype}: cast it")
        self.keys = {"dtype": result, "input_dtype": source, "x_zero": bool(self._types["x_zero"])}
        self.keys |= {"out_zero": has_zero} | (w._keys if type(w) is Quantized else {})
        self._weight_parts = 2 + w._has_zeros if type(w) is Quantized else 0

    def shape_keys(self, scaling: Scaling, rows: tuple[int, ...]) -> dict[str, Any]:
        """Checks the shapes. `rows` are the axes of x that its scales may run along."""
        sizes = {}
        for name, given in zip(SCALING, scaling[1:], strict=True):
            shape = () if given is None or isinstance(given, Real) else tuple(given.shape)
            each = (rows, (*rows, 1), (math.prod(rows),)) if name.startswith("x") else ()
            if math.prod(shape) != 1 and shape not in each:
                raise WorkloadError(f"{name} has shape {shape}, but one number{f' or {rows}' * bool(each)} is needed")
            if each and given is not None:
                sizes[name] = "each" if shape and shape in each else "one"
        if len(set(sizes.values())) > 1 and math.prod(rows) != 1:
            raise WorkloadError("x_scale and x_zero must both be one number, or both have one for each row")
        if "x_scale" not in sizes and sizes.get("x_zero") == "each" and math.prod(rows) != 1:
            raise WorkloadError("x_zero has a number for each row, and needs an x_scale like it")
        return {"x_scale": sizes.get("x_scale", "none")}

    def inputs(self, x: Array, w: Any, bias: Array, residual: Array, scaling: Scaling) -> list[Any]:
        inputs = [x, *w._parts[: self._weight_parts]] if self._weight_parts else [x, w]
        inputs += (each for each in (bias, residual) if each is not None)
        for (name, dtype), given in zip(self._types.items(), scaling[1:], strict=True):
            if dtype:
                is_number = given is None or isinstance(given, Real)
                inputs.append(as_constant(name, float(given or 0), dtype) if is_number else given)
        return inputs


def _type_of(given: Signature) -> str:
    return given[0].dtype_name(given[2])


def type_named(named: Any, options: tuple[str, ...]) -> str:
    """From a name, or a type of NumPy's or PyTorch's."""
    is_torch = type(named).__module__ == "torch"
    return str(any_type(str(named).removeprefix("torch.") if is_torch else named, options))


def _result_type(named: Any, types: dict[str, str], has_scale: bool) -> str:
    if named is not None:
        return type_named(named, (*FLOATS, *EIGHT_BITS))
    if "out" in types or types["x"] in FLOATS or has_scale:
        return types.get("out", types["x"])
    return next((types[name] for name in ("bias", "residual") if types.get(name) in FLOATS), "float32")
