"""The entry point. It works on PyTorch's functional graph of ATen operators, where arguments change only at the end."""

import copy
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from autotune.networks.fusion import fuse_products
from autotune.networks.torch import OPTIONS
from autotune.networks.torch.excerpts import Source
from autotune.networks.torch.folding import with_steps
from autotune.networks.torch.folds import add_folds
from autotune.networks.torch.layers import LAYER, Layers
from autotune.networks.torch.partition import partition, rest_of, retrace
from autotune.networks.torch.reader import BATCH_NORMS, GraphReading, aten
from autotune.networks.torch.regions import Region, called_directly, traced_as_operators
from autotune.networks.torch.rewrite import replace_products
from autotune.networks.torch.weights import FrozenWeights, constant_nodes, excerpt, thaw
from autotune.ops.torch_operator import CALL, parsed
from autotune.spec.errors import AutotuneError, AutotuneWarning, suggestion

_READ_WEIGHTS = (*BATCH_NORMS, with_steps)


def backend(
    module: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise AutotuneError(f"the autotune backend has no mode {mode!r}: capture the call in a torch.cuda.graph")
    for name in (options or {}).keys() - OPTIONS.keys():
        raise AutotuneError(f"unknown option {name!r}: {suggestion(str(name), OPTIONS)}")
    examples, options = list(example_inputs), OPTIONS | dict(options or {})
    compiler = aot_autograd(
        inference_compiler=partial(_compile, options=options, examples=examples),
        fw_compiler=partial(_with_gradients, may_fall_back=options["fallback"]),
        bw_compiler=_unchanged,
        keep_inference_input_mutations=True,
    )
    compiled = compiler(module, example_inputs)
    examples.clear()  # or the compiled graph would keep its first arguments alive
    return compiled


backend.reset = thaw  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def _unchanged(module: Any, _: Sequence[Any]) -> Callable[..., Any]:
    return make_boxed_func(module.forward)


def _with_gradients(module: Any, inputs: Sequence[Any], may_fall_back: bool) -> Callable[..., Any]:
    remedy = "for ours, call under torch.no_grad()"
    if not may_fall_back:
        raise AutotuneError(f"this call needs gradients, which only PyTorch's kernels give: {remedy}")
    message = f"this call needs gradients, so it runs on PyTorch's kernels: {remedy}"
    warnings.warn(message, AutotuneWarning, stacklevel=1)
    return _unchanged(module, inputs)


def _compile(module: Any, inputs: Sequence[Any], options: dict[str, Any], examples: list[Any]) -> Callable[..., Any]:
    graph, is_frozen = module.graph, options["freeze"]
    constants = constant_nodes(graph, _weight_positions(examples, is_frozen))
    reading = GraphReading(graph, constants)
    fuse_products(reading.graph, options["residual_fusion"])
    folds = add_folds(reading, is_frozen)
    folding = excerpt(graph, [tuple(fold.operands) for fold in folds]) if is_frozen else None
    replace_products(module, reading, folds, is_frozen)
    copied = _weights_left(graph, constants, examples) if is_frozen else []
    context, arguments = torch._guards.TracingContext.get(), graph.find_nodes(op="placeholder")
    retrace(graph, torch._guards.detect_fake_mode(inputs) or context.fake_mode)
    weights = {arguments[at] for at in context.fw_metadata.static_input_indices}
    source = Source(graph, folds, options, weights, {arguments[at] for at in copied})
    parts = partition(module, source, takes_all=not options["fallback"])
    if parts.left and not options["fallback"]:
        raise AutotuneError(_naming(parts.left))
    regions = [Region(each, options["fallback"]) for each in parts.regions.values()]
    passed: Sequence[int] = range(len(arguments))
    if parts.left and options["inductor"]:
        with traced_as_operators(regions) as call:
            rest = _by_inductor(rest_of(module, parts, call), inputs)
    else:
        direct = rest_of(module, parts, called_directly)
        passed, rest = _drop_unread_arguments(direct) if is_frozen else passed, direct.forward
    frozen = FrozenWeights(folding, copied, passed) if is_frozen else None
    run = partial(Layers(folds, frozen, options["target"], regions).around, rest)
    run._boxed_call = True  # type: ignore[attr-defined]  # it takes its arguments as one list
    return run


def _drop_unread_arguments(module: Any) -> list[int]:
    """Returns the positions of those that stay."""
    arguments = module.graph.find_nodes(op="placeholder")
    for node in (each for each in arguments if not each.users):
        module.graph.erase_node(node)
    module.recompile()
    return [at for at, node in enumerate(arguments) if node.users]


def _name_of(node: Any) -> str:
    if node.target is CALL:
        return f"ops.{parsed(node.args[1]).name}"
    return "a linear or convolution layer" if node.target is LAYER else str(node.target)


def _naming(left: Mapping[Any, str]) -> str:
    counts = Counter(
        f"{_name_of(node)} {case}".strip()
        for node, case in left.items()
        if node.target is not operator.getitem and node.target is not aten.copy_.default
    ) or {"aten.copy_.default to an argument that is not dense": len(left)}
    listed = "".join(f"\n  {name}" + f" ({count} times)" * (count > 1) for name, count in counts.items())
    return f'with options={{"fallback": False}}, these operators cannot be left to PyTorch, and we lack them:{listed}'


def _weight_positions(examples: Sequence[Any], is_frozen: bool) -> set[int]:
    metadata = torch._guards.TracingContext.get().fw_metadata
    if is_frozen:
        return {at for at in metadata.static_input_indices if not metadata.input_info[at].mutates_data}
    # Stored logs have the layers of tensors made under inference_mode as weight=variable, with their norms apart.
    variable = {at for at, each in enumerate(examples) if isinstance(each, torch.Tensor) and each.is_inference()}
    return set(metadata.static_input_indices) - variable


def _weights_left(graph: Any, constants: set[Any], examples: Sequence[Any]) -> list[int]:
    """Those that are read outside the layers. Other buffers stay live: they may be a cache that another graph fills."""
    return [
        at
        for at, (node, example) in enumerate(zip(graph.find_nodes(op="placeholder"), examples, strict=False))
        if node in constants
        and any(isinstance(example, torch.nn.Parameter) or each.target in _READ_WEIGHTS for each in node.users)
    ]


def _by_inductor(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    try:
        return compile_fx(torch.fx.GraphModule(module, copy.deepcopy(module.graph)), list(inputs))  # it edits the graph
    except Exception as error:  # no C++ compiler, no Triton, or an operator that it cannot lower
        cause = str(error).strip().partition("\n")[0][:200]
        message = f"Inductor failed ({cause}), so what lies between the layers runs uncompiled"
        warnings.warn(message, AutotuneWarning, stacklevel=1)
        return module.forward
