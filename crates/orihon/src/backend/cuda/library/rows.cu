// Kernels that stream through rows of any format. They are bound by memory, so the format is an
// argument and not a constant. A thread takes eight neighbouring columns.

constexpr u32 NO_SLOT = 0xffffffff;

// In the order of `DataType`.
enum Type { TYPE_F32, TYPE_F16, TYPE_BF16, TYPE_FP8 };

struct Typed {
  Strided rows;
  Type type;
  float scale;
  u32 columns;
  int aligned;  // whether rows are whole eights, and start on 16 bytes

  template <class Use> DEVICE void with_format(Use use) const {
    if (type == TYPE_F32) use(F32());
    else if (type == TYPE_F16) use(F16());
    else if (type == TYPE_BF16) use(Bf16());
    else use(Fp8());
  }

  // Zeros beyond the last column.
  DEVICE Eight load(const char* row, u32 column) const {
    Eight eight;
    with_format([&](auto format) {
      using Format = decltype(format);
      using Stored = typename Format::Stored;
      struct alignas(sizeof(Stored) == 1 ? 8 : 16) { Stored at[8]; } stored = {};
      if (aligned) stored = *(decltype(stored)*)((const Stored*)row + column);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (!aligned && column + i < columns) stored.at[i] = ((const Stored*)row)[column + i];
        eight.at[i] = scale * read<Format>((const char*)stored.at, i);
      }
    });
    return eight;
  }

  DEVICE void store(char* row, u32 column, const Eight& eight) const {
    with_format([&](auto format) {
      using Format = decltype(format);
      using Stored = typename Format::Stored;
      struct alignas(sizeof(Stored) == 1 ? 8 : 16) { Stored at[8]; } stored;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        write<Format>((char*)stored.at, i, same<Format, Fp8> ? eight.at[i] / scale : eight.at[i]);
        if (!aligned && column + i < columns) ((Stored*)row)[column + i] = stored.at[i];
      }
      if (aligned) *(decltype(stored)*)((Stored*)row + column) = stored;
    });
  }
};

struct Place {
  u32 batch, row, head, column;
};

// Calls `use` with each place of a shape that falls to this thread.
template <class Use> DEVICE void for_places(const u32 (&shape)[4], Use use) {
  const u64 eights = (shape[3] + 7) / 8, of_token = shape[2] * eights;
  const u64 count = u64(shape[0]) * shape[1] * of_token;
  for (u64 i = u64(blockIdx.x) * THREADS + threadIdx.x; i < count; i += u64(gridDim.x) * THREADS) {
    const u64 token = i / of_token, within = i % of_token;
    use(Place{u32(token / shape[1]), u32(token % shape[1]), u32(within / eights),
              u32(within % eights * 8)});
  }
}

struct Transfer {
  Typed tokens, cache;
  const u32* slots;
  u32 shape[4];  // of the tokens
  u32 block_size;
  int gathers;
};

KERNEL transfer(const __grid_constant__ Transfer a) {
  for_places(a.shape, [&](Place at) {
    const u32 slot = a.slots[at.row];
    if (slot == NO_SLOT) return;
    char* token = a.tokens.rows.at(0, at.row, at.head);
    char* cached = a.cache.rows.at(slot / a.block_size, slot % a.block_size, at.head);
    if (a.gathers) a.tokens.store(token, at.column, a.cache.load(cached, at.column));
    else a.cache.store(cached, at.column, a.tokens.load(token, at.column));
  });
}

struct Part {
  Typed output;
  Strided log_sums;
};

struct Merge {
  Part parts[MAX_PARTS], whole;  // the whole's log-sum-exp may be null
  u32 shape[4];
  int count;
};

KERNEL merge(const __grid_constant__ Merge a) {
  for_places(a.shape, [&](Place at) {
    auto row = [&](const Strided& rows) { return rows.at(at.batch, at.row, at.head); };
    auto log_sum_of = [&](int p) {
      const float given = *(float*)row(a.parts[p].log_sums);
      return given == INFINITY ? -INFINITY : given;
    };
    float highest = -INFINITY, weight = 0;
    for (int p = 0; p < a.count; p++) highest = fmaxf(highest, log_sum_of(p));
    Eight sum = {};
    for (int p = 0; p < a.count; p++) {
      const float log_sum = log_sum_of(p);
      if (log_sum == -INFINITY) continue;
      const float share = expf(log_sum - highest);
      const Eight part = a.parts[p].output.load(row(a.parts[p].output.rows), at.column);
      weight += share;
      for (int i = 0; i < 8; i++) sum.at[i] += share * part.at[i];
    }
    for (float& value : sum.at) value *= weight == 0 ? 0 : 1 / weight;
    a.whole.output.store(row(a.whole.output.rows), at.column, sum);
    if (a.whole.log_sums.start && at.column == 0)
      *(float*)row(a.whole.log_sums) = highest + logf(weight);
  });
}

struct Largest {
  Typed numbers;
  u32* bits;  // of a float that is not negative, which compare as it does
  u32 shape[4];
};

KERNEL largest(const __grid_constant__ Largest a) {
  float top = 0;
  for_places(a.shape, [&](Place at) {
    const Eight eight = a.numbers.load(a.numbers.rows.at(at.batch, at.row, at.head), at.column);
    for (float value : eight.at) top = fabsf(value) < INFINITY ? fmaxf(top, fabsf(value)) : top;
  });
  top = across_lanes(top, Max());
  if (threadIdx.x % 32 == 0) atomicMax(a.bits, __float_as_uint(top));
}
