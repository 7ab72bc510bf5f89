// One vector of floats, as wide as the instruction set that this file is compiled for.
// Arithmetic, comparisons and `?:` come from the compiler's vector extensions; a scalar operand is
// broadcast. Only what they cannot express uses intrinsics.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "../api.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define INLINE __attribute__((always_inline))

// The namespace keeps each instruction set's inline functions apart.
namespace fastrec {
inline namespace FASTREC_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr Isa kIsa = Isa::FASTREC_ISA;
constexpr float kInf = std::numeric_limits<float>::infinity();
// A finite first maximum for a softmax, so that a masked score less the maximum is never inf - inf.
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr double kLog2e = 1.4426950408889634;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IVec = int32_t __attribute__((vector_size(4 * kLanes)));
using UVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t whole_vectors(int64_t n) { return ceil_div(n, kLanes) * kLanes; }

template <int... I>
constexpr IVec iota(std::integer_sequence<int, I...>) {
  return IVec{I...};
}
constexpr IVec kLane = iota(Lanes{});

// x - 0 is folded away. 0 + x is not, because it would turn -0 into +0.
inline Vec splat(float x) { return x - Vec{}; }
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <class V = Vec, class T>
inline V load(const T* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <class V, class T>
inline void store(T* p, V v) {
  std::memcpy(p, &v, sizeof v);
}

// The first n lanes, for 0 < n <= kLanes. The others read as zero and touch no memory.
inline Vec load(const float* p, int n) {
  if (n == kLanes) return load(p);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << n) - 1, p);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(p, __m256i(kLane < n));
#else
  return Vec{p[0], n > 1 ? p[1] : 0, n > 2 ? p[2] : 0, 0};
#endif
}

inline void store(float* p, Vec v, int n) {
  if (n == kLanes) return store(p, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, (1u << n) - 1, v);
#elif defined(__AVX2__)
  // A masked store takes some processors ten times as long as these three.
  __m128 rest = _mm256_castps256_ps128(v);
  if (n & 4) _mm_storeu_ps(p, rest), p += 4, rest = _mm256_extractf128_ps(v, 1);
  if (n & 2) _mm_storeu_si64(p, __m128i(rest)), p += 2, rest = _mm_movehl_ps(rest, rest);
  if (n & 1) _mm_store_ss(p, rest);
#else
  for (int i = 0; i < n; ++i) p[i] = v[i];
#endif
}

// Asks for the cache line `ahead` floats after p. That may lie past the array, so the sum is an integer's.
// GCC drops the calls of a function that does nothing else, unless it is inlined first.
[[gnu::always_inline]] inline void prefetch(const float* p, int64_t ahead = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + ahead * sizeof(float)));
}

// Calls body(start, lanes) for each vector of a row. Once inlined, only the last call is masked.
template <class Body>
[[gnu::always_inline]] inline void each_vector(int64_t width, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, int(width - i));
}

// One bit for each lane in which a > b.
inline uint32_t lanes_above(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(a > b));
#else
  const IVec bits = (a > b) & IVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Lane i of the result is lane I_i of a followed by b.
template <int... I>
inline Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, I...);
#else
  return __builtin_shuffle(a, b, IVec{I...});
#endif
}

template <int Step, int... I>
inline float sum(Vec v, std::integer_sequence<int, I...> lanes) {
  if constexpr (Step == 0)
    return v[0];
  else
    return sum<Step / 2>(v + shuffle<(I ^ Step)...>(v, v), lanes);
}
inline float sum(Vec v) { return sum<kLanes / 2>(v, Lanes{}); }

// Transposes a square by swapping its off-diagonal halves, then quarters, down to squares of four. Those
// take two rounds of interleaving, which every instruction set does in one step.
template <int Step, int... I>
[[gnu::always_inline]] inline void transpose(Vec (&rows)[kLanes], std::integer_sequence<int, I...> lanes) {
#pragma GCC unroll 16
  for (int r = 0; r < kLanes; ++r) {
    if (r & Step) continue;
    const Vec a = rows[r], b = rows[r | Step];
    if constexpr (Step >= 4) {
      rows[r] = shuffle<(I & Step ? kLanes + I - Step : I)...>(a, b);
      rows[r | Step] = shuffle<(I & Step ? kLanes + I : I + Step)...>(a, b);
    } else {
      rows[r] = shuffle<(I % 2 * kLanes + I / 4 * 4 + I % 4 / 2)...>(a, b);
      rows[r | Step] = shuffle<(I % 2 * kLanes + I / 4 * 4 + I % 4 / 2 + 2)...>(a, b);
    }
  }
  if constexpr (Step > 1) transpose<Step / 2>(rows, lanes);
}

// 2^x for x < 128, within an ulp or so. What would be denormal is zero, and NaN stays NaN.
inline Vec exp2(Vec x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the low bits
  const Vec rounded = x + kRound, f = x - (rounded - kRound);
  Vec p = f * 1.535336188e-4f + 1.339887440e-3f;  // minimax for 2^f on [-1/2, 1/2]
  p = p * f + 9.618437358e-3f;
  p = p * f + 5.550332471e-2f;
  p = p * f + 2.402264791e-1f;
  p = p * f + 6.931472029e-1f;
  p = p * f + 1;
  return x < -125 ? Vec{} : p * Vec(UVec(rounded) << 23);
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
