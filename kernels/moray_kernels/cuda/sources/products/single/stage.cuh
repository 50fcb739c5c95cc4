// A few chunks of one strip, as the copy engine brings them to shared memory.
#pragma once

#include "../../common/tensor_copy.cuh"
#include "../product.cuh"

namespace moray::single {

// For bfloat16, `codes` are the weights themselves.
struct WeightMaps {
  CUtensorMap codes, scales;
};

// [chunk] codes, then [chunk] scales. It has whole groups of chunks, each of which is multiplied without a branch.
template <typename Format>
struct Stage {
  static constexpr int kGroupChunks = 4 / Format::kPlanes;
  static constexpr int kCodeBytes = Format::kStripBytes, kScaleBytes = 8 * Format::kScaleBytes;  // of a chunk
  static constexpr int kBytesPerChunk = kCodeBytes + kScaleBytes;
  static constexpr bool kHasScales = kScaleBytes > 0;
  static_assert(kGroupChunks * kBytesPerChunk % 128 == 0, "the copy engine's alignment");

  static WeightMaps describe(const Product& p, int chunks) {
    const auto boxes_of = [&](int bytes) {
      return describe_array(reinterpret_cast<const uint32_t*>(p.weights),
                            {Format::kRecordBytes / 4, p.chunks, p.experts * ceil_div(p.rows, kPanelRows)},
                            {Format::kRecordBytes, Format::kRecordBytes * p.chunks}, {bytes / 4, chunks, 1},
                            CU_TENSOR_MAP_SWIZZLE_NONE);
    };
    return {boxes_of(kCodeBytes), kHasScales ? boxes_of(kScaleBytes) : CUtensorMap{}};
  }

  // Where a strip lies in the stack, as request() takes it.
  static MORAY_INLINE uint32_t origin(const Product& p, int expert, int strip) {
    return 4 * expert * ceil_div(p.rows, kPanelRows) + strip;
  }

  static MORAY_INLINE void request(uint32_t target, const WeightMaps& maps, uint32_t origin, int first, int chunks,
                                   Barrier landed) {
    const int strip = origin % 4, panel = origin / 4;
    fetch_box(target, maps.codes, {strip * (kCodeBytes / 4), first, panel}, landed, true);
    if constexpr (kHasScales) {
      fetch_box(target + chunks * kCodeBytes, maps.scales, {Format::scale_offset(strip, 0) / 4, first, panel}, landed,
                true);
    }
  }

  static MORAY_INLINE int2 lane_offsets(int lane, int chunks) {
    return {16 * lane, chunks * kCodeBytes + lane / 4 * Format::kScaleBytes};
  }

  static MORAY_INLINE typename Format::Share share(int2 place, int chunk) {
    return {0, {place.x + chunk * kCodeBytes, place.y + chunk * kScaleBytes}};
  }

  // From lane 4g+t's sums for the fragment's rows g and g+8, those for the strip's rows 2g and 2g+1.
  static MORAY_INLINE float2 neighbours(float2 sums, int) { return sums; }
};

template <>
struct Stage<Bf16> {
  using Slab = SharedMatrix<kStripRows>;
  static constexpr int kGroupChunks = 2, kCodeBytes = Slab::kSlabBytes, kScaleBytes = 0, kBytesPerChunk = kCodeBytes;
  static constexpr bool kHasScales = false;

  static WeightMaps describe(const Product& p, int) {
    return {
        describe_slabs({reinterpret_cast<const bf16*>(p.weights), p.depth}, p.experts * p.rows, p.depth, kStripRows)};
  }

  static MORAY_INLINE uint32_t origin(const Product& p, int expert, int strip) {
    return expert * p.rows + strip * kStripRows;
  }

  static MORAY_INLINE void request(uint32_t target, const WeightMaps& maps, uint32_t origin, int first, int chunks,
                                   Barrier landed) {
#pragma unroll 1
    for (int c = 0; c < chunks; ++c) {
      fetch_box(target + c * kCodeBytes, maps.codes, origin, (first + c) * kChunkDepth, landed, true);
    }
  }

  // The rows are read in their order, since every other one would meet bank conflicts in this swizzle.
  static MORAY_INLINE int2 lane_offsets(int lane, int) { return {int(Slab{}.at(lane % 16, lane / 16 * 8)), 0}; }

  // A slab is aligned, so the swizzle may be applied to a whole address.
  static MORAY_INLINE Bf16::Share share(int2 place, int chunk) { return {uint32_t(chunk * kCodeBytes), place}; }

  static MORAY_INLINE float2 neighbours(float2 sums, int lane) {
    const float offered = lane % 2 ? sums.y : sums.x;
    const int even = lane / 4 % 4 * 8 + lane / 16;
    return {__shfl_sync(kAllLanes, offered, even), __shfl_sync(kAllLanes, offered, even + 4)};
  }
};

}  // namespace moray::single
