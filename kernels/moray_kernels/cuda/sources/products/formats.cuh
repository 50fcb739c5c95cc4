// How weights lie in memory, and how they become the tensor core's A operand.
//
// A matrix is cut into panels of 64 rows, and along its depth into chunks of 64. A warp multiplies one
// strip (16 rows) of a chunk as four fragments of 16x16. Fragment rows g and g+8 are the strip's rows 2g
// and 2g+1, so that a lane ends up with two neighbouring outputs: a gate and its up.
//
// A format gives a lane its share of a strip in two ways:
//   from_shared  in the tensor core's own order of depth, which wgmma needs;
//   from_global  lane 4g+t takes all of depths 16t to 16t+15. Any order of depth gives the same sum if the
//                activations follow it, and this one lets both be read 16 bytes at a time.
#pragma once

#include "../common/numbers.cuh"

namespace moray {

constexpr int kPanelRows = 64;
constexpr int kStripRows = 16;
constexpr int kChunkDepth = 64;
constexpr int kFetchingThreads = 128;

enum FormatId { kBf16, kMxfp4, kNvfp4 };

// One expert's matrix.
struct WeightView {
  const uint8_t* data;
  int rows, depth;
};

// 4-bit weights, repacked as one record for each (panel, chunk), chunks adjacent:
//   codes   [strip 4][fragment 4][g 8][t 4] words, each a lane's eight weights of a fragment
//   scales  [strip 4][g 8][block][row 2] bytes
template <int BlockDepth>
struct Fp4 {
  static constexpr int kBlocks = kChunkDepth / BlockDepth;
  static constexpr int kCodeBytes = kPanelRows * kChunkDepth / 2;
  static constexpr int kRecordBytes = kCodeBytes + kPanelRows * kBlocks;
  static constexpr int kChunksInRegisters = 4;

  // A code's sign in bit 15 and its other three bits in 8 to 6 is a bfloat16 of 2^-126 times its value.
  // Each half of a word holds four codes, woven so that a shift brings the first three there:
  //   bit   15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
  //   code   0  3  3  1  3  3  2  0  0  0  1  1  1  2  2  2
  static constexpr uint32_t kCodeMask = 0x81C081C0;

  static MORAY_INLINE uint32_t weave(uint32_t code, int index) {
    const uint32_t sign = code >> 3, size = code & 7;
    return index < 3 ? (sign << 15 | size << 6) >> 3 * index : (size & 3) << 13 | sign << 11 | (size >> 2) << 10;
  }

  // Scale bytes are re-coded at repacking so that one multiply-add makes them bfloat16, large enough to
  // cancel the codes' 2^-126. What is left over goes into the row's float32 scale.
  static MORAY_INLINE __nv_bfloat162 widen_scales(uint32_t bytes, bool upper_pair) {
    const uint32_t spread = __byte_perm(bytes, 0, upper_pair ? 0x4342 : 0x4140);
    return bits_as<__nv_bfloat162>(BlockDepth == 32 ? spread << 7 : spread * 16 + 0x70007000);
  }

  // Code times scale has at most 6 significant bits, so this is exact.
  static MORAY_INLINE void dequantize(uint32_t (&a)[4], uint32_t word, __nv_bfloat162 scales) {
    const uint32_t gathered = (word >> 7 & 0x00D800D8) * 0x821;  // three shifted copies that do not overlap
    const uint32_t placed[4] = {word, word << 3, word << 6, gathered};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const __nv_bfloat162 scale = i % 2 ? __high2bfloat162(scales) : __low2bfloat162(scales);
      a[i] = bits_as<uint32_t>(__hmul2(bits_as<__nv_bfloat162>(placed[i] & kCodeMask), scale));
    }
  }

  static __host__ __device__ int64_t matrix_bytes(int rows, int depth) {
    return int64_t{kRecordBytes} * ceil_div(rows, kPanelRows) * ceil_div(depth, kChunkDepth);
  }

  static MORAY_INLINE const uint8_t* record(WeightView weights, int panel, int chunk) {
    return weights.data + (int64_t{panel} * ceil_div(weights.depth, kChunkDepth) + chunk) * kRecordBytes;
  }

  static MORAY_INLINE int scale_offset(int strip, int g) { return kCodeBytes + (strip * 8 + g) * 2 * kBlocks; }

  struct Share {
    uint4 codes;
    uint32_t scales;

    MORAY_INLINE void fragment(uint32_t (&a)[4], int i) const {
      dequantize(a, i == 0 ? codes.x : i == 1 ? codes.y : i == 2 ? codes.z : codes.w, widen_scales(scales, false));
    }
  };

  static MORAY_INLINE Share from_global(WeightView weights, int strip, int chunk, int lane) {
    const uint8_t* source = record(weights, strip / 4, chunk);
    const int g = lane / 4, t = lane % 4;
    return {load_streaming(source + (strip % 4 * 32 + t * 8 + g) * 16),
            __ldg(reinterpret_cast<const uint16_t*>(source + scale_offset(strip % 4, g)) + t * kBlocks / 4)};
  }

