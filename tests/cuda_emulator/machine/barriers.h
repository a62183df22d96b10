// A block's sixteen barriers, the cluster's one, and those in shared memory.

struct NamedBarrier {
  u32 arrived, count;  // with no count, it is for all the live threads
  std::vector<Thread*> waiting;
};
static NamedBarrier named_barriers[MOST_BLOCKS][16];

static void open_if_full(NamedBarrier& barrier) {
  if (barrier.arrived < (barrier.count ? barrier.count : self->block->live)) return;
  for (Thread* thread : barrier.waiting) wake(*thread);
  barrier.arrived = 0, barrier.waiting.clear(), running = nullptr;
}

static void arrive_at(u32 name, u32 count, bool waits) {
  NamedBarrier& barrier = named_barriers[self->block->rank][name];
  REQUIRE(!barrier.arrived || barrier.count == count, "threads disagree on the count of barrier %u", name);
  barrier.count = count, ++barrier.arrived;
  if (waits) {
    barrier.waiting.push_back(self);
    self->awaits = name ? "a named barrier" : "the block's barrier";
    self->warp->ready &= ~(1u << self->lane);
  }
  open_if_full(barrier);
  if (waits) give_way();
}

void sync_block() { arrive_at(0, 0, true); }

void named_barrier(u32 name, u32 count, bool waits) {
  REQUIRE(name < 16 && count && count % 32 == 0, "there is no barrier %u for %u threads", name, count);
  if (!waits) together("bar.arrive", nullptr, [](Warp&) {});
  arrive_at(name, count, waits);
}

enum class Passage : u8 { outside, arrived, waiting, let_through, exited };
static Passage passages[MOST_THREADS];
static u32 cluster_absent;  // live threads that have not arrived

static void count_cluster_arrival() {
  if (--cluster_absent) return;
  for (u32 id = 0; id < cluster_size * block_size; ++id) {
    if (passages[id] == Passage::exited) continue;
    if (passages[id] == Passage::waiting) wake(threads[id]);
    passages[id] = Passage::let_through, ++cluster_absent;
  }
  running = nullptr;
}

void cluster_arrive() {
  REQUIRE(passages[self->id] == Passage::outside, "a second arrival at the cluster's barrier, with no wait");
  passages[self->id] = Passage::arrived;
  count_cluster_arrival();
}

void cluster_wait() {
  REQUIRE(passages[self->id] != Passage::outside, "a wait at the cluster's barrier, with no arrival");
  if (passages[self->id] == Passage::arrived) passages[self->id] = Passage::waiting, suspend("the cluster's barrier");
  passages[self->id] = Passage::outside;
}

static void reset_barriers() {
  cluster_absent = cluster_size * block_size;
  memset(passages, 0, cluster_absent);
  for (auto& own : named_barriers)
    for (NamedBarrier& barrier : own) barrier.arrived = 0;
}

// No barrier for all threads waits for one that has exited.
static void leave_barriers() {
  const bool is_counted = passages[self->id] == Passage::arrived;
  passages[self->id] = Passage::exited;
  if (!is_counted) count_cluster_arrival();
  if (NamedBarrier& barrier = named_barriers[self->block->rank][0]; barrier.arrived) open_if_full(barrier);
}

// It lives in its eight bytes, so one that is overwritten or never set up loses its mark.
struct MBarrier {
  u64 mark : 12, phase : 1, arrivals : 15, pending : 15;
  long long bytes : 21;
};
constexpr u32 MARK = 0x5a3, MOST_BYTES = (1 << 20) - 1;
static u32 awaited[MOST_THREADS];  // the address of the barrier at which each thread is suspended

static MBarrier& mbarrier_at(u32 address, bool is_remote) {
  MBarrier& barrier = *(MBarrier*)(is_remote ? in_cluster : in_block)("an mbarrier", address, 8, 8);
  REQUIRE(barrier.mark == MARK, "the mbarrier at %#x is not set up, or was overwritten", address);
  return barrier;
}

static Thread* waiter_at(u32 address) {
  const u32 first = (address >> RANK_SHIFT) * block_size;
  for (u32 id = first; id < first + block_size; ++id)
    if (awaited[id] == address) return &threads[id];
  return nullptr;
}

// A woken warp runs first, so a stage that is released too early is overwritten at once.
static void flip_if_complete(MBarrier& barrier, u32 address) {
  if (barrier.pending || barrier.bytes) return;
  barrier.phase ^= 1, barrier.pending = barrier.arrivals;
  const u32 first = (address >> RANK_SHIFT) * block_size;
  for (u32 id = first, woken = 0; id < first + block_size; ++id) {
    if (awaited[id] != address) continue;
    awaited[id] = 0, wake(threads[id]);
    if (!random_below(++woken)) running = threads[id].warp;
  }
  if (self) give_way();
}

void mbarrier_init(u32 address, u32 arrivals) {
  REQUIRE(arrivals && arrivals < 1 << 15, "an mbarrier for %u arrivals", arrivals);
  *(MBarrier*)in_block("an mbarrier", address, 8, 8) = {MARK, 0, arrivals, arrivals, 0};
}

void mbarrier_arrive(u32 address, bool is_remote, u32 expected_bytes) {
  MBarrier& barrier = mbarrier_at(address, is_remote);
  REQUIRE(barrier.pending, "more arrivals than the mbarrier at %#x was set up for", address);
  REQUIRE(barrier.bytes + (long long)expected_bytes <= MOST_BYTES, "an mbarrier expects too many bytes");
  barrier.bytes += expected_bytes, --barrier.pending;
  flip_if_complete(barrier, address);
}

bool mbarrier_wait(u32 address, u32 parity) {
  REQUIRE(parity < 2, "%u is no parity", parity);
  while (mbarrier_at(address, false).phase == parity) awaited[self->id] = address, suspend("an mbarrier");
  return true;
}
