// out = dropout(softmax(scale q k^T)) v, for each sequence and head.
//
// Scores are held as keys x queries, with one query in each lane. The softmax over keys is then plain
// vertical arithmetic, and k and v are only ever the left factor of a product, so they are read in place
// at any width and stride. Only a block of queries (and of outputs and their gradients) is transposed,
// and not even that for a sequence of a few tokens, which is one block and one chunk.
// Keys come in chunks whose scores stay in L1, joined by a running maximum and sum. Backward makes the
// probabilities again from the saved log-sum-exp, and the dropout mask from the seed.
// Scores and the log-sum-exp are in base 2. Under a mask its two terms, the maximum and the log of the sum,
// are kept apart: a bias such as -1e9 would swallow the second.
#include <cmath>

#include "checks.h"
#include "few.h"
#include "mask.h"
#include "parallel.h"
#include "random.h"

namespace fastrec {
namespace {

// One sequence of a packed [token, head, width] or a padded [sequence, token, head, width] batch.
struct Extent {
  int64_t sequence, first, length;  // `first` counts tokens through the whole batch

  Rows of(const Floats& x, int64_t head) const {
    if (x.dims == 3) return {x.row(first) + head * x.stride[1], x.stride[0]};
    return {x.row(sequence) + head * x.stride[2], x.stride[1]};
  }
};

// One head of one sequence.
struct Task {
  Extent q, k;
  int64_t head, heads;

  bool is_short() const { return q.length <= few::kRows && k.length <= few::kRows; }
  Block block(int64_t query, int64_t count) const {
    return {q.sequence, head, heads, q.length, k.length, query, count};
  }
};

struct Problem {
  Floats q, k, v, out, lse;
  Ints q_offsets, k_offsets;
  double exact_scale;
  Dropout dropout;
  Masks masks;
  float scale = exact_scale, scale2 = exact_scale * kLog2e;  // for natural and for base-2 scores
  int64_t heads = q.size[q.dims - 2], width = q.size[q.dims - 1];

  // A packed batch ends with one more sequence: the rows past offsets[-1], which attend to nothing.
  static Extent extent(Floats x, Ints offsets, int64_t s) {
    if (!offsets) return {s, s * x.size[1], x.size[1]};
    return {s, offsets[s], (s + 1 < offsets.size[0] ? offsets[s + 1] : x.size[0]) - offsets[s]};
  }
  Task task(int64_t s, int64_t head) const {
    return {extent(q, q_offsets, s), extent(k, k_offsets, s), head, heads};
  }
  int64_t sequences() const { return q_offsets ? q_offsets.size[0] - 1 : q.size[0]; }
  float* lse_of(const Task& t, int term = 0) const { return lse.row(term * heads + t.head) + t.q.first; }

  // Keys and values may have fewer heads, each shared by a group.
  Rows by_key(const Task& t, const Floats& x) const {
    const int64_t own = x.size[x.dims - 2];
    return t.k.of(x, own == heads ? t.head : t.head / (heads / own));
  }

  UVec row_keys(const Task& t, int64_t query) const {
    return dropout.row_key((UVec(kLane) + uint32_t(t.q.first + query)) * uint32_t(heads) + uint32_t(t.head));
  }

  // What the block after `query` will read or write for the first time, of tensors by query and by key.
  template <class Hook>
  Upcoming upcoming(const Task& t, const Hook& hook, int64_t query,
                    std::initializer_list<const Floats*> of_queries,
                    std::initializer_list<const Floats*> of_keys) const {
    const int64_t end = std::min(query + kQueries, t.q.length), key = hook.keys_for(query);
    Upcoming next;
    for (const Floats* x : of_queries) next.add(t.q.of(*x, t.head), query, end - query, width);
    for (const Floats* x : of_keys) next.add(by_key(t, *x), key, hook.keys_for(end) - key, width);
    return next;
  }

  void zero_rest(Floats x, Ints offsets) const {
    if (!offsets) return;
    const Extent rest = extent(x, offsets, sequences());
    for (int64_t head = 0; head < heads; ++head) zero(rest.of(x, head), rest.length, width);
  }

