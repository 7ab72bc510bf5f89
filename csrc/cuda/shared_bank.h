// Many keys for each bank: matrix products with the addressing fused around them, in five launches for both
// passes. A block takes four keys through everything that sums over slots, or four slots through everything
// that sums over keys, so that a small batch fills the GPU. No two blocks write one value: there are no
// atomics, and the order of sums is fixed.
#pragma once

#include "address.h"

namespace fastrec {
namespace {

// A block's four of a bank's `count` keys or slots, from `top` on. Each of its first four groups owns one: i.
template <class T>
struct Tile {
  const Access<T>& a;
  int64_t count, bank, top, i;
  bool owns;

  DEVICE Tile(const Access<T>& a, int64_t count)
      : a(a),
        count(count),
        bank(blockIdx.x / unsigned(ceil_div(count, kSide))),
        top(blockIdx.x % unsigned(ceil_div(count, kSide)) * kSide),
        i(top + group()),
        owns(group() < kSide && i < count) {}

  DEVICE Matrix<float> scores(const Floats& x, int head) const {
    return {row(x, bank, head), x.stride[2], a.n, a.slots};
  }

  // Scores of the four keys: out[key, slot] = scale(key - top, slot) times the sum over the columns that
  // add(slot, j, sums) makes in squares of slots x keys.
  template <class Add, class Scale>
  DEVICE void dots(const Floats& out, int head, Add add, Scale scale) const {
#pragma unroll 1
    for (int64_t first = first_row(); first < a.slots; first += kStep) {
      const int64_t s = first + lane() / kSide, key = lane() % kSide;
      const bool inside = s < a.slots && top + key < count;
      const float factor = inside ? scale(key, s) : 0;
      Square sums{};
      each_quad(a.width, [&](int64_t j) { sums = add(first, j, sums); });
      const float dot = spread_sum(sums);
      if (inside) row(out, bank, head, top + key)[s] = dot * factor;
    }
  }

  // Row i, at this thread's columns from j on, of the sum that add(first, j, sums) makes over `depth` rows.
  // The whole block must call it.
  template <class Add>
  DEVICE Quad mix(int64_t depth, int64_t j, Add add) const {
    Square sums{};
#pragma unroll 1
    for (int64_t first = first_row(); first < depth; first += kStep) sums = add(first, j, sums);
    return block_sum(sums);
  }
  template <class Rows>
  DEVICE Quad over_slots(Matrix<float> scores, Rows rows, int64_t j) const {
    return mix(a.slots, j,
               [&](int64_t s, int64_t j, Square sums) { return product(scores(top, s), rows(s, j), sums); });
  }
  DEVICE Quad over_keys(Matrix<float> scores, const View<T>& x, int64_t j) const {
    return mix(a.n, j, [&, rows = matrix(x, bank)](int64_t key, int64_t j, Square sums) {
      return product(transposed(scores(key, top)), rows(key, j), sums);
    });
  }

  // Writes row i of `out`. The whole block calls part(j), for each of its threads' columns.
  template <class Part>
  DEVICE void fill(const View<T>& out, Part part) const {
    for (int64_t left = 0; left < a.width; left += kCols) {
      const Quad value = part(left + first_col());
      if (owns) store(row(out, bank, i), left + first_col(), a.width, value);
    }
  }

