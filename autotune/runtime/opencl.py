"""An OpenCL device."""

import ctypes
import math
import os
import re
import shutil
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import platformdirs
import pyopencl as cl
from numpy.typing import NDArray

from autotune.runtime import pocl_cache, pocl_cpu, pocl_header, pocl_threads
from autotune.runtime.base import Call, Timer, check_parameters, parameter_form, refuse_fork
from autotune.runtime.cache import cached
from autotune.runtime.memory import host_bytes
from autotune.spec.device import DeviceInfo
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import AutotuneError, CompileError, DeviceError, DeviceMemoryError
from autotune.spec.program import Launch
from autotune.spec.sizes import Sizes, evaluator

_OPTIONS = ["-w"]
_THREADS_SETTING = "AUTOTUNE_OPENCL_THREADS"
_POCL_OPTIONS = ["-cl-std=CL1.2"]  # the standard's default; PoCL would parse the much longer headers of 3.0
# OpenCL tells neither a device's bandwidth nor, on NVIDIA, its last-level cache. These only steer estimates,
# and how many input sets a timing rotates through.
_BYTES_PER_SECOND_PER_UNIT = {"cpu": 1e10, "gpu": 2e10}
_GPU_CACHE_BYTES_PER_UNIT = 512 << 10
_RESERVED_LOCAL_BYTES = 64  # some drivers keep a few for themselves
_WARNING_FILTERS = threading.Lock()
_STARTING = threading.Lock()
_DEVICE_UUID = 0x106A  # of cl_khr_device_uuid, which PyOpenCL does not know
_OLDEST_DRIVER_FOR_PTX = 580  # no standard promises it, so older ones than were tried get plain OpenCL


def all_devices() -> list[Any]:
    """Real devices first, so that a simulator does not shift their numbers."""
    with _STARTING:
        return _start()[0]


@cache
def _start() -> tuple[list[Any], int]:
    """The devices, and the process that started their drivers."""
    devices, earlier = [], pocl_threads.native_threads()
    with pocl_cache.private_cache(), suppress(cl.Error):  # no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # or one with no device
                devices += platform.get_devices()
    started = pocl_threads.native_threads() - earlier
    if any(_is_pocl(each) and each.max_compute_units == len(started) for each in devices):  # so no other driver's
        pocl_threads.pin(started)
    return sorted(devices, key=is_simulator), os.getpid()


def identity(device: Any) -> str | None:
    if _class_of(device) == "cpu":
        return "cpu"
    if "cl_khr_device_uuid" not in device.extensions:
        return None
    uuid, ask = ctypes.create_string_buffer(16), ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
    return (
        None if ask(ctypes.c_void_p(device.int_ptr), _DEVICE_UUID, ctypes.c_size_t(16), uuid, None) else uuid.raw.hex()
    )


def is_simulator(device: Any) -> bool:
    return "Oclgrind" in device.platform.name


def _is_pocl(device: Any) -> bool:
    return "Portable Computing Language" in device.platform.name


def _class_of(device: Any) -> str:
    return "gpu" if device.type & cl.device_type.GPU else "cpu" if device.type & cl.device_type.CPU else "other"


def _defect(device: Any, compiles: bool = True) -> str | None:
    """Why our kernels cannot run on it. Only binaries are loaded, unless it `compiles`."""
    if (version := re.match(r"OpenCL 1\.[01]\b", device.version)) is not None:
        return f"{device.name.strip()} has {version[0]}, and 1.2 is needed"
    if not (device.available and device.compiler_available):
        return f"the driver says that {device.name.strip()} is unavailable, or has no compiler"
    links = _class_of(device) == "cpu" and _is_pocl(device) and (compiles or not pocl_cache.runs_as_compiled())
    if links and not (shutil.which("ld") and shutil.which("gcc")):
        # Without them PoCL aborts the process at its first launch.
        return "PoCL links its kernels with ld and gcc's libraries: install gcc and binutils"
    if _is_pocl(device) and pocl_cpu.cannot_compile(device):
        return f"PoCL {device.driver_version} is too old to know this processor: install a newer one, or pyopencl[pocl]"
    return None


