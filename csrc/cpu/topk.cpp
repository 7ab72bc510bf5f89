// For each query, the k items of highest query . item, leaving out the query's excluded items.
//
// Scores are made for a chunk of items x a block of queries, one query in each lane, and are compared at
// once with each query's bar. Few pass, and only those meet the exclusions and join the query's shortlist.
// A full shortlist is cut to its best k, which raises the bar. With few queries, threads split the items.
// Ties go to the lower index. NaN and -inf never pass, and places left empty hold (-inf, -1).
#include "checks.h"
#include "half.h"
#include "parallel.h"

namespace fastrec {
namespace {

constexpr int kQueries = 64;  // one bit each in a word of exclusions
constexpr int kItems = 48;
constexpr int kFew = kLanes / 4;  // queries that would leave most lanes empty, so items take the lanes

// A score above its item, as one integer that is larger for the better one.
using Key = int64_t;

// From a float's bits to an integer of the same order, and back.
int32_t ordered(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }
Key key_of(float score, int64_t item) {
  return ordered(bit_cast<int32_t>(score + 0.f)) * (Key{1} << 32) + uint32_t(~item);  // -0 ties with 0
}
float score_of(Key key) { return bit_cast<float>(ordered(key >> 32)); }
int64_t item_of(Key key) { return uint32_t(~key); }

// Moves the keys that beat a random one before it, and returns its place. The standard library's
// selection and sort branch on every comparison, and take three times as long.
Key* partition(Key* first, Key* last) {
  const uint64_t count = last-- - first;
  std::swap(*last, first[((*first + count) * 0x9e3779b97f4a7c15 >> 32) * count >> 32]);
  const Key pivot = *last;
  for (Key* at = first; at < last; ++at) {
    const Key key = *at;
    *at = *first, *first = key, first += key > pivot;
  }
  std::swap(*first, *last);
  return first;
}

// Puts the best keys in order, as far as `until`.
void sort_best(Key* first, Key* until, Key* last) {
  constexpr int kShort = 24;
  while (last - first > kShort) {
    Key* const middle = partition(first, last);
    if (middle + 1 < until) sort_best(middle + 1, until, last);
    last = middle;
  }
  if (last - first < 2) return;
  // A key's place is the number of better ones.
  const int count = last - first;
  Key keys[kShort];
  int64_t places[kShort];
  for (int i = 0; i < kShort; ++i) keys[i] = first[std::min(i, count - 1)], places[i] = 0;
  for (int j = 0; j < count; ++j)
#pragma omp simd
    for (int i = 0; i < kShort; ++i) places[i] += keys[j] > keys[i];
  for (int i = 0; i < count; ++i) first[places[i]] = keys[i];
}

struct Shortlist {
  Key* keys;
  int64_t size;

  // Keeps the best k, and returns the worst of their scores.
  [[gnu::noinline]] float cut(int64_t k) {
    Key *first = keys, *last = keys + size, *const worst = keys + k - 1;
    for (Key* middle; (middle = partition(first, last)) != worst;)
      middle < worst ? first = middle + 1 : last = middle;
    size = k;
    return score_of(*worst);
  }
};

// A task is a block of queries and one of the `parts` of the items.
struct Scan {
  Floats query;
  const Stored& items;
  Ints excluded, offsets;
  int64_t k, room, block, parts;
  Shortlist* lists;  // [parts, queries]
  int64_t width = query.size[1];
  Window window{items, kItems};
  std::vector<uint64_t> barred = std::vector<uint64_t>(excluded ? items.size[0] : 0);

  void operator()(int64_t task) {
    const int64_t first = task / parts * block, count = std::min(block, query.size[0] - first);
    const int64_t part = task % parts, begin = share(items.size[0], part, parts);
    const int64_t end = share(items.size[0], part + 1, parts);
    Shortlist* const shared = lists + part * query.size[0] + first;
    Shortlist own[kQueries];  // out of the other threads' cache lines
    std::copy_n(shared, count, own);
    each_excluded(first, count, [&](int q, int64_t item) { barred[item] |= uint64_t{1} << q; });
    if (count > kFew)
      together(first, count, begin, end, own);
    else
      for (int q = 0; q < count; ++q) alone(query.row(first + q), q, begin, end, own[q]);
    each_excluded(first, count, [&](int, int64_t item) { barred[item] = 0; });
    std::copy_n(own, count, shared);
  }

  INLINE void add(Shortlist& list, float score, int64_t item, float& bar) const {
    list.keys[list.size++] = key_of(score, item);
    if (list.size == room) bar = list.cut(k);
  }

