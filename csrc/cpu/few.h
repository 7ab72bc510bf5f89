// Products for so few rows that `product` would not repay a transposition: the lanes run along the width.
#pragma once

#include "tile.h"

namespace fastrec {
inline namespace FASTREC_ISA {
namespace few {

constexpr int kRows = std::min(6, kLanes);

inline float dot(const float* a, const float* b, int64_t width) {
  Vec total{};
  each_vector(width, [&](int64_t d, int n) INLINE { total += load(a + d, n) * load(b + d, n); });
  return sum(total);
}

// Lane j of c[i] = scale a[i] . b[j], and the other lanes are zero.
[[gnu::noinline]] inline void dots(Rows a, Rows b, Rows c, int64_t rows, int64_t cols, int64_t width,
                                   float scale = 1) {
  for (int64_t i = 0; i < rows; ++i) {
    Vec row{};
    for (int j = 0; j < cols; ++j) row = kLane == j ? splat(dot(a[i], b[j], width)) : row;
    store(c[i], row * scale);
  }
}

// c[rows x width] = scale a[rows x depth] b[depth x width]
[[gnu::noinline]] inline void product(Factor a, Rows b, Rows c, int64_t rows, int64_t width, int64_t depth,
                                      float scale = 1) {
  for (int64_t i = 0; i < rows; ++i)
    each_vector(width, [&, factors = a.from(i).data](int64_t d, int n) INLINE {
      Vec total{};
      for (int64_t j = 0; j < depth; ++j) total += factors[j * a.col_step] * load(b[j] + d, n);
      store(c[i] + d, total * scale, n);
    });
}

}  // namespace few
}  // namespace FASTREC_ISA
}  // namespace fastrec
