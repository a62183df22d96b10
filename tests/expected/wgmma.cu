struct __align__(64) TensorMap { unsigned long long words[16]; };
__device__ __forceinline__ int warp_uniform(int value) {
  return __shfl_sync(~0u, value, 0);
}
__device__ __forceinline__ void prefetch_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" :  : "l"(map) : "memory");
}
__device__ __forceinline__ void init_barrier(void* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :  : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(arrivals) : "memory");
}
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" :  :  : "memory");
  asm volatile("fence.proxy.async.shared::cta;" :  :  : "memory");
}
__device__ __forceinline__ void await_kernel_ahead() {
  asm volatile("griddepcontrol.wait;" :  :  : "memory");
}
__device__ __forceinline__ void await_barrier(void* barrier, int parity) {
  asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" :  : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(parity) : "memory");
}
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" :  :  : "memory");
}
__device__ __forceinline__ void wgmma_64x32(float* acc, const void* a, const void* b, int skip) {
  unsigned long long a_at = 0x40000040ull << 32 | (((unsigned)__cvta_generic_to_shared(a) >> 4 & 0x3fff) + skip / 16 + 0x10000);
  unsigned long long b_at = 0x40000040ull << 32 | (((unsigned)__cvta_generic_to_shared(b) >> 4 & 0x3fff) + skip / 16 + 0x10000);
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]), "+f"(acc[4]), "+f"(acc[5]), "+f"(acc[6]), "+f"(acc[7]), "+f"(acc[8]), "+f"(acc[9]), "+f"(acc[10]), "+f"(acc[11]), "+f"(acc[12]), "+f"(acc[13]), "+f"(acc[14]), "+f"(acc[15])
      : "l"(a_at), "l"(b_at));
}
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" :  :  : "memory");
}
__device__ __forceinline__ void wgmma_await_previous() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" :  :  : "memory");
}
__device__ __forceinline__ void arrive(void* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :  : "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}
__device__ __forceinline__ void wgmma_await_all(float* acc, int count) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" :  :  : "memory");
  #pragma unroll
  for (int i = 0; i < count; ++i) asm volatile("" : "+f"(acc[i]) :  : "memory");  // no read may move above the wait
}
__device__ __forceinline__ float f16_to_f32(unsigned short a) {
  float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a)); return r;
}
__device__ __forceinline__ void sync_group(int name, int threads) {
  asm volatile("bar.sync %0, %1;" :  : "r"(name), "r"(threads) : "memory");
}
struct __align__(8) f32x2 { float s0, s1; };
__device__ __forceinline__ f32x2 add_f32x2(f32x2 a, f32x2 b) { return f32x2{a.s0 + b.s0, a.s1 + b.s1}; }
__device__ __forceinline__ f32x2 splat_f32x2(float a) { return f32x2{a, a}; }
__device__ __forceinline__ float maximum(float a, float b) {
  float r; asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r;
}
__device__ __forceinline__ f32x2 maximum_f32x2(f32x2 a, f32x2 b) { return f32x2{maximum(a.s0, b.s0), maximum(a.s1, b.s1)}; }
struct __align__(4) f16x2 { unsigned s0; };
__device__ __forceinline__ unsigned pair_to_f16(float low, float high) {
  unsigned r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r;
}
__device__ __forceinline__ f16x2 f32x2_to_f16x2(f32x2 a) { return f16x2{pair_to_f16(a.s0, a.s1)}; }
__device__ __forceinline__ void publish_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" :  :  : "memory");
}
__device__ __forceinline__ void tma_store_2d(const void* map, int c0, int c1, const void* tile) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" :  : "l"(map), "r"(c0), "r"(c1), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
}
__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" :  :  : "memory");
}
__device__ __forceinline__ void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" :  :  : "memory");
}
__device__ __forceinline__ void expect_bytes(void* barrier, int count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :  : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(count) : "memory");
}
__device__ __forceinline__ void tma_load_2d(const void* map, int c0, int c1, void* tile, void* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%3], [%0, {%1, %2}], [%4];" :  : "l"(map), "r"(c0), "r"(c1), "r"((unsigned)__cvta_generic_to_shared(tile)), "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}

