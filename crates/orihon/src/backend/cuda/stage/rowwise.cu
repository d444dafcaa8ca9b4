// The kernels that stream through rows: the epilogues of cuBLASLt's products, and gates.
// blockIdx.x is the row, and a thread has eight of its `width` outputs. Those are dense.

struct Arguments {
  const char* other;  // a product, or gates
  const float* bias;
  char* output;
  int width;
  int other_width;
  Curve curve;
  float limit;
};

DEVICE int own_column() { return 8 * (blockIdx.y * THREADS + threadIdx.x); }

template <class Format> DEVICE Eight own_eight(const char* rows, int width, int offset = 0) {
  return Eight::read<Format>(rows, u64(blockIdx.x) * width + own_column() + offset);
}

// Replaces this thread's outputs by `change()`.
template <class Format, class Change> DEVICE void update(const Arguments& a, Change change) {
  let_next_start();
  await_earlier();
  if (own_column() < a.width)
    change().template write<Format>(a.output, u64(blockIdx.x) * a.width + own_column());
}

DEVICE Eight biased(const Arguments& a, Eight x, int offset = 0) {
  if (a.bias) x.add(Eight::load(a.bias + own_column() + offset));
  return x;
}

KERNEL add_bias(Arguments a) {
  update<FORMAT>(a, [&] { return biased(a, own_eight<FORMAT>(a.output, a.width)); });
}

KERNEL add_bias_in_f32(Arguments a) {
  update<F32>(a, [&] { return biased(a, own_eight<F32>(a.output, a.width)); });
}

// A gate's product has all gates in a row, and then all their partners.
KERNEL activate(Arguments a) {
  update<FORMAT>(a, [&] {
    Eight x = biased(a, own_eight<FORMAT>(a.other, a.other_width));
    if (a.other_width == a.width) {
      for (float& value : x.at) value = activated(a.curve, value, a.limit);
      return x;
    }
    const Eight up = biased(a, own_eight<FORMAT>(a.other, a.other_width, a.width), a.width);
    for (int j = 0; j < 8; j++) x.at[j] = gated(a.curve, x.at[j], up.at[j], a.limit);
    return x;
  });
}

// By gates in f32.
KERNEL multiply_by(Arguments a) {
  update<FORMAT>(a, [&] {
    Eight x = own_eight<FORMAT>(a.output, a.width);
    const Eight gates = own_eight<F32>(a.other, a.other_width);
    for (int j = 0; j < 8; j++) x.at[j] *= gates.at[j];
    return x;
  });
}

KERNEL multiply_by_sigmoid(Arguments a) {
  update<FORMAT>(a, [&] {
    Eight x = own_eight<FORMAT>(a.output, a.width);
    const Eight gates = own_eight<FORMAT>(a.other, a.other_width);
    for (int j = 0; j < 8; j++) x.at[j] *= sigmoid(gates.at[j]);
    return x;
  });
}
