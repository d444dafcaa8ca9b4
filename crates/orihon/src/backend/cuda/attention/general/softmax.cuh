// The online softmax of a warp's queries. A warp multiplies ROW_TILES times sixteen queries by
// WARP_KEYS keys at a time.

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
    multiply_rows<KEY_DEPTH>(scores, queries, keys, [&](int column) {
      if (GAINS_SCORES && column == LATENT_SIZE)
#pragma unroll
        for (int i = 0; i < ROW_TILES * WARP_KEYS / 2; i++)
          scores[i / (WARP_KEYS / 2)][i / 4 % (WARP_KEYS / 8)][i % 4] *= latent_gain;
    });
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

  template <int QUERIES> DEVICE void drop(const Work<QUERIES>& work, int first_query, int key) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 2 * ROW_TILES; r++) {
      const int query = first_query + 8 * r + lane / 4;
      const int head = work.head(query), token = work.token(query);
#pragma unroll
      for (int k = 0; k < WARP_KEYS / 4; k++) {
        const int at = key + k / 2 * 8 + lane % 4 * 2 + k % 2;
        if (!work.a.scoring.dropout.keeps(work.item.sequence, head, token, at))
          scores[r / 2][k / 2][r % 2 * 2 + k % 2] = 0;
      }
    }
  }

  DEVICE void add(const ValueRow* values) { add_weighted(sums, scores, values); }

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
