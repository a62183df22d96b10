"""A loaded CUDA kernel, with its arguments laid out once so that a launch only updates addresses."""

import ctypes
import threading
from operator import itemgetter
from typing import Any

from cuda.bindings import driver

from autotune.runtime.base import Buffers
from autotune.runtime.cuda_driver import ok
from autotune.spec.program import Launch, TensorMap

_DATA_TYPES = {"float32": "FLOAT32", "tf32": "TFLOAT32", "float16": "FLOAT16", "bfloat16": "BFLOAT16"}


def _encode(recipe: TensorMap, address: int) -> Any:
    def wide(values: tuple[int, ...]) -> list[Any]:
        return list(map(driver.cuuint64_t, values))

    def narrow(values: tuple[int, ...]) -> list[Any]:
        return list(map(driver.cuuint32_t, values))

    rank, swizzle = len(recipe.shape), f"{recipe.swizzle_bytes}B" if recipe.swizzle_bytes > 16 else "NONE"
    data_type = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_DATA_TYPES[recipe.dtype]}")
    tensor = (data_type, rank, address, wide(recipe.shape), wide(recipe.byte_strides))
    modes = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # out of range reads zero
    )
    if window := recipe.window:
        walk = (list(window.lower), list(window.upper), *recipe.box, narrow((1, *window.stride, 1)))
        return ok(driver.cuTensorMapEncodeIm2col(*tensor, *walk, *modes))
    return ok(driver.cuTensorMapEncodeTiled(*tensor, narrow(recipe.box), narrow((1,) * rank), *modes))


def _configure(launch: Launch) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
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
        self._function = ok(driver.cuModuleGetFunction(module, launch.name.encode()))
        if launch.shared_bytes:
            opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            ok(driver.cuFuncSetAttribute(self._function, opt_in, launch.shared_bytes))
        self._config, self._stream = _configure(launch), 0
        self._arguments = launch.arguments
        names = [name if isinstance(name, str) else name.buffer for name in launch.arguments]
        self._pick = itemgetter(*names) if len(names) > 1 else lambda buffers: (buffers[names[0]],)
        self._last = (0,) * len(names)
        count = len(launch.arguments)
        self._addresses = (ctypes.c_uint64 * count)()
        self._table = (ctypes.c_uint64 * count)(*(ctypes.addressof(self._addresses) + 8 * i for i in range(count)))
        self._table_address = ctypes.addressof(self._table)
        self._maps: dict[int, Any] = {}
        self._lock = threading.Lock()  # the driver has copied the arguments when a launch returns

    def launch(self, buffers: Buffers, stream: int) -> None:
        addresses = self._pick(buffers)
        with self._lock:
            if addresses != self._last:
                for position, address in enumerate(addresses):
                    if address != self._last[position]:
                        self._point(position, address)
                self._last = addresses
            if stream != self._stream:
                self._config.hStream, self._stream = driver.CUstream(stream), stream
            result = driver.cuLaunchKernelEx(self._config, self._function, self._table_address, 0)
        if result[0]:
            ok(result)

    def _point(self, position: int, address: int) -> None:
        if position in self._maps:
            ok(driver.cuTensorMapReplaceAddress(self._maps[position], address))
        elif isinstance(recipe := self._arguments[position], TensorMap):
            self._maps[position] = _encode(recipe, address)
            self._table[position] = self._maps[position].getPtr()
        self._addresses[position] = address
