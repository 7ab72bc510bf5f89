// Runs CUDA kernels on the CPU, for tests: g++ finds this header in place of the toolkit's.
//
// Blocks run one after another, and a block's threads are fibers. Each warp runs ahead until all its threads
// wait at a barrier, and the warps take their turns in a shuffled order, so a missing barrier gives wrong
// results. Shared memory is a static array, whose ends AddressSanitizer guards if it has internal linkage.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#define CUDA_EMULATED
#define CUDART_VERSION 0
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(...)
// The scheduler needs no checks, and they would take most of its time.
#define UNCHECKED __attribute__((no_sanitize_address, noinline))

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
inline dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorLaunchFailure ? "a shuffle waits for a thread that never comes" : "bad launch";
}

namespace shim {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStack = 256 << 10;
enum State { running, at_barrier, done };

struct Fiber {
  void* resume[5];
  bool started;
  State state;
  unsigned shuffles;  // since the last barrier
  float offered[2];   // no thread gets more than one shuffle ahead of its partners
};
inline Fiber fibers[kMostThreads];
inline void* scheduler[5];
inline std::function<void()> kernel;
inline bool progress;

// swapcontext would make a system call at every switch, so it only starts a fiber.
UNCHECKED inline void jump(void** to) { __builtin_longjmp(to, 1); }
UNCHECKED inline void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

UNCHECKED inline void pause(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, progress |= state != running;
  switch_to(self.resume, scheduler);
}

UNCHECKED inline void serve() {
  for (;;) kernel(), pause(done);
}

UNCHECKED inline void start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = new char[kStack], context.uc_stack.ss_size = kStack;
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Until none of its threads can go on. False if some of them wait for each other forever.
UNCHECKED inline bool run_warp(unsigned first, unsigned end) {
  for (bool busy = true; busy;) {
    busy = progress = false;
    for (unsigned t = first; t < end; ++t) {
      if (fibers[t].state != running) continue;
      threadIdx.x = t;
      fibers[t].started ? switch_to(scheduler, fibers[t].resume) : start();
      fibers[t].started = true, busy |= fibers[t].state == running;
    }
    if (busy && !progress) return false;
  }
  return true;
}

UNCHECKED inline bool run_block(unsigned threads) {
  static std::minstd_rand random;
  std::vector<unsigned> warps;
  for (unsigned t = 0; t < threads; t += kWarp) warps.push_back(t);
  for (unsigned t = 0; t < threads; ++t) fibers[t].state = at_barrier;
  for (;;) {
    bool waiting = false;
    for (unsigned t = 0; t < threads; ++t)
      if (fibers[t].shuffles = 0; fibers[t].state == at_barrier) fibers[t].state = running, waiting = true;
    if (!waiting) return true;
    std::shuffle(warps.begin(), warps.end(), random);
    for (const unsigned first : warps)
      if (!run_warp(first, std::min(first + kWarp, threads))) return false;
  }
}

template <class... Args, size_t... I>
void call(void (*function)(Args...), void** args, std::index_sequence<I...>) {
  function(*static_cast<Args*>(args[I])...);
}

}  // namespace shim

inline void __syncthreads() { shim::pause(shim::at_barrier); }

// A thread outside the mask offers NaN.
UNCHECKED inline float __shfl_xor_sync(unsigned mask, float value, int step) {
  using namespace shim;
  const unsigned lane = threadIdx.x % kWarp;
  Fiber* const warp = fibers + threadIdx.x - lane;
  const unsigned turn = ++warp[lane].shuffles;
  warp[lane].offered[turn % 2] = value, progress = true;
  for (unsigned rest = mask; rest; rest &= rest - 1)
    while (warp[__builtin_ctz(rest)].shuffles < turn) pause(running);
  return mask >> lane & mask >> (lane ^ step) & 1 ? warp[lane ^ step].offered[turn % 2] : NAN;
}

template <class... Args>
cudaError_t cudaLaunchKernel(void (*function)(Args...), dim3 grid, dim3 block, void** args, size_t,
                             cudaStream_t) {
  if (!grid.x || !block.x || block.x > shim::kMostThreads) return cudaErrorInvalidConfiguration;
  shim::kernel = [=] { shim::call(function, args, std::index_sequence_for<Args...>{}); };
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x)
    if (!shim::run_block(block.x)) {
      for (shim::Fiber& fiber : shim::fibers) fiber.started = false;
      return cudaErrorLaunchFailure;
    }
  return cudaSuccess;
}
