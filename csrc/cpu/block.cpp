// The passes of block.h, and one block as a kernel.
#include "block.h"

#include "checks.h"

namespace fastrec {
inline namespace FASTREC_ISA {

Weights Absorbed::with_norm(const Weights& w) const {
  return {{both.data, 2, {2 * dim, dim}, {both.pitch, 1}}, {biases.data, 1, {2 * dim}, {1}}, w.gain, w.shift};
}

// Part 0 of qkv, the queries', or part 2, with its bias as one more column.
Buffer Absorbed::joined(const Weights& qkv, int part) const {
  Buffer w(dim, dim + 1);
  copy(Rows(qkv.weight).from(part * dim), w, dim, dim);
  for (int64_t i = 0; i < dim; ++i) w[i][dim] = qkv.bias[part * dim + i];
  return w;
}

void Absorbed::multiply(const BlockWeights& w) const {
  const Rows keys = Rows(w.qkv.weight).from(dim);
  product(transposed(keys), joined(w.qkv, 0), both, dim, dim + 1, dim);
  product(Rows(w.merge.weight), joined(w.qkv, 2), both.from(dim), dim, dim + 1, dim);
  for (int64_t i = 0; i < 2 * dim; ++i) biases[0][i] = both[i][dim];
}

void Absorbed::spread(const BlockWeights& w, const BlockWeights& grads) const {
  for (int64_t i = 0; i < 2 * dim; ++i) both[i][dim] = biases[0][i];
  std::fill_n(&grads.qkv.bias[dim], dim, 0.f);  // the keys' bias has no gradient
  parallel(2, 4 * dim * dim * dim, [&] {
    return [&, d = Buffer(dim, dim + 1), turned = Buffer(dim + 1, dim)](int64_t values) {
      const int part = 2 * values;
      const Rows own = both.from(values * dim), keys = Rows(w.qkv.weight).from(dim);
      product(values ? transposed(w.merge.weight) : keys, own, d, dim, dim + 1, dim);
      copy(d, Rows(grads.qkv.weight).from(part * dim), dim, dim);
      for (int64_t i = 0; i < dim; ++i) grads.qkv.bias[part * dim + i] = d[i][dim];
      const Buffer factor = joined(w.qkv, part);
      transpose(values ? Rows(factor) : own, turned, dim, dim + 1);
      const Rows to = values ? Rows(grads.merge.weight) : Rows(grads.qkv.weight).from(dim);
      product(values ? own : Rows(factor), turned, to, dim, dim, dim + 1);
    };
  });
}

// The outputs first, ..., end - 1 of the first layer.
static Layer some_outputs(const Layer& all, int64_t first, int64_t end) {
  const Weights w{slice(all.weight, first, end - first), slice(all.bias, first, end - first), all.gain,
                  all.shift};
  return {w, all.eps, false, {{}, 0}, all.keeps_norm && end == all.outs};
}

static void apply(const LayerForward& layer, Portion own, Floats x, Floats out) {
  each_run(own, layer.work(), {x, out}, [&] {
    return [&, scratch = Scratch(layer.ins)](Run run, Upcoming& next) {
      layer(run, run.of(x), Floats{}, run.of(out), scratch, next);
    };
  });
}

BlockForward::BlockForward(const BlockPlan& plan, bool last)
    : plan_(plan),
      project_(some_outputs(plan.project(), last ? plan.dim : 0, plan.project().outs)),
      merge_(plan.merge()),
      hidden_(plan.hidden()),
      output_(plan.output()) {
  if (last) ask_.emplace(some_outputs(plan.project(), 0, plan.dim));
}

void BlockForward::operator()(Sequences own, Floats x, Kept given, Floats out) const {
  const BlockPlan& plan = plan_;
  const int64_t dim = plan.dim, rows = out.size[0];
  const Ints offsets = own.offsets;
  const Matrix qkv(x.size[0], 3 * dim, given.qkv), mixed(rows, dim, given.mixed),
      lse(plan.heads, rows, given.lse);
  const Kept kept{*qkv, *mixed, *lse, given.middle, given.hidden};
  const auto attend = [&](Floats q, Ints q_offsets) {
    Cpu<kIsa>::attention_forward(plan.by_head(q), plan.part(*qkv, 1), plan.part(*qkv, 2), q_offsets, offsets,
                                 0, plan.causal, plan.decay, plan.scale, plan.attention_seed(own), plan.p,
                                 plan.by_head(*mixed), *lse);
  };
  if (!ask_) {
    apply(project_, own, x, *qkv);
    attend(*qkv, offsets);
    return finish(own, x, kept, out);
  }

  // Every token gives a key and a value, but only a sequence's last one asks.
  const Matrix ends(rows, dim), q(rows, dim);
  std::vector<int64_t> each(rows + 1);
  for (int64_t s = 0; s < rows; ++s) {
    if (offsets[s] < offsets[s + 1])
      std::copy_n(x.row(offsets[s + 1] - 1), dim, (*ends).row(s));
    else
      std::fill_n((*ends).row(s), dim, 0.f);
    each[s + 1] = s + 1;
  }
  Floats rest = *qkv;
  rest.data += dim, rest.size[1] -= dim;
  apply(project_, own, x, rest);
  apply(*ask_, {Spans(rows)}, *ends, *q);
  attend(*q, {each.data(), 1, {rows + 1}, {1}});
  finish({Spans(rows)}, *ends, kept, out);
  for (int64_t s = 0; s < rows; ++s)
    if (offsets[s] == offsets[s + 1]) std::fill_n(out.row(s), dim, 0.f);
}

// The last stage. Of what is not kept, no more than a run ever exists.
void BlockForward::finish(Portion own, Floats x, Kept kept, Floats out) const {
  each_run(own, merge_.work() + 2 * hidden_.work(), {kept.mixed, x, kept.middle, kept.hidden, out}, [&] {
    return [&, scratch = Scratch(plan_.dim), room = Buffer(Spans::kBlock, plan_.wide, false)](
               Run run, Upcoming& next) {
      const Rows middle = kept.middle ? run.of(kept.middle) : Rows(scratch.grad);
      const Rows hidden = kept.hidden ? run.of(kept.hidden) : Rows(room);
      merge_(run, run.of(kept.mixed), run.of(x), middle, scratch, next);
      hidden_(run, middle, Floats{}, hidden, scratch, next);
      output_(run, hidden, middle, run.of(out), scratch, next);
    };
  });
}

BlockBackward::BlockBackward(const BlockPlan& plan, int64_t spans)
    : plan_(plan),
      project_(plan.project(), spans),
      merge_(plan.merge(), spans),
      hidden_(plan.hidden(), spans),
      output_(plan.output(), spans) {}

void BlockBackward::operator()(Sequences own, Floats dout, Floats x, Kept kept, Floats dx) const {
  const BlockPlan& plan = plan_;
  const Matrix dmixed(x.size[0], plan.dim), dqkv(x.size[0], 3 * plan.dim);
  const Rows none = Floats{};

  // dx holds the gradient of `middle` until the first stage adds to it.
  const Floats merged = plan.absorbs ? Floats{} : kept.mixed;
  each_run(own, 2 * (merge_.work() + 2 * hidden_.work()),
           {dout, kept.hidden, kept.middle, dx, merged, *dmixed}, [&] {
             return [&, scratch = Scratch(std::max(plan.dim, plan.wide)),
                     dh = Buffer(Spans::kBlock, plan.wide, false)](Run run, Upcoming& next) {
               output_(run, run.of(dout), run.of(kept.hidden), none, none, dh, scratch, next);
               hidden_(run, dh, run.of(kept.middle), run.of(kept.hidden), run.of(dout), run.of(dx), scratch,
                       next);
               merge_(run, run.of(dx), run.of(kept.mixed), none, none, run.of(*dmixed), scratch, next);
             };
           });

  Cpu<kIsa>::attention_backward(plan.by_head(*dmixed), plan.part(kept.qkv, 0), plan.part(kept.qkv, 1),
                                plan.part(kept.qkv, 2), plan.by_head(kept.mixed), kept.lse, own.offsets,
                                own.offsets, 0, plan.causal, plan.decay, plan.scale, plan.attention_seed(own),
                                plan.p, plan.part(*dqkv, 0), plan.part(*dqkv, 1), plan.part(*dqkv, 2));

  each_run(own, 2 * project_.work(), {*dqkv, x, dx}, [&] {
    return [&, scratch = Scratch(3 * plan.dim)](Run run, Upcoming& next) {
      project_(run, run.of(*dqkv), run.of(x), none, run.of(dx), run.of(dx), scratch, next);
    };
  });
}

Finished BlockBackward::layers(const BlockWeights& grads) const {
  // The layer has its own copy of the absorbed weights, so their place is free for the gradient.
  const Weights dproject = plan_.absorbs ? plan_.absorbed.with_norm(grads.qkv) : grads.qkv;
  return {{&project_, dproject}, {&merge_, grads.merge}, {&hidden_, grads.hidden}, {&output_, grads.output}};
}

void BlockBackward::spread(const BlockWeights& grads) const {
  if (plan_.absorbs) plan_.absorbed.spread(plan_.w, grads);
}

}  // namespace FASTREC_ISA

// `kept` is empty, or has the members of Kept.
template <Isa isa>
void Cpu<isa>::block_forward(Floats x, List weights, Ints offsets, int64_t, int64_t heads, bool causal,
                             double decay, double eps1, double eps2, Ints seeds, double p, bool last,
                             Floats out, List kept) {
  const Offsets checked(offsets, x.size[0]);
  const BlockPlan plan({heads, causal, decay, eps1, eps2, p}, weights.data(), seeds);
  kept.resize(5);
  BlockForward(plan, last)({{Spans(x.size[0])}, *checked}, x, {kept[0], kept[1], kept[2], kept[3], kept[4]},
                           out);
}

template <Isa isa>
void Cpu<isa>::block_backward(Floats dout, Floats x, List weights, List kept, Ints offsets, int64_t,
                              int64_t heads, bool causal, double decay, double eps1, double eps2, Ints seeds,
                              double p, Floats dx, List gradients) {
  const Offsets checked(offsets, x.size[0]);
  const BlockPlan plan({heads, causal, decay, eps1, eps2, p}, weights.data(), seeds);
  const Spans spans = LayerBackward::spans_of(x.size[0]);
  const BlockBackward pass(plan, spans.count);
  pass({{spans}, *checked}, dout, x, {kept[0], kept[1], kept[2], kept[3], kept[4]}, dx);
  const BlockWeights grads(gradients.data());
  finish(pass.layers(grads));
  pass.spread(grads);
}

template struct Cpu<kIsa>;

}  // namespace fastrec