  // Runs every task, the longest sequences of each thread's share first, so that the threads finish together.
  template <class MakeWorker>
  void run(MakeWorker make_worker) const {
    if (q_offsets) check_offsets(q_offsets, q.size[0]), check_offsets(k_offsets, k.size[0]);
    std::vector<std::pair<int64_t, int64_t>> order(sequences());
    int64_t pairs = 0;
    for (int64_t s = 0; s < sequences(); ++s) {
      const Task t = task(s, 0);
      order[s] = {whole_vectors(t.q.length) * t.k.length, s};
      pairs += order[s].first;
    }
    for (int t = 0; t < num_threads; ++t)
      std::sort(order.begin() + share(sequences(), t, num_threads),
                order.begin() + share(sequences(), t + 1, num_threads), std::greater());
    parallel(sequences() * heads, 2 * pairs * heads * (width + kMoveCost), [&] {
      return [&, worker = make_worker()](int64_t i) mutable {
        worker(task(order[i / heads].second, i % heads));
      };
    });
  }
};

// Calls body(first, count) for blocks of queries. The short block comes first, where it sees fewest keys.
template <class Body>
void each_block(int64_t queries, Body body) {
  for (int64_t i = 0, n = (queries - 1) % kQueries + 1; i < queries; i += n, n = kQueries) body(i, n);
}

// The dropout keys of a chunk of keys.
struct ColKeys {
  uint32_t of[kKeys];

  ColKeys(int64_t first, int64_t count) {
    for (int j = 0; j < count; j += kLanes) store(of + j, Dropout::col_keys(first + j));
  }
};

template <class Hook, bool kDrop>
struct Forward {
  const Problem& p;
  // Not cleared: no lane past a block's queries reaches a result.
  Buffer qt{p.width, kQueries, false}, out_t{p.width, kQueries, false}, scores{kKeys, kQueries, false};

  void operator()(const Task& t) {
    each_block(t.q.length, [&](int64_t query, int64_t count) { block(t, query, count); });
  }

  void block(const Task& t, int64_t query, int64_t count) {
    const Hook hook(p.masks, t.block(query, count));
    const Dropout dropout = p.dropout;
    const Rows k = p.by_key(t, p.k), v = p.by_key(t, p.v), s = scores, acc = out_t;
    const int64_t width = p.width, lanes = whole_vectors(count);
    Chunk c = hook.next(0);
    if (!c) {  // +inf makes the probabilities of a query that sees no key zero in backward
      zero(t.q.of(p.out, t.head).from(query), count, width);
      for (int term = 0; term <= Hook::kMasked; ++term) std::fill_n(p.lse_of(t, term) + query, count, kInf);
      return;
    }
    Upcoming next = p.upcoming(t, hook, query + count, {&p.q, &p.out}, {&p.k, &p.v});
    const Rows q = t.q.of(p.q, t.head).from(query), out = t.q.of(p.out, t.head).from(query);
    if (!t.is_short()) transpose(q, qt, count, width, p.scale2);

    Vec top[kQueries / kLanes], total[kQueries / kLanes] = {};
    std::fill(std::begin(top), std::end(top), splat(kLowest));
    const auto share_of = [&](Vec mass) { return mass == 0 ? Vec{} : dropout.rescale() / mass; };

    for (Write write = Write::assign; c; c = hook.next(c.end()), write = Write::add) {
      const int64_t key = c.key, chunk = c.count;
      const ColKeys cols(key, kDrop ? chunk : 0);
      if (t.is_short())
        few::dots(k.from(key), q, s, chunk, count, width, p.scale2);
      else
        product(k.from(key), qt, s, chunk, lanes, width, &next);
      for (int i = 0, lane = 0; lane < lanes; ++i, lane += kLanes) {
        hook.edit(s.from(0, lane), query + lane, c);
        Vec high = top[i], mass{};
        for (int64_t j = 0; j < chunk; ++j) high = max(load(s[j] + lane), high);
        const UVec rows = p.row_keys(t, query + lane);
        for (int64_t j = 0; j < chunk; ++j) {
          const Vec weight = exp2(load(s[j] + lane) - high);
          mass += weight;
          store(s[j] + lane, kDrop ? dropout.select(rows * cols.of[j], weight) : weight);
        }
        const Vec fade = exp2(top[i] - high);
        top[i] = high, total[i] = total[i] * fade + mass;
        if (write == Write::add) scale_lanes(acc.from(0, lane), width, fade);
      }
      if (t.is_short()) {
        scale_lanes(s, chunk, share_of(total[0]));
        few::product(transposed(s), v.from(key), out, count, width, chunk);
      } else {
        product(transposed(v.from(key)), s, acc, width, lanes, chunk, &next, write);
      }
    }

    if (!t.is_short()) {
      for (int i = 0, lane = 0; lane < lanes; ++i, lane += kLanes)
        scale_lanes(acc.from(0, lane), width, share_of(total[i]));
      transpose(acc, out, width, count);
    }
    float* lse = p.lse_of(t) + query;
    for (int i = 0; i < count; ++i) {
      const float mass = total[i / kLanes][i % kLanes];
      const float high = top[i / kLanes][i % kLanes], rest = mass == 0 ? kInf : std::log2(mass);
      lse[i] = Hook::kMasked ? high : high + rest;
      if constexpr (Hook::kMasked) p.lse_of(t, 1)[query + i] = rest;
    }
  }
};

struct Gradients {
  Floats dout, dq, dk, dv, dbias;  // dk and dv have every head, and dbias is [sequence, head, query, key]
};

// With P the probabilities and D the dropout factors: dv = (D P)^T dout, dP = D (dout v^T),
// dS = P (dP - dout . out), dq = scale dS k and dk = scale dS^T q.
template <class Hook, bool kDrop>
struct Backward {
  const Problem& p;
  const Gradients& g;
  Buffer q_rows{kQueries, p.width, false}, dout_rows{kQueries, p.width, false};
  Buffer qt{p.width, kQueries, false}, dout_t{p.width, kQueries, false}, dq_t{p.width, kQueries, false};
  Buffer probs{kKeys, kQueries, false}, dscores{kKeys, kQueries, false};

