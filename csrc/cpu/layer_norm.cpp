// out = gain (x - mean) / sqrt(variance + eps) + shift, for each row. Backward measures the rows again,
// which is cheaper than storing their statistics.
#include "norm.h"

namespace fastrec {
namespace {

// Wide rows are worth sharing out sooner.
Spans spans_of(Floats x) { return Spans(x.size[0], std::clamp<int64_t>(8192 / (x.size[1] + 1), 4, 96)); }

}  // namespace

template <Isa isa>
void Cpu<isa>::layer_norm_forward(Floats x, Floats gain, Floats shift, double eps, Floats out) {
  const Spans spans = spans_of(x);
  parallel(spans.count, x.size[0] * x.size[1] * kMoveCost, [&] {
    return [&](int64_t span) {
      each_group(spans, span, [&](int64_t i, int rows) {
        Norm(gain, eps, Rows(x).from(i), rows).forward(shift, Rows(out).from(i));
      });
    };
  });
}

template <Isa isa>
void Cpu<isa>::layer_norm_backward(Floats dout, Floats x, Floats gain, double eps, Floats dx, Floats dgain,
                                   Floats dshift) {
  const int64_t width = x.size[1];
  const Spans spans = spans_of(x);
  const Buffer gains(spans.count, width), shifts(spans.count, width);
  parallel(spans.count, x.size[0] * width * kMoveCost, [&] {
    return [&](int64_t span) {
      each_group(spans, span, [&](int64_t i, int rows) {
        const Norm norm(gain, eps, Rows(x).from(i), rows);
        norm.backward(Rows(dout).from(i), Floats{}, Rows(dx).from(i), gains[span], shifts[span]);
      });
    };
  });
  sum_rows(gains, spans.count, width, dgain.data);
  sum_rows(shifts, spans.count, width, dshift.data);
}

template struct Cpu<kIsa>;

}  // namespace fastrec
