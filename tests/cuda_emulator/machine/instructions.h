// What a translated kernel may call. Registers are passed as their bits. No system header: kernels compile faster.
#pragma once

namespace ptx {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

enum Type { f32, tf32, f16, bf16, e4m3, e5m2, s32, int8, uint8 };
struct Triple { u32 x, y, z; };
struct Place { Triple thread, block, threads, blocks; };

// One argument of a launch, as whichever type the kernel takes.
struct Argument {
  void* at;
  template <class T> operator T() const { return *(T*)at; }
};

const Place& place();
char* shared_memory();
u32 shared_address(const void* pointer);
u32 map_to_block(u32 address, u32 rank);
void load_shared(u32 address, bool in_cluster, int count, u32* const* to);
void store_shared(u32 address, int count, const u32* from);

double decode(Type type, u32 code);
u32 encode(Type type, double value, bool saturates = false);
u32 nearest_tf32_away(u32 a);
u32 flushed(u32 a);
u32 extremum(bool is_maximum, u32 a, u32 b);
u32 fma_pairs(Type type, u32 a, u32 b, u32 c);
u32 lop3(u32 a, u32 b, u32 c, u32 table);
u32 prmt(u32 a, u32 b, u32 selectors);

u64 shuffle(u32 mask, u64 value, int lane);
u32 ballot(u32 mask, bool vote);
void sync_block();
void named_barrier(u32 name, u32 count, bool waits);
void cluster_arrive();
void cluster_wait();
void mbarrier_init(u32 address, u32 arrivals);
void mbarrier_arrive(u32 address, bool in_cluster, u32 expected_bytes);
bool mbarrier_wait(u32 address, u32 parity);

void copy_async(u32 to, u64 from, u32 nbytes, u32 read_bytes);
void commit_copies();
void await_copies(u32 but);

struct Box { u64 map; int rank; u32 at[5]; bool is_im2col; u32 taps[3]; };
void tma_prefetch(const Box& box);
void tma_load(const Box& box, u32 to, u32 barrier, int multicast_mask);
void tma_store(const Box& box, u32 from);
void commit_stores();
void await_stores(u32 but);

struct Product { Type sums, a, b; int columns; };
struct Operand { u64 descriptor; int scale; bool is_transposed, in_registers; u32 registers[4]; };
void load_matrices(int count, bool transposes, u32* const* to, u32 row);
void mma(Product product, u32* const* d, const u32* a, const u32* b, const u32* c);
void wgmma_fence();
void wgmma(Product product, u32* const* d, const Operand& a, const Operand& b, bool adds);
void wgmma_commit();
void wgmma_await(u32 but);

template <class To, class From> inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From), "a value is not of its register's width");
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace ptx
