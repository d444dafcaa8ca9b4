// Products with row-major weights on Hopper, in 16 bits or in FP8, for any number of rows.
//
// A block stays on its multiprocessor and takes tiles of TILE_ROWS inputs by TILE_COLUMNS weight
// rows. One warp copies weights, another inputs, and each warpgroup multiplies 64 of the rows. An
// output is always one chain of sums in the order of its terms, so its bits depend on no tile.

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
DEFINE_PRODUCT(192, 96, 96, 97, 98)
DEFINE_PRODUCT(256, 128, 128, 129, 130)

struct Consumer : Sums {
  Shared& shared;
  const int group;
  u32 count = 0;

  // The scales of four panels. A lane has those of one run of eight weight rows.
  DEVICE float4 panel_scales(int column, int first) const {
    const int2 at = pair_at(column, 8 * lane % TILE_COLUMNS);
    const int fours = (a.panels + 3) / 4, run = a.results.weight_row(at.x, at.y, part) / 8;
    return ((const float4*)a.weight_scales)[run * fours + min(first / 4, fours - 1)];
  }

  DEVICE void start_panel(float (&to)[SUMS], Stage& stage, int panel, bool add) {
#pragma unroll
    for (int k = panel * PANEL_COLUMNS; k < (panel + 1) * PANEL_COLUMNS; k += 16, add = true)
      multiply(to, Operand(stage.inputs, 64 * group, k), Operand(stage.weights, 0, k), add);
  }

  // Calls `meanwhile` when the last copies have started, so that the memory does not wait for it.
  template <class Meanwhile> DEVICE void add_all(Meanwhile meanwhile) {
    const int late = max(0, (a.panels - 1) / DEPTH + 1 - STAGES) * DEPTH;
    for (int first = 0; first < a.panels; first += DEPTH, count++) {
      if (FUSES && first == late) meanwhile();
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

  template <class Meanwhile> DEVICE void add_all_scaled(int column, Meanwhile meanwhile) {
    float unscaled[SUMS] = {};
    for (float& sum : sums) sum = 0;
    float4 scales, next = panel_scales(column, 0);
    if (FUSES) meanwhile();
    for (int first = 0; first < a.panels; first += DEPTH, count++) {
      shared.ring.await(count);
#pragma unroll
      for (int i = 0; i < DEPTH; i++) {
        begin_products(unscaled);
        start_panel(unscaled, shared.stages[count % STAGES], i, false);
        end_products();
        if (i % 4 == 0 && first % 4 == 0) scales = next, next = panel_scales(column, first + i + 4);
        float by[SUMS / 4];
#pragma unroll
        for (int j = 0; j < SUMS / 4; j++) by[j] = __shfl_sync(ALL_LANES, scales.x, j);
        scales = {scales.y, scales.z, scales.w, 0};
        await_products<0>(unscaled);
        if (i + 1 == DEPTH) shared.ring.release_in_cluster(count);
#pragma unroll
        for (int j = 0; j < SUMS; j++) sums[j] = fmaf(unscaled[j], by[j / 4], sums[j]);
      }
    }
  }

  DEVICE void run() {
    await_earlier();
    const int first_row = threadIdx.x / 32 * 16, own_row = first_row + lane / 4;
    for_tiles(a, [&](Part own, int column) {
      part = own;
      const int row = part.row;
      Scales scales;
      if (IN_FP8 && !PANEL_SCALES) scales = row_scales(column);
      float factors[2] = {1, 1};
      for (int i = 0; IN_FP8 && i < 2; i++)
        factors[i] = a.input_scales[min(row + own_row + 8 * i, part.end_row - 1)];
      Ready ready;
      auto fetch = [&] {
        if (first_row >= a.results.rows) return;
        prepare_fused(own_row, column + lane % 4 * 2, ready);
        for (int i = 0; !IN_FP8 && i < 2; i++)
          factors[i] = a.fusion.factor(a.results, own_row + 8 * i);
      };
      if constexpr (PANEL_SCALES) add_all_scaled(column, fetch);
      else add_all(fetch);
      if (row + first_row >= part.end_row) return;
      if (IN_FP8 || FUSES) scale(factors, scales);
      if (a.results.bias) add_bias(column);
      if constexpr (FUSES)
        if (finish_fused(own_row, column + lane % 4 * 2, ready)) return;
      a.results.specialise([&](auto known) { finish<known.kind>(row + own_row, column); });
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 3 - CONSUMERS)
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
  else Consumer{{a}, shared, warp / 4}.run();
  // A block has to stay while another may arrive at its barriers.
  meet_cluster();
}
