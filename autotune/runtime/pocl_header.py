"""Quicker builds on PoCL 3.0, the release that pip installs.

It parses a megabyte of built-in declarations for every program, which takes longer than compiling most kernels. A
source that calls only the built-ins below can skip that header. Each has all its overloads, so calls resolve the same.
"""

import re
from collections.abc import Iterator
from itertools import product

SKIP_HEADER = "-D_OPENCL_H_"  # its include guard

_WIDTHS = ("", "2", "3", "4", "8", "16")
_FLOATS = ("float", "double")
_NUMBERS = ("char", "uchar", "short", "ushort", "int", "uint", "long", "ulong", *_FLOATS)
_WRITABLE = ("__global", "__local", "__private")
_UNARY = ("cos", "erf", "exp", "exp2", "expm1", "log", "log1p", "rsqrt", "sin", "sqrt", "tanh")
_BINARY = ("fmod", "pow")
_NEEDS_NO_DECLARATION = re.compile(
    r"if|else|for|while|return|defined|aligned|min_vector_width|reqd_work_group_size|vec_type_hint|(as_|__)\w+"
)
_OWN = re.compile(r"#define (\w+)|(?:void|inline \w+) (\w+)\(")


def _overloads(name: str) -> Iterator[tuple[str, str, str]]:
    """Each as its attribute, result and parameters."""
    stem, width, rounding = re.split(r"(\d*)(_rte|)$", name, maxsplit=1)[:3]
    if name in ("get_global_id", "get_group_id", "get_local_id"):
        yield "const", "size_t", "uint"
    elif name == "barrier":
        yield "convergent", "void", "cl_mem_fence_flags"
    elif name in (*_UNARY, *_BINARY):
        for own in map("".join, product(_FLOATS, _WIDTHS)):
            yield "const", own, f"{own}, {own}" if name in _BINARY else own
    elif width not in _WIDTHS:
        return
    elif stem in ("convert_int", "convert_uint", "convert_ushort"):
        yield from (("const", stem.removeprefix("convert_") + width, scalar + width) for scalar in _NUMBERS)
    elif stem == "vload_half" and not rounding:
        yield from (("pure", f"float{width}", f"size_t, const {space} half*") for space in (*_WRITABLE, "__constant"))
    elif stem == "vstore_half":
        yield from (("", "void", f"{own}{width}, size_t, {space} half*") for own, space in product(_FLOATS, _WRITABLE))


def with_declarations(source: str) -> str | None:
    """The source for a build with `SKIP_HEADER`, or None if it seems to call anything else."""
    own = {macro or function for macro, function in _OWN.findall(source)}
    declarations = []
    for name in sorted(set(re.findall(r"\b([A-Za-z_]\w*)\s*\(", re.sub(r"//.*", "", source))) - own):
        overloads = list(_overloads(name))
        if not overloads and not _NEEDS_NO_DECLARATION.fullmatch(name):
            return None
        declarations += [
            f"{result} __attribute__((overloadable, {attribute})) {name}({parameters});"
            for attribute, result, parameters in overloads
        ]
    return "\n".join([*declarations, "#line 1", source])
