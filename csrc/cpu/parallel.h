// Threads. OpenMP shares torch's pool. Work is cut by the shapes alone, so that no result depends on
// the number of threads or on which of them takes a task.
#pragma once

#include <atomic>
#include <exception>

#include "tile.h"

namespace fastrec {
inline namespace FASTREC_ISA {

// Trained weights produce denormals, which cost some processors a hundred cycles each.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Multiply-adds below which waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 18;
// Moving one float takes about as long as this many multiply-adds.
constexpr int64_t kMoveCost = 16;

// Where one of `parts` equal shares of `count` things begins.
inline int64_t share(int64_t count, int64_t part, int64_t parts) { return count * part / parts; }

// Runs the tasks 0, 1, ... Each thread calls make_worker() once, which is where it sets up its scratch
// memory, and then calls the result for every task that it takes. It takes its own share first, so that
// the same rows meet the same core's cache in one op after another, and then helps the others.
template <class MakeWorker>
void parallel(int64_t tasks, int64_t work, MakeWorker make_worker) {
  struct alignas(64) Counter {
    std::atomic<int64_t> taken{0};
  };
  const int threads = std::clamp<int64_t>(std::min(tasks, work / kWorkPerThread), 1, num_threads);
  std::vector<Counter> shares(threads);
  std::exception_ptr error;  // running out of memory must reach Python, not abort it
  const auto run = [&](int thread) __attribute__((noinline)) {
    try {
      [[maybe_unused]] FlushDenormals flush;
      auto worker = make_worker();
      for (int i = 0; i < threads; ++i) {
        const int owner = (thread + i) % threads;
        const int64_t first = share(tasks, owner, threads), end = share(tasks, owner + 1, threads);
        for (int64_t task; (task = first + shares[owner].taken++) < end;) worker(task);
      }
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  };
  if (threads == 1) {
    run(0);
  } else {
    // Always the whole team: OpenMP would end and restart the threads that a smaller one leaves.
    const int team = std::exchange(num_threads, 1);  // a task that calls a kernel does its work alone
#pragma omp parallel for schedule(static, 1) num_threads(team)
    for (int thread = 0; thread < threads; ++thread) run(thread);
    num_threads = team;
  }
  if (error) std::rethrow_exception(error);
}

// Rows cut into up to `most` equal runs, a power of two of them: enough to balance threads, and few enough
// that each can keep a partial sum of its own.
struct Spans {
  static constexpr int64_t kBlock = 48;  // rows that stay in L1 together; a multiple of every tile height
  int64_t rows, count;

  explicit Spans(int64_t rows, int64_t least = 2 * kBlock, int64_t most = 64) : rows(rows), count(rows > 0) {
    while (0 < count && count < most && 2 * count * least <= rows) count *= 2;
  }

  int64_t begin(int64_t span) const { return share(rows, span, count); }

  // How many rows the block that starts at `first` has at most; none past the end.
  int64_t block_at(int64_t first) const { return std::min(kBlock, rows - first); }

  // Calls body(first, count) for each block of a span.
  template <class Body>
  void each_block(int64_t span, Body body) const {
    const int64_t end = begin(span + 1);
    for (int64_t i = begin(span); i < end; i += kBlock) body(i, std::min(kBlock, end - i));
  }
};

// For rows that share no sum, and cost `work` each.
inline Spans spans_by_work(int64_t rows, int64_t work) {
  return Spans(rows, std::clamp<int64_t>(kWorkPerThread / 2 / (work + 1), 1, 2 * Spans::kBlock));
}

// Calls body(row) for every row; `work` is the cost of one.
template <class Body>
void parallel_rows(int64_t rows, int64_t work, Body body) {
  const Spans spans = spans_by_work(rows, work);
  parallel(spans.count, rows * work, [&] {
    return [&](int64_t span) {
      spans.each_block(span, [&](int64_t first, int64_t count) {
        for (int64_t i = first; i < first + count; ++i) body(i);
      });
    };
  });
}

// out = or += the sum of `count` rows, in their order.
inline void sum_rows(Rows parts, int64_t count, int64_t width, float* out, Write write = Write::assign) {
  const auto columns = [&](auto vectors, int64_t j, int n) INLINE {
    Vec totals[vectors] = {};
    for (int64_t i = 0; i < count; ++i)
      for (int v = 0; v < vectors; ++v) totals[v] += load(parts[i] + j + v * kLanes, n);
    for (int v = 0; v < vectors; ++v, j += kLanes)
      store(out + j, write == Write::add ? totals[v] + load(out + j, n) : totals[v], n);
  };
  int64_t j = 0;  // four sums at a time, since each addition waits for the one before it
  for (; j + 4 * kLanes <= width; j += 4 * kLanes) columns(std::integral_constant<int, 4>(), j, kLanes);
  each_vector(width - j,
              [&](int64_t at, int n) INLINE { columns(std::integral_constant<int, 1>(), j + at, n); });
}

}  // namespace FASTREC_ISA
}  // namespace fastrec
