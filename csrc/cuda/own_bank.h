// One key for each bank: bound by memory traffic. A block takes a bank in two passes, each group four slots
// at a time. The first makes each slot's dot products, and the second finds the bank in the caches.
#pragma once

#include "address.h"

namespace fastrec {
namespace {

// Calls body(s) for the first of each four slots of this group, last first: those are still in the caches.
template <class Body>
DEVICE void backwards(int64_t slots, Body body) {
#pragma unroll 1
  for (int64_t s = (slots - 1) / kStep * kStep + first_row(); s >= 0; s -= kStep) body(s);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    memory_own_forward(IN_PLACE Access<T> a, IN_PLACE Results<T> out) {
  const int64_t bank = blockIdx.x, width = a.width;
  const bool writes = a.heads == 2;
  const auto memory = matrix(a.memory, bank);
  const T *read_key = row(a.key[kRead], bank), *write_key = writes ? row(a.key[kWrite], bank) : read_key;
  // Of a slot's four lanes, the first two end up with the heads' dot products, the others with its square.
  const int head = lane() % kSide;
  const float read_inverse = inverse_length(read_key, width),
              write_inverse = inverse_length(write_key, width);
#pragma unroll 1
  for (int64_t first = first_row(); first < a.slots; first += kStep) {
    Square dots{};
    each_quad(width, [&](int64_t j) {
      const Square m = memory(first, j);
      const Quad read = load(read_key, j, width), write = load(write_key, j, width);
      dots = square([&](int r) {
        const float length = sum(m.at[r] * m.at[r]);
        return dots.at[r] + Quad{{sum(m.at[r] * read), sum(m.at[r] * write), length, length}};
      });
    });
    const float dot = spread_sum(dots), inverse = inverse_root(from_lane(dot, 2));
    const int64_t s = first + lane() / kSide;
    if (s >= a.slots || head >= a.heads) continue;
    if (head == kRead) a.inverse.row(bank)[s] = inverse;
    row(a.cosines, bank, head)[s] = dot * inverse * (head == kRead ? read_inverse : write_inverse);
  }
  __syncthreads();
  if (group() < a.heads) softmax(a, bank, group(), 0);
  __syncthreads();

  for (int64_t start = 0; start < width; start += kCols) {
    const int64_t j = start + first_col();
    const Quad erase = writes ? load(row(a.erase, bank), j, width) : Quad{};
    const Quad add = writes ? load(row(a.add, bank), j, width) : Quad{};
    Quad read{};
    backwards(a.slots, [&](int64_t s) {
      const Square m = memory(s, j);
      read = weighted(load(row(a.weights, bank, kRead), s, a.slots), m, read);
      if (!writes) return;
      const Quad w = load(row(a.weights, bank, kWrite), s, a.slots);
      store(out.updated, bank, s, j,
            square([&](int r) { return m.at[r] + w.at[r] * (add - m.at[r] * erase); }));
    });
    read = block_sum({{read}});
    if (group() == 0) store(row(out.read, bank), j, width, read);
  }
}

// What a thread holds of one head for its four columns.
struct HeadSums {
  Quad key, dkey;
  float key_length;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    memory_own_backward(IN_PLACE Access<T> a, IN_PLACE AccessGradients<T> g) {
  __shared__ float dstrengths[2], key_inverses[2];
  const int64_t bank = blockIdx.x, width = a.width, slots = a.slots;
  const bool reads = bool(g.dread), writes = bool(g.dupdated);
  const auto memory = matrix(a.memory, bank), dupdated = matrix(g.dupdated, bank);
  const auto vector = [&](const View<T>& x, int64_t j) { return load(row(x, bank), j, x ? width : 0); };
#pragma unroll 1
  for (int64_t first = first_row(); first < slots; first += kStep) {
    Square dots{};
    each_quad(width, [&](int64_t j) {
      const Square m = memory(first, j), d = writes ? dupdated(first, j) : Square{};
      const Quad dread = vector(g.dread, j), erase = vector(a.erase, j), add = vector(a.add, j);
      dots = square([&](int r) {
        return dots.at[r] + Quad{{sum(m.at[r] * dread), sum((add - m.at[r] * erase) * d.at[r])}};
      });
    });
    const float dot = spread_sum(dots);
    const int64_t s = first + lane() / kSide;
    if (s < slots && lane() % kSide < a.heads) row(g.dscores, bank, lane() % kSide)[s] = dot;
  }
  __syncthreads();
  if (const int head = group(); head < 2) {
    const float inverse = g.dkey[head] ? inverse_length(row(a.key[head], bank), width) : 0;
    const float along = g.dkey[head] ? softmax_backward(a, g.dscores, bank, head, 0, inverse) : 0;
    if (lane() == 0) dstrengths[head] = along, key_inverses[head] = inverse;
  }
  __syncthreads();
  if (threadIdx.x == 0) g.dstrength[bank] = dstrengths[kRead] + dstrengths[kWrite];

  for (int64_t start = 0; start < width; start += kCols) {
    const int64_t j = start + first_col();
    const auto begin = [&](int head) {
      if (!g.dkey[head]) return HeadSums{};
      const Quad key = vector(a.key[head], j);
      const float inverse = key_inverses[head],
                  radial = a.strength[bank] * dstrengths[head] * inverse * inverse;
      return HeadSums{key, group() == 0 ? -radial * key : Quad{}, inverse > 0 ? 1 / inverse : 0};
    };
    HeadSums read = begin(kRead), write = begin(kWrite);
    const Quad dread = vector(g.dread, j), erase = vector(a.erase, j);
    Quad derase{}, dadd{};
    backwards(slots, [&](int64_t s) {
      const Square m = memory(s, j);
      Square dm = writes ? dupdated(s, j) : Square{};
      const auto scores = [&](const Floats& x, int head) { return load(row(x, bank, head), s, slots); };
      const auto through_dots = [&](int head, HeadSums& sums) {
        const Quad d = scores(g.dscores, head);
        const Quad along = sums.key_length * scores(a.cosines, head) * load(a.inverse.row(bank), s, slots);
        sums.dkey = weighted(d, m, sums.dkey);
        dm = square([&](int r) { return dm.at[r] + d.at[r] * (sums.key - along.at[r] * m.at[r]); });
      };
      if (writes) {
        const Quad w = scores(a.weights, kWrite);
        dm = square([&](int r) {
          const Quad share = w.at[r] * dm.at[r];
          derase = derase - share * m.at[r], dadd = dadd + share;
          return dm.at[r] - share * erase;
        });
        through_dots(kWrite, write);
      }
      if (reads) {
        const Quad w = scores(a.weights, kRead);
        dm = square([&](int r) { return dm.at[r] + w.at[r] * dread; });
        through_dots(kRead, read);
      }
      if (g.dmemory) store(g.dmemory, bank, s, j, dm);
    });
    const Quad total = block_sum({{read.dkey, write.dkey, derase, dadd}});
    const View<T>& into = group() < 2 ? g.dkey[group()] : group() == 2 ? g.derase : g.dadd;
    if (group() < kSide && into) store(row(into, bank), j, width, total);
  }
}

}  // namespace
}  // namespace fastrec
