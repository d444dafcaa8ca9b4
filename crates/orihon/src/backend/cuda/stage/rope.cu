// Normalises and rotates queries and keys, and stores keys and values in the cache.
//
// blockIdx.x is the row, and a warp has one query head, or one key head with its value. Queries are
// written back in place, in QUERY. If LATENT_SIZE is not zero, a key begins with a value that long.

enum Role { OF_QUERIES, OF_KEYS, OF_VALUES };

struct Arguments {
  Rotation rotation;  // its frequencies for long prompts follow the usual ones
  char* qkv;
  const char* latents;    // in f32
  const float* norms[3];  // by Role; each may be null
  u32* largest;           // if not null, only gets the bits of the largest key and value
  float epsilons[3], inverse_scales[2];
  int stride;  // of `qkv`, in values
  int pairs;   // that turn
  int heads;   // the queries, and the keys if they are stored
};

constexpr int VALUE_SIZE = LATENT_SIZE ? LATENT_SIZE : HEAD_SIZE;

// A lane has two neighbouring columns of each 64.
template <int SIZE> struct Head {
  float2 pairs[(SIZE + 63) / 64] = {};

  // Calls `take(pair, column)` for this lane's columns.
  template <class Take> DEVICE void each(Take take) {
#pragma unroll
    for (int round = 0; 64 * round < SIZE; round++) {
      const int column = 64 * round + threadIdx.x % 32 * 2;
      if (column < SIZE) take(pairs[round], column);
    }
  }

  DEVICE void load(const char* from) {
    each([&](float2& pair, int at) { pair = FORMAT::unpack(*(const u32*)(from + 2 * at)); });
  }

  // Of the columns that a value has.
  DEVICE void normalise(const Arguments& a, Role role) {
    const float* weights = a.norms[role];
    if (!weights) return;
    float squares = 0;
    each([&](float2 pair, int at) {
      if (at < VALUE_SIZE) squares += pair.x * pair.x + pair.y * pair.y;
    });
    const float scale = rsqrtf(across_lanes(squares, Sum()) / VALUE_SIZE + a.epsilons[role]);
    each([&](float2& pair, int at) {
      if (at < VALUE_SIZE) pair.x *= scale * weights[at], pair.y *= scale * weights[at + 1];
    });
  }

  // Through shared memory, since any number of columns may lie between the two that turn together.
  DEVICE void rotate(const Arguments& a, Slot slot) {
    __shared__ __align__(8) float of_warps[THREADS / 32][SIZE];
    float* values = of_warps[threadIdx.x / 32];
    const float* frequencies = a.rotation.frequencies + slot.is_long * a.pairs;
    each([&](float2 pair, int at) { *(float2*)(values + at) = pair; });
    __syncwarp();
    for (int i = threadIdx.x % 32; i < a.pairs; i += 32)
      turn(values[LATENT_SIZE + i], values[LATENT_SIZE + a.pairs + i], slot.position,
           frequencies[i], a.rotation.magnitude);
    __syncwarp();
    each([&](float2& pair, int at) { pair = *(float2*)(values + at); });
  }

  DEVICE void measure(u32* largest, int first_column) {
    each([&](float2 pair, int at) {
      const float top = fmaxf(fabsf(pair.x), fabsf(pair.y));
      if (at >= first_column && top < INFINITY) atomicMax(largest, __float_as_uint(top));
    });
  }

  DEVICE bool is_finite_in_the_cache() {
    bool finite = true;
    each([&](float2 pair, int) {
      if (!same<CACHE, Fp8>) pair = CACHE::unpack(CACHE::pack(pair.x, pair.y));
      finite &= fabsf(pair.x) < INFINITY && fabsf(pair.y) < INFINITY;
    });
    return __all_sync(ALL_LANES, finite);
  }

  template <class Format> DEVICE void store(char* to, float factor, int first_column = 0) {
    each([&](float2 pair, int at) {
      if (at >= first_column) write_pair<Format>(to, at, pair.x * factor, pair.y * factor);
    });
  }
};

KERNEL rope_and_store(const __grid_constant__ Arguments a) {
  const Rotation& rotation = a.rotation;
  const int index = blockIdx.y * (THREADS / 32) + threadIdx.x / 32;
  const int kv_head = index - rotation.query_heads;
  const Slot slot = rotation.slots[blockIdx.x];
  let_next_start();
  await_earlier();
  if (index >= a.heads || slot.block < 0) return;
  char* from = a.qkv + 2 * (u64(blockIdx.x) * a.stride + index * HEAD_SIZE);

  Head<HEAD_SIZE> head;
  Head<VALUE_SIZE> value;
  if (LATENT_SIZE && kv_head >= 0) {
    const char* latent = a.latents + 4 * u64(blockIdx.x) * HEAD_SIZE;
    head.each([&](float2& pair, int at) { pair = *(const float2*)(latent + 4 * at); });
  } else {
    head.load(from);
    if (kv_head >= 0) value.load(from + 2 * rotation.kv_heads * HEAD_SIZE);
  }
  head.normalise(a, kv_head < 0 ? OF_QUERIES : OF_KEYS);
  head.rotate(a, slot);
  if (kv_head < 0) {
    if (!a.largest) head.store<QUERY>(from, 1);
    return;
  }

#pragma unroll
  for (int round = 0; 64 * round < LATENT_SIZE; round++) value.pairs[round] = head.pairs[round];
  value.normalise(a, OF_VALUES);
  if (a.largest) return head.measure(a.largest, LATENT_SIZE), value.measure(a.largest + 1, 0);
  float key_factor = a.inverse_scales[0];
  if (!value.is_finite_in_the_cache()) value = {}, key_factor = __int_as_float(0x7fffffff);  // NaN
  constexpr int ROW_BYTES = HEAD_SIZE * sizeof(CACHE::Stored);
  head.store<CACHE>(rotation.place(slot, kv_head, false, ROW_BYTES), key_factor, LATENT_SIZE);
  value.store<CACHE>(rotation.place(slot, kv_head, !LATENT_SIZE, ROW_BYTES), a.inverse_scales[1]);
}
