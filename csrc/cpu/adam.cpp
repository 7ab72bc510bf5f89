// One step of Adam for all of a model's weights.
//
// A table's gradient may come as rows with their ids. The step is still the dense one, but the dense gradient
// exists only for a few rows at a time, in L1.
#include <cmath>

#include "checks.h"
#include "parallel.h"

namespace fastrec {
namespace {

constexpr int64_t kChunk = 4096, kAhead = 1024;  // floats

// A contiguous tensor as rows of `width`, cut into chunks.
struct Parameter {
  float *weight, *mean, *square;
  Floats grad;
  Ints ids;
  int64_t rows, width;
  float rate, unbias;
  int64_t height = std::max<int64_t>(kChunk / width, 1), chunks = ceil_div(rows, height);
  std::vector<int64_t> heads = {},
                       links = {};  // for each chunk, a list of the gradient's rows, in their order

  void link() {
    check_ids("a gradient", ids, rows);
    heads.assign(chunks, -1), links.resize(ids.size[0]);
    for (int64_t i = ids.size[0] - 1; i >= 0; --i) links[i] = std::exchange(heads[ids[i] / height], i);
  }

  // Calls body(from, to) for each row of the gradient that falls in a chunk, with its place in `dense`.
  template <class Body>
  void each_row(int64_t chunk, float* dense, Body body) const {
    for (int64_t i = heads[chunk]; i >= 0; i = links[i])
      body(grad.row(i), dense + (ids[i] - chunk * height) * width);
  }
};

inline Vec root(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

}  // namespace

template <Isa isa>
void Cpu<isa>::adam(List weights, List grads, std::vector<Ints> ids, List steps, List squares, List means,
                    double lr, double beta1, double beta2, double eps) {
  std::vector<Parameter> parameters;
  std::vector<std::pair<size_t, int64_t>> tasks;
  int64_t floats = 0, room = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const Floats& w = weights[i];
    int64_t count = 1;
    for (int d = 0; d < w.dims; ++d) count *= w.size[d];
    const double step = ++*steps[i].data;
    if (count == 0) continue;
    const int64_t width = ids[i] ? w.size[1] : 1;
    const float rate = lr / (1 - std::pow(beta1, step)), unbias = 1 / std::sqrt(1 - std::pow(beta2, step));
    parameters.push_back(
        {w.data, means[i].data, squares[i].data, grads[i], ids[i], count / width, width, rate, unbias});
    if (ids[i]) parameters.back().link(), room = std::max({room, kChunk, width});
    for (int64_t chunk = 0; chunk < parameters.back().chunks; ++chunk)
      tasks.push_back({parameters.size() - 1, chunk});
    floats += count;
  }

  parallel(tasks.size(), floats * kMoveCost, [&] {
    return [&, dense = Buffer(1, room)](int64_t task) {
      const Parameter& p = parameters[tasks[task].first];
      const int64_t chunk = tasks[task].second, first = chunk * p.height * p.width, width = p.width;
      if (p.ids)
        p.each_row(chunk, dense.data, [=](const float* from, float* to) {
          each_vector(width,
                      [=](int64_t j, int n) { store(to + j, load(to + j, n) + load(from + j, n), n); });
        });
      const float* const grad = p.ids ? dense.data : p.grad.data + first;
      float *const weight = p.weight + first, *const mean = p.mean + first, *const square = p.square + first;
      const float new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2, rate = p.rate, unbias = p.unbias,
                  tiny = eps;
      each_vector(std::min(p.height * width, p.rows * width - first), [=](int64_t j, int n) INLINE {
        for (const float* x : {weight, mean, square}) prefetch(x + j, kAhead);
        const Vec g = load(grad + j, n), before = load(mean + j, n);
        const Vec m = before + (g - before) * new1, v = load(square + j, n) * old2 + new2 * g * g;
        store(mean + j, m, n), store(square + j, v, n);
        store(weight + j, load(weight + j, n) - rate * m / (root(v) * unbias + tiny), n);
      });
      if (p.ids) p.each_row(chunk, dense.data, [=](const float*, float* to) { std::fill_n(to, width, 0.f); });
    };
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
