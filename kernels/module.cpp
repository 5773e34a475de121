// The Python binding. agentsched.attention explains mistakes to users; the checks here keep memory safe.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "schedule.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace agentsched {
namespace {

// (batch, heads, length, dim)
template <class T>
using Array = nb::ndarray<T, nb::ndim<4>, nb::device::cpu>;

constexpr std::size_t kMaxSize = 1 << 30;  // masks compare positions in 32-bit lanes

void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

template <class T>
View<T> view(const Array<T>& array, Index batch) {
  return {array.data() + batch * array.stride(0), array.stride(1), array.stride(2), array.stride(3)};
}

const Kernel& find_kernel(const std::string& isa) {
  for (const Kernel* kernel : supported_kernels()) {
    if (isa == kernel->isa) return *kernel;
  }
  throw nb::value_error("this CPU cannot run that instruction set");
}

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Kernel* kernel : supported_kernels()) names.emplace_back(kernel->isa);
  return names;
}

void attend_arrays(const Array<const float>& q, const Array<const float>& k, const Array<const float>& v,
                   const Array<float>& out, bool causal, float scale, Index window, int threads,
                   const std::string& isa) {
  for (int axis = 0; axis < 4; ++axis) {
    for (const std::size_t size : {q.shape(axis), k.shape(axis), v.shape(axis)}) {
      require(size > 0 && size <= kMaxSize, "every size must be from 1 to 2^30");
    }
    require(axis == 3 || v.shape(axis) == k.shape(axis), "v does not match k");
    require(out.shape(axis) == (axis == 3 ? v : q).shape(axis), "out does not match q and v");
  }
  require(q.shape(0) == k.shape(0) && q.shape(1) % k.shape(1) == 0 && q.shape(3) == k.shape(3),
          "k does not match q");
  require(window >= 0 && threads >= 1, "window or threads is out of range");
  require(q.shape(2) <= k.shape(2) || (!causal && window == 0), "a mask needs a key for every query");

  const auto size = [](const auto& array, int axis) { return static_cast<Index>(array.shape(axis)); };
  const Kernel& kernel = find_kernel(isa);
  const Problem problem{size(k, 1), size(q, 1) / size(k, 1), size(k, 3), size(v, 3), scale, causal, window};
  std::vector<Sequence> sequences;
  for (Index b = 0; b < size(q, 0); ++b) {
    sequences.push_back({view(q, b), view(k, b), view(v, b), view(out, b), size(q, 2), size(k, 2)});
  }
  const nb::gil_scoped_release unlocked;
  attend(kernel, problem, sequences, threads);
}

}  // namespace
}  // namespace agentsched

NB_MODULE(_kernel, module) {
  module.def("supported_isas", agentsched::supported_isas, "What this CPU can run, widest first.");
  module.def("attend", agentsched::attend_arrays, "q"_a.noconvert(), "k"_a.noconvert(), "v"_a.noconvert(),
             "out"_a.noconvert(), nb::kw_only(), "causal"_a, "scale"_a, "window"_a, "threads"_a, "isa"_a,
             "Writes attention into `out`. A window of 0 is no limit.");
}
