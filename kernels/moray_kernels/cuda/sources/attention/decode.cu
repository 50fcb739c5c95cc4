// Attention for one new token a sequence. Lengths and pages are read here, so the host plans nothing.
//
// The query heads of one KV head are the 16 rows of a tensor-core product, and a warp takes a page at a
// time. Any order of a head's elements gives the same sums, so each lane takes those that it can read 16
// bytes at a time from its warp's ring in shared memory. A long sequence is split among
// blocks, whose results a second kernel merges.
#include "cache.cuh"

namespace moray {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadsAtOnce = 16;
constexpr float kSlack = 6;         // a score may exceed the reference by this power of two before rescaling
constexpr int kLongestSplit = 512;  // pages; beyond it, one long sequence would hold up a whole batch

struct Arguments {
  Rows<const bf16> q;
  Rows<bf16> out;
  KvCache cache;
  const int *slots, *positions;
  const float* sinks;
  float log2_scale;
  int heads, wanted_splits, most_splits;
  float* partial_outputs;  // [row][head][split][element]
  float2* partial_totals;  // [row][head][split]: the largest score, and the sum of weights relative to it
};

struct Splits {
  int tokens, pages, pages_each, count;

  MORAY_INLINE Splits(const Arguments& p, int row) {
    tokens = min(p.positions[row] + 1, p.cache.window ? p.cache.window : INT_MAX);
    pages = ceil_div(tokens, kPageTokens);
    const int wanted = max(min(p.wanted_splits, ceil_div(pages, kWarps)), ceil_div(pages, kLongestSplit));
    pages_each = ceil_div(pages, min(wanted, p.most_splits));
    count = ceil_div(pages, pages_each);
  }
};

MORAY_INLINE float sink_weight(const Arguments& p, int head, float largest) {
  return p.sinks ? exp2f(p.sinks[head] * kLog2e - largest) : 0;
}

// One warp's running softmax over its pages. Lane 4g+t holds the totals of heads g and g+8.
template <typename Kv, int D>
struct Attender {
  static constexpr bool kFp8 = sizeof(Kv) == 1;
  using Operand = std::conditional_t<kFp8, __half, bf16>;  // E4M3 widens to float16 in one instruction
  static constexpr int kPieceElements = 16 / sizeof(Kv);
  static constexpr int kKeyPieces = D / 4 / kPieceElements;
  static constexpr int kValueWords = D / 8 * sizeof(Kv) / 4;
  static constexpr int kValueRun = D / 8 < kPieceElements ? D / 8 : kPieceElements;

  static constexpr int kValuePieceWords = kValueWords < 4 ? kValueWords : 4,
                       kValuePieces = kValueWords / kValuePieceWords;
  static constexpr int kRingPages = D * sizeof(Kv) == 256 ? 2 : 3;
  static constexpr int kRowBytes = D * sizeof(Kv), kPageBytes = 2 * kPageTokens * kRowBytes;

  int g, t;
  uint32_t queries[D / 16][4];
  float outputs[D / 8][4] = {};
  float largest[2] = {-INFINITY, -INFINITY}, total[2] = {};

  // The element of a head that column `column` of outputs[tile] stands for.
  static MORAY_INLINE int element_of(int tile, int column) {
    return (tile / kValueRun * 8 + column) * kValueRun + tile % kValueRun;
  }

  MORAY_INLINE void load_queries(const bf16* first_head, int heads) {
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      const int half = i % 2, k = i / 2 * 2, head = g + 8 * half;
      const int element = (4 * k / kPieceElements * 4 + t) * kPieceElements + 4 * k % kPieceElements;
      uint4 octet = head < heads ? load_as<uint4>(first_head + head * D + element) : uint4{};
      if constexpr (kFp8) octet = Octet::from(octet).packed<__half>();
      queries[k][half] = octet.x, queries[k][2 + half] = octet.y;
      queries[k + 1][half] = octet.z, queries[k + 1][2 + half] = octet.w;
    }
  }

  // A page in the ring is keys, then values, each swizzled for the way in which it is read.
  static MORAY_INLINE int key_offset(int token, int piece) {
    return token * kRowBytes + (kRowBytes < 128 ? piece : piece ^ token % 2 * 4) * 16;
  }
  static MORAY_INLINE int value_offset(int token, int piece) {
    return kPageBytes / 2 + token * kRowBytes + (kRowBytes < 128 ? piece : piece ^ (token & 6)) * 16;
  }

