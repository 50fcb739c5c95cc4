// Hopper's products for a single token, where the cost is the time between one matrix's bytes and the next's.
//
//   kernel before:  ━━━━━━━━━━━━━━━━━━━━━━━━┫
//   this one:           fill the rings ...  │ inputs │ multiply, refill │ add up, store
//
// There is about one block for each multiprocessor, and it takes half of it. So it starts beside the block of the
// kernel before, and fetches weights while that ends. It keeps its activations in shared memory, and so can compute
// them there as a norm.
//
// Code that runs once is slow, so addresses are worked out before the wait, and kept in registers.
#pragma once

#include "../../common/cluster.cuh"
#include "inputs.cuh"
#include "run.cuh"

namespace moray::single {

// A multiprocessor has registers for 36 such warps.
constexpr int kMaxWarps = 32, kRegisters = 56;
constexpr int kMaxStages = 128;                         // in a block: more than it has room for
constexpr int kSumsBytes = kStripRows * sizeof(float);  // of one warp

// A block's first warps are [strip][share]; any more only help with its inputs. The blocks of a cluster, along z, have
// shares of the same strips. Shared memory is a ring for each warp, then the inputs, then [strip][block][share] sums.
struct Plan {
  int strips;
  Divisor shares;
  int chunks_each, stages, stage_chunks;
  int inputs_offset, sums_offset;
  bool in_order;  // round and add as a step of many tokens does

  __host__ __device__ int sums_bytes() const { return strips * shares.divisor * kSumsBytes; }  // of one block
};

struct Signals {
  uint64_t landed[kMaxStages];
  Doorbell doorbell;
};

MORAY_INLINE uint8_t* block_memory() {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  return memory;
}

// One warp's part in a product.
struct Warp {
  int index, lane, strip_here, strip, share;
  bool works, has_rows;

  MORAY_INLINE Warp(const Product& p, const Plan& plan, int block)
      : index(same_in_warp(threadIdx.x / 32)), lane(threadIdx.x % 32) {
    strip_here = plan.shares.divide(index), share = index - strip_here * plan.shares.divisor;
    strip = block * plan.strips + strip_here;
    works = strip_here < plan.strips, has_rows = works && strip * kStripRows < p.rows;
  }

  MORAY_INLINE int first_row() const { return strip * kStripRows + lane / 4 * 2; }

  template <typename Format>
  MORAY_INLINE Run<Format> run(const WeightMaps& maps, const Plan& plan, Signals& signals, int first_chunk,
                               int end) const {
    return {maps,
            shared_address(block_memory()) + index * plan.stages * plan.stage_chunks * Stage<Format>::kBytesPerChunk,
            shared_address(signals.landed + index * plan.stages),
            plan.stages,
            plan.stage_chunks,
            first_chunk,
            has_rows ? min(plan.chunks_each, end - first_chunk) : 0};
  }
};

// Adds up each strip's shares, in a fixed order. The whole cluster constructs it, and the whole block calls gather().
struct Meeting {
  Doorbell& doorbell;
  uint32_t own, first;  // where this lane's sums go, and the first that it is to add
  int shares, left;
  bool gives, takes;

  MORAY_INLINE Meeting(const Plan& plan, const Warp& warp, Doorbell& doorbell)
      : doorbell(doorbell),
        shares(plan.shares.divisor * gridDim.z),
        left(kept_in_register(shares - warp.lane % 4)),
        gives(warp.works && warp.lane % 4 == 0),
        takes(warp.has_rows && warp.share == 0 && blockIdx.z == 0) {
    const uint32_t of_strip = plan.sums_offset + warp.strip_here * shares * kSumsBytes + warp.lane / 4 * sizeof(float2);
    own = kept_in_register(of_strip + (blockIdx.z * plan.shares.divisor + warp.share) * kSumsBytes);
    first = kept_in_register(of_strip + warp.lane % 4 * kSumsBytes);
    if (gridDim.z == 1) return;
    if (warp.index == 0) doorbell.expect((gridDim.z - 1) * plan.sums_bytes());
    __syncwarp();
    arrive_in_cluster();
    wait_for_cluster();
  }

  // True in the one warp for each strip that then has all its shares.
  MORAY_INLINE bool gather(float2 sums) const {
    if (blockIdx.z > 0) {
      if (gives) doorbell.send(0, block_memory() + own, sums);
      return false;
    }
    if (gives) store_as(block_memory() + own, sums);
    __syncthreads();
    if (!takes) return false;
    if (gridDim.z > 1) doorbell.wait();
    return true;
  }

