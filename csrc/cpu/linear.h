// out = residual + dropout(relu(layer_norm(x) weight^T + bias)), where each step is optional, for one block
// of rows at a time.
//
// The weights of a narrow model fit in cache, so the cost of these steps done one by one is their trips
// to memory. Here a block of rows goes through all of them while it is in L1, and nothing in between is
// stored: backward normalises x again and makes the dropout mask again.
#pragma once

#include "norm.h"
#include "random.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// Those of a layer, or their gradients. Any may be absent, but not both weight and bias.
struct Weights {
  Floats weight, bias, gain, shift;
};

// The rows that a call works on, and how many of the batch's rows and spans come before them.
struct Portion {
  Spans spans;
  int64_t rows_before = 0, spans_before = 0;
};

// The rows first, first + 1, ... of a portion.
struct Run {
  int64_t first, rows;
  int64_t number, span;  // in the whole batch: the first row's, which dropout goes by, and its span
  bool opens;            // the span

  Rows of(Rows x) const { return x.data ? x.from(first) : x; }
};

// As `parallel`, with a worker(run, next) for each block of each span. `work` is the cost of a row, and
// `next` fetches the following block of the `matrices`.
template <class MakeWorker>
void each_run(Portion own, int64_t work, std::initializer_list<Floats> matrices, MakeWorker make_worker) {
  const Spans spans = own.spans;
  parallel(spans.count, spans.rows * work, [&] {
    return [&, worker = make_worker()](int64_t span) {
      spans.each_block(span, [&](int64_t first, int64_t rows) {
        Upcoming next;
        for (const Floats& x : matrices) next.add(x, first + rows, spans.block_at(first + rows), x.size[1]);
        worker(Run{first, rows, own.rows_before + first, own.spans_before + span, first == spans.begin(span)},
               next);
      });
    };
  });
}

struct Layer : Weights {
  double eps = 0;
  bool relu = false;
  Dropout dropout{{}, 0};
  bool keeps_norm = false;  // layer_norm(x) is an output too, in the columns after the others
  int64_t outs = weight ? weight.size[0] : bias.size[0], ins = weight ? weight.size[1] : outs;
  std::vector<UVec> col_keys = dropout.all_col_keys(outs);

  int64_t work() const { return weight ? ins * outs : ins * kMoveCost; }

  // Calls body(i, j, n, drop) for each vector of the outputs; drop(x) is its dropout.
  template <class Body>
  INLINE void each(Run run, Body body) const {
    const Dropout drop = dropout;  // copies, which no store can alias
    const UVec* const cols = col_keys.data();
    const int64_t width = outs;
    const auto walk = [&](auto dropper) INLINE {
      for (int64_t i = 0; i < run.rows; ++i)
        each_vector(width, [&](int64_t j, int n) INLINE { body(i, j, n, dropper(i, j)); });
    };
    if (!drop) return walk([](int64_t, int64_t) { return [](Vec x) { return x; }; });
    uint32_t keys[Spans::kBlock];
    for (int i = 0; i < run.rows; i += kLanes)
      store(keys + i, drop.row_key(UVec(kLane) + uint32_t(run.number + i)));
    walk([&](int64_t i, int64_t j) {
      return [&, i, j](Vec x) { return drop.select(keys[i] * cols[size_t(j) / kLanes], x * drop.rescale()); };
    });
  }
};

// What one thread needs for layers of up to `width` inputs and outputs.
struct Scratch {
  Buffer input, grad;

  explicit Scratch(int64_t width) : input(Spans::kBlock, width, false), grad(Spans::kBlock, width, false) {}
};

class LayerForward : public Layer {
 public:
  explicit LayerForward(Layer layer)
      : Layer(std::move(layer)), weight_t_(weight ? ins : 0, outs, outs % kLanes) {
    if (weight) transpose(weight, weight_t_, outs, ins);
  }

  // The matrices start at the run's first row. `residual` may be null.
  [[gnu::noinline]] void operator()(Run run, Rows x, Rows residual, Rows out, const Scratch& scratch,
                                    Upcoming& next) const {
    if (gain) {
      const Rows normed = keeps_norm ? out.from(0, outs) : Rows(scratch.input);
      Norm(gain, eps, x, run.rows).forward(shift, normed);
      x = normed;
    }
    if (weight) product(x, weight_t_, out, run.rows, outs, ins, &next), x = out;
    each(run, [=, shifts = bias.data, relu = relu](int64_t i, int64_t j, int n, auto drop) INLINE {
      Vec y = load(x[i] + j, n);
      if (shifts) y += load(shifts + j, n);
      y = drop(relu ? max(Vec{}, y) : y);
      store(out[i] + j, residual.data ? y + load(residual[i] + j, n) : y, n);
    });
  }

