// Hopper's product for one matrix and tens to thousands of tokens, where the difficulty is to fill the card.
//
// A block takes one tile: up to 4 panels, a warpgroup each, by up to 176 tokens. Where that gives too few
// tiles, the blocks of a cluster share a tile's depth, and add up their sums through shared memory.
// Nothing is gathered, so the copy engine does all the fetching, and every register is left for the sums.
#pragma once

#include "../common/cluster.cuh"
#include "../common/tensor_copy.cuh"
#include "product.cuh"
#include "ring.cuh"

namespace moray::dense {

constexpr int kMaxStages = 16;
constexpr int kMaxPanels = 4;
constexpr int kMaxSplits = 8;

struct Arguments {
  CUtensorMap x, plain_weights;
  Product product;
  RingShape ring;
  int all_panels;
  Divisor columns, splits;  // the grid's y and x
};

// Where issuing instructions is the limit, tiles share a stage's bookkeeping between two chunks.
template <typename Format>
constexpr int stage_chunks(int tokens) {
  return (tokens <= 32 || tokens == 88) && !std::is_same_v<Format, Bf16> ? 2 : 1;
}

constexpr int strip_bytes(int tokens) { return kStripRows * tokens * sizeof(float); }

// A stage holds [chunk] activations, then [panel][chunk] weights. After the ring comes the inbox for others' sums.
template <typename Format, int Tokens>
struct Warp {
  using Activations = SharedMatrix<Tokens>;
  static constexpr int kOctets = Tokens / 8, kChunks = stage_chunks<Format>(Tokens);
  static constexpr bool kPlain = std::is_same_v<Format, Bf16>;
  static constexpr bool kRoomy = Tokens <= 128;           // has registers for a whole chunk, and for reading ahead
  static constexpr bool kReadsAhead = kRoomy && !kPlain;  // plain weights go from the read straight to the product
  const Arguments& a;
  int index, lane;
  int panel, first_chunk, chunks;

  static MORAY_INLINE int first_token() { return blockIdx.z * Tokens; }
  MORAY_INLINE int records_offset() const {
    return kChunks * (Activations::kSlabBytes + index / 4 * Format::kRecordBytes);
  }

  // A warpgroup's first warp fetches its panel, and the block's second warp the activations.
  MORAY_INLINE bool fetches_weights() const { return index % 4 == 0; }
  MORAY_INLINE bool fetches_activations() const { return index == 1; }
  MORAY_INLINE void fetch(const Ring& stage, int chunk) const {
    const uint32_t records = stage.memory + records_offset();
    const WeightView weights = a.product.weights_of(0);
    const int column = (first_chunk + chunk) * kChunkDepth;
    if (fetches_activations()) {
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        copy_slab(Activations{stage.memory + c * Activations::kSlabBytes}, a.x, first_token(), column + c * kChunkDepth,
                  stage.filled());
      }
    } else if constexpr (kPlain) {
      copy_slab(SharedMatrix<kPanelRows>{records}, a.plain_weights, panel * kPanelRows, column, stage.filled(),
                weights.policy);
    } else {
      stage.filled().copy_in_bulk(records, Format::record(weights, panel, first_chunk + chunk),
                                  min(kChunks, chunks - chunk) * Format::kRecordBytes, weights.policy);
    }
    stage.filled().arrive();
  }

  static MORAY_INLINE void start_products(float (&sums)[kOctets][4], const typename Format::Share& share, Activations x,
                                          int column) {
    constexpr int kAtOnce = kRoomy ? 4 : 1;
#pragma unroll
    for (int first = 0; first < 4; first += kAtOnce) {
      uint32_t weights[kAtOnce][4];
      if (first > 0) wgmma_wait();
#pragma unroll
      for (int f = 0; f < kAtOnce; ++f) share.fragment(weights[f], first + f);
      pin(weights);
      wgmma_begin();
#pragma unroll
      for (int f = 0; f < kAtOnce; ++f) multiply_by_rows<Tokens>(sums, weights[f], x, 0, column + 16 * (first + f));
      wgmma_commit();
    }
  }

