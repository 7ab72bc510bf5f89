// Matrix work in squares of 4 x 4, straight from global memory. At a recommender's sizes the wait for a load
// costs more than arithmetic, so a thread asks for four rows at once, and a block's groups share a sum.
#pragma once

#include "group.h"

namespace fastrec {
namespace {

constexpr int kSide = 4, kStep = kSide * kGroups;
struct Square {
  Quad at[kSide];
};

DEVICE int first_row() { return kSide * group(); }

template <class Row>
DEVICE Square square(Row row) {
  return {{row(0), row(1), row(2), row(3)}};
}
DEVICE Square transposed(Square a) {
  return square([&](int r) { return quad([&](int c) { return a.at[c].at[r]; }); });
}
// plus + the rows of b, weighted by a
DEVICE Quad weighted(Quad a, Square b, Quad plus) {
  return plus + a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
}
DEVICE Square product(Square a, Square b, Square plus) {
  return square([&](int r) { return weighted(a.at[r], b, plus.at[r]); });
}

// matrix(i, j) is the square with that corner, zero outside rows x cols. j is a multiple of 4.
template <class T>
struct Matrix {
  const T* data;
  int64_t pitch, rows, cols;
  bool aligned = whole(data, kSide) && pitch % kSide == 0;

  DEVICE Square operator()(int64_t i, int64_t j) const {
    const T* const corner = data + i * pitch + j;
    if (aligned && i + kSide <= rows && j + kSide <= cols)
      return square([&](int r) { return widened(*reinterpret_cast<const Four<T>*>(corner + r * pitch)); });
    return square([&](int r) {
      return quad([&](int c) { return i + r < rows && j + c < cols ? float(corner[r * pitch + c]) : 0.f; });
    });
  }
};

// One round of `spread_sum`: a thread hands half of its values to a partner, and takes the other half.
template <int kHalf>
DEVICE void fold(Square& x) {
  const bool upper = lane() & kHalf;
#pragma unroll
  for (int k = 0; k < kHalf; ++k) {
    float& low = x.at[k / kSide].at[k % kSide];
    const float high = x.at[(k + kHalf) / kSide].at[(k + kHalf) % kSide];
    low = (upper ? high : low) + from_lane(upper ? low : high, kHalf);
  }
}

// Of the sum of a group's squares, the element (lane / 4, lane % 4).
DEVICE float spread_sum(Square x) {
  fold<8>(x), fold<4>(x), fold<2>(x), fold<1>(x);
  return x.at[0].at[0];
}

__shared__ Quad partial_sums[kSide][kGroups][kLanes];

// The sum of all groups' squares. Group r gets its row r, and those after the fourth get zeros.
// The whole block must call it.
DEVICE Quad block_sum(Square part) {
#pragma unroll
  for (int r = 0; r < kSide; ++r) partial_sums[r][group()][lane()] = part.at[r];
  __syncthreads();
  Quad total{};
  if (group() < kSide)
#pragma unroll 8
    for (int k = 0; k < kGroups; ++k) total = total + partial_sums[group()][k][lane()];
  __syncthreads();
  return total;
}

}  // namespace
}  // namespace fastrec
