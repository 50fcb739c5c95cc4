// Hopper's product for one matrix and tens to thousands of tokens, where the difficulty is to fill the card.
//
//   1 fetching warp ──▶ [stage][stage][stage] ──▶ up to 4 warpgroups, a panel each
//
// A block takes one tile: some panels by up to 160 tokens. It goes through its panels in rounds, so a tile can
// have whatever size shares the work evenly. Where even small tiles are too few, the blocks of a cluster share a
// tile's depth, and add up their sums through shared memory.
#pragma once

#include "../common/cluster.cuh"
#include "../common/ring.cuh"
#include "../common/tensor_copy.cuh"
#include "product.cuh"
#include "sizes.cuh"

namespace moray::dense {

struct Span {
  int first, count;
};

// Parts that differ by at most one. The longer come last, so that a box of their size never passes the end:
// the copy engine is several times slower there.
struct EvenParts {
  int longest, shorter_parts;

  EvenParts(int total, int parts) : longest(ceil_div(total, parts)), shorter_parts(parts * longest - total) {}
  MORAY_INLINE Span operator[](int i) const {
    return {i * longest - min(i, shorter_parts), longest - (i < shorter_parts)};
  }
};

struct Arguments {
  CUtensorMap x, plain_weights;
  Product product;
  RingShape ring;
  EvenParts chunks, panels, tokens;  // along the grid's x, y and z
  Divisor splits;
  int warpgroups;
};

// A stage holds [chunk] activations, then [panel][chunk] weights.
template <typename Format, int Tokens>
struct Tile {
  using Activations = SharedMatrix<Tokens>;
  static constexpr int kChunks = stage_chunks(Format::kRecordBytes, Tokens);
  static constexpr int kWeightsOffset = kChunks * Activations::kSlabBytes, kPanelBytes = kChunks * Format::kRecordBytes;
  static constexpr bool kPlain = std::is_same_v<Format, Bf16>;
  Span chunks, panels, tokens;
};

// One lane, which gives orders to the copy engine.
template <typename Format, int Tokens>
struct Fetcher : Tile<Format, Tokens> {
  using Base = Tile<Format, Tokens>;
  using Base::chunks, Base::panels, Base::tokens, Base::kChunks;
  const Arguments& a;

  // `panel` and `chunk` count from the tile's first.
  MORAY_INLINE void fetch_weights(const Ring<>& stage, int panel, int chunk) const {
    const WeightView weights = a.product.weights_of(0);
    const int count = min(a.warpgroups, panels.count - panel);
#pragma unroll
    for (int i = 0; i < kMaxWarpgroups && (i == 0 || i < count); ++i) {
      const uint32_t records = stage.memory + Base::kWeightsOffset + i * Base::kPanelBytes;
      if constexpr (Base::kPlain) {
        copy_slab(SharedMatrix<kPanelRows>{records}, a.plain_weights, (panels.first + panel + i) * kPanelRows,
                  (chunks.first + chunk) * kChunkDepth, stage.filled(), weights.policy);
      } else {
        stage.filled().copy_in_bulk(records, Format::record(weights, panels.first + panel + i, chunks.first + chunk),
                                    min(kChunks, chunks.count - chunk) * Format::kRecordBytes, weights.policy);
      }
    }
  }

  // With the activations. Rows past the box keep old bytes, which reach only sums that are never stored.
  MORAY_INLINE void complete_stage(const Ring<>& stage, int chunk) const {
#pragma unroll
    for (int c = 0; c < kChunks && (c == 0 || chunk + c < chunks.count); ++c) {
      copy_slab(typename Base::Activations{stage.memory + c * Base::Activations::kSlabBytes}, a.x, tokens.first,
                (chunks.first + chunk + c) * kChunkDepth, stage.filled(), false, a.tokens.longest);
    }
    stage.filled().arrive();
  }

