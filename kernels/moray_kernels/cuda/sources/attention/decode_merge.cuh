// Adds up what decode attention's warps have each found among their own keys, in a fixed order:
//
//   warps ──▶ block ──▶ cluster ──▶ sequence
//     shared memory   each other's    global memory, by the last cluster to end. That is the slowest step,
//                     shared memory   so only long sequences get more than one cluster.
#pragma once

#include "decode_share.cuh"

namespace moray::decode {

// Four elements of a strip's output, from some of the keys.
struct Partial {
  float4 sums = {};
  float2 totals = {kNoScore, 0};  // the score that weights are relative to, and their sum

  // Reads `AtOnce` parts before it uses any: merging is nothing but latency.
  template <int AtOnce, typename Read>
  static MORAY_INLINE Partial merge(int count, Read read) {
    Partial merged;
#pragma unroll 1
    for (int first = 0; first < count; first += AtOnce) {
      Partial parts[AtOnce], before = merged;
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        if (first + i < count) parts[i] = read(first + i);
      }
      merged = {{}, {before.totals.x, 0}};
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) merged.totals.x = fmaxf(merged.totals.x, parts[i].totals.x);
      merged.add(before);
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) merged.add(parts[i]);
    }
    return merged;
  }

  // Up to 16 parts give the same bits however many empty ones follow, so a cluster can stand in for lone blocks.
  template <typename Read>
  static MORAY_INLINE Partial merge_splits(int count, Read read) {
    return count > 8 ? merge<16>(count, read) : merge<8>(count, read);
  }

  MORAY_INLINE void add(const Partial& part) {
    const float share = exp2_fast(part.totals.x - totals.x);
    totals.y += share * part.totals.y;
    sums.x += share * part.sums.x, sums.y += share * part.sums.y;
    sums.z += share * part.sums.z, sums.w += share * part.sums.w;
  }
};

template <typename Plan>
struct Merger {
  static constexpr int W = Plan::W, kStripsAHead = Plan::kStripsAHead;

  const Arguments& p;
  typename Plan::Memory& memory;
  const Share<Plan>& share;

  template <int Strips>
  static MORAY_INLINE Partial read(const StripResults<Strips, W>& results, int strip, int element) {
    return {load_as<float4>(&results.outputs[strip][element]), results.totals[strip]};
  }

  // Shares out strips `first`, `first + step`, ... among the threads, four elements at a time.
  template <typename Body>
  MORAY_INLINE void for_strips(int first, int step, Body body) const {
#pragma unroll 1
    for (int strip = first + threadIdx.x / (W / 4) * step; strip < share.strips;
         strip += 32 * Plan::kWarps / (W / 4) * step) {
      body(strip, threadIdx.x % (W / 4) * 4);
    }
  }

  MORAY_INLINE Partial merge_warps(int strip, int element) const {
    constexpr int kCount = Plan::kWarps / Plan::kGroups;
    const auto* first = memory.warps + (Plan::kGroups > 1 ? strip / kStripsAtOnce : 0);
    return Partial::merge<kCount>(
        kCount, [&](int n) { return read(first[n * Plan::kGroups].results, strip % kStripsAtOnce, element); });
  }

  // Strip s is merged by the block of rank s % cluster_blocks.
  MORAY_INLINE int inbox_bytes() const {
    const int own_strips = (share.strips - share.rank + share.cluster_blocks - 1) >> p.cluster_shift;
    return own_strips * share.cluster_blocks * (W * sizeof(float) + sizeof(float2));
  }

  MORAY_INLINE void exchange_within_cluster() {
    wait_for_cluster();
    for_strips(0, 1, [&](int strip, int element) {
      const Partial part = merge_warps(strip, element);
      const int owner = strip & (share.cluster_blocks - 1), place = strip - owner + share.rank;
      memory.doorbell.send(owner, &memory.inbox.outputs[place][element], part.sums);
      if (element == 0) memory.doorbell.send(owner, &memory.inbox.totals[place], part.totals);
    });
    memory.doorbell.wait();
  }

  MORAY_INLINE Partial merge_blocks(int strip, int element) const {
    const auto received = [&](int block) { return read(memory.inbox, strip - share.rank + block, element); };
    return Partial::merge_splits(share.cluster_blocks, received);
  }

  MORAY_INLINE int64_t partial_place(int strip, int of_cluster) const {
    const int64_t first =
        (int64_t{share.row} * p.cache.kv_heads + share.kv_head) * share.row_queries + share.first_query;
    return (first * kStripsAHead + strip) * p.most_clusters + of_cluster;
  }

  MORAY_INLINE void publish_cluster(int strip, int element, const Partial& part) const {
    store_as(p.partial_outputs + partial_place(strip, share.cluster) * W + element, part.sums);
    if (element == 0) p.partial_totals[partial_place(strip, share.cluster)] = part.totals;
  }

  MORAY_INLINE bool is_last_cluster() const {
    __syncthreads();
    unsigned* counter = p.counters + (share.row * gridDim.x + blockIdx.x) * share.cluster_blocks + share.rank;
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, share.splits.clusters));
  }

  MORAY_INLINE Partial merge_clusters(int strip, int element) const {
    return Partial::merge_splits(share.splits.clusters, [&](int c) {
      const int64_t place = partial_place(strip, c);
      return Partial{__ldcg(reinterpret_cast<const float4*>(p.partial_outputs + place * W + element)),
                     __ldcg(p.partial_totals + place)};
    });
  }

  // A sink only enlarges the denominator.
  MORAY_INLINE void finish(int strip, int element, const Partial& whole) const {
    const int query = strip / kStripsAHead, column = strip % kStripsAHead * W + element;
    const float sink = memory.sinks[query] * kLog2e;
    const float inverse = __fdividef(1, whole.totals.y + exp2_fast(sink - whole.totals.x));
    float4 out{whole.sums.x * inverse, whole.sums.y * inverse, whole.sums.z * inverse, whole.sums.w * inverse};
    if (p.gate.data) {
      const uint2 gates = load_as<uint2>(memory.gates[query] + column);
      const float2 low = unpack(gates.x), high = unpack(gates.y);
      out = {out.x * sigmoid(low.x), out.y * sigmoid(low.y), out.z * sigmoid(high.x), out.w * sigmoid(high.y)};
    }
    store_as(memory.targets[query] + column, uint2{pack(out.x, out.y), pack(out.z, out.w)});
  }

  // Once every warp's results are in shared memory.
  MORAY_INLINE void run() {
    if (share.cluster_blocks > 1) exchange_within_cluster();
    for_strips(share.rank, share.cluster_blocks, [&](int strip, int element) {
      const Partial part = share.cluster_blocks > 1 ? merge_blocks(strip, element) : merge_warps(strip, element);
      share.splits.clusters > 1 ? publish_cluster(strip, element, part) : finish(strip, element, part);
    });
    if (share.splits.clusters == 1 || !is_last_cluster()) return;
    for_strips(share.rank, share.cluster_blocks,
               [&](int strip, int element) { finish(strip, element, merge_clusters(strip, element)); });
  }
};

}  // namespace moray::decode
