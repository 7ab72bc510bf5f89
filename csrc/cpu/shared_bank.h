// Many keys for each bank: bound by arithmetic, five products forward and ten backward.
//
// A block of keys goes through all of a head's products while its weights, keys x slots, are in the cache.
// The bank is the right factor throughout, so a thread lays it out once and transposes nothing else. Weights
// are kept for backward, since reading one costs a tenth of making it again. A task is a span of one bank's
// keys, with sums of its own for each slot; those are joined in a fixed order.
#pragma once

#include "address.h"

namespace fastrec {
inline namespace FASTREC_ISA {
namespace shared {

constexpr int64_t kKeys = 132;  // in a block, at most

// Rows of an odd number of whole cache lines, so that a column of them spreads over all of L1's sets.
struct Scratch : Buffer {
  Scratch(int64_t rows, int64_t cols) : Buffer(rows, (ceil_div(cols, kLine) | 1) * kLine, false) {}
};

// A run of one bank's keys, and its sums: two matrices of slots x width.
struct Task {
  int64_t bank, begin, end;
  Rows sums[2];

  // Even blocks of whole tiles: a short last one would pass over the sums for little work.
  int64_t block() const { return ceil_div(end - begin, 6 * ceil_div(end - begin, kKeys)) * 6; }

  template <class Body>
  void each_block(Body body) const {
    const int64_t step = block();
    for (int64_t i = begin; i < end; i += step)
      body(i, std::min(step, end - i), i == begin ? Write::assign : Write::add);
  }
};

// What both passes lay out of a bank and of a block of keys.
struct Layout {
  const Access<float>& a;
  const int64_t slots = a.slots, width = a.width, block = std::min(kKeys, a.n);
  Scratch units{slots, width}, keys{block, width};

  void take_bank(int64_t bank) {
    normalize(of(a.memory, bank), units, slots, [](int64_t) { return 1.f; });
  }

  // At the length of their strength, times `scale`.
  void take_keys(int head, int64_t bank, int64_t first, int64_t count, float scale) {
    const Rows strength = of(a.strength, bank).from(first);
    normalize(of(a.key[head], bank).from(first), keys, count,
              [&](int64_t i) { return *strength[i] * scale; });
  }

  template <class Length>
  void normalize(Rows from, Rows to, int64_t count, Length length) const {
    each_vector(count, [&](int64_t i, int rows) {
      const Vec inverse = inverse_lengths(from.from(i), rows, width);
      for (int r = 0; r < rows; ++r)
        copy(from.from(i + r), to.from(i + r), 1, width, inverse[r] * length(i + r));
    });
  }
};

// Its sums are those of w erase and of w add.
struct Forward : Layout {
  const Results<float>& out;
  Scratch units_t{width, slots}, values{slots, width};
  Scratch scores{a.weights ? 0 : block, slots};

  bool has_sums() const { return bool(out.updated); }

  void prepare(int64_t bank) {
    take_bank(bank);
    transpose(units, units_t, slots, width);
    copy(of(a.memory, bank), values, slots, width);
  }

  // `next` holds what follows in this block.
  Rows address(int head, const Task& t, int64_t first, int64_t count, Upcoming& next) {
    const Rows w = a.weights ? of(a.weights, t.bank, head).from(first) : scores;
    const int64_t later = std::min(t.block(), t.end - first - count);
    next.add(of(a.key[head], t.bank), first + count, later, width);
    take_keys(head, t.bank, first, count, kLog2e);
    product(keys, units_t, w, count, slots, width, &next);
    for (int64_t i = 0; i < count; ++i) softmax(w[i], slots);
    if (a.weights) next.add(w, count, later, slots);
    return w;
  }

  void run(const Task& t) {
    t.each_block([&](int64_t first, int64_t count, Write) {
      const Rows read = of(out.read, t.bank).from(first);
      Upcoming next;
      next.add(read, 0, count, width);
      product(address(kRead, t, first, count, next), values, read, count, width, slots, &next);
    });
    if (!out.updated) return;
    t.each_block([&](int64_t first, int64_t count, Write write) {
      const Rows parts[] = {of(a.erase, t.bank).from(first), of(a.add, t.bank).from(first)};
      Upcoming next;
      for (const Rows part : parts) next.add(part, 0, count, width);
      const Rows w = address(kWrite, t, first, count, next);
      for (int k = 0; k < 2; ++k) {
        copy(parts[k], keys, count, width);
        product(transposed(w), keys, t.sums[k], slots, width, count, &next, write);
      }
    });
  }

  void finish(int64_t bank, int64_t slot, int rows, Rows erased, Rows added) const {
    const float mean = 1.f / a.n;
    for (int r = 0; r < rows; ++r)
      each_overlapping(width, [&](int64_t j, int n) INLINE {
        const Vec m = load(of(a.memory, bank)[slot + r] + j, n), gone = load(erased[r] + j) * mean;
        store(of(out.updated, bank)[slot + r] + j, m + (load(added[r] + j) * mean - m * gone), n);
        if (a.kept) store(of(a.kept, bank)[slot + r] + j, 1 - gone, n);
      });
  }
};

// Its sums are the gradients of the unit slots, and of the slots as the values that are read.
struct Backward : Layout {
  const AccessGradients<float>& g;
  Scratch values_t{g.dread ? width : 0, slots};
  // The gradients of the sums of w erase and of w add, one below the other, and each transposed.
  Scratch dsums{g.dupdated ? 2 * slots : 0, width}, dsums_t{g.dupdated ? 2 * width : 0, slots};
  Scratch dscores{block, slots}, dkeys{block, width};

  bool has_sums() const { return bool(g.dmemory); }

  void prepare(int64_t bank) {
    take_bank(bank);
    const Rows memory = of(a.memory, bank);
    if (g.dread) transpose(memory, values_t, slots, width);
    if (!g.dupdated) return;
    copy(of(g.dupdated, bank), dsums.from(slots), slots, width, 1.f / a.n);
    for (int64_t s = 0; s < slots; ++s)
      each_vector(width, [&](int64_t j, int n) INLINE {
        store(dsums[s] + j, -load(dsums[slots + s] + j, n) * load(memory[s] + j, n));
      });
    for (int k = 0; k < 2; ++k) transpose(dsums.from(k * slots), dsums_t.from(k * width), slots, width);
  }

  // From the gradients of a block's weights, in `dscores`, to those of its keys and of the unit slots.
  void address(int head, const Task& t, int64_t first, int64_t count, Write write, Upcoming& next) {
    const Rows w = of(a.weights, t.bank, head).from(first);
    for (int64_t i = 0; i < count; ++i) softmax_backward(w[i], dscores[i], slots);
    next.add(of(a.key[head], t.bank), first, count, width);
    next.add(of(g.dkey[head], t.bank), first, count, width);
    product(dscores, units, dkeys, count, width, slots, &next);
    key_backward(a, g, head, t.bank, first, count, dkeys);
    if (!g.dmemory) return;
    take_keys(head, t.bank, first, count, 1);
    product(transposed(dscores), keys, t.sums[0], slots, width, count, &next, write);
  }

  void read(const Task& t, int64_t first, int64_t count, Write write) {
    const Rows w = of(a.weights, t.bank, kRead).from(first), dread = of(g.dread, t.bank).from(first);
    Upcoming next;
    next.add(w, 0, count, slots);
    copy(dread, keys, count, width);
    product(keys, values_t, dscores, count, slots, width, &next);
    if (g.dmemory) product(transposed(w), keys, t.sums[1], slots, width, count, &next, write);
    address(kRead, t, first, count, write, next);
  }

  void update(const Task& t, int64_t first, int64_t count, Write write) {
    const Rows w = of(a.weights, t.bank, kWrite).from(first);
    const Floats *parts[] = {&a.erase, &a.add}, *dparts[] = {&g.derase, &g.dadd};
    Upcoming next;
    next.add(w, 0, count, slots);
    for (int k = 0; k < 2; ++k) {
      next.add(of(*dparts[k], t.bank), first, count, width);
      copy(of(*parts[k], t.bank).from(first), keys, count, width);
      product(keys, dsums_t.from(k * width), dscores, count, slots, width, &next,
              k ? Write::add : Write::assign);
    }
    for (int k = 0; k < 2; ++k)
      product(w, dsums.from(k * slots), of(*dparts[k], t.bank).from(first), count, width, slots, &next);
    address(kWrite, t, first, count, g.dread ? Write::add : write, next);
  }

  void run(const Task& t) {
    if (g.dread) t.each_block([&](int64_t i, int64_t count, Write write) { read(t, i, count, write); });
    if (g.dupdated) t.each_block([&](int64_t i, int64_t count, Write write) { update(t, i, count, write); });
    if (g.dmemory && !g.dread) zero(t.sums[1], slots, width);
  }

  void finish(int64_t bank, int64_t slot, int rows, Rows dunits, Rows dvalues) const {
    const Rows memory = of(a.memory, bank).from(slot);
    const Vec inverse = inverse_lengths(memory, rows, width);
    const Vec radial = dots(dunits, memory, rows, width) * inverse * inverse;
    for (int r = 0; r < rows; ++r)
      each_overlapping(width, [&](int64_t j, int n) INLINE {
        Vec d =
            load(dvalues[r] + j) + (load(dunits[r] + j) - radial[r] * load(memory[r] + j, n)) * inverse[r];
        if (g.dupdated)
          d += load(of(g.dupdated, bank)[slot + r] + j, n) * load(of(a.kept, bank)[slot + r] + j, n);
        store(of(g.dmemory, bank)[slot + r] + j, d, n);
      });
  }
};

template <class Pass, class Outputs>
void run(const Access<float>& a, const Outputs& outputs) {
  const int64_t slots = a.slots, width = a.width, work = 4 * a.banks * a.n * slots * width;
  int64_t spans = 1;  // of each bank: few, since each has sums to write and to read again
  while (a.banks * spans < 32 && 2 * spans * (a.banks * spans < 4 ? 48 : 192) <= a.n) spans *= 2;
  const Pass joiner{{a}, outputs};
  const bool joins = spans > 1 && joiner.has_sums();
  const Scratch parts(joins ? a.banks * spans * 2 * slots : 0, width);

  parallel(a.banks * spans, work, [&] {
    return [&, pass = Pass{{a}, outputs}, own = Scratch(joins ? 0 : 2 * slots, width),
            prepared = int64_t(-1)](int64_t task) mutable {
      const int64_t bank = task / spans, span = task % spans;
      const Rows sums = joins ? parts.from(task * 2 * slots) : own;
      if (bank != prepared) pass.prepare(prepared = bank);
      pass.run({bank, share(a.n, span, spans), share(a.n, span + 1, spans), {sums, sums.from(slots)}});
      if (joins || !pass.has_sums()) return;
      each_vector(slots, [&](int64_t s, int rows) {
        pass.finish(bank, s, rows, sums.from(s), sums.from(slots + s));
      });
    };
  });
  if (!joins) return;

  const int64_t groups = ceil_div(slots, kLanes);
  parallel(a.banks * groups, a.banks * spans * slots * width * kMoveCost, [&] {
    return [&](int64_t task) {
      const int64_t bank = task / groups, s = task % groups * kLanes, apart = 2 * slots * parts.pitch;
      const int rows = std::min<int64_t>(kLanes, slots - s);
      const Rows sums = parts.from(bank * spans * 2 * slots + s);
      for (const Rows half : {sums, sums.from(slots)})
        for (int r = 0; r < rows; ++r) sum_rows({half[r], apart}, spans, width, half[r]);
      joiner.finish(bank, s, rows, sums, sums.from(slots));
    };
  });
}

}  // namespace shared
}  // namespace FASTREC_ISA
}  // namespace fastrec
