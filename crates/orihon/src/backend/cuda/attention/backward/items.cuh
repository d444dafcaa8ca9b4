// What all kernels of the backward pass share. `backend/backward.rs` says how it is divided.
// Every tensor of rows is in the format CACHE.

struct Item {
  int sequence, batch;
  int row, source;  // of the sequence's first token, and of its first key
  int position;     // of that token among the keys; it may be negative
  int tokens, keys;
  int first_key, end_key;  // a key outside them may hold NaN
  int noted;               // where the sequence's notes start
  int head, first;         // of the side that it keeps
  int start, end;          // the tokens or keys of the other side
};

struct Task {
  Strided queries, keys, values, output;
  Strided query_gradient, key_gradient, value_gradient, output_gradient;
  Strided sink_gradient;
  Scoring scoring;
  const Item* items;
  // The notes, by head and token: the score whose weight is one, and the dot product of the output
  // and its gradient. Where there is no token, or it has no score, they are infinity and zero.
  float *origins, *shares;
  float* query_sums;  // for `hopper.cu`
  int noted, sharing;
  float scale;

  DEVICE u64 note(const Item& item, int head, int token) const {
    return u64(head) * noted + item.noted + token;
  }

  // Whether each of these tokens exists, and reaches each of these keys.
  DEVICE bool is_clear(const Item& item, int token, int tokens, int key, int keys) const {
    const int lag = item.position + token - key;
    return token + tokens <= item.tokens && key + keys <= item.keys &&
           lag + tokens - 1 <= scoring.before && keys - 1 - lag <= scoring.after;
  }
  DEVICE bool reaches(const Item& item, int token, int key) const {
    const int lag = item.position + token - key;
    return token < item.tokens && key < item.keys && lag <= scoring.before && -lag <= scoring.after;
  }

  // Takes the product of a query and a key, and that of the output's gradient and the value. Leaves
  // the weight without dropout's gain, and the first product's gradient without the scale.
  DEVICE void differentiate(const Item& item, int3 at, float2 notes, float& product,
                            float& change) const {
    const int head = at.x, token = min(at.y, item.tokens - 1), key = min(at.z, item.keys - 1);
    const Bend bend(scoring, item.sequence, head, token, item.position + token);
    const float capped = bend.capped(product), tanh = SOFTCAP ? __fdividef(capped, scoring.cap) : 0;
    const float weight = fast_exp2(bend.shifted(capped, key) - notes.x);
    const bool kept = scoring.dropout.keeps(item.sequence, head, at.y, at.z);
    if (DROPS) change = kept ? change * scoring.dropout.gain : 0;
    change = weight * (change - notes.y) * (1 - tanh * tanh);
    product = kept ? weight : 0;
  }
};
