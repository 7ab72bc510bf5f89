// fastrec._C: one submodule of kernels for each instruction set that this processor runs.
#include <pybind11/stl.h>

#include "caster.h"
#include "cpu/checks.h"
#include "widened.h"

namespace py = pybind11;

namespace fastrec {

// Python calls a kernel with the number of threads and of its inputs, and then its arguments.
template <Isa isa, class... Args>
auto callable(void (*kernel)(Args...)) {
  return [kernel](int threads, int inputs, typename Widened<isa, Args>::Given... given) {
    num_threads = threads;
    const auto run = [&](auto&&... args) { kernel(std::move(args.value)...), (args.finish(), ...); };
    const auto is_output = [&] { return inputs-- <= 0; };  // within braces, calls run in order
    std::apply(run, std::tuple<Widened<isa, Args>...>{Widened<isa, Args>(given, is_output())...});
  };
}

template <Isa isa>
void bind(py::module_& parent, const char* name) {
  using K = Cpu<isa>;
  py::module_ module = parent.def_submodule(name);
  const auto def = [&](const char* op, auto kernel) {
    module.def(op, callable<isa>(kernel), py::call_guard<py::gil_scoped_release>());
  };
  def("adam", K::adam);
  def("attention_forward", K::attention_forward);
  def("attention_backward", K::attention_backward);
  def("block_forward", K::block_forward);
  def("block_backward", K::block_backward);
  def("sasrec_last", K::sasrec_last);
  def("sasrec_bce", K::sasrec_bce);
  def("dot_pool_forward", K::dot_pool_forward);
  def("dot_pool_backward", K::dot_pool_backward);
  def("sdpa_forward", K::sdpa_forward);
  def("sdpa_backward", K::sdpa_backward);
  def("attention_pool_forward", K::attention_pool_forward);
  def("attention_pool_backward", K::attention_pool_backward);
  def("dropout", K::dropout);
  def("embed_forward", K::embed_forward);
  def("embed_backward", K::embed_backward);
  def("gather_dot_forward", K::gather_dot_forward);
  def("gather_dot_backward", K::gather_dot_backward);
  def("layer_norm_forward", K::layer_norm_forward);
  def("layer_norm_backward", K::layer_norm_backward);
  def("linear_forward", K::linear_forward);
  def("linear_backward", K::linear_backward);
  def("linear_cross_entropy", K::linear_cross_entropy);
  def("masked_softmax_forward", K::masked_softmax_forward);
  def("masked_softmax_backward", K::masked_softmax_backward);
  def("memory_forward", K::memory_forward);
  def("memory_backward", K::memory_backward);
  def("orthogonal_project_forward", K::orthogonal_project_forward);
  def("orthogonal_project_backward", K::orthogonal_project_backward);
  def("topk", K::topk);
  def("window_attention", K::window_attention);
  parent.attr("isas").attr("append")(name);
}

}  // namespace fastrec

PYBIND11_MODULE(_C, m) {
  using namespace fastrec;
  m.attr("compiler") = __VERSION__;
#ifdef _OPENMP
  m.attr("openmp") = true;
#else
  m.attr("openmp") = false;
#endif
  dlpack::connect();
  m.def("plain", dlpack::plain);
  m.def("shapes", dlpack::shapes);
  m.def("check_offsets", check_offsets);

  m.attr("isas") = py::list();  // widest first
  m.attr("multiplies_bfloat16") = false;
#ifdef __x86_64__
  m.attr("multiplies_bfloat16") = __builtin_cpu_supports("avx512bf16") != 0;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    bind<Isa::avx512>(m, "avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) bind<Isa::avx2>(m, "avx2");
#endif
  bind<Isa::baseline>(m, "baseline");
}