  MORAY_INLINE void multiply(float (&sums)[kOctets][4], Ring ring) const {
    int2 within = Format::shared_offsets(index % 4, lane);
    if constexpr (kPlain)
      within.x = SharedMatrix<kPanelRows>{}.at(within.x / 128, lane / 16 * 8);  // the copy's swizzle
    const int2 offsets{int(kept_in_register(records_offset() + within.x)),
                       int(kept_in_register(records_offset() + within.y))};
    const int ahead = (a.ring.stages - 1) * kChunks,
              refills = fetches_weights() || fetches_activations() ? chunks - ahead : 0;
    Ring before = ring;
    ring.filled().wait(ring.phase);
    typename Format::Share share(ring.memory, offsets);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk += kChunks) {
      if constexpr (!kReadsAhead) share = {ring.memory, offsets};
      start_products(sums, share, {ring.memory}, 0);

      // While those run: refill the stage before, which the others have left by now, and read the next chunk.
      if (chunk > 0 && chunk < refills) {
        before.drained().wait(before.phase);
        if (elect_one()) fetch(before, chunk + ahead);
      }
      if constexpr (kChunks == 2) {
        share = {ring.memory + Format::kRecordBytes, offsets};
        wgmma_wait();
        if (chunk + 1 == chunks) break;
        start_products(sums, share, {ring.memory}, kChunkDepth);
      }
      before = ring;
      ring.advance(a.ring);
      if (chunk + kChunks < chunks) ring.filled().wait(ring.phase);
      if constexpr (kReadsAhead) share = {ring.memory, offsets};
      wgmma_wait();
      before.drained().arrive();
    }
    pin(sums);
  }

  // The cluster's blocks own the tile's strips in turn. The order gives each scheduler a share of a block's own.
  MORAY_INLINE int turn() const { return a.splits.divide(index ^ index / 4); }
  MORAY_INLINE int owner() const { return (index ^ index / 4) - turn() * gridDim.x; }
  MORAY_INLINE bool is_owner() const { return owner() == blockIdx.x; }

  // The owner adds the others' sums to its own in a fixed order. `inbox` is [turn][other block][octet][lane].
  MORAY_INLINE void add_up_cluster(float (&sums)[kOctets][4], float4* inbox, const Doorbell& doorbell) const {
    const int others = gridDim.x - 1;
    float4* parts = inbox + turn() * others * kOctets * 32 + lane;
    wait_for_cluster();  // every inbox is ready
    if (!is_owner()) {
      parts += (blockIdx.x - (blockIdx.x > owner())) * kOctets * 32;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) doorbell.send(owner(), parts + 32 * octet, as_float4(sums[octet]));
      return;
    }
    doorbell.wait();
#pragma unroll(Tokens <= 32 ? kMaxSplits - 1 : 1)
    for (int other = 0; other < kMaxSplits - 1 && other < others; ++other) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float4 part = parts[(other * kOctets + octet) * 32];
        sums[octet][0] += part.x, sums[octet][1] += part.y, sums[octet][2] += part.z, sums[octet][3] += part.w;
      }
    }
  }

  // This runs once, from a cold instruction cache, so its length is its cost.
  MORAY_INLINE void store(const float (&sums)[kOctets][4], const Epilogue& epilogue) const {
    const Product& p = a.product;
    const int first = first_token() + lane % 4 * 2, tokens = epilogue.row < p.rows ? p.outputs - first : 0;
    with_epilogue_kind(p, [&](auto kind) {
      const auto out = epilogue.destination(kind, p);
      auto* target = out[first];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet, target += 8 * out.stride) {
        epilogue.store_if(kind, 8 * octet < tokens, p.activation, target, sums[octet][0], sums[octet][2]);
        epilogue.store_if(kind, 8 * octet + 1 < tokens, p.activation, target + out.stride, sums[octet][1],
                          sums[octet][3]);
      }
    });
  }
};