  // Values past the end become zeros: they may be NaN, which a weight of zero would not remove.
  MORAY_INLINE void request(uint32_t place, const Kv* keys, const Kv* values, int tokens) const {
    const int lane = 4 * g + t, piece = lane % (kRowBytes / 16);
#pragma unroll
    for (int first = 0; first < kPageTokens; first += 512 / kRowBytes) {
      const int token = first + lane / (kRowBytes / 16), element = first * D + lane * kPieceElements;
      copy_async(place + key_offset(token, piece), keys + element);
      copy_async(place + value_offset(token, piece), values + element, token < tokens);
    }
  }

  MORAY_INLINE void score(float (&scores)[2][4], uint32_t place) const {
#pragma unroll
    for (int i = 0; i < 2 * kKeyPieces; ++i) {
      const int half = i % 2, piece = i / 2;
      uint32_t words[4];
      load_shared(words, place + key_offset(g + 8 * half, 4 * piece + t));
#pragma unroll
      for (int k = 0; k < kPieceElements / 4; ++k) {
        const uint32_t (&query)[4] = queries[piece * kPieceElements / 4 + k];
        if constexpr (kFp8) {
          mma<Operand>(scores[half], query, widen_fp8(words[k], false), widen_fp8(words[k], true));
        } else {
          mma<Operand>(scores[half], query, words[2 * k], words[2 * k + 1]);
        }
      }
    }
  }

  MORAY_INLINE void weigh(uint32_t (&weights)[4], float (&scores)[2][4], float log2_scale, int tokens) {
    float peak[2] = {largest[0], largest[1]};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& score = scores[i / 4][i % 4];
      score = i / 4 * 8 + 2 * t + i % 2 < tokens ? score * log2_scale : -INFINITY;
      peak[i / 2 % 2] = fmaxf(peak[i / 2 % 2], score);
    }
    // Rescaling the outputs is the costliest step, and with some slack it is rare.
    if (__any_sync(kAllLanes, peak[0] > largest[0] + kSlack || peak[1] > largest[1] + kSlack)) {
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        peak[head] = reduce_lanes<4>(peak[head], Max{});
        const float shrink = exp2_fast(largest[head] - peak[head]);
        largest[head] = peak[head];
        total[head] *= shrink;
#pragma unroll
        for (int i = 0; i < D / 4; ++i) outputs[i / 2][2 * head + i % 2] *= shrink;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = i % 2;
      const float even = exp2_fast(scores[i / 2][2 * head] - largest[head]),
                  odd = exp2_fast(scores[i / 2][2 * head + 1] - largest[head]);
      total[head] += even + odd;
      weights[i] = pack<Operand>(even, odd);
    }
  }

  // The B operand pairs two tokens in a register, so neighbouring tokens' elements are interleaved first.
  MORAY_INLINE void accumulate(const uint32_t (&weights)[4], uint32_t place) {
    uint32_t values[4][kValuePieces][kValuePieceWords];  // of tokens 2t, 2t+1, 2t+8 and 2t+9
#pragma unroll
    for (int i = 0; i < 4 * kValuePieces; ++i) {
      const int token = 2 * t + i % 2 + i / 2 % 2 * 8, byte = (i / 4 * 8 + g) * 4 * kValuePieceWords;
      load_shared(values[i % 4][i / 4], place + value_offset(token, byte / 16) + byte % 16);
    }
#pragma unroll
    for (int tile = 0; tile < D / 8; ++tile) {
      uint32_t b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int w = tile * sizeof(Kv) / 4;
        const uint32_t even = values[2 * i][w / 4][w % 4], odd = values[2 * i + 1][w / 4][w % 4];
        if constexpr (kFp8) {
          b[i] = widen_fp8(__byte_perm(even, odd, tile / 2 % 2 ? 0x7362 : 0x5140), tile % 2);
        } else {
          b[i] = __byte_perm(even, odd, tile % 2 ? 0x7632 : 0x5410);
        }
      }
      mma<Operand>(outputs[tile], weights, b[0], b[1]);
    }
  }
};

template <typename Kv, int D>
union WarpMemory {
  uint8_t ring[Attender<Kv, D>::kRingPages][Attender<Kv, D>::kPageBytes];
  float outputs[kHeadsAtOnce][D + 4];
};

