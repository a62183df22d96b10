"""`output = epilogue(softmax over the keys of score(q . k), times v)`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from autotune.language.expr import Access, Axis, Call, Expr, Reduce, Tensor, accesses, call, substitute, total
from autotune.spec.dtypes import SIZES


@dataclass(frozen=True, eq=False)
class Attention:
    """The last index of q and k runs along `depth`, and that of v along `column`."""

    output: Tensor  # over the batch's axes, `query` and `column`, in any order
    result: Expr  # the node of its body that a core computes
    q: Access
    k: Access
    v: Access
    query: Axis
    key: Axis
    depth: Axis
    column: Axis
    dot: Expr  # stands for q . k
    score: Expr  # of `dot`, the axes and any reads
    # A query sees the keys from all the `begins` on, and below all the `ends`. Neither falls as the query rises.
    begins: tuple[Expr, ...] = ()
    ends: tuple[Expr, ...] = ()
    lengths: tuple[Expr, ...] = ()  # ends from data, the same for all queries; what lies beyond them may be NaN
    head: Axis | None = None  # a batch axis along which each `group` shares its keys, values and lengths
    group: int = 1
    has_softmax: bool = True  # else the scores themselves weigh the values

    @cached_property
    def batch_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.output.axes if axis is not self.query and axis is not self.column)

    @property
    def dtype(self) -> str:
        return self.q.tensor.dtype

    @property
    def size(self) -> int:
        return SIZES[self.dtype]

    @cached_property
    def scale(self) -> float | None:
        """If a softmax's score is just a positive multiple of the product."""
        factor = _factor(self.score, self.dot) if self.has_softmax else None
        return factor if factor is not None and 0 < factor < 1e6 else None

    @cached_property
    def score_instructions(self) -> int:
        nodes = [] if self.scale else list(self.score.walk(self.dot))
        return sum(3 if isinstance(node, Access) else isinstance(node, Call) and not node.is_index for node in nodes)

    @cached_property
    def memory_bytes(self) -> int:
        reads = (self.q, self.k, self.v, *accesses(self.score, self.dot))
        return self.output.nbytes + sum(each.nbytes for each in {read.tensor for read in reads})


def _factor(score: Expr, dot: Expr) -> float | None:
    if score is dot:
        return 1.0
    if not isinstance(score, Call) or score.op not in ("mul", "div"):
        return None
    for inner, other in (score.args, score.args[::-1])[: 1 + (score.op == "mul")]:
        number, factor = getattr(other, "value", None), _factor(inner, dot)
        if isinstance(number, int | float) and number and factor is not None:
            return factor * number if score.op == "mul" else factor / number
    return None


@dataclass(frozen=True)
class Parts:
    """What each split of the keys leaves. They have an axis for the splits in front."""

    sums: Tensor  # of weighted values
    peaks: Tensor  # only a softmax writes these two
    totals: Tensor  # of weights
    merged: Tensor  # the output, made of these


@lru_cache(maxsize=256)
def split_keys(problem: Attention, splits: int) -> Parts:
    output, rows = problem.output, (*problem.batch_axes, problem.query)

    def partial(word: str, *axes: Axis) -> Tensor:
        own = (Axis(splits), *axes)
        return Tensor(f"{output.name}_{word}", tuple(each.extent for each in own), "float32", own, problem.result)

    sums, peaks, totals = partial("sums", *rows, problem.column), partial("peaks", *rows), partial("totals", *rows)
    part, other = Axis(splits, "part"), Axis(splits, "part")
    share = call("exp", peaks[part, *rows] - Reduce(peaks[other, *rows], (other,), "maximum"))
    weight = call("maximum", total(share * totals[part, *rows], part), LEAST_TOTAL)
    own = sums[part, *rows, problem.column]
    result = total(share * own, part) / weight if problem.has_softmax else total(own, part)
    assert output.body is not None
    return Parts(sums, peaks, totals, replace(output, body=substitute(output.body, {problem.result: result})))


LEAST_TOTAL = 1e-30  # so that a query with no key gives zeros
LOG2_E = math.log2(math.e)
