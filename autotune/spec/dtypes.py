"""Element types, by their NumPy names."""

from collections.abc import Collection
from typing import Any, Literal, Self

import numpy as np

from autotune.spec.errors import WorkloadError, suggestion

Kind = Literal["bool", "int", "uint", "float", "complex"]


class DType(str):
    """It equals its name, which is how tensors, messages and logs hold it."""

    bits: int
    kind: Kind
    accumulator: str  # the type that arithmetic on it is done in
    spellings: dict[str, str]  # by dialect; a type that C lacks is carried as its bits

    def __new__(cls, name: str, bits: int, kind: Kind, accumulator: str = "", **spellings: str) -> Self:
        self = super().__new__(cls, name)
        self.bits, self.kind, self.accumulator, self.spellings = bits, kind, accumulator or name, spellings
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return any_type, (str(self),)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def limits(self) -> tuple[int, int]:
        """Of a whole number or a truth value."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.bits) - 1


_BYTE, _SHORT = {"cuda": "unsigned char", "opencl": "uchar"}, {"cuda": "unsigned short", "opencl": "ushort"}
DTYPES: dict[str, DType] = {
    str(dtype): dtype
    for dtype in (
        DType("bool", 8, "bool", "int32", **_BYTE),
        DType("int8", 8, "int", "int32", **_BYTE),
        DType("uint8", 8, "uint", "int32", **_BYTE),
        DType("float16", 16, "float", "float32", **_SHORT),
        DType("bfloat16", 16, "float", "float32", **_SHORT),
        DType("int16", 16, "int"),
        DType("uint16", 16, "uint", **_SHORT),
        DType("float32", 32, "float", cuda="float", opencl="float"),
        DType("int32", 32, "int", cuda="int", opencl="int"),
        DType("uint32", 32, "uint", cuda="unsigned", opencl="uint"),
        DType("float64", 64, "float"),
        DType("int64", 64, "int", cuda="long long", opencl="long"),
        DType("uint64", 64, "uint", cuda="unsigned long long", opencl="ulong"),
        DType("complex64", 64, "complex"),
        DType("complex128", 128, "complex"),
        DType("float8_e4m3fn", 8, "float", "float32", **_BYTE),
        DType("float8_e5m2", 8, "float", "float32", **_BYTE),
    )
}
BOOL, INT32, INT64, FLOAT32 = (DTYPES[name] for name in ("bool", "int32", "int64", "float32"))
SIZES = {name: dtype.bits // 8 for name, dtype in DTYPES.items()}

FLOATS = ("float32", "float16", "bfloat16")  # that the built-in operators and the matrix cores take
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
ELEMENT_TYPES = (*FLOATS, *FLOAT8S, "bool", "int8", "uint8", "int32", "int64")  # that an expression can read
RESULT_TYPES = (*ELEMENT_TYPES, "float64", "int16", "uint16", "uint32", "uint64")  # that a hand-written kernel can give

DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "bf16": "bfloat16",
}


def parse_float_type(text: str) -> str:
    return parse_type(text, FLOATS)


def parse_type(text: str, options: Collection[str]) -> str:
    name = DTYPE_ALIASES.get(text, text)
    if name not in options:
        raise ValueError(
            "float64 is not supported: cast to float32" if name == "float64" else suggestion(name, options)
        )
    return name


def float_type(dtype: Any) -> str:
    return str(any_type(dtype, FLOATS))


def any_type(dtype: Any, options: Collection[str] = tuple(DTYPES)) -> DType:
    """The type that a caller spells, or gives as NumPy does."""
    try:
        return DTYPES[parse_type(dtype.lower() if isinstance(dtype, str) else np.dtype(dtype).name, options)]
    except (ValueError, TypeError) as error:
        raise WorkloadError(f"bad dtype {dtype!r}: {error}") from None


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name in FLOAT8S or name not in DTYPES:  # such as a model's int4
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, name))
    return np.dtype(name)
