// The activations that follow a product.
#pragma once

#include "../common/numbers.cuh"

namespace moray {

struct Activation {
  enum Kind { kNone, kReluSquared, kSiluGated, kClampedSwiglu };
  int kind;
  float limit, alpha, up_offset;

  // The plain SiLU gate is the clamped one with nothing to clamp.
  static Activation of(int kind, double limit, double alpha) {
    return kind == kClampedSwiglu ? Activation{kind, float(limit), float(alpha), 1} : Activation{kind, INFINITY, 1, 0};
  }

  __host__ __device__ bool gated() const { return kind >= kSiluGated; }

  // Written with comparisons so that NaN stays NaN; fmaxf would hide it.
  MORAY_INLINE float plain(float x) const { return kind == kNone ? x : x < 0 ? 0 : x * x; }

  MORAY_INLINE float gate(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    return gate * sigmoid(alpha * gate) * (fminf(fmaxf(up, -limit), limit) + up_offset);
  }
};

}  // namespace moray