  // The first weights are sent for while the kernel before is still running. The copy engine works in order, so
  // large tiles, whose blocks start late, send for few: more would keep their first activations waiting.
  MORAY_INLINE int early_stages() const {
    return min(ceil_div(chunks.count, kChunks), Tokens <= 64 ? a.ring.stages : 2);
  }

  MORAY_INLINE void start(Ring<> ring) const {
    prefetch_description(a.x);
#pragma unroll 1
    for (int stage = 0; stage < early_stages(); ++stage) fetch_weights(ring.ahead(stage, a.ring), 0, stage * kChunks);
  }

  MORAY_INLINE void run(Ring<> ring) const {
    begin_long_kernel();
    int chunk = 0;
#pragma unroll 1
    for (; chunk < early_stages() * kChunks; chunk += kChunks, ring.advance(a.ring)) complete_stage(ring, chunk);

#pragma unroll 1
    for (int panel = 0; panel < panels.count; panel += a.warpgroups, chunk = 0) {
#pragma unroll 1
      for (; chunk < chunks.count; chunk += kChunks, ring.advance(a.ring)) {
        ring.wait_until_drained();
        fetch_weights(ring, panel, chunk);
        complete_stage(ring, chunk);
      }
    }
  }
};

// One warp: a strip of each round, for all the tile's tokens.
template <typename Format, int Tokens>
struct Multiplier : Tile<Format, Tokens> {
  using Base = Tile<Format, Tokens>;
  using Base::chunks, Base::panels, Base::tokens, Base::kChunks;
  static constexpr int kOctets = Tokens / 8;
  const Arguments& a;
  unsigned index, lane;

  // Where the lane's weights lie within a stage.
  MORAY_INLINE int2 weight_offsets() const {
    int2 within = Format::shared_offsets(index % 4, lane);
    if constexpr (Base::kPlain) {
      within.x = SharedMatrix<kPanelRows>{}.at(within.x / 128, lane / 16 * 8);  // the copy's swizzle
    }
    const int records = Base::kWeightsOffset + index / 4 * Base::kPanelBytes;
    return {int(kept_in_register(records + within.x)), int(kept_in_register(records + within.y))};
  }

  // Half a chunk, from fragment `first` of the stage on. It is dequantised while the half before is multiplied.
  static MORAY_INLINE void start_batch(float (&sums)[kOctets][4], uint32_t (&weights)[2][4],
                                       const typename Format::Share& share, uint32_t stage, int first) {
    wgmma_wait<1>();  // frees `weights`
#pragma unroll
    for (int f = 0; f < 2; ++f) share.fragment(weights[f], (first + f) % 4);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      multiply_by_rows<Tokens>(sums, weights[f], typename Base::Activations{stage}, 0, 16 * (first + f));
    }
    wgmma_commit();
  }

  MORAY_INLINE void multiply(float (&sums)[kOctets][4], Ring<>& ring, int2 offsets) const {
    uint32_t weights[2][2][4];
    Ring<> before = ring;
    int chunk = 0;
#pragma unroll 1
    do {
      ring.wait_until_filled();
#pragma unroll
      for (int c = 0; c < kChunks && (c == 0 || chunk + c < chunks.count); ++c) {
        const typename Format::Share share(ring.memory + c * Format::kRecordBytes, offsets);
        start_batch(sums, weights[0], share, ring.memory, 4 * c);
        start_batch(sums, weights[1], share, ring.memory, 4 * c + 2);
        if (c == 0 && chunk > 0) before.drained().arrive();  // its last products have ended by now
      }
      before = ring;
      ring.advance(a.ring);
    } while ((chunk += kChunks) < chunks.count);
    wgmma_wait();
    before.drained().arrive();
    pin(sums);
  }

