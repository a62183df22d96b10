__device__ __forceinline__ void await_kernel_ahead() {
  asm volatile("griddepcontrol.wait;" :  :  : "memory");
}
struct __align__(16) f32x4 { float s0, s1, s2, s3; };
__device__ __forceinline__ f32x4 splat_f32x4(float a) { return f32x4{a, a, a, a}; }
__device__ __forceinline__ float maximum(float a, float b) {
  float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
__device__ __forceinline__ f32x4 maximum_f32x4(f32x4 a, f32x4 b) { return f32x4{maximum(a.s0, b.s0), maximum(a.s1, b.s1), maximum(a.s2, b.s2), maximum(a.s3, b.s3)}; }
__device__ __forceinline__ float from_lane_across(float value, int gap) {
  return __shfl_xor_sync(~0u, value, gap);
}
__device__ __forceinline__ f32x4 sub_f32x4(f32x4 a, f32x4 b) { return f32x4{a.s0 - b.s0, a.s1 - b.s1, a.s2 - b.s2, a.s3 - b.s3}; }
__device__ __forceinline__ float exponential(float a) {
  float root; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(a * 0.7213475204f)); return root * root;
}
__device__ __forceinline__ f32x4 exp_f32x4(f32x4 a) { return f32x4{exponential(a.s0), exponential(a.s1), exponential(a.s2), exponential(a.s3)}; }
__device__ __forceinline__ f32x4 add_f32x4(f32x4 a, f32x4 b) { return f32x4{a.s0 + b.s0, a.s1 + b.s1, a.s2 + b.s2, a.s3 + b.s3}; }
__device__ __forceinline__ f32x4 mul_f32x4(f32x4 a, f32x4 b) { return f32x4{a.s0 * b.s0, a.s1 * b.s1, a.s2 * b.s2, a.s3 * b.s3}; }

extern "C" __global__ void __launch_bounds__(64)
rows_out(const float* x, float* out) {
  const int block = blockIdx.x, thread = threadIdx.x;
  extern __shared__ __align__(1024) char shared_memory[];
  float* const partial_2 = (float*)(shared_memory + 0);
  float* const partial_4 = (float*)(shared_memory + 16);
  await_kernel_ahead();
  f32x4 partial = splat_f32x4((-1.0f / 0.0f));
  f32x4 x_in = *(f32x4*)&x[block * 256 + thread * 4];
  partial = maximum_f32x4(partial, x_in);
  float total = maximum(maximum(partial.s0, partial.s2), maximum(partial.s1, partial.s3));
  total = maximum(total, from_lane_across(total, 16));
  total = maximum(total, from_lane_across(total, 8));
  total = maximum(total, from_lane_across(total, 4));
  total = maximum(total, from_lane_across(total, 2));
  total = maximum(total, from_lane_across(total, 1));
  if ((thread & 31) < 1) {
    partial_2[(thread >> 5)] = total;
  }
  __syncthreads();
  float total_2 = (-1.0f / 0.0f);
  for (int part = 0; part < 2; ++part) {
    total_2 = maximum(total_2, partial_2[part]);
  }
  f32x4 partial_3 = splat_f32x4(0.0f);
  f32x4 x_in_2 = *(f32x4*)&x[block * 256 + thread * 4];
  f32x4 value = sub_f32x4(x_in_2, splat_f32x4(total_2));
  f32x4 value_2 = exp_f32x4(value);
  partial_3 = add_f32x4(partial_3, value_2);
  float total_3 = (partial_3.s0 + partial_3.s2) + (partial_3.s1 + partial_3.s3);
  total_3 = total_3 + from_lane_across(total_3, 16);
  total_3 = total_3 + from_lane_across(total_3, 8);
  total_3 = total_3 + from_lane_across(total_3, 4);
  total_3 = total_3 + from_lane_across(total_3, 2);
  total_3 = total_3 + from_lane_across(total_3, 1);
  if ((thread & 31) < 1) {
    partial_4[(thread >> 5)] = total_3;
  }
  __syncthreads();
  float total_4 = 0.0f;
  for (int part_2 = 0; part_2 < 2; ++part_2) {
    total_4 = total_4 + partial_4[part_2];
  }
  f32x4 x_in_3 = *(f32x4*)&x[block * 256 + thread * 4];
  f32x4 value_3 = sub_f32x4(x_in_3, splat_f32x4(total_2));
  f32x4 value_4 = exp_f32x4(value_3);
  float value_5 = 1.0f / total_4;
  f32x4 value_6 = mul_f32x4(value_4, splat_f32x4(value_5));
  *(f32x4*)&out[block * 256 + thread * 4] = value_6;
}
