"""An auto-tuner for CUDA and OpenCL kernels. The names in `__all__` are the public interface."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.spec.errors import (
    AutotuneError,
    AutotuneWarning,
    CompileError,
    DeviceError,
    LogError,
    NoDeviceError,
    NoKernelError,
    NotTunedError,
    WorkloadError,
    require_extra,
)
from autotune.spec.version import VERSION as __version__

if TYPE_CHECKING:
    from autotune import ops
    from autotune.codegen.kernels.source import Source
    from autotune.dispatch.choice import explain
    from autotune.dispatch.scope import apply_best, collect, use_logs
    from autotune.language.functions import (
        argmax,
        argmin,
        axis,
        cast,
        compute,
        cos,
        equal,
        erf,
        exp,
        external,
        log,
        max,
        maximum,
        min,
        minimum,
        rsqrt,
        scalar,
        sin,
        sqrt,
        sum,
        table,
        tanh,
        tensor,
        where,
    )
    from autotune.networks.network import load_model
    from autotune.networks.onnx.user_operators import onnx_operator
    from autotune.networks.saved import load_network
    from autotune.networks.torch.modules import QuantizedLinear as QuantizedLinear
    from autotune.operators.task import Task
    from autotune.operators.workload import workload
    from autotune.ops.constant import constant
    from autotune.ops.kernel import build
    from autotune.ops.quantized import quantized
    from autotune.schedule.sketch.derive import sketch_rule
    from autotune.schedule.template import template
    from autotune.search.tune import tune

__all__ = [
    "AutotuneError",
    "AutotuneWarning",
    "CompileError",
    "DeviceError",
    "LogError",
    "NoDeviceError",
    "NoKernelError",
    "NotTunedError",
    "Source",
    "Task",
    "WorkloadError",
    "__version__",
    "apply_best",
    "argmax",
    "argmin",
    "axis",
    "build",
    "cast",
    "collect",
    "compute",
    "constant",
    "cos",
    "equal",
    "erf",
    "exp",
    "explain",
    "external",
    "load_model",
    "load_network",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "onnx_operator",
    "ops",
    "quantized",
    "rsqrt",
    "scalar",
    "sin",
    "sketch_rule",
    "sqrt",
    "sum",
    "table",
    "tanh",
    "template",
    "tensor",
    "tune",
    "use_logs",
    "where",
    "workload",
]

# In a checkout, templates/ lies beside this package rather than inside it.
_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "pyproject.toml").exists():
    __path__.append(str(_checkout))

# Imported on first use, so that worker processes and `--help` start fast.
_HOMES = {
    "Task": "operators.task",
    "Source": "codegen.kernels.source",
    "collect": "dispatch.scope",
    "sketch_rule": "schedule.sketch.derive",
    "template": "schedule.template",
    "workload": "operators.workload",
    "apply_best": "dispatch.scope",
    "build": "ops.kernel",
    "constant": "ops.constant",
    "explain": "dispatch.choice",
    "load_model": "networks.network",
    "load_network": "networks.saved",
    "onnx_operator": "networks.onnx.user_operators",
    "quantized": "ops.quantized",
    "tune": "search.tune",
    "use_logs": "dispatch.scope",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("autotune.ops")
    if name == "QuantizedLinear":  # not in `__all__`, since `import *` would then need PyTorch
        require_extra("torch", "torch")
        return importlib.import_module("autotune.networks.torch.modules").QuantizedLinear
    if name not in __all__:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    home = _HOMES.get(name, "language.functions")
    value = globals()[name] = getattr(importlib.import_module(f"autotune.{home}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
