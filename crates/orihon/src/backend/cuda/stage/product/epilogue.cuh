// What becomes of a product's sums. Rows are those of the step, and columns come in pairs.

enum Epilogue : int {
  STORE,  // in FORMAT
  GATE,   // the same for silu(gate) * up; the matrix is all gates, and then all their partners
  ADD,    // to f32
  LOGITS, // in f32; only here may the width be no multiple of eight, and the rows have padding
  // Only in a kernel that FUSES, and done by `fusion.cuh`:
  ROTATE,        // RoPE, into the queries or the cache; partners are half a head apart
  ADD_AND_WEIGH  // ADD, and the first half of the next product's norm
};

DEVICE constexpr bool has_partners(Epilogue kind) {
  return kind == GATE || (FUSES && kind == ROTATE);
}

template <Epilogue KIND> struct Known {
  static constexpr Epilogue kind = KIND;
};

struct Results {
  char* output;
  const float* bias;  // may be null
  u64 stride;         // in bytes
  int rows, width;
  Epilogue epilogue;
  int span;  // from a weight row to its partner

  // Calls `finish` with the epilogue as a constant.
  template <class Finish> DEVICE void specialise(Finish finish) const {
    if (epilogue == STORE) finish(Known<STORE>());
    else if (epilogue == GATE) finish(Known<GATE>());
    else if (epilogue == ADD) finish(Known<ADD>());
    else finish(Known<LOGITS>());
  }

  // Of the weights for a column, or for its partner. Those beyond the last pair count as that.
  DEVICE int weight_row(int column, bool of_partner) const {
    column = min(column, (width - 1) & ~1);
    return column + (FUSES && epilogue == ROTATE ? column / span * span : 0) + of_partner * span;
  }

  DEVICE float2 biased(float2 pair, int column, bool of_partner) const {
    const float2 by = *(const float2*)(bias + weight_row(column, of_partner));
    return {__fadd_rn(pair.x, by.x), __fadd_rn(pair.y, by.y)};
  }

  // `up` counts only in a gate.
  template <Epilogue KIND> static DEVICE float2 value(float2 sums, float2 up) {
    return KIND == GATE ? float2{silu(sums.x) * up.x, silu(sums.y) * up.y} : sums;
  }

  // A row from some column on. Offsets from there are constants, so a store is one instruction.
  template <Epilogue KIND> struct Line {
    char* start;
    int columns;  // that lie within the results

    DEVICE void put(int offset, float2 value) const {
      if (offset >= columns) return;
      if (KIND == STORE || KIND == GATE) write_pair<FORMAT>(start, offset, value.x, value.y);
      if (KIND == LOGITS) write_pair<F32>(start, offset, value.x, value.y);
      // Nobody else adds there, but an atomic spares the wait for the old value.
      if (KIND == ADD) {
        float* at = (float*)start + offset;
#if __CUDA_ARCH__ >= 900
        asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(value.x), "f"(value.y));
#else
        atomicAdd(at, value.x), atomicAdd(at + 1, value.y);
#endif
      }
    }
  };

  template <Epilogue KIND> DEVICE Line<KIND> line(int row, int column) const {
    const int bytes = KIND == ADD || KIND == LOGITS ? 4 : 2;
    return {output + row * stride + bytes * column, row < rows ? width - column : 0};
  }
};
