// The scales, and zero points or offsets, of a lane's two rows. What a kernel does not use costs
// nothing.
#pragma once
#include "decoders/encoding.cuh"
#include "ptx/bits.cuh"

template <typename T, typename E>
struct Group {
  float scale[2];
  float offset[2];  // OFFSETS: what the middle code stands for
  u32 scale_pair[2], offset_pair[2];
  u32 zero_pair[2];  // plus 2^MANTISSA, except at 8 bits

  // With OWN, the lanes ask for different groups.
  template <bool OWN = false>
  INLINE void read(const u8* tile_groups, int index, u32 lane) {
    if constexpr (E::FP4) read_bytes(tile_groups, index, lane);
    else if constexpr (E::FACTOR_BITS > 0) read_factors<OWN>(tile_groups, index, lane);
    else if constexpr (!E::UNGROUPED) read_floats(tile_groups, index, lane);
    if constexpr (E::SYMMETRIC || E::DECODING == OFFSETS) {
      constexpr u32 MIDDLE = 1 << (E::BITS - 1);
      UNROLL for (int row = 0; row < 2; ++row) {
        zero_pair[row] =
            E::BITS == 8 ? power_pair<T>(7) : power_pair<T>(T::MANTISSA) | MIDDLE * 0x10001u;
        if constexpr (E::DECODING == OFFSETS) {
          offset[row] += MIDDLE * scale[row];
          offset_pair[row] = make_pair<T>(offset[row], offset[row]);
        }
      }
    }
  }

  // OFFSETS: the pairs of the group that one of the four lanes with these rows has read.
  INLINE Group from_lane(int index) const {
    const u32 scales = __shfl_sync(~0u, make_pair<T>(scale[0], scale[1]), index, 4);
    const u32 offsets = __shfl_sync(~0u, make_pair<T>(offset[0], offset[1]), index, 4);
    Group other = *this;
    UNROLL for (int row = 0; row < 2; ++row)
      other.scale_pair[row] = twice(scales, row), other.offset_pair[row] = twice(offsets, row);
    return other;
  }

  INLINE void apply_scales(u32 (&a)[4]) const {
    if constexpr (E::UNGROUPED) return;
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (E::DECODING != OFFSETS) a[i] = multiply_pairs<T>(a[i], scale_pair[i % 2]);
      else a[i] = fma_pairs<T>(a[i], scale_pair[i % 2], offset_pair[i % 2]);
    }
  }

  // Each pair of rows has its factors together: by group, then scale and offset, then row. Their
  // float16 multipliers follow those of all rows. Bytes are raised by 128.
  template <bool OWN>
  INLINE void read_factors(const u8* tile_groups, int index, u32 lane) {
    constexpr int FIELDS = E::FIELDS, BYTES = E::GROUPS * FIELDS * E::FACTOR_BITS / 4;
    using Load = Either<BYTES % 16 == 0, uint4, uint2>;
    alignas(16) u32 words[BYTES / 4], above[2];
    if constexpr (OWN) {
      static_assert(FIELDS * E::FACTOR_BITS == 16);
      words[0] = ((const u32*)(tile_groups + lane / 4 * BYTES))[index], index = 0;
    } else {
      UNROLL for (int i = 0; i < BYTES / sizeof(Load); ++i)
        ((Load*)words)[i] = ((const Load*)(tile_groups + lane / 4 * BYTES))[i];
    }
    if constexpr (FIELDS == 2) *(uint2*)above = ((const uint2*)(tile_groups + 8 * BYTES))[lane / 4];
    else above[0] = ((const u32*)(tile_groups + 8 * BYTES))[lane / 4];
    UNROLL for (int i = 0; i < 2 * FIELDS; ++i) {
      const int bit = (2 * FIELDS * index + i) * E::FACTOR_BITS;
      const u32 word = words[bit / 32];
      const u32 bytes = E::FACTOR_BITS == 8 ? word : word >> bit % 8 & 0x0f0f0f0f;
      // As 2^15 plus the byte. The product loses no bit.
      const float raised = __uint_as_float(permute(bytes, 0x47000000, 0x7404 | bit % 32 / 8 << 4));
      const float unit = widen<F16>(above[i / 2] >> i % 2 * 16);
      constexpr float ZERO = 32768 + 128 * (E::FACTOR_BITS == 8);
      (i < 2 ? scale : offset)[i % 2] = fmaf(raised, unit, -ZERO * unit);
    }
    UNROLL for (int row = 0; row < 2; ++row) scale_pair[row] = make_pair<T>(scale[row], scale[row]);
  }

  // These scales are as much too large as small_float's values are too small.
  INLINE void read_bytes(const u8* tile_groups, int index, u32 lane) {
    alignas(16) u32 words[4];
    if constexpr (E::GROUPS == 8) *(uint4*)words = ((const uint4*)tile_groups)[lane / 4];
    else *(uint2*)words = ((const uint2*)tile_groups)[lane / 4];
    u32 both = permute(words[index / 2], 0, index % 2 ? 0x4342 : 0x4140);
    if constexpr (E::DECODING == NVFP4) both = T::IS_BF16 ? both * 16 + 0x70007000u : both * 128;
    else both = T::IS_BF16 ? both * 128 : __vsubus2(both, 224 * 0x10001u) * 1024;
    UNROLL for (int row = 0; row < 2; ++row) {
      scale[row] = widen<T>(both >> 16 * row);
      scale_pair[row] = __byte_perm(both, 0, row ? 0x3232 : 0x1010);
    }
  }

  INLINE void read_floats(const u8* tile_groups, int index, u32 lane) {
    using Scale = typename E::Scale;
    const u8* scales = tile_groups + index * (E::SCALE_BYTES + E::ZERO_BYTES);
    const u8* zeros = scales + E::SCALE_BYTES;
    UNROLL for (int row = 0; row < 2; ++row) {
      if constexpr (Scale::BYTES == 4) {
        scale[row] = ((const float*)scales)[lane / 4 * 2 + row];
        scale_pair[row] = make_pair<T>(scale[row], scale[row]);
      } else {
        const u32 both = ((const u32*)scales)[lane / 4];
        scale[row] = widen<Scale>(both >> 16 * row);
        scale_pair[row] = Scale::IS_BF16 == T::IS_BF16 ? __byte_perm(both, 0, row ? 0x3232 : 0x1010)
                                                       : make_pair<T>(scale[row], scale[row]);
      }
      if constexpr (E::DECODING == FP8) {
        scale[row] *= 256;  // see fields.cuh; it also keeps clear of float16's subnormal numbers
        scale_pair[row] = make_pair<T>(scale[row], scale[row]);
      } else if constexpr (E::DECODING == OFFSETS) {
        if constexpr (Scale::BYTES == 4) offset[row] = ((const float*)zeros)[lane / 4 * 2 + row];
        else offset[row] = widen<Scale>(((const u32*)zeros)[lane / 4] >> 16 * row);
      } else if constexpr (E::ZERO_BYTES > 0 && E::BITS == 8) {
        const float zero = ((const u16*)zeros)[lane / 4 * 2 + row];
        zero_pair[row] = make_pair<T>(zero, zero);
      } else if constexpr (E::ZERO_BYTES > 0) {
        const u32 both = ((const u16*)zeros)[lane / 4];
        zero_pair[row] = permute(both, power_pair<T>(T::MANTISSA), row ? 0x5151 : 0x5050);
      }
    }
  }
};