def preferred(classes: Sequence[str]) -> list[int]:
    """The numbers of the real devices of those classes, in that order, and with any that cannot be used last."""
    real = [device for device in all_devices() if not is_simulator(device)]
    numbers = [number for wanted in classes for number, device in enumerate(real) if _class_of(device) == wanted]
    return sorted(numbers, key=lambda number: bool(_defect(real[number])))


def _most_threads(device: Any) -> int:
    most = min(device.max_work_group_size, device.max_work_item_sizes[0])
    text = os.environ.get(_THREADS_SETTING, "").strip() or str(most)
    if not (text.isdecimal() and int(text)):
        raise AutotuneError(f"{_THREADS_SETTING} must be a positive whole number, not {text!r}")
    return min(most, int(text))


def _ptx_capability(device: Any) -> int:
    """Zero unless its compiler is known to take inline PTX."""
    major = device.driver_version.partition(".")[0]
    if device.platform.name != "NVIDIA CUDA" or not major.isdecimal() or int(major) < _OLDEST_DRIVER_FOR_PTX:
        return 0
    return int(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)


def describe(device: Any, compiles: bool = True) -> DeviceInfo:
    if defect := _defect(device, compiles):
        raise DeviceError(defect)
    cpu, units = _class_of(device) == "cpu", device.max_compute_units
    return DeviceInfo(
        kind="opencl",
        name=device.name.strip(),
        compute_units=units,
        max_threads=_most_threads(device),
        shared_bytes=device.local_mem_size - _RESERVED_LOCAL_BYTES,
        cache_bytes=max(device.global_mem_cache_size, 0 if cpu else units * _GPU_CACHE_BYTES_PER_UNIT),
        clock_hz=max(device.max_clock_frequency, 500) * 1e6,
        bytes_per_second=units * _BYTES_PER_SECOND_PER_UNIT["cpu" if cpu else "gpu"],
        is_cpu=cpu,
        vector_lanes=min(16, max(4, device.native_vector_width_float)) if cpu else 1,
        capability=_ptx_capability(device),
        driver=f"{device.platform.name} {device.driver_version}",
        has_float64="cl_khr_fp64" in device.extensions,
    )


def _translated(error: Exception) -> DeviceError:
    is_memory = getattr(error, "code", None) in (
        cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
        cl.status_code.OUT_OF_HOST_MEMORY,
        cl.status_code.INVALID_BUFFER_SIZE,
    )
    return (DeviceMemoryError if is_memory else DeviceError)(f"OpenCL reports {error}")


def _from_first_error(message: str) -> str:
    """PyOpenCL puts lines of its own before the compiler's, and a short summary would show only those."""
    first = re.search(r"^.*\berror:", message, re.MULTILINE)
    return message[first.start() :] if first else message


@contextmanager
def _quietly() -> Iterator[None]:
    """NVIDIA's compiler prints remarks despite -w, and PyOpenCL would warn of them."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        yield


@contextmanager
def _held_back(queue: Any) -> Iterator[None]:
    """What is enqueued within starts only at the end."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, [gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


@cache
def _spare_unwritable_home() -> None:
    """PyOpenCL opens a cache in the home folder with its first kernel, and fails if it cannot."""
    try:
        (folder := platformdirs.user_cache_path("pytools")).mkdir(parents=True, exist_ok=True)
        pocl_cache.check_room(folder)
    except OSError:
        cl._PYOPENCL_NO_CACHE = True


class _Allocation:
    def __init__(self, buffer: Any) -> None:
        self.handle = buffer

    def part(self, offset: int, nbytes: int) -> Any:
        return self.handle.get_sub_region(offset, nbytes)


class Borrowed(_Allocation):
    """Host memory that a CPU's kernels use where it lies, for one call."""

    def __init__(self, queue: Any, data: NDArray[np.uint8], writes: bool) -> None:
        self._queue, self._data = queue, data
        access = cl.mem_flags.READ_WRITE if writes else cl.mem_flags.READ_ONLY
        super().__init__(cl.Buffer(queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=data))

    def written(self) -> NDArray[np.uint8]:
        """A driver may work on a copy, until the buffer is read to its own address."""
        cl.enqueue_copy(self._queue, self._data, self.handle)
        return self._data

    def __del__(self) -> None:
        with suppress(cl.Error):
            self._queue.finish()  # after an interrupt, kernels may still be using it


