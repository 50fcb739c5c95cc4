// Conversions, reductions and random numbers.
#pragma once

#include "ptx.cuh"

namespace moray {

constexpr uint32_t kAllLanes = 0xffffffff;
constexpr float kLog2e = 1.4426950408889634f;

template <typename To, typename From>
MORAY_INLINE To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename Vector, typename T>
MORAY_INLINE Vector load_as(const T* source) {
  return *reinterpret_cast<const Vector*>(source);
}

template <typename Vector, typename T>
MORAY_INLINE void store_as(T* target, Vector value) {
  *reinterpret_cast<Vector*>(target) = value;
}

// Two floats to one register of two 16-bit values, to nearest. float16 saturates instead of overflowing.
template <typename T = bf16>
MORAY_INLINE uint32_t pack(float low, float high) {
  uint32_t packed;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  }
  return packed;
}

template <typename T = bf16>
MORAY_INLINE float2 unpack(uint32_t packed) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
  } else {
    return __half22float2(bits_as<__half2>(packed));
  }
}

MORAY_INLINE float4 as_float4(const float (&v)[4]) { return {v[0], v[1], v[2], v[3]}; }
MORAY_INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Eight floats: what one 16-byte access to 16-bit values holds.
struct Octet {
  float values[8];

  MORAY_INLINE float& operator[](int i) { return values[i]; }
  MORAY_INLINE float operator[](int i) const { return values[i]; }

  template <typename T = bf16>
  static MORAY_INLINE Octet from(uint4 packed) {
    const float2 a = unpack<T>(packed.x), b = unpack<T>(packed.y), c = unpack<T>(packed.z), d = unpack<T>(packed.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }
  static MORAY_INLINE Octet from(float4 a, float4 b) { return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}; }
  static MORAY_INLINE Octet load(const bf16* source) { return from(load_as<uint4>(source)); }
  static MORAY_INLINE Octet load(const float* source) {
    return from(load_as<float4>(source), load_as<float4>(source + 4));
  }

  template <typename T = bf16>
  MORAY_INLINE uint4 packed() const {
    return {pack<T>(values[0], values[1]), pack<T>(values[2], values[3]), pack<T>(values[4], values[5]),
            pack<T>(values[6], values[7])};
  }
  MORAY_INLINE float4 quad(int i) const {
    return {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
  }
  MORAY_INLINE void store(bf16* target) const { store_as(target, packed()); }
  MORAY_INLINE void store(float* target) const {
    store_as(target, quad(0));
    store_as(target + 4, quad(1));
  }

  MORAY_INLINE Octet times(float factor) const {
    Octet scaled;
#pragma unroll
    for (int i = 0; i < 8; ++i) scaled[i] = factor * values[i];
    return scaled;
  }

  MORAY_INLINE float dot(const Octet& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += values[i] * other[i];
    return sum;
  }
};

MORAY_INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
MORAY_INLINE float silu(float x) { return x * sigmoid(x); }

// A series where 1 + e would lose e's digits: slowly decaying heads have tiny steps.
MORAY_INLINE float softplus(float x) {
  const float e = __expf(x);
  return x > 20.0f  ? x
         : e < 0.1f ? e * (1 - e * (1.0f / 2 - e * (1.0f / 3 - e * (1.0f / 4 - e * 0.2f))))
                    : __logf(1 + e);
}

// An unsigned integer that sorts as the float does.
MORAY_INLINE uint32_t sort_key(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0f);  // adding zero makes -0 equal to +0
  return bits ^ (bits >> 31 ? 0xffffffff : 0x80000000);
}

struct Sum {
  template <typename T>
  MORAY_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  MORAY_INLINE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each aligned run of `Lanes` lanes; all of them get the result.
template <int Lanes = 32, typename T, typename Operation = Sum>
MORAY_INLINE T reduce_lanes(T value, Operation combine = {}) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum over this lane and those before it, within each aligned run of `Lanes`.
template <int Lanes = 32, typename T>
MORAY_INLINE T running_sum(T value, int lane) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance, Lanes);
    if (lane % Lanes >= distance) value += earlier;
  }
  return value;
}

// Tells the compiler that all lanes have this value, so that it may use the uniform registers for it.
MORAY_INLINE int same_in_warp(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The compiler would rather compute an address again in each turn of a loop than keep it; it cannot see through this.
MORAY_INLINE uint32_t kept_in_register(uint32_t value) { return __shfl_xor_sync(kAllLanes, value, 0); }

// Over a block of whole warps; all threads get the result.
template <typename T, typename Operation = Sum>
MORAY_INLINE T reduce_block(T value, Operation combine = {}, T neutral = T{0}) {
  __shared__ T of_warp[32];
  const int lane = threadIdx.x % 32;
  value = reduce_lanes(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_lanes(lane < blockDim.x / 32 ? of_warp[lane] : neutral, combine);
}

// Philox 4x32 (Salmon et al., 2011).
MORAY_INLINE uint4 philox(uint4 counter, uint2 key, int rounds) {
#pragma unroll 5
  for (int round = 0; round < rounds; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.x, second = uint64_t{0xCD9E8D57} * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ key.x, uint32_t(second), uint32_t(first >> 32) ^ counter.w ^ key.y,
               uint32_t(first)};
    key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
  }
  return counter;
}

}  // namespace moray
