// ldmatrix, mma.sync and wgmma, with the fragment layouts of the PTX manual. Every product has 32 bytes of k.

// One warp's product.
static double left[16][32], right[32][256], sums[16][256];

static int depth_of(Type type) { return 32 / format_of(type).bytes; }
static double& sum_of(int lane, int i) { return sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2]; }
static void require_whole(Warp& warp, const char* name) { REQUIRE(warp.live == ~0u, "%s by part of a warp", name); }

// Towards zero, as tensor cores round.
static double cut(double value, int fraction_bits) {
  return bits_as<double>(bits_as<u64>(value) & ~0ull << (52 - fraction_bits));
}

static u32 sum_bits(Type type, double sum) { return type == s32 ? (u32)(long long)sum : encode(f32, cut(sum, 23)); }

// Calls `put` with the k and the value of each element of a lane's register.
template <class Put> static void unpack(Type type, u32 word, int lane, int half, Put put) {
  const int bytes = format_of(type).bytes;
  for (int at = 0; at < 4; at += bytes) put((half * 16 + lane % 4 * 4 + at) / bytes, decode(type, word >> 8 * at));
}

static void unpack_left(Type type, const u32* words, int lane) {
  for (int i = 0; i < 4; ++i)
    unpack(type, words[i], lane, i / 2, [&](int k, double value) { left[lane / 4 + i % 2 * 8][k] = value; });
}

static void multiply(Product product) {
  typedef double Pair __attribute__((vector_size(16), aligned(8), may_alias));
  for (int row = 0, depth = depth_of(product.a); row < 16; ++row)
    for (int column = 0; column < product.columns; column += 8) {
      Pair *own = (Pair*)&sums[row][column], s0 = own[0], s1 = own[1], s2 = own[2], s3 = own[3];
      for (int k = 0; k < depth; ++k) {
        const Pair* b = (Pair*)&right[k][column];
        const double a = left[row][k];
        s0 += a * b[0], s1 += a * b[1], s2 += a * b[2], s3 += a * b[3];
      }
      own[0] = s0, own[1] = s1, own[2] = s2, own[3] = s3;
    }
}

// Hopper's sums of 8-bit floats: each term keeps 13 bits below the largest one's first, and so does the result.
static void multiply_shortly(Product product) {
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < product.columns; ++column) {
      double terms[33], largest = 0, total = 0;
      for (int k = 0; k < 33; ++k) {
        total += terms[k] = k < 32 ? left[row][k] * right[k][column] : sums[row][column];
        largest = fabs(terms[k]) > largest ? fabs(terms[k]) : largest;
      }
      if (largest && __builtin_isfinite(total)) {
        const double scale = power_of_two(13 - exponent_of(largest));
        int units = 0;
        for (double term : terms) units += (int)(term * scale);
        total = cut(units / scale, 13);
      }
      sums[row][column] = total;
    }
}

