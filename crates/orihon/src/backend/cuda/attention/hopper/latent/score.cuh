// The warpgroup that turns each tile of keys into weights.

// One of a lane's two rows of a product.
struct Query {
  const int index, token, head;

  DEVICE Query(const Item& item, int row)
      : index(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * row),
        token(index / HEADS),
        head(first_head(item) + index % HEADS) {}

  DEVICE bool exists(const Results& results, const Item& item) const {
    return token < item.tokens && head < results.heads;
  }
  DEVICE Partial& partial(const Results& results, const Item& item) const {
    return results.partials[u64(item.partial) + rank() * QUERIES + index];
  }
};

struct Scorer {
  const Results& results;
  Shared& shared;
  const int warp_query = threadIdx.x / 32 % 4 * 16, lane = threadIdx.x % 32;
  u32 items = 0, tiles = 0, halves = 0;
  u32 queries[HALF / 16][4];
  float scores[TILE_KEYS / 2];

  DEVICE Scorer(const Results& results, Shared& shared) : results(results), shared(shared) {}

  DEVICE void announce(int half, u32 tile) {
    if (elected()) shared.weighed[half][tile % STAGES].arrive();
  }

  DEVICE void score() {
    auto &first = shared.halves[halves % HALVES], &second = shared.halves[(halves + 1) % HALVES];
    shared.half_ring.await(halves++);
    begin_products(scores);
#pragma unroll
    for (int d = 0; d < HALF; d += 16) multiply(scores, queries[d / 16], {first, 0, d}, d > 0);
    end_products();
    shared.half_ring.await(halves++);
    begin_products(scores);
#pragma unroll
    for (int d = 0; d < HALF; d += 16)
      multiply(scores, Operand(shared.queries, 0, d), {second, 0, d}, true);
    end_products();
    shared.rotary_ring.await(tiles);
    begin_products(scores);
#pragma unroll
    for (int d = 0; d < PANEL_COLUMNS; d += 16)
      multiply(scores, Operand(shared.queries, 0, HALF + d), {shared.rotary[tiles % STAGES], 0, d},
               true);
    end_products();
    await_products<0>(scores);
  }

  // Bends the scores, and hides the keys that are out of reach.
  DEVICE void adjust(const Item& item, int key) {
    const Scoring& scoring = results.scoring;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const Query query(item, row);
      const int token = min(query.token, item.tokens - 1), position = item.position + token;
      const int lowest = position - scoring.before;
      const int highest = min(item.end_key - 1, position + scoring.after);
      const int head = min(query.head, results.heads - 1);
      const Bend bend(scoring, item.sequence, head, item.token + token, position);
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        const int at = key + lane % 4 * 2 + i / 2 * 8 + i % 2;
        score = at < lowest || at > highest ? -INFINITY : BENDS ? bend(score, at) : score;
      }
    }
  }

  DEVICE void share_weights(const Softmax& softmax) {
    // No warp may still be reading the rotary part.
    asm volatile("bar.sync 1, 128;" ::: "memory");
#pragma unroll
    for (int column = 0; column < TILE_KEYS; column += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        pairs[i] = CACHE::pack(scores[column / 2 + 2 * i], scores[column / 2 + 2 * i + 1]);
      shared.rotary[tiles % STAGES].write(pairs, warp_query, column);
    }
    if (lane % 4 < 2)
      shared.shrinks[tiles % STAGES][warp_query + lane / 4 + lane % 2 * 8] =
          lane % 2 ? softmax.shrink[1] : softmax.shrink[0];
    __syncwarp();
  }

  DEVICE void conclude(const Item& item, const Softmax& softmax) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const Query query(item, row);
      float weight = across_lanes<4>(softmax.weight[row], Sum()), origin = softmax.origin[row];
      if (lane % 4 || !query.exists(results, item)) continue;
      if (item.partial >= 0) {
        *(float2*)&query.partial(results, item).origin = {origin, weight};
      } else {
        shared.factors[tiles % STAGES][query.index] =
            results.scoring.conclude(query.head, origin, weight);
        results.scoring.report(item.batch, item.row + query.token, query.head, origin);
      }
    }
    __syncwarp();
  }

  DEVICE void take(const Item& item) {
    const int first_key = uniform(first_tile_key(item)), end_key = uniform(item.end_key);
    // Every query of the item sees the keys between these.
    const int clear_first = uniform(item.position + item.tokens - 1 - results.scoring.before);
    const int clear_end = min(end_key, uniform(item.position) + results.scoring.after + 1);
    shared.half_ring.await(halves);
#pragma unroll
    for (int d = 0; d < HALF; d += 16)
      shared.halves[halves % HALVES].read(queries[d / 16], warp_query, d);
    __syncwarp();
    shared.half_ring.release_in_cluster(halves++);
    shared.query_ring.await(items);
    Softmax softmax;
    for (int key = first_key;; key += TILE_KEYS) {
      const bool last = key + TILE_KEYS >= end_key;
      score();
      if (key > first_key) announce(1, tiles - 1);
      if (last) shared.query_ring.release(items++);
      if (BENDS || key < clear_first || key + TILE_KEYS > clear_end) adjust(item, key);
      softmax.absorb(scores, results.scoring.remaining_scale());
      share_weights(softmax);
      if (last) break;
      announce(0, tiles++);
    }
    conclude(item, softmax);
    announce(0, tiles), announce(1, tiles);
    tiles++;
  }
};
