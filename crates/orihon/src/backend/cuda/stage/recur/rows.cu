// What comes before the recurrence, and after it. blockIdx.x is the row, a warp has one head, and a
// lane eight of its columns.

DEVICE int own_head() { return blockIdx.y * (THREADS / 32) + threadIdx.x / 32; }

DEVICE float squares_of(const Eight& x) {
  float squares = 0;
  for (float value : x.at) squares = fmaf(value, value, squares);
  return across_lanes(squares, Sum());
}

// Its heads are those of the queries, then of the keys, then of the values.
KERNEL convolve(const __grid_constant__ Arguments a) {
  const int row = blockIdx.x, head = own_head(), value_head = head - 2 * KEY_HEADS;
  const int index = a.run_of_row[row], within = threadIdx.x % 32 * 8;
  let_next_start();
  if (index < 0 || value_head >= HEADS) return;
  const Run run = a.runs[index];
  const bool is_own = within < (value_head < 0 ? KEY_SIZE : VALUE_SIZE);
  const int column =
      within + (value_head < 0 ? head * KEY_SIZE : 2 * KEYS + value_head * VALUE_SIZE);
  await_earlier();
  Eight x = {};
#pragma unroll
  for (int tap = 0; tap < TAPS; tap++) {
    if (!is_own) break;
    const Eight weights = Eight::load(a.taps + tap * WIDTH + column);
    const Eight inputs = a.input(run, row - run.row + tap - (TAPS - 1), column);
    for (int j = 0; j < 8; j++) x.at[j] = fmaf(weights.at[j], inputs.at[j], x.at[j]);
  }
  for (float& value : x.at) value = silu(value);
  float* mixed = a.mixed + u64(row) * MIXED_STRIDE;
  float factor = 1;
  if (value_head < 0) {
    factor = rsqrtf(squares_of(x) + 1e-6f) * (head < KEY_HEADS ? rsqrtf(KEY_SIZE) : 1);
  } else if (within == 0) {
    const char* scalars = a.qkv + 2 * (u64(row) * QKV_STRIDE + WIDTH + VALUES);
    const float rate = read<FORMAT>(scalars, HEADS + value_head) + a.decay_biases[value_head];
    const float softplus = rate > 20 ? rate : log1pf(expf(rate));
    mixed[WIDTH + 2 * value_head] = expf(-a.decay_rates[value_head] * softplus);
    mixed[WIDTH + 2 * value_head + 1] = sigmoid(read<FORMAT>(scalars, value_head));
  }
  if (is_own) x.put(mixed + column, factor, false);
}

KERNEL finish(const __grid_constant__ Arguments a) {
  const u64 row = blockIdx.x;
  const int within = threadIdx.x % 32 * 8, column = own_head() * VALUE_SIZE + within;
  let_next_start();
  await_earlier();
  if (own_head() >= HEADS) return;
  Eight x = {};
  if (within < VALUE_SIZE) x = Eight::load(a.mixed + row * MIXED_STRIDE + 2 * KEYS + column);
  const float factor = rsqrtf(squares_of(x) / VALUE_SIZE + a.epsilon);
  if (within >= VALUE_SIZE) return;
  const Eight gates = Eight::read<FORMAT>(a.qkv, row * QKV_STRIDE + WIDTH + column);
  const Eight weights = Eight::load(a.norm + within);
  for (int j = 0; j < 8; j++) x.at[j] *= factor * weights.at[j] * silu(gates.at[j]);
  x.write<FORMAT>(a.attended, row * VALUES + column);
}
