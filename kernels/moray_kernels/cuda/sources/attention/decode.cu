// Attention for one new token a sequence, in one launch: the norms, RoPE, the cache write, attention itself and the
// gate. Lengths and pages are read here, so the host plans nothing.
//
// A sequence's pages are split among blocks, and a block's among its warps. Their results are merged in a fixed order:
//
//   warps ──▶ block ──▶ cluster ──▶ sequence
//     shared memory   each other's    global memory, by the last cluster to end. That is the slowest step,
//                     shared memory   so only long sequences get more than one cluster.
#include "../common/cluster.cuh"
#include "decode_warp.cuh"
#include "heads.cuh"

namespace moray {
namespace {

constexpr int kLongestSplit = 512;  // pages; beyond it, one long sequence would hold up a whole batch
constexpr int kClusterSplit = 24;   // pages; beyond it, more clusters save more than merging them costs

struct Arguments {
  Rows<const bf16> q, k, v;  // no k and v: the token is in the cache already, and q is rotated
  Rows<const bf16> gate;     // or none
  Rows<bf16> out;
  KvCache cache;
  const int *slots, *positions;
  HeadNorm query_norm, key_norm;
  Rope rope;
  const float* sinks;
  float log2_scale;
  int heads, cluster_shift, wanted_clusters, most_clusters;  // a cluster has 2^cluster_shift blocks
  float* partial_outputs;                                    // [row][strip][cluster][element]
  float2* partial_totals;                                    // [row][strip][cluster]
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

// Four elements of a strip's output, from some of the keys.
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

template <int W>
struct __align__(16) StripResults {
  float outputs[kStripsAtOnce][W + 4];
  float2 totals[kStripsAtOnce];

  MORAY_INLINE Partial read(int strip, int element) const {
    return {load_as<float4>(&outputs[strip][element]), totals[strip]};
  }
};

template <typename Kv, int D, int Warps>
struct Memory {
  using Warp = Attender<Kv, D>;
  // Rings of up to 64 KiB leave room for three blocks, but a warp needs one page.
  static constexpr int kRingPages = std::max(1, std::min(12, 64 * 1024 / Warp::kPageBytes) / Warps);

  union {
    uint8_t ring[kRingPages][Warp::kPageBytes];
    StripResults<Warp::W> results;
  } warps[Warps];
  union {
    bf16 queries[Warp::kHeadsAtOnce][D + 32];
    StripResults<Warp::W> inbox;  // from the cluster's blocks, for the strips that this one merges
  };
  Kv key_and_value[2][D];
  Angles<D> angles;
  float sinks[Warp::kHeadsAtOnce];
  Doorbell doorbell;
};

// The grid is (KV heads times runs of 16 strips, rows, splits).
template <typename Kv, int D, int Warps>
struct Block {
  using Warp = Attender<Kv, D>;
  static constexpr int kRingPages = Memory<Kv, D, Warps>::kRingPages;
  static constexpr int W = Warp::W, kStripsAHead = Warp::kStripsAHead, kHeadsAtOnce = Warp::kHeadsAtOnce;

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
  const int first_strip = first_head * kStripsAHead, strips = heads * kStripsAHead;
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
    memory.angles.compute(p.rope, position);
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
    const NormWeights query_weights(p.query_norm, runs), key_weights(p.key_norm, runs);
    begin_long_kernel();
    const Inputs inputs = load_inputs();
#pragma unroll
    for (int n = 0; n < kRingPages; ++n) {
      if (!is_settled(n)) request(n, pages[n]);
    }
    share_queries(inputs.query, query_weights);
    if (warp == 0 && has_new_token()) share_new_token(inputs.key_or_value, key_weights);
    __syncthreads();
    attender.load_queries(memory.queries[0], D + 32, heads);
    if (cluster_blocks == 1) return;
    __syncthreads();  // the queries have been read, and may become the inbox
    arrive_in_cluster();
  }

  // A team of lanes takes a head. The first two also take the key and the value.
  struct Inputs {
    Pairs<D> query, key_or_value;
  };
  const int team = threadIdx.x / Runs<D>::kTeamLanes;
  const Runs<D> runs{p.rope.pairs};

  MORAY_INLINE Inputs load_inputs() const {
    Inputs inputs{};
    if (team < heads) inputs.query = Pairs<D>::load(p.q[row] + (first_head + team) * D, runs);
    if (team < 2 && has_new_token()) {
      inputs.key_or_value = Pairs<D>::load((team ? p.v[row] : p.k[row]) + kv_head * D, runs);
    }
    return inputs;
  }

