// The norms and the RoPE that products of few rows do themselves, to spare a step their launches.
//
// A norm's factor can be applied after the product that follows it. So the product before it writes
// the residual stream times the norm's weights, and sums of squares for each run of 32 columns.
// The next one multiplies the former, and scales its sums by the latter.

struct SplitNorm {
  const float* weight;
  char* weighed;   // dense rows in FORMAT
  float* squares;  // a row is `quads` times four, padded with zeros
  int quads, width;
  float epsilon;
};

// What the epilogue needs for a pair of columns. It is made while the sums are taken.
union Fetched {
  struct { float2 residual, weights; } adding;
  struct { float2 cosines, sines; } turning;
};

struct Fusion {
  SplitNorm norm;  // begun by ADD_AND_WEIGH, and ended by any other epilogue; or all zeros
  Rotation rotation;
  int first_row;  // of this matrix among the stacked ones

  // Four neighbouring lanes share a row, and the whole warp calls it.
  DEVICE float factor(const Results& results, int row) const {
    if (!norm.squares || results.epilogue == ADD_AND_WEIGH) return 1;
    const float4* own = (const float4*)norm.squares + row * norm.quads;
    float sum = 0;
    for (int first = threadIdx.x % 4; first < (row < results.rows ? norm.quads : 0); first += 32) {
      // All loads come before the first sum, or each would wait for the one before.
      float4 fours[8];
#pragma unroll
      for (int i = 0; i < 8; i++) fours[i] = own[min(first + 4 * i, norm.quads - 1)];
#pragma unroll
      for (int i = 0; i < 8; i++)
        sum += (first + 4 * i < norm.quads) * (fours[i].x + fours[i].y + fours[i].z + fours[i].w);
    }
    return rsqrtf(across_lanes<4>(sum, Sum()) / norm.width + norm.epsilon);
  }

  DEVICE Fetched fetch(const Results& results, int row, int column) const {
    Fetched fetched = {};
    row = min(row, results.rows - 1), column = min(column, results.width - 2);
    if (results.epilogue == ADD_AND_WEIGH) {
      fetched.adding = {*(const float2*)(results.output + row * results.stride + 4 * column),
                        *(const float2*)(norm.weight + column)};
    } else if (results.epilogue == ROTATE) {
      const int position = rotation.slots[row].position;
      const float2 frequencies = *(const float2*)(rotation.frequencies + column % results.span);
      float2 cosines = {1, 1}, sines = {0, 0};
      if (kv_head(results, column) < rotation.kv_heads) {
        turn(cosines.x, sines.x, position, frequencies.x, rotation.magnitude);
        turn(cosines.y, sines.y, position, frequencies.y, rotation.magnitude);
      }
      fetched.turning = {cosines, sines};
    }
    return fetched;
  }

  // Returns the pair's squares.
  DEVICE float add_and_weigh(const Results& results, int row, int column, float2 sums,
                             Fetched fetched) const {
    if (row >= results.rows || column >= results.width) return 0;
    const auto [residual, weights] = fetched.adding;
    const float x = residual.x + sums.x, y = residual.y + sums.y;
    write_pair<F32>(results.output + row * results.stride, column, x, y);
    write_pair<FORMAT>(norm.weighed, row * norm.width + column, x * weights.x, y * weights.y);
    return x * x + y * y;
  }

  // Each run of LANES lanes has the squares of 32 columns, and the whole warp calls it.
  template <int LANES>
  DEVICE void note_squares(const Results& results, int row, int column, float squares) const {
    squares = across_lanes<LANES>(squares, Sum());
    if (threadIdx.x % LANES == 0 && row < results.rows && column < results.width)
      norm.squares[4 * row * norm.quads + column / 32] = squares;
  }

  // Negative for a query. The values' heads follow those of the keys.
  DEVICE int kv_head(const Results& results, int column) const {
    return (first_row / 2 + column) / results.span - rotation.query_heads;
  }

  // Where ROTATE puts a column, among the queries or in the cache; or else null.
  DEVICE char* destination(const Results& results, int row, int column) const {
    if (results.epilogue != ROTATE || row >= results.rows || column >= results.width) return {};
    const Slot slot = rotation.slots[row];
    const int head = kv_head(results, column), is_value = head >= rotation.kv_heads;
    if (slot.block < 0) return {};
    if (head < 0)
      return results.output + row * results.stride + 2 * results.weight_row(column, false);
    return rotation.place(slot, head - is_value * rotation.kv_heads, is_value, 4 * results.span) +
           2 * (column % results.span);
  }

  // A value that is not finite may be stored: each row is the last of its sequence.
  static DEVICE void rotate(const Results& results, char* destination, int offset, float2 low,
                            float2 high, Fetched fetched) {
    if (!destination) return;
    const auto [c, s] = fetched.turning;
    write_pair<FORMAT>(destination, offset, low.x * c.x - high.x * s.x, low.y * c.y - high.y * s.y);
    write_pair<FORMAT>(destination + 2 * results.span, offset, high.x * c.x + low.x * s.x,
                       high.y * c.y + low.y * s.y);
  }
};
