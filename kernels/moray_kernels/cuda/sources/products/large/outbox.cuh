// A warpgroup's results leave through shared memory, so that it can begin its next tile while they are written.
#pragma once

#include "../../common/tensor_copy.cuh"
#include "../product.cuh"
#include "instructions.cuh"

namespace moray::large {

constexpr int kBoxTokens = 64, kBoxBytes = kBoxTokens * kPanelRows * sizeof(bf16);
constexpr int kOutboxBytes = 2 * kBoxBytes;  // room for a whole tile would cost the ring a stage

// A box is one panel's results for kBoxTokens. A gate halves its width, and the swizzle's with it.
// The copy engine writes whole runs of 16 bytes, so a row that ends within one must have room for the rest.
inline CUtensorMap describe_boxes(const Product& p) {
  const int rows_each = p.activation.gated() ? 2 : 1;
  MORAY_REQUIRE(p.out.data && reinterpret_cast<uintptr_t>(p.out.data) % 16 == 0 && p.out.stride % 8 == 0)
      << "a large tile writes bfloat16 rows that start on multiples of 16 bytes";
  return describe_array(p.out.data, {p.rows / rows_each, p.outputs}, {int64_t{sizeof(bf16)} * p.out.stride},
                        {kPanelRows / rows_each, kBoxTokens},
                        rows_each == 2 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_NONE);
}

template <int Tokens, bool ScalesTokens>
struct Outbox {
  static constexpr int kOctetsEach = kBoxTokens / 8;
  const CUtensorMap& map;
  uint8_t* boxes;
  float* token_scales;
  int warpgroup, strip, lane;

  // Where the lane's result for a box's `token` goes. That for the token 8 further on lies 8 rows further on.
  template <bool Gated>
  MORAY_INLINE int offset_of(int token) const {
    const int g = lane / 4;
    return Gated ? token * 64 + (strip ^ token / 2) * 16 + 2 * g
                 : token * 128 + ((2 * strip + g / 4) ^ token) * 16 + g % 4 * 4;
  }

  template <typename Kind>
  MORAY_INLINE void fill(Kind kind, uint8_t* box, const float (*sums)[4], const float* scales, const Epilogue& epilogue,
                         const Activation& activation) const {
    constexpr bool kGated = Kind::value == Epilogue::kGated;
    const int token = lane % 4 * 2;
    bf16* const targets[2] = {reinterpret_cast<bf16*>(box + offset_of<kGated>(token)),
                              reinterpret_cast<bf16*>(box + offset_of<kGated>(token + 1))};
    float2 factors[kOctetsEach];
#pragma unroll
    for (int octet = 0; octet < kOctetsEach; ++octet) {
      factors[octet] = ScalesTokens ? load_as<float2>(scales + 8 * octet + token) : float2{1, 1};
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctetsEach; ++i) {
      const int octet = i / 2, odd = i % 2;
      const float factor = odd ? factors[octet].y : factors[octet].x;
      epilogue.store_if(kind, true, activation, targets[odd] + octet * 8 * (kGated ? kPanelRows / 2 : kPanelRows),
                        sums[octet][odd] * factor, sums[octet][2 + odd] * factor);
    }
  }

  template <typename Kind>
  MORAY_INLINE void send(Kind kind, const float (&sums)[Tokens / 8][4], const Epilogue& epilogue,
                         const Activation& activation, int panel, int first_token) const {
    constexpr int kRowsEach = Kind::value == Epilogue::kGated ? 2 : 1;
    const bool sends = strip == 0 && lane == 0;
#pragma unroll
    for (int part = 0; part < Tokens / kBoxTokens; ++part) {
      const int place = part % (kRowsEach * kOutboxBytes / kBoxBytes);
      uint8_t* box = boxes + place * (kBoxBytes / kRowsEach);
      if (place == 0) {
        if (sends) wait_until_sent();
        meet_warpgroup(warpgroup);
      }
      fill(kind, box, sums + part * kOctetsEach, token_scales + part * kBoxTokens, epilogue, activation);
      fence_for_async_units();
      meet_warpgroup(warpgroup);
      if (sends) send_box(map, first_token + part * kBoxTokens, panel * (kPanelRows / kRowsEach), shared_address(box));
    }
  }
};

}  // namespace moray::large
