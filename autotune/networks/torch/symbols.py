"""PyTorch's symbolic lengths as sizes, and the ranges that their symbols take."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch

from autotune.networks.lengths import least, most, settled
from autotune.spec.integers import ceil_div
from autotune.spec.sizes import Sizes, between

_ROOMS = (4096, 1024, 256, 64)  # for a symbol with no bound: the first with which indices fit 32 bits
_LARGEST = 1 << 24  # a higher bound comes from a guard on the type of an index, and says nothing of the data
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, power: math.prod([base] * power),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_div,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": least,
    "Max": most,
}


class Unsupported(Exception):
    """Its text, if any, says in which case we lack the operator."""


def require(condition: object, case: str) -> None:
    if not condition:
        raise Unsupported(case)


def size_of(length: Any, sizes: Sizes) -> int:
    return length if isinstance(length, int) else settled(_evaluated(length.node.expr, sizes))


def _evaluated(expr: Any, sizes: Sizes) -> int:
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol:
        require(expr.name in sizes, "on sizes that depend on data")
        return sizes[expr.name]
    function = _FUNCTIONS.get(type(expr).__name__)
    require(function and not (expr.is_Pow and expr.exp.is_negative), f"on the size {expr}")
    return reduce(_FUNCTIONS[type(expr).__name__], (_evaluated(each, sizes) for each in expr.args))


def tensors_in(node: Any) -> Iterator[Any]:
    traced = node.meta.get("val")
    return (each for each in (traced if isinstance(traced, tuple | list) else [traced]) if torch.is_tensor(each))


class Symbols:
    """Those of a graph's arguments. `nodes` has the argument that gives each."""

    def __init__(self, graph: Any) -> None:
        self.nodes: dict[str, Any] = {}
        self.first: dict[str, int] = {}
        self._bounds: dict[str, tuple[int, int | None]] = {}
        for node in graph.find_nodes(op="placeholder"):
            own = node.meta["val"].node if isinstance(node.meta.get("val"), torch.SymInt) else None
            if own and own.expr.is_Symbol and own.hint is not None and own.hint >= 0:
                known, name = own.shape_env.bound_sympy(own.expr), own.expr.name
                self.nodes[name], self.first[name] = node, int(own.hint)
                self._bounds[name] = int(max(known.lower, 0)), int(known.upper) if known.upper <= _LARGEST else None
        shapes = (each.shape for node in graph.nodes for each in tensors_in(node) if not each.is_nested)
        exprs = {tuple(n.node.expr if isinstance(n, torch.SymInt) else n for n in shape) for shape in shapes}
        self._counts = [each for each in set(map(math.prod, exprs)) if self._is_known(each)]
        self._lengths = [each for each in {n for shape in exprs for n in shape} if self._is_known(each)]

    def _is_known(self, expr: Any) -> bool:
        return not isinstance(expr, int) and all(each.name in self.nodes for each in expr.free_symbols)

    def ranges(self, sizes: Sizes) -> dict[str, int]:
        """A variable for each, with room around those values."""
        for room in _ROOMS:
            highs = {name: high or _beyond(room, sizes[name]) for name, (_, high) in self._bounds.items()}
            if max(_at(self._counts, highs), default=0) < 1 << 31:
                break
        return {name: between(name, self._lowest(name, sizes), high) for name, high in highs.items()}

    def _lowest(self, name: str, sizes: Sizes) -> int:
        """An image must hold its window."""
        tried = range(self._bounds[name][0], sizes[name])
        return next((low for low in tried if min(_at(self._lengths, {**sizes, name: low}), default=1) > 0), sizes[name])


def _at(exprs: Sequence[Any], sizes: Sizes) -> Iterator[int]:
    return (int(each.xreplace({symbol: sizes[symbol.name] for symbol in each.free_symbols})) for each in exprs)


def _beyond(room: int, size: int) -> int:
    return room if room >= 2 * size else _beyond(room * 4, size)
