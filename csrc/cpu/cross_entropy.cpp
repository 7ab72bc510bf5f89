// losses[i] = logsumexp_j(z[i][j]) - z[i][target[i]] with z = hidden weight^T + bias, and on request the
// gradients of sum_i factors[i] losses[i], with factors of 1 by default: three products in all, since no
// logit is made twice. `total` is the sum of the losses, or with `part` their mean; that gets 1 / their
// number.
//
// Rows come in blocks, one row in each lane, and all threads share a block by splitting the items. So each
// row of dweight has one writer, and only one block's exponentials exist at a time, in the caches.
// The first pass makes them chunk by chunk, below a running maximum, and multiplies them into dhidden while
// they are hot. Once the sums are known, the second pass adds to dweight; it rescales the block of hidden,
// which is smaller than a chunk of exponentials. The target's term, p - 1, is added apart from all this.
// With a small table the threads would meet too often, so each takes whole blocks and sums its own dweight.
//
// A `target_logit` takes the place of z[i][target[i]], which need not exist. Logits are in base 2.
// Row i leaves out each item j, other than its target, with since[groups[i]][j] <= i.
#include <cmath>

#include "checks.h"
#include "half.h"
#include "parallel.h"

namespace fastrec {
namespace {

constexpr int kRows = 64, kItems = 192;
constexpr int64_t kExpCost = 24;          // in multiply-adds
constexpr int64_t kSmallTable = 1 << 18;  // floats

struct Loss {
  Floats hidden;
  const Stored& weight;
  Floats bias, target_logit;
  Ints target, groups, since;
  int64_t ignored;
  Floats factors, losses, dhidden;
  bool alone;  // whether one thread does all of a block

  int64_t items = weight.size[0], width = weight.size[1], chunks = ceil_div(items, kItems);
  Spans spans{chunks, chunks < 4 ? 1 : 2, alone ? 1 : 64};
  int64_t height = std::min<int64_t>(kRows, hidden.size[0]);
  Buffer hidden_t{width, height};
  // Without gradients, the chunks of a span take turns in one place.
  Buffer exps{(dhidden ? chunks : spans.count) * kItems, height, false};
  Buffer tops{chunks, height}, totals{spans.count, height}, mixes{dhidden ? spans.count * width : 0, height};
  Window target_row{weight, 1};
  Buffer stats{4, kRows};
  float *const picked = stats[0], *const top = stats[1], *const total = stats[2], *const factor = stats[3];
  int64_t first = 0, count = 0, lanes = 0;  // the block at hand

  int64_t begin(int64_t span) const { return share(chunks, span, spans.count); }
  float factor_of(int64_t row) const { return factors ? factors[row] : 1; }
  int64_t size(int64_t chunk) const { return std::min<int64_t>(kItems, items - chunk * kItems); }

  // The blocks from `begin` to `end`, and their share of dweight and dbias.
  void run(int64_t begin, int64_t end, Rows dweight, float* dbias) {
    for (first = begin * kRows; first < end * kRows; first += kRows) {
      count = std::min<int64_t>(kRows, hidden.size[0] - first), lanes = whole_vectors(count);
      const int64_t work = lanes * items * width;
      transpose(Rows(hidden).from(first), hidden_t, count, width, kLog2e);
      parallel(spans.count, work + lanes * items * kExpCost, [&] {
        return [&, window = Window(weight, size(0))](int64_t span) { exponentiate(span, window); };
      });
      join();
      if (!dhidden) continue;
      const Write write = first > begin * kRows ? Write::add : Write::assign;
      parallel(spans.count, work, [&] {
        return [&, scaled = Buffer(height, width, false)](int64_t span) {
          spread(span, scaled, dweight, dbias, write);
        };
      });
      if (!target_logit) subtract_targets(dweight, dbias);
    }
  }

