// Gated DeltaNet. Its v, k and q lie where Mamba's x, B and C do. For each head, with S of [value][key]:
//   k = k / |k|          q = q / |q| / sqrt(128)          step = softplus(a + dt_bias)          beta = sigmoid(b)
//   S = exp(step * A) * S          S += beta * (v - S · k) ⊗ k          y = S · q
//
// The kernels multiply by k and q as they come, which bfloat16 holds exactly, and put their lengths into the other
// factor. So a token's `delta` here is beta * (v - S · k) / |k|.
#pragma once

#include "../recurrent/state.cuh"

namespace moray {

constexpr int kHeadSize = 128;  // of values and of keys

MORAY_INLINE float key_scale(float squares) { return rsqrtf(squares + 1e-6f); }
MORAY_INLINE float query_scale(float squares) { return key_scale(squares) * rsqrtf(kHeadSize); }

struct Strengths {
  Rows<const bf16> b;

  Strengths(const Recurrence& p, const Tensor& b, int tokens) : b(matrix<const bf16>(b, "b", tokens, p.heads, 2)) {
    MORAY_REQUIRE(p.head_size == kHeadSize && p.state_size == kHeadSize) << "DeltaNet's heads must be of " << kHeadSize;
  }
  MORAY_INLINE float of(int token, int head) const { return sigmoid(__bfloat162float(b[token][head])); }
};

}  // namespace moray
