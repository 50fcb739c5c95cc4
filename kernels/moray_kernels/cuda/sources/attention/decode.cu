// Attention for one new token a sequence. Lengths and pages are read here, so the host plans nothing.
//
// The query heads of one KV head are the 16 rows of a tensor-core product, and a warp takes a page at a
// time. Keys and values go from memory straight to registers: any order of a head's elements gives the
// same sums, so each lane takes those that it can load 16 bytes at a time. A long sequence is split among
// blocks, whose results a second kernel merges.
#include "cache.cuh"

namespace moray {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadsAtOnce = 16;
constexpr int kLongestSplit = 512;  // pages; beyond it, one long sequence would hold up a whole batch

struct Arguments {
  Rows<const bf16> q;
  Rows<bf16> out;
  KvCache cache;
  const int *slots, *positions;
  const float* sinks;
  float log2_scale;
  int heads, wanted_splits, most_splits, pages_ahead;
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

  int g, t;
  uint32_t queries[D / 16][4];
  uint4 keys[2][kKeyPieces];          // tokens g and g+8
  uint32_t values[4][kValueWords];    // tokens 2t, 2t+1, 2t+8 and 2t+9
  float outputs[D / 8][4] = {};
  float largest[2] = {-INFINITY, -INFINITY}, total[2] = {};

  // The element of a head that column `column` of outputs[tile] stands for.
  static MORAY_INLINE int element_of(int tile, int column) { return (tile / kValueRun * 8 + column) * kValueRun + tile % kValueRun; }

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

  MORAY_INLINE void request_keys(const Kv* page) {
#pragma unroll
    for (int i = 0; i < 2 * kKeyPieces; ++i) {
      keys[i / kKeyPieces][i % kKeyPieces] = load_streaming(page + (g + i / kKeyPieces * 8) * D + (i % kKeyPieces * 4 + t) * kPieceElements);
    }
  }

  // Places past the end may hold NaN, which a weight of zero would not remove.
  MORAY_INLINE void request_values(const Kv* page, int tokens) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = 2 * t + i % 2 + i / 2 * 8;
      const Kv* source = page + token * D + g * kValueRun;
      if constexpr (kValueWords == 2) {
        const uint2 v = token < tokens ? load_as<uint2>(source) : uint2{};
        values[i][0] = v.x, values[i][1] = v.y;
      } else {
#pragma unroll
        for (int w = 0; w < kValueWords; w += 4) {
          const uint4 v = token < tokens ? load_streaming(source + w * 2 * kValueRun) : uint4{};
          values[i][w] = v.x, values[i][w + 1] = v.y, values[i][w + 2] = v.z, values[i][w + 3] = v.w;
        }
      }
    }
  }

  MORAY_INLINE void score(float (&scores)[2][4]) const {
#pragma unroll
    for (int k = 0; k < D / 16; ++k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t* words = &keys[half][4 * k / kPieceElements].x;
        if constexpr (kFp8) {
          mma<Operand>(scores[half], queries[k], widen_fp8(words[k % 4], false), widen_fp8(words[k % 4], true));
        } else {
          mma<Operand>(scores[half], queries[k], words[k % 2 * 2], words[k % 2 * 2 + 1]);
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
    // After the first pages a new largest score is rare, and rescaling the outputs is the costliest step.
    if (__any_sync(kAllLanes, peak[0] > largest[0] || peak[1] > largest[1])) {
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
      const float even = exp2_fast(scores[i / 2][2 * head] - largest[head]), odd = exp2_fast(scores[i / 2][2 * head + 1] - largest[head]);
      total[head] += even + odd;
      weights[i] = pack<Operand>(even, odd);
    }
  }

  // The B operand pairs two tokens in a register, so neighbouring tokens' elements are interleaved first.
  MORAY_INLINE void accumulate(const uint32_t (&weights)[4]) {
#pragma unroll
    for (int tile = 0; tile < D / 8; ++tile) {
      uint32_t b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int w = tile * sizeof(Kv) / 4;
        if constexpr (kFp8) {
          b[i] = widen_fp8(__byte_perm(values[2 * i][w], values[2 * i + 1][w], tile / 2 % 2 ? 0x7362 : 0x5140), tile % 2);
        } else {
          b[i] = __byte_perm(values[2 * i][w], values[2 * i + 1][w], tile % 2 ? 0x7632 : 0x5410);
        }
      }
      mma<Operand>(outputs[tile], weights, b[0], b[1]);
    }
  }
};

