"""A histogram of bytes with atomics, in CUDA and in OpenCL: whole numbers in and out, which are checked exactly."""

import numpy as np

import autotune

CUDA = """
extern "C" __global__ void histogram(const unsigned char* values, unsigned* counts) {
#if PRIVATE
  extern __shared__ unsigned own[];
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) own[bin] = 0;
  __syncthreads();
#else
  unsigned* own = counts;
#endif
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < N; i += gridDim.x * blockDim.x)
    atomicAdd(&own[values[i]], 1);
#if PRIVATE
  __syncthreads();
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) atomicAdd(&counts[bin], own[bin]);
#endif
}"""
OPENCL = """
__kernel void histogram(__global const uchar* values, __global uint* counts) {
  const int thread = get_local_id(0), threads = get_local_size(0);
#if PRIVATE
  __local uint own[256];
  for (int bin = thread; bin < 256; bin += threads) own[bin] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
#else
  __global uint* own = counts;
#endif
  for (long i = get_global_id(0); i < N; i += get_global_size(0)) atomic_inc(&own[values[i]]);
#if PRIVATE
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int bin = thread; bin < 256; bin += threads) atomic_add(&counts[bin], own[bin]);
#endif
}"""


def counted(values, counts):
    return counts + np.bincount(values, minlength=256)


@autotune.workload
def histogram(n: int):
    values, counts = autotune.tensor("values", (n,), "uint8"), autotune.tensor("counts", (256,), "uint32")
    return autotune.external((256,), counted, values, counts, updates=counts)


def source(text, task, knobs, shared_bytes=0):
    is_private = knobs.choice("private", [True, False])  # whether a block first counts on its own
    blocks, threads = knobs.choice("blocks", [8, 64, 512]), knobs.choice("threads", [64, 256])
    defines = {"N": task.n, "PRIVATE": is_private}
    return autotune.Source(text, "histogram", blocks, threads, defines, shared_bytes * is_private)


@autotune.template(histogram, target="cuda")
def in_cuda(task, knobs):
    return source(CUDA, task, knobs, shared_bytes=256 * 4)


@autotune.template(histogram, target="opencl")
def in_opencl(task, knobs):
    return source(OPENCL, task, knobs)


if __name__ == "__main__":
    task, values = histogram(n=1_000_003), np.random.default_rng(0).integers(256, size=1_000_003, dtype=np.uint8)
    [result] = autotune.tune([task], trials=12, log="histogram.log")
    with autotune.apply_best("histogram.log"):
        counts = autotune.build(task)(values, np.zeros(256, np.uint32))
    np.testing.assert_array_equal(counts, np.bincount(values))
    print(f"{result.knobs} takes {result.seconds * 1e6:.1f} us and matches NumPy")
