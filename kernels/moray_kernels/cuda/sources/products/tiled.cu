// The product for many tokens: resident blocks stream tiles through a ring of shared-memory stages.
//
//   4 fetching warps ──▶ [stage][stage][stage] ──▶ 4 multiplying warps for each panel of the tile
//    gather activations,   two chunks each          dequantise in registers, multiply, store
//    copy weights
//
// A tile is up to 4 panels by up to 128 of one expert's tokens. The fetchers run ahead into the next tile
// while this one is finished, so memory never idles between tiles.
#include "product.cuh"
#ifdef MORAY_HOPPER
#include "wgmma.cuh"
#endif

namespace moray {
namespace {

constexpr int kMaxPanels = 4;
constexpr int kMaxTokens = 128;
constexpr int kMaxStages = 12;
constexpr int kMaxExperts = 320;
constexpr int kStageChunks = 2;
constexpr int kTokenBytes = 2 * kChunkDepth;  // one token's activations in one chunk
constexpr int kSwizzleAlignment = 1024;

struct Arguments {
  Product product;
  int tokens, panels, stages;  // the largest tile, and the ring's length
};

struct Tile {
  int expert, first_token, tokens, first_panel, panels;
};

// Numbers the tiles so that those running together share weights or activations in L2.
struct Schedule {
  int counts[kMaxExperts];
  int groups_before[kMaxExperts + 1];  // a group is one tile's worth of an expert's tokens

  MORAY_INLINE void build(const Arguments& a, int lane) {
    const Product& p = a.product;
#pragma unroll 5
    for (int expert = lane; expert < p.experts; expert += 32) counts[expert] = p.counts ? p.counts[expert] : p.outputs;
    int total = 0;
    for (int expert = lane; expert - lane < p.experts; expert += 32) {
      int running = expert < p.experts ? ceil_div(counts[expert], a.tokens) : 0;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, running, distance);
        if (lane >= distance) running += earlier;
      }
      if (expert < p.experts) groups_before[expert + 1] = total + running;
      total += __shfl_sync(kAllLanes, running, 31);
    }
    if (lane == 0) groups_before[0] = 0;
  }

  static MORAY_INLINE int panel_groups(const Arguments& a) { return ceil_div(ceil_div(a.product.rows, kPanelRows), a.panels); }
  MORAY_INLINE int size(const Arguments& a) const { return groups_before[a.product.experts] * panel_groups(a); }

  MORAY_INLINE Tile tile(const Arguments& a, int index) const {
    const int across = panel_groups(a), group = index / across, column = index % across;
    int expert = 0;
#pragma unroll
    for (int step = 256; step > 0; step /= 2) {
      if (expert + step < a.product.experts && groups_before[expert + step] <= group) expert += step;
    }
    // Even shares: 140 tokens go as 80 and 60, not as 128 and 12.
    const int share = 16 * ceil_div(counts[expert], 16 * (groups_before[expert + 1] - groups_before[expert]));
    const int first_token = (group - groups_before[expert]) * share;
    const int panels = ceil_div(a.product.rows, kPanelRows), first_panel = column * panels / across;
    return {expert, first_token, min(share, counts[expert] - first_token), first_panel,
            (column + 1) * panels / across - first_panel};
  }
};

// One thread's place in the ring. A stage holds [chunk][token] activations, then [panel][chunk] weights.
template <typename Format>
struct Ring {
  static constexpr int kPanelBytes = kStageChunks * Format::kRecordBytes;
  uint8_t* memory;
  uint32_t barriers;
  int stage = 0, phase = 0;

  static __host__ __device__ int stage_bytes(const Arguments& a) {
    const int bytes = kStageChunks * a.tokens * kTokenBytes + a.panels * kPanelBytes;
    return ceil_div(bytes, kSwizzleAlignment) * kSwizzleAlignment;
  }
  MORAY_INLINE uint32_t activations(const Arguments& a, int chunk) const {
    return shared_address(memory) + stage * stage_bytes(a) + chunk * a.tokens * kTokenBytes;
  }
  MORAY_INLINE const uint8_t* weights(const Arguments& a, int panel, int chunk) const {
    return memory + stage * stage_bytes(a) + kStageChunks * a.tokens * kTokenBytes + panel * kPanelBytes +
           chunk * Format::kRecordBytes;
  }
  MORAY_INLINE Barrier filled() const { return {barriers + 16 * stage}; }
  MORAY_INLINE Barrier drained() const { return {barriers + 16 * stage + 8}; }
  MORAY_INLINE void advance(const Arguments& a) {
    if (++stage == a.stages) stage = 0, phase ^= 1;
  }
};

