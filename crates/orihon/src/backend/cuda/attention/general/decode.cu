// Attention for at most sixteen queries, which is bound by reading the cache.
//
// Each warp streams its share of every tile through a ring of its own, of keys and values by
// turns, and waits for no other until the end. A sequence's keys may also be split over several
// items: the block that finishes last merges their partial results.

constexpr int QUERIES = 16;
constexpr int TILE_KEYS = WARP_KEYS * WARPS;
static_assert(ROW_TILES == 1, "the warps share the queries");
// A query's unscaled sum of values, then its highest score, the sum of its weights, and padding.
constexpr int PARTIAL = VALUE_DEPTH + 4;

struct Shared {
  QueryRow queries[QUERIES];
  // A warp's result replaces its own ring, so it can be stored while the others still read.
  union alignas(128) {
    struct {
      KeyRow keys[WARP_KEYS];
      ValueRow values[WARP_KEYS];
    } ring[STAGES];
    float partial[QUERIES][PARTIAL];
  } warps[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

DEVICE void emit(const Work<QUERIES>& work, const Merged& all, int query, int column) {
  float factor = work.conclude(query, all.origin, all.weight, column == 0);
  char* row = work.row(work.a.output, query);
  work.emit(row, column, all.sum.x * factor, all.sum.y * factor);
  work.emit(row, column + 2, all.sum.z * factor, all.sum.w * factor);
}

// Publishes the block's writes, and tells whether all others have published theirs.
DEVICE bool arrives_last(u32* arrivals, u32 blocks) {
  u32 earlier = 0;
  __syncthreads();
  // The counter wraps to zero with the last arrival, ready for the next launch.
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(blocks - 1)
                 : "memory");
  return __syncthreads_or(earlier == blocks - 1);
}

// Merges the warps' partial results, and then those of the splits.
DEVICE void finish(const Work<QUERIES>& work, Shared& shared) {
  constexpr int QUADS = VALUE_DEPTH / 4, BLOCK_FLOATS = QUERIES * PARTIAL;
  const Arguments& a = work.a;
  const int splits = work.item.splits;
  const int first = work.item.first_split * work.item_blocks + work.within_item;
  for (int i = threadIdx.x; i < work.queries * QUADS; i += THREADS) {
    int query = i / QUADS, column = i % QUADS * 4;
    Merged all;
    all.add<WARPS>(
        WARPS, [&](int warp) { return (float4&)shared.warps[warp].partial[query][column]; },
        [&](int warp) { return (float2&)shared.warps[warp].partial[query][VALUE_DEPTH]; });
    float* partial = a.partials + u64(blockIdx.x) * BLOCK_FLOATS + query * PARTIAL;
    if (splits == 1) {
      emit(work, all, query, column);
    } else {
      *(float4*)(partial + column) = all.sum;
      if (column == 0) *(float2*)(partial + VALUE_DEPTH) = {all.origin, all.weight};
    }
  }
  if (splits == 1 || !arrives_last(a.arrivals + first, splits)) return;
  for (int i = threadIdx.x; i < work.queries * QUADS; i += THREADS) {
    int query = i / QUADS, column = i % QUADS * 4;
    auto partial = [&](int split) {
      return a.partials + u64(first + split * work.item_blocks) * BLOCK_FLOATS + query * PARTIAL;
    };
    Merged all;
    all.add<16>(
        splits, [&](int split) { return __ldcg((const float4*)(partial(split) + column)); },
        [&](int split) { return __ldcg((const float2*)(partial(split) + VALUE_DEPTH)); });
    emit(work, all, query, column);
  }
}

// A short launch is a chain of reads that each miss every cache, address translation included. This
// starts the later ones of a small batch beside the first. A prefetch beyond a buffer is harmless.
DEVICE void warm_caches(const Arguments& a) {
  auto prefetch = [](const void* start, u64 offset) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)start + offset));
  };
  const u32 block = blockIdx.x, thread = threadIdx.x;
  if (thread < 24 && block < 256)
    prefetch(a.partials, block * 4 * QUERIES * PARTIAL + 128 * thread);
  if (thread == 24 && block < 256) prefetch(a.tables, 128 * block);
  if (thread == 25 && block < 64) prefetch(a.queries.start, 128 * block);
  if (thread == 26 && block < 16) prefetch(a.arrivals, 128 * block);
}

KERNEL decode(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *(Shared*)memory;
  let_next_start();
  warm_caches(a);
  const Work<QUERIES> work{a};
  if (work.item.tokens == 0) return await_earlier();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_key = u32(work.item.first_key) / TILE_KEYS * TILE_KEYS + warp * WARP_KEYS;
  const int end_key = work.item.end_key;

  const u64 policy = eviction_policy(work.item.spares_cache);
  auto& ring = shared.warps[warp].ring;
  auto refill_keys = [&](int stage, u32 pages, int key) {
    __syncwarp();
    if (key < end_key) work.load_keys<32>(ring[stage].keys, pages, key, &policy);
    end_load();
  };
  auto refill_values = [&](int stage, u32 pages, int key) {
    __syncwarp();
    if (key < end_key) work.load_values<32>(ring[stage].values, pages, key, &policy);
    end_load();
  };
  u32 first_pages[STAGES + 1];
#pragma unroll
  for (int i = 0; i <= STAGES; i++) first_pages[i] = work.pages(first_key + i * TILE_KEYS);
  await_earlier();
  if (COPIES_QUERIES) work.load_queries(shared.queries);
  end_load();
#pragma unroll
  for (int i = 0; i < STAGES; i++) {
    refill_keys(i, first_pages[i], first_key + i * TILE_KEYS);
    refill_values(i, first_pages[i], first_key + i * TILE_KEYS);
  }
  if (!COPIES_QUERIES) work.load_queries(shared.queries);
  await_loads<2 * STAGES>();
  __syncthreads();

  Softmax softmax = Softmax::empty();
  u32 pages = first_pages[STAGES];
  for (int key = first_key, stage = 0; key < end_key; key += TILE_KEYS) {
    const int ahead = key + STAGES * TILE_KEYS;
    const u32 next_pages = work.pages(ahead + TILE_KEYS);
    await_loads<2 * STAGES - 1>();
    __syncwarp();
    softmax.score(shared.queries, ring[stage].keys, a.latent_gain);
    refill_keys(stage, pages, ahead);
    softmax.adjust(work, 0, key);
    softmax.absorb(a.scoring.remaining_scale());

    await_loads<2 * STAGES - 1>();
    __syncwarp();
    softmax.add(ring[stage].values);
    refill_values(stage, pages, ahead);
    pages = next_pages, stage = (stage + 1) % STAGES;
  }

  __syncwarp();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    if (8 * half >= work.queries) break;
    float* partial = shared.warps[warp].partial[8 * half + lane / 4];
    softmax.for_sums(0, half, [&](int column, float first, float second) {
      *(float2*)(partial + column) = {first, second};
    });
    float weight = across_lanes<4>(softmax.weight[0][half], Sum());
    if (lane % 4 == 0) *(float2*)(partial + VALUE_DEPTH) = {softmax.highest[0][half], weight};
  }
  __syncthreads();
  finish(work, shared);
}
