// out[i] = sum_j softmax_j(relu(queries[i] . values[j] + bias[i])) values[j], within each sequence.
//
// A sequence has few queries, so the lanes run along its tokens. For several queries its values are
// transposed once, and stay in L1; one or two read them in place. Backward makes the weights again.
// A thread takes whole sequences.
#include "checks.h"
#include "reduce.h"

namespace fastrec {
namespace {

constexpr int64_t kQueries = 16;  // at a time
constexpr int64_t kFew = 2;       // queries that do not pay for transposing

// The three steps of a lone query, on `rows` values x.

// to[j] = query . x[j], in whole vectors
[[gnu::noinline]] void dot_each(const float* query, Rows x, float* to, int64_t rows, int64_t width) {
  each_vector(rows, [&](int64_t j, int count) INLINE {
    const auto term = [&](int r, int64_t d, int n)
                          INLINE { return load(x[j + r] + d, n) * load(query + d, n); };
    store(to + j, row_sums(count, width, term));
  });
}

// V vectors of sum_j factors[j] x[j], of which the last has `tail` lanes.
template <int V>
[[gnu::noinline]] void weigh(const float* factors, Rows x, float* to, int64_t rows, int tail = kLanes) {
  constexpr int R = 8 / V;  // rows with sums of their own, since each FMA waits for the one before it
  Vec sums[8];
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) sums[i] = Vec{};
  int64_t j = 0;
  for (; j + R <= rows; j += R)
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const float* from = x[j + i / V] + i % V * kLanes;
      sums[i] += factors[j + i / V] * load(from);
      if (i * kLanes % kLine == 0) prefetch(from, rows * x.pitch);  // the next sequence's
    }
#pragma GCC unroll 8
  for (int v = 0; v < V; ++v) {
    Vec total = sums[v];
    for (int64_t rest = j; rest < rows; ++rest) total += factors[rest] * load(x[rest] + v * kLanes);
#pragma GCC unroll 8
    for (int r = 1; r < R; ++r) total += sums[r * V + v];
    store(to + v * kLanes, total, v == V - 1 ? tail : kLanes);
  }
}

// to[j] = a[j] u + b[j] v
[[gnu::noinline]] void two_outer_products(const float* a, const float* u, const float* b, const float* v,
                                          Rows to, int64_t rows, int64_t width) {
  for (int64_t j = 0; j < rows; ++j)
    each_overlapping(width, [&, aj = a[j], bj = b[j]](int64_t d, int n) INLINE {
      prefetch(to[j] + d, rows * to.pitch);
      store(to[j] + d, aj * load(u + d, n) + bj * load(v + d, n), n);
    });
}

struct Pool {
  Floats queries, bias, values;
  Ints query_offsets, offsets;
  int64_t longest, width = values.size[1];
  Buffer held{longest, width, width % kLanes != 0}, held_t{width, longest, false};
  Buffer weights{kQueries, longest, false}, scores{kQueries, longest, false};
  Rows own{nullptr, 0};  // the sequence's values, as a product can read them
  int64_t length = 0;
  bool few = false;

  // Calls body(first, count) for each block of a sequence's queries, with their weights made.
  template <class Body>
  void each_block(int64_t sequence, Body body) {
    const int64_t begin = query_offsets[sequence], end = query_offsets[sequence + 1];
    own = Rows(values).from(offsets[sequence]), length = offsets[sequence + 1] - offsets[sequence];
    few = end - begin <= kFew;
    if (width % kLanes || !(few || own.streams(width))) copy(own, held, length, width), own = held;
    if (!few) transpose(own, held_t, length, width);
    for (int64_t first = begin; first < end; first += kQueries) {
      const int64_t count = std::min(kQueries, end - first);
      times_values(Rows(queries).from(first), count, scores);
      for (int64_t i = 0; i < count; ++i) softmax(scores[i], bias[first + i], weights[i]);
      body(first, count);
    }
  }

  // to[i][j] = x[i] . values[j]
  void times_values(Rows x, int64_t count, Rows to) const {
    if (!few) return product(x, held_t, to, count, length, width);
    for (int64_t i = 0; i < count; ++i) dot_each(x[i], own, to[i], length, width);
  }

  // to[i] = sum_j factors[i][j] values[j]
  void mix(Rows factors, int64_t count, Rows to) const {
    if (!few) return product(factors, own, to, count, width, length);
    for (int64_t i = 0; i < count; ++i) {
      int64_t d = 0;
      for (; d + 8 * kLanes <= width; d += 8 * kLanes)
        weigh<8>(factors[i], own.from(0, d), to[i] + d, length);
      for (; d + 2 * kLanes <= width; d += 2 * kLanes)
        weigh<2>(factors[i], own.from(0, d), to[i] + d, length);
      for (; d < width; d += kLanes)
        weigh<1>(factors[i], own.from(0, d), to[i] + d, length, std::min<int64_t>(kLanes, width - d));
    }
  }

