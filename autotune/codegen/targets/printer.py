"""Prints the IR as C. What CUDA and OpenCL spell differently is left to a dialect."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from autotune.codegen import ir
from autotune.codegen.ir import Type, Value
from autotune.codegen.targets import scalars
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import DTYPES, FLOAT8S, DType
from autotune.spec.errors import AutotuneError
from autotune.spec.index import NEVER, Atom, Guard, Index

OPERATORS = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "fma": "{} * {} + {}"}
# A condition is 1 or 0, so it can also be a factor.
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "=="}
_LARGEST_FLOAT = 3.4028235e38
_INTEGER_OPERATORS = {"div": "/", "mod": "%", "xor": "^", "less": "<"}


def needs_64_bits(index: Index) -> bool:
    """Whether any partial sum could leave 32 bits."""
    reach = sum(abs(factor) * max(-atom.low, atom.high) for atom, factor in index.terms.items())
    return reach + abs(index.constant) >= 1 << 31


class Printer(ABC):
    dialect: str
    long: str
    long_suffix: str
    unsigned: dict[str, str]  # for int32 and int64
    as_float: str
    as_bits: str
    inline: str
    barrier: str
    table: str

    def __init__(self, device: DeviceInfo) -> None:
        self.device = device
        self.definitions: dict[str, str] = {}  # types and helpers, in order of first use
        self.sizes: dict[Atom, str] = {}  # the host works these out, and each is a parameter after the arrays

    @abstractmethod
    def type(self, type: Type) -> str: ...

    @abstractmethod
    def opening(self, function: ir.Function) -> list[str]:
        """The signature, then the statements that define `block`, `thread` and the shared arrays."""

    @abstractmethod
    def vector_pointer(self, load: ir.Load) -> str: ...

    @abstractmethod
    def join(self, type: Type, scalars: list[str]) -> str: ...

    @abstractmethod
    def lane(self, vector: str, type: Type, position: int) -> str: ...

    @abstractmethod
    def cast_16_bits(self, value: str, source: Type, target: Type) -> str:
        """Between float32 and a 16-bit float."""

    @abstractmethod
    def arithmetic(self, op: str, type: Type, args: list[str]) -> str: ...

    @abstractmethod
    def definition_of(self, function: ir.Intrinsic) -> str: ...

    def scalar(self, dtype: str) -> str:
        if dtype not in DTYPES or self.dialect not in DTYPES[dtype].spellings:
            raise AutotuneError(f"a generated {self.dialect} kernel cannot hold the type {dtype}")
        return DTYPES[dtype].spellings[self.dialect]

    def helper(self, name: str, returns: Type, parameters: list[Type], body: str) -> str:
        if name not in self.definitions:
            declared = ", ".join(f"{self.type(type)} {letter}" for type, letter in zip(parameters, "abc", strict=False))
            self.definitions[name] = f"{self.inline} {self.type(returns)} {name}({declared}) {{ {body} }}"
        return name

    def _lane_by_lane(self, name: str, source: Type, target: Type, args: list[str], body: str) -> str:
        """A call of the function with that body, which is written as in `scalars`."""
        words = {"whole": self.scalar(target.dtype), "unsigned": self.unsigned.get(target.dtype)}
        body = body.format(**words, as_float=self.as_float, as_bits=self.as_bits)
        name = self.helper(name, Type(target.dtype), [Type(source.dtype)] * len(args), body)
        if target.lanes > 1:
            lanes = [[self.lane(letter, source, i) for letter in "ab"[: len(args)]] for i in range(target.lanes)]
            result = self.join(target, [f"{name}({', '.join(own)})" for own in lanes])
            name = self.helper(f"{name}_x{target.lanes}", target, [source] * len(args), f"return {result};")
        return f"{name}({', '.join(args)})"

    def cast(self, value: str, source: Type, target: Type) -> str:
        old, new = DTYPES[source.dtype], DTYPES[target.dtype]
        if old in FLOAT8S or new in FLOAT8S:
            body = self.cast_float8(old, new)
        elif old.is_float and new.is_float:
            return self.cast_16_bits(value, source, target)
        elif old.is_float:
            body = self.cast_to_whole(new)
        else:
            body = "return (a ^ 0x80) - 0x80;" if old == "int8" else "return ({whole})a;"
        return self._lane_by_lane(f"{old}_to_{new}", source, target, [value], body)

    def cast_to_whole(self, target: DType) -> str:
        low, high = (self.number(limit, target) for limit in target.limits)
        return scalars.to_whole(low, high, target.limits)

    def cast_float8(self, source: str, target: str) -> str:
        return scalars.from_float8(source) if source in FLOAT8S else scalars.to_float8(target)

    def number(self, number: float, dtype: str) -> str:
        if dtype == "float32":
            return self._float(number)
        suffix = self.long_suffix if dtype == "int64" else ""
        is_lowest = number < 0 and number == DTYPES[dtype].limits[0]  # whose negation C could not read
        return f"({int(number) + 1}{suffix} - 1)" if is_lowest else f"{int(number)}{suffix}"

    def source(self, function: ir.Function) -> str:
        self.opening(function)  # its types are defined first, and its sizes known only after the body
        statements = self.kernel_body(function)
        signature, *preamble = self.opening(function)
        body = [*(f"  {line}" for line in preamble), *statements]
        kernel = "\n".join([f"{signature} {{", *body, "}\n"])
        return "\n\n".join(filter(None, ["\n".join(filter(None, self.definitions.values())), kernel]))

    def parameter(self, memory: ir.Memory, function: ir.Function, space: str = "") -> str:
        if memory.space == "value":
            return f"const {self.type(memory.element)} {memory.name}"
        return f"{space}{'' if memory in function.written else 'const '}{self.type(memory.element)}* {memory.name}"

    @property
    def size_parameters(self) -> list[str]:
        return [f"const {self.long} {name}" for name in self.sizes.values()]

    def kernel_body(self, function: ir.Function) -> list[str]:
        return list(self._block(function.body))

    def _block(self, statements: list[ir.Statement]) -> Iterator[str]:
        return (f"  {line}" for statement in statements for line in self._statement(statement))

    def _statement(self, statement: ir.Statement) -> Iterator[str]:
        match statement:
            case ir.Let(name, Index() as index):
                yield f"const {self.integer_type(index)} {name} = {self.index(index)};"
            case ir.Let(name, value) if not isinstance(value, Index):
                yield f"{self.type(value.type)} {name} = {self.value(value)};"
            case ir.Declare(memory):
                yield f"{self.type(memory.element)} {memory.name}[{memory.size}];"
            case ir.Assign(target, value):
                yield f"{self.value(target)} = {self.value(value)};"
            case ir.For(name, end, unroll, first, step, body):
                if unroll:
                    yield "#pragma unroll" + ("" if unroll == end.low and not end.has_size else f" {unroll}")
                start = f"{self.integer_type(end + step - 1)} {name} = {self.index(first)}"
                advance = f"{name} += {step}" if step > 1 else f"++{name}"
                yield f"for ({start}; {name} < {self.index(end)}; {advance}) {{"
                yield from self._block(body)
                yield "}"
            case ir.If(guard, body, otherwise) if guard != NEVER or otherwise:
                yield f"if ({self.guard(guard)}) {{"
                yield from self._block(body)
                if otherwise:
                    yield "} else {"
                    yield from self._block(otherwise)
                yield "}"
            case ir.Comment(text):
                yield f"// {text}"
            case ir.Barrier():
                yield self.barrier
            case ir.Invoke():
                yield f"{self.value(statement)};"

    def integer_type(self, index: Index) -> str:
        return self.long if needs_64_bits(index) else "int"

    def index(self, index: Index) -> str:
        widen = f"({self.long})" if needs_64_bits(index) else ""
        text = ""
        for atom, factor in sorted(index.terms.items(), key=lambda term: -term[1]):
            term = widen + self._atom(atom) + ("" if abs(factor) == 1 else f" * {abs(factor)}")
            text += f" {'+' if factor > 0 else '-'} {term}"
        if index.constant or not text:
            text += f" {'+' if index.constant >= 0 else '-'} {abs(index.constant)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def _atom(self, atom: Atom) -> str:
        if atom.op == "var":
            return atom.name
        is_long = needs_64_bits(Index({atom: 1}))
        if atom.is_size:
            return "(int)" * (not is_long) + self.sizes.setdefault(atom, f"size{len(self.sizes)}")
        args = [self.index(arg) if arg.sole_atom or not arg.terms else f"({self.index(arg)})" for arg in atom.args]
        if atom.op == "mul":
            return f"({f'({self.long})' * is_long}{' * '.join(args)})"
        left, right = args
        if atom.op == "min":
            return f"({left} < {right} ? {left} : {right})"
        divisor = atom.args[1].constant
        # The compiler cannot see that `left` is not negative.
        if atom.op in ("div", "mod") and not atom.args[1].terms and divisor.bit_count() == 1:
            return f"({left} >> {divisor.bit_length() - 1})" if atom.op == "div" else f"({left} & {divisor - 1})"
        return f"({left} {_INTEGER_OPERATORS[atom.op]} {right})"

    def guard(self, guard: Guard) -> str:
        return " && ".join(map(self._negative, guard.negatives)) or "1"

    def _negative(self, index: Index) -> str:
        if index.terms and max(index.terms.values()) < 0:
            return f"{self.index(index.constant - index)} >= {index.constant + 1}"
        return f"{self.index(index - index.constant)} < {-index.constant}"

    def value(self, value: Value) -> str:
        match value:
            case ir.Literal(number, type):
                scalar = self.number(number, type.dtype)
                return self.join(type, [scalar] * type.lanes) if type.lanes > 1 else scalar
            case ir.Name(name):
                return name
            case ir.Load(memory) if memory.space == "value":
                return memory.name
            case ir.Load(memory, index, type):
                if memory.space == "table":
                    entries = ", ".join(map(self._float, memory.entries))
                    self.definitions[memory.name] = f"{self.table} float {memory.name}[] = {{{entries}}};"
                if type == memory.element:
                    return f"{memory.name}[{self.index(index)}]"
                return f"*({self.vector_pointer(value)})&{memory.name}[{self.index(index)}]"
            case ir.Lane(vector, position):
                return self.lane(self._operand(vector), vector.type, position)
            case ir.Count(index, type):
                return f"({self.type(type)})({self.index(index)})"
            case ir.Guarded(guard, inner, type, otherwise):
                return f"{self.guard(guard)} ? {self.value(inner)} : {self.value(ir.Literal(otherwise, type))}"
            case ir.Invoke(function, args):
                text = self.definition_of(function)
                known = self.definitions.setdefault(function.name, text)
                assert known == text, f"two intrinsics are named {function.name}"
                return f"{function.name}({', '.join(map(self._argument, args))})"
            case ir.Apply("join", args, type):
                return self.join(type, [self.value(arg) for arg in args])
            case ir.Apply("cast", (source,), type):
                return self.cast(self.value(source), source.type, type)
            case ir.Apply("bits", (source,), type):
                return self._lane_by_lane("bits_of", source.type, type, [self.value(source)], "return {as_bits}(a);")
            case ir.Apply("floordiv" | "mod" as op, args, type):
                name, body = f"{op}_{type.dtype}", scalars.DIVISIONS[op]
                return self._lane_by_lane(name, type, type, [self.value(arg) for arg in args], body)
        return self.arithmetic(value.op, value.type, [self._operand(arg) for arg in value.args])

    @staticmethod
    def _float(number: float) -> str:
        if abs(number) <= _LARGEST_FLOAT:
            return f"{float(number)!r}f"
        return f"({0 if math.isnan(number) else math.copysign(1, number):.1f}f / 0.0f)"

    def _operand(self, value: Value) -> str:
        text = self.value(value)
        is_compound = isinstance(value, ir.Guarded) or (isinstance(value, ir.Apply) and value.op in OPERATORS)
        return f"({text})" if is_compound or text[0] in "*-" else text

    def _argument(self, argument: ir.Argument) -> str:
        match argument:
            case int():
                return str(argument)
            case Index():
                return self.index(argument)
            case Guard():
                return self.guard(argument)
            case ir.Pointer(memory, offset):
                return f"&{memory.name}" + ("" if memory.space == "tensor_map" else f"[{self.index(offset)}]")
        return self.value(argument)
