// Half precision, which kernels only store: they compute in float32.
#pragma once

#include "tile.h"

namespace fastrec {
inline namespace FASTREC_ISA {

template <class To, class From>
inline To bit_cast(From x) {
  return load<To>(&x);
}

inline float from_float16(uint32_t half) {
  const uint32_t size = half & 0x7fff;
  const uint32_t normal = (size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23);  // or inf and NaN
  return bit_cast<float>((half ^ size) << 16 | (size < 0x400 ? bit_cast<uint32_t>(size * 0x1p-24f) : normal));
}

// Both round to the nearest, and ties to even.
inline uint16_t to_float16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x), size = bits & 0x7fffffff;
  const uint32_t denormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - (126 << 23);
  const uint32_t normal = std::min((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00u);
  return (bits ^ size) >> 16 | (size > 0x7f800000 ? 0x7e00 : size < 113 << 23 ? denormal : normal);
}

inline uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void widen(const char* stored, Format format, float* to, int64_t count) {
  const auto* from = reinterpret_cast<const uint16_t*>(stored);
  int64_t i = 0;
  if (format == Format::bfloat16)
    for (; i < count; ++i) to[i] = bit_cast<float>(uint32_t{from[i]} << 16);
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) store(to + i, _mm256_cvtph_ps(load<__m128i>(from + i)));
#endif
  for (; i < count; ++i) to[i] = from_float16(from[i]);
}

inline void narrow(const float* from, char* stored, Format format, int64_t count) {
  auto* to = reinterpret_cast<uint16_t*>(stored);
  int64_t i = 0;
  if (format == Format::bfloat16)
    for (; i < count; ++i) to[i] = to_bfloat16(from[i]);
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) store(to + i, _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
#endif
  for (; i < count; ++i) to[i] = to_float16(from[i]);
}

// One thread's view of a matrix as float32, up to `most` rows at a time: in place, or else as a copy.
class Window {
 public:
  Window(const Stored& table, int64_t most)
      : table_(table), width_(table.size[1]), copy_(table.half() ? new float[most * width_] : nullptr) {}

  // Where the rows from `first` on are to be written, before `save`.
  Rows at(int64_t first) const {
    if (copy_) return {copy_.get(), width_};
    return {reinterpret_cast<float*>(table_.row(first)), table_.stride[0] / int64_t{sizeof(float)}};
  }

  Rows read(int64_t first, int64_t rows) const {
    each_run(first, rows, [&](char* stored, float* x, int64_t n) { widen(stored, table_.format, x, n); });
    return at(first);
  }

  void save(int64_t first, int64_t rows) const {
    each_run(first, rows, [&](char* stored, float* x, int64_t n) { narrow(x, stored, table_.format, n); });
  }

 private:
  template <class Convert>
  void each_run(int64_t first, int64_t rows, Convert convert) const {
    if (!copy_) return;
    if (table_.stride[0] == 2 * width_) return convert(table_.row(first), copy_.get(), rows * width_);
    for (int64_t i = 0; i < rows; ++i) convert(table_.row(first + i), &copy_[i * width_], width_);
  }

  const Stored& table_;
  int64_t width_;
  std::unique_ptr<float[]> copy_;
};

}  // namespace FASTREC_ISA
}  // namespace fastrec
