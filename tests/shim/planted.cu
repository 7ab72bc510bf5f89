// A kernel that reverses an array through shared memory, with the fault that its argument names.
#include <cstdio>
#include <string>
#include <vector>

#include "../../csrc/cuda/group.h"

using namespace fastrec;

enum Fault { none, barrier, shared_index, global_index, shuffle };

static __global__ void reverse(float* x, Fault fault) {
  __shared__ float tile[kThreads];
  tile[threadIdx.x + (fault == shared_index)] = x[threadIdx.x];
  if (fault == shuffle && lane() > 0) group_sum(Quad{});
  if (fault != barrier) __syncthreads();
  x[threadIdx.x + (fault == global_index)] = tile[kThreads - 1 - threadIdx.x];
}

int main(int, char** argv) {
  const std::vector<std::string> names{"none", "barrier", "shared_index", "global_index", "shuffle"};
  std::vector<float> x(kThreads);
  for (int i = 0; i < kThreads; ++i) x[i] = i + 1;
  launch(reverse, 1, x.data(), Fault(std::find(names.begin(), names.end(), argv[1]) - names.begin()));
  for (int i = 0; i < kThreads; ++i)
    if (x[i] != kThreads - i) return std::fputs("wrong result\n", stderr), 1;
}
