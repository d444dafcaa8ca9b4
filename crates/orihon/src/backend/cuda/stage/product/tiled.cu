// Products with row-major weights on Hopper, in 16 bits or in FP8, for any number of rows.
//
// A block stays on its multiprocessor and takes tiles of TILE_ROWS inputs by TILE_COLUMNS weight
// rows. One warp copies weights, another inputs, and each warpgroup multiplies 64 of the rows. An
// output is always one chain of sums in the order of its terms, so its bits depend on no tile.
//
// The blocks of a cluster have neighbouring rows, and each copies half of their weights.
// The axes of the tensor maps, and their boxes:
//   inputs    column, row          128 bytes, TILE_ROWS
//   weights   column, row          128 bytes, TILE_COLUMNS / CLUSTER
//   of gates  column, row, half    128 bytes, TILE_COLUMNS / 2, 2 / CLUSTER

constexpr int CONSUMERS = THREADS / 128, SUMS = TILE_COLUMNS / 2;
constexpr bool IN_FP8 = same<OPERAND, Fp8>;
// Tiles that run together are from a band of this many rows, whose inputs stay in the L2 cache.
constexpr int BAND_ROWS = 2048;

struct Arguments {
  TensorMap inputs, weights;
  Results results;
  const float* input_scales;   // [row]
  const float* weight_scales;  // [weight row / 8][panel, or 1 without PANEL_SCALES][8]
  int panels;                  // in a row
  int row_tiles, column_tiles;  // a cluster's rows count as one tile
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

// The depth is 32 bytes. The letters number the operands that follow the sums.
#define FORM_Bf16 "k16.f32.bf16.bf16 "
#define FORM_F16 "k16.f32.f16.f16 "
#define FORM_Fp8 "k32.f32.e4m3.e4m3 "
#define ORDER_Bf16 ", 0, 0"
#define ORDER_F16 ", 0, 0"
#define ORDER_Fp8 ""
#define OF(name, format) JOIN(name, format)
#define DEFINE_PRODUCT(n, sums, A, B, C)                                                           \
  DEVICE void multiply(float (&d)[sums], Operand a, Operand b, bool add) {                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #C ", 0;"                                      \
                 "wgmma.mma_async.sync.aligned.m64n" #n OF(FORM_, OPERAND)                         \
                 "{" SUMS_##sums "}, %" #A ", %" #B ", p, 1, 1" OF(ORDER_, OPERAND) "; }"          \
                 : BIND_##sums(0)                                                                  \
                 : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int(add)));                       \
  }
DEFINE_PRODUCT(32, 16, 16, 17, 18)
DEFINE_PRODUCT(64, 32, 32, 33, 34)
DEFINE_PRODUCT(128, 64, 64, 65, 66)
DEFINE_PRODUCT(256, 128, 128, 129, 130)

