// RoPE, and the place of a row's keys and values in the cache.
//
// A block of the cache holds, for each layer and head, `block_tokens` keys and then as many values.
// Latents have only the keys.

struct Slot {
  int position;
  int block;    // negative for a row that only pads the step
  int is_long;  // whether its sequence takes the frequencies for long prompts
};

struct Rotation {
  const Slot* slots;
  const float* frequencies;
  char* layer;  // this layer's place in block 0
  u64 block_stride;
  float magnitude;
  int query_heads, kv_heads, head_size, block_tokens;

  DEVICE char* place(Slot slot, int kv_head, bool of_value, int row_bytes) const {
    const int row = (2 * kv_head + of_value) * block_tokens + (slot.position & block_tokens - 1);
    return layer + slot.block * block_stride + row * row_bytes;
  }
};

// The quick sine is exact only near zero, so whole turns go first, as 2 pi in two parts.
DEVICE void turn(float& x, float& y, int position, float frequency, float magnitude) {
  const float angle = __fmul_rn(position, frequency), turns = rintf(angle * 0.15915494f);
  float sine, cosine;
  __sincosf(fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle)), &sine, &cosine);
  const float turned = x * cosine - y * sine;
  y = magnitude * (y * cosine + x * sine);
  x = magnitude * turned;
}
