// The two ops that read rows of a table by id:
//   embed:       out[i] = dropout(scale table[ids[i]] + places[positions[i]])
//   gather_dot:  out[i][j] = x[i] . table[ids[i][j]]
// The gathered rows never reach memory.
#include "checks.h"
#include "random.h"
#include "scatter.h"

namespace fastrec {
namespace {

// The row that will be wanted a few turns after the i-th of `count` ids, to be fetched meanwhile.
const float* later_row(const Floats& table, const Ints& ids, int64_t i, int64_t count) {
  return table.row(ids.data[std::min(i + 8, count - 1)]);
}

}  // namespace

template <Isa isa>
void Cpu<isa>::embed_forward(Floats table, Ints ids, Floats places, Ints positions, double scale, Ints seed,
                             double p, Floats out) {
  check_ids("ids", ids, table.size[0]);
  check_ids("positions", positions, places.size[0]);
  const int64_t width = table.size[1];
  parallel_rows(
      ids.size[0], width * kMoveCost, [=, drop = Dropout(seed, p), scale = float(scale)](int64_t i) {
        const uint32_t key = drop.row_key(uint32_t(i));
        const float *item = table.row(ids[i]), *place = places.row(positions[i]);
        const float* later = later_row(table, ids, i, ids.size[0]);
        float* to = out.row(i);
        each_vector(width, [&](int64_t j, int n) {
          prefetch(later + j);
          store(to + j, drop(key, drop.col_keys(j), load(item + j, n) * scale + load(place + j, n)), n);
        });
      });
}

template <Isa isa>
void Cpu<isa>::embed_backward(Floats dout, Ints ids, Ints positions, double scale, Ints seed, double p,
                              Floats dtable, Floats dplaces) {
  const Dropout drop(seed, p);
  const auto times = [&](float factor) {
    return [=](int64_t i) {
      return [drop, factor, key = drop.row_key(uint32_t(i)), from = dout.row(i)](int64_t j, int n) {
        return drop(key, drop.col_keys(j), load(from + j, n)) * factor;
      };
    };
  };
  scatter(dtable, ids, dout.size[0], times(scale));
  scatter(dplaces, positions, positions.size[0], times(1));
}

template <Isa isa>
void Cpu<isa>::gather_dot_forward(Floats x, Floats table, Ints ids, Floats out) {
  check_ids("ids", ids, table.size[0]);
  const int64_t width = x.size[1], picks = ids.size[1];
  parallel_rows(x.size[0], picks * width * kMoveCost, [=](int64_t i) {
    for (int64_t pick = 0; pick < picks; ++pick) {
      const float *a = x.row(i), *b = table.row(ids.row(i)[pick]);
      const float* later = later_row(table, ids, i * picks + pick, x.size[0] * picks);
      Vec dot{};
      each_vector(width,
                  [&](int64_t j, int n) { prefetch(later + j), dot += load(a + j, n) * load(b + j, n); });
      out.row(i)[pick] = sum(dot);
    }
  });
}

template <Isa isa>
void Cpu<isa>::gather_dot_backward(Floats dout, Floats x, Floats table, Ints ids, bool sparse, Floats dx,
                                   Floats dtable) {
  const int64_t width = x.size[1], picks = ids.size[1];
  parallel_rows(x.size[0], picks * width * kMoveCost, [=](int64_t i) {
    each_vector(width, [&](int64_t j, int n) {
      Vec total{};
      for (int64_t pick = 0; pick < picks; ++pick)
        total += dout.row(i)[pick] * load(table.row(ids.row(i)[pick]) + j, n);
      store(dx.row(i) + j, total, n);
    });
  });
  scatter(dtable, sparse ? Ints{} : ids, x.size[0] * picks, [=](int64_t i) {
    return [from = x.row(i / picks), factor = dout.row(i / picks)[i % picks]](int64_t j, int n) {
      return load(from + j, n) * factor;
    };
  });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