  template <class U>
  DEVICE Quad own(const View<U>& x, int64_t j) const {
    return load(row(x, bank, i), j, owns ? a.width : 0);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) memory_lengths(IN_PLACE Access<T> a) {
  const int64_t at = int64_t(blockIdx.x) * kGroups + group(), bank = at / a.slots, s = at % a.slots;
  if (bank >= a.banks) return;
  const float inverse = inverse_length(row(a.memory, bank, s), a.width);
  if (lane() == 0) a.inverse.row(bank)[s] = inverse;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    memory_keys_forward(IN_PLACE Access<T> a, IN_PLACE Results<T> out) {
  __shared__ float inverses[2][kSide];
  const Tile<T> t(a, a.n);
  const auto memory = matrix(a.memory, t.bank);
  const int own_head = group() / kSide, own_key = group() % kSide;
  const bool addresses = own_head < a.heads && t.top + own_key < a.n;
  if (addresses) {
    const float inverse = inverse_length(row(a.key[own_head], t.bank, t.top + own_key), a.width);
    if (lane() == 0) inverses[own_head][own_key] = inverse;
  }
  __syncthreads();
  for (int head = 0; head < a.heads; ++head)
    t.dots(
        a.cosines, head,
        [&, keys = matrix(a.key[head], t.bank)](int64_t s, int64_t j, Square sums) {
          return product(memory(s, j), transposed(keys(t.top, j)), sums);
        },
        [&](int key, int64_t s) { return inverses[head][key] * a.inverse.row(t.bank)[s]; });
  __syncthreads();
  if (addresses) softmax(a, t.bank, own_head, t.top + own_key);
  __syncthreads();
  t.fill(out.read, [&](int64_t j) { return t.over_slots(t.scores(a.weights, kRead), memory, j); });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    memory_slots_forward(IN_PLACE Access<T> a, IN_PLACE Results<T> out) {
  const Tile<T> t(a, a.slots);
  const auto weights = t.scores(a.weights, kWrite);
  const float mean = 1.f / a.n;
  t.fill(out.updated, [&](int64_t j) {
    const Quad m = t.own(a.memory, j), gone = mean * t.over_keys(weights, a.erase, j);
    if (a.kept && t.owns) store(row(a.kept, t.bank, t.i), j, a.width, splat(1) - gone);
    return m + (mean * t.over_keys(weights, a.add, j) - m * gone);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    memory_keys_backward(IN_PLACE Access<T> a, IN_PLACE AccessGradients<T> g) {
  __shared__ float dstrengths[2][kSide], radials[2][kSide];
  const Tile<T> t(a, a.n);
  const auto memory = matrix(a.memory, t.bank);
  if (g.dread)
    t.dots(
        g.dscores, kRead,
        [&, dread = matrix(g.dread, t.bank)](int64_t s, int64_t j, Square sums) {
          return product(memory(s, j), transposed(dread(t.top, j)), sums);
        },
        [](int, int64_t) { return 1.f; });
  if (g.dupdated) {
    const auto dadded = matrix(g.dupdated, t.bank), erase = matrix(a.erase, t.bank),
               add = matrix(a.add, t.bank);
    const auto derased = [&](int64_t s, int64_t j) {
      return square([d = dadded(s, j), m = memory(s, j)](int r) { return -1 * d.at[r] * m.at[r]; });
    };
    const auto weights = t.scores(a.weights, kWrite);
    const float mean = 1.f / a.n;
    t.dots(
        g.dscores, kWrite,
        [&](int64_t s, int64_t j, Square sums) {
          sums = product(derased(s, j), transposed(erase(t.top, j)), sums);
          return product(dadded(s, j), transposed(add(t.top, j)), sums);
        },
        [=](int, int64_t) { return mean; });
    t.fill(g.derase, [&](int64_t j) { return mean * t.over_slots(weights, derased, j); });
    t.fill(g.dadd, [&](int64_t j) { return mean * t.over_slots(weights, dadded, j); });
  }
  __syncthreads();

  if (const int head = group() / kSide, key = group() % kSide; head < 2) {
    float along = 0, radial = 0;
    if (const int64_t i = t.top + key; g.dkey[head] && i < a.n) {
      const float inverse = inverse_length(row(a.key[head], t.bank, i), a.width);
      along = softmax_backward(a, g.dscores, t.bank, head, i, inverse);
      radial = *row(a.strength, t.bank, i) * along * inverse * inverse;
    }
    if (lane() == 0) dstrengths[head][key] = along, radials[head][key] = radial;
  }
  __syncthreads();
  if (t.owns && lane() == 0)
    *row(g.dstrength, t.bank, t.i) = dstrengths[kRead][group()] + dstrengths[kWrite][group()];
  for (int head = 0; head < a.heads; ++head)
    if (g.dkey[head])
      t.fill(g.dkey[head], [&](int64_t j) {
        const Quad along = radials[head][group() % kSide] * t.own(a.key[head], j);
        return t.over_slots(t.scores(g.dscores, head), memory, j) - along;
      });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    memory_slots_backward(IN_PLACE Access<T> a, IN_PLACE AccessGradients<T> g) {
  const Tile<T> t(a, a.slots);
  const auto through_dots = [&](int64_t j) {
    Quad total{};
    for (int head = 0; head < a.heads; ++head)
      if (g.dkey[head]) total = total + t.over_keys(t.scores(g.dscores, head), a.key[head], j);
    return total;
  };
  // Normalising takes out the part along the slot, which needs its whole row. The last columns are kept.
  Quad last{}, along{};
  for (int64_t left = 0; left < a.width; left += kCols)
    last = through_dots(left + first_col()), along = along + last * t.own(a.memory, left + first_col());
  const float inverse = t.owns ? a.inverse.row(t.bank)[t.i] : 0,
              radial = group_sum(along) * inverse * inverse;
  t.fill(g.dmemory, [&](int64_t j) {
    Quad d = (j - first_col() + kCols < a.width ? through_dots(j) : last) - radial * t.own(a.memory, j);
    if (g.dread) d = d + t.over_keys(t.scores(a.weights, kRead), g.dread, j);
    return g.dupdated ? d + t.own(g.dupdated, j) * t.own(a.kept, j) : d;
  });
}

}  // namespace
}  // namespace fastrec
