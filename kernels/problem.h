// What the kernel is asked for, and the pieces that it is cut into. Plain data only: this header is
// compiled once per instruction set, and the linker could pick any of those copies of an inline function.
#pragma once

#include <cstdint>

namespace agentsched {

using Index = std::int64_t;

// One sequence of a tensor, (heads, length, dim). Strides count elements.
template <class T>
struct View {
  T* data;
  Index head_stride, position_stride, dim_stride;
};

// The last query stands at the last key.
struct Sequence {
  View<const float> q, k, v;
  View<float> out;
  Index queries, keys;
};

// What the sequences of a call share.
struct Problem {
  Index kv_heads;
  Index group;  // query heads for each KV head
  Index key_dim, value_dim;
  float scale;
  bool causal;
  Index window;  // a query sees keys less than this far away; 0 for no limit
};

struct Range {
  Index begin, end;
};

// A row is one query of one head. The heads of a KV group take turns (row = position * group + head), so
// that a tile of rows spans few positions, and little of it lies beyond the causal diagonal.
struct Task {
  const Sequence* sequence;
  Index kv_head;
  Range rows;
};

constexpr Index kMaxTaskTiles = 64;

// The algorithm, compiled for one instruction set.
struct Kernel {
  const char* isa;
  Index tile_rows;
  Index (*scratch_floats)(const Problem&, Index tiles);
  void (*run)(const Problem&, const Task&, float* scratch);  // scratch is aligned to a cache line
};

extern const Kernel kAvx512, kAvx2, kPortable;

// The keys that a row may see. Neither end ever moves back from one row to the next.
static inline Range visible_keys(const Problem& problem, const Sequence& sequence, Index row) {
  const Index own = row / problem.group + sequence.keys - sequence.queries;
  Range keys{0, sequence.keys};
  if (problem.window > 0) {
    if (own >= problem.window) keys.begin = own - problem.window + 1;
    if (problem.window < keys.end - own) keys.end = own + problem.window;
  }
  if (problem.causal) keys.end = own + 1;
  return keys;
}

// The keys that any of these rows may see.
static inline Range visible_keys(const Problem& problem, const Sequence& sequence, Range rows) {
  return {visible_keys(problem, sequence, rows.begin).begin,
          visible_keys(problem, sequence, rows.end - 1).end};
}

}  // namespace agentsched
