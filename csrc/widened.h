// Lets every CPU kernel take half precision: such a tensor reaches it as a float32 copy, which for an output
// is rounded back afterwards. Here that costs a small call a tenth of what torch's conversions would.
#pragma once

#include <memory>
#include <stdexcept>

#include "api.h"

namespace fastrec {

// An argument of a kernel, for the length of a call. Only tensors of floats need any work.
template <Isa isa, class T>
struct Widened {
  using Given = T;
  T value;

  Widened(T& given, bool) : value(std::move(given)) {}
  void finish() const {}
};

template <Isa isa, int N>
struct Widened<isa, View<float, N>> {
  using Given = Stored;
  View<float, N> value;
  const Stored& given;
  bool output;
  std::unique_ptr<float[]> copy;

  Widened(const Stored& given, bool output) : given(given), output(output) {
    if (given.dims > N) throw std::invalid_argument("a tensor has too many dimensions for this kernel");
    value.data = reinterpret_cast<float*>(given.data), value.dims = given.dims;
    int64_t count = 1;
    for (int d = given.dims - 1; d >= 0; --d) {
      value.size[d] = given.size[d];
      if (!given.half())
        value.stride[d] = given.stride[d] / int64_t{sizeof(float)};
      else if (given.stride[d])  // what is broadcast stays so
        value.stride[d] = count, count *= given.size[d];
    }
    if (!given.half()) return;
    constexpr int kLine = 16;  // floats in a cache line, to which torch would align them too
    copy.reset(new float[count + kLine]);
    value.data = copy.get() + -reinterpret_cast<uintptr_t>(copy.get()) / sizeof(float) % kLine;
    if (!output) Cpu<isa>::convert(given, value.data, false);
  }

  void finish() const {
    if (copy && output) Cpu<isa>::convert(given, value.data, true);
  }
};

}  // namespace fastrec