  void softmax(float* score, float shift, float* weight) const {
    const int64_t count = length;
    Vec high{}, total{};
    each_vector(count, [&](int64_t j, int n) INLINE {
      const Vec s = kLane < n ? max(Vec{}, load(score + j) + shift) : Vec{};
      high = max(high, s), store(score + j, s);
    });
    high = largest(high);
    each_vector(count, [&](int64_t j, int n) INLINE {
      const Vec e = kLane < n ? exp2((load(score + j) - high) * float(kLog2e)) : Vec{};
      total += e, store(weight + j, e);
    });
    const float share = 1 / sum(total);
    for (int64_t j = 0; j < count; j += kLanes) store(weight + j, load(weight + j) * share);
  }

  // Turns `scores` into their gradient, given that of the weights, and returns its sum.
  float unsoftmax(float* score, const float* weight, const float* dweight) const {
    Vec mean{}, total{};
    each_vector(length, [&](int64_t j, int n) { mean += load(weight + j) * load(dweight + j, n); });
    const float centre = sum(mean);
    each_vector(length, [&](int64_t j, int n) {
      const Vec d = load(score + j) > 0 ? load(weight + j) * (load(dweight + j, n) - centre) : Vec{};
      total += d, store(score + j, d);
    });
    return sum(total);
  }
};

// Calls make_body(pool) on each thread, and the result on each sequence.
template <class MakeBody>
void each_sequence(Floats queries, Floats bias, Floats values, Ints query_offsets, Ints offsets,
                   MakeBody make_body) {
  check_offsets(query_offsets, queries.size[0]);
  const int64_t longest = check_offsets(offsets, values.size[0]).second;
  const Spans spans(offsets.size[0] - 1, 1);
  int64_t pairs = 0;
  for (int64_t s = 0; s < spans.rows; ++s)
    pairs += (offsets[s + 1] - offsets[s] + kLanes) * (query_offsets[s + 1] - query_offsets[s] + 1);
  parallel(spans.count, pairs * (values.size[1] + kLanes) * kMoveCost / 2, [&] {
    return [&, pool = Pool{queries, bias, values, query_offsets, offsets, longest},
            body = make_body(longest)](int64_t span) mutable {
      for (int64_t s = spans.begin(span), end = spans.begin(span + 1); s < end; ++s) body(pool, s);
    };
  });
}

void zero_past(Floats x, Ints offsets) {
  const int64_t end = offsets[offsets.size[0] - 1];
  zero(Rows(x).from(end), x.size[0] - end, x.dims == 2 ? x.size[1] : 1);
}

}  // namespace

template <Isa isa>
void Cpu<isa>::dot_pool_forward(Floats queries, Floats bias, Floats values, Ints query_offsets, Ints offsets,
                                Floats out) {
  each_sequence(queries, bias, values, query_offsets, offsets, [&](int64_t) {
    return [&](Pool& p, int64_t sequence) {
      p.each_block(sequence,
                   [&](int64_t first, int64_t count) { p.mix(p.weights, count, Rows(out).from(first)); });
    };
  });
  zero_past(out, query_offsets);
}

template <Isa isa>
void Cpu<isa>::dot_pool_backward(Floats dout, Floats queries, Floats bias, Floats values, Ints query_offsets,
                                 Ints offsets, Floats dqueries, Floats dbias, Floats dvalues) {
  each_sequence(queries, bias, values, query_offsets, offsets, [&](int64_t longest) {
    return [&, dweights = Buffer(kQueries, longest, false), block = Buffer(kQueries, values.size[1])](
               Pool& p, int64_t sequence) {
      const Rows into = Rows(dvalues).from(offsets[sequence]);
      const int64_t width = p.width, length = offsets[sequence + 1] - offsets[sequence];
      const bool one = query_offsets[sequence + 1] - query_offsets[sequence] == 1;
      if (!one) zero(into, length, width);
      p.each_block(sequence, [&](int64_t first, int64_t count) {
        p.times_values(Rows(dout).from(first), count, dweights);
        for (int64_t i = 0; i < count; ++i)
          dbias[first + i] = p.unsoftmax(p.scores[i], p.weights[i], dweights[i]);
        p.mix(p.scores, count, Rows(dqueries).from(first));
        if (one)
          return two_outer_products(p.weights[0], dout.row(first), p.scores[0], queries.row(first), into,
                                    length, width);
        for (const auto& [factors, x] : {std::pair<Rows, Rows>(p.weights, dout), {p.scores, queries}}) {
          copy(x.from(first), block, count, width);
          product(transposed(factors), block, into, length, width, count, nullptr, Write::add);
        }
      });
    };
  });
  zero_past(dqueries, query_offsets), zero_past(dbias, query_offsets), zero_past(dvalues, offsets);
}

template struct Cpu<kIsa>;

}  // namespace fastrec
