// A row of a norm, which one block keeps in registers.
#pragma once

#include "common/numbers.cuh"

namespace moray {

constexpr int kMaxWidth = 16384;

// Each thread takes `Octets` runs of eight columns.
template <typename Body>
void with_threads_for(int width, Body body) {
  MORAY_REQUIRE(width % 8 == 0 && width <= kMaxWidth) << "a norm's width is a multiple of 8, up to " << kMaxWidth;
  with_least<1, 2, 4>(ceil_div(width, 4096), "octets",
                      [&](auto octets) { body(octets, 32 * ceil_div(width, 8 * 32 * decltype(octets)::value)); });
}

MORAY_INLINE int column_of(int octet) { return 8 * (octet * blockDim.x + threadIdx.x); }

template <int Octets>
MORAY_INLINE void load_weights(Octet (&weights)[Octets], const float* source, int width) {
#pragma unroll
  for (int o = 0; o < Octets; ++o) {
    if (source && column_of(o) < width) weights[o] = Octet::load(source + column_of(o));
  }
}

template <int Octets>
MORAY_INLINE void store_normed(bf16* out, Octet (&values)[Octets], const Octet (&weights)[Octets], float factor,
                               int width) {
#pragma unroll
  for (int o = 0; o < Octets; ++o) {
    if (column_of(o) >= width) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[o][i] *= factor * weights[o][i];
    values[o].store(out + column_of(o));
  }
}

struct NormArguments {
  Rows<const bf16> x;
  Rows<bf16> residual, out;
  const float* weight;
  int width;
  float epsilon;

  static NormArguments of(Tensor x, MaybeTensor residual, Tensor weight, double epsilon, Tensor out) {
    const int tokens = x.size(0), width = x.size(1);
    return {matrix<const bf16>(x, "x", tokens, width),
            residual.has_value() ? matrix<bf16>(residual.value(), "residual", tokens, width) : Rows<bf16>{},
            matrix<bf16>(out, "out", tokens, width),
            flat<const float>(weight, "weight", width, 16),
            width,
            float(epsilon)};
  }
};

// Whichever kernel computes a norm gets the same bits: a warp adds up the squares of each group of columns, and
// this adds up the groups.
constexpr int kGroupColumns = 8 * 32, kMaxGroups = kMaxWidth / kGroupColumns;

MORAY_INLINE float norm_factor(const float* squares_of_groups, int width, float epsilon) {
  const auto of_group = [&](int group) { return group * kGroupColumns < width ? squares_of_groups[group] : 0; };
  const float squares = reduce_lanes(of_group(threadIdx.x % 32) + of_group(threadIdx.x % 32 + 32));
  // With a plain +, the compiler fuses the two operations in some kernels and not in others.
  return rsqrtf(__fadd_rn(__fdividef(squares, width), epsilon));
}

// The norm is that of the sum as it is stored.
MORAY_INLINE uint4 rounded_sum(uint4 a, uint4 b) {
  const auto pair = [](uint32_t x, uint32_t y) {
    return bits_as<uint32_t>(__hadd2(bits_as<bf16x2>(x), bits_as<bf16x2>(y)));
  };
  return {pair(a.x, b.x), pair(a.y, b.y), pair(a.z, b.z), pair(a.w, b.w)};
}

// `update(octet)` gives the thread's eight values to add to the token's residual.
template <int Octets, typename Update>
MORAY_INLINE void add_and_norm(const NormArguments& p, int token, const Octet (&weights)[Octets], Update update) {
  __shared__ float squares_of_groups[kMaxGroups];
  // All are asked for first: the update may have to wait, and no load can pass a store.
  uint4 residuals[Octets] = {};
#pragma unroll
  for (int o = 0; o < Octets; ++o) {
    load_if(p.residual.data && column_of(o) < p.width, residuals[o], p.residual[token] + column_of(o));
  }
  Octet values[Octets] = {};
#pragma unroll
  for (int o = 0; o < Octets; ++o) {
    if (column_of(o) >= p.width) continue;
    const uint4 sum = rounded_sum(update(o).packed(), residuals[o]);
    if (p.residual.data) store_as(p.residual[token] + column_of(o), sum);
    values[o] = Octet::from(sum);
  }
  __syncthreads();  // an earlier call may still be reading
#pragma unroll
  for (int o = 0; o < Octets; ++o) {
    const float squares = reduce_lanes(values[o].dot(values[o]));
    if (threadIdx.x % 32 == 0) squares_of_groups[column_of(o) / kGroupColumns] = squares;
  }
  __syncthreads();
  store_normed(p.out[token], values, weights, norm_factor(squares_of_groups, p.width, p.epsilon), p.width);
}

}  // namespace moray
