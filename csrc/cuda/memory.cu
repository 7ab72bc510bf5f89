// Reads and writes of a slot memory. ../memory.h has the formulas.
#include "own_bank.h"
#include "shared_bank.h"

namespace fastrec {

template <class T>
void Cuda<T>::memory_forward(V memory, Floats strength, V read_key, V write_key, V erase, V add,
                             Floats weights, Floats cosines, Floats inverse, Floats kept, V read, V updated) {
  const Access<T> a{memory, strength, {read_key, write_key}, erase, add, weights, cosines, inverse, kept};
  const Results<T> out{read, updated};
  if (a.n == 1) return launch(memory_own_forward<T>, a.banks, a, out);
  launch(memory_lengths<T>, ceil_div(a.banks * a.slots, kGroups), a);
  launch(memory_keys_forward<T>, a.banks * ceil_div(a.n, kSide), a, out);
  if (updated) launch(memory_slots_forward<T>, a.banks * ceil_div(a.slots, kSide), a, out);
}

template <class T>
void Cuda<T>::memory_backward(V memory, Floats strength, V read_key, V write_key, V erase, V add,
                              Floats weights, Floats cosines, Floats inverse, Floats kept, V dread,
                              V dupdated, Floats dscores, V dmemory, Floats dstrength, V dread_key,
                              V dwrite_key, V derase, V dadd) {
  const Access<T> a{memory, strength, {read_key, write_key}, erase, add, weights, cosines, inverse, kept};
  const AccessGradients<T> g{dread,  dupdated, dscores, dmemory, dstrength, {dread_key, dwrite_key},
                             derase, dadd};
  if (a.n == 1) return launch(memory_own_backward<T>, a.banks, a, g);
  launch(memory_keys_backward<T>, a.banks * ceil_div(a.n, kSide), a, g);
  if (dmemory) launch(memory_slots_backward<T>, a.banks * ceil_div(a.slots, kSide), a, g);
}

template struct Cuda<float>;
template struct Cuda<__half>;
template struct Cuda<__nv_bfloat16>;

}  // namespace fastrec
