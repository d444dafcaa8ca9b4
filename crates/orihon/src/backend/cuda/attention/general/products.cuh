// A warp's two products on mma.sync, named as in the forward pass. Their left factors are in the
// format PRODUCT, and their right ones in TILE.
//
// Sums are M times sixteen rows, by some times eight columns. A lane has rows lane / 4 and
// lane / 4 + 8 of every sixteen, and of every eight columns the two from 2 * (lane % 4).

constexpr bool FP8_TILES = same<TILE, Fp8>;

template <bool TRANSPOSE, class Line>
DEVICE void load_fragments(u32 (&to)[4], const Line* tile, u32 row, u32 byte) {
  const u32 line = shared_address(tile[row]) + byte / 128 * 128;
  load_matrices<TRANSPOSE>(to, line + swizzled(row, byte % 128));
}

// The dot products of DEPTH columns. `before` is called with the first column of each step.
template <int DEPTH, int M, int N, class Left, class Right, class Before>
DEVICE void multiply_rows(float (&scores)[M][N][4], const Left* queries, const Right* keys,
                          Before before) {
  // A product takes 32 bytes of each query, and so two of them take 32 bytes of an FP8 key.
  constexpr int STEPS = FP8_TILES ? 2 : 1;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < M * N * 4; i++) scores[i / (4 * N)][i / 4 % N][i % 4] = 0;
#pragma unroll 16
  for (int byte = 0; byte < DEPTH * sizeof(TILE::Stored); byte += 32) {
    before(byte / sizeof(TILE::Stored));
    u32 query[STEPS][M][4], key[4];
#pragma unroll
    for (int i = 0; i < STEPS * M; i++) {
      int step = i / M, m = i % M, at = STEPS * byte + 32 * step + lane / 16 * 16;
      load_fragments<false>(query[step][m], queries + 16 * m, lane % 16, at);
    }
#pragma unroll
    for (int n = 0; n < N / 2; n++) {
      int row = lane / 16 * 8 + lane % 8;
      load_fragments<false>(key, keys + 16 * n, row, byte + lane / 8 % 2 * 16);
#pragma unroll
      for (int i = 0; i < 2 * STEPS; i++) {
        int step = i % STEPS, half = i / STEPS;
        u32 b0 = FP8_TILES ? Fp8::to_halves(key[i]) : key[2 * half];
        u32 b1 = FP8_TILES ? Fp8::to_halves(key[i] >> 16) : key[2 * half + 1];
#pragma unroll
        for (int m = 0; m < M; m++)
          PRODUCT::mma(scores[m][2 * n + half], query[step][m], b0, b1);
      }
    }
  }
}

template <class Format = PRODUCT, int M, int N, int D, class Line>
DEVICE void add_weighted(float (&sums)[M][D][4], const float (&scores)[M][N][4],
                         const Line* values) {
  const int lane = threadIdx.x % 32;
  if constexpr (same<Format, F32>) {
    // The scores' columns 2c and 2c + 1 serve as the inner indices c and c + 4.
#pragma unroll
    for (int i = 0; i < M * N; i++) {
      const int m = i % M, n = i / M;
      const u32* own = (const u32*)scores[m][n];
      const u32 weights[4] = {own[0], own[2], own[1], own[3]}, row = 8 * n + lane % 4 * 2;
#pragma unroll
      for (int d = 0; d < D; d++) {
        auto value = [&](u32 r) {
          return *(u32*)(values[r] + swizzled(r, 32 * d + lane / 4 * 4));
        };
        Format::mma(sums[m][d], weights, value(row), value(row + 1));
      }
    }
  } else {
#pragma unroll
    for (int n = 0; n < N / 2; n++) {
      u32 weights[M][4], value[4];
#pragma unroll
      for (int i = 0; i < 4 * M; i++) {
        const float* pair = &scores[i / 4][2 * n + i % 4 / 2][i % 2 * 2];
        weights[i / 4][i % 4] = Format::pack(pair[0], pair[1]);
      }
#pragma unroll
      for (int d = 0; d < D * sizeof(TILE::Stored) / 4; d++) {
        load_fragments<true>(value, values + 16 * n, lane % 16, 32 * d + lane / 16 * 16);
        // Bytes arrive as two columns of two keys. The even columns make one product, and the
        // odd ones another.
        constexpr int PRODUCTS = FP8_TILES ? 4 : 2;
        if (FP8_TILES)
          for (u32& four : value) four = __byte_perm(four, 0, 0x3120);
#pragma unroll
        for (int i = 0; i < PRODUCTS; i++) {
          u32 b0 = FP8_TILES ? Fp8::to_halves(value[i / 2 * 2] >> i % 2 * 16) : value[2 * i % 4];
          u32 b1 = FP8_TILES ? Fp8::to_halves(value[i / 2 * 2 + 1] >> i % 2 * 16)
                             : value[2 * i % 4 + 1];
#pragma unroll
          for (int m = 0; m < M; m++)
            Format::mma(sums[m][PRODUCTS * d + i], weights[m], b0, b1);
        }
      }
    }
  }
}
