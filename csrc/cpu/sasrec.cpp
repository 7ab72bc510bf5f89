// The whole of SASRec in one call: norm(blocks(embed(items, ages))), and then
//   sasrec_last: each sequence's last state, for serving;
//   sasrec_bce:  the mean of softplus(-state . target) + softplus(state . negative), and all its gradients.
// The batch is cut into parts of a few whole sequences. A thread takes a part through every layer, and for
// the loss back again, so its activations stay in that core's cache and no thread waits between layers.
// The arithmetic is that of the other kernels, called on the part's rows.
#include <numeric>

#include "block.h"
#include "checks.h"
#include "scatter.h"

namespace fastrec {
namespace {

constexpr int64_t kPart = 96;  // tokens, at least

// The weights or their gradients, in the order of ops/sasrec.py.
struct Model {
  const List& all;
  Floats table = all[0], places = all[1], gain = all[2], shift = all[3];
  int64_t depth = (all.size() - 4) / BlockWeights::kCount, dim = table.size[1];

  int64_t work(int64_t tokens) const { return tokens * depth * dim * dim; }
  const Floats* block(int64_t b) const { return &all[4 + b * BlockWeights::kCount]; }
};

// The sequences first, first + 1, ..., which hold `tokens` tokens from `start` on.
struct Part {
  int64_t first, start, tokens;
  std::vector<int64_t> offsets;

  int64_t sequences() const { return offsets.size() - 1; }
  template <class T>
  View<T> of(View<T> by_token) const {
    return slice(by_token, start, tokens);
  }
  Sequences as(Spans spans, int64_t index = 0) {
    return {{spans, start, index}, {offsets.data(), 1, {sequences() + 1}, {1}}};
  }
};

// Parts of about equal work, and no more than the power of two from `most` on. A sequence goes to the part
// that its middle falls in.
std::vector<Part> cut(Ints offsets, int64_t dim, int64_t most) {
  const int64_t sequences = offsets.size[0] - 1, count = Spans(offsets[sequences], kPart, most).count;
  const auto cost = [&](int64_t s) {  // attention equals the layers at a length of about 4 dim
    const double length = offsets[s + 1] - offsets[s];
    return length * (length + 4 * dim);
  };
  double total = 0, done = 0;
  for (int64_t s = 0; s < sequences; ++s) total += cost(s);
  std::vector<Part> parts;
  for (int64_t s = 0, open = 0; s < sequences; done += cost(s++)) {
    const int64_t own = cost(s) ? count * (done + cost(s) / 2) / total : open;
    if (s == 0 || (own > open && parts.back().tokens)) parts.push_back({s, offsets[s], 0, {0}});
    open = own;
    Part& part = parts.back();
    part.offsets.push_back(part.tokens = offsets[s + 1] - part.start);
  }
  return parts;
}

// Each block's plan and passes, arranged by the threads side by side.
struct Blocks {
  struct Passes {
    BlockPlan plan;
    BlockForward forward;
    std::optional<BlockBackward> backward;

    Passes(BlockOptions options, const Floats* weights, Ints seeds, bool last)
        : plan(options, weights, seeds), forward(plan, last) {}
  };
  std::vector<std::optional<Passes>> all;

  // Without `parts` to go back through, the last block gives last states.
  Blocks(const Model& model, BlockOptions options, Ints seeds, int64_t parts, int64_t work)
      : all(model.depth) {
    parallel(model.depth, work, [&] {
      return [&](int64_t b) {
        const Ints own = slice(seeds, 1 + b * options.kSeeds, options.kSeeds);
        all[b].emplace(options, model.block(b), own, !parts && b + 1 == model.depth);
        if (parts) all[b]->backward.emplace(all[b]->plan, parts);
      };
    });
  }

  const Passes& operator[](int64_t b) const { return *all[b]; }
};

// What a thread keeps of one block while it goes through a part.
struct Activations {
  Matrix qkv, mixed, lse, middle, hidden, out;

