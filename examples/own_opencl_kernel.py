"""An OpenCL kernel of one's own, which competes with the sketches of its definition."""

import numpy as np

import autotune

KERNEL = """
__kernel void gram(__global const float* x, __global float* out) {
  const int i = get_global_id(1), j = get_global_id(0);
  float sum = 0;
  #pragma unroll UNROLL
  for (int r = 0; r < D; ++r) sum += x[i * D + r] * x[j * D + r];
  out[i * N + j] = sum / D;
}"""


@autotune.workload
def scaled_gram(n: int, d: int):
    x, r = autotune.tensor("x", (n, d), "float32"), autotune.axis(d)
    gram = autotune.compute((n, n), lambda i, j: autotune.sum(x[i, r] * x[j, r], r))
    return autotune.compute((n, n), lambda i, j: gram[i, j] / d)


@autotune.template(scaled_gram, target="opencl")
def by_hand(task, knobs):
    tile = knobs.choice("tile", [4, 8, 16])
    knobs.require(task.n % tile == 0)
    defines = {"N": task.n, "D": task.d, "UNROLL": knobs.choice("unroll", [1, 4])}
    return autotune.Source(KERNEL, name="gram", defines=defines, grid=(task.n // tile,) * 2, block=(tile, tile))


if __name__ == "__main__":
    task, x = scaled_gram(n=72, d=32), np.random.default_rng(0).standard_normal((72, 32), np.float32)
    for schedule in ("by_hand", "sketch"):
        [result] = autotune.tune([task], target="opencl", trials=2, log=f"{schedule}.log", schedule=schedule)
        with autotune.apply_best(f"{schedule}.log"):
            np.testing.assert_allclose(autotune.build(task, target="opencl")(x), x @ x.T / 32, atol=1e-5)
        print(f"{result.schedule} takes {result.seconds * 1e6:.1f} us and matches NumPy")
