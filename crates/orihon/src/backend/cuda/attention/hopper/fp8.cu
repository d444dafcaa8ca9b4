// Attention for Hopper with both products in FP8, on the blocks of `fp8.cuh`.
//
// Blocks follow their items and warpgroups take turns as in `prefill.cu`, but one warp does all the
// copying, and each tile of keys has a softmax of its own. Its weights thus use the whole range of
// e4m3 however small they are in their row, and the tensor cores, which add with about 14 bits,
// never sum more than one tile. The tiles' results are scaled and added in true f32.

struct Arguments {
  Task task;
  Blocks blocks;
};

constexpr int QUERY_STAGES = 2, STAGES = 4;

struct Shared {
  QueryBlock queries[QUERY_STAGES];
  KeyBlock keys[STAGES];
  Outgoing outgoing;
  Ring<QUERY_STAGES> query_ring;
  Ring<STAGES> key_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

template <class Block> DEVICE void copy_block(Block& to, const Block& from, Barrier& filled) {
  if (!elected()) return;
  filled.arrive_and_expect(sizeof(Block));
  copy_into(to, &from, filled);
}

DEVICE void copy_blocks(const Arguments& a, Shared& shared) {
  u32 index = blockIdx.x, items = 0, tiles = 0;
  do {
    const Item item = a.task.items[index];
    Barrier& filled = shared.query_ring.claim(items);
    copy_block(shared.queries[items++ % QUERY_STAGES], a.blocks.queries[index], filled);
    int key = first_tile_key(item);
    do {
      const int block = (item.source + key / TILE_KEYS) * a.blocks.kv_heads + item.kv_head;
      Barrier& filled = shared.key_ring.claim(tiles);
      copy_block(shared.keys[tiles++ % STAGES], a.blocks.keys[block], filled);
    } while ((key += TILE_KEYS) < item.end_key);
    index = item.next;
  } while (index);
}

// Of a lane's two rows.
struct Totals {
  float origin[2] = {NO_SCORE, NO_SCORE};  // the scaled score whose weight is one
  // This lane's shares. The output is divided by the weights that made it, but their errors do not
  // cancel in a log-sum-exp, so the true ones are summed too when that is asked for.
  float weight[2] = {}, true_weight[2] = {};
};

struct Fp8Consumer : Consumer {
  Shared& shared;
  u32 items_begun = 0, tiles_scored = 0;
  Totals totals;
  // For each row. All but the first are of the tile whose weights were taken last.
  float query_scales[2], tile_origins[2], true_weights[2] = {}, shares[2];
  float value_scale;
  u32 queries[KEY_SIZE / 32][4], pairs[TILE_KEYS / 4], weights[TILE_KEYS / 32][4];
  float tile_sums[VALUE_ROWS / 2];

  DEVICE Fp8Consumer(const Task& task, Shared& shared, int group)
      : Consumer(task, shared.outgoing, group), shared(shared) {}

  DEVICE void begin(int index) {
    take_item(index);
    shared.query_ring.await(items_begun);
    QueryBlock& block = shared.queries[items_begun++ % QUERY_STAGES];
    const float scale = task.scoring.remaining_scale();
#pragma unroll
    for (int row = 0; row < 2; row++)
      query_scales[row] = block.scales[warp_query + 8 * row + lane / 4] * scale;
#pragma unroll
    for (int d = 0; d < KEY_SIZE / 32; d++) block.queries.read(queries[d], warp_query, 16 * d);
  }

  DEVICE void start_scores() {
    auto& keys = shared.keys[tiles_scored % STAGES].keys;
    begin_products(pairs);
#pragma unroll
    for (int d = 0; d < KEY_SIZE / 32; d++)
      multiply_fp8(pairs, queries[d], {keys, 0, 16 * d}, d > 0);
    end_products();
  }

  // Of the last tile that was scored.
  DEVICE void start_sums() {
    auto& values = shared.keys[(tiles_scored - 1) % STAGES].values;
    begin_products(tile_sums);
#pragma unroll
    for (int k = 0; k < TILE_KEYS / 32; k++)
      multiply_fp8(tile_sums, weights[k], {values, 0, 16 * k}, k > 0);
    end_products();
  }

