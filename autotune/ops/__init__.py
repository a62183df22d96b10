"""Operators on NumPy, CuPy, PyTorch and PyOpenCL arrays. Each runs the best kernel in the logs in force."""

from autotune.ops.attend import attention
from autotune.ops.codes import quantize
from autotune.ops.copies import contiguous, is_contiguous
from autotune.ops.equations import einsum
from autotune.ops.products import batch_matmul, conv2d, conv2d_transpose, dense
from autotune.ops.tracing import trace_as_node

__all__ = [
    "attention",
    "batch_matmul",
    "contiguous",
    "conv2d",
    "conv2d_transpose",
    "dense",
    "einsum",
    "is_contiguous",
    "quantize",
]

for _function in (attention, batch_matmul, contiguous, conv2d, conv2d_transpose, dense, einsum, quantize):
    trace_as_node(_function)