  MORAY_INLINE void share_queries(Pairs<D> query, const NormWeights& weights) {
    query.normalise(p.query_norm, weights);
    if (team >= heads) return;
    query.rotate(memory.angles.turns, runs);
    query.store(memory.queries[team], runs);
  }

  MORAY_INLINE void share_new_token(Pairs<D> key_or_value, const NormWeights& weights) {
    key_or_value.normalise(p.key_norm, weights, team == 0);
    if (team >= 2) return;
    if (team == 0) key_or_value.rotate(memory.angles.turns, runs);
    key_or_value.store(memory.key_and_value[team], runs);
    Kv* cache = static_cast<Kv*>(team ? p.cache.values : p.cache.keys);
    if (skipped == 0) key_or_value.store(cache + new_offset, runs);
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
    StripResults<W>& results = memory.warps[warp].results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int strip = attender.strip_of(half);
      const float total = reduce_lanes<4>(attender.total[half]);
      if (strip >= strips) continue;
      if (lane % 4 == 0) results.totals[strip] = {attender.largest[half], total};
#pragma unroll
      for (int i = 0; i < W / 16; ++i) {
        const int tile = i / 2 * 4, odd = i % 2;
        const auto at = [&](int offset) { return attender.outputs[tile + offset][2 * half + odd]; };
        store_as(&results.outputs[strip][attender.element_of(tile, lane % 4 * 2 + odd)],
                 float4{at(0), at(1), at(2), at(3)});
      }
    }
  }

  // Shares out strips `first`, `first + step`, ... among the threads, four elements at a time.
  template <typename Body>
  MORAY_INLINE void for_strips(int first, int step, Body body) const {
#pragma unroll 1
    for (int strip = first + threadIdx.x / (W / 4) * step; strip < strips; strip += 32 * Warps / (W / 4) * step) {
      body(strip, threadIdx.x % (W / 4) * 4);
    }
  }

  MORAY_INLINE Partial merge_warps(int strip, int element) const {
    return Partial::merge<Warps>(Warps, [&](int w) { return memory.warps[w].results.read(strip, element); });
  }

  // Strip s is merged by the block of rank s % cluster_blocks.
  MORAY_INLINE int inbox_bytes() const {
    const int own_strips = (strips - rank + cluster_blocks - 1) >> p.cluster_shift;
    return own_strips * cluster_blocks * (W * sizeof(float) + sizeof(float2));
  }

  MORAY_INLINE void exchange_within_cluster() {
    wait_for_cluster();
    for_strips(0, 1, [&](int strip, int element) {
      const Partial part = merge_warps(strip, element);
      const int owner = strip & (cluster_blocks - 1), place = strip - owner + rank;
      memory.doorbell.send(owner, &memory.inbox.outputs[place][element], part.sums);
      if (element == 0) memory.doorbell.send(owner, &memory.inbox.totals[place], part.totals);
    });
    memory.doorbell.wait();
  }

  MORAY_INLINE Partial merge_blocks(int strip, int element) const {
    const auto read = [&](int block) { return memory.inbox.read(strip - rank + block, element); };
    if (cluster_blocks == 16) return Partial::merge<16>(16, read);
    return Partial::merge<8>(cluster_blocks, read);
  }

  MORAY_INLINE int64_t partial_place(int strip, int of_cluster) const {
    return (int64_t{row} * p.heads * kStripsAHead + first_strip + strip) * p.most_clusters + of_cluster;
  }

  MORAY_INLINE void publish_cluster(int strip, int element, const Partial& part) const {
    store_as(p.partial_outputs + partial_place(strip, cluster) * W + element, part.sums);
    if (element == 0) p.partial_totals[partial_place(strip, cluster)] = part.totals;
  }

  MORAY_INLINE bool is_last_cluster() const {
    __syncthreads();
    unsigned* counter = p.counters + (row * gridDim.x + blockIdx.x) * cluster_blocks + rank;
    return __syncthreads_or(threadIdx.x == 0 && count_arrival(counter, splits.clusters));
  }

  MORAY_INLINE Partial merge_clusters(int strip, int element) const {
    return Partial::merge<8>(splits.clusters, [&](int c) {
      const int64_t place = partial_place(strip, c);
      return Partial{__ldcg(reinterpret_cast<const float4*>(p.partial_outputs + place * W + element)),
                     __ldcg(p.partial_totals + place)};
    });
  }

