// Copies the bits of blocks between caches of one layout. blockIdx.x is a pair of blocks and a
// share of it, and blockIdx.y a pair of caches. All lists travel in the arguments, so a call needs
// no memory.

struct Arguments {
  char* caches[MAX_CACHES][2];  // from and to, like the blocks and strides
  u32 blocks[MAX_BLOCKS][2];
  u64 strides[2][3];
  u32 slots, heads, row_bytes;
  u32 shares;
  int aligned;  // whether rows are whole pieces of 16 bytes, and start on such
};

template <class Piece> DEVICE void copy(const Arguments& a) {
  const u32 pair = blockIdx.x / a.shares, pieces = a.row_bytes / sizeof(Piece);
  const u64 count = u64(a.slots) * a.heads * pieces, step = a.shares * THREADS;
  for (u64 i = blockIdx.x % a.shares * THREADS + threadIdx.x; i < count; i += step) {
    const u64 row = i / pieces, slot = row / a.heads, head = row % a.heads;
    auto piece = [&](int side) {
      const u64* strides = a.strides[side];
      char* block = a.caches[blockIdx.y][side] + a.blocks[pair][side] * strides[0];
      return (Piece*)(block + slot * strides[1] + head * strides[2]) + i % pieces;
    };
    *piece(1) = *piece(0);
  }
}

KERNEL copy_blocks(const __grid_constant__ Arguments a) {
  if (a.aligned) copy<uint4>(a);
  else copy<u8>(a);
}
