// The gradients on Hopper, after FlashAttention-3: five products for each tile of scores.
//
// A block keeps 128 keys with their values, and sums their gradients in registers. Its first
// warpgroup only copies the queries that pass, QUERIES at a time. Each of the other two owns 64 of
// the keys, and has scores with a row for each key. They pool the scores' gradients in shared memory,
// and each then computes a square of 64 x 64 of the queries' gradients, which is added to
// `query_sums`. The order of those additions varies from run to run.
//
// Rows are padded to DEPTH with the zeros that TMA gives beyond a tensor. The tensor maps' axes are
// column, row, head and batch.

struct Arguments {
  TensorMap queries, keys, values, output_gradient;
  Task task;
};

constexpr int KEYS = 128, DEPTH = SUMMED_DEPTH, READING_WARPS = 8, STAGES = 2;
static_assert(QUERIES * DEPTH == 2 * 64 * 64);

struct Shared {
  Tile<KEYS, DEPTH> keys, values;
  Tile<QUERIES, DEPTH> queries[STAGES], output_gradients[STAGES];
  Tile<KEYS, QUERIES> changes[2];
  float origins[STAGES][QUERIES], shares[STAGES][QUERIES];
  Ring<STAGES> ring;
  Barrier kept;
  Barrier ragged;  // stands in for the ring's, until the rows of the next sequence are cleared
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

// Calls `take(step, head, token)` for each tile of queries that meets the item's keys.
template <class Take> DEVICE void each_tile(const Task& task, const Item& item, Take take) {
  u32 step = 0;
  for (int head = item.head * task.sharing; head < (item.head + 1) * task.sharing; head++)
    for (int token = u32(item.start) / QUERIES * QUERIES; token < item.end; token += QUERIES)
      take(step++, head, token);
}

DEVICE void copy_tiles(const Arguments& a, const Item& item, Shared& shared) {
  const int3 kept = {item.source + item.first, item.head, item.batch};
  if (elected()) {
    shared.kept.arrive_and_expect(2 * sizeof(shared.keys));
    shared.keys.copy(0, a.keys, kept, shared.kept);
    shared.values.copy(0, a.values, kept, shared.kept);
  }
  u32 cleared = 0;
  each_tile(a.task, item, [&](u32 step, int head, int token) {
    Barrier& filled = shared.ring.claim(step);
    const bool is_ragged = token + QUERIES > item.tokens;
    Barrier& landed = is_ragged ? shared.ragged : filled;
    const int3 at = {item.row + token, head, item.batch};
    const u32 slot = step % STAGES;
    if (elected()) {
      landed.arrive_and_expect(2 * (sizeof(*shared.queries) + sizeof(*shared.origins)));
      shared.queries[slot].copy(0, a.queries, at, landed);
      shared.output_gradients[slot].copy(0, a.output_gradient, at, landed);
      copy_into(shared.origins[slot], a.task.origins + a.task.note(item, head, token), landed);
      copy_into(shared.shares[slot], a.task.shares + a.task.note(item, head, token), landed);
    }
    if (!is_ragged) return;
    landed.await(cleared++);
    shared.queries[slot].clear(item.tokens - token, QUERIES);
    shared.output_gradients[slot].clear(item.tokens - token, QUERIES);
    if (elected()) filled.arrive();
  });
}

// One thread's part, in a warpgroup that multiplies.
struct Consumer {
  using Scores = float[QUERIES / 2];
  using Packed = u32[QUERIES / 16][4];

  const Task& task;
  const Item& item;
  Shared& shared;
  const int warp, group = warp / 4, lane = threadIdx.x % 32;
  float key_sums[DEPTH / 2] = {}, value_sums[DEPTH / 2] = {};

  DEVICE void meet() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

  template <int SIZE>
  DEVICE void start_scores(Scores& scores, Tile<KEYS, DEPTH>& kept, Tile<QUERIES, DEPTH>& passing) {
    begin_products(scores);
#pragma unroll
    for (int d = 0; d < SIZE; d += 16)
      multiply(scores, Operand(kept, 64 * group, d), {passing, 0, d}, d > 0);
    end_products();
  }

  DEVICE void start_sums(float (&sums)[DEPTH / 2], Packed& weights, Tile<QUERIES, DEPTH>& passing) {
    begin_products(sums);
#pragma unroll
    for (int k = 0; k < QUERIES; k += 16) multiply<1>(sums, weights[k / 16], {passing, k, 0}, true);
    end_products();
  }

  DEVICE void start_square(float (&square)[32], Tile<KEYS, QUERIES>& changes) {
    const int query = QUERIES > 64 ? 64 * group : 0, column = QUERIES > 64 ? 0 : 64 * group;
    begin_products(square);
#pragma unroll
    for (int k = 0; k < KEYS; k += 16)
      multiply<1, 1>(square, Operand(changes, k, query), {shared.keys, k, column}, k > 0);
    end_products();
  }

  static DEVICE void pack(Packed& packed, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < QUERIES / 4; i++)
      packed[i / 4][i % 4] = CACHE::pack(scores[2 * i], scores[2 * i + 1]);
  }

