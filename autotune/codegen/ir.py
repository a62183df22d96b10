"""The kernel IR: typed values and statements. Integers and conditions are in `index`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal as OneOf
from typing import NamedTuple, TypeAlias

from autotune.spec.dtypes import DTYPES, SIZES
from autotune.spec.index import ALWAYS, NEVER, Guard, Index, IndexLike, as_index


class Type(NamedTuple):
    dtype: str
    lanes: int = 1

    @property
    def nbytes(self) -> int:
        return SIZES[self.dtype] * self.lanes


FLOAT = Type("float32")


@dataclass(frozen=True, eq=False)
class Memory:
    """An array. Only a private one has vectors as its elements. A `value` is one element, as a parameter."""

    name: str
    element: Type
    size: int
    space: OneOf["global", "shared", "private", "table", "tensor_map", "value"]
    byte_offset: int = 0  # within the block's shared memory
    entries: tuple[float, ...] = ()  # of a table

    def __getitem__(self, index: IndexLike) -> Load:
        return Load(self, as_index(index), self.element)

    def vector(self, index: Index, lanes: int) -> Load:
        return Load(self, index, Type(self.element.dtype, lanes))

    def pointer(self, index: IndexLike = 0) -> Pointer:
        return Pointer(self, as_index(index))


class Pointer(NamedTuple):
    memory: Memory
    offset: Index


class Intrinsic(NamedTuple):
    """A leaf function, with the source that defines it in each dialect that has it."""

    name: str
    cuda: str = ""
    opencl: str = ""

    def __call__(self, *args: Argument, returns: Type = FLOAT) -> Invoke:
        return Invoke(self, args, returns)


@dataclass(frozen=True)
class Literal:
    value: float  # in every lane
    type: Type = FLOAT


@dataclass(frozen=True)
class Name:
    name: str
    type: Type


@dataclass(frozen=True)
class Load:
    memory: Memory
    index: Index
    type: Type


@dataclass(frozen=True)
class Apply:
    """Arithmetic lane by lane, "cast", "bits" of a float32, or "join", which makes a vector of scalars.

    A comparison gives 1 or 0 in the type of its arguments. Whole numbers wrap around.
    """

    op: str
    args: tuple[Value, ...]
    type: Type


@dataclass(frozen=True)
class Lane:
    vector: Value
    lane: int
    type: Type


@dataclass(frozen=True)
class Guarded:
    """`value` where the guard holds. Elsewhere `otherwise`, and `value` is not evaluated."""

    guard: Guard
    value: Value
    type: Type
    otherwise: float = 0


@dataclass(frozen=True)
class Count:
    """An index as a number."""

    index: Index
    type: Type = FLOAT


@dataclass(frozen=True)
class Invoke:
    function: Intrinsic
    args: tuple[Argument, ...]
    type: Type


Value: TypeAlias = Literal | Name | Load | Apply | Lane | Guarded | Count | Invoke
Argument: TypeAlias = Value | Index | int | Guard | Pointer


@dataclass
class Let:
    name: str
    value: Value | Index


@dataclass
class Declare:
    memory: Memory


@dataclass
class Assign:
    target: Name | Load
    value: Value


@dataclass
class For:
    name: str
    end: Index
    unroll: int  # 0 leaves it to the compiler
    first: Index
    step: int
    body: list[Statement] = field(default_factory=list)


@dataclass
class If:
    guard: Guard
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass
class Comment:
    text: str


@dataclass
class Barrier:
    pass


Statement: TypeAlias = Let | Declare | Assign | For | If | Comment | Barrier | Invoke


@dataclass
class Function:
    """A kernel. Its body may use the variables `block` and `thread`."""

    name: str
    blocks: int
    threads: int
    resident_blocks: int = 0  # asks the compiler to leave registers for this many
    parameters: list[Memory] = field(default_factory=list)
    written: set[Memory] = field(default_factory=set)
    shared: list[Memory] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)


def lane(vector: Value, position: int) -> Value:
    if vector.type.lanes == 1:
        return vector
    if isinstance(vector, Literal):
        return Literal(vector.value, Type(vector.type.dtype))
    if isinstance(vector, Apply) and vector.op == "join":
        return vector.args[position]
    return Lane(vector, position, Type(vector.type.dtype))


def join(scalars: list[Value]) -> Value:
    return scalars[0] if len(scalars) == 1 else Apply("join", tuple(scalars), Type(scalars[0].type.dtype, len(scalars)))


def lanes(vector: Value, first: int, count: int) -> Value:
    return vector if count == vector.type.lanes else join([lane(vector, first + step) for step in range(count)])


def splat(value: Value, count: int) -> Value:
    if isinstance(value, Literal):
        return Literal(value.value, Type(value.type.dtype, count))
    return value if value.type.lanes == count else join([value] * count)


def apply(op: str, *args: Value) -> Value:
    count = max(arg.type.lanes for arg in args)
    return Apply(op, tuple(splat(arg, count) for arg in args), Type(args[0].type.dtype, count))


def cast(value: Value, dtype: str) -> Value:
    if value.type.dtype == dtype:
        return value
    if isinstance(value, Literal) and value.value == 0:
        return Literal(0, Type(dtype, value.type.lanes))
    # A narrow type is converted only from and to its accumulator.
    source, target = DTYPES[value.type.dtype], DTYPES[dtype]
    if source.accumulator not in (source, target):
        return cast(cast(value, source.accumulator), dtype)
    if target.accumulator not in (source, target):
        value = cast(value, target.accumulator)
    return Apply("cast", (value,), Type(dtype, value.type.lanes))


def guarded(guard: Guard, value: Value, otherwise: float = 0) -> Value:
    if guard == NEVER:
        return Literal(otherwise, value.type)
    return value if guard == ALWAYS else Guarded(guard, value, value.type, otherwise)
