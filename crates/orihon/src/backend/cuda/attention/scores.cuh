// What every attention kernel does alike: how a variant bends its scores, and how a softmax ends.
// Scores are kept as powers of two.

// A finite stand-in for the highest of no scores, so that differences stay numbers.
[[maybe_unused]] constexpr float NO_SCORE = -1e30f;
constexpr float LOWEST_ADDEND = -65000;
// Without these, a kernel folds the scale into its exponentials.
constexpr bool BENDS = SOFTCAP || ALIBI || MASKED;

// As in `ops/attention/dropout.rs`. The gain is part of `value_scale` too.
struct Dropout {
  u32 seeds[2], threshold;
  float gain;

  static DEVICE u32 scrambled(u32 word) {
    word *= 0x9e3779b1;
    return (word ^ word >> 16) * 0x85ebca6b;
  }
  static DEVICE u32 mixed(u32 word) { return scrambled(word) ^ scrambled(word) >> 15; }

  DEVICE bool keeps(int sequence, int head, int token, int key) const {
    const u32 of_query = mixed(mixed(mixed(seeds[0] + sequence) + head) + token);
    return !DROPS || scrambled(of_query ^ mixed(seeds[1] + key)) >= threshold;
  }
};

struct Scoring {
  Strided mask;  // by sequence, head and token
  u64 mask_step;
  Strided slopes, sinks;  // by nothing, sequence and head
  Strided log_sums;       // by batch, row and head; may be null
  float scale;            // turns a product into a score, or into twice the argument of the tanh
  float cap, value_scale;
  int before, after;  // how far a query sees from its position; at most 2^30
  Dropout dropout;

  // What a softmax still has to multiply by.
  DEVICE float remaining_scale() const { return BENDS ? 1 : scale; }

  // Takes the sum of a query's weights, and the score whose weight is one. Returns the factor for
  // its sums of values, and replaces `origin` by its log-sum-exp.
  DEVICE float conclude(int head, float& origin, float weight) const {
    float factor = value_scale;
    if (SINKS) {
      float sink = LOG2_E * *(const float*)sinks.at(0, 0, head), top = fmaxf(origin, sink);
      float shrink = fast_exp2(origin - top);
      factor *= shrink, weight = weight * shrink + fast_exp2(sink - top), origin = top;
    }
    origin = (origin + __log2f(weight)) * (1 / LOG2_E);
    return weight == 0 ? 0 : __fdividef(factor, weight);
  }

  DEVICE void report(int batch, int row, int head, float log_sum) const {
    if (log_sums.start) *(float*)log_sums.at(batch, row, head) = log_sum;
  }
};

// The merge of partial results, for four columns of one query.
struct Merged {
  float4 sum = {};
  float origin = NO_SCORE, weight = 0;

  // Adds `count` of them: `sums(i)` is one's four sums, and `totals(i)` its origin and its weight.
  // It reads BATCH at once, since each read may be slow.
  template <int BATCH, class Sums, class Totals>
  DEVICE void add(int count, Sums sums, Totals totals) {
    for (int first = 0; first < count; first += BATCH) {
      float4 parts[BATCH];
      float2 theirs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        parts[i] = first + i < count ? sums(first + i) : float4{};
        theirs[i] = first + i < count ? totals(first + i) : float2{NO_SCORE, 0};
      }
      float top = origin;
#pragma unroll
      for (float2 total : theirs) top = fmaxf(top, total.x);
      float share = fast_exp2(origin - top);
      sum = {sum.x * share, sum.y * share, sum.z * share, sum.w * share};
      weight *= share, origin = top;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        share = fast_exp2(theirs[i].x - top);
        sum = {sum.x + parts[i].x * share, sum.y + parts[i].y * share, sum.z + parts[i].z * share,
               sum.w + parts[i].w * share};
        weight += theirs[i].y * share;
      }
    }
  }
};

// Turns one query's products into scores. The token and each key exist in the sequence.
struct Bend {
  const Scoring& scoring;
  const int position;
  const float slope;
  const char* mask;

  DEVICE Bend(const Scoring& scoring, int sequence, int head, int token, int position)
      : scoring(scoring),
        position(position),
        slope(ALIBI ? -LOG2_E * *(const float*)scoring.slopes.at(0, sequence, head) : 0),
        mask(scoring.mask.at(sequence, head, token)) {}

  DEVICE float operator()(float product, int key) const { return shifted(capped(product), key); }

  DEVICE float capped(float product) const {
    const float score = product * scoring.scale;
    // The hardware's own tanh is too coarse for a cap of 50.
    return SOFTCAP ? scoring.cap - __fdividef(2 * scoring.cap, fast_exp2(score) + 1) : score;
  }

  DEVICE float shifted(float score, int key) const {
    if (ALIBI) score = fmaf(slope, fabsf(float(position - key)), score);
    if (MASKED) {
      float addend = read<MASK>(mask + u32(key) * scoring.mask_step, 0);
      score = addend < LOWEST_ADDEND ? -INFINITY : fmaf(addend, LOG2_E, score);
    }
    return score;
  }
};
