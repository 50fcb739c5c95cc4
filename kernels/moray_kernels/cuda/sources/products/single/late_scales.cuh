// Four-bit integers by a single token, with less arithmetic: the scales meet the sums, and not the weights.
//
// A lone token leaves seven columns of the B operand spare. So each 32 inputs of a group get a column, which is zero
// elsewhere, and their sums stay apart. A masked code is already a bfloat16, of 2^-133 times its value.
#pragma once

#include "stage.cuh"

namespace moray::single {

template <typename Format>
constexpr bool kScalesLate = std::is_base_of_v<Int4Codes, typename Format::Codec>;
template <>
constexpr bool kScalesLate<Bf16> = false;

template <typename Format>
struct LateScales {
  using Stage = single::Stage<Format>;
  static constexpr int kColumnBytes = 32 * sizeof(bf16), kFields = Format::Codec::kFields;
  // The inputs are raised by 2^70, so that no product underflows. An odd row's codes lie four bits higher.
  static constexpr uint32_t kRaise = (127 + 70) << 7, kOnes = 0x3F803F80;
  static constexpr float kEvenUnit = 0x1p63f, kOddUnit = 0x1p59f;

  int lane;
  uint32_t masks[4];  // a half for each column: zero, but in the lanes that feed it
  float sums[2] = {};

  MORAY_INLINE LateScales(int lane) : lane(lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) masks[i] = kept_in_register(lane / 8 == i ? kRaise << 4 * (lane & 4) : 0);
  }

  // `x` is as a run has it. Lane 4g+t ends with the columns of chunk t. Only the group's first `chunks` count.
  MORAY_INLINE void multiply_group(int2 place, uint32_t x, int chunks) {
    uint32_t b[4], fields[Format::kScaleBytes / 4];
    load_matrices(b, x + min(lane % 8, 2 * chunks - 1) * kColumnBytes);
    load_shared(fields, place.y + lane % 4 * Stage::kScaleBytes);
    float of_codes[4] = {}, of_inputs[4] = {};
#pragma unroll
    for (int chunk = 0; chunk < Stage::kGroupChunks; ++chunk) {
      uint32_t words[4];
      load_matrices(words, place.x + chunk * Stage::kCodeBytes);
#pragma unroll
      for (int f = 0; f < 4; ++f) {
        const bf16x2 mask = for_register(bits_as<bf16x2>(masks[chunk]), f / 2);
        const auto masked = [&](int i) { return bits_as<uint32_t>(__hmul2(bits_as<bf16x2>(b[f % 2 * 2 + i]), mask)); };
        const uint32_t low = words[f], high = words[f] >> 8;
        mma(of_codes, {low & 0x000F000F, low & 0x00F000F0, high & 0x000F000F, high & 0x00F000F0}, masked(0), masked(1));
      }
      if (chunk < 2) mma(of_inputs, {kOnes, kOnes, kOnes, kOnes}, b[2 * chunk], b[2 * chunk + 1]);
    }
    if (lane % 4 >= chunks) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i / 2, first = i % 2 * Format::kBlocks / 2 * kFields;
      const auto field = [&](int n) { return row ? unpack(fields[first + n]).y : unpack(fields[first + n]).x; };
      sums[row] = fmaf(field(0), fmaf(of_codes[i], row ? kOddUnit : kEvenUnit, -8 * of_inputs[i]), sums[row]);
      if constexpr (kFields == 2) sums[row] = fmaf(field(1), of_inputs[i], sums[row]);
    }
  }

  MORAY_INLINE float2 total() const { return {reduce_lanes<4>(sums[0]), reduce_lanes<4>(sums[1])}; }
};

}  // namespace moray::single
