struct __align__(16) u32x4 { unsigned s0, s1, s2, s3; };
struct __align__(8) f32x2 { float s0, s1; };
__device__ __forceinline__ f32x2 splat_f32x2(float a) { return f32x2{a, a}; }
__device__ __forceinline__ void await_kernel_ahead() {
  asm volatile("griddepcontrol.wait;" :  :  : "memory");
}
__device__ __forceinline__ void copy_16_bytes(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :  : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
__device__ __forceinline__ void commit_copies(void) {
  asm volatile("cp.async.commit_group;" :  :  : "memory");
}
__device__ __forceinline__ void await_copies_but_1(void) {
  asm volatile("cp.async.wait_group 1;" :  :  : "memory");
}
__device__ __forceinline__ void load_matrices(u32x4* to, const void* row) {
  unsigned s0, s1, s2, s3;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(s0), "=r"(s1), "=r"(s2), "=r"(s3) : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
  to->s0 = s0; to->s1 = s1; to->s2 = s2; to->s3 = s3;
}
__device__ __forceinline__ void mma_16x16(f32x2* acc, u32x4 a, u32x4 b) {
  float c[] = {acc[0].s0, acc[0].s1, acc[1].s0, acc[1].s1, acc[2].s0, acc[2].s1, acc[3].s0, acc[3].s1};
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s2));
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
      : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s1), "r"(b.s3));
  acc[0].s0 = c[0];
  acc[0].s1 = c[1];
  acc[1].s0 = c[2];
  acc[1].s1 = c[3];
  acc[2].s0 = c[4];
  acc[2].s1 = c[5];
  acc[3].s0 = c[6];
  acc[3].s1 = c[7];
}
struct __align__(4) f16x2 { unsigned s0; };
__device__ __forceinline__ float f16_to_f32(unsigned short a) {
  float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a)); return r;
}
__device__ __forceinline__ f32x2 f16x2_to_f32x2(f16x2 a) { return f32x2{f16_to_f32((unsigned short)(a.s0 >> 0)), f16_to_f32((unsigned short)(a.s0 >> 16))}; }
__device__ __forceinline__ f32x2 add_f32x2(f32x2 a, f32x2 b) { return f32x2{a.s0 + b.s0, a.s1 + b.s1}; }
__device__ __forceinline__ float maximum(float a, float b) {
  float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
__device__ __forceinline__ f32x2 maximum_f32x2(f32x2 a, f32x2 b) { return f32x2{maximum(a.s0, b.s0), maximum(a.s1, b.s1)}; }
__device__ __forceinline__ unsigned pair_to_f16(float low, float high) {
  unsigned r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;
}
__device__ __forceinline__ f16x2 f32x2_to_f16x2(f32x2 a) { return f16x2{pair_to_f16(a.s0, a.s1)}; }

extern "C" __global__ void __launch_bounds__(64)
contraction_mma(const unsigned short* x, const unsigned short* w, const unsigned short* bias, unsigned short* out) {
  const int block = blockIdx.x, thread = threadIdx.x;
  extern __shared__ __align__(1024) char shared_memory[];
  unsigned short* const a_tiles = (unsigned short*)(shared_memory + 0);
  unsigned short* const b_tiles = (unsigned short*)(shared_memory + 15360);
  const int row_tile = (block >> 1);
  const int column_tile = (block & 1);
  const int warp = (thread >> 5);
  const int lane = (thread & 31);
  u32x4 left[4];
  u32x4 right[4];
  f32x2 acc[16];
  #pragma unroll
  for (int i = 0; i < 16; ++i) {
    acc[i] = splat_f32x2(0.0f);
  }
  await_kernel_ahead();
  // Fill the pipeline.
  #pragma unroll
  for (int early = 0; early < 2; ++early) {
    #pragma unroll
    for (int turn = 0; turn < 4; ++turn) {
      const int line = row_tile * 64 + turn * 16 + (thread >> 2);
      copy_16_bytes(&a_tiles[early * 2560 + turn * 640 + (thread >> 2) * 40 + (thread & 3) * 8], &x[line * 256 + early * 32 + (thread & 3) * 8], 1);
    }
    #pragma unroll
    for (int turn_2 = 0; turn_2 < 2; ++turn_2) {
      const int line_2 = column_tile * 32 + turn_2 * 16 + (thread >> 2);
      copy_16_bytes(&b_tiles[early * 1280 + turn_2 * 640 + (thread >> 2) * 40 + (thread & 3) * 8], &w[line_2 * 256 + early * 32 + (thread & 3) * 8], 1);
    }
    commit_copies();
  }
  await_copies_but_1();
  __syncthreads();
  #pragma unroll
  for (int i_2 = 0; i_2 < 2; ++i_2) {
    load_matrices(&left[i_2], &a_tiles[warp * 1280 + i_2 * 640 + (lane & 15) * 40 + (lane >> 4) * 8]);
  }
  #pragma unroll
  for (int i_3 = 0; i_3 < 2; ++i_3) {
    load_matrices(&right[i_3], &b_tiles[i_3 * 640 + (lane & 15) * 40 + (lane >> 4) * 8]);
  }
  #pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    if (step < 6) {
      const int loaded_step = step + 2;
      #pragma unroll
      for (int turn_3 = 0; turn_3 < 4; ++turn_3) {
        const int line_3 = row_tile * 64 + turn_3 * 16 + (thread >> 2);
        copy_16_bytes(&a_tiles[(loaded_step % 3) * 2560 + turn_3 * 640 + (thread >> 2) * 40 + (thread & 3) * 8], &x[line_3 * 256 + loaded_step * 32 + (thread & 3) * 8], 1);
      }
      #pragma unroll
      for (int turn_4 = 0; turn_4 < 2; ++turn_4) {
        const int line_4 = column_tile * 32 + turn_4 * 16 + (thread >> 2);
        copy_16_bytes(&b_tiles[(loaded_step % 3) * 1280 + turn_4 * 640 + (thread >> 2) * 40 + (thread & 3) * 8], &w[line_4 * 256 + loaded_step * 32 + (thread & 3) * 8], 1);
      }
    }
    commit_copies();
    const int stage = (step % 3);
    #pragma unroll
    for (int i_4 = 0; i_4 < 2; ++i_4) {
      load_matrices(&left[i_4 + 2], &a_tiles[stage * 2560 + warp * 1280 + i_4 * 640 + (lane & 15) * 40 + (lane >> 4) * 8 + 16]);
    }
    #pragma unroll
    for (int i_5 = 0; i_5 < 2; ++i_5) {
      load_matrices(&right[i_5 + 2], &b_tiles[stage * 1280 + i_5 * 640 + (lane & 15) * 40 + (lane >> 4) * 8 + 16]);
    }
    #pragma unroll
    for (int i_6 = 0; i_6 < 2; ++i_6) {
      #pragma unroll
      for (int j = 0; j < 2; ++j) {
        mma_16x16(&acc[i_6 * 8 + j * 4], left[i_6], right[j]);
      }
    }
    await_copies_but_1();
    __syncthreads();
    #pragma unroll
    for (int i_7 = 0; i_7 < 2; ++i_7) {
      load_matrices(&left[i_7], &a_tiles[((step + 1) % 3) * 2560 + warp * 1280 + i_7 * 640 + (lane & 15) * 40 + (lane >> 4) * 8]);
    }
    #pragma unroll
    for (int i_8 = 0; i_8 < 2; ++i_8) {
      load_matrices(&right[i_8], &b_tiles[((step + 1) % 3) * 1280 + i_8 * 640 + (lane & 15) * 40 + (lane >> 4) * 8]);
    }
    #pragma unroll
    for (int i_9 = 0; i_9 < 2; ++i_9) {
      #pragma unroll
      for (int j_2 = 0; j_2 < 2; ++j_2) {
        mma_16x16(&acc[i_9 * 8 + j_2 * 4], left[i_9 + 2], right[j_2 + 2]);
      }
    }
  }
  #pragma unroll
  for (int i_10 = 0; i_10 < 4; ++i_10) {
    const int row = row_tile * 64 + warp * 32 + i_10 * 8 + (lane >> 2);
    #pragma unroll
    for (int j_3 = 0; j_3 < 4; ++j_3) {
      f32x2 bias_in = f16x2_to_f32x2(*(f16x2*)&bias[column_tile * 32 + j_3 * 8 + (lane & 3) * 2]);
      f32x2 value = add_f32x2(acc[(i_10 >> 1) * 8 + j_3 * 2 + (i_10 & 1)], bias_in);
      f32x2 value_2 = maximum_f32x2(value, splat_f32x2(0.0f));
      acc[(i_10 >> 1) * 8 + j_3 * 2 + (i_10 & 1)] = value_2;
    }
  }
  #pragma unroll
  for (int i_11 = 0; i_11 < 4; ++i_11) {
    const int row_2 = row_tile * 64 + warp * 32 + i_11 * 8 + (lane >> 2);
    #pragma unroll
    for (int j_4 = 0; j_4 < 4; ++j_4) {
      *(f16x2*)&out[row_2 * 64 + column_tile * 32 + j_4 * 8 + (lane & 3) * 2] = f32x2_to_f16x2(acc[(i_11 >> 1) * 8 + j_4 * 2 + (i_11 & 1)]);
    }
  }
}
