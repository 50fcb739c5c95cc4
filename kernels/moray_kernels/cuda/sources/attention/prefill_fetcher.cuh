// The warpgroup that draws a block's work, and brings its queries, keys and values into shared memory.
#pragma once

#include "prefill_work.cuh"

namespace moray::prefill {

template <typename Plan>
struct Fetcher {
  using Kv = typename Plan::Kv;
  static constexpr int D = Plan::D;
  // A warp takes every fourth page of a tile, in passes of 16 bytes a lane.
  static constexpr int kTilePages = Plan::kKeys / kPageTokens, kPages = ceil_div(kTilePages, 4);
  static constexpr int kLaneElements = 16 / sizeof(Kv), kPassTokens = 32 * kLaneElements / D;
  static constexpr int kPasses = kPageTokens / kPassTokens;

  const Arguments& p;
  typename Plan::Memory& memory;
  int warp, lane;
  typename Plan::QueryRing queries = memory.query_ring();
  typename Plan::KvRing ring = memory.kv_ring();

  // What a lane fetches of one tile.
  struct Share {
    int64_t offsets[kPages];
    int keys_left;  // from the lane's first

    // Later places become zeros: they may hold NaN, which a weight of zero would not remove.
    MORAY_INLINE bool is_written(int page, int pass) const {
      return 4 * page * kPageTokens + pass * kPassTokens < keys_left;
    }
    MORAY_INLINE const Kv* source(const void* cache, int page, int pass) const {
      return static_cast<const Kv*>(cache) + offsets[page] + pass * kPassTokens * D;
    }
  };

  MORAY_INLINE bool has_page(int page) const { return 4 * page + 3 < kTilePages || 4 * page + warp < kTilePages; }

  // For the lane's eight elements of a run of 256. The swizzle repeats every eight rows, which leaves most of the
  // address a constant.
  MORAY_INLINE uint32_t target(int page, int run) const {
    const int token = run * 256 / D;
    return ring.tile().at(token % 8 + lane / (D / 8), lane % (D / 8) * 8) +
           ((4 * page + warp) * kPageTokens + token / 8 * 8) * ring.tile().kRowBytes;
  }

  MORAY_INLINE Share share_of(const Work& work, int row, int first_key) const {
    Share share;
    share.keys_left = work.end_key - first_key - warp * kPageTokens - lane / (D / kLaneElements);
#pragma unroll
    for (int i = 0; i < kPages; ++i) {
      const int index = min(first_key / kPageTokens + 4 * i + warp, (work.end_key - 1) / kPageTokens);
      const int page = p.cache.window ? first_unrolled_page(work.first_token, row, p.cache.window) + index
                                      : p.cache.page_table[p.rows[row].slot][index];
      share.offsets[i] = (int64_t{page} * p.cache.kv_heads + work.kv_head) * (kPageTokens * D) + kLaneElements * lane;
    }
    return share;
  }

  MORAY_INLINE void copy_tile(const void* cache, const Share& share) {
    ring.wait_until_drained();
#pragma unroll
    for (int i = 0; i < kPages * kPasses; ++i) {
      const int page = i / kPasses, pass = i % kPasses;
      if (has_page(page)) copy_async(target(page, pass), share.source(cache, page, pass), share.is_written(page, pass));
    }
    ring.filled().arrive_after_copies();
    ring.advance();
  }

  // FP8 lands in a staging area, whose pages each belong to one warp, and is widened from there.
  MORAY_INLINE uint32_t staged(bool values, int page) const {
    return shared_address(memory.staging[values]) + (4 * page + warp) * kPageTokens * D;
  }

  MORAY_INLINE void stage_tile(bool values, const Share& share) const {
#pragma unroll
    for (int i = 0; i < kPages * kPasses; ++i) {
      const int page = i / kPasses, pass = i % kPasses;
      if (!has_page(page)) continue;
      copy_async(staged(values, page) + (32 * pass + lane) * 16,
                 share.source(values ? p.cache.values : p.cache.keys, page, pass), share.is_written(page, pass));
    }
  }

