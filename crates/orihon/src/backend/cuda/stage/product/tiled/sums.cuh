// A thread's share of a tile's sums, and their way to the results.

struct Sums {
  const Arguments& a;
  const int lane = threadIdx.x % 32;
  Part part = {};
  float sums[SUMS] = {};

  // Of the pair from `own` on among a tile's weight rows: its column, and whether it is a partner.
  DEVICE int2 pair_at(int first_column, int own) const {
    const bool is_partner = has_partners(a.results.epilogue) && own >= TILE_COLUMNS / 2;
    return {first_column + own - is_partner * TILE_COLUMNS / 2, is_partner};
  }

  // Those of a tile's weight rows, spread over the warp so that they can be read long before use.
  struct Scales {
    float2 pairs[(TILE_COLUMNS + 63) / 64];

    // Those of the sums from 4 * `eighth` on.
    DEVICE float2 of(int eighth) const {
      const int lane = eighth % 8 * 4 + threadIdx.x % 4;
      const float2 pair = pairs[eighth / 8];
      return {__shfl_sync(ALL_LANES, pair.x, lane), __shfl_sync(ALL_LANES, pair.y, lane)};
    }
  };

  DEVICE Scales row_scales(int column) const {
    Scales scales;
#pragma unroll
    for (int i = 0; 64 * i < TILE_COLUMNS; i++) {
      const int2 at = pair_at(column, (64 * i + 2 * lane) % TILE_COLUMNS);
      scales.pairs[i] = *(const float2*)(a.weight_scales + a.results.weight_row(at.x, at.y, part));
    }
    return scales;
  }

  DEVICE void scale(const float (&of_row)[2], const Scales& of_columns) {
#pragma unroll
    for (int j = 0; j < SUMS; j += 4) {
      const float2 by = IN_FP8 && !PANEL_SCALES ? of_columns.of(j / 4) : float2{1, 1};
      for (int k = j; k < j + 4; k++)
        sums[k] = __fmul_rn(sums[k], of_row[k / 2 % 2] * (k % 2 ? by.y : by.x));
    }
  }

  DEVICE void add_bias(int column) {
#pragma unroll
    for (int j = 0; j < SUMS; j += 2) {
      const int2 at = pair_at(column, j / 4 * 8 + lane % 4 * 2);
      const float2 pair = a.results.biased({sums[j], sums[j + 1]}, at.x, at.y, part);
      sums[j] = pair.x, sums[j + 1] = pair.y;
    }
  }

  template <Epilogue KIND> DEVICE void finish(int row, int first_column) {
    constexpr int OWN = KIND == GATE ? SUMS / 2 : SUMS;
    constexpr bool IN_F32 = is_f32(KIND);
    auto value = [&](int j) {
      const int up = (j + OWN) % SUMS;
      return a.results.value<KIND>({sums[j], sums[j + 1]}, {sums[up], sums[up + 1]});
    };
    // In 16 bits neighbours trade a pair, so that four lanes fill a sector.
    const int column = first_column + (IN_F32 ? lane % 4 * 2 : lane % 2 * 8 + lane % 4 / 2 * 4);
    auto put = [&](int half, Results::Line<KIND> line) {
#pragma unroll
      for (int j = 0; j < OWN; j += 8) {
        const float2 left = value(j + 2 * half), right = value(j + 2 * half + 4);
        if constexpr (IN_F32) {
          line.put(2 * j, left), line.put(2 * j + 8, right);
        } else {
          const u32 lefts = FORMAT::pack(left.x, left.y), rights = FORMAT::pack(right.x, right.y);
          const u32 traded = __shfl_xor_sync(ALL_LANES, lane % 2 ? lefts : rights, 1);
          const uint2 four = {lane % 2 ? traded : lefts, lane % 2 ? rights : traded};
          if (2 * j < line.columns) *(uint2*)(line.start + 4 * j) = four;
        }
      }
    };
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const auto line = a.results.line<KIND>(row + 8 * half, column, part);
      // An atomic that may be left out takes a branch of its own.
      if (KIND == ADD && line.columns > TILE_COLUMNS - 8) put(half, {line.start, TILE_COLUMNS});
      else put(half, line);
    }
  }

  // The row and the column of the pair that starts with sum `j`, from those of the lane's first.
  static DEVICE int2 place(int row, int column, int j) {
    return {row + j / 2 % 2 * 8, column + j / 4 * 8};
  }

  // What a fused epilogue needs. A tile lies within one head, so each row has one destination.
  struct Ready {
    Fetched pairs[SUMS / 2];
    char* destinations[2];
  };

  DEVICE void prepare_fused(int row, int column, Ready& ready) const {
#pragma unroll
    for (int j = 0; j < SUMS; j += 2) {
      const int2 at = place(row, column, j);
      if (j < SUMS / 2 || a.results.epilogue == ADD_AND_WEIGH)
        ready.pairs[j / 2] = a.fusion.fetch(a.results, at.x, at.y);
    }
    for (int i = 0; i < 2; i++)
      ready.destinations[i] = a.fusion.destination(a.results, row + 8 * i, column);
  }

  // Returns false if the epilogue is a plain one.
  DEVICE bool finish_fused(int row, int column, const Ready& ready) {
    const Results& results = a.results;
    auto pair = [&](int j) { return float2{sums[j], sums[j + 1]}; };
    if (results.epilogue == ROTATE) {
#pragma unroll
      for (int j = 0; j < SUMS / 2; j += 2)
        Fusion::rotate(results, ready.destinations[j / 2 % 2], j / 4 * 8, pair(j),
                       pair(j + SUMS / 2), ready.pairs[j / 2]);
    } else if (results.epilogue == ADD_AND_WEIGH) {
      float squares[2] = {};
#pragma unroll
      for (int j = 0; j < SUMS; j += 2) {
        const int2 at = place(row, column, j);
        float& own = squares[j / 2 % 2];
        own += a.fusion.add_and_weigh(results, at.x, at.y, pair(j), ready.pairs[j / 2]);
        if (j % 16 >= 12) a.fusion.note_squares<4>(results, at.x, at.y / 32 * 32, own), own = 0;
      }
    }
    return results.epilogue >= ROTATE;
  }
};
