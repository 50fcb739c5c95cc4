// Turns published FP4 weights into the records that formats.cuh describes. Runs once, at load.
#include "formats.cuh"

namespace moray {
namespace {

struct Arguments {
  const uint8_t* codes;   // [expert][row][depth / 2]
  const uint8_t* scales;  // [expert][row][block], already re-coded
  uint8_t* records;
  int rows, depth;
};

// One block for each record, one thread for each word of codes.
template <int BlockDepth>
__global__ void __launch_bounds__(512) repack_kernel(Arguments p) {
  using Format = Fp4<BlockDepth>;
  wait_for_inputs();
  const int chunk = blockIdx.x, panel = blockIdx.y, expert = blockIdx.z;
  const int strip = threadIdx.x / 128, fragment = threadIdx.x / 32 % 4, g = threadIdx.x / 4 % 8, t = threadIdx.x % 4;
  const int first_row = panel * kPanelRows + strip * kStripRows + 2 * g, column = chunk * kChunkDepth + fragment * 16;
  uint8_t* record = p.records + ((int64_t{expert} * gridDim.y + panel) * gridDim.x + chunk) * Format::kRecordBytes;

  uint32_t word = 0;
  for (int odd = 0; odd < 2; ++odd) {
    const int64_t row = int64_t{expert} * p.rows + first_row + odd;
    uint8_t scale = 0;
    if (first_row + odd < p.rows && column < p.depth) {
      scale = p.scales[row * (p.depth / BlockDepth) + column / BlockDepth];
      for (int far = 0; far < 2; ++far) {
        // A re-coded scale of 0 stands for zero, which NVFP4's widened scales cannot express.
        const uint32_t pair = scale ? p.codes[row * (p.depth / 2) + column / 2 + 4 * far + t] : 0;
        word |= Format::weave(pair & 15, 2 * far + odd) | Format::weave(pair >> 4, 2 * far + odd) << 16;
      }
    }
    if (t == 0 && column % BlockDepth == 0) {
      record[Format::scale_offset(strip, g) + fragment * 16 / BlockDepth * 2 + odd] = scale;
    }
  }
  store_as(record + 4 * threadIdx.x, word);
}

}  // namespace

void repack_fp4(Tensor codes, Tensor scales, Tensor records, int block_depth) {
  MORAY_REQUIRE(codes.ndim() == 3) << "codes must have shape [experts, rows, depth / 2]";
  const int experts = codes.size(0), rows = codes.size(1), depth = 2 * codes.size(2);
  with_constant<16, 32>(block_depth, "scale blocks of", [&](auto constant) {
    constexpr int kBlock = decltype(constant)::value;
    const Arguments arguments{flat<const uint8_t>(codes, "codes", 0),
                              flat<const uint8_t>(scales, "scales", int64_t{experts} * rows * (depth / kBlock)),
                              flat<uint8_t>(records, "records", experts * Fp4<kBlock>::matrix_bytes(rows, depth), 16),
                              rows, depth};
    launch(repack_kernel<kBlock>, dim3(ceil_div(depth, kChunkDepth), ceil_div(rows, kPanelRows), experts), 512, 0, arguments);
  });
}

}  // namespace moray

MORAY_EXPORT(repack_fp4);