 private:
  Buffer weight_t_;
};

// Each span of rows sums the weights' gradients for itself.
class LayerBackward : public Layer {
 public:
  // A whole partial sum adds to a span's work, so spans are kept long.
  static Spans spans_of(int64_t rows) { return Spans(rows, 5 * Spans::kBlock); }

  LayerBackward(Layer layer, int64_t spans)
      : Layer(std::move(layer)),
        spans_(spans),
        weight_(weight ? outs : 0, ins, ins % kLanes),
        dweights_(weight ? spans * outs : 0, ins, false),
        dbiases_(spans, outs),
        dnorms_(2 * spans, ins) {
    if (weight) copy(weight, weight_, outs, ins);
  }

  // `out` is read only after a ReLU. `extra` is null, or with a norm is added to dx, and may be dx.
  [[gnu::noinline]] void operator()(Run run, Rows dout, Rows x, Rows out, Rows extra, Rows dx,
                                    const Scratch& scratch, Upcoming& next) const {
    const int64_t rows = run.rows, span = run.span;
    Rows grad = weight ? Rows(scratch.grad) : dx;
    if (relu)  // the output already shows what was dropped
      for (int64_t i = 0; i < rows; ++i)
        each_vector(outs, [=, rescale = dropout.rescale()](int64_t j, int n) INLINE {
          store(grad[i] + j, load(out[i] + j, n) <= 0 ? Vec{} : load(dout[i] + j, n) * rescale, n);
        });
    else if (weight && !dropout && dout.streams(outs))
      grad = dout;
    else
      each(run, [=](int64_t i, int64_t j, int n, auto drop)
                    INLINE { store(grad[i] + j, drop(load(dout[i] + j, n)), n); });
    sum_rows(grad, rows, outs, dbiases_[span], Write::add);
    if (!weight) return;

    const auto add_to_dweight = [&](Rows input) {
      const Write write = run.opens ? Write::assign : Write::add;
      product(transposed(grad), input, dweights_.from(span * outs), outs, whole_vectors(ins), rows, &next,
              write);
    };
    const Rows room = scratch.input;
    if (!gain) {
      add_to_dweight(x.streams(ins) ? x : (copy(x, room, rows, ins), room));
      return product(grad, weight_, dx, rows, ins, outs, &next);
    }
    const Norm norm(gain, eps, x, rows);
    norm.forward(shift, room);
    add_to_dweight(room);
    if (keeps_norm) copy(dout.from(0, outs), room, rows, ins);
    product(grad, weight_, room, rows, whole_vectors(ins), outs, &next,
            keeps_norm ? Write::add : Write::assign);
    norm.backward(room, extra, dx, dnorms_[2 * span], dnorms_[2 * span + 1]);
  }

  // One of `parts` shares of the sums over all spans.
  void finish(const Weights& grads, int64_t part, int64_t parts) const {
    const int64_t count = spans_;
    for (int64_t o = share(outs, part, parts); weight && o < share(outs, part + 1, parts); ++o)
      sum_rows({dweights_[o], outs * dweights_.pitch}, count, ins, grads.weight.row(o));
    if (part > 0) return;
    if (grads.bias) sum_rows(dbiases_, count, outs, grads.bias.data);
    if (!gain) return;
    sum_rows({dnorms_[0], 2 * dnorms_.pitch}, count, ins, grads.gain.data);
    sum_rows({dnorms_[1], 2 * dnorms_.pitch}, count, ins, grads.shift.data);
  }

  int64_t finishing_work() const { return spans_ * work() * kMoveCost; }

 private:
  int64_t spans_;
  Buffer weight_, dweights_, dbiases_, dnorms_;
};

// Layers that have met all of their spans, each with the place for its gradients.
using Finished = std::vector<std::pair<const LayerBackward*, Weights>>;

inline void finish(const Finished& layers) {
  int64_t work = 0;
  for (const auto& [layer, grads] : layers) work += layer->finishing_work();
  parallel(num_threads, work, [&, parts = num_threads] {
    return [&](int64_t part) {
      for (const auto& [layer, grads] : layers) layer->finish(grads, part, parts);
    };
  });
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
