"""Arrays in host memory, which a CPU uses in place, and which are copied to any other target and back."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from autotune.execute.arrays.base import LAZY_VIEW, Array, Kind, Signature, Span, TorchTensors
from autotune.runtime.base import Allocation, Device, Handle, Stream, as_bytes
from autotune.runtime.targets import open_device, resolve
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import WorkloadError

_ALIGNMENT = 16  # bytes, that a generated kernel may count on
_WIDEST_LOAD = 64  # bytes, on any CPU


class _HostArrays(Kind):
    is_on_device = False

    def _numpy(self, array: Array) -> Any:
        """A NumPy view of the same memory."""
        return np.asarray(array)

    def dtype_name(self, dtype: Any) -> str:
        return dtype.name  # bytes are swapped on the way

    def device(self, where: Any, target: str | None) -> Device:
        return open_device(resolve(target))

    def stream(self, array: Array, device: Device) -> Stream:
        return device.stream

    def store_of(self, array: Array, device: Device, stream: Stream) -> Allocation:
        data = self._numpy(array)
        store = device.allocate(data.nbytes)
        device.upload(store.handle, as_bytes(data.astype(data.dtype.newbyteorder("="), copy=False)))
        return store

    def constant_store(self, array: Array, device: Any, stream: Stream) -> Allocation:
        data = self._numpy(array)
        if device.info.is_cpu and data.size and data.dtype.isnative and data.ctypes.data % _WIDEST_LOAD == 0:
            return device.view(as_bytes(data))
        return self.store_of(array, device, stream)

    def borrowed(self, array: Array, device: Any, writes: bool = False) -> Allocation | None:
        data = self._numpy(array)
        is_ready = data.size and data.flags.c_contiguous and data.dtype.isnative and data.ctypes.data % _ALIGNMENT == 0
        return device.borrow(as_bytes(data), writes) if is_ready else None

    def handle(self, store: Allocation) -> Handle:
        return store.handle

    def scratch(self, nbytes: int, like: Array, device: Device) -> Allocation:
        return device.allocate(nbytes)

    def output_store(self, result: Array, device: Device, stream: Stream) -> Allocation:
        return device.allocate(result.nbytes)

    def deliver(self, store: Any, result: Array, device: Device, stream: Stream) -> None:
        target = self._numpy(result)
        data = store.written() if hasattr(store, "written") else device.download(store.handle, target.nbytes)
        target[...] = data.view(target.dtype.newbyteorder("=")).reshape(target.shape)  # NumPy skips a copy to itself

    def span(self, view: Array, lowest: int, end: int, device: Device) -> Span:
        data = np.atleast_1d(self._numpy(view))
        forward = data[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in data.strides)]
        with device.current():
            store = self.store_of(
                as_strided(forward, ((end - lowest) // data.itemsize,), (data.itemsize,)), device, None
            )
        return Span(store.handle, 0, store)


class NumPyArrays(_HostArrays):
    library = "NumPy"
    identifying = ("shape", "dtype")

    def signature(self, array: Array) -> Signature:
        if array.dtype.hasobject:
            raise WorkloadError("an array of Python objects cannot go to a device")
        return self, array.shape, array.dtype, None

    def on_host(self, array: Array) -> Any:
        return np.asarray(array)

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return np.empty(shape, like.dtype)

    def empty_as(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return np.empty(shape, numpy_dtype(dtype))

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        return np.zeros(shape, like.dtype)

    def snapshot(self, array: Array) -> Array:
        return np.array(array, order="C")

    def check_out(self, out: Array, name: str = "out") -> None:
        if not out.flags.writeable:
            raise WorkloadError(f"{name} is read-only")
        super().check_out(out, name)


class TorchHostArrays(TorchTensors, _HostArrays):
    def device(self, where: Any, target: str | None) -> Device:
        if where.type != "cpu":
            raise WorkloadError(f"tensors must be on the CPU or a CUDA device, not on {where}")
        return super().device(where, target)

    def _numpy(self, array: Array) -> Any:
        if isinstance(array, np.ndarray):
            return array
        self.signature(array)  # a repeated call has not looked at its layout
        torch = self._torch
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
        if array.is_conj() or array.is_neg():
            raise WorkloadError(LAZY_VIEW)
        return array.detach().view(bits[array.itemsize]).numpy()
