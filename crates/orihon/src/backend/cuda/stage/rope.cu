// Normalises and rotates queries and keys, and stores keys and values in the cache.
//
// blockIdx.x is the row, and a warp has one query head, or one key head with its value. A lane has
// two neighbouring pairs in each round. Queries are written back in place, in QUERY.
// A block of the cache holds, for each layer and head, BLOCK_TOKENS keys and then as many values.

struct Slot {
  int position;
  int block;  // negative for a row that only pads the step
};

struct Arguments {
  u32* qkv;
  const Slot* slots;
  const float* frequencies;
  const float* norms[2];  // of queries and of keys; each may be null
  char* layer;            // this layer's place in block 0
  u32* largest;           // if not null, only gets the bits of the largest key and value
  u64 block_stride;
  float epsilons[2], inverse_scales[2];
  float magnitude;
  int query_heads, kv_heads;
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
  int head = blockIdx.y * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  Slot slot = a.slots[blockIdx.x];
  let_next_start();
  await_earlier();
  if (head >= a.query_heads + a.kv_heads || slot.block < 0) return;
  bool is_query = head < a.query_heads;
  u32* from = a.qkv + (u64(blockIdx.x) * (a.query_heads + 2 * a.kv_heads) + head) * HALF;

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
  float magnitude = a.magnitude;
  if (!is_query) {
    to = a.layer + slot.block * a.block_stride +
         (2 * (head - a.query_heads) * BLOCK_TOKENS + slot.position % BLOCK_TOKENS) * ROW_BYTES;
    magnitude *= a.inverse_scales[0];
    if (!store_value(a, from + a.kv_heads * HALF, to + BLOCK_TOKENS * ROW_BYTES, lane))
      magnitude = __int_as_float(0x7fffffff);  // NaN
  }

  auto store = [&](int column, float2 pair) {
    if (a.largest) {
      if (!is_query) measure(a.largest, pair.x, pair.y);
    } else if (is_query) write_pair<QUERY>(to, column, pair.x, pair.y);
    else write_pair<CACHE>(to, column, pair.x, pair.y);
  };
  auto turn = [&](float& x, float& y, int pair) {
    if (norm) x *= scale * norm[pair], y *= scale * norm[pair + HALF];
    float sine, cosine;
    sincosf(slot.position * a.frequencies[pair], &sine, &cosine);
    float turned = x * cosine - y * sine;
    y = magnitude * (y * cosine + x * sine);
    x = magnitude * turned;
  };
#pragma unroll
  for (int r = 0; r < ROUNDS; r++) {
    int i = 32 * r + lane;
    if (2 * i >= HALF) break;
    turn(low[r].x, high[r].x, 2 * i), turn(low[r].y, high[r].y, 2 * i + 1);
    store(2 * i, low[r]), store(2 * i + HALF, high[r]);
  }
}
