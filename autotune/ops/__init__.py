"""Operators on NumPy, CuPy, PyTorch and PyOpenCL arrays. Each runs the best kernel in the logs in force."""

from autotune.ops.copies import contiguous, is_contiguous
from autotune.ops.equations import einsum
from autotune.ops.products import batch_matmul, conv2d, dense

__all__ = ["batch_matmul", "contiguous", "conv2d", "dense", "einsum", "is_contiguous"]
