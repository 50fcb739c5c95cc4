// Attention for decode rows, in one launch: the norms, RoPE, the cache write, attention itself and the gate. Lengths
// and pages are read here, so the host plans nothing. A row's queries that share a KV head are numbered token by
// token, then head by head, and a block takes a run of them. A row's pages are split among blocks, and a block's among
// its warps.
#include "decode_inputs.cuh"
#include "decode_merge.cuh"

namespace moray::decode {
namespace {

template <typename Plan>
struct Block : Share<Plan> {
  using Kv = typename Plan::Kv;
  using Warp = typename Plan::Warp;
  using Own = Share<Plan>;
  using Own::p, Own::slot, Own::position, Own::last, Own::kv_head, Own::queries;
  using Own::splits, Own::first_page, Own::end_page, Own::oldest_seen_by, Own::token_of;
  static constexpr int D = Plan::D, kWarps = Plan::kWarps, kGroups = Plan::kGroups, kRingPages = Plan::kRingPages;

  typename Plan::Memory& memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int group = warp % kGroups, warps_first_query = group * Warp::kHeadsAtOnce;
  // Every query sees all of these pages, and they have no new token. Most are such, and skip the masks.
  const int first_plain = splits.page_of(oldest_seen_by(last) + kPageTokens - 1), end_plain = splits.page_of(position);

  Warp attender{lane / 4, lane % 4};
  int pages[kRingPages + 1];  // the warp's first ones

  MORAY_INLINE Merger<Plan> merger() const { return {p, memory, *this}; }

  MORAY_INLINE int index_of(int n) const { return first_page + warp + n * kWarps; }  // of the warp's n-th page
  MORAY_INLINE int look_up(int n) const {
    return !p.cache.window && index_of(n) < end_page ? p.cache.page_table[slot][index_of(n)] : 0;
  }
  MORAY_INLINE uint8_t* ring_place(int n) const { return memory.warps[warp].ring[n % kRingPages]; }
  MORAY_INLINE bool is_plain(int index) const { return index >= first_plain && index < end_plain; }

  // Pages past the row's end fill up its last run. They are page 0, and nothing of them is seen.
  MORAY_INLINE void request(int n, int page) const {
    if (const int index = index_of(n); index - group < end_page) {
      const TokenMask seen = is_plain(index) ? kWholePage : splits.within(index, oldest_seen_by(position), last);
      const Kv *keys = static_cast<const Kv*>(p.cache.keys), *values = static_cast<const Kv*>(p.cache.values);
      if (p.cache.window) {
        const unsigned place = p.cache.place_of(splits.first_position(index) + lane % kPageTokens);
        const int own = (place / kPageTokens * p.cache.kv_heads * kPageTokens + place % kPageTokens) * D;
        const int64_t ring = p.cache.offset(p.cache.first_ring_page(slot), kv_head, 0);
        attender.request(shared_address(ring_place(n)), keys + ring, values + ring, seen,
                         [&](int token) { return __shfl_sync(kAllLanes, own, token); });
      } else {
        const int64_t offset = p.cache.offset(page, kv_head, 0);
        attender.request(shared_address(ring_place(n)), keys + offset, values + offset, seen,
                         [](int token) { return token * D; });
      }
    }
    commit_copies();
  }

  // At a small batch this kernel is all latency. So all that needs no activations is done before the wait for them,
  // and every load is asked for before any is used.
  MORAY_INLINE void start() {
    const float sink = p.sinks && threadIdx.x < queries ? p.sinks[Own::head_of(threadIdx.x)] : -INFINITY;
    const Inputs<Plan> inputs{p, memory, *this};
#pragma unroll
    for (int n = 0; n <= kRingPages; ++n) pages[n] = look_up(n);
    inputs.find_angles();
    if (Own::cluster_blocks > 1 && warp == 0) memory.doorbell.expect(merger().inbox_bytes());
    __syncthreads();  // for the angles: after the requests, it would hold the queries back behind every warp's pages

    // Every attention kernel waits for its inputs before it admits the next, so only the last one can be unfinished.
    // Unless that had this cache, all earlier tokens are there, however many a step adds.
    if (p.follows_itself) wait_for_inputs();
#pragma unroll
    for (int n = 0; n < kRingPages; ++n) request(n, pages[n]);
    if (threadIdx.x < queries) {
      memory.sinks[threadIdx.x] = sink;
      memory.targets[threadIdx.x] = Own::locate(p.out, threadIdx.x);
      memory.gates[threadIdx.x] = Own::locate(p.gate, threadIdx.x);
    }
    inputs.take();
    __syncthreads();
    attender.load_queries(memory.queries[warps_first_query], D + 32, queries - warps_first_query);
    if (Own::cluster_blocks == 1) return;
    __syncthreads();  // the queries have been read, and may become the inbox
    arrive_in_cluster();
  }

