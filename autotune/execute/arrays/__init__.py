"""One adapter for each kind of array. No array library is imported until a caller brings one of its arrays."""

from typing import Any

from autotune.execute.arrays.base import Array, Kind, Signature
from autotune.execute.arrays.cuda import CuPyArrays, TorchCudaArrays
from autotune.execute.arrays.host import NumPyArrays, TorchHostArrays
from autotune.spec.errors import WorkloadError

__all__ = ["Array", "Kind", "Signature", "kind_of", "signature"]

_KINDS: dict[tuple[type, bool], Kind] = {}
_BY_LIBRARY: dict[tuple[str, bool], Kind] = {}


def kind_of(array: Array) -> Kind:
    key = (type(array), getattr(array, "is_cuda", False))
    if key not in _KINDS:
        _KINDS[key] = _find_kind(*key)
    return _KINDS[key]


def signature(array: Array) -> Signature | None:
    return None if array is None else kind_of(array).signature(array)


def _find_kind(array_type: type, is_cuda: bool) -> Kind:
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in array_type.__mro__}
    for name, adapter in _adapters(is_cuda).items():
        if name in names:
            return _BY_LIBRARY.setdefault((name.partition(".")[0], is_cuda), adapter())
    raise WorkloadError(f"expected a NumPy, CuPy, PyTorch or PyOpenCL array, not {array_type.__name__}")


def _adapters(is_cuda: bool) -> dict[str, Any]:
    def opencl() -> Kind:
        from autotune.execute.arrays.opencl import OpenCLArrays

        return OpenCLArrays()

    return {
        "numpy.ndarray": NumPyArrays,
        "numpy.generic": NumPyArrays,
        "torch.Tensor": TorchCudaArrays if is_cuda else TorchHostArrays,
        "cupy.ndarray": CuPyArrays,
        "pyopencl.Array": opencl,
    }
