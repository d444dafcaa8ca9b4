// Makes rows ready for a product: normalises the residual stream if NORMS, takes the columns in
// another order if ORDERS, and writes them in OPERAND. FP8 gets a scale for each row.
// A block has one row. Rows are dense, and their widths are multiples of eight.

struct Arguments {
  const char* input;
  const int* rows;  // which row of the input each one is, or null for its own
  const float* weight;
  const u32* order;
  char* output;
  float* scales;
  int width;
  float epsilon;
};

constexpr bool IN_FP8 = same<OPERAND, Fp8>;
// A thread holds this many runs of eight from the first pass to the second.
constexpr int HELD = 4;

// Eight inputs times their weights. Adds their own squares to `squares`.
DEVICE Eight weighed(const Arguments& a, const char* input, int column, float& squares) {
  Eight x, weight;
  if (ORDERS) {
    for (int j = 0; j < 8; j++) {
      const u32 at = a.order[column + j];
      x.at[j] = NORMS ? read<F32>(input, at) : read<FORMAT>(input, at);
      if (NORMS) weight.at[j] = a.weight[at];
    }
  } else if (NORMS) {
    x = Eight::load((const float*)input + column), weight = Eight::load(a.weight + column);
  } else {
    x = Eight::load<FORMAT>((const u16*)input + column);
  }
  if (NORMS)
    for (int j = 0; j < 8; j++) squares += x.at[j] * x.at[j], x.at[j] *= weight.at[j];
  return x;
}

// Calls `take(index, column)` for each of this thread's runs. The index is HELD beyond those.
template <class Take> DEVICE void for_runs(int width, Take take) {
#pragma unroll
  for (int i = 0; i < HELD; i++)
    if (8 * (i * THREADS + threadIdx.x) < width) take(i, 8 * (i * THREADS + threadIdx.x));
  for (int column = 8 * (HELD * THREADS + threadIdx.x); column < width; column += 8 * THREADS)
    take(HELD, column);
}

KERNEL prepare(Arguments a) {
  let_next_start();
  const u64 row = a.rows ? a.rows[blockIdx.x] : blockIdx.x;
  const char* input = a.input + row * a.width * (NORMS ? 4 : 2);
  await_earlier();
  Eight held[HELD + 1];
  float squares = 0, largest = 0;
  for_runs(a.width, [&](int i, int column) {
    held[i] = weighed(a, input, column, squares);
    for (float x : held[i].at) largest = fmaxf(largest, fabsf(x));
  });
  float factor = NORMS ? rsqrtf(across_block(squares, Sum()) / a.width + a.epsilon) : 1;
  if (IN_FP8) {
    largest = fmaxf(across_block(largest, Max()), 1e-30f);
    if (threadIdx.x == 0) a.scales[blockIdx.x] = factor * largest / 448;
    factor = 448 / largest;
  }
  for_runs(a.width, [&](int i, int column) {
    Eight x = i < HELD ? held[i] : weighed(a, input, column, squares);
    for (float& value : x.at) value *= factor;
    const u64 at = u64(blockIdx.x) * a.width + column;
    auto four = [&](int j) {
      return Fp8::pack(x.at[j], x.at[j + 1]) | Fp8::pack(x.at[j + 2], x.at[j + 3]) << 16;
    };
    if (IN_FP8) *(uint2*)(a.output + at) = {four(0), four(4)};
    else x.store<FORMAT>((u16*)a.output + at);
  });
}
