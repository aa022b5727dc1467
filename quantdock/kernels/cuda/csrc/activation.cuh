// What an MLP does between its products; kernels/activation.py is the reference.
// Needs ACTIVATION, GATED, LIMIT (zero for none), ALPHA and BETA. In an expert with a gate, the
// upper eight rows of each tile are the gate's, and the lower eight are those that they multiply.
#pragma once
#include "numbers.cuh"

enum { IDENTITY, SILU, GELU, GELU_TANH, RELU2, SILU_STEP, SITU };

INLINE float times_sigmoid(float value, float x) { return __fdividef(value, 1 + __expf(-x)); }

INLINE float capped(float x) { return LIMIT > 0 && x > float(LIMIT) ? float(LIMIT) : x; }

INLINE float activate(float x) {
  constexpr float alpha = ALPHA;
  if constexpr (ACTIVATION == SILU_STEP) return capped(times_sigmoid(x, x));
  if constexpr (ACTIVATION == SITU) return times_sigmoid(alpha * tanhf(x / alpha), x);
  x = capped(x);
  if constexpr (ACTIVATION == SILU) return times_sigmoid(x, alpha * x);
  if constexpr (ACTIVATION == GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
  if constexpr (ACTIVATION == GELU_TANH)
    return times_sigmoid(x, x * (1.59576912f + 0.07135482f * x * x));
  if constexpr (ACTIVATION == RELU2) return x < 0 ? 0 : x * x;
  return x;
}

INLINE float activate(float gate, float up) {
  constexpr float limit = LIMIT > 0 ? LIMIT : 1;
  up = ACTIVATION == SITU && LIMIT > 0 ? limit * tanhf(up / limit) : -capped(-capped(up));
  return activate(gate) * (BETA == 0 ? up : up + float(BETA));
}
