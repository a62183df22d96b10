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
)
from autotune.spec.version import VERSION as __version__

if TYPE_CHECKING:
    from autotune import ops
    from autotune.codegen.source import Source
    from autotune.language.functions import (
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
        sin,
        sqrt,
        sum,
        table,
        tanh,
        tensor,
        where,
    )
    from autotune.language.task import Task
    from autotune.language.workload import workload
    from autotune.networks.network import load_model
    from autotune.ops.constant import constant
    from autotune.ops.dispatch import apply_best, collect, explain, use_logs
    from autotune.ops.kernel import build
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
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "ops",
    "rsqrt",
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
    "Task": "language.task",
    "Source": "codegen.source",
    "collect": "ops.dispatch",
    "sketch_rule": "schedule.sketch.derive",
    "template": "schedule.template",
    "workload": "language.workload",
    "apply_best": "ops.dispatch",
    "build": "ops.kernel",
    "constant": "ops.constant",
    "explain": "ops.dispatch",
    "load_model": "networks.network",
    "tune": "search.tune",
    "use_logs": "ops.dispatch",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("autotune.ops")
    if name not in __all__:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    home = _HOMES.get(name, "language.functions")
    value = globals()[name] = getattr(importlib.import_module(f"autotune.{home}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