  MORAY_INLINE void insert_new_tokens(int n) {
    const int first = splits.first_position(index_of(n)) - position;
#pragma unroll 1
    for (int token = max(0, first); token < min(p.width, first + kPageTokens); ++token) {
      attender.insert(ring_place(n), token - first, memory.new_tokens()[token]);
    }
  }

  MORAY_INLINE void mask(float (&scores)[2][4], int index) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = position + token_of(min(warps_first_query + attender.query_of(half), queries - 1));
      attender.mask(scores, half, own - splits.first_position(index), own + 1 - oldest_seen_by(own));
    }
  }

  // The run of pages that the warp shares with its neighbours, all at once: few warps need much work in flight.
  MORAY_INLINE void attend_to_run(int n) {
    const int first = index_of(n) - group;
    const auto place = [&](int i) { return shared_address(memory.warps[warp - group + i].ring[n % kRingPages]); };
    float scores[kGroups][2][4] = {};
    uint32_t weights[kGroups][4];
#pragma unroll
    for (int i = 0; i < kGroups; ++i) attender.score(scores[i], place(i));
    if (!is_plain(first) || !is_plain(first + kGroups - 1)) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) mask(scores[i], first + i);
    }
    attender.weigh(weights, scores, p.log2_scale);
#pragma unroll
    for (int i = 0; i < kGroups; ++i) attender.accumulate(weights[i], place(i));
  }

  static MORAY_INLINE void meet_sharers() { kGroups > 1 ? __syncthreads() : __syncwarp(); }

  MORAY_INLINE void attend() {
    for (int n = 0, page = pages[kRingPages]; index_of(n) - (kGroups > 1 ? warp : 0) < end_page; ++n) {
      wait_for_copies<kRingPages - 1>();
      __syncwarp();
      if (index_of(n) >= end_plain && Own::has_new_tokens) insert_new_tokens(n);
      meet_sharers();
      if (kGroups == 1 || (warps_first_query < queries && index_of(n) - group < end_page)) attend_to_run(n);
      meet_sharers();
      request(n + kRingPages, page);
      page = look_up(n + kRingPages + 1);
    }
    __syncwarp();  // the ring now becomes the results
  }

  MORAY_INLINE void publish() {
    auto& results = memory.warps[warp].results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int strip = attender.strip_of(half);
      const float total = reduce_lanes<4>(attender.total[half]);
      if (group * kStripsAtOnce + strip >= Own::strips) continue;
      if (lane % 4 == 0) results.totals[strip] = {attender.largest[half], total};
#pragma unroll
      for (int i = 0; i < Plan::W / 16; ++i) {
        const int tile = i / 2 * 4, odd = i % 2;
        const auto at = [&](int offset) { return attender.outputs[tile + offset][2 * half + odd]; };
        store_as(&results.outputs[strip][attender.element_of(tile, lane % 4 * 2 + odd)],
                 float4{at(0), at(1), at(2), at(3)});
      }
    }
  }

  MORAY_INLINE void run() {
    if (Own::cluster >= splits.clusters) return;
    start();
    attend();
    publish();
    __syncthreads();
    merger().run();
  }
};

template <typename Plan>
__global__ void __launch_bounds__(32 * Plan::kWarps, Plan::kResidentBlocks)
    attend_kernel(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) uint8_t bytes[];
  Block<Plan>{{p}, *reinterpret_cast<typename Plan::Memory*>(bytes)}.run();
}

// Only Hopper has the shared memory for more than four warps and one group.
template <typename Kv, int D>
void choose_and_run(const Arguments& arguments, dim3 grid, int warps, int groups) {
  const auto run = [&](auto plan) {
    using Chosen = decltype(plan);
    launch(attend_kernel<Chosen>, grid, 32 * warps, Chosen::Memory::bytes(arguments.width, arguments.rope.pairs),
           arguments, dim3(1, 1, 1 << arguments.cluster_shift));
  };
  if (warps == 4 && groups == 1) return run(Plan<Kv, D, 4, 1>{});
  if constexpr (kHopper) {
    if (warps == 8 && groups == 1) return run(Plan<Kv, D, 8, 1>{});
    if (warps == 4 && groups == 2) return run(Plan<Kv, D, 4, 2>{});
    if (warps == 4 && groups == 4) return run(Plan<Kv, D, 4, 4>{});
  }
  MORAY_REQUIRE(false) << "no kernel has " << warps << " warps in " << groups << " groups";
}

}  // namespace
}  // namespace moray::decode

