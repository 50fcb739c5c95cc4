// Hopper's product for one matrix and tens to thousands of tokens, where the difficulty is to fill the card.
//
// A block takes one tile: some panels by up to 160 tokens. It goes through its panels in rounds, so a tile can
// have whatever size shares the work evenly. Where even small tiles are too few, the blocks of a cluster share a
// tile's depth, and add up their sums through shared memory.
#pragma once

#include "../../common/cluster.cuh"
#include "stages.cuh"

namespace moray::dense {

// Parts that differ by at most one. The longer come last, so that a box of their size never passes the end:
// the copy engine is several times slower there.
struct EvenParts {
  int longest, shorter_parts;

  EvenParts(int total, int parts) : longest(ceil_div(total, parts)), shorter_parts(parts * longest - total) {}
  MORAY_INLINE Span operator[](int i) const {
    return {i * longest - min(i, shorter_parts), longest - (i < shorter_parts)};
  }
};

struct Arguments : Operands {
  EvenParts chunks, panels, tokens;  // along the grid's x, y and z
  Divisor splits;
  int warpgroups;
  bool beside;  // the kernel before is a product of the same tokens, which admitted this one only once it had them
};

MORAY_INLINE void begin(const Arguments& a) {
  if (!a.beside) wait_for_inputs();
  admit_next_kernel();
}

struct Tile {
  Span chunks, panels, tokens;
};

// One lane of each of two warps.
template <typename Format, int Tokens>
MORAY_INLINE void fetch(const Arguments& a, const Tile& tile, Ring<> ring, bool fetches_weights) {
  if (fetches_weights) {
#pragma unroll 1
    for (int panel = 0; panel < tile.panels.count; panel += a.warpgroups) {
      const Span round{tile.panels.first + panel, min(a.warpgroups, tile.panels.count - panel)};
      fetch_weights<Format, Tokens>(a, ring, round, tile.chunks);
    }
    return;
  }
  prefetch_description(a.x);
  begin(a);
#pragma unroll 1
  for (int panel = 0; panel < tile.panels.count; panel += a.warpgroups) {
    fetch_tokens<Format, Tokens>(a, ring, tile.tokens.first, tile.chunks);
  }
  if (a.beside) wait_for_inputs();  // so that the next kernel, which waits only for this one, has waited for both
}

// One warp: a strip of each round, for all the tile's tokens.
template <typename Format, int Tokens>
struct Multiplier : Tile {
  static constexpr int kOctets = Tokens / 8;
  const Arguments& a;
  unsigned index, lane;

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

  MORAY_INLINE void run(Ring<> ring, float4* inbox, const Doorbell& doorbell) const {
    const Strip<Format, Tokens> strip(a, index, lane);
    int panel = 0;  // the round's first
#pragma unroll 1
    do {
      const Epilogue epilogue = strip.epilogue(panels.first + panel);
      if (panel == 0) begin(a);
      if (panel + index / 4 >= panels.count) return strip.pass(ring, chunks.count);
      float sums[kOctets][4] = {};
      strip.multiply(sums, ring, chunks.count);
      if (gridDim.x > 1) add_up_cluster(sums, inbox, doorbell);
      if (is_owner()) strip.store(sums, epilogue, tokens);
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
  const Tile tile{a.chunks[blockIdx.x], a.panels[blockIdx.y], a.tokens[blockIdx.z]};
  const Multiplier<Format, Tokens> multiplier{tile, a, index, lane};
  const Ring<> ring = Ring<>::first(memory, barriers, a.ring);
  if (index < warps && gridDim.x > 1) doorbells[index].expect((gridDim.x - 1) * strip_bytes(Tokens));
  if (index < warps && elect_one()) {
#pragma unroll 1
    for (int stage = index; stage < a.ring.stages; stage += warps) {
      ring.ahead(stage, a.ring).expect_arrivals(1, 32 * warps);
    }
    fence_for_async_units();
  }
  __syncthreads();
  // Every inbox is ready after this. The fetchers wait too, since racecheck holds all threads here until they do.
  if (gridDim.x > 1) arrive_in_cluster(), wait_for_cluster();
  if (index >= warps) {
    if constexpr (Loan) keep_only_registers<kLenderRegisters>();
    if (index <= warps + 1 && elect_one()) fetch<Format, Tokens>(a, tile, ring, index == warps);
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
Plan plan(const Product& p, int tokens, int panels, int splits, int shared_bytes, bool beside = false) {
  MORAY_REQUIRE(!p.counts) << "a dense tile has one matrix";
  const Sizes sizes(Format::kRecordBytes, p.chunks, tokens, panels, splits, shared_bytes);
  MORAY_REQUIRE(!sizes.obstacle) << sizes.obstacle;
  const int all_panels = ceil_div(p.rows, kPanelRows);
  const dim3 grid(sizes.splits, ceil_div(all_panels, panels), ceil_div(p.outputs, tokens));
  const EvenParts runs(p.outputs, grid.z);
  const Arguments arguments{Operands::of<Format>(p, {sizes.stages, sizes.stage_bytes}, runs.longest),
                            EvenParts(p.chunks, grid.x),
                            EvenParts(all_panels, grid.y),
                            runs,
                            sizes.splits,
                            sizes.warpgroups,
                            beside};
  const int fetching_threads = needs_loan(tokens, sizes.warpgroups) ? kWarpgroupThreads : kFetchingThreads;
  return {arguments, grid, kWarpgroupThreads * sizes.warpgroups + fetching_threads,
          sizes.stages * sizes.stage_bytes + sizes.inbox_bytes};
}

template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int panels, int splits, int shared_bytes, bool beside) {
  with_constant<16, 32, 48, 64, 80, 96, 112, 128, 144, 160>(tokens, "token tiles of", [&](auto constant) {
    const Plan p =
        plan<Format>(describe_product<Format>(MORAY_PRODUCT_ARGUMENTS), tokens, panels, splits, shared_bytes, beside);
    constexpr int kTokens = decltype(constant)::value;
    const auto chosen = needs_loan(kTokens, p.arguments.warpgroups)
                            ? kernel<Format, kTokens, needs_loan(kTokens, most_warpgroups(kTokens))>
                            : kernel<Format, kTokens, false>;
    launch(chosen, p.grid, p.threads, p.shared_bytes, p.arguments, dim3(p.grid.x));
  });
}

}  // namespace moray::dense
