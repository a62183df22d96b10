// cp.async and TMA. A copy into shared memory poisons its target at once, and every copy is made as late as it may be.

struct Copy { char* to; const char* from; u32 nbytes, read_bytes; };
static Groups<Copy> copies[MOST_THREADS];

void copy_async(u32 to, u64 from, u32 nbytes, u32 read_bytes) {
  REQUIRE(read_bytes <= nbytes, "cp.async reads %u bytes of %u", read_bytes, nbytes);
  REQUIRE(!read_bytes || from % nbytes == 0, "the source of a cp.async of %u bytes is misaligned", nbytes);
  char* target = in_block("cp.async", to, nbytes, nbytes);
  memset(target, POISON, nbytes);
  copies[self->id].add({target, (const char*)from, nbytes, read_bytes});
}

void commit_copies() { ++copies[self->id].committed; }

void await_copies(u32 but) {
  Groups<Copy>& own = copies[self->id];
  const size_t due = own.due(but);
  for (size_t i = 0; i < due; ++i) {
    const Copy& copy = own.entries[i].operation;
    memset(copy.to, 0, copy.nbytes);
    memcpy(copy.to, copy.from, copy.read_bytes);
  }
  own.drop(due);
}

// As in the recipe, with a stride for the first axis too. A kernel's 128 bytes begin with this one's address, twice.
struct TensorMap {
  Area area;
  long start, rank, rounds_to_tf32, swizzle, is_im2col, shape[5], strides[5], box[5], lower[2], upper[2], steps[2];

  long line_bytes() const { return box[0] * strides[0]; }
  long lines() const { return box[1] * box[2] * box[3] * box[4]; }
};

struct Transfer { const TensorMap* map; Box box; u32 tile, barrier; };
static std::vector<Transfer> loads;
static Groups<Transfer> stores[MOST_THREADS];

static const TensorMap* checked_map(const Box& box) {
  const u64* words = (const u64*)box.map;
  REQUIRE(box.map % 64 == 0 && words[0] == ~words[1], "TMA is given something that is no tensor map");
  const TensorMap& map = *(const TensorMap*)words[0];
  REQUIRE(map.rank == box.rank && map.is_im2col == box.is_im2col,
          "the map of %s is of another rank or mode", map.area.name);
  REQUIRE((int)box.at[0] * map.strides[0] % 16 == 0,
          "a box of %s is misaligned, at element %d", map.area.name, box.at[0]);
  for (int i = 0; i < 2 && map.is_im2col; ++i) {
    const int at = box.at[i + 1];
    REQUIRE(at >= map.lower[i] && at < map.shape[i + 1] + map.upper[i], "an im2col window starts outside the image");
    REQUIRE(box.taps[i] < 256, "an im2col offset of %u", box.taps[i]);
  }
  REQUIRE(!map.is_im2col || box.at[3] < map.shape[3], "an im2col window starts outside the batch");
  return &map;
}

// Calls `visit` with each 16 bytes of shared memory, their place in the tensor, and how many of them are inside it.
template <class Visit> static void for_each_piece(const Transfer& transfer, Visit visit) {
  const TensorMap& map = *transfer.map;
  long at[5] = {};
  for (int axis = 0; axis < map.rank; ++axis) at[axis] = (int)transfer.box.at[axis];
  for (long line = 0, address = transfer.tile; line < map.lines(); ++line) {
    bool is_inside = true;
    long offset = map.start;
    for (int axis = 1; axis < map.rank; ++axis) {
      const long position = at[axis] + (map.is_im2col && axis < 3 ? transfer.box.taps[axis - 1] : 0);
      is_inside &= position >= 0 && position < map.shape[axis], offset += position * map.strides[axis];
    }
    for (long byte = at[0] * map.strides[0], end = byte + map.line_bytes(); byte < end; byte += 16, address += 16) {
      const long left = is_inside && byte >= 0 ? map.shape[0] * map.strides[0] - byte : 0;
      const long count = left < 0 ? 0 : left > 16 ? 16 : left;
      REQUIRE(!count || offset + byte + count <= (long)map.area.nbytes, "TMA goes out of bounds of %s", map.area.name);
      visit(in_cluster("a TMA box", swizzled(address, map.swizzle), 16, 16), map.area.start + offset + byte, count);
    }
    for (int axis = 1; axis < map.rank; ++axis) {
      if (!map.is_im2col) {
        if (++at[axis] < (int)transfer.box.at[axis] + map.box[axis]) break;
        at[axis] = (int)transfer.box.at[axis];
      } else if (axis < 3) {
        if ((at[axis] += map.steps[axis - 1]) < map.shape[axis] + map.upper[axis - 1]) break;
        at[axis] = map.lower[axis - 1];
      } else {
        ++at[axis];
      }
    }
  }
}

