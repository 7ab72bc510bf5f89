// Small matrices that live in cache, and the one matrix product that every kernel uses.
#pragma once

#include <memory>
#include <vector>

#include "simd.h"

namespace fastrec {
inline namespace FASTREC_ISA {

constexpr int kLine = 16;  // floats in a cache line

// Rows of contiguous floats, `pitch` apart.
struct Rows {
  float* data;
  int64_t pitch;

  Rows(float* data, int64_t pitch) : data(data), pitch(pitch) {}
  Rows(Floats matrix) : Rows(matrix.data, matrix.stride[0]) {}
  float* operator[](int64_t i) const { return data + i * pitch; }
  Rows from(int64_t row, int64_t col = 0) const { return {data + row * pitch + col, pitch}; }
  // Whether a product can read `cols` of them as well as a Buffer's.
  bool streams(int64_t cols) const { return cols % kLanes == 0 && pitch % 128; }
};

// Scratch rows: aligned to a cache line and padded to whole vectors. They start as zeros unless that is
// waived.
class Buffer : public Rows {
 public:
  Buffer(int64_t rows, int64_t cols, bool zeroed = true)
      : Rows(nullptr, padded(cols)), memory_(new float[rows * pitch + kLine]) {
    data = memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) / sizeof(float) % kLine;
    if (zeroed) std::fill_n(data, rows * pitch, 0.f);
  }

 private:
  // Rows a multiple of 512 bytes apart would compete for a few cache sets.
  static int64_t padded(int64_t cols) {
    return whole_vectors(cols) + (whole_vectors(cols) % 128 ? 0 : kLine);
  }
  std::unique_ptr<float[]> memory_;
};

// The left factor of a product. It is read one scalar at a time, so its transpose is free.
struct Factor {
  const float* data;
  int64_t row_step, col_step;

  Factor(const float* data, int64_t row_step, int64_t col_step)
      : data(data), row_step(row_step), col_step(col_step) {}
  Factor(Rows rows) : Factor(rows.data, rows.pitch, 1) {}
  Factor from(int64_t row) const { return {data + row * row_step, row_step, col_step}; }
};
inline Factor transposed(Rows rows) { return {rows.data, 1, rows.pitch}; }

enum class Write { assign, add };

// The rows that a thread will need next. Products fetch a few of them before each tile, so the wait for
// memory, which would otherwise come in bursts between products, hides behind their arithmetic.
class Upcoming {
 public:
  void add(Rows x, int64_t first, int64_t rows, int64_t cols) {
    if (x.data && rows > 0 && cols > 0)
      queue_[count_++] = {x[first], x.pitch, rows, cols, ceil_div(kStep, cols)};
  }

  void fetch() {
    if (next_ == count_) return;
    Run& run = queue_[next_];
    const int64_t rows = std::min(run.step, run.rows), pitch = run.pitch, cols = run.cols;
    const float* row = run.row;
    for (int64_t i = 0; i < rows; ++i, row += pitch)
      for (int64_t j = 0; j < cols; j += kLine) __builtin_prefetch(row + j, 0, 2);
    run.row = row, next_ += (run.rows -= rows) == 0;
  }

 private:
  static constexpr int kStep = 12 * kLine;
  struct Run {
    const float* row;
    int64_t pitch, rows, cols, step;
  } queue_[8];
  int count_ = 0, next_ = 0;
};

namespace tiles {

// R x V vectors of c stay in registers while the depth is walked: one broadcast feeds V FMAs.
// `tail` lanes of the last vector belong to c.
template <int R, int V>
[[gnu::always_inline]] inline void tile(Factor a, Rows b, Rows c, int64_t depth, int tail, Write write) {
  Vec acc[R][V] = {};
  for (int64_t d = 0; d < depth; ++d) {
    Vec right[V];
#pragma GCC unroll 4
    for (int v = 0; v < V; ++v) right[v] = load(b[d] + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const Vec left = splat(a.data[r * a.row_step + d * a.col_step]);
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) acc[r][v] += left * right[v];
    }
  }
  const auto put = [&](bool adds, int last) INLINE {
    float* to = c.data;
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r, to += c.pitch) {
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) {
        const int n = v == V - 1 ? last : kLanes;
        store(to + v * kLanes, adds ? acc[r][v] + load(to + v * kLanes, n) : acc[r][v], n);
      }
    }
  };
  if (__builtin_expect(tail < kLanes, 0)) return put(write == Write::add, tail);
  write == Write::add ? put(true, kLanes) : put(false, kLanes);
}

