"""Operations on one number that C lacks or leaves undefined, as function bodies for every dialect.

The arguments are `a` and `b`. A dialect fills in `{whole}`, `{unsigned}`, `{as_float}` and `{as_bits}`.
"""

from typing import NamedTuple

# As in NumPy: they round down, and a divisor of zero gives zero. The lowest number over -1 would trap.
DIVISIONS = {
    "floordiv": "return b == 0 ? 0 : b == -1 ? ({whole})(0 - ({unsigned})a) : a / b - (a % b != 0 && (a ^ b) < 0);",
    "mod": "return b == 0 || b == -1 ? 0 : a % b + (a % b != 0 && (a ^ b) < 0 ? b : 0);",
}


class _Float8(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: float
    specials: str  # the float32 bits of the codes that are not finite


_FLOAT8S = {
    "float8_e4m3fn": _Float8(3, 7, 448.0, "code == 0x7f ? 0x7fc00000u"),
    "float8_e5m2": _Float8(2, 15, 57344.0, "code >= 0x7c ? code << 21 | 0x7f800000u"),
}


def from_float8(dtype: str) -> str:
    mantissa_bits, bias, _, specials = _FLOAT8S[dtype]
    subnormal = f"{{as_bits}}((float)code * {2.0 ** (1 - bias - mantissa_bits)}f)"
    normal = f"(code << {23 - mantissa_bits}) + {127 - bias << 23:#x}u"
    magnitude = f"{specials} : code < {1 << mantissa_bits} ? {subnormal} : {normal}"
    return f"unsigned code = a & 0x7f; return {{as_float}}(({magnitude}) | (unsigned)(a & 0x80) << 24);"


def to_float8(dtype: str) -> str:
    """To the nearest finite value, ties to even. Adding a large float rounds a subnormal one."""
    mantissa_bits, bias, largest, _ = _FLOAT8S[dtype]
    dropped = 23 - mantissa_bits
    subnormal = f"{{as_bits}}(size + {2.0 ** (1 - bias + dropped)}f) & 0xff"
    normal = f"(bits - {(127 - bias << 23) - (1 << dropped - 1) + 1:#x}u + (bits >> {dropped} & 1)) >> {dropped}"
    return (
        f"float size = a < 0.0f ? -a : a; size = size > {largest}f ? {largest}f : size; "
        "unsigned bits = {as_bits}(size); "
        f"return (a != a ? 0x7fu : size < {2.0 ** (1 - bias)}f ? {subnormal} : {normal}) | {{as_bits}}(a) >> 31 << 7;"
    )


def to_whole(low: str, high: str, limits: tuple[int, int]) -> str:
    """From a float, towards zero. It saturates, and a NaN gives zero."""
    inside = "({whole})a" if limits[1] > 255 else "(int)a"  # a byte is carried unsigned
    return f"return a != a ? 0 : a >= {limits[1] + 1.0}f ? {high} : a <= {limits[0] * 1.0}f ? {low} : {inside};"