void tma_prefetch(const Box& box) { checked_map(box); }

// With a mask, the box and its barrier are at the same places in each of those blocks.
void tma_load(const Box& box, u32 to, u32 barrier, int multicast_mask) {
  const TensorMap* map = checked_map(box);
  REQUIRE(to >> RANK_SHIFT == barrier >> RANK_SHIFT, "a TMA load has its box and its barrier in two blocks");
  const u32 mask = multicast_mask < 0 ? 1u << (to >> RANK_SHIFT) : multicast_mask;
  for (u32 rank = 0; mask >> rank; ++rank) {
    if (!(mask >> rank & 1)) continue;
    const Transfer load{map, box, map_to_block(to, rank), map_to_block(barrier, rank)};
    in_cluster("a TMA box", load.tile, map->lines() * map->line_bytes(), 128);
    mbarrier_at(load.barrier, true);
    for_each_piece(load, [](char* piece, char*, long) { memset(piece, POISON, 16); });
    loads.push_back(load);
  }
}

static bool is_being_loaded(u32 address) {
  for (const Transfer& load : loads)
    if (address - load.tile < load.map->lines() * load.map->line_bytes()) return true;
  return false;
}

// One that a thread is waiting for. Returns whether there was any.
static bool land_a_load() {
  const size_t first = loads.empty() ? 0 : random_below(loads.size());
  for (size_t i = 0; i < loads.size(); ++i) {
    const size_t at = (first + i) % loads.size();
    const Transfer load = loads[at];
    if (!waiter_at(load.barrier)) continue;
    loads.erase(loads.begin() + at);
    for_each_piece(load, [&](char* piece, char* global, long count) {
      memset(piece, 0, 16);
      memcpy(piece, global, count);
      for (int word = 0; word < 4 * load.map->rounds_to_tf32; ++word)
        ((u32*)piece)[word] = nearest_tf32_even(((u32*)piece)[word]);
    });
    MBarrier& barrier = mbarrier_at(load.barrier, true);
    barrier.bytes -= load.map->lines() * load.map->line_bytes();
    flip_if_complete(barrier, load.barrier);
    return true;
  }
  return false;
}

void tma_store(const Box& box, u32 from) {
  const TensorMap* map = checked_map(box);
  for (int axis = 0; axis < box.rank; ++axis) REQUIRE((int)box.at[axis] >= 0, "a TMA store starts before its tensor");
  in_block("a TMA box", from, map->lines() * map->line_bytes(), 128);
  stores[self->id].add({map, box, from, 0});
}

void commit_stores() { ++stores[self->id].committed; }

void await_stores(u32 but) {
  Groups<Transfer>& own = stores[self->id];
  running = nullptr, give_way();  // to any warp that would overwrite the tile too early
  const size_t due = own.due(but);
  for (size_t i = 0; i < due; ++i)
    for_each_piece(own.entries[i].operation, [](char* piece, char* to, long count) { memcpy(to, piece, count); });
  own.drop(due);
}

static void leave_copies() {
  copies[self->id].entries.clear();
  REQUIRE(stores[self->id].entries.empty(), "it exits before TMA has read what it stores");
  if (self->block->live) return;
  for (const Transfer& load : loads)
    REQUIRE(load.tile >> RANK_SHIFT != self->block->rank, "its block exits while a TMA load is under way");
}
