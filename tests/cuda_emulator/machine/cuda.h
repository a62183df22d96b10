// CUDA's keywords and built-in functions, for a host compiler.
#include "instructions.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ static inline
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define threadIdx ptx::place().thread
#define blockIdx ptx::place().block
#define blockDim ptx::place().threads
#define gridDim ptx::place().blocks
#define __syncthreads ptx::sync_block
#define __cvta_generic_to_shared ptx::shared_address
#define __uint_as_float ptx::bits_as<float, unsigned>
#define __int_as_float ptx::bits_as<float, int>
#define __float_as_uint ptx::bits_as<unsigned, float>
#define __float_as_int ptx::bits_as<int, float>
#define __byte_perm(a, b, selectors) ptx::prmt(a, b, (selectors) & 0x7777)
#define __expf expf

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log1pf(float), tanhf(float), erff(float), sqrtf(float);
float sinf(float), cosf(float), powf(float, float), fabsf(float), rintf(float), fmaf(float, float, float);
float fmodf(float, float);
}
template <class T, class U> T atomicAdd(T* at, U more) { T old = *at; *at += more; return old; }  // fibers take turns
inline float rsqrtf(float a) { return 1 / sqrtf(a); }

template <class T> T __shfl_sync(unsigned mask, T value, int lane) {
  ptx::u64 word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  word = ptx::shuffle(mask, word, lane & 31);
  __builtin_memcpy(&value, &word, sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int gap) {
  return __shfl_sync(mask, value, (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) ^ gap);
}
inline int __any_sync(unsigned mask, int vote) { return ptx::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return ptx::ballot(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { ptx::ballot(mask, false); }
