// The order of a block's tiles, and the warps that copy their operands to shared memory.
//
// The blocks of a cluster have neighbouring rows, and each copies half of their weights.
// The axes of the tensor maps, and their boxes:
//   inputs         column, row                128 bytes, `box_rows`
//   weights        column, row, -, expert     128 bytes, TILE_COLUMNS / CLUSTER
//   with partners  column, row, half, head    128 bytes, TILE_COLUMNS / 2, 2 / CLUSTER, 1
// If it is GROUPED, a tile's rows are one segment, and a gate has an expert in place of the head.

constexpr int CONSUMERS = THREADS / 128, SUMS = TILE_COLUMNS / 2;
constexpr bool IN_FP8 = same<OPERAND, Fp8>;
// Tiles that run together are from a band of this many rows, whose inputs stay in the L2 cache.
[[maybe_unused]] constexpr int BAND_ROWS = 2048;
// The residual stream is prefetched this many panels before a tile's end.
constexpr int RESIDUAL_LEAD = 24;

struct Arguments {
  TensorMap inputs, weights;
  Results results;
  Fusion fusion;
  const float* input_scales;   // [row]
  const float* weight_scales;  // [weight row], or [weight row / 8][panels padded to fours]
  int panels;                  // in a row
  int box_rows;                // TILE_ROWS, or the most in use if they are fewer
  int row_tiles, column_tiles; // a cluster's rows count as one tile
};

// DEPTH panels. A product always reads 64 rows; those beyond the inputs give unused sums.
struct Stage {
  Tile<TILE_ROWS, DEPTH * PANEL_COLUMNS> inputs;
  Tile<TILE_COLUMNS, DEPTH * PANEL_COLUMNS> weights;
};

struct Shared {
  Stage stages[STAGES];
  Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");
static_assert(TILE_ROWS + DEPTH * TILE_COLUMNS >= 64, "a product would read beyond its stage");

// Calls `take(part, column)` with the rows and the first column of each of this block's tiles.
template <class Take> DEVICE void for_tiles(const Arguments& a, Take take) {
  const int columns = has_partners(a.results.epilogue) ? TILE_COLUMNS / 2 : TILE_COLUMNS;
#if GROUPED
  const int tiles = uniform(a.results.segments.count()) * a.column_tiles;
  for (int i = blockIdx.x; i < tiles; i += gridDim.x) {
    const Part own = a.results.segments.at(i / a.column_tiles);
    take(Part{uniform(own.matrix), own.row, uniform(own.end_row)}, i % a.column_tiles * columns);
  }
#else
  constexpr u32 BAND = BAND_ROWS / TILE_ROWS / CLUSTER;
  for (u32 i = blockIdx.x / CLUSTER; i < a.row_tiles * a.column_tiles; i += gridDim.x / CLUSTER) {
    const u32 first = i / (BAND * a.column_tiles) * BAND, within = i - first * a.column_tiles;
    const u32 height = min(BAND, a.row_tiles - first);
    const int row = ((first + within % height) * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS;
    take(Part{0, row, a.results.rows}, within / height * columns);
  }
#endif
}

// This block's share of a tile's weights, on the axes of their map.
DEVICE int3 weights_at(const Results& results, int expert, int column) {
  const int rank = blockIdx.x % CLUSTER;
  if (FUSES && results.epilogue == ROTATE) return {column % results.span, 0, column / results.span};
  if (results.epilogue == GATE) return {column, rank, expert};
  return {column + rank * TILE_COLUMNS / CLUSTER, 0, expert};
}

// Weights need not wait for the kernel before, so the memory stays busy between the two.
DEVICE void copy_weights(const Arguments& a, Shared& shared) {
  const u64 policy = eviction_policy(GROUPED ? TILE_ROWS <= 32 : a.row_tiles == 1);
  const int own = blockIdx.x % CLUSTER * TILE_COLUMNS / CLUSTER;
  u32 count = 0;
  for_tiles(a, [&](Part part, int column) {
    const int3 at = weights_at(a.results, part.matrix, column);
    for (int first = 0; first < a.panels; first += DEPTH) {
      Barrier& filled = shared.ring.claim(count);
      auto& tile = shared.stages[count++ % STAGES].weights;
      if (!elected()) continue;
      filled.arrive_and_expect(sizeof(tile));
#pragma unroll
      for (int i = 0; i < DEPTH; i++)
        copy_box<CLUSTER>(tile.pieces[i][own], a.weights, (first + i) * PANEL_COLUMNS, at, filled,
                          policy);
    }
  });
  let_next_start();
}

// All blocks add to the residual stream at once, and would wait for it to come from memory.
DEVICE void prefetch_residual(const Results& results, int first_row, int column) {
  const int bytes = 4 * min(TILE_COLUMNS, results.width - column);
  for (int row = first_row + threadIdx.x % 32; row < min(first_row + TILE_ROWS, results.rows);
       row += 32)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
                 :
                 : "l"(results.output + row * results.stride + 4 * column), "r"(bytes));
}

DEVICE void copy_inputs(const Arguments& a, Shared& shared) {
  const u64 policy = eviction_policy(false);
  u32 count = 0;
  await_earlier();
  for_tiles(a, [&](Part part, int column) {
    for (int first = 0; first < a.panels; first += DEPTH) {
      if (TILE_ROWS > 64 && a.results.epilogue == ADD && a.panels - first == RESIDUAL_LEAD)
        prefetch_residual(a.results, part.row, column);
      Barrier& filled = shared.ring.claim(count);
      auto& tile = shared.stages[count++ % STAGES].inputs;
      if (!elected()) continue;
      filled.arrive_and_expect(sizeof(tile) / TILE_ROWS * a.box_rows);
#pragma unroll
      for (int i = 0; i < DEPTH; i++)
        copy_box(tile.pieces[i], a.inputs, (first + i) * PANEL_COLUMNS, {part.row, 0, 0}, filled,
                 policy);
    }
  });
}