  // Finds what that tile counts in the item.
  DEVICE void find_shares() {
    value_scale = shared.keys[(tiles_scored - 1) % STAGES].value_scale;
    auto outgrown = [&](int row) { return tile_origins[row] > totals.origin[row] + HEADROOM; };
    if (__any_sync(ALL_LANES, outgrown(0) || outgrown(1))) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const float origin = outgrown(row) ? tile_origins[row] : totals.origin[row];
        const float shrink = fast_exp2(totals.origin[row] - origin);
        totals.origin[row] = origin, totals.weight[row] *= shrink;
        totals.true_weight[row] *= shrink;
#pragma unroll
        for (int i = 0; i < VALUE_SIZE / 4; i++) sums[i / 2 * 4 + 2 * row + i % 2] *= shrink;
      }
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
      shares[row] = fast_exp2(tile_origins[row] - totals.origin[row]);
      totals.true_weight[row] += true_weights[row] * shares[row];
    }
  }

  DEVICE void add_tile() {
#pragma unroll
    for (int row = 0; row < 2; row++)
      totals.weight[row] += tile_sums[VALUE_SIZE / 2 + 2 * row] * shares[row];
#pragma unroll
    for (int i = 0; i < VALUE_SIZE / 2; i++)
      sums[i] = fmaf(tile_sums[i], shares[i / 2 % 2] * value_scale, sums[i]);
  }

  // Bent scores are scaled, and may be too large for F16, so they come back less their row's base.
  DEVICE void bend_pairs(float (&scales)[2], float (&bases)[2]) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i++) {
      const float2 pair = F16::unpack(pairs[i]);
      scores[2 * i] = pair.x * scales[i % 2], scores[2 * i + 1] = pair.y * scales[i % 2];
    }
    adjust_scores();
#pragma unroll
    for (int row = 0; row < 2; row++)
      scales[row] = 1, bases[row] = fmaxf(highest(scores, row), NO_SCORE);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i++)
      pairs[i] = F16::pack(scores[2 * i] - bases[i % 2], scores[2 * i + 1] - bases[i % 2]);
  }

  DEVICE void hide_pairs() {
    check_reach([&](int i, bool within_reach) {
      constexpr u32 MINUS_INFINITY = 0xfc00;
      const u32 hidden = __byte_perm(pairs[i / 2], MINUS_INFINITY, i % 2 ? 0x5410 : 0x3254);
      pairs[i / 2] = within_reach ? pairs[i / 2] : hidden;
    });
  }

  // Finds the weights and the origins of the tile in `pairs`.
  DEVICE void take_softmax(float key_scale) {
    tiles_scored++;
    float scales[2], bases[2] = {};
    // Never zero, which would turn the top of a row of hidden keys into NaN.
#pragma unroll
    for (int row = 0; row < 2; row++) scales[row] = fmaf(query_scales[row], key_scale, 2e-38f);
    if (BENDS) bend_pairs(scales, bases);
    else hide_pairs();
    const u32 tops = highest_pair(pairs);
    const float2 top = F16::unpack(tops);
#pragma unroll
    for (int row = 0; row < 2; row++)
      tile_origins[row] = fmaf(row ? top.y : top.x, scales[row], bases[row] - LOG2_TOP_WEIGHT);
    turn_into_levels(pairs, tops, F16::pack(scales[0] * OCTAVE, scales[1] * OCTAVE));
    weigh(weights, pairs);
    if (!task.scoring.log_sums.start) return;
#pragma unroll
    for (int row = 0; row < 2; row++) true_weights[row] = true_weight(pairs, row);
  }

  // Leaves the weights of this tile, and the tile before it added to the item.
  DEVICE void take_turn() {
    shared.key_ring.await(tiles_scored);
    const float key_scale = shared.keys[tiles_scored % STAGES].key_scale;
    await_turn();
    start_sums();
    start_scores();
    pass_turn();
    find_shares();
    await_products<1>(tile_sums);
    shared.key_ring.release(tiles_scored - 1);
    add_tile();
    await_products<0>(pairs);
    take_softmax(key_scale);
  }

  DEVICE void end(const Item item) {
    finish(item, totals);
    // Replaces the log-sum-exp of the rounded weights.
    if (task.scoring.log_sums.start) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const int query = warp_query + 8 * row + lane / 4, head = task.head(item, query);
        const float weight = across_lanes<4>(totals.true_weight[row], Sum());
        task.scoring.conclude(head, totals.origin[row], weight);
        if (lane % 4 == 0 && query < item.tokens << task.packing)
          task.scoring.report(item.batch, task.row(item, query), head, totals.origin[row]);
      }
    }
    totals = {};
  }

  DEVICE void run() {
    if (group == CONSUMERS - 1) pass_turn();
    begin(blockIdx.x);
    shared.key_ring.await(0);
    await_turn();
    start_scores();
    pass_turn();
    await_products<0>(pairs);
    take_softmax(shared.keys[0].key_scale);
    while (true) {
      while ((key += TILE_KEYS) < end_key) take_turn();
      if (!next) break;
      const Item* previous = item;
      shared.query_ring.release(items_begun - 1);
      begin(next);
      take_turn();
      end(*previous);
    }
    start_sums();
    find_shares();
    await_products<0>(tile_sums);
    add_tile();
    end(*item);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_in_fp8(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.query_ring.init(4 * CONSUMERS);
    shared.key_ring.init(4 * CONSUMERS);
    publish_to_engines();
  }
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0) copy_blocks(a, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Fp8Consumer(a.task, shared, warp / 4 - 1).run();
  }
}
