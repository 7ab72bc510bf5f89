// Layer normalisation of a block of rows, for the kernels that hold one in cache.
#pragma once

#include <cmath>

#include "reduce.h"

namespace fastrec {
inline namespace FASTREC_ISA {

class Norm {
 public:
  // Finds the mean and spread of up to Spans::kBlock rows.
  [[gnu::noinline]] Norm(Floats gain, double eps, Rows x, int64_t rows)
      : gain_(gain.data), x_(x), rows_(rows), width_(gain.size[0]) {
    means(mean_, [=](int64_t i, int64_t j, int n) INLINE { return load(x[i] + j, n); });
    means(rstd_, [=](int64_t i, int64_t j, int n) INLINE {
      const Vec centred = kLane < n ? load(x[i] + j, n) - mean_[i] : Vec{};
      return centred * centred;
    });
    for (int64_t i = 0; i < whole_vectors(rows); ++i) rstd_[i] = 1 / std::sqrt(rstd_[i] + float(eps));
  }

  [[gnu::noinline]] void forward(Floats shift, Rows y) const {
    const float *const gains = gain_, *const shifts = shift.data;
    for (int64_t i = 0, rows = rows_, width = width_, ahead = kAhead * x_.pitch; i < rows; ++i)
      each_vector(width, [&, x = x_[i], mean = mean_[i], rstd = rstd_[i]](int64_t j, int n) INLINE {
        prefetch(x + j, ahead);
        store(y[i] + j, (load(x + j, n) - mean) * rstd * load(gains + j, n) + load(shifts + j, n), n);
      });
  }

  // dx = the gradient + `extra`, which may be null or dx itself. Adds to dgain and dshift.
  [[gnu::noinline]] void backward(Rows dy, Rows extra, Rows dx, float* dgain, float* dshift) const {
    int64_t i = 0;
    for (; i + 4 <= rows_; i += 4) backward<4>(i, dy.from(i), extra, dx.from(i), dgain, dshift);
    for (; i < rows_; ++i) backward<1>(i, dy.from(i), extra, dx.from(i), dgain, dshift);
  }

 private:
  // Reading and writing take turns here, which hides from the processor which rows come next.
  static constexpr int kAhead = 16;

  // R rows at a time: enough to hide the horizontal sums, and few enough to stream.
  template <int R>
  INLINE void backward(int64_t first, Rows dy, Rows extra, Rows dx, float* dgain, float* dshift) const {
    const float* const gains = gain_;
    const Rows x = x_.from(first);
    const int64_t width = width_;
    Vec mean[R], rstd[R], level[R] = {}, slope[R] = {};  // the last two are what normalising takes out of dy
    for (int r = 0; r < R; ++r) mean[r] = splat(mean_[first + r]), rstd[r] = splat(rstd_[first + r]);
    each_vector(width, [&](int64_t j, int n) INLINE {
      const Vec gain = load(gains + j, n);
      for (int r = 0; r < R; ++r) {
        const Vec d = load(dy[r] + j, n) * gain;
        level[r] += d, slope[r] += d * (load(x[r] + j, n) - mean[r]);
      }
    });
    const float share = 1.f / width;
    for (int r = 0; r < R; ++r)
      level[r] = splat(sum(level[r]) * share), slope[r] = sum(slope[r]) * share * rstd[r];
    each_vector(width, [&](int64_t j, int n) INLINE {
      const Vec gain = load(gains + j, n);
      Vec gain_sum{}, shift_sum{};
      for (int r = 0; r < R; ++r) {
        const Vec d = load(dy[r] + j, n), unit = (load(x[r] + j, n) - mean[r]) * rstd[r];
        const Vec more = extra.data ? load(extra[first + r] + j, n) : Vec{};
        for (const Rows each : {x, dy, dx}) prefetch(each[r] + j, kAhead * each.pitch);
        gain_sum += d * unit, shift_sum += d;
        store(dx[r] + j, (d * gain - level[r] - unit * slope[r]) * rstd[r] + more, n);
      }
      store(dgain + j, load(dgain + j, n) + gain_sum, n);
      store(dshift + j, load(dshift + j, n) + shift_sum, n);
    });
  }

  // out[i] = the mean of term(i, start, lanes) over row i.
  template <class Term>
  INLINE void means(float* out, Term term) const {
    each_vector(rows_, [&, width = width_](int64_t first, int count) INLINE {
      const auto of_group = [&](int r, int64_t j, int n) INLINE { return term(first + r, j, n); };
      store(out + first, row_sums(count, width, of_group) / float(width));
    });
  }

  const float* gain_;
  Rows x_;
  int64_t rows_, width_;
  float mean_[Spans::kBlock], rstd_[Spans::kBlock];
};

}  // namespace FASTREC_ISA
}  // namespace fastrec
