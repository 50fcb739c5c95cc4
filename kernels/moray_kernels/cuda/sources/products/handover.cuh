// Lets an expert layer's second product begin before the first has ended.
//
// The first product's last round of tiles leaves many multiprocessors free, and the second's blocks start there.
// Their own first tiles belong to experts that were finished long before, so they need only be told so.
#pragma once

#include "../common/numbers.cuh"

namespace moray::tiled {

struct Handover {
  unsigned arrived_warps;  // zero between launches
  int finished_experts;

  // By the first product, before it admits the second.
  MORAY_INLINE void withdraw() {
    atomicExch(&finished_experts, 0);
    __threadfence();
  }

  // By each of the first product's `warps`, once it has stored all its results for the first `experts`.
  MORAY_INLINE void arrive(int experts, int warps) {
    __syncwarp();
    if (threadIdx.x % 32 != 0 || !count_arrival(&arrived_warps, warps)) return;
    __threadfence();
    atomicExch(&finished_experts, experts);
  }

  MORAY_INLINE bool has_finished(int expert) const {
    return __all_sync(kAllLanes, load_acquiring(&finished_experts) > expert);
  }
};

}  // namespace moray::tiled
