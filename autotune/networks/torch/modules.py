"""`autotune.QuantizedLinear`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from autotune.execute.arrays import kind_of
from autotune.operators.quantization import EIGHT_BITS, FLOAT8, LIMITS, bits_of
from autotune.ops import dense, quantize
from autotune.ops.quantized import Quantized, quantized
from autotune.ops.scaling import as_constant, type_named
from autotune.spec.errors import WorkloadError


class QuantizedLinear(torch.nn.Module):
    """`nn.Linear` for inference, with a weight that `autotune.quantized` made. Its result has the type of its input.

    With `input_dtype` it quantizes its input: each row by its own scale, or all by `input_scale` and `input_zero`.
    """

    def __init__(
        self,
        weight: Quantized,
        bias: Any = None,
        *,
        input_dtype: Any = None,
        input_scale: Any = None,
        input_zero: Any = None,
        target: str | None = None,
    ) -> None:
        super().__init__()
        if type(weight) is not Quantized or len(weight.shape) != 2:
            found = repr(weight) if type(weight) is Quantized else type(weight).__name__
            raise WorkloadError(f"weight must be a w[n, k] that autotune.quantized made, not {found}")
        self.weight, self.target, (self.out_features, self.in_features) = weight, target, weight.shape
        self.input_dtype = None if input_dtype is None else type_named(input_dtype, EIGHT_BITS)
        bias = None if bias is None else torch.as_tensor(bias).detach().clone()
        if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_floating_point()):
            raise WorkloadError(f"bias must hold {self.out_features} floats, not {tuple(bias.shape)} of {bias.dtype}")
        for is_wrong, message in (
            (input_scale is not None and not self.input_dtype, "input_scale needs an input_dtype"),
            (input_zero is not None and input_scale is None, "input_zero needs an input_scale"),
            (input_zero is not None and self.input_dtype == FLOAT8, f"an input of {FLOAT8} has no input_zero"),
            (input_scale is None and self.input_dtype == "uint8", "an input of uint8 needs an input_scale"),
        ):
            if is_wrong:
                raise WorkloadError(message)
        self._device = torch.empty(0).device if bias is None else bias.device
        self.register_buffer("bias", bias)
        self.register_buffer("input_scale", _number("input_scale", input_scale, "float32", self._device))
        self.register_buffer("input_zero", _number("input_zero", input_zero, str(self.input_dtype), self._device))

    def forward(self, x: Any) -> Any:
        if self.input_dtype is None:
            return dense(x, self.weight, self.bias, target=self.target)
        codes, scales = quantize(x, self.input_dtype, self.input_scale, self.input_zero, target=self.target)
        scaling = {"out_dtype": x.dtype, "x_scale": scales, "x_zero": self.input_zero}
        return dense(codes, self.weight, self.bias, target=self.target, **scaling)

    def extra_repr(self) -> str:
        return f"{self.weight}, bias={self.bias is not None}, input_dtype={self.input_dtype}"

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """A cast reaches only the bias. A device that the module leaves loses its packed weight."""
        numbers = {name: each for name, each in self._buffers.items() if name != "bias" and each is not None}
        before, self._device = self._device, fn(torch.empty(0, device=self._device)).device
        super()._apply(fn, recurse)
        for name, old in numbers.items():
            if self._buffers[name].dtype != old.dtype:
                self._buffers[name] = old.to(self._device)
        if before.type != "cpu" and before != self._device:
            self.weight = self.weight._unpacked()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update((prefix + name, each.clone()) for name, each in _state_of(self.weight).items())
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The weight is replaced, since other modules may share the old one."""
        own = _state_of(self.weight)
        given = {name: state[prefix + name] for name in own if prefix + name in state}
        missing += (prefix + name for name in own if name not in given)
        try:
            self.weight = _loaded(self.weight, own, given) if given else self.weight
        except WorkloadError as error:
            errors.append(f"in {prefix}weight: {error}")
        others = {key: each for key, each in state.items() if key.removeprefix(prefix) not in own}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)


def _number(name: str, given: Any, dtype: str, device: Any) -> Any:
    """As a tensor, so that layers with different numbers share their compiled code."""
    if given is None:
        return None
    if (number := torch.as_tensor(given, device="cpu").detach()).numel() != 1:
        raise WorkloadError(f"{name} has shape {tuple(number.shape)}, but one number is needed")
    return torch.tensor(as_constant(name, float(number), dtype)._array, device=device)


def _state_of(weight: Quantized) -> dict[str, Any]:
    """Views of its arrays. Four-bit codes lie two to a byte, whose type has their sign."""
    codes, scales, zeros = weight._arrays
    state = {
        "codes": torch.from_numpy(codes.view(np.uint8)).view(getattr(torch, weight.dtype.replace("int4", "int8"))),
        "scales": torch.from_numpy(scales),
        "zeros": torch.from_numpy(np.zeros_like(scales) if zeros is None else zeros),
        "group": torch.from_numpy(np.array(weight.group or weight.shape[1])),
    }
    return {name: each for name, each in state.items() if name != "zeros" or weight.dtype != FLOAT8}


def _loaded(old: Quantized, own: dict[str, Any], given: dict[str, Any]) -> Quantized:
    for name, each in given.items():
        if not torch.is_tensor(each) or each.shape != own[name].shape:
            found = tuple(each.shape) if torch.is_tensor(each) else type(each).__name__
            raise WorkloadError(f"{name} must be a tensor of shape {tuple(own[name].shape)} for {old}, not {found}")
    state = own | given
    if state["codes"].dtype != own["codes"].dtype or int(state["group"]) != int(own["group"]):
        raise WorkloadError(f"codes of {state['codes'].dtype} in groups of {int(state['group'])} do not fit {old}")
    values = kind_of(state["codes"]).on_host(state["codes"])
    if bits_of(old.dtype) == 4:
        halves = np.stack([values & 15, values >> 4 & 15], -1).reshape(len(values), -1)[:, : old.shape[1]]
        values = (halves ^ 8) - 8 if LIMITS[old.dtype][0] else halves
    return quantized(values, state["scales"], state.get("zeros"), old.dtype, old.group)
