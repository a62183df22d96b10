"""A tensor map's recipe for the machine, once it meets the rules of `cuTensorMapEncodeTiled` and `...Im2col`."""

from autotune.spec.dtypes import SIZES
from cuda_emulator.errors import require


def encoded(recipe):
    """The numbers of `TensorMap` in `machine/copies.h`."""
    size, window = 4 if recipe.dtype == "tf32" else SIZES[recipe.dtype], recipe.window
    for rule, holds in _rules(recipe, size).items():
        require(holds, f"a tensor map needs {rule}: {recipe}")
    modes = (
        recipe.start,
        len(recipe.shape),
        int(recipe.dtype == "tf32"),
        max(16, recipe.swizzle_bytes),
        int(bool(window)),
    )
    axes = [n for each in (recipe.shape, (size, *recipe.byte_strides), recipe.box) for n in (*each, 1, 1, 1, 1)[:5]]
    return [*modes, *axes, *((*window.lower, *window.upper, *window.stride) if window else [0] * 6)]


def _rules(recipe, size):
    rank, line_bytes, window = len(recipe.shape), recipe.box[0] * size, recipe.window
    rules = {
        "one to five axes, and strides between them": 1 <= rank <= 5 and len(recipe.byte_strides) == rank - 1,
        "extents from 1 to 2**32": all(1 <= extent <= 1 << 32 for extent in recipe.shape),
        "a start at a multiple of 16 bytes": recipe.start % 16 == 0 and recipe.start >= 0,
        "strides that are multiples of 16 below 2**40": all(
            n % 16 == 0 and 0 <= n < 1 << 40 for n in recipe.byte_strides
        ),
        "lines that are a multiple of 16 bytes": line_bytes % 16 == 0,
        "a swizzle of 32, 64 or 128 bytes, or none": recipe.swizzle_bytes in (*range(17), 32, 64, 128),
        # The driver takes shorter ones, which are not modelled.
        "lines as long as its swizzle": recipe.swizzle_bytes <= 16 or line_bytes == recipe.swizzle_bytes,
        "a type that the driver has a name for": recipe.in_cuda,
    }
    if not window:
        return rules | {"box sides from 1 to 256": len(recipe.box) == rank and all(1 <= n <= 256 for n in recipe.box)}
    sides = zip(recipe.shape[1:3], window.lower, window.upper, strict=True)
    return rules | {
        "four axes for a window": rank == 4,
        "up to 256 channels of up to 1024 pixels": 1 <= recipe.box[0] <= 256 and 1 <= recipe.box[1] <= 1024,
        "corners from -128 to 127": all(-128 <= corner <= 127 for corner in window.lower + window.upper),
        "corners with pixels between them": all(lower < extent + upper for extent, lower, upper in sides),
        "steps from 1 to 8": all(1 <= step <= 8 for step in window.stride),
    }
