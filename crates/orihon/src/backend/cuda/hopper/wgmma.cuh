// What all of a warpgroup's asynchronous products share. They have 64 rows, and sums in f32.
//
// A warp has sixteen rows of the sums. A lane has rows lane / 4 and lane / 4 + 8, and of every
// eight columns the two from 2 * (lane % 4): sum i is in its row i / 2 % 2, at i / 4 * 8 + i % 2.

// An operand in a Tile: the low half of its descriptor. The high half is the same for all.
struct Operand {
  u32 low;

  // The part from this row and column on. Panels are as far apart as the tile is high.
  template <int ROWS, int COLUMNS> DEVICE Operand(Tile<ROWS, COLUMNS>& tile, int row, int column) {
    u32 pieces = (column / PANEL_COLUMNS * ROWS + row) * 8 + column % PANEL_COLUMNS / 8;
    asm("bfe.u32 %0, %1, 4, 14;" : "=r"(low) : "r"(shared_address(&tile)));
    low += pieces + (ROWS * 8 << 16);
  }
  // The swizzle of 128 bytes, with 1,024 bytes from eight rows to the next eight.
  DEVICE u64 descriptor() const { return 0x4000004000000000 | low; }
};

#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_32 SUMS_16 "," "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_48 SUMS_32 "," "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_64 SUMS_48 "," "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUMS_80 SUMS_64 "," "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define SUMS_96 SUMS_80 "," "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SUMS_112 \
  SUMS_96 "," "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define SUMS_128 \
  SUMS_112 "," "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define BIND_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_32(i) BIND_16(i), BIND_16(i + 16)
#define BIND_64(i) BIND_32(i), BIND_32(i + 32)
#define BIND_96(i) BIND_64(i), BIND_32(i + 64)
#define BIND_128(i) BIND_64(i), BIND_64(i + 64)
#define JOIN(a, b) a##b

// Keeps the compiler from moving uses of these registers across this point.
template <int N> DEVICE void pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int N> DEVICE void pin(u32 (&pairs)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(pairs[i])::"memory");
}

// Products run in the background from `begin_products` until a wait for their group.
template <class Sums> DEVICE void begin_products(Sums& sums) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for the group that writes `sums`, after which LATER groups have begun.
template <int LATER, class Sums> DEVICE void await_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(sums);
}
