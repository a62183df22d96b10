// Runs one launch of a translated kernel, a cluster at a time. `launching.py` writes the command line.
#include <dlfcn.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <vector>

#include "instructions.h"

// <math.h> and <stdlib.h> would double the time that this takes to compile.
extern "C" double fabs(double), fmin(double, double), fmax(double, double), rint(double);
extern "C" long atol(const char*);
#define INFINITY __builtin_inf()
#define NAN __builtin_nan("")

namespace ptx {

#include "threads.h"
#include "memory.h"
#include "numbers.h"
#include "barriers.h"
#include "copies.h"
#include "matrices.h"

constexpr size_t STACK_BYTES = 256 << 10;
struct alignas(64) Parameter { u64 words[16]; };

static char** words;
static void (*kernel)(Argument*);
static std::vector<Argument> arguments;

static long number() { return atol(*words++); }
static Triple triple() { return {(u32)number(), (u32)number(), (u32)number()}; }
static u32 volume(Triple extents) { return extents.x * extents.y * extents.z; }
static Triple unflatten(u32 at, Triple of) { return {at % of.x, at / of.x % of.y, at / of.x / of.y}; }

static Area buffer() {
  const char *name = *words++, *path = *words++;
  const long nbytes = number(), is_writable = number();
  return map_area(name, nbytes, open(path, O_RDWR), is_writable);
}

static TensorMap* tensor_map() {
  TensorMap* map = new TensorMap{buffer(), number(), number(), number(), number(), number()};
  for (long* axes : {map->shape, map->strides, map->box})
    for (int i = 0; i < 5; ++i) axes[i] = number();
  for (long* pair : {map->lower, map->upper, map->steps}) pair[0] = number(), pair[1] = number();
  return map;
}

static void read_arguments() {
  while (const char* kind = *words++) {
    u64 word = !strcmp(kind, "buffer") ? (u64)buffer().start : !strcmp(kind, "map") ? (u64)tensor_map() : number();
    arguments.push_back({new Parameter{{word, ~word}}});
  }
}

// A fiber serves the same thread of every cluster.
static void fiber() {
  for (give_way();; suspend(nullptr)) {
    kernel(arguments.data());
    --self->block->live, self->warp->live &= ~(1u << self->lane);
    leave_matrices(), leave_copies(), leave_barriers();
    work_if_gathered(*self->warp);
  }
}

static void start_fiber(char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK_BYTES};
  makecontext(&context, fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void make_threads(Triple grid, Triple block) {
  const u32 count = cluster_size * block_size;
  char* stacks = map_area("the stacks", count * STACK_BYTES, -1, true).start;
  threads = new Thread[count];
  for (u32 id = 0; id < count; ++id) {
    const u32 rank = id / block_size, own = id % block_size;
    self = &threads[id];
    if (!own) blocks[rank] = {rank, 0, map_area("shared memory", shared_bytes, -1, true).start};
    if (own % 32 == 0) warps[warp_count++].lanes = self;
    self->place = {unflatten(own, block), {}, block, grid};
    self->block = &blocks[rank], self->warp = &warps[warp_count - 1], self->id = id, self->lane = own % 32;
    start_fiber(stacks + id * STACK_BYTES);
  }
}

static void report_any_deadlock() {
  const Thread* last = nullptr;
  for (u32 id = 0; id < cluster_size * block_size; ++id) {
    const Thread& thread = threads[id];
    const bool is_alike = last && last->block == thread.block && last->awaits == thread.awaits;
    if (!thread.awaits || (is_alike && awaited[last->id] == awaited[id])) continue;
    fprintf(stderr, "%s block %u from thread %u awaits %s", last ? ";" : "deadlock:",
            thread.place.block.x, id % block_size, thread.awaits);
    if (awaited[id]) {
      const MBarrier& barrier = mbarrier_at(awaited[id], true);
      fprintf(stderr, " at byte %u, which lacks %d arrivals and %d bytes",
              awaited[id] % (1 << RANK_SHIFT) - SHARED_START, (int)barrier.pending, (int)barrier.bytes);
    }
    last = &thread;
  }
  if (last) _exit(1);
}

static void run_cluster(u32 first_block) {
  for (u32 rank = 0; rank < cluster_size; ++rank) {
    blocks[rank].live = block_size;
    memset(blocks[rank].shared, POISON, shared_bytes);
  }
  for (u32 id = 0; id < cluster_size * block_size; ++id) {
    Thread& thread = threads[id];
    thread.place.block = unflatten(first_block + thread.block->rank, thread.place.blocks);
    thread.warp->live |= 1u << thread.lane;
    wake(thread);
  }
  reset_barriers();
  running = nullptr;
  // A load that lands only when every warp waits acts as a barrier, so in every other cluster it lands sooner.
  const bool is_prompt = first_block / cluster_size % 2;
  while ((is_prompt && land_a_load()) | run_a_warp() || land_a_load()) {}
  report_any_deadlock();
}

static void catch_bad_accesses() {
  static char spare[1 << 16];
  const stack_t stack{spare, 0, sizeof spare};
  struct sigaction action {};
  action.sa_sigaction = report_bad_access, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaltstack(&stack, nullptr);
  sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace ptx

int main(int, char** command) {
  using namespace ptx;
  words = command + 1;
  void* library = dlopen(*words++, RTLD_NOW);
  REQUIRE(library, "%s", dlerror());
  kernel = (void (*)(Argument*))dlsym(library, "emulated_kernel");
  const Triple grid = triple(), block = triple();
  block_size = volume(block), cluster_size = number(), shared_bytes = number();
  read_arguments();
  catch_bad_accesses();
  make_threads(grid, block);
  for (u32 first = 0; first < volume(grid); first += cluster_size) run_cluster(first);
  _exit(0);
}
