"""Checks a call's arrays. An operator does so once for each distinct call, never on a repeated one."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autotune.execute.arrays import Array, Signature, signature
from autotune.execute.constant import ANYWHERE, Constant
from autotune.spec.dtypes import FLOATS, numpy_dtype
from autotune.spec.errors import WorkloadError

_CASTS = {"PyTorch": "{}.float()"}


class Port(NamedTuple):
    """An input or an output of a kernel or a network."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


def in_order(callee: object, ports: Sequence[Port], inputs: Sequence[Array], named: Mapping[str, Array]) -> list[Array]:
    """An array for each port, of those given by position and by name. None is as good as left out."""
    given = [array for array in inputs if array is not None]
    rest = [port.name for port in ports[len(given) :]]
    if len(given) > len(ports) or {name for name, array in named.items() if array is not None} != set(rest):
        raise WorkloadError(f"{callee} takes {', '.join(port.name for port in ports)}")
    return given + [named[name] for name in rest]


def check_ports(callee: str, ports: Sequence[Port], arrays: Sequence[Signature | None]) -> None:
    """Further ports may have no array."""
    if len(arrays) > 1:
        common_dtype({port.name: given for port, given in zip(ports, arrays, strict=False)}, may_differ=True)
    for (name, shape, needed), given in zip(ports, arrays, strict=False):
        if given and (dtype := given[0].dtype_name(given[2])) != needed:
            raise WorkloadError(f"{name} is {dtype}, but {callee} needs {needed}: cast it")
        check_shape(name, given, shape)


def signature_of(argument: Array) -> Signature | None:
    """Of an array, a constant or None."""
    return argument._signature if type(argument) is Constant else signature(argument)


def common_dtype(arrays: Mapping[str, Signature | None], may_differ: bool = False) -> str:
    """Checks that all are of one library and device and, unless they `may_differ`, of one element type."""
    (first_name, first), *others = (
        (name, given) for name, given in arrays.items() if given and given[3] is not ANYWHERE
    )
    kind, _, dtype, where = first
    for name, (other_kind, _, other_dtype, other_where) in others:
        if other_kind.library != kind.library:
            raise WorkloadError(f"{first_name} is a {kind.library} array, but {name} is a {other_kind.library} one")
        if other_kind is not kind or other_where != where:
            raise WorkloadError(f"{first_name} is on {where}, but {name} is on {other_where}")
        if not may_differ and kind.dtype_name(other_dtype) != kind.dtype_name(dtype):
            theirs, ours = kind.dtype_name(other_dtype), kind.dtype_name(dtype)
            raise WorkloadError(f"{first_name} is {ours}, but {name} is {theirs}: cast them to one type")
    return kind.dtype_name(dtype)


def float_dtype(arrays: Mapping[str, Signature | None]) -> str:
    for name, given in arrays.items():
        if given and (dtype := given[0].dtype_name(given[2])) not in FLOATS:
            cast = _CASTS.get(given[0].library, "{}.astype('float32')").format(name)
            cast = "a copy in the device's byte order" if "swapped" in dtype else cast
            raise WorkloadError(f"{name} is {dtype}, but only {', '.join(FLOATS)} are supported: pass {cast}")
    return common_dtype(arrays)


def check_shape(name: str, given: Signature | None, shape: tuple[int, ...]) -> None:
    if given and tuple(given[1]) != shape:
        raise WorkloadError(f"{name} has shape {tuple(given[1])}, but {shape} is needed")
