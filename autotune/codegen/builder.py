"""Builds a kernel's IR statement by statement, and turns it into a launch."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from autotune.codegen import ir
from autotune.codegen.ir import Memory, Type, Value
from autotune.codegen.targets import ptx
from autotune.codegen.targets.cuda import CudaPrinter
from autotune.codegen.targets.opencl import OpenCLPrinter
from autotune.language.expr import Tensor
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.index import ALWAYS, Guard, Index, IndexLike, as_index, below, variable
from autotune.spec.integers import power_of_two_in, round_up
from autotune.spec.program import ALIGNMENT, Launch, TensorMap
from autotune.spec.sizes import highest, of, varies


class Builder:
    def __init__(self, name: str, device: DeviceInfo, blocks: int, threads: int, overlap: str | None) -> None:
        self.device = device
        self.function = ir.Function(name, blocks, threads)
        self.block = variable("block", 0, highest(blocks) - 1, blocks)
        self.thread = variable("thread", 0, threads - 1)
        self.tensors: dict[str, Tensor] = {}
        self.shared_bytes = 0
        self.cluster = 1
        self.preloads = False  # whether it reads its constants' tensor maps before `await_inputs`
        self._overlap = overlap
        self._body = self.function.body
        self._names = Counter(("block", "thread"))
        self._arguments: dict[str | TensorMap, Memory] = {}

    def emit(self, statement: ir.Statement) -> None:
        self._body.append(statement)

    def comment(self, text: str) -> None:
        self.emit(ir.Comment(text))

    def barrier(self) -> None:
        self.emit(ir.Barrier())

    def assign(self, target: ir.Name | ir.Load, value: Value) -> None:
        if isinstance(target, ir.Load):
            self.function.written.add(target.memory)
        self.emit(ir.Assign(target, ir.splat(value, target.type.lanes)))

    def _fresh(self, name: str) -> str:
        while self._names[name]:
            self._names[name] += 1
            name = f"{name}_{self._names[name]}"
        self._names[name] = 1
        return name

    def variable(self, name: str, value: Value) -> ir.Name:
        result = ir.Name(self._fresh(name), value.type)
        self.emit(ir.Let(result.name, value))
        return result

    def let(self, name: str, value: Value) -> Value:
        return value if isinstance(value, ir.Name | ir.Literal) else self.variable(name, value)

    def index(self, name: str, value: Index, below: Index | int | None = None) -> Index:
        """Names an integer. `below` is a bound that a guard around this statement has established."""
        high = value.high if below is None else min(value.high, as_index(below).high - 1)
        if value.low >= high:
            return as_index(value.low)
        end = as_index(below) if below is not None and as_index(below).has_size else value.ceiling() + 1
        atom = value.sole_atom
        if value.is_size or (high == value.high and atom and atom.op == "var" and end == value.ceiling() + 1):
            return value
        unit = value.divisor  # stays outside the name, where alignment proofs can see it
        name = self._fresh(name)
        self.emit(ir.Let(name, value // unit))
        return variable(name, value.low // unit, high // unit, (end - 1) // unit + 1) * unit

    def index_from(self, name: str, value: Value, count: int) -> Index:
        return variable(self.variable(name, value).name, 0, count - 1)

    def counter(self, name: str) -> "RunningCount":
        return RunningCount(self, self.variable(name, ir.Literal(0, ir.Type("int32"))))

    @contextmanager
    def _inside(self, body: list[ir.Statement]) -> Iterator[None]:
        outer, self._body = self._body, body
        yield
        self._body = outer

    @contextmanager
    def loop(self, name: str, count: IndexLike, unroll: int = 0) -> Iterator[Index]:
        count = as_index(count)
        if count.low == count.high == 1:
            yield as_index(0)
            return
        statement = ir.For(self._fresh(name), count, min(unroll, count.high), as_index(0), 1)
        self.emit(statement)
        with self._inside(statement.body):
            yield variable(statement.name, 0, count.high - 1, count)

    def in_turns(self, name: str, count: int) -> Iterator[Index]:
        """Deals `count` items to the block's threads. PoCL miscompiles this as a loop whose counter they all share."""
        if count <= self.function.threads:
            with self.when(below(self.thread, count)):
                yield self.index(name, self.thread, count)
            return
        statement = ir.For(self._fresh(name), as_index(count), 1, self.thread, self.function.threads)
        self.emit(statement)
        with self._inside(statement.body):
            yield variable(statement.name, 0, count - 1)

    def unrolled(self, name: str, count: int) -> Iterator[Index]:
        """For a `for` statement whose body is emitted once, inside a fully unrolled loop."""
        assert not varies(count)
        with self.loop(name, count, unroll=count) as counter:
            yield counter

    @contextmanager
    def when(self, guard: Guard) -> Iterator[None]:
        if guard == ALWAYS:
            yield
            return
        statement = ir.If(guard)
        self.emit(statement)
        with self._inside(statement.body):
            yield

    @contextmanager
    def unless(self, guard: Guard) -> Iterator[None]:
        self.emit(ir.If(guard))
        with self.otherwise():
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        statement = self._body[-1]
        assert isinstance(statement, ir.If)
        with self._inside(statement.otherwise):
            yield

    def memory(self, tensor: Tensor) -> Memory:
        if tensor.table:
            return Memory(
                f"{tensor.name}table", ir.FLOAT, tensor.size, "table", entries=tuple(map(float, tensor.table))
            )
        memory = Memory(tensor.name, Type(tensor.dtype), tensor.size, "value" if tensor.by_value else "global")
        return self._parameter(tensor, tensor.name, memory)

    def tensor_map(self, tensor: Tensor, recipe: TensorMap) -> Memory:
        return self._parameter(tensor, recipe, Memory(f"{tensor.name}_map", Type(tensor.dtype), 1, "tensor_map"))

    def _parameter(self, tensor: Tensor, argument: str | TensorMap, memory: Memory) -> Memory:
        if argument not in self._arguments:
            memory = replace(memory, name=self._fresh(memory.name))
            self.tensors[tensor.name] = tensor
            self._arguments[argument] = memory
            self.function.parameters.append(memory)
        return self._arguments[argument]

    def registers(self, name: str, element: Type, size: int, zeroed: bool = False) -> Memory:
        memory = Memory(self._fresh(name), element, size, "private")
        self.emit(ir.Declare(memory))
        if zeroed:
            for position in self.unrolled("i", size):
                self.assign(memory[position], ir.Literal(0, element))
        return memory

    def shared(self, name: str, dtype: str, size: int, byte_offset: int | None = None) -> Memory:
        """An array after those so far or, on CUDA, at `byte_offset`, where it may reuse their space."""
        offset = round_up(self.shared_bytes, ALIGNMENT) if byte_offset is None else byte_offset
        memory = Memory(self._fresh(name), Type(dtype), size, "shared", offset)
        self.shared_bytes = max(self.shared_bytes, offset + size * SIZES[dtype])
        if size:
            self.function.shared.append(memory)
        return memory

    def widest_access(self, memory: Memory, offset: Index, lanes: int) -> int:
        """How many of `lanes` elements one instruction may move. Only a CPU tolerates misalignment."""
        if memory.space == "table":
            return 1
        if self.device.is_cpu:
            return lanes
        return power_of_two_in(math.gcd(offset.divisor, lanes), ALIGNMENT // memory.element.nbytes)

    def load(self, memory: Memory, offset: Index, lanes: int, dtype: str, guard: Guard = ALWAYS) -> Value:
        width = self.widest_access(memory, offset, lanes)
        pieces = [
            self.let(f"{memory.name}_in", ir.cast(ir.guarded(guard, memory.vector(offset + first, width)), dtype))
            for first in range(0, lanes, width)
        ]
        return pieces[0] if width == lanes else ir.join([ir.lane(piece, i) for piece in pieces for i in range(width)])

    def store(self, memory: Memory, offset: Index, value: Value) -> None:
        width = self.widest_access(memory, offset, value.type.lanes)
        if width < value.type.lanes and not isinstance(value, ir.Load):
            value = self.let("stored", value)
        for first in range(0, value.type.lanes, width):
            piece = ir.cast(ir.lanes(value, first, width), memory.element.dtype)
            self.assign(memory.vector(offset + first, width), piece)

    def await_inputs(self) -> None:
        """Comes before a thread's first use of global memory: the kernel ahead may still be running."""
        if self._overlap is not None:
            self.emit(ptx.AWAIT_KERNEL_AHEAD())
        self.release_next_kernel("start")

    def release_next_kernel(self, moment: str) -> None:
        if self._overlap == moment:
            self.emit(ptx.RELEASE_NEXT_KERNEL())

    def launch(self) -> Launch:
        function, is_cuda = self.function, self.device.kind == "cuda"
        printer = CudaPrinter(self.device) if is_cuda else OpenCLPrinter(self.device)
        source = printer.source(function)
        types = tuple(each.element.dtype if each.space == "value" else "" for each in function.parameters)
        maps = {at: each.buffer for at, each in enumerate(self._arguments) if isinstance(each, TensorMap)}
        return Launch(
            function.name,
            source,
            tuple(self._arguments),
            grid=(function.blocks,),
            block=(function.threads,),
            shared_bytes=self.shared_bytes if is_cuda else 0,
            cluster=self.cluster,
            dependent=self._overlap is not None,
            scalars=tuple(of(Index({atom: 1})) for atom in printer.sizes),
            value_types=types if any(types) else (),
            preloaded=tuple(at for at, name in maps.items() if self.preloads and self.tensors[name].is_constant),
        )


class RunningCount:
    """An index that grows from one turn of a loop to the next."""

    def __init__(self, b: Builder, name: ir.Name) -> None:
        self._b, self._name, self.value = b, name, variable(name.name, 0, 1 << 30)

    def add(self, count: Index) -> None:
        self._b.assign(self._name, ir.Count(self.value + count, self._name.type))