// The grid is (KV heads times runs of 16 query heads, rows, splits).
template <typename Kv, int D>
__global__ void __launch_bounds__(32 * kWarps, D == 64 ? 4 : sizeof(Kv) == 1 ? 3 : 2) attend_kernel(Arguments p) {
  __shared__ __align__(16) float warp_outputs[kWarps][kHeadsAtOnce][D + 4];
  __shared__ float2 warp_totals[kWarps][kHeadsAtOnce];
  begin_long_kernel();
  const int row = blockIdx.y, split = blockIdx.z, warp = threadIdx.x / 32, lane = threadIdx.x % 32, slot = p.slots[row];
  const Splits splits(p, row);
  if (split >= splits.count) return;
  const int kv_head = blockIdx.x % p.cache.kv_heads, group = p.heads / p.cache.kv_heads;
  const int skipped = blockIdx.x / p.cache.kv_heads * kHeadsAtOnce, first_head = kv_head * group + skipped;
  const int heads = min(kHeadsAtOnce, group - skipped), end = min(splits.pages, (split + 1) * splits.pages_each);

  const auto page_at = [&](int index) { return index < end ? p.cache.page(slot, index) : 0; };
  const auto keys_of = [&](int page) { return static_cast<const Kv*>(p.cache.keys) + p.cache.offset(page, kv_head, 0); };
  const auto values_of = [&](int page) { return static_cast<const Kv*>(p.cache.values) + p.cache.offset(page, kv_head, 0); };

  // Registers hold one page. Later ones are asked into L2, each lane taking one line of the keys and values.
  constexpr int kPageLines = kPageTokens * D * sizeof(Kv) / 128;
  const auto prefetch = [&](int page) {
#pragma unroll
    for (int i = 0; i < ceil_div(2 * kPageLines, 32); ++i) {
      const int line = (32 * i + lane) % (2 * kPageLines);
      prefetch_to_l2((line < kPageLines ? keys_of(page) : values_of(page)) + line % kPageLines * 128 / sizeof(Kv));
    }
  };

  Attender<Kv, D> attender{lane / 4, lane % 4};
  int index = split * splits.pages_each + warp;
  // Lane l looks up the warp's l-th page from here, and the l-th of the 32 after those.
  int pages = page_at(index + lane * kWarps), later_pages = page_at(index + (32 + lane) * kWarps);
  const auto page_number = [&](int n) { return __shfl_sync(kAllLanes, n < 32 ? pages : later_pages, n); };
  attender.load_queries(p.q[row] + first_head * D, heads);
  if (index < end) {
    attender.request_keys(keys_of(page_number(0)));
    attender.request_values(values_of(page_number(0)), splits.tokens - index * kPageTokens);
  }
  for (int n = 1; n < p.pages_ahead && index + n * kWarps < end; ++n) prefetch(page_number(n));

  // The next page's keys are requested as soon as this one's are used, and so are its values.
  for (int n = 0; index < end; index += kWarps) {
    if (p.pages_ahead && index + p.pages_ahead * kWarps < end) prefetch(page_number(n + p.pages_ahead));
    const int tokens = splits.tokens - index * kPageTokens, next_page = page_number(n + 1);
    const bool more = index + kWarps < end;
    float scores[2][4] = {};
    attender.score(scores);
    if (more) attender.request_keys(keys_of(next_page));
    uint32_t weights[4];
    attender.weigh(weights, scores, p.log2_scale, tokens);
    attender.accumulate(weights);
    if (more) attender.request_values(values_of(next_page), tokens - kWarps * kPageTokens);
    if (++n == 32) n = 0, pages = later_pages, later_pages = page_at(index + (33 + lane) * kWarps);
  }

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
      store_as(&warp_outputs[warp][head][attender.element_of(tile, lane % 4 * 2 + odd)], float4{at(0), at(1), at(2), at(3)});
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
      const Octet part = Octet::load(&warp_outputs[w][head][element]);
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
__global__ void __launch_bounds__(32 * kWarps) merge_kernel(Arguments p) {
  begin_short_kernel();
  const int row = blockIdx.y, head = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int count = Splits(p, row).count;
  if (count == 1 || head >= p.heads) return;
  const int64_t first = (int64_t{row} * p.heads + head) * p.most_splits;
  const float2 totals = lane < count ? p.partial_totals[first + lane] : float2{-INFINITY, 0};
  const float largest = reduce_lanes(totals.x, Max{}), unscaled = exp2_fast(totals.x - largest);
  const float share = unscaled / (reduce_lanes(unscaled * totals.y) + sink_weight(p, head, largest));
  float2 sums[D / 64] = {};
  for (int base = 0; base < count; base += 16) {
    float2 parts[16][D / 64];
#pragma unroll
    for (int i = 0; i < 16 * D / 64; ++i) {
      const int split = base + i % 16;
      parts[i % 16][i / 16] = split < count ? load_as<float2>(p.partial_outputs + (first + split) * D + i / 16 * 64 + 2 * lane) : float2{};
    }
#pragma unroll
    for (int i = 0; i < 16 * D / 64; ++i) {
      const float weight = __shfl_sync(kAllLanes, share, base + i % 16);
      sums[i / 16].x += weight * parts[i % 16][i / 16].x, sums[i / 16].y += weight * parts[i % 16][i / 16].y;
    }
  }
#pragma unroll
  for (int i = 0; i < D / 64; ++i) store_as(p.out[row] + head * D + 64 * i + 2 * lane, pack(sums[i].x, sums[i].y));
}

}  // namespace

