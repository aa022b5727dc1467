// What every running softmax needs. Scores are in powers of two.
#pragma once
#include "ptx/lanes.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float NOTHING = -1e30f;  // the peak of no scores

INLINE float minus_infinity() { return __uint_as_float(0xff800000u); }
