// The shared memory of latent attention, and the warps that fill it.
//
// The latents of a tile pass through a ring in two halves, which are freed at different times. The
// first half of an item's queries takes the same way to the registers. A tile's weights overwrite
// its rotary part. The axes of the tensor maps, and their boxes:
//   queries         column, head, row, batch   64, HEADS, QUERIES / HEADS, 1
//   PAGE_KEYS > 0   column, slot, head, page   64, PAGE_KEYS, 1, 1
//   PAGE_KEYS == 0  column, row, head, batch   64, TILE_KEYS, 1, 1

constexpr int TILE_KEYS = 64, QUERIES = 64;
constexpr int HALF = VALUE_SIZE / 2;
constexpr int HALVES = 5, STAGES = 3;
constexpr int IN_FLIGHT = 2;  // halves; more only slow the memory
constexpr int BOX_KEYS = PAGE_KEYS ? PAGE_KEYS : TILE_KEYS, BOXES = TILE_KEYS / BOX_KEYS;
constexpr int ROW_BYTES = 2 * PANEL_COLUMNS;

struct Arguments {
  TensorMap queries, rotary, latents;
  Results results;
  const Item* items;  // cluster i starts with item i
  const int* tables;
};

struct Shared {
  Tile<TILE_KEYS, HALF> halves[HALVES];
  Tile<TILE_KEYS, PANEL_COLUMNS> rotary[STAGES];
  Tile<QUERIES, KEY_SIZE - HALF> queries;
  float shrinks[STAGES][QUERIES];  // for the sums before a tile
  float factors[STAGES][QUERIES];  // for the sums after an item's last tile
  Ring<HALVES> half_ring;
  Ring<STAGES> rotary_ring;
  Ring<1> query_ring;
  Barrier weighed[2][STAGES];  // lets the warpgroup of one half add a tile
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch gives too little shared memory");

DEVICE int rank() { return blockIdx.x % CLUSTER; }
DEVICE int first_head(const Item& item) { return item.head + rank() * HEADS; }
DEVICE int first_tile_key(const Item& item) { return u32(item.first_key) / TILE_KEYS * TILE_KEYS; }

template <class Take> DEVICE void for_items(const Arguments& a, Take take) {
  u32 index = blockIdx.x / CLUSTER;
  do take(a.items[index]);
  while ((index = uniform(a.items[index].next)));
}

template <class QueryTile>
DEVICE void copy_queries(const Arguments& a, const Item& item, int column, QueryTile& tile,
                         Barrier& landed) {
  const int3 at = {first_head(item), item.row, item.batch};
  if (!elected()) return;
  landed.arrive_and_expect(tile.PANELS * (QUERIES / HEADS * HEADS) * ROW_BYTES);
#pragma unroll
  for (int panel = 0; panel < tile.PANELS; panel++)
    copy_box(tile.pieces[panel], a.queries, column + panel * PANEL_COLUMNS, at, landed,
             eviction_policy(false));
}

// The boxes of a tile that hold visible keys. Each lane looks up one page.
struct Boxes {
  u32 needed;
  int3 own;

  DEVICE Boxes(const Arguments& a, const Item& item, int key) {
    const int lane = threadIdx.x % 32, start = key + lane * BOX_KEYS;
    const bool seen = lane < BOXES && start + BOX_KEYS > item.first_key && start < item.end_key;
    needed = __ballot_sync(ALL_LANES, seen);
    if (PAGE_KEYS) own = {0, 0, seen ? a.tables[item.source + u32(start) / BOX_KEYS] : 0};
    else own = {item.source + key, 0, item.batch};
  }

  // Each of SHARERS blocks fetches some of the panels for all of them.
  template <int SHARERS, class KeyTile>
  DEVICE void copy(KeyTile& tile, const TensorMap& map, int column, Barrier& landed, u64 policy) {
    constexpr int PANELS = KeyTile::PANELS / SHARERS;
    const int first = SHARERS > 1 ? rank() * PANELS : 0;
    if (elected()) landed.arrive_and_expect(__popc(needed) * sizeof(tile) / BOXES);
#pragma unroll 1
    for (int box = 0; box < BOXES; box++) {
      const int3 at = {own.x, 0, __shfl_sync(ALL_LANES, own.z, box)};
      if (needed >> box & 1 && elected())
#pragma unroll
        for (int i = 0; i < PANELS; i++)
          copy_box<SHARERS>(tile.pieces[first + i][box * BOX_KEYS], map,
                            column + (first + i) * PANEL_COLUMNS, at, landed, policy);
    }
  }
};

DEVICE void copy_halves(const Arguments& a, Shared& shared) {
  u32 count = 0;
  for_items(a, [&](const Item& item) {
    const int end_key = uniform(item.end_key);
    copy_queries(a, item, 0, shared.halves[count % HALVES], shared.half_ring.claim(count));
    count++;
    int key = uniform(first_tile_key(item));
    do {
      Boxes boxes(a, item, key);
      const u64 policy = eviction_policy(uniform(item.spares_cache));
      for (int column = 0; column < VALUE_SIZE; column += HALF, count++) {
        Barrier& landed = shared.half_ring.claim(count);
        if (count >= IN_FLIGHT) shared.half_ring.await(count - IN_FLIGHT);
        boxes.copy<CLUSTER>(shared.halves[count % HALVES], a.latents, column, landed, policy);
      }
    } while ((key += TILE_KEYS) < end_key);
  });
}

DEVICE void copy_rotary(const Arguments& a, Shared& shared) {
  u32 count = 0;
  for_items(a, [&](const Item& item) {
    const int end_key = uniform(item.end_key);
    int key = uniform(first_tile_key(item));
    do {
      Boxes boxes(a, item, key);
      const u64 policy = eviction_policy(uniform(item.spares_cache));
      Barrier& landed = shared.rotary_ring.claim(count);
      boxes.copy<1>(shared.rotary[count++ % STAGES], a.rotary, 0, landed, policy);
    } while ((key += TILE_KEYS) < end_key);
  });
}

DEVICE void copy_other_queries(const Arguments& a, Shared& shared) {
  u32 count = 0;
  for_items(a, [&](const Item& item) {
    copy_queries(a, item, HALF, shared.queries, shared.query_ring.claim(count++));
  });
}
