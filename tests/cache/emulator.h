// Stands in for csrc/ptx and for CUDA's own names, so that a kernel runs on the CPU. A block's
// threads are coroutines. Each runs until it must wait, so a missing barrier or wait shows.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <type_traits>
#include <utility>
#include <vector>

using std::max, std::min;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
#define INLINE inline
#define UNROLL
#define UNROLL_BY(count)
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
template <bool FIRST, typename A, typename B>
using Either = std::conditional_t<FIRST, A, B>;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

struct Barrier { int arrived = 0, round = 0; };
struct Copy { void* target; const void* source; };
struct Thread {
  void* place[5];
  int exchanges = 0;
  bool started = false, done = false;
  std::deque<std::vector<Copy>> copies{1};
};
static struct { u32 x, y; } threadIdx, blockIdx, gridDim;
static std::vector<Thread> threads;
static void* scheduler[5];
static Barrier block_barrier, warp_barriers[32];
static std::vector<uint4> shared;

// swapcontext would make a system call each time.
[[gnu::noinline]] static void jump(void** place) { __builtin_longjmp(place, 1); }
[[gnu::noinline]] static void yield() {
  if (!__builtin_setjmp(threads[threadIdx.x].place)) jump(scheduler);
}

inline void meet(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) yield();
}
inline void __syncthreads() { meet(block_barrier, threads.size()); }
inline void __syncwarp() { meet(warp_barriers[threadIdx.x / 32], 32); }

// Every lane's value.
template <typename T>
const T* exchange(T value) {
  static T values[32][2][32];
  T* all = values[threadIdx.x / 32][threads[threadIdx.x].exchanges++ % 2];
  all[threadIdx.x % 32] = value;
  __syncwarp();
  return all;
}

constexpr u32 ALL_LANES = ~0u;
template <typename T>
T __shfl_sync(u32, T value, int lane) { return exchange(value)[lane % 32]; }
template <typename T>
T __shfl_xor_sync(u32, T value, int bit) { return exchange(value)[threadIdx.x % 32 ^ bit]; }
template <typename T>
T __shfl_up_sync(u32, T value, u32 step) {
  return exchange(value)[threadIdx.x % 32 - (threadIdx.x % 32 >= step ? step : 0)];
}
inline u32 __ballot_sync(u32, bool vote) {
  const bool* votes = exchange(vote);
  u32 bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= u32(votes[lane]) << lane;
  return bits;
}
inline bool __any_sync(u32, bool vote) { return __ballot_sync(0, vote); }

inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline u32 __funnelshift_r(u32 low, u32 high, int shift) { return (u64(high) << 32 | low) >> shift; }
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; ++i)
    result |= u32((u64(high) << 32 | low) >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
inline u32 atomicInc(u32* count, u32 last) {
  const u32 old = *count;
  *count = old >= last ? 0 : old + 1;
  return old;
}
#define __log2f log2f
#define __fmaf_rn fmaf
#define power_of_two exp2f
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float reciprocal(float x) { return 1 / x; }

struct F16 {};
struct BF16 {};
template <typename T>
float widen(u16 bits) {
  if (std::is_same_v<T, BF16>) return __uint_as_float(u32(bits) << 16);
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                     : exponent     ? __uint_as_float(exponent + 112 << 23 | mantissa << 13)
                                    : mantissa * 0x1p-24f;
  return bits >> 15 ? -size : size;
}
template <typename T>
u32 narrow(float value) {
  const u32 bits = __float_as_uint(value), sign = bits >> 31 << 15;
  if (std::is_same_v<T, BF16>) return bits + 0x7fff + (bits >> 16 & 1) >> 16;
  if (!(fabsf(value) < 65520)) return sign | (value != value ? 0x7e00 : 0x7c00);
  const int exponent = max(int(bits >> 23 & 255) - 127, -14);
  return sign | (exponent + 14 << 10) + u32(rintf(ldexpf(fabsf(value), 10 - exponent)));
}
template <typename T>
u32 make_pair(float low, float high) { return narrow<T>(low) | narrow<T>(high) << 16; }
template <typename T>
uint4 make_pairs(const float (&v)[8]) {
  return {make_pair<T>(v[0], v[1]), make_pair<T>(v[2], v[3]), make_pair<T>(v[4], v[5]),
          make_pair<T>(v[6], v[7])};
}
template <typename T>
u32 power_pair(int exponent) { return narrow<T>(ldexpf(1, exponent)) * 0x10001u; }
template <typename T>
u32 multiply_pairs(u32 a, u32 b) {
  return make_pair<T>(widen<T>(a) * widen<T>(b), widen<T>(a >> 16) * widen<T>(b >> 16));
}

// The layouts are those of PTX's mma.m16n8k16 and movmatrix.
template <typename T>
void mma(float (&d)[4], const u32 (&a)[4], const u32* b) {
  struct Fragments { float a[2][4], b[4]; } own;
  for (int k = 0; k < 4; ++k) {
    for (int row = 0; row < 2; ++row) own.a[row][k] = widen<T>(a[row + k / 2 * 2] >> k % 2 * 16);
    own.b[k] = widen<T>(b[k / 2] >> k % 2 * 16);
  }
  const Fragments* all = exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k)
      d[i] += all[4 * g + k / 4].a[i / 2][k % 4] * all[4 * (2 * t + i % 2) + k / 4].b[k % 4];
}
inline u32 transpose_fragment(u32 pair) {
  const u32* all = exchange(pair);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  return __byte_perm(all[8 * t + g / 2], all[8 * t + 4 + g / 2], g % 2 ? 0x7632 : 0x5410);
}

// A copy spoils its target at once, and lands only when it is awaited.
inline void start_copy(const u8* target, const void* source, bool wanted) {
  if (!wanted) return;
  *(uint4*)target = {~0u, ~0u, ~0u, ~0u};
  threads[threadIdx.x].copies.back().push_back({(void*)target, source});
}
inline void commit_copies() { threads[threadIdx.x].copies.emplace_back(); }
template <int PENDING>
void await_copies() {
  for (auto& groups = threads[threadIdx.x].copies; groups.size() > PENDING + 1; groups.pop_front())
    for (Copy copy : groups.front()) *(uint4*)copy.target = *(const uint4*)copy.source;
}
inline u8* opaque_shared(u8* pointer) { return pointer; }
inline u8* dynamic_shared() { return (u8*)shared.data(); }
inline void prefetch(const void*) {}
inline void prefetch_to_l2(const void*) {}
inline u32 peek(const u32* address) { return *address; }
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}

[[gnu::noinline]] static void resume(void (*start)()) {
  constexpr int STACK = 1 << 16;
  static std::vector<char> stacks(512 * STACK);
  if (__builtin_setjmp(scheduler)) return;
  if (std::exchange(threads[threadIdx.x].started, true)) jump(threads[threadIdx.x].place);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = &stacks[threadIdx.x * STACK], context.uc_stack.ss_size = STACK;
  makecontext(&context, start, 0);
  setcontext(&context);
}

template <typename Arguments>
void run_grid(void (*kernel)(Arguments), const void* packed, u32 x, u32 y, int count, int bytes) {
  static void (*entry)(Arguments);
  static Arguments arguments;
  entry = kernel, gridDim = {x, y};
  memcpy(&arguments, packed, sizeof arguments);
  for (u32 block = 0; block < x * y; ++block) {
    blockIdx = {block % x, block / x};
    shared.assign(bytes / 16, {~0u, ~0u, ~0u, ~0u});
    threads.assign(count, {});
    for (int left = count; left;)
      for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x) {
        if (threads[threadIdx.x].done) continue;
        resume([] { entry(arguments), threads[threadIdx.x].done = true, yield(); });
        left -= threads[threadIdx.x].done;
      }
  }
}
