// Cuts a call into tasks and runs them on threads.
#pragma once

#include <vector>

#include "problem.h"

namespace agentsched {

// The kernels that this CPU can run, widest first.
const std::vector<const Kernel*>& supported_kernels();

// Fills each sequence's `out`. No size may be 0, and every query must see at least one key.
// The result does not depend on `threads`, up to rounding.
void attend(const Kernel& kernel, const Problem& problem, const std::vector<Sequence>& sequences,
            int threads);

}  // namespace agentsched
