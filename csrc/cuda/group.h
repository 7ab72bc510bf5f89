// The layout of every kernel here. A block is 16 groups of 16 threads. A group takes a row, 64 columns at a
// time, and each of its threads four neighbours: one 16-byte access in float32. All arithmetic is float32.
#pragma once

#include "api.h"

#define DEVICE __device__ __forceinline__

namespace fastrec {
namespace {

constexpr int kLanes = 16, kGroups = 16, kThreads = kLanes * kGroups, kCols = 4 * kLanes;

DEVICE int group() { return threadIdx.x / kLanes; }
DEVICE int lane() { return threadIdx.x % kLanes; }
DEVICE int first_col() { return 4 * lane(); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T at[4];
};
using Quad = Four<float>;

template <class Value>
DEVICE Quad quad(Value value) {
  return {{value(0), value(1), value(2), value(3)}};
}
DEVICE Quad operator+(Quad a, Quad b) {
  return quad([&](int i) { return a.at[i] + b.at[i]; });
}
DEVICE Quad operator-(Quad a, Quad b) {
  return quad([&](int i) { return a.at[i] - b.at[i]; });
}
DEVICE Quad operator*(Quad a, Quad b) {
  return quad([&](int i) { return a.at[i] * b.at[i]; });
}
DEVICE Quad operator*(float a, Quad b) {
  return quad([&](int i) { return a * b.at[i]; });
}
DEVICE Quad splat(float x) { return {{x, x, x, x}}; }
DEVICE float sum(Quad a) { return (a.at[0] + a.at[1]) + (a.at[2] + a.at[3]); }

template <class T>
DEVICE bool whole(const T* at, int64_t left) {
  return left >= 4 && reinterpret_cast<uintptr_t>(at) % sizeof(Four<T>) == 0;
}

template <class T>
DEVICE Quad widened(Four<T> four) {
  return quad([&](int i) { return float(four.at[i]); });
}

// Columns j to j + 3 of a row. Those past its width read as zero, and are not written.
template <class T>
DEVICE Quad load(const T* row, int64_t j, int64_t width) {
  if (!whole(row + j, width - j)) return quad([&](int i) { return j + i < width ? float(row[j + i]) : 0.f; });
  return widened(*reinterpret_cast<const Four<T>*>(row + j));
}

template <class T>
DEVICE void store(T* row, int64_t j, int64_t width, Quad value) {
  const Four<T> four{{T(value.at[0]), T(value.at[1]), T(value.at[2]), T(value.at[3])}};
  if (whole(row + j, width - j)) {
    *reinterpret_cast<Four<T>*>(row + j) = four;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (j + i < width) row[j + i] = four.at[i];
}

// Calls body(j) for this thread's columns of a row.
template <class Body>
DEVICE void each_quad(int64_t width, Body body) {
#pragma unroll 1
  for (int64_t j = first_col(); j < width; j += kCols) body(j);
}

// The `x` of lane() ^ step. The other group of the warp need not take part.
DEVICE float from_lane(float x, int step) {
  return __shfl_xor_sync(0xffffu << (threadIdx.x & kLanes), x, step);
}

// Every thread of a group gets the result.
template <class Op>
DEVICE float across_group(float x, Op op) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) x = op(x, from_lane(x, step));
  return x;
}
DEVICE float group_sum(Quad x) {
  return across_group(sum(x), [](float a, float b) { return a + b; });
}

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, Args... args) {
  void* pointers[] = {&args...};
  check(cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), pointers, 0, stream));
}

}  // namespace
}  // namespace fastrec
