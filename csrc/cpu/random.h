// Dropout bits from (seed, row, column). fastrec/ops/random.py is the specification.
#pragma once

#include <vector>

#include "simd.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// The seed under which row 0 gets the mask that row `rows` has under another.
class Skipped {
 public:
  Skipped(Ints seed, int64_t rows)
      : active_(bool(seed)),
        seed_(seed ? (*seed.data & ~int64_t{UINT32_MAX}) | uint32_t(*seed.data + uint64_t(rows)) : 0) {}

  operator Ints() && { return active_ ? Ints{&seed_, 1, {1}, {1}} : Ints{}; }

 private:
  bool active_;
  int64_t seed_;
};

class Dropout {
 public:
  Dropout(Ints seed, double p)
      : active_(bool(seed)),
        seed_(seed ? *seed.data : 0),
        threshold_(std::min<int64_t>(p * 0x1p32, UINT32_MAX) + INT32_MIN),
        rescale_(p < 1 ? 1 / (1 - p) : 0) {}

  explicit operator bool() const { return active_; }
  float rescale() const { return rescale_; }

  // Of a uint32_t, or of each lane of a UVec.
  template <class U>
  U row_key(U row) const {
    return mix(mix(row + uint32_t(seed_)) ^ uint32_t(seed_ >> 32)) | 1;
  }

  // Zero where dropped and x elsewhere; `bits` is a row key times a column key.
  Vec select(UVec bits, Vec x) const { return IVec(bits) >= threshold_ ? x : Vec{}; }

  // The keys of the lanes that start at `col`.
  static UVec col_keys(int64_t col) { return mix(UVec(kLane) + uint32_t(col + 1)) | 1; }

  // Those of a whole row, if there is any dropout.
  std::vector<UVec> all_col_keys(int64_t width) const {
    std::vector<UVec> keys(active_ ? ceil_div(width, kLanes) : 0);
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = col_keys(i * kLanes);
    return keys;
  }

  // The whole of dropout.
  Vec operator()(uint32_t row_key, UVec col_keys, Vec x) const {
    return active_ ? select(row_key * col_keys, x * rescale_) : x;
  }

 private:
  template <class U>
  static U mix(U x) {
    x *= 0x21f0aaadu;
    x ^= x >> 15;
    x *= 0x735a2d97u;
    return x ^ (x >> 15);
  }

  bool active_;
  uint64_t seed_;
  int32_t threshold_;
  float rescale_;
};

}  // namespace FASTREC_ISA
}  // namespace fastrec
