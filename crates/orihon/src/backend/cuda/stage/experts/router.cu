// A score for each expert: the normed residual stream times a matrix, all in f32, since a rounding
// here would choose other experts.
//
// A block takes 16 rows and 8 * TILES experts. Its warps take runs of 16 columns by turns, and
// their sums are added in order, so a score's bits depend only on the width.

constexpr int WARPS = THREADS / 32, EXPERTS = 8 * TILES;

struct Arguments {
  const float *hidden, *norm, *weights;
  const float* bias;  // may be null
  float* scores;
  int rows, experts, width;
  float epsilon;
};

DEVICE u32 weighed(float x, float weight) { return __float_as_uint(__fmul_rn(x, weight)); }

KERNEL score_experts(Arguments a) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int first_row = 16 * blockIdx.y, first_expert = EXPERTS * blockIdx.x;
  let_next_start();
  const int own_weights = blockIdx.y == 0 ? min(EXPERTS, a.experts - first_expert) * a.width : 0;
  for (int i = 32 * threadIdx.x; i < own_weights; i += 32 * THREADS)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a.weights + u64(first_expert) * a.width + i));
  await_earlier();

  float sums[TILES][4] = {}, squares[2] = {};
#pragma unroll 4
  for (int first = 16 * warp; first < a.width; first += 16 * WARPS) {
    const int column = first + lane % 4 * 4;
    auto four = [&](const float* rows, int row, int count) {
      const float* at = rows + u64(min(row, count - 1)) * a.width + column;
      return column < a.width ? *(const float4*)at : float4{};
    };
    const float4 by = four(a.norm, 0, 1);
    u32 inputs[2][4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float4 x = four(a.hidden, first_row + 8 * half + lane / 4, a.rows);
      squares[half] = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares[half]))));
      inputs[0][half] = weighed(x.x, by.x), inputs[0][2 + half] = weighed(x.y, by.y);
      inputs[1][half] = weighed(x.z, by.z), inputs[1][2 + half] = weighed(x.w, by.w);
    }
#pragma unroll
    for (int tile = 0; tile < TILES; tile++) {
      const float4 w = four(a.weights, first_expert + 8 * tile + lane / 4, a.experts);
      F32::mma(sums[tile], inputs[0], __float_as_uint(w.x), __float_as_uint(w.y));
      F32::mma(sums[tile], inputs[1], __float_as_uint(w.z), __float_as_uint(w.w));
    }
  }

  // A row's squares follow its sums.
  __shared__ float parts[WARPS][16][EXPERTS + 1];
#pragma unroll
  for (int half = 0; half < 2; half++) {
    float* own = parts[warp][8 * half + lane / 4];
    own[EXPERTS] = across_lanes<4>(squares[half], Sum());
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++)
      own[i / 2 * 8 + lane % 4 * 2 + i % 2] = sums[i / 2][2 * half + i % 2];
  }
  __syncthreads();
  static_assert(16 * EXPERTS <= THREADS, "a thread finishes one score");
  const int row = threadIdx.x / EXPERTS, expert = first_expert + threadIdx.x % EXPERTS;
  if (row >= min(16, a.rows - first_row) || expert >= a.experts) return;
  float sum = 0, square = 0;
#pragma unroll
  for (auto& part : parts) sum += part[row][threadIdx.x % EXPERTS], square += part[row][EXPERTS];
  a.scores[u64(first_row + row) * a.experts + expert] =
      fmaf(sum, rsqrtf(square / a.width + a.epsilon), a.bias ? a.bias[expert] : 0);
}