  void exponentiate(int64_t span, const Window& window) {
    for (int64_t chunk = begin(span); chunk < begin(span + 1); ++chunk) {
      const int64_t item = chunk * kItems, n = size(chunk);
      const Rows z = exps.from(dhidden ? item : span * kItems), rows = window.read(item, n);
      product(rows, hidden_t, z, n, lanes, width);
      for (int64_t j = 0; bias && j < n; ++j)
        for (int lane = 0; lane < lanes; lane += kLanes)
          store(z[j] + lane, load(z[j] + lane) + bias[item + j] * float(kLog2e));
      const auto each_target = [&](auto body) {
        for (int i = 0; i < count; ++i)
          if (const int64_t t = target[first + i]; item <= t && t < item + n) body(i, z[t - item][i]);
      };
      each_target([&](int i, float& logit) {
        picked[i] = logit;
        if (target_logit) logit = -kInf;
      });
      if (groups) exclude(z, item, n);

      // With a constant number of vectors, their maxima and sums stay in registers.
      if (lanes == kLanes)
        soften(z, span, chunk, 1);
      else
        lanes == kRows ? soften(z, span, chunk, kRows / kLanes) : soften(z, span, chunk, lanes / kLanes);
      each_target([](int, float& e) { e = 0; });
      const Write write = chunk == begin(span) ? Write::assign : Write::add;
      if (dhidden) product(transposed(rows), z, mixes.from(span * width), width, lanes, n, nullptr, write);
    }
  }

  // From a chunk's logits to exponentials. It goes row by row: the lines of a column compete for L1.
  INLINE void soften(Rows z, int64_t span, int64_t chunk, int vectors) {
    const int64_t n = size(chunk);
    const bool opens = chunk == begin(span);
    const auto before = [&](int v) { return opens ? splat(kLowest) : load(tops[chunk - 1] + v * kLanes); };
    Vec high[kRows / kLanes], mass[kRows / kLanes] = {};
    for (int v = 0; v < vectors; ++v) high[v] = before(v);
    for (int64_t j = 0; j < n; ++j)
      for (int v = 0; v < vectors; ++v) high[v] = max(load(z[j] + v * kLanes), high[v]);
    for (int64_t j = 0; j < n; ++j)
      for (int v = 0; v < vectors; ++v) {
        const Vec e = exp2(load(z[j] + v * kLanes) - high[v]);
        mass[v] += e, store(z[j] + v * kLanes, e);
      }
    for (int v = 0, lane = 0; v < vectors; ++v, lane += kLanes) {
      const Vec fade = exp2(before(v) - high[v]);
      store(tops[chunk] + lane, high[v]);
      store(totals[span] + lane, opens ? mass[v] : load(totals[span] + lane) * fade + mass[v]);
      if (dhidden && !opens && lanes_above(high[v], before(v)))
        scale_lanes(mixes.from(span * width, lane), width, fade);
    }
  }

  // The rows of a group usually follow each other, so its line of `since` is read once for all of them.
  void exclude(Rows z, int64_t item, int64_t n) const {
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && groups[first + end] == groups[first + begin]) ++end;
      const int64_t* from = since.row(groups[first + begin]) + item;
      for (int64_t j = 0; j < n; ++j) {
        if (from[j] >= first + end) continue;
        for (int64_t i = std::max(from[j], first + begin) - first; i < end; ++i)
          if (target[first + i] != item + j) z[j][i] = -kInf;
      }
    }
  }

  // From the spans' sums to the losses, and to the softmax's part of dhidden.
  void join() {
    const auto top_of = [&](int64_t span, int lane) { return load(tops[begin(span + 1) - 1] + lane); };
    for (int i = 0; target_logit && i < count; ++i) picked[i] = target_logit[first + i] * kLog2e;
    for (int lane = 0; lane < lanes; lane += kLanes) {
      const Vec given = target_logit ? load(picked + lane) : splat(-kInf);
      Vec high = max(given, splat(kLowest));
      for (int64_t s = 0; s < spans.count; ++s) high = max(top_of(s, lane), high);
      Vec mass = exp2(given - high);
      for (int64_t s = 0; s < spans.count; ++s) mass += load(totals[s] + lane) * exp2(top_of(s, lane) - high);
      store(top + lane, high), store(total + lane, mass);
    }
    for (int i = 0; i < count; ++i) {
      const bool counts = target[first + i] != ignored;
      losses[first + i] = counts ? (top[i] - picked[i] + std::log2(total[i])) / kLog2e : 0;
      factor[i] = counts ? factor_of(first + i) / total[i] : 0;
    }
    if (!dhidden) return;
    for (int64_t s = 0; s < spans.count; ++s)
      for (int lane = 0; lane < lanes; lane += kLanes) {
        const Vec part = to_gradient(top_of(s, lane), lane);
        for (int64_t d = 0; d < width; ++d)
          store(mixes[d] + lane,
                load(mixes[s * width + d] + lane) * part + (s ? load(mixes[d] + lane) : Vec{}));
      }
    transpose(mixes, Rows(dhidden).from(first), width, count);
  }

