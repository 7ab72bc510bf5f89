// Sums along rows. A horizontal sum is slow, so kLanes rows share one: each ends up in a lane of its own.
#pragma once

#include "parallel.h"

namespace fastrec {
inline namespace FASTREC_ISA {

constexpr auto kSum = [](Vec a, Vec b) { return a + b; };
constexpr auto kMax = [](Vec a, Vec b) { return max(a, b); };

// Lane r of the result is `op` over the lanes of v[r]. Each round halves the number of vectors. The first two
// stay within fours of lanes, where shuffles are cheap, and the others join those fours.
template <int Count = kLanes / 2, class Op, int... I>
[[gnu::always_inline]] inline Vec fold(Vec (&v)[kLanes], Op op, std::integer_sequence<int, I...> lanes) {
  constexpr int kStep = 4 * Count;
#pragma GCC unroll 8
  for (int r = 0; r < Count; ++r)
    if constexpr (kStep >= kLanes)
      v[r] = op(shuffle<(I / 2 % 2 * kLanes + I / 4 * 4 + I % 2 * 2)...>(v[2 * r], v[2 * r + 1]),
                shuffle<(I / 2 % 2 * kLanes + I / 4 * 4 + I % 2 * 2 + 1)...>(v[2 * r], v[2 * r + 1]));
    else
      v[r] = op(shuffle<(I & kStep ? kLanes + I : I)...>(v[r], v[r + Count]),
                shuffle<(I & kStep ? kLanes + I - kStep : I + kStep)...>(v[r], v[r + Count]));
  if constexpr (Count > 1) return fold<Count / 2>(v, op, lanes);
  return v[0];
}

// The largest lane, in every lane.
template <int Step = kLanes / 2, int... I>
inline Vec largest(Vec v, std::integer_sequence<int, I...> lanes) {
  v = max(v, shuffle<(I ^ Step)...>(v, v));
  if constexpr (Step > 1) return largest<Step / 2>(v, lanes);
  return v;
}
inline Vec largest(Vec v) { return largest(v, Lanes{}); }

// Lane r is the sum of term(r, start, lanes) over a row's vectors. Lanes past `rows` repeat the last row.
// Every index is a constant from the start: with loops, even unrolled, GCC keeps the sums in memory.
template <class Term, int... I>
[[gnu::always_inline]] inline Vec row_sums(int rows, int64_t width, Term term,
                                           std::integer_sequence<int, I...> lanes) {
  Vec totals[] = {(void(I), Vec{})...};
  each_vector(width,
              [&](int64_t j, int n) INLINE { ((totals[I] += term(std::min(I, rows - 1), j, n)), ...); });
  Vec parts[] = {totals[I]...};
  return fold(parts, kSum, lanes);
}

template <class Term>
[[gnu::always_inline]] inline Vec row_sums(int rows, int64_t width, Term term) {
  return row_sums(rows, width, term, Lanes{});
}

// The dot products of up to kLanes pairs of rows. A pitch of 0 repeats one row.
[[gnu::noinline]] inline Vec dots(Rows a, Rows b, int rows, int64_t width) {
  const auto term = [&](int r, int64_t j, int n) INLINE { return load(a[r] + j, n) * load(b[r] + j, n); };
  return rows == kLanes ? row_sums(kLanes, width, term) : row_sums(rows, width, term);
}

// As each_vector, but the last vector overlaps the one before it, for bodies that may run twice on an
// element. That is quicker than storing part of a vector.
template <class Body>
[[gnu::always_inline]] inline void each_overlapping(int64_t width, Body body) {
  if (width < kLanes) return body(0, int(width));
  for (int64_t j = 0; j < width - kLanes; j += kLanes) body(j, kLanes);
  body(width - kLanes, kLanes);
}

// Calls body(first, count) for each group of up to kLanes rows of a span.
template <class Body>
inline void each_group(const Spans& spans, int64_t span, Body body) {
  spans.each_block(span, [&](int64_t first, int64_t rows) {
    for (int64_t i = 0; i < rows; i += kLanes) body(first + i, int(std::min<int64_t>(kLanes, rows - i)));
  });
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
