"""What operators need from a kind of array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, NamedTuple

from autotune.runtime.base import Buffers, Device, Handle, Stream
from autotune.runtime.targets import resolve
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import WorkloadError

CAPTURE_ADVICE = "a constant cannot be made or packed while a CUDA graph is being captured: make the call once before"
LAZY_VIEW = "the tensor's values differ from its memory's: use resolve_conj() and resolve_neg()"

Array = Any
Signature = tuple["Kind", tuple[int, ...], Any, Any]  # kind, shape, the library's dtype, and where the array lives


class Span(NamedTuple):
    """The memory of a strided view."""

    handle: Handle  # aligned
    offset: int  # in bytes, from the handle to the lowest element
    owner: object


class Kind(ABC):
    """A *store* is device memory: a dense, aligned array of the library's, or else an allocation of ours."""

    library: str
    identifying: tuple[str, ...]  # the attributes that an array's signature depends on
    read_strides: Callable[[Array], tuple[int, ...]] = attrgetter("strides")
    is_cuda = False
    is_on_device = True
    copy_view: ClassVar[Callable[[Array, Array], Array]]  # `ops` lends its copy to a library that has none

    @abstractmethod
    def signature(self, array: Array) -> Signature: ...

    @abstractmethod
    def device(self, where: Any, target: str | None) -> Device: ...

    @abstractmethod
    def stream(self, array: Array, device: Device) -> Stream: ...

    @abstractmethod
    def store_of(self, array: Array, device: Device, stream: Stream) -> Any:
        """The array itself where a kernel can read it, otherwise a copy."""

    @abstractmethod
    def handle(self, store: Any) -> Handle: ...

    @abstractmethod
    def scratch(self, nbytes: int, like: Array, device: Device) -> Any: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], like: Array) -> Array: ...

    @abstractmethod
    def empty_as(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array: ...

    @abstractmethod
    def span(self, view: Array, lowest: int, end: int, device: Device) -> Span:
        """`lowest` and `end` are in bytes from the view's first element."""

    @abstractmethod
    def snapshot(self, array: Array) -> Array: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], like: Array) -> Array: ...

    def on_host(self, array: Array) -> Any:
        """Its values as a NumPy array, which may share its memory."""
        return array.get()

    def constant_store(self, array: Array, device: Device, stream: Stream) -> Any:
        """For a snapshot."""
        return self.store_of(array, device, stream)

    def borrowed(self, array: Array, device: Any, writes: bool = False) -> Any:
        """A store in a host array's own memory, for a CPU, or None."""
        return None

    def output_store(self, result: Array, device: Device, stream: Stream) -> Any:
        return result

    def deliver(self, store: Any, result: Array, device: Device, stream: Stream) -> None:
        """Makes what a kernel wrote to `store` the contents of `result`."""
        if store is not result:
            self.assign(result, store)

    def assign(self, out: Array, values: Array) -> None:
        """From a dense array of the same shape and type."""
        out[...] = values

    def address(self, array: Array) -> tuple[object, int]:
        """Of an array on a device: the memory that it lies in, and the byte at which it starts."""
        return None, self.handle(array)

    def ready_address(self, array: Array) -> int | None:
        """A shortcut past `store_of`, for a CUDA array that is its own store."""
        return None

    def writable_in_place(self, out: Array, buffers: Buffers, read_bytes: Mapping[str, int]) -> bool:
        """Whether a kernel can write `out` while it reads those buffers.

        `out` may be exactly the residual: the element that a thread reads is the one that it then writes.
        """
        return False

    def check_gradients_off(self) -> None:
        """For a call with an array that wants gradients."""
        return

    def strides(self, array: Array) -> tuple[int, ...]:
        """In the library's own unit."""
        return array.strides

    def check_out(self, out: Array, name: str = "out") -> None:
        strides = self.strides(out)
        if 0 in strides and 0 not in out.shape and any(n > 1 for n, s in zip(out.shape, strides, strict=True) if not s):
            raise WorkloadError(f"{name} is a broadcast view, whose elements share memory")

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return array.strides

    def dtype_name(self, dtype: Any) -> str:
        return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"

    def await_array(self, array: Array) -> None:
        """Waits for the work on the array's stream."""
        return

    def share(self, owner: object, stores: list[Any], device: Any) -> None:
        """Keeps the allocator from reusing `stores`, once `owner` goes, while the current stream still reads them."""
        return

    def is_capturing(self, stream: Stream) -> bool:
        return False

    def check_target(self, target: str | None, kind: str, is_same: Callable[[int], bool]) -> None:
        """Device arrays are used where they are, so a target can only agree with them."""
        if target is not None and str(target).strip().lower() != kind:
            named = resolve(target)
            if named.kind != kind or not is_same(named.number):
                raise WorkloadError(f"target={target!r} is not the device that holds these {self.library} arrays")


class TorchTensors(Kind):
    library = "PyTorch"
    identifying = ("shape", "dtype", "device", "requires_grad")
    read_strides = methodcaller("stride")

    def __init__(self) -> None:
        import torch

        self._torch = torch

    def signature(self, array: Array) -> Signature:
        if array.layout != self._torch.strided or array.is_nested:
            raise WorkloadError("a tensor is sparse or nested, but operators need dense ones: use to_dense()")
        if array.requires_grad:
            self.check_gradients_off()
        return self, array.shape, array.dtype, array.device

    def check_gradients_off(self) -> None:
        if self._torch.is_grad_enabled():
            raise WorkloadError("a tensor needs a gradient, but operators are for inference: use torch.no_grad()")

    def strides(self, array: Array) -> tuple[int, ...]:
        try:
            return array.stride()
        except RuntimeError:
            self.signature(array)  # names the cause
            raise

    def check_out(self, out: Array, name: str = "out") -> None:
        super().check_out(out, name)
        self._torch.autograd.graph.increment_version(out)  # autograd cannot see a kernel's write

    def dtype_name(self, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride * array.itemsize for stride in self.strides(array))

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return like.new_empty(*shape) if shape else like.new_empty(())  # a tuple takes longer to parse

    def empty_as(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return like.new_empty(shape, dtype=getattr(self._torch, dtype))

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        return like.new_zeros(shape)

    def on_host(self, array: Array) -> Any:
        self.signature(array := array.detach())
        data = array.cpu().resolve_conj().resolve_neg().reshape(-1).contiguous().view(self._torch.uint8).numpy()
        return data.view(numpy_dtype(self.dtype_name(array.dtype))).reshape(tuple(array.shape))

    def snapshot(self, array: Array) -> Array:
        return array.detach().clone(memory_format=self._torch.contiguous_format)
