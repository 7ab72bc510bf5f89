// out[s] = sum_j softmax_j(weight . relu(key[j] + query[s])) value[j], over the rows j of segment s's group.
//
// A thread takes a group with all its segments, a block of them at a time. So the group's rows come from
// memory once, and their gradients have one writer.
// A softmax does not see what all rows share, so for relu(k + q) a score takes max(k, -q) - max(0, -q),
// which stays small however large q is.
// Backward makes the weights again. With t = dscore where k + q > 0, it needs only the sums of t over rows
// (dq) and over segments (dk): dquery = weight dq, dkey = weight dk, and dweight = sum q dq + sum k dk.
#include <cmath>
#include <numeric>

#include "checks.h"
#include "half.h"
#include "pages.h"
#include "reduce.h"

namespace fastrec {
namespace {

constexpr int kSegments = 24;  // their queries and gradients stay in L1

// to[i][j] = the sum of term(i, d, x[j] from d on) over the vectors of a row, for i < count and j < rows.
template <class Term>
inline void reduce(Rows x, int64_t rows, int64_t width, int count, Rows to, Term term) {
  int64_t j = 0;
  for (; j + kLanes <= rows; j += kLanes)
    for (int i = 0; i < count; ++i)
      store(to[i] + j, row_sums(kLanes, width, [&](int r, int64_t d, int n) INLINE {
              return term(i, d, load(x[j + r] + d, n));
            }));
  for (; j < rows; ++j)
    for (int i = 0; i < count; ++i) {
      Vec acc{};
      each_vector(width, [&](int64_t d, int n) INLINE { acc += term(i, d, load(x[j] + d, n)); });
      to[i][j] = sum(acc);
    }
}

struct Pool {
  Pool(Floats query, const Stored& key, const Stored& value, Floats weight, Ints offsets, Ints groups)
      : query(query), key(key), value(value), weight(weight), offsets(offsets), groups(groups) {
    if (!groups) return;
    check_ids("groups", groups, num_groups);
    // A counting sort. Filling `order` moves each group's end down to its beginning.
    begins.resize(num_groups + 1), order.resize(query.size[0]);
    for (size_t s = 0; s < order.size(); ++s) ++begins[groups[s]];
    std::partial_sum(begins.begin(), begins.end(), begins.begin());
    for (int64_t s = order.size() - 1; s >= 0; --s) order[--begins[groups[s]]] = s;
  }

  Floats query;
  const Stored &key, &value;
  Floats weight;
  Ints offsets, groups;
  std::vector<int64_t> begins, order;  // with `groups`: the segments, group by group

  int64_t width = key.size[1], value_width = value.size[1], num_groups = offsets.size[0] - 1;
  int64_t longest = check_offsets(offsets, key.size[0]).second;
  Spans spans{num_groups, 1};

  int64_t work(int64_t groups_moved) const {
    const int64_t rows = key.size[0] / std::max<int64_t>(num_groups, 1);
    return (query.size[0] * (rows + kMoveCost) * 4 + groups_moved * rows * kMoveCost) *
           (whole_vectors(width) + whole_vectors(value_width));
  }
  int64_t begin(int64_t g) const { return groups ? begins[g] : g; }
};

// One thread's block of segments, which share a group.
struct Block {
  const Pool& pool;
  int64_t width = pool.width, value_width = pool.value_width;
  int height = pool.groups ? kSegments : 1;
  Buffer probs{height, pool.longest, false}, w{1, width}, minus_q{height, width}, mix{height, value_width};
  Window key{pool.key, pool.longest}, value{pool.value, pool.longest};
  Rows keys{nullptr, 0}, values{nullptr, 0};
  int64_t first = 0, start = 0, rows = 0;
  int count = 0;

  explicit Block(const Pool& pool) : pool(pool) { copy(Rows(pool.weight.data, 0), w, 1, width); }

  int64_t segment(int i) const { return pool.groups ? pool.order[first + i] : first + i; }

  // Calls body(whether it is the group's first) for each block, and done(whether it had any) for each group.
  template <class Body, class Done>
  void each_block(int64_t span, Body body, Done done) {
    for (int64_t g = pool.spans.begin(span), last = pool.spans.begin(span + 1); g < last; ++g) {
      start = pool.offsets[g], rows = pool.offsets[g + 1] - start;
      const int64_t from = pool.begin(g), end = pool.begin(g + 1);
      if (from < end) keys = key.read(start, rows), values = value.read(start, rows);
      for (first = from; first < end; first += height) {
        count = std::min<int64_t>(height, end - first);
        body(first == from);
      }
      done(from < end);
    }
  }

