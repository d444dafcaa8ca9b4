// Products of few rows with quantised weights, which are widened in registers.
//
// A block takes two bands of weights for 8 * ROW_TILES inputs. Its warps take the chunks by turns,
// each through a ring of its own, and their sums are added in order. So the order of an output's
// terms depends only on the width. If it is GROUPED, blockIdx.y is a segment.

constexpr int WARPS = THREADS / 32, ROWS = 8 * ROW_TILES;

struct Arguments {
  const Chunk* weights;
  const u16* inputs;
  Results results;
  Fusion fusion;
  int depth, chunks;  // of a row
};

union alignas(16) OfWarp {
  Chunk ring[STAGES][2];
  float sums[ROWS][36];  // padded, to meet no bank twice
};
static_assert(WARPS * sizeof(OfWarp) <= SHARED_BYTES, "the launch gives too little shared memory");

DEVICE void start_copy(Chunk& to, const Chunk& from, u64 policy) {
#pragma unroll
  for (int first = 0; first < sizeof(Chunk); first += 32 * 16) {
    const int byte = first + threadIdx.x % 32 * 16;
    if (first + 32 * 16 <= sizeof(Chunk) || byte < sizeof(Chunk))
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
                   :
                   : "r"(shared_address(&to) + byte), "l"((const char*)&from + byte), "l"(policy));
  }
}

// A lane's eight inputs among 32 columns, for each tile of rows.
struct Inputs {
  uint4 of_tile[ROW_TILES];

  DEVICE void load(const Arguments& a, Part part, int first_column) {
    const int column = first_column + threadIdx.x % 4 * 8;
#pragma unroll
    for (int n = 0; n < ROW_TILES; n++) {
      const int row = part.row + 8 * n + threadIdx.x % 32 / 4;
      const uint4* at = (const uint4*)(a.inputs + u64(row) * a.depth + column);
      of_tile[n] = row < part.end_row && column < a.depth ? *at : uint4{};
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, ROW_TILES <= 2 ? 2 : 1)
    multiply_packed(const __grid_constant__ Arguments a) {
  // Inputs are read this many runs of 32 columns ahead.
  constexpr int AHEAD = ROW_TILES <= 2 ? 4 : 8 / ROW_TILES;
  extern __shared__ __align__(16) char memory[];
  OfWarp* warps = (OfWarp*)memory;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Results& results = a.results;
  const int pairs = has_partners(results.epilogue) ? 8 : 16, first_column = 2 * pairs * blockIdx.x;
  const Part part =
      GROUPED ? results.segments.at(blockIdx.y) : Part{0, int(blockIdx.y * ROWS), results.rows};
  if (GROUPED && blockIdx.y >= results.segments.count()) return;
  // Each expert's matrix, and each half of a gate, is padded to whole bands.
  const int bands = (results.span + 15) / 16, own_bands = part.matrix * bands * (16 / pairs);
  const int first_band = own_bands + results.weight_row(first_column, false) / 16;
  const int second_band = pairs == 8 ? first_band + bands
                                     : min(first_band + 1, own_bands + (results.width - 1) / 16);

  const u64 policy = eviction_policy(GROUPED ? ROWS <= 32 : gridDim.y == 1);
  auto refill = [&](int stage, int chunk) {
    if (chunk < a.chunks) {
      start_copy(warps[warp].ring[stage][0], a.weights[u64(first_band) * a.chunks + chunk], policy);
      start_copy(warps[warp].ring[stage][1], a.weights[u64(second_band) * a.chunks + chunk], policy);
    }
    end_load();
  };
#pragma unroll
  for (int i = 0; i < STAGES; i++) refill(i, warp + i * WARPS);
  await_earlier();
  let_next_start();

  auto column = [&](int chunk, int quarter) {
    return (chunk + quarter / 4 * WARPS) * CHUNK_COLUMNS + quarter % 4 * 32;
  };
  Inputs inputs[AHEAD];
#pragma unroll
  for (int i = 0; i < AHEAD; i++) inputs[i].load(a, part, column(warp, i));
  // In the end, the threads take the block's pairs of results by turns.
  constexpr int TURNS = (16 * ROWS + THREADS - 1) / THREADS;
  auto row_in = [&](int turn) { return int(turn * THREADS + threadIdx.x) >> (pairs == 8 ? 3 : 4); };
  const int own = (threadIdx.x & pairs - 1) * 2;
  Fetched fetched[TURNS];
  char* destinations[TURNS];
  float factor = 1;
  if constexpr (FUSES) {
    factor = a.fusion.factor(results, threadIdx.x / 4);
    for (int i = 0; i < TURNS; i++) {
      fetched[i] = a.fusion.fetch(results, row_in(i), first_column + own);
      destinations[i] = a.fusion.destination(results, row_in(i), first_column + own);
    }
  }
  float sums[2][ROW_TILES][4] = {};
  for (int chunk = warp, stage = 0; chunk < a.chunks; chunk += WARPS) {
    await_loads<STAGES - 1>();
    __syncwarp();
    const Chunk(&pair)[2] = warps[warp].ring[stage];
    const Share shares[2][2] = {{{pair[0], 0}, {pair[0], 1}}, {{pair[1], 0}, {pair[1], 1}}};
    __syncwarp();
    refill(stage, chunk + STAGES * WARPS);
    stage = (stage + 1) % STAGES;
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
      const Inputs now = inputs[quarter % AHEAD];
      inputs[quarter % AHEAD].load(a, part, column(chunk, quarter + AHEAD));
#pragma unroll
      for (int band = 0; band < 2; band++) {
        const uint4 upper = shares[band][0].eight(quarter), lower = shares[band][1].eight(quarter);
#pragma unroll
        for (int n = 0; n < ROW_TILES; n++) {
          const uint4 x = now.of_tile[n];
          Bf16::mma(sums[band][n], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
          Bf16::mma(sums[band][n], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 8 * ROW_TILES; i++) {
    const int band = i / (4 * ROW_TILES), n = i / 4 % ROW_TILES, j = i % 4;
    warps[warp].sums[8 * n + lane % 4 * 2 + j % 2][16 * band + j / 2 * 8 + lane / 4] =
        sums[band][n][j];
  }
  __shared__ float factors[THREADS / 4];
  factors[threadIdx.x / 4] = factor;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < TURNS && row_in(i) < ROWS; i++) {
    auto total = [&](int at) {
      float2 total = {};
#pragma unroll
      for (int w = 0; w < WARPS; w++)
        total.x += warps[w].sums[row_in(i)][at], total.y += warps[w].sums[row_in(i)][at + 1];
      const float by = FUSES ? factors[row_in(i)] : 1;
      return float2{__fmul_rn(total.x, by), __fmul_rn(total.y, by)};
    };
    const int row = part.row + row_in(i), column = first_column + own;
    float2 pair = total(own), partner = pairs == 8 ? total(own + 16) : pair;
    if (results.bias) {
      pair = results.biased(pair, column, false, part);
      partner = results.biased(partner, column, pairs == 8, part);
    }
    if (FUSES && results.epilogue == ROTATE) {
      Fusion::rotate(results, destinations[i], 0, pair, partner, fetched[i]);
    } else if (FUSES && results.epilogue == ADD_AND_WEIGH) {
      const float squares = a.fusion.add_and_weigh(results, row, column, pair, fetched[i]);
      a.fusion.note_squares<16>(results, row, first_column, squares);
    } else {
      results.specialise([&](auto known) {
        const float2 value = results.value<known.kind>(pair, partner);
        results.line<known.kind>(row, column, part).put(0, value);
      });
    }
  }
}
