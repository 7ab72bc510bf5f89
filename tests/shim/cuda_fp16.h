#pragma once

struct __half {
#ifdef __aarch64__
  __fp16 value;
#else
  _Float16 value;
#endif

  __half(float x) : value(x) {}
  operator float() const { return value; }
};
