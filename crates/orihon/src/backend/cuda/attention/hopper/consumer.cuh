// What the warpgroups that multiply do alike in any format: take turns, mask scores, write results.
// They follow the block's first warpgroup, and each owns 64 of an item's queries.

constexpr int CONSUMERS = THREADS / 128 - 1, QUERIES = 64 * CONSUMERS;
constexpr int VALUE_COLUMNS = (VALUE_SIZE + 63) / 64 * 64;
// Beside the widest queries, shared memory has no room for the results to pass through.
constexpr bool STAGES_RESULTS = KEY_SIZE <= 256;
using Outgoing = Tile<STAGES_RESULTS ? QUERIES : 8, PANEL_COLUMNS>;

// One thread's part.
struct Consumer {
  const Task& task;
  Outgoing& outgoing;
  const int group, warp_query = threadIdx.x / 32 * 16 - 64, lane = threadIdx.x % 32;

  const Item* item;
  int next, key, end_key;
  int clear_first, clear_end;  // every query of the item sees the keys between these
  float scores[TILE_KEYS / 2], sums[VALUE_COLUMNS / 2];

  DEVICE Consumer(const Task& task, Outgoing& outgoing, int group)
      : task(task), outgoing(outgoing), group(group) {
#pragma unroll
    for (int i = 0; i < VALUE_COLUMNS / 2; i++) sums[i] = 0;
  }

  DEVICE void await_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory"); }
  DEVICE void pass_turn() {
    asm volatile("bar.arrive %0, 256;" ::"r"(group + 1 < CONSUMERS ? group + 2 : 1) : "memory");
  }

  DEVICE void take_item(int index) {
    item = task.items + index;
    next = uniform(item->next);
    key = uniform(first_tile_key(*item)), end_key = uniform(item->end_key);
    clear_first = uniform(item->position + item->tokens - 1 - task.scoring.before);
    clear_end = min(end_key, uniform(item->position) + task.scoring.after + 1);
  }

  // Calls `visit(index, position, start, column)` for each score, where the query is at `position`
  // and the key at `start + column`. The column is a constant, and the rest per row.
  template <class Visit> DEVICE void visit_scores(Visit visit) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      int position = item->position + ((warp_query + 8 * row + lane / 4) >> task.packing);
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++)
        visit(i / 2 * 4 + 2 * row + i % 2, position, key + lane % 4 * 2, i / 2 * 8 + i % 2);
    }
  }

  // Calls `keep(index, within_reach)` for each score, if there may be one out of reach.
  template <class Keep> DEVICE void check_reach(Keep keep) {
    if (key + TILE_KEYS > clear_end)
      visit_scores([&](int index, int position, int start, int column) {
        keep(index, column < min(end_key, position + task.scoring.after + 1) - start);
      });
    if (key < clear_first)
      visit_scores([&](int index, int position, int start, int column) {
        keep(index, column >= position - task.scoring.before - start);
      });
  }

  DEVICE void bend_scores() {
    const int last_key = max(end_key - 1, 0);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int query = warp_query + 8 * row + lane / 4;
      const int token = min(query >> task.packing, item->tokens - 1);
      const Bend bend(task.scoring, item->sequence, task.head(*item, query), item->token + token,
                      item->position + token);
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        const int at = key + lane % 4 * 2 + i / 2 * 8 + i % 2;
        score = bend(score, MASKED ? min(at, last_key) : at);
      }
    }
  }

  DEVICE void drop_weights() {
    const int sequence = item->sequence, first_token = item->token;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int query = warp_query + 8 * row + lane / 4, head = task.head(*item, query);
      const int token = first_token + (query >> task.packing);
#pragma unroll
      for (int i = 0; i < TILE_KEYS / 4; i++)
        if (!task.scoring.dropout.keeps(sequence, head, token, key + lane % 4 * 2 + i / 2 * 8 + i % 2))
          scores[i / 2 * 4 + 2 * row + i % 2] = 0;
    }
  }

  DEVICE void adjust_scores() {
    if (BENDS) bend_scores();
    check_reach([&](int i, bool reached) { scores[i] = reached ? scores[i] : -INFINITY; });
  }

  // Writes an item's results and clears the sums. The totals have an `origin` and a `weight`
  // like those of a Softmax.
  template <class Totals> DEVICE void finish(const Item item, const Totals& totals) {
    const int real_queries = item.tokens << task.packing;
    float scales[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float weight = across_lanes<4>(totals.weight[row], Sum());
      float log_sum = totals.origin[row];
      int query = warp_query + 8 * row + lane / 4;
      scales[row] = task.scoring.conclude(task.head(item, query), log_sum, weight);
      if (lane % 4 == 0 && query < real_queries)
        task.scoring.report(item.batch, task.row(item, query), task.head(item, query), log_sum);
    }
    if constexpr (STAGES_RESULTS) write_lines(item, scales);
    else write_pairs(item, scales);
  }

  DEVICE void write_pairs(const Item& item, const float (&scales)[2]) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int query = warp_query + 8 * row + lane / 4;
      char* line = task.output.at(item.batch, task.row(item, query), task.head(item, query));
#pragma unroll
      for (int column = 0; column < VALUE_COLUMNS; column += 8) {
        float* pair = &sums[column / 2 + 2 * row];
        if (query < item.tokens << task.packing && column < VALUE_SIZE)
          write_pair<OUTPUT>(line, column + lane % 4 * 2, pair[0] * scales[row],
                             pair[1] * scales[row]);
        pair[0] = pair[1] = 0;
      }
    }
  }

  // Each warp passes its rows through shared memory, a panel at a time, and stores whole lines.
  DEVICE void write_lines(const Item& item, const float (&scales)[2]) {
    const int real_queries = item.tokens << task.packing;
    uint4* lines[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int query = warp_query + 4 * i + lane / 8;
      char* line = task.output.at(item.batch, task.row(item, query), task.head(item, query));
      lines[i] = (uint4*)line + lane % 8;
    }
#pragma unroll
    for (int panel = 0; panel < VALUE_COLUMNS / PANEL_COLUMNS; panel++) {
#pragma unroll
      for (int column = 0; column < PANEL_COLUMNS; column += 16) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          float* pair = &sums[(panel * PANEL_COLUMNS + column) / 2 + 2 * i];
          pairs[i] = OUTPUT::pack(pair[0] * scales[i % 2], pair[1] * scales[i % 2]);
          pair[0] = pair[1] = 0;
        }
        outgoing.write(pairs, warp_query, column);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int query = warp_query + 4 * i + lane / 8;
        uint4 piece = *outgoing.piece(query, lane % 8);
        if (query < real_queries && 8 * panel + lane % 8u < VALUE_SIZE / 8)
          lines[i][8 * panel] = piece;
      }
      __syncwarp();
    }
  }
};
