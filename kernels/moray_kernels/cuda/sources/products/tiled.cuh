// The product for many tokens: resident blocks stream tiles through a ring of shared-memory stages.
//
//   4 fetching warps ──▶ [stage][stage][stage] ──▶ 4 multiplying warps for each panel of the tile
//    gather activations,   two chunks each          dequantise in registers, multiply, store
//    copy weights
//
// A tile is up to 4 panels by up to 128 of one expert's tokens. The fetchers run ahead into the next tile
// while this one is finished, so memory never idles between tiles. Dequantising takes most of the issue
// slots, so both loops keep their addresses in registers and do little else.
#pragma once

#include "../common/ring.cuh"
#include "../common/warpgroup.cuh"
#include "handover.cuh"
#include "product.cuh"
#include "schedule.cuh"
#include "sizes.cuh"

namespace moray::tiled {

constexpr int kMaxPanels = 4;
constexpr int kMaxTokens = 128;

// A stage holds [chunk][token] activations, then [panel][chunk] weights.
struct Arguments : RingShape {
  Product product;
  Tiling tiling;
  int chunk_bytes;                    // of one chunk's activations
  Handover *to_next, *from_previous;  // or null
};

// The swizzle that wgmma expects; it also keeps ldmatrix free of bank conflicts.
MORAY_INLINE int activation_offset(int token, int piece) { return token * kTokenBytes + (piece ^ token % 8) * 16; }

// The fetchers cover 16 tokens in a pass. Rows past the tile's tokens keep old bytes, which reach only sums
// that are never stored.
template <typename Format, int Passes>
MORAY_INLINE void fetch_tile(const Arguments& a, const Tile& tile, Ring<>& ring, int warp, int lane) {
  const Product& p = a.product;
  const int piece = lane % 8, first_token = 4 * warp + lane / 8, passes = ceil_div(tile.tokens - first_token, 16);
  const int offset = activation_offset(first_token, piece);
  uint32_t inputs[Passes];  // in units of 16 bytes: pointers would take too many registers
#pragma unroll
  for (int i = 0; i < Passes; ++i) {
    const int row = i < passes ? p.input_row(p.output_row(tile.expert, tile.first_token + first_token + 16 * i)) : 0;
    inputs[i] = row * uint32_t(p.x.stride / 8) + piece;
  }
  typename Format::Fetcher weights(p.weights_of(tile.expert), tile.first_panel, tile.panels, warp, lane);

  const auto fetch_stage = [&](int chunk, auto whole) {
    ring.wait_until_drained();
    weights.fetch(ring.memory + kStageChunks * a.chunk_bytes, p.weights_of(tile.expert), chunk,
                  whole ? kStageChunks : p.chunks - chunk, lane, ring.filled());
#pragma unroll
    for (int i = 0; i < Passes; ++i) {
      const uint4* source = reinterpret_cast<const uint4*>(p.x.data) + (inputs[i] + 8 * chunk);
#pragma unroll
      for (int c = 0; c < kStageChunks; ++c) {
        const bool valid = whole || (chunk + c) * kChunkDepth + piece * 8 < p.depth;
        copy_async_if(i < passes, ring.memory + offset + c * a.chunk_bytes + 16 * i * kTokenBytes,
                      valid ? source + 8 * c : reinterpret_cast<const uint4*>(p.x.data), valid);
      }
    }
    ring.filled().arrive_after_copies();
    ring.advance(a);
  };
  int chunk = 0;
#pragma unroll 1
  for (; (chunk + kStageChunks) * kChunkDepth <= p.depth; chunk += kStageChunks) fetch_stage(chunk, std::true_type{});
  if (chunk < p.chunks) fetch_stage(chunk, std::false_type{});
}

// Where a warp's sums go. It is read before they are computed, since it takes a trip to memory.
struct Destination {
  Epilogue epilogue;
  int rows[kMaxTokens / 32];  // lane l looks up those of tokens l, l + 32, ..., and hands them round

