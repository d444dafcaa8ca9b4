// Products with many row-major matrices by mma.sync: one for each head, or on cards without
// Hopper's kernel one for each expert.
//
// A block takes 16 * ROW_TILES inputs, and each of its warps 32 rows of weights. An output is one
// chain of sums in the order of its terms.

constexpr int ROWS = 16 * ROW_TILES;

struct Arguments {
  const u16* weights;
  const u16* inputs;
  int depth;
  int column_blocks;
  int heads;    // in a row of the inputs and of the results; 1 for experts
  int carried;  // columns that end each head, and pass through
  Results results;
};

DEVICE Part own_part(const Arguments& a) {
  const int index = blockIdx.x / a.column_blocks;
  if (!a.results.segments.table) return {index % a.heads, index / a.heads * ROWS, a.results.rows};
  return index < a.results.segments.count() ? a.results.segments.at(index) : Part{};
}

KERNEL multiply_plain(const __grid_constant__ Arguments a) {
  await_earlier();
  let_next_start();
  const Results& results = a.results;
  const Part part = own_part(a);
  const int end_row = min(part.end_row, part.row + ROWS), lane = threadIdx.x % 32;
  const int head = results.segments.table ? 0 : part.matrix;
  const int head_start = head * (results.width + a.carried);
  auto input = [&](int row) {
    return a.inputs + (u64(row) * a.heads + head) * (a.depth + a.carried);
  };
  const int eighths = blockIdx.x % a.column_blocks == 0 ? a.carried / 8 : 0;
  for (int i = threadIdx.x; i < (end_row - part.row) * eighths; i += THREADS) {
    const int row = part.row + i / eighths;
    ((uint4*)((u16*)(results.output + row * results.stride) + head_start + results.width))
        [i % eighths] = ((const uint4*)(input(row) + a.depth))[i % eighths];
  }

  // Of a gate's four runs of eight weight rows, the last two are the partners.
  const bool gates = results.epilogue == GATE;
  const int warp = blockIdx.x % a.column_blocks * (THREADS / 32) + threadIdx.x / 32;
  const int first_column = warp * (gates ? 16 : 32);
  if (part.row >= end_row || first_column >= results.width) return;
  auto column_of = [&](int run) { return first_column + 8 * (gates ? run % 2 : run); };
  const u16* weights[4];
  for (int run = 0; run < 4; run++) {
    const int row = results.weight_row(column_of(run) + lane / 8 * 2, gates && run >= 2, part);
    weights[run] = a.weights + u64(row + lane / 4 % 2) * a.depth;
  }

  float sums[ROW_TILES][4][4] = {};
#pragma unroll(ROW_TILES == 1 ? 4 : 2)
  for (int first = 0; first < a.depth; first += 32) {
    const int column = first + lane % 4 * 8;
    auto eight = [&](const u16* row) {
      return column < a.depth ? *(const uint4*)(row + column) : uint4{};
    };
    const uint4 w[4] = {eight(weights[0]), eight(weights[1]), eight(weights[2]), eight(weights[3])};
#pragma unroll
    for (int n = 0; n < ROW_TILES; n++) {
      const int row = part.row + 16 * n + lane / 4;
      const uint4 upper = eight(input(min(row, end_row - 1)));
      const uint4 lower = eight(input(min(row + 8, end_row - 1)));
#pragma unroll
      for (int run = 0; run < 4; run++) {
        FORMAT::mma(sums[n][run], {upper.x, lower.x, upper.y, lower.y}, w[run].x, w[run].y);
        FORMAT::mma(sums[n][run], {upper.z, lower.z, upper.w, lower.w}, w[run].z, w[run].w);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 8 * ROW_TILES; i++) {
    const int n = i / 8, run = i / 2 % 4, half = i % 2;
    const int row = part.row + 16 * n + 8 * half + lane / 4, column = column_of(run) + lane % 4 * 2;
    if (row >= end_row || column >= results.width || (gates && run >= 2)) continue;
    auto sum = [&](int run, bool of_partner) {
      const float2 pair = {sums[n][run][2 * half], sums[n][run][2 * half + 1]};
      return results.bias ? results.biased(pair, column, of_partner, part) : pair;
    };
    float2 pair = sum(run, false);
    if (gates) pair = results.value<GATE>(pair, sum(run | 2, true));
    write_pair<FORMAT>(results.output + row * results.stride, head_start + column, pair.x, pair.y);
  }
}
