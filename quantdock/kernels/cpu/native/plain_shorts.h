/* Those of vector.h's operations on 16-bit numbers that only x86 has instructions for. */
#pragma once

#include "vector.h"

INLINE shorts byte_products(shorts bytes, shorts factors) {
    shorts even = (shorts)((signed_shorts)(factors << 8) >> 8);
    shorts odd = (shorts)((signed_shorts)factors >> 8);
    return (bytes & 0xff) * even + (bytes >> 8) * odd;
}

INLINE shorts shift_pairs(shorts high, int left, shorts low, int right) {
    return high << 1 << (left - 1) | low >> right;
}

INLINE shorts join_bytes(shorts upper, shorts lower) { return (upper & 0xff00) | (lower & 0xff); }

INLINE shorts with_signs(shorts bytes, shorts signs) {
    typedef int8_t signed_bytes __attribute__((vector_size(sizeof(shorts))));
    signed_bytes negative = (signed_bytes)((signed_bytes)signs < 0);
    return (shorts)(((signed_bytes)bytes ^ negative) - negative);
}
