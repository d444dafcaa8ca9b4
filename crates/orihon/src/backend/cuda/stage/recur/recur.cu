// The recurrence, token by token with the state in registers. No bit depends on where a run ends.
//
// blockIdx.x counts the runs that `chunked.cu` leaves, and blockIdx.y each head's parts of COLUMNS.
// Eight lanes share two columns of the state. Tokens come through shared memory, a chunk ahead.

constexpr int COLUMNS = THREADS / 4, PARTS = (VALUE_SIZE + COLUMNS - 1) / COLUMNS;
constexpr int CHUNK = 8, FOURS = (KEY_SIZE + 31) / 32;

struct alignas(16) Token {
  float query[KEY_SIZE], key[KEY_SIZE], values[COLUMNS];
  float scalars[4];  // the decay and the step of this head and of its neighbour
};

DEVICE void start_chunk(const Arguments& a, Token (&to)[CHUNK], Run run, int first) {
  constexpr int PIECES = sizeof(Token) / 16;
  const int head = blockIdx.y / PARTS, key_head = key_head_of(head);
  const int values = 2 * KEYS + head * VALUE_SIZE + blockIdx.y % PARTS * COLUMNS;
  for (int i = threadIdx.x; i < min(CHUNK, run.tokens - first) * PIECES; i += THREADS) {
    const int at = i % PIECES * 4;
    // Values beyond the head's are those of another, and go unused.
    int column = min(values + at - 2 * KEY_SIZE, WIDTH - 4);
    if (at < 2 * KEY_SIZE) column = at / KEY_SIZE * KEYS + key_head * KEY_SIZE + at % KEY_SIZE;
    if (at >= 2 * KEY_SIZE + COLUMNS) column = WIDTH + head / 2 * 4;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(shared_address(to) + 16 * i),
                   "l"(a.mixed + u64(run.row + first + i / PIECES) * MIXED_STRIDE + column));
  }
  end_load();
}

// A lane's part of a key, of a query or of a column of the state.
struct Share {
  float4 fours[FOURS] = {};

  template <class Take> static DEVICE void each(Take take) {
#pragma unroll
    for (int i = 0; i < FOURS; i++)
      if (32 * i + 32 <= KEY_SIZE || 32 * i + threadIdx.x % 8 * 4 < KEY_SIZE)
        take(i, 32 * i + threadIdx.x % 8 * 4);
  }
  DEVICE void load(const float* from) {
    each([&](int i, int at) { fours[i] = *(const float4*)(from + at); });
  }
  DEVICE void store(float* to) const {
    each([&](int i, int at) { *(float4*)(to + at) = fours[i]; });
  }

  // Of the whole vectors.
  DEVICE float dot(const Share& other) const {
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < FOURS; i++) {
      const float4 x = fours[i], y = other.fours[i];
      sums = {fmaf(x.x, y.x, sums.x), fmaf(x.y, y.y, sums.y), fmaf(x.z, y.z, sums.z),
              fmaf(x.w, y.w, sums.w)};
    }
    return across_lanes<8>((sums.x + sums.y) + (sums.z + sums.w), Sum());
  }

  DEVICE void decay_and_add(float decay, const Share& key, float change) {
    auto one = [&](float& x, float key) { x = fmaf(key, change, __fmul_rn(x, decay)); };
#pragma unroll
    for (int i = 0; i < FOURS; i++) {
      one(fours[i].x, key.fours[i].x), one(fours[i].y, key.fours[i].y);
      one(fours[i].z, key.fours[i].z), one(fours[i].w, key.fours[i].w);
    }
  }
};

KERNEL recur(const __grid_constant__ Arguments a) {
  __shared__ Token chunks[2][CHUNK];
  const Run run = a.runs[a.chunked_runs + blockIdx.x];
  const int head = blockIdx.y / PARTS, own = threadIdx.x / 8 * 2;
  const int value = blockIdx.y % PARTS * COLUMNS + own, column = head * VALUE_SIZE + value;
  let_next_start();
  if (run.tokens == 0) return;
  await_earlier();
  start_chunk(a, chunks[0], run, 0);
  Share state[2];
  for (int i = 0; i < 2 && run.from >= 0 && value < VALUE_SIZE; i++)
    state[i].load(a.state(run.from) + (column + i) * KEY_SIZE);
  save_history(a, run);

  for (int first = 0; first < run.tokens; first += CHUNK) {
    await_loads<0>();
    __syncthreads();
    start_chunk(a, chunks[(first / CHUNK + 1) % 2], run, first + CHUNK);
#pragma unroll 2
    for (int t = 0; t < min(CHUNK, run.tokens - first); t++) {
      const Token& token = chunks[first / CHUNK % 2][t];
      const float decay = token.scalars[head % 2 * 2], step = token.scalars[head % 2 * 2 + 1];
      Share query, key;
      query.load(token.query), key.load(token.key);
      float outputs[2];
#pragma unroll
      for (int i = 0; i < 2; i++) {
        const float change = fmaf(-decay, state[i].dot(key), token.values[own + i]) * step;
        state[i].decay_and_add(decay, key, change);
        outputs[i] = state[i].dot(query);
      }
      float* row = a.mixed + u64(run.row + first + t) * MIXED_STRIDE + 2 * KEYS;
      if (threadIdx.x % 8 == 0 && value < VALUE_SIZE)
        *(float2*)(row + column) = {outputs[0], outputs[1]};
    }
  }
  for (int i = 0; i < 2 && value < VALUE_SIZE; i++)
    state[i].store(a.state(run.to) + (column + i) * KEY_SIZE);
}
