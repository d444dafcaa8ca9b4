// The gradients on mma.sync, for every variant. Each is summed by one warp in a fixed order.
//
// A block keeps sixteen rows for each warp: keys with their values if BY_KEYS, and otherwise queries
// with their output's gradients. The other side passes by, PASSING rows at a time. The two cases are
// each other's transposes. SUMS_FIRST asks for the gradient of the keys or queries that are kept,
// and SUMS_VALUES for that of the values.

template <int ROWS> struct Side {
  KeyRow first[ROWS];
  ValueRow second[ROWS];

  template <bool OF_KEYS> DEVICE void load(const Task& a, const Item& item, int head, int index) {
    auto of = [&](const Strided& tensor) {
      return [&](int row) {
        const int own = index + row;
        const bool real = OF_KEYS ? own >= item.first_key && own < item.end_key : own < item.tokens;
        return Source{tensor.at(item.batch, (OF_KEYS ? item.source : item.row) + own, head), real};
      };
    };
    fill<KEY_DEPTH>(first, KEY_SIZE, of(OF_KEYS ? a.keys : a.queries));
    fill<VALUE_DEPTH>(second, VALUE_SIZE, of(OF_KEYS ? a.values : a.output_gradient));
    end_load();
  }

  template <int DEPTH, class Line, class Locate>
  static DEVICE void fill(Line* tile, int size, Locate locate) {
    constexpr int BYTES = sizeof(CACHE::Stored);
    if constexpr (ALIGNED) copy<ROWS, THREADS, 0, DEPTH * BYTES>(tile, size * BYTES, locate, nullptr);
    else
      convert<CACHE, ROWS, THREADS, 0, DEPTH>(
          size, locate, [&](u32 row, u32 column, float x) { put<CACHE>(tile, row, column, x); });
  }
};

struct Shared {
  Side<16 * WARPS> kept;
  Side<PASSING> passing[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

template <int SIZE, int D>
DEVICE void emit(const Strided& tensor, const Item& item, const float (&sums)[D][4], float factor) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int own = item.first + threadIdx.x / 32 * 16 + 8 * half + threadIdx.x % 32 / 4;
    if (own >= (BY_KEYS ? item.keys : item.tokens)) continue;
    char* row = tensor.at(item.batch, (BY_KEYS ? item.source : item.row) + own, item.head);
#pragma unroll
    for (int d = 0; d < D; d++)
      write_within<CACHE>(row, 8 * d + threadIdx.x % 4 * 2, SIZE, sums[d][2 * half] * factor,
                          sums[d][2 * half + 1] * factor);
  }
}

KERNEL sum_gradients(const __grid_constant__ Task a) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *(Shared*)memory;
  const Item item = a.items[blockIdx.x];
  const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16, kept = item.first + warp_row;
  const int start = u32(item.start) / PASSING * PASSING;
  const int tiles = item.start < item.end ? (item.end - start + PASSING - 1) / PASSING : 0;
  // Keys meet each head that shares them.
  const int steps = BY_KEYS ? tiles * a.sharing : tiles;
  auto head_of = [&](int step) { return BY_KEYS ? item.head * a.sharing + step / tiles : item.head; };
  auto first_of = [&](int step) { return start + (BY_KEYS ? step % tiles : step) * PASSING; };
  auto load = [&](int step) {
    if (step >= steps) return;
    const int head = BY_KEYS ? head_of(step) : item.head / a.sharing;
    shared.passing[step % 2].load<!BY_KEYS>(a, item, head, first_of(step));
  };
  if (steps > 0) shared.kept.load<BY_KEYS>(a, item, item.head, item.first);
  load(0);

  float first_sums[1][KEY_DEPTH / 8][4] = {}, value_sums[1][VALUE_DEPTH / 8][4] = {};
  for (int step = 0; step < steps; step++) {
    await_loads<0>();
    __syncthreads();
    load(step + 1);
    const Side<PASSING>& other = shared.passing[step % 2];
    float products[1][PASSING / 8][4], changes[1][PASSING / 8][4] = {};
    multiply_rows<KEY_DEPTH>(products, shared.kept.first + warp_row, other.first, [](int) {});
    if (SUMS_FIRST)
      multiply_rows<VALUE_DEPTH>(changes, shared.kept.second + warp_row, other.second, [](int) {});

    const int head = head_of(step), first = first_of(step);
    const bool is_clear = BY_KEYS ? a.is_clear(item, first, PASSING, kept, 16)
                                  : a.is_clear(item, kept, 16, first, PASSING);
    auto each = [&](auto take) {
#pragma unroll
      for (int i = 0; i < PASSING / 2; i++) {
        const int own = kept + i / 2 % 2 * 8 + lane / 4, passing = first + i / 4 * 8 + lane % 4 * 2 + i % 2;
        take(BY_KEYS ? passing : own, BY_KEYS ? own : passing, products[0][i / 4][i % 4],
             changes[0][i / 4][i % 4]);
      }
    };
    each([&](int token, int key, float& product, float& change) {
      const u64 note = a.note(item, head, token);
      const float2 notes = {__ldg(a.origins + note), __ldg(a.shares + note)};
      a.differentiate(item, {head, token, key}, notes, product, change);
    });
    if (!is_clear)
      each([&](int token, int key, float& product, float& change) {
        if (!a.reaches(item, token, key)) product = change = 0;
      });
    if (SUMS_VALUES) add_weighted(value_sums, products, other.second);
    if (SUMS_FIRST) add_weighted(first_sums, changes, other.first);
  }
  if (SUMS_FIRST)
    emit<KEY_SIZE>(BY_KEYS ? a.key_gradient : a.query_gradient, item, first_sums[0], a.scale);
  if (SUMS_VALUES) emit<VALUE_SIZE>(a.value_gradient, item, value_sums[0], a.scoring.dropout.gain);
}
