// RoPE turns element i of a head with element i + head_size / 2, by an angle that grows with the position.
#pragma once

#include "cache.cuh"

namespace moray {

struct Rope {
  const float* frequencies;  // null: no RoPE
  float magnitude;
};

// One token's angles, in shared memory. They need no activations, so a block finds them before it waits for its inputs.
struct __align__(16) Angles {
  float cosines[64], sines[64];

  MORAY_INLINE void compute(const Rope& rope, int position, int head_size) {
    if (!rope.frequencies || threadIdx.x >= head_size / 2) return;
    float sine, cosine;
    sincosf(position * rope.frequencies[threadIdx.x], &sine, &cosine);
    cosines[threadIdx.x] = cosine * rope.magnitude, sines[threadIdx.x] = sine * rope.magnitude;
  }
};

// Eight elements of a head's first half, and their partners.
struct Pairs {
  uint4 first, second;

  static MORAY_INLINE Pairs load(const bf16* source, int head_size) {
    return {load_as<uint4>(source), load_as<uint4>(source + head_size / 2)};
  }

  template <typename T>
  MORAY_INLINE void store(T* target, int head_size) const {
    stored_at<T>(target, 0) = Stored<T>::from(first);
    stored_at<T>(target, head_size / 2) = Stored<T>::from(second);
  }

  MORAY_INLINE void rotate(const Angles& angles, int element) {
    const Octet a = Octet::from(first), b = Octet::from(second);
    const Octet cosine = Octet::load(angles.cosines + element), sine = Octet::load(angles.sines + element);
    Octet new_a, new_b;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      new_a[i] = a[i] * cosine[i] - b[i] * sine[i], new_b[i] = b[i] * cosine[i] + a[i] * sine[i];
    }
    first = new_a.packed(), second = new_b.packed();
  }
};

}  // namespace moray
