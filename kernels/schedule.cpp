#include "schedule.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>

#ifdef _OPENMP
#include <omp.h>
#else
#include <future>
#endif
#ifdef AGENTSCHED_X86
#include <xmmintrin.h>
#endif

namespace agentsched {
namespace {

constexpr std::size_t kLineBytes = 64;
constexpr double kL2Share = 0.5;       // for a task's tiles; the rest is for the keys that pass through
constexpr Index kTasksPerThread = 6;  // enough for the short ones to even out the threads' finish

Index l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return reported;
#endif
  return 512 * 1024;
}

Index divide_up(Index a, Index b) { return (a + b - 1) / b; }

// As many as fit in L2, since they share the cost of fetching the keys, unless threads would go idle.
Index tiles_per_task(const Kernel& kernel, const Problem& problem, const std::vector<Sequence>& sequences,
                     int threads) {
  Index tiles = 0;
  for (const Sequence& sequence : sequences) {
    tiles += problem.kv_heads * divide_up(sequence.queries * problem.group, kernel.tile_rows);
  }
  const Index tile_bytes = kernel.tile_rows * (problem.key_dim + problem.value_dim) * sizeof(float);
  const auto fitting = static_cast<Index>(kL2Share * l2_bytes() / tile_bytes);
  return std::clamp<Index>(std::min(fitting, divide_up(tiles, kTasksPerThread * threads)), 1, kMaxTaskTiles);
}

// Costliest first: under a causal mask the last rows cost far more than the first.
std::vector<Task> plan(const Problem& problem, const std::vector<Sequence>& sequences, Index task_rows) {
  std::vector<Task> tasks;
  for (const Sequence& sequence : sequences) {
    const Index rows = sequence.queries * problem.group;
    for (Index head = 0; head < problem.kv_heads; ++head) {
      for (Index row = 0; row < rows; row += task_rows) {
        tasks.push_back({&sequence, head, {row, std::min(row + task_rows, rows)}});
      }
    }
  }
  const auto cost = [&](const Task& task) {
    const Range keys = visible_keys(problem, *task.sequence, task.rows);
    return (task.rows.end - task.rows.begin) * (keys.end - keys.begin);
  };
  std::stable_sort(tasks.begin(), tasks.end(),
                   [&](const Task& a, const Task& b) { return cost(a) > cost(b); });
  return tasks;
}

// Kept between calls by each calling thread: fresh pages would cost a short prompt more than its attention.
float* scratch_memory(std::size_t floats) {
  thread_local std::vector<float> memory;
  memory.resize(std::max(memory.size(), floats + kLineBytes / sizeof(float)));
  void* start = memory.data();
  std::size_t bytes = memory.size() * sizeof(float);
  return static_cast<float*>(std::align(kLineBytes, floats * sizeof(float), start, bytes));
}

// A sharp softmax makes subnormal weights, which x86 multiplies many times slower. They count as 0 while
// this lives; the threads are torch's too, so their setting is put back.
class FlushSubnormals {
#ifdef AGENTSCHED_X86
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

template <class Work>
void on_threads(int threads, const Work& work) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
#else
  std::vector<std::future<void>> others;  // each waits for its thread when it is destroyed
  for (int thread = 1; thread < threads; ++thread) {
    others.push_back(std::async(std::launch::async, work, thread));
  }
  work(0);
#endif
}

}  // namespace

const std::vector<const Kernel*>& supported_kernels() {
  static const auto kernels = [] {
    std::vector<const Kernel*> found;
#ifdef AGENTSCHED_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back(&kAvx512);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#endif
    found.push_back(&kPortable);
    return found;
  }();
  return kernels;
}

void attend(const Kernel& kernel, const Problem& problem, const std::vector<Sequence>& sequences,
            int threads) {
  // Everything is allocated here, because an exception cannot leave a parallel region.
  const Index tiles = tiles_per_task(kernel, problem, sequences, threads);
  const std::vector<Task> tasks = plan(problem, sequences, tiles * kernel.tile_rows);
  const Index floats = kernel.scratch_floats(problem, tiles);
  float* const scratch = scratch_memory(floats * threads);

  std::atomic<std::size_t> next{0};
  on_threads(threads, [&](int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (std::size_t i = next++; i < tasks.size(); i = next++) {
      kernel.run(problem, tasks[i], scratch + thread * floats);
    }
  });
}

}  // namespace agentsched
