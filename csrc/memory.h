// The tensors of a memory access, for the CPU and the GPU alike. With u_j the slots at unit length, a head
// addresses a bank by w = softmax_j(strength u_j . key / |key|). The read head gives sum_j w_j memory_j. The
// write head gives memory_j kept_j + mean(w_j add), where kept_j = 1 - mean(w_j erase) over a bank's n keys.
#pragma once

#include "api.h"

namespace fastrec {

constexpr float kTiny = 1e-16f;  // a vector whose squared length is no more counts as zero
enum Head { kRead, kWrite };

template <class T>
struct Access {
  View<T> memory;              // [banks, slots, width]
  Floats strength;             // [banks, n] or, like the keys without n, [banks]; broadcast
  View<T> key[2], erase, add;  // [banks, n, width]; a plain read has only the first
  // What forward leaves for backward, where that needs it.
  Floats weights, cosines;  // [banks, heads, n, slots or more]
  Floats inverse;           // [banks, slots]: 1 / |memory_j|
  Floats kept;              // [banks, slots, width]

  int64_t banks = memory.size[0], slots = memory.size[1], width = memory.size[2];
  int64_t n = key[kRead].dims == 3 ? key[kRead].size[1] : 1;
  int heads = key[kWrite] ? 2 : 1;
};

template <class T>
struct Results {
  View<T> read, updated;
};

// A head whose result got no gradient has no `dkey`, and is skipped. So is `dmemory` if nobody wants it.
template <class T>
struct AccessGradients {
  View<T> dread, dupdated;
  Floats dscores;  // scratch for a GPU, shaped like the weights
  View<T> dmemory;
  Floats dstrength;
  View<T> dkey[2], derase, dadd;
};

}  // namespace fastrec
