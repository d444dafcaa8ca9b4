// Tiles in shared memory, the copy engine (TMA) that fills them, and the barriers that guard them.

// The blocks that may write to each other's shared memory.
#ifndef CLUSTER
#define CLUSTER 1
#endif

DEVICE void meet_cluster() {
#if CLUSTER > 1
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

// Tells the compiler that all lanes agree, so that what follows from it stays in uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// True in one lane. Unlike a test of the lane's number, it lets the compiler use uniform registers.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// Orders this thread's stores to shared memory before later accesses by TMA and wgmma.
DEVICE void publish_to_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase ends when its arrivals and its expected bytes are all in.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Phase -1 counts as ended.
  DEVICE void await(u32 phase) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
                 "@!p bra.uni again; }" ::"r"(shared_address(this)),
                 "r"(phase % 2)
                 : "memory");
  }
};

// The driver's description of a tensor of four axes, and of the box that one copy takes from it.
// Whatever lies outside the tensor arrives as zeros, but faults if its start is not mapped.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

template <class Whole> DEVICE void copy_into(Whole& to, const void* from, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];" ::"r"(shared_address(&to)),
               "l"(from), "n"(int(sizeof(Whole))), "r"(shared_address(&landed))
               : "memory");
}

// With SHARERS, it lands in that many blocks of the cluster.
template <int SHARERS = 1>
DEVICE void copy_box(void* to, const TensorMap& map, int column, int3 at, Barrier& landed,
                     u64 policy) {
#define COPY_BOX(form, blocks)                                                                     \
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" form  \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], " blocks "%7;"                 \
               :                                                                                   \
               : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), \
                 "r"(shared_address(&landed)), "l"(policy), "h"(u16((1 << SHARERS) - 1))           \
               : "memory")
#if CLUSTER > 1
  if (SHARERS > 1) COPY_BOX(".multicast::cluster", "%8, ");
  else
#endif
    COPY_BOX("", "");
}

// A panel is 64 columns of 16 bits: the widest row that TMA and wgmma can swizzle.
constexpr int PANEL_COLUMNS = 64;

// In row r, piece p of eight columns lies at p ^ r % 8, so that eight rows meet no bank twice.
template <int ROWS, int COLUMNS> struct alignas(1024) Tile {
  static constexpr int PANELS = COLUMNS / PANEL_COLUMNS;
  uint4 pieces[PANELS][ROWS][8];

  DEVICE uint4* piece(int row, int index) { return &pieces[index / 8][row][index % 8 ^ row % 8]; }

  // Starts to copy a box to each panel, from `row` on. The map's first axis is the columns.
  DEVICE void copy(int row, const TensorMap& map, int3 at, Barrier& landed) {
#pragma unroll
    for (int panel = 0; panel < PANELS; panel++)
      asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                   "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(pieces[panel][row])),
                   "l"(&map), "r"(panel * PANEL_COLUMNS), "r"(at.x), "r"(at.y), "r"(at.z),
                   "r"(shared_address(&landed))
                   : "memory");
  }

  // By one warp.
  DEVICE void clear(int first_row, int end_row) {
    for (auto& panel : pieces)
#pragma unroll 1
      for (int row = first_row + threadIdx.x % 32 / 8; row < end_row; row += 4)
        panel[row][threadIdx.x % 8] = {};
    publish_to_engines();
    __syncwarp();
  }

  // Sixteen rows by sixteen columns, in the fragments of a product's left operand. By one warp.
  DEVICE void read(u32 (&to)[4], int row, int column) {
    load_matrices<false>(to, fragment_address(row, column));
  }
  DEVICE void write(const u32 (&from)[4], int row, int column) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3]), "r"(fragment_address(row, column))
                 : "memory");
  }
  DEVICE u32 fragment_address(int row, int column) {
    return shared_address(pieces[column / PANEL_COLUMNS][row + threadIdx.x % 16]) +
           16 * ((column / 8 % 8 + threadIdx.x / 16 % 2) ^ threadIdx.x % 8);
  }
};

// The barriers of a ring of SLOTS tiles, which some warps fill and others read. Each side
// counts the tiles that it has handled.
template <int SLOTS> struct Ring {
  Barrier filled[SLOTS], drained[SLOTS];

  DEVICE void init(int reading_warps, int filling_warps = 1) {
    for (int i = 0; i < SLOTS; i++) filled[i].init(filling_warps), drained[i].init(reading_warps);
  }
  // Waits for room, and returns the barrier that announces the tile.
  DEVICE Barrier& claim(u32 count) {
    drained[count % SLOTS].await(count / SLOTS - 1);
    return filled[count % SLOTS];
  }
  DEVICE void await(u32 count) { filled[count % SLOTS].await(count / SLOTS); }
  DEVICE void release(u32 count) {
    if (elected()) drained[count % SLOTS].arrive();
  }
  // For tiles to which every block of the cluster writes.
  DEVICE void release_in_cluster(u32 count) {
#if CLUSTER == 1
    release(count);
#else
    if (threadIdx.x % 32 < CLUSTER)
      asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                   "mbarrier.arrive.shared::cluster.b64 _, [there]; }"
                   :
                   : "r"(shared_address(&drained[count % SLOTS])), "r"(threadIdx.x % 32)
                   : "memory");
#endif
  }
};