// The swizzle that wgmma expects; it also keeps ldmatrix free of bank conflicts.
MORAY_INLINE int activation_offset(int token, int piece) { return token * kTokenBytes + (piece ^ token % 8) * 16; }

template <typename Format>
MORAY_INLINE void fetch_tile(const Arguments& a, const Tile& tile, Ring<Format>& ring, int thread) {
  constexpr int kTokensAtOnce = kFetchingThreads / 8;
  const Product& p = a.product;
  const int piece = thread % 8, first_token = thread / 8, chunks = ceil_div(p.depth, kChunkDepth);
  uint32_t inputs[kMaxTokens / kTokensAtOnce];  // in units of 16 bytes: pointers would take too many registers
#pragma unroll
  for (int i = 0; i < kMaxTokens / kTokensAtOnce; ++i) {
    const int token = first_token + i * kTokensAtOnce;
    const int row = token < tile.tokens ? p.output_row(tile.expert, tile.first_token + token) / p.fan_out : 0;
    inputs[i] = row * uint32_t(p.x.stride / 8) + piece;
  }
  for (int chunk = 0; chunk < chunks; chunk += kStageChunks, ring.advance(a)) {
    ring.drained().wait(ring.phase ^ 1);
    Format::fetch(shared_address(ring.weights(a, 0, 0)), Ring<Format>::kPanelBytes, p.weights_of(tile.expert),
                  tile.first_panel, tile.panels, chunk, min(kStageChunks, chunks - chunk), thread, ring.filled());
    // Rows past the tile's tokens keep old bytes, which reach only sums that are never stored.
#pragma unroll
    for (int i = 0; i < kMaxTokens / kTokensAtOnce; ++i) {
      if (first_token + i * kTokensAtOnce >= tile.tokens) break;
#pragma unroll
      for (int c = 0; c < kStageChunks; ++c) {
        const bool valid = (chunk + c) * kChunkDepth + piece * 8 < p.depth;
        copy_async(ring.activations(a, c) + activation_offset(first_token, piece) + i * kTokensAtOnce * kTokenBytes,
                   reinterpret_cast<const uint4*>(p.x.data) + (valid ? inputs[i] + 8 * (chunk + c) : 0), valid);
      }
    }
    ring.filled().arrive_after_copies();
  }
}

using Sums = float[kMaxTokens / 8][4];

template <typename Format, int Tokens, int Chunks>
MORAY_INLINE void multiply_stage(const Arguments& a, Ring<Format>& ring, Sums& sums, int warp, int lane) {
  ring.filled().wait(ring.phase);
  if constexpr (Tokens > 0) {
    fence_for_async_units();
#pragma unroll
    for (int c = 0; c < Chunks; ++c) {
      uint32_t weights[4][4];
      Format::from_shared(weights, ring.weights(a, warp / 4, c), warp % 4, lane);
#ifdef MORAY_HOPPER
#pragma unroll
      for (int i = 0; i < 16; ++i) pin(weights[i / 4][i % 4]);
      wgmma_begin();
#pragma unroll
      for (int f = 0; f < 4; ++f) wgmma<Tokens>(sums, weights[f], swizzled_rows_descriptor(ring.activations(a, c)) + 2 * f);
      wgmma_commit();
      // With registers to spare, the next chunk is dequantised while this one is multiplied.
      if (Tokens > 64 || c == Chunks - 1) wgmma_wait();
#else
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int octet = 0; octet < Tokens / 8; ++octet) {
          uint32_t x[4];
          load_matrices(x, ring.activations(a, c) + activation_offset(8 * octet + lane % 8, 4 * half + lane / 8));
          mma(sums[octet], weights[2 * half], x[0], x[1]);
          mma(sums[octet], weights[2 * half + 1], x[2], x[3]);
        }
      }
#endif
    }
  }
  __syncwarp();
  if (lane == 0) ring.drained().arrive();
  ring.advance(a);
}

template <int Tokens>
MORAY_INLINE void store_tile(const Product& p, const Tile& tile, const Sums& sums, int warp, int lane) {
  const Epilogue epilogue(p, tile.expert, tile.first_panel * kPanelRows + warp * kStripRows + lane / 4 * 2);
  int output_rows[ceil_div(Tokens, 32)];
#pragma unroll
  for (int i = 0; i < ceil_div(Tokens, 32); ++i) {
    output_rows[i] = 32 * i + lane < tile.tokens ? p.output_row(tile.expert, tile.first_token + 32 * i + lane) : -1;
  }
#pragma unroll
  for (int i = 0; i < Tokens / 4; ++i) {
    const int octet = i / 2, odd = i % 2;
    const int row = __shfl_sync(kAllLanes, output_rows[octet / 4], octet % 4 * 8 + lane % 4 * 2 + odd);
    if (row >= 0) epilogue.store(p, row, sums[octet][odd], sums[octet][2 + odd]);
  }
}

