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

// What the epilogue reads for a pair of columns, fetched while the sums are taken.
struct Fetched {
  union {
    float2 residual;
    Slot slot;
  };
  float2 factors;  // the norm's weights, or the frequencies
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
      fetched.residual = *(const float2*)(results.output + row * results.stride + 4 * column);
      fetched.factors = *(const float2*)(norm.weight + column);
    } else if (results.epilogue == ROTATE) {
      fetched.slot = rotation.slots[row];
      fetched.factors = *(const float2*)(rotation.frequencies + column % results.span);
    }
    return fetched;
  }

  // Returns the pair's squares.
  DEVICE float add_and_weigh(const Results& results, int row, int column, float2 sums,
                             Fetched fetched) const {
    if (row >= results.rows || column >= results.width) return 0;
    const float x = fetched.residual.x + sums.x, y = fetched.residual.y + sums.y;
    write_pair<F32>(results.output + row * results.stride, column, x, y);
    write_pair<FORMAT>(norm.weighed, row * norm.width + column, x * fetched.factors.x,
                       y * fetched.factors.y);
    return x * x + y * y;
  }

  // Each run of LANES lanes has the squares of 32 columns, and the whole warp calls it.
  template <int LANES>
  DEVICE void note_squares(const Results& results, int row, int column, float squares) const {
    squares = across_lanes<LANES>(squares, Sum());
    if (threadIdx.x % LANES == 0 && row < results.rows && column < results.width)
      norm.squares[4 * row * norm.quads + column / 32] = squares;
  }

  // A value that is not finite is stored as it is: each row is the last of its sequence.
  DEVICE void rotate(const Results& results, int row, int column, float2 low, float2 high,
                     Fetched fetched) const {
    const Slot slot = fetched.slot;
    if (row >= results.rows || column >= results.width || slot.block < 0) return;
    const int half = results.span, own = results.weight_row(column, false), pair = column % half;
    const int kv_head = (first_row + own) / (2 * half) - rotation.query_heads;
    const bool is_value = kv_head >= rotation.kv_heads;
    if (!is_value) {
      turn(low.x, high.x, slot.position, fetched.factors.x, rotation.magnitude);
      turn(low.y, high.y, slot.position, fetched.factors.y, rotation.magnitude);
    }
    char* head = results.output + row * results.stride + 2 * (own - pair);
    if (kv_head >= 0) head = rotation.place(slot, kv_head % rotation.kv_heads, is_value, 4 * half);
    write_pair<FORMAT>(head, pair, low.x, low.y);
    write_pair<FORMAT>(head, half + pair, high.x, high.y);
  }
};
