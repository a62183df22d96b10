// Global and shared memory. Each area ends where pages that fault begin.

constexpr int POISON = 0xff;  // a NaN in every floating-point type
constexpr u32 SHARED_START = 1024, RANK_SHIFT = 24;  // as on Hopper, where an address includes its block's rank
constexpr size_t MOAT = 64 << 20;

struct Area { const char* name; char* start; size_t nbytes; };
static std::vector<Area> areas;
static u32 shared_bytes;

// From a file, whose last bytes are the area's, or else anonymous.
static Area map_area(const char* name, size_t nbytes, int file, bool is_writable) {
  const size_t page = sysconf(_SC_PAGESIZE), padded = (nbytes + 15) / 16 * 16;
  const size_t length = file < 0 ? (padded / page + 1) * page : lseek(file, 0, SEEK_END);
  char* all = (char*)mmap(nullptr, length + 2 * MOAT, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  const int access = PROT_READ | (is_writable ? PROT_WRITE : 0);
  const int kind = MAP_FIXED | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
  REQUIRE(all != MAP_FAILED && mmap(all + MOAT, length, access, kind, file, 0) != MAP_FAILED, "cannot map %s", name);
  areas.push_back({name, all + MOAT + length - padded, nbytes});
  return areas.back();
}

static void report_bad_access(int, siginfo_t* signal, void*) {
  for (const Area& area : areas) {
    const long offset = (char*)signal->si_addr - area.start;
    if (offset >= 0 && offset < (long)area.nbytes) fault("a write to %s, which is only to be read", area.name);
    if (offset > -(long)MOAT && offset < (long)(area.nbytes + MOAT))
      fault("an access out of bounds, at byte %ld of the %zu of %s", offset, area.nbytes, area.name);
  }
  fault("an access out of bounds, far from every buffer");
}

// The compiler's sanitizer calls these.
struct SourceLine { const char* file; u32 line; };
extern "C" void __ubsan_handle_type_mismatch_v1(SourceLine* at, void*) {
  fault("a misaligned access in line %u", at->line);
}
extern "C" void __ubsan_handle_out_of_bounds(SourceLine* at, long index) {
  fault("index %ld is outside its array in line %u", index, at->line);
}

char* shared_memory() { return self->block->shared; }

u32 shared_address(const void* pointer) {
  const long offset = (const char*)pointer - self->block->shared;
  REQUIRE(offset >= 0 && offset <= shared_bytes, "a pointer is out of bounds of shared memory, at byte %ld", offset);
  return self->block->rank << RANK_SHIFT | (SHARED_START + offset);
}

u32 map_to_block(u32 address, u32 rank) {
  REQUIRE(rank < cluster_size, "a cluster of %u has no block %u", cluster_size, rank);
  return rank << RANK_SHIFT | address % (1 << RANK_SHIFT);
}

static char* in_cluster(const char* what, u32 address, u32 nbytes, u32 alignment) {
  const u32 rank = address >> RANK_SHIFT;
  const int offset = address % (1 << RANK_SHIFT) - SHARED_START;
  REQUIRE(rank < cluster_size && offset >= 0 && offset + nbytes <= shared_bytes,
          "%s is out of bounds, at byte %d of the %u of shared memory", what, offset, shared_bytes);
  REQUIRE(address % alignment == 0,
          "%s is misaligned: byte %d of shared memory is no multiple of %u", what, offset, alignment);
  REQUIRE(blocks[rank].live, "%s reaches a block that has exited", what);
  return blocks[rank].shared + offset;
}

static char* in_block(const char* what, u32 address, u32 nbytes, u32 alignment) {
  REQUIRE(address >> RANK_SHIFT == self->block->rank, "%s is not in the block's own shared memory", what);
  return in_cluster(what, address, nbytes, alignment);
}

// The 16-byte piece's place in its line is mixed with the number of its 128 bytes. A width of 16 mixes nothing.
static u32 swizzled(u32 address, u32 width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

void load_shared(u32 address, bool is_remote, int count, u32* const* to) {
  const u32* from = (u32*)(is_remote ? in_cluster : in_block)("ld.shared", address, 4 * count, 4 * count);
  for (int i = 0; i < count; ++i) *to[i] = from[i];
}

void store_shared(u32 address, int count, const u32* from) {
  memcpy(in_block("st.shared", address, 4 * count, 4 * count), from, 4 * count);
}
