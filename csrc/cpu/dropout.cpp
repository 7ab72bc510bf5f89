// out = x where kept, divided by the chance of that. It is its own backward.
#include "parallel.h"
#include "random.h"

namespace fastrec {

template <Isa isa>
void Cpu<isa>::dropout(Floats x, Ints seed, double p, Floats out) {
  const int64_t width = x.size[1];
  parallel_rows(x.size[0], whole_vectors(width) * kMoveCost, [=, drop = Dropout(seed, p)](int64_t i) {
    const uint32_t key = drop.row_key(uint32_t(i));
    const float* from = x.row(i);
    float* to = out.row(i);
    each_vector(width,
                [&](int64_t j, int n) { store(to + j, drop(key, drop.col_keys(j), load(from + j, n)), n); });
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
