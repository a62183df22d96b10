"""The OpenCL dialect, version 1.2 with no extension. Only on NVIDIA's driver may a kernel have inline PTX.

Built-in functions are avoided where an operator does the same, because PoCL does not inline them.
"""

from dataclasses import replace

from autotune.codegen import ir
from autotune.codegen.ir import Type
from autotune.codegen.targets.printer import COMPARISONS, OPERATORS, Printer
from autotune.spec.program import Launch

_SPACES = {"global": "__global ", "shared": "__local ", "private": ""}
_THE_CALL = "\n  work_item("
# The mode is the thread's, which runs other kernels too.
_FLUSHING = """
#if defined(__clang__) && defined(__x86_64__)
  const uint mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode | 0x8000u);{call}
  __builtin_ia32_ldmxcsr(mode);
#else{call}
#endif
"""


def flushing_subnormals(launch: Launch) -> Launch:
    """A CPU's generated kernel that, on x86, gives zero for any result that would be subnormal. Others stay."""
    before, found, rest = launch.source.rpartition(_THE_CALL)
    if not found or launch.is_hand_written:
        return launch
    arguments, _, after = rest.partition("\n")
    return replace(launch, source=before + _FLUSHING.format(call=found + arguments) + after)


def _suffix(type: Type) -> str:
    return str(type.lanes) if type.lanes > 1 else ""


class OpenCLPrinter(Printer):
    dialect = "opencl"
    long, long_suffix = "long", "L"
    unsigned = {"int32": "uint", "int64": "ulong"}  # noqa: RUF012
    as_float, as_bits = "as_float", "as_uint"
    inline = "static inline"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"
    table = "__constant"

    def type(self, type: Type) -> str:
        return self.scalar(type.dtype) + _suffix(type)

    def _is_one_call(self, function: ir.Function) -> bool:
        return self.device.is_cpu and function.threads == 1

    def _parameters(self, function: ir.Function) -> list[str]:
        return [self.parameter(memory, function, "__global ") for memory in function.parameters] + self.size_parameters

    def opening(self, function: ir.Function) -> list[str]:
        # Or Intel's compiler vectorises across work-items as well, which can take it minutes.
        hint = ", vec_type_hint(float16)" if self._is_one_call(function) else ""
        size = f"__attribute__((reqd_work_group_size({function.threads}, 1, 1){hint}))"
        return [
            f"__kernel {size}\nvoid {function.name}({', '.join(self._parameters(function))})",
            "const int block = get_group_id(0), thread = get_local_id(0);",
            *(
                f"__local {self.type(m.element)} {m.name}[{m.size}] __attribute__((aligned(64)));"
                for m in function.shared
            ),
        ]

    def kernel_body(self, function: ir.Function) -> list[str]:
        """On a CPU it is one call: PoCL compiles a kernel's own statements three times, and a function's once."""
        body = super().kernel_body(function)
        if not self._is_one_call(function):
            return body
        shared = [f"__local {self.type(memory.element)}* restrict {memory.name}" for memory in function.shared]
        parameters = ", ".join([*self._parameters(function), *shared, "const int block", "const int thread"])
        # Not static: the local arrays' addresses would be folded into it, and PoCL's threads would then share them.
        # Without the width, clang would split each 512-bit vector in two.
        signature = f"\n__attribute__((noinline, min_vector_width(512)))\nvoid work_item({parameters})"
        self.definitions["work_item"] = "\n".join([f"{signature} {{", *body, "}"])
        arguments = [*(m.name for m in function.parameters), *self.sizes.values(), *(m.name for m in function.shared)]
        return [f"  work_item({', '.join(arguments)}, block, thread);"]

    def vector_pointer(self, load: ir.Load) -> str:
        name = self.type(load.type)
        if self.device.is_cpu:
            alignment = load.memory.element.nbytes
            self.definitions[f"loose_{name}"] = f"typedef {name} __attribute__((aligned({alignment}))) loose_{name};"
            name = f"loose_{name}"
        return f"{_SPACES[load.memory.space]}{name}*"

    def join(self, type: Type, scalars: list[str]) -> str:
        return f"({self.type(type)})({scalars[0] if len(set(scalars)) == 1 else ', '.join(scalars)})"

    def lane(self, vector: str, type: Type, position: int) -> str:
        return f"{vector}.s{position:x}"

    def definition_of(self, function: ir.Intrinsic) -> str:
        return function.opencl

    def cast_16_bits(self, value: str, source: Type, target: Type) -> str:
        n = _suffix(source)
        if source.dtype == "float16":
            body = f"return vload_half{n}(0, (const half*)&a);"
        elif source.dtype == "bfloat16":
            body = f"return as_float{n}(convert_uint{n}(a) << 16);"
        elif target.dtype == "float16":
            body = f"ushort{n} bits; vstore_half{n}_rte(a, 0, (half*)&bits); return bits;"
        else:
            rounded = f"(as_uint{n}(a) + 0x7fffu + (as_uint{n}(a) >> 16 & 1u)) >> 16"
            body = f"return convert_ushort{n}(a != a ? (uint{n})(0x7fffu) : {rounded});"
        name = f"{source.dtype}_to_{target.dtype}" + (f"_x{n}" if n else "")
        return f"{self.helper(name, target, [source], body)}({value})"

    def arithmetic(self, op: str, type: Type, args: list[str]) -> str:
        own, is_whole = self.type(type), type.dtype in self.unsigned
        if op in OPERATORS and is_whole:  # signed overflow is undefined
            return f"as_{own}({OPERATORS[op].format(*(f'as_u{own}({arg})' for arg in args))})"
        if op in OPERATORS:
            return OPERATORS[op].format(*args)
        if op == "round":  # adding a large float rounds, and every larger one is whole
            large = f"(a < 0.0f ? ({own})(-8388608.0f) : ({own})(8388608.0f))"
            body = f"{own} large = {large}; return a / large < 1.0f ? a + large - large : a;"
            return f"{self.helper(f'nearest_whole{_suffix(type)}', type, [type], body)}({args[0]})"
        if op == "reciprocal":
            return f"(1.0f / {args[0]})"
        zero, one = self.number(0, type.dtype), self.number(1, type.dtype)
        if op in COMPARISONS:
            return f"({args[0]} {COMPARISONS[op]} {args[1]} ? ({own})({one}) : ({own})({zero}))"
        if op == "where":
            return f"({args[0]} != {zero} ? {args[1]} : {args[2]})"
        if op in ("even", "odd"):  # those lanes of the first vector, then of the second
            return self.join(type, [f"{arg}.{op}" for arg in args])
        if op in ("maximum", "minimum"):  # unlike fmax and fmin, these keep a NaN
            body = f"return ((a {'>' if op == 'maximum' else '<'} b) | (a != a)) ? a : b;"
            op = self.helper(f"{op}_{own}" if is_whole else op + _suffix(type), type, [type] * 2, body)
        return f"{op}({', '.join(args)})"
