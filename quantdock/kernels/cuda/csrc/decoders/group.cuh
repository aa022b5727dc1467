// The scales and zero points of a lane's two rows. What a kernel does not use costs nothing.
#pragma once
#include "decoders/encoding.cuh"
#include "ptx/bits.cuh"

template <typename T, typename E>
struct Group {
  float scale[2];
  u32 scale_pair[2];
  u32 zero_pair[2];  // plus 2^MANTISSA, except at 8 bits

  INLINE void read(const u8* tile_groups, int index, u32 lane) {
    if constexpr (E::FP4) read_bytes(tile_groups, index, lane);
    else if constexpr (!E::UNGROUPED) read_floats(tile_groups, index, lane);
  }

  INLINE void apply_scales(u32 (&a)[4]) const {
    if constexpr (E::UNGROUPED) return;
    UNROLL for (int i = 0; i < 4; ++i) a[i] = multiply_pairs<T>(a[i], scale_pair[i % 2]);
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
      } else if constexpr (E::BITS == 8) {
        const float zero = ((const u16*)zeros)[lane / 4 * 2 + row];
        zero_pair[row] = make_pair<T>(zero, zero);
      } else if constexpr (E::DECODING == AFFINE) {
        const u32 both = ((const u16*)zeros)[lane / 4];
        zero_pair[row] = permute(both, power_pair<T>(T::MANTISSA), row ? 0x5151 : 0x5050);
      }
    }
  }
};
