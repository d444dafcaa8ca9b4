// Makes rows ready for a product: normalises the residual stream if NORMS, takes the columns in
// another order if ORDERS, and writes them in OPERAND. FP8 gets a scale for each row.
// A block has one row, and a thread up to RUNS runs of eight. Rows are dense.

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

template <class Format>
DEVICE Eight eight_from(const Arguments& a, const char* numbers, int column) {
  if constexpr (ORDERS) {
    Eight x;
    for (int j = 0; j < 8; j++) x.at[j] = read<Format>(numbers, a.order[column + j]);
    return x;
  } else if constexpr (same<Format, F32>) {
    return Eight::load((const float*)numbers + column);
  } else {
    return Eight::load<Format>((const u16*)numbers + column);
  }
}

// Calls `take(index, column)` for each of this thread's runs.
template <class Take> DEVICE void for_runs(int width, Take take) {
#pragma unroll
  for (int i = 0; i < RUNS; i++)
    if (8 * (i * THREADS + threadIdx.x) < width) take(i, 8 * (i * THREADS + threadIdx.x));
}

KERNEL prepare(Arguments a) {
  let_next_start();
  const u64 row = a.rows ? a.rows[blockIdx.x] : blockIdx.x;
  const char* input = a.input + row * a.width * (NORMS ? 4 : 2);
  Eight held[RUNS] = {}, weights[RUNS] = {};
  for_runs(NORMS ? a.width : 0, [&](int i, int column) {
    weights[i] = eight_from<F32>(a, (const char*)a.weight, column);
  });
  await_earlier();
  for_runs(a.width, [&](int i, int column) {
    held[i] = NORMS ? eight_from<F32>(a, input, column) : eight_from<FORMAT>(a, input, column);
  });
  float squares = 0, largest = 0;
#pragma unroll
  for (int i = 0; i < 8 * RUNS; i++) {
    float& x = held[i / 8].at[i % 8];
    if (NORMS) squares += x * x, x *= weights[i / 8].at[i % 8];
    largest = fmaxf(largest, fabsf(x));
  }
  float factor = NORMS ? rsqrtf(across_block(squares, Sum()) / a.width + a.epsilon) : 1;
  if (IN_FP8) {
    largest = fmaxf(across_block(largest, Max()), 1e-30f);
    if (threadIdx.x == 0) a.scales[blockIdx.x] = factor * largest / 448;
    factor = 448 / largest;
  }
  for_runs(a.width, [&](int i, int column) {
    Eight& x = held[i];
    for (float& value : x.at) value *= factor;
    const u64 at = u64(blockIdx.x) * a.width + column;
    auto four = [&](int j) {
      return Fp8::pack(x.at[j], x.at[j + 1]) | Fp8::pack(x.at[j + 2], x.at[j + 3]) << 16;
    };
    if (IN_FP8) *(uint2*)(a.output + at) = {four(0), four(4)};
    else x.store<FORMAT>((u16*)a.output + at);
  });
}
