// Runs a plan on threads.
#pragma once

#include <vector>

#include "plan.h"

namespace agentsched {

// The kernels that this CPU can run, widest first.
const std::vector<const Kernel*>& supported_kernels();

// Fills each sequence's `out`. No size may be 0. No bit of the result depends on `threads`, on L2 or L3, or
// on the other sequences.
void attend(const Kernel& kernel, const Problem& problem, std::vector<Sequence> sequences, Caches caches,
            int threads);

// Keeps the threads' multiply-add units as busy as they can be, and returns the operations done.
double multiply_add(const Kernel& kernel, Index rounds, int threads);

}  // namespace agentsched
