"""The arithmetic of folding, on tensors. A graph calls these functions, and Inductor traces into them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

Steps = Sequence[tuple[str, Any]]  # each an op, and a number or a tensor that runs along the channels

_OPS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_FLOAT16_EXPONENTS = (-8, 15)  # of a layer's largest weight, which leave the smaller ones their bits


def norm_factor(scale: Any, variance: Any, epsilon: float) -> Any:
    return (1 if scale is None else scale.float()) / (variance.float() + epsilon).sqrt()


def norm_shift(bias: Any, mean: Any, factor: Any) -> Any:
    return (0 if bias is None else bias.float()) - mean.float() * factor


def _stepped(tensor: Any, steps: Steps, trailing: int = 0) -> Any:
    """In float32, so that a 16-bit result is rounded only once."""
    result = tensor.float()
    for op, operand in steps:
        if isinstance(operand, torch.Tensor) and operand.ndim:
            operand = operand.float().reshape(-1, *[1] * trailing)
        result = _OPS[op](result, operand)
    return result


def with_steps(y: Any, steps: Steps) -> Any:
    """Channels are last."""
    return _stepped(y, steps).to(y.dtype)


def folded_weight(w: Any, factors: Steps, gain: Any) -> Any:
    scaled = _stepped(w, factors, w.ndim - 1)
    return (scaled if gain is None else scaled / gain).to(w.dtype)


def input_gain(w: Any, factors: Steps) -> Any:
    """The power of two that must move from the folded weights to the input, for them to fit float16. Mostly one."""
    largest = _stepped(w, factors, w.ndim - 1).abs().nan_to_num(0.0, 0.0).amax()
    exponent = largest.clamp(min=2.0**-100).log2().ceil()
    return (exponent - exponent.clamp(*_FLOAT16_EXPONENTS)).exp2()


def with_gain(x: Any, gain: Any) -> Any:
    return (x.float() * gain).to(x.dtype)
