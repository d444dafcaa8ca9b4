// What comes before the gradients' products, and after them. An item has QUERIES tokens.

// Eight lanes take a token.
KERNEL take_notes(const __grid_constant__ Task a) {
  const Item item = a.items[blockIdx.x];
  for (int own = threadIdx.x / 8; own < QUERIES; own += THREADS / 8) {
    const int token = item.first + own, row = item.row + token;
    const char* output = a.output.at(item.batch, row, item.head);
    const char* gradient = a.output_gradient.at(item.batch, row, item.head);
    float share = 0, origin = -INFINITY;
    if (token < item.tokens) {
      origin = LOG2_E * *(const float*)a.scoring.log_sums.at(item.batch, row, item.head);
      if (ALIGNED && VALUE_SIZE % 8 == 0) {
#pragma unroll
        for (int column = threadIdx.x % 8 * 8; column < VALUE_SIZE; column += 64) {
          const Eight x = Eight::read<CACHE>(output, column), y = Eight::read<CACHE>(gradient, column);
          for (int i = 0; i < 8; i++) share = fmaf(x.at[i], y.at[i], share);
        }
      } else {
        for (int column = threadIdx.x % 8; column < VALUE_SIZE; column += 8)
          share = fmaf(read<CACHE>(output, column), read<CACHE>(gradient, column), share);
      }
    }
    share = across_lanes<8>(share, Sum());
    if (threadIdx.x % 8 == 0) {
      a.origins[a.note(item, item.head, token)] = origin == -INFINITY ? INFINITY : origin;
      a.shares[a.note(item, item.head, token)] = share;
    }
  }
  float4* sums = (float4*)(a.query_sums + a.note(item, item.head, item.first) * SUMMED_DEPTH);
  for (int i = threadIdx.x; i < QUERIES * SUMMED_DEPTH / 4; i += THREADS) sums[i] = {};
}

// blockIdx.x is the head.
KERNEL sum_sinks(const __grid_constant__ Task a) {
  const float sink = LOG2_E * *(const float*)a.scoring.sinks.at(0, 0, blockIdx.x);
  const u64 first = u64(blockIdx.x) * a.noted;
  float sum = 0;
  for (int i = threadIdx.x; i < a.noted; i += THREADS)
    sum = fmaf(fast_exp2(sink - a.origins[first + i]), a.shares[first + i], sum);
  sum = across_block(sum, Sum());
  if (threadIdx.x == 0) *(float*)a.sink_gradient.at(0, 0, blockIdx.x) = -sum;
}

// Turns the sums of `hopper.cu` into the queries' gradients. They lie as the registers held them: by
// square of 64 x 64, warp, eight columns and lane. A thread takes what four lanes had.
KERNEL gather_sums(const __grid_constant__ Task a) {
  const Item item = a.items[blockIdx.x];
  const float* sums = a.query_sums + a.note(item, item.head, item.first) * SUMMED_DEPTH;
#pragma unroll
  for (int index = threadIdx.x; index < QUERIES * SUMMED_DEPTH / 16; index += THREADS) {
    const int piece = index % 8, row = index / 8 % 8, warp = index / 64, square = warp / 4;
    const float4* fours = (const float4*)sums + (warp * 8 + piece) * 32 + 4 * row;
    const int token = item.first + (QUERIES > 64 ? 64 * square : 0) + warp % 4 * 16 + row;
    const int column = (QUERIES > 64 ? 0 : 64 * square) + 8 * piece;
    Eight halves[2];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float4 four = fours[i];
      halves[0].at[2 * i] = four.x * a.scale, halves[0].at[2 * i + 1] = four.y * a.scale;
      halves[1].at[2 * i] = four.z * a.scale, halves[1].at[2 * i + 1] = four.w * a.scale;
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      char* line = a.query_gradient.at(item.batch, item.row + token + 8 * half, item.head);
      if (token + 8 * half < item.tokens && column < KEY_SIZE) halves[half].write<CACHE>(line, column);
    }
  }
}
