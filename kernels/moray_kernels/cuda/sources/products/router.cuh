// Chooses each token's experts from its logits, and lists each expert's tokens.
#pragma once

#include "../common/numbers.cuh"

namespace moray {

constexpr int kMaxRouted = 512;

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
  float* gates;  // [token], or null: the shared experts' weight, from one more logit
};

struct Choice {
  int expert;
  float weight;
};

// One warp routes one token. Lane l looks after `Scores` experts: l, l + 32, ...
template <int Scores>
struct Router {
  struct Shared {
    float2 biases[32 * Scores];  // of the logit, and of the choice
    int tallies[32 * Scores];
  };
  const RouteArguments& p;
  Shared& shared;
  int lane;

  // Needs nothing from the kernel before. The block must synchronise between this and route().
  MORAY_INLINE Router(const RouteArguments& p, Shared& shared) : p(p), shared(shared), lane(threadIdx.x % 32) {
    for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
      shared.biases[expert] = {p.bias ? p.bias[expert] : 0, p.selection_bias ? p.selection_bias[expert] : 0};
      shared.tallies[expert] = 0;
    }
  }

  // Lane c gets the token's choice c. Lanes past top_k take the shared experts.
  MORAY_INLINE Choice choose(int token) const {
    const uint32_t draw = p.random_draw ? __ldcg(p.random_draw) : 0;
    float scores[Scores], rests[Scores];
#pragma unroll
    for (int i = 0; i < Scores; ++i) {
      const float* terms = p.logits[token] + min(32 * i + lane, p.experts - 1) * p.terms;
      scores[i] = __ldcg(terms), rests[i] = __ldcg(terms + p.terms - 1);
    }
    const float gate = p.gates ? gate_of(token) : 1.0f;
    uint32_t keys[Scores] = {};  // 0 marks an expert that is absent or taken, so even NaN picks a real one
#pragma unroll
    for (int i = 0; i < Scores; ++i) {
      const uint32_t expert = 32 * i + lane;
      const float2 biases = shared.biases[min(expert, p.experts - 1u)];
      scores[i] = biases.x + (p.terms > 1 ? scores[i] + rests[i] : scores[i]);
      if (p.sigmoid) scores[i] = 1.0f / (1.0f + expf(-scores[i]));
      keys[i] = max(
          1u, p.random_draw ? philox({expert, uint32_t(token), draw, 0}, {1, 2}, 7).x : sort_key(scores[i] + biases.y));
      if (expert >= p.experts) keys[i] = 0;
    }

    Choice mine{p.experts + lane - p.top_k, 0};
    for (int choice = 0; choice < p.top_k; ++choice) {
      uint32_t best_key = 0, best = 0;
#pragma unroll
      for (int i = 0; i < Scores; ++i) {
        if (keys[i] > best_key) best_key = keys[i], best = 32 * i + lane;
      }
      int winner = __reduce_min_sync(kAllLanes, best_key == __reduce_max_sync(kAllLanes, best_key) ? best : ~0u);
      if (p.forced) winner = min(max(p.forced[token * p.top_k + choice], 0), p.experts - 1);
      float score = 0;
#pragma unroll
      for (int i = 0; i < Scores; ++i) {
        if (32 * i + lane == winner) score = scores[i], keys[i] = 0;
      }
      score = __shfl_sync(kAllLanes, score, winner % 32);
      if (lane == choice) mine = {winner, score};
    }
    if (p.gates && lane == 0) p.gates[token] = gate;
    const float weight = weigh(mine.weight);
    return {mine.expert, lane < p.top_k ? weight : gate};
  }

  MORAY_INLINE float gate_of(int token) const {
    const float* terms = p.logits[token] + p.experts * p.terms;
    return sigmoid(__ldcg(terms) + (p.terms > 1 ? __ldcg(terms + 1) : 0) + (p.bias ? p.bias[p.experts] : 0));
  }

  MORAY_INLINE float weigh(float score) const {
    const bool routed = lane < p.top_k;
    float weight = routed ? score : 0;
    if (!p.sigmoid) {
      const float largest = reduce_lanes(routed ? score : -INFINITY, Max{});
      weight = routed ? expf(score - largest) : 0;
    }
    if (!p.sigmoid || p.normalize) weight /= reduce_lanes(weight) + 1e-20f;
    return weight * p.scale;
  }

  // The whole block calls this, each warp with a token of its own, or one past the last. The order of a list varies
  // from run to run, but no token's result depends on its place.
  MORAY_INLINE void route(int token, bool only_block) const {
    // Atomics on one line of global memory queue up, so the block counts first, and claims its places at once.
    int* tallies = shared.tallies;
    const bool exists = token < p.tokens, routed = exists && lane < p.top_k;
    const Choice choice = exists ? choose(token) : Choice{};
    const int within = routed ? atomicAdd(&tallies[choice.expert], 1) : 0;
    __syncthreads();
    for (int expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
      if (only_block) p.counts[expert] = tallies[expert];
      tallies[expert] = only_block || !tallies[expert] ? 0 : atomicAdd(p.counts + expert, tallies[expert]);
    }
    __syncthreads();

    if (!exists || lane >= p.top_k + p.shared) return;
    const int assignment = token * (p.top_k + p.shared) + lane,
              place = routed ? tallies[choice.expert] + within : token;
    if (!routed && token == 0) p.counts[choice.expert] = p.tokens;
    if (place < p.tokens) p.lists[choice.expert][place] = assignment;
    p.places[assignment] = {choice.expert, place};
    p.weights[assignment] = choice.weight;
  }
};

}  // namespace moray