// The grid is (splits of the depth, columns of panels, runs of tokens).
template <typename Format, int Tokens>
MORAY_INLINE void multiply(const Arguments& a) {
  extern __shared__ __align__(kSwizzleAlignment) float4 memory[];
  __shared__ uint64_t barriers[kMaxStages][2];
  __shared__ Doorbell doorbells[4 * kMaxPanels];
  const Product& p = a.product;
  const int index = same_in_warp(threadIdx.x / 32), lane = threadIdx.x % 32;
  constexpr int kChunks = stage_chunks<Format>(Tokens);
  const auto chunk_of = [&](int split) {
    return min(p.chunks, kChunks * a.splits.divide(split * ceil_div(p.chunks, kChunks)));
  };
  const int first_panel = a.columns.divide(blockIdx.y * a.all_panels), first_chunk = chunk_of(blockIdx.x);
  const int panels = a.columns.divide((blockIdx.y + 1) * a.all_panels) - first_panel;
  const Warp<Format, Tokens> warp{
      a, index, lane, first_panel + index / 4, first_chunk, chunk_of(blockIdx.x + 1) - first_chunk};
  const Ring ring = Ring::first(memory, barriers, a.ring), lane_stage = ring.ahead(lane, a.ring);
  if (threadIdx.x < a.ring.stages) {
    lane_stage.filled().expect_arrivals(panels + 1);
    lane_stage.drained().expect_arrivals(kWarpgroupThreads * panels);
  }
  if (gridDim.x > 1 && lane == 0 && warp.is_owner()) doorbells[index].expect((gridDim.x - 1) * strip_bytes(Tokens));
  if (threadIdx.x == 32) prefetch_description(a.x);
  fence_for_async_units();
  __syncthreads();
  if (gridDim.x > 1) arrive_in_cluster();

  // The ring fills with weights while the kernel before is still running.
  const bool has_panel = index / 4 < panels, fills = has_panel && lane < a.ring.stages && lane * kChunks < warp.chunks;
  if (fills && warp.fetches_weights()) warp.fetch(lane_stage, lane * kChunks);
  const int row = first_panel * kPanelRows + index * kStripRows + lane / 4 * 2;
  Epilogue epilogue(p, 0, warp.kRoomy ? row : p.rows);
  begin_long_kernel();
  if (!has_panel) return gridDim.x > 1 ? wait_for_cluster() : void();
  if (fills && warp.fetches_activations()) warp.fetch(lane_stage, lane * kChunks);
  __syncwarp();

  float sums[Tokens / 8][4] = {};
  warp.multiply(sums, ring);
  if (!warp.kRoomy) epilogue = Epilogue(p, 0, row);
  if (gridDim.x > 1) warp.add_up_cluster(sums, memory + a.ring.stages * a.ring.stage_bytes / 16, doorbells[index]);
  if (warp.is_owner()) warp.store(sums, epilogue);
}

template <typename Format, int Tokens>
__global__ void __launch_bounds__(kWarpgroupThreads* kMaxPanels, Tokens <= 32 ? 2 : 1)
    kernel(const __grid_constant__ Arguments a) {
  multiply<Format, Tokens>(a);
}

struct Plan {
  Arguments arguments;
  dim3 grid;
  int threads, shared_bytes;
};

// A block gets as many stages as fit in `shared_bytes`.
template <typename Format>
Plan plan(const Product& p, int tokens, int panels, int splits, int shared_bytes) {
  MORAY_REQUIRE(!p.counts && panels >= 1 && panels <= kMaxPanels && splits >= 1 && splits <= kMaxSplits)
      << "a dense tile has one matrix, 1 to " << kMaxPanels << " panels, and 1 to " << kMaxSplits << " splits";
  const int chunks = stage_chunks<Format>(tokens), steps = ceil_div(p.chunks, chunks);
  splits = std::min(splits, steps);
  const int all_panels = ceil_div(p.rows, kPanelRows), columns = ceil_div(all_panels, panels);
  const int inbox_bytes = ceil_div(4 * panels, splits) * (splits - 1) * strip_bytes(tokens);
  const int room = shared_bytes - kSwizzleAlignment - inbox_bytes;  // the barriers come first
  const int stage_bytes =
      ceil_div(chunks * (2 * kChunkDepth * tokens + panels * Format::kRecordBytes), kSwizzleAlignment) *
      kSwizzleAlignment;
  MORAY_REQUIRE(3 * stage_bytes <= room) << "three stages of this tile do not fit in shared memory";
  const int stages = std::min({kMaxStages, room / stage_bytes, ceil_div(steps, splits)});
  Arguments arguments{
      describe_slabs(p.x, p.outputs, p.depth, tokens), {}, p, {stages, stage_bytes}, all_panels, columns, splits};
  if constexpr (std::is_same_v<Format, Bf16>) {
    arguments.plain_weights =
        describe_slabs({reinterpret_cast<const bf16*>(p.weights), p.depth}, p.rows, p.depth, kPanelRows);
  }
  return {arguments, dim3(splits, columns, ceil_div(p.outputs, tokens)), kWarpgroupThreads * panels,
          stages * stage_bytes + inbox_bytes};
}

template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int panels, int splits, int shared_bytes) {
  with_constant<16, 32, 64, 88, 128, 176>(tokens, "token tiles of", [&](auto constant) {
    const Plan p =
        plan<Format>(describe_product<Format>(MORAY_PRODUCT_ARGUMENTS), tokens, panels, splits, shared_bytes);
    launch(kernel<Format, decltype(constant)::value>, p.grid, p.threads, p.shared_bytes, p.arguments, dim3(p.grid.x));
  });
}

}  // namespace moray::dense
