// The steps of cosine addressing that both memory kernels take.
#pragma once

#include <cmath>

#include "../memory.h"
#include "reduce.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// The rows of one bank in [banks, rows, width], or its one row in [banks, width].
inline Rows of(const Floats& x, int64_t bank) { return {x.row(bank), x.stride[1]}; }
// Those of one head in [banks, heads, n, slots].
inline Rows of(const Floats& x, int64_t bank, int head) { return {of(x, bank)[head], x.stride[2]}; }

// 1 / length for up to kLanes rows, and 0 for those that have none.
inline Vec inverse_lengths(Rows x, int rows, int64_t width) {
  const Vec squares = dots(x, x, rows, width);
  Vec lengths;
  for (int i = 0; i < kLanes; ++i) lengths[i] = std::sqrt(squares[i]);
  return squares <= kTiny ? Vec{} : 1 / lengths;
}

// In place, from scores in base 2.
inline void softmax(float* z, int64_t count) {
  Vec high = splat(kLowest), total{};
  each_vector(count, [&](int64_t j, int n) INLINE { high = kLane < n ? max(load(z + j, n), high) : high; });
  const Vec top = largest(high);
  each_vector(count, [&](int64_t j, int n) INLINE {
    const Vec e = kLane < n ? exp2(load(z + j, n) - top) : Vec{};
    store(z + j, e, n), total += e;
  });
  copy({z, 0}, {z, 0}, 1, count, 1 / sum(total));
}

// In place, from the gradient of the weights to that of their scores.
inline void softmax_backward(const float* weights, float* d, int64_t count) {
  Vec total{};
  each_vector(count, [&](int64_t j, int n) INLINE { total += load(weights + j, n) * load(d + j, n); });
  const float mean = sum(total);
  each_vector(count, [&](int64_t j, int n)
                         INLINE { store(d + j, load(weights + j, n) * (load(d + j, n) - mean), n); });
}

// From `d`, the gradient of strength key / |key|, to those of `count` keys and their strengths.
inline void key_backward(const Access<float>& a, const AccessGradients<float>& g, int head, int64_t bank,
                         int64_t first, int64_t count, Rows d) {
  const Rows key = of(a.key[head], bank).from(first), dkey = of(g.dkey[head], bank).from(first);
  const bool adds = head == kWrite && g.dkey[kRead];
  each_vector(count, [&](int64_t i, int rows) {
    const Vec inverse = inverse_lengths(key.from(i), rows, a.width);
    const Vec along = dots(d.from(i), key.from(i), rows, a.width) * inverse;
    for (int r = 0; r < rows; ++r) {
      float& dstrength = *of(g.dstrength, bank)[first + i + r];
      dstrength = adds ? dstrength + along[r] : along[r];
      const float scale = *of(a.strength, bank)[first + i + r] * inverse[r], part = along[r] * inverse[r];
      each_overlapping(a.width, [&](int64_t j, int n) INLINE {
        store(dkey[i + r] + j, (load(d[i + r] + j, n) - part * load(key[i + r] + j, n)) * scale, n);
      });
    }
  });
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