  void together(int64_t first, int64_t count, int64_t begin, int64_t end, Shortlist* own) const {
    const int64_t lanes = whole_vectors(count);
    const Buffer query_t(width, lanes, count < lanes), scores(kItems, lanes, false);
    transpose(Rows(query).from(first), query_t, count, width);
    float bar[kQueries];
    for (int q = 0; q < kQueries; ++q) bar[q] = q < count ? -kInf : kInf;
    for (int64_t item = begin; item < end; item += kItems) {
      const int64_t chunk = std::min<int64_t>(kItems, end - item);
      product(window.read(item, chunk), query_t, scores, chunk, lanes, width);
      for (int64_t j = 0; j < chunk; ++j) {
        uint64_t passed = 0;
        for (int q = 0; q < lanes; q += kLanes)
          passed |= uint64_t{lanes_above(load(scores[j] + q), load(bar + q))} << q;
        if (passed && excluded) passed &= ~barred[item + j];
        for (; passed; passed &= passed - 1) {
          const int q = __builtin_ctzll(passed);
          add(own[q], scores[j][q], item + j, bar[q]);
        }
      }
    }
  }

  // The sums run in the order of `product`, so a score does not depend on how many queries there are.
  void alone(const float* vector, int q, int64_t begin, int64_t end, Shortlist& own) const {
    float bar = -kInf;
    for (int64_t first = begin; first < end; first += 2 * kLanes) {
      const int count = std::min<int64_t>(2 * kLanes, end - first);
      const Rows chunk = window.read(first, count);
      const float* rows[2 * kLanes];
      for (int r = 0; r < 2 * kLanes; ++r) rows[r] = chunk[std::min(r, count - 1)];
      Vec scores[2] = {};  // two, since each FMA waits for the one before it
      each_vector(width, [&](int64_t d, int n) INLINE {
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          Vec square[kLanes];
#pragma GCC unroll 16
          for (int r = 0; r < kLanes; ++r) square[r] = load(rows[half * kLanes + r] + d, n);
          transpose<kLanes / 2>(square, Lanes{});
#pragma GCC unroll 16
          for (int r = 0; r < kLanes; ++r)
            if (r < n) scores[half] += square[r] * vector[d + r];
        }
      });
      uint32_t passed = lanes_above(scores[0], splat(bar)) | lanes_above(scores[1], splat(bar)) << kLanes;
      for (; passed; passed &= passed - 1) {
        const int j = __builtin_ctz(passed);
        if (j < count && !(excluded && barred[first + j] >> q & 1))
          add(own, scores[j / kLanes][j % kLanes], first + j, bar);
      }
    }
  }

  template <class Body>
  void each_excluded(int64_t first, int64_t count, Body body) const {
    if (!excluded) return;
    for (int q = 0; q < count; ++q)
      for (int64_t i = offsets[first + q]; i < offsets[first + q + 1]; ++i) body(q, excluded[i]);
  }
};

}  // namespace

template <Isa isa>
void Cpu<isa>::topk(Floats query, Stored items, Ints excluded, Ints excluded_offsets, Floats scores,
                    Ints indices) {
  const int64_t queries = query.size[0], count = items.size[0], k = scores.size[1];
  if (count > UINT32_MAX) throw std::invalid_argument("topk takes fewer than 2^32 items");
  if (excluded) check_offsets(excluded_offsets, excluded.size[0]), check_ids("exclude", excluded, count);
  constexpr int64_t kKeyCost = 256;  // of listing and sorting one, in multiply-adds
  const int64_t sorting = queries * std::min(k, count) * kKeyCost;
  const int64_t lanes = queries <= kFew ? 2 * queries : whole_vectors(queries);
  const int64_t work = lanes * count * (query.size[1] + 8) + sorting;
  const int64_t threads = std::clamp<int64_t>(work / kWorkPerThread, 1, num_threads);
  const int64_t parts = queries < threads * kLanes ? threads : 1;
  // Each thread gets as many blocks.
  const int64_t turns = std::max<int64_t>(ceil_div(queries, threads * kQueries), 1);
  const int64_t block =
      std::clamp<int64_t>(whole_vectors(ceil_div(queries * parts, threads * turns)), 1, kQueries);
  const int64_t room = std::min(2 * k + 8, ceil_div(count, parts) + 1);

  const std::unique_ptr<Key[]> keys(new Key[queries * parts * room]);
  std::vector<Shortlist> lists(parts * queries);
  for (int64_t part = 0; part < parts; ++part)
    for (int64_t q = 0; q < queries; ++q) lists[part * queries + q].keys = &keys[(q * parts + part) * room];
  parallel(ceil_div(queries, block) * parts, work, [&] {
    return Scan{query, items, excluded, excluded_offsets, k, room, block, parts, lists.data()};
  });

  const Spans spans(queries, 1);
  parallel(spans.count, sorting, [&] {
    return [&](int64_t span) {
      for (int64_t q = spans.begin(span), end = spans.begin(span + 1); q < end; ++q) {
        Key *const first = lists[q].keys, *last = first + lists[q].size;
        for (int64_t i = queries + q; i < parts * queries; i += queries)
          last = std::copy_n(lists[i].keys, lists[i].size, last);
        const int64_t found = std::min<int64_t>(k, last - first);
        sort_best(first, first + found, last);
        for (int64_t i = 0; i < k; ++i) {
          scores.row(q)[i] = i < found ? score_of(first[i]) : -kInf;
          indices.row(q)[i] = i < found ? item_of(first[i]) : -1;
        }
      }
    };
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
