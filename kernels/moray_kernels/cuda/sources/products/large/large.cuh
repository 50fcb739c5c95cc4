// Hopper's product for one matrix and many tokens, where the tensor cores and the power that they draw are the limit.
//
//   2 fetching warps ──▶ [stage][stage][stage] ──▶ 1 or 2 warpgroups, a panel each ──▶ [outbox] ──▶ the copy engine
//
// One block stays on each multiprocessor, and goes through tiles of up to 256 tokens. Reading L2 takes much of the
// power, so blocks work in pairs: both take the same tokens, and each fetches half of them for both.
#pragma once

#include "../../common/cluster.cuh"
#include "../../common/ring.cuh"
#include "../dense/sizes.cuh"
#include "operands.cuh"
#include "outbox.cuh"

namespace moray::large {

constexpr int kMaxStages = 12, kMaxWarpgroups = 2;
constexpr int kStaticBytes = 3 * kSwizzleAlignment;  // the barriers and the tokens' scales
constexpr int kBandBytes = 20 << 20;                 // of activations that stay in L2 while the weights pass

struct Tile {
  int first_panel, first_token;
};

// Tiles are numbered down a band of tokens first, so that those which run together share both operands in L2.
struct Tiling {
  int tokens, all_tokens, panels, runs, band, count;  // `panels` are a pair's
  Divisor band_tiles, full_band, last_band;

  Tiling(const Product& p, int tokens, int panels, int band)
      : tokens(tokens),
        all_tokens(p.outputs),
        panels(panels),
        runs(ceil_div(p.outputs, tokens)),
        band(band),
        count(runs * ceil_div(p.rows, panels * kPanelRows)),
        band_tiles(count / runs * band),
        full_band(band),
        last_band(runs % band ? runs % band : band) {}

  MORAY_INLINE Tile operator[](int index) const {
    const int bands_before = band_tiles.divide(index), within = index - bands_before * band_tiles.divisor;
    const Divisor height = (bands_before + 1) * band < runs ? full_band : last_band;
    const int column = height.divide(within), run = bands_before * band + within - column * height.divisor;
    // The last run overlaps the one before, since the copy engine is several times slower past a matrix's end.
    return {column * panels, max(0, min(run * tokens, all_tokens - tokens))};
  }
};

// A stage holds a slab of activations, then each warpgroup's records. The outboxes follow the ring.
struct Arguments {
  CUtensorMap x, out;
  Product product;
  const float* token_scales;
  RingShape ring;
  Tiling tiling;
  int warpgroups, slabs;
};

// Two warps give orders to the copy engine. The weights' need not wait for the kernel before.
template <typename Operands, int Tokens>
struct Fetcher {
  using Format = typename Operands::Format;
  static constexpr int kSlabBytes = SharedMatrix<Tokens>::kSlabBytes;
  static constexpr int kPanelBytes = Operands::kChunks * Format::kRecordBytes;
  const Arguments& a;

  // Panels past the matrix repeat its last, and their results are never written.
  MORAY_INLINE void fetch_weights(Ring<> ring) const {
    const WeightView weights = a.product.weights_of(0);
    const int last = (weights.rows - 1) / kPanelRows, bytes = kSlabBytes + a.warpgroups * kPanelBytes;
    const CachePolicy policy(a.tiling.runs == 1);
#pragma unroll 1
    for (int index = blockIdx.y; index < a.tiling.count; index += gridDim.y) {
      const int panel = a.tiling[index].first_panel + blockIdx.x * a.warpgroups;
      const uint8_t *first = Format::record(weights, min(panel, last), 0),
                    *second = Format::record(weights, min(panel + 1, last), 0);
#pragma unroll 1
      for (int left = a.slabs; left > 0; --left, first += kPanelBytes, second += kPanelBytes, ring.advance(a.ring)) {
        ring.wait_until_drained();
        if (!elect_one()) continue;
        ring.filled().arrive_expecting(bytes);
        fetch_run(ring.memory + kSlabBytes, first, kPanelBytes, ring.filled(), policy);
        if (a.warpgroups == 2)
          fetch_run(ring.memory + kSlabBytes + kPanelBytes, second, kPanelBytes, ring.filled(), policy);
      }
    }
  }

  MORAY_INLINE void fetch_tokens(Ring<> ring) const {
    prefetch_description(a.x);
    begin_long_kernel();
#pragma unroll 1
    for (int index = blockIdx.y; index < a.tiling.count; index += gridDim.y) {
      const int first_token = a.tiling[index].first_token + blockIdx.x * (Tokens / 2);
#pragma unroll 1
      for (int slab = 0; slab < a.slabs; ++slab, ring.advance(a.ring)) {
        ring.wait_until_drained();
        if (!elect_one()) continue;
        fetch_box_for_pair(ring.memory + blockIdx.x * (kSlabBytes / 2), a.x, first_token, slab * kSlabColumns,
                           ring.filled());
      }
    }
  }
};

// One warp: a strip of each tile, for all its tokens.
template <typename Operands, int Tokens>
struct Multiplier {
  using Fetcher = large::Fetcher<Operands, Tokens>;
  const Arguments& a;
  Outbox<Tokens, Operands::kScalesTokens> outbox;
  int warpgroup, strip, lane;

  // Either block's fetcher writes to both, so it must hear from both. The other writes only what wgmma reads.
  MORAY_INLINE void release(Barrier drained) const {
    drained.arrive();
    if (lane == 0) arrive_in_block(blockIdx.x ^ 1, drained);
  }

