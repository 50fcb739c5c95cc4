// The activations that follow a product.
#pragma once

#include "../common/numbers.cuh"

namespace moray {

struct Activation {
  enum Kind { kNone, kReluSquared, kSiluGated, kClampedSwiglu };
  int kind;
  float limit, alpha;

  __host__ __device__ bool gated() const { return kind >= kSiluGated; }

  // Written as a comparison so that NaN stays NaN; fmaxf would hide it.
  MORAY_INLINE float plain(float x) const { return kind == kNone ? x : x < 0 ? 0 : x * x; }

  MORAY_INLINE float gate(float gate, float up) const {
    if (kind == kSiluGated) return silu(gate) * up;
    gate = gate > limit ? limit : gate;
    return gate * sigmoid(alpha * gate) * (fminf(fmaxf(up, -limit), limit) + 1);
  }
};

}  // namespace moray
