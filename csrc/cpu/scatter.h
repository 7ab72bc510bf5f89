// The gradient of a table. Each thread owns a range of its rows and adds the terms that fall in it, in the
// batch's order: no atomics, and the same sums on any number of threads.
#pragma once

#include "parallel.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// dtable[id] = the sum of term(i)(j, n) over all i with ids[i] == id; term(i) yields one row's vectors.
// Without ids, each term has a row of its own: the values of a sparse gradient.
template <class Term>
void scatter(Floats dtable, Ints given, int64_t count, Term term) {
  const int64_t rows = dtable.size[0], width = dtable.size[1], parts = num_threads;
  const int64_t* const ids = given.data;
  if (!given)
    return parallel_rows(count, width * kMoveCost, [=](int64_t i) {
      each_vector(width, [&, row = term(i)](int64_t j, int n) { store(dtable.row(i) + j, row(j, n), n); });
    });
  parallel(parts, (rows + count) * width * kMoveCost, [&] {
    return [&](int64_t part) {
      const int64_t first = share(rows, part, parts), last = share(rows, part + 1, parts);
      std::fill(dtable.row(first), dtable.row(last), 0.f);
      for (int64_t i = 0; i < count; ++i) {
        if (ids[i] < first || ids[i] >= last) continue;
        float* to = dtable.row(ids[i]);
        const auto row = term(i);
        each_vector(width, [&](int64_t j, int n) { store(to + j, load(to + j, n) + row(j, n), n); });
      }
    };
  });
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
