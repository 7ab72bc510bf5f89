// Copies a whole tensor from half precision to float32, or back.
#include "half.h"

#include "parallel.h"

namespace fastrec {

template <Isa isa>
void Cpu<isa>::convert(const Stored& half, float* dense, bool back) {
  // The innermost dimensions that are contiguous make one run, and the others are walked.
  const auto extent = [&](int d) {
    return half.stride[d] ? half.size[d] : std::min<int64_t>(half.size[d], 1);
  };
  int64_t run = 1, count = 1;
  int outer = half.dims;
  while (outer > 0 && (extent(outer - 1) == 1 || half.stride[outer - 1] == 2 * run)) run *= extent(--outer);
  for (int d = 0; d < half.dims; ++d) count *= extent(d);

  constexpr int64_t kTask = 1 << 13;
  parallel(ceil_div(count, kTask), count * kMoveCost / 2, [&] {
    return [&](int64_t task) {
      const int64_t end = std::min(count, (task + 1) * kTask);
      int64_t at = task * kTask, skipped = at % run, index[Stored::kDims];
      char* row = half.data;
      for (int64_t d = outer - 1, rest = at / run; d >= 0; rest /= extent(d--))
        index[d] = rest % extent(d), row += index[d] * half.stride[d];
      for (int64_t n; (n = std::min(run - skipped, end - at)) > 0; at += n, skipped = 0) {
        char* const stored = row + 2 * skipped;
        back ? narrow(dense + at, stored, half.format, n) : widen(stored, half.format, dense + at, n);
        for (int d = outer - 1; d >= 0; index[d--] = 0) {
          row += half.stride[d];
          if (++index[d] < extent(d)) break;
          row -= index[d] * half.stride[d];
        }
      }
    };
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
