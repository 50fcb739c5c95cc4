// A ring of stages in shared memory, between those who fetch and those who multiply.
#pragma once

#include "../common/numbers.cuh"

namespace moray {

struct RingShape {
  int stages, stage_bytes;
};

// One thread's place in the ring. Each stage has a pair of barriers.
struct Ring {
  uint32_t memory, barriers;  // the current stage's
  int remaining, phase = 0;

  // Called by whole warps.
  static MORAY_INLINE Ring first(const void* memory, const void* barriers, RingShape shape) {
    return {uint32_t(same_in_warp(shared_address(memory))), uint32_t(same_in_warp(shared_address(barriers))),
            shape.stages};
  }

  MORAY_INLINE Barrier filled() const { return {barriers}; }
  MORAY_INLINE Barrier drained() const { return {barriers + 8}; }
  MORAY_INLINE Ring ahead(int stages, RingShape shape) const {
    return {memory + stages * shape.stage_bytes, barriers + stages * 16, remaining - stages, phase};
  }
  MORAY_INLINE void advance(RingShape shape) {
    const bool wraps = --remaining == 0;
    const int step = wraps ? 1 - shape.stages : 1;
    memory += step * shape.stage_bytes, barriers += step * 16;
    remaining = wraps ? shape.stages : remaining, phase ^= wraps;
  }
};

}  // namespace moray
