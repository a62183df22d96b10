"""PyOpenCL arrays: used in place, in their own context and on their own queue."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import pyopencl as cl
import pyopencl.array

from autotune.execute.arrays.base import Array, Kind, Signature, Span
from autotune.runtime.base import Buffers, Device, Handle, Stream
from autotune.runtime.opencl import OpenCLDevice, all_devices
from autotune.spec.dtypes import numpy_dtype
from autotune.spec.errors import WorkloadError


@lru_cache(maxsize=16)
def _device(context: Any, device: Any) -> OpenCLDevice:
    return OpenCLDevice(device, context)


def _buffer(array: Array) -> Any:
    """Also for memory from a pool, or shared virtual memory."""
    data = array.base_data
    if isinstance(data, cl.SVMPointer):
        return data.as_buffer(array.context)
    return data if isinstance(data, cl.Buffer) else cl.Buffer.from_int_ptr(data.int_ptr)


def _wait_for(array: Array, stream: Stream) -> None:
    if events := list(array.events) + ([cl.enqueue_marker(array.queue)] if array.queue != stream else []):
        for queue in {event.command_queue for event in events} - {None, stream}:
            queue.flush()  # or else it need never start
        cl.enqueue_barrier(stream, events)


def _root(buffer: Any) -> tuple[Any, int]:
    """The buffer that a sub-buffer is part of, and where in it."""
    parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return (buffer, 0) if parent is None else (parent, buffer.get_info(cl.mem_info.OFFSET))


class OpenCLArrays(Kind):
    library = "PyOpenCL"
    identifying = ("shape", "dtype", "queue")

    def signature(self, array: Array) -> Signature:
        queue = array.queue
        if queue is None:
            raise WorkloadError("a PyOpenCL array has no queue: use array.with_queue(queue)")
        return self, array.shape, array.dtype, (array.context, queue.device)

    def device(self, where: Any, target: str | None) -> Device:
        self.check_target(target, "opencl", lambda number: all_devices()[number] == where[1])
        return _device(*where)

    def stream(self, array: Array, device: Device) -> Stream:
        if array.queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
            raise WorkloadError("out-of-order queues are not supported: use array.with_queue() with an ordinary one")
        return array.queue

    def store_of(self, array: Array, device: Device, stream: Stream) -> Array:
        if array.offset or not array.flags.c_contiguous:
            array = self.snapshot(array)
        _wait_for(array, stream)
        return array

    def handle(self, store: Array) -> Handle:
        return _buffer(store)

    def scratch(self, nbytes: int, like: Array, device: Device) -> Array:
        return cl.array.empty(like.queue, nbytes, "uint8")  # a pool would reuse it while kernels run

    def empty(self, shape: tuple[int, ...], like: Array) -> Array:
        return cl.array.empty(like.queue, shape, like.dtype, allocator=like.allocator)

    def empty_as(self, shape: tuple[int, ...], dtype: str, like: Array) -> Array:
        return cl.array.empty(like.queue, shape, numpy_dtype(dtype), allocator=like.allocator)

    def zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        return cl.array.zeros(like.queue, shape, like.dtype, allocator=like.allocator)

    def snapshot(self, array: Array) -> Array:
        copy = cl.array.empty(array.queue, array.shape, array.dtype)  # from no pool, as `scratch`
        if not array.flags.c_contiguous:  # PyOpenCL cannot copy such a view itself
            return Kind.copy_view(array, copy)
        if array.size:
            _wait_for(array, array.queue)
            place = {"src_offset": array.offset, "byte_count": array.nbytes}
            copy.add_event(cl.enqueue_copy(array.queue, copy.base_data, _buffer(array), **place))
        return copy

    def on_host(self, array: Array) -> Any:
        return self.snapshot(array).get()

    def await_array(self, array: Array) -> None:
        array.queue.finish()

    def check_out(self, out: Array, name: str = "out") -> None:
        if not out.flags.c_contiguous:
            raise WorkloadError(f"a PyOpenCL {name} must be C-contiguous")

    def writable_in_place(self, out: Array, buffers: Buffers, read_bytes: Mapping[str, int]) -> bool:
        if isinstance(out.base_data, cl.SVMPointer):  # its buffers do not show what they overlap
            return False
        root = _root(_buffer(out))[0]
        overlapping = [name for name in read_bytes.keys() & buffers if _root(buffers[name])[0] == root]
        return not out.offset and all(name == "residual" and buffers[name] == _buffer(out) for name in overlapping)

    def address(self, array: Array) -> tuple[object, int]:
        if isinstance(array.base_data, cl.SVMPointer):
            return None, array.base_data.svm_ptr + array.offset
        root, origin = _root(_buffer(array))
        return root, origin + array.offset

    def output_store(self, result: Array, device: Device, stream: Stream) -> Array:
        return self.store_of(result, device, stream)  # waits for its other queue, if any

    def deliver(self, store: Array, result: Array, device: Device, stream: Stream) -> None:
        if store is not result:
            _wait_for(result, stream)
            place = {"dst_offset": result.offset, "byte_count": result.nbytes}
            cl.enqueue_copy(stream, _buffer(result), _buffer(store), **place)
        result.add_event(cl.enqueue_marker(stream))
        stream.flush()

    def assign(self, out: Array, values: Array) -> None:
        """PyOpenCL's own assignment knows neither bool nor the narrow floats."""
        if out.size:
            self.deliver(values, out, self.device(self.signature(values)[3], None), values.queue)

    def span(self, view: Array, lowest: int, end: int, device: Device) -> Span:
        _wait_for(view, view.queue)
        root, origin = _root(_buffer(view))
        start = origin + view.offset + lowest
        offset = start % (view.queue.device.mem_base_addr_align // 8)
        return Span(root.get_sub_region(start - offset, end - lowest + offset), offset, view)
