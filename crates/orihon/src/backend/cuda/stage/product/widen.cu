// Turns quantised weights into dense rows. A warp takes half a chunk.

struct Arguments {
  const Chunk* weights;
  // For a lookup, which gives f32: the weight row that each row of the output is.
  const u32* tokens;
  char* output;
  float scale;  // of a lookup
  int adds;
  int height;  // of each of the matrices that are stacked
  int depth, chunks;
};

// blockIdx.x is the row of a lookup, and otherwise counts runs of eight rows.
KERNEL widen(Arguments a) {
  const int lane = threadIdx.x % 32, chunk = blockIdx.y * (THREADS / 32) + threadIdx.x / 32;
  if (chunk >= a.chunks) return;
  const u32 row = a.tokens ? a.tokens[blockIdx.x] : 8 * blockIdx.x + lane / 4;
  const u32 padded = row / a.height * ((a.height + 15) / 16 * 16) + row % a.height;
  const Share share(a.weights[u64(padded / 16) * a.chunks + chunk], padded / 8 % 2);
#pragma unroll
  for (int quarter = 0; quarter < 4; quarter++) {
    const uint4 eight = share.eight(quarter);
    const int column = chunk * CHUNK_COLUMNS + 32 * quarter + lane % 4 * 8;
    if (column >= a.depth || row % 8 != lane / 4) continue;
    if (!a.tokens) *(uint4*)((u16*)a.output + u64(row) * a.depth + column) = eight;
    else
      Eight::load<Bf16>((const u16*)&eight)
          .put((float*)a.output + u64(blockIdx.x) * a.depth + column, a.scale, a.adds);
  }
}
