// The kernels that stream through rows: the embedding, and the epilogues of cuBLASLt's products.
// Rows are dense, and their widths are multiples of eight. The residual stream is f32, and all else
// is in FORMAT.

// A block for each row.
struct EmbedArguments {
  const int* inputs;  // a token, or -1 - e for the token that entry e of the last step sampled
  const u32* sampled;
  const u16* table;  // null if another kernel looks the tokens up
  u32* tokens;
  float* hidden;
  int width;
};

KERNEL embed(EmbedArguments a) {
  int input = a.inputs[blockIdx.x];
  u32 token = input >= 0 ? input : a.sampled[-1 - input];
  if (threadIdx.x == 0) a.tokens[blockIdx.x] = token;
  for (int i = 8 * threadIdx.x; a.table && i < a.width; i += 8 * THREADS)
    Eight::load<FORMAT>(a.table + u64(token) * a.width + i)
        .store(a.hidden + u64(blockIdx.x) * a.width + i);
}

// For the epilogues, blockIdx.x is the row and a thread has eight of its `width` outputs.
struct EpilogueArguments {
  const u16* product;
  const float* bias;
  void* output;
  int width;
};

DEVICE int own_column() { return 8 * (blockIdx.y * THREADS + threadIdx.x); }

KERNEL add_bias(EpilogueArguments a) {
  int column = own_column();
  if (column >= a.width) return;
  u16* at = (u16*)a.output + u64(blockIdx.x) * a.width + column;
  Eight x = Eight::load<FORMAT>(at);
  x.add(Eight::load(a.bias + column));
  x.store<FORMAT>(at);
}

KERNEL add_bias_to_hidden(EpilogueArguments a) {
  int column = own_column();
  if (column >= a.width) return;
  float* at = (float*)a.output + u64(blockIdx.x) * a.width + column;
  Eight x = Eight::load(at);
  x.add(Eight::load(a.bias + column));
  x.store(at);
}

// A row of the product is all gates, then all their partners. The bias may be null.
KERNEL silu_gate(EpilogueArguments a) {
  int column = own_column();
  if (column >= a.width) return;
  const u16* at = a.product + u64(blockIdx.x) * 2 * a.width + column;
  Eight gate = Eight::load<FORMAT>(at), up = Eight::load<FORMAT>(at + a.width);
  if (a.bias) {
    gate.add(Eight::load(a.bias + column));
    up.add(Eight::load(a.bias + a.width + column));
  }
  for (int j = 0; j < 8; j++) up.at[j] *= silu(gate.at[j]);
  up.store<FORMAT>((u16*)a.output + u64(blockIdx.x) * a.width + column);
}
