#pragma once

#include <cstdint>

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16(float x) {
    const auto wide = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to the nearest, ties to even
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};
