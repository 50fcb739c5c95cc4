// The two ends of a mixture-of-experts layer: listing each expert's tokens, and adding up the results.
#include "../common/numbers.cuh"

namespace moray {
namespace {

constexpr int kScoresPerLane = 8;
constexpr int kTokensPerBlock = 4;

struct RouteArguments {
  Rows<const float> logits;  // `terms` neighbouring columns add up to one logit
  int tokens, experts, terms, top_k, shared;
  const float* bias;
  const float* selection_bias;
  bool sigmoid, normalize;
  float scale;
  const int* forced;       // [token][top_k], or null
  const int* random_draw;  // if it is there, it keys random choices
  int* counts;             // zero on entry
  Rows<int> lists;
  int2* places;
  float* weights;
};

// One warp for each token. Lane c ends up with the token's choice c.
__global__ void __launch_bounds__(32 * kTokensPerBlock) route_kernel(RouteArguments p) {
  const int token = blockIdx.x * kTokensPerBlock + threadIdx.x / 32, lane = threadIdx.x % 32;
  float scores[kScoresPerLane], selection_bias[kScoresPerLane];
#pragma unroll
  for (int i = 0; i < kScoresPerLane; ++i) {
    const int expert = 32 * i + lane;
    scores[i] = p.bias && expert < p.experts ? p.bias[expert] : 0;
    selection_bias[i] = p.selection_bias && expert < p.experts ? p.selection_bias[expert] : 0;
  }
  begin_short_kernel();
  if (token >= p.tokens) return;

  const uint32_t draw = p.random_draw ? *p.random_draw : 0;
#pragma unroll
  for (int i = 0; i < kScoresPerLane; ++i) {
    if (32 * i + lane >= p.experts) continue;
    const float* terms = p.logits[token] + (32 * i + lane) * p.terms;
    scores[i] += terms[0] + (p.terms > 1 ? terms[1] : 0);
  }
  uint32_t keys[kScoresPerLane] = {};  // 0 marks an expert that is absent or taken, so even NaN picks a real one
#pragma unroll
  for (int i = 0; i < kScoresPerLane; ++i) {
    const uint32_t expert = 32 * i + lane;
    if (expert >= p.experts) continue;
    if (p.sigmoid) scores[i] = 1.0f / (1.0f + expf(-scores[i]));
    keys[i] = max(1u, p.random_draw ? philox({expert, uint32_t(token), draw, 0}, {1, 2}, 7).x
                                    : sort_key(scores[i] + selection_bias[i]));
  }

  int chosen = p.experts + lane - p.top_k;  // lanes past top_k take the shared experts
  float chosen_score = 0;
  for (int choice = 0; choice < p.top_k; ++choice) {
    uint32_t best_key = 0, best = 0;
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) {
      if (keys[i] > best_key) best_key = keys[i], best = 32 * i + lane;
    }
    int winner = __reduce_min_sync(kAllLanes, best_key == __reduce_max_sync(kAllLanes, best_key) ? best : ~0u);
    if (p.forced) winner = min(max(p.forced[token * p.top_k + choice], 0), p.experts - 1);
    float score = 0;
#pragma unroll
    for (int i = 0; i < kScoresPerLane; ++i) {
      if (32 * i + lane == winner) score = scores[i], keys[i] = 0;
    }
    score = __shfl_sync(kAllLanes, score, winner % 32);
    if (lane == choice) chosen = winner, chosen_score = score;
  }

  // The order of a list varies from run to run, but no token's result depends on its place.
  const bool routed = lane < p.top_k;
  const int place = routed ? atomicAdd(p.counts + chosen, 1) : token;
  float weight = routed ? chosen_score : 0;
  if (!p.sigmoid) {
    const float largest = reduce_lanes(routed ? chosen_score : -INFINITY, Max{});
    weight = routed ? expf(chosen_score - largest) : 0;
  }
  if (!p.sigmoid || p.normalize) weight /= reduce_lanes(weight) + 1e-20f;

