// Short words for every source. NVRTC has none of CUDA's or C++'s headers.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)

constexpr int CAPABILITY = __CUDA_ARCH__ / 10, HOPPER = 90;

template <bool FIRST, typename A, typename B>
struct Choice { using Type = A; };
template <typename A, typename B>
struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, typename A, typename B>
using Either = typename Choice<FIRST, A, B>::Type;
