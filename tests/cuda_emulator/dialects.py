"""A launch's source as C++, but for its `asm` statements, and the bytes of shared memory that it needs."""

import re

from autotune.spec.integers import round_up

_BYTES = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8}


def as_cpp(launch):
    is_opencl = "__kernel " in launch.source
    source, shared_bytes = _from_opencl(launch.source) if is_opencl else _from_cuda(launch)
    return f'#include "{"opencl" if is_opencl else "cuda"}.h"\n#line 1\n{source}', shared_bytes


def _from_cuda(launch):
    declaration = r"extern __shared__ (?:__align__\(\d+\) )?(\w+) (\w+)\[\];"
    return re.sub(declaration, r"\1* const \2 = (\1*)ptx::shared_memory();", launch.source), launch.shared_bytes


def _from_opencl(source):
    end = 0

    def placed(found):
        nonlocal end
        scalar, lanes, name, count, alignment = found.groups()
        start = round_up(end, int(alignment))
        end = start + int(count) * int(lanes or 1) * _BYTES[scalar.removeprefix("u")]
        return f"auto* const {name} = ({scalar}{lanes}*)(ptx::shared_memory() + {start});"

    source = re.sub(r"__local ([a-z]+)(\d*) (\w+)\[(\d+)\] __attribute__\(\(aligned\((\d+)\)\)\);", placed, source)
    source = re.sub(r"\((u?(?:char|short|int|long|float)\d+)\)\(", r"vector_of<\1>(", source)
    source = re.sub(r'".*?"|(\.|->)s([\da-f])\b', _lane, source)
    return source.replace("(unsigned)(size_t)", "ptx::shared_address"), end


def _lane(found):
    """A string stays as it is: there `.s8` is a PTX type."""
    return f"{'[0]' * (found[1] == '->')}[0x{found[2]}]" if found[1] else found[0]
