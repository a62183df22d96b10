"""The entry point. It works on PyTorch's functional graph of ATen operators, where nothing changes in place."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from autotune.networks.fusion import fuse
from autotune.networks.torch import OPTIONS
from autotune.networks.torch.layers import Layers
from autotune.networks.torch.reader import GraphReading
from autotune.networks.torch.rewrite import replace_products
from autotune.networks.torch.weights import Weights
from autotune.spec.errors import AutotuneError, AutotuneWarning, suggestion


def backend(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise AutotuneError(f"the autotune backend has no mode {mode!r}: capture the call in a torch.cuda.graph")
    for name in (options or {}).keys() - OPTIONS.keys():
        raise AutotuneError(f"unknown option {name!r}: {suggestion(str(name), OPTIONS)}")
    # A tensor made under inference_mode keeps no count of its changes, so it cannot be taken for a constant.
    untracked = {at for at, each in enumerate(example_inputs) if isinstance(each, torch.Tensor) and each.is_inference()}
    for_inference = partial(_compile, options=OPTIONS | dict(options or {}), untracked=untracked)
    compiler = aot_autograd(inference_compiler=for_inference, fw_compiler=_with_gradients, bw_compiler=_unchanged)
    return compiler(module, example_inputs)


def _unchanged(module: Any, _: Sequence[Any]) -> Callable[..., Any]:
    return make_boxed_func(module.forward)


def _with_gradients(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    warnings.warn(
        "this call needs gradients, so it runs on PyTorch's kernels: for ours, call under torch.no_grad()",
        AutotuneWarning,
        stacklevel=1,
    )
    return _unchanged(module, inputs)


def _compile(module: Any, inputs: Sequence[Any], options: dict[str, Any], untracked: set[int]) -> Callable[..., Any]:
    parameters = torch._guards.TracingContext.get().fw_metadata.static_input_indices
    weights = Weights(module.graph, set(parameters) - untracked)
    reading = GraphReading(module.graph, weights)
    fuse(reading.graph, options["residual_fusion"])
    layers = Layers(replace_products(module, reading), weights, options["target"])
    rest = _by_inductor(module, inputs) if options["inductor"] else module.forward
    return make_boxed_func(lambda *arguments: layers.around(rest, arguments))


def _by_inductor(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    try:
        return compile_fx(torch.fx.GraphModule(module, copy.deepcopy(module.graph)), list(inputs))  # it edits the graph
    except Exception as error:  # no C++ compiler, no Triton, or an operator that it cannot lower
        cause = str(error).strip().partition("\n")[0][:200]
        message = f"Inductor failed ({cause}), so what lies between the layers runs uncompiled"
        warnings.warn(message, AutotuneWarning, stacklevel=1)
        return module.forward
