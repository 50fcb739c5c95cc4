// Cuts a product into tiles, numbered so that those running together share weights or activations in L2.
// Only the GPU knows how many tokens each expert has, so every block works this out for itself.
#pragma once

#include "product.cuh"

namespace moray::tiled {

struct Tile {
  int expert, first_token, tokens, first_panel, panels;
};

struct Tiling {
  Divisor tokens;  // the most in a tile
  int panels;      // the same
  int all_panels;
  Divisor columns;  // tiles across the matrix's rows

  Tiling(const Product& p, int tokens, int panels)
      : tokens(tokens),
        panels(panels),
        all_panels(ceil_div(p.rows, kPanelRows)),
        columns(ceil_div(all_panels, panels)) {}
};

// A group is one tile's worth of an expert's tokens.
struct Schedule {
  static constexpr int kMaxExperts = 544;
  int groups_before[kMaxExperts + 1];
  uint8_t shortfalls[kMaxExperts];  // of each count from whole groups: a byte, to leave shared memory to the stages

  MORAY_INLINE void build(const Product& p, const Tiling& tiling, int lane) {
    int loaded[kMaxExperts / 32];
#pragma unroll
    for (int i = 0; i < kMaxExperts / 32; ++i) {
      loaded[i] = 32 * i + lane >= p.experts ? 0 : p.counts ? p.counts[32 * i + lane] : p.outputs;
    }
    int total = 0;
#pragma unroll
    for (int i = 0; i < kMaxExperts / 32; ++i) {
      if (32 * i >= p.experts) break;
      const int groups = tiling.tokens.divide(loaded[i] + tiling.tokens.divisor - 1),
                running = running_sum(groups, lane);
      shortfalls[32 * i + lane] = groups * tiling.tokens.divisor - loaded[i];
      groups_before[32 * i + lane + 1] = total + running;
      total += __shfl_sync(kAllLanes, running, 31);
    }
    if (lane == 0) groups_before[0] = 0;
  }

  MORAY_INLINE int size(const Product& p, const Tiling& tiling) const {
    return groups_before[p.experts] * tiling.columns.divisor;
  }

  // These two are called by whole warps.
  MORAY_INLINE int expert_of(const Product& p, int group) const {
    int earlier = 0;
    for (int other = 1 + threadIdx.x % 32; other < p.experts; other += 32) earlier += groups_before[other] <= group;
    return __reduce_add_sync(kAllLanes, earlier);
  }

  MORAY_INLINE Tile tile(const Product& p, const Tiling& tiling, int index) const {
    const int group = tiling.columns.divide(index), column = index - group * tiling.columns.divisor;
    const int expert = expert_of(p, group);
    // Even shares: 140 tokens go as 80 and 60, not as 128 and 12.
    const int groups = groups_before[expert + 1] - groups_before[expert];
    const int count = groups * tiling.tokens.divisor - shortfalls[expert];
    const int share = groups == 1 ? count : 16 * ceil_div(count, 16 * groups);
    const int first_token = (group - groups_before[expert]) * share;
    const int first_panel = tiling.columns.divide(column * tiling.all_panels);
    return {expert, first_token, same_in_warp(min(share, count - first_token)), first_panel,
            tiling.columns.divide((column + 1) * tiling.all_panels) - first_panel};
  }
};

}  // namespace moray::tiled
