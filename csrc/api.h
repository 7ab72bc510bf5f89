// What the bindings see of the kernels. No torch header is included anywhere: a tensor arrives as a
// pointer, sizes and strides, and Python has checked its dtype and shape and allocated every output.
// Each function has the arguments of the op of the same name in fastrec/ops/, outputs last.
#pragma once

#include <cstdint>
#include <vector>

namespace fastrec {

// A tensor of up to N dimensions, or Python's None. The last stride is 1, unless the tensor is broadcast.
template <class T, int N = 4>
struct View {
  T* data = nullptr;
  int dims = -1;
  int64_t size[N] = {};
  int64_t stride[N] = {};

  constexpr explicit operator bool() const { return dims >= 0; }
  constexpr T* row(int64_t i) const { return data + i * stride[0]; }
  constexpr T& operator[](int64_t i) const { return *row(i); }
};

using Floats = View<float>;
using Ints = View<int64_t>;
using List = std::vector<Floats>;

enum class Format { float32, float16, bfloat16 };

// Floats as a tensor holds them, with strides in bytes. A kernel that asks for Floats gets half precision as
// a copy (widened.h). One that reads a large table piece by piece asks for this (cpu/half.h).
struct Stored : View<char, 8> {
  static constexpr int kDims = 8;
  Format format = Format::float32;

  constexpr bool half() const { return format != Format::float32; }
};

enum class Isa { baseline, avx2, avx512 };

// Each file in cpu/ defines its members, and is compiled once per instruction set.
template <Isa>
struct Cpu {
  static void attention_forward(Floats q, Floats k, Floats v, Ints q_offsets, Ints k_offsets, int64_t max_len,
                                bool causal, double decay, double scale, Ints seed, double p, Floats out,
                                Floats lse);
  static void attention_backward(Floats dout, Floats q, Floats k, Floats v, Floats out, Floats lse,
                                 Ints q_offsets, Ints k_offsets, int64_t max_len, bool causal, double decay,
                                 double scale, Ints seed, double p, Floats dq, Floats dk, Floats dv);
  static void sdpa_forward(Floats q, Floats k, Floats v, View<bool> keep, Floats bias, bool causal,
                           double scale, Ints seed, double p, Floats out, Floats lse);
  static void sdpa_backward(Floats dout, Floats q, Floats k, Floats v, Floats out, Floats lse,
                            View<bool> keep, Floats bias, bool causal, double scale, Ints seed, double p,
                            Floats dq, Floats dk, Floats dv, Floats dbias);

  static void attention_pool_forward(Floats query, Stored key, Stored value, Floats weight, Ints offsets,
                                     Ints groups, Ints order, Floats out, Floats lse, Floats logs);
  static void attention_pool_backward(Floats dout, Floats dlogs, Floats query, Stored key, Stored value,
                                      Floats weight, Ints offsets, Ints groups, Ints order, Floats out,
                                      Floats lse, Floats dquery, Stored dkey, Stored dvalue, Floats dweight);

  static void block_forward(Floats x, List weights, Ints offsets, int64_t max_len, int64_t heads, bool causal,
                            double decay, double eps1, double eps2, Ints seeds, double p, bool last,
                            Floats out, List kept);
  static void block_backward(Floats dout, Floats x, List weights, List kept, Ints offsets, int64_t max_len,
                             int64_t heads, bool causal, double decay, double eps1, double eps2, Ints seeds,
                             double p, Floats dx, List grads);

  static void sasrec_last(Ints items, Ints ages, Ints offsets, List weights, int64_t heads, bool causal,
                          double decay, double eps1, double eps2, double eps, double scale, Floats out);
  static void sasrec_bce(Ints items, Ints ages, Ints offsets, List weights, int64_t heads, bool causal,
                         double decay, double eps1, double eps2, double eps, double scale, Ints targets,
                         Ints negatives, View<bool> real, Ints seeds, double p, double factor, bool sparse,
                         Floats loss, Ints ids, List grads);

  static void linear_cross_entropy(Floats hidden, Stored weight, Floats bias, Floats target_logit,
                                   Ints target, Ints groups, Ints since, int64_t ignored, Floats factors,
                                   Floats losses, Floats total, Floats part, Floats dhidden, Floats dweight,
                                   Floats dbias);

  static void dot_pool_forward(Floats queries, Floats bias, Floats values, Ints query_offsets, Ints offsets,
                               Floats out);
  static void dot_pool_backward(Floats dout, Floats queries, Floats bias, Floats values, Ints query_offsets,
                                Ints offsets, Floats dqueries, Floats dbias, Floats dvalues);

  static void dropout(Floats x, Ints seed, double p, Floats out);

  static void embed_forward(Floats table, Ints ids, Floats places, Ints positions, double scale, Ints seed,
                            double p, Floats out);
  static void embed_backward(Floats dout, Ints ids, Ints positions, double scale, Ints seed, double p,
                             Floats dtable, Floats dplaces);

  static void gather_dot_forward(Floats x, Floats table, Ints ids, Floats out);
  static void gather_dot_backward(Floats dout, Floats x, Floats table, Ints ids, bool sparse, Floats dx,
                                  Floats dtable);

  static void layer_norm_forward(Floats x, Floats gain, Floats shift, double eps, Floats out);
  static void layer_norm_backward(Floats dout, Floats x, Floats gain, double eps, Floats dx, Floats dgain,
                                  Floats dshift);

  static void linear_forward(Floats x, Floats weight, Floats bias, Floats gain, Floats shift, double eps,
                             bool relu, Ints seed, double p, Floats residual, Floats out);
  static void linear_backward(Floats dout, Floats x, Floats weight, Floats gain, Floats shift, double eps,
                              Floats relu_out, Ints seed, double p, Floats dx, Floats dweight, Floats dbias,
                              Floats dgain, Floats dshift);

  static void masked_softmax_forward(View<float, 8> x, View<uint8_t, 8> mask, int64_t dim,
                                     View<float, 8> out);
  static void masked_softmax_backward(View<float, 8> dout, View<float, 8> out, int64_t dim,
                                      View<float, 8> dx);

  static void memory_forward(Floats memory, Floats strength, Floats read_key, Floats write_key, Floats erase,
                             Floats add, Floats weights, Floats cosines, Floats inverse, Floats kept,
                             Floats read, Floats updated);
  static void memory_backward(Floats memory, Floats strength, Floats read_key, Floats write_key, Floats erase,
                              Floats add, Floats weights, Floats cosines, Floats inverse, Floats kept,
                              Floats dread, Floats dupdated, Floats dscores, Floats dmemory, Floats dstrength,
                              Floats dread_key, Floats dwrite_key, Floats derase, Floats dadd);

  static void orthogonal_project_forward(Stored x, Stored direction, double eps, Stored out);
  static void orthogonal_project_backward(Floats dout, Floats x, Floats direction, double eps, Floats dx,
                                          Floats ddirection);

  static void adam(List weights, List grads, std::vector<Ints> ids, List steps, List squares, List means,
                   double lr, double beta1, double beta2, double eps);

  static void topk(Floats query, Stored items, Ints excluded, Ints excluded_offsets, Floats scores,
                   Ints indices);

  static void window_attention(Floats qkv, Ints starts, Ints offsets, Floats out);

  // No op: it fills `dense` from `half`, whose broadcast dimensions count once, or goes `back`.
  static void convert(const Stored& half, float* dense, bool back);
};

// How many threads the calling thread's kernels may use.
inline thread_local int num_threads = 1;

}  // namespace fastrec