// The grid is (KV heads times runs of 16 query heads, rows, splits).
template <typename Kv, int D>
__global__ void __launch_bounds__(32 * kWarps, D == 64 ? 4 : 3) attend_kernel(Arguments p) {
  using Warp = Attender<Kv, D>;
  constexpr int kRingPages = Warp::kRingPages;
  extern __shared__ __align__(16) uint8_t bytes[];
  WarpMemory<Kv, D>* memory = reinterpret_cast<WarpMemory<Kv, D>*>(bytes);
  __shared__ float2 warp_totals[kWarps][kHeadsAtOnce];
  const int row = blockIdx.y, split = blockIdx.z, warp = threadIdx.x / 32, lane = threadIdx.x % 32, slot = p.slots[row];
  const Splits splits(p, row);
  if (split >= splits.count) return;
  const int kv_head = blockIdx.x % p.cache.kv_heads, group = p.heads / p.cache.kv_heads;
  const int skipped = blockIdx.x / p.cache.kv_heads * kHeadsAtOnce, first_head = kv_head * group + skipped;
  const int heads = min(kHeadsAtOnce, group - skipped), end = min(splits.pages, (split + 1) * splits.pages_each);

  const auto page_at = [&](int index) { return index < end ? p.cache.page(slot, index) : 0; };
  Warp attender{lane / 4, lane % 4};
  const auto place_of = [&](int n) { return shared_address(memory[warp].ring[n % kRingPages]); };
  const auto request = [&](int n, int index, int page) {
    const int64_t offset = p.cache.offset(page, kv_head, 0);
    if (index < end) {
      attender.request(place_of(n), static_cast<const Kv*>(p.cache.keys) + offset,
                       static_cast<const Kv*>(p.cache.values) + offset, splits.tokens - index * kPageTokens);
    }
    commit_copies();
  };

  int index = split * splits.pages_each + warp, pages[kRingPages + 1];
#pragma unroll
  for (int n = 0; n <= kRingPages; ++n) pages[n] = page_at(index + n * kWarps);
  begin_long_kernel();
#pragma unroll
  for (int n = 0; n < kRingPages; ++n) request(n, index + n * kWarps, pages[n]);
  attender.load_queries(p.q[row] + first_head * D, heads);

  for (int n = 0, page = pages[kRingPages]; index < end; ++n, index += kWarps) {
    wait_for_copies<kRingPages - 1>();
    __syncwarp();
    float scores[2][4] = {};
    uint32_t weights[4];
    attender.score(scores, place_of(n));
    attender.weigh(weights, scores, p.log2_scale, splits.tokens - index * kPageTokens);
    attender.accumulate(weights, place_of(n));
    __syncwarp();
    request(n, index + kRingPages * kWarps, page);
    page = page_at(index + (kRingPages + 1) * kWarps);
  }
  __syncwarp();  // the ring now becomes the outputs

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = lane / 4 + 8 * half;
    const float total = reduce_lanes<4>(attender.total[half]);
    if (head >= heads) continue;
    if (lane % 4 == 0) warp_totals[warp][head] = {attender.largest[half], total};
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      const int tile = i / 2 * 4, odd = i % 2;
      const auto at = [&](int offset) { return attender.outputs[tile + offset][2 * half + odd]; };
      store_as(&memory[warp].outputs[head][attender.element_of(tile, lane % 4 * 2 + odd)],
               float4{at(0), at(1), at(2), at(3)});
    }
  }
  __syncthreads();

  for (int item = threadIdx.x; item < heads * D / 8; item += blockDim.x) {
    const int head = item / (D / 8), element = item % (D / 8) * 8;
    float largest = -INFINITY, total = 0;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) largest = fmaxf(largest, warp_totals[w][head].x);
    Octet output{};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float share = exp2_fast(warp_totals[w][head].x - largest);
      const Octet part = Octet::load(&memory[w].outputs[head][element]);
      total += share * warp_totals[w][head].y;
#pragma unroll
      for (int i = 0; i < 8; ++i) output[i] += share * part[i];
    }
    if (splits.count == 1) {
      const float inverse = 1 / (total + sink_weight(p, first_head + head, largest));
#pragma unroll
      for (int i = 0; i < 8; ++i) output[i] *= inverse;
      output.store(p.out[row] + (first_head + head) * D + element);
    } else {
      const int64_t place = (int64_t{row} * p.heads + first_head + head) * p.most_splits + split;
      output.store(p.partial_outputs + place * D + element);
      if (element == 0) p.partial_totals[place] = {largest, total};
    }
  }
}