  // Starts copying `chunks` records of each of `panels` panels; panels lie `panel_bytes` apart in `target`.
  static MORAY_INLINE void fetch(uint32_t target, int panel_bytes, WeightView weights, int first_panel, int panels,
                                 int chunk, int chunks, int thread, Barrier landed) {
#ifdef MORAY_HOPPER
    const int panel = thread / 32;
    if (thread % 32 == 0 && panel < panels) {
      landed.copy_in_bulk(target + panel * panel_bytes, record(weights, first_panel + panel, chunk), chunks * kRecordBytes);
    }
#else
    for (int panel = 0; panel < panels; ++panel) {
      const uint8_t* source = record(weights, first_panel + panel, chunk);
#pragma unroll 3
      for (int offset = 16 * thread; offset < chunks * kRecordBytes; offset += 16 * kFetchingThreads) {
        copy_async(target + panel * panel_bytes + offset, source + offset);
      }
    }
#endif
  }

  static MORAY_INLINE void from_shared(uint32_t (&a)[4][4], const uint8_t* record, int strip, int lane) {
    uint32_t words[4];
    load_matrices(words, shared_address(record) + (strip * 32 + lane) * 16);
    const uint8_t* source = record + scale_offset(strip, lane / 4);
    const uint2 scales = kBlocks == 4 ? load_as<uint2>(source) : uint2{load_as<uint32_t>(source), 0};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int block = i * kBlocks / 4;
      dequantize(a[i], words[i], widen_scales(block < 2 ? scales.x : scales.y, block % 2));
    }
  }
};

// Plain row-major bfloat16, so that cuBLAS can read the same copy.
struct Bf16 {
  static constexpr int kRecordBytes = kPanelRows * kChunkDepth * 2;
  static constexpr int kChunksInRegisters = 2;

  static __host__ __device__ int64_t matrix_bytes(int rows, int depth) { return int64_t{2} * rows * depth; }

  // Rows past the end repeat the last one; their results are dropped.
  static MORAY_INLINE const uint8_t* element(WeightView weights, int row, int column) {
    return weights.data + 2 * (int64_t{min(row, weights.rows - 1)} * weights.depth + column);
  }

  struct Share {
    uint32_t rows[2][8];

    MORAY_INLINE void fragment(uint32_t (&a)[4], int i) const {
      a[0] = rows[0][i], a[1] = rows[1][i], a[2] = rows[0][4 + i], a[3] = rows[1][4 + i];
    }
  };

  // Here lane t takes depths 8t to 8t+7 and 32 further on, so that each load covers whole sectors.
  static MORAY_INLINE Share from_global(WeightView weights, int strip, int chunk, int lane) {
    Share share;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = strip * kStripRows + lane / 4 * 2 + i / 2, column = chunk * kChunkDepth + depth_of(lane, i % 2);
      const uint4 v = column < weights.depth ? load_streaming(element(weights, row, column)) : uint4{};
      uint32_t* words = share.rows[i / 2] + i % 2 * 4;
      words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
    }
    return share;
  }

  static MORAY_INLINE int depth_of(int lane, int half) { return lane % 4 * 8 + half * 32; }

  // ldmatrix reads every other row, so those are the rows that must fall in different banks.
  static MORAY_INLINE int swizzled(int row, int piece) { return row * 128 + (piece ^ (row / 2 % 8)) * 16; }

  static MORAY_INLINE void fetch(uint32_t target, int panel_bytes, WeightView weights, int first_panel, int panels,
                                 int chunk, int chunks, int thread, Barrier) {
    for (int panel = 0; panel < panels; ++panel) {
      for (int c = 0; c < chunks; ++c) {
        const int piece = thread % 8, column = (chunk + c) * kChunkDepth + piece * 8;
        const bool valid = column < weights.depth;
#pragma unroll
        for (int row = thread / 8; row < kPanelRows; row += kFetchingThreads / 8) {
          copy_async(target + panel * panel_bytes + c * kRecordBytes + swizzled(row, piece),
                     element(weights, (first_panel + panel) * kPanelRows + row, valid ? column : 0), valid);
        }
      }
    }
  }

  static MORAY_INLINE void from_shared(uint32_t (&a)[4][4], const uint8_t* record, int strip, int lane) {
    const int row = strip * kStripRows + lane % 8 * 2 + lane / 8 % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices(a[i], shared_address(record) + swizzled(row, 2 * i + lane / 16));
  }
};

// Where in a chunk the lower or upper eight depths of a lane's from_global share begin.
template <typename Format>
MORAY_INLINE int share_depth(int lane, int half) {
  return std::is_same_v<Format, Bf16> ? Bf16::depth_of(lane, half) : lane % 4 * 16 + half * 8;
}

template <typename Body>
void with_format(int format, Body body) {
  with_constant<kBf16, kMxfp4, kNvfp4>(format, "weight format", [&](auto id) {
    constexpr int kId = decltype(id)::value;
    body(std::conditional_t<kId == kBf16, Bf16, Fp4<kId == kMxfp4 ? 32 : 16>>{});
  });
}

}  // namespace moray
