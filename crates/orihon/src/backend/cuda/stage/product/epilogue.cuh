// What becomes of a product's sums. Rows are those of the step, and columns come in pairs.

enum Epilogue : int {
  STORE,      // in FORMAT
  ACTIVATE,   // the same, after the CURVE
  GATE,       // the same, times a partner; the matrix is all gates, and then all their partners
  ADD,        // to f32
  STORE_F32,  // only here may the width be no multiple of eight, and the rows have padding
  // Only in a kernel that FUSES, and done by `fusion.cuh`:
  ROTATE,        // RoPE, into the queries or the cache; partners are half a head apart
  ADD_AND_WEIGH  // ADD, and the first half of the next product's norm
};

DEVICE constexpr bool has_partners(Epilogue kind) {
  return kind == GATE || (FUSES && kind == ROTATE);
}

DEVICE constexpr bool is_f32(Epilogue kind) { return kind == ADD || kind == STORE_F32; }

template <Epilogue KIND> struct Known {
  static constexpr Epilogue kind = KIND;
};

// Some rows of the inputs, and which of several stacked matrices they are multiplied by.
struct Part {
  int matrix, row, end_row;
};

// Equal runs of rows that each belong to one expert. They are complete before the kernel that
// precedes a product lets it start, so it reads them early, past the multiprocessor's cache.
struct Segments {
  const int2* table;  // their number, and then each one's expert and rows in use; or null
  int rows;
  int filled;  // the most that any has in use

  DEVICE int count() const { return __ldcg(table).x; }
  DEVICE Part at(int index) const {
    const int2 own = __ldcg(table + 1 + index);
    return {own.x, index * rows, index * rows + own.y};
  }
};

struct Results {
  char* output;
  const float* bias;  // may be null
  u64 stride;         // in bytes
  int rows, width;
  Epilogue epilogue;
  int span;  // from a weight row to its partner
  Curve curve;  // a kernel knows it as CURVE
  float limit;
  Segments segments;

  // Calls `finish` with the epilogue as a constant.
  template <class Finish> DEVICE void specialise(Finish finish) const {
    if (epilogue == STORE) finish(Known<STORE>());
    else if (epilogue == GATE) finish(Known<GATE>());
    else if (epilogue == ADD) finish(Known<ADD>());
    else if (epilogue == ACTIVATE) finish(Known<ACTIVATE>());
    else finish(Known<STORE_F32>());
  }

  // Of the weights for a column, or for its partner. Those beyond the last pair count as that.
  DEVICE int weight_row(int column, bool of_partner, Part part = {}) const {
    column = min(column, (width - 1) & ~1);
    const int spans = FUSES && epilogue == ROTATE ? column / span
                                                  : part.matrix * (epilogue == GATE ? 2 : 1);
    return column + (spans + of_partner) * span;
  }

  DEVICE float2 biased(float2 pair, int column, bool of_partner, Part part) const {
    const float2 by = *(const float2*)(bias + weight_row(column, of_partner, part));
    return {__fadd_rn(pair.x, by.x), __fadd_rn(pair.y, by.y)};
  }

  // `up` counts only in a gate.
  template <Epilogue KIND> DEVICE float2 value(float2 sums, float2 up) const {
    constexpr Curve OWN = Curve(CURVE);
    if (KIND == GATE) return {gated(OWN, sums.x, up.x, limit), gated(OWN, sums.y, up.y, limit)};
    if (KIND == ACTIVATE) return {activated(OWN, sums.x, limit), activated(OWN, sums.y, limit)};
    return sums;
  }

  // A row from some column on. Offsets from there are constants, so a store is one instruction.
  template <Epilogue KIND> struct Line {
    char* start;
    int columns;  // that lie within the results

    DEVICE void put(int offset, float2 value) const {
      if (offset >= columns) return;
      if (!is_f32(KIND)) write_pair<FORMAT>(start, offset, value.x, value.y);
      if (KIND == STORE_F32) write_pair<F32>(start, offset, value.x, value.y);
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

  template <Epilogue KIND> DEVICE Line<KIND> line(int row, int column, Part part) const {
    const int bytes = is_f32(KIND) ? 4 : 2;
    return {output + row * stride + bytes * column, row < part.end_row ? width - column : 0};
  }
};
