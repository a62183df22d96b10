"""CuPy arrays and PyTorch's CUDA tensors: used in place, on the caller's stream, with the caller's allocator."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from autotune.execute.arrays.base import CAPTURE_ADVICE, LAZY_VIEW, Array, Kind, Signature, Span, TorchTensors
from autotune.runtime.base import Buffers, Device, Handle, Stream
from autotune.runtime.targets import Target, open_device
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import AutotuneError, WorkloadError
from autotune.spec.program import ALIGNMENT


class _CudaArrays(Kind):
    is_cuda = True

    def __init__(self) -> None:
        from autotune.runtime.cuda_driver import is_capturing

        self._is_capturing = is_capturing

    @abstractmethod
    def ready_address(self, array: Array) -> int | None: ...

    def device(self, where: Any, target: str | None) -> Device:
        ordinal = where if isinstance(where, int) else where.index
        self.check_target(target, "cuda", lambda number: number == ordinal)
        return open_device(Target("cuda", ordinal))

    def is_capturing(self, stream: Stream) -> bool:
        return self._is_capturing(stream)

    def await_array(self, array: Array) -> None:
        device: Any = self.device(self.signature(array)[3], None)
        with device.current():
            if self.is_capturing(stream := self.stream(array, device)):
                raise AutotuneError(CAPTURE_ADVICE)
            device.synchronize(stream)
            device.collect_garbage()

    def store_of(self, array: Array, device: Device, stream: Stream) -> Array:
        return array if self.ready_address(array) else self.snapshot(array)

    def writable_in_place(self, out: Array, buffers: Buffers, read_bytes: Mapping[str, int]) -> bool:
        if not (start := self.ready_address(out)):
            return False
        end = start + out.nbytes
        for name, nbytes in read_bytes.items():
            if (
                name in buffers
                and start - nbytes < buffers[name] < end
                and (name != "residual" or buffers[name] != start)
            ):
                return False
        return True

    def span(self, view: Array, lowest: int, end: int, device: Device) -> Span:
        start = self.handle(view) + lowest
        return Span(start - start % ALIGNMENT, start % ALIGNMENT, view)


class TorchCudaArrays(TorchTensors, _CudaArrays):
    def __init__(self) -> None:
        TorchTensors.__init__(self)
        _CudaArrays.__init__(self)
        # The public call builds a Stream object, which would take half the time that a whole call may.
        public = lambda ordinal: self._torch.cuda.current_stream(ordinal).cuda_stream  # noqa: E731
        self._current_stream = getattr(self._torch._C, "_cuda_getCurrentRawStream", public)

    def ready_address(self, array: Array) -> int | None:
        try:
            address = array.data_ptr()
        except RuntimeError:
            self.signature(array)  # names the cause
            raise
        return address if not address % ALIGNMENT and array.is_contiguous() else None

    def stream(self, array: Array, device: Device) -> Stream:
        return self._current_stream(array.get_device())

    def handle(self, store: Array) -> Handle:
        return store.data_ptr()

    def scratch(self, nbytes: int, like: Array, device: Device) -> Array:
        return like.new_empty(nbytes, dtype=self._torch.uint8)

    def share(self, owner: object, stores: list[Any], device: Any) -> None:
        for store in stores:
            store.record_stream(self._torch.cuda.current_stream(store.device))

    def span(self, view: Array, lowest: int, end: int, device: Device) -> Span:
        if view.is_conj() or view.is_neg():
            raise WorkloadError(LAZY_VIEW)
        return _CudaArrays.span(self, view, lowest, end, device)


class CuPyArrays(_CudaArrays):
    library = "CuPy"
    identifying = ("shape", "dtype", "data.device_id")

    def __init__(self) -> None:
        import cupy

        super().__init__()
        self._cupy = cupy

    def signature(self, array: Array) -> Signature:
        return self, array.shape, array.dtype, array.data.device_id

    def ready_address(self, array: Array) -> int | None:
        address = array.data.ptr
        return address if not address % ALIGNMENT and array.flags.c_contiguous else None

    def stream(self, array: Array, device: Device) -> Stream:
        return self._cupy.cuda.get_current_stream(array.data.device_id).ptr

    def handle(self, store: Array) -> Handle:
        return store.data.ptr

    def scratch(self, nbytes: int, like: Array, device: Device) -> Array:
        return self._cupy.ndarray(nbytes, "uint8")

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return self._cupy.ndarray(shape, like.dtype)

    def empty_as(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        with like.device:
            return self._cupy.ndarray(shape, numpy_dtype(dtype))

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        with like.device:
            return self._cupy.zeros(shape, like.dtype)

    def snapshot(self, array: Array) -> Array:
        with array.device:  # CuPy copies to the current one
            return array.copy(order="C")

    def share(self, owner: object, stores: list[Any], device: Any) -> None:
        device.free_when_idle(owner, list.clear, list(stores))
