// What becomes of a product's sums. Rows are those of the step, and columns come in pairs.

enum Epilogue : int {
  STORE,  // in FORMAT
  GATE,   // the same for silu(gate) * up; the matrix is all gates, and then all their partners
  ADD,    // to f32
  LOGITS  // in f32; only here may the width be no multiple of eight, and the rows have padding
};

template <Epilogue KIND> struct Known {
  static constexpr Epilogue kind = KIND;
};

struct Results {
  char* output;
  const float* bias;  // may be null
  u64 stride;         // in bytes
  int rows, width;
  Epilogue epilogue;

  // Calls `finish` with the epilogue as a constant.
  template <class Finish> DEVICE void specialise(Finish finish) const {
    if (epilogue == STORE) finish(Known<STORE>());
    else if (epilogue == GATE) finish(Known<GATE>());
    else if (epilogue == ADD) finish(Known<ADD>());
    else finish(Known<LOGITS>());
  }

  // `up` counts only in a gate.
  template <Epilogue KIND> DEVICE float2 value(int column, float2 sums, float2 up) const {
    auto biased = [&](float2 pair, int at) {
      const float2 by = *(const float2*)(bias + at);
      return float2{__fadd_rn(pair.x, by.x), __fadd_rn(pair.y, by.y)};
    };
    if (bias && column < width) {
      sums = biased(sums, column);
      if (KIND == GATE) up = biased(up, width + column);
    }
    auto silu = [](float x) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * x)); };
    return KIND == GATE ? float2{silu(sums.x) * up.x, silu(sums.y) * up.y} : sums;
  }

  template <Epilogue KIND> DEVICE void put(int row, int column, float2 value) const {
    if (row >= rows || column >= width) return;
    char* line = output + row * stride;
    if (KIND == STORE || KIND == GATE) write_pair<FORMAT>(line, column, value.x, value.y);
    if (KIND == LOGITS) write_pair<F32>(line, column, value.x, value.y);
    // Nobody else adds there, but an atomic spares the wait for the old value.
    if (KIND == ADD) {
#if __CUDA_ARCH__ >= 900
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"((float*)line + column),
                   "f"(value.x), "f"(value.y));
#else
      atomicAdd((float*)line + column, value.x), atomicAdd((float*)line + column + 1, value.y);
#endif
    }
  }
};
