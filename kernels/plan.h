// Cuts a call into pieces that fit the caches.
//
//   L1   a block: the keys whose scores against one tile stay in L1
//   L2   a task: the tiles that stay in L2 while the blocks go past
//   L3   a pass: the keys and values that are packed once, and stay in L3 while all threads' tasks read them
//
// The blocking and the costliest-first task order follow CACPU (arXiv 2610.38809). L3 blocking and that order
// gain nothing measurable on two cores. They are meant for many cores, where they have not been measured.
#pragma once

#include <vector>

#include "problem.h"

namespace agentsched {

// In bytes, as one core sees them.
struct Caches {
  Index l1, l2, l3;
};

// Consecutive keys of one head, and the rows that visit them.
struct Slab {
  const Sequence* sequence;
  Index kv_head;
  Range rows, keys;
  Index packed_at;  // in blocks, from the start of the pass's memory; negative if each task packs for itself
  bool partial;     // the head has more keys, in other passes
};

// At most one slab of a pass is partial.
using Pass = std::vector<Slab>;

struct Plan {
  Blocking blocking;
  Footprint footprint;
  Index task_tiles;     // at most
  Index packed_blocks;  // in the largest pass
  Index carried_tiles;  // in the largest head that takes several passes
  std::vector<Pass> passes;
};

Plan make_plan(const Kernel& kernel, const Problem& problem, const std::vector<Sequence>& sequences,
               Caches caches, int threads);

// In the order in which threads should claim them.
std::vector<Task> make_tasks(const Problem& problem, const Plan& plan, const Pass& pass, int threads,
                             const float* packed, float* states);

}  // namespace agentsched
