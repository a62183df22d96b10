"""What a persistent kernel would gain for one token: a decoder's products as our tuned kernels, and all in one kernel.

Usage: python benchmarks/persistent_token.py LOG [--layers 16] [--trials 48]

The sizes are Llama 3.2 1B's, and each product reads the start of the last one's result. In the one kernel a warp asks
for its next weights as soon as it has used the last, so they also load while the blocks wait for each other. It needs
a Hopper GPU, PyTorch and CuPy.
"""

import argparse
import itertools

import autotune
from autotune.measure.turns import exclusive_use
from autotune.runtime.targets import resolve

LAYER = ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192))  # n and k
CHUNK, WARPS, LONGEST = 8192, 12, 16384  # weights that a warp holds, a block's warps, and a result's elements
SOURCE = r"""
__device__ float dot(unsigned a, unsigned b) {
  return __uint_as_float(a << 16) * __uint_as_float(b << 16)
      + __uint_as_float(a & 0xffff0000) * __uint_as_float(b & 0xffff0000);
}

extern "C" __global__ void __launch_bounds__(WARPS * 32) layers(
    const char* weights, const int* ends, const int* lengths, int products, unsigned short* rows, unsigned* arrived) {
  extern __shared__ __align__(128) uint4 memory[];
  __shared__ unsigned long long barriers[WARPS];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, last = ends[products];
  uint4 *x = memory + WARPS * CHUNK / 8, *own = memory + warp * CHUNK / 8;
  const unsigned barrier = __cvta_generic_to_shared(barriers + warp), slot = __cvta_generic_to_shared(own);
  int chunk = warp * gridDim.x + blockIdx.x, parity = 0;
  auto request = [&] {
    if (lane || chunk >= last) return;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(2 * CHUNK) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :: "r"(slot), "l"(weights + 2ll * CHUNK * chunk), "r"(2 * CHUNK), "r"(barrier) : "memory");
  };
  if (!lane) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" :: "r"(barrier) : "memory");
  request();
  for (int product = 0; product < products; ++product) {
    const int k = lengths[product], first = ends[product], end = ends[product + 1];
    // The wait is bounded, so that blocks that do not all fit give a wrong result and no hang.
    for (unsigned seen = 0, tries = 0; !threadIdx.x && seen < product * gridDim.x && tries < 1 << 14; ++tries)
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrived) : "memory");
    __syncthreads();
    for (int i = threadIdx.x; i < k / 8; i += WARPS * 32) x[i] = __ldcg((uint4*)(rows + product * LONGEST) + i);
    __syncthreads();
    for (; chunk < end; parity ^= 1) {
      for (int has_come = 0; !has_come;)
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
            : "=r"(has_come) : "r"(barrier), "r"(parity) : "memory");
      float sums[4] = {};
      #pragma unroll
      for (int i = 0; i < CHUNK / 256; ++i) {
        const uint4 a = own[i * 32 + lane], b = x[(i * 32 + lane) & (k / 8 - 1)];
        sums[i / (CHUNK / 1024)] += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
      }
      unsigned short* y = rows + (product + 1) * LONGEST + (chunk - first) * (CHUNK / k);
      __syncwarp();
      chunk += WARPS * gridDim.x;
      request();
      if (k == CHUNK) sums[0] += sums[1] + sums[2] + sums[3];
      #pragma unroll
      for (int row = 0; row < 4; ++row) {
        for (int step = 16; step; step /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], step);
        if (lane == row && row < CHUNK / k) y[row] = __float_as_uint(sums[row]) + 0x8000 >> 16;
      }
    }
    __syncthreads();
    if (!threadIdx.x) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(arrived) : "memory");
  }
}
"""


def in_one_kernel(weights, x):
    import cupy
    import torch

    macros = (f"-DCHUNK={CHUNK}", f"-DWARPS={WARPS}", f"-DLONGEST={LONGEST}")
    kernel, blocks = cupy.RawKernel(SOURCE, "layers", macros), torch.cuda.get_device_properties().multi_processor_count
    kernel.max_dynamic_shared_size_bytes = shared = 2 * CHUNK * (WARPS + 1)
    ends = itertools.accumulate((w.numel() // CHUNK for w in weights), initial=0)
    ends, lengths, arrived = (x.new_tensor(n, dtype=torch.int32) for n in ([*ends], [w.shape[1] for w in weights], [0]))
    whole, rows = torch.cat([w.flatten() for w in weights]), x.new_zeros(len(weights) + 1, LONGEST)
    rows[:1, : x.shape[1]] = x

    def run():
        arrived.zero_()
        arguments = (whole, ends, lengths, len(weights), rows, arrived)
        arguments = [each.data_ptr() if torch.is_tensor(each) else cupy.int32(each) for each in arguments]
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            kernel((blocks,), (32 * WARPS,), tuple(arguments), shared_mem=shared)
        return rows[-1:, : len(weights[-1])]

    return run


def main() -> None:
    import torch

    from autotune.jobs.side_by_side import medians
    from autotune.jobs.torch_peers import graph_timer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--trials", type=int, default=48)
    options = parser.parse_args()
    workloads = [f"dense:m=1,n={n},k={k},dtype=bfloat16" for n, k in LAYER]
    autotune.tune(workloads, "cuda", options.trials, options.log, progress=False)
    weights = [(torch.randn(n, k, device="cuda") / k**0.5).bfloat16() for n, k in LAYER * options.layers]
    x = torch.randn(1, LAYER[0][1], device="cuda").bfloat16()

    def chain():
        y = x
        for w in weights:
            y = autotune.ops.dense(y[:, : w.shape[1]], w)
        return y

    ways = {"a kernel for each product": chain, "one kernel": in_one_kernel(weights, x)}
    with autotune.apply_best(options.log, strict=True), exclusive_use(resolve("cuda")):
        ours, persistent = (way().float() for way in ways.values())
        seconds = medians({name: graph_timer(lambda _, way=way: way(), [x], 2) for name, way in ways.items()}, False)
    print(f"The results differ by {(ours - persistent).norm() / ours.norm():.1e} of their norm.")
    for name, own in seconds.items():
        print(f"{name:26}{own * 1e6:8.0f} us{sum(w.nbytes for w in weights) / own / 1e12:8.2f} TB/s")


if __name__ == "__main__":
    main()
