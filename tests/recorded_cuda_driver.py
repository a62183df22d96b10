"""A CUDA device with no card behind it. Its driver notes what reaches a stream, and runs nothing."""

import ctypes
import itertools
from contextlib import contextmanager

from cuda.bindings import driver
from helpers import H100

from autotune.runtime import cuda, cuda_tensor_map, targets

_IDLE = """DeviceGet DevicePrimaryCtxRetain CtxGetCurrent CtxPushCurrent CtxPopCurrent CtxSynchronize FuncSetAttribute
ThreadExchangeStreamCaptureMode ModuleUnload MemPoolCreate MemPoolSetAttribute MemFreeAsync MemcpyHtoDAsync
StreamSynchronize GraphDestroy GraphExecDestroy EventDestroy EventCreate"""


def _word(address):
    return ctypes.c_uint64.from_address(address)


def recorded_device(monkeypatch):
    """The device, and a list of (stream, what, *details). A tensor map shows as the address that it holds."""
    calls, captures, handles, load = [], {}, itertools.count(1 << 40, 1 << 30), cuda.CudaDevice.load

    def note(stream, *call):
        captures.get(stream, calls).append((stream, *call))

    def launch(config, function, table, extra):
        arguments = (_word(_word(table + 8 * at).value).value for at in range(len(function.arguments)))
        note(int(config.hStream), function.name, *arguments)

    def encode(pointer, dtype, rank, address, *layout):
        _word(pointer.value).value = address.value
        return 0

    functions = dict.fromkeys(_IDLE.split(), lambda *_: 1) | {
        "DeviceTotalMem": lambda _: 80 << 30,
        "StreamCreate": lambda _: next(handles),
        "MemAllocFromPoolAsync": lambda *_: next(handles),
        "ModuleLoadData": lambda launch: launch,
        "ModuleGetFunction": lambda launch, name: launch,
        "TensorMapReplaceAddress": lambda encoded, address: setattr(_word(encoded.getPtr()), "value", address),
        "LaunchKernelEx": launch,
        "StreamBeginCapture": lambda stream, mode: captures.setdefault(stream, []),
        "StreamIsCapturing": captures.__contains__,
        "StreamEndCapture": captures.pop,
        "GraphInstantiate": lambda graph, flags: [call[1:] for call in graph],
        "GraphLaunch": lambda graph, stream: note(stream, "graph", graph),
        "MemcpyDtoDAsync": lambda target, source, nbytes, stream: note(stream, "copy", target, source, nbytes),
        "EventRecord": lambda event, stream: note(stream, "record"),
        "StreamWaitEvent": lambda stream, event, flags: note(stream, "wait"),
    }
    for name, function in functions.items():
        monkeypatch.setattr(driver, f"cu{name}", lambda *arguments, function=function: (0, function(*arguments)))
    monkeypatch.setattr(cuda_tensor_map, "_encoder", lambda name: encode)
    for name in ("describe", "_card"):
        monkeypatch.setattr(cuda, name, lambda ordinal: H100)
    monkeypatch.setattr(cuda.CudaDevice, "compile", lambda self, source: b"")
    monkeypatch.setattr(cuda.CudaDevice, "load", lambda self, launch, binary: load(self, launch, launch))
    return cuda.CudaDevice(0), calls


@contextmanager
def recorded_target(monkeypatch):
    """Makes such a device the target `cuda`, and gives its calls."""
    _, calls = recorded_device(monkeypatch)
    monkeypatch.setattr(cuda, "device_count", lambda: 1)
    monkeypatch.setattr(driver, "cuMemcpyDtoHAsync", lambda to, _, nbytes, stream: (0, ctypes.memset(to, 0, nbytes)))
    _forget_targets()
    try:
        yield calls
    finally:
        _forget_targets()


def _forget_targets():
    targets.resolve.cache_clear()
    targets.open_device.cache_clear()
