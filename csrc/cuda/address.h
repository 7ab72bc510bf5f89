// The steps of cosine addressing that both memory kernels take. Each is the work of one group. Values for
// each slot live in global memory, so that no number of slots is too many.
#pragma once

#include <cfloat>

#include "../memory.h"
#include "square.h"

// A kernel's argument that is indexed at run time, and must not be copied to each thread's stack for it.
#define IN_PLACE const __grid_constant__

namespace fastrec {
namespace {

// Row i of one bank in [banks, rows, width], or its one row in [banks, width].
template <class T>
DEVICE T* row(const View<T>& x, int64_t bank, int64_t i = 0) {
  return x.row(bank) + i * x.stride[1];
}
// Row i of one head in [banks, heads, n, slots].
DEVICE float* row(const Floats& x, int64_t bank, int head, int64_t i) {
  return row(x, bank, head) + i * x.stride[2];
}

// One bank of [banks, rows, width].
template <class T>
DEVICE Matrix<T> matrix(const View<T>& x, int64_t bank) {
  return {x.row(bank), x.stride[1], x.size[1], x.size[2]};
}
template <class T>
DEVICE void store(const View<T>& x, int64_t bank, int64_t i, int64_t j, Square value) {
#pragma unroll
  for (int r = 0; r < kSide; ++r)
    if (i + r < x.size[1]) store(row(x, bank, i + r), j, x.size[2], value.at[r]);
}

DEVICE float inverse_root(float square) { return square <= kTiny ? 0 : 1 / sqrtf(square); }

template <class T>
DEVICE float inverse_length(const T* x, int64_t width) {
  Quad squares{};
  each_quad(width, [&](int64_t j) {
    const Quad v = load(x, j, width);
    squares = squares + v * v;
  });
  return inverse_root(group_sum(squares));
}

// From the cosines of key i to its weights.
template <class T>
DEVICE void softmax(const Access<T>& a, int64_t bank, int head, int64_t i) {
  const float strength = *row(a.strength, bank, i), *cosines = row(a.cosines, bank, head, i);
  const int64_t slots = a.slots;
  // A negative strength turns the order round. Subtracting before multiplying keeps the largest score at 0.
  const float sign = strength < 0 ? -1 : 1;
  float top = -FLT_MAX;
  for (int64_t j = lane(); j < slots; j += kLanes) top = fmaxf(top, sign * cosines[j]);
  top = sign * across_group(top, [](float x, float y) { return fmaxf(x, y); });
  const auto exps = [&](int64_t j) {
    const Quad c = load(cosines, j, slots);
    return quad([&](int k) { return j + k < slots ? expf(strength * (c.at[k] - top)) : 0.f; });
  };
  Quad total{};
  each_quad(slots, [&](int64_t j) { total = total + exps(j); });
  const float scale = 1 / group_sum(total);
  each_quad(slots, [&](int64_t j) { store(row(a.weights, bank, head, i), j, slots, scale * exps(j)); });
}

// Turns the gradient of key i's weights, in `dscores`, into that of its dot products with the slots.
// Returns the gradient of its strength.
template <class T>
DEVICE float softmax_backward(const Access<T>& a, const Floats& dscores, int64_t bank, int head, int64_t i,
                              float key_inverse) {
  const int64_t slots = a.slots;
  const float *weights = row(a.weights, bank, head, i), scale = *row(a.strength, bank, i) * key_inverse;
  float* const d = row(dscores, bank, head, i);
  Quad total{}, along{};
  each_quad(slots, [&](int64_t j) { total = total + load(weights, j, slots) * load(d, j, slots); });
  const Quad mean = splat(group_sum(total));
  each_quad(slots, [&](int64_t j) {
    const Quad dscore = load(weights, j, slots) * (load(d, j, slots) - mean);
    along = along + dscore * load(row(a.cosines, bank, head, i), j, slots);
    store(d, j, slots, scale * dscore * load(a.inverse.row(bank), j, slots));
  });
  return group_sum(along);
}

}  // namespace
}  // namespace fastrec