  // What turns exponentials below `high` into the gradient of their logits.
  Vec to_gradient(Vec high, int lane) const { return load(factor + lane) * exp2(high - load(top + lane)); }

  void spread(int64_t span, Rows scaled, Rows dweight, float* dbias, Write write) {
    for (int64_t chunk = begin(span); chunk < begin(span + 1); ++chunk) {
      const int64_t item = chunk * kItems, n = size(chunk);
      float parts[kRows];
      for (int lane = 0; lane < lanes; lane += kLanes)
        store(parts + lane, to_gradient(load(tops[chunk] + lane), lane));
      for (int i = 0; i < count; ++i) copy(Rows(hidden).from(first + i), scaled.from(i), 1, width, parts[i]);
      product(exps.from(item), scaled, dweight.from(item), n, width, count, nullptr, write);
      for (int64_t j = item; dbias && j < item + n; ++j) {
        Vec dot{};
        each_vector(count, [&](int64_t i, int m) { dot += load(exps[j] + i, m) * load(parts + i, m); });
        dbias[j] = sum(dot) + (write == Write::add ? dbias[j] : 0);
      }
    }
  }

  void subtract_targets(Rows dweight, float* dbias) {
    const auto subtract = [&](float* from, const float* x, float times) {
      each_vector(width,
                  [&](int64_t j, int n) { store(from + j, load(from + j, n) - load(x + j, n) * times, n); });
    };
    for (int64_t i = first; i < first + count; ++i) {
      if (target[i] == ignored) continue;
      const float miss = -factor_of(i) * std::expm1(-losses[i]);  // times 1 - p, which may be tiny
      subtract(dhidden.row(i), target_row.read(target[i], 1).data, miss);
      subtract(dweight[target[i]], hidden.row(i), miss);
      if (dbias) dbias[target[i]] -= miss;
    }
  }
};

// make(alone) gives a Loss.
template <class Make>
void run(int64_t rows, const Stored& weight, Floats dweight, Floats dbias, Make make) {
  const int64_t items = weight.size[0], width = weight.size[1], blocks = ceil_div(rows, kRows);
  // A table of a few chunks cannot be split, so there even two blocks are shared out.
  const bool few = items < 4 * kItems;
  const Spans spans(blocks, few ? 1 : 2, 8);
  if (items * width > kSmallTable || spans.count < (few ? 2 : 4))
    return make(false).run(0, blocks, dweight, dbias.data);

  const Buffer dweights(dweight ? spans.count * items : 0, width, false);
  const Buffer dbiases(spans.count, dbias ? items : 0, false);
  parallel(spans.count, rows * (items + kMoveCost) * (width + kExpCost), [&] {
    return [&, loss = make(true)](int64_t span) mutable {
      loss.run(spans.begin(span), spans.begin(span + 1), dweights.from(dweight ? span * items : 0),
               dbias ? dbiases[span] : nullptr);
    };
  });
  if (!dweight) return;
  parallel_rows(items, spans.count * width * kMoveCost, [&](int64_t j) {
    sum_rows({dweights[j], items * dweights.pitch}, spans.count, width, dweight.row(j));
  });
  if (dbias) sum_rows(dbiases, spans.count, items, dbias.data);
}

}  // namespace

template <Isa isa>
void Cpu<isa>::linear_cross_entropy(Floats hidden, Stored weight, Floats bias, Floats target_logit,
                                    Ints target, Ints groups, Ints since, int64_t ignored, Floats factors,
                                    Floats losses, Floats total, Floats part, Floats dhidden, Floats dweight,
                                    Floats dbias) {
  if (!target_logit) check_ids("target", target, weight.size[0], ignored);
  if (groups) check_ids("groups", groups, since.size[0]);
  run(hidden.size[0], weight, dweight, dbias, [&](bool alone) {
    return Loss{hidden, weight,  bias,    target_logit, target,  groups,
                since,  ignored, factors, losses,       dhidden, alone};
  });
  double all = 0;
  int64_t counted = 0;
  for (int64_t i = 0; i < hidden.size[0]; ++i) all += losses[i], counted += target[i] != ignored;
  counted = std::max<int64_t>(counted, 1);
  if (part) *part.data = 1.0 / counted, all /= counted;
  if (total) *total.data = all;
}

template struct Cpu<kIsa>;

}  // namespace fastrec
