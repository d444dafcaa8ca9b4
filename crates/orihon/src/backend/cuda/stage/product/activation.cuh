// The activations, as `ops::Activation` defines them. `limit` counts only in CLAMPED.

enum Curve : int { SILU, GELU, TANH_GELU, CLAMPED };

// Unlike fminf, it keeps a NaN.
DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

DEVICE float activated(Curve curve, float x, float limit) {
  if (curve == GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
  if (curve == TANH_GELU) return x * sigmoid(1.5957691f * x * fmaf(0.044715f * x, x, 1));
  if (curve == CLAMPED) return at_most(x, limit) * sigmoid(1.702f * at_most(x, limit));
  return silu(x);
}

DEVICE float gated(Curve curve, float gate, float up, float limit) {
  if (curve == CLAMPED) up = 1 - at_most(-at_most(up, limit), limit);
  return activated(curve, gate, limit) * up;
}
