"""A contraction: `outputs = epilogue(sum over k of a * b)`, with its axes sorted by which operands use them."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from autotune.codegen.tiles.operand import Operand
from autotune.codegen.tiles.scheduler import Extents
from autotune.language.expr import (
    Access,
    Axis,
    Call,
    Expr,
    Reduce,
    Tensor,
    accesses,
    reductions,
    substitute,
    total,
    volume,
)
from autotune.spec.integers import ceil_div

_SLOW_CALLS = {"exp": 5, "div": 7, "tanh": 16, "erf": 20, "normal_cdf": 20, "reciprocal": 3}


@dataclass(frozen=True, eq=False)
class Contraction:
    outputs: tuple[Tensor, ...]  # over the same axes, in any order
    sum: Reduce  # the node of their bodies that a core computes
    a: Operand
    b: Operand
    packed: tuple[tuple[Tensor, int | None], ...] = ()  # to compute first, each with the axis it is transposed from
    places: tuple[tuple[Axis, Expr], ...] = ()  # the outputs' axes that the product lacks, in terms of its own
    is_swapped: bool = False  # the outputs' innermost axes are a's
    pair: tuple[Reduce, ...] = ()  # if any, the nodes in place of `sum`: its even columns, and its odd ones
    row_sums: tuple[Reduce, ...] = ()  # further nodes, over k and a row of a
    row_outputs: tuple[Tensor, ...] = ()  # a few numbers for each row, which follow from those
    targets: tuple[tuple[Access, ...], ...] = ()  # if any: for each output, the places that get it in its stead
    addend: "Contraction | None" = None  # of the same rows and columns. `sum` then stands for both sums together

    @staticmethod
    @lru_cache(maxsize=256)
    def of(output: Tensor) -> "Contraction":
        [node] = reductions(output.body)
        assert isinstance(node.body, Call) and node.body.op == "mul"
        a, b = node.body.args
        assert isinstance(a, Access) and isinstance(b, Access)
        rows = tuple(axis for axis in output.axes if axis not in b.free_axes)
        columns = tuple(axis for axis in output.axes if axis not in a.free_axes and axis not in rows)
        batch = tuple(axis for axis in output.axes if axis not in rows + columns)
        return Contraction((output,), node, Operand(a, batch, rows, node.axes), Operand(b, batch, columns, node.axes))

    @property
    def output(self) -> Tensor:
        """The one that a core may stage on its way out."""
        return self.outputs[0]

    @property
    def terms(self) -> "tuple[Contraction, ...]":
        return (self, self.addend) if self.addend else (self,)

    @property
    def name(self) -> str:
        """For its operands' copies. Several products may each write some places of one output."""
        return self.packed[0][0].name if self.places else self.output.name

    @cached_property
    def swapped(self) -> "Contraction":
        return replace(self, a=self.b, b=self.a, is_swapped=True)

    @cached_property
    def batch(self) -> int:
        return volume(self.a.batch_axes)

    @property
    def m(self) -> int:
        return self.a.extent

    @property
    def n(self) -> int:
        return self.b.extent

    @property
    def k(self) -> int:
        return self.a.k

    @cached_property
    def extents(self) -> Extents:
        return Extents(self.batch, self.m, self.n)

    @property
    def fold(self) -> int:
        """The product's columns for each of the outputs'."""
        return len(self.pair) or 1

    @property
    def row_sum_instructions(self) -> int:
        """For an element of a: its conversion, and each sum."""
        return len(self.row_sums) + bool(self.row_sums)

    @property
    def column_axes(self) -> tuple[Axis, ...]:
        """The outputs'."""
        return self.b.axes[:-1] if self.pair else self.b.axes

    @property
    def accumulator(self) -> str:
        return self.sum.dtype.accumulator

    @cached_property
    def channels(self) -> int:
        """The innermost run of k."""
        return self.a.k_axes[-1].extent

    @cached_property
    def taps(self) -> int:
        """How many such runs k has."""
        return self.k // self.channels

    @cached_property
    def _epilogue(self) -> list[Expr]:
        sums = (self.sum, *self.pair, *self.row_sums)
        return list(dict.fromkeys(node for each in self.outputs if each.body for node in each.body.walk(*sums)))

    @cached_property
    def epilogue_reads(self) -> list[Access]:
        return [node for node in self._epilogue if isinstance(node, Access) and node.tensor.table is None]

    @cached_property
    def uniform_terms(self) -> list[Expr]:
        """Those of the epilogue that read memory, and are the same for every element."""
        return [node for node in self._epilogue if not node.free_axes and accesses(node)]

    @cached_property
    def column_terms(self) -> tuple[Expr, ...]:
        """The largest parts of the epilogue that read memory, differ only from column to column, and fit a word."""
        rows = set(self.a.axes)

        def is_term(node: Expr) -> bool:
            is_word = node.dtype.accumulator in ("float32", "int32") and node.dtype != "bool"
            return bool(is_word and node.free_axes and rows.isdisjoint(node.free_axes) and not reductions(node))

        reads = set(self.epilogue_reads)
        terms = [node for node in self._epilogue if is_term(node) and reads.intersection(accesses(node))]
        ends = (self.sum, *self.pair, *self.row_sums, *terms)
        outside = {node for each in self.outputs if each.body for node in each.body.walk(*ends)}
        reached = {child for node in outside.difference(ends) for child in node.children}
        return tuple(term for term in terms if term in reached)

    @cached_property
    def epilogue_instructions(self) -> int:
        """For one element, in the time that they keep a GPU busy."""
        calls = (n for n in self._epilogue if isinstance(n, Call) and not n.is_index and n not in self.uniform_terms)
        by_row = set(self.a.axes if self.row_sums else ())  # what follows from a row's sums serves all its elements
        own = sum(_SLOW_CALLS.get(n.op, 1) for n in calls if not (by_row and by_row.issuperset(n.free_axes)))
        return own + self.is_swapped  # whose elements are stored one by one

    @cached_property
    def memory_bytes(self) -> int:
        sides = (side for term in self.terms for side in (term.a, term.b))
        operands = (min(side.tensor.nbytes, self.batch * side.extent * side.k * side.size) for side in sides)
        return sum(operands) + sum(each.nbytes for each in (*self.outputs, *(r.tensor for r in self.epilogue_reads)))

    @cached_property
    def traits(self) -> dict[str, int]:
        sizes = {"batch": self.batch, "m": self.m, "n": self.n, "k": self.k, "taps": self.taps}
        return sizes | {"swapped": self.is_swapped, "element_bytes": self.a.size, "row_sums": len(self.row_sums)}

    def boxes(self, nbytes: int) -> int:
        """Of so many bytes, that cover k. None spans two taps."""
        return sum(ceil_div(term.channels * term.b.size, nbytes) * term.taps for term in self.terms)

    def useful(self, tiles: float, tile_m: int, tile_n: int, k: int) -> float:
        return (
            self.batch * self.m * self.n * sum(term.sum.length for term in self.terms) / (tiles * tile_m * tile_n * k)
        )


