"""Tensor maps in aligned memory, which the driver demands and the bindings do not give."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, cast

from cuda.bindings import driver

from autotune.runtime.cuda_driver import ok
from autotune.spec.integers import round_up
from autotune.spec.program import TensorMap
from autotune.spec.sizes import Sizes, evaluator, varies

_BYTES = 128  # also the alignment in CUDA 13's header; the driver asks for 64


@cache
def _encoder(name: str) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(ok(driver.cuGetProcAddress(name.encode(), 12000, 0))))


def _array(element: Any, values: Sequence[int]) -> Any:
    return (element * max(1, len(values)))(*values)


class EncodedMap:
    def __init__(self, recipe: TensorMap) -> None:
        self._memory = ctypes.create_string_buffer(2 * _BYTES)
        self.pointer = round_up(ctypes.addressof(self._memory), _BYTES)
        self._map = driver.CUtensorMap(_ptr=self.pointer)

        rank, (encoder, data_type, swizzle) = len(recipe.shape), recipe.in_cuda
        self._rank, self._extents = rank, cast("tuple[int, ...]", ())
        self._extents_at, self.varies = evaluator(recipe.extents), any(map(varies, recipe.extents))
        self._sizes: Any = (ctypes.c_uint64 * (2 * rank))()
        self._corners: Any = (ctypes.c_int * 4)()
        self._address = ctypes.c_void_p()
        self.address = 0
        modes = (
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # out of range reads zero
        )
        if window := recipe.window:
            corners = [self._corners, ctypes.byref(self._corners, 8)]
            walk = [*corners, *map(int, recipe.box), _array(ctypes.c_uint32, (1, *window.stride, 1))]
        else:
            walk = [_array(ctypes.c_uint32, values) for values in (recipe.box, (1,) * rank)]
        sizes = self._sizes, ctypes.byref(self._sizes, 8 * rank)
        tensor = (int(getattr(driver.CUtensorMapDataType, data_type)), rank, self._address, *sizes)
        self._encode = partial(_encoder(encoder), ctypes.c_void_p(self.pointer), *tensor, *walk, *map(int, modes))

    def point_at(self, address: int, sizes: Sizes | None) -> None:
        extents, count = self._extents_at(sizes or {}), 2 * self._rank - 1
        if extents != self._extents:
            self._sizes[:count], self._corners[: len(extents) - count - 1] = extents[:count], extents[count:-1]
            self._address.value = address + extents[-1]
            if failure := self._encode():
                ok((driver.CUresult(failure),))
        elif address != self.address:
            ok(driver.cuTensorMapReplaceAddress(self._map, address + extents[-1]))
        self._extents, self.address = extents, address
