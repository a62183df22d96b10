"""Any tensors of the definition language, spelled in the workload. Networks use it for what has no operator.

`tensor` is a list of words in postfix order. An embedding lookup of 8 ids in 100 rows of 16 is
`8/axis/16/axis/100/16/float32:2/8/int64:1/i0/x1/i1/x0`.

| word | takes | does |
|---|---|---|
| `3`, `0.5`, `s0` | | gives a number, or one of the `sizes` |
| `size.add` | two whole numbers | likewise `mul`, `div`, `mod`, `min` and `less`, worked out on the host |
| `axis` | an extent | declares the next of `i0`, `i1`, ... The first `rank` are the output's |
| `int64:2` | that many extents | declares the next of the inputs `x0`, `x1`, ... |
| `i0`, `x0` | for an input, its indices | gives the axis, or the element |
| `where` | its arguments | any operation of the language |
| `add:i2:i3` | a value | reduces over those axes, by `add`, `maximum`, `minimum`, `argmax` or `argmin` |
| `keep`, `t0` | | names the last value `t0`, `t1`, ..., and gives it again |
| `next:2:int64` | | starts a further output, of that rank and type, with inputs and names of its own |
"""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from autotune.language.definition import Definition, tolerance_of
from autotune.language.draws import weight_scales, whole_ranges
from autotune.language.elementwise import ops_of
from autotune.language.expr import POSITIONS, Access, Axis, Call, Const, Expr, Reduce, Tensor, as_expr, call
from autotune.language.reference import FUNCTIONS, Array
from autotune.operators import keys
from autotune.operators.keys import Key, Operator, Values, parse_real
from autotune.spec.dtypes import ELEMENT_TYPES
from autotune.spec.index import Index, as_index
from autotune.spec.sizes import at_most, highest, of, smaller, variables, varies

_ON_SIZES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": smaller,
    "less": lambda left, right: at_most(left + 1, right),
}
_BINARY = ("add", "sub", "mul", "div", "floordiv", "mod", "maximum", "minimum", "pow", "fmod")
_ARITY = {
    **dict.fromkeys((*FUNCTIONS, *(f"as_{dtype}" for dtype in ELEMENT_TYPES)), 1),
    **dict.fromkeys((*_BINARY, "less", "less_equal", "equal", "and", "or"), 2),
    "where": 3,
}
_REDUCTIONS = ("add", "maximum", "minimum", *POSITIONS)
_NEXT = re.compile(f"/next:([1-9]):({'|'.join(ELEMENT_TYPES)})/")
_PARTIAL = {"log", "log1p", "sqrt", "rsqrt", "div", "pow", "fmod"}


def keys_of(inputs: Sequence[Tensor], output: Tensor) -> dict[str, Any]:
    """Of the workload that computes `output`. Its `sizes` are the variables in it, under their own names."""
    assert output.body is not None
    nodes, sizes, kept = list(output.body.walk()), dict[str, int](), dict[Expr, int]()
    axes = list(dict.fromkeys([*output.axes, *(axis for n in nodes if isinstance(n, Reduce) for axis in n.axes)]))
    uses = Counter(child for node in nodes for child in node.children)

    def size(index: Index) -> Iterator[str]:
        for position, (atom, factor) in enumerate(index.terms.items()):
            if not atom.args:
                sizes.setdefault(atom.name, variables(of(Index({atom: 1})))[atom.name])
                yield f"s{list(sizes).index(atom.name)}"
                yield from (str(atom.unit), "size.div") * (atom.unit > 1)
            for count, arg in enumerate(atom.args):
                yield from (*size(arg), *[f"size.{atom.op}"] * (count > 0))
            yield from (str(factor), "size.mul") * (factor != 1) + ("size.add",) * (position > 0)
        if index.constant or not index.terms:
            yield from (str(index.constant), *["size.add"] * bool(index.terms))

    def words(node: Expr) -> Iterator[str]:
        if isinstance(node, Const):
            yield from size(as_index(node.value)) if node.is_index else [repr(float(node.value))]  # type: ignore[arg-type]
        elif isinstance(node, Axis):
            yield f"i{axes.index(node)}"
        elif node in kept:
            yield f"t{kept[node]}"
        else:
            yield from (word for child in node.children for word in words(child))
            if isinstance(node, Access):
                yield f"x{inputs.index(node.tensor)}"
            else:
                assert isinstance(node, Call | Reduce)
                yield ":".join([node.op, *(f"i{axes.index(axis)}" for axis in getattr(node, "axes", ()))])
            if uses[node] > 1:
                kept[node] = len(kept)
                yield "keep"

    text = [word for axis in axes for word in (*size(as_index(axis.extent)), "axis")]
    for each in inputs:
        text += [*(word for extent in each.shape for word in size(as_index(extent))), f"{each.dtype}:{len(each.shape)}"]
    text += words(output.body)
    own = {"sizes": tuple(sizes.values()) or None}
    return {"rank": len(output.axes), "tensor": "/".join(text), **own, "dtype": output.dtype}


def followed_by(first: Values, second: Values) -> Values:
    """The keys of the workload that computes the tensors of two, of fixed sizes."""
    return first | {"tensor": f"{first['tensor']}/next:{second['rank']}:{second['dtype']}/{second['tensor']}"}


