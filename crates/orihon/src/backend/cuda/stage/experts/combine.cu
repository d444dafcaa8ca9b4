// Adds up the results of each row's CHOSEN experts in the order of their rank, and then that of a
// shared one. blockIdx.x is the row, and a thread has eight columns.

struct Arguments {
  Choices choices;
  const char* results;
  const char* shared;  // may be null
  const float* gates;  // the shared one's score in row 0, or null if it weighs 1
  char* output;
  int gate_stride, width;
};

KERNEL combine(Arguments a) {
  let_next_start();
  const int row = blockIdx.x, column = 8 * (blockIdx.y * THREADS + threadIdx.x);
  if (row >= *a.choices.live) return;
  // They were complete before the experts' products began.
  const Choice own = a.choices.own(row);
  const int own_place = a.choices.place(own);
  await_earlier();
  // Threads beyond the width stay for the shuffles.
  auto at = [&](int row) { return u64(row) * a.width + min(column, a.width - 8); };
  auto eight = [&](const char* rows, int row) { return Eight::read<FORMAT>(rows, at(row)); };
  Eight sum = {};
  auto add = [&](Eight x, float weight) {
    for (int j = 0; j < 8; j++) sum.at[j] = fmaf(x.at[j], weight, sum.at[j]);
  };
  if (ADDS) sum = Eight::read<OUTPUT>(a.output, at(row));
#pragma unroll
  for (int i = 0; i < CHOSEN; i++)
    add(eight(a.results, __shfl_sync(ALL_LANES, own_place, i)),
        __shfl_sync(ALL_LANES, own.weight, i));
  if (a.shared) add(eight(a.shared, row), a.gates ? sigmoid(a.gates[row * a.gate_stride]) : 1);
  if (column < a.width) sum.write<OUTPUT>(a.output, at(row));
}