  // Four lanes share each pair of rows.
  MORAY_INLINE float2 total() const {
    if (shares == 1) return share_at(own);
    float2 sums{};
    int done = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int share = 0; share < 16; share += 4) {
        const float2 part = done + share < left ? share_at(first + (done + share) * kSumsBytes) : float2{};
        sums = {sums.x + part.x, sums.y + part.y};
      }
    } while ((done += 16) < shares);
    return {reduce_lanes<4>(sums.x), reduce_lanes<4>(sums.y)};
  }

  // Adds the first `count` shares to `sums` one by one, as combine_kernel does. Lane s has the weight of share s.
  MORAY_INLINE float2 weighted_total(float2 sums, float weights, int count) const {
#pragma unroll 4
    for (int share = 0; share < count; ++share) {
      const float2 part = share_at(own + share * kSumsBytes);
      const float weight = __shfl_sync(kAllLanes, weights, share);
      sums = {fmaf(weight, part.x, sums.x), fmaf(weight, part.y, sums.y)};
    }
    return sums;
  }

 private:
  static MORAY_INLINE float2 share_at(uint32_t offset) { return load_as<float2>(block_memory() + offset); }
};

// Where a lane's two rows go, after their scale, bias and activation.
struct Destination {
  void* target;  // null in a lane that stores nothing

  MORAY_INLINE Destination(const Product& p, const Warp& warp, int output_row) {
    const int column = p.activation.gated() ? warp.first_row() / 2 : warp.first_row();
    void* place = p.wide_out.data ? static_cast<void*>(p.wide_out[output_row] + column) : p.out[output_row] + column;
    target = kept_in_registers(warp.first_row() < p.rows && warp.lane % 4 == 0 ? place : nullptr);
  }

  MORAY_INLINE void store(const Product& p, const Epilogue& epilogue, float2 sums) const {
    with_epilogue_kind(p, [&](auto kind) {
      using Element = std::conditional_t<decltype(kind)::value == Epilogue::kWide, float, bf16>;
      epilogue.store_if(kind, target, p.activation, static_cast<Element*>(target), sums.x, sums.y);
    });
  }
};

// How the launcher would have a product run: see cuda/single_plans.py.
struct Shape {
  // Two blocks of one kernel on a multiprocessor would each go at half speed. So a leading block takes just over half
  // of the shared memory, and a following one just over half of the registers: one of each still fit together.
  enum Role { kPacked, kLeading, kFollowing };
  static constexpr int kMostSharedBytes = 227 * 1024, kLeadingBytes = 113 * 1024 + 256, kMaxGroups = 16;
  int strips, splits, stages, blocks, warps, role, groups;
  bool in_order;

  template <typename Format>
  Plan plan(int shares, int chunks_each, int input_chunks) const {
    MORAY_REQUIRE(strips * shares <= warps) << "a block of " << warps << " warps has no room for these shares";
    MORAY_REQUIRE(strips * shares * stages <= kMaxStages) << "the rings have too many stages";
    const int stage_chunks = groups * Stage<Format>::kGroupChunks;
    const int rings = strips * shares * stages * stage_chunks * Stage<Format>::kBytesPerChunk;
    return {strips, shares, chunks_each, stages, stage_chunks, rings, rings + input_chunks * kChunkBytes, in_order};
  }

  template <typename Arguments>
  void launch(void (*kernel)(Arguments), int columns, int runs, const Arguments& a) const {
    cudaFuncAttributes own;
    check(cudaFuncGetAttributes(&own, kernel));
    const int needed = a.plan.sums_offset + blocks * a.plan.sums_bytes(), fixed = own.sharedSizeBytes;
    MORAY_REQUIRE(fixed + needed <= kMostSharedBytes) << "the rings and inputs need too much shared memory";
    // Each quarter of a multiprocessor has 512 registers for a lane, and hands them out in eights.
    const int half_of_warps = 2 * (512 / 8 / ceil_div(own.numRegs, 8));
    const int least_warps = role == kFollowing ? std::min(half_of_warps + 1, kMaxWarps) : 0;
    const int least_bytes = role == kLeading ? kLeadingBytes - fixed : 0;
    leave_room_beside(kernel);
    moray::launch(kernel, dim3(columns, runs, blocks), 32 * std::max(least_warps, warps), std::max(least_bytes, needed),
                  a, dim3(1, 1, blocks));
  }
};

#define MORAY_SHAPE_PARAMETERS \
  int strips, int splits, int stages, int blocks, int warps, int role, int groups, bool in_order
#define MORAY_SHAPE_ARGUMENTS strips, splits, stages, blocks, warps, role, groups, in_order

inline Shape describe_shape(MORAY_SHAPE_PARAMETERS) {
  MORAY_REQUIRE(std::min({strips, splits, stages, blocks, groups}) >= 1 && groups <= Shape::kMaxGroups && blocks <= 8 &&
                warps <= kMaxWarps)
      << "there may be " << Shape::kMaxGroups << " groups to a stage, 8 blocks to a cluster and " << kMaxWarps
      << " warps to a block";
  return {MORAY_SHAPE_ARGUMENTS};
}

}  // namespace moray::single
