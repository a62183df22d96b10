"""Checks a call's arrays against each other. It runs once for each distinct call, never on a repeated one."""

from collections.abc import Mapping

from autotune.ops.arrays import Array, Signature, signature
from autotune.ops.constant import Constant
from autotune.spec.dtypes import FLOATS
from autotune.spec.errors import WorkloadError

_CASTS = {"PyTorch": "{}.float()"}


def signature_of(argument: Array) -> Signature | None:
    """Of an array, a constant or None."""
    return argument._signature if type(argument) is Constant else signature(argument)


def common_dtype(arrays: Mapping[str, Signature | None], may_differ: bool = False) -> str:
    """Checks that all are of one library and device and, unless they `may_differ`, of one element type."""
    (first_name, first), *others = ((name, given) for name, given in arrays.items() if given)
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
            raise WorkloadError(f"{name} is {dtype}, but only {', '.join(FLOATS)} are supported: pass {cast}")
    return common_dtype(arrays)


def check_shape(name: str, given: Signature | None, shape: tuple[int, ...]) -> None:
    if given and tuple(given[1]) != shape:
        raise WorkloadError(f"{name} has shape {tuple(given[1])}, but {shape} is needed")
