// One key for each bank: bound by memory traffic. A thread takes a whole bank in two passes. The first makes
// each slot's dot products; the second finds the bank in the cache, and fetches the next while it writes.
#pragma once

#include "address.h"

namespace fastrec {
inline namespace FASTREC_ISA {
namespace own {

// Fetches the same slots of the next bank, if there is one.
inline void fetch_next(const Floats& x, int64_t bank, int64_t slot, int rows) {
  if (!x || bank + 1 == x.size[0]) return;
  for (int r = 0; r < rows; ++r)
    for (int64_t j = 0; j < x.size[2]; j += 16) __builtin_prefetch(of(x, bank + 1)[slot + r] + j, 0, 2);
}

inline void forward(const Access<float>& a, const Results<float>& out, int64_t bank) {
  const int64_t slots = a.slots, width = a.width;
  const Rows memory = of(a.memory, bank), weights = of(a.weights, bank), cosines = of(a.cosines, bank);
  float key_inverse[2];
  for (int h = 0; h < a.heads; ++h) key_inverse[h] = inverse_lengths(of(a.key[h], bank), 1, width)[0];
  const float scale = a.strength[bank] * kLog2e;
  each_vector(slots, [&](int64_t s, int rows) {
    const Vec inverse = inverse_lengths(memory.from(s), rows, width);
    store(a.inverse.row(bank) + s, inverse, rows);
    for (int h = 0; h < a.heads; ++h) {
      const Vec cosine =
          dots(memory.from(s), {a.key[h].row(bank), 0}, rows, width) * inverse * key_inverse[h];
      store(cosines[h] + s, cosine, rows), store(weights[h] + s, cosine * scale, rows);
    }
  });
  for (int h = 0; h < a.heads; ++h) softmax(weights[h], slots);

  float* const read = out.read.row(bank);
  zero({read, 0}, 1, width);
  each_vector(slots, [&](int64_t s, int rows) INLINE {
    fetch_next(a.memory, bank, s, rows);
    each_vector(width, [&](int64_t j, int n) INLINE {
      Vec total{};
      for (int r = 0; r < rows; ++r) total += weights[kRead][s + r] * load(memory[s + r] + j, n);
      store(read + j, load(read + j, n) + total, n);
    });
    if (!out.updated) return;
    const float *erase = a.erase.row(bank), *add = a.add.row(bank);
    for (int64_t i = s; i < s + rows; ++i)
      each_overlapping(width,
                       [&, w = weights[kWrite][i], to = of(out.updated, bank)[i]](int64_t j, int n) INLINE {
                         const Vec m = load(memory[i] + j, n);
                         store(to + j, m + w * (load(add + j, n) - m * load(erase + j, n)), n);
                       });
  });
}

template <bool kReads, bool kWrites>
struct Backward {
  const Access<float>& a;
  const AccessGradients<float>& g;
  Buffer dscores{2, a.slots}, radial{1, a.slots};
  Buffer keys{2, a.width};  // at the length of their strength
  Buffer sums{4, a.width};  // the gradients of those two, of erase and of add

  void operator()(int64_t bank) {
    zero(radial, 1, a.slots), zero(sums, 4, a.width);
    weigh(bank);
    if (kReads) address(bank, kRead);
    if (kWrites) address(bank, kWrite);
    spread(bank);
    if (kReads) key_backward(a, g, kRead, bank, 0, 1, sums.from(kRead));
    if (!kWrites) return;
    key_backward(a, g, kWrite, bank, 0, 1, sums.from(kWrite));
    copy(sums.from(2), of(g.derase, bank), 1, a.width, -1);
    copy(sums.from(3), of(g.dadd, bank), 1, a.width);
  }

  // The gradients of the weights.
  void weigh(int64_t bank) {
    each_vector(a.slots, [&](int64_t s, int rows) INLINE {
      const Rows memory = of(a.memory, bank).from(s);
      if (kReads) store(dscores[kRead] + s, dots(memory, {g.dread.row(bank), 0}, rows, a.width));
      if (!kWrites) return;
      const Rows dnew = of(g.dupdated, bank).from(s);
      const float *erase = a.erase.row(bank), *add = a.add.row(bank);
      store(dscores[kWrite] + s, row_sums(rows, a.width, [&](int r, int64_t j, int n) INLINE {
              return load(dnew[r] + j, n) * (load(add + j, n) - load(memory[r] + j, n) * load(erase + j, n));
            }));
    });
  }

  // From those to the scores' over |memory_j|, and to the multiple of memory_j that normalising takes out.
  void address(int64_t bank, int h) {
    const float strength = a.strength[bank];
    const Rows key = of(a.key[h], bank);
    copy(key, keys.from(h), 1, a.width, strength * inverse_lengths(key, 1, a.width)[0]);
    softmax_backward(of(a.weights, bank)[h], dscores[h], a.slots);
    each_vector(a.slots, [&](int64_t s, int n) {
      const Vec inverse = load(a.inverse.row(bank) + s, n), d = load(dscores[h] + s) * inverse;
      store(dscores[h] + s, d);
      store(radial[0] + s,
            load(radial[0] + s) + d * strength * load(of(a.cosines, bank)[h] + s, n) * inverse);
    });
  }

  void spread(int64_t bank) {
    const Rows memory = of(a.memory, bank), dnew = of(g.dupdated, bank), dmemory = of(g.dmemory, bank);
    const Rows weights = of(a.weights, bank), ds = dscores, totals = sums;
    const float* const shrink = radial[0];
    each_vector(a.slots, [&](int64_t s, int rows) INLINE {
      fetch_next(a.memory, bank, s, rows), fetch_next(g.dupdated, bank, s, rows);
      each_vector(a.width, [&](int64_t j, int n) INLINE {
        const Vec read_key = load(keys[kRead] + j), write_key = load(keys[kWrite] + j);
        const Vec dread = kReads ? load(g.dread.row(bank) + j, n) : Vec{};
        const Vec erase = kWrites ? load(a.erase.row(bank) + j, n) : Vec{};
        Vec parts[4] = {};
#pragma GCC unroll 1
        for (int64_t i = s; i < s + rows; ++i) {
          const Vec m = load(memory[i] + j, n);
          Vec dm = -shrink[i] * m;
          if (kReads) {
            parts[kRead] += ds[kRead][i] * m;
            dm += weights[kRead][i] * dread + ds[kRead][i] * read_key;
          }
          if (kWrites) {
            const Vec d = load(dnew[i] + j, n), weighted = weights[kWrite][i] * d;
            parts[kWrite] += ds[kWrite][i] * m, parts[2] += weighted * m, parts[3] += weighted;
            dm += ds[kWrite][i] * write_key + (d - weighted * erase);
          }
          if (dmemory.data) store(dmemory[i] + j, dm, n);
        }
        for (int k = 0; k < 4; ++k) store(totals[k] + j, load(totals[k] + j) + parts[k]);
      });
    });
  }
};

}  // namespace own
}  // namespace FASTREC_ISA
}  // namespace fastrec
