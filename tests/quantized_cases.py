"""Awkward quantized workloads, and quantized weights with the floats that they stand for."""

import numpy as np

import autotune
from autotune.operators.quantization import LIMITS
from autotune.spec.dtypes import numpy_dtype

FLOAT8 = "float8_e4m3fn"
WEIGHT_ONLY = [
    "dense:m=3,n=70,k=328,dtype=bfloat16,weight_dtype=uint4,group=128",
    "dense:m=37,n=137,k=544,dtype=float16,weight_dtype=int4,group=32,bias=true,act=gelu,residual=add",
    "dense:m=9,n=37,k=133,weight_dtype=int4,group=20,zeros=true,bias=true",
    "dense:m=17,n=72,k=384,dtype=float16,weight_dtype=uint8,group=48,zeros=true",
    f"dense:m=19,n=40,k=256,dtype=bfloat16,weight_dtype={FLOAT8},residual=mul",
    "dense:m=8,n=130,k=184,dtype=float16,weight_dtype=uint4",
    "dense:m=8,n=24,k=136,dtype=bfloat16,weight_dtype=int4",
    "dense:m=11,n=48,k=160,dtype=float16,weight_dtype=int8,group=5",
    f"dense:m=20,n=48,k=256,dtype=bfloat16,input_dtype={FLOAT8},weight_dtype={FLOAT8},group=128",
    "dense:m=20,n=48,k=128,dtype=int8,input_dtype=float16,weight_dtype=uint4,group=64,act=relu",
    "conv2d:n=2,h=7,w=6,ci=12,co=10,kernel=3,pad=1,groups=2,dtype=float16,weight_dtype=uint4,bias=true",
]
EIGHT_BIT = [
    "dense:m=70,n=72,k=1104,dtype=float16,input_dtype=uint8,weight_dtype=int8,x_zero=true,bias=true,residual=add",
    "dense:m=7,n=65,k=129,input_dtype=int8,weight_dtype=int8,x_scale=none",
    "dense:m=40,n=48,k=96,dtype=int8,weight_dtype=int8,x_scale=one,bias=true,act=gelu,residual=add",
    f"dense:m=33,n=48,k=656,dtype=bfloat16,input_dtype={FLOAT8},weight_dtype={FLOAT8},bias=true",
    f"dense:m=5,n=32,k=96,dtype={FLOAT8},weight_dtype={FLOAT8}",
    "conv2d:n=2,h=7,w=6,ci=5,co=19,kernel=3,stride=1x2,pad=2x1,dilation=2x1,dtype=uint8,weight_dtype=int8,"
    "x_zero=true,out_zero=true,bias=true,residual=add,post=relu",
    "conv2d:n=2,h=9,w=10,ci=32,co=32,kernel=3,pad=1,dtype=int8,weight_dtype=int8,x_scale=one,x_zero=true,act=relu",
    "conv2d:n=2,h=7,w=6,ci=12,co=12,kernel=3,pad=0x0x1x1,groups=12,input_dtype=int8,weight_dtype=int8,x_zero=true",
]
QDQ = [
    "conv2d:n=2,h=9,w=10,ci=32,co=64,kernel=1,dtype=int8,weight_dtype=int8,x_scale=one,x_zero=true,out_zero=true,"
    "qdq=int8,bias=true,residual=add,post=relu",
    "dense:m=9,n=37,k=70,dtype=float16,input_dtype=uint8,weight_dtype=int8,qdq=uint8,bias=true,act=relu,residual=mul",
    f"dense:m=5,n=32,k=96,input_dtype={FLOAT8},weight_dtype={FLOAT8},qdq={FLOAT8},post=sigmoid",
]


def codes(dtype, *shape, seed=0):
    rng, (low, high) = np.random.default_rng([seed, *shape]), LIMITS[dtype]
    if dtype == FLOAT8:
        return (rng.standard_normal(shape) * 100).clip(low, high).astype(numpy_dtype(dtype))
    return rng.integers(low, high, shape, "uint8" if dtype.startswith("u") else "int8", endpoint=True)


def weight(dtype, *shape, group=None, zeros=False):
    """Made by `autotune.quantized`, and decoded by NumPy."""
    values, rng, k = codes(dtype, *shape), np.random.default_rng(1), np.prod(shape[1:])
    size = (shape[0], -(-k // group)) if group else shape[:1]
    scales = (rng.uniform(0.5, 2, size) / np.sqrt(k) / LIMITS[dtype][1]).astype(np.float32)
    points = codes(dtype, *size, seed=2) if zeros else np.zeros(size)
    spread = [np.repeat(each.reshape(shape[0], -1), group or k, 1)[:, :k].reshape(shape) for each in (points, scales)]
    decoded = (values.astype(np.float64) - spread[0]) * spread[1]
    return autotune.quantized(values, scales, points if zeros else None, dtype, group), decoded
