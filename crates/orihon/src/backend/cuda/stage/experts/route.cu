// Chooses each row's experts as `ops::Routing` defines it, and lays out their segments.
// A warp has one row, and a lane every 32nd of its EXPERTS.

constexpr int OWN = (EXPERTS + 31) / 32, GROUP_SIZE = EXPERTS / GROUPS;

struct Arguments {
  Choices choices;
  const float* scores;
  const float* corrections;  // may be null
  const float* scales;
  u32* counts;     // of each expert's rows, and then of blocks; zeros between launches
  int2* segments;  // as in `Segments`
  int stride;      // of the scores
  int segment_rows;
};

// Calls `take(index, expert)` for this lane's experts.
template <class Take> DEVICE void for_own(Take take) {
#pragma unroll
  for (int i = 0; i < OWN; i++)
    if (32 * i + threadIdx.x % 32 < EXPERTS) take(i, int(32 * i + threadIdx.x % 32));
}

// A rank for each expert, as whole numbers of the same order. Zero takes an expert out.
struct Ranks {
  u32 own[OWN] = {};

  static DEVICE u32 key(float rank) {
    const u32 bits = __float_as_uint(rank + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
  }
  static DEVICE float rank(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

  // Takes out the first of the best, and returns its key and its number.
  DEVICE uint2 take_best() {
    u32 best = 0, first = 0;
    for_own([&](int i, int expert) {
      if (own[i] > best) best = own[i], first = expert;
    });
    const u32 top = __reduce_max_sync(ALL_LANES, best);
    first = __reduce_min_sync(ALL_LANES, best == top ? first : ~0u);
    for_own([&](int i, int expert) { own[i] = expert == first ? 0 : own[i]; });
    return {top, first};
  }

  DEVICE void keep_best_groups() {
    Ranks of_groups, kept;
    for (int group = 0; group < GROUPS; group++) {
      Ranks members;
      for_own([&](int i, int expert) {
        if (expert / GROUP_SIZE == group) members.own[i] = own[i];
      });
      const float highest = rank(members.take_best().x), second = rank(members.take_best().x);
      for_own([&](int i, int expert) {
        if (expert == group * GROUP_SIZE) of_groups.own[i] = key(highest + second);
      });
    }
    for (int turn = 0; turn < KEPT_GROUPS; turn++) {
      const int group = of_groups.take_best().y / GROUP_SIZE;
      for_own([&](int i, int expert) {
        if (expert / GROUP_SIZE == group) kept.own[i] = own[i];
      });
    }
    *this = kept;
  }
};

DEVICE void weigh(float (&weights)[OWN], const float* scores) {
  float highest = -INFINITY, total = 0;
  for_own([&](int i, int expert) { highest = fmaxf(highest, weights[i] = scores[expert]); });
  if (SIGMOID) return for_own([&](int i, int) { weights[i] = 1 / (1 + expf(-weights[i])); });
  highest = across_lanes(highest, Max());
  for_own([&](int i, int) { total += weights[i] = expf(weights[i] - highest); });
  total = across_lanes(total, Sum());
  for_own([&](int i, int) { weights[i] /= total; });
}

DEVICE void choose(const Arguments& a, int row) {
  const int lane = threadIdx.x % 32;
  float weights[OWN] = {}, scales[OWN] = {}, corrections[OWN] = {};
  for_own([&](int i, int expert) {
    scales[i] = a.scales[expert], corrections[i] = a.corrections ? a.corrections[expert] : 0;
  });
  await_earlier();
  weigh(weights, a.scores + u64(row) * a.stride);
  Ranks ranks;
  for_own([&](int i, int) { ranks.own[i] = Ranks::key(weights[i] + corrections[i]); });
  if (KEPT_GROUPS < GROUPS) ranks.keep_best_groups();
  int chosen = 0;
  for (int turn = 0; turn < a.choices.chosen; turn++) {
    const int best = ranks.take_best().y;
    chosen = turn == lane ? best : chosen;
  }
  const bool has_choice = lane < a.choices.chosen;
  const int turn = has_choice ? atomicAdd(a.counts + chosen, 1) : 0;
  float weight = 0, scale = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) {
    const float its_weight = __shfl_sync(ALL_LANES, weights[i], chosen % 32);
    const float its_scale = __shfl_sync(ALL_LANES, scales[i], chosen % 32);
    if (has_choice && chosen / 32 == i) weight = its_weight, scale = its_scale;
  }
  if (RENORMALISES) weight /= across_lanes(weight, Sum()) + 1e-20f;
  if (has_choice) a.choices.of_rows[row * a.choices.chosen + lane] = {chosen, turn, weight * scale};
}

// By one warp, once all rows have chosen.
DEVICE void lay_out(const Arguments& a) {
  const int lane = threadIdx.x % 32;
  int counts[OWN] = {}, own = 0;
  for_own([&](int i, int expert) { counts[i] = __ldcg(a.counts + expert); });
  for (int count : counts) own += (count + a.segment_rows - 1) / a.segment_rows;
  int end = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(ALL_LANES, end, distance);
    end += lane >= distance ? before : 0;
  }
  if (lane == 31) a.segments[0] = {end, 0};
  int next = end - own;
  for_own([&](int i, int expert) {
    a.counts[expert] = 0, a.choices.starts[expert] = next * a.segment_rows;
    for (int left = counts[i]; left > 0; left -= a.segment_rows)
      a.segments[++next] = {expert, min(left, a.segment_rows)};
  });
}

KERNEL route(const __grid_constant__ Arguments a) {
  let_next_start();
  const int row = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (row < *a.choices.live) choose(a, row);
  else await_earlier();
  __syncthreads();
  if (threadIdx.x >= 32) return;
  if (gridDim.x > 1) {
    __threadfence();
    const u32 earlier = threadIdx.x == 0 ? atomicInc(a.counts + EXPERTS, gridDim.x - 1) : 0;
    if (__shfl_sync(ALL_LANES, earlier, 0) != gridDim.x - 1) return;
    __threadfence();
  }
  lay_out(a);
}