// `rows` is a multiple of R.
template <int R, int V>
[[gnu::noinline]] void column(Factor a, Rows b, Rows c, int64_t rows, int64_t depth, int tail, Write write,
                              Upcoming* next) {
  for (; rows > 0; rows -= R, a = a.from(R), c = c.from(R)) {
    if (next) next->fetch();
    tile<R, V>(a, b, c, depth, tail, write);
  }
}

// A column of the highest tiles, and lower ones for what is left. A very low tile would wait for its own
// sums, so it shares the rows of the one before it.
template <int V, int... R>
inline void panel(Factor a, Rows b, Rows c, int64_t rows, int64_t depth, int tail, Write write,
                  Upcoming* next, std::integer_sequence<int, R...>) {
  constexpr int kHigh = sizeof...(R);
  static constexpr decltype(&column<1, V>) of_height[] = {column<R + 1, V>...};
  const auto run = [&](int height, int64_t count) INLINE {
    of_height[height - 1](a, b, c, count, depth, tail, write, next);
    a = a.from(count), c = c.from(count);
  };
  int rest = rows % kHigh;
  if (rest && 2 * rest < kHigh && rows > kHigh) rest += kHigh;
  if (rows > rest) run(kHigh, rows - rest);
  if (rest > kHigh) run(rest / 2, rest / 2), rest -= rest / 2;
  if (rest) run(rest, rest);
}

template <int V>
using Heights =
    std::make_integer_sequence<int, std::min(8, kRegisters * 3 / 4 / V)>;  // the rest holds operands

// Panels of V vectors; columns that are left over go to narrower ones. A single vector needs a load for each
// FMA, so it joins the panel before it.
template <int V>
inline void panels(Factor a, Rows b, Rows c, int64_t rows, int64_t cols, int64_t depth, Write write,
                   Upcoming* next) {
  const int64_t vectors = ceil_div(cols, kLanes);
  const int tail = cols - (vectors - 1) * kLanes;
  int64_t v = 0;
  for (; vectors - v >= V; v += V) {
    const Rows from = b.from(0, v * kLanes), to = c.from(0, v * kLanes);
    if constexpr (V == 2)
      if (vectors - v == 3) return panel<3>(a, from, to, rows, depth, tail, write, next, Heights<3>());
    panel<V>(a, from, to, rows, depth, vectors - v == V ? tail : kLanes, write, next, Heights<V>());
  }
  if constexpr (V > 1)
    if (v < vectors)
      panels<V / 2>(a, b.from(0, v * kLanes), c.from(0, v * kLanes), rows, cols - v * kLanes, depth, write,
                    next);
}

}  // namespace tiles

// c[rows x cols] = or += a[rows x depth] b[depth x cols]. b must be a Buffer: it is read in whole vectors.
// Every element is summed in the order of the depth, whichever tile it falls in.
inline void product(Factor a, Rows b, Rows c, int64_t rows, int64_t cols, int64_t depth,
                    Upcoming* next = nullptr, Write write = Write::assign) {
  tiles::panels<kRegisters / 8>(a, b, c, rows, cols, depth, write, next);
}

inline void copy(Rows from, Rows to, int64_t rows, int64_t cols, float scale = 1) {
  for (int64_t i = 0; i < rows; ++i)
    each_vector(cols, [&](int64_t j, int n) { store(to[i] + j, load(from[i] + j, n) * scale, n); });
}

inline void zero(Rows to, int64_t rows, int64_t cols) {
  for (int64_t i = 0; i < rows; ++i) each_vector(cols, [&](int64_t j, int n) { store(to[i] + j, Vec{}, n); });
}

// Multiplies the first vector of each row by `factor`.
inline void scale_lanes(Rows x, int64_t rows, Vec factor) {
  for (int64_t i = 0; i < rows; ++i) store(x[i], load(x[i]) * factor);
}

// to[j][i] = scale * from[i][j], for from[rows x cols].
inline void transpose(Rows from, Rows to, int64_t rows, int64_t cols, float scale = 1) {
  each_vector(rows, [&](int64_t i, int height) INLINE {
    each_vector(cols, [&](int64_t j, int width) INLINE {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) square[r] = r < height ? load(from[i + r] + j, width) * scale : Vec{};
      transpose<kLanes / 2>(square, Lanes{});
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r)
        if (r < width) store(to[j + r] + i, square[r], height);
    });
  });
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
