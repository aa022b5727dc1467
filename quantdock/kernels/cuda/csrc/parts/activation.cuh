// What an MLP does between its products; kernels/activation.py is the reference.
#pragma once
#include "ptx/language.cuh"

enum { IDENTITY, SILU, GELU, GELU_TANH, RELU2, SILU_STEP, SITU };

INLINE float times_sigmoid(float value, float x) { return __fdividef(value, 1 + __expf(-x)); }

template <int KIND, u32 LIMIT, u32 ALPHA, u32 BETA>  // the bits of floats
struct Activation {
  static constexpr bool LIMITED = LIMIT != 0x7f800000;  // infinity

  static INLINE float capped(float x) {
    const float limit = __uint_as_float(LIMIT);
    return LIMITED && x > limit ? limit : x;
  }

  static INLINE float apply(float x) {
    const float alpha = __uint_as_float(ALPHA);
    if constexpr (KIND == SILU_STEP) return capped(times_sigmoid(x, x));
    if constexpr (KIND == SITU) return times_sigmoid(alpha * tanhf(x / alpha), x);
    x = capped(x);
    if constexpr (KIND == SILU) return times_sigmoid(x, alpha * x);
    if constexpr (KIND == GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
    if constexpr (KIND == GELU_TANH)
      return times_sigmoid(x, x * (1.59576912f + 0.07135482f * x * x));
    if constexpr (KIND == RELU2) return x < 0 ? 0 : x * x;
    return x;
  }

  static INLINE float apply(float gate, float up) {
    const float limit = __uint_as_float(LIMIT);
    up = KIND == SITU && LIMITED ? limit * tanhf(up / limit) : -capped(-capped(up));
    return apply(gate) * (BETA == 0 ? up : up + __uint_as_float(BETA));
  }
};

// What a product does to its sums. In an expert with a gate, the upper eight rows of each tile are
// the gate's, and the lower eight are those that they multiply.
template <typename Function, bool gated, bool routed>
struct Epilogue : Function {
  static constexpr bool GATED = gated, ROUTED = routed;
};