class _Reader:
    def __init__(self, sizes: Sequence[int], earlier_inputs: int) -> None:
        self._earlier_inputs = earlier_inputs
        self.stack: list[Any] = []
        self.named: dict[str, list[Any]] = {"s": list(sizes), "i": [], "x": [], "t": []}

    def _take(self, count: int, whole: bool = False) -> list[Any]:
        if count > len(self.stack):
            raise ValueError("it comes before its arguments")
        taken, self.stack[len(self.stack) - count :] = self.stack[len(self.stack) - count :], []
        if whole and not all(isinstance(each, int) or varies(each) for each in taken):
            raise ValueError("it needs whole numbers")
        return taken if whole else list(map(as_expr, taken))

    def _extents(self, count: int) -> tuple[int, ...]:
        extents = tuple(self._take(count, whole=True))
        if not extents or min(map(highest, extents)) < 1:
            raise ValueError("it needs extents of at least one")
        return extents

    def _find(self, name: str) -> Any:
        if not re.fullmatch("[sixt][0-9]{1,4}", name) or int(name[1:]) >= len(self.named[name[0]]):
            raise ValueError(f"{name[:40]} is not declared")
        return self.named[name[0]][int(name[1:])]

    def read(self, word: str) -> None:
        head, *rest = word.split(":")
        if word == "axis":
            self.named["i"].append(Axis(self._extents(1)[0], f"i{len(self.named['i'])}"))
        elif word == "keep":
            self.named["t"] += self._take(1)
            self.stack.append(self.named["t"][-1])
        elif head in ELEMENT_TYPES and len(rest) == 1:
            name = f"x{self._earlier_inputs + len(self.named['x'])}"
            self.named["x"].append(Tensor(name, self._extents(int(rest[0])), head))
        else:
            self.stack.append(self._value(head, rest))

    def _value(self, head: str, rest: list[str]) -> Any:
        if rest:
            if head not in _REDUCTIONS or any(name[:1] != "i" for name in rest):
                raise ValueError("it is no reduction over axes")
            return Reduce(*self._take(1), tuple(map(self._find, rest)), head)  # type: ignore[call-arg]
        if head in _ARITY:
            node = call(head, *self._take(_ARITY[head]))
            if head in ("floordiv", "mod") and node.dtype.is_float:
                raise ValueError("it needs whole numbers")
            return node
        if head.removeprefix("size.") in _ON_SIZES:
            return _ON_SIZES[head.removeprefix("size.")](*self._take(2, whole=True))
        if re.fullmatch("[sixt][0-9]+", head):
            found = self._find(head)
            return found[tuple(self._take(len(found.shape)))] if isinstance(found, Tensor) else found
        return int(head) if re.fullmatch("-?[0-9]+", head) else float("nan") if head == "nan" else parse_real(head)


@lru_cache(maxsize=256)
def _parsed(text: str, rank: int, sizes: tuple[int, ...], dtype: str) -> Definition:
    inputs, outputs = list[Tensor](), list[Tensor]()
    parts = [str(rank), dtype, *_NEXT.split(text)]
    for own_rank, own_dtype, part in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        reader = _Reader(sizes, len(inputs))
        outputs.append(_output(reader, part, f"out{len(outputs) or ''}", int(own_rank), own_dtype))
        inputs += reader.named["x"]
    # Whole numbers and float8 stay exact. With no tolerance, the check would know neither types nor ties.
    tolerance = max(map(tolerance_of, ["float32", *(each.dtype for each in outputs)]))
    return Definition(tuple(inputs), tuple(outputs), own_tolerance=tolerance, minds_ties=True)


def _output(reader: _Reader, text: str, name: str, rank: int, dtype: str) -> Tensor:
    for word in text.split("/"):
        try:
            reader.read(word)
        except (ValueError, ZeroDivisionError) as error:
            raise ValueError(f"bad word {word[:40]!r}: {error}") from None
    axes = tuple(reader.named["i"][:rank])
    if len(reader.stack) != 1 or len(axes) < rank or not set(as_expr(*reader.stack).free_axes) <= set(axes):
        raise ValueError(f"tensor must leave one value, of the first {rank} axes")
    return Tensor(name, tuple(axis.extent for axis in axes), dtype, axes, as_expr(*reader.stack))


def _parse(values: Values) -> Definition:
    return _parsed(values["tensor"], values["rank"], values["sizes"] or (), values["dtype"])


def _normalize(values: Values) -> None:
    _parse(values)


def _define(values: Values) -> Definition:
    plain = _parse(values)
    inputs, outputs = plain.inputs, plain.outputs
    if variables(*values["sizes"] or ()):  # its checks run at fixed sizes
        return plain
    plain = replace(plain, scales=weight_scales(outputs), ranges=whole_ranges(inputs, outputs))

    def in_domain(rng: np.random.Generator) -> list[Array]:
        drawn = plain.random_inputs(int(rng.integers(1 << 30)))
        return [drawn[t.name] if t.name in plain.ranges else rng.uniform(0.3, 0.9, t.shape) for t in inputs]

    is_partial = any(_PARTIAL & ops_of(each.body) for each in outputs if each.body is not None)
    return replace(plain, make_inputs=in_domain) if is_partial else plain


_KEYS = {
    "rank": keys.integer(),
    "tensor": Key(str),
    "sizes": keys.numbers(0, None),
    "dtype": keys.one_of(ELEMENT_TYPES, "float32"),
}
COMPUTE = Operator("net.compute", _KEYS, _normalize, _define, varying=("sizes",))
