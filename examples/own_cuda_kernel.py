"""A CUDA kernel of one's own for something that the language cannot say, with NumPy as its reference."""

import numpy as np

import autotune

KERNEL = """
extern "C" __global__ void running_sum(const float* x, float* out) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= COLUMNS) return;
  float sum = 0;
  constexpr int unroll = UNROLL;
  #pragma unroll unroll
  for (int row = 0; row < ROWS; ++row) out[row * COLUMNS + column] = sum += x[row * COLUMNS + column];
}"""


@autotune.workload
def running_sum(rows: int, columns: int):
    x = autotune.tensor("x", (rows, columns))
    return autotune.external((rows, columns), lambda x: np.cumsum(x, axis=0), x)


@autotune.template(running_sum, target="cuda")
def down_columns(task, knobs):
    threads = knobs.choice("threads", [32, 64, 128, 256])
    defines = {"ROWS": task.rows, "COLUMNS": task.columns, "UNROLL": knobs.choice("unroll", [1, 4, 16])}
    return autotune.Source(KERNEL, name="running_sum", defines=defines, grid=-(-task.columns // threads), block=threads)


if __name__ == "__main__":
    task, x = running_sum(rows=100, columns=5000), np.random.default_rng(0).standard_normal((100, 5000), np.float32)
    [result] = autotune.tune([task], target="cuda", log="running_sum.log")
    with autotune.apply_best("running_sum.log"):
        np.testing.assert_allclose(autotune.build(task, target="cuda")(x), x.cumsum(0), atol=1e-3)
    print(f"{result.knobs} takes {result.seconds * 1e6:.1f} us and matches NumPy")
