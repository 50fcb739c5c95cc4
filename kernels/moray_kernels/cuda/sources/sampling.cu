// Gumbel-max sampling with top-k, min-p and top-p. One block for each row, and nothing is sorted.
#include "common/numbers.cuh"

namespace moray {
namespace {

constexpr int kThreads = 1024;
constexpr float kGreedyBelow = 1e-6f;
constexpr float kHopeless = -26.0f;  // the noise lies within (-2.9, 22.9), so a lower score cannot win

struct Arguments {
  Rows<const float> logits;
  int vocabulary;
  Rows<const float> temperature, top_p, min_p;
  Rows<const int> top_k;
  Rows<const int64_t> seed;
  Rows<const int> slots, positions;
  int* tokens;
};

using Candidate = unsigned long long;  // ordered by value, and then by the lower token

MORAY_INLINE Candidate candidate(float value, int token) { return Candidate{sort_key(value)} << 32 | ~uint32_t(token); }
MORAY_INLINE int token_of(Candidate best) { return ~uint32_t(best); }

struct Row {
  const float* logits;
  int size;
  float largest, temperature;

  MORAY_INLINE float score(float logit) const { return (logit - largest) * (1.0f / temperature); }

  // Calls `visit(first token, four logits)`; places past the end hold -inf.
  template <typename Visit>
  MORAY_INLINE void for_each_quad(Visit visit) const {
    constexpr int kAhead = 4;
    const bool aligned = reinterpret_cast<uintptr_t>(logits) % 16 == 0;
    for (int base = 4 * threadIdx.x; base < size; base += 4 * kAhead * kThreads) {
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
    return token_of(reduce_block(candidate(best, best_token), Max{}));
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
        const int count = reduce_block(counts[i]);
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
    return reduce_block(sum);
  }

  MORAY_INLINE int draw(uint32_t floor, float lowest_score, uint2 key, uint32_t position) const {
    float best = -INFINITY;
    int best_token = 0;
    lowest_score = fmaxf(lowest_score, kHopeless);
    for_each_quad([&](int first, const float (&quad)[4]) {
      const float largest_here = fmaxf(fmaxf(quad[0], quad[1]), fmaxf(quad[2], quad[3]));
      if (sort_key(largest_here) < floor || score(largest_here) < lowest_score) return;
      const uint4 words = philox({uint32_t(first / 4), position, 0, 0}, key, 10);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float uniform = fminf((float((&words.x)[i]) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        // The noise is below -log(uniform), which is cheap, and rules out nearly every token.
        if (score(quad[i]) - __logf(uniform) + 1e-3f < fmaxf(best, -3.0f)) continue;
        if (sort_key(quad[i]) < floor || score(quad[i]) < lowest_score) continue;
        const float value = score(quad[i]) - logf(-log1pf(-uniform));
        if (value > best) best = value, best_token = first + i;
      }
    });
    return token_of(reduce_block(candidate(best, best_token), Max{}));
  }
};

MORAY_INLINE int sample_row(const Arguments& p, int index) {
  const int slot = *p.slots[index];
  Row row{p.logits[index], p.vocabulary, 0, *p.temperature[slot]};
  const int likeliest = row.likeliest();
  row.largest = row.logits[likeliest];
  if (!isfinite(row.largest)) return -1;
  if (row.temperature < kGreedyBelow) return likeliest;

  const int top_k = *p.top_k[slot];
  const float top_p = *p.top_p[slot], lowest_score = logf(*p.min_p[slot]);
  const uint2 key = bits_as<uint2>(*p.seed[slot]);
  uint32_t floor = top_k > 0 && top_k < row.size ? row.top_k_floor(top_k) : 0;
  const float allowed_mass = top_p < 1 ? top_p * row.mass(floor, lowest_score) : 0;
  // A winner outside the nucleus rules out itself and all below it. The noise stays the same, so the first
  // winner inside is the one that a draw from the nucleus alone would give.
  while (true) {
    const int token = row.draw(floor, lowest_score, key, *p.positions[index]);
    if (top_p >= 1 || row.logits[token] == row.largest) return token;
    floor = sort_key(row.logits[token]) + 1;
    if (row.mass(floor, lowest_score) < allowed_mass) return token;
  }
}

__global__ void __launch_bounds__(kThreads) sample_kernel(Arguments p) {
  begin_long_kernel();
  const int token = sample_row(p, blockIdx.x);
  if (threadIdx.x == 0) p.tokens[blockIdx.x] = token;
}

template <typename T>
Rows<const T> strided(const Tensor& tensor, const char* name, int64_t size) {
  MORAY_REQUIRE(tensor.ndim() == 1 && tensor.size(0) == size) << name << " must have shape [" << size << "]";
  return {pointer<const T>(tensor, name), tensor.stride(0)};
}

}  // namespace

void sample(Tensor logits, Tensor temperature, Tensor top_p, Tensor min_p, Tensor top_k, Tensor seed, Tensor slots,
            Tensor positions, Tensor tokens) {
  const int rows = logits.size(0), vocabulary = logits.size(1), settings = temperature.size(0);
  const Arguments arguments{matrix<const float>(logits, "logits", rows, vocabulary, 4),
                            vocabulary,
                            strided<float>(temperature, "temperature", settings),
                            strided<float>(top_p, "top_p", settings),
                            strided<float>(min_p, "min_p", settings),
                            strided<int>(top_k, "top_k", settings),
                            strided<int64_t>(seed, "seed", settings),
                            strided<int>(slots, "slots", rows),
                            strided<int>(positions, "positions", rows),
                            flat<int>(tokens, "tokens", rows)};
  launch(sample_kernel, rows, kThreads, 0, arguments);
}

}  // namespace moray

MORAY_EXPORT(sample);
