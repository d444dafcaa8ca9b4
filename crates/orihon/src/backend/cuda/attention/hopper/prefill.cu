// Attention for Hopper, after FlashAttention-3.
//
// A block stays on its multiprocessor and follows a chain of items that the host has balanced.
//
// The first warpgroup only copies: one warp each for queries, keys and values. Each of the other
// CONSUMERS warpgroups owns 64 of the queries. In one turn at the tensor cores it starts the scores
// of a tile of keys and the weighted sum of the tile before; it takes the softmax of the former
// while the latter, and then the other warpgroups' products, run. Turns run on across items.
//
// Queries, keys and values are in the format CACHE. Their rows are padded to whole panels with the
// zeros that TMA gives beyond a tensor.
// The axes of the tensor maps, and their boxes:
//   queries         column, head, row, batch   64, 2^packing, QUERIES >> packing, 1
//   PAGE_KEYS > 0   column, slot, head, page   64, min(PAGE_KEYS, TILE_KEYS), 1, 1
//   PAGE_KEYS == 0  column, row, head, batch   64, TILE_KEYS, 1, 1

struct Arguments {
  TensorMap queries, keys, values;
  Task task;
  const int* tables;
};

constexpr int KEY_STEPS = (KEY_SIZE + 15) / 16, KEY_COLUMNS = (KEY_SIZE + 63) / 64 * 64;
// Queries in registers spare shared memory a third of the scores' reads, where there is room.
constexpr bool HOLD_QUERIES = KEY_COLUMNS == 128 && VALUE_COLUMNS <= 128 && !BENDS && !DROPS;
constexpr int QUERY_STAGES = STAGES / 2;

struct Shared {
  Tile<QUERIES, KEY_COLUMNS> queries[QUERY_STAGES];
  Tile<TILE_KEYS, KEY_COLUMNS> keys[STAGES];
  Tile<TILE_KEYS, VALUE_COLUMNS> values[STAGES];
  Outgoing outgoing;
  Ring<QUERY_STAGES> query_ring;
  Ring<STAGES> key_ring, value_ring;
  Barrier ragged_values;  // stands in for the ring's, until a tile's unused rows are cleared
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

DEVICE void copy_queries(const Arguments& a, Shared& shared) {
  u32 index = blockIdx.x, count = 0;
  do {
    const Item item = a.task.items[index];
    Barrier& filled = shared.query_ring.claim(count);
    auto& tile = shared.queries[count++ % QUERY_STAGES];
    if (elected()) {
      filled.arrive_and_expect(sizeof(tile));
      tile.copy(0, a.queries, {item.head, item.row, item.batch}, filled);
    }
    index = item.next;
  } while (index);
}

template <bool VALUES, class KeyTile>
DEVICE void copy_keys(const Arguments& a, Shared& shared, KeyTile* tiles) {
  constexpr int SLOTS = PAGE_KEYS ? PAGE_KEYS : TILE_KEYS;
  constexpr int BOX_KEYS = SLOTS < TILE_KEYS ? SLOTS : TILE_KEYS, BOXES = TILE_KEYS / BOX_KEYS;
  const TensorMap& map = VALUES ? a.values : a.keys;
  const int lane = threadIdx.x % 32;
  u32 index = blockIdx.x, count = 0, cleared = 0;
  do {
    const Item item = a.task.items[index];
    int key = first_tile_key(item);
    do {
      // Each lane looks up one page. Without pages, the tile is one box.
      int start = key + lane * BOX_KEYS, page = 0;
      bool needed = lane < BOXES && start + BOX_KEYS > item.first_key && start < item.end_key;
      if (PAGE_KEYS && needed) page = a.tables[item.source + u32(start) / SLOTS];
      const u32 boxes = __ballot_sync(ALL_LANES, needed);
      Barrier& filled = (VALUES ? shared.value_ring : shared.key_ring).claim(count);
      KeyTile& tile = tiles[count++ % STAGES];
      // Rows that get no value may hold NaN, which a weight of zero would not cancel.
      bool ragged = VALUES && (key < item.first_key || key + TILE_KEYS > item.end_key);
      Barrier& landed = ragged ? shared.ragged_values : filled;
      if (elected()) landed.arrive_and_expect(__popc(boxes) * sizeof(tile) / BOXES);
#pragma unroll
      for (int box = 0; box < BOXES; box++) {
        int3 at = {item.source + key, item.kv_head, item.batch};
        const int slot = SLOTS > TILE_KEYS ? u32(key) % SLOTS : 0;
        if (PAGE_KEYS) at = {slot, item.kv_head, __shfl_sync(ALL_LANES, page, box)};
        if (boxes >> box & 1 && elected()) tile.copy(box * BOX_KEYS, map, at, landed);
      }
      if (ragged) {
        landed.await(cleared++);
        tile.clear(0, item.first_key - key);
        tile.clear(item.end_key - key, TILE_KEYS);
        if (elected()) filled.arrive();
      }
    } while ((key += TILE_KEYS) < item.end_key);
    index = item.next;
  } while (index);
}

struct WideConsumer : Consumer {
  Shared& shared;
  u32 items_begun = 0, tiles_scored = 0;
  Softmax softmax;
  u32 queries[KEY_STEPS][4], weights[TILE_KEYS / 16][4];

