// Attention for one new token a sequence, in one launch: RoPE, the cache write, and attention itself. Lengths and
// pages are read here, so the host plans nothing.
//
// A sequence's pages are split among blocks, and a block's among its warps. Their results are merged in a fixed order:
//
//   warps ──▶ block ──▶ cluster ──▶ sequence
//     shared memory   each other's    global memory, by the last cluster to end. That is the slowest step,
//                     shared memory   so only long sequences get more than one cluster.
#include "../common/cluster.cuh"
#include "decode_warp.cuh"
#include "rope.cuh"

namespace moray {
namespace {

constexpr int kLongestSplit = 512;  // pages; beyond it, one long sequence would hold up a whole batch
constexpr int kClusterSplit = 24;   // pages; beyond it, more clusters save more than merging them costs

struct Arguments {
  Rows<const bf16> q, k, v;  // no k and v: the token is in the cache already, and q is rotated
  Rows<bf16> out;
  KvCache cache;
  const int *slots, *positions;
  Rope rope;
  const float* sinks;
  float log2_scale;
  int heads, cluster_shift, wanted_clusters, most_clusters;  // a cluster has 2^cluster_shift blocks
  float* partial_outputs;                                    // [row][head][cluster][element]
  float2* partial_totals;                                    // [row][head][cluster]
  unsigned* counters;  // [row][blockIdx.x][rank]: the clusters that have ended; zero between launches
};

struct Splits {
  int tokens, pages, pages_each, clusters;

  MORAY_INLINE Splits(const Arguments& p, int position, int warps) {
    tokens = min(position + 1, p.cache.window ? p.cache.window : INT_MAX);
    pages = ceil_div(tokens, kPageTokens);
    const int alone = ceil_div(pages, 1 << p.cluster_shift);  // each block's pages, with one cluster
    const int wanted = alone > kClusterSplit ? min(p.wanted_clusters, ceil_div(alone, 8)) : 1;
    const int allowed = min(max(wanted, ceil_div(alone, kLongestSplit)), p.most_clusters);
    pages_each = max(ceil_div(alone, allowed), warps);
    clusters = ceil_div(pages, pages_each << p.cluster_shift);
  }
};

// Four elements of a head's output, from some of the keys.
struct Partial {
  float4 sums = {};
  float2 totals = {-1e30f, 0};  // the score that weights are relative to, and their sum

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

  MORAY_INLINE void add(const Partial& part) {
    const float share = exp2_fast(part.totals.x - totals.x);
    totals.y += share * part.totals.y;
    sums.x += share * part.sums.x, sums.y += share * part.sums.y;
    sums.z += share * part.sums.z, sums.w += share * part.sums.w;
  }
};

template <int D>
struct __align__(16) HeadResults {
  float outputs[kHeadsAtOnce][D + 4];
  float2 totals[kHeadsAtOnce];

  MORAY_INLINE Partial read(int head, int element) const {
    return {load_as<float4>(&outputs[head][element]), totals[head]};
  }
};

template <typename Kv, int D, int Warps>
struct Memory {
  static constexpr int kRingPages = (D * sizeof(Kv) == 256 ? 8 : 12) / Warps;

  union {
    uint8_t ring[kRingPages][Attender<Kv, D>::kPageBytes];
    HeadResults<D> results;
  } warps[Warps];
  union {
    bf16 queries[kHeadsAtOnce][D + 32];
    HeadResults<D> inbox;  // from the cluster's blocks, for the heads that this one merges
  };
  Kv key_and_value[2][D];
  Angles angles;
  float sinks[kHeadsAtOnce];
  Doorbell doorbell;
};

// The grid is (KV heads times runs of 16 query heads, rows, splits).
template <typename Kv, int D, int Warps>
struct Block {
  using Warp = Attender<Kv, D>;
  static constexpr int kRingPages = Memory<Kv, D, Warps>::kRingPages;

  const Arguments& p;
  Memory<Kv, D, Warps>& memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = blockIdx.y, slot = p.slots[row], position = p.positions[row];
  const Splits splits{p, position, Warps};
  const int first_page = blockIdx.z * splits.pages_each, end_page = min(splits.pages, first_page + splits.pages_each);
  const int new_place = p.cache.window ? position % p.cache.window : position;
  const int new_page = p.k.data ? new_place / kPageTokens : -1;

  const int kv_head = blockIdx.x % p.cache.kv_heads, group = p.heads / p.cache.kv_heads;
  const int skipped = blockIdx.x / p.cache.kv_heads * kHeadsAtOnce;
  const int first_head = kv_head * group + skipped, heads = min(kHeadsAtOnce, group - skipped);
  const int cluster_blocks = kHopper ? 1 << p.cluster_shift : 1;
  const int cluster = blockIdx.z >> p.cluster_shift, rank = blockIdx.z & (cluster_blocks - 1);