void load_matrices(int count, bool transposes, u32* const* to, u32 row) {
  struct Part { int count; bool transposes; u32* const* to; u32 row; } own{count, transposes, to, row};
  together("ldmatrix", &own, [](Warp& warp) {
    require_whole(warp, "ldmatrix");
    for (int square = 0; square < warp.part<Part>(0).count; ++square) {
      const u16* rows[8];
      for (int i = 0; i < 8; ++i) rows[i] = (u16*)in_block("ldmatrix", warp.part<Part>(square * 8 + i).row, 16, 16);
      for (int lane = 0; lane < 32; ++lane) {
        const Part& part = warp.part<Part>(lane);
        auto at = [&](int i) -> u32 { return part.transposes ? rows[i][lane / 4] : rows[lane / 4][i]; };
        *part.to[square] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

void mma(Product product, u32* const* d, const u32* a, const u32* b, const u32* c) {
  struct Part { Product product; u32* const* d; const u32 *a, *b, *c; } own{product, d, a, b, c};
  together("mma.sync", &own, [](Warp& warp) {
    require_whole(warp, "mma.sync");
    const Product product = warp.part<Part>(0).product;
    for (int lane = 0; lane < 32; ++lane) {
      const Part& part = warp.part<Part>(lane);
      unpack_left(product.a, part.a, lane);
      for (int i = 0; i < 2; ++i)
        unpack(product.b, part.b[i], lane, i, [&](int k, double value) { right[k][lane / 4] = value; });
      for (int i = 0; i < 4; ++i) sum_of(lane, i) = decode(product.sums, part.c[i]);
    }
    multiply(product);
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) *warp.part<Part>(lane).d[i] = sum_bits(product.sums, sum_of(lane, i));
  });
}

// A wgmma takes its accumulators away when it starts, and leaves this NaN until the wait that retires it.
constexpr u32 IN_FLIGHT = 0x7fd1a5e7;

struct Wgmma {
  Product product;
  Operand a, b;
  bool adds;
  u32 *registers[128], values[128];
};
static Groups<Wgmma> wgmmas[MOST_THREADS];
static bool is_fenced[MOST_THREADS];

// Calls `put` with the line (a row of a, or a column of b), the k and the value of each element.
template <class Put> static void read_shared(const Operand& operand, Type type, int first, int count, Put put) {
  const u64 descriptor = operand.descriptor;
  REQUIRE(!(descriptor & 0x3fffc000c000c000ull), "a descriptor has a base offset or a reserved bit: %#llx", descriptor);
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const u32 stride = (descriptor >> 32 & 0x3fff) << 4, width = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  const int bytes = format_of(type).bytes, each = 16 / bytes;
  auto read = [&](u32 offset, int line, int k) {
    const u32 address = map_to_block(swizzled(start + offset, width), self->block->rank);
    const char* piece = in_block("a wgmma operand", address, 16, 16);
    for (int i = 0; i < each; ++i) {
      const u32 code = bytes == 1 ? ((u8*)piece)[i] : bytes == 2 ? ((u16*)piece)[i] : ((u32*)piece)[i];
      put(line - first + i * operand.is_transposed, k + i * !operand.is_transposed, operand.scale * decode(type, code));
    }
  };
  if (operand.is_transposed) {
    const u32 across = width == 16 ? stride : leading, down = width == 16 ? leading : stride;
    for (int line = first; line < first + count; line += each)
      for (int k = 0; k < 2 * each; ++k)
        read(line * bytes / width * across + line * bytes % width + k / 8 * down + k % 8 * width, line, k);
  } else {
    for (int line = first; line < first + count; ++line)
      for (int half = 0; half < 2; ++half)
        read(line / 8 * stride + line % 8 * width + half * (width == 16 ? leading : 16), line, half * each);
  }
}

// The next one that sums into the same registers, from position `from` on.
static Wgmma* successor(Groups<Wgmma>& queue, size_t from, const u32* first_register) {
  for (size_t i = from; i < queue.entries.size(); ++i)
    if (queue.entries[i].operation.registers[0] == first_register) return &queue.entries[i].operation;
  return nullptr;
}

// The warp's 16 rows of the product at that position in its lanes' queues.
static void retire(Warp& warp, size_t position) {
  Groups<Wgmma>* queues = &wgmmas[warp.lanes->id];
  const Wgmma& first = queues->entries[position].operation;
  const Product product = first.product;
  for (int lane = 0; lane < 32; ++lane) {
    const Wgmma& own = queues[lane].entries[position].operation;
    REQUIRE(own.a.descriptor == first.a.descriptor && own.b.descriptor == first.b.descriptor && own.adds == first.adds,
            "the lanes of a warp disagree on a wgmma's operands");
    if (own.a.in_registers) unpack_left(product.a, own.a.registers, lane);
    for (int i = 0; i < product.columns / 2; ++i) sum_of(lane, i) = own.adds ? decode(product.sums, own.values[i]) : 0;
  }
  if (!first.a.in_registers)
    read_shared(first.a, product.a, warp.lanes->id % block_size / 32 % 4 * 16, 16,
                [](int row, int k, double value) { left[row][k] = value; });
  else if (first.a.scale < 0)
    for (auto& row : left)
      for (double& value : row) value = -value;
  read_shared(first.b, product.b, 0, product.columns,
              [](int column, int k, double value) { right[k][column] = value; });
  (product.a == e4m3 || product.a == e5m2 ? multiply_shortly : multiply)(product);
  for (int lane = 0; lane < 32; ++lane) {
    const Wgmma& own = queues[lane].entries[position].operation;
    Wgmma* next = successor(queues[lane], position + 1, own.registers[0]);
    for (int i = 0; i < product.columns / 2; ++i) {
      REQUIRE(*own.registers[i] == IN_FLIGHT, "an accumulator is written while a wgmma is under way");
      (next ? next->values[i] : *own.registers[i]) = sum_bits(product.sums, sum_of(lane, i));
    }
  }
}

void wgmma_fence() { is_fenced[self->id] = true; }

void wgmma(Product product, u32* const* d, const Operand& a, const Operand& b, bool adds) {
  REQUIRE(self->id % block_size < block_size / 128 * 128, "wgmma by part of a group of four warps");
  const Wgmma* earlier = successor(wgmmas[self->id], 0, d[0]);
  REQUIRE(earlier || is_fenced[self->id], "a wgmma takes its accumulators with no wgmma.fence");
  REQUIRE(!earlier || earlier->product.columns == product.columns, "wgmmas of two shapes share accumulators");
  // Not so for a: rows that a kernel leaves unused may lie in another stage.
  REQUIRE(!is_being_loaded(map_to_block((b.descriptor & 0x3fff) << 4, self->block->rank)),
          "a wgmma starts on a tile that TMA is still loading");
  Wgmma started{product, a, b, adds};
  for (int i = 0; i < product.columns / 2; ++i) {
    REQUIRE(!earlier || *d[i] == IN_FLIGHT, "an accumulator is written while a wgmma is under way");
    started.registers[i] = d[i], started.values[i] = *d[i], *d[i] = IN_FLIGHT;
  }
  wgmmas[self->id].add(started);
}

void wgmma_commit() { ++wgmmas[self->id].committed; }

void wgmma_await(u32 but) {
  is_fenced[self->id] = false;
  size_t due = wgmmas[self->id].due(but);
  together("wgmma.wait_group", &due, [](Warp& warp) {
    require_whole(warp, "wgmma.wait_group");
    const size_t due = warp.part<size_t>(0);
    for (int lane = 0; lane < 32; ++lane)
      REQUIRE(warp.part<size_t>(lane) == due, "the lanes of a warp diverge at a wgmma");
    for (size_t i = 0; i < due; ++i) retire(warp, i);
  });
  wgmmas[self->id].drop(due);
}

static void leave_matrices() {
  REQUIRE(wgmmas[self->id].entries.empty(), "it exits while a wgmma is under way");
  is_fenced[self->id] = false;
}
