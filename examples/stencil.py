"""A step of heat diffusion in float64, in CUDA and in OpenCL. The grid's edge keeps its values."""

import numpy as np

import autotune

BODY = """
  for (int row = first_row; row < first_row + LINES && row < ROWS && column < COLUMNS; ++row) {
    const long at = (long)row * COLUMNS + column;
    const bool is_edge = row == 0 || row == ROWS - 1 || column == 0 || column == COLUMNS - 1;
    out[at] = is_edge ? u[at] : u[at] + rate * (u[at - COLUMNS] + u[at + COLUMNS] + u[at - 1] + u[at + 1] - 4 * u[at]);
  }
}"""
CUDA = """
extern "C" __global__ void diffuse(const double* u, double rate, double* out) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  const int first_row = (blockIdx.y * blockDim.y + threadIdx.y) * LINES;"""
OPENCL = """
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
__kernel void diffuse(__global const double* u, double rate, __global double* out) {
  const int column = get_global_id(0), first_row = get_global_id(1) * LINES;"""


def diffused(u, rate):
    out = u.copy()
    out[1:-1, 1:-1] += rate * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return out


@autotune.workload
def stencil(rows: int, columns: int):
    u, rate = autotune.tensor("u", (rows, columns), "float64"), autotune.scalar("rate", "float64", example=0.2)
    return autotune.external((rows, columns), diffused, u, rate)


def source(text, task, knobs):
    width, height = knobs.choice("width", [32, 64]), knobs.choice("height", [1, 4])
    defines = {"ROWS": task.rows, "COLUMNS": task.columns, "LINES": (lines := knobs.choice("lines", [1, 2, 8]))}
    grid = -(-task.columns // width), -(-task.rows // (height * lines))
    return autotune.Source(text + BODY, name="diffuse", defines=defines, grid=grid, block=(width, height))


@autotune.template(stencil, target="cuda")
def in_cuda(task, knobs):
    return source(CUDA, task, knobs)


@autotune.template(stencil, target="opencl")
def in_opencl(task, knobs):
    return source(OPENCL, task, knobs)


if __name__ == "__main__":
    task, u = stencil(rows=1000, columns=1001), np.random.default_rng(0).standard_normal((1000, 1001))
    [result] = autotune.tune([task], trials=12, log="stencil.log")
    with autotune.apply_best("stencil.log"):
        np.testing.assert_allclose(autotune.build(task)(u, 0.1), diffused(u, 0.1), rtol=0, atol=1e-13)
    print(f"{result.knobs} takes {result.seconds * 1e6:.1f} us and matches NumPy")