  Activations(const BlockPlan& plan, int64_t n)
      : qkv(n, 3 * plan.dim),
        mixed(n, plan.dim),
        lse(plan.heads, n),
        middle(n, plan.dim),
        hidden(n, plan.wide),
        out(n, plan.dim) {}
  Kept kept() const { return {*qkv, *mixed, *lse, *middle, *hidden}; }
};

// Replaces each token's two scores by the gradient of `share` times its loss. -> the sum of those losses.
double bce(Floats scores, View<bool> real, float share) {
  double total = 0;
  for (int64_t i = 0; i < scores.size[0]; ++i)
    for (const int negative : {0, 1}) {
      const float sign = negative ? 1 : -1, weight = negative ? real[i] : 1;
      const float z = sign * scores.row(i)[negative], small = std::exp(-std::abs(z));
      total += weight * ((z < 0 ? 0 : z) + std::log1p(small));
      scores.row(i)[negative] = sign * weight * share * (z < 0 ? small : 1) / (1 + small);
    }
  return total;
}

}  // namespace

template <Isa isa>
void Cpu<isa>::sasrec_last(Ints items, Ints ages, Ints offsets, List weights, int64_t heads, bool causal,
                           double decay, double eps1, double eps2, double eps, double scale, Floats out) {
  const Model model{weights};
  const int64_t dim = model.dim, work = model.work(items.size[0]);
  std::vector<Part> parts = cut(*Offsets(offsets, items.size[0]), dim, items.size[0]);
  const Blocks blocks(model, {heads, causal, decay, eps1, eps2}, {}, 0, work);
  parallel(parts.size(), work, [&] {
    return [&](int64_t index) {
      Part& part = parts[index];
      const Matrix x(part.tokens, dim), ends(part.sequences(), dim);
      embed_forward(model.table, part.of(items), model.places, part.of(ages), scale, {}, 0, *x);
      for (int64_t b = 0; b < model.depth; ++b)
        blocks[b].forward(part.as(Spans(part.tokens)), *x, {}, b + 1 < model.depth ? *x : *ends);
      layer_norm_forward(*ends, model.gain, model.shift, eps, slice(out, part.first, part.sequences()));
    };
  });
}

// The table's gradient has three terms for each token, for the rows `ids`. With `sparse` they are grads[0].
template <Isa isa>
void Cpu<isa>::sasrec_bce(Ints items, Ints ages, Ints offsets, List weights, int64_t heads, bool causal,
                          double decay, double eps1, double eps2, double eps, double scale, Ints targets,
                          Ints negatives, View<bool> real, Ints seeds, double p, double factor, bool sparse,
                          Floats loss, Ints ids, List gradients) {
  const Model model{weights}, grads{gradients};
  const int64_t tokens = items.size[0], dim = model.dim, depth = model.depth, places = model.places.size[0];
  check_offsets(offsets, tokens);
  if (offsets[offsets.size[0] - 1] < tokens)
    throw std::invalid_argument("offsets must end at the last token");
  // Each part has its own sum of the blocks' gradients, so a large model gets fewer.
  std::vector<Part> parts = cut(offsets, dim, std::clamp<int64_t>((1 << 19) / (depth * dim * dim), 16, 64));
  const int64_t count = parts.size(), work = 3 * model.work(tokens);
  const Blocks blocks(model, {heads, causal, decay, eps1, eps2, p}, seeds, count, work);
  const Matrix terms(3 * tokens, dim, sparse ? grads.table : Floats{});
  // Each part's gradients of the places, the gain and the shift.
  const Matrix others(count * (places + 2), dim);
  std::vector<double> losses(count);

  parallel(count, work, [&] {
    return [&](int64_t index) {
      Part& part = parts[index];
      const int64_t n = part.tokens, first = 3 * part.start, other = index * (places + 2);
      const Sequences own = part.as(Spans(n, n), index);
      const auto seed = [&] { return Skipped(slice(seeds, 0, 1), part.start); };
      const Ints picks{&ids[first + n], 2, {n, 2}, {2, 1}};
      for (int64_t i = 0; i < n; ++i) {
        ids[first + i] = items[part.start + i];
        picks.row(i)[0] = targets[part.start + i], picks.row(i)[1] = negatives[part.start + i];
      }

      const Matrix embedded(n, dim), states(n, dim), scores(n, 2), dstates(n, dim);
      std::vector<Activations> kept;
      const auto input = [&](int64_t b) { return b ? *kept[b - 1].out : *embedded; };
      embed_forward(model.table, part.of(items), model.places, part.of(ages), scale, seed(), p, *embedded);
      for (int64_t b = 0; b < depth; ++b) {
        kept.emplace_back(blocks[b].plan, n);
        blocks[b].forward(own, input(b), kept[b].kept(), *kept[b].out);
      }
      layer_norm_forward(input(depth), model.gain, model.shift, eps, *states);
      gather_dot_forward(*states, model.table, picks, *scores);
      losses[index] = bce(*scores, part.of(real), factor / tokens);

      gather_dot_backward(*scores, *states, model.table, picks, true, *dstates,
                          slice(*terms, first + n, 2 * n));
      const Floats dx = *states;
      layer_norm_backward(*dstates, input(depth), model.gain, eps, dx, slice(*others, other + places, 1),
                          slice(*others, other + places + 1, 1));
      for (int64_t b = depth - 1; b >= 0; --b) (*blocks[b].backward)(own, dx, input(b), kept[b].kept(), dx);
      embed_backward(dx, {}, part.of(ages), scale, seed(), p, slice(*terms, first, n),
                     slice(*others, other, places));
    };
  });

  *loss.data = std::accumulate(losses.begin(), losses.end(), 0.0) * factor / tokens;
  parallel(depth, work, [&] {
    return [&](int64_t b) {
      const BlockWeights own(grads.block(b));
      finish(blocks[b].backward->layers(own));
      blocks[b].backward->spread(own);
    };
  });
  parallel_rows(places + 2, count * dim * kMoveCost, [&](int64_t i) {
    float* const to = i < places ? grads.places.row(i) : i == places ? grads.gain.data : grads.shift.data;
    sum_rows({(*others).row(i), (places + 2) * (*others).stride[0]}, count, dim, to);
  });
  if (!sparse)
    scatter(grads.table, ids, 3 * tokens, [&](int64_t i) {
      return [from = (*terms).row(i)](int64_t j, int n) { return load(from + j, n); };
    });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
