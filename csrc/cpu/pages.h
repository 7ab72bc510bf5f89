// A large output is often freshly mapped, and a fault for each small page takes longer than filling it.
#pragma once

#include <algorithm>

#include "../api.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastrec {
inline namespace FASTREC_ISA {

// Asks for huge pages inside a contiguous tensor, as NumPy does. The system may refuse.
template <class T, int N>
inline void prefer_huge_pages([[maybe_unused]] const View<T, N>& x) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  uintptr_t bytes = 0;
  for (int d = 0; d < x.dims; ++d)
    if (x.size[d] > 1) bytes = std::max<uintptr_t>(bytes, x.size[d] * x.stride[d] * sizeof(T));
  const uintptr_t start = reinterpret_cast<uintptr_t>(x.data), first = (start + kPage - 1) / kPage * kPage;
  if (bytes >= 4 * kPage)
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
