// The recurrence on tensor cores, sixteen tokens at a time. It is for long runs, and its last bits
// depend on where a run begins.
//
// Let S be the state before a chunk, g[t] the product of the decays up to token t, and L(X) the
// lower triangle of X with each entry times g[t] / g[s]. What the tokens add to the state is then
//   U = (I + steps L(K K') without its diagonal)^-1 steps (V - g K S),
// the outputs are g Q S + L(Q K') U, and the next state is g[15] S + K' (g[15] / g) U.
//
// The factors are f16 in any model: each output passes through five roundings, which is too many for
// bf16, and keys and queries of length one leave all of them near the size of the values.
//
// blockIdx.x is the run, and blockIdx.y counts each head's parts of COLUMNS. In each round, half of
// the warps prepare a chunk each: all that does not depend on S. The others go through the chunks
// of the round before, each with sixteen values of the state, transposed, in its registers.

constexpr int SIDE = 16, TEAM = THREADS / 64, ROUND = TEAM * SIDE, COLUMNS = TEAM * SIDE;
constexpr int PARTS = (VALUE_SIZE + COLUMNS - 1) / COLUMNS, DEPTHS = (KEY_SIZE + SIDE - 1) / SIDE;

struct Fragments {
  u32 at[4];
};

// A row for each token. Eight more columns keep ldmatrix from meeting a bank twice.
template <int SQUARES> struct alignas(16) Strip {
  u16 at[SIDE][SQUARES * SIDE + 8];

  template <bool TRANSPOSE = false> DEVICE Fragments read(int square = 0) const {
    Fragments own;
    const u16* row = &at[threadIdx.x % 16][square * SIDE + threadIdx.x % 32 / 16 * 8];
    load_matrices<TRANSPOSE>(own.at, shared_address(row));
    return own;
  }
};

struct Chunk {
  Strip<DEPTHS> queries, keys;
  Strip<1> solver;  // gives U from V - g K S
  Strip<1> scores;  // L(Q K')
  float kept[SIDE], carried[SIDE];  // g, and g[15] / g
};

struct Shared {
  Chunk chunks[2][TEAM];
  float overlaps[TEAM][SIDE][SIDE];  // steps L(K K')
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Sums of sixteen by sixteen, as mma.sync spreads them over a warp.
struct Square {
  float at[2][4] = {};

  template <class Take> DEVICE void each(Take take) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int row = threadIdx.x % 32 / 4 + i % 4 / 2 * 8;
      take(at[i / 4][i % 4], row, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
    }
  }
  DEVICE Fragments rounded() const {
    return {{F16::pack(at[0][0], at[0][1]), F16::pack(at[0][2], at[0][3]),
             F16::pack(at[1][0], at[1][1]), F16::pack(at[1][2], at[1][3])}};
  }
  // Adds a b'.
  DEVICE void add_by_rows(const Fragments& a, const Fragments& b) {
    F16::mma(at[0], a.at, b.at[0], b.at[2]), F16::mma(at[1], a.at, b.at[1], b.at[3]);
  }
  // Adds a b, where b was read transposed.
  DEVICE void add_by_columns(const Fragments& a, const Fragments& b) {
    F16::mma(at[0], a.at, b.at[0], b.at[1]), F16::mma(at[1], a.at, b.at[2], b.at[3]);
  }
};

// Tokens and columns that do not exist become zeros.
DEVICE void bring(Strip<DEPTHS>& to, const float* from, int tokens) {
  constexpr int FOURS = DEPTHS * SIDE / 4, EACH = SIDE * FOURS / 32;
  float4 fours[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int index = 32 * i + threadIdx.x % 32, token = index / FOURS, column = index % FOURS * 4;
    const bool exists = token < tokens && column < KEY_SIZE;
    fours[i] = exists ? *(const float4*)(from + token * MIXED_STRIDE + column) : float4{};
  }
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int index = 32 * i + threadIdx.x % 32;
    *(uint2*)&to.at[index / FOURS][index % FOURS * 4] = {F16::pack(fours[i].x, fours[i].y),
                                                         F16::pack(fours[i].z, fours[i].w)};
  }
}

