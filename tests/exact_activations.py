"""Activations in float64, in forms that neither cancel nor overflow, and float32 arguments of every size."""

import math

import numpy as np

_SIZES = np.concatenate([np.geomspace(1.5e-45, 3.4e38, 200), np.arange(0, 81) / 2, np.arange(42, 111, 2)])
EVERY_SIZE = np.concatenate([_SIZES, -_SIZES]).astype(np.float32)


def softplus(x):
    return np.logaddexp(x, 0)


def sigmoid(x):
    return np.exp(-softplus(-x))


def elu(x):
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


EXACT = {
    "relu": lambda x: x.clip(0),
    "relu6": lambda x: x.clip(0, 6),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "softplus": softplus,
    "mish": lambda x: x * np.tanh(softplus(x)),
    "elu": elu,
    "selu": lambda x: 1.050701 * np.where(x > 0, x, 1.6732632 * elu(x)),
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "leaky": lambda x: np.maximum(x, x / 100),
}


def assert_exact(name, got):
    """Relative to each value, down to where float32 runs out of digits."""
    with np.errstate(over="ignore"):
        want = EXACT[name](EVERY_SIZE.astype(float)).astype(np.float32)
    np.testing.assert_allclose(np.ravel(got), want, rtol=1e-4, atol=1e-41, err_msg=name)
