// Looks up rows of a table. A block has one.

struct Arguments {
  const int* inputs;  // a row, or -1 - e for the token that entry e of the last step sampled
  const u32* sampled;
  const u16* table;  // null if another kernel looks the rows up
  u32* rows;         // gets them; may be null
  float* output;
  float scale;
  int adds, width;
};

KERNEL embed(Arguments a) {
  const int input = a.inputs[blockIdx.x];
  const u32 row = input >= 0 ? input : a.sampled[-1 - input];
  if (a.rows && threadIdx.x == 0) a.rows[blockIdx.x] = row;
  for (int i = 8 * threadIdx.x; a.table && i < a.width; i += 8 * THREADS)
    Eight::load<FORMAT>(a.table + u64(row) * a.width + i)
        .put(a.output + u64(blockIdx.x) * a.width + i, a.scale, a.adds);
}