  MORAY_INLINE float2 multiply(float (&sums)[Tokens / 8][4], Ring<>& ring) const {
    Operands operands(Fetcher::kSlabBytes + warpgroup * Fetcher::kPanelBytes, strip, lane);
    Barrier before;
    int slab = 0;
#pragma unroll 1
    do {
      ring.wait_until_filled();
      operands.start(sums, ring.memory);
      if (slab > 0) release(before);
      before = ring.drained();
      ring.advance(a.ring);
    } while (++slab < a.slabs);
    wgmma_wait();
    release(before);
    pin(sums);
    return operands.finish();
  }

  // The outbox's last meeting for the tile before has freed their place, and its first for this one publishes them.
  MORAY_INLINE void fetch_token_scales(Tile tile) const {
#pragma unroll
    for (int token = 32 * strip + lane; token < Tokens; token += kWarpgroupThreads) {
      outbox.token_scales[token] = a.token_scales[min(tile.first_token + token, a.product.outputs - 1)];
    }
  }

  MORAY_INLINE void run(Ring<> ring) const {
    begin_long_kernel();
#pragma unroll 1
    for (int index = blockIdx.y; index < a.tiling.count; index += gridDim.y) {
      const Tile tile = a.tiling[index];
      const int panel = tile.first_panel + blockIdx.x * a.warpgroups + warpgroup;
      Epilogue epilogue(a.product, 0, panel * kPanelRows + strip * kStripRows + lane / 4 * 2);
      if constexpr (Operands::kScalesTokens) fetch_token_scales(tile);
      float sums[Tokens / 8][4] = {};
      const float2 unit = multiply(sums, ring);
      epilogue.scale = {epilogue.scale.x * unit.x, epilogue.scale.y * unit.y};
      const auto send = [&](auto kind) {
        outbox.send(kind, sums, epilogue, a.product.activation, panel, tile.first_token);
      };
      if (a.product.activation.gated()) {
        send(std::integral_constant<int, Epilogue::kGated>{});
      } else {
        send(std::integral_constant<int, Epilogue::kPlain>{});
      }
    }
    wait_until_sent();
  }
};

// The grid is (the two blocks of a pair, pairs).
template <typename Operands, int Tokens>
__global__ void __launch_bounds__((kMaxWarpgroups + 1) * kWarpgroupThreads, 1)
    kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  __shared__ uint64_t barriers[kMaxStages][2];
  __shared__ __align__(8) float token_scales[kMaxWarpgroups][Tokens];
  const int warp = same_in_warp(threadIdx.x / 32), lane = threadIdx.x % 32, warpgroup = warp / 4, strip = warp % 4;
  const Ring<> ring = Ring<>::first(memory, barriers, a.ring);
  if (threadIdx.x < a.ring.stages) {
    ring.ahead(threadIdx.x, a.ring).expect_arrivals(1, (kWarpgroupThreads + 4) * a.warpgroups);
    fence_for_async_units();
  }
  __syncthreads();
  arrive_in_cluster(), wait_for_cluster();

  if (warpgroup < a.warpgroups) {
    claim_registers<232>();
    uint8_t* boxes = memory + a.ring.stages * a.ring.stage_bytes + warpgroup * kOutboxBytes;
    const Outbox<Tokens, Operands::kScalesTokens> outbox{a.out, boxes, token_scales[warpgroup], warpgroup, strip, lane};
    Multiplier<Operands, Tokens>{a, outbox, warpgroup, strip, lane}.run(ring);
  } else {
    keep_only_registers<40>();  // the fetching warps are in a whole warpgroup, so that they can lend them
    if (strip == 0) Fetcher<Operands, Tokens>{a}.fetch_weights(ring);
    if (strip == 1) Fetcher<Operands, Tokens>{a}.fetch_tokens(ring);
  }
  __syncwarp();
  meet_cluster();  // the other block may still arrive on this one's barriers
}

// `x` has the slabs' bytes, whatever their type.
template <typename Operands, int Tokens>
void launch_tiles(const Product& p, Rows<const bf16> x, int x_columns, const float* token_scales, int panels,
                  int multiprocessors, int shared_bytes) {
  MORAY_REQUIRE(p.experts == 1 && panels >= 1 && panels <= kMaxWarpgroups)
      << "a large tile has 1 or 2 panels of one matrix";
  const int stage_bytes =
      aligned_stage(SharedMatrix<Tokens>::kSlabBytes + panels * Fetcher<Operands, Tokens>::kPanelBytes);
  const int stages = std::min(kMaxStages, (shared_bytes - kStaticBytes - panels * kOutboxBytes) / stage_bytes);
  MORAY_REQUIRE(stages >= 3) << "three stages of this tile do not fit in shared memory";
  const int band = std::clamp(kBandBytes / (Tokens * x_columns * int(sizeof(bf16))), 4, 16);
  const Arguments arguments{describe_slabs(x, p.outputs, x_columns, Tokens / 2),
                            describe_boxes(p),
                            p,
                            token_scales,
                            {stages, stage_bytes},
                            Tiling(p, Tokens, 2 * panels, band),
                            panels,
                            ceil_div(x_columns, kSlabColumns)};
  launch(kernel<Operands, Tokens>, dim3(2, std::min(arguments.tiling.count, multiprocessors / 2)),
         (panels + 1) * kWarpgroupThreads, stages * stage_bytes + panels * kOutboxBytes, arguments, dim3(2));
}

// With bfloat16 activations. Only the largest tile does better than dense.cuh.
template <typename Format>
void run(MORAY_OPERAND_PARAMETERS, int multiprocessors, int shared_bytes) {
  const Product p = describe_product<Format>(MORAY_OPERAND_ARGUMENTS, {}, {}, {});
  launch_tiles<Dequantized<Format>, 256>(p, p.x, p.depth, nullptr, kMaxWarpgroups, multiprocessors, shared_bytes);
}

}  // namespace moray::large
