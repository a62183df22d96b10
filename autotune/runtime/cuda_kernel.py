"""A loaded CUDA kernel, with its arguments laid out once so that a launch only updates addresses."""

import ctypes
import threading
from typing import Any, cast

from cuda.bindings import driver

from autotune.runtime.base import check_parameters, parameter_form
from autotune.runtime.cuda_driver import ok
from autotune.runtime.cuda_tensor_map import EncodedMap
from autotune.spec.dtypes import SIZES
from autotune.spec.errors import CompileError
from autotune.spec.program import Launch, TensorMap
from autotune.spec.sizes import Sizes, evaluator, highest, varies


def _function(launch: Launch, module: Any) -> Any:
    found = driver.cuModuleGetFunction(module, launch.name.encode())
    if found[0] == driver.CUresult.CUDA_ERROR_NOT_FOUND:
        raise CompileError(f'the source has no extern "C" __global__ function named {launch.name}')
    function = ok(found)
    # Counting ends in a failed call, which compute-sanitizer would report for generated kernels too.
    if launch.is_hand_written and ok(driver.cuDriverGetVersion()) >= 12040:
        sizes: list[int] = []
        while not (parameter := driver.cuFuncGetParamInfo(function, len(sizes)))[0]:
            sizes.append(parameter[2])
        check_parameters(launch, len(sizes))
        for position, size in enumerate(sizes):
            if size != SIZES[launch.by_value.get(position, "uint64")]:
                raise CompileError(f"kernel {launch.name} must take {parameter_form(launch, position)}")
    return function


def _configure(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*map(highest, launch.grid), 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = (*launch.block, 1, 1)[:3]
    config.sharedMemBytes = launch.shared_bytes
    attributes = []
    if launch.dependent:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    if launch.cluster > 1:
        attributes.append(attribute := driver.CUlaunchAttribute())
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class CudaKernel:
    def __init__(self, launch: Launch, module: Any) -> None:
        self._function = _function(launch, module)
        if launch.shared_bytes:
            opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            ok(driver.cuFuncSetAttribute(self._function, opt_in, launch.shared_bytes))
        self._config, self._stream = _configure(launch), 0
        count = len(launch.arguments)
        self._last = (0,) * count
        self._addresses: Any = (ctypes.c_uint64 * count)()
        self._scalars: Any = (ctypes.c_int64 * len(launch.scalars))(*map(highest, launch.scalars))
        places = [ctypes.addressof(own) + 8 * i for own in (self._addresses, self._scalars) for i in range(len(own))]
        self._table = (ctypes.c_uint64 * len(places))(*places)
        self._table_address = ctypes.addressof(self._table)
        self._maps = {
            at: EncodedMap(recipe) for at, recipe in enumerate(launch.arguments) if isinstance(recipe, TensorMap)
        }
        for position, encoded in self._maps.items():
            self._table[position] = encoded.pointer
        self._varies, self._sizes = any(map(varies, launch.extents)), cast("Sizes | None", None)
        if self._varies:
            self._varying_maps = [(at, each) for at, each in self._maps.items() if each.varies]
            self._blocks, self._scalars_at = evaluator(launch.grid), evaluator(launch.scalars)
        self._lock = threading.Lock()  # the driver has copied the arguments when a launch returns

    def launch(self, addresses: tuple[int, ...], stream: int, sizes: Sizes | None = None) -> None:
        with self._lock:
            if self._varies and sizes is not self._sizes:
                assert sizes is not None
                [blocks] = self._blocks(sizes)
                if not blocks:
                    return
                self._config.gridDimX, self._scalars[:], self._sizes = blocks, self._scalars_at(sizes), sizes
                for position, encoded in self._varying_maps:
                    encoded.point_at(addresses[position], sizes)
            if addresses != self._last:
                for position, encoded in self._maps.items():
                    if addresses[position] != encoded.address:
                        encoded.point_at(addresses[position], sizes)
                self._addresses[:] = addresses
                self._last = addresses
            if stream != self._stream:
                self._config.hStream, self._stream = driver.CUstream(stream), stream
            result = driver.cuLaunchKernelEx(self._config, self._function, self._table_address, 0)
        if result[0]:
            ok(result)
