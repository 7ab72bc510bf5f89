// What the bindings see of the CUDA kernels. Arguments are those of ../api.h, with elements of type T.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../api.h"

namespace fastrec {

// Each .cu file defines its members, for float, __half and __nv_bfloat16.
template <class T>
struct Cuda {
  using V = View<T>;

  static void memory_forward(V memory, Floats strength, V read_key, V write_key, V erase, V add,
                             Floats weights, Floats cosines, Floats inverse, Floats kept, V read, V updated);
  static void memory_backward(V memory, Floats strength, V read_key, V write_key, V erase, V add,
                              Floats weights, Floats cosines, Floats inverse, Floats kept, V dread,
                              V dupdated, Floats dscores, V dmemory, Floats dstrength, V dread_key,
                              V dwrite_key, V derase, V dadd);

  static void orthogonal_project_forward(V x, V direction, double eps, V out);
  static void orthogonal_project_backward(V dout, V x, V direction, double eps, V dx, V ddirection);
};

// Where the calling thread's kernels run.
inline thread_local cudaStream_t stream = nullptr;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

}  // namespace fastrec