extern "C" __global__ void __launch_bounds__(160, 2)
contraction_wgmma(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map, const unsigned short* bias, const __grid_constant__ TensorMap out_map) {
  const int block = blockIdx.x, thread = threadIdx.x;
  extern __shared__ __align__(1024) char shared_memory[];
  unsigned short* const a_tiles = (unsigned short*)(shared_memory + 0);
  unsigned short* const b_tiles = (unsigned short*)(shared_memory + 24576);
  unsigned long long* const full = (unsigned long long*)(shared_memory + 36992);
  unsigned long long* const empty = (unsigned long long*)(shared_memory + 37016);
  float* const by_column = (float*)(shared_memory + 36864);
  unsigned short* const staging = (unsigned short*)(shared_memory + 0);
  int group = warp_uniform((thread >> 7));
  if (thread >= 128 && thread < 129) {
    prefetch_map(&x_map);
    prefetch_map(&w_map);
  }
  if (thread < 1) {
    #pragma unroll
    for (int stage = 0; stage < 3; ++stage) {
      init_barrier(&full[stage], 1);
      init_barrier(&empty[stage], 4);
    }
    publish_barriers();
  }
  __syncthreads();
  if (group < 1) {
    await_kernel_ahead();
    const int row_tile = (block >> 1);
    const int column_tile = (block & 1);
    unsigned short held[1];
    unsigned short bias_in = column_tile * 32 + (thread & 127) < 64 ? bias[column_tile * 32 + (thread & 127)] : 0;
    held[0] = bias_in;
    float acc[16];
    #pragma unroll
    for (int i = 0; i < 16; ++i) {
      acc[i] = 0.0f;
    }
    int last_stage = (int)(2);
    int lap = (int)(0);
    int stage_2 = (int)(0);
    #pragma unroll 1
    for (int step = 0; step < 4; ++step) {
      await_barrier(&full[stage_2], (lap & 1));
      wgmma_fence();
      #pragma unroll
      for (int part = 0; part < 4; ++part) {
        wgmma_64x32(&acc[0], &a_tiles[stage_2 * 4096], &b_tiles[stage_2 * 2048], part * 32);
      }
      wgmma_commit();
      wgmma_await_previous();
      if (step >= 1) {
        if ((thread & 31) < 1 && step < 2) {
          arrive(&empty[last_stage]);
        }
      }
      last_stage = (int)(stage_2);
      lap = (int)(lap + (1 < stage_2));
      stage_2 = (int)(stage_2 - (1 < stage_2) * 3 + 1);
    }
    wgmma_await_all(&acc[0], 16);
    if ((thread & 127) < 32) {
      by_column[(thread & 127)] = f16_to_f32(held[0]);
    }
    sync_group(1, 128);
    #pragma unroll
    for (int j = 0; j < 4; ++j) {
      #pragma unroll
      for (int i_2 = 0; i_2 < 2; ++i_2) {
        f32x2 by_column_in = *(f32x2*)&by_column[j * 8 + (thread & 3) * 2];
        f32x2 value = add_f32x2(f32x2{acc[j * 4 + i_2 * 2], acc[j * 4 + i_2 * 2 + 1]}, by_column_in);
        f32x2 value_2 = maximum_f32x2(value, splat_f32x2(0.0f));
        acc[j * 4 + i_2 * 2] = value_2.s0;
        acc[j * 4 + i_2 * 2 + 1] = value_2.s1;
      }
    }
    #pragma unroll
    for (int j_2 = 0; j_2 < 4; ++j_2) {
      #pragma unroll
      for (int i_3 = 0; i_3 < 2; ++i_3) {
        *(f16x2*)&staging[((thread & 127) >> 5) * 512 + i_3 * 256 + ((thread & 31) >> 2) * 32 + (j_2 ^ ((thread & 31) >> 3)) * 8 + (thread & 3) * 2] = f32x2_to_f16x2(f32x2{acc[j_2 * 4 + i_3 * 2], acc[j_2 * 4 + i_3 * 2 + 1]});
      }
    }
    publish_to_tma();
    sync_group(2, 128);
    if ((thread & 127) < 1) {
      tma_store_2d(&out_map, column_tile * 32, row_tile * 64, &staging[0]);
      commit_stores();
    }
    if ((thread & 127) < 1) {
      await_stores_read();
    }
  } else {
    if (thread >= 128 && thread < 129) {
      await_kernel_ahead();
      const int row_tile_2 = (block >> 1);
      const int column_tile_2 = (block & 1);
      int last_stage_2 = (int)(2);
      int lap_2 = (int)(0);
      int stage_3 = (int)(0);
      #pragma unroll 1
      for (int step_2 = 0; step_2 < 4; ++step_2) {
        await_barrier(&empty[stage_3], ((lap_2 + 1) & 1));
        expect_bytes(&full[stage_3], 12288);
        tma_load_2d(&x_map, step_2 * 64, row_tile_2 * 64, &a_tiles[stage_3 * 4096], &full[stage_3]);
        tma_load_2d(&w_map, step_2 * 64, column_tile_2 * 32, &b_tiles[stage_3 * 2048], &full[stage_3]);
        last_stage_2 = (int)(stage_3);
        lap_2 = (int)(lap_2 + (1 < stage_3));
        stage_3 = (int)(stage_3 - (1 < stage_3) * 3 + 1);
      }
    }
  }
}