  MORAY_INLINE Destination(const Product& p, const Tile& tile, int tokens, int strip, int lane)
      : epilogue(p, tile.expert, tile.first_panel * kPanelRows + strip * kStripRows + lane / 4 * 2) {
#pragma unroll
    for (int i = 0; i < kMaxTokens / 32; ++i) {
      rows[i] = 32 * i + lane < tokens ? p.output_row(tile.expert, tile.first_token + 32 * i + lane) : -1;
    }
  }
};

// One multiplying warp: a strip of the tile, for all its tokens.
template <typename Format>
struct Multiplier {
  int2 offsets;  // of the lane's weights within a stage
  int lane;
  float sums[kMaxTokens / 8][4];

  template <int Tokens>
  MORAY_INLINE void multiply_chunk(const uint32_t activations, uint32_t (&weights)[4][4]) {
#ifdef MORAY_HOPPER
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int f = 0; f < 4; ++f) wgmma<Tokens>(sums, weights[f], swizzled_rows_descriptor(activations / 16 + 2 * f));
    wgmma_commit();
#else
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int octet = 0; octet < Tokens / 8; ++octet) {
        uint32_t x[4];
        load_matrices(x, activations + activation_offset(lane % 8, 4 * half + lane / 8) + 8 * octet * kTokenBytes);
        mma(sums[octet], weights[2 * half], x[0], x[1]);
        mma(sums[octet], weights[2 * half + 1], x[2], x[3]);
      }
    }
#endif
  }

  template <int Tokens, int Chunks>
  MORAY_INLINE void multiply_stage(const Arguments& a, Ring<>& ring) {
    ring.wait_until_filled();
#pragma unroll
    for (int c = 0; c < (Tokens ? Chunks : 0); ++c) {
      const typename Format::Share share(ring.memory + c * Format::kRecordBytes, offsets);
      uint32_t weights[4][4];
#pragma unroll
      for (int f = 0; f < 4; ++f) share.fragment(weights[f], f);
      if constexpr (Tokens > 0) multiply_chunk<Tokens>(ring.memory + c * a.chunk_bytes, weights);
      // With registers to spare, the next chunk is dequantised while this one is multiplied.
      if (Tokens > 80 || c == Chunks - 1) wgmma_wait();
    }
    ring.drained().arrive();
    ring.advance(a);
  }

  // With Tokens 0 the warp has no panel in this tile, and only keeps the ring turning.
  template <int Tokens>
  MORAY_INLINE void multiply(const Arguments& a, Ring<>& ring) {
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll 1
    for (int stages = a.product.chunks / kStageChunks; stages > 0; --stages) {
      multiply_stage<Tokens, kStageChunks>(a, ring);
    }
    if (a.product.chunks % kStageChunks) multiply_stage<Tokens, 1>(a, ring);
#pragma unroll
    for (int i = 0; i < Tokens / 8; ++i) pin(sums[i]);
  }

  // Runs the first of `Sizes` that holds `tokens`, so that an expert with few tokens costs little.
  template <int... Sizes>
  MORAY_INLINE void multiply_smallest(int tokens, const Arguments& a, Ring<>& ring) {
    ((tokens <= Sizes && (multiply<Sizes>(a, ring), true)) || ...);
  }

  MORAY_INLINE void store(const Product& p, const Destination& destination, int tokens) const {
    with_epilogue_kind(p, [&](auto kind) {
#pragma unroll
      for (int i = 0; i < kMaxTokens / 4; ++i) {
        const int octet = i / 2, odd = i % 2;
        if (i % 4 == 0 && 8 * octet >= tokens) break;
        const int row = __shfl_sync(kAllLanes, destination.rows[octet / 4], octet % 4 * 8 + lane % 4 * 2 + odd);
        destination.epilogue.store(kind, p, row, sums[octet][odd], sums[octet][2 + odd]);
      }
    });
  }
};

// True for one round that every block takes part in, if there is any: the first to reach half of the tiles.
MORAY_INLINE bool hands_over(int done, int tiles) {
  return done <= tiles && 2 * done >= tiles && 2 * (done - int(gridDim.x)) < tiles;
}