namespace moray {

// For the first `rows` times `width` tokens. A sequence gets up to `wanted_clusters` clusters of `cluster_blocks`
// blocks of `warps` warps, or up to `most_clusters` if it is very long.
void decode_attention(Tensor q, MaybeTensor k, MaybeTensor v, MaybeTensor gate, Tensor out, Tensor keys, Tensor values,
                      int window, int drafts, Tensor page_table, Tensor slots, Tensor positions, int rows, int width,
                      MaybeTensor query_norm, MaybeTensor key_norm, double epsilon, MaybeTensor frequencies,
                      double magnitude, MaybeTensor sinks, double scale, bool skips_first, bool follows_itself,
                      int warps, int cluster_blocks, int wanted_clusters, int most_clusters, int groups,
                      int invariant_pages, MaybeTensor workspace, Tensor counters) {
  const KvCache cache = describe_cache(keys, values, window, drafts, page_table);
  const int tokens = q.size(0), heads = q.size(1) / cache.head_size;
  MORAY_REQUIRE(width >= 1 && width <= std::min(1 + drafts, kPageTokens))
      << "a decode row has 1 to " << std::min(1 + drafts, kPageTokens) << " tokens, not " << width;
  MORAY_REQUIRE(scale > 0) << "the scale must be positive";
  MORAY_REQUIRE(rows * width <= tokens && heads % cache.kv_heads == 0) << "q does not match the batch or the cache";
  MORAY_REQUIRE(k.has_value() == v.has_value()) << "k and v come together";
  MORAY_REQUIRE(__builtin_popcount(cluster_blocks) == 1 && cluster_blocks > 0 && cluster_blocks <= kLargestCluster)
      << "a cluster has a power of two of blocks, up to " << kLargestCluster;
  MORAY_REQUIRE(wanted_clusters >= 1 && most_clusters >= 1 && (most_clusters == 1 || workspace.has_value()))
      << "a sequence has at least one cluster, and more than one need a workspace";
  const int strips_a_head = strips_in_head(cache.head_size), strips = width * heads * strips_a_head;
  const int strip_size = cache.head_size / strips_a_head, kv_width = cache.kv_heads * cache.head_size;
  const dim3 grid(cache.kv_heads * ceil_div(strips / cache.kv_heads, groups * kStripsAtOnce), rows,
                  most_clusters * cluster_blocks);
  const int64_t partials = int64_t{rows} * strips * most_clusters;
  const int64_t counted = most_clusters > 1 ? int64_t{rows} * grid.x * cluster_blocks : 0;
  float* memory = flat<float>(workspace, "workspace", partials * (strip_size + 2), 16);
  const decode::Arguments arguments{matrix<const bf16>(q, "q", tokens, heads * cache.head_size),
                                    optional_matrix(k, "k", tokens, kv_width),
                                    optional_matrix(v, "v", tokens, kv_width),
                                    optional_matrix(gate, "gate", tokens, heads * cache.head_size),
                                    matrix<bf16>(out, "out", tokens, heads * cache.head_size),
                                    cache,
                                    flat<const int>(slots, "slots", rows),
                                    flat<const int>(positions, "positions", rows),
                                    describe_norm(query_norm, epsilon, cache.head_size),
                                    describe_norm(key_norm, epsilon, cache.head_size),
                                    describe_rope(frequencies, magnitude, cache.head_size),
                                    flat<const float>(sinks, "sinks", heads),
                                    float(scale) * kLog2e,
                                    skips_first,
                                    invariant_pages,
                                    follows_itself,
                                    width,
                                    heads / cache.kv_heads,
                                    cache.kv_heads,
                                    __builtin_ctz(cluster_blocks),
                                    wanted_clusters,
                                    most_clusters,
                                    memory,
                                    reinterpret_cast<float2*>(memory + partials * strip_size),
                                    reinterpret_cast<unsigned*>(flat<int>(counters, "counters", counted))};
  with_kv_type_and_head_size(keys, [&](auto type, auto size) {
    decode::choose_and_run<decltype(type), decltype(size)::value>(arguments, grid, warps, groups);
  });
}

}  // namespace moray

MORAY_EXPORT(decode_attention);
