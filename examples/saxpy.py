"""SAXPY by hand, in CUDA and in OpenCL: a scalar by value, and an array that is updated in place."""

import numpy as np

import autotune

CUDA = """
extern "C" __global__ void saxpy(float a, const float* x, float* y) {
  const long long first = (long long)blockIdx.x * blockDim.x * EACH + threadIdx.x;
  #pragma unroll
  for (int step = 0; step < EACH; ++step) {
    const long long i = first + step * blockDim.x;
    if (i < N) y[i] += a * x[i];
  }
}"""
OPENCL = """
__kernel void saxpy(float a, __global const float* x, __global float* y) {
  const long first = get_group_id(0) * get_local_size(0) * EACH + get_local_id(0);
  for (int step = 0; step < EACH; ++step) {
    const long i = first + step * get_local_size(0);
    if (i < N) y[i] += a * x[i];
  }
}"""


@autotune.workload
def saxpy(n: int):
    a = autotune.scalar("a", "float32")
    x, y = autotune.tensor("x", (n,)), autotune.tensor("y", (n,))
    return autotune.external((n,), lambda a, x, y: a * x + y, a, x, y, updates=y)


def source(text, task, knobs):
    threads, each = knobs.choice("threads", [64, 128, 256]), knobs.choice("each", [1, 2, 4, 8])
    blocks = -(-task.n // (threads * each))
    return autotune.Source(text, name="saxpy", defines={"N": task.n, "EACH": each}, grid=blocks, block=threads)


@autotune.template(saxpy, target="cuda")
def in_cuda(task, knobs):
    return source(CUDA, task, knobs)


@autotune.template(saxpy, target="opencl")
def in_opencl(task, knobs):
    return source(OPENCL, task, knobs)


if __name__ == "__main__":
    task, (x, y) = saxpy(n=1_000_003), np.random.default_rng(0).standard_normal((2, 1_000_003), np.float32)
    [result], want = autotune.tune([task], trials=12, log="saxpy.log"), y + 1.5 * x
    with autotune.apply_best("saxpy.log"):
        kernel = autotune.build(task)
    kernel(2.0, x, y)
    kernel(-0.5, x, y)  # the same compiled kernel
    np.testing.assert_allclose(y, want, atol=1e-5)
    print(f"{result.knobs} takes {result.seconds * 1e6:.1f} us and matches NumPy")
