// A ring of stages in shared memory, between those who fetch and those who multiply.
#pragma once

#include "numbers.cuh"

namespace moray {

struct RingShape {
  int stages, stage_bytes;
};

// One thread's place in the ring. Each stage has the barriers `filled` and `drained`, and a kernel may add its own.
// The addresses move with it, so that a loop spends no instructions on finding them.
template <int Barriers = 2>
struct Ring {
  static constexpr int kBarrierBytes = Barriers * sizeof(uint64_t);
  uint32_t memory, barriers;  // the current stage's
  int remaining, phase = 0;

  // Called by whole warps.
  static MORAY_INLINE Ring first(const void* memory, const void* barriers, RingShape shape) {
    return {uint32_t(same_in_warp(shared_address(memory))), uint32_t(same_in_warp(shared_address(barriers))),
            shape.stages};
  }

  MORAY_INLINE Barrier barrier(int n) const { return {barriers + 8 * n}; }
  MORAY_INLINE Barrier filled() const { return barrier(0); }
  MORAY_INLINE Barrier drained() const { return barrier(1); }
  MORAY_INLINE void expect_arrivals(int fillers, int drainers) const {
    filled().expect_arrivals(fillers), drained().expect_arrivals(drainers);
  }
  MORAY_INLINE void wait_until_filled() const { filled().wait(phase); }
  MORAY_INLINE void wait_until_drained() const { drained().wait(phase ^ 1); }

  MORAY_INLINE Ring ahead(int stages, RingShape shape) const {
    return {memory + stages * shape.stage_bytes, barriers + stages * kBarrierBytes, remaining - stages, phase};
  }
  MORAY_INLINE void advance(RingShape shape) {
    const bool wraps = --remaining == 0;
    const int step = wraps ? 1 - shape.stages : 1;
    memory += step * shape.stage_bytes, barriers += step * kBarrierBytes;
    remaining = wraps ? shape.stages : remaining, phase ^= wraps;
  }
};

}  // namespace moray