  void operator()(const Task& t) {
    if (t.q.length == 0)
      for (const Floats* x : {&g.dk, &g.dv}) zero(t.k.of(*x, t.head), t.k.length, p.width);
    each_block(t.q.length, [&](int64_t query, int64_t count) { block(t, query, count); });
  }

  void block(const Task& t, int64_t query, int64_t count) {
    const Hook hook(p.masks, t.block(query, count));
    const Dropout dropout = p.dropout;
    const Rows q = t.q.of(p.q, t.head).from(query), dout = t.q.of(g.dout, t.head).from(query);
    const Rows k = p.by_key(t, p.k), v = p.by_key(t, p.v), s = probs, ds = dscores;
    const Rows dk = t.k.of(g.dk, t.head), dv = t.k.of(g.dv, t.head);
    const int64_t width = p.width, lanes = whole_vectors(count), keys = hook.keys_for(query + count);
    Upcoming next =
        p.upcoming(t, hook, query + count, {&p.q, &g.dout, &p.out, &g.dq}, {&p.k, &p.v, &g.dk, &g.dv});
    const int64_t met = query > 0 ? hook.keys_for(query) : 0;  // keys that earlier blocks have added to
    zero(dk.from(met), keys - met, width);
    zero(dv.from(met), keys - met, width);
    Rows dbias{nullptr, 0};
    if (Hook::kMasked && g.dbias) {
      dbias = Rows(g.dbias.row(t.q.sequence) + t.head * g.dbias.stride[1], g.dbias.stride[2]).from(query);
      zero(dbias, count, keys);
    }
    Chunk c = hook.next(0);
    if (!c) return zero(t.q.of(g.dq, t.head).from(query), count, width);
    const Rows out = t.q.of(p.out, t.head).from(query), dq = t.q.of(g.dq, t.head).from(query);

    // Summed in the same order as dP, so that the two cancel exactly where one key takes all the weight.
    Vec delta[kQueries / kLanes] = {};
    if (t.is_short()) {
      for (int i = 0; i < count; ++i) delta[0][i] = few::dot(out[i], dout[i], width);
    } else {
      copy(q, q_rows, count, width, p.scale);
      copy(dout, dout_rows, count, width, dropout.rescale());
      transpose(q, qt, count, width, p.scale2);
      transpose(dout, dout_t, count, width);
      transpose(out, dq_t, count, width);
      for (int64_t d = 0; d < width; ++d)
        for (int i = 0; i < kQueries / kLanes; ++i)
          delta[i] += load(dq_t[d] + i * kLanes) * load(dout_t[d] + i * kLanes);
    }

    for (Write write = Write::assign; c; c = hook.next(c.end()), write = Write::add) {
      const int64_t key = c.key, chunk = c.count;
      const ColKeys cols(key, kDrop ? chunk : 0);
      if (t.is_short()) {
        few::dots(k.from(key), q, s, chunk, count, width, p.scale2);
        few::dots(v.from(key), dout, ds, chunk, count, width);
      } else {
        product(k.from(key), qt, s, chunk, lanes, width, &next);
        product(v.from(key), dout_t, ds, chunk, lanes, width, &next);
      }
      for (int i = 0, lane = 0; lane < lanes; ++i, lane += kLanes) {
        hook.edit(s.from(0, lane), query + lane, c);
        const int n = std::min<int64_t>(kLanes, count - lane);
        const Vec lse = load(p.lse_of(t) + query + lane, n);
        const Vec rest = Hook::kMasked ? load(p.lse_of(t, 1) + query + lane, n) : Vec{};
        const UVec rows = p.row_keys(t, query + lane);
        for (int64_t j = 0; j < chunk; ++j) {
          const Vec prob = exp2(load(s[j] + lane) - lse - rest);
          Vec kept = prob, dprob = load(ds[j] + lane);
          if constexpr (kDrop) {
            kept = dropout.select(rows * cols.of[j], prob);
            dprob = dropout.select(rows * cols.of[j], dprob * dropout.rescale());
          }
          store(s[j] + lane, kept);
          store(ds[j] + lane, prob * (dprob - delta[i]));
        }
      }
      if (dbias.data) transpose(ds, dbias.from(0, key), chunk, count);
      if (t.is_short()) {
        few::product(s, dout, dv.from(key), chunk, width, count, dropout.rescale());
        few::product(ds, q, dk.from(key), chunk, width, count, p.scale);
        return few::product(transposed(ds), k.from(key), dq, count, width, chunk, p.scale);
      }
      product(s, dout_rows, dv.from(key), chunk, width, count, &next, Write::add);
      product(ds, q_rows, dk.from(key), chunk, width, count, &next, Write::add);
      product(transposed(k.from(key)), ds, dq_t, width, lanes, chunk, &next, write);
    }

    transpose(dq_t, dq, width, count, p.scale);
  }
};

template <template <class, bool> class Pass, class Hook, class... Args>
void run_with(const Problem& p, const Args&... args) {
  if (p.dropout) return p.run([&] { return Pass<Hook, true>{p, args...}; });
  p.run([&] { return Pass<Hook, false>{p, args...}; });
}

template <template <class, bool> class Pass, class... Args>
void run(const Problem& p, bool causal, const Args&... args) {
  if (p.masks.keep) return run_with<Pass, Masked<bool>>(p, args...);
  if (p.masks.bias) return run_with<Pass, Masked<float>>(p, args...);
  causal ? run_with<Pass, Causal>(p, args...) : run_with<Pass, Full>(p, args...);
}

// From torch's [sequence, head, token, width] to a padded batch.
template <class... Views>
void put_tokens_first(Views&... x) {
  ((std::swap(x.size[1], x.size[2]), std::swap(x.stride[1], x.stride[2])), ...);
}

}  // namespace

template <Isa isa>
void Cpu<isa>::attention_forward(Floats q, Floats k, Floats v, Ints q_offsets, Ints k_offsets, int64_t,
                                 bool causal, double decay, double scale, Ints seed, double p, Floats out,
                                 Floats lse) {
  const Problem problem{q, k, v, out, lse, q_offsets, k_offsets, scale, {seed, p}, {{}, {}, float(decay)}};
  run<Forward>(problem, causal);
  problem.zero_rest(out, q_offsets);
}

template <Isa isa>
void Cpu<isa>::attention_backward(Floats dout, Floats q, Floats k, Floats v, Floats out, Floats lse,
                                  Ints q_offsets, Ints k_offsets, int64_t, bool causal, double decay,
                                  double scale, Ints seed, double p, Floats dq, Floats dk, Floats dv) {
  const Problem problem{q, k, v, out, lse, q_offsets, k_offsets, scale, {seed, p}, {{}, {}, float(decay)}};
  run<Backward>(problem, causal, Gradients{dout, dq, dk, dv});
  problem.zero_rest(dq, q_offsets);
  problem.zero_rest(dk, k_offsets);
  problem.zero_rest(dv, k_offsets);
}

template <Isa isa>
void Cpu<isa>::sdpa_forward(Floats q, Floats k, Floats v, View<bool> keep, Floats bias, bool causal,
                            double scale, Ints seed, double p, Floats out, Floats lse) {
  put_tokens_first(q, k, v, out);
  run<Forward>({q, k, v, out, lse, {}, {}, scale, {seed, p}, {keep, bias}}, causal);
}

template <Isa isa>
void Cpu<isa>::sdpa_backward(Floats dout, Floats q, Floats k, Floats v, Floats out, Floats lse,
                             View<bool> keep, Floats bias, bool causal, double scale, Ints seed, double p,
                             Floats dq, Floats dk, Floats dv, Floats dbias) {
  put_tokens_first(dout, q, k, v, out, dq, dk, dv);
  run<Backward>({q, k, v, out, lse, {}, {}, scale, {seed, p}, {keep, bias}}, causal,
                Gradients{dout, dq, dk, dv, dbias});
}

template struct Cpu<kIsa>;

}  // namespace fastrec
