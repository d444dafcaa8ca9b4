// What prefill and decode share on sm_80 and later: their items, and which rows they load.
//
// A block takes one item, for one key head and one part of the values' columns. The item's queries
// are (token, head) pairs, by token, of the heads that share that key head, so each key is read
// once for all of them. Tiles of keys start at multiples of their length.
//
// The tile of queries is in the format PRODUCT, and those of keys and values in TILE. Rows that are
// stored so, and ALIGNED, are copied in the background. All others are converted on the way.

struct Item {
  int sequence, batch, row;
  int position;  // of the sequence's first token; it may be negative
  int tokens;    // in the sequence; 0 for an item that only pads the grid
  int first_query;
  int source;              // where the sequence's pages start in `tables`, or the row of its key 0
  int first_key, end_key;  // no key outside them is read
  int first_split, splits;  // the items that have the same queries, this one included
  int spares_cache;         // whether decode evicts its own lines from the L2 cache first
};

struct Arguments {
  Strided queries, keys, values, output;
  Scoring scoring;
  const Item* items;
  const u32* tables;
  float* partials;  // [block][QUERIES][PARTIAL]; the items that are split come first
  u32* arrivals;    // [block]; zero between launches
  float query_gain;   // for queries that are converted
  float latent_gain;  // the scale of an FP8 latent over that of the rest of its key
  int sharing, kv_heads;
};

constexpr bool COPIES_KEYS = ALIGNED && same<TILE, CACHE>;
constexpr bool COPIES_QUERIES = ALIGNED && same<PRODUCT, QUERY> && !same<CACHE, Fp8>;
constexpr int LATENT_SIZE = LATENT ? VALUE_SIZE : 0;
// Whether the latent's gain goes to its share of the scores. Queries in f16 would be rounded by it.
constexpr bool GAINS_SCORES = LATENT && same<CACHE, Fp8> && !same<PRODUCT, F32>;

// A block's share of the work.
template <int QUERIES> struct Work {
  // A page's slots, and the pages of a warp's keys. Keys that are not paged lie as if in one.
  static constexpr int SLOTS = PAGE_KEYS ? PAGE_KEYS : WARP_KEYS;
  static constexpr int PAGES = SLOTS < WARP_KEYS ? WARP_KEYS / SLOTS : 1;

  const Arguments& a;
  // Heads vary fastest, so that the longest items, which come first, all start first.
  const int item_blocks = a.kv_heads * VALUE_PARTS, within_item = blockIdx.x % item_blocks;
  const int kv_head = within_item / VALUE_PARTS;
  const int first_column = u32(within_item) % VALUE_PARTS * VALUE_DEPTH;
  const int columns = min(VALUE_DEPTH, VALUE_SIZE - first_column);
  const Item item = a.items[blockIdx.x / item_blocks];
  const int queries = min(u32(QUERIES), u32(item.tokens) * a.sharing - item.first_query);

  // Of the last query, for one beyond it.
  DEVICE u32 pair(int query) const { return item.first_query + min(query, queries - 1); }
  DEVICE int token(int query) const { return pair(query) / a.sharing; }
  DEVICE int head(int query) const { return kv_head * a.sharing + pair(query) % a.sharing; }
  DEVICE int position(int query) const { return item.position + token(query); }
  DEVICE char* row(const Strided& tensor, int query) const {
    return tensor.at(item.batch, item.row + token(query), head(query));
  }

  DEVICE void load_queries(QueryRow* tile) const {
    auto locate = [&](int query) { return Source{row(a.queries, query), query < queries}; };
    if constexpr (COPIES_QUERIES) {
      constexpr int SIZE = sizeof(PRODUCT::Stored);
      copy<QUERIES, THREADS, 0, KEY_DEPTH * SIZE>(tile, KEY_SIZE * SIZE, locate, nullptr);
    } else {
      convert<QUERY, QUERIES, THREADS, 0, KEY_DEPTH>(KEY_SIZE, locate, [&](u32 r, u32 c, float x) {
        // A lane gets four neighbouring bytes of a key, and uses them as two pairs eight apart.
        u32 place = FP8_TILES ? c / 16 * 16 + c / 4 % 4 * 2 + c / 2 % 2 * 8 + c % 2 : c;
        if (!GAINS_SCORES && int(c) < LATENT_SIZE) x *= a.latent_gain;
        put<PRODUCT>(tile, r, place, x * a.query_gain);
      });
    }
  }

  // The pages of WARP_KEYS keys, one in each lane. Keys beyond the last have its page.
  DEVICE u32 pages(int key) const {
    if (!PAGE_KEYS || item.end_key <= 0) return 0;
    key = min(key + int(threadIdx.x % PAGES) * PAGE_KEYS, item.end_key - 1);
    return a.tables[item.source + u32(key) / SLOTS];
  }

  // Fills the columns from FIRST to END of WARP_KEYS rows.
  template <int LANES, int FIRST, int END, class Line>
  DEVICE void load_rows(Line* tile, const Strided& tensor, int column, int length, u32 pages,
                        int key, const u64* policy) const {
    constexpr int SIZE = sizeof(CACHE::Stored);
    const char* start = PAGE_KEYS ? tensor.at(PAGES > 1 ? 0 : pages, u32(key) % SLOTS, kv_head)
                                  : tensor.at(item.batch, item.source + key, kv_head);
    auto locate = [&](u32 row) {
      const char* at = start + column * SIZE;
      if (PAGES > 1) at += __shfl_sync(ALL_LANES, pages, row / SLOTS) * tensor.strides[0];
      at += u64(PAGES > 1 ? row % SLOTS : row) * u32(tensor.strides[1]);
      return Source{at, row + key - item.first_key < u32(item.end_key - item.first_key)};
    };
    if constexpr (COPIES_KEYS) {
      copy<WARP_KEYS, LANES, FIRST * SIZE, END * SIZE>(tile, length * SIZE, locate, policy);
    } else {
      convert<CACHE, WARP_KEYS, LANES, FIRST, END>(
          length, locate, [&](u32 r, u32 c, float x) { put<TILE>(tile, r, c, x); });
    }
  }

  template <int LANES>
  DEVICE void load_keys(KeyRow* tile, u32 pages, int key, const u64* policy) const {
#if LATENT
    load_rows<LANES, 0, LATENT_SIZE>(tile, a.values, 0, LATENT_SIZE, pages, key, nullptr);
#endif
    constexpr int REST = KEY_SIZE - LATENT_SIZE;
    load_rows<LANES, LATENT_SIZE, KEY_DEPTH>(tile, a.keys, 0, REST, pages, key, policy);
  }
  template <int LANES>
  DEVICE void load_values(ValueRow* tile, u32 pages, int key, const u64* policy) const {
    load_rows<LANES, 0, VALUE_DEPTH>(tile, a.values, first_column, columns, pages, key, policy);
  }

  // Returns the factor for a query's sums. One thread for each query `reports` its log-sum-exp.
  DEVICE float conclude(int query, float highest, float weight, bool reports) const {
    float factor = a.scoring.conclude(head(query), highest, weight);
    if (reports && first_column == 0)
      a.scoring.report(item.batch, item.row + token(query), head(query), highest);
    return factor;
  }

  // `column` is even, and counts within this block's part.
  DEVICE void emit(char* row, int column, float first, float second) const {
    write_within<OUTPUT>(row, first_column + column, first_column + columns, first, second);
  }
};
