// Quantised weights, as `packing.rs` lays them out.
//
// A matrix is bands of sixteen rows, and a band is chunks of 128 columns. Of each 32 columns, lane
// l has the eight from 8 * (l % 4), in the rows l / 4 and l / 4 + 8. A word holds the codes of
// several pairs, with the first of each in its low half.
// A value is (code - CENTRE) * scale + offset, or its level in a table times the scale.

constexpr int CHUNK_COLUMNS = 128;
// The groups that a lane meets in one row of a chunk.
constexpr int OWN_GROUPS = GROUP <= 32 ? 4 : CHUNK_COLUMNS / GROUP;
// Such codes are too wide for bf16, so they are widened in f32, with scales and offsets in f16.
constexpr bool BYTES = LOW_BITS == 8;

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T at[N];
};

// Each group's scale, followed by its offset if there are any.
using Lines = Run<u16, OWN_GROUPS * (1 + OFFSETS)>;

struct alignas(16) Chunk {
  Run<u32, LOW_BITS> low[2][32];
#if HIGH_BITS
  Run<u32, HIGH_BITS> high[2][32];
#endif
  Lines lines[2][GROUP == 16 ? 16 : 8];
};

DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (a & mask) | b, which the compiler would make two instructions of.
DEVICE u32 select_into(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// A lane's part of one row of a chunk.
struct Share {
  Run<u32, LOW_BITS> low;
  Run<u32, HIGH_BITS ? HIGH_BITS : 1> high;
  Lines lines;

  DEVICE Share(const Chunk& chunk, int half) {
    const int lane = threadIdx.x % 32;
    low = chunk.low[half][lane];
#if HIGH_BITS
    high = chunk.high[half][lane];
#endif
    lines = chunk.lines[half][GROUP == 16 ? lane / 2 : lane / 4];
  }

  // One of its sixteen pairs, in bf16. The whole warp calls it.
  DEVICE u32 pair(int index) const {
    const int line = index / (16 / OWN_GROUPS) * (1 + OFFSETS);
    const u32 scale = lines.at[line], offset = OFFSETS ? lines.at[line + OFFSETS] : 0;
    const u32 word = low.at[index * LOW_BITS / 16] >> index * LOW_BITS % 16;
    if constexpr (BYTES) {
      const float2 by = F16::unpack(scale | offset << 16);
      auto value = [&](u32 byte) {
        const float level = __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + byte));
        return fmaf(level - float((1 << 23) + CENTRE), by.x, by.y);
      };
      return Bf16::pack(value(0), value(2));
    }
#ifdef TABLE
    // The lanes hold the table twice, so the bit above a code does no harm.
    const u64 eight = threadIdx.x & 8 ? TABLE_END : TABLE;
    const u32 own = Bf16::pack((signed char)(eight >> threadIdx.x % 8 * 8), 0);
    const u32 levels = __byte_perm(__shfl_sync(ALL_LANES, own, word & 31),
                                   __shfl_sync(ALL_LANES, own, word >> 16 & 31), 0x5410);
#else
    // In the fraction of 128, a code counts as itself.
    u32 raised = select_into(word, ((1 << LOW_BITS) - 1) * 0x10001, 0x43004300);
#if HIGH_BITS
    const int from = index * HIGH_BITS % 16;
    const u32 top = high.at[index * HIGH_BITS / 16];
    raised = select_into(from > LOW_BITS ? top >> from - LOW_BITS : top << LOW_BITS - from,
                         ((1 << HIGH_BITS) - 1 << LOW_BITS) * 0x10001, raised);
#endif
    const u32 levels = fma_pairs(raised, 0x3f803f80, (0xc300u + CENTRE) * 0x10001);
#endif
    return fma_pairs(levels, __byte_perm(scale, 0, 0x1010), __byte_perm(offset, 0, 0x1010));
  }

  // Its eight among the 32 columns from 32 * `quarter`.
  DEVICE uint4 eight(int quarter) const {
    const int first = 4 * quarter;
    return {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)};
  }
};
