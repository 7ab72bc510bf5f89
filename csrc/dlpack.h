// Reads a torch.Tensor through DLPack's C exchange API, whose layout is fixed within a major version. So one
// binary serves every torch, and a tensor costs nanoseconds where its Python attributes cost a microsecond.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

namespace fastrec::dlpack {

struct Tensor {
  char* data;
  int32_t device_type, device_id, dims;
  uint8_t dtype_code, bits;
  uint16_t lanes;
  int64_t *size, *stride;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void* unused[4];
  int (*describe)(PyObject*, Tensor*);
};

constexpr int kCpu = 1, kFloat = 2, kBfloat = 4;

inline const Exchange* exchange;
inline PyTypeObject *tensor_type, *parameter_type;

inline void connect() {
  const auto torch = pybind11::module_::import("torch");
  const pybind11::object tensor = torch.attr("Tensor"), parameter = torch.attr("nn").attr("Parameter");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.ptr());
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter.ptr());
  const pybind11::object capsule = pybind11::getattr(tensor, "__dlpack_c_exchange_api__", pybind11::none());
  if (!capsule.is_none()) exchange = capsule.cast<pybind11::capsule>().get_pointer<Exchange>();
  if (!exchange || exchange->major != 1 || !exchange->describe)
    throw pybind11::import_error("fastrec needs a torch with version 1 of DLPack's C exchange API");
}

// False for what has no memory of its own, such as a meta tensor or one that a transform has wrapped.
inline bool read(PyObject* object, Tensor& x) {
  if (!PyObject_TypeCheck(object, tensor_type)) return false;
  if (exchange->describe(object, &x) != 0) return PyErr_Clear(), false;
  return x.data || std::count(x.size, x.size + x.dims, 0);
}

// Whether every tensor among `args`, or in a list there, is an ordinary one on the CPU, with no need of
// torch's dispatcher.
inline bool plain(pybind11::handle args) {
  Tensor x;
  for (const pybind11::handle arg : args) {
    const PyTypeObject* type = Py_TYPE(arg.ptr());
    if (type == tensor_type || type == parameter_type) {
      if (!read(arg.ptr(), x) || x.device_type != kCpu) return false;
    } else if (PyObject_TypeCheck(arg.ptr(), tensor_type)) {
      return false;
    } else if (PyList_Check(arg.ptr()) && !plain(arg)) {
      return false;
    }
  }
  return true;
}

// The shape of each, or None unless all are contiguous float32 tensors on the CPU.
inline pybind11::object shapes(pybind11::list tensors) {
  pybind11::tuple all(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    Tensor x;
    if (!read(tensors[i].ptr(), x) || x.device_type != kCpu || x.dtype_code != kFloat || x.bits != 32)
      return pybind11::none();
    pybind11::tuple shape(x.dims);
    for (int64_t d = x.dims - 1, step = 1; d >= 0; step *= x.size[d--]) {
      if (x.size[d] > 1 && x.stride[d] != step) return pybind11::none();
      shape[d] = x.size[d];
    }
    all[i] = shape;
  }
  return all;
}

}  // namespace fastrec::dlpack
