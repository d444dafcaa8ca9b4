// Picks a token from each row of logits, as `ops::Draw` defines it. A block has one row, and a
// thread every THREADS-th token. Weights are whole numbers, so no order of summation matters.

struct Adjustment {
  u32 token;
  float bias;
  u32 generated, seen;
};

enum Kind : int { PADDING, GIVEN, DRAW };

struct Pick {
  Kind kind;
  u32 given, uniform;
  int logprobs;     // how many alternatives, or -1 for no logprobs at all
  int entry;        // whose last pick this is, or -1
  int sampled_row;  // the row whose token counts as generated once more, or -1
  int adjustments, adjustment_count;
  int mask;  // its place among the masks, or -1
  u32 top_k;
  float temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

struct Picked {
  u32 finite, token;
  float logprob;
  u32 top_tokens[MAX_TOP];
  float top_logprobs[MAX_TOP];
};

struct Arguments {
  const Pick* picks;
  const u32* lists;
  const u32* masks;  // a bit for each token, in whole words
  const u32* tokens;
  float* logits;
  float* changed;  // a row for each pick, as long as one of logits
  u32* undecided;  // the same
  Picked* results;
  u32* sampled;
  int stride, width, vocabulary;
  float softcap;  // or zero
};

constexpr u32 FULL_WEIGHT = 1u << 31;
// A thread keeps this many loads in flight.
constexpr int BATCH = 8;

// Taking a token's weight again costs less than reading it back.
struct Weights {
  const float* logits;
  float highest, scale;

  DEVICE u32 of(float logit, u32 lightest = 0) const {
    const u32 weight = fast_exp2((logit - highest) * scale) * float(FULL_WEIGHT);
    return weight >= lightest ? weight : 0;
  }
};

// Calls visit(token, value) for `count` values that are THREADS apart, starting at this thread's.
template <class T, class Visit> DEVICE void for_own(const T* values, int count, Visit visit) {
  for (int first = 0; first < count; first += BATCH) {
    T batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i < count) batch[i] = values[(first + i) * THREADS + threadIdx.x];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i < count) visit((first + i) * THREADS + threadIdx.x, batch[i]);
  }
}

DEVICE int own_count(int length) { return (length + THREADS - 1 - int(threadIdx.x)) / THREADS; }

// Orders tokens by logit, and the lower id higher among equals.
DEVICE u64 rank_of(int token, float logit) {
  u32 bits = __float_as_uint(logit + 0.0f);
  return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~u32(token);
}
DEVICE u32 token_of(u64 rank) { return ~u32(rank); }

DEVICE u64 own_best_below(const float* logits, int length, u64 limit) {
  u64 best = 0;
  for_own(logits, own_count(length), [&](int token, float logit) {
    u64 rank = rank_of(token, logit);
    if (rank < limit && rank > best) best = rank;
  });
  return best;
}

// The highest weight, from `floor` up, at which the measure of all weights that reach it is at
// least `needed`. Each round of the bisection rereads only the weights that are still undecided.
template <class Measure>
DEVICE u32 threshold(Weights weights, u32* undecided, int length, u32 floor, u64 needed,
                     Measure measure) {
  u32 low = floor, high = FULL_WEIGHT + 1;
  u64 above = 0;
  for (int count = own_count(length), round = 0; high - low > 1; round++) {
    // Weights spread over many orders of magnitude, so the first cuts are geometric.
    u32 middle = high / 8 > low ? u32(sqrtf(float(low) * float(high))) : low + (high - low) / 2;
    u64 reached = 0;
    int kept = 0;
    auto sort = [&](int, u32 weight) {
      if (weight < low || weight >= high) return;
      undecided[kept++ * THREADS + threadIdx.x] = weight;
      if (weight >= middle) reached += measure(weight);
    };
    if (round > 0) for_own(undecided, count, sort);
    else for_own(weights.logits, count, [&](int, float logit) { sort(0, weights.of(logit)); });
    count = kept;
    reached = above + across_block(reached, Sum());
    if (reached >= needed) low = middle;
    else high = middle, above = reached;
  }
  return low;
}

DEVICE u64 sum_from(Weights weights, int length, u32 lightest) {
  u64 sum = 0;
  for_own(weights.logits, own_count(length),
          [&](int, float logit) { sum += weights.of(logit, lightest); });
  return across_block(sum, Sum());
}

// The token at which the running weight passes its share `uniform` of the total. Each round gives
// every warp a part of the range, and goes on in the part that holds the target.
DEVICE u32 locate(Weights weights, int length, u32 lightest, u32 uniform) {
  __shared__ u64 of_part[THREADS / 32];
  int start = 0, end = length;
  for (u64 target = ~0ull; end - start > 1;) {
    int size = (end - start + THREADS / 32 - 1) / (THREADS / 32);
    int first = start + threadIdx.x / 32 * size;
    u64 sum = 0;
#pragma unroll BATCH
    for (int token = first + threadIdx.x % 32; token < min(first + size, end); token += 32)
      sum += weights.of(weights.logits[token], lightest);
    sum = across_lanes(sum, Sum());
    __syncthreads();
    of_part[threadIdx.x / 32] = sum;
    __syncthreads();
    if (target == ~0ull)
      target = __umul64hi(across_lanes(of_part[threadIdx.x % 32], Sum()), u64(uniform) << 32);
    for (int part = 0; part < THREADS / 32 - 1 && of_part[part] <= target; part++)
      target -= of_part[part], start += size;
    end = min(start + size, end);
  }
  return start;
}

