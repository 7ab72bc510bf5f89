// Which keys a block of queries sees: the hooks of the attention kernel.
//
// keys_for(n) bounds the keys of the first n queries. next(key) is the next chunk of keys that is worth
// computing, from `key` on. edit() changes that chunk's scores against one vector of queries.
#pragma once

#include <cmath>

#include "tile.h"

namespace fastrec {
inline namespace FASTREC_ISA {

constexpr int kQueries = 2 * kLanes;  // wider blocks waste more work above the causal diagonal
constexpr int kKeys = 128;

// The queries first, first + 1, ... of one head of one sequence.
struct Block {
  int64_t sequence, head, heads, queries, keys, first, count;
};

struct Chunk {
  int64_t key, count;
  uint32_t marked = 0;  // a bit for each vector of keys whose scores a mask changes

  int64_t end() const { return key + count; }
  explicit operator bool() const { return count > 0; }
};

// Either may be given. They broadcast to [sequence, head, query, key], but not along the keys.
struct Masks {
  View<bool> keep;
  Floats bias;
  float decay = 0;  // for causal attention
};

struct Full {
  static constexpr bool kMasked = false;
  int64_t keys;

  Full(const Masks&, const Block& block) : keys(block.keys) {}
  int64_t keys_for(int64_t) const { return keys; }
  Chunk next(int64_t key) const { return {key, std::min<int64_t>(kKeys, keys - key)}; }
  void edit(Rows, int64_t, Chunk) const {}
};

struct Causal {
  static constexpr bool kMasked = false;
  int64_t shift, keys;  // the last query stands at the last key
  float slope;          // what a score loses for each step into the past

  Causal(const Masks& masks, const Block& block)
      : shift(block.keys - block.queries),
        keys(keys_for(block.first + block.count)),
        slope(masks.decay ? masks.decay * kLog2e * std::exp2(-8 * (block.head + 0.5) / block.heads) : 0) {}
  int64_t keys_for(int64_t queries) const { return std::max<int64_t>(queries + shift, 0); }
  Chunk next(int64_t key) const { return {key, std::min<int64_t>(kKeys, keys - key)}; }
  void edit(Rows scores, int64_t query, Chunk c) const {
    const Vec back = __builtin_convertvector(kLane + int32_t(query + shift - c.key), Vec);
    for (int j = 0; slope && j < c.count; ++j) store(scores[j], load(scores[j]) - (back - float(j)) * slope);
    for (int64_t j = std::max<int64_t>(query + shift + 1 - c.key, 0); j < c.count; ++j)
      store(scores[j], kLane >= int32_t(c.key + j - shift - query) ? load(scores[j]) : splat(-kInf));
  }
};

// A mask of bool or float. Reading it costs a few percent of the products, so each block looks for itself:
// a chunk starts and ends at a key that some query sees, and only vectors that need it are edited.
template <class T>
class Masked : public Full {
 public:
  static constexpr bool kMasked = true;

  Masked(const Masks& masks, const Block& block) : Full(masks, block), first_(block.first) {
    View<T> mask;
    if constexpr (std::is_same_v<T, bool>)
      mask = masks.keep;
    else
      mask = masks.bias;
    const auto stride = [&](int back) {
      return mask.dims >= back && mask.size[mask.dims - back] > 1 ? mask.stride[mask.dims - back] : 0;
    };
    pitch_ = stride(2), rows_ = pitch_ ? block.count : 1;
    data_ = mask.data + block.sequence * stride(4) + block.head * stride(3) + block.first * pitch_;
  }

  [[gnu::noinline]] Chunk next(int64_t key) const {
    Look look{};
    while (key < keys && !(look = at(key)).seen) key += kLanes;
    if (!look.seen) return {key, 0};
    Chunk c{key + __builtin_ctz(look.seen), 0};
    for (int j = 0; j < kKeys && c.key + j < keys; j += kLanes) {
      if (c.key + j != key) look = at(c.key + j);
      if (!look.seen) break;
      c.count = j + 32 - __builtin_clz(look.seen);
      c.marked |= uint32_t(look.changed != 0) << j / kLanes;
    }
    return c;
  }

  [[gnu::noinline]] void edit(Rows scores, int64_t query, Chunk c) const {
    each_vector(c.count, [&](int64_t j, int n) INLINE {
      if (!(c.marked >> j / kLanes & 1)) return;
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r)
        square[r] = bias(std::min(query - first_ + r, rows_ - 1), c.key + j, n);
      transpose<kLanes / 2>(square, Lanes{});
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        if (r >= n) break;
        // The lowest float is a common mask. It must stay finite in base 2, because it hides nothing in
        // torch.
        const Vec added = max(splat(kLowest), square[r] * float(kLog2e));
        store(scores[j + r], square[r] == -kInf ? square[r] : load(scores[j + r]) + added);
      }
    });
  }

 private:
  // A bit for each key of a vector: whether any query sees it, and whether any score changes.
  struct Look {
    uint32_t seen, changed;
  };

  INLINE Vec bias(int64_t row, int64_t key, int n) const {
    const T* from = data_ + row * pitch_ + key;
    if constexpr (std::is_same_v<T, bool>)
      return widen(from, n) == 0 ? splat(-kInf) : Vec{};
    else
      return load(from, n);
  }

  Look at(int64_t key) const { return keys - key >= kLanes ? at(key, kLanes) : at(key, keys - key); }

  INLINE Look at(int64_t key, int n) const {
    IVec seen{}, changed{};
    for (int64_t row = 0; row < rows_; ++row) {
      const IVec bits = IVec(bias(row, key, n));
      seen |= bits ^ IVec(splat(-kInf)), changed |= bits;
    }
    const auto lanes = [&](IVec x) { return lanes_above((x != 0) & (kLane < n) ? splat(1) : Vec{}, Vec{}); };
    return {lanes(seen), lanes(changed)};
  }

  static INLINE IVec widen(const bool* from, int n) {
    IVec wide{};
#if defined(__AVX512F__)
    wide = IVec(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8((1u << n) - 1, from)));
#else
#if defined(__AVX2__)
    if (n == kLanes) return IVec(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#endif
    for (int i = 0; i < n; ++i) wide[i] = from[i];
#endif
    return wide;
  }

  const T* data_;
  int64_t first_, pitch_, rows_;
};

}  // namespace FASTREC_ISA
}  // namespace fastrec