  Warp attender{lane / 4, lane % 4};
  int pages[kRingPages + 1];  // the warp's first ones
  int64_t new_offset;         // of the new token in the cache, if this block has its page

  MORAY_INLINE int index_of(int n) const { return first_page + warp + n * Warps; }  // of the warp's n-th page
  MORAY_INLINE int look_up(int n) const { return index_of(n) < end_page ? p.cache.page(slot, index_of(n)) : 0; }
  MORAY_INLINE uint8_t* ring_place(int n) const { return memory.warps[warp].ring[n % kRingPages]; }
  MORAY_INLINE bool has_new_token() const { return new_page >= first_page && new_page < end_page; }
  MORAY_INLINE const Kv* in_cache(const void* cache, int page) const {
    return static_cast<const Kv*>(cache) + p.cache.offset(page, kv_head, 0);
  }

  MORAY_INLINE void request(int n, int page) const {
    if (index_of(n) < end_page) {
      attender.request(shared_address(ring_place(n)), in_cache(p.cache.keys, page), in_cache(p.cache.values, page),
                       splits.tokens - index_of(n) * kPageTokens);
    }
    commit_copies();
  }

  // Whether the warp's n-th page may be read while earlier kernels still run. Every attention kernel waits for its
  // inputs before it admits the next, so at most one is unfinished, and only the last step's token can be missing.
  MORAY_INLINE bool is_settled(int n) const { return !p.cache.window && index_of(n) < (position - 1) / kPageTokens; }

  // Everything that needs no activations is done before the wait for them.
  MORAY_INLINE void start() {
#pragma unroll
    for (int n = 0; n <= kRingPages; ++n) pages[n] = look_up(n);
    new_offset = has_new_token() ? p.cache.offset_of_position(slot, kv_head, position) : 0;
    const float sink = p.sinks && threadIdx.x < heads ? p.sinks[first_head + threadIdx.x] * kLog2e : -INFINITY;
    memory.angles.compute(p.rope, position, D);
    if (threadIdx.x < heads) memory.sinks[threadIdx.x] = sink;
    if (cluster_blocks > 1 && threadIdx.x == 0) memory.doorbell.expect(inbox_bytes());
    __syncthreads();  // for the angles: after the requests, it would hold the queries back behind every warp's pages
#pragma unroll
    for (int n = 0; n < kRingPages; ++n) {
      if (is_settled(n)) {
        request(n, pages[n]);
      } else if (lane < 2 && index_of(n) < end_page) {
        prefetch_to_l2(in_cache(lane ? p.cache.values : p.cache.keys, pages[n]), Warp::kPageBytes / 2);
      }
    }
    begin_long_kernel();
    const Inputs inputs = load_inputs();
#pragma unroll
    for (int n = 0; n < kRingPages; ++n) {
      if (!is_settled(n)) request(n, pages[n]);
    }
    share_inputs(inputs);
    __syncthreads();
    attender.load_queries(memory.queries[0], D + 32, heads);
    if (cluster_blocks == 1) return;
    __syncthreads();  // the queries have been read, and may become the inbox
    arrive_in_cluster();
  }

  // D / 16 threads take a head. The first two such teams also take the key and the value.
  struct Inputs {
    Pairs query, key_or_value;
  };
  const int team = threadIdx.x / (D / 16), team_element = threadIdx.x % (D / 16) * 8;

  MORAY_INLINE Inputs load_inputs() const {
    Inputs inputs{};
    if (team < heads) inputs.query = Pairs::load(p.q[row] + (first_head + team) * D + team_element, D);
    if (team < 2 && has_new_token()) {
      inputs.key_or_value = Pairs::load((team ? p.v[row] : p.k[row]) + kv_head * D + team_element, D);
    }
    return inputs;
  }

  MORAY_INLINE void share_inputs(Inputs inputs) {
    if (team < heads) {
      if (p.rope.frequencies) inputs.query.rotate(memory.angles, team_element);
      inputs.query.store(memory.queries[team] + team_element, D);
    }
    if (team < 2 && has_new_token()) {
      if (p.rope.frequencies && team == 0) inputs.key_or_value.rotate(memory.angles, team_element);
      inputs.key_or_value.store(memory.key_and_value[team] + team_element, D);
      Kv* cache = static_cast<Kv*>(team ? p.cache.values : p.cache.keys);
      if (skipped == 0) inputs.key_or_value.store(cache + new_offset + team_element, D);
    }
  }

