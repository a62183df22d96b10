__device__ __forceinline__ void await_kernel_ahead() {
  asm volatile("griddepcontrol.wait;" :  :  : "memory");
}
struct __align__(16) f32x4 { float s0, s1, s2, s3; };
__device__ __forceinline__ float from_lane_across(float value, int gap) {
  return __shfl_xor_sync(~0u, value, gap);
}

extern "C" __global__ void __launch_bounds__(64)
contraction_reduction(const float* w, const float* x, float* out) {
  const int block = blockIdx.x, thread = threadIdx.x;
  extern __shared__ __align__(1024) char shared_memory[];
  float* const partial = (float*)(shared_memory + 0);
  float acc[1];
  acc[0] = 0.0f;
  await_kernel_ahead();
  f32x4 right[1];
  f32x4 w_in = *(f32x4*)&w[block * 256 + thread * 4];
  right[0] = w_in;
  f32x4 x_in = *(f32x4*)&x[thread * 4];
  acc[0] = x_in.s0 * right[0].s0 + acc[0];
  acc[0] = x_in.s1 * right[0].s1 + acc[0];
  acc[0] = x_in.s2 * right[0].s2 + acc[0];
  acc[0] = x_in.s3 * right[0].s3 + acc[0];
  float total = acc[0];
  total = total + from_lane_across(total, 16);
  total = total + from_lane_across(total, 8);
  total = total + from_lane_across(total, 4);
  total = total + from_lane_across(total, 2);
  total = total + from_lane_across(total, 1);
  if ((thread & 31) < 1) {
    partial[(thread >> 5)] = total;
  }
  __syncthreads();
  if (thread < 1) {
    float total_2 = 0.0f;
    for (int part = 0; part < 2; ++part) {
      total_2 = total_2 + partial[part];
    }
    out[block] = total_2;
  }
}