  // A sink only enlarges the denominator.
  MORAY_INLINE void finish(int strip, int element, const Partial& whole) const {
    const int column = (first_strip + strip) * W + element;
    const float sink = memory.sinks[strip / kStripsAHead];
    const float inverse = __fdividef(1, whole.totals.y + exp2_fast(sink - whole.totals.x));
    float4 out{whole.sums.x * inverse, whole.sums.y * inverse, whole.sums.z * inverse, whole.sums.w * inverse};
    if (p.gate.data) {
      const uint2 gates = load_as<uint2>(p.gate[row] + column);
      const float2 low = unpack(gates.x), high = unpack(gates.y);
      out = {out.x * sigmoid(low.x), out.y * sigmoid(low.y), out.z * sigmoid(high.x), out.w * sigmoid(high.y)};
    }
    store_as(p.out[row] + column, uint2{pack(out.x, out.y), pack(out.z, out.w)});
  }

  MORAY_INLINE void run() {
    if (cluster >= splits.clusters) return;
    start();
    attend();
    publish_warp();
    __syncthreads();
    if (cluster_blocks > 1) exchange_within_cluster();
    for_strips(rank, cluster_blocks, [&](int strip, int element) {
      const Partial part = cluster_blocks > 1 ? merge_blocks(strip, element) : merge_warps(strip, element);
      splits.clusters > 1 ? publish_cluster(strip, element, part) : finish(strip, element, part);
    });
    if (splits.clusters == 1 || !is_last_cluster()) return;
    for_strips(rank, cluster_blocks,
               [&](int strip, int element) { finish(strip, element, merge_clusters(strip, element)); });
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
void decode_attention(Tensor q, MaybeTensor k, MaybeTensor v, MaybeTensor gate, Tensor out, Tensor keys, Tensor values,
                      int window, Tensor page_table, Tensor slots, Tensor positions, int rows, MaybeTensor query_norm,
                      MaybeTensor key_norm, double epsilon, MaybeTensor frequencies, double magnitude,
                      MaybeTensor sinks, double scale, int warps, int cluster_blocks, int wanted_clusters,
                      int most_clusters, MaybeTensor workspace, Tensor counters) {
  const KvCache cache = describe_cache(keys, values, window, page_table);
  const int tokens = q.size(0), heads = q.size(1) / cache.head_size;
  MORAY_REQUIRE(rows <= tokens && heads % cache.kv_heads == 0) << "q does not match the batch or the cache";
  MORAY_REQUIRE(k.has_value() == v.has_value()) << "k and v come together";
  MORAY_REQUIRE(__builtin_popcount(cluster_blocks) == 1 && cluster_blocks > 0 && cluster_blocks <= kLargestCluster)
      << "a cluster has a power of two of blocks, up to " << kLargestCluster;
  MORAY_REQUIRE(wanted_clusters >= 1 && most_clusters >= 1 && (most_clusters == 1 || workspace.has_value()))
      << "a sequence has at least one cluster, and more than one need a workspace";
  const int strips_a_head = strips_in_head(cache.head_size), strips = heads * strips_a_head;
  const int strip_size = cache.head_size / strips_a_head, kv_width = cache.kv_heads * cache.head_size;
  const dim3 grid(cache.kv_heads * ceil_div(strips / cache.kv_heads, kStripsAtOnce), rows,
                  most_clusters * cluster_blocks);
  const int64_t partials = int64_t{rows} * strips * most_clusters;
  const int64_t counted = most_clusters > 1 ? int64_t{rows} * grid.x * cluster_blocks : 0;
  float* memory = flat<float>(workspace, "workspace", partials * (strip_size + 2), 16);
  const Arguments arguments{matrix<const bf16>(q, "q", tokens, heads * cache.head_size),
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
                            heads,
                            __builtin_ctz(cluster_blocks),
                            wanted_clusters,
                            most_clusters,
                            memory,
                            reinterpret_cast<float2*>(memory + partials * strip_size),
                            reinterpret_cast<unsigned*>(flat<int>(counters, "counters", counted))};
  with_kv_type_and_head_size(keys, [&](auto type, auto size) {
    using Kv = decltype(type);
    constexpr int D = decltype(size)::value;
    with_constant<4, kHopper ? 8 : 4>(warps, "warps", [&](auto count) {
      constexpr int kWarps = decltype(count)::value;
      launch(attend_kernel<Kv, D, kWarps>, grid, 32 * kWarps, sizeof(Memory<Kv, D, kWarps>), arguments,
             dim3(1, 1, cluster_blocks));
    });
  });
}

}  // namespace moray

MORAY_EXPORT(decode_attention);
