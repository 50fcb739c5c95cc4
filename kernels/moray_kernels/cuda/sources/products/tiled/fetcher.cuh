// A fetching warp copies one panel of a tile's weights into the ring, and gathers a quarter of its tokens.
#pragma once

#include "tile.cuh"

namespace moray::tiled {

// Eight lanes copy one token's line, so a pass covers 16 tokens. Rows past the tile's tokens keep old bytes, which
// reach only sums that are never stored.
template <int Passes>
struct Gatherer {
  uint32_t inputs[Passes];  // in units of 16 bytes: pointers would take too many registers
  int passes, offset, piece;

  MORAY_INLINE Gatherer(const Product& p, int tokens, const int* output_rows) : piece(threadIdx.x % 8) {
    const int token = threadIdx.x / 8;
    passes = ceil_div(tokens - token, 16), offset = activation_offset(token, piece);
#pragma unroll
    for (int i = 0; i < Passes; ++i) {
      inputs[i] = p.input_row(max(output_rows[16 * i + token], 0)) * uint32_t(p.x.stride / 8) + piece;
    }
  }

  // Neighbouring chunks share the work of finding each token. Only a matrix's last chunk can pass its depth.
  template <int Chunks>
  MORAY_INLINE void gather(const Product& p, int chunk, uint32_t target, int chunk_bytes) const {
    const uint4* column = reinterpret_cast<const uint4*>(p.x.data) + 8 * chunk;
    const bool last_is_inside = (chunk + Chunks - 1) * kChunkDepth + 8 * piece < p.depth;
#pragma unroll
    for (int i = 0; i < Passes; ++i) {
#pragma unroll
      for (int c = 0; c < Chunks; ++c) {
        copy_async_if(i < passes, target + offset + c * chunk_bytes + 16 * i * kTokenBytes, column + inputs[i] + 8 * c,
                      c < Chunks - 1 || last_is_inside);
      }
    }
  }
};

// `count` chunks of one panel, from `chunk` on. `source` is where a packed panel's begin.
template <typename Format>
MORAY_INLINE void copy_panel(uint32_t target, WeightView weights, const uint8_t* source, int panel, int chunk,
                             int count, Barrier landed) {
  const int lane = threadIdx.x % 32;
  if constexpr (std::is_same_v<Format, Bf16>) {
#pragma unroll 2
    for (int line = lane / 8; line < count * kPanelRows; line += 4) {
      const int row = line % kPanelRows, c = line / kPanelRows, column = (chunk + c) * kChunkDepth + lane % 8 * 8;
      copy_async(target + c * Format::kRecordBytes + Bf16::swizzled(row, lane % 8),
                 Bf16::row_of(weights, panel * kPanelRows + row) + min(column, weights.depth - 8),
                 column < weights.depth);
    }
  } else {
    source += chunk * Format::kRecordBytes;
#ifdef MORAY_HOPPER
    const int bytes = count * Format::kRecordBytes;
    if (elect_one()) landed.expect_bytes(bytes), fetch_run(target, source, bytes, landed, weights.policy);
#else
#pragma unroll 2
    for (int at = 16 * lane; at < count * Format::kRecordBytes; at += 512) copy_async(target + at, source + at);
#endif
  }
}

template <typename Format, int Passes>
MORAY_INLINE void fetch_tile(const Arguments& a, const Tile& tile, const int* output_rows, Ring<>& ring, int warp) {
  const Product& p = a.product[tile.product];
  const Gatherer<Passes> gatherer(p, tile.tokens, output_rows);
  const WeightView weights = p.weights_of(same_in_warp(tile.expert));
  const int panel = same_in_warp(tile.first_panel) + warp, chunk_bytes = padded(tile.tokens) * kTokenBytes;
  const int panel_offset = tile.stage_chunks * (chunk_bytes + warp * Format::kRecordBytes);
  const uint8_t* source = weights.data + int64_t{panel} * tile.chunks * Format::kRecordBytes;
#pragma unroll 1
  for (int chunk = 0; chunk < tile.chunks; chunk += tile.stage_chunks) {
    const int count = min(tile.stage_chunks, tile.chunks - chunk);
    ring.wait_until_drained();
    if (warp < tile.panels) {
      copy_panel<Format>(ring.memory + panel_offset, weights, source, panel, chunk, count, ring.filled());
    }
    constexpr int kTogether = Passes <= 2 ? 4 : 2;
    int c = 0;
#pragma unroll 1
    for (; c + kTogether <= count; c += kTogether) {
      gatherer.template gather<kTogether>(p, chunk + c, ring.memory + c * chunk_bytes, chunk_bytes);
    }
#pragma unroll 1
    for (; c < count; ++c) gatherer.template gather<1>(p, chunk + c, ring.memory + c * chunk_bytes, chunk_bytes);
    ring.filled().arrive_after_copies();
    ring.advance(a.ring);
  }
}

template <typename Format>
MORAY_INLINE void fetch(const Arguments& a, const Tile& tile, const int* output_rows, Ring<>& ring, int warp) {
  if (tile.tokens <= 16) return fetch_tile<Format, 1>(a, tile, output_rows, ring, warp);
  if (tile.tokens <= 32) return fetch_tile<Format, 2>(a, tile, output_rows, ring, warp);
  if (tile.tokens <= 64) return fetch_tile<Format, 4>(a, tile, output_rows, ring, warp);
  fetch_tile<Format, kMaxTokens / 16>(a, tile, output_rows, ring, warp);
}

}  // namespace moray::tiled