template <typename Format>
__global__ void __launch_bounds__(kFetchingThreads + 128 * kMaxPanels, 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t stages[];
  __shared__ uint64_t barriers[kMaxStages][2];
  __shared__ Schedule schedule;
  const int warp = same_in_warp(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x < a.stages) {
    Ring<>{0, shared_address(barriers[threadIdx.x])}.expect_arrivals(kFetchingThreads, 128 * a.tiling.panels);
    fence_for_async_units();
  }
  if (!a.from_previous) wait_for_inputs();
  if (a.to_next && blockIdx.x == 0 && threadIdx.x == 32) a.to_next->withdraw();
  if (warp == 0) schedule.build(a.product, a.tiling, lane);
  __syncthreads();
  if (!a.from_previous) admit_next_kernel();

  Ring<> ring = Ring<>::first(stages, barriers, a);
  const int tiles = same_in_warp(schedule.size(a.product, a.tiling));
  if (warp < kFetchingThreads / 32) {
    keep_only_registers<32>();  // of the 96 that each thread starts with
    bool early = a.from_previous;
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Tile tile = schedule.tile(a.product, a.tiling, index);
      if (early && !(early = a.from_previous->has_finished(tile.expert))) begin_long_kernel();
      if (tile.tokens <= 16) {
        fetch_tile<Format, 1>(a, tile, ring, warp, lane);
      } else if (tile.tokens <= 48) {
        fetch_tile<Format, 3>(a, tile, ring, warp, lane);
      } else {
        fetch_tile<Format, kMaxTokens / 16>(a, tile, ring, warp, lane);
      }
    }
    if (early) begin_long_kernel();
    commit_copies();
    wait_for_copies<0>();  // a thread must outlive its copies
  } else {
    claim_registers<112>();
    const int strip = warp - kFetchingThreads / 32;
    const int panel_offset = kStageChunks * a.chunk_bytes + strip / 4 * Format::Fetcher::kPanelBytes;
    const int2 offsets = Format::shared_offsets(strip % 4, lane);
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Tile tile = schedule.tile(a.product, a.tiling, index);
      const int tokens = strip / 4 < tile.panels ? tile.tokens : 0;
      const Destination destination(a.product, tile, tokens, strip, lane);
      Multiplier<Format> multiplier{{panel_offset + offsets.x, panel_offset + offsets.y}, lane};
      multiplier.template multiply_smallest<0, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128>(tokens, a, ring);
      if (tokens) multiplier.store(a.product, destination, tokens);
      if (const int done = index - blockIdx.x + gridDim.x; a.to_next && hands_over(done, tiles)) {
        a.to_next->arrive(schedule.expert_of(a.product, a.tiling.columns.divide(done)),
                          gridDim.x * 4 * a.tiling.panels);
      }
    }
  }
}

// `blocks` resident blocks each get as many stages as fit in `shared_bytes`. An expert layer's two products may
// share a `handover`; the second says that it `follows`.
template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int panels, int blocks, int shared_bytes, MaybeTensor handover,
         bool follows) {
  static_assert(sizeof(Schedule) + 16 * kMaxStages <= kStaticBytes);
  MORAY_REQUIRE(tokens >= 16 && tokens <= kMaxTokens && tokens % 16 == 0 && panels >= 1 && panels <= kMaxPanels)
      << "a tile has 16 to 128 tokens, in steps of 16, and 1 to 4 panels";
  const Product p = describe_product<Format>(MORAY_PRODUCT_ARGUMENTS);
  MORAY_REQUIRE(p.experts <= Schedule::kMaxExperts) << "a layer has at most " << Schedule::kMaxExperts << " experts";
  MORAY_REQUIRE(x.size(0) * p.x.stride / 8 < UINT32_MAX) << "x is larger than 64 GB";
  const Tiling tiling(p, tokens, panels);
  if (!p.counts) blocks = std::min(blocks, ceil_div(p.outputs, tokens) * tiling.columns.divisor);

  const auto [stage_bytes, stages, obstacle] = Sizes(Format::kRecordBytes, tokens, panels, shared_bytes);
  MORAY_REQUIRE(!obstacle) << obstacle;
  Handover* shared = reinterpret_cast<Handover*>(flat<int>(handover, "handover", 2));
  launch(kernel<Format>, blocks, kFetchingThreads + 128 * panels, stages * stage_bytes,
         Arguments{{stages, stage_bytes},
                   p,
                   tiling,
                   tokens * kTokenBytes,
                   follows ? nullptr : shared,
                   follows ? shared : nullptr});
}

}  // namespace moray::tiled