// One warp for each row and head; lane s weighs split s.
template <int D>
__global__ void __launch_bounds__(32 * kWarps, 1) merge_kernel(Arguments p) {
  const int row = blockIdx.y, head = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int count = Splits(p, row).count;
  if (count == 1 && row > 0) return;  // some block must wait, or the next kernel would not wait for attention
  begin_short_kernel();
  if (count == 1 || head >= p.heads) return;
  const int64_t first = (int64_t{row} * p.heads + head) * p.most_splits;
  const float2 totals = lane < count ? p.partial_totals[first + lane] : float2{-INFINITY, 0};
  // All requested at once: this kernel is nothing but latency.
  float2 parts[32][D / 64], sums[D / 64] = {};
#pragma unroll
  for (int i = 0; i < 32 * D / 64; ++i) {
    const int split = i / (D / 64), half = i % (D / 64);
    parts[split][half] =
        split < count ? load_as<float2>(p.partial_outputs + (first + split) * D + 64 * half + 2 * lane) : float2{};
  }
  const float largest = reduce_lanes(totals.x, Max{}), unscaled = exp2_fast(totals.x - largest);
  const float share = unscaled / (reduce_lanes(unscaled * totals.y) + sink_weight(p, head, largest));
#pragma unroll
  for (int i = 0; i < 32 * D / 64; ++i) {
    const int split = i / (D / 64), half = i % (D / 64);
    const float weight = __shfl_sync(kAllLanes, share, split);
    sums[half].x += weight * parts[split][half].x, sums[half].y += weight * parts[split][half].y;
  }
#pragma unroll
  for (int i = 0; i < D / 64; ++i) store_as(p.out[row] + head * D + 64 * i + 2 * lane, pack(sums[i].x, sums[i].y));
}

}  // namespace

// For the first `rows` tokens. A sequence gets `wanted_splits` blocks, or up to `most_splits` if it is long.
void decode_attention(Tensor q, Tensor out, Tensor keys, Tensor values, int window, Tensor page_table, Tensor slots,
                      Tensor positions, int rows, MaybeTensor sinks, double scale, int wanted_splits, int most_splits,
                      MaybeTensor workspace) {
  const KvCache cache = describe_cache(keys, values, window, page_table);
  const int tokens = q.size(0), heads = q.size(1) / cache.head_size;
  MORAY_REQUIRE(rows <= tokens && heads % cache.kv_heads == 0) << "q does not match the batch or the cache";
  MORAY_REQUIRE(wanted_splits >= 1 && most_splits >= 1 && most_splits <= 32 &&
                (most_splits == 1 || workspace.has_value()))
      << "a sequence has 1 to 32 splits, and more than one need a workspace";
  const int64_t partials = int64_t{rows} * heads * most_splits;
  float* memory = flat<float>(workspace, "workspace", partials * (cache.head_size + 2), 16);
  const Arguments arguments{matrix<const bf16>(q, "q", tokens, heads * cache.head_size),
                            matrix<bf16>(out, "out", tokens, heads * cache.head_size),
                            cache,
                            flat<const int>(slots, "slots", rows),
                            flat<const int>(positions, "positions", rows),
                            flat<const float>(sinks, "sinks", heads),
                            float(scale) * kLog2e,
                            heads,
                            wanted_splits,
                            most_splits,
                            memory,
                            reinterpret_cast<float2*>(memory + partials * cache.head_size)};
  const dim3 grid(cache.kv_heads * ceil_div(heads / cache.kv_heads, kHeadsAtOnce), rows, most_splits);
  with_constant<64, 128>(cache.head_size, "head size", [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    with_kv_type(keys, [&](auto type) {
      using Kv = decltype(type);
      launch(attend_kernel<Kv, kSize>, grid, 32 * kWarps, kWarps * sizeof(WarpMemory<Kv, kSize>), arguments);
    });
    if (most_splits > 1) launch(merge_kernel<kSize>, dim3(ceil_div(heads, kWarps), rows), 32 * kWarps, 0, arguments);
  });
}

}  // namespace moray

MORAY_EXPORT(decode_attention);
