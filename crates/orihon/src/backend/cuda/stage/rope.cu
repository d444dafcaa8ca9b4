// Normalises and rotates queries and keys, and stores keys and values in the cache.
//
// blockIdx.x is the row, and a warp has one query head, or one key head with its value. A lane has
// two neighbouring pairs in each round. Queries are written back in place, in QUERY.

struct Arguments {
  Rotation rotation;
  u32* qkv;
  const float* norms[2];  // of queries and of keys; each may be null
  u32* largest;           // if not null, only gets the bits of the largest key and value
  float epsilons[2], inverse_scales[2];
};

constexpr int HALF = HEAD_SIZE / 2, ROUNDS = (HALF + 63) / 64;

DEVICE void measure(u32* largest, float first, float second) {
  float top = fmaxf(fabsf(first), fabsf(second));
  if (top < INFINITY) atomicMax(largest, __float_as_uint(top));
}

// Stores a value, or zeros if any of it is not finite in the cache's format. Says which it was.
DEVICE bool store_value(const Arguments& a, const u32* from, char* to, int lane) {
  float2 pairs[2 * ROUNDS] = {};
  bool finite = true;
#pragma unroll
  for (int r = 0; r < 2 * ROUNDS; r++) {
    if (32 * r + lane >= HALF) break;
    float2 pair = pairs[r] = FORMAT::unpack(from[32 * r + lane]);
    if (a.largest) measure(a.largest + 1, pair.x, pair.y);
    if (!same<CACHE, Fp8>) pair = CACHE::unpack(CACHE::pack(pair.x, pair.y));
    finite &= fabsf(pair.x) < INFINITY && fabsf(pair.y) < INFINITY;
  }
  finite = __all_sync(ALL_LANES, finite);
#pragma unroll
  for (int r = 0; r < 2 * ROUNDS; r++) {
    if (a.largest || 32 * r + lane >= HALF) break;
    auto stored = [&](float number) { return finite ? number * a.inverse_scales[1] : 0; };
    write_pair<CACHE>(to, 2 * (32 * r + lane), stored(pairs[r].x), stored(pairs[r].y));
  }
  return finite;
}

KERNEL rope_and_store(Arguments a) {
  const Rotation& rotation = a.rotation;
  const int query_heads = rotation.query_heads, kv_heads = rotation.kv_heads;
  int head = blockIdx.y * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  Slot slot = rotation.slots[blockIdx.x];
  let_next_start();
  await_earlier();
  if (head >= query_heads + kv_heads || slot.block < 0) return;
  bool is_query = head < query_heads;
  u32* from = a.qkv + (u64(blockIdx.x) * (query_heads + 2 * kv_heads) + head) * HALF;

  float2 low[ROUNDS] = {}, high[ROUNDS] = {};
  float squares = 0;
#pragma unroll
  for (int r = 0; r < ROUNDS; r++) {
    int i = 32 * r + lane;
    if (2 * i < HALF)
      low[r] = FORMAT::unpack(from[i]), high[r] = FORMAT::unpack(from[i + HALF / 2]);
    squares += low[r].x * low[r].x + low[r].y * low[r].y;
    squares += high[r].x * high[r].x + high[r].y * high[r].y;
  }
  const float* norm = is_query ? a.norms[0] : a.norms[1];
  float epsilon = is_query ? a.epsilons[0] : a.epsilons[1];
  float scale = norm ? rsqrtf(across_lanes(squares, Sum()) / HEAD_SIZE + epsilon) : 1;

  constexpr int ROW_BYTES = HEAD_SIZE * sizeof(CACHE::Stored);
  char* to = (char*)from;
  float magnitude = rotation.magnitude;
  if (!is_query) {
    to = rotation.place(slot, head - query_heads, false, ROW_BYTES);
    magnitude *= a.inverse_scales[0];
    char* value = rotation.place(slot, head - query_heads, true, ROW_BYTES);
    if (!store_value(a, from + kv_heads * HALF, value, lane))
      magnitude = __int_as_float(0x7fffffff);  // NaN
  }

  auto store = [&](int column, float2 pair) {
    if (a.largest) {
      if (!is_query) measure(a.largest, pair.x, pair.y);
    } else if (is_query) write_pair<QUERY>(to, column, pair.x, pair.y);
    else write_pair<CACHE>(to, column, pair.x, pair.y);
  };
  auto rotate = [&](float& x, float& y, int pair) {
    if (norm) x *= scale * norm[pair], y *= scale * norm[pair + HALF];
    turn(x, y, slot.position, rotation.frequencies[pair], magnitude);
  };
#pragma unroll
  for (int r = 0; r < ROUNDS; r++) {
    int i = 32 * r + lane;
    if (2 * i >= HALF) break;
    rotate(low[r].x, high[r].x, 2 * i), rotate(low[r].y, high[r].y, 2 * i + 1);
    store(2 * i, low[r]), store(2 * i + HALF, high[r]);
  }
}
