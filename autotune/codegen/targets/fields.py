"""Turns one code of a word into a float32 with no conversion, which is slow: its bits go into a mantissa."""

from functools import cache

from autotune.codegen import ir
from autotune.codegen.targets.ptx import INLINE
from autotune.codegen.targets.ptx_ampere import SIGNED_FIELD
from autotune.operators.quantization import FLOAT8, bits_of
from autotune.spec.device import DeviceInfo


def field(device: DeviceInfo, code_type: str, word: ir.Value, position: ir.Value) -> tuple[ir.Value, int]:
    """The float, and by how much that exceeds the code. Only a CPU takes a vector of words at once."""
    bias, lanes = 0 if code_type == FLOAT8 else 1 << bits_of(code_type), max(word.type.lanes, position.type.lanes)
    if device.is_cpu and position.type.lanes == 1:
        return _function(bias, lanes)(word, position, returns=ir.Type("float32", lanes)), bias
    return ir.join([_function(bias, 1)(ir.lane(word, i), ir.lane(position, i)) for i in range(lanes)]), bias


def signed_field(word: ir.Value, position: ir.Value) -> ir.Value:
    """A subnormal float, as the upper half of `decode_signed_pair` has it in bfloat16."""
    lanes = max(word.type.lanes, position.type.lanes)
    return ir.join([SIGNED_FIELD(ir.lane(word, i), ir.lane(position, i)) for i in range(lanes)])


@cache
def _function(bias: int, lanes: int) -> ir.Intrinsic:
    bits = bias.bit_length() - 1 if bias else 8
    lines = [
        f"const int by = ({23 - bits if bias else 24} - {bits} * position) & 31;",
        "const {word} turned = {unsigned}(word) << by | {unsigned}(word) >> (-by & 31);",
    ]
    if bias:
        lines += [f"const unsigned mask = {bias - 1 << 23 - bits:#x}u, power = {127 + bits << 23:#x}u;", "{merge}"]
    else:  # no subnormal float on the way: a CPU is slow at those, and some GPUs have none
        lines += [
            f"const {{float}} normal = {{as_float}}((turned >> 4 & 0x7f00000u) + {120 << 23:#x}u);",
            f"const {{float}} subnormal = normal * 2.0f - {2.0**-6}f;",
            "return {as_float}({as_bits}(subnormal < normal ? subnormal : normal) | (turned & 0x80000000u));",
        ]
    name, n = f"field_{f'of_{bits}' if bias else 'e4m3'}{f'_x{lanes}' * (lanes > 1)}", lanes if lanes > 1 else ""
    text = f"{{inline}} {{float}} {name}({{int}} word, int position) {{{{\n  " + "\n  ".join(lines) + "\n}}"
    cuda = {"word": "unsigned", "unsigned": "(unsigned)", "as_float": "__uint_as_float", "as_bits": "__float_as_uint"}
    opencl = {"word": f"uint{n}", "unsigned": f"as_uint{n}", "as_float": f"as_float{n}", "as_bits": f"as_uint{n}"}
    merge = 'asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(r) : "r"(turned), "r"(mask), "r"(power));'  # not two steps
    cuda["merge"] = f"unsigned r; {merge} return __uint_as_float(r);"
    opencl["merge"] = f"return as_float{n}((turned & mask) | power);"
    types = {"float": f"float{n}", "int": f"int{n}"}
    return ir.Intrinsic(
        name, text.format(inline=INLINE, **cuda, **types), text.format(inline="static inline", **opencl, **types)
    )