  MORAY_INLINE void attend() {
    for (int n = 0, page = pages[kRingPages]; index_of(n) < end_page; ++n) {
      wait_for_copies<kRingPages - 1>();
      __syncwarp();
      if (index_of(n) == new_page) attender.insert(ring_place(n), new_place % kPageTokens, memory.key_and_value);
      float scores[2][4] = {};
      uint32_t weights[4];
      attender.score(scores, shared_address(ring_place(n)));
      attender.weigh(weights, scores, p.log2_scale, splits.tokens - index_of(n) * kPageTokens);
      attender.accumulate(weights, shared_address(ring_place(n)));
      __syncwarp();
      request(n + kRingPages, page);
      page = look_up(n + kRingPages + 1);
    }
    __syncwarp();  // the ring now becomes the results
  }

  MORAY_INLINE void publish_warp() {
    HeadResults<D>& results = memory.warps[warp].results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = lane / 4 + 8 * half;
      const float total = reduce_lanes<4>(attender.total[half]);
      if (head >= heads) continue;
      if (lane % 4 == 0) results.totals[head] = {attender.largest[half], total};
#pragma unroll
      for (int i = 0; i < D / 16; ++i) {
        const int tile = i / 2 * 4, odd = i % 2;
        const auto at = [&](int offset) { return attender.outputs[tile + offset][2 * half + odd]; };
        store_as(&results.outputs[head][attender.element_of(tile, lane % 4 * 2 + odd)],
                 float4{at(0), at(1), at(2), at(3)});
      }
    }
  }

  // Shares out heads `first`, `first + step`, ... among the threads, four elements at a time.
  template <typename Body>
  MORAY_INLINE void for_heads(int first, int step, Body body) const {
#pragma unroll 1
    for (int head = first + threadIdx.x / (D / 4) * step; head < heads; head += 32 * Warps / (D / 4) * step) {
      body(head, threadIdx.x % (D / 4) * 4);
    }
  }

  MORAY_INLINE Partial merge_warps(int head, int element) const {
    return Partial::merge<Warps>(Warps, [&](int w) { return memory.warps[w].results.read(head, element); });
  }

  // Head h is merged by the block of rank h % cluster_blocks.
  MORAY_INLINE int inbox_bytes() const {
    const int own_heads = (heads - rank + cluster_blocks - 1) >> p.cluster_shift;
    return own_heads * cluster_blocks * (D * sizeof(float) + sizeof(float2));
  }

  MORAY_INLINE void exchange_within_cluster() {
    wait_for_cluster();
    for_heads(0, 1, [&](int head, int element) {
      const Partial part = merge_warps(head, element);
      const int owner = head & (cluster_blocks - 1), place = head - owner + rank;
      memory.doorbell.send(owner, &memory.inbox.outputs[place][element], part.sums);
      if (element == 0) memory.doorbell.send(owner, &memory.inbox.totals[place], part.totals);
    });
    memory.doorbell.wait();
  }

  MORAY_INLINE Partial merge_blocks(int head, int element) const {
    const auto read = [&](int block) { return memory.inbox.read(head - rank + block, element); };
    if (cluster_blocks == 16) return Partial::merge<16>(16, read);
    return Partial::merge<8>(cluster_blocks, read);
  }

  MORAY_INLINE int64_t partial_place(int head, int of_cluster) const {
    return (int64_t{row} * p.heads + first_head + head) * p.most_clusters + of_cluster;
  }

  MORAY_INLINE void publish_cluster(int head, int element, const Partial& part) const {
    store_as(p.partial_outputs + partial_place(head, cluster) * D + element, part.sums);
    if (element == 0) p.partial_totals[partial_place(head, cluster)] = part.totals;
  }

  MORAY_INLINE bool is_last_cluster() const {
    __syncthreads();
    unsigned* counter = p.counters + (row * gridDim.x + blockIdx.x) * cluster_blocks + rank;
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, splits.clusters));
  }

  MORAY_INLINE Partial merge_clusters(int head, int element) const {
    return Partial::merge<8>(splits.clusters, [&](int c) {
      const int64_t place = partial_place(head, c);
      return Partial{__ldcg(reinterpret_cast<const float4*>(p.partial_outputs + place * D + element)),
                     __ldcg(p.partial_totals + place)};
    });
  }

  // A sink only enlarges the denominator.
  MORAY_INLINE void finish(int head, int element, const Partial& whole) const {
    const float inverse = __fdividef(1, whole.totals.y + exp2_fast(memory.sinks[head] - whole.totals.x));
    const float4 sums = whole.sums;
    store_as(p.out[row] + (first_head + head) * D + element,
             uint2{pack(sums.x * inverse, sums.y * inverse), pack(sums.z * inverse, sums.w * inverse)});
  }

  MORAY_INLINE void run() {
    if (cluster >= splits.clusters) return;
    start();
    attend();
    publish_warp();
    __syncthreads();
    if (cluster_blocks > 1) exchange_within_cluster();
    for_heads(rank, cluster_blocks, [&](int head, int element) {
      const Partial part = cluster_blocks > 1 ? merge_blocks(head, element) : merge_warps(head, element);
      splits.clusters > 1 ? publish_cluster(head, element, part) : finish(head, element, part);
    });
    if (splits.clusters == 1 || !is_last_cluster()) return;
    for_heads(rank, cluster_blocks,
              [&](int head, int element) { finish(head, element, merge_clusters(head, element)); });
  }
};