def _must_take(launch: Launch, position: int) -> str:
    return f"kernel {launch.name} must take {parameter_form(launch, position, 'a __global pointer')}"


def _check_scalars(launch: Launch, kernel: Any) -> None:
    """Given for a pointer, a scalar of eight bytes would crash the driver. A binary need not name its parameters."""
    for position, dtype in launch.by_value.items():
        if SIZES[dtype] == 8 and launch.is_hand_written:
            with suppress(cl.Error):
                kernel.set_arg(position, cl.LocalMemory(8))  # a size with no value, which only a pointer accepts
                raise CompileError(_must_take(launch, position))


class _Kernel:
    def __init__(self, launch: Launch, kernel: Any, lease: pocl_cache.Lease | None) -> None:
        check_parameters(launch, kernel.num_args)
        _check_scalars(launch, kernel)
        self._kernel, self._launch, self._lease = kernel, launch, lease
        self._size = evaluator([blocks * threads for blocks, threads in zip(launch.grid, launch.block, strict=True)])
        self._scalars = evaluator(launch.scalars)
        self._lock = threading.Lock()  # arguments are state of the kernel object

    def launch(self, arguments: tuple[Any, ...], stream: Any, sizes: Sizes | None = None) -> Any:
        """Returns its event."""
        if not (size := self._size(sizes or {}))[0]:
            return None
        with self._lock:
            for position, buffer in enumerate((*arguments, *map(np.int64, self._scalars(sizes or {})))):
                try:
                    self._kernel.set_arg(position, buffer)
                except cl.LogicError as error:
                    raise CompileError(f"{_must_take(self._launch, position)} ({error})") from None
            try:
                return cl.enqueue_nd_range_kernel(stream, self._kernel, size, self._launch.block)
            except cl.Error:
                self._check_threads(stream.device)
                raise

    def _check_threads(self, device: Any) -> None:
        """A kernel's own limit can be below the device's. Not asked beforehand, as some drivers run more than it."""
        most = self._kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        if (threads := math.prod(self._launch.block)) > most:
            raise DeviceError(
                f"the driver allows {self._launch.name} {most} threads a work-group, and its config has {threads}: "
                f"tune the workload on this device, or set {_THREADS_SETTING}={most}"
            ) from None


