// As much of OpenCL C as NVIDIA's mma.sync kernels use, on the host compiler's vectors.
#include "cuda.h"

#define __kernel
#define __global
#define __local
#define __constant const
#define get_group_id(axis) blockIdx.x
#define get_local_id(axis) threadIdx.x
#define barrier(flags) __syncthreads()

using uchar = ptx::u8;
using ushort = ptx::u16;
using uint = ptx::u32;
using ulong = unsigned long;
struct half { ushort bits; };

#define VECTOR(type, n) \
  typedef type type##n __attribute__((vector_size(n * sizeof(type)))); \
  template <class T> type##n as_##type##n(T a) { return ptx::bits_as<type##n>(a); } \
  template <class T> type##n convert_##type##n(T a) { return __builtin_convertvector(a, type##n); }
#define TYPE(type) \
  template <class T> type as_##type(T a) { return ptx::bits_as<type>(a); } \
  template <class T> type convert_##type(T a) { return a; } \
  VECTOR(type, 2) VECTOR(type, 4) VECTOR(type, 8) VECTOR(type, 16)
TYPE(uchar) TYPE(ushort) TYPE(int) TYPE(uint) TYPE(long) TYPE(ulong) TYPE(float)

// Stands for `(float4)(a, b, c, d)` and `(float4)(a)`.
template <class V, class... Lanes> V vector_of(Lanes... lanes) {
  V result{lanes...};
  for (int i = 1; sizeof...(lanes) == 1 && i < sizeof result / sizeof result[0]; ++i) result[i] = result[0];
  return result;
}

#define HALVES(suffix, n) \
  inline float##suffix vload_half##suffix(int, const half* from) { \
    float##suffix a; \
    for (int i = 0; i < n; ++i) ((float*)&a)[i] = ptx::decode(ptx::f16, from[i].bits); \
    return a; \
  } \
  inline void vstore_half##suffix##_rte(float##suffix a, int, half* to) { \
    for (int i = 0; i < n; ++i) to[i].bits = ptx::encode(ptx::f16, ((float*)&a)[i]); \
  }
HALVES(, 1) HALVES(2, 2) HALVES(4, 4) HALVES(8, 8) HALVES(16, 16)

template <class V> V lane_by_lane(float (*function)(float), V a) {
  for (int i = 0; i < sizeof a / 4; ++i) ((float*)&a)[i] = function(((float*)&a)[i]);
  return a;
}
#define FUNCTION(name) template <class V> V name(V a) { return lane_by_lane(name##f, a); }
FUNCTION(exp) FUNCTION(exp2) FUNCTION(expm1) FUNCTION(log) FUNCTION(log1p) FUNCTION(tanh) FUNCTION(erf)
FUNCTION(sqrt) FUNCTION(rsqrt) FUNCTION(sin) FUNCTION(cos)
