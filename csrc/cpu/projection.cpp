// out = x - c d with c = (x . d) / max(d . d, eps), for each row. With e = (dout . d) / max(d . d, eps):
// dx = dout - e d, and dd = 2 c e d - c dout - e x, whose first term goes where eps is the larger.
// One row at a time: sharing horizontal sums among rows would break the steady streams that memory needs.
#include "half.h"
#include "pages.h"
#include "reduce.h"

namespace fastrec {

namespace {

inline void project(const float* x, const float* d, float* out, int64_t width, float least) {
  Vec xd{}, squares{};
  each_vector(width, [&](int64_t j, int n) INLINE {
    const Vec dj = load(d + j, n);
    xd += load(x + j, n) * dj, squares += dj * dj;
  });
  const float c = sum(xd) / std::max(sum(squares), least);
  each_overlapping(width,
                   [&](int64_t j, int n) INLINE { store(out + j, load(x + j, n) - c * load(d + j, n), n); });
}

}  // namespace

// Copies of whole tensors in half precision would triple this pass's traffic.
template <Isa isa>
void Cpu<isa>::orthogonal_project_forward(Stored xs, Stored direction, double eps, Stored outs) {
  const int64_t width = xs.size[1], work = width * kMoveCost, most = std::min(xs.size[0], Spans::kBlock);
  const Spans spans = spans_by_work(xs.size[0], work);
  prefer_huge_pages(outs);
  parallel(spans.count, spans.rows * work, [&] {
    return [&, x = Window(xs, most), d = Window(direction, most), out = Window(outs, most)](int64_t span) {
      spans.each_block(span, [&](int64_t first, int64_t rows) {
        const Rows from = x.read(first, rows), along = d.read(first, rows), to = out.at(first);
        for (int64_t i = 0; i < rows; ++i) project(from[i], along[i], to[i], width, eps);
        out.save(first, rows);
      });
    };
  });
}

template <Isa isa>
void Cpu<isa>::orthogonal_project_backward(Floats dout, Floats xs, Floats direction, double eps, Floats dxs,
                                           Floats ddirection) {
  const int64_t width = xs.size[1];
  prefer_huge_pages(dxs), prefer_huge_pages(ddirection);
  parallel_rows(xs.size[0], width * kMoveCost, [&, width, least = float(eps)](int64_t i) INLINE {
    const float *x = xs.row(i), *d = direction.row(i), *g = dout.row(i);
    float *const dx = dxs.row(i), *const dd = ddirection.row(i);
    Vec xd{}, gd{}, squares{};
    each_vector(width, [&](int64_t j, int n) INLINE {
      const Vec dj = load(d + j, n);
      xd += load(x + j, n) * dj, gd += load(g + j, n) * dj, squares += dj * dj;
    });
    const float square = sum(squares), below = std::max(square, least);
    const float c = sum(xd) / below, e = sum(gd) / below, both = square >= least ? 2 * c * e : 0;
    const bool turns = width > 1 || !(square >= least);  // else the terms cancel, but not their rounding
    each_overlapping(width, [&](int64_t j, int n) INLINE {
      const Vec dj = load(d + j, n), gj = load(g + j, n), xj = load(x + j, n);
      store(dx + j, gj - e * dj, n);
      store(dd + j, turns ? both * dj - c * gj - e * xj : Vec{}, n);
    });
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
