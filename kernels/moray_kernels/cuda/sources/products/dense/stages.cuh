// How a block of one matrix's product goes along the depth of some panels, a stage at a time.
//
//   a warp that fetches weights ──┐
//                                 ├──▶ [stage][stage][stage] ──▶ up to 4 warpgroups, a panel each
//   a warp that fetches tokens ───┘
//
// Only the tokens' fetcher waits for the kernel before, so the ring can be full of weights when that ends.
#pragma once

#include "../../common/ring.cuh"
#include "../../common/tensor_copy.cuh"
#include "../product.cuh"
#include "sizes.cuh"

namespace moray::dense {

struct Span {
  int first, count;
};

struct Operands {
  CUtensorMap x, plain_weights;
  Product product;
  RingShape ring;
  int box_tokens;       // Rows past the box keep old bytes, which reach only sums that are never stored.
  int late_stages = 0;  // of the ring, whose weights are not fetched until the kernel before has ended

  template <typename Format>
  static Operands of(const Product& p, RingShape ring, int box_tokens) {
    Operands operands{describe_slabs(p.x, p.outputs, p.depth, box_tokens), {}, p, ring, box_tokens};
    if constexpr (std::is_same_v<Format, Bf16>) {
      const Rows<const bf16> weights{reinterpret_cast<const bf16*>(p.weights), p.depth};
      operands.plain_weights = describe_slabs(weights, p.rows, p.depth, kPanelRows);
    }
    return operands;
  }
};

// A stage holds [chunk] activations, then [panel][chunk] weights.
template <typename Format, int Tokens>
struct Stage {
  using Activations = SharedMatrix<Tokens>;
  static constexpr int kChunks = stage_chunks(Format::kRecordBytes, Tokens);
  static constexpr int kWeightsOffset = kChunks * Activations::kSlabBytes, kPanelBytes = kChunks * Format::kRecordBytes;
  static constexpr bool kPlain = std::is_same_v<Format, Bf16>;
};

// These two are each called by one lane.
template <typename Format, int Tokens>
MORAY_INLINE void fetch_weights(const Operands& a, Ring<>& ring, Span panels, Span chunks) {
  using S = Stage<Format, Tokens>;
  const WeightView weights = a.product.weights_of(0);
  const int64_t panel_stride = int64_t{weights.chunks} * Format::kRecordBytes;
  const int chunk_bytes = panels.count * Format::kRecordBytes + a.box_tokens * S::Activations::kRowBytes;
  const uint8_t* source = weights.data + panels.first * panel_stride + chunks.first * Format::kRecordBytes;
#pragma unroll 1
  for (int left = chunks.count; left > 0; left -= S::kChunks, source += S::kPanelBytes, ring.advance(a.ring)) {
    const int together = left == 1 ? 1 : S::kChunks;
    if (ring.remaining == a.late_stages) wait_for_inputs();
    ring.wait_until_drained();
    ring.filled().arrive_expecting(together * chunk_bytes);
#pragma unroll
    for (int i = 0; i < kMaxWarpgroups && (i == 0 || i < panels.count); ++i) {
      const uint32_t target = ring.memory + S::kWeightsOffset + i * S::kPanelBytes;
      if constexpr (S::kPlain) {
        const int row = (panels.first + i) * kPanelRows, column = (chunks.first + chunks.count - left) * kChunkDepth;
        fetch_box(target, a.plain_weights, row, column, ring.filled(), weights.policy);
      } else {
        fetch_run(target, source + i * panel_stride, together * Format::kRecordBytes, ring.filled(), weights.policy);
      }
    }
  }
}

template <typename Format, int Tokens>
MORAY_INLINE void fetch_tokens(const Operands& a, Ring<>& ring, int first_token, Span chunks) {
  using S = Stage<Format, Tokens>;
  const int end = chunks.first + chunks.count;
#pragma unroll 1
  for (int chunk = chunks.first; chunk < end; chunk += S::kChunks, ring.advance(a.ring)) {
    ring.wait_until_drained();
#pragma unroll
    for (int c = 0; c < S::kChunks && (c == 0 || chunk + c < end); ++c) {
      fetch_box(ring.memory + c * S::Activations::kSlabBytes, a.x, first_token, (chunk + c) * kChunkDepth,
                ring.filled());
    }
  }
}

// One multiplying warp: a strip of the panels, for all the tokens.
template <typename Format, int Tokens>
struct Strip {
  using S = Stage<Format, Tokens>;
  static constexpr int kOctets = Tokens / 8;
  const Operands& a;
  unsigned index, lane;
  int2 offsets;  // of the lane's weights within a stage

