"""`autotune.load_network`."""

import math
import os
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from autotune.execute.executor import Executor
from autotune.execute.kernels import compile_in_parallel
from autotune.networks.compiled import CompiledNetwork
from autotune.networks.network_file import NetworkFile
from autotune.runtime.base import Device
from autotune.runtime.targets import open_device, resolve
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import AutotuneWarning, CompileError, DeviceError, DeviceMemoryError
from autotune.spec.program import Program


class SavedNetwork(CompiledNetwork):
    def executor_on(self, device: Device) -> Executor:
        if device is not self._device:
            import_module("autotune.ops")  # which lends PyOpenCL's arrays their copy of a view
        return super().executor_on(device)


def load_network(path: str | os.PathLike[str], target: str | None = None) -> CompiledNetwork:
    """Opens what a network's `save` wrote. The file holds code that will run, so it must come from someone you trust.

    The default target is the first device of the sort that it was saved on.
    """
    file = NetworkFile(Path(path))
    origin = f"{path} was saved on {file.device.name} ({file.device.kind})"
    try:
        chosen = resolve(target or _target_like(file.device))
    except DeviceError as error:
        raise DeviceError(f"{origin}, and {error}") from None
    device = open_device(chosen)

    def refusal(reason: object) -> DeviceError:
        remedy = "Load the model on this device, and save it there"
        return DeviceError(f"{origin}, and cannot run on {device.info.name} ({chosen}): {reason}. {remedy}")

    def network(binaries: Sequence[bytes]) -> CompiledNetwork:
        return SavedNetwork(file.inputs, file.outputs, file.program, binaries, file.constants, chosen)

    if reason := _obstacle(file.program, file.device, device.info):
        raise refusal(reason)
    if device.binary_format == file.binary_format:
        try:
            return network(file.binaries)
        except DeviceMemoryError:
            raise
        except (DeviceError, CompileError):
            pass  # only a driver can tell that it is too old for a binary
    try:
        with device.current():
            recompiled = network(compile_in_parallel(device, file.program))
    except DeviceMemoryError:
        raise
    except (DeviceError, CompileError) as error:
        first = next((line for line in str(error).splitlines() if "error" in line), error)
        raise refusal(f"its kernels must be compiled again, and that failed: {first}") from error
    message = f"{origin}, so its kernels were compiled again for {device.info.name} and its driver"
    warnings.warn(f"{message}: save it here to load faster", AutotuneWarning, stacklevel=2)
    return recompiled


def _target_like(saved: DeviceInfo) -> str:
    return "opencl:cpu" if saved.is_cpu else saved.kind


def _obstacle(program: Program, saved: DeviceInfo, device: DeviceInfo) -> str | None:
    """What a compiler would let through. It finds the instructions that a device lacks by itself."""
    if saved.kind != device.kind:
        return f"its kernels are written for {saved.kind}"
    if saved.is_cpu and not device.is_cpu:
        return "its kernels are written for a CPU, and make loads that only a CPU need not align"
    for launch in program.run:
        if saved.capability and not device.capability and "asm" in launch.source:
            return f"kernel {launch.name} has NVIDIA's PTX instructions"
        if (threads := math.prod(launch.block)) > device.max_threads:
            return f"kernel {launch.name} has {threads} threads a block, and the limit is {device.max_threads}"
        if (needed := launch.shared_bytes) > device.shared_bytes:
            return f"kernel {launch.name} needs {needed} bytes of shared memory, and the limit is {device.shared_bytes}"
        if launch.cluster > 1 and device.capability < 90:
            return f"kernel {launch.name} runs in clusters, which need sm_90"
    return None