  // With no panel in the last round, a warp only keeps the ring turning.
  MORAY_INLINE void pass(Ring<> ring) const {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks.count; chunk += kChunks, ring.advance(a.ring)) {
      ring.wait_until_filled();
      ring.drained().arrive();
    }
  }

  // The cluster's blocks own the tile's strips in turn. The order gives each scheduler a share of a block's own.
  MORAY_INLINE int place() const { return index ^ index / 4; }
  MORAY_INLINE int turn() const { return a.splits.divide(place()); }
  MORAY_INLINE int owner() const { return place() - turn() * gridDim.x; }
  MORAY_INLINE bool is_owner() const { return owner() == blockIdx.x; }

  // The owner adds the others' sums to its own in a fixed order. `inbox` is [turn][other block][octet][lane].
  MORAY_INLINE void add_up_cluster(float (&sums)[kOctets][4], float4* inbox, const Doorbell& doorbell) const {
    const int others = gridDim.x - 1;
    float4* parts = inbox + turn() * others * kOctets * 32 + lane;
    if (!is_owner()) {
      parts += (blockIdx.x - (blockIdx.x > owner())) * kOctets * 32;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) doorbell.send(owner(), parts + 32 * octet, as_float4(sums[octet]));
      return;
    }
    doorbell.wait();
#pragma unroll(Tokens <= 32 ? kMaxSplits - 1 : 1)
    for (int other = 0; other < kMaxSplits - 1; ++other) {
      if (other >= others) break;
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float4 part = parts[(other * kOctets + octet) * 32];
        sums[octet][0] += part.x, sums[octet][1] += part.y, sums[octet][2] += part.z, sums[octet][3] += part.w;
      }
    }
  }

  // This mostly runs once, from a cold instruction cache, so its length is its cost.
  MORAY_INLINE void store(const float (&sums)[kOctets][4], const Epilogue& epilogue) const {
    const Product& p = a.product;
    const int first = lane % 4 * 2, left = epilogue.row < p.rows ? tokens.count - first : 0;
    with_epilogue_kind(p, [&](auto kind) {
      const auto out = epilogue.destination(kind, p);
      auto* target = out[tokens.first + first];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet, target += 8 * out.stride) {
        epilogue.store_if(kind, 8 * octet < left, p.activation, target, sums[octet][0], sums[octet][2]);
        epilogue.store_if(kind, 8 * octet + 1 < left, p.activation, target + out.stride, sums[octet][1],
                          sums[octet][3]);
      }
    });
  }

  MORAY_INLINE void run(Ring<> ring, float4* inbox, const Doorbell& doorbell) const {
    const int2 offsets = weight_offsets();
    int panel = 0;  // the round's first
#pragma unroll 1
    do {
      const Epilogue epilogue(a.product, 0, (panels.first + panel) * kPanelRows + index * kStripRows + lane / 4 * 2);
      if (panel == 0) begin_long_kernel();
      if (panel + index / 4 >= panels.count) return pass(ring);
      float sums[kOctets][4] = {};
      multiply(sums, ring, offsets);
      if (gridDim.x > 1) add_up_cluster(sums, inbox, doorbell);
      if (is_owner()) store(sums, epilogue);
    } while (has_rounds(Tokens) && (panel += a.warpgroups) < panels.count);
  }
};

