// A transformer block, in three stages:
//   qkv = linear(norm(x));  mixed = attention(qkv);
//   middle = x + dropout(merge(mixed)), hidden = dropout(relu(linear(norm(middle)))),
//   out = middle + dropout(linear(hidden)).
// In the last stage a run of tokens passes all three layers while it is in cache, in either direction.
//
// With one head, two of the six square matrices can be absorbed into the others. With n = norm(x),
//   q . k = (Wk^T q) . n + what is the same for every key,  and  merge(P v) = P (Wm v) + its bias.
// So n itself serves as the keys, and the queries and values come from two products of weights. That spares
// each token a third of the layers' arithmetic.
//
// A pass arranges the weights once. It can then be called for a whole batch, or by several threads for a part
// each.
#pragma once

#include <optional>

#include "linear.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// A matrix that Python has allocated, or else one for the length of a call.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t cols, Floats given = {})
      : own_(given ? 0 : rows, cols, false),
        view_(given ? given : Floats{own_.data, 2, {rows, cols}, {own_.pitch, 1}}) {}

  const Floats& operator*() const { return view_; }

 private:
  Buffer own_;
  Floats view_;
};

// The rows first, first + 1, ... of a matrix or a vector, if there is one.
template <class T>
View<T> slice(View<T> x, int64_t first, int64_t count) {
  if (x) x.data = x.row(first), x.size[0] = count;
  return x;
}

// A block's weights or their gradients, in the order of ops/block.py.
struct BlockWeights {
  static constexpr int kCount = 12;
  Weights qkv, merge, hidden, output;

  explicit BlockWeights(const Floats* w)
      : qkv{w[2], w[3], w[0], w[1]},
        merge{w[4], w[5]},
        hidden{w[8], w[9], w[6], w[7]},
        output{w[10], w[11]} {}
};

struct BlockOptions {
  static constexpr int kSeeds = 4;
  int64_t heads;
  bool causal;
  double decay, eps1, eps2, p = 0;
};

// Whole sequences, whose checked offsets count from the portion's first row.
struct Sequences : Portion {
  Ints offsets;
};

// What backward needs of forward. Forward alone does without `middle` and `hidden`.
struct Kept {
  Floats qkv, mixed, lse, middle, hidden;
};

// The queries' and values' layer after absorption, or its gradient. The bias is the column after the weight.
struct Absorbed {
  int64_t dim;
  Buffer both{2 * dim, dim + 1}, biases{1, 2 * dim};

  Weights with_norm(const Weights& w) const;
  void multiply(const BlockWeights& w) const;
  // From this gradient to those of the factors.
  void spread(const BlockWeights& w, const BlockWeights& grads) const;

 private:
  Buffer joined(const Weights& qkv, int part) const;
};

// What forward and backward agree on.
struct BlockPlan : BlockOptions {
  BlockWeights w;
  Ints seeds;
  int64_t dim = w.qkv.weight.size[1], wide = w.hidden.weight.size[0], width = dim / heads;
  double scale = std::pow(width, -0.5);
  bool absorbs = heads == 1;  // also for a few tokens, or a result would depend on its batch
  Absorbed absorbed{absorbs ? dim : 0};

  BlockPlan(BlockOptions options, const Floats* weights, Ints seeds)
      : BlockOptions(options), w(weights), seeds(seeds) {
    if (absorbs) absorbed.multiply(w);
  }

  Layer project() const {
    return {absorbs ? absorbed.with_norm(w.qkv) : w.qkv, eps1, false, {{}, 0}, absorbs};
  }
  Skipped attention_seed(Portion own) const { return {slice(seeds, 0, 1), own.rows_before * heads}; }
  Layer merge() const {
    return {absorbs ? Weights{{}, w.merge.bias} : w.merge, 0, false, {slice(seeds, 1, 1), p}};
  }
  Layer hidden() const { return {w.hidden, eps2, true, {slice(seeds, 2, 1), p}}; }
  Layer output() const { return {w.output, 0, false, {slice(seeds, 3, 1), p}}; }

  // q, k or v among the columns of qkv.
  Floats part(Floats qkv, int i) const { return by_head(qkv, (absorbs && i ? 3 - i : i) * dim); }
  Floats by_head(Floats y, int64_t col = 0) const {
    return {y.data + col, 3, {y.size[0], heads, width}, {y.stride[0], width, 1}};
  }
};

// With `last`, the output has a row for each sequence: its last token's, or zero. `out` may be `x`.
class BlockForward {
 public:
  BlockForward(const BlockPlan& plan, bool last);
  void operator()(Sequences own, Floats x, Kept kept, Floats out) const;

 private:
  void finish(Portion own, Floats x, Kept kept, Floats out) const;

  const BlockPlan& plan_;
  std::optional<LayerForward> ask_;  // the queries' rows of the first layer, where only last tokens need them
  LayerForward project_, merge_, hidden_, output_;
};

// `dx` may be `dout`.
class BlockBackward {
 public:
  BlockBackward(const BlockPlan& plan, int64_t spans);
  void operator()(Sequences own, Floats dout, Floats x, Kept kept, Floats dx) const;
  // Once every span has passed: `finish` these layers, then `spread`.
  Finished layers(const BlockWeights& grads) const;
  void spread(const BlockWeights& grads) const;

 private:
  const BlockPlan& plan_;
  LayerBackward project_, merge_, hidden_, output_;
};

}  // namespace FASTREC_ISA
}  // namespace fastrec