// Calls `take(row, column)` with the first output of each of this block's tiles.
template <class Take> DEVICE void for_tiles(const Arguments& a, Take take) {
  constexpr u32 BAND = BAND_ROWS / TILE_ROWS / CLUSTER;
  const int columns = a.results.epilogue == GATE ? TILE_COLUMNS / 2 : TILE_COLUMNS;
  for (u32 i = blockIdx.x / CLUSTER; i < a.row_tiles * a.column_tiles; i += gridDim.x / CLUSTER) {
    const u32 first = i / (BAND * a.column_tiles) * BAND, within = i - first * a.column_tiles;
    const u32 height = min(BAND, a.row_tiles - first);
    take(((first + within % height) * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS,
         within / height * columns);
  }
}

// Weights need not wait for the kernel before, so the memory stays busy between the two.
DEVICE void copy_weights(const Arguments& a, Shared& shared) {
  const u64 policy = eviction_policy(a.row_tiles == 1);
  const int rank = blockIdx.x % CLUSTER, own = rank * TILE_COLUMNS / CLUSTER;
  u32 count = 0;
  for_tiles(a, [&](int, int column) {
    const int3 at = a.results.epilogue == GATE ? int3{column, rank, 0} : int3{column + own, 0, 0};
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

DEVICE void copy_inputs(const Arguments& a, Shared& shared) {
  const u64 policy = eviction_policy(false);
  u32 count = 0;
  await_earlier();
  for_tiles(a, [&](int row, int) {
    for (int first = 0; first < a.panels; first += DEPTH) {
      Barrier& filled = shared.ring.claim(count);
      auto& tile = shared.stages[count++ % STAGES].inputs;
      if (!elected()) continue;
      filled.arrive_and_expect(sizeof(tile));
#pragma unroll
      for (int i = 0; i < DEPTH; i++)
        copy_box(tile.pieces[i], a.inputs, (first + i) * PANEL_COLUMNS, {row, 0, 0}, filled,
                 policy);
    }
  });
}

struct Consumer {
  const Arguments& a;
  Shared& shared;
  const int group, lane = threadIdx.x % 32;
  u32 count = 0;
  float sums[SUMS] = {};

  // For this lane's pair among the eight columns from sum 4 * `eighth` on.
  DEVICE float2 weight_scales(int column, int eighth, int panel) const {
    const bool is_up = a.results.epilogue == GATE && eighth >= SUMS / 8;
    const int width = a.results.width, own = column + 8 * (eighth - is_up * SUMS / 8);
    const int run = (min(own, width - 1) + is_up * width) / 8;
    const float* scales = a.weight_scales + 8 * (PANEL_SCALES ? run * a.panels + panel : run);
    return __ldg((const float2*)scales + lane % 4);
  }

  DEVICE void start_panel(float (&to)[SUMS], Stage& stage, int panel, bool add) {
#pragma unroll
    for (int k = panel * PANEL_COLUMNS; k < (panel + 1) * PANEL_COLUMNS; k += 16, add = true)
      multiply(to, Operand(stage.inputs, 64 * group, k), Operand(stage.weights, 0, k), add);
  }

  DEVICE void add_all() {
    for (int first = 0; first < a.panels; first += DEPTH, count++) {
      shared.ring.await(count);
      begin_products(sums);
#pragma unroll
      for (int i = 0; i < DEPTH; i++)
        start_panel(sums, shared.stages[count % STAGES], i, first + i > 0);
      end_products();
      // With few rows the ring's depth counts for more than the tensor cores' time.
      await_products<CONSUMERS - 1>(sums);
      if (CONSUMERS == 1 || first > 0) shared.ring.release_in_cluster(count + 1 - CONSUMERS);
    }
    await_products<0>(sums);
    if (CONSUMERS > 1) shared.ring.release_in_cluster(count - 1);
  }

  DEVICE void add_all_scaled(int column) {
    float part[SUMS] = {};
    for (float& sum : sums) sum = 0;
    for (int first = 0; first < a.panels; first += DEPTH, count++) {
      shared.ring.await(count);
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        begin_products(part);
        start_panel(part, shared.stages[count % STAGES], i, false);
        end_products();
        float2 scales[SUMS / 4];
#pragma unroll
        for (int j = 0; j < SUMS / 4; j++)
          scales[j] = weight_scales(column, j, min(first + i, a.panels - 1));
        await_products<0>(part);
        if (i + 1 == DEPTH) shared.ring.release_in_cluster(count);
#pragma unroll
        for (int j = 0; j < SUMS; j++)
          sums[j] = fmaf(part[j], j % 2 ? scales[j / 4].y : scales[j / 4].x, sums[j]);
      }
    }
  }

  DEVICE void scale(int row, int column) {
    float of_row[2];
    for (int i = 0; i < 2; i++) of_row[i] = a.input_scales[min(row + 8 * i, a.results.rows - 1)];
#pragma unroll
    for (int j = 0; j < SUMS; j++) {
      const float2 scales = PANEL_SCALES ? float2{1, 1} : weight_scales(column, j / 4, 0);
      sums[j] = __fmul_rn(sums[j], of_row[j / 2 % 2] * (j % 2 ? scales.y : scales.x));
    }
  }

  template <Epilogue KIND> DEVICE void finish(int first_row, int first_column) {
    constexpr int OWN = KIND == GATE ? SUMS / 2 : SUMS;
    const Results& results = a.results;
#pragma unroll
    for (int i = 0; i < OWN / 4; i++) {
      const int j = i / 2 * 8 + i % 2 * 2, row = first_row + i % 2 * 8;
      const int start = first_column + i / 2 * 16, column = start + lane % 4 * 2;
      auto value = [&](int j, int column) {
        const int up = (j + OWN) % SUMS;
        return results.value<KIND>(column, {sums[j], sums[j + 1]}, {sums[up], sums[up + 1]});
      };
      const float2 left = value(j, column), right = value(j + 4, column + 8);
      if (KIND == ADD || KIND == LOGITS) {
        results.put<KIND>(row, column, left), results.put<KIND>(row, column + 8, right);
        continue;
      }
      // Neighbours trade a pair, so that four lanes fill a sector.
      const u32 lefts = FORMAT::pack(left.x, left.y), rights = FORMAT::pack(right.x, right.y);
      const u32 traded = __shfl_xor_sync(ALL_LANES, lane % 2 ? lefts : rights, 1);
      const int at = start + lane % 2 * 8 + lane % 4 / 2 * 4;
      if (row < results.rows && at < results.width)
        *(uint2*)(results.output + row * results.stride + 2 * at) =
            lane % 2 ? uint2{traded, rights} : uint2{lefts, traded};
    }
  }

  DEVICE void run() {
    await_earlier();
    for_tiles(a, [&](int row, int column) {
      if constexpr (PANEL_SCALES) add_all_scaled(column);
      else add_all();
      row += threadIdx.x / 32 * 16;
      if (row >= a.results.rows) return;
      if (IN_FP8) scale(row + lane / 4, column);
      a.results.specialise([&](auto known) { finish<known.kind>(row + lane / 4, column); });
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    multiply_tiles(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.ring.init(4 * CONSUMERS * CLUSTER, 2);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    publish_to_engines();
  }
  if (threadIdx.x >= 32 && threadIdx.x < 34)
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a.inputs + threadIdx.x % 32));
  __syncthreads();
  meet_cluster();
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 4 * CONSUMERS) copy_weights(a, shared);
  else if (warp > 4 * CONSUMERS) copy_inputs(a, shared);
  else Consumer{a, shared, warp / 4}.run();
  // A block has to stay while another may arrive at its barriers.
  meet_cluster();
}