  DEVICE WideConsumer(const Task& task, Shared& shared, int group)
      : Consumer(task, shared.outgoing, group), shared(shared) {}

  DEVICE void begin(int index) {
    take_item(index);
    softmax = {};
    shared.query_ring.await(items_begun);
    if (HOLD_QUERIES) {
#pragma unroll
      for (int d = 0; d < KEY_STEPS; d++)
        shared.queries[items_begun % QUERY_STAGES].read(queries[d], warp_query, 16 * d);
    }
    items_begun++;
  }

  DEVICE void start_scores() {
    auto& query_tile = shared.queries[(items_begun - 1) % QUERY_STAGES];
    auto& tile = shared.keys[tiles_scored % STAGES];
    shared.key_ring.await(tiles_scored);
    await_turn();
    begin_products(scores);
#pragma unroll
    for (int d = 0; d < KEY_SIZE; d += 16) {
      if (HOLD_QUERIES) multiply(scores, queries[d / 16], {tile, 0, d}, d > 0);
      else multiply(scores, Operand(query_tile, 64 * group, d), {tile, 0, d}, d > 0);
    }
    end_products();
  }

  // Of the last tile that was scored.
  DEVICE void start_sums() {
    auto& tile = shared.values[(tiles_scored - 1) % STAGES];
    shared.value_ring.await(tiles_scored - 1);
    begin_products(sums);
#pragma unroll
    for (int k = 0; k < TILE_KEYS; k += 16) multiply<1>(sums, weights[k / 16], {tile, k, 0}, true);
    end_products();
  }

  template <bool FIRST> DEVICE void take_softmax() {
    shared.key_ring.release(tiles_scored++);
    if (HOLD_QUERIES ? FIRST : key + TILE_KEYS >= end_key)
      shared.query_ring.release(items_begun - 1);
    adjust_scores();
    softmax.absorb(scores, task.scoring.remaining_scale());
    if (DROPS) drop_weights();
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 4; i++)
      weights[i / 4][i % 4] = CACHE::pack(scores[2 * i], scores[2 * i + 1]);
  }

  // The assembler moves a wait up as far as it can, which would idle this warp while it has
  // exponentials to take. It does not pass a store, even this one that never happens.
  DEVICE void hold_back_waits(float not_negative) {
    asm volatile("{ .reg .pred p; setp.lt.f32 p, %0, 0.0; @p st.shared.f32 [%1], %0; }"
                 :
                 : "f"(not_negative), "r"(shared_address(&outgoing))
                 : "memory");
  }

  // Leaves the weights of this tile in `scores`, and the tile before it added to `sums`.
  template <bool FIRST> DEVICE void take_turn() {
    start_scores();
    start_sums();
    pass_turn();
    await_products<1>(scores);
    take_softmax<FIRST>();
    hold_back_waits(softmax.halfway);
    await_products<0>(sums);
    shared.value_ring.release(tiles_scored - 2);
  }

  DEVICE void run() {
    if (group == CONSUMERS - 1) pass_turn();
    begin(blockIdx.x);
    start_scores();
    pass_turn();
    await_products<0>(scores);
    take_softmax<true>();
    pack_weights();
    while (true) {
      while ((key += TILE_KEYS) < end_key) {
        take_turn<false>();
        pack_weights();
        softmax.rescale(sums);
      }
      if (!next) break;
      const Item* previous = item;
      const Softmax previous_softmax = softmax;
      begin(next);
      take_turn<true>();
      pack_weights();
      finish(*previous, previous_softmax);
    }
    start_sums();
    await_products<0>(sums);
    finish(*item, softmax);
  }
};

// The one block for each multiprocessor is what lets the warpgroups trade registers.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_on_hopper(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.query_ring.init(4 * CONSUMERS);
    shared.key_ring.init(4 * CONSUMERS);
    shared.value_ring.init(4 * CONSUMERS);
    shared.ragged_values.init(1);
    publish_to_engines();
  }
  __syncthreads();
  let_next_start();
  await_earlier();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 40 : 32));
    if (warp == 0) copy_queries(a, shared);
    if (warp == 1) copy_keys<false>(a, shared, shared.keys);
    if (warp == 2) copy_keys<true>(a, shared, shared.values);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMERS == 2 ? 232 : 160));
    WideConsumer(a.task, shared, warp / 4 - 1).run();
  }
}
