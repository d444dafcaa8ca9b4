// What the kernels of Gated DeltaNet share. `ops::Recur` defines it.
//
// A row of `mixed` has the queries, keys and values after the convolution, and then a decay and a
// step for each head. The recurrence puts its outputs in place of the values.
// A state has a column of KEY_SIZE for each head and value, and then the last TAPS - 1 inputs.

constexpr int KEYS = KEY_HEADS * KEY_SIZE, VALUES = HEADS * VALUE_SIZE, WIDTH = 2 * KEYS + VALUES;
constexpr int QKV_STRIDE = WIDTH + VALUES + 2 * HEADS, MIXED_STRIDE = WIDTH + 2 * HEADS;

// The rows of one entry. Blocks are negative where there are none.
struct Run {
  int row, tokens, from, to;
};

struct Arguments {
  const Run* runs;  // the longest first
  const int* run_of_row;  // negative for a row that only pads the step
  const char* qkv;
  float* mixed;
  char* attended;
  char* layer;  // this layer's place in block 0
  u64 block_stride;
  const float *taps, *decay_rates, *decay_biases, *norm;
  float epsilon;
  int chunked_runs;

  DEVICE float* state(int block) const { return (float*)(layer + block * block_stride); }
  DEVICE float* history(int block, int index) const {
    return state(block) + VALUES * KEY_SIZE + index * WIDTH;
  }

  // Eight inputs of the convolution. The token counts within its run, and may lie before it.
  DEVICE Eight input(Run run, int token, int column) const {
    if (token >= 0) return Eight::read<FORMAT>(qkv, u64(run.row + token) * QKV_STRIDE + column);
    return run.from < 0 ? Eight{} : Eight::load(history(run.from, TAPS - 1 + token) + column);
  }
};

DEVICE int key_head_of(int head) { return TILED ? head % KEY_HEADS : head / (HEADS / KEY_HEADS); }

// The convolution has ended. A thread goes from old to new, so the two blocks may be the same.
DEVICE void save_history(const Arguments& a, Run run) {
  for (int column = 8 * (blockIdx.y * THREADS + threadIdx.x); column < WIDTH;
       column += 8 * gridDim.y * THREADS)
    for (int index = 0; index < TAPS - 1; index++)
      a.input(run, run.tokens - (TAPS - 1) + index, column)
          .store(a.history(run.to, index) + column);
}