  // Calls `take(index, query, key)` for each score. The query counts within its tile.
  template <class Take> DEVICE void each_score(Take take) {
#pragma unroll
    for (int i = 0; i < QUERIES / 2; i++)
      take(i, i / 4 * 8 + lane % 4 * 2 + i % 2, item.first + 16 * warp + i / 2 % 2 * 8 + lane / 4);
  }

  DEVICE void hide(Scores& scores, int token) {
    if (task.is_clear(item, token, QUERIES, item.first + 16 * warp, 16)) return;
    each_score([&](int i, int query, int key) {
      scores[i] = task.reaches(item, token + query, key) ? scores[i] : 0;
    });
  }

  DEVICE void add_square(const float (&square)[32], int head, int token) {
    float4* sums = (float4*)(task.query_sums + task.note(item, head, token) * DEPTH) + warp * 8 * 32;
#pragma unroll
    for (int i = 0; i < 8; i++)
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + 32 * i + lane),
                   "f"(square[4 * i]), "f"(square[4 * i + 1]), "f"(square[4 * i + 2]),
                   "f"(square[4 * i + 3]));
  }

  DEVICE void take_tile(u32 step, int head, int token) {
    const u32 slot = step % STAGES;
    const float *origins = shared.origins[slot], *shares = shared.shares[slot];
    Scores scores, changes;
    Packed weights, packed_changes;
    shared.ring.await(step);
    start_scores<KEY_SIZE>(scores, shared.keys, shared.queries[slot]);
    start_scores<VALUE_SIZE>(changes, shared.values, shared.output_gradients[slot]);
    await_products<1>(scores);
    if constexpr (BENDS || DROPS) {
      await_products<0>(changes);
      each_score([&](int i, int query, int key) {
        const float2 notes = {origins[query], shares[query]};
        task.differentiate(item, {head, token + query, key}, notes, scores[i], changes[i]);
      });
      hide(scores, token), hide(changes, token);
      pack(weights, scores);
      start_sums(value_sums, weights, shared.output_gradients[slot]);
    } else {
      // The same in two halves, each while a product runs.
      each_score([&](int i, int query, int) {
        scores[i] = fast_exp2(fmaf(scores[i], task.scoring.scale, -origins[query]));
      });
      hide(scores, token);
      pack(weights, scores);
      start_sums(value_sums, weights, shared.output_gradients[slot]);
      await_products<1>(changes);
      each_score([&](int i, int query, int) { changes[i] = scores[i] * (changes[i] - shares[query]); });
    }
    pack(packed_changes, changes);
    auto& pooled = shared.changes[step % 2];
#pragma unroll
    for (int k = 0; k < QUERIES; k += 16) pooled.write(packed_changes[k / 16], 16 * warp, k);
    publish_to_engines();
    float square[32];
    meet();
    start_square(square, pooled);
    start_sums(key_sums, packed_changes, shared.queries[slot]);
    await_products<1>(square);
    add_square(square, head, token);
    await_products<0>(key_sums);
    pin(value_sums);
    shared.ring.release(step);
  }

  // Each warp passes its rows through its part of the values' tile, and stores whole lines.
  template <int SIZE>
  DEVICE void emit(const Strided& tensor, const float (&sums)[DEPTH / 2], float factor) {
#pragma unroll
    for (int column = 0; column < DEPTH; column += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        pairs[i] = CACHE::pack(sums[column / 2 + 2 * i] * factor, sums[column / 2 + 2 * i + 1] * factor);
      shared.values.write(pairs, 16 * warp, column);
    }
    __syncwarp();
#pragma unroll
    for (int index = lane; index < 2 * DEPTH; index += 32) {
      const int row = 16 * warp + index / (DEPTH / 8), piece = index % (DEPTH / 8);
      uint4* line = (uint4*)tensor.at(item.batch, item.source + item.first + row, item.head);
      if (item.first + row < item.keys && piece < SIZE / 8) line[piece] = *shared.values.piece(row, piece);
    }
    __syncwarp();
  }

  DEVICE void run() {
    shared.kept.await(0);
    // A weight of zero would not cancel a NaN.
    if (item.first < item.first_key || item.first + KEYS > item.end_key) {
      auto& tile = warp % 2 ? shared.values : shared.keys;
      if (warp / 2 == 0) tile.clear(0, min(item.first_key - item.first, KEYS));
      if (warp / 2 == 1) tile.clear(max(item.end_key - item.first, 0), KEYS);
      meet();
    }
    each_tile(task, item, [&](u32 step, int head, int token) { take_tile(step, head, token); });
    meet();
    emit<KEY_SIZE>(task.key_gradient, key_sums, task.scale);
    emit<VALUE_SIZE>(task.value_gradient, value_sums, task.scoring.dropout.gain);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    sum_gradients_on_hopper(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  if (threadIdx.x == 0) {
    shared.ring.init(READING_WARPS);
    shared.kept.init(1), shared.ragged.init(1);
    publish_to_engines();
  }
  Item item;
#pragma unroll
  for (int i = 0; i < sizeof(Item) / 4; i++)
    ((int*)&item)[i] = uniform(((const int*)(a.task.items + blockIdx.x))[i]);
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (warp == 0) copy_tiles(a, item, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    Consumer{a.task, item, shared, warp - 4}.run();
  }
}
