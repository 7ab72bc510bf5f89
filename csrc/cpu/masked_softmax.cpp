// out = the softmax of x over the positions that a mask keeps, and dx = out (dout - dout . out).
//
// Tensors are contiguous, so [outer, width, inner], and the mask is read through its broadcast strides. Where
// inner is 1, a group of rows goes through each step together, which hides the horizontal sums. Otherwise
// neighbouring rows lie side by side in the lanes, and all arithmetic is vertical.
// Backward needs no mask: where out is zero, dout is not looked at.
#include "pages.h"
#include "reduce.h"

namespace fastrec {
namespace {

using Scores = View<float, 8>;
using Mask = View<uint8_t, 8>;

// Walks the rows of a mask in order, without a division for each.
class MaskRows {
 public:
  MaskRows(const Mask& mask, int dim, int64_t row) : mask_(mask), dim_(dim), at_(mask.data) {
    for (int d = mask.dims - 1; d >= 0; --d)
      if (d != dim) index_[d] = row % mask.size[d], row /= mask.size[d], at_ += index_[d] * mask.stride[d];
  }

  const uint8_t* next() {
    const uint8_t* row = at_;
    for (int d = mask_.dims - 1; d >= 0; --d) {
      if (d == dim_) continue;
      at_ += mask_.stride[d];
      if (++index_[d] < mask_.size[d]) break;
      at_ -= index_[d] * mask_.stride[d], index_[d] = 0;
    }
    return row;
  }

 private:
  const Mask& mask_;
  int dim_;
  const uint8_t* at_;
  int64_t index_[8] = {};
};

// x where the bytes, `step` apart, are set. -inf elsewhere, and past the first n lanes.
[[gnu::always_inline]] inline Vec masked(Vec x, const uint8_t* keep, int64_t step, int n) {
  IVec bytes{};
  if (step == 0)
    bytes = kLane < n ? bytes + keep[0] : bytes;
  else if (step != 1 || n < kLanes)
    for (int i = 0; i < n; ++i) bytes[i] = keep[i * step];
  else
#if defined(__AVX512F__)
    bytes = IVec(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(keep)));
#elif defined(__AVX2__)
    bytes = IVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(keep))));
#else
    bytes = IVec{keep[0], keep[1], keep[2], keep[3]};
#endif
  return bytes == 0 ? splat(-kInf) : x;
}

inline Vec exp(Vec x) { return exp2(x * float(kLog2e)); }
inline Vec reciprocal(Vec total) { return total == 0 ? Vec{} : 1 / total; }
inline Vec times(Vec weight, Vec x) { return weight == 0 ? Vec{} : weight * x; }

// The sum of term(start, lanes) over a row's vectors. Pieces are summed apart, so that long rows stay exact.
template <class Term>
[[gnu::always_inline]] inline Vec sum_along(int64_t width, Term term) {
  constexpr int64_t kPiece = 128 * kLanes;
  const auto piece = [&](int64_t first, int64_t count) INLINE {
    Vec total{};
    each_vector(count, [&](int64_t j, int n) INLINE { total += term(first + j, n); });
    return total;
  };
  if (width <= kPiece) return piece(0, width);
  Vec total{};
  for (int64_t first = 0; first < width; first += kPiece)
    total += piece(first, std::min(kPiece, width - first));
  return total;
}

struct Shape {
  int64_t outer = 1, width = 1, inner = 1, work;

  Shape(const Scores& x, int dim) {
    for (int d = 0; d < x.dims; ++d) (d < dim ? outer : d == dim ? width : inner) *= x.size[d];
    work = outer * (inner > 1 ? width * whole_vectors(inner) : whole_vectors(width)) * kMoveCost;
  }
  Rows rows(const Scores& x) const { return {x.data, width}; }
  Spans spans(int64_t count) const { return Spans(count, ceil_div(4096, width)); }

  // For inner > 1: calls body(first row, its offset, lanes) for each vector of neighbouring rows.
  template <class Body>
  void each_column(Body body) const {
    const int64_t across = ceil_div(inner, kLanes);
    const Spans cut = spans(outer * across);
    parallel(cut.count, work, [&] {
      return [&](int64_t span) {
        cut.each_block(span, [&](int64_t first, int64_t count) {
          for (int64_t t = first; t < first + count; ++t) {
            const int64_t o = t / across, i = t % across * kLanes;
            if (inner - i >= kLanes)
              body(o * inner + i, o * width * inner + i, kLanes);
            else
              body(o * inner + i, o * width * inner + i, inner - i);
          }
        });
      };
    });
  }
};

