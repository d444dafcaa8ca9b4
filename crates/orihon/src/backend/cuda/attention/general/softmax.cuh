// The online softmax of a warp's queries, on mma.sync. A warp multiplies ROW_TILES times sixteen
// queries by WARP_KEYS keys at a time. A lane has rows lane / 4 and lane / 4 + 8 of each tile, and
// of every eight columns the two from 2 * (lane % 4).

template <bool TRANSPOSE, class Line>
DEVICE void load_fragments(u32 (&to)[4], const Line* tile, u32 row, u32 byte) {
  const u32 line = shared_address(tile[row]) + byte / 128 * 128;
  load_matrices<TRANSPOSE>(to, line + swizzled(row, byte % 128));
}

struct Softmax {
  float scores[ROW_TILES][WARP_KEYS / 8][4];
  float sums[ROW_TILES][VALUE_DEPTH / 8][4];
  float highest[ROW_TILES][2];
  float weight[ROW_TILES][2];  // this lane's share, until the end

  static DEVICE Softmax empty() {
    Softmax softmax = {};
    for (auto& pair : softmax.highest) pair[0] = pair[1] = NO_SCORE;
    return softmax;
  }

  DEVICE void score(const QueryRow* queries, const KeyRow* keys, float latent_gain) {
    // A product takes 32 bytes of each query, and so two of them take 32 bytes of an FP8 key.
    constexpr int STEPS = FP8_TILES ? 2 : 1;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < ROW_TILES * WARP_KEYS / 2; i++)
      scores[i / (WARP_KEYS / 2)][i / 4 % (WARP_KEYS / 8)][i % 4] = 0;
#pragma unroll 16
    for (int byte = 0; byte < KEY_DEPTH * sizeof(TILE::Stored); byte += 32) {
      if (GAINS_SCORES && byte == LATENT_SIZE * sizeof(TILE::Stored)) {
#pragma unroll
        for (int i = 0; i < ROW_TILES * WARP_KEYS / 2; i++)
          scores[i / (WARP_KEYS / 2)][i / 4 % (WARP_KEYS / 8)][i % 4] *= latent_gain;
      }
      u32 query[STEPS][ROW_TILES][4], key[4];
#pragma unroll
      for (int i = 0; i < STEPS * ROW_TILES; i++) {
        int step = i / ROW_TILES, m = i % ROW_TILES, at = STEPS * byte + 32 * step + lane / 16 * 16;
        load_fragments<false>(query[step][m], queries + 16 * m, lane % 16, at);
      }
#pragma unroll
      for (int n = 0; n < WARP_KEYS / 16; n++) {
        int row = lane / 16 * 8 + lane % 8;
        load_fragments<false>(key, keys + 16 * n, row, byte + lane / 8 % 2 * 16);
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++) {
          int step = i % STEPS, half = i / STEPS;
          u32 b0 = FP8_TILES ? Fp8::to_halves(key[i]) : key[2 * half];
          u32 b1 = FP8_TILES ? Fp8::to_halves(key[i] >> 16) : key[2 * half + 1];
#pragma unroll
          for (int m = 0; m < ROW_TILES; m++)
            PRODUCT::mma(scores[m][2 * n + half], query[step][m], b0, b1);
        }
      }
    }
  }

  // Bends the scores, and hides the keys that are out of reach.
  template <int QUERIES> DEVICE void adjust(const Work<QUERIES>& work, int first_query, int key) {
    const Scoring& scoring = work.a.scoring;
    const int lane = threadIdx.x % 32, last_key = work.item.end_key - 1;
    if (!BENDS && key + WARP_KEYS - 1 <= min(last_key, work.position(0) + scoring.after) &&
        key >= work.position(QUERIES) - scoring.before)
      return;
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++) {
      const int query = first_query + 8 * r + lane / 4, position = work.position(query);
      const int lowest = position - scoring.before;
      const int highest = min(last_key, position + scoring.after);
      const Bend bend(scoring, work.item.sequence, work.head(query), work.token(query), position);
#pragma unroll
      for (int k = 0; k < WARP_KEYS / 4; k++) {
        const int at = key + k / 2 * 8 + lane % 4 * 2 + k % 2;
        float& score = scores[r / 2][k / 2][r % 2 * 2 + k % 2];
        if (BENDS) score = bend(score, min(at, last_key));
        if (at < lowest || at > highest) score = -INFINITY;
      }
    }
  }

  // Turns scores into weights, and rescales what came before.
  DEVICE void absorb(float scale) {
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++) {
      int m = r / 2, half = r % 2;
      float top = -INFINITY, added = 0;
#pragma unroll
      for (auto& s : scores[m]) top = fmaxf(top, fmaxf(s[2 * half], s[2 * half + 1]));
      top = fmaxf(highest[m][half], scale * across_lanes<4>(top, Max()));
      float shrink = fast_exp2(highest[m][half] - top);
#pragma unroll
      for (auto& s : scores[m])
        for (int j = 2 * half; j < 2 * half + 2; j++) added += s[j] = fast_exp2(s[j] * scale - top);
#pragma unroll
      for (auto& s : sums[m]) s[2 * half] *= shrink, s[2 * half + 1] *= shrink;
      highest[m][half] = top;
      weight[m][half] = weight[m][half] * shrink + added;
    }
  }

  template <class Format = PRODUCT> DEVICE void add(const ValueRow* values) {
    const int lane = threadIdx.x % 32;
    if constexpr (same<Format, F32>) {
      // The scores' columns 2c and 2c + 1 serve as the inner indices c and c + 4.
#pragma unroll
      for (int i = 0; i < ROW_TILES * WARP_KEYS / 8; i++) {
        const int m = i % ROW_TILES, n = i / ROW_TILES;
        const u32* own = (const u32*)scores[m][n];
        const u32 weights[4] = {own[0], own[2], own[1], own[3]}, row = 8 * n + lane % 4 * 2;
#pragma unroll
        for (int d = 0; d < VALUE_DEPTH / 8; d++) {
          auto value = [&](u32 r) {
            return *(u32*)(values[r] + swizzled(r, 32 * d + lane / 4 * 4));
          };
          Format::mma(sums[m][d], weights, value(row), value(row + 1));
        }
      }
    } else {
#pragma unroll
      for (int n = 0; n < WARP_KEYS / 16; n++) {
        u32 weights[ROW_TILES][4], value[4];
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; i++) {
          const float* pair = &scores[i / 4][2 * n + i % 4 / 2][i % 2 * 2];
          weights[i / 4][i % 4] = Format::pack(pair[0], pair[1]);
        }
#pragma unroll
        for (int d = 0; d < VALUE_DEPTH * sizeof(TILE::Stored) / 32; d++) {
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
            for (int m = 0; m < ROW_TILES; m++)
              Format::mma(sums[m][PRODUCTS * d + i], weights[m], b0, b1);
          }
        }
      }
    }
  }

  // Calls `take(column, first, second)` for each of this lane's pairs in one of its rows.
  template <class Take> DEVICE void for_sums(int m, int half, Take take) const {
    const int quarter = threadIdx.x % 4;
#pragma unroll
    for (int d = 0; d < VALUE_DEPTH / 8; d++) {
      if (FP8_TILES)
        take(d / 2 * 16 + 4 * quarter + d % 2 * 2, sums[m][d / 2 * 2][2 * half + d % 2],
             sums[m][d / 2 * 2 + 1][2 * half + d % 2]);
      else take(8 * d + 2 * quarter, sums[m][d][2 * half], sums[m][d][2 * half + 1]);
    }
  }
};