// The grid is (splits of the depth, columns of panels, runs of tokens). The inbox for others' sums follows the ring.
template <typename Format, int Tokens, bool Loan = false>
MORAY_INLINE void multiply(const Arguments& a) {
  extern __shared__ __align__(kSwizzleAlignment) float4 memory[];
  __shared__ uint64_t barriers[kMaxStages][2];
  __shared__ Doorbell doorbells[4 * kMaxWarpgroups];
  const unsigned index = same_in_warp(threadIdx.x / 32), lane = threadIdx.x % 32, warps = 4 * a.warpgroups;
  const Tile<Format, Tokens> tile{a.chunks[blockIdx.x], a.panels[blockIdx.y], a.tokens[blockIdx.z]};
  const Fetcher<Format, Tokens> fetcher{tile, a};
  const Multiplier<Format, Tokens> multiplier{tile, a, index, lane};
  const Ring<> ring = Ring<>::first(memory, barriers, a.ring);
  if (index < warps && elect_one()) {
#pragma unroll 1
    for (int stage = index; stage < a.ring.stages; stage += warps) {
      ring.ahead(stage, a.ring).expect_arrivals(1, 32 * warps);
    }
    if (gridDim.x > 1) doorbells[index].expect((gridDim.x - 1) * strip_bytes(Tokens));
    fence_for_async_units();
  }
  __syncthreads();
  if (gridDim.x > 1) arrive_in_cluster();

  if (index == warps && elect_one()) fetcher.start(ring);
  __syncwarp();
  // Every inbox is ready after this. The fetcher waits too, since racecheck holds all threads here until it does.
  if (gridDim.x > 1) wait_for_cluster();
  if (index >= warps) {
    if constexpr (Loan) keep_only_registers<kLenderRegisters>();
    if (index == warps && elect_one()) fetcher.run(ring);
  } else {
    if constexpr (Loan) claim_registers<kBorrowerRegisters>();
    multiplier.run(ring, memory + a.ring.stages * a.ring.stage_bytes / 16, doorbells[index]);
  }
}

template <typename Format, int Tokens, bool Loan>
__global__ void __maxnreg__(Loan ? kRegistersBeforeLoan : registers_for(Tokens))
    kernel(const __grid_constant__ Arguments a) {
  multiply<Format, Tokens, Loan>(a);
}

struct Plan {
  Arguments arguments;
  dim3 grid;
  int threads, shared_bytes;
};

template <typename Format>
Plan plan(const Product& p, int tokens, int panels, int splits, int shared_bytes) {
  MORAY_REQUIRE(!p.counts) << "a dense tile has one matrix";
  const Sizes sizes(Format::kRecordBytes, p.chunks, tokens, panels, splits, shared_bytes);
  MORAY_REQUIRE(!sizes.obstacle) << sizes.obstacle;
  const int all_panels = ceil_div(p.rows, kPanelRows);
  const dim3 grid(sizes.splits, ceil_div(all_panels, panels), ceil_div(p.outputs, tokens));
  Arguments arguments{{},
                      {},
                      p,
                      {sizes.stages, sizes.stage_bytes},
                      EvenParts(p.chunks, grid.x),
                      EvenParts(all_panels, grid.y),
                      EvenParts(p.outputs, grid.z),
                      sizes.splits,
                      sizes.warpgroups};
  arguments.x = describe_slabs(p.x, p.outputs, p.depth, arguments.tokens.longest);
  if constexpr (std::is_same_v<Format, Bf16>) {
    arguments.plain_weights =
        describe_slabs({reinterpret_cast<const bf16*>(p.weights), p.depth}, p.rows, p.depth, kPanelRows);
  }
  const int fetching_threads = needs_loan(tokens, sizes.warpgroups) ? kWarpgroupThreads : 32;
  return {arguments, grid, kWarpgroupThreads * sizes.warpgroups + fetching_threads,
          sizes.stages * sizes.stage_bytes + sizes.inbox_bytes};
}

template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int panels, int splits, int shared_bytes) {
  with_constant<16, 32, 48, 64, 80, 96, 112, 128, 144, 160>(tokens, "token tiles of", [&](auto constant) {
    const Plan p =
        plan<Format>(describe_product<Format>(MORAY_PRODUCT_ARGUMENTS), tokens, panels, splits, shared_bytes);
    constexpr int kTokens = decltype(constant)::value;
    const auto chosen = needs_loan(kTokens, p.arguments.warpgroups)
                            ? kernel<Format, kTokens, needs_loan(kTokens, most_warpgroups(kTokens))>
                            : kernel<Format, kTokens, false>;
    launch(chosen, p.grid, p.threads, p.shared_bytes, p.arguments, dim3(p.grid.x));
  });
}

}  // namespace moray::dense