  MORAY_INLINE Strip(const Operands& a, unsigned index, unsigned lane) : a(a), index(index), lane(lane) {
    int2 within = Format::shared_offsets(index % 4, lane);
    if constexpr (S::kPlain) {
      within.x = SharedMatrix<kPanelRows>{}.at(within.x / 128, lane / 16 * 8);  // the copy's swizzle
    }
    const int records = S::kWeightsOffset + index / 4 * S::kPanelBytes;
    offsets = {int(kept_in_register(records + within.x)), int(kept_in_register(records + within.y))};
  }

  MORAY_INLINE Epilogue epilogue(int first_panel) const {
    return {a.product, 0, int(first_panel * kPanelRows + index * kStripRows + lane / 4 * 2)};
  }

  // Half a chunk, from fragment `first` of the stage on. It is dequantised while the half before is multiplied.
  static MORAY_INLINE void start_batch(float (&sums)[kOctets][4], uint32_t (&weights)[2][4],
                                       const typename Format::Share& share, uint32_t stage, int first) {
    wgmma_wait<1>();  // frees `weights`
#pragma unroll
    for (int f = 0; f < 2; ++f) share.fragment(weights[f], (first + f) % 4);
    pin(weights);
    wgmma_begin();
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      multiply_by_rows<Tokens>(sums, weights[f], typename S::Activations{stage}, 0, 16 * (first + f));
    }
    wgmma_commit();
  }

  MORAY_INLINE void multiply(float (&sums)[kOctets][4], Ring<>& ring, int chunks) const {
    uint32_t weights[2][2][4];
    Ring<> before = ring;
    int chunk = 0;
#pragma unroll 1
    do {
      ring.wait_until_filled();
#pragma unroll
      for (int c = 0; c < S::kChunks && (c == 0 || chunk + c < chunks); ++c) {
        const typename Format::Share share(ring.memory + c * Format::kRecordBytes, offsets);
        start_batch(sums, weights[0], share, ring.memory, 4 * c);
        start_batch(sums, weights[1], share, ring.memory, 4 * c + 2);
        if (c == 0 && chunk > 0) before.drained().arrive();  // its last products have ended by now
      }
      before = ring;
      ring.advance(a.ring);
    } while ((chunk += S::kChunks) < chunks);
    wgmma_wait();
    before.drained().arrive();
    pin(sums);
  }

  // With no panel of its own, a warp only keeps the ring turning.
  MORAY_INLINE void pass(Ring<>& ring, int chunks) const {
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk += S::kChunks, ring.advance(a.ring)) {
      ring.wait_until_filled();
      ring.drained().arrive();
    }
  }

  // This mostly runs once, from a cold instruction cache, so its length is its cost.
  template <int Octets>
  MORAY_INLINE void store(const float (&sums)[Octets][4], const Epilogue& epilogue, Span tokens) const {
    const Product& p = a.product;
    const int first = lane % 4 * 2, left = epilogue.row < p.rows ? tokens.count - first : 0;
    with_epilogue_kind(p, [&](auto kind) {
      const auto out = epilogue.destination(kind, p);
      auto* target = out[tokens.first + first];
#pragma unroll
      for (int octet = 0; octet < Octets; ++octet, target += 8 * out.stride) {
        epilogue.store_if(kind, 8 * octet < left, p.activation, target, sums[octet][0], sums[octet][2]);
        epilogue.store_if(kind, 8 * octet + 1 < left, p.activation, target + out.stride, sums[octet][1],
                          sums[octet][3]);
      }
    });
  }
};

}  // namespace moray::dense