// By one warp. A token that does not exist neither decays the state nor adds to it.
DEVICE void prepare(Chunk& chunk, float (&overlaps)[SIDE][SIDE], const float* rows, int tokens) {
  const int head = blockIdx.y / PARTS, own = threadIdx.x % SIDE;
  const float2 scalars =
      own < tokens ? *(const float2*)(rows + own * MIXED_STRIDE + WIDTH + 2 * head) : float2{1, 0};
  bring(chunk.queries, rows + key_head_of(head) * KEY_SIZE, tokens);
  bring(chunk.keys, rows + KEYS + key_head_of(head) * KEY_SIZE, tokens);

  // Of g. A decay may have been rounded to zero, and the differences have to stay finite.
  float logarithm = fmaxf(log2f(scalars.x), -64);
#pragma unroll
  for (int distance = 1; distance < SIDE; distance *= 2) {
    const float earlier = __shfl_up_sync(ALL_LANES, logarithm, distance, SIDE);
    if (own >= distance) logarithm += earlier;
  }
  auto of = [](float value, int token) { return __shfl_sync(ALL_LANES, value, token); };
  auto fading = [&](int to, int from) {
    const float factor = fast_exp2(of(logarithm, to) - of(logarithm, from));
    return from <= to ? factor : 0;
  };
  chunk.kept[own] = fast_exp2(logarithm), chunk.carried[own] = fading(SIDE - 1, own);
  __syncwarp();

  Square of_keys, of_queries;
#pragma unroll
  for (int depth = 0; depth < DEPTHS; depth++) {
    const Fragments keys = chunk.keys.read(depth);
    of_keys.add_by_rows(keys, keys), of_queries.add_by_rows(chunk.queries.read(depth), keys);
  }
  of_keys.each([&](float x, int t, int s) { overlaps[t][s] = x * fading(t, s) * of(scalars.y, t); });
  of_queries.each(
      [&](float x, int t, int s) { chunk.scores.at[t][s] = F16::pack(x * fading(t, s), 0); });
  __syncwarp();

  // Forward substitution, with a column for each lane.
  float column[SIDE];
#pragma unroll
  for (int t = 0; t < SIDE; t++) {
    column[t] = t == own ? scalars.y : 0;
#pragma unroll
    for (int s = 0; s < t; s++) column[t] = fmaf(-overlaps[t][s], column[s], column[t]);
  }
#pragma unroll
  for (int t = 0; t < SIDE; t++) chunk.solver.at[t][own] = F16::pack(column[t], 0);
}

// `numbers` come as the values and leave as the outputs, both with a column for each token.
DEVICE void advance(Square (&state)[DEPTHS], const Chunk& chunk, Square& numbers) {
  Square recalled, outputs, added;
#pragma unroll
  for (int depth = 0; depth < DEPTHS; depth++) {
    const Fragments own = state[depth].rounded();
    recalled.add_by_rows(own, chunk.keys.read(depth));
    outputs.add_by_rows(own, chunk.queries.read(depth));
  }
  int i = 0;
  numbers.each([&](float& x, int, int t) {
    x = fmaf(-chunk.kept[t], recalled.at[i / 4][i % 4], x), i++;
  });
  added.add_by_rows(numbers.rounded(), chunk.solver.read());
  outputs.each([&](float& x, int, int t) { x *= chunk.kept[t]; });
  outputs.add_by_rows(added.rounded(), chunk.scores.read());
  numbers = outputs;

  added.each([&](float& x, int, int t) { x *= chunk.carried[t]; });
  const Fragments carried = added.rounded();
  const float kept = chunk.kept[SIDE - 1];
#pragma unroll
  for (int depth = 0; depth < DEPTHS; depth++) {
    state[depth].each([&](float& x, int, int) { x *= kept; });
    state[depth].add_by_columns(carried, chunk.keys.read<true>(depth));
  }
}

// The two halves of a block come to it from different places.
DEVICE void end_preparing() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

DEVICE void carry_state(const Arguments& a, Run run, const Shared& shared) {
  const int value = blockIdx.y % PARTS * COLUMNS + threadIdx.x / 32 * SIDE;
  const int column = blockIdx.y / PARTS * VALUE_SIZE + value;
  Square state[DEPTHS];
  auto each_of_state = [&](int block, auto take) {
    float* start = a.state(block) + column * KEY_SIZE;
#pragma unroll
    for (int depth = 0; depth < DEPTHS; depth++)
      state[depth].each([&](float& x, int row, int key) {
        key += depth * SIDE;
        if (value + row < VALUE_SIZE && key < KEY_SIZE) take(x, start[row * KEY_SIZE + key]);
      });
  };
  auto each_of_chunk = [&](Square& square, int first, auto take) {
    float* start = a.mixed + u64(run.row + first) * MIXED_STRIDE + 2 * KEYS + column;
    square.each([&](float& x, int row, int t) {
      if (value + row < VALUE_SIZE && first + t < run.tokens) take(x, start[t * MIXED_STRIDE + row]);
    });
  };
  auto load = [](float& own, float& stored) { own = stored; };
  auto store = [](float& own, float& stored) { stored = own; };

  if (run.from >= 0) each_of_state(run.from, load);
  Square coming[TEAM];
#pragma unroll
  for (int i = 0; i < TEAM; i++) each_of_chunk(coming[i], i * SIDE, load);
  for (int first = 0; first < run.tokens; first += ROUND) {
    end_preparing();
#pragma unroll
    for (int i = 0; i < TEAM; i++) {
      Square numbers = coming[i];
      coming[i] = {};
      each_of_chunk(coming[i], first + ROUND + i * SIDE, load);
      advance(state, shared.chunks[first / ROUND % 2][i], numbers);
      each_of_chunk(numbers, first + i * SIDE, store);
    }
  }
  each_of_state(run.to, store);
}

KERNEL recur_in_chunks(const __grid_constant__ Arguments a) {
  extern __shared__ Shared shared[];
  const Run run = a.runs[blockIdx.x];
  const int preparer = threadIdx.x / 32 - TEAM;
  let_next_start();
  await_earlier();
  save_history(a, run);
  if (preparer < 0) return carry_state(a, run, *shared);
  for (int first = 0; first < run.tokens; first += ROUND) {
    const int own = first + preparer * SIDE;
    prepare(shared->chunks[first / ROUND % 2][preparer], shared->overlaps[preparer],
            a.mixed + u64(run.row + own) * MIXED_STRIDE, run.tokens - own);
    end_preparing();
  }
}