void forward_rows(Shape shape, Rows x, const Mask& mask, int dim, Rows out) {
  const int64_t width = shape.width, step = mask.stride[dim];
  const Spans spans = shape.spans(shape.outer);
  parallel(spans.count, shape.work, [&] {
    return [&, scratch = Buffer(std::min<int64_t>(kLanes, shape.outer), width, false)](int64_t span) {
      MaskRows keeps(mask, dim, share(shape.outer, span, spans.count));
      each_group(spans, span, [&, width, step, z = Rows(scratch)](int64_t first, int rows) {
        Vec parts[kLanes];
        std::fill(parts + rows, parts + kLanes, Vec{});
        for (int r = 0; r < rows; ++r) {
          const uint8_t* keep = keeps.next();
          const float* from = x[first + r];
          float* to = z[r];
          Vec high = splat(kLowest);
          const auto take = [&](int64_t stride) INLINE {
            each_overlapping(width, [&](int64_t j, int n) INLINE {
              const Vec v = masked(load(from + j, n), keep + j * stride, stride, n);
              store(to + j, v), high = max(v, high);
            });
          };
          store(to + whole_vectors(width) - kLanes, splat(-kInf));
          step == 1 ? take(1) : take(step);
          parts[r] = high;
        }
        const Vec tops = fold(parts, kMax, Lanes{});
        for (int r = 0; r < rows; ++r)
          parts[r] = sum_along(whole_vectors(width), [at = z[r], top = tops[r]](int64_t j, int) INLINE {
            const Vec e = exp(load(at + j) - top);
            store(at + j, e);
            return e;
          });
        const Vec scales = reciprocal(fold(parts, kSum, Lanes{}));
        for (int r = 0; r < rows; ++r)
          each_overlapping(width, [from = z[r], to = out[first + r], scale = scales[r]](int64_t j, int n)
                                      INLINE { store(to + j, load(from + j) * scale, n); });
      });
    };
  });
}

void forward_columns(Shape shape, const float* x, const Mask& mask, int dim, float* out) {
  shape.each_column([&](int64_t row, int64_t at, int n) INLINE {
    const int64_t width = shape.width, inner = shape.inner, step = mask.stride[dim];
    MaskRows keeps(mask, dim, row);
    const uint8_t* keep[kLanes] = {};
    for (int i = 0; i < n; ++i) keep[i] = keeps.next();
    const int64_t gap = n > 1 ? keep[1] - keep[0] : 0;
    bool even = true;
    for (int i = 2; i < n; ++i) even &= keep[i] - keep[i - 1] == gap;

    Vec high = splat(kLowest), total{};
    for (int64_t j = 0; j < width; ++j) {
      uint8_t bytes[kLanes] = {};
      for (int i = 0; !even && i < n; ++i) bytes[i] = keep[i][j * step];
      const Vec given = load(x + at + j * inner, n);
      const Vec v = even ? masked(given, keep[0] + j * step, gap, n) : masked(given, bytes, 1, kLanes);
      store(out + at + j * inner, v, n), high = max(v, high);
    }
    for (int64_t j = 0; j < width; ++j) {
      const Vec e = exp(load(out + at + j * inner, n) - high);
      store(out + at + j * inner, e, n), total += e;
    }
    const Vec scale = reciprocal(total);
    for (int64_t j = 0; j < width; ++j) store(out + at + j * inner, load(out + at + j * inner, n) * scale, n);
  });
}

}  // namespace

template <Isa isa>
void Cpu<isa>::masked_softmax_forward(Scores x, Mask mask, int64_t dim, Scores out) {
  const Shape shape(x, dim);
  prefer_huge_pages(out);
  if (shape.inner > 1) return forward_columns(shape, x.data, mask, dim, out.data);
  forward_rows(shape, shape.rows(x), mask, dim, shape.rows(out));
}

template <Isa isa>
void Cpu<isa>::masked_softmax_backward(Scores dout, Scores out, int64_t dim, Scores dx) {
  const Shape shape(out, dim);
  prefer_huge_pages(dx);
  if (shape.inner > 1)
    return shape.each_column([&](int64_t, int64_t at, int n) INLINE {
      const int64_t inner = shape.inner, end = at + shape.width * inner;
      Vec mean{};
      for (int64_t j = at; j < end; j += inner) mean += times(load(out.data + j, n), load(dout.data + j, n));
      for (int64_t j = at; j < end; j += inner)
        store(dx.data + j, times(load(out.data + j, n), load(dout.data + j, n) - mean), n);
    });

  const Spans spans = shape.spans(shape.outer);
  parallel(spans.count, shape.work, [&] {
    return [&](int64_t span) {
      each_group(spans, span, [&, width = shape.width](int64_t first, int rows) {
        const Rows g = shape.rows(dout).from(first), y = shape.rows(out).from(first);
        const Rows d = shape.rows(dx).from(first);
        Vec parts[kLanes];
        std::fill(parts + rows, parts + kLanes, Vec{});
        for (int r = 0; r < rows; ++r)
          parts[r] = sum_along(
              width, [&](int64_t j, int n) INLINE { return times(load(y[r] + j, n), load(g[r] + j, n)); });
        const Vec means = fold(parts, kSum, Lanes{});
        for (int r = 0; r < rows; ++r)
          each_overlapping(width, [&, mean = means[r]](int64_t j, int n) INLINE {
            store(d[r] + j, times(load(y[r] + j, n), load(g[r] + j, n) - mean), n);
          });
      });
    };
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