// For the first `rows` tokens. A sequence gets `wanted_splits` blocks, or up to `most_splits` if it is long.
void decode_attention(Tensor q, Tensor out, Tensor keys, Tensor values, int window, Tensor page_table, Tensor slots,
                      Tensor positions, int rows, MaybeTensor sinks, double scale, int wanted_splits, int most_splits,
                      int pages_ahead, MaybeTensor workspace) {
  const KvCache cache = describe_cache(keys, values, window, page_table);
  const int tokens = q.size(0), heads = q.size(1) / cache.head_size;
  MORAY_REQUIRE(rows <= tokens && heads % cache.kv_heads == 0) << "q does not match the batch or the cache";
  MORAY_REQUIRE(wanted_splits >= 1 && most_splits >= 1 && most_splits <= 32 && (most_splits == 1 || workspace.has_value()))
      << "a sequence has 1 to 32 splits, and more than one need a workspace";
  const int64_t partials = int64_t{rows} * heads * most_splits;
  float* memory = flat<float>(workspace, "workspace", partials * (cache.head_size + 2), 16);
  const Arguments arguments{matrix<const bf16>(q, "q", tokens, heads * cache.head_size),
                            matrix<bf16>(out, "out", tokens, heads * cache.head_size),
                            cache,
                            flat<const int>(slots, "slots", rows),
                            flat<const int>(positions, "positions", rows),
                            flat<const float>(sinks, "sinks", heads),
                            float(scale) * kLog2e, heads, wanted_splits, most_splits, std::clamp(pages_ahead, 0, 16),
                            memory, reinterpret_cast<float2*>(memory + partials * cache.head_size)};
  const dim3 grid(cache.kv_heads * ceil_div(heads / cache.kv_heads, kHeadsAtOnce), rows, most_splits);
  with_constant<64, 128>(cache.head_size, "head size", [&](auto size) {
    constexpr int kSize = decltype(size)::value;
    with_kv_type(keys, [&](auto type) { launch(attend_kernel<decltype(type), kSize>, grid, 32 * kWarps, 0, arguments); });
    if (most_splits > 1) launch(merge_kernel<kSize>, dim3(ceil_div(heads, kWarps), rows), 32 * kWarps, 0, arguments);
  });
}

}  // namespace moray

MORAY_EXPORT(decode_attention);
