// Gumbel-max sampling with top-k, min-p and top-p. Nothing is sorted.
// A row has one block, or in a small batch a cluster, whose blocks each read a part of it.
#include "common/cluster.cuh"
#include "common/numbers.cuh"

namespace moray {
namespace {

constexpr int kThreads = 1024;
constexpr int kRowBlocks = kHopper ? 8 : 1;  // at most
constexpr float kGreedyBelow = 1e-6f;
constexpr float kHopeless = -26.0f;  // the noise lies within (-2.9, 22.9), so a lower score cannot win

struct Arguments {
  Rows<const float> logits;
  int vocabulary, first_token;
  Rows<const float> temperature, top_p, min_p;
  Rows<const int> top_k;
  Rows<const int64_t> seed;
  Rows<const int> slots, positions;
  int* tokens;
  int64_t* candidates;  // used instead, if it is there
};

using Candidate = unsigned long long;  // ordered by value, and then by the lower token

MORAY_INLINE Candidate candidate(float value, int token) { return Candidate{sort_key(value)} << 32 | ~uint32_t(token); }
MORAY_INLINE int token_of(Candidate best) { return ~uint32_t(best); }

// Over all the threads of a row. Zero must be neutral for `combine`.
template <typename T, typename Operation = Sum>
MORAY_INLINE T reduce_row(T value, Operation combine = {}) {
  __shared__ T of_block;
  value = reduce_block(value, combine);
  if (gridDim.x == 1) return value;
  if (threadIdx.x == 0) of_block = value;
  meet_cluster();
  const int rank = threadIdx.x % kRowBlocks;
  value = reduce_lanes<kRowBlocks>(rank < gridDim.x ? read_from_block(rank, &of_block) : T{0}, combine);
  meet_cluster();
  return value;
}

MORAY_INLINE float uniform_from(uint32_t word) { return fminf((float(word) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f); }
MORAY_INLINE float gumbel_noise(float uniform) { return -logf(-log1pf(-uniform)); }

// Tokens are counted from the start of `logits`, which is the vocabulary's `first_token`.
struct Row {
  const float* logits;
  int size, first_token;
  float temperature;
  uint2 key;
  uint32_t position;
  float largest;

  MORAY_INLINE uint4 random_words(int quad) const {
    return philox({uint32_t(first_token / 4 + quad), position, 0, 0}, key, 10);
  }

  MORAY_INLINE float score(float logit) const { return (logit - largest) * (1.0f / temperature); }

  // Calls `visit(first token, four logits)`; places past the end hold -inf.
  template <typename Visit>
  MORAY_INLINE void for_each_quad(Visit visit) const {
    constexpr int kAhead = 4;
    const bool aligned = reinterpret_cast<uintptr_t>(logits) % 16 == 0;
    constexpr int kRun = 4 * kAhead * kThreads;
    for (int base = blockIdx.x * kRun + 4 * threadIdx.x; base < size; base += gridDim.x * kRun) {
      float quads[kAhead][4];
#pragma unroll
      for (int q = 0; q < kAhead; ++q) {
        const int first = base + 4 * q * kThreads;
        if (aligned && first + 4 <= size) {
          const float4 v = load_as<float4>(logits + first);
          quads[q][0] = v.x, quads[q][1] = v.y, quads[q][2] = v.z, quads[q][3] = v.w;
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) quads[q][i] = first + i < size ? logits[first + i] : -INFINITY;
        }
      }
#pragma unroll
      for (int q = 0; q < kAhead; ++q) visit(base + 4 * q * kThreads, quads[q]);
    }
  }

  template <typename Visit>
  MORAY_INLINE void for_each(Visit visit) const {
    for_each_quad([&](int first, const float (&quad)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(first + i, quad[i]);
    });
  }

  // NaN counts as +inf, so that it is found.
  MORAY_INLINE int likeliest() const {
    float best = -INFINITY;
    int best_token = 0;
    for_each([&](int token, float logit) {
      if (!(logit <= best)) best = isnan(logit) ? INFINITY : logit, best_token = token;
    });
    return token_of(reduce_row(candidate(best, best_token), Max{}));
  }

  // A sort key that the k largest logits reach, and no smaller one; found three bits a pass.
  MORAY_INLINE uint32_t top_k_floor(int k) const {
    uint32_t floor = 0;
    for (int shift = 30; shift >= 0; shift -= 3) {
      int counts[7] = {};
      for_each([&](int, float logit) {
        const uint32_t key = sort_key(logit);
        if (key < floor) return;
#pragma unroll
        for (int i = 0; i < 7; ++i) counts[i] += (key - floor) >> shift > i;
      });
      int digit = 0;
      bool exact = false;
#pragma unroll
      for (int i = 0; i < 7; ++i) {
        const int count = reduce_row(counts[i]);
        if (count >= k) digit = i + 1, exact = count == k;
      }
      floor += uint32_t(digit) << shift;
      if (exact) break;
    }
    return floor;
  }

  MORAY_INLINE float mass(uint32_t floor, float lowest_score) const {
    float sum = 0;
    for_each([&](int, float logit) {
      if (sort_key(logit) >= floor && score(logit) >= lowest_score) sum += __expf(score(logit));
    });
    return reduce_row(sum);
  }

  MORAY_INLINE int draw(uint32_t floor, float lowest_score) const {
    float best = -INFINITY;
    int best_token = 0;
    lowest_score = fmaxf(lowest_score, kHopeless);
    for_each_quad([&](int first, const float (&quad)[4]) {
      const float largest_here = fmaxf(fmaxf(quad[0], quad[1]), fmaxf(quad[2], quad[3]));
      if (sort_key(largest_here) < floor || score(largest_here) < lowest_score) return;
      const uint4 words = random_words(first / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float uniform = uniform_from((&words.x)[i]);
        // The noise is below -log(uniform), which is cheap, and rules out nearly every token.
        if (score(quad[i]) - __logf(uniform) + 1e-3f < fmaxf(best, -3.0f)) continue;
        if (sort_key(quad[i]) < floor || score(quad[i]) < lowest_score) continue;
        const float value = score(quad[i]) + gumbel_noise(uniform);
        if (value > best) best = value, best_token = first + i;
      }
    });
    return token_of(reduce_row(candidate(best, best_token), Max{}));
  }
};

MORAY_INLINE int draw_filtered(const Row& row, int top_k, float top_p, float min_p) {
  const float lowest_score = logf(min_p);
  uint32_t floor = top_k > 0 && top_k < row.size ? row.top_k_floor(top_k) : 0;
  const float allowed_mass = top_p < 1 ? top_p * row.mass(floor, lowest_score) : 0;
  // A winner outside the nucleus rules out itself and all below it. The noise stays the same, so the first
  // winner inside is the one that a draw from the nucleus alone would give.
  while (true) {
    const int token = row.draw(floor, lowest_score);
    if (top_p >= 1 || row.logits[token] == row.largest) return token;
    floor = sort_key(row.logits[token]) + 1;
    if (row.mass(floor, lowest_score) < allowed_mass) return token;
  }
}

// As candidates.py describes.
MORAY_INLINE int64_t shard_candidate(const Row& row, int token) {
  constexpr int64_t kTokenMask = (1 << 22) - 1;
  double value = token >= 0 ? row.logits[token] : row.largest == -INFINITY ? -INFINITY : INFINITY;
  if (token >= 0 && row.temperature >= kGreedyBelow) {
    const uint4 words = row.random_words(token / 4);
    const uint32_t word = token & 2 ? (token & 1 ? words.w : words.z) : (token & 1 ? words.y : words.x);
    value = value / row.temperature + gumbel_noise(uniform_from(word));
  }
  const int64_t bits = __double_as_longlong(value + 0.0), key = bits < 0 ? bits ^ INT64_MAX : bits;
  return (key & ~kTokenMask) | (~(token < 0 ? 0 : row.first_token + token + 1) & kTokenMask);
}

__global__ void __launch_bounds__(kThreads) sample_kernel(const __grid_constant__ Arguments p) {
  begin_long_kernel();
  const int index = blockIdx.y, slot = *p.slots[index];
  Row row{p.logits[index],
          p.vocabulary,
          p.first_token,
          *p.temperature[slot],
          bits_as<uint2>(*p.seed[slot]),
          uint32_t(*p.positions[index])};
  int token = row.likeliest();
  row.largest = token < row.size ? row.logits[token] : -INFINITY;
  if (!isfinite(row.largest)) {
    token = -1;
  } else if (row.temperature >= kGreedyBelow) {
    const bool whole = !p.candidates;
    token = draw_filtered(row, whole ? *p.top_k[slot] : 0, whole ? *p.top_p[slot] : 1, whole ? *p.min_p[slot] : 0);
  }
  if (threadIdx.x != 0 || blockIdx.x != 0) return;
  if (p.candidates) {
    p.candidates[index] = shard_candidate(row, token);
  } else {
    p.tokens[index] = token;
  }
}

template <typename T>
Rows<const T> strided(const Tensor& tensor, const char* name, int64_t size) {
  MORAY_REQUIRE(tensor.ndim() == 1 && tensor.size(0) == size) << name << " must have shape [" << size << "]";
  return {pointer<const T>(tensor, name), tensor.stride(0)};
}

}  // namespace

// `out` takes int32 tokens, or int64 candidates if `logits` are a shard. The rows share `multiprocessors`.
void sample(Tensor logits, int first_token, Tensor temperature, Tensor top_p, Tensor min_p, Tensor top_k, Tensor seed,
            Tensor slots, Tensor positions, Tensor out, int multiprocessors) {
  const int rows = logits.size(0), vocabulary = logits.size(1), settings = temperature.size(0);
  const bool shard = holds<int64_t>(out);
  const Arguments arguments{matrix<const float>(logits, "logits", rows, vocabulary, 4),
                            vocabulary,
                            first_token,
                            strided<float>(temperature, "temperature", settings),
                            strided<float>(top_p, "top_p", settings),
                            strided<float>(min_p, "min_p", settings),
                            strided<int>(top_k, "top_k", settings),
                            strided<int64_t>(seed, "seed", settings),
                            strided<int>(slots, "slots", rows),
                            strided<int>(positions, "positions", rows),
                            shard ? nullptr : flat<int>(out, "out", rows),
                            shard ? flat<int64_t>(out, "out", rows) : nullptr};
  int blocks = kRowBlocks;
  while (blocks > 1 && 4 * blocks * rows > 3 * multiprocessors) blocks /= 2;  // clusters cannot use them all
  launch(sample_kernel, dim3(blocks, rows), kThreads, 0, arguments, dim3(blocks));
}

}  // namespace moray

MORAY_EXPORT(sample);
