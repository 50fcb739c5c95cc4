// Hopper's copy engine can move a box of a matrix to shared memory, swizzled, with zeros past the matrix's edges.
// A fetch leaves it to the caller to tell the barrier how many bytes to expect: a fetcher is one thread, whose every
// instruction waits for the one before, so it does that once for a whole stage.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "warpgroup.cuh"

namespace moray {

// An array of 16-bit or 32-bit values. Sizes go from the innermost out, and strides are in bytes.
template <typename Element, int Rank>
CUtensorMap describe_array(const Element* data, const int64_t (&sizes)[Rank], const int64_t (&strides)[Rank - 1],
                           const int (&box)[Rank], CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  // Looked up now, so that the library can be built where there is no driver.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  const auto type = sizeof(Element) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  MORAY_REQUIRE(encode &&
                encode(&map, type, Rank, const_cast<Element*>(data), reinterpret_cast<const cuuint64_t*>(sizes),
                       reinterpret_cast<const cuuint64_t*>(strides), reinterpret_cast<const cuuint32_t*>(box), steps,
                       CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
                       CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS)
      << "the driver cannot describe this matrix to the copy engine";
  return map;
}

// For boxes that are the first `box_rows` of one slab of a SharedMatrix.
inline CUtensorMap describe_slabs(Rows<const bf16> matrix, int rows, int columns, int box_rows) {
  if constexpr (!kHopper) return {};
  const int64_t row_bytes = sizeof(bf16) * (rows == 1 ? columns : matrix.stride);
  return describe_array(matrix.data, {columns, rows}, {row_bytes}, {kSlabColumns, box_rows},
                        CU_TENSOR_MAP_SWIZZLE_128B);
}

MORAY_INLINE void prefetch_description(const CUtensorMap& map) {
  MORAY_ON_HOPPER("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define MORAY_FETCH_BOX(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

MORAY_INLINE void fetch_box(uint32_t target, const CUtensorMap& map, int row, int column, Barrier landed) {
  MORAY_ON_HOPPER(MORAY_FETCH_BOX("2d") " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(&map), "r"(column), "r"(row),
                  "r"(landed.address) : "memory");
}

MORAY_INLINE void fetch_box(uint32_t target, const CUtensorMap& map, int row, int column, Barrier landed,
                            CachePolicy policy) {
  MORAY_ON_HOPPER(MORAY_FETCH_BOX("2d") ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target), "l"(&map),
                  "r"(column), "r"(row), "r"(landed.address), "l"(policy.bits) : "memory");
}

MORAY_INLINE void fetch_box(uint32_t target, const CUtensorMap& map, int3 corner, Barrier landed, CachePolicy policy) {
  MORAY_ON_HOPPER(MORAY_FETCH_BOX("3d") ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target), "l"(&map),
                  "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(landed.address), "l"(policy.bits) : "memory");
}

// One copy that lands at the same place in both blocks of a cluster, and counts on the barrier of each.
MORAY_INLINE void fetch_box_for_pair(uint32_t target, const CUtensorMap& map, int row, int column, Barrier landed) {
  MORAY_ON_HOPPER(MORAY_FETCH_BOX("2d") ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target), "l"(&map),
                  "r"(column), "r"(row), "r"(landed.address), "h"(uint16_t{3}) : "memory");
}

#undef MORAY_FETCH_BOX

// A fetch that tells the barrier itself. `box_rows` is the map's.
template <int RowCount>
MORAY_INLINE void copy_slab(SharedMatrix<RowCount> target, const CUtensorMap& map, int row, int column, Barrier landed,
                            CachePolicy policy = false, int box_rows = RowCount) {
  landed.expect_bytes(box_rows * target.kRowBytes);
  fetch_box(target.address, map, row, column, landed, policy);
}

// The copy engine writes a box out, but for what passes the matrix's edges.
MORAY_INLINE void send_box(const CUtensorMap& map, int row, int column, uint32_t source, CachePolicy policy = false) {
  MORAY_ON_HOPPER(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(column), "r"(row), "r"(source), "l"(policy.bits) : "memory");
}

// Until the memory of all this thread's boxes may be written again. The block must not end before.
MORAY_INLINE void wait_until_sent() { MORAY_ON_HOPPER("cp.async.bulk.wait_group.read 0;" :: : "memory"); }

}  // namespace moray