  // Fills `probs`. `logs` gets their logarithms.
  void softmax(float* logs) {
    for (int i = 0; i < count; ++i) copy(Rows(pool.query).from(segment(i)), minus_q.from(i), 1, width, -1);
    reduce(keys, rows, width, count, probs, [q = Rows(minus_q), w = w[0]](int i, int64_t d, Vec k) INLINE {
      const Vec bar = load(q[i] + d);
      return (max(bar, k) - max(bar, Vec{})) * load(w + d);
    });
    for (int i = 0; i < count && rows > 0; ++i) {
      float* p = probs[i];
      std::fill(p + rows, p + whole_vectors(rows), -kInf);
      Vec high = splat(kLowest), mass{};
      for (int64_t d = 0; d < width; d += kLanes) mass += load(minus_q[i] + d) * 0;  // max drops its NaN
      for (int64_t j = 0; j < rows; j += kLanes) high = max(load(p + j), high);
      const float top = largest(high)[0];
      if (logs) std::copy_n(p, rows, logs);
      for (int64_t j = 0; j < rows; j += kLanes) {
        const Vec e = exp2((load(p + j) - top) * float(kLog2e));
        mass += e, store(p + j, e);
      }
      const float total = sum(mass);
      copy(probs.from(i), probs.from(i), 1, whole_vectors(rows), 1 / total);
      if (logs)
        std::transform(logs, logs + rows, logs,
                       [top, rest = std::log(total)](float s) { return s - top - rest; });
    }
  }
};

struct Forward : Block {
  using Block::Block;
  static constexpr int kChunk = 64;  // rows whose sum is made apart, so that long groups stay exact
  Buffer padded{value_width % kLanes ? kChunk : 0, value_width};

  void run(int64_t span, Floats out, Floats logs) {
    const auto mix_block = [&](bool) {
      softmax(logs ? logs.data + start : nullptr);
      if (!rows) zero(mix, count, value_width);
      for (int64_t j = 0; j < rows; j += kChunk) {
        const int64_t n = std::min<int64_t>(kChunk, rows - j);
        Rows v = values.from(j);
        if (value_width % kLanes) copy(v, padded, n, value_width), v = padded;
        product(probs.from(0, j), v, mix, count, value_width, n, nullptr, j ? Write::add : Write::assign);
      }
      for (int i = 0; i < count; ++i) copy(mix.from(i), Rows(out).from(segment(i)), 1, value_width);
    };
    each_block(span, mix_block, [](bool) {});
  }
};

// Of a contiguous matrix, or of none.
void zero_rows(const Stored& x, int64_t first, int64_t rows) {
  if (x) std::memset(x.row(first), 0, rows * x.size[1] * (x.half() ? 2 : 4));
}

struct Backward : Block {
  Backward(const Pool& pool, const Stored& dkey, const Stored& dvalue)
      : Block(pool), dkey(dkey), dvalue(dvalue) {}
  const Stored &dkey, &dvalue;
  Window dkeys{dkey, pool.longest}, dvalues{dvalue, pool.longest};
  Buffer dscores{height, pool.longest}, dq{height, width}, dw{1, width};

  void run(int64_t span, Floats dout, Floats dlogs, Floats dquery, float* dweight) {
    const auto unmix_block = [&](bool opens) {
      softmax(nullptr);
      for (int i = 0; i < count; ++i) copy(Rows(dout).from(segment(i)), mix.from(i), 1, value_width);
      reduce(values, rows, value_width, count, dscores,
             [dout = Rows(mix)](int i, int64_t d, Vec v) INLINE { return v * load(dout[i] + d); });
      for (int i = 0; i < count; ++i)
        through_softmax(probs[i], dscores[i], dlogs ? dlogs.data + start : nullptr);
      if (dvalue)
        product(transposed(probs), mix, dvalues.at(start), rows, value_width, count, nullptr,
                opens ? Write::assign : Write::add);

      zero(dq, count, whole_vectors(width)), zero(dw, 1, whole_vectors(width));
      through_relu<4>(0, dkeys.at(start), opens);
      // A segment's dscores sum to zero but for rounding, which a large q would magnify in dweight. Added in
      // the order of dq, that rest cancels there exactly.
      float rests[kSegments];
      for (int i = 0; i < count; ++i) rests[i] = std::accumulate(dscores[i], dscores[i] + rows, 0.f);
      each_vector(width, [&](int64_t d, int n) {
        Vec total = load(dw[0] + d);
        for (int i = 0; i < count; ++i) {
          const Vec bar = load(minus_q[i] + d), own = load(dq[i] + d) - (bar < 0 ? splat(rests[i]) : Vec{});
          store(dquery.row(segment(i)) + d, own * load(w[0] + d), n);
          total -= own * bar;
        }
        store(dweight + d, load(dweight + d) + total);
      });
    };
    each_block(span, unmix_block, [&](bool used) {
      if (used) return dkeys.save(start, rows), dvalues.save(start, rows);
      zero_rows(dkey, start, rows), zero_rows(dvalue, start, rows);
    });
  }

