// Makes rows ready for a product, or only normalises them. It reads them in INPUT, and writes them
// in OUTPUT, where FP8 gets a scale for each. A block has one dense row, and a thread up to RUNS
// runs of eight.
//   NORMS     takes an RMS norm, or with CENTRES a layer norm
//   ORDERS    takes the columns in another order
//   BY_EXPERT each expert has its own order; if it SCATTERS, a block then makes only one copy
//   ADDS      adds to the output, which is f32
//   SCATTERS  writes a copy for each expert that the row has chosen

struct Arguments {
  const char* input;
  const int* rows;  // which row of the input each one is, or null for its own
  const float *weight, *bias;
  const u32* order;
  char* output;
  float* scales;
  const int2* segments;  // as in `Segments`, for rows that are gathered by expert
  Choices choices;
  int width;
  float epsilon;
  float gain;  // multiplies the output last
  int segment_rows;
};

constexpr bool IN_FP8 = same<OUTPUT, Fp8>;

template <class Format> DEVICE Eight eight_from(const Arguments& a, const void* row, int column) {
  if constexpr (ORDERS) {
    Eight x;
    for (int j = 0; j < 8; j++) x.at[j] = read<Format>((const char*)row, a.order[column + j]);
    return x;
  } else {
    return Eight::read<Format>((const char*)row, column);
  }
}

// Calls `take(index, column)` for each of this thread's runs.
template <class Take> DEVICE void for_runs(int width, Take take) {
#pragma unroll
  for (int i = 0; i < RUNS; i++)
    if (8 * (i * THREADS + threadIdx.x) < width) take(i, 8 * (i * THREADS + threadIdx.x));
}

DEVICE void centre(Eight (&held)[RUNS], int width) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8 * RUNS; i++) sum += held[i / 8].at[i % 8];
  const float mean = across_block(sum, Sum()) / width;
  for_runs(width, [&](int i, int) {
    for (float& x : held[i].at) x -= mean;
  });
}

// Of this block's row or copy. It is negative beyond the last segment.
DEVICE int own_expert(const Arguments& a) {
  if (SCATTERS) return __shfl_sync(ALL_LANES, a.choices.own(blockIdx.x).expert, blockIdx.y);
  const int segment = blockIdx.x / a.segment_rows;
  return segment < __ldcg(&a.segments[0].x) ? __ldcg(&a.segments[1 + segment].x) : -1;
}

KERNEL prepare(Arguments a) {
  if (SCATTERS && blockIdx.x >= *a.choices.live) return;
  if (!SCATTERS) let_next_start();
  if (BY_EXPERT) {
    await_earlier();
    const int expert = own_expert(a);
    if (expert < 0) return;
    a.order += u64(expert) * a.width;
  }
  const u64 row = a.rows ? a.rows[blockIdx.x] : blockIdx.x;
  const char* input = a.input + row * a.width * sizeof(INPUT::Stored);
  Eight held[RUNS] = {}, weights[RUNS] = {};
  for_runs(NORMS ? a.width : 0,
           [&](int i, int column) { weights[i] = eight_from<F32>(a, a.weight, column); });
  await_earlier();
  // Only now, so that the experts' products may read their segments before they wait.
  if (SCATTERS) let_next_start();
  for_runs(a.width, [&](int i, int column) { held[i] = eight_from<INPUT>(a, input, column); });
  const int own_place = SCATTERS ? a.choices.place(a.choices.own(blockIdx.x)) : 0;

  if (CENTRES) centre(held, a.width);
  float squares = 0;
#pragma unroll
  for (int i = 0; NORMS && i < 8 * RUNS; i++) {
    float& x = held[i / 8].at[i % 8];
    squares += x * x, x *= weights[i / 8].at[i % 8];
  }
  const float factor = NORMS ? rsqrtf(across_block(squares, Sum()) / a.width + a.epsilon) : 1;
  float largest = 0, gain = a.gain;
  for_runs(a.width, [&](int i, int column) {
    for (float& x : held[i].at) x *= factor;
    if (CENTRES) held[i].add(eight_from<F32>(a, a.bias, column));
    if (ADDS) held[i].add(Eight::read<F32>(a.output, row * a.width + column));
    for (float x : held[i].at) largest = fmaxf(largest, fabsf(x));
  });
  if (IN_FP8) largest = fmaxf(across_block(largest, Max()), 1e-30f), gain = 448 / largest;
#pragma unroll
  for (int i = 0; i < 8 * RUNS; i++) held[i / 8].at[i % 8] *= gain;

  const int first = BY_EXPERT ? blockIdx.y : 0;
  for (int copy = first; copy < first + (SCATTERS && !BY_EXPERT ? a.choices.chosen : 1); copy++) {
    const u64 place = SCATTERS ? __shfl_sync(ALL_LANES, own_place, copy) : blockIdx.x;
    if (IN_FP8 && threadIdx.x == 0) a.scales[place] = largest / 448;
    for_runs(a.width,
             [&](int i, int column) { held[i].write<OUTPUT>(a.output, place * a.width + column); });
  }
}
