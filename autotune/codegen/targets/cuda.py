"""The CUDA dialect. The source includes no header, which keeps NVRTC fast."""

from autotune.codegen import ir
from autotune.codegen.ir import Type
from autotune.codegen.targets import ptx
from autotune.codegen.targets.printer import COMPARISONS, OPERATORS, Printer
from autotune.spec.dtypes import FLOAT8S, SIZES, DType

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}
_LIBRARY = ("tanh", "erf", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "pow", "fmod")
_FUNCTIONS = {"abs": "fabsf", "round": "rintf"} | {op: f"{op}f" for op in _LIBRARY}
_INTRINSICS = {"nearest_tf32": ptx.NEAREST_TF32, "reciprocal": ptx.RECIPROCAL, "exp": ptx.EXP, "exp2": ptx.EXP2}
_INTRINSICS |= {"quotient": ptx.QUOTIENT}


def _lanes_per_word(type: Type) -> int:
    """Narrow lanes share 32-bit words, as they do in registers."""
    return min(type.lanes, max(1, 4 // SIZES[type.dtype]))


def _short_name(type: Type) -> str:
    name = type.dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
    return name + (f"x{type.lanes}" if type.lanes > 1 else "")


class CudaPrinter(Printer):
    dialect = "cuda"
    long, long_suffix = "long long", "LL"
    unsigned = {"int32": "unsigned", "int64": "unsigned long long"}  # noqa: RUF012
    as_float, as_bits = "__uint_as_float", "__float_as_uint"
    inline = ptx.INLINE
    barrier = "__syncthreads();"
    table = "__device__ const"

    def type(self, type: Type) -> str:
        scalar = self.scalar(type.dtype)
        if type.lanes == 1:
            return scalar
        name, per_word = _short_name(type), _lanes_per_word(type)
        if name not in self.definitions:
            word = scalar if per_word == 1 else _WORDS[SIZES[type.dtype] * per_word]
            members = ", ".join(f"s{i}" for i in range(type.lanes // per_word))
            self.definitions[name] = f"struct __align__({min(16, type.nbytes)}) {name} {{ {word} {members}; }};"
        return name

    def opening(self, function: ir.Function) -> list[str]:
        # No __restrict__: it would let loads move above the wait for the kernel ahead, and out may be the residual.
        parameters = []
        for memory in function.parameters:
            if memory.space == "tensor_map":
                self.definitions["TensorMap"] = "struct __align__(64) TensorMap { unsigned long long words[16]; };"
                parameters.append(f"const __grid_constant__ TensorMap {memory.name}")
            else:
                parameters.append(self.parameter(memory, function))
        parameters += self.size_parameters
        bounds = f"{function.threads}, {function.resident_blocks}" if function.resident_blocks else function.threads
        lines = [
            f'extern "C" __global__ void __launch_bounds__({bounds})\n{function.name}({", ".join(parameters)})',
            "const int block = blockIdx.x, thread = threadIdx.x;",
        ]
        if function.shared:
            lines.append("extern __shared__ __align__(1024) char shared_memory[];")
        for memory in function.shared:
            element = self.type(memory.element)
            lines.append(f"{element}* const {memory.name} = ({element}*)(shared_memory + {memory.byte_offset});")
        return lines

    def vector_pointer(self, load: ir.Load) -> str:
        return f"{self.type(load.type)}*"

    def _helper(self, name: str, returns: Type, parameters: list[Type], result: str) -> str:
        return self.helper(name, returns, parameters, f"return {result};")

    def definition_of(self, function: ir.Intrinsic) -> str:
        return function.cuda

    def _intrinsic(self, function: ir.Intrinsic) -> str:
        self.definitions.setdefault(function.name, function.cuda)
        return function.name

    def _of_words(self, type: Type, words: list[str]) -> str:
        return f"{self.type(type)}{{{', '.join(words)}}}"

    def join(self, type: Type, scalars: list[str]) -> str:
        if len(set(scalars)) == 1 and scalars[0] != "a":
            result = self.join(type, ["a"] * type.lanes)
            return f"{self._helper(f'splat_{_short_name(type)}', type, [Type(type.dtype)], result)}({scalars[0]})"
        per_word, bits = _lanes_per_word(type), 8 * SIZES[type.dtype]
        if per_word == 1:
            return self._of_words(type, scalars)
        words = [
            " | ".join(f"(unsigned)({scalars[first + i]}) << {i * bits}" for i in range(per_word))
            for first in range(0, type.lanes, per_word)
        ]
        return self._of_words(type, [f"({_WORDS[bits * per_word // 8]})({word})" for word in words])

    def lane(self, vector: str, type: Type, position: int) -> str:
        word, within = divmod(position, _lanes_per_word(type))
        if _lanes_per_word(type) == 1:
            return f"{vector}.s{word}"
        return f"({self.type(Type(type.dtype))})({vector}.s{word} >> {within * 8 * SIZES[type.dtype]})"

    def cast(self, value: str, source: Type, target: Type) -> str:
        is_to_bytes = source.dtype == "float32" and target.dtype in ("int8", "uint8")
        if not (is_to_bytes and source.lanes > 1 and self.device.has_mma):
            return super().cast(value, source, target)
        pair, per_word, words = self._intrinsic(ptx.to_byte_pair(target.dtype)), _lanes_per_word(target), []
        for first in range(0, source.lanes, per_word):
            rest = f"{pair}(a.s{first + 2}, a.s{first + 3}, 0)" if per_word == 4 else "0"
            words.append(f"({_WORDS[per_word]}){pair}(a.s{first}, a.s{first + 1}, {rest})")
        return self._converting(value, source, target, self._of_words(target, words))

    def _converting(self, value: str, source: Type, target: Type, result: str) -> str:
        return f"{self._helper(f'{_short_name(source)}_to_{_short_name(target)}', target, [source], result)}({value})"

    def cast_to_whole(self, target: DType) -> str:
        return (
            f"return {self._intrinsic(ptx.to_byte(target))}(a);" if target.bits == 8 else super().cast_to_whole(target)
        )

    def cast_float8(self, source: str, target: str) -> str:
        if self.device.capability < 89:
            return super().cast_float8(source, target)
        return f"return {self._intrinsic(ptx.from_float8(source) if source in FLOAT8S else ptx.to_float8(target))}(a);"

    def cast_16_bits(self, value: str, source: Type, target: Type) -> str:
        if target.dtype == "float32":
            widen = self._intrinsic(ptx.widen(source.dtype))
            if source.lanes == 1:
                return f"{widen}({value})"
            result = self._of_words(target, [f"{widen}({self.lane('a', source, i)})" for i in range(source.lanes)])
        else:
            narrow = self._intrinsic(ptx.narrow_pair(target.dtype, self.device.has_mma))
            if source.lanes == 1:
                return f"(unsigned short){narrow}({value}, 0.0f)"
            result = self._of_words(target, [f"{narrow}(a.s{i}, a.s{i + 1})" for i in range(0, source.lanes, 2)])
        return self._converting(value, source, target, result)

    def arithmetic(self, op: str, type: Type, args: list[str]) -> str:
        if type.lanes == 1:
            return self._on_word(op, type, args)
        name = f"{op}_{_short_name(type)}"
        if name not in self.definitions:
            words = range(type.lanes // _lanes_per_word(type))
            results = [self._on_word(op, type, [f"{letter}.s{i}" for letter in "abc"[: len(args)]]) for i in words]
            self._helper(name, type, [type] * len(args), self._of_words(type, results))
        return f"{name}({', '.join(args)})"

    def _on_word(self, op: str, type: Type, args: list[str]) -> str:
        zero, one = self.number(0, type.dtype), self.number(1, type.dtype)
        if type.dtype == "float16":
            assert op == "fma"
            function = self._intrinsic(ptx.FMA_HALF2)
        elif op in OPERATORS and type.dtype in self.unsigned:  # signed overflow is undefined
            wrapping = OPERATORS[op].format(*(f"({self.unsigned[type.dtype]}){arg}" for arg in args))
            return f"({self.scalar(type.dtype)})({wrapping})"
        elif op in OPERATORS:
            return OPERATORS[op].format(*args)
        elif op in COMPARISONS:
            return f"({args[0]} {COMPARISONS[op]} {args[1]} ? {one} : {zero})"
        elif op == "where":
            return f"({args[0]} != {zero} ? {args[1]} : {args[2]})"
        elif type.dtype in self.unsigned:
            scalar, sign = Type(type.dtype), {"maximum": ">", "minimum": "<"}[op]
            function = self._helper(f"{op}_{type.dtype}", scalar, [scalar] * 2, f"a {sign} b ? a : b")
        elif op in _INTRINSICS:
            function = self._intrinsic(_INTRINSICS[op])
        else:
            function = _FUNCTIONS.get(op) or self._intrinsic(ptx.extremum(op, self.device.has_mma))
        return f"{function}({', '.join(args)})"
