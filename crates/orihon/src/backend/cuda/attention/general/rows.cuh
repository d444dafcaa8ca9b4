// Tiles of rows in shared memory for mma.sync, and how they get there.

constexpr int WARPS = THREADS / 32;

// Whole lines of 128 bytes: a copy that straddles them reads half as much again from the L2 cache.
template <class Format, int COLUMNS>
using Row = char[(COLUMNS * sizeof(typename Format::Stored) + 127) / 128 * 128];
using QueryRow = Row<PRODUCT, KEY_DEPTH>;
using KeyRow = Row<TILE, KEY_DEPTH>;
using ValueRow = Row<TILE, VALUE_DEPTH>;

// Pieces of sixteen bytes trade places by row, so that ldmatrix meets no bank twice. A tile starts
// at a multiple of eight rows.
DEVICE u32 swizzled(u32 row, u32 byte) { return byte ^ row % 8 * 16; }

// A row in global memory. One that is not real becomes zeros: its memory may hold a NaN.
struct Source {
  const char* start;
  bool real;
};

// LANES threads start to fill the bytes from FIRST to END of ROWS rows, of which `length` come from
// the source. Without a `policy`, the cache follows its own.
template <int ROWS, int LANES, int FIRST, int END, class Line, class Locate>
DEVICE void copy(Line* tile, int length, Locate locate, const u64* policy) {
  constexpr int PIECES = (END - FIRST) / 16;
#pragma unroll
  for (int first = 0; first < ROWS * PIECES; first += LANES) {
    const u32 index = first + threadIdx.x % LANES, row = index / PIECES, byte = index % PIECES * 16;
    const Source source = locate(row);
    if (ROWS * PIECES % LANES != 0 && row >= ROWS) break;
    const u32 to = shared_address(tile[row]) + swizzled(row, FIRST + byte);
    const u32 bytes = source.real && byte < length ? 16 : 0;
#define COPY_WITH_POLICY(form)                                                                     \
  asm volatile("cp.async.cg.shared.global.L2::cache_hint" form " [%0], [%1], 16, %2, %3;" ::"r"(   \
                   to),                                                                            \
               "l"(source.start + byte), "r"(bytes), "l"(*policy))
    // Memory serves two lines a little faster when they are asked for together.
    if (policy && (END - FIRST) % 256 == 0) COPY_WITH_POLICY(".L2::256B");
    else if (policy) COPY_WITH_POLICY("");
    else
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(source.start + byte), "r"(bytes));
  }
}

// The same at once and in columns, a number at a time. `put` gets a row, a column and its value.
template <class From, int ROWS, int LANES, int FIRST, int END, class Locate, class Put>
DEVICE void convert(int length, Locate locate, Put put) {
#pragma unroll 8
  for (int first = 0; first < ROWS * (END - FIRST); first += LANES) {
    const u32 index = first + threadIdx.x % LANES;
    const u32 row = index / (END - FIRST), column = index % (END - FIRST);
    const Source source = locate(row);
    const bool real = row < ROWS && source.real && column < length;
    const float value = real ? read<From>(source.start, column) : 0;
    if (row < ROWS) put(row, FIRST + column, value);
  }
}

template <class Format, class Line> DEVICE void put(Line* tile, u32 row, u32 column, float value) {
  write<Format>(tile[row] + swizzled(row, column * sizeof(typename Format::Stored)), 0, value);
}

// Those of two columns that a row in global memory has. The first is even.
template <class Format>
DEVICE void write_within(char* row, int column, int columns, float first, float second) {
  if (column >= columns) return;
  if (ALIGNED) {
    write_pair<Format>(row, column, first, second);
  } else {
    write<Format>(row, column, first);
    if (column + 1 < columns) write<Format>(row, column + 1, second);
  }
}
