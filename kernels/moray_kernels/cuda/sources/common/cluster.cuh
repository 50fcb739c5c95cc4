// Hopper's clusters: blocks that run at the same time, and can reach each other's shared memory.
// On older cards every cluster is one block, and none of this is reached.
#pragma once

#include "wgmma.cuh"

namespace moray {

constexpr int kLargestCluster = kHopper ? 16 : 1;

// Every thread of the cluster arrives, and later waits. Only the barriers that it has set up are published by this,
// which spares it a wait for all its other writes.
MORAY_INLINE void arrive_in_cluster() {
  MORAY_ON_HOPPER("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" :: : "memory");
}
MORAY_INLINE void wait_for_cluster() { MORAY_ON_HOPPER("barrier.cluster.wait;" :: : "memory"); }

// Like __syncthreads(), for the whole cluster.
MORAY_INLINE void meet_cluster() { MORAY_ON_HOPPER("barrier.cluster.arrive; barrier.cluster.wait;" :: : "memory"); }

// The same place in the shared memory of block `rank`, which must not have ended.
template <typename T>
MORAY_INLINE T read_from_block(int rank, const T* place) {
  MORAY_ON_HOPPER("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(rank));
  return *place;
}

// Counts the bytes that other blocks send to this one.
struct Doorbell {
  uint64_t barrier;

  // By a whole warp: setting up a barrier compiles to an instruction of all its lanes.
  MORAY_INLINE void expect(int bytes) {
    const Barrier own{shared_address(this)};
    if (elect_one()) own.expect_arrivals(1);
    __syncwarp();
    if (elect_one()) own.arrive_expecting(bytes);
  }

  MORAY_INLINE void wait() const {
    MORAY_ON_HOPPER(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%0], 0; @!p bra again; }" ::"r"(
            shared_address(this)) : "memory");
  }

  // Writes to `place` in block `rank`, and rings that block's bell.
  MORAY_INLINE void send(int rank, void* place, float4 v) const {
    MORAY_ON_HOPPER("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                        in_block(rank, place)),
                    "r"(in_block(rank, this)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w) : "memory");
  }
  MORAY_INLINE void send(int rank, void* place, float2 v) const {
    MORAY_ON_HOPPER("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];" ::"r"(
                        in_block(rank, place)),
                    "r"(in_block(rank, this)), "f"(v.x), "f"(v.y) : "memory");
  }

  static MORAY_INLINE uint32_t in_block(int rank, const void* place) {
    uint32_t address = shared_address(place);
    MORAY_ON_HOPPER("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }
};

}  // namespace moray
