// The product for many tokens: resident blocks stream tiles through a ring of shared-memory stages.
//
//   4 fetching warps ──▶ [stage][stage][stage][stage] ──▶ 4 multiplying warps for each panel of the tile
//    gather activations,      1, 2 or 4 chunks each         dequantise in registers, multiply, store
//    copy weights
//
// A tile is up to 4 panels by up to 128 of one expert's tokens. The fetchers run ahead into the next tile while this
// one is finished, so memory never idles between tiles. Dequantising takes most of the issue slots, so every other
// instruction in either loop costs time. Each sum is one chain over the whole depth, the same in any tile.
#pragma once

#include "fetcher.cuh"
#include "multiplier.cuh"
#include "planner.cuh"

namespace moray::tiled {

constexpr int kPlanningWarp = 3;  // the fetcher with least to do

template <typename Format>
__global__ void __launch_bounds__(kWarpgroupThreads * (1 + kMaxPanels), 1) kernel(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t stages[];
  __shared__ uint64_t barriers[kMaxStages][2];
  __shared__ Schedule schedule;
  __shared__ Queue queue;
  static_assert(sizeof(barriers) + sizeof(schedule) + sizeof(queue) <= kStaticBytes);
  const int warp = same_in_warp(threadIdx.x / 32), lane = threadIdx.x % 32;
  const int multiplying_threads = blockDim.x - kWarpgroupThreads;
  if (threadIdx.x < a.ring.stages) {
    Ring<>{0, shared_address(barriers[threadIdx.x])}.expect_arrivals(kWarpgroupThreads, multiplying_threads);
    fence_for_async_units();
  }
  if (threadIdx.x < Queue::kPlaces) {
    queue.barrier(Queue::kPlanned, threadIdx.x).expect_arrivals(32);
    queue.barrier(Queue::kFinished, threadIdx.x).expect_arrivals(multiplying_threads);
  }
  __syncthreads();

  Ring<> ring = Ring<>::first(stages, barriers, a.ring);
  if (warp < 4) {
    Planner planner{a, schedule, queue, lane};
    if (warp == kPlanningWarp) planner.start();  // the others wait for the kernel before through it
    keep_only_registers<32>();                   // of the 96 that each thread starts with
#pragma unroll 1
    for (int n = 0;; ++n) {
      if (warp == kPlanningWarp) planner.plan(n, Format::kRecordBytes);
      const Tile tile = queue.take(n);
      if (tile.tokens == 0) break;
      fetch<Format>(a, tile, queue[n].output_rows, ring, warp);
    }
    commit_copies();
    wait_for_copies<0>();  // a thread must outlive its copies
  } else {
    claim_registers<112>();
#pragma unroll 1
    for (int n = 0;; ++n) {
      const Tile tile = queue.take(n);
      if (tile.tokens == 0) break;
      multiply_tile<Format>(a, tile, queue[n].output_rows, ring, warp - 4);
      queue.announce(Queue::kFinished, n);
    }
  }
}

// `blocks` resident blocks each get `shared_bytes`.
template <typename Format>
void launch_tiles(Arguments a, int tokens, int panels, int blocks, int shared_bytes) {
  MORAY_REQUIRE(tokens >= 16 && tokens <= kMaxTokens && tokens % 16 == 0 && panels >= 1 && panels <= kMaxPanels)
      << "a tile has 16 to 128 tokens, in steps of 16, and 1 to 4 panels";
  const Sizes sizes(Format::kRecordBytes, tokens, panels, shared_bytes);
  MORAY_REQUIRE(!sizes.obstacle) << sizes.obstacle;
  a.ring = {sizes.stages, sizes.stage_bytes}, a.tokens = tokens;
  for (int i = 0; i < a.products; ++i) {
    const Product& p = a.product[i];
    MORAY_REQUIRE(p.experts <= kMaxExperts) << "a layer has at most " << kMaxExperts << " experts";
    MORAY_REQUIRE(p.outputs / p.fan_out.divisor * p.x.stride / 8 < UINT32_MAX) << "x is larger than 64 GB";
    MORAY_REQUIRE(std::max(p.out.stride, p.wide_out.stride) < 1 << 30) << "out's rows lie too far apart";
    a.columns[i] = ceil_div(p.rows, panels * kPanelRows);
  }
  if (const Product& p = a.product[0]; !p.counts) {
    blocks = std::min(blocks, ceil_div(p.outputs, tokens) * a.columns[0].divisor);
  }
  launch(kernel<Format>, blocks, kWarpgroupThreads * (1 + panels), sizes.stages * sizes.stage_bytes, a);
}

template <typename Format>
void run(MORAY_PRODUCT_PARAMETERS, int tokens, int panels, int blocks, int shared_bytes) {
  launch_tiles<Format>({{}, 1, {describe_product<Format>(MORAY_PRODUCT_ARGUMENTS)}}, tokens, panels, blocks,
                       shared_bytes);
}

// An expert layer's two products: `out` is then multiplied by `down`. With `early_experts`, the kernel before must be a
// router that admits this one only once `x` is there, and must use none of the memory that this one writes.
template <typename Format>
void run_pair(MORAY_PRODUCT_PARAMETERS, Tensor down, int down_rows, MaybeTensor down_scales, MaybeTensor down_bias,
              Tensor results, Tensor progress, int early_experts, int tokens, int panels, int blocks,
              int shared_bytes) {
  Arguments a{{}, 2, {describe_product<Format>(MORAY_PRODUCT_ARGUMENTS)}};
  a.product[1] = describe_product<Format>(down, down_rows, down_scales, down_bias, Activation::kNone, 0, 0, out,
                                          results, counts, lists, places);
  MORAY_REQUIRE(counts.has_value() && a.product[0].experts == a.product[1].experts && a.product[1].out.data)
      << "a pair of products has two stacks of the same experts, and results in bfloat16";
  MORAY_REQUIRE(early_experts >= 0 && early_experts < a.product[0].fan_out.divisor &&
                a.product[0].list_length == x.size(0))
      << "the lists and the early experts do not suit x";
  a.early_experts = early_experts;
  a.progress = reinterpret_cast<Progress*>(flat<int>(progress, "progress", sizeof(Progress) / sizeof(int)));
  launch_tiles<Format>(a, tokens, panels, blocks, shared_bytes);
}

}  // namespace moray::tiled
