// Attention for many queries. Each warp has its own, and all share the keys and values, which pass
// through shared memory a tile at a time, each loading while the other is multiplied.

constexpr int QUERIES = 16 * ROW_TILES * WARPS;

struct Shared {
  QueryRow queries[QUERIES];
  KeyRow keys[WARP_KEYS];
  ValueRow values[WARP_KEYS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

KERNEL prefill(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *(Shared*)memory;
  const Work<QUERIES> work{a};
  const int lane = threadIdx.x % 32, warp_query = threadIdx.x / 32 * 16 * ROW_TILES;
  const int first_key = u32(work.item.first_key) / WARP_KEYS * WARP_KEYS;
  const int end_key = work.item.end_key;

  u32 pages = work.pages(first_key);
  auto load_keys = [&](int key) {
    if (key < end_key) work.load_keys<THREADS>(shared.keys, pages, key, nullptr);
    end_load();
  };
  auto load_values = [&](int key) {
    if (key < end_key) work.load_values<THREADS>(shared.values, pages, key, nullptr);
    end_load();
  };
  work.load_queries(shared.queries);
  load_keys(first_key);
  load_values(first_key);

  Softmax softmax = Softmax::empty();
  for (int key = first_key; key < end_key; key += WARP_KEYS) {
    pages = work.pages(key + WARP_KEYS);
    await_loads<1>();
    __syncthreads();
    softmax.score(shared.queries + warp_query, shared.keys, a.latent_gain);
    __syncthreads();
    load_keys(key + WARP_KEYS);
    softmax.adjust(work, warp_query, key);
    softmax.absorb(a.scoring.remaining_scale());
    if (DROPS) softmax.drop(work, warp_query, key);

    await_loads<1>();
    __syncthreads();
    softmax.add(shared.values);
    __syncthreads();
    load_values(key + WARP_KEYS);
  }
  await_loads<0>();

#pragma unroll
  for (int r = 0; r < 2 * ROW_TILES; r++) {
    int m = r / 2, half = r % 2, query = warp_query + 8 * r + lane / 4;
    float weight = across_lanes<4>(softmax.weight[m][half], Sum());
    if (query >= work.queries) continue;
    float factor = work.conclude(query, softmax.highest[m][half], weight, lane % 4 == 0);
    char* row = work.row(a.output, query);
    softmax.for_sums(m, half, [&](int column, float first, float second) {
      work.emit(row, column, first * factor, second * factor);
    });
  }
}
