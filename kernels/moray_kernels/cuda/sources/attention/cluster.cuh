// Hopper's clusters: blocks that run at the same time, and can write to each other's shared memory.
// On older cards every cluster is one block, and none of this is reached.
#pragma once

#include "../common/ptx.cuh"

namespace moray {

constexpr int kLargestCluster = kHopper ? 16 : 1;

// Every thread of the cluster arrives, then waits. What it wrote before arriving is seen after the wait.
MORAY_INLINE void arrive_in_cluster() {
#ifdef MORAY_HOPPER
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

// Only says that this thread has come, which spares it a fence.
MORAY_INLINE void arrive_in_cluster_relaxed() {
#ifdef MORAY_HOPPER
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

MORAY_INLINE void wait_for_cluster() {
#ifdef MORAY_HOPPER
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of the cluster's block `rank`.
template <typename T>
MORAY_INLINE T* in_block(int rank, T* place) {
#ifdef MORAY_HOPPER
  asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(rank));
#endif
  return place;
}

// As launch(), in clusters of `blocks` along z.
template <typename Arguments>
void launch_in_clusters(void (*kernel)(Arguments), dim3 grid, int blocks, int threads, int shared_bytes,
                        const Arguments& arguments) {
  if (blocks == 1 || grid.y == 0) return launch(kernel, grid, threads, shared_bytes, arguments);
  int device;
  check(cudaGetDevice(&device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {1, 1, unsigned(blocks)};
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
  const cudaLaunchConfig_t config{grid, dim3(threads), size_t(shared_bytes), stream, attributes, 2};
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

}  // namespace moray
