// The two warpgroups that add up the weighted latents, a half each, and write the results.

// Trades words within four lanes, so that word j of lane i becomes word i of lane j.
DEVICE void transpose(u32 (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit++) {
    const bool upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      u32 &low = words[i * (3 - bit)], &high = words[i * (3 - bit) + bit];
      const u32 theirs = __shfl_xor_sync(ALL_LANES, upper ? low : high, bit);
      low = upper ? theirs : low, high = upper ? high : theirs;
    }
  }
}

struct Adder {
  const Results& results;
  Shared& shared;
  const int half;
  u32 tiles = 0, halves = half;
  // In two products, since the assembler allows no wider one in a block of this size.
  float quarters[2][HALF / 4];

  DEVICE Adder(const Results& results, Shared& shared, int half)
      : results(results), shared(shared), half(half) {}

  DEVICE float& sum(int i) { return quarters[i / (HALF / 4)][i % (HALF / 4)]; }

  DEVICE float2 of_own_rows(const float (&numbers)[QUERIES]) const {
    const int query = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    return {numbers[query], numbers[query + 8]};
  }

  // Rows outside the item's keys may hold NaN, which a weight of zero would not cancel.
  DEVICE void clear_around(int first_row, int end_row) {
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 16; i++) {
      const int row = 16 * i + threadIdx.x % 128 / 8;
#pragma unroll
      for (auto& panel : shared.halves[halves % HALVES].pieces)
        if (row < first_row || row >= end_row) panel[row][threadIdx.x % 8] = {};
    }
    publish_to_engines();
    asm volatile("bar.sync %0, 128;" ::"r"(2 + half) : "memory");
  }

  DEVICE void add_tile() {
    const float2 shrink = of_own_rows(shared.shrinks[tiles % STAGES]);
    publish_to_engines();  // the weights; here it does not hold up the next scores
    if (__any_sync(ALL_LANES, shrink.x != 1 || shrink.y != 1))
#pragma unroll
      for (int i = 0; i < HALF / 2; i++) sum(i) *= i / 2 % 2 ? shrink.y : shrink.x;
    pin(quarters[1]), begin_products(quarters[0]);
#pragma unroll
    for (int i = 0; i < 2 * TILE_KEYS / 16; i++)
      multiply<1>(quarters[i % 2], Operand(shared.rotary[tiles % STAGES], 0, i / 2 * 16),
                  {shared.halves[halves % HALVES], i / 2 * 16, i % 2 * HALF / 2}, true);
    end_products();
    await_products<0>(quarters[0]), pin(quarters[1]);
    shared.half_ring.release_in_cluster(halves);
    halves += 2;
  }

  DEVICE void write(const Item& item, int row, float factor) {
    const Query query(item, row);
    const bool exists = query.exists(results, item);
    const int quarter = threadIdx.x % 4;
    if (uniform(item.partial) >= 0) {
      float2* pairs = (float2*)(query.partial(results, item).sums + half * HALF) + quarter;
#pragma unroll
      for (int i = 0; i < HALF / 8; i++)
        if (exists) pairs[4 * i] = {sum(4 * i + 2 * row), sum(4 * i + 2 * row + 1)};
      return;
    }
    uint4* pieces = (uint4*)results.output.at(item.batch, item.row + query.token, query.head);
#pragma unroll
    for (int i = 0; i < HALF / 8; i += 4) {
      u32 pairs[4];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float* pair = &sum(4 * (i + j) + 2 * row);
        pairs[j] = OUTPUT::pack(pair[0] * factor, pair[1] * factor);
      }
      transpose(pairs);
      if (exists) pieces[half * HALF / 8 + quarter + i] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  DEVICE void take(const Item& item) {
    const int first_key = uniform(item.first_key), end_key = uniform(item.end_key);
#pragma unroll
    for (int i = 0; i < HALF / 2; i++) sum(i) = 0;
    halves++;  // that of the queries
    for (int key = u32(first_key) / TILE_KEYS * TILE_KEYS;; key += TILE_KEYS) {
      shared.weighed[half][tiles % STAGES].await(tiles / STAGES);
      if (key < first_key || key + TILE_KEYS > end_key)
        clear_around(first_key - key, end_key - key);
      add_tile();
      if (key + TILE_KEYS >= end_key) break;
      shared.rotary_ring.release(tiles++);
    }
    const float2 factors = of_own_rows(shared.factors[tiles % STAGES]);
    __syncwarp();
    shared.rotary_ring.release(tiles++);
    write(item, 0, factors.x);
    write(item, 1, factors.y);
  }
};