class OpenCLDevice:
    def __init__(self, device: Any, context: Any = None) -> None:
        self.info = describe(device, compiles=False)
        self._device, self._starter = device, _start()[1]
        refuse_fork(self._starter)
        _spare_unwritable_home()
        self.memory_bytes = host_bytes() if self.info.is_cpu else device.global_mem_size
        model = pocl_cpu.correct_model(device)
        self.binary_format = f"{self.info.name} {device.version} {device.platform.version} {self.info.driver} {model}"
        self.part_alignment = max(1024, device.mem_base_addr_align // 8)  # Apple and Mesa ask for 4096
        self.context = context or cl.Context([device])

    def is_current(self) -> bool:
        return False

    @contextmanager
    def current(self) -> Iterator[None]:
        refuse_fork(self._starter)
        try:
            yield
        except cl.Error as error:
            raise _translated(error) from error

    @cached_property
    def stream(self) -> Any:
        return cl.CommandQueue(self.context, self._device)

    def _build(self, source: str, *options: str) -> bytes:
        with _quietly():
            program = cl.Program(self.context, source).build([*_OPTIONS, *options], [self._device], cache_dir=False)
        binary = bytes(program.binaries[program.devices.index(self._device)])
        pocl_cache.lease(binary)  # it ends at once, so the build's files can go
        return binary

    def compile(self, source: str) -> bytes:
        options = _POCL_OPTIONS if _is_pocl(self._device) else []

        def build() -> bytes:
            if defect := _defect(self._device):
                raise DeviceError(defect)
            can_skip_header = options and self._device.driver_version.startswith("3.0")
            if can_skip_header and (lean := pocl_header.with_declarations(source)):
                with suppress(cl.Error):  # only a build with the whole header can refuse a source
                    return self._build(lean, *options, pocl_header.SKIP_HEADER)
            try:
                return self._build(source, *options)
            except cl.Error as error:
                raise CompileError(_from_first_error(str(error))) from None

        return cached(self.binary_format, source, build)

    def load(self, launch: Launch, binary: bytes) -> _Kernel:
        lease = pocl_cache.lease(binary)
        with _quietly():
            program = cl.Program(self.context, [self._device], [binary]).build(_OPTIONS, [self._device])
        try:
            kernel = cl.Kernel(program, launch.name)
        except cl.LogicError:
            found = program.kernel_names.replace(";", ", ") or "none"
            raise CompileError(f"the source has no kernel named {launch.name}; it has {found}") from None
        needed = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, self._device)
        if needed > (most := self.info.shared_bytes + _RESERVED_LOCAL_BYTES):  # PoCL would overrun it
            raise CompileError(f"kernel {launch.name} needs {needed} bytes of local memory, and the device has {most}")
        return _Kernel(launch, kernel, lease)

    def collect_garbage(self) -> None:
        """PyOpenCL frees at once."""

    def allocate(self, nbytes: int) -> _Allocation:
        if nbytes > (most := self._device.max_mem_alloc_size):
            raise DeviceMemoryError(
                f"a buffer of {nbytes / 2**20:,.0f} MB is needed, and {self.info.name} allows {most >> 20:,} MB in one"
            )
        return _Allocation(cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(1, nbytes)))

    def view(self, data: NDArray[np.uint8]) -> _Allocation:
        """Of host memory that will not change, which a CPU then reads where it lies."""
        return _Allocation(cl.Buffer(self.context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=data))

    def borrow(self, data: NDArray[np.uint8], writes: bool) -> Borrowed:
        return Borrowed(self.stream, data, writes)

    def by_value(self, data: bytes) -> bytes:
        return data

    def upload(self, target: Any, data: NDArray[np.uint8]) -> None:
        cl.enqueue_copy(self.stream, target, data)

    def download(self, source: Any, nbytes: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        cl.enqueue_copy(self.stream, data, source)
        return data

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        cl.enqueue_copy(self.stream, target, source, byte_count=nbytes)

    def fill(self, target: Any, byte: int, nbytes: int) -> None:
        cl.enqueue_fill_buffer(self.stream, target, np.full(64 if nbytes % 64 == 0 else 1, byte, np.uint8), 0, nbytes)

    def synchronize(self, stream: Any) -> None:
        stream.finish()

    def timer(self, enqueue: Callable[[Any], None]) -> Timer:
        def seconds(reset: Callable[[], None] = lambda: None) -> float:
            reset()
            self.stream.finish()
            if self.info.is_cpu:  # the host shares the cores
                with _held_back(self.stream):
                    enqueue(self.stream)
                    start = time.perf_counter()
            else:
                start = time.perf_counter()
                enqueue(self.stream)
            self.stream.finish()
            return time.perf_counter() - start

        return seconds

    def time_in_turns(self, timers: Sequence[Timer]) -> list[float]:
        return [timer() for timer in timers]

    def profile(self, calls: Sequence[Call], sizes: Sizes, rounds: int) -> list[float]:
        """On a CPU the gap before a kernel counts as its own. On a GPU that gap is the host's."""
        queue, samples = cl.CommandQueue(self.context, self._device, cl.command_queue_properties.PROFILING_ENABLE), []
        self.stream.finish()
        for _ in range(rounds + 1):  # the first warms up
            with _held_back(queue) if self.info.is_cpu else nullcontext():
                events = [kernel.launch(arguments, queue, sizes) for kernel, arguments in calls]
            queue.finish()
            starts, ends = [each.profile.start for each in events], [each.profile.end for each in events]
            samples.append(np.subtract(ends, starts[:1] + ends[:-1] if self.info.is_cpu else starts))
        return [float(nanoseconds) / 1e9 for nanoseconds in np.median(samples[1:], axis=0)]
