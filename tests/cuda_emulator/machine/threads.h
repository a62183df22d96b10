// The threads of one cluster as fibers. A warp runs until it must wait, so a missing barrier shows.

constexpr int MOST_BLOCKS = 8, MOST_THREADS = MOST_BLOCKS * 1024;

struct Warp;
struct Block {
  u32 rank, live;  // `live` counts the threads that have not exited
  char* shared;
};
struct Thread {
  jmp_buf context;
  Place place;
  Block* block;
  Warp* warp;
  int id, lane;  // `id` counts through the cluster
  const char* awaits;
};
struct Warp {
  Thread* lanes;
  u32 live, ready, gathered;  // a bit for each lane
  void (*work)(Warp&);
  void* parts[32];  // what each lane brought to `work`
  template <class T> T& part(int lane) { return *(T*)parts[lane]; }
};

static Block blocks[MOST_BLOCKS];
static Warp warps[MOST_THREADS / 32];
static Thread *threads, *self;
static Warp* running;
static u32 cluster_size, block_size, warp_count;
static jmp_buf scheduler;

[[noreturn]] __attribute__((format(printf, 1, 2))) static void fault(const char* format, ...) {
  va_list values;
  va_start(values, format);
  if (self) fprintf(stderr, "block %u, thread %u: ", self->place.block.x, self->id % block_size);
  vfprintf(stderr, format, values);
  _exit(1);
}
#define REQUIRE(condition, ...) ((condition) ? void() : fault(__VA_ARGS__))

// The same in every run, so that a failure repeats.
static u32 random_below(u32 count) {
  static u64 state = 1;
  state = state * 6364136223846793005ull + 1442695040888963407ull;
  return (state >> 33) % count;
}

// Not swapcontext, which makes a system call each time.
__attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}
static void give_way() { jump(self->context, scheduler); }
static void wake(Thread& thread) { thread.warp->ready |= 1u << thread.lane; }
static void suspend(const char* awaits) {
  self->awaits = awaits;
  self->warp->ready &= ~(1u << self->lane);
  give_way();
}

// Until it must wait. Returns whether any warp could run.
static bool run_a_warp() {
  if (!running || !running->ready) {
    Warp* ready[MOST_THREADS / 32];
    u32 count = 0;
    for (u32 i = 0; i < warp_count; ++i)
      if (warps[i].ready) ready[count++] = &warps[i];
    if (!count) return false;
    running = ready[random_below(count)];
  }
  while (running && running->ready) {
    self = &running->lanes[__builtin_ctz(running->ready)];
    jump(scheduler, self->context);
  }
  self = nullptr;
  return true;
}

static void work_if_gathered(Warp& warp) {
  if (!warp.gathered || warp.gathered != warp.live) return;
  warp.work(warp);
  warp.ready |= warp.gathered;
  warp.gathered = 0;
}

// When every live lane has brought its part, `work` runs once for them all.
static void together(const char* name, void* part, void (*work)(Warp&)) {
  Warp& warp = *self->warp;
  REQUIRE(!warp.gathered || warp.work == work, "the lanes of a warp diverge at %s", name);
  warp.work = work, warp.parts[self->lane] = part, warp.gathered |= 1u << self->lane;
  if (warp.gathered == warp.live) work_if_gathered(warp);
  else suspend(name);
}

const Place& place() { return self->place; }

u64 shuffle(u32 mask, u64 value, int lane) {
  struct Part { u64 given, taken; int lane; } own{value, 0, lane};
  REQUIRE(mask == ~0u, "a shuffle among part of a warp is not modelled");
  together("a shuffle", &own, [](Warp& warp) {
    for (int i = 0; i < 32; ++i) {
      if (!(warp.live >> i & 1)) continue;
      Part& part = warp.part<Part>(i);
      part.taken = warp.live >> part.lane & 1 ? warp.part<Part>(part.lane).given : ~0ull;
    }
  });
  return own.taken;
}

u32 ballot(u32 mask, bool vote) {
  u32 own = vote;
  REQUIRE(mask == ~0u, "a vote among part of a warp is not modelled");
  together("a vote", &own, [](Warp& warp) {
    u32 votes = 0;
    for (int i = 0; i < 32; ++i)
      if (warp.live >> i & 1) votes |= warp.part<u32>(i) << i;
    for (int i = 0; i < 32; ++i)
      if (warp.live >> i & 1) warp.part<u32>(i) = votes;
  });
  return own;
}

// Asynchronous operations, in the groups that are committed and awaited.
template <class Operation> struct Groups {
  struct Entry { u32 group; Operation operation; };
  std::vector<Entry> entries;
  u32 committed = 0;

  void add(const Operation& operation) { entries.push_back({committed, operation}); }
  size_t due(u32 but) const {
    size_t count = 0;
    while (count < entries.size() && entries[count].group + but < committed) ++count;
    return count;
  }
  void drop(size_t count) { entries.erase(entries.begin(), entries.begin() + count); }
};