template <typename Kv, int D, int Warps>
__global__ void __launch_bounds__(32 * Warps, Warps == 8 ? 1
                                              : D == 64  ? 4
                                                         : 3) attend_kernel(const __grid_constant__ Arguments p) {
  extern __shared__ __align__(128) uint8_t bytes[];
  Block<Kv, D, Warps>{p, *reinterpret_cast<Memory<Kv, D, Warps>*>(bytes)}.run();
}

}  // namespace

// For the first `rows` tokens. A sequence gets up to `wanted_clusters` clusters of `cluster_blocks` blocks of `warps`
// warps, or up to `most_clusters` if it is very long.
void decode_attention(Tensor q, MaybeTensor k, MaybeTensor v, Tensor out, Tensor keys, Tensor values, int window,
                      Tensor page_table, Tensor slots, Tensor positions, int rows, MaybeTensor frequencies,
                      double magnitude, MaybeTensor sinks, double scale, int warps, int cluster_blocks,
                      int wanted_clusters, int most_clusters, MaybeTensor workspace, Tensor counters) {
  const KvCache cache = describe_cache(keys, values, window, page_table);
  const int tokens = q.size(0), heads = q.size(1) / cache.head_size;
  MORAY_REQUIRE(rows <= tokens && heads % cache.kv_heads == 0) << "q does not match the batch or the cache";
  MORAY_REQUIRE(k.has_value() == v.has_value()) << "k and v come together";
  MORAY_REQUIRE(__builtin_popcount(cluster_blocks) == 1 && cluster_blocks > 0 && cluster_blocks <= kLargestCluster)
      << "a cluster has a power of two of blocks, up to " << kLargestCluster;
  MORAY_REQUIRE(wanted_clusters >= 1 && most_clusters >= 1 && (most_clusters == 1 || workspace.has_value()))
      << "a sequence has at least one cluster, and more than one need a workspace";
  const dim3 grid(cache.kv_heads * ceil_div(heads / cache.kv_heads, kHeadsAtOnce), rows,
                  most_clusters * cluster_blocks);
  const int64_t partials = int64_t{rows} * heads * most_clusters;
  const int64_t counted = most_clusters > 1 ? int64_t{rows} * grid.x * cluster_blocks : 0;
  float* memory = flat<float>(workspace, "workspace", partials * (cache.head_size + 2), 16);
  const auto new_tokens = [&](const MaybeTensor& tensor, const char* name) {
    return tensor.has_value() ? matrix<const bf16>(tensor.value(), name, tokens, cache.kv_heads * cache.head_size)
                              : Rows<const bf16>{};
  };
  const Arguments arguments{matrix<const bf16>(q, "q", tokens, heads * cache.head_size),
                            new_tokens(k, "k"),
                            new_tokens(v, "v"),
                            matrix<bf16>(out, "out", tokens, heads * cache.head_size),
                            cache,
                            flat<const int>(slots, "slots", rows),
                            flat<const int>(positions, "positions", rows),
                            {flat<const float>(frequencies, "frequencies", cache.head_size / 2), float(magnitude)},
                            flat<const float>(sinks, "sinks", heads),
                            float(scale) * kLog2e,
                            heads,
                            __builtin_ctz(cluster_blocks),
                            wanted_clusters,
                            most_clusters,
                            memory,
                            reinterpret_cast<float2*>(memory + partials * cache.head_size),
                            reinterpret_cast<unsigned*>(flat<int>(counters, "counters", counted))};
  with_constant<64, 128>(cache.head_size, "head size", [&](auto size) {
    with_kv_type(keys, [&](auto type) {
      using Kv = decltype(type);
      constexpr int D = decltype(size)::value;
      with_constant<4, kHopper ? 8 : 4>(warps, "warps", [&](auto count) {
        constexpr int kWarps = decltype(count)::value;
        launch(attend_kernel<Kv, D, kWarps>, grid, 32 * kWarps, sizeof(Memory<Kv, D, kWarps>), arguments,
               dim3(1, 1, cluster_blocks));
      });
    });
  });
}

}  // namespace moray

MORAY_EXPORT(decode_attention);
