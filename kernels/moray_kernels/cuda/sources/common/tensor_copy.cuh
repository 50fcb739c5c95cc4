// Hopper's copy engine can move a box of a matrix to shared memory, swizzled, with zeros past the matrix's edges.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include "warpgroup.cuh"

namespace moray {

// For boxes that are the first `box_rows` of one slab of a SharedMatrix.
inline CUtensorMap describe_slabs(Rows<const bf16> matrix, int rows, int columns, int box_rows) {
  if constexpr (!kHopper) return {};
  // Looked up now, so that the library can be built where there is no driver.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  const cuuint64_t sizes[2] = {cuuint64_t(columns), cuuint64_t(rows)};
  const cuuint64_t row_bytes = sizeof(bf16) * (rows == 1 ? columns : matrix.stride);
  const cuuint32_t box[2] = {kSlabColumns, cuuint32_t(box_rows)}, steps[2] = {1, 1};
  CUtensorMap map;
  MORAY_REQUIRE(encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<bf16*>(matrix.data), sizes,
                                 &row_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS)
      << "the driver cannot describe this matrix to the copy engine";
  return map;
}

MORAY_INLINE void prefetch_description(const CUtensorMap& map) {
  MORAY_ON_HOPPER("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The phase of `landed` cannot end before the slab is there. `box_rows` is the map's.
template <int RowCount>
MORAY_INLINE void copy_slab(SharedMatrix<RowCount> target, const CUtensorMap& map, int row, int column, Barrier landed,
                            CachePolicy policy = false, int box_rows = RowCount) {
#ifdef MORAY_HOPPER
  landed.expect_bytes(box_rows * target.kRowBytes);
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target.address),
      "l"(&map), "r"(column), "r"(row), "r"(landed.address), "l"(policy.bits)
      : "memory");
#endif
}

}  // namespace moray