def with_sum(problem: Contraction, value: Expr, *needed: Tensor) -> Contraction:
    """`value` takes the place of the sum, which it holds. Earlier stages compute what is `needed`."""
    outputs = tuple(
        replace(each, body=substitute(each.body, {problem.sum: value})) for each in problem.outputs if each.body
    )
    return replace(problem, outputs=outputs, packed=(*problem.packed, *((each, None) for each in needed)))


@lru_cache(maxsize=1024)
def split_k(problem: Contraction, splits: int) -> tuple[Contraction, list[Tensor]]:
    """The problem that writes `splits` partial sums, and the outputs that add them in order and apply the epilogue."""
    first, part = problem.output, Axis(splits, "part")
    axes = (Axis(splits), *first.axes, *problem.b.axes[len(problem.column_axes) :])
    partial = Tensor(
        f"{first.name}_partial", tuple(axis.extent for axis in axes), problem.accumulator, axes, problem.sum
    )

    def adding(output: Tensor) -> Tensor:
        assert output.body is not None
        at = [axis if axis in output.axes else 0 for axis in first.axes]  # they differ only in axes of one element
        halves: dict[Expr, tuple[int, ...]]
        halves = {node: (half,) for half, node in enumerate(problem.pair)} or {problem.sum: ()}
        sums = {node: total(partial[part, *at, *half], part) for node, half in halves.items()}
        return replace(output, body=substitute(output.body, sums))

    return replace(problem, outputs=(partial,), pair=()), list(map(adding, problem.outputs))