  // Turns the gradient of the weights `p` into that of their scores.
  void through_softmax(const float* p, float* ds, const float* dlogs) const {
    const auto dlog = [&](int64_t j, int n) { return dlogs ? load(dlogs + j, n) : Vec{}; };
    Vec total{};
    each_vector(rows, [&](int64_t j, int n) { total += load(p + j) * load(ds + j, n) + dlog(j, n); });
    const float mean = sum(total);
    each_vector(rows,
                [&](int64_t j, int n) { store(ds + j, load(p + j) * (load(ds + j) - mean) + dlog(j, n)); });
  }

  // R rows' keys and gradients stay in registers while the segments are walked.
  template <int R>
  void through_relu(int64_t j, Rows into, bool opens) {
    const Rows ks = keys, qs = minus_q, dqs = dq, ds = dscores;
    const int segments = count;
    float *const ws = w[0], *const dws = dw[0];
    for (; j + R <= rows; j += R)
      each_vector(width, [=](int64_t d, int n) INLINE {
        Vec k[R], dk[R] = {};
#pragma GCC unroll 4
        for (int r = 0; r < R; ++r) k[r] = load(ks[j + r] + d, n);
        for (int i = 0; i < segments; ++i) {
          const Vec q = load(qs[i] + d);
          Vec total = load(dqs[i] + d);
#pragma GCC unroll 4
          for (int r = 0; r < R; ++r) {
            const Vec t = Vec((k[r] > q) & IVec(splat(ds[i][j + r])));
            dk[r] += t, total += t;
          }
          store(dqs[i] + d, total);
        }
        Vec total{};
#pragma GCC unroll 4
        for (int r = 0; r < R; ++r) {
          float* to = into[j + r] + d;
          store(to, dk[r] * load(ws + d) + (opens ? Vec{} : load(to, n)), n);
          total += dk[r] * k[r];
        }
        store(dws + d, load(dws + d) + total);
      });
    if constexpr (R > 1) through_relu<1>(j, into, opens);
  }
};

}  // namespace

// `order` and `lse` serve a GPU alone.
template <Isa isa>
void Cpu<isa>::attention_pool_forward(Floats query, Stored key, Stored value, Floats weight, Ints offsets,
                                      Ints groups, Ints, Floats out, Floats, Floats logs) {
  const Pool pool(query, key, value, weight, offsets, groups);
  parallel(pool.spans.count, pool.work(std::min(pool.num_groups, query.size[0])),
           [&] { return [&, block = Forward(pool)](int64_t span) mutable { block.run(span, out, logs); }; });
}

template <Isa isa>
void Cpu<isa>::attention_pool_backward(Floats dout, Floats dlogs, Floats query, Stored key, Stored value,
                                       Floats weight, Ints offsets, Ints groups, Ints, Floats, Floats,
                                       Floats dquery, Stored dkey, Stored dvalue, Floats dweight) {
  const Pool pool(query, key, value, weight, offsets, groups);
  const Buffer parts(pool.spans.count, pool.width);
  prefer_huge_pages(dkey), prefer_huge_pages(dvalue);
  parallel(pool.spans.count, pool.work(pool.num_groups), [&] {
    return [&, block = Backward(pool, dkey, dvalue)](int64_t span) mutable {
      block.run(span, dout, dlogs, dquery, parts[span]);
    };
  });
  sum_rows(parts, pool.spans.count, pool.width, dweight.data);
  const int64_t used = offsets[pool.num_groups];
  zero_rows(dkey, used, key.size[0] - used), zero_rows(dvalue, used, key.size[0] - used);
}

template struct Cpu<kIsa>;

}  // namespace fastrec
