// out = softmax(q k^T / sqrt(width)) v within each window, where windows are overlapping runs of the tokens.
//
// Windows that slide forward from a first one all contain its last token. Each is cut after that token, and
// the softmax is summed outwards from the cut, once for all of them. A window then only joins two partial
// sums, so it costs its length and not the square. Nothing is subtracted, so no token outside a window
// touches its result. Each lane holds a query, and scores are in base 2.
#include <cmath>

#include "checks.h"
#include "parallel.h"

namespace fastrec {
namespace {

struct Windows {
  Floats qkv;
  Ints starts, offsets;
  Floats out;
  int64_t longest, width = qkv.size[3];
  // A partial softmax has a row for each weighted sum of values, then their largest score and total weight.
  int64_t top = width, total = width + 1, size = width + 2;
  Buffer queries{width, kLanes}, before{(longest + 1) * size, kLanes}, after{size, kLanes};
  Buffer joined{width, kLanes};

  int64_t end(int64_t w) const { return starts[w] + offsets[w + 1] - offsets[w]; }
  Rows part(int which, int64_t head) const {
    return {qkv.data + which * qkv.stride[1] + head * qkv.stride[2], qkv.stride[0]};
  }

  void clear(Rows sums) const { zero(sums, size, kLanes), store(sums[top], splat(kLowest)); }

  void add(Rows from, const float* key, const float* value, Rows to) const {
    const int64_t n = width;
    const Rows q = queries;
    Vec score{};
    for (int64_t d = 0; d < n; ++d) score += load(q[d]) * key[d];
    const Vec old = load(from[top]), high = max(old, score),
              lesser = exp2(old > score ? score - old : old - score);
    const Vec kept = old > score ? splat(1) : lesser, weight = old > score ? lesser : splat(1);
    store(to[top], high), store(to[total], load(from[total]) * kept + weight);
    for (int64_t d = 0; d < n; ++d) store(to[d], load(from[d]) * kept + weight * value[d]);
  }

  void join(Rows a, Rows b, Rows to) const {
    const Vec high = max(load(a[top]), load(b[top]));
    Vec of_a = exp2(load(a[top]) - high), of_b = exp2(load(b[top]) - high);
    const Vec share = 1 / (load(a[total]) * of_a + load(b[total]) * of_b);
    of_a *= share, of_b *= share;
    for (int64_t d = 0, n = width; d < n; ++d) store(to[d], load(a[d]) * of_a + load(b[d]) * of_b);
  }

  // The windows from `first` to before `last`, which share a cut.
  void run(int64_t first, int64_t last, int64_t head) const {
    const Rows k = part(1, head), v = part(2, head), to{out.data + head * out.stride[1], out.stride[0]};
    const int64_t cut = end(first);
    const auto since = [&](int64_t token) { return before.from((cut - token) * size); };
    clear(since(cut));
    for (int64_t i = starts[first]; i < end(last - 1); i += kLanes) {
      const int64_t stop = std::min(i + kLanes, end(last - 1));
      transpose(part(0, head).from(i), queries, stop - i, width, kLog2e / std::sqrt(width));
      int64_t w = first;
      while (end(w) <= i) ++w;
      for (int64_t j = cut - 1; j >= starts[w]; --j) add(since(j + 1), k[j], v[j], since(j));
      clear(after);
      for (int64_t j = cut; w < last && starts[w] < stop; ++w) {
        for (; j < end(w); ++j) add(after, k[j], v[j], after);
        join(since(starts[w]), after, joined);
        const int64_t low = std::max(i, starts[w]), count = std::min(stop, end(w)) - low;
        transpose(joined.from(0, low - i), to.from(offsets[w] + low - starts[w]), width, count);
      }
    }
  }
};

}  // namespace

template <Isa isa>
void Cpu<isa>::window_attention(Floats qkv, Ints starts, Ints offsets, Floats out) {
  check_offsets(offsets, out.size[0]);
  std::vector<int64_t> firsts;  // of the windows that share a cut
  int64_t longest = 0;
  for (int64_t w = 0, cut = 0, reach = 0; w < starts.size[0]; ++w) {
    const int64_t length = offsets[w + 1] - offsets[w];
    if (starts[w] < 0 || starts[w] > qkv.size[0] - length)
      throw std::invalid_argument("a window must lie within the " + std::to_string(qkv.size[0]) + " tokens");
    const int64_t end = starts[w] + length;
    if (starts[w] >= cut || starts[w] < starts[w - 1] || end < reach) firsts.push_back(w), cut = end;
    reach = end, longest = std::max(longest, length);
  }
  const int64_t groups = firsts.size();
  firsts.push_back(starts.size[0]);
  parallel(groups, out.size[0] * out.stride[0] * kMoveCost, [&] {
    return [&, windows = Windows{qkv, starts, offsets, out, longest}](int64_t group) {
      for (int64_t head = 0; head < qkv.size[2]; ++head) windows.run(firsts[group], firsts[group + 1], head);
    };
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
