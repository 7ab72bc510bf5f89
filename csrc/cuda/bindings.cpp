// fastrec._cuda: one submodule of kernels for each dtype.
#include "../caster.h"
#include "api.h"

namespace py = pybind11;

namespace fastrec {

template <class T>
void bind(py::module_& parent, const char* dtype) {
  using K = Cuda<T>;
  py::module_ module = parent.def_submodule(dtype);
  module.def("memory_forward", K::memory_forward);
  module.def("memory_backward", K::memory_backward);
  module.def("orthogonal_project_forward", K::orthogonal_project_forward);
  module.def("orthogonal_project_backward", K::orthogonal_project_backward);
}

}  // namespace fastrec

PYBIND11_MODULE(_cuda, m) {
  using namespace fastrec;
  dlpack::connect();
  m.attr("version") = CUDART_VERSION;
#ifdef CUDA_EMULATED
  m.attr("emulated") = true;
#else
  m.attr("emulated") = false;
#endif
  // This module has a runtime of its own, which torch's choice of a device may not have reached.
  m.def("use", [](int device, uintptr_t handle) {
    check(cudaSetDevice(device));
    stream = reinterpret_cast<cudaStream_t>(handle);
  });
  bind<float>(m, "float32");
  bind<__half>(m, "float16");
  bind<__nv_bfloat16>(m, "bfloat16");
}
