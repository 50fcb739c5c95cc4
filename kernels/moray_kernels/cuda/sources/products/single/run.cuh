// One warp's run of chunks along a strip. Each weight is used once, by one warp, so every warp has a ring of its own,
// and sends for its stages itself. The copy engine fills them: copy_async stalls a warp while its multiprocessor has
// many copies under way, and so keeps it from multiplying what has come.
//
// In order, the run is one chain of products as the tensor core has them, so over a whole depth it has a tile's bits.
#pragma once

#include "late_scales.cuh"

namespace moray::single {

constexpr int kChunkBytes = kChunkDepth * sizeof(bf16);

template <typename Format>
struct Run {
  using Stage = single::Stage<Format>;
  const WeightMaps& maps;
  uint32_t ring, barriers;
  int stages, stage_chunks, first, chunks;
  uint32_t origin, x;
  int2 offsets;

  MORAY_INLINE Run(const WeightMaps& maps, uint32_t ring, uint32_t barriers, int stages, int stage_chunks, int first,
                   int chunks)
      : maps(maps),
        ring(ring),
        barriers(barriers),
        stages(stages),
        stage_chunks(stage_chunks),
        first(first),
        chunks(chunks) {
    if (chunks <= 0 || !elect_one()) return;
    prefetch_description(maps.codes);
    if constexpr (Stage::kHasScales) prefetch_description(maps.scales);
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) landed(stage).expect_arrivals(1);
    fence_for_async_units();
  }

  // Fills the ring. The activations for the first chunk are to be at `activations`, in shared memory.
  MORAY_INLINE void start(uint32_t of_strip, uint32_t activations, int lane) {
    origin = of_strip;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) request(stage, stage * stage_chunks);
    // The token fills all eight columns of the B operand.
    x = kept_in_register(activations + lane / 8 * 16);
    offsets = Stage::lane_offsets(lane, stage_chunks);
  }

  // Lane 4g+t gets the sums of the strip's rows 2g and 2g+1. With `last_chunks` to go, it admits the next kernel.
  MORAY_INLINE float2 multiply(int lane, bool in_order, int last_chunks = 0) {
    constexpr int kGroup = Stage::kGroupChunks;
    if constexpr (kScalesLate<Format>) {
      if (!in_order) {
        LateScales<Format> late(lane);
        for_each_stage(last_chunks, [&](int2 place, int left) {
#pragma unroll 1
          for (; left > 0; left -= kGroup) late.multiply_group(place, x, left), move_on(place, kGroup);
        });
        return late.total();
      }
    }
    float sums[4] = {};
    for_each_stage(last_chunks, [&](int2 place, int left) {
#pragma unroll 1
      for (; left >= kGroup; left -= kGroup) multiply_chunks<kGroup>(sums, place);
#pragma unroll 1
      for (; left > 0; --left) multiply_chunks<1>(sums, place);
    });
    return Stage::neighbours({sums[0], sums[2]}, lane);
  }

 private:
  // `body` gets the addresses of the lane's codes and scales, and the stage's chunks.
  template <typename Body>
  MORAY_INLINE void for_each_stage(int last_chunks, Body body) {
    int stage = 0, phase = 0;
#pragma unroll 1
    for (int done = 0; done < chunks; done += stage_chunks) {
      if (chunks - done <= last_chunks) admit_next_kernel();
      landed(stage).wait(phase);
      body(int2{int(memory_of(stage)) + offsets.x, int(memory_of(stage)) + offsets.y},
           min(chunks - done, stage_chunks));
      request(stage, done + stages * stage_chunks);
      if (++stage == stages) stage = 0, phase ^= 1;
    }
  }

  MORAY_INLINE void move_on(int2& place, int count) {
    place = {place.x + count * Stage::kCodeBytes, place.y + count * Stage::kScaleBytes};
    x += count * kChunkBytes;
  }

  MORAY_INLINE Barrier landed(int stage) const { return {barriers + 8 * stage}; }
  MORAY_INLINE uint32_t memory_of(int stage) const { return ring + stage * stage_chunks * Stage::kBytesPerChunk; }

  // `chunk` counts from the run's first.
  MORAY_INLINE void request(int stage, int chunk) const {
    __syncwarp();
    if (chunk >= chunks || !elect_one()) return;
    landed(stage).arrive_expecting(stage_chunks * Stage::kBytesPerChunk);
    Stage::request(memory_of(stage), maps, origin, first + chunk, stage_chunks, landed(stage));
  }

  template <int Chunks>
  MORAY_INLINE void multiply_chunks(float (&sums)[4], int2& place) {
#pragma unroll
    for (int chunk = 0; chunk < Chunks; ++chunk) {
      const auto share = Stage::share(place, chunk);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t a[4], b[4];
        load_matrices(b, x + chunk * kChunkBytes + half * kChunkBytes / 2);
#pragma unroll
        for (int f = 0; f < 2; ++f) {
          share.fragment(a, 2 * half + f);
          mma(sums, a, b[2 * f], b[2 * f + 1]);
        }
      }
    }
    move_on(place, Chunks);
  }
};

}  // namespace moray::single