  MORAY_INLINE void widen_tile(bool values) {
    constexpr int kRuns = D / 16, kAtOnce = std::min(kRuns, 8);  // a fetcher has few registers
    wait_for_copies<1>();
    __syncwarp();
    ring.wait_until_drained();
#pragma unroll
    for (int i = 0; i < kPages * kRuns; i += kAtOnce) {
      const int page = i / kRuns, first = i % kRuns;
      if (!has_page(page)) continue;
      uint32_t narrow[kAtOnce][2];
#pragma unroll
      for (int run = 0; run < kAtOnce; ++run)
        load_shared(narrow[run], staged(values, page) + (32 * (first + run) + lane) * 8);
#pragma unroll
      for (int run = 0; run < kAtOnce; ++run) {
        store_as(static_cast<uint4*>(__cvta_shared_to_generic(target(page, first + run))),
                 Stored<fp8>{{narrow[run][0], narrow[run][1]}}.activations());
      }
    }
    fence_for_async_units();
    ring.filled().arrive();
    ring.advance();
    __syncwarp();
  }

  // Returns thread 0's next ticket. It is drawn late, so that no block hoards work, but with a tile's time left for
  // the answer to come.
  MORAY_INLINE int fetch_keys_and_values(const Work& work, int row) {
    if constexpr (Plan::kFp8) {
      const Share first = share_of(work, row, work.first_key);
      stage_tile(false, first), commit_copies();
      stage_tile(true, first), commit_copies();
    }
    int ticket = 0;
#pragma unroll 1
    for (int key = work.first_key; key < work.end_key; key += Plan::kKeys) {
      const bool is_last = key + Plan::kKeys >= work.end_key;
      if (threadIdx.x == 0 && is_last) ticket = atomicAdd(p.counters, 1);
      if constexpr (Plan::kFp8) {
        const Share next = share_of(work, row, key + Plan::kKeys);
#pragma unroll
        for (int values = 0; values < 2; ++values) {
          widen_tile(values);
          if (!is_last) stage_tile(values, next);
          commit_copies();
        }
      } else {
        const Share share = share_of(work, row, key);
        copy_tile(p.cache.keys, share);
        copy_tile(p.cache.values, share);
      }
    }
    return gridDim.x + ticket;
  }

  // The queries' barrier also hands the work to the multiplying warps.
  MORAY_INLINE void fetch_queries(const Work& work) {
    queries.wait_until_drained();
    if (threadIdx.x == 0) {
      memory.work[queries.index()] = work;
      queries.filled().arrive();
    }
    if (work.exists()) {
      const int first_row = threadIdx.x / 8, column = lane % 8 * 8;
#pragma unroll 4
      for (int row = 0; row < Plan::kQueries; row += kWarpgroupThreads / 8) {
        const bf16* query = work.locate<D>(p, p.q, min(work.first_query + first_row + row, work.row_queries - 1));
#pragma unroll
        for (int slab = 0; slab < D; slab += kSlabColumns) {
          copy_async(queries.tile().at(first_row, slab + column) + row * queries.tile().kRowBytes,
                     query + slab + column);
        }
      }
    }
    queries.filled().arrive_after_copies();
    queries.advance();
  }

  MORAY_INLINE void run() {
    Schedule<Plan::kQueries> schedule;
    for (int ticket = blockIdx.x, parity = 0;; parity ^= 1) {
      const Work work = schedule.work(p, ticket);
      fetch_queries(work);
      if (!work.exists()) break;
      ticket = fetch_keys_and_values(work, schedule.row);
      if (threadIdx.x == 0) memory.tickets[parity] = ticket;
      meet_block(kWarpgroupThreads);
      ticket = same_in_warp(memory.tickets[parity]);
    }
    // The last block to end leaves both counters at zero.
    if (threadIdx.x == 0 && atomicInc(p.counters + 1, gridDim.x - 1) == gridDim.x - 1) p.counters[0] = 0;
    commit_copies();
    wait_for_copies<0>();  // a thread must outlive its copies
  }
};

}  // namespace moray::prefill
