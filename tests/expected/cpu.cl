typedef float8 __attribute__((aligned(4))) loose_float8;

__attribute__((noinline, min_vector_width(512)))
void work_item(__global const float* out_b_panels, __global const float* x, __global float* out, const int block, const int thread) {
  const int first_row = block;
  float8 acc[8];
  #pragma unroll
  for (int i = 0; i < 8; ++i) {
    acc[i] = (float8)(0.0f);
  }
  float finished[64];
  #pragma unroll 1
  for (int k = 0; k < 32; ++k) {
    float8 right[2];
    #pragma unroll
    for (int j = 0; j < 2; ++j) {
      float8 out_b_panels_in = *(__global loose_float8*)&out_b_panels[k * 16 + j * 8];
      right[j] = out_b_panels_in;
    }
    #pragma unroll
    for (int i_2 = 0; i_2 < 4; ++i_2) {
      float x_in = x[first_row * 128 + i_2 * 32 + k];
      #pragma unroll
      for (int j_2 = 0; j_2 < 2; ++j_2) {
        acc[i_2 * 2 + j_2] = (float8)(x_in) * right[j_2] + acc[i_2 * 2 + j_2];
      }
    }
  }
  // Through memory, so that the epilogue is a small loop and the accumulators stay in registers.
  #pragma unroll
  for (int i_3 = 0; i_3 < 8; ++i_3) {
    *(loose_float8*)&finished[i_3 * 8] = acc[i_3];
  }
  #pragma unroll 1
  for (int i_4 = 0; i_4 < 4; ++i_4) {
    if (block - first_row < 1) {
      #pragma unroll 1
      for (int j_3 = 0; j_3 < 2; ++j_3) {
        *(__global loose_float8*)&out[first_row * 64 + i_4 * 16 + j_3 * 8] = *(loose_float8*)&finished[i_4 * 16 + j_3 * 8];
      }
    }
  }
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float16)))
void contraction_cpu(__global const float* out_b_panels, __global const float* x, __global float* out) {
  const int block = get_group_id(0), thread = get_local_id(0);
  work_item(out_b_panels, x, out, block, thread);
}