// With Tokens 0 the warp has no panel in this tile, and only keeps the ring turning.
template <typename Format, int Tokens>
MORAY_INLINE void multiply_tile(const Arguments& a, const Tile& tile, Ring<Format>& ring, int warp, int lane) {
  Sums sums = {};
  int chunks = ceil_div(a.product.depth, kChunkDepth);
#pragma unroll 1
  for (; chunks >= kStageChunks; chunks -= kStageChunks) multiply_stage<Format, Tokens, kStageChunks>(a, ring, sums, warp, lane);
  if (chunks) multiply_stage<Format, Tokens, 1>(a, ring, sums, warp, lane);
  if constexpr (Tokens > 0) {
#ifdef MORAY_HOPPER
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) pin(sums[i / 4][i % 4]);
#endif
    store_tile<Tokens>(a.product, tile, sums, warp, lane);
  }
}

// Runs the first of `Sizes` that holds `tokens`, so that an expert with few tokens costs little.
template <typename Format, int... Sizes>
MORAY_INLINE void multiply_smallest(int tokens, const Arguments& a, const Tile& tile, Ring<Format>& ring, int warp, int lane) {
  ((tokens <= Sizes && (multiply_tile<Format, Sizes>(a, tile, ring, warp, lane), true)) || ...);
}

template <typename Format>
__global__ void __launch_bounds__(kFetchingThreads + 128 * kMaxPanels, 1) tiled_kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t stages[];
  __shared__ uint64_t barriers[2 * kMaxStages];
  __shared__ Schedule schedule;
  // The shuffles here and below tell the compiler that a value is the same across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0) - kFetchingThreads / 32, lane = threadIdx.x % 32;
  Ring<Format> ring{stages, shared_address(barriers)};

  if (threadIdx.x < a.stages) {
    const Ring<Format> mine{stages, ring.barriers, int(threadIdx.x)};
    mine.filled().expect_arrivals(kFetchingThreads);
    mine.drained().expect_arrivals(4 * a.panels);
    fence_for_async_units();
  }
  begin_long_kernel();
  if (warp == 0) schedule.build(a, lane);
  __syncthreads();

  const int tiles = __shfl_sync(kAllLanes, schedule.size(a), 0);
  if (warp < 0) {
#ifdef MORAY_HOPPER
    keep_only_registers<32>();  // of the 96 that each thread starts with
#endif
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) fetch_tile(a, schedule.tile(a, index), ring, threadIdx.x);
    commit_copies();
    wait_for_copies<0>();  // a thread must outlive its copies
  } else {
#ifdef MORAY_HOPPER
    claim_registers<112>();
#endif
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Tile tile = schedule.tile(a, index);
      const int tokens = __shfl_sync(kAllLanes, warp / 4 < tile.panels ? tile.tokens : 0, 0);
      multiply_smallest<Format, 0, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128>(tokens, a, tile, ring, warp, lane);
    }
  }
}

}  // namespace

// `blocks` resident blocks each get as many stages as fit in `shared_bytes`.
void tiled_product(MORAY_PRODUCT_PARAMETERS, int tokens, int panels, int blocks, int shared_bytes) {
  Arguments a{describe_product(MORAY_PRODUCT_ARGUMENTS), tokens, panels};
  MORAY_REQUIRE(tokens >= 16 && tokens <= kMaxTokens && tokens % 16 == 0 && panels >= 1 && panels <= kMaxPanels)
      << "a tile has 16 to 128 tokens, in steps of 16, and 1 to 4 panels";
  MORAY_REQUIRE(a.product.experts <= kMaxExperts) << "a layer has at most " << kMaxExperts << " experts";
  MORAY_REQUIRE(x.size(0) * a.product.x.stride / 8 < UINT32_MAX) << "x is larger than 64 GB";
  if (!a.product.counts) {
    blocks = std::min(blocks, ceil_div(a.product.outputs, tokens) * ceil_div(ceil_div(rows, kPanelRows), panels));
  }
  with_format(format, [&](auto kind) {
    constexpr int kStaticBytes = 3 * kSwizzleAlignment;
    static_assert(sizeof(Schedule) + 16 * kMaxStages <= kStaticBytes);
    const int stage_bytes = Ring<decltype(kind)>::stage_bytes(a);
    a.stages = std::min(kMaxStages, (shared_bytes - kStaticBytes) / stage_bytes);
    MORAY_REQUIRE(a.stages >= 2) << "two stages of this tile do not fit in shared memory";
    launch(tiled_kernel<decltype(kind)>, blocks, kFetchingThreads + 128 * panels, a.stages * stage_bytes, a);
  });
}

}  // namespace moray

MORAY_EXPORT(tiled_product);
