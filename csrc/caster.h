// How a tensor reaches a kernel.
#pragma once

#include <pybind11/pybind11.h>

#include "api.h"
#include "dlpack.h"

namespace pybind11::detail {

template <class T, int N>
struct type_caster<fastrec::View<T, N>> {
  using Value = fastrec::View<T, N>;
  PYBIND11_TYPE_CASTER(Value, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    if (tensor.is_none()) return true;
    fastrec::dlpack::Tensor x;
    if (!fastrec::dlpack::read(tensor.ptr(), x) || x.dims > N || x.bits != 8 * sizeof(T)) return false;
    value.data = reinterpret_cast<T*>(x.data + x.byte_offset);
    value.dims = x.dims;
    std::copy_n(x.size, x.dims, value.size);
    std::copy_n(x.stride, x.dims, value.stride);
    return true;
  }
};

template <>
struct type_caster<fastrec::Stored> {
  PYBIND11_TYPE_CASTER(fastrec::Stored, const_name("Tensor | None"));

  bool load(handle tensor, bool) {
    using namespace fastrec;
    if (tensor.is_none()) return true;
    dlpack::Tensor x;
    if (!dlpack::read(tensor.ptr(), x) || x.dims > Stored::kDims) return false;
    if (x.dtype_code == dlpack::kBfloat && x.bits == 16)
      value.format = Format::bfloat16;
    else if (x.dtype_code == dlpack::kFloat && x.bits == 16)
      value.format = Format::float16;
    else if (x.dtype_code != dlpack::kFloat || x.bits != 32)
      return false;
    value.data = x.data + x.byte_offset, value.dims = x.dims;
    for (int d = 0; d < x.dims; ++d) value.size[d] = x.size[d], value.stride[d] = x.stride[d] * (x.bits / 8);
    return true;
  }
};

}  // namespace pybind11::detail
