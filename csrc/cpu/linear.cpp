// One layer of linear.h.
#include "linear.h"

namespace fastrec {
namespace {

// With large weights, a few rows are work enough for a second thread.
Spans at_least_two(Spans spans) { return spans.count > 1 ? spans : Spans(spans.rows, 12, 2); }

}  // namespace

template <Isa isa>
void Cpu<isa>::linear_forward(Floats x, Floats weight, Floats bias, Floats gain, Floats shift, double eps,
                              bool relu, Ints seed, double p, Floats residual, Floats out) {
  const LayerForward layer({{weight, bias, gain, shift}, eps, relu, {seed, p}});
  each_run({at_least_two(Spans(x.size[0]))}, layer.work(), {x, residual, out}, [&] {
    return [&, scratch = Scratch(gain ? layer.ins : 0)](Run run, Upcoming& next) {
      layer(run, run.of(x), run.of(residual), run.of(out), scratch, next);
    };
  });
}

template <Isa isa>
void Cpu<isa>::linear_backward(Floats dout, Floats x, Floats weight, Floats gain, Floats shift, double eps,
                               Floats relu_out, Ints seed, double p, Floats dx, Floats dweight, Floats dbias,
                               Floats dgain, Floats dshift) {
  const Spans spans = at_least_two(LayerBackward::spans_of(x.size[0]));
  const LayerBackward layer({{weight, {}, gain, shift}, eps, bool(relu_out), {seed, p}}, spans.count);
  each_run({spans}, 2 * layer.work(), {dout, relu_out, x, dx}, [&] {
    return [&, scratch = Scratch(std::max(layer.ins, layer.outs))](Run run, Upcoming& next) {
      layer(run, run.of(dout), run.of(x), run.of(relu_out), Floats{}, run.of(dx), scratch, next);
    };
  });
  finish({{&layer, {dweight, dbias, dgain, dshift}}});
}

template struct Cpu<kIsa>;

}  // namespace fastrec
