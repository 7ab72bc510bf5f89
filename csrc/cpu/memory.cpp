// Reads and writes of a slot memory. ../memory.h has the formulas.
#include "own_bank.h"
#include "pages.h"
#include "shared_bank.h"

namespace fastrec {

template <Isa isa>
void Cpu<isa>::memory_forward(Floats memory, Floats strength, Floats read_key, Floats write_key, Floats erase,
                              Floats add, Floats weights, Floats cosines, Floats inverse, Floats kept,
                              Floats read, Floats updated) {
  const Access<float> a{memory, strength, {read_key, write_key}, erase, add, weights, cosines, inverse, kept};
  const Results<float> out{read, updated};
  prefer_huge_pages(updated), prefer_huge_pages(weights);
  if (a.n > 1) return shared::run<shared::Forward>(a, out);
  parallel(a.banks, a.banks * a.slots * a.width * kMoveCost,
           [&] { return [&](int64_t bank) { own::forward(a, out, bank); }; });
}

template <Isa isa>
void Cpu<isa>::memory_backward(Floats memory, Floats strength, Floats read_key, Floats write_key,
                               Floats erase, Floats add, Floats weights, Floats cosines, Floats inverse,
                               Floats kept, Floats dread, Floats dupdated, Floats dscores, Floats dmemory,
                               Floats dstrength, Floats dread_key, Floats dwrite_key, Floats derase,
                               Floats dadd) {
  const Access<float> a{memory, strength, {read_key, write_key}, erase, add, weights, cosines, inverse, kept};
  const AccessGradients<float> g{dread,  dupdated, dscores, dmemory, dstrength, {dread_key, dwrite_key},
                                 derase, dadd};
  prefer_huge_pages(dmemory);
  if (a.n > 1) return shared::run<shared::Backward>(a, g);
  const int64_t work = a.banks * a.slots * a.width * kMoveCost;
  if (!dupdated) return parallel(a.banks, work, [&] { return own::Backward<true, false>{a, g}; });
  if (!dread) return parallel(a.banks, work, [&] { return own::Backward<false, true>{a, g}; });
  parallel(a.banks, work, [&] { return own::Backward<true, true>{a, g}; });
}

template struct Cpu<kIsa>;

}  // namespace fastrec