  if (lane >= p.top_k + p.shared) return;
  const int assignment = token * (p.top_k + p.shared) + lane;
  if (!routed && token == 0) p.counts[chosen] = p.tokens;
  if (place < p.tokens) p.lists[chosen][place] = assignment;
  p.places[assignment] = {chosen, place};
  p.weights[assignment] = routed ? weight * p.scale : 1.0f;
}

struct CombineArguments {
  Rows<const bf16> results;
  const float* weights;
  Rows<bf16> out;
  int width, choices, experts;
  int* counts;
  int* random_draw;
};

// Adds a token's results in a fixed order, and clears the counts for the next layer.
__global__ void __launch_bounds__(128) combine_kernel(CombineArguments p) {
  begin_short_kernel();
  const int token = blockIdx.x, column = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (token == 0 && blockIdx.y == 0) {
    for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) p.counts[expert] = 0;
    if (threadIdx.x == 0 && p.random_draw) atomicAdd(p.random_draw, 1);
  }
  if (column >= p.width) return;
  Octet total{};
#pragma unroll 4
  for (int assignment = token * p.choices; assignment < (token + 1) * p.choices; ++assignment) {
    const Octet result = Octet::load(p.results[assignment] + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) total[i] += p.weights[assignment] * result[i];
  }
  total.store(p.out[token] + column);
}

}  // namespace

void route(Tensor logits, int experts, int terms, MaybeTensor bias, MaybeTensor selection_bias, int top_k, int shared,
           bool sigmoid, bool normalize, double scale, MaybeTensor forced, MaybeTensor random_draw, Tensor counts,
           Tensor lists, Tensor places, Tensor weights) {
  const int tokens = logits.size(0), assignments = tokens * (top_k + shared);
  MORAY_REQUIRE(experts <= 32 * kScoresPerLane && top_k >= 1 && top_k <= experts && top_k + shared <= 32)
      << "a router has at most " << 32 * kScoresPerLane << " experts, and a token at most 32";
  MORAY_REQUIRE(terms >= 1 && terms <= 2 && logits.size(1) >= experts * terms) << "logits has too few columns";
  const RouteArguments arguments{matrix<const float>(logits, "logits", tokens, logits.size(1), 4),
                                 tokens,
                                 experts,
                                 terms,
                                 top_k,
                                 shared,
                                 flat<const float>(bias, "bias", experts),
                                 flat<const float>(selection_bias, "selection_bias", experts),
                                 sigmoid,
                                 normalize,
                                 float(scale),
                                 flat<const int>(forced, "forced", tokens * top_k),
                                 flat<const int>(random_draw, "random_draw", 1),
                                 flat<int>(counts, "counts", experts + shared),
                                 matrix<int>(lists, "lists", experts + shared, tokens, 4),
                                 reinterpret_cast<int2*>(flat<int>(places, "places", 2 * assignments, 8)),
                                 flat<float>(weights, "weights", assignments)};
  launch(route_kernel, ceil_div(tokens, kTokensPerBlock), 32 * kTokensPerBlock, 0, arguments);
}

void combine(Tensor results, Tensor weights, Tensor out, Tensor counts, MaybeTensor random_draw) {
  const int tokens = out.size(0), width = out.size(1), choices = tokens ? results.size(0) / tokens : 0;
  MORAY_REQUIRE(width % 8 == 0) << "the width must be a multiple of 8";
  const CombineArguments arguments{matrix<const bf16>(results, "results", tokens * choices, width),
                                   flat<const float>(weights, "weights", tokens * choices),
                                   matrix<bf16>(out, "out", tokens, width),
                                   width,
                                   choices,
                                   int(counts.numel()),
                                   flat<int>(counts, "counts", 0),
                                   flat<int>(random_draw, "random_draw", 1)};
  launch(combine_kernel, dim3(tokens, ceil_div(width, 8 * 128)), 128, 0, arguments);
}

}  // namespace moray

MORAY_EXPORT(route);
MORAY_EXPORT(combine);