DEVICE float adjusted(float logit, const Pick& pick, Adjustment by) {
  logit += by.bias;
  if (by.seen || by.generated > 0)
    logit = logit > 0 ? logit / pick.repetition_penalty : logit * pick.repetition_penalty;
  if (by.generated > 0) logit -= pick.presence_penalty + pick.frequency_penalty * by.generated;
  return logit;
}

// `best` is the rank of the likeliest token before any adjustment.
DEVICE u32 draw(const Arguments& a, const Pick& pick, const float* logits, u64 best) {
  u32* undecided = a.undecided + u64(blockIdx.x) * a.stride;
  const int length = a.vocabulary;
  if (pick.adjustment_count > 0 || pick.sampled_row >= 0 || pick.mask >= 0) {
    const u32* mask = a.masks + max(pick.mask, 0) * ((length + 31) / 32);
    auto masked = [&](u32 token, float logit) {
      return pick.mask < 0 || mask[token / 32] >> token % 32 & 1 ? logit : -INFINITY;
    };
    float* changed = a.changed + u64(blockIdx.x) * a.stride;
    u32 sampled = pick.sampled_row >= 0 ? a.tokens[pick.sampled_row] : ~0u;
    for_own(logits, own_count(length), [&](int token, float logit) {
      if (token == sampled) logit = adjusted(logit, pick, {sampled, 0, 1, 1});
      changed[token] = masked(token, logit);
    });
    __syncthreads();
    for (int i = threadIdx.x; i < pick.adjustment_count; i += THREADS) {
      Adjustment by = ((const Adjustment*)(a.lists + pick.adjustments))[i];
      by.generated += by.token == sampled;
      changed[by.token] = masked(by.token, adjusted(logits[by.token], pick, by));
    }
    __syncthreads();
    logits = changed;
    best = across_block(own_best_below(logits, length, ~0ull), Max());
  }
  if (pick.temperature == 0) return token_of(best);

  const Weights weights{logits, logits[token_of(best)], fminf(LOG2_E / pick.temperature, 3e38f)};
  u32 lightest = 1;
  if (pick.top_k > 0 && pick.top_k < length)
    lightest = threshold(weights, undecided, length, lightest, pick.top_k, [](u32) { return 1; });
  if (pick.top_p < 1) {
    u64 needed = ceil(double(sum_from(weights, length, lightest)) * pick.top_p);
    lightest = threshold(weights, undecided, length, lightest, needed,
                         [](u32 weight) { return weight; });
  }
  return locate(weights, length, max(lightest, u32(pick.min_p * float(FULL_WEIGHT))), pick.uniform);
}

KERNEL sample(Arguments a) {
  const Pick pick = a.picks[blockIdx.x];
  if (pick.kind == PADDING) return;
  float* logits = a.logits + u64(blockIdx.x) * a.stride;
  Picked& result = a.results[blockIdx.x];
  for_own(logits, a.softcap > 0 ? own_count(a.width) : 0, [&](int token, float logit) {
    if (fabsf(logit) < INFINITY) logits[token] = a.softcap * tanhf(logit / a.softcap);
  });

  bool finite = true;
  float highest = -INFINITY;
  u64 own_best = 0;
  for_own(logits, own_count(a.width), [&](int token, float logit) {
    finite &= fabsf(logit) < INFINITY;
    highest = fmaxf(highest, logit);
    if (token < a.vocabulary) own_best = max(own_best, rank_of(token, logit));
  });
  finite = __syncthreads_and(finite);
  u32 token = !finite ? 0 : pick.kind == GIVEN ? pick.given
              : draw(a, pick, logits, across_block(own_best, Max()));
  if (threadIdx.x == 0) {
    result.finite = finite, result.token = token;
    if (pick.entry >= 0) a.sampled[pick.entry] = token;
  }
  if (!finite || pick.logprobs < 0) return;

  highest = across_block(highest, Max());
  float sum = 0;
  for_own(logits, own_count(a.width),
          [&](int, float logit) { sum += fast_exp2((logit - highest) * LOG2_E); });
  float log_sum = logf(across_block(sum, Sum()));
  if (threadIdx.x == 0) result.logprob = logits[token] - highest - log_sum;
  for (int place = 0; place < min(pick.logprobs, a.vocabulary); place++) {
    if (across_block(own_best, Max()) != own_best) continue;
    result.top_tokens[place] = token_of(own_best);
    result.top_logprobs[place] = logits[token_of(own_best)] - highest - log_sum;
    own_best = own_best_below(logits, a.vocabulary, own_best);
  }
}
